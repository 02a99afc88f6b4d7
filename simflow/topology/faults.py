"""What faults do to a fabric: failed cables are taken out, and slow ones lose speed."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, quoted
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.fault_options import Faults
from simflow.topology.host_list import natural_order
from simflow.topology.links import Links
from simflow.topology.naming import Namer, listed, name_ids
from simflow.units import counted

_Indices = NDArray[np.int64]
_MOST_PEERS_SHOWN = 4096


class Fault(NamedTuple):
    name: str
    """As its flag, such as `--fail-link 3-40`."""
    cables: _Indices
    """Of the healthy fabric."""
    factor: float


@dataclass(frozen=True, eq=False, kw_only=True)
class DamagedFabric(Fabric):
    """Its nodes keep their ids."""

    healthy: Fabric
    faults: tuple[Fault, ...]
    kept: _Indices
    """Each cable's index in the healthy fabric."""
    speed_left: NDArray[np.float64]
    """Per cable."""
    gpu_speed: NDArray[np.float64]
    failed_gpus: tuple[int, ...]


def healthy(fabric: Fabric) -> Fabric:
    return fabric.healthy if isinstance(fabric, DamagedFabric) else fabric


def as_it_is(fabric: Fabric) -> Fabric:
    """With no record of the faults that made it so."""
    return Fabric(**_fields(fabric))


def _fields(fabric: Fabric) -> dict[str, Any]:
    return {field.name: getattr(fabric, field.name) for field in fields(Fabric)}


def rated_gbps(fabric: Fabric, links: Links, chosen: NDArray[np.integer]) -> NDArray[np.float64]:
    """What a library takes these links to carry: it does not see that one is slow."""
    left = fabric.speed_left[chosen // 2] if isinstance(fabric, DamagedFabric) else 1.0
    gbps: NDArray[np.float64] = links.gbps[chosen] / left
    return gbps


def with_faults(fabric: Fabric, given: Faults, seed: int) -> Fabric:
    """The fabric itself, if there are none."""
    if not given.has_faults:
        return fabric
    finder = _Finder(fabric)
    faults, factor = tuple(finder.faults(given, seed)), np.ones(len(fabric.cables))
    for fault in faults:
        factor[fault.cables] *= fault.factor
    gpu_speed = np.ones(fabric.gpus)
    for gpu, speed in given.slow_gpu:
        gpu_speed[finder.gpus("--slow-gpu", gpu)] = speed
    old, kept = fabric.cables, np.flatnonzero(factor)
    own = _fields(fabric)
    own["cables"] = replace(old, gbps=old.gbps * factor).take(kept)
    own["warnings"] = (*fabric.warnings, *finder.notes)
    return DamagedFabric(
        **own,
        healthy=fabric,
        faults=faults,
        kept=kept,
        speed_left=factor[kept],
        gpu_speed=gpu_speed,
        failed_gpus=tuple(
            gpu for each in given.fail_gpu for gpu in finder.gpus("--fail-gpu", each)
        ),
    )


class _Finder:
    """Finds the cables that each fault names."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._ends, self._gpus = fabric, fabric.cables.ends, fabric.gpus
        self._namer = Namer(fabric)
        self.notes: list[str] = []

    def faults(self, given: Faults, seed: int) -> Iterator[Fault]:
        for ends in given.fail_link:
            name = f"--fail-link {'-'.join(map(str, ends))}"
            yield Fault(name, self._of_link(name, *ends), 0.0)
        for *link, factor in given.degrade_link:
            name = f"--degrade-link {'-'.join(map(str, link))}={factor:g}"
            yield Fault(name, self._of_link(name, *link), factor)
        for noun, find, failed, slowed in (
            ("switch", self._of_switch, given.fail_switch, given.slow_switch),
            ("nic", self._of_nics, given.fail_nic, given.slow_nic),
        ):
            for node in failed:
                yield Fault(name := f"--fail-{noun} {node}", find(name, node), 0.0)
            for node, factor in slowed:
                yield Fault(name := f"--slow-{noun} {node}={factor:g}", find(name, node), factor)
        if given.fail_fraction:
            yield self._at_random(given.fail_fraction, seed)

    def gpus(self, name: str, gpu: int | str) -> list[int]:
        if isinstance(gpu, str):
            nodes, port = self._found(name, gpu)
            if port or nodes[0] >= self._gpus:
                raise self._error(
                    name, f"{quoted(gpu)} is no GPU", "Name a host, or one GPU as host:3"
                )
            return nodes
        if gpu >= self._gpus:
            raise self._error(name, f"there is no GPU {gpu}", f"The GPUs are 0-{self._gpus - 1}")
        return [gpu]

    def _found(self, name: str, part: str) -> tuple[list[int], str | None]:
        try:
            return self._namer.find(part)
        except InputError as error:
            raise self._error(name, error.cause, error.fix or "") from None

    def _named_cables(self, name: str, part: str) -> _Indices:
        """Those outside servers, of a host, a GPU, a NIC, a switch or a port."""
        nodes, port = self._found(name, part)
        at = self._nic_cables if nodes[0] < self._gpus else self._at
        cables, ports = (
            np.unique(np.concatenate([at(node)[0] for node in nodes])),
            self._fabric.cables.ports,
        )
        if port is None:
            return cables
        own = np.isin(self._ends[cables], nodes)
        labels = (
            np.array([""] * len(cables)) if ports is None else ports[cables, own.argmax(axis=1)]
        )
        if not (is_named := np.char.lower(labels) == port.lower()).any():
            known = listed(sorted({*labels.tolist()} - {""}, key=natural_order))
            fix = f"It has {known}" if known else "Its ports have no names; a GPU is host:3"
            raise self._error(name, f"{quoted(part)} has no cable", fix)
        chosen: _Indices = cables[is_named]
        return chosen

    def _of_link(self, name: str, *ends: Any) -> _Indices:
        """Names may hold dashes, so each dash is tried as the one between the two ends."""
        if len(ends) == 2:
            return self._between(name, *ends)
        text, errors = ends[0], []
        splits = [(text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign == "-"]
        for parts in [*splits, (text,)]:
            if len(parts) == 2 and not self._namer.knows(parts[0]):
                continue
            try:
                cables = reduce(np.intersect1d, (self._named_cables(name, part) for part in parts))
            except InputError as error:
                errors.append(error)
                continue
            if len(parts) == 1 and ":" not in text:
                raise self._error(name, f"{quoted(text)} is no link", "Write A-B, or a port as A:7")
            if not len(cables):
                raise self._error(name, f"no cable joins {' and '.join(parts)}", "Check the names")
            if len(cables) > 1 and ":" not in text:
                self.notes.append(f"{name} applies to all {len(cables)} links between those two.")
            return cables
        raise errors[0]

    def _error(self, name: str, cause: str, fix: str) -> InputError:
        return InputError(f"{name}: {cause}", fix, self._fabric.path)

    @cached_property
    def _by_node(self) -> tuple[_Indices, _Indices]:
        ends = self._ends.ravel()
        first = np.r_[0, np.cumsum(np.bincount(ends, minlength=len(self._fabric.node_kind)))]
        return first, np.argsort(ends, kind="stable") // 2

    def _at(self, node: int) -> tuple[_Indices, _Indices]:
        """A node's cables, and their other ends."""
        first, cable = self._by_node
        cables = cable[first[node] : first[node + 1]]
        return cables, self._ends[cables].sum(axis=1) - node

    def _between(self, name: str, low: int, high: int) -> _Indices:
        if high >= (nodes := len(self._fabric.node_kind)):
            raise self._error(name, f"there is no node {high}", f"The nodes are 0-{nodes - 1}")
        cables, peers = self._at(low)
        if high not in peers:
            known = np.unique(peers)[:_MOST_PEERS_SHOWN]
            linked = name_ids(known, "node", "nodes") if len(known) else "nothing"
            cause = f"there is no link between nodes {low} and {high}"
            raise self._error(name, cause, f"Node {low} is linked to {linked}")
        if (count := np.count_nonzero(peers == high)) > 1:
            self.notes.append(f"{name} applies to all {count} cables between those nodes.")
        if low < self._gpus and self._fabric.node_kind[high] == NodeKind.SWITCH:
            cables, peers = self._nic_cables(low)
        between: _Indices = cables[peers == high]
        return between

    def _of_switch(self, name: str, node: int | str) -> _Indices:
        if isinstance(node, str):
            if self._found(name, node)[0][0] < self._gpus or ":" in node:
                raise self._error(name, f"{quoted(node)} is no switch", "Name a switch")
            return self._named_cables(name, node)
        kinds = self._fabric.node_kind
        if not self._gpus <= node < len(kinds):
            cause = f"node {node} is a GPU" if node < self._gpus else f"there is no node {node}"
            known = [
                name_ids(ids, noun, f"{noun}es")
                for kind, noun in ((NodeKind.NVSWITCH, "NVSwitch"), (NodeKind.SWITCH, "switch"))
                if len(ids := np.flatnonzero(kinds == kind))
            ]
            raise self._error(name, cause, f"The fabric has {' and '.join(known) or 'no switch'}")
        return self._at(node)[0]

    def _of_nics(self, name: str, gpu: int | str) -> _Indices:
        if isinstance(gpu, int):
            cables, part = self._nic_cables(*self.gpus(name, gpu))[0], f"GPU {gpu}"
        elif self._found(name, part := gpu)[0][0] < self._gpus:
            cables = self._named_cables(name, gpu)
        else:
            raise self._error(name, f"{quoted(gpu)} is no NIC", "Name it as host:mlx5_0")
        if not len(cables):
            raise self._error(name, f"{part} has no NIC", "Name a GPU that has one")
        return cables

    def _nic_cables(self, gpu: int) -> tuple[_Indices, _Indices]:
        """With those of the GPUs that share its NIC, each of which has a share of the speed."""
        size = self._fabric.gpus_per_server
        nics = self._fabric.shared_nics_per_server or size
        server = range(gpu - gpu % size, min(gpu - gpu % size + size, self._gpus))
        users = [self._at(each) for each in server if each * nics // size == gpu * nics // size]
        cables, peers = map(np.concatenate, zip(*users, strict=True))
        to_network = self._fabric.node_kind[peers] == NodeKind.SWITCH
        return cables[to_network], peers[to_network]

    def _at_random(self, fraction: float, seed: int) -> Fault:
        """Under one seed, a larger fraction fails the same links and more."""
        is_switch = self._fabric.node_kind == NodeKind.SWITCH
        among = np.flatnonzero(is_switch[self._ends[:, 0]] & is_switch[self._ends[:, 1]])
        count, name = int(fraction * len(among) + 0.5), f"--fail-fraction {fraction:g}"
        self.notes.append(
            f"{name} fails {count:,} of the {counted(len(among), 'link')} between switches."
        )
        draws = np.random.default_rng(seed).random(len(among))
        chosen = among[np.sort(np.argpartition(draws, count - 1)[:count])] if count else among[:0]
        return Fault(f"{name} with --seed {seed}", chosen, 0.0)

"""What faults do to a fabric: failed cables are taken out, and slow ones lose speed."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.topology.connectivity import name_ids
from simflow.topology.fabric import Cables, Fabric, NodeKind
from simflow.topology.fault_options import Faults
from simflow.topology.links import Links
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
        gpu_speed[finder.gpu("--slow-gpu", gpu)] = speed
    old, kept = fabric.cables, np.flatnonzero(factor)
    gbps = (old.gbps * factor)[kept]
    own = {field.name: getattr(fabric, field.name) for field in fields(Fabric)}
    own["cables"] = Cables(old.ends[kept], gbps, old.latency_us[kept], old.error_rate[kept])
    own["warnings"] = (*fabric.warnings, *finder.notes)
    return DamagedFabric(
        **own,
        healthy=fabric,
        faults=faults,
        kept=kept,
        speed_left=factor[kept],
        gpu_speed=gpu_speed,
        failed_gpus=tuple(finder.gpu("--fail-gpu", gpu) for gpu in given.fail_gpu),
    )


class _Finder:
    """Finds the cables that each fault names."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._ends, self._gpus = fabric, fabric.cables.ends, fabric.gpus
        self.notes: list[str] = []

    def faults(self, given: Faults, seed: int) -> Iterator[Fault]:
        for a, b in given.fail_link:
            yield Fault(name := f"--fail-link {a}-{b}", self._between(name, a, b), 0.0)
        for a, b, factor in given.degrade_link:
            name = f"--degrade-link {a}-{b}={factor:g}"
            yield Fault(name, self._between(name, a, b), factor)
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

    def gpu(self, name: str, gpu: int) -> int:
        if gpu >= self._gpus:
            raise self._error(name, f"there is no GPU {gpu}", f"The GPUs are 0-{self._gpus - 1}")
        return gpu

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

    def _of_switch(self, name: str, node: int) -> _Indices:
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

    def _of_nics(self, name: str, gpu: int) -> _Indices:
        if not len(cables := self._nic_cables(self.gpu(name, gpu))[0]):
            raise self._error(name, f"GPU {gpu} has no NIC", "Name a GPU that has one")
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

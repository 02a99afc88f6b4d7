"""Finds the cables that are missing, slow or in the wrong port, by comparing like with like."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simflow.topology.cabling.parts import commonest, usual_count
from simflow.topology.cabling.rails import ABSENT, Rails
from simflow.topology.connectivity import Regions, islands
from simflow.topology.fabric import Fabric
from simflow.topology.links import Links, Tier
from simflow.topology.naming import Namer, chassis_of, listed
from simflow.topology.wiring import gpus_of_nic
from simflow.units import counted, format_speed

MAX_AUDITED_GPUS = 1 << 16
_LEAST_ALIKE = 3
"""How many times as many servers must be cabled another way, for that way to be the right one."""

_Row = tuple[int, ...]
NewCable = tuple[int, int, float]


class Defect(NamedTuple):
    kind: str
    where: str
    summary: str
    switches: Sequence[int] = ()
    """Those to mark in a picture."""
    gpus: Sequence[int] = ()
    """The first GPUs of the NICs whose traffic it may hold back."""
    removed: Sequence[int] = ()
    added: Sequence[NewCable] = ()
    """With `removed`, the repair."""
    likeness: Hashable = None
    """Equal for defects that cost the same."""
    lost_gbps: float | None = None
    """Where there is no repair to simulate."""


class Audit:
    def __init__(self, fabric: Fabric, links: Links, regions: Regions, rails: Rails) -> None:
        self._fabric, self._links, self._rails = fabric, links, rails
        self._tier, self._is_site_link = regions.tier.tolist(), regions.is_site_link
        self._namer, self._size = Namer(fabric), fabric.gpus_per_server
        self._gbps = links.gbps[::2]
        self._is_dump = bool(fabric.names and fabric.names.switches)

    def defects(self) -> Iterator[Defect]:
        yield from self._unreachable()
        if self._fabric.names and self._fabric.names.cables_are_assumed:
            return
        if self._rails.leaf.size and self._fabric.servers > 1:
            yield from self._miscabled_servers()
            yield from self._slow_nics()
        yield from self._uplinks()
        yield from self._slow_trunks()

    def _unreachable(self) -> Iterator[Defect]:
        island = islands(self._fabric, self._links)[: self._fabric.gpus : self._size]
        if len(apart := np.flatnonzero(island != commonest(island.tolist()))):
            lost = self._rails.cable[apart]
            where = self._namer.servers(apart)
            summary = f"No cable joins {where} to the other servers."
            yield Defect("unreachable", where, summary, lost_gbps=self._gbps[lost[lost >= 0]].sum())

    @cached_property
    def _nic_gbps(self) -> list[float]:
        """The usual speed in each column."""
        cable = self._rails.cable
        overall = commonest(self._gbps[cable[cable >= 0]].tolist())
        return [
            max(
                overall if self._is_dump else 0,
                commonest(self._gbps[own[own >= 0]].tolist() or [overall]),
            )
            for own in cable.T
        ]

    def _miscabled_servers(self) -> Iterator[Defect]:
        rows: list[_Row] = list(map(tuple, self._rails.leaf.tolist()))
        counts, with_leaf = Counter(rows), defaultdict(set)
        for row in counts:
            for leaf in set(row) - {ABSENT}:
                with_leaf[leaf].add(row)
        models = {
            row: _model(row, {like for leaf in row for like in with_leaf[leaf]}, counts)
            for row in counts
        }
        without_leaf = defaultdict[tuple[_Row, int], list[int]](list)
        for server, row in enumerate(rows):
            model = models[row]
            for column, (leaf, right) in enumerate(_aligned(row, model, self._rails.gpu.tolist())):
                if leaf == ABSENT:
                    yield self._missing_nic(server, column, right)
                    without_leaf[row, column] += [server] * (right == ABSENT)
                elif right not in (leaf, ABSENT):
                    yield self._wrong_leaf(
                        server, row.index(leaf) if row[column] != leaf else column, right, model
                    )
                elif self._tier[leaf] > 1:
                    where = self._namer.cable(self._rails.cable[server, column])
                    summary = (
                        f"{self._nic(server, column)} is cabled to {self._namer.switch(leaf)}, "
                        "which is a spine."
                    )
                    yield Defect("host_on_spine", where, summary, [leaf], lost_gbps=0)
        for (row, column), servers in without_leaf.items():
            has_others = (self._rails.leaf[:, column] >= 0).any()
            if len(servers) >= _LEAST_ALIKE and len(set(row)) == len(row) and has_others:
                where = self._namer.servers(np.array(servers))
                summary = (
                    f"All {len(servers)} servers under {self._namer.switch(max(row))} lack "
                    f"{self._label(servers[0], column) or 'the same NIC'}, so that rail's leaf is "
                    "probably down."
                )
                lost_gbps = len(servers) * self._nic_gbps[column]
                yield Defect("missing_switch", where, summary, lost_gbps=lost_gbps)

    def _label(self, server: int, column: int) -> str:
        """A missing NIC's is that of a server whose other NICs have the same names."""
        if (labels := self._labels) is None:
            return ""
        own = labels[server]
        alike = labels[((labels == own) | (own == "")).all(axis=1), column]
        return str(own[column] or max(alike))

    @cached_property
    def _labels(self) -> np.typing.NDArray[np.str_] | None:
        ports, cable = self._fabric.cables.ports, self._rails.cable
        return None if ports is None else np.where(cable >= 0, ports[cable, 0], "")

    def _nic(self, server: int, column: int) -> str:
        if label := self._label(server, column):
            return f"{self._namer.host(server)}:{label}"
        return f"the NIC of {self._namer.gpu(self._owner(server, column))}"

    def _owner(self, server: int, column: int) -> int:
        return server * self._size + int(self._rails.gpu[column])

    def _nic_cables(self, server: int, column: int, leaf: int, gbps: float) -> list[NewCable]:
        nics = self._fabric.shared_nics_per_server or self._size
        users = gpus_of_nic(int(self._rails.gpu[column]) * nics // self._size, nics, self._size)
        return [(server * self._size + gpu, leaf, gbps / len(users)) for gpu in users]

    def _present(self, server: int, column: int) -> list[int]:
        """A NIC's cable, or the cables that stand for the shares of its GPUs."""
        first, ends = int(self._rails.cable[server, column]), self._fabric.cables.ends
        if not self._fabric.shared_nics_per_server:
            return [first]
        leaf = self._rails.leaf[server, column]
        users = [gpu for gpu, _, _ in self._nic_cables(server, column, leaf, 0)]
        return np.flatnonzero(np.isin(ends.min(1), users) & (ends.max(1) == leaf)).tolist()

    def _missing_nic(self, server: int, column: int, leaf: int) -> Defect:
        where, gbps = self._nic(server, column), self._nic_gbps[column]
        present = int(np.count_nonzero(self._rails.leaf[server] >= 0))
        summary = (
            f"{self._namer.host(server)} has {present} of {len(self._rails.gpu)} NICs: {where} is "
            "missing"
        )
        if leaf == ABSENT:
            return Defect("missing_nic", where, f"{summary}.", lost_gbps=gbps)
        return Defect(
            "missing_nic",
            where,
            f"{summary} from {self._namer.switch(leaf)}.",
            [leaf],
            [self._owner(server, column)],
            added=self._nic_cables(server, column, leaf, gbps),
            likeness=gbps,
        )

    def _wrong_leaf(self, server: int, column: int, right: int, model: _Row) -> Defect:
        leaf, name = int(self._rails.leaf[server, column]), self._namer.switch
        cable, rails = self._rails.cable[server, column], np.nonzero(self._rails.leaf == leaf)[1]
        is_rail = len(set(model)) > 1 and commonest(rails.tolist()) != column
        kind = (
            "host_on_spine" if self._tier[leaf] > 1 else "wrong_rail" if is_rail else "wrong_leaf"
        )
        return Defect(
            kind,
            self._namer.cable(cable) if self._is_dump else self._nic(server, column),
            f"{self._nic(server, column)} is cabled to {name(leaf)}, but belongs on {name(right)}.",
            [leaf],
            [self._owner(server, column)],
            self._present(server, column),
            self._nic_cables(server, column, right, self._gbps[cable]),
            kind,
        )

    def _slow_nics(self) -> Iterator[Defect]:
        cable = self._rails.cable
        is_slow = (cable >= 0) & (self._gbps[cable] < np.array(self._nic_gbps) * (1 - 1e-6))
        for server, column in np.argwhere(is_slow).tolist():
            leaf, usual = int(self._rails.leaf[server, column]), self._nic_gbps[column]
            gbps = float(self._gbps[cable[server, column]])
            yield Defect(
                "slow_link",
                self._namer.cable(cable[server, column]),
                f"The link of {self._nic(server, column)} to {self._namer.switch(leaf)} "
                f"{_rate(gbps, usual)}.",
                [leaf],
                [self._owner(server, column)],
                self._present(server, column),
                self._nic_cables(server, column, leaf, usual),
                (gbps, usual),
            )

    @cached_property
    def _trunks(self) -> list[tuple[int, int, int]]:
        """Each cable between switches, with its lower end and its upper one."""
        cables = np.flatnonzero((self._links.tier[::2] == Tier.UPLINK) & ~self._is_site_link)
        ends = self._fabric.cables.ends[cables].tolist()
        return [
            (cable, *((a, b) if self._tier[a] <= self._tier[b] else (b, a)))
            for cable, (a, b) in zip(cables.tolist(), ends, strict=True)
        ]

    @cached_property
    def _trunk_gbps(self) -> dict[int, float]:
        """The usual speed above each tier."""
        speeds = defaultdict(list)
        for cable, low, _ in self._trunks:
            speeds[self._tier[low]].append(float(self._gbps[cable]))
        return {tier: commonest(own) for tier, own in speeds.items()}

    def _below(self, switch: int) -> list[int]:
        """The first GPUs of the NICs under a switch."""
        switches = {switch}
        for tier in range(self._tier[switch] - 1, 0, -1):
            switches = {
                low for _, low, up in self._trunks if up in switches and self._tier[low] == tier
            }
        servers, columns = np.nonzero(np.isin(self._rails.leaf, list(switches)))
        return sorted(set((servers * self._size + self._rails.gpu[columns]).tolist()))

    def _slow_trunks(self) -> Iterator[Defect]:
        for cable, low, high in self._trunks:
            gbps, usual = float(self._gbps[cable]), self._trunk_gbps[self._tier[low]]
            if gbps < usual * (1 - 1e-6):
                ends, gpus = " to ".join(map(self._namer.switch, (low, high))), self._below(low)
                yield Defect(
                    "slow_link",
                    self._namer.cable(cable),
                    f"A link from {ends} {_rate(gbps, usual)}.",
                    [low, high],
                    gpus,
                    [cable],
                    [(low, high, usual)],
                    (gbps, usual, len(gpus)),
                )

    def _uplinks(self) -> Iterator[Defect]:
        by_tier: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for _, low, high in self._trunks:
            # Above the leaves, a generated fabric has as many uplinks as its pod needs.
            if 0 < self._tier[low] < self._tier[high] and (self._is_dump or self._tier[low] == 1):
                by_tier[self._tier[low]][low].append(high)
        for tier, above in by_tier.items():
            for leaf in np.unique(self._rails.leaf).tolist() if tier == 1 else ():
                if leaf >= 0 and self._tier[leaf] == 1:
                    above.setdefault(leaf, [])
            yield from self._uplinks_of(tier, above)

    def _uplinks_of(self, tier: int, above: dict[int, list[int]]) -> Iterator[Defect]:
        """A bundle is the cables to one switch, or to one chassis."""
        name, usual = self._namer.switch, usual_count([len(own) for own in above.values()])
        chip = {chassis_of(name(peer)): peer for own in above.values() for peer in own}
        bundles = {
            low: Counter(chassis_of(name(peer)) for peer in own) for low, own in above.items()
        }
        shapes = Counter(frozenset(own.items()) for own in bundles.values() if own.total() == usual)
        models = [(Counter(dict(shape)), count) for shape, count in shapes.most_common()]
        for low, own in bundles.items():
            model, count = max(
                models, key=lambda each: (2 * (each[0] & own).total() > own.total(), each[1])
            )
            is_rare = count >= _LEAST_ALIKE * shapes[frozenset(own.items())]
            is_uneven = own.total() == usual and is_rare and own.keys() <= model.keys()
            if not (short := model - own) or not (own.total() < usual or is_uneven):
                continue
            detail = ", ".join(
                f"{own[peer]} of {model[peer]} to {peer}" for peer in sorted(short)[:6]
            )
            detail += f", and {len(short) - 6} more" * (len(short) > 6)
            state = (
                "has its uplinks unevenly spread"
                if is_uneven
                else f"has {own.total()} of {counted(usual, 'uplink')}"
            )
            near = chip | {chassis_of(name(peer)): peer for peer in above[low]}
            gpus, gbps = self._below(low), self._trunk_gbps[tier]
            yield Defect(
                "uneven_bundle" if is_uneven else "missing_uplink",
                f"{name(low)} to {listed(sorted(short))}",
                f"{name(low)} {state}: {detail}.",
                [low],
                gpus,
                self._cables_to(low, (own - model).elements()) if is_uneven else [],
                [(low, near[peer], gbps) for peer in sorted(short.elements())][
                    : None if is_uneven else usual - own.total()
                ],
                (own.total(), usual, len(gpus)),
            )

    def _cables_to(self, switch: int, peers: Iterable[str]) -> list[int]:
        cables = defaultdict(list)
        for cable, low, high in self._trunks:
            if low == switch:
                cables[chassis_of(self._namer.switch(high))].append(cable)
        return [cables[peer].pop() for peer in peers]


def _rate(gbps: float, usual_gbps: float) -> str:
    return f"runs at {format_speed(gbps)}, where its peers run at {format_speed(usual_gbps)}"


def _model(row: _Row, related: set[_Row], counts: Counter[_Row]) -> _Row:
    """The leaves that this server should have: those of many servers that are nearly alike."""
    own = Counter(leaf for leaf in row if leaf != ABSENT)

    def is_model(other: _Row) -> bool:
        shared = (Counter(other) & own).total()
        only_adds = shared == own.total() and other.count(ABSENT) < row.count(ABSENT)
        return only_adds or (
            counts[other] >= _LEAST_ALIKE * counts[row] and 2 * shared > own.total()
        )

    def agreement(other: _Row) -> tuple[int, int, _Row]:
        return counts[other], sum(a == b for a, b in zip(row, other, strict=True)), other

    return max(filter(is_model, related), key=agreement, default=row)


def _aligned(row: _Row, model: _Row, gpu_of_column: list[int]) -> list[tuple[int, int]]:
    """Each column's leaf and the model's. The ports of one GPU may come in any order."""
    aligned = list(row)
    for gpu in (
        {gpu for gpu, count in Counter(gpu_of_column).items() if count > 1} if row != model else ()
    ):
        columns = [column for column, own in enumerate(gpu_of_column) if own == gpu]
        have, due = (Counter(each[column] for column in columns) for each in (row, model))
        right, others = have & due, list((have - due).elements())
        for column in columns:
            aligned[column] = model[column] if right[model[column]] > 0 else others.pop()
            right[model[column]] -= 1
    return list(zip(aligned, model, strict=True))

"""Where a simulation's bytes went: the busiest links, and who sent how much to whom."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from simflow.collectives.pattern import Pairs
from simflow.engine.cluster import Cluster
from simflow.engine.patterns import LoadedPattern
from simflow.engine.simulate import Simulation
from simflow.graph.tasks import Members, TaskGraph
from simflow.names import Phase
from simflow.results.network import HotLink
from simflow.results.traffic import OpTraffic, check_flow_count
from simflow.topology.links import Tier
from simflow_native.jit import Floats, Ints, Longs

_LISTED = {Tier.UPLINK: 6, Tier.NIC: 3}


class Load(NamedTuple):
    who: str
    link: Ints
    """Each at most once."""
    bytes_per_us: Floats


def loads_of(simulation: Simulation, uses: Floats, who: str | None = None) -> Iterator[Load]:
    """`uses` is how often each task runs in a microsecond. By default, `who` is its collective."""
    graph, parts = simulation.graph, int(simulation.graph.tasks.part.max()) + 1
    key = (graph.tasks.communication.astype(np.int64) + 1) * parts + graph.tasks.part
    counts = np.bincount(key, uses)[parts:]
    sent: dict[tuple[str, LoadedPattern, int], float] = defaultdict(float)
    for each in np.flatnonzero(counts).tolist():
        index, part = divmod(each, parts)
        if transfer := simulation.transfers[index]:
            communication = graph.communications[index]
            name = who or f"{communication.members.name} {communication.collective}"
            sent[name, transfer.loaded, part] += counts[each] * transfer.hop_bytes
    for (name, loaded, part), hop_bytes in sent.items():
        own = loaded.links_of(part)
        yield Load(name, loaded.fabric_link[own], np.multiply(loaded.link_load[own], hop_bytes))


def hot_links(cluster: Cluster, loads: Iterable[Load]) -> list[HotLink]:
    """A few between switches and a few of NICs, which would otherwise crowd each other out."""
    links, loads = cluster.links, list(loads)
    utilization = np.zeros(len(links.tier))
    for load in loads:
        np.add.at(utilization, load.link, load.bytes_per_us)
    utilization /= links.bytes_per_us
    found = []
    for tier, count in _LISTED.items():
        used = np.flatnonzero((links.tier == tier) & (utilization > 0))
        found.append(used[_largest(utilization[used], count)])
    hottest = np.concatenate(found)
    shares: dict[int, Counter[str]] = {link: Counter() for link in hottest.tolist()}
    is_listed = np.zeros(len(utilization), np.bool_)
    is_listed[hottest] = True
    for load in loads:
        for entry in np.flatnonzero(is_listed.take(load.link) & (load.bytes_per_us > 0)):
            link = int(load.link[entry])
            shares[link][load.who] += load.bytes_per_us[entry] / links.bytes_per_us[link]
    return [
        HotLink(
            link=cluster.blame.link(link),
            utilization=utilization[link],
            loaded_by=dict(shares[link].most_common()),
        )
        for link in sorted(shares, key=lambda link: -utilization[link].round(9))
    ]


def _largest(values: Floats, count: int) -> Longs:
    """Of those above 0. Of equal ones, the first; a full sort would be slow on millions."""
    chosen: list[int] = []
    while len(chosen) < count and len(values) and values[index := int(values.argmax())] > 0:
        chosen.append(index)
        values[index] = 0
    return np.array(chosen, np.int64)


def check_exportable(graph: TaskGraph, cluster: Cluster) -> None:
    """Refuse too large an export before anything is routed."""
    transfers = filter(None, map(cluster.transfer, graph.communications))
    check_flow_count(max((each.listed.schedule.hops for each in transfers), default=0))


def traffic_of(simulation: Simulation, named: Iterable[tuple[int, str, Phase]]) -> list[OpTraffic]:
    """Of tasks that communicate, each with its name and phase."""
    graph, timeline, found = simulation.graph, simulation.timeline, []
    all_pairs = cache(_all_pairs)
    pairs_of = cache(
        lambda members, loaded, part: _of_part(all_pairs(loaded), members, loaded, part)
    )
    for task, name, phase in named:
        index = graph.tasks.communication[task]
        if transfer := simulation.transfers[index]:
            members, listed = graph.communications[index].members, transfer.listed
            pairs = pairs_of(members, listed.loaded, graph.tasks.part[task])
            start_us = float(timeline.start_us[task])
            finish_us = start_us + float(timeline.time_us[task])
            found.append(OpTraffic(name, phase, start_us, finish_us, *pairs, listed.hop_bytes))
    return found


def _all_pairs(loaded: LoadedPattern) -> Pairs:
    pattern = loaded.pattern
    pairs = pattern.list_pairs() if pattern.list_pairs else pattern.pairs
    assert pairs is not None
    return pairs


def _of_part(pairs: Pairs, members: Members, loaded: LoadedPattern, part: int) -> Pairs:
    if members.parts == 1:
        return pairs
    if members.one_way:  # A GPU is in several of its parts, and a pair is a hop.
        return Pairs._make(column[loaded.hops_of(part)] for column in pairs)
    own = np.isin(pairs.source, members.gpus.reshape(members.parts, -1)[part])
    return Pairs._make(column[own] for column in pairs)

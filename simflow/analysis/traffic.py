"""Who sent how much to whom, for export."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from simflow.collectives.pattern import Pairs
from simflow.engine.cluster import Cluster
from simflow.engine.patterns import LoadedPattern
from simflow.engine.simulate import Simulation
from simflow.graph.tasks import Members, TaskGraph
from simflow.names import Phase
from simflow.results.traffic import OpTraffic, check_flow_count


def check_exportable(graph: TaskGraph, cluster: Cluster) -> None:
    """Refuse too large an export before anything is routed."""
    transfers = filter(None, map(cluster.transfer, graph.communications))
    check_flow_count(max((each.listed.schedule.hops for each in transfers), default=0))


def traffic_of(simulation: Simulation, named: Iterable[tuple[int, str, Phase]]) -> list[OpTraffic]:
    """Of tasks that communicate, each with its name and phase."""
    graph, timeline, pairs_of, found = simulation.graph, simulation.timeline, cache(_pairs), []
    for task, name, phase in named:
        index = graph.tasks.communication[task]
        if transfer := simulation.transfers[index]:
            members, listed = graph.communications[index].members, transfer.listed
            pairs = pairs_of(members, listed.loaded, graph.tasks.part[task])
            start_us = float(timeline.start_us[task])
            finish_us = start_us + float(timeline.time_us[task])
            found.append(OpTraffic(name, phase, start_us, finish_us, *pairs, listed.hop_bytes))
    return found


def _pairs(members: Members, loaded: LoadedPattern, part: int) -> Pairs:
    pairs = loaded.pattern.pairs
    assert pairs is not None
    if members.parts == 1:
        return pairs
    if members.one_way:  # A GPU is in several of its parts, and a pair is a hop.
        return Pairs._make(column[loaded.hops_of(part)] for column in pairs)
    own = np.isin(pairs.source, members.gpus.reshape(members.parts, -1)[part])
    return Pairs._make(column[own] for column in pairs)

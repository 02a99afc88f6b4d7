"""Shortest paths in one graph: a hashed one, or an even spread over all."""

from typing import NamedTuple

import numpy as np

from simflow_native.distances import Graph, hops_between
from simflow_native.jit import Floats, Ints, Longs, inlined, outlined


class LinkLoads(NamedTuple):
    """Loads being added up, with a list of the links that have any."""

    latency: Floats
    load: Floats
    loaded: Ints
    loaded_count: Longs


class Walker(NamedTuple):
    """A graph, and room to find paths in it."""

    graph: Graph
    listed_for: Ints
    """The target for which each node's next hops were last listed."""
    choices: Ints
    next_hops: Ints
    """Indices into `graph.link`, a node's from its `first_link` on."""
    poured: Floats
    """Load waiting at each node to be spread."""
    delay: Floats
    """The longest latency that this load has met."""
    wet: Ints
    wet_count: Longs


def new_link_loads(latency: Floats) -> LinkLoads:
    count = len(latency)
    return LinkLoads(latency, np.zeros(count), np.empty(count, np.int32), np.zeros(1, np.int64))


def new_walker(graph: Graph) -> Walker:
    count = len(graph.component)
    return Walker(
        graph,
        np.full(count, -1, np.int32),
        np.empty(count, np.int32),
        np.empty(len(graph.link), np.int32),
        np.zeros(count),
        np.zeros(count),
        np.empty(count, np.int32),
        np.zeros(1, np.int64),
    )


@inlined
def mix(key: np.uint64, value: int) -> np.uint64:
    """A hash of both, by the finaliser of SplitMix64."""
    key = (key ^ np.uint64(value)) + np.uint64(0x9E3779B97F4A7C15)
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> np.uint64(31))


@inlined
def pick(key: np.uint64, choices: int) -> np.int64:
    return np.int64(((key >> np.uint64(32)) * np.uint64(choices)) >> np.uint64(32))


@inlined
def add_load(loads: LinkLoads, link: int, load: float) -> float:
    """Returns the link's latency."""
    if loads.load[link] == 0:
        loads.loaded[loads.loaded_count[0]] = link
        loads.loaded_count[0] += 1
    loads.load[link] += load
    return float(loads.latency[link])


@inlined
def walk(
    walker: Walker, loads: LinkLoads, node: int, target: int, key: np.uint64, load: float
) -> float:
    """Load the one shortest path that `key` hashes to. Returns its latency."""
    graph, latency = walker.graph, 0.0
    while node != target:
        choices = _list_next_hops(walker, node, target)
        choice = pick(mix(key, node), choices) if choices > 1 else 0
        place = walker.next_hops[graph.first_link[node] + choice]
        latency += add_load(loads, graph.link[place], load)
        node = graph.neighbour[place]
    return latency


@inlined
def pour(walker: Walker, node: int, load: float, delay: float) -> None:
    """Put load at a node, for the next `spread`."""
    if walker.poured[node] == 0:
        walker.wet[walker.wet_count[0]] = node
        walker.wet_count[0] += 1
        walker.delay[node] = delay
    walker.poured[node] += load
    walker.delay[node] = max(walker.delay[node], delay)


@outlined
def spread(walker: Walker, loads: LinkLoads, target: int) -> float:
    """Move all poured load to `target`, split evenly at each node. Returns the longest latency."""
    graph, farthest = walker.graph, 0
    if walker.wet_count[0] == 0:
        return 0.0
    for node in walker.wet[: walker.wet_count[0]]:
        farthest = max(farthest, hops_between(graph, node, target))
    for distance in range(farthest, 0, -1):
        for node in walker.wet[: walker.wet_count[0]]:
            if hops_between(graph, node, target) != distance:
                continue
            first, choices = graph.first_link[node], _list_next_hops(walker, node, target)
            load = walker.poured[node] / choices
            for place in walker.next_hops[first : first + choices]:
                delay = walker.delay[node] + add_load(loads, graph.link[place], load)
                pour(walker, graph.neighbour[place], load, delay)
    for node in walker.wet[: walker.wet_count[0]]:
        walker.poured[node] = 0
    walker.wet_count[0] = 0
    return float(walker.delay[target])


@inlined
def _list_next_hops(walker: Walker, node: int, target: int) -> int:
    if walker.listed_for[node] != target:
        graph = walker.graph
        row, first, choices = graph.row[target], graph.first_link[node], 0
        nearer = graph.hops[row + graph.column[node]] - 1
        for place in range(first, graph.first_link[node + 1]):
            neighbour = graph.neighbour[place]
            if graph.hops[row + graph.column[neighbour]] == nearer and (
                neighbour == target or graph.forwards[neighbour]
            ):
                walker.next_hops[first + choices] = place
                choices += 1
        walker.listed_for[node], walker.choices[node] = target, choices
    return int(walker.choices[node])

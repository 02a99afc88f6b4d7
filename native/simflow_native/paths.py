"""Shortest paths in one graph: a hashed one, or an even spread over all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow_native.distances import UNREACHABLE, Graph
from simflow_native.jit import Flags, Floats, Ints, Records, inlined, outlined, records, widened

_MOST_RUNS = 1 << 25  # A larger table has few twins, so its runs would seldom be used twice.
_NOTHING = np.iinfo(np.int32).min
_LINK = np.dtype([("load", "f8"), ("latency", "f8"), ("head", "i8")])
_NODE = np.dtype(
    [
        ("row", "i8"),
        ("column", "i4"),
        ("component", "i4"),
        ("first_arc", "i4"),
        ("end_arc", "i4"),
        ("listed_for", "i4"),  # what its next hops lead to: a row of hops, or ~target if adjacent
        ("choices", "i4"),
        ("poured", "f8"),  # load waiting here to be spread
        ("delay", "f8"),  # the longest latency that this load has met
        ("forwards", "?"),
        ("single_arcs", "?"),  # known to have no two arcs to one neighbour
        ("found_at", "i4"),  # which of its own arcs the last neighbour had to this node
    ],
    align=True,
)
# A node's first `choices` arcs have, as next_hop, the indices of its arcs towards the target.
_ARC = np.dtype([("link", "i4"), ("neighbour", "i4"), ("next_hop", "i4"), ("weight", "f4")])


class LinkLoads(NamedTuple):
    """Loads being added up."""

    links: Records
    loaded: Ints
    """A count, then that many links that have a load."""


class Walker(NamedTuple):
    """A graph, and room to find paths in it."""

    nodes: Records
    arcs: Records
    hops: NDArray[np.uint16]
    runs: Ints
    """Beside `hops`, or empty: next hops that were found to be a run of a node's arcs, as its
    length << 16 | its start. Otherwise 0."""
    wet: Ints
    """A count, then that many nodes that have poured load."""


def new_link_loads(head: Ints, latency: Floats) -> LinkLoads:
    links = records(_LINK, len(head), head=head, latency=latency)
    return LinkLoads(links, np.zeros(len(head) + 1, np.int32))


def new_walker(graph: Graph, weight: Floats | float) -> Walker:
    """`spread` divides load over a node's next hops in proportion to their `weight`."""
    nodes = records(
        _NODE,
        len(graph.row),
        row=graph.row,
        column=graph.column,
        component=graph.component,
        first_arc=graph.first_link[:-1],
        end_arc=graph.first_link[1:],
        listed_for=_NOTHING,
        forwards=graph.forwards,
        single_arcs=_has_rising_neighbours(graph),
    )
    arcs = records(_ARC, len(graph.link), link=graph.link, neighbour=graph.neighbour, weight=weight)
    runs = np.zeros(len(graph.hops) * (len(graph.hops) <= _MOST_RUNS), np.int32)
    return Walker(nodes, arcs, graph.hops, runs, np.zeros(len(nodes) + 1, np.int32))


def copy_of(walker: Walker) -> Walker:
    """For another thread. It remembers no runs, which only hashing reads."""
    nodes, arcs, hops, runs, wet = walker
    return Walker(nodes.copy(), arcs.copy(), hops, runs[:0], wet.copy())


def _has_rising_neighbours(graph: Graph) -> Flags:
    rises = np.ones(len(graph.neighbour) + 1, np.bool_)
    rises[1:-1] = graph.neighbour[1:] > graph.neighbour[:-1]
    rises[graph.first_link] = True
    result: Flags = np.logical_and.reduceat(rises, graph.first_link[:-1])
    return result


@inlined
def mix(key: np.uint64, value: int) -> np.uint64:
    """A hash of both, by the finaliser of SplitMix64."""
    key = (key ^ np.uint64(value)) + np.uint64(0x9E3779B97F4A7C15)
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> np.uint64(31))


@inlined
def pick(key: np.uint64, choices: int) -> int:
    return widened(((key >> np.uint64(32)) * np.uint64(choices)) >> np.uint64(32))


@inlined
def hops_between(walker: Walker, node: int, target: int) -> int:
    if walker.nodes[node]["component"] != walker.nodes[target]["component"]:
        return UNREACHABLE
    if node == target:
        return 0
    return widened(walker.hops[walker.nodes[target]["row"] + walker.nodes[node]["column"]])


@inlined
def add_load(loads: LinkLoads, link: int, load: float) -> float:
    """Returns the link's latency."""
    if loads.links[link]["load"] == 0:
        loads.loaded[0] += 1
        loads.loaded[loads.loaded[0]] = link
    loads.links[link]["load"] += load
    return float(loads.links[link]["latency"])


@inlined
def walk(
    walker: Walker,
    loads: LinkLoads,
    start: int,
    target: int,
    key: np.uint64,
    load: float,
    paths: int,
) -> float:
    """Divide a load over `paths` hashed shortest paths. Returns the longest latency."""
    longest, share = 0.0, load / paths
    for path in range(paths):
        node, latency = start, 0.0
        while node != target:
            arc = walker.arcs[_hashed_arc(walker, node, target, key, path)]
            latency += add_load(loads, widened(arc["link"]), share)
            node = widened(arc["neighbour"])
        longest = max(longest, latency)
    return longest


@inlined
def _hashed_arc(walker: Walker, node: int, target: int, key: np.uint64, path: int) -> int:
    state = walker.nodes[node]
    place = walker.nodes[target]["row"] + state["column"]
    run = widened(walker.runs[place]) if len(walker.runs) else 0
    choices = run >> 16 if run else list_next_hops(walker, node, target)
    choice = pick(mix(key, (path << 32) + node), choices) if choices > 1 else 0
    if run:
        return widened(state["first_arc"]) + (run & 0xFFFF) + choice
    return widened(walker.arcs[state["first_arc"] + choice]["next_hop"])


@inlined
def pour(walker: Walker, node: int, load: float, delay: float) -> None:
    """Put load at a node, for the next `spread`."""
    state = walker.nodes[node]
    if state["poured"] == 0:
        walker.wet[0] += 1
        walker.wet[walker.wet[0]] = node
        state["delay"] = delay
    state["poured"] += load
    state["delay"] = max(state["delay"], delay)


@outlined
def spread(walker: Walker, loads: LinkLoads, target: int) -> float:
    """Move all poured load to `target`, split at each node. Returns the longest latency."""
    wet, farthest = walker.wet, 0
    if wet[0] == 0:
        return 0.0
    for index in range(1, wet[0] + 1):
        farthest = max(farthest, hops_between(walker, widened(wet[index]), target))
    for distance in range(farthest, 0, -1):
        for index in range(1, wet[0] + 1):
            if hops_between(walker, widened(wet[index]), target) != distance:
                continue
            node = walker.nodes[wet[index]]
            choices = list_next_hops(walker, widened(wet[index]), target)
            first, total = node["first_arc"], 0.0
            for choice in range(choices):
                total += walker.arcs[walker.arcs[first + choice]["next_hop"]]["weight"]
            for choice in range(choices):
                arc = walker.arcs[walker.arcs[first + choice]["next_hop"]]
                load = node["poured"] * (arc["weight"] / total)
                delay = node["delay"] + add_load(loads, widened(arc["link"]), load)
                pour(walker, widened(arc["neighbour"]), load, delay)
    for index in range(1, wet[0] + 1):
        walker.nodes[wet[index]]["poured"] = 0
    wet[0] = 0
    return float(walker.nodes[target]["delay"])


@inlined
def list_next_hops(walker: Walker, node: int, target: int) -> int:
    """Returns their count. Until the last hop, the list serves the target's twins too."""
    state = walker.nodes[node]
    if state["listed_for"] != walker.nodes[target]["row"] and state["listed_for"] != ~target:
        _list_anew(walker, node, target)
    return widened(state["choices"])


@outlined
def _list_anew(walker: Walker, node: int, target: int) -> None:
    nodes, arcs, hops = walker.nodes, walker.arcs, walker.hops
    state, goal, choices = nodes[node], nodes[target], 0
    row, first, end = goal["row"], state["first_arc"], state["end_arc"]
    nearer = hops[row + state["column"]] - 1
    if nearer:
        for arc in range(first, end):
            neighbour = nodes[arcs[arc]["neighbour"]]
            if hops[row + neighbour["column"]] == nearer and neighbour["forwards"]:
                arcs[first + choices]["next_hop"] = arc
                choices += 1
        start, last = arcs[first]["next_hop"], arcs[first + choices - 1]["next_hop"]
        if len(walker.runs) and last - start == choices - 1 and end - first < 1 << 15:
            walker.runs[row + state["column"]] = choices << 16 | start - first
    else:
        # A leaf is as a rule on the same port of all its spines, which spares a search of each.
        start, guess = first, first + goal["found_at"]
        if goal["single_arcs"] and guess < end and arcs[guess]["neighbour"] == target:
            start, end = guess, guess + 1
        for arc in range(start, end):
            if arcs[arc]["neighbour"] == target:
                arcs[first + choices]["next_hop"], goal["found_at"] = arc, arc - first
                choices += 1
    state["listed_for"], state["choices"] = row if nearer else ~target, choices

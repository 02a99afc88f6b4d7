"""Shortest paths in one graph: a hashed one, or an even spread over all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow_native.distances import UNREACHABLE, Graph
from simflow_native.jit import Floats, Ints, Records, inlined, outlined, records, widened

_LINK = np.dtype([("load", "f8"), ("latency", "f8"), ("head", "i8")])
_NODE = np.dtype(
    [
        ("row", "i8"),
        ("column", "i4"),
        ("component", "i4"),
        ("first_arc", "i4"),
        ("end_arc", "i4"),
        ("listed_for", "i4"),  # the target for which its next hops were last listed
        ("choices", "i4"),
        ("poured", "f8"),  # load waiting here to be spread
        ("delay", "f8"),  # the longest latency that this load has met
        ("forwards", "?"),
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
        listed_for=-1,
        forwards=graph.forwards,
    )
    arcs = records(_ARC, len(graph.link), link=graph.link, neighbour=graph.neighbour, weight=weight)
    return Walker(nodes, arcs, graph.hops, np.zeros(len(nodes) + 1, np.int32))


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
    choices = _list_next_hops(walker, node, target)
    choice = pick(mix(key, (path << 32) + node), choices) if choices > 1 else 0
    return widened(walker.arcs[walker.nodes[node]["first_arc"] + choice]["next_hop"])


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
            choices = _list_next_hops(walker, widened(wet[index]), target)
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
def _list_next_hops(walker: Walker, node: int, target: int) -> int:
    state = walker.nodes[node]
    if state["listed_for"] != target:
        row, choices = walker.nodes[target]["row"], 0
        nearer = walker.hops[row + state["column"]] - 1
        for arc in range(state["first_arc"], state["end_arc"]):
            neighbour = walker.arcs[arc]["neighbour"]
            if walker.hops[row + walker.nodes[neighbour]["column"]] == nearer and (
                neighbour == target or walker.nodes[neighbour]["forwards"]
            ):
                walker.arcs[state["first_arc"] + choices]["next_hop"] = arc
                choices += 1
        state["listed_for"], state["choices"] = target, choices
    return widened(state["choices"])

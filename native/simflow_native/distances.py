"""Hop counts to chosen targets of a graph, kept per connected component."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow_native.jit import Flags, Ints, Longs, kernel

UNREACHABLE = 0xFFFF


class Graph(NamedTuple):
    """Node n's links are link[first_link[n] : first_link[n + 1]]. Every link has a reverse."""

    first_link: Longs
    link: Ints
    neighbour: Ints
    """Where each of `link` leads."""
    forwards: Flags
    """Whether paths may pass through each node."""
    component: Ints
    """Named by its lowest node."""
    column: Ints
    """Each node's index within its component."""
    row: Longs
    """Where each target's hop counts begin in `hops`; -1 for other nodes."""
    hops: NDArray[np.uint16]


def table_size(component: Ints, targets: Flags) -> int:
    """The number of hop counts that `build_graph` would keep."""
    return int(np.bincount(component)[component[targets]].sum())


def build_graph(
    links: Ints, tail: Ints, head: Ints, component: Ints, targets: Flags, forwards: Flags
) -> Graph:
    """The graph in which links[i] leads from tail[i] to head[i], with hop counts to `targets`."""
    node_count = len(component)
    by_tail = np.argsort(tail, kind="stable")
    nodes = np.argsort(component, kind="stable").astype(np.int32)
    first_node = offsets(component, node_count)
    column = np.empty(node_count, np.int32)
    column[nodes] = np.arange(node_count) - first_node[component[nodes]]
    row_length = np.where(targets, np.diff(first_node)[component], 0)
    graph = Graph(
        offsets(tail, node_count),
        links[by_tail],
        head[by_tail],
        forwards,
        component,
        column,
        np.where(targets, np.cumsum(row_length) - row_length, -1),
        np.full(row_length.sum(), UNREACHABLE, np.uint16),
    )
    _search(graph, nodes, first_node, nodes[targets[nodes]], np.zeros((3, node_count), np.uint64))
    return graph


def offsets(owner: NDArray[np.integer], owners: int) -> Longs:
    """Where each owner's items begin once they are sorted by owner, and where the last ends."""
    first = np.zeros(owners + 1, np.int64)
    np.cumsum(np.bincount(owner, minlength=owners), out=first[1:])
    return first


@kernel
def _search(
    graph: Graph, nodes: Ints, first_node: Longs, targets: Ints, masks: NDArray[np.uint64]
) -> None:
    """Breadth-first search from 64 targets of a component at once, one bit for each."""
    seen, frontier, reached = masks[0], masks[1], masks[2]
    zero, one = np.uint64(0), np.uint64(1)
    first = 0
    while first < len(targets):
        component, count = graph.component[targets[first]], 0
        members = nodes[first_node[component] : first_node[component + 1]]
        for node in members:
            seen[node] = zero
        for target in targets[first : first + 64]:
            if graph.component[target] == component:
                reached[target] = one << np.uint64(count)
                count += 1
        for distance in range(UNREACHABLE):
            grew = False
            for node in members:
                fresh = reached[node] & ~seen[node]
                seen[node] |= fresh
                reached[node] = zero
                frontier[node] = fresh if distance == 0 or graph.forwards[node] else zero
                grew |= fresh != zero
                index = first
                while fresh:
                    if fresh & one:
                        graph.hops[graph.row[targets[index]] + graph.column[node]] = distance
                    fresh >>= one
                    index += 1
            if not grew:
                break
            for node in members:
                if frontier[node]:
                    for place in range(graph.first_link[node], graph.first_link[node + 1]):
                        reached[graph.neighbour[place]] |= frontier[node]
        first += count

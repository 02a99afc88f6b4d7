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
    """Where each target's hop counts begin in `hops`; -1 for other nodes.

    Targets in a row that have the same neighbours, as the leaves of a pod do, are *twins* and share
    their counts. A twin's own count there is that between two twins, not 0.
    """
    hops: NDArray[np.uint16]


def table_size(component: Ints, targets: Flags) -> int:
    """The most hop counts that `build_graph` would keep."""
    return int(np.bincount(component)[component[targets]].sum())


def build_graph(
    links: Ints, tail: Ints, head: Ints, component: Ints, targets: Flags, forwards: Flags
) -> Graph:
    """The graph in which links[i] leads from tail[i] to head[i], with hop counts to `targets`."""
    node_count = len(component)
    first_link, by_tail = grouped(tail, node_count)
    first_node, nodes = grouped(component, node_count)
    column = np.empty(node_count, np.int32)
    column[nodes] = np.arange(node_count) - first_node[component[nodes]]
    neighbour, listed = head[by_tail], nodes[targets[nodes]]
    is_twin = np.zeros(len(listed), np.bool_)
    _find_twins(first_link, neighbour, listed, is_twin)
    row_length = np.diff(first_node)[component[listed]]
    row_end, row = np.cumsum(row_length * ~is_twin), np.full(node_count, -1)
    row[listed] = row_end - row_length
    hops = np.full(row_end.max(initial=0), UNREACHABLE, np.uint16)
    graph = Graph(first_link, links[by_tail], neighbour, forwards, component, column, row, hops)
    _search(graph, nodes, first_node, listed[~is_twin], np.zeros((3, node_count), np.uint64))
    second = np.flatnonzero(is_twin[1:] & ~is_twin[:-1]) + 1
    searched, twin = listed[second - 1], listed[second]
    hops[row[searched] + column[searched]] = hops[row[searched] + column[twin]]
    return graph


@kernel
def _find_twins(first_link: Longs, neighbour: Ints, targets: Ints, is_twin: Flags) -> None:
    """Marks each target that has just the neighbours of the one before."""
    for index in range(1, len(targets)):
        own, other = first_link[targets[index]], first_link[targets[index - 1]]
        count, same = first_link[targets[index] + 1] - own, 0
        if count and count == first_link[targets[index - 1] + 1] - other:
            while same < count and neighbour[own + same] == neighbour[other + same]:
                same += 1
            is_twin[index] = same == count


def grouped(owner: NDArray[np.integer], owners: int) -> tuple[Longs, Ints]:
    """A stable counting sort: the `offsets`, and the items in the order of their owners."""
    first, order = np.zeros(owners + 2, np.int64), np.empty(len(owner), np.int32)
    _count_and_place(np.ascontiguousarray(owner, np.int32), first, order)
    return first[:-1], order


@kernel
def _count_and_place(owner: Ints, first: Longs, order: Ints) -> None:
    for item in range(len(owner)):
        first[owner[item] + 2] += 1
    for index in range(2, len(first)):
        first[index] += first[index - 1]
    for item in range(len(owner)):
        order[first[owner[item] + 1]] = item
        first[owner[item] + 1] += 1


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

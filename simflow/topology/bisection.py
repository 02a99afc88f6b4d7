"""The bandwidth between the two halves of a fabric, as a maximum flow."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.topology.fabric import Fabric

_SOURCE, _SINK = 0, 1
_MOST_CLASSES = 128
_MOST_CAPACITY = 1 << 29  # SciPy's capacities are int32, and a residual may be twice one.


class Bisection(NamedTuple):
    gbps: float
    """One way."""
    fraction: float
    """Of what the weaker half's GPUs can send to the network."""


def bisection(fabric: Fabric, nic_gbps: NDArray[np.float64]) -> Bisection | None:
    """Between the first half of the servers and the second, given each GPU's NIC bandwidth.

    An odd server joins the side that gives less. None for a single server.
    """
    if fabric.servers == 1:
        return None
    found = []
    for servers in {fabric.servers // 2, (fabric.servers + 1) // 2}:
        half = servers * fabric.gpus_per_server
        gbps, most = _flow_gbps(fabric, half), min(nic_gbps[:half].sum(), nic_gbps[half:].sum())
        found.append(Bisection(round(gbps, 6), round(float(gbps / most), 9) if most else 1.0))
    return min(found)


def _flow_gbps(fabric: Fabric, half: int) -> float:
    """From the GPUs below `half` to the others."""
    switches = len(fabric.node_kind) - fabric.gpus
    node = np.r_[np.repeat([_SOURCE, _SINK], [half, fabric.gpus - half]), 2 + np.arange(switches)]
    ends = node.astype(np.int32)[fabric.cables.ends]
    tail, head, gbps = ends.ravel(), ends[:, ::-1].ravel(), fabric.cables.gbps.repeat(2)
    classes = _alike_nodes(2 + switches, tail, head, gbps)
    if classes is None:
        return _large_flow(2 + switches, tail, head, gbps)
    count = int(classes.max()) + 1
    capacity = np.bincount(classes[tail] * count + classes[head], gbps, count * count)
    return _small_flow(
        capacity.reshape(count, count).astype(float), classes[_SOURCE], classes[_SINK]
    )


def _alike_nodes(
    nodes: int, tail: NDArray[np.int32], head: NDArray[np.int32], gbps: NDArray[np.float64]
) -> NDArray[np.int64] | None:
    """Each node's class, where the nodes of a class have alike links to every class.

    Merging them keeps the maximum flow, since a flow between classes can be spread evenly over
    their links. None if there are many classes.
    """
    random = np.random.default_rng(0)
    speeds = np.unique(gbps)
    speed_hash = random.integers(1 << 63, size=len(speeds))[np.searchsorted(speeds, gbps)] | 1
    classes = np.minimum(np.arange(nodes), 2)
    while (count := classes.max() + 1) <= _MOST_CLASSES:
        own, seen = random.integers(1 << 63, size=(2, count))[:, classes]
        np.add.at(own, tail, seen[head] * speed_hash)
        classes = np.unique(own, return_inverse=True)[1]
        if classes.max() + 1 == count:
            return classes
    return None


def _small_flow(room: NDArray[np.float64], source: int, sink: int) -> float:
    """Edmonds and Karp's method, so that a regular fabric need not wait for SciPy's import."""
    total = 0.0
    while True:
        paths, queue = {source: [source]}, [source]
        for node in queue:
            for neighbour in np.flatnonzero(room[node]).tolist():
                if neighbour not in paths:
                    paths[neighbour] = [*paths[node], neighbour]
                    queue.append(neighbour)
        if sink not in paths:
            return total
        tails, heads = paths[sink][:-1], paths[sink][1:]
        flow = float(room[tails, heads].min())
        room[tails, heads] -= flow
        room[heads, tails] += flow
        total += flow


def _large_flow(
    nodes: int, tail: NDArray[np.int32], head: NDArray[np.int32], gbps: NDArray[np.float64]
) -> float:
    """In whole units, of under 2e-8 of the largest capacity between two nodes."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    graph = csr_array((np.where(tail == head, 0, gbps), (tail, head)), shape=(nodes, nodes))
    units_per_gbps = 10.0 ** math.floor(math.log10(_MOST_CAPACITY / graph.data.max()))
    whole = np.rint(graph.data * units_per_gbps).astype(np.int32)
    flow = maximum_flow(
        csr_array((whole, graph.indices, graph.indptr), graph.shape), _SOURCE, _SINK
    )
    return float(flow.flow_value) / units_per_gbps

"""What each cabling defect costs, by simulating traffic with it and with its repair."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.topology.cabling.audit import Defect
from simflow.topology.cabling.rails import rails_of
from simflow.topology.fabric import Cables, Fabric
from simflow.topology.faults import as_it_is
from simflow.topology.generate import NETWORK_LATENCY_US
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow.workload.flows import FlowList, flows_graph
from simflow_native.jit import Ints

MAX_SIMULATED_DEFECTS = 64
_FLOWS, _LEAST_FLOWS_A_NIC = 2048, 8
_FLOW_BYTES = 1e12  # So that latency does not count.


def costs_gbps(fabric: Fabric, defects: Sequence[Defect]) -> list[float | None]:
    """None past the limit on how many unlike defects are simulated."""
    probe, costs = _Probe(as_it_is(fabric)), dict[Hashable, float]()
    for defect in defects:
        key = defect.kind, defect.likeness
        if defect.lost_gbps is None and key not in costs and len(costs) < MAX_SIMULATED_DEFECTS:
            costs[key] = probe.cost_gbps(defect)
    return [
        costs.get((each.kind, each.likeness)) if each.lost_gbps is None else each.lost_gbps
        for each in defects
    ]


class _Probe:
    """A defect's NICs each send many flows to servers under other leaves, which fill any link."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._cluster = fabric, Cluster(fabric, Settings())
        self._rails = rails_of(fabric, self._cluster.links)

    def cost_gbps(self, defect: Defect) -> float:
        if not len(source := np.array(defect.gpus, np.int32)):
            return 0.0
        source = source.repeat(max(_FLOWS // len(source), _LEAST_FLOWS_A_NIC))
        destination = self._partners(source)
        before, after = (
            _throughput_gbps(cluster, source, destination)
            for cluster in (self._cluster, Cluster(self._repaired(defect), Settings()))
        )
        return float(f"{max(after - before, 0):.2g}") if after - before > 0.01 * after else 0.0

    def _partners(self, source: Ints) -> Ints:
        """On the same rail, so that they are reached where no switch joins the rails."""
        rails, size = self._rails, self._fabric.gpus_per_server
        own = np.unique(source // size)
        is_far = np.isin(rails.leaf, rails.leaf[own][rails.leaf[own] >= 0]).sum(axis=1) == 0
        is_far[own] = False
        if not is_far.any():
            is_far = ~np.isin(np.arange(len(is_far)), own) | (len(own) == len(is_far))
        destination = source.copy()
        for gpu in np.unique(source % size):
            has_nic = (rails.leaf[:, rails.gpu == gpu] >= 0).any(axis=1)
            if len(servers := np.flatnonzero(is_far & has_nic)):
                senders = source % size == gpu
                turns = np.arange(np.count_nonzero(senders)) % len(servers)
                destination[senders] = servers[turns] * size + gpu
        return destination

    def _repaired(self, defect: Defect) -> Fabric:
        cables = self._fabric.cables
        kept = cables.take(np.delete(np.arange(len(cables)), np.array(defect.removed, np.int64)))
        *ends, gbps = np.array(defect.added).T
        added = Cables(np.array(ends, np.int32).T, gbps, 0 * gbps + NETWORK_LATENCY_US, 0 * gbps)
        return replace(self._fabric, cables=Cables.concatenate([kept, added]))


def _throughput_gbps(cluster: Cluster, source: Ints, destination: Ints) -> float:
    """The sum of the flows' mean rates; 0 if they have no route."""
    if not (count := np.count_nonzero(is_sent := source != destination)):
        return 0.0
    flows = FlowList(
        source[is_sent], destination[is_sent], np.full(count, _FLOW_BYTES), np.zeros(count)
    )
    try:
        end_us = simulate(flows_graph(flows), cluster).timeline.end_us
    except InputError:
        return 0.0
    return float((_FLOW_BYTES / end_us).sum() / BYTES_PER_US_PER_GBPS)

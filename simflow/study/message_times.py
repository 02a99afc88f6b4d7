"""Times that a layout's collectives cannot beat on any of its stages."""

import numpy as np

from simflow.engine.bounds import bound_us_per_byte
from simflow.engine.cluster import Cluster
from simflow.names import Collective, Group
from simflow.topology.links import Tier
from simflow.workload.graph import parts_of
from simflow.workload.groups import ParallelLayout
from simflow.workload.trace import Communication

_MOST_EFFICIENCY = 1.25  # A profile may take NVLink up to its line rate.


class MessageTimes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[object, float] = {}
        self._per_byte: dict[object, float | None] = {}
        self._has_even_nvlink = _is_even(cluster, Tier.INTRA) and not cluster.settings.slow_gpu
        self._has_even_nics = _is_even(cluster, Tier.NIC)

    def rough_us(self, layout: ParallelLayout, sent: Communication) -> float:
        """For any number of stages. It is exact inside an NVLink domain, where groups do not meet,
        and on the network it is what the hardware allows."""
        key = layout.identity(sent.group), sent.collective
        if key not in self._per_byte:
            self._per_byte[key] = self._us_per_byte(layout, sent.group, sent.collective)
        per_byte = self._per_byte[key]
        return self._alone_us(layout, sent, 1) if per_byte is None else per_byte * sent.size_bytes

    def exact_us(self, layout: ParallelLayout, sent: Communication) -> float:
        """On the fastest stage, with no other traffic. It costs as much as routing the groups."""
        return self._alone_us(layout, sent, parts_of(sent.group, layout.pp))

    def _us_per_byte(
        self, layout: ParallelLayout, group: Group, collective: Collective
    ) -> float | None:
        """Both ways give the slowest group's time, which binds every stage only if all are alike.
        None is for groups inside a domain."""
        library = self._cluster.library_for(layout, group, 1)
        if not self._has_even_nvlink or np.ptp(library.communicator.segment_size):
            return 0.0
        if not library.communicator.spans_domains:
            return None
        if not self._has_even_nics:
            return 0.0
        return bound_us_per_byte(library, collective) / _MOST_EFFICIENCY

    def _alone_us(self, layout: ParallelLayout, sent: Communication, parts: int) -> float:
        key, cluster = (layout.identity(sent.group), sent, parts), self._cluster
        if key not in self._known:
            library, self._known[key] = cluster.library_for(layout, sent.group, parts), 0.0
            if schedule := library.schedule(sent.collective, sent.size_bytes, cluster.profile):
                transfer = cluster.kept_transfer(library, schedule)
                self._known[key] = float((transfer.lead_us + transfer.alone_us).min())
        return self._known[key]


def _is_even(cluster: Cluster, tier: Tier) -> bool:
    """Whether every server has the same bandwidth and latency in this tier, GPU by GPU."""
    fabric, links = cluster.fabric, cluster.router.links
    is_own = (links.tier == tier) & (links.tail < fabric.gpus)
    size = fabric.servers * fabric.gpus_per_server
    by_gpu = (
        np.bincount(links.tail[is_own], each[is_own], size).reshape(fabric.servers, -1)
        for each in (links.gbps, links.latency_us)
    )
    return all(np.allclose(each, each[0]) for each in by_gpu)

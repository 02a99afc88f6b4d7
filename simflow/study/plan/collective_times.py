"""Times that a layout's collectives cannot beat on any of its stages."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from simflow.analysis.bounds import bound_us_per_byte
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import BACKENDS, collective_time_us
from simflow.names import Engine
from simflow.topology.links import Tier
from simflow.workload.groups import ParallelLayout
from simflow.workload.placement import Placed, PlacedLayout
from simflow.workload.simai.layers import GroupCollective

_MOST_EFFICIENCY = 1.25  # A profile may take NVLink up to its line rate.


class MessageTime(NamedTuple):
    least_us: float
    """On any stage."""
    slowest_us: float
    """As on the slowest stage, by which a step judges what the host's launches cost."""


TimeOf = Callable[[ParallelLayout, GroupCollective], MessageTime]


class _Groups(NamedTuple):
    are_alike: bool
    network_us_per_byte: float | None
    """None inside NVLink domains."""


class MessageTimes:
    """They are from streams under any backend, since a search asks for thousands."""

    def __init__(self, cluster: Cluster, placed: Placed) -> None:
        self._cluster, self._gpus = cluster, placed.gpus
        self._alone: dict[Hashable, MessageTime] = {}
        self._groups: dict[Hashable, _Groups] = {}
        self._has_even_nvlink = _is_even(cluster, Tier.INTRA) and not cluster.settings.slow_gpu
        self._has_even_nics = _is_even(cluster, Tier.NIC)

    def rough(self, layout: ParallelLayout, sent: GroupCollective) -> MessageTime:
        """For any number of stages. It is exact inside an NVLink domain, where groups do not meet,
        and on the network it is what the hardware allows."""
        if (key := (layout.identity(sent.group), sent.collective)) not in self._groups:
            self._groups[key] = self._groups_of(layout, sent)
        are_alike, us_per_byte = self._groups[key]
        if not are_alike:  # The slowest group then says nothing of another stage.
            return self._alone_in(layout, sent, 1)._replace(least_us=0.0)
        if us_per_byte is None:
            return self._alone_in(layout, sent, 1)
        return MessageTime(us_per_byte * sent.size_bytes, us_per_byte * sent.size_bytes)

    def exact(self, layout: ParallelLayout, sent: GroupCollective) -> MessageTime:
        """With no other traffic. It costs as much as routing the groups."""
        return self._alone_in(layout, sent, layout.pp)

    def _groups_of(self, layout: ParallelLayout, sent: GroupCollective) -> _Groups:
        library = self._cluster.library(PlacedLayout(layout, self._gpus).members(sent.group, 1))
        are_alike = self._has_even_nvlink and not np.ptp(library.communicator.segment_size)
        if not library.communicator.spans_domains:
            return _Groups(are_alike, None)
        us_per_byte = bound_us_per_byte(library, sent.collective) / _MOST_EFFICIENCY
        return _Groups(are_alike and self._has_even_nics, us_per_byte)

    def _alone_in(self, layout: ParallelLayout, sent: GroupCollective, stages: int) -> MessageTime:
        if (key := (layout.identity(sent.group), sent, stages)) not in self._alone:
            communication = PlacedLayout(layout, self._gpus).communication(sent, stages)
            by_part_us = collective_time_us(communication, self._cluster, BACKENDS[Engine.STREAMS])
            self._alone[key] = MessageTime(float(by_part_us.min()), float(by_part_us.max()))
        return self._alone[key]


def _is_even(cluster: Cluster, tier: Tier) -> bool:
    """Whether every server has the same bandwidth and latency in this tier, GPU by GPU."""
    fabric, links = cluster.fabric, cluster.links
    is_own = (links.tier == tier) & (links.tail < fabric.gpus)
    size = fabric.servers * fabric.gpus_per_server
    by_gpu = (
        np.bincount(links.tail[is_own], each[is_own], size).reshape(fabric.servers, -1)
        for each in (links.gbps, links.latency_us)
    )
    return all(np.allclose(each, each[0]) for each in by_gpu)

"""Turns a collective's timing into a result that says why."""

from functools import cache

import numpy as np

from simflow.collectives.library import Library
from simflow.engine.bounds import bound_us_per_byte
from simflow.engine.cluster import Cluster
from simflow.engine.confidence import expected_error
from simflow.engine.loads import LoadedLayout
from simflow.engine.streams import Span
from simflow.engine.transfer import Transfer
from simflow.names import Engine, Intra
from simflow.results.collectives import OpResult, TierLoad
from simflow.topology.links import Tier, describe_link
from simflow.topology.summary import switch_tiers
from simflow.units import bandwidth_gbs, counted
from simflow.workload.graph import Op

_NOTABLE = 1.1  # A limit is named in place of another when it costs this much more.


class Explainer:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        fabric, links = cluster.fabric, cluster.router.links
        height, tail = switch_tiers(fabric, links), links.tail
        lower = np.minimum(height[tail], height[links.head])
        self._tier = np.where(links.tier == Tier.INTRA, 0, 1 + lower.clip(0))
        self._upward = np.where(self._tier, height[tail] < height[links.head], tail < fabric.gpus)
        self._tier_loads = cache(self._tier_loads_per_byte)
        self._bound_us_per_byte = cache(bound_us_per_byte)
        self._busiest_link = cache(self._describe_busiest_link)

    def result(
        self, op: Op, library: Library, transfer: Transfer | None, span: Span, wait_us: float
    ) -> OpResult:
        assert op.communication is not None
        collective, size_bytes = op.communication.collective, op.communication.size_bytes
        communicator, algbw_gbs = library.communicator, bandwidth_gbs(size_bytes, span.time_us)
        idle = (
            "none: the group has one rank" if communicator.ranks == 1 else "none: nothing to send"
        )
        tiers = self._tiers(transfer, span.time_us) if transfer else []
        return OpResult(
            name=op.name,
            phase=op.phase,
            collective=collective,
            group=op.communication.group,
            group_size=communicator.ranks,
            groups=communicator.groups,
            servers_spanned=communicator.servers_spanned,
            bytes=size_bytes,
            start_us=span.start_us,
            wait_us=wait_us,
            time_us=span.time_us,
            algbw_gbs=algbw_gbs,
            busbw_gbs=algbw_gbs * collective.bus_factor(communicator.ranks),
            algorithm=str(transfer.schedule.algorithm) if transfer else "none",
            protocol=str(transfer.schedule.protocol) if transfer else "none",
            channels=transfer.schedule.channels if transfer else 0,
            bottleneck=self._bottleneck(transfer, span.time_us) if transfer else idle,
            network_bytes=sum(tier.bytes for tier in tiers if tier.tier == "NIC"),
            bound_us=size_bytes * self._bound_us_per_byte(library, collective),
            expected_error=expected_error(library, collective, size_bytes) if transfer else None,
            tiers=tiers,
        )

    def _bottleneck(self, transfer: Transfer, time_us: float) -> str:
        link, alone_us = self._busiest_link(transfer), transfer.lead_us + transfer.alone_us
        if time_us > _NOTABLE * alone_us and self._cluster.settings.engine is Engine.STREAMS:
            limit = "links shared with an overlapping collective"
        elif transfer.lead_us > transfer.schedule.costs.fixed_us:
            limit = "the host's launches"
        elif max(transfer.link_bound_us, transfer.channel_bound_us) < alone_us / 2:
            limit = "latency"
        elif transfer.channel_bound_us > _NOTABLE * transfer.link_bound_us:
            limit = f"the speed of {counted(transfer.schedule.channels, 'channel')}"
        else:
            return link
        return f"{limit}; the busiest link is {link}"

    def _describe_busiest_link(self, transfer: Transfer) -> str:
        link = transfer.loaded.busiest_link(transfer.schedule.costs)
        return describe_link(self._cluster.fabric, self._cluster.router.links, link)

    def _tiers(self, transfer: Transfer, time_us: float) -> list[TierLoad]:
        sent = transfer.hop_bytes
        return [
            TierLoad(tier=name, bytes=sent * load, peak_utilization=sent * peak_us / time_us)
            for name, load, peak_us in self._tier_loads(transfer.loaded)
        ]

    def _tier_loads_per_byte(self, loaded: LoadedLayout) -> list[tuple[str, float, float]]:
        used = np.flatnonzero(loaded.link_load)
        inside = "PCIe" if self._cluster.fabric.intra is Intra.PCIE else "NVLink"
        rows = []
        for tier in np.unique(self._tier[used]):
            links = used[self._tier[used] == tier]
            load = loaded.link_load[links]
            name = (inside, "NIC")[tier] if tier < 2 else f"tier {tier - 1}-{tier}"
            peak_us = (load / loaded.capacity[links]).max()
            rows.append((name, float(load[self._upward[links]].sum()), float(peak_us)))
        return rows

"""What limits a collective, and the least time that any algorithm would need."""

from collections.abc import Hashable
from functools import cache, cached_property, partial

import numpy as np
from cachetools import cached

from simflow.analysis.confidence import expected_error, unmeasured_trait
from simflow.collectives.communicator import Communicator
from simflow.collectives.library import Library
from simflow.engine.cluster import Cluster
from simflow.engine.patterns import LoadedPattern
from simflow.engine.simulate import Simulation
from simflow.engine.transfer import Transfer
from simflow.names import Collective, Engine, Group, Intra, Phase
from simflow.results.collectives import OpResult, TierLoad
from simflow.topology.connectivity import groups_of_nodes, switch_tiers
from simflow.topology.links import Tier
from simflow.units import BYTES_PER_US_PER_GBPS, bandwidth_gbs, counted
from simflow.workload.placement import slow_gpus_text
from simflow_native.jit import Floats, Ints

_ROUNDING = 1 + 1e-9
_NOTABLE = 1.1  # A limit is named in place of another when it costs this much more.


def send_bounds_us_per_byte(communicator: Communicator) -> Floats:
    """For each part of a pipeline's pairs: one stage may send over NVLink and the next not."""
    router, pairs = communicator.router, communicator.by_rank
    links, gpus = router.links, router.fabric.gpus
    nvlink_gbps = np.bincount(links.tail, links.gbps * (links.tier == Tier.INTRA), gpus)
    user = np.arange(gpus).repeat(np.diff(router.nics.first_nic))
    nic_gbps = np.bincount(user, links.gbps[router.nics.nic], gpus)
    # A GPU that has no NIC could borrow several.
    nic_gbps = np.where(router.nics.borrows, nvlink_gbps[:gpus], nic_gbps)
    inside = router.domain[pairs[:, :1]] == router.domain[pairs[:, 1:]]
    gbps = np.where(inside, nvlink_gbps[pairs], nic_gbps[pairs]).reshape(communicator.parts, -1)
    with np.errstate(divide="ignore"):
        bounds: Floats = 1 / (gbps.min(axis=1) * BYTES_PER_US_PER_GBPS)
    return bounds


def bound_us_per_byte(library: Library, collective: Collective) -> float:
    communicator, paths, tuning = library.communicator, library.paths, library.tuning
    ranks, sharp = communicator.ranks, tuning.sharp and communicator.spans_domains
    if ranks == 1:
        return 0.0
    # Without switches that add, an allreduce must send nearly twice its buffer over every cut.
    in_switches = sharp or (tuning.nvls and paths.heads > 0)
    gpu_share = collective.bus_factor(ranks)
    if collective is Collective.ALLREDUCE and in_switches:
        gpu_share = 1.0
    gpu_gbs = paths.inner_gbs * (paths.ranks_per_server > 1) + paths.gpu_nic_gbs * (
        paths.servers > 1
    )
    bound = gpu_share / (8 * gpu_gbs * BYTES_PER_US_PER_GBPS)
    if not communicator.spans_domains:
        return bound
    local = communicator.segment_size
    servers = communicator.segments_in_group[communicator.group_of_segment]
    share = np.ones(len(local))
    if collective is Collective.ALLREDUCE and not sharp:
        share = 2 * (servers - 1) / servers
    elif collective.splits_buffer:
        share = (ranks - local) / ranks * (local if collective is Collective.ALLTOALL else 1)
    nics = communicator.all_nics
    segment = np.repeat(np.arange(len(local)), nics.count)
    gbps = np.bincount(segment, communicator.router.links.gbps[nics.nic[:-1]], len(local))
    cut = (servers > 1) & (gbps > 0)
    if collective is Collective.ALLREDUCE and cut.any():
        # That share is an average, so it holds only against the best-connected server.
        gbps = np.full(len(local), gbps[cut].max())
    return float((share[cut] / (gbps[cut] * BYTES_PER_US_PER_GBPS)).max(initial=bound))


def _members(communicator: Communicator, part: int) -> Ints:
    members: Ints = communicator.members.reshape(communicator.parts, -1)[part]
    return members


class Explainer:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Caches of its own methods would be cycles, which keep the cluster's arrays alive.
        self._tier_loads = cache(_TierLoads(cluster).per_byte)
        self._bound_us_per_byte = cache(bound_us_per_byte)
        self._send_bounds = cache(send_bounds_us_per_byte)
        self._busiest_link = cached({}, _busiest_link_key)(partial(_describe_busiest_link, cluster))

    @cached_property
    def _is_like_measured(self) -> bool:
        return not self._cluster.simai and unmeasured_trait(self._cluster) is None

    def result(
        self,
        simulation: Simulation,
        task: int,
        name: str,
        phase: Phase,
        wait_us: float = 0.0,
        time_us: float | None = None,
    ) -> OpResult:
        """A send is one stage's. Any other collective stands for those of all stages.

        `time_us` is what to report, if not the time of the call that was simulated.
        """
        tasks, timeline = simulation.graph.tasks, simulation.timeline
        index, part = tasks.communication[task], int(tasks.part[task])
        communication, transfer = (
            simulation.graph.communications[index],
            simulation.transfers[index],
        )
        collective, size_bytes = communication.collective, communication.size_bytes
        library, call_us = (
            simulation.libraries[communication.members],
            float(timeline.time_us[task]),
        )
        time_us = call_us if time_us is None else time_us
        communicator = library.communicator
        algbw_gbs, is_send = bandwidth_gbs(size_bytes, time_us), communication.members.one_way
        idle = (
            "none: the group has one rank" if communicator.ranks == 1 else "none: nothing to send"
        )
        busy_us = max(time_us, transfer.timing.link_bound_us[part]) if transfer else 0.0
        tiers = self.tiers(transfer, part if is_send else None, busy_us) if transfer else []
        error = None
        if transfer and self._is_like_measured:
            error = expected_error(library, collective, size_bytes, transfer.schedule.algorithm)
        if is_send:
            least_us_per_byte = float(self._send_bounds(communicator)[part])
        else:
            least_us_per_byte = self._bound_us_per_byte(library, collective)
        return OpResult(
            name=name,
            phase=phase,
            collective=collective,
            group=Group(communication.members.name),
            group_size=communicator.ranks,
            groups=communicator.groups // (communicator.parts if is_send else 1),
            servers_spanned=communicator.servers_spanned,
            stage=int(tasks.program[task]),
            bytes=size_bytes,
            start_us=float(timeline.start_us[task]),
            wait_us=wait_us,
            time_us=time_us,
            algbw_gbs=algbw_gbs,
            busbw_gbs=algbw_gbs * collective.bus_factor(communicator.ranks),
            algorithm=str(transfer.schedule.algorithm) if transfer else "none",
            protocol=str(transfer.schedule.protocol) if transfer else "none",
            channels=transfer.schedule.channels if transfer else 0,
            bottleneck=self.bottleneck(communicator, transfer, part, call_us) if transfer else idle,
            network_bytes=sum(tier.bytes for tier in tiers if tier.tier == "NIC"),
            bound_us=size_bytes * least_us_per_byte if transfer else 0.0,
            expected_error=error.median if error else None,
            expected_error_p90=error.p90 if error else None,
            tiers=tiers,
        )

    def bottleneck(
        self, communicator: Communicator, transfer: Transfer, part: int, time_us: float
    ) -> str:
        link, lead_us = self._busiest_link(communicator, transfer, part), transfer.lead_us[part]
        alone_us, costs = lead_us + transfer.alone_us[part], transfer.schedule.costs
        is_late = costs.network.least_send_us > costs.nvlink.least_send_us
        link_us, channel_us = (
            transfer.timing.link_bound_us[part],
            transfer.timing.channel_bound_us[part],
        )
        if time_us > _NOTABLE * alone_us and self._cluster.settings.engine is Engine.STREAMS:
            limit = "links shared with an overlapping collective"
        elif time_us > _NOTABLE * alone_us and self._cluster.congestion:
            limit = (
                f"congestion, for {time_us / alone_us:.2f} times its time alone with fair shares"
            )
        elif lead_us > costs.fixed_us:
            limit = "the host's launches"
        elif max(link_us, channel_us) < alone_us / 2:
            limit = "latency"
        elif channel_us > _ROUNDING * link_us and (
            slow := slow_gpus_text(self._cluster, _members(communicator, part))
        ):
            limit = f"the copies of {slow}"
        elif channel_us > _ROUNDING * link_us and is_late:
            limit = "each ring step's wait for the latest server"
        elif channel_us > _NOTABLE * link_us:
            limit = f"the speed of {counted(transfer.schedule.channels, 'channel')}"
        else:
            return link
        return f"{limit}; the busiest link is {link}"

    def tiers(self, transfer: Transfer, part: int | None, time_us: float) -> list[TierLoad]:
        sent = transfer.hop_bytes
        return [
            TierLoad(tier=name, bytes=sent * load, peak_utilization=sent * peak_us / time_us)
            for name, load, peak_us in self._tier_loads(transfer.loaded, part)
        ]


def _busiest_link_key(_: Communicator, transfer: Transfer, part: int) -> Hashable:
    """Sizes that have one pattern and one protocol have one busiest link."""
    costs = transfer.schedule.costs
    return transfer.loaded, costs.nvlink.efficiency, costs.network.efficiency, part


def _describe_busiest_link(
    cluster: Cluster, communicator: Communicator, transfer: Transfer, part: int
) -> str:
    link = transfer.loaded.busiest_link(transfer.schedule.costs, part)
    senders = _members(communicator, part) if communicator.spans_domains else None
    return cluster.blame.link(link, senders)


class _TierLoads:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @cached_property
    def _tier_and_upward(self) -> Ints:
        """Per link: twice its tier, plus one if it leads up."""
        fabric, links = self._cluster.fabric, self._cluster.links
        height = switch_tiers(fabric, links).astype(np.int32)
        at_tail, at_head = height.take(links.tail), height.take(links.head)
        code: Ints = 2 + 2 * np.minimum(at_tail, at_head).clip(0) + (at_tail < at_head)
        if fabric.switches_per_group:  # Local links count as a second tier, and global as a third.
            group = groups_of_nodes(fabric)
            near, far = group.take(links.tail), group.take(links.head)
            np.copyto(code, 5 + 2 * (near != far), where=np.minimum(near, far) >= 0)
        np.copyto(code, links.tail < fabric.gpus, where=links.is_intra)
        return code

    def per_byte(self, loaded: LoadedPattern, part: int | None) -> list[tuple[str, float, float]]:
        """For each tier that is used: its name, its upward load, and its busiest link's time."""
        own = loaded.links_of(part)
        load, code = loaded.link_load[own], self._tier_and_upward.take(loaded.fabric_link[own])
        tiers, busy_us = code >> 1, load / loaded.capacity[own]
        inside = "PCIe" if self._cluster.fabric.intra is Intra.PCIE else "NVLink"
        names = [
            inside,
            "NIC",
            *["local", "global"] * bool(self._cluster.fabric.switches_per_group),
        ]
        return [
            (
                names[tier] if tier < len(names) else f"tier {tier - 1}-{tier}",
                float(load[code == 2 * tier + 1].sum()),
                float(busy_us[tiers == tier].max()),
            )
            for tier in np.flatnonzero(np.bincount(tiers, load))
        ]

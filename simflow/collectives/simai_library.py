"""Does what SimAI does with a collective."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial

from simflow.collectives.communicator import Communicator
from simflow.collectives.direct import DIRECT
from simflow.collectives.layout import Costs, HopCost, Layout, Schedule
from simflow.collectives.library import Library
from simflow.collectives.simai_layouts import (
    RingStep,
    lay_out_direct,
    lay_out_nvls,
    lay_out_ring_steps,
    lay_out_summed_pairs,
    ring_step,
)
from simflow.collectives.tuning import Tuning
from simflow.hardware.profiles import KernelKind, Profile
from simflow.hardware.simai_profile import SimaiProfile
from simflow.names import Algorithm, Collective, Group, Protocol
from simflow_native.packets import Packets

# A longer ring is timed on its first steps, and a larger all-to-all on its summed loads.
MOST_FLOWS = 1 << 18
_LEAST_STEPS = 4
_MOST_ALL_TO_ALL_RANKS = 128


class SimaiLibrary(Library):
    def __init__(self, communicator: Communicator, simai: SimaiProfile) -> None:
        super().__init__(communicator, Tuning(nvls=simai.nvls))
        self._simai = simai

    def schedule(
        self, collective: Collective, size_bytes: int, profile: Profile
    ) -> Schedule | None:
        communicator = self.communicator
        if communicator.ranks == 1 or size_bytes == 0:
            return None
        if collective in (Collective.BROADCAST, Collective.REDUCE):
            self.notes[collective] = f"SimAI has no {collective}, so the nccl profile timed it."
            return super().schedule(collective, size_bytes, profile)
        if collective is Collective.SENDRECV:
            lay_out = partial(lay_out_direct, communicator, all_to_all=False)
            return self._flows(DIRECT, collective, lay_out, communicator.senders.size, size_bytes)
        if collective is Collective.ALLTOALL:
            return self._all_to_all(size_bytes / communicator.ranks)
        if collective is Collective.ALLREDUCE and self._simai.nvls and self._can_use_nvls():
            chunks = self._simai.nvls_chunks
            lay_out = partial(lay_out_nvls, communicator, chunks)
            hops = 2 * chunks * communicator.members.size
            return self._flows(Algorithm.NVLS, chunks, lay_out, hops, size_bytes / chunks)
        return self._ring(collective, size_bytes / communicator.ranks)

    def _can_use_nvls(self) -> bool:
        communicator, least = self.communicator, self._simai.nvls_least_ranks
        if communicator.kind not in (Group.TP, None):
            return False
        if communicator.spans_domains:
            reason = "NVLS cannot cross servers"
        elif not self.paths.heads:
            reason = "these GPUs have no NVSwitch that can reduce"
        elif communicator.ranks < least:
            reason = f"SimAI uses it only on {least} ranks or more"
        else:
            return True
        self.notes[Collective.ALLREDUCE] = (
            f"NVLS is on, but the allreduce on {communicator.ranks} ranks used the ring: {reason}."
        )
        return False

    def _all_to_all(self, pair_bytes: float) -> Schedule:
        communicator = self.communicator
        hops = communicator.members.size * (communicator.ranks - 1)
        lay_out = partial(lay_out_direct, communicator, all_to_all=True)
        listed = self._flows(DIRECT, Collective.ALLTOALL, lay_out, hops, pair_bytes)
        if hops <= MOST_FLOWS and communicator.ranks <= _MOST_ALL_TO_ALL_RANKS:
            return listed
        return listed._replace(
            layout_key=(DIRECT, "summed"),
            lay_out=partial(lay_out_summed_pairs, communicator),
            hops=communicator.groups,
            listed=listed,
        )

    @cached_property
    def _ring_step(self) -> RingStep:
        return ring_step(self.communicator, self._simai.pxn)

    def _ring(self, collective: Collective, share_bytes: float) -> Schedule:
        ranks, one = self.communicator.ranks, self._ring_step
        steps = (ranks - 1) * (2 if collective is Collective.ALLREDUCE else 1)
        reducing = {Collective.ALLREDUCE: ranks - 1, Collective.REDUCESCATTER: ranks - 2}
        reduction_us = self._simai.reduction_us * reducing.get(collective, 0) / steps

        def first_steps(count: int) -> Schedule:
            lay_out = partial(
                lay_out_ring_steps, self.communicator, one, count, self._simai.turn_share
            )
            hops = count * len(one.group)
            flows = self._flows(Algorithm.RING, count, lay_out, hops, share_bytes, reduction_us)
            return flows._replace(channels=int(one.channels.max()), repeats=steps / count)

        timed = min(steps, max(MOST_FLOWS // len(one.group), _LEAST_STEPS))
        return first_steps(timed)._replace(listed=first_steps(steps) if timed < steps else None)

    def _flows(
        self,
        algorithm: str,
        variant: Hashable,
        lay_out: Callable[[], Layout],
        hops: int,
        payload_bytes: float,
        reduction_us: float = 0.0,
    ) -> Schedule:
        simai = self._simai
        hop = HopCost(simai.release_us + reduction_us + simai.send_latency_us, 0.0, 1.0)
        return Schedule(
            algorithm,
            Protocol.SIMPLE,
            1,
            ("flows", algorithm, variant),
            lay_out,
            hops,
            1,
            1,
            payload_bytes,
            Costs(KernelKind.SIMPLE, 0.0, hop, hop, 0.0),
            packets=Packets(simai.payload_bytes, simai.header_bytes, simai.acknowledgement_bytes),
        )

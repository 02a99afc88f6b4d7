"""Does what SimAI does with a collective. Nothing is pipelined: each algorithm step of each
channel is a flow of its own."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.direct import DIRECT
from simflow.collectives.library import Library
from simflow.collectives.pattern import (
    CollectiveSchedule,
    FlowPattern,
    HopCost,
    LibraryCosts,
    Pairs,
    Pattern,
)
from simflow.collectives.tuning import Tuning
from simflow.errors import InputError
from simflow.hardware.profiles import KernelKind, Profile, SimaiProfile
from simflow.names import Algorithm, Collective, Protocol
from simflow.routing.router import connect
from simflow.routing.routes import ranges
from simflow_native.connections import Routes
from simflow_native.distances import offsets
from simflow_native.jit import Flags, Floats, Ints, Longs
from simflow_native.simai_flows import Packets

MAX_FLOWS_PER_STEP = 1 << 20
# A longer ring is timed on its first steps, and a larger all-to-all on its summed loads.
_MOST_FLOWS = 1 << 18
_LEAST_STEPS = 4
_MOST_ALL_TO_ALL_RANKS = 128


class AlgorithmStep(NamedTuple):
    """The flows of one step of all rings, group by group."""

    group: Longs
    source: Ints
    destination: Ints
    channel: Longs
    upstream: Longs
    """The flow whose data it passes on."""
    is_relayed: Flags
    """Whether that flow is of the same step, and not of the one before."""
    channels: Longs
    """Per group."""


def ring_step(communicator: Communicator, pxn: bool) -> AlgorithmStep:
    """A group has a channel for each of its members in a server. Channel c enters each server at
    member c and leaves from member c - 1, which with `pxn` hands its data to member c to send."""
    channels = np.minimum.reduceat(communicator.segment_size, communicator.first_segment[:-1])
    if (flows := int(channels.sum()) * communicator.ranks) > MAX_FLOWS_PER_STEP:
        raise InputError(
            f"one step of SimAI's rings is {flows:,} flows here, over the limit of "
            f"{MAX_FLOWS_PER_STEP:,}",
            "Use fewer GPUs or smaller servers, or `simflow run` with the nccl profile",
        )
    count = channels.repeat(communicator.ranks)
    member, channel = np.arange(len(count)).repeat(count), ranges(np.zeros_like(count), count)
    segment, group = communicator.segment_of_member[member], member // communicator.ranks
    first, size = communicator.first_member[segment], communicator.segment_size[segment]
    neighbour = first + (member - first + 1) % size
    segments, first_segment = communicator.segments_in_group, communicator.first_segment[group]
    leaves = (neighbour == first + channel) & (segments[group] > 1)
    next_segment = (first_segment + (segment - first_segment + 1) % segments[group]).astype(int)
    receiver = np.where(leaves, communicator.first_member[next_segment] + channel, neighbour)
    before = np.empty_like(member)
    before[(np.cumsum(count) - count)[receiver] + channel] = np.arange(len(member))

    legs = 1 + (leaves & pxn & (size > 1))
    flow, last_leg = np.arange(len(legs)).repeat(legs), np.cumsum(legs) - 1
    is_relayed = np.diff(flow, prepend=-1) == 0
    hands_over = np.r_[is_relayed[1:], False]
    return AlgorithmStep(
        group[flow],
        communicator.members[np.where(is_relayed, neighbour[flow], member[flow])],
        communicator.members[np.where(hands_over, neighbour[flow], receiver[flow])],
        channel[flow],
        np.where(is_relayed, np.arange(len(flow)) - 1, last_leg[before[flow]]),
        is_relayed,
        channels,
    )


def _lay_out_ring_steps(
    communicator: Communicator, one: AlgorithmStep, steps: int, turn_share: float
) -> FlowPattern:
    first = offsets(one.group, communicator.groups)
    width = np.diff(first).repeat(steps)
    flow = ranges(first[:-1].repeat(steps), width)
    step = np.tile(np.arange(steps), communicator.groups).repeat(width)
    flows = np.arange(len(one.group))
    back = flows - one.upstream + np.diff(first)[one.group] * ~one.is_relayed
    waiting = (step > 0) | one.is_relayed[flow]
    upstream = (np.arange(len(flow)) - back[flow])[waiting]
    # Inside a server, all the channels join the same pairs of GPUs.
    domain, channels = communicator.router.domain, one.channels[one.group]
    inside = domain[one.source] == domain[one.destination]
    earlier = step * np.where(inside, channels, 1)[flow] + (one.channel * inside)[flow]
    pattern = _flow_pattern(
        communicator,
        Pairs(one.source[flow], one.destination[flow], (1 / channels)[flow]),
        earlier,
        first * steps,
        (np.r_[0, np.cumsum(waiting)], upstream.astype(np.int32)),
    )
    # In a ring inside one server all channels keep step. A port serves them a packet each in turn,
    # so they end one after another, and each passes its head start on to its next step.
    in_step = communicator.segments_in_group[one.group] == 1
    return replace(
        pattern,
        turns_saved=(turn_share * (channels - 1) * in_step)[flow] * (step < steps - 1),
        ring=((np.cumsum(one.channels) - one.channels)[one.group] + one.channel)[flow],
    )


def _lay_out_direct(communicator: Communicator, all_to_all: bool) -> FlowPattern:
    """All flows are released at once."""
    ranks, senders = communicator.ranks, communicator.senders
    distance = np.arange(1, ranks if all_to_all else 2)
    peer = (np.arange(senders.shape[1])[:, None] + distance) % ranks
    source, destination = senders.repeat(len(distance)), communicator.by_rank[:, peer].ravel()
    return _flow_pattern(
        communicator,
        Pairs(source, destination, np.ones(len(source))),
        0,
        np.arange(0, len(source) + 1, peer.size),
        _no_upstream(len(source)),
    )


def _lay_out_summed_pairs(communicator: Communicator) -> FlowPattern:
    """An all-to-all whose one hop a group is the sum of all its flows."""
    groups, ranks = communicator.groups, communicator.ranks
    sender = communicator.sender_table(pxn=False)
    return FlowPattern(
        None,
        communicator.router.route_all_pairs(communicator.by_rank, sender, 1),
        communicator.segments_in_group > 1,
        np.arange(groups + 1),
        *_no_upstream(groups),
        share=np.ones(groups),
        follows=np.zeros(groups, np.int64),
        flows_per_hop=ranks * (ranks - 1),
        is_estimated=communicator.router.estimates_all_pairs(communicator.by_rank, 1),
    )


def _lay_out_nvls(communicator: Communicator, chunks: int) -> FlowPattern:
    """Each GPU sends its chunks to the NVSwitch in turn. Once all copies of one are in, the switch
    sends the sum to each GPU."""
    router, ranks = communicator.router, communicator.ranks
    hop = np.arange(communicator.groups * chunks * 2 * ranks)
    group, chunk, down, rank = np.unravel_index(hop, (communicator.groups, chunks, 2, ranks))
    gpu = communicator.by_rank[group, rank]
    link = (router.nvlink.link[router.nvlink.first_link[gpu]] ^ down).astype(np.int32)
    count = down * ranks
    upstream = ranges(hop - rank - ranks, count)
    # Exported flows join GPUs, so the next rank stands for the switch.
    stand_in = communicator.by_rank[group, (rank + 1) % ranks]
    ones = np.ones(len(hop))
    return FlowPattern(
        Pairs(np.where(down, stand_in, gpu), np.where(down, gpu, stand_in), ones),
        Routes(np.arange(len(hop) + 1), link, ones, router.links.latency_us[link]),
        np.zeros(len(hop), np.bool_),
        np.arange(0, len(hop) + 1, chunks * 2 * ranks),
        np.r_[0, np.cumsum(count)],
        upstream.astype(np.int32),
        share=ones,
        follows=2 * ranks * (chunk > 0),
    )


def _no_upstream(hops: int) -> tuple[Longs, Ints]:
    return np.zeros(hops + 1, np.int64), np.empty(0, np.int32)


def _flow_pattern(
    communicator: Communicator,
    pairs: Pairs,
    earlier: Longs | int,
    first_hop: Longs,
    order: tuple[Longs, Ints],
) -> FlowPattern:
    router = communicator.router
    routes = router.route_flows(connect(pairs.source, pairs.destination, channel=earlier))
    load: Floats = routes.load * pairs.load.repeat(np.diff(routes.first_entry))
    over_network = router.domain[pairs.source] != router.domain[pairs.destination]
    routes, follows = routes._replace(load=load), np.zeros(len(over_network), np.int64)
    return FlowPattern(
        pairs, routes, over_network, first_hop, *order, share=pairs.load, follows=follows
    )


class SimaiLibrary(Library):
    def __init__(self, communicator: Communicator, simai: SimaiProfile) -> None:
        super().__init__(communicator, Tuning(nvls=simai.nvls))
        self._simai = simai

    def schedule(
        self,
        collective: Collective,
        size_bytes: int,
        profile: Profile,
        pair_bytes: Floats | None = None,
    ) -> CollectiveSchedule | None:
        communicator = self.communicator
        if communicator.ranks == 1 or size_bytes == 0:
            return None
        if collective in (Collective.BROADCAST, Collective.REDUCE) or pair_bytes is not None:
            what = collective if pair_bytes is None else f"uneven {collective}"
            self.notes[collective] = f"SimAI has no {what}, so the nccl profile timed it."
            return super().schedule(collective, size_bytes, profile, pair_bytes)
        if collective is Collective.SENDRECV:
            lay_out = partial(_lay_out_direct, communicator, all_to_all=False)
            return self._flows(DIRECT, collective, lay_out, communicator.senders.size, size_bytes)
        if collective is Collective.ALLTOALL:
            return self._all_to_all(size_bytes / communicator.ranks)
        if collective is Collective.ALLREDUCE and self._simai.nvls and self._can_use_nvls():
            chunks = self._simai.nvls_chunks
            lay_out = partial(_lay_out_nvls, communicator, chunks)
            hops = 2 * chunks * communicator.members.size
            return self._flows(Algorithm.NVLS, chunks, lay_out, hops, size_bytes / chunks)
        return self._ring(collective, size_bytes / communicator.ranks)

    def _can_use_nvls(self) -> bool:
        communicator, least = self.communicator, self._simai.nvls_least_ranks
        if not communicator.given.allows_nvls:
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

    def _all_to_all(self, pair_bytes: float) -> CollectiveSchedule:
        communicator = self.communicator
        hops = communicator.members.size * (communicator.ranks - 1)
        lay_out = partial(_lay_out_direct, communicator, all_to_all=True)
        listed = self._flows(DIRECT, Collective.ALLTOALL, lay_out, hops, pair_bytes)
        if hops <= _MOST_FLOWS and communicator.ranks <= _MOST_ALL_TO_ALL_RANKS:
            return listed
        return listed._replace(
            pattern_key=(DIRECT, "summed"),
            lay_out=partial(_lay_out_summed_pairs, communicator),
            hops=communicator.groups,
            listed=listed,
        )

    @cached_property
    def _ring_step(self) -> AlgorithmStep:
        return ring_step(self.communicator, self._simai.pxn)

    def _ring(self, collective: Collective, share_bytes: float) -> CollectiveSchedule:
        ranks, one = self.communicator.ranks, self._ring_step
        steps = (ranks - 1) * (2 if collective is Collective.ALLREDUCE else 1)
        reducing = {Collective.ALLREDUCE: ranks - 1, Collective.REDUCESCATTER: ranks - 2}
        reduction_us = self._simai.reduction_us * reducing.get(collective, 0) / steps

        def first_steps(count: int) -> CollectiveSchedule:
            lay_out = partial(
                _lay_out_ring_steps, self.communicator, one, count, self._simai.turn_share
            )
            hops = count * len(one.group)
            flows = self._flows(Algorithm.RING, count, lay_out, hops, share_bytes, reduction_us)
            return flows._replace(channels=int(one.channels.max()), repeats=steps / count)

        timed = min(steps, max(_MOST_FLOWS // len(one.group), _LEAST_STEPS))
        return first_steps(timed)._replace(listed=first_steps(steps) if timed < steps else None)

    def _flows(
        self,
        algorithm: str,
        variant: Hashable,
        lay_out: Callable[[], Pattern],
        hops: int,
        payload_bytes: float,
        reduction_us: float = 0.0,
    ) -> CollectiveSchedule:
        simai = self._simai
        hop = HopCost(simai.release_us + reduction_us + simai.send_latency_us, 0.0, 1.0)
        return CollectiveSchedule(
            algorithm,
            Protocol.SIMPLE,
            1,
            ("flows", algorithm, variant),
            lay_out,
            hops,
            1,
            1,
            payload_bytes,
            LibraryCosts(KernelKind.SIMPLE, 0.0, hop, hop, 0.0),
            packets=Packets(simai.payload_bytes, simai.header_bytes, simai.acknowledgement_bytes),
        )

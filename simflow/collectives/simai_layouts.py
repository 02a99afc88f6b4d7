"""SimAI's algorithms. Nothing is pipelined: each step of each channel is a flow of its own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.layout import FlowLayout, Pairs
from simflow.errors import InputError
from simflow.routing.router import connect
from simflow.routing.routes import ranges
from simflow_native.connections import Routes
from simflow_native.distances import offsets
from simflow_native.jit import Flags, Floats, Ints, Longs

MAX_FLOWS_PER_STEP = 1 << 20


class RingStep(NamedTuple):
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


def ring_step(communicator: Communicator, pxn: bool) -> RingStep:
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
    next_segment = first_segment + (segment - first_segment + 1) % segments[group]
    receiver = np.where(leaves, communicator.first_member[next_segment] + channel, neighbour)
    before = np.empty_like(member)
    before[(np.cumsum(count) - count)[receiver] + channel] = np.arange(len(member))

    legs = 1 + (leaves & pxn & (size > 1))
    flow, last_leg = np.arange(len(legs)).repeat(legs), np.cumsum(legs) - 1
    is_relayed = np.diff(flow, prepend=-1) == 0
    hands_over = np.r_[is_relayed[1:], False]
    return RingStep(
        group[flow],
        communicator.members[np.where(is_relayed, neighbour[flow], member[flow])],
        communicator.members[np.where(hands_over, neighbour[flow], receiver[flow])],
        channel[flow],
        np.where(is_relayed, np.arange(len(flow)) - 1, last_leg[before[flow]]),
        is_relayed,
        channels,
    )


def lay_out_ring_steps(
    communicator: Communicator, one: RingStep, steps: int, turn_share: float
) -> FlowLayout:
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
    layout = _flow_layout(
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
        layout,
        turns_saved=(turn_share * (channels - 1) * in_step)[flow] * (step < steps - 1),
        ring=((np.cumsum(one.channels) - one.channels)[one.group] + one.channel)[flow],
    )


def lay_out_direct(communicator: Communicator, all_to_all: bool) -> FlowLayout:
    """All flows are released at once."""
    ranks, senders = communicator.ranks, communicator.senders
    distance = np.arange(1, ranks if all_to_all else 2)
    peer = (np.arange(senders.shape[1])[:, None] + distance) % ranks
    source, destination = senders.repeat(len(distance)), communicator.by_rank[:, peer].ravel()
    return _flow_layout(
        communicator,
        Pairs(source, destination, np.ones(len(source))),
        0,
        np.arange(0, len(source) + 1, peer.size),
        _no_upstream(len(source)),
    )


def lay_out_summed_pairs(communicator: Communicator) -> FlowLayout:
    """An all-to-all whose one hop a group is the sum of all its flows."""
    groups, ranks = communicator.groups, communicator.ranks
    sender = communicator.sender_table(pxn=False)
    return FlowLayout(
        None,
        communicator.router.route_all_pairs(communicator.by_rank, sender, 1),
        communicator.segments_in_group > 1,
        np.arange(groups + 1),
        *_no_upstream(groups),
        share=np.ones(groups),
        follows=np.zeros(groups, np.int64),
        flows_per_hop=ranks * (ranks - 1),
    )


def lay_out_nvls(communicator: Communicator, chunks: int) -> FlowLayout:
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
    return FlowLayout(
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


def _flow_layout(
    communicator: Communicator,
    pairs: Pairs,
    earlier: Longs | int,
    first_hop: Longs,
    order: tuple[Longs, Ints],
) -> FlowLayout:
    router = communicator.router
    routes = router.route_flows(connect(pairs.source, pairs.destination, channel=earlier))
    load: Floats = routes.load * pairs.load.repeat(np.diff(routes.first_entry))
    over_network = router.domain[pairs.source] != router.domain[pairs.destination]
    routes, follows = routes._replace(load=load), np.zeros(len(over_network), np.int64)
    return FlowLayout(
        pairs, routes, over_network, first_hop, *order, share=pairs.load, follows=follows
    )

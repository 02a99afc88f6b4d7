"""PAT: allgather and reducescatter over binomial trees, for groups with one GPU in each server."""

from dataclasses import replace
from functools import partial

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import HopGraph, Pairs, Pattern, Place
from simflow.errors import InputError
from simflow.routing.router import MAX_ROUTE_ENTRIES, connect
from simflow_native.connections import ANY_NIC
from simflow_native.jit import Ints, Longs

_HOPS_IN_A_LANE = 1 << 17


def lay_out_pat(communicator: Communicator, channels: int, gathers: bool) -> Pattern:
    """An allgather starts with its farthest peer and ends with its nearest, which gets half of all
    the shards. A reducescatter does the reverse."""
    ranks, nics, gpu = communicator.ranks, communicator.nics, communicator.members
    distance = 1 << np.arange((ranks - 1).bit_length())[:: -1 if gathers else 1, None]
    # By phase and rank.
    peer, shards = (np.arange(ranks) + distance) % ranks, (ranks + distance - 1) // (2 * distance)
    starts_at = np.arange(peer.size).reshape(peer.shape)
    ends_at = starts_at[:, :1] + ranks + peer
    # By group, channel and rank. Each member is a segment.
    first, count = (each.reshape(-1, 1, ranks) for each in (nics.first[:-1], nics.count))
    nic = nics.nic[np.where(count, first + np.arange(channels)[:, None] % count.clip(1), -1)]
    gpu, nic = gpu.reshape(-1, ranks), nic.reshape(-1, ranks)
    at_once = max(1, _HOPS_IN_A_LANE // peer.size)
    graph = HopGraph(communicator.router, -(-len(nic) // at_once))
    for start in range(0, len(nic), at_once):
        stream = np.arange(start, min(start + at_once, len(nic)))
        own, near = gpu[stream // channels], nic[stream]
        near, far = near[:, None], near.take(peer, axis=1)
        if (near == ANY_NIC).any():
            no_nic = (near == ANY_NIC) | (far == ANY_NIC)
            near, far = np.where(no_nic, ANY_NIC, near), np.where(no_nic, ANY_NIC, far)
        stream = stream[:, None, None]
        connections = connect(
            own[:, None], own.take(peer, axis=1), near, far, stream % channels, shards
        )
        shift = (stream - start) * (peer.size + ranks)
        points = (starts_at + shift).ravel(), (ends_at + shift).ravel()
        graph.connect(
            Place(stream.repeat(peer.size), *points, connections.load), connections, listed=False
        )
        graph.end_lane()
        _check_room(graph.entries, (start + at_once) / len(nic))
    return replace(graph.pattern(), list_pairs=partial(_pairs, gpu, peer, shards, channels))


def _check_room(entries: int, share_done: float) -> None:
    """Streams are much alike, so a case that is far too large shows long before it fills memory."""
    expected = round(entries / share_done)
    if entries > MAX_ROUTE_ENTRIES // 32 and expected > 1.25 * MAX_ROUTE_ENTRIES:
        raise InputError(
            f"PAT's routes would cross links about {expected:,} times, over the limit of "
            f"{MAX_ROUTE_ENTRIES:,}",
            "Give --nccl NCCL_PAT_ENABLE=0, or use fewer GPUs",
        )


def _pairs(gpu: Ints, peer: Longs, shards: Longs, channels: int) -> Pairs:
    """By channel, phase, group and rank."""
    columns = np.broadcast_arrays(gpu, gpu[:, peer].swapaxes(0, 1), shards[..., None] * 1.0)
    return Pairs._make(np.tile(column.ravel(), channels) for column in columns)

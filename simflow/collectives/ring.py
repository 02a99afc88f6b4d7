"""Rings, and the chains that broadcast and reduce make of them.

A ring enters each server by one NIC, visits its GPUs over NVLink and leaves by the NIC of the last
one. There are as many rings as the servers have NICs. Every other server is crossed backwards, so
the NIC that sends and the NIC that receives are on the same rail. Only the hop that closes a ring
over an odd number of servers changes rails.
"""

from functools import cache

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import Pairs, Pattern, rings_upstream
from simflow.collectives.tuning import MAX_CHANNELS
from simflow.routing.router import connect
from simflow_native.connections import ANY_NIC, Connections
from simflow_native.jit import Ints, Longs

MAX_RINGS = 32


def ring_counts(communicator: Communicator) -> Longs:
    """Per group: how many rings it takes to use all its NICs, or all the links of its mesh."""
    first = communicator.first_segment[:-1]
    peers = max(communicator.ranks - 1, 1)
    # An odd number of GPUs splits into `peers` rings that share no link; an even number needs two
    # rings on each link.
    mesh_rings = peers if communicator.ranks % 2 or peers == 1 else 2 * peers
    counts = np.select(
        [communicator.in_full_mesh[first], communicator.in_partial_mesh[first]], [mesh_rings, 2], 1
    )
    if communicator.spans_domains:
        nics = communicator.nics
        # NCCL counts a NIC that is split over planes as one, so its ports may take every channel.
        most = MAX_CHANNELS if (nics.count > 2 * nics.owners).any() else MAX_RINGS
        fewest_nics = np.minimum.reduceat(nics.count, first).clip(1, most)
        counts = np.where(communicator.segments_in_group > 1, fewest_nics, counts)
    return counts


def lay_out_rings(communicator: Communicator, channels: int, cross_nic: int) -> Pattern:
    """One ring a channel."""
    connections, ranks = _ring_connections(communicator, channels, cross_nic), communicator.ranks
    upstream = rings_upstream(len(connections.source), ranks)
    return _pattern(communicator, connections, ranks, *upstream, True)


def lay_out_chains(
    communicator: Communicator, channels: int, cross_nic: int, to_root: bool
) -> Pattern:
    """The rings, cut open so that they start at rank 0 of each group, or end there."""
    ranks = communicator.ranks
    rings = _ring_connections(communicator, channels, cross_nic)
    root = np.repeat(communicator.by_rank[:, 0], channels)
    from_root = np.argmax(rings.source.reshape(-1, ranks) == root[:, None], axis=1)
    kept = (from_root[:, None] + np.arange(ranks - 1) + to_root) % ranks
    kept = (kept + ranks * np.arange(len(root))[:, None]).ravel()
    follows = np.arange(len(kept)) % (ranks - 1) > 0
    upstream = (np.flatnonzero(follows) - 1).astype(np.int32)
    chains = Connections._make(column[kept] for column in rings)
    return _pattern(communicator, chains, ranks - 1, np.r_[0, np.cumsum(follows)], upstream, False)


def _pattern(
    communicator: Communicator,
    connections: Connections,
    hops_per_stream: int,
    first_upstream: Longs,
    upstream: Ints,
    cyclic: bool,
) -> Pattern:
    domain = communicator.router.domain
    return Pattern(
        Pairs(connections.source, connections.destination, connections.load),
        communicator.router.route(connections),
        domain[connections.source] != domain[connections.destination],
        np.arange(0, len(connections.source) + 1, hops_per_stream),
        first_upstream,
        upstream,
        cyclic,
    )


def _ring_connections(communicator: Communicator, channels: int, cross_nic: int) -> Connections:
    """Group by group and channel by channel, each ring's connections in the order of travel."""
    rings, shape = ring_counts(communicator), (communicator.groups, communicator.ranks)
    visit = cache(lambda ring: visit_servers(communicator, ring % rings, rings, cross_nic))
    visits = [visit(channel % int(np.lcm.reduce(rings))) for channel in range(channels)]
    gpu, nic_in, nic_out = (
        np.stack([values.reshape(shape) for values in column], axis=1)
        for column in zip(*visits, strict=True)
    )
    next_nic = np.roll(nic_in, -1, axis=2)
    no_nic = (nic_out == ANY_NIC) | (next_nic == ANY_NIC)
    nic_out[no_nic] = next_nic[no_nic] = ANY_NIC
    return connect(gpu, np.roll(gpu, -1, axis=2), nic_out, next_nic, np.arange(channels)[:, None])


def visit_servers(
    communicator: Communicator, ring: Longs, rings: Longs, cross_nic: int
) -> tuple[Ints, Ints, Ints]:
    """For ring[g] of each group g: the GPUs in order, and the NICs by which it comes and goes.

    `cross_nic` is NCCL's setting. Under 0 a ring uses one NIC in each server. Under 1 it leaves
    by another, and so changes rails; under 2 it also crosses every other server backwards.
    """
    group, size = communicator.group_of_segment, communicator.segment_size
    ring, rings = ring[group], rings[group]
    alone = communicator.segments_in_group[group] == 1
    mesh = communicator.in_full_mesh
    entry, exit_, entry_nic, exit_nic = _ends(communicator, ring, rings, cross_nic > 0)
    index_in_group = np.arange(len(size)) - communicator.first_segment[group]
    # Alone in a mesh, the last GPU closes every ring and the others zigzag (Walecki's rings).
    path_size = np.where(alone & mesh, np.maximum(size - 1, 1), size)
    entry = np.where(alone, ring % path_size, entry)
    backwards = np.where(
        alone, ring >= np.where(mesh, path_size, 1), index_in_group % 2 * cross_nic == 2
    )

    segment = communicator.segment_of_member
    first = communicator.first_member[segment]
    turn = np.arange(len(segment)) - first
    turn = np.where(backwards[segment], size[segment] - 1 - turn, turn)
    zigzag = np.where(turn % 2, (turn + 1) // 2, -(turn // 2))
    position = (entry[segment] + np.where(mesh[segment], zigzag, turn)) % path_size[segment]
    position = np.where(turn >= path_size[segment], turn, position)

    # The GPU at the exit NIC swaps places with whichever would have come last.
    is_last = turn == size[segment] - 1
    swaps = (~alone & (exit_ != entry))[segment]
    displaced = position[is_last][segment]
    position = np.where(swaps & (position == exit_[segment]), displaced, position)
    position = np.where(swaps & is_last, exit_[segment], position)

    nic_in, nic_out = np.full((2, len(segment)), ANY_NIC, np.int32)
    starts = communicator.first_member[~alone]
    nic_in[starts] = np.where(backwards, exit_nic, entry_nic)[~alone]
    nic_out[starts + size[~alone] - 1] = np.where(backwards, entry_nic, exit_nic)[~alone]
    return communicator.members[first + position], nic_in, nic_out


def _ends(
    communicator: Communicator, ring: Longs, rings: Longs, two_nics: bool
) -> tuple[Longs, Longs, Ints, Ints]:
    """Per segment: the positions of the GPUs at the ring's two ends, and their NICs."""
    nics = communicator.nics
    # Where a segment has NICs to spare, those in use are evenly spaced among them.
    spacing = np.maximum(nics.count // rings, 1)
    owners = np.maximum(nics.owners // spacing, 1)
    shift = np.where(communicator.in_full_mesh, (owners + 1) // 2, -1) * (owners > 1) * two_nics
    entry, exit_ = (
        np.where(nics.count > 0, nics.first[:-1] + turn % rings * spacing % nics.count.clip(1), -1)
        for turn in (ring, ring + shift)
    )
    return nics.position[entry], nics.position[exit_], nics.nic[entry], nics.nic[exit_]

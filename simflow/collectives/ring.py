"""Rings, and the chains that broadcast and reduce make of them.

A ring enters each server by one NIC, visits its GPUs over NVLink and leaves by the NIC of the last
one. There are as many rings as the servers have NICs. Every other server is crossed backwards, so
the NIC that sends and the NIC that receives are on the same rail. Only the hop that closes a ring
over an odd number of servers changes rails.
"""

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import Pairs, Pattern, rings_upstream
from simflow.collectives.tuning import MAX_CHANNELS
from simflow.routing.router import connect
from simflow_native.connections import ANY_NIC, Connections
from simflow_native.jit import Ints, Longs, records
from simflow_native.rings import SEGMENT, Segments, Visits, visit

MAX_RINGS = 32


def ring_counts(communicator: Communicator) -> Longs:
    """Per group: how many rings it takes to use all its NICs, or all the links of its mesh."""
    first = communicator.first_segment[:-1]
    peers = max(communicator.ranks - 1, 1)
    # An odd number of GPUs splits into `peers` rings that share no link; an even number needs two
    # rings on each link.
    mesh_rings = peers if communicator.ranks % 2 or peers == 1 else 2 * peers
    counts: Longs = np.where(
        communicator.in_full_mesh[first], mesh_rings, 1 + communicator.in_partial_mesh[first]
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
        domain.take(connections.source) != domain.take(connections.destination),
        np.arange(0, len(connections.source) + 1, hops_per_stream),
        first_upstream,
        upstream,
        cyclic,
    )


def _ring_connections(communicator: Communicator, channels: int, cross_nic: int) -> Connections:
    """Group by group and channel by channel, each ring's connections in the order of travel."""
    gpu, nic_in, nic_out = visit_servers(segments_of(communicator), range(channels), cross_nic)
    next_nic = _at_next(nic_in)
    no_nic = (nic_out == ANY_NIC) | (next_nic == ANY_NIC)
    nic_out[no_nic] = next_nic[no_nic] = ANY_NIC
    return connect(gpu, _at_next(gpu), nic_out, next_nic, np.arange(channels)[:, None])


def _at_next(values: Ints) -> Ints:
    """Those of the next GPU of each ring."""
    return np.concatenate([values[..., 1:], values[..., :1]], axis=-1)


def segments_of(communicator: Communicator) -> Segments:
    """All that the order of a ring depends on."""
    group, nics = communicator.group_of_segment, communicator.nics
    table = records(
        SEGMENT,
        len(group),
        group=group,
        first_rank=communicator.first_member % communicator.ranks,
        size=communicator.segment_size,
        index=np.arange(len(group)) - communicator.first_segment[group],
        rings=ring_counts(communicator)[group],
        first_nic=nics.first[:-1],
        nics=nics.count,
        owners=nics.owners,
        alone=communicator.segments_in_group[group] == 1,
        full_mesh=communicator.in_full_mesh,
    )
    members = communicator.members.astype(np.int32, copy=False).reshape(-1, communicator.ranks)
    return Segments(table, members, nics.nic, nics.position)


def visit_servers(segments: Segments, rings: range, cross_nic: int) -> Visits:
    """For these rings of each group: the GPUs in order, and the NICs by which each comes and goes.

    `cross_nic` is NCCL's setting. Under 0 a ring uses one NIC in each server. Under 1 it leaves
    by another, and so changes rails; under 2 it also crosses every other server backwards.
    """
    groups, ranks = segments.members.shape
    shape = (groups, len(rings), ranks)
    visits = Visits(np.empty(shape, np.int32), *np.full((2, *shape), ANY_NIC, np.int32))
    visit(segments, rings.start, int(cross_nic), visits)
    return visits

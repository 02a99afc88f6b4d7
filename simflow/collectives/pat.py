"""PAT: allgather and reducescatter over binomial trees, for groups with one GPU in each server."""

from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import HopGraph, Pairs, Pattern, Place
from simflow.routing.router import Router, connect
from simflow_native.connections import ANY_NIC, Connections, Routes
from simflow_native.jit import Ints, Longs
from simflow_native.renumbering import renumber
from simflow_native.threads import Progress, in_threads

MOST_LISTED_HOPS = 1 << 24
_HOPS_IN_A_LANE = 1 << 17
_LIGHT = 128  # A phase is light if it has no more than one shard in this many.
_TRACE = 1e-12  # A hop must load a link, since the solver divides by loads.


class _Phases:
    """An allgather starts with its farthest peer and ends with its nearest, which gets half of all
    the shards. A reducescatter does the reverse. A stream is one channel of one group."""

    def __init__(self, communicator: Communicator, channels: int, gathers: bool) -> None:
        ranks, nics = communicator.ranks, communicator.nics
        distance = 1 << np.arange((ranks - 1).bit_length())[:: -1 if gathers else 1, None]
        self.peer = (np.arange(ranks) + distance) % ranks
        """By phase and rank."""
        self.shards = (ranks + distance - 1) // (2 * distance)
        # By group, channel and rank. Each member is a segment.
        first, count = (each.reshape(-1, 1, ranks) for each in (nics.first[:-1], nics.count))
        nic = nics.nic[np.where(count, first + np.arange(channels)[:, None] % count.clip(1), -1)]
        self._gpu, self._nic = communicator.members.reshape(-1, ranks), nic.reshape(-1, ranks)
        self._channels, self.streams = channels, len(self._nic)
        self.list_pairs = partial(_pairs, self._gpu, self.peer, self.shards, channels)

    def connections(self, stream: Longs) -> Connections:
        """By stream, phase and rank."""
        own, near = self._gpu[stream // self._channels], self._nic[stream]
        near, far = near[:, None], near.take(self.peer, axis=1)
        if (near == ANY_NIC).any():
            no_nic = (near == ANY_NIC) | (far == ANY_NIC)
            near, far = np.where(no_nic, ANY_NIC, near), np.where(no_nic, ANY_NIC, far)
        channel = stream[:, None, None] % self._channels
        return connect(own[:, None], own.take(self.peer, axis=1), near, far, channel, self.shards)


def lay_out_pat(communicator: Communicator, channels: int, gathers: bool) -> Pattern:
    phases, ranks = _Phases(communicator, channels, gathers), communicator.ranks
    peer = phases.peer
    starts_at = np.arange(peer.size).reshape(peer.shape)
    ends_at = starts_at[:, :1] + ranks + peer
    at_once = max(1, _HOPS_IN_A_LANE // peer.size)
    graph = HopGraph(communicator.router, -(-phases.streams // at_once))
    for start in range(0, phases.streams, at_once):
        stream = np.arange(start, min(start + at_once, phases.streams))
        connections = phases.connections(stream)
        shift = (stream[:, None, None] - start) * (peer.size + ranks)
        points = (starts_at + shift).ravel(), (ends_at + shift).ravel()
        graph.connect(
            Place(stream.repeat(peer.size), *points, connections.load), connections, listed=False
        )
        graph.end_lane()
    return replace(graph.pattern(), list_pairs=phases.list_pairs)


def lay_out_summed_pat(communicator: Communicator, channels: int) -> Pattern:
    """One stream a group, and one hop a phase. The hop with the most shards has the sum of all
    the connections' loads. Both collectives have these loads."""
    phases, router = _Phases(communicator, channels, gathers=True), communicator.router
    graph, phase = HopGraph(router, communicator.groups), np.arange(len(phases.peer))
    shards = phases.shards.ravel()
    # The farthest phases are the dearest to route and carry next to nothing, so where channels
    # differ only in their hash, one stands for all.
    is_light = (shards * _LIGHT <= communicator.ranks) & (communicator.nics.count.max() <= 1)
    weight = np.where(is_light, np.eye(channels, 1) * channels, 1).repeat(communicator.ranks)
    kept = np.flatnonzero(weight)
    phase_of_kept = kept // communicator.ranks % len(phase)

    def summed(router: Router, group: int) -> Routes:
        every = phases.connections(group * channels + np.arange(channels))
        every = every._replace(load=every.load * weight)
        routes = router.route(Connections._make(column[kept] for column in every))
        links = len(router.links.gbps)
        own = renumber(routes.link, routes.load, routes.first_entry[[0, -1]], links)
        np.maximum.at(latency := np.zeros(len(phase)), phase_of_kept, routes.latency)
        return Routes(
            np.r_[phase, phase[-1] + len(own.load)],
            np.r_[own.original[:1].repeat(phase[-1]), own.original],
            np.r_[np.full(phase[-1], _TRACE), own.load],
            latency,
        )

    def of_groups(piece: tuple[Router, Longs], on_progress: Progress) -> list[Routes]:
        own, groups, found = *piece, []
        for group in groups.tolist():
            found.append(summed(own, group))
            on_progress(len(found) / len(groups))
        return found

    halves = np.array_split(np.arange(communicator.groups), 2)  # Each copy of a router is large.
    pieces = list(zip((router.with_seed(router.seed), router.for_thread()), halves, strict=True))
    for group, routes in enumerate(chain(*in_threads(of_groups, pieces, router.on_progress))):
        graph.add(Place(group, phase, phase + 1, shards), routes, True, None)
        graph.end_lane()
    return replace(graph.pattern(), list_pairs=phases.list_pairs)


def _pairs(gpu: Ints, peer: Longs, shards: Longs, channels: int) -> Pairs:
    """By channel, phase, group and rank."""
    columns = np.broadcast_arrays(gpu, gpu[:, peer].swapaxes(0, 1), shards[..., None] * 1.0)
    return Pairs._make(np.tile(column.ravel(), channels) for column in columns)

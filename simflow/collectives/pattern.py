"""What every algorithm produces: connections grouped into streams, and a schedule for them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.hardware.profiles import KernelKind
from simflow.routing.router import Router, check_entry_count
from simflow.routing.routes import joined, ranges, routes_at
from simflow_native.connections import Connections, Routes
from simflow_native.jit import Flags, Floats, Ints, Longs
from simflow_native.packets import Packets
from simflow_native.pipelines import Places, upstream_hops


class Pairs(NamedTuple):
    """Who sends to whom, and how much for each byte of a hop."""

    source: Ints
    destination: Ints
    load: Floats


@dataclass(frozen=True, eq=False)
class Pattern:
    """The routed connections (*hops*) of one collective, over all its groups.

    The hops of a stream form a pipeline and move at one rate. A route's loads include the size of
    its hop's messages, relative to the schedule's.
    """

    pairs: Pairs | None
    """For export. None where each route is the sum over all pairs of a group."""
    routes: Routes
    over_network: Flags
    first_hop: Longs
    """Stream s has hops first_hop[s] to first_hop[s + 1] - 1. Each group in turn has as many."""
    first_upstream: Longs
    upstream: Ints
    """Hop h passes on what hops upstream[first_upstream[h] : first_upstream[h + 1]] deliver."""
    cyclic: bool = False
    """Whether each stream is a ring. If not, a hop is listed after its upstream hops."""
    work: Floats | float = 1.0
    """How many messages' worth of data each hop's busier GPU handles for each that it sends."""
    share: Floats | float = 1.0
    """Per hop: its size, relative to the schedule's payload. Its route's loads include that."""
    is_estimated: bool = False
    """Whether ECMP's loads were drawn at random, in place of hashing each pair."""

    def order_among(self, hops: slice) -> tuple[Ints, Longs]:
        """Pairs of a hop and one that it feeds, counted from the first of these whole streams."""
        first = self.first_upstream[hops.start : hops.stop + 1]
        downstream = np.arange(len(first) - 1).repeat(np.diff(first))
        return self.upstream[first[0] : first[-1]] - hops.start, downstream


@dataclass(frozen=True, eq=False, kw_only=True)
class FlowPattern(Pattern):
    """Each hop is a connection of its own for one message, a *flow*. A group is one stream."""

    share: Floats
    follows: Longs
    """Per hop: how many hops back a flow is that must have left first, or 0. Upstream flows must
    have been acknowledged too."""
    turns_saved: Floats | float = 0.0
    """Per hop: how many of its last packet's times it ends before a fluid would."""
    flows_per_hop: int = 1
    ring: Longs | None = None
    """Per hop: which ring it is part of, over all groups."""


def rings_upstream(hops: int, hops_per_ring: int) -> tuple[Longs, Ints]:
    before = np.roll(np.arange(hops, dtype=np.int32).reshape(-1, hops_per_ring), 1, axis=1)
    return np.arange(hops + 1), before.ravel()


class HopCost(NamedTuple):
    """What the library adds to a message, beyond the links' own time."""

    latency_us: float
    """Between its last byte and the moment when the receiver can act on it."""
    least_send_us: float
    """The channel's own limit on how fast it can leave, however fast the links."""
    efficiency: float
    """Payload for each byte of the links' capacity."""


class LibraryCosts(NamedTuple):
    kernel: KernelKind
    fixed_us: float
    """Spent outside the pipeline: the launch, and the copies at its two ends."""
    nvlink: HopCost
    network: HopCost
    least_us: float
    """What the host needs to launch it. Launches overlap the collective before."""
    window_share: float = 0.0
    """How much of a connection's buffer a message fills until the receiver's answer frees it."""


class CollectiveSchedule(NamedTuple):
    """How one collective of one size runs on a pattern.

    Every hop sends algorithm_steps * slices messages in turn. In a ring, message m + slices needs
    message m from upstream; elsewhere, message m does.
    """

    algorithm: str
    protocol: str
    channels: int
    pattern_key: Hashable
    """Equal for schedules of one communicator that have the same pattern."""
    lay_out: Callable[[], Pattern]
    hops: int
    """About how many the pattern has."""
    algorithm_steps: int
    slices: int
    payload_bytes: float
    """Of one message."""
    costs: LibraryCosts
    connections_per_hop: int = 1
    """A hop competes for a link like this many flows."""
    listed: "CollectiveSchedule | None" = None
    """Where the pattern sums over pairs or leaves out steps: the same with every hop listed."""
    packets: Packets | None = None
    """Set for a `FlowPattern`."""
    repeats: float = 1.0
    """The collective's steps over those that its pattern lists."""

    @property
    def key(self) -> Hashable:
        """Equal for schedules of one communicator that run alike."""
        return self._replace(lay_out=Pattern, listed=None)  # type: ignore[arg-type]

    @property
    def messages(self) -> int:
        return self.algorithm_steps * self.slices


class Place(NamedTuple):
    """A hop waits for all those of its stream that end at the point where it starts."""

    stream: ArrayLike
    starts_at: ArrayLike
    ends_at: ArrayLike
    work: ArrayLike = 1.0


class HopGraph:
    """Within a stream, hops must be added after those that they wait for."""

    def __init__(self, router: Router) -> None:
        self._router, self._entries = router, 0
        self._routes: list[Routes] = []
        self._pairs: list[list[NDArray[Any]]] = []
        self._ended: list[list[NDArray[Any]]] = []
        self._columns: list[list[NDArray[Any]]] = []

    def connect(self, place: Place, connections: Connections) -> None:
        domain = self._router.domain
        pairs = Pairs(connections.source, connections.destination, connections.load)
        remote = domain[connections.source] != domain[connections.destination]
        self.add(place, self._router.route(connections), remote, pairs)

    def add(self, place: Place, routes: Routes, over_network: ArrayLike, pairs: Pairs) -> None:
        self._entries += len(routes.link)
        check_entry_count(self._entries)
        self._routes.append(routes)
        self._pairs.append(list(pairs))
        count = len(routes.latency)
        self._columns.append([np.broadcast_to(column, count) for column in (*place, over_network)])

    def end_streams(self) -> None:
        """Call once the streams added so far have all their hops. Doing so keeps the work small."""
        columns = [np.concatenate(parts) for parts in zip(*self._columns, strict=True)]
        self._columns = []
        stream, starts_at, ends_at, work, over_network = columns
        places = Places._make(
            each.astype(np.int64, copy=False) for each in (stream, starts_at, ends_at)
        )
        counts, upstream = upstream_hops(places)
        upstream += sum(len(each[0]) for each in self._ended)
        self._ended.append(
            [stream.astype(np.int32), counts, upstream, work.astype(np.float64), over_network]
        )

    def pattern(self) -> Pattern:
        if self._columns:
            self.end_streams()
        stream, counts, upstream, work, over_network = _drained(self._ended)
        pairs, routes = Pairs._make(_drained(self._pairs)), joined(self._routes)
        self._routes.clear()
        first_upstream = np.r_[0, np.cumsum(counts)]
        if (stream[1:] < stream[:-1]).any():
            order = np.argsort(stream, kind="stable")
            place = np.empty(len(order), np.int32)
            place[order] = np.arange(len(order))
            upstream = place[upstream[ranges(first_upstream[order], counts[order])]]
            first_upstream = np.r_[0, np.cumsum(counts[order])]
            routes, work, over_network = routes_at(routes, order), work[order], over_network[order]
        hops = np.bincount(stream)
        first_hop = np.r_[0, np.cumsum(hops[hops > 0])]
        return Pattern(pairs, routes, over_network, first_hop, first_upstream, upstream, work=work)


def _drained(rows: list[list[NDArray[Any]]]) -> list[NDArray[Any]]:
    """Joins each column, and frees its parts before the next."""
    return [np.concatenate([row.pop(0) for row in rows]) for _ in range(len(rows[0]))]

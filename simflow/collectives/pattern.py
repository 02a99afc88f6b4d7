"""What every algorithm produces: connections grouped into streams, and a schedule for them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.hardware.profiles import KernelKind
from simflow.routing.router import MAX_ROUTE_ENTRIES, Router, check_entry_count
from simflow.routing.routes import ranges, reordered, starts
from simflow_native.connections import Connections, Routes
from simflow_native.distances import grouped
from simflow_native.jit import Flags, Floats, Ints, Longs
from simflow_native.pipelines import Places, upstream_hops
from simflow_native.simai_flows import Packets

_PARTS_OF_A_LANE = 4  # As a rule: up and down, inside the servers and across them.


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
    """For export. None where each route sums all pairs of a group, or there is `list_pairs`."""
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
    list_pairs: Callable[[], Pairs] | None = None
    """Where `pairs` would take much memory, which only an export needs."""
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
    before = np.arange(-1, hops - 1, dtype=np.int32)
    before[::hops_per_ring] += hops_per_ring
    return np.arange(hops + 1), before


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
    """Hops are added in `lanes` of about one size, each of which has some whole streams.

    Within a stream, hops must be added after those that they wait for.
    """

    def __init__(self, router: Router, lanes: int) -> None:
        self._router = router
        self._pairs: list[Callable[[], Pairs]] = []
        self._stream, self._upstream, self._link = (_Column(np.int32, lanes) for _ in range(3))
        self._work, self._load, self._latency = (_Column(np.float64, lanes) for _ in range(3))
        self._first_entry, self._first_upstream = (_Column(np.int64, lanes) for _ in range(2))
        self._over_network = _Column(np.bool_, lanes)
        self._first_entry.add(0, 1)
        self._first_upstream.add(0, 1)
        self._starts_at, self._ends_at = _Column(np.int32, 1), _Column(np.int32, 1)

    def connect(self, place: Place, connections: Connections, listed: bool = True) -> None:
        """Unless they are `listed`, the pattern's pairs leave these out."""
        domain, (source, destination, *_, load) = self._router.domain, connections
        pairs = partial(Pairs, source, destination, load) if listed else None
        remote = domain.take(source) != domain.take(destination)
        self.add(place, self._router.route(connections), remote, pairs)

    def add(
        self,
        place: Place,
        routes: Routes,
        over_network: ArrayLike,
        pairs: Callable[[], Pairs] | None,
    ) -> None:
        hops, entries = len(routes.latency), len(routes.link)
        check_entry_count(self._link.count + entries)
        if pairs:
            self._pairs.append(pairs)
        self._first_entry.add(routes.first_entry[1:] + self._link.count, hops)
        self._link.add(routes.link, entries)
        self._load.add(routes.load, entries)
        columns = (self._stream, self._starts_at, self._ends_at, self._work)
        for column, values in zip(columns, place, strict=True):
            column.add(values, hops)
        self._latency.add(routes.latency, hops)
        self._over_network.add(over_network, hops)

    def end_lane(self) -> None:
        first = self._first_upstream.count - 1
        places = Places(self._stream.values[first:], self._starts_at.values, self._ends_at.values)
        counts, upstream = upstream_hops(places)
        self._first_upstream.add(starts(counts)[1:] + self._upstream.count, len(counts))
        self._upstream.add(upstream + first, len(upstream))
        self._starts_at.count = self._ends_at.count = 0

    def pattern(self) -> Pattern:
        stream, upstream = self._stream.values, self._upstream.values
        work, over_network = self._work.values, self._over_network.values
        routes = Routes(
            self._first_entry.values, self._link.values, self._load.values, self._latency.values
        )
        first_upstream = self._first_upstream.values
        if (stream[1:] < stream[:-1]).any():
            order = grouped(stream, int(stream.max()) + 1)[1]
            place = np.empty_like(order)
            place[order] = np.arange(len(order), dtype=np.int32)
            counts = np.diff(first_upstream).take(order)
            upstream = place.take(upstream.take(ranges(first_upstream.take(order), counts)))
            first_upstream, routes = starts(counts), reordered(routes, order)
            work, over_network = work.take(order), over_network.take(order)
            stream = stream.take(order)
        return Pattern(
            None,
            routes,
            over_network,
            np.r_[0, np.flatnonzero(stream[1:] != stream[:-1]) + 1, len(stream)],
            first_upstream,
            upstream,
            work=work,
            list_pairs=partial(_joined_pairs, self._pairs),
        )


class _Column:
    """An array that grows by room for all the lanes at once, so that few values are moved.

    Pages that are never written take no memory.
    """

    def __init__(self, kind: type, lanes: int) -> None:
        self._room: NDArray[Any] = np.empty(0, kind)
        self._lanes, self.count = lanes, 0

    @property
    def values(self) -> NDArray[Any]:
        return self._room[: self.count]

    def add(self, values: ArrayLike, count: int) -> None:
        if (end := self.count + count) > len(self._room):
            had, size = self.values, max(2 * end, _PARTS_OF_A_LANE * self._lanes * count)
            self._room = np.empty(max(end, min(size, MAX_ROUTE_ENTRIES)), had.dtype)
            self._room[: self.count] = had
        self._room[self.count : end] = values
        self.count = end


def _joined_pairs(parts: Sequence[Callable[[], Pairs]]) -> Pairs:
    return Pairs._make(map(np.concatenate, zip(*(part() for part in parts), strict=True)))

"""What a pattern puts on the links, whatever the size."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, pairwise

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import CollectiveSchedule, LibraryCosts, Pattern
from simflow.engine.distinct_streams import distinct_streams
from simflow.topology.links import Links
from simflow_native import pipelines
from simflow_native.distances import grouped
from simflow_native.jit import Flags, Floats, Ints, Longs
from simflow_native.renumbering import renumber

_HOPS_AT_ONCE = 1 << 17  # Their temporary arrays stay in the processor's cache.


def blocks(first_hop: Longs) -> Iterator[tuple[slice, slice]]:
    """Runs of whole streams or parts, each with its hops."""
    cuts = [0, len(first_hop) - 1]
    if first_hop[-1] > _HOPS_AT_ONCE:
        due = np.searchsorted(first_hop, np.arange(0, first_hop[-1], _HOPS_AT_ONCE))
        cuts = sorted({*cuts, *due.tolist()})
    for first, end in pairwise(cuts):
        yield slice(first, end), slice(int(first_hop[first]), int(first_hop[end]))


@dataclass(frozen=True, eq=False)
class LoadedPattern:
    """All streams of a part start together, so their sharing of links scales with the size and is
    worked out once, for one byte a hop.

    Parts start at different times, so each has its own copy of the links that it uses, and the
    routes here refer to those copies.
    """

    pattern: Pattern
    first_stream: Longs
    """Per part. So is `first_link`."""
    first_link: Longs
    fabric_link: Ints
    """Per copy of a link: its number in the fabric."""
    capacity: Floats
    link_load: Floats
    """Payload on each link for each byte that a hop sends."""
    is_nvlink: Flags
    timings: Iterator[int] = field(default_factory=count)
    """Counts the sizes that have been timed on it."""

    def links_of(self, part: int | None) -> slice:
        return slice(None) if part is None else slice(*self.first_link[part : part + 2])

    def streams_of(self, part: int) -> slice:
        return slice(*self.first_stream[part : part + 2])

    def hops_of(self, part: int) -> slice:
        return slice(*self.pattern.first_hop[self.first_stream[part : part + 2]])

    def slowest_per_part(self, per_stream: Floats) -> Floats:
        return np.maximum.reduceat(per_stream, self.first_stream[:-1])

    def steady_us_per_byte(self, costs: LibraryCosts, hops: slice) -> Floats:
        """On each hop's busiest link, while all hops are sending."""
        return _slower_plane(self._steady[:, hops], costs)

    def stream_us_per_byte(self, costs: LibraryCosts) -> Floats:
        """The same on each stream's busiest link."""
        return _slower_plane(self._steady_streams, costs)

    def first_us_per_byte(self, costs: LibraryCosts, hops: slice) -> Floats:
        """Per hop, while a pipeline fills: a hop then meets only those as far along as itself."""
        return _slower_plane(self._first[:, hops], costs)

    @cached_property
    def _steady(self) -> Floats:
        return self._on_busiest_links(self.pattern.routes.first_entry)

    @cached_property
    def _steady_streams(self) -> Floats:
        first_hop = self.pattern.first_hop
        if self.pattern.cyclic or not len(self.pattern.upstream):  # These need every hop's anyway.
            return np.maximum.reduceat(self._steady, first_hop[:-1], axis=1)
        return self._on_busiest_links(self.pattern.routes.first_entry[first_hop])

    def _on_busiest_links(self, first_entry: Longs) -> Floats:
        """For each run of entries: the time on NVLink and on the network, at full capacity."""
        routes = self.pattern.routes._replace(first_entry=first_entry)
        times = np.empty((2, len(first_entry) - 1))
        pipelines.busiest_link_times(routes, self.link_load * self._cost(), times)
        return times

    @cached_property
    def _first(self) -> Floats:
        pattern = self.pattern
        if not len(pattern.upstream):
            return self._steady
        times, cost = np.zeros((2, len(pattern.over_network))), self._cost()
        load = np.zeros(len(cost))
        for _, hops in blocks(pattern.first_hop[self.first_stream]):
            depth = np.ones(hops.stop - hops.start)
            pipelines.longest_paths(pattern.first_upstream, pattern.upstream, hops.start, depth)
            first_of_wave, by_wave = grouped(depth.astype(np.int32), int(depth.max()) + 1)
            by_wave += hops.start
            waves = first_of_wave, by_wave
            pipelines.busiest_link_times_by_wave(pattern.routes, waves, cost, load, times)
        return times

    @cached_property
    def distinct(self) -> tuple["LoadedPattern", Longs]:
        """For timing: a stream of each kind, and for each stream the one that stands for it."""
        few = distinct_streams(self.pattern, self.first_stream, *self._steady, *self._first)
        own = replace(self, pattern=few.pattern, first_stream=few.first_stream)
        # Their hops keep the times that they have beside the streams that are left out.
        steady, first = self._steady[:, few.hops], self._first[:, few.hops]
        streams = np.maximum.reduceat(steady, few.pattern.first_hop[:-1], axis=1)
        vars(own).update(_steady=steady, _first=first, _steady_streams=streams)
        return own, few.of_stream

    def _cost(self) -> Floats:
        """The time of a byte on each link, negated on NVLink as the kernels want it."""
        return np.where(self.is_nvlink, -1.0, 1.0) / self.capacity

    def busiest_link(self, costs: LibraryCosts, part: int) -> int:
        """By its number in the fabric."""
        own = self.links_of(part)
        busy = self.link_load[own] / self.capacity[own] / self._efficiency(costs, own)
        return int(self.fabric_link[own][busy == busy.max()].min())

    def entry_loads(self, costs: LibraryCosts, entries: slice = slice(None)) -> Floats:
        """In bytes of the links' capacity."""
        routes = self.pattern.routes
        return routes.load[entries] / self._efficiency(costs, routes.link[entries])

    def _efficiency(self, costs: LibraryCosts, links: slice | Ints) -> Floats:
        return np.where(self.is_nvlink[links], costs.nvlink.efficiency, costs.network.efficiency)


@dataclass(frozen=True, eq=False)
class Patterns:
    """Those of one communicator. Each is routed once, and serves all the sizes that use it."""

    communicator: Communicator
    gpu_speed: Floats | None
    _loaded: dict[Hashable, LoadedPattern] = field(default_factory=dict)

    def loaded(self, schedule: CollectiveSchedule) -> LoadedPattern:
        if schedule.pattern_key not in self._loaded:
            pattern, communicator = schedule.lay_out(), self.communicator
            if self.gpu_speed is not None:
                pattern = _with_slow_copies(pattern, communicator, self.gpu_speed)
            links = communicator.router.links
            self._loaded[schedule.pattern_key] = _on_links(pattern, links, communicator.parts)
        return self._loaded[schedule.pattern_key]


def _on_links(pattern: Pattern, links: Links, parts: int) -> LoadedPattern:
    """The pattern's routes are renumbered in place."""
    routes = pattern.routes
    first_stream = np.arange(parts + 1) * ((len(pattern.first_hop) - 1) // parts)
    first_entry = routes.first_entry[pattern.first_hop[first_stream]]
    own = renumber(routes.link, routes.load, first_entry, len(links.gbps))
    return LoadedPattern(
        pattern,
        first_stream,
        own.first_link,
        own.original,
        links.bytes_per_us.take(own.original),
        own.load,
        links.is_intra.take(own.original),
    )


def _with_slow_copies(pattern: Pattern, communicator: Communicator, speed: Floats) -> Pattern:
    """A hop is copied at the pace of the slowest member whose links it uses."""
    router, routes = communicator.router, pattern.routes
    links, of_node = router.links, np.ones(len(router.fabric.node_kind))
    of_node[communicator.members] = speed[communicator.members]
    of_cable = np.minimum(of_node[links.head[::2]], of_node[links.head[1::2]])
    np.minimum.at(of_cable, links.nic // 2, of_node[links.nic_user])
    entries = np.flatnonzero((of_cable < 1)[routes.link // 2])
    hop, of_hop = (
        np.searchsorted(routes.first_entry, entries, "right") - 1,
        np.ones(len(routes.latency)),
    )
    np.minimum.at(of_hop, hop, of_cable[routes.link[entries] // 2])
    return replace(pattern, work=pattern.work / of_hop)


def _slower_plane(times: Floats, costs: LibraryCosts) -> Floats:
    slower: Floats = times[0] / costs.nvlink.efficiency
    np.maximum(slower, times[1] / costs.network.efficiency, out=slower)
    return slower

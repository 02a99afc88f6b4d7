"""One collective of one size on the links: pipelined, or flow by flow as SimAI sends it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simflow.collectives.pattern import CollectiveSchedule, FlowPattern, LibraryCosts
from simflow.engine.messages import MessageGraph
from simflow.engine.patterns import LoadedPattern, Patterns, blocks
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow_native import events, pipelines, simai_flows
from simflow_native.jit import Flags, Floats, Ints, Longs
from simflow_native.maxmin import Streams

_NOTABLE_SPEEDUP = 1.01
_SIZES_TIMED_IN_FULL = 40  # On one pattern. Later ones time only its distinct streams.


class Timing(NamedTuple):
    timed_us: Floats
    """Per stream that was timed."""
    timed_steady_us: Floats
    """The same without the time in which its pipeline fills."""
    link_bound_us: Floats
    """Per part: what the links alone need."""
    channel_bound_us: Floats
    """Per part: what the slowest hop needs, by its links or by its channel's own speed."""
    first_gpu_us: float
    """The first part's time as its first GPU sees it."""
    of_stream: Longs | None = None
    """Per stream: the one that was timed for it, if not all were."""

    @property
    def stream_us(self) -> Floats:
        return self.timed_us if self.of_stream is None else self.timed_us[self.of_stream]

    @property
    def steady_us(self) -> Floats:
        timed_us = self.timed_steady_us
        return timed_us if self.of_stream is None else timed_us[self.of_stream]


class Transfer(ABC):
    """It is routed and timed when that is first needed. Times are per part."""

    def __init__(self, schedule: CollectiveSchedule, patterns: Patterns) -> None:
        self.schedule, self._patterns = schedule, patterns
        self.hop_bytes = schedule.messages * schedule.payload_bytes * schedule.repeats
        self.identity = object()
        """Stands for it in keys, which then do not keep its arrays alive."""

    @cached_property
    def loaded(self) -> LoadedPattern:
        return self._patterns.loaded(self.schedule)

    @cached_property
    def timing(self) -> Timing:
        return self._timed()

    @cached_property
    def alone_us(self) -> Floats:
        """From the first message to the end of the slowest stream."""
        return self.loaded.slowest_per_part(self.timing.stream_us)

    @cached_property
    def lead_us(self) -> Floats:
        """The time that is spent off the links."""
        costs = self.schedule.costs
        return np.maximum(costs.fixed_us, costs.least_us - self.alone_us)

    @property
    def listed(self) -> "Transfer":
        """The same with every hop listed, where its pattern sums over pairs or leaves some out."""
        return self._listed or self

    @cached_property
    def _listed(self) -> "Transfer | None":
        return self.schedule.listed and type(self)(self.schedule.listed, self._patterns)

    def with_costs(self, costs: LibraryCosts) -> "Transfer":
        return type(self)(self.schedule._replace(costs=costs), self._patterns)

    def paced_streams(self, part: int) -> Streams:
        """Capped at their mean rates alone, so one that mostly waits takes little from others."""
        own = self.loaded.streams_of(part)
        first_hop = self.loaded.pattern.first_hop[own.start : own.stop + 1]
        return self._streams(first_hop, self._weights()[own], self.paces(part))

    def paces(self, part: int) -> Floats:
        return self.hop_bytes / self.timing.stream_us[self.loaded.streams_of(part)]

    @property
    def shape(self) -> Hashable:
        """Equal for transfers whose paced streams differ only in their paces."""
        return self.identity

    def stream_per_hop(self) -> Streams:
        with np.errstate(divide="ignore"):
            cap = self.schedule.payload_bytes / self._least_send_us()
        return self._streams(np.arange(len(cap) + 1), self._hop_weights(), cap)

    def _streams(self, first_hop: Longs, weight: Floats, cap: Floats) -> Streams:
        """On the fabric's own links."""
        routes = self.loaded.pattern.routes
        first_entry = routes.first_entry[first_hop]
        entries = slice(first_entry[0], first_entry[-1])
        link = self.loaded.fabric_link[routes.link[entries]]
        return Streams(first_entry - entries.start, link, self._loads(entries), weight, cap)

    def _least_send_us(self, hops: slice = slice(None)) -> Floats:
        pattern, schedule, costs = self.loaded.pattern, self.schedule, self.schedule.costs
        over_network, work = pattern.over_network[hops], pattern.work
        # What exceeds the connection's buffer waits for the receiver, which shows on long links.
        round_trips = max(costs.window_share - 1 / schedule.messages, 0.0)
        least_us = np.where(over_network, costs.network.least_send_us, costs.nvlink.least_send_us)
        least_us *= work[hops] if isinstance(work, np.ndarray) else work
        if round_trips:
            waiting_us = 2 * round_trips * pattern.routes.latency[hops]
            np.maximum(least_us, waiting_us, out=least_us, where=over_network)
        return least_us

    def _hop_weights(self) -> Floats:
        """Connections get equal rates in bytes, whatever the sizes of their messages."""
        pattern = self.loaded.pattern
        hops, connections = len(pattern.over_network), self.schedule.connections_per_hop
        return np.full(hops, connections / pattern.share)

    @abstractmethod
    def spell_out(
        self, messages: MessageGraph, hops: slice, first_stream: int, launch: int
    ) -> Ints:
        """Add the messages of some hops, on `stream_per_hop`. Returns the last of each."""

    @abstractmethod
    def _timed(self) -> Timing: ...

    @abstractmethod
    def _loads(self, entries: slice) -> Floats:
        """For each byte of a hop, in bytes of the links' capacity."""

    @abstractmethod
    def _weights(self) -> Floats:
        """Per stream: its claim on a link that it shares with another collective."""


class PipelinedTransfer(Transfer):
    """Each stream moves at one rate, and its critical path adds a latency."""

    @property
    def shape(self) -> Hashable:
        costs, connections = self.schedule.costs, self.schedule.connections_per_hop
        return self.loaded, costs.nvlink.efficiency, costs.network.efficiency, connections

    def spell_out(
        self, messages: MessageGraph, hops: slice, first_stream: int, launch: int
    ) -> Ints:
        schedule, stream = self.schedule, first_stream + np.arange(hops.start, hops.stop)
        shape = (schedule.messages, len(stream))
        latency_us = np.broadcast_to(self._hop_latency_us(hops), shape)
        sent = messages.add(stream, schedule.payload_bytes, latency_us).reshape(shape)
        upstream, downstream = self.loaded.pattern.order_among(hops)
        lag = schedule.slices if self.loaded.pattern.cyclic else 0
        messages.order(launch, sent[:lag])
        messages.order(launch, sent[lag:, np.bincount(downstream, minlength=len(stream)) == 0])
        messages.order(sent[: schedule.messages - lag, upstream], sent[lag:, downstream])
        last: Ints = sent[-1]
        return last

    def _hop_latency_us(self, hops: slice) -> Floats:
        pattern, costs = self.loaded.pattern, self.schedule.costs
        over_network = pattern.over_network[hops]
        latency_us = np.where(over_network, costs.network.latency_us, costs.nvlink.latency_us)
        latency_us += pattern.routes.latency[hops]
        return latency_us

    def _timed(self) -> Timing:
        if next(self.loaded.timings) < _SIZES_TIMED_IN_FULL:
            return self._streams_timed()
        few = PipelinedTransfer(self.schedule, self._patterns)
        few.loaded, of_stream = self.loaded.distinct
        return few._streams_timed()._replace(of_stream=of_stream)

    def _streams_timed(self) -> Timing:
        """This needs no solver. With fair shares a stream is done no later than its busiest link
        would be with all its load, and the last stream on that link no earlier."""
        loaded, schedule = self.loaded, self.schedule
        pattern, shared_us = loaded.pattern, loaded.stream_us_per_byte(schedule.costs)
        exposed_in = self._exposed_in_cycles if pattern.cyclic else self._exposed_in_graphs
        slowest_us, exposed_us = shared_us * schedule.payload_bytes, np.empty(len(shared_us))
        for streams, hops in blocks(pattern.first_hop):
            first_hop = pattern.first_hop[streams.start : streams.stop + 1] - hops.start
            least_us, own_us = self._least_send_us(hops), slowest_us[streams]
            np.maximum(own_us, np.maximum.reduceat(least_us, first_hop[:-1]), out=own_us)
            exposed_us[streams] = exposed_in(hops, first_hop, least_us, own_us)
        steady_us = schedule.messages * slowest_us
        stream_us = steady_us + exposed_us
        return Timing(
            stream_us,
            steady_us,
            self.hop_bytes * loaded.slowest_per_part(shared_us),
            loaded.slowest_per_part(steady_us),
            float(stream_us[: loaded.first_stream[1]].max()),
        )

    def _exposed_in_cycles(
        self, hops: slice, first_hop: Longs, least_us: Floats, slowest_us: Floats
    ) -> Floats:
        schedule, exposed_us = self.schedule, np.empty(len(slowest_us))
        link_us = self.loaded.steady_us_per_byte(schedule.costs, hops) * schedule.payload_bytes
        own = pipelines.Hops(first_hop, np.maximum(link_us, least_us), self._hop_latency_us(hops))
        pipelines.exposed_in_cycles(own, schedule.algorithm_steps, schedule.slices, exposed_us)
        return exposed_us

    def _exposed_in_graphs(
        self, hops: slice, first_hop: Longs, least_us: Floats, slowest_us: Floats
    ) -> Floats:
        """The first message takes the longest path; the others follow at the slowest hop's pace."""
        pattern, schedule, latency_us = (
            self.loaded.pattern,
            self.schedule,
            self._hop_latency_us(hops),
        )
        link_us = self.loaded.first_us_per_byte(schedule.costs, hops) * schedule.payload_bytes
        arrival_us = np.maximum(link_us, least_us) + latency_us
        pipelines.longest_paths(pattern.first_upstream, pattern.upstream, hops.start, arrival_us)
        exposed_us: Floats = np.maximum(
            np.maximum.reduceat(arrival_us, first_hop[:-1]) - slowest_us,
            np.maximum.reduceat(latency_us, first_hop[:-1]),
        )
        return exposed_us

    def _loads(self, entries: slice) -> Floats:
        return self.loaded.entry_loads(self.schedule.costs, entries)

    def _weights(self) -> Floats:
        return np.full(len(self.timing.stream_us), float(self.schedule.connections_per_hop))


class _Wire(NamedTuple):
    load: Floats
    """Per entry."""
    round_trip_us: Floats
    """Per hop."""


class FlowTransfer(Transfer):
    def overdriven_link(self) -> tuple[float, int] | None:
        """How much faster than its rate a link is made by whole nanoseconds, and which link."""
        loaded = self.loaded
        assert self.schedule.packets is not None
        in_full_packets = simai_flows.payload_speedup(self._gbps, self.schedule.packets)
        alone_us = self.alone_us.repeat(np.diff(loaded.first_link))
        in_all = loaded.link_load * self.hop_bytes / loaded.capacity / alone_us
        notable = (in_full_packets > _NOTABLE_SPEEDUP) | (in_all > 1)
        speedup = np.maximum(in_full_packets, in_all) * notable
        link = int(speedup.argmax())
        return (float(speedup[link]), int(loaded.fabric_link[link])) if notable.any() else None

    def spell_out(
        self, messages: MessageGraph, hops: slice, first_stream: int, launch: int
    ) -> Ints:
        pattern, schedule = self._pattern, self.schedule
        stream, follows = first_stream + np.arange(hops.start, hops.stop), pattern.follows[hops]
        # Every flow has the same wait before it, so that may as well come after it.
        wait_us, trip_us = schedule.costs.network.latency_us, self._wire.round_trip_us[hops]
        if len(following := np.flatnonzero(follows)):
            sent = messages.add(stream, schedule.payload_bytes, wait_us)
            messages.order(sent, answered := messages.add(0, 0.0, trip_us))
        else:
            sent = answered = messages.add(stream, schedule.payload_bytes, wait_us + trip_us)
        upstream, downstream = pattern.order_among(hops)
        messages.order(launch, sent[self._is_first[hops]])
        messages.order(answered[upstream], sent[downstream])
        messages.order(sent[following - follows[following]], sent[following])
        return answered

    @property
    def round_trip_us(self) -> Floats:
        """Per hop: from its last byte to the acknowledgement of that."""
        return self._wire.round_trip_us

    @property
    def hops_of_first_gpu(self) -> Longs:
        own, pairs = np.arange(self._pattern.first_hop[1]), self._pattern.pairs
        return own[(pairs.source[own] == 0) | (pairs.destination[own] == 0)] if pairs else own

    @property
    def _is_first(self) -> Flags:
        is_first: Flags = self._pattern.follows + np.diff(self._pattern.first_upstream) == 0
        return is_first

    @property
    def _pattern(self) -> FlowPattern:
        assert isinstance(self.loaded.pattern, FlowPattern)
        return self.loaded.pattern

    def _timed(self) -> Timing:
        loaded, pattern, wire = self.loaded, self._pattern, self._wire
        routes, ones, messages = pattern.routes, np.ones(len(pattern.share)), MessageGraph()
        answered = self.spell_out(messages, slice(0, len(ones)), 0, messages.add(0, 0.0, 0.0)[0])
        streams = Streams(routes.first_entry, routes.link, wire.load, ones, ones * np.inf)
        outcome = events.simulate(loaded.capacity, streams, messages.messages())
        end_us = outcome.arrival[answered] * self.schedule.repeats
        busy_us = np.bincount(routes.link, wire.load) * self.hop_bytes / loaded.capacity
        link_us = np.maximum.reduceat(busy_us, loaded.first_link[:-1])
        del self._wire  # It is large, and needed again only if another collective overlaps.
        stream_us = np.maximum.reduceat(end_us, pattern.first_hop[:-1])
        first_gpu_us = float(end_us[self.hops_of_first_gpu].max(initial=0))
        return Timing(stream_us, stream_us, link_us, link_us, first_gpu_us)

    @cached_property
    def _wire(self) -> _Wire:
        pattern, schedule, capacity = self._pattern, self.schedule, self.loaded.capacity
        assert schedule.packets is not None
        routes, hops = pattern.routes, len(pattern.share)
        flows = routes.load / pattern.share.repeat(np.diff(routes.first_entry))
        times = simai_flows.WireTimes(np.empty(len(flows)), np.empty(hops), np.empty(len(flows)))
        size_bytes = np.ceil((schedule.payload_bytes * pattern.share).round(6)).clip(1)
        simai_flows.wire_times(
            routes._replace(load=flows), size_bytes, self._gbps, schedule.packets, times
        )
        saved_ns = pattern.turns_saved * times.last_packet_ns[routes.first_entry[:-1]]
        added_ns = times.forwarding_ns / pattern.flows_per_hop - saved_ns
        round_trip_us = (2 * routes.latency + added_ns / 1e3).clip(0)
        if schedule.repeats > 1 and (ring := pattern.ring) is not None:
            # Data meets a long hop once a lap, and not again in each repeat of the first steps.
            round_trip_us = (np.bincount(ring, round_trip_us) / np.bincount(ring))[ring]
        return _Wire(
            flows * times.busy_ns / 1e3 * capacity[routes.link] / schedule.payload_bytes,
            round_trip_us,
        )

    @property
    def _gbps(self) -> Floats:
        return (self.loaded.capacity / BYTES_PER_US_PER_GBPS).round(9)

    def _loads(self, entries: slice) -> Floats:
        return self._wire.load[entries]

    def _weights(self) -> Floats:
        """A stream's loads add up flows that run in turn, yet each claims only one flow's share."""
        pattern, first_hop = self._pattern, self._pattern.first_hop[:-1]
        channels = np.add.reduceat(self._is_first, first_hop, dtype=np.float64)
        weights: Floats = channels / np.add.reduceat(pattern.share, first_hop)
        return weights

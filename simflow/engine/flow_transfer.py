"""A collective whose every flow is simulated, with the packet costs of the `simai` profile."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from simflow.collectives.pattern import FlowPattern
from simflow.engine.messages import MessageGraph
from simflow.engine.transfer import Timing, Transfer
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow_native import events, packets
from simflow_native.jit import Flags, Floats, Ints
from simflow_native.maxmin import Streams

_NOTABLE_SPEEDUP = 1.01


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
        in_full_packets = packets.payload_speedup(self._gbps, self.schedule.packets)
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
        sent = messages.add(stream, schedule.payload_bytes, schedule.costs.network.latency_us)
        answered = messages.add(0, 0.0, self._wire.round_trip_us[hops])
        upstream, downstream = pattern.order_among(hops)
        following = np.flatnonzero(follows)
        messages.order(launch, sent[self._is_first[hops]])
        messages.order(sent, answered)
        messages.order(answered[upstream], sent[downstream])
        messages.order(sent[following - follows[following]], sent[following])
        return answered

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
        own = np.arange(pattern.first_hop[1])
        if pattern.pairs is not None:
            own = own[(pattern.pairs.source[own] == 0) | (pattern.pairs.destination[own] == 0)]
        del self._wire  # It is large, and needed again only if another collective overlaps.
        stream_us = np.maximum.reduceat(end_us, pattern.first_hop[:-1])
        return Timing(stream_us, link_us, link_us, float(end_us[own].max(initial=0)))

    @cached_property
    def _wire(self) -> _Wire:
        pattern, schedule, capacity = self._pattern, self.schedule, self.loaded.capacity
        assert schedule.packets is not None
        routes, hops = pattern.routes, len(pattern.share)
        flows = routes.load / pattern.share.repeat(np.diff(routes.first_entry))
        times = packets.WireTimes(np.empty(len(flows)), np.empty(hops), np.empty(len(flows)))
        size_bytes = np.ceil((schedule.payload_bytes * pattern.share).round(6)).clip(1)
        packets.wire_times(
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

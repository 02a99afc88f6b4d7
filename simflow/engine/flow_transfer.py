"""A collective whose every flow is simulated, with the packet costs of the `simai` profile."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from simflow.collectives.layout import FlowLayout
from simflow.engine.messages import MessageGraph
from simflow.engine.transfer import Transfer
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow_native import events, packets
from simflow_native.jit import Flags, Floats, Ints
from simflow_native.maxmin import Streams


class _Wire(NamedTuple):
    load: Floats
    """Per entry."""
    round_trip_us: Floats
    """Per hop."""


class FlowTransfer(Transfer):
    def first_gpu_us(self) -> float:
        return self._first_gpu_us

    def spell_out(
        self, messages: MessageGraph, hops: slice, first_stream: int, launch: int
    ) -> Ints:
        layout, schedule = self._layout, self.schedule
        stream, follows = first_stream + np.arange(hops.start, hops.stop), layout.follows[hops]
        # Every flow has the same wait before it, so that may as well come after it.
        sent = messages.add(stream, schedule.payload_bytes, schedule.costs.network.latency_us)
        answered = messages.add(0, 0.0, self._wire.round_trip_us[hops])
        upstream, downstream = layout.order_among(hops)
        following = np.flatnonzero(follows)
        messages.order(launch, sent[self._is_first[hops]])
        messages.order(sent, answered)
        messages.order(answered[upstream], sent[downstream])
        messages.order(sent[following - follows[following]], sent[following])
        return answered

    @property
    def _is_first(self) -> Flags:
        is_first: Flags = self._layout.follows + np.diff(self._layout.first_upstream) == 0
        return is_first

    @property
    def _layout(self) -> FlowLayout:
        assert isinstance(self.loaded.layout, FlowLayout)
        return self.loaded.layout

    def _time_streams(self) -> Floats:
        loaded, layout, wire = self.loaded, self._layout, self._wire
        routes, ones, messages = layout.routes, np.ones(len(layout.share)), MessageGraph()
        answered = self.spell_out(messages, slice(0, len(ones)), 0, messages.add(0, 0.0, 0.0)[0])
        streams = Streams(routes.first_entry, routes.link, wire.load, ones, ones * np.inf)
        outcome = events.simulate(loaded.capacity, streams, messages.messages())
        end_us = outcome.arrival[answered] * self.schedule.repeats
        busy_us = np.bincount(routes.link, wire.load) * self.hop_bytes / loaded.capacity
        self.link_bound_us = np.maximum.reduceat(busy_us, loaded.first_link[:-1])
        self.channel_bound_us = self.link_bound_us
        own = np.arange(layout.first_hop[1])
        if layout.pairs is not None:
            own = own[(layout.pairs.source[own] == 0) | (layout.pairs.destination[own] == 0)]
        self._first_gpu_us = float(end_us[own].max(initial=0))
        return np.maximum.reduceat(end_us, layout.first_hop[:-1])

    @cached_property
    def _wire(self) -> _Wire:
        layout, schedule, capacity = self._layout, self.schedule, self.loaded.capacity
        assert schedule.packets is not None
        routes, hops = layout.routes, len(layout.share)
        flows = routes.load / layout.share.repeat(np.diff(routes.first_entry))
        times = packets.WireTimes(np.empty(len(flows)), np.empty(hops), np.empty(len(flows)))
        size_bytes = np.ceil((schedule.payload_bytes * layout.share).round(6)).clip(1)
        packets.wire_times(
            routes._replace(load=flows),
            size_bytes,
            (capacity / BYTES_PER_US_PER_GBPS).round(9),
            schedule.packets,
            times,
        )
        saved_ns = layout.turns_saved * times.last_packet_ns[routes.first_entry[:-1]]
        added_ns = times.forwarding_ns / layout.flows_per_hop - saved_ns
        return _Wire(
            flows * times.busy_ns / 1e3 * capacity[routes.link] / schedule.payload_bytes,
            (2 * routes.latency + added_ns / 1e3).clip(0),
        )

    def _loads(self, entries: slice) -> Floats:
        return self._wire.load[entries]

    def _weights(self) -> Floats:
        """A stream's loads add up flows that run in turn, yet each claims only one flow's share."""
        layout, first_hop = self._layout, self._layout.first_hop[:-1]
        channels = np.add.reduceat(self._is_first, first_hop, dtype=np.float64)
        weights: Floats = channels / np.add.reduceat(layout.share, first_hop)
        return weights

    def _hop_weights(self) -> Floats:
        return 1 / self._layout.share

"""A collective whose every flow is simulated, with the packet costs of the `simai` profile."""

from typing import NamedTuple

import numpy as np

from simflow.collectives.layout import FlowLayout
from simflow.engine.transfer import Transfer
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow_native import events, packets, pipelines
from simflow_native.distances import offsets
from simflow_native.jit import Floats
from simflow_native.maxmin import Streams


class _Wire(NamedTuple):
    load: Floats
    """Per entry."""
    latency_us: Floats
    """Per hop."""


class FlowTransfer(Transfer):
    def first_gpu_us(self) -> float:
        return self._first_gpu_us

    def hop_latency_us(self) -> Floats:
        return self._wire().latency_us

    @property
    def _layout(self) -> FlowLayout:
        assert isinstance(self.loaded.layout, FlowLayout)
        return self.loaded.layout

    def _time_streams(self) -> Floats:
        loaded, layout, wire = self.loaded, self._layout, self._wire()
        routes, hops = layout.routes, len(layout.share)
        ones, waiting = np.ones(hops), np.arange(hops, dtype=np.int32)
        downstream = waiting.repeat(np.diff(layout.first_upstream))
        messages = events.Messages(
            waiting,
            ones * self.schedule.payload_bytes,
            wire.latency_us,
            offsets(layout.upstream, hops),
            downstream[np.argsort(layout.upstream, kind="stable")],
        )
        streams = Streams(routes.first_entry, routes.link, wire.load, ones, ones * np.inf)
        end_us = events.simulate(loaded.capacity, streams, messages).arrival * self.schedule.repeats
        busy_us = np.bincount(routes.link, wire.load) * self.hop_bytes / loaded.capacity
        self.link_bound_us = np.maximum.reduceat(busy_us, loaded.first_link[:-1])
        self.channel_bound_us = self.link_bound_us
        own = np.arange(layout.first_hop[1])
        if layout.pairs is not None:
            own = own[(layout.pairs.source[own] == 0) | (layout.pairs.destination[own] == 0)]
        self._first_gpu_us = float(end_us[own].max(initial=0))
        return np.maximum.reduceat(end_us, layout.first_hop[:-1])

    def _wire(self) -> _Wire:
        layout, schedule, capacity = self._layout, self.schedule, self.loaded.capacity
        assert schedule.packets is not None
        routes, hops = layout.routes, len(layout.share)
        flows = routes.load / layout.share.repeat(np.diff(routes.first_entry))
        times = packets.WireTimes(np.empty(len(flows)), np.empty(hops), np.empty(len(flows)))
        packets.wire_times(
            routes._replace(load=flows),
            np.ceil((schedule.payload_bytes * layout.share).round(6)).clip(1),
            (capacity / BYTES_PER_US_PER_GBPS).round(9),
            schedule.packets,
            times,
        )
        round_trip_us = 2 * routes.latency + times.forwarding_ns / 1e3 / layout.flows_per_hop
        return _Wire(
            flows * times.busy_ns / 1e3 * capacity[routes.link] / schedule.payload_bytes,
            schedule.costs.network.latency_us + layout.round_trips * round_trip_us,
        )

    def _loads(self, entries: slice) -> Floats:
        return self._wire().load[entries]

    def _weights(self) -> Floats:
        """A stream's loads add up flows that run in turn, yet each claims only one flow's share."""
        layout, in_turn = self._layout, self._layout.share.copy()
        pipelines.longest_paths(layout.first_upstream, layout.upstream, in_turn)
        return 1 / np.maximum.reduceat(in_turn, layout.first_hop[:-1])

    def _hop_weights(self) -> Floats:
        return 1 / self._layout.share

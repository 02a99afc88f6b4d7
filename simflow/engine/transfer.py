"""One collective of one size as streams: how long it takes, alone and beside others."""

from collections.abc import Sequence

import numpy as np

from simflow.collectives.layout import Schedule
from simflow.engine.loads import LoadedLayout
from simflow.engine.solving import finish_times
from simflow.routing.routes import joined
from simflow_native import pipelines
from simflow_native.jit import Floats, Longs
from simflow_native.maxmin import Streams


class Transfer:
    def __init__(self, loaded: LoadedLayout, schedule: Schedule) -> None:
        self.loaded, self.schedule = loaded, schedule
        self.hop_bytes = schedule.messages * schedule.payload_bytes
        layout, costs = loaded.layout, schedule.costs
        least_us, latency_us = self.least_send_us(), self.hop_latency_us()
        send_us = np.maximum(loaded.steady_us_per_byte(costs) * schedule.payload_bytes, least_us)
        slowest_us = np.maximum.reduceat(send_us, layout.first_hop[:-1])
        paced_us = schedule.messages * slowest_us
        shared_us = self.hop_bytes * loaded.stream_us_per_byte(costs)
        if layout.cyclic:
            exposed_us = np.empty(len(slowest_us))
            hops = pipelines.Hops(layout.first_hop, send_us, latency_us)
            pipelines.exposed_in_cycles(hops, schedule.steps, schedule.slices, exposed_us)
        else:
            exposed_us = self._exposed_in_graphs(least_us, latency_us, slowest_us)
        self._stream_us = np.maximum(paced_us, shared_us) + exposed_us
        self.link_bound_us = float(shared_us.max())
        """What the links alone need."""
        self.channel_bound_us = float(paced_us.max())
        """What the slowest hop needs, by its links or by its channel's own speed."""
        self.alone_us = float(self._stream_us.max())
        """From the first message to the end of the slowest stream, if nothing else runs."""
        self.lead_us = max(costs.fixed_us, costs.least_us - self.alone_us)
        """The time that is spent off the links."""

    def hop_latency_us(self) -> Floats:
        layout, costs = self.loaded.layout, self.schedule.costs
        added = np.where(layout.over_network, costs.network.latency_us, costs.nvlink.latency_us)
        return layout.routes.latency + added

    def least_send_us(self) -> Floats:
        layout, costs = self.loaded.layout, self.schedule.costs
        least = np.where(
            layout.over_network, costs.network.least_send_us, costs.nvlink.least_send_us
        )
        return least * layout.work

    def _exposed_in_graphs(
        self, least_us: Floats, latency_us: Floats, slowest_us: Floats
    ) -> Floats:
        """The first message takes the longest path; the others follow at the slowest hop's pace."""
        layout, schedule = self.loaded.layout, self.schedule
        link_us = self.loaded.first_us_per_byte(schedule.costs) * schedule.payload_bytes
        arrival_us = np.maximum(link_us, least_us) + latency_us
        pipelines.longest_paths(layout.first_upstream, layout.upstream, arrival_us)
        exposed_us: Floats = np.maximum(
            np.maximum.reduceat(arrival_us, layout.first_hop[:-1]) - slowest_us,
            np.maximum.reduceat(latency_us, layout.first_hop[:-1]),
        )
        return exposed_us

    def beside_us(self, others: Sequence["Transfer"]) -> float:
        """`alone_us`, but while `others` keep running."""
        used = self.loaded.link_load > 0
        if not any(other.loaded.link_load[used].any() for other in others):
            return self.alone_us
        streams = joined([part._paced_streams() for part in (self, *others)])
        own = len(self._stream_us)
        sizes = np.where(np.arange(len(streams.weight)) < own, self.hop_bytes, np.inf)
        return float(finish_times(self.loaded.capacity, streams, sizes)[:own].max())

    def streams(self, first_hop: Longs, cap: Floats) -> Streams:
        streams = self.loaded.streams(self.schedule.costs, first_hop)
        return streams._replace(weight=streams.weight * self.schedule.connections_per_hop, cap=cap)

    def _paced_streams(self) -> Streams:
        """Capped at their mean rates alone, so one that mostly waits takes little from others."""
        return self.streams(self.loaded.layout.first_hop, self.hop_bytes / self._stream_us)

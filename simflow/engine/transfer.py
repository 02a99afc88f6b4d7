"""One collective of one size as streams: how long it takes, alone and beside others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simflow.collectives.layout import Layout, Schedule
from simflow_native import events, pipelines
from simflow_native.jit import Floats, Ints
from simflow_native.maxmin import Streams


class LoadedLayout:
    """A layout on links of given capacity, with what is the same for every size.

    All its streams start together, so their sharing of links scales with the size and is simulated
    once, for one byte a hop.
    """

    def __init__(self, layout: Layout, capacity: Floats, nics: Ints) -> None:
        self.layout, self.capacity = layout, capacity
        routes = layout.routes
        self.link_load = np.bincount(routes.link, routes.load, len(capacity))
        """Bytes on each link for each byte that a hop sends."""
        self.network_load = float(self.link_load[nics].sum())
        link_us_per_byte = self.link_load / capacity
        self.busiest_link = int(np.argmax(link_us_per_byte))
        self.hop_us_per_byte = np.empty(len(routes.latency))
        """On its slowest link, while all hops are sending."""
        pipelines.busiest_link_time(
            routes.first_entry, routes.link, link_us_per_byte, self.hop_us_per_byte
        )

    def streams(self, cap: Floats | None = None) -> Streams:
        routes, first_hop = self.layout.routes, self.layout.first_hop
        count = len(first_hop) - 1
        cap = np.full(count, np.inf) if cap is None else cap
        return Streams(routes.first_entry[first_hop], routes.link, routes.load, np.ones(count), cap)

    @cached_property
    def stream_us_per_byte(self) -> Floats:
        streams = self.streams()
        return _finish_times(self.capacity, streams, np.ones(len(streams.weight)))


@dataclass(frozen=True, eq=False)
class Transfer:
    loaded: LoadedLayout
    schedule: Schedule

    @property
    def hop_bytes(self) -> float:
        return self.schedule.messages * self.schedule.payload_bytes

    @property
    def link_bound_us(self) -> float:
        """The time that the links alone need."""
        return self.hop_bytes * float(self.loaded.stream_us_per_byte.max())

    def hop_latency_us(self) -> Floats:
        layout, schedule = self.loaded.layout, self.schedule
        added = np.where(
            layout.over_network, schedule.network.latency_us, schedule.nvlink.latency_us
        )
        return layout.routes.latency + added

    def least_send_us(self) -> Floats:
        network, nvlink = self.schedule.network, self.schedule.nvlink
        return np.where(
            self.loaded.layout.over_network, network.least_send_us, nvlink.least_send_us
        )

    @cached_property
    def stream_us(self) -> Floats:
        """When each stream ends, from the launch, if nothing else runs."""
        layout, schedule = self.loaded.layout, self.schedule
        send_us = np.maximum(
            self.loaded.hop_us_per_byte * schedule.payload_bytes, self.least_send_us()
        )
        hops = pipelines.Hops(layout.first_hop, send_us, self.hop_latency_us())
        exposed_us = np.empty(len(layout.first_hop) - 1)
        if layout.cyclic:
            pipelines.exposed_in_cycles(hops, schedule.steps, schedule.slices, exposed_us)
        else:
            pipelines.exposed_in_graphs(
                hops, layout.first_upstream, layout.upstream, np.empty_like(send_us), exposed_us
            )
        paced_us = schedule.messages * np.maximum.reduceat(send_us, layout.first_hop[:-1])
        exposed_us += np.maximum(paced_us, self.hop_bytes * self.loaded.stream_us_per_byte)
        return exposed_us

    @property
    def alone_us(self) -> float:
        """From the launch to the end of the slowest stream."""
        return float(self.stream_us.max())

    def beside_us(self, others: Sequence["Transfer"]) -> float:
        """The same, while `others` keep running.

        Each stream is capped at its mean rate when alone, so one that mostly waits for latency
        takes little from the rest.
        """
        used = self.loaded.link_load > 0
        if not any(other.loaded.link_load[used].any() for other in others):
            return self.alone_us
        parts = [part.loaded.streams(part.hop_bytes / part.stream_us) for part in (self, *others)]
        streams = joined_streams(parts)
        own = len(self.stream_us)
        sizes = np.where(np.arange(len(streams.weight)) < own, self.hop_bytes, np.inf)
        return float(_finish_times(self.loaded.capacity, streams, sizes)[:own].max())


def joined_streams(parts: Sequence[Streams]) -> Streams:
    entry_counts = np.concatenate([np.diff(part.first_entry) for part in parts])
    columns = (np.concatenate(column) for column in list(zip(*parts, strict=True))[1:])
    return Streams(np.r_[0, np.cumsum(entry_counts)], *columns)


def independent_messages(sizes: Floats, latency_us: Floats) -> events.Messages:
    """One message a stream."""
    count = len(sizes)
    return events.Messages(
        np.arange(count, dtype=np.int32),
        sizes,
        latency_us,
        np.zeros(count + 1, np.int64),
        np.empty(0, np.int32),
    )


def _finish_times(capacity: Floats, streams: Streams, sizes: Floats) -> Floats:
    messages = independent_messages(sizes, np.zeros(len(sizes)))
    return events.simulate(capacity, streams, messages).arrival

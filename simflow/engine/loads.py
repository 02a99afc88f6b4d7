"""What a layout puts on the links, whatever the size."""

from functools import cached_property

import numpy as np

from simflow.collectives.layout import Costs, Layout
from simflow.engine.solving import finish_times
from simflow.topology.links import Links
from simflow_native import pipelines
from simflow_native.distances import offsets
from simflow_native.jit import Floats, Longs
from simflow_native.maxmin import Streams


class LoadedLayout:
    """All streams of a layout start together, so their sharing of links scales with the size and
    is simulated once, for one byte a hop."""

    def __init__(self, layout: Layout, links: Links) -> None:
        self.layout = layout
        self.capacity = links.bytes_per_us
        self.link_load = np.bincount(layout.routes.link, layout.routes.load, len(links.gbps))
        """Payload on each link for each byte that a hop sends."""
        self._is_nvlink = links.is_intra
        self._solved: dict[tuple[float, float], Floats] = {}

    def steady_us_per_byte(self, costs: Costs) -> Floats:
        """On each hop's busiest link, while all hops are sending."""
        return _slower_plane(self._steady, costs)

    def first_us_per_byte(self, costs: Costs) -> Floats:
        """The same while a pipeline fills: a hop then meets only those as far along as itself."""
        return _slower_plane(self._first, costs)

    @cached_property
    def _steady(self) -> Floats:
        return self._plane_times(np.zeros(len(self.layout.over_network), np.int64))

    @cached_property
    def _first(self) -> Floats:
        depth = np.ones(len(self.layout.over_network))
        pipelines.longest_paths(self.layout.first_upstream, self.layout.upstream, depth)
        return self._plane_times(depth.astype(np.int64))

    def _plane_times(self, wave: Longs) -> Floats:
        """Per hop, on NVLink and on the network, at the links' full capacity."""
        by_wave, first_of_wave = np.argsort(wave, kind="stable"), offsets(wave, wave.max() + 1)
        times, room = np.empty((2, len(wave))), np.zeros(len(self.capacity))
        for row, plane in zip(times, (self._is_nvlink, ~self._is_nvlink), strict=True):
            cost = plane / self.capacity
            pipelines.busiest_link_times(
                self.layout.routes, by_wave, first_of_wave, cost, room, row
            )
        return times

    def busiest_link(self, costs: Costs) -> int:
        return int(np.argmax(self.link_load / self.capacity / self._efficiency(costs)))

    def streams(self, costs: Costs, first_hop: Longs) -> Streams:
        """With loads in bytes of the links' capacity."""
        routes, count = self.layout.routes, len(first_hop) - 1
        load = routes.load / self._efficiency(costs)[routes.link]
        cap = np.full(count, np.inf)
        return Streams(routes.first_entry[first_hop], routes.link, load, np.ones(count), cap)

    def stream_us_per_byte(self, costs: Costs) -> Floats:
        key = (costs.nvlink.efficiency, costs.network.efficiency)
        if key not in self._solved:
            streams = self.streams(costs, self.layout.first_hop)
            self._solved[key] = finish_times(self.capacity, streams, np.ones(len(streams.weight)))
        return self._solved[key]

    def _efficiency(self, costs: Costs) -> Floats:
        return np.where(self._is_nvlink, costs.nvlink.efficiency, costs.network.efficiency)


def _slower_plane(times: Floats, costs: Costs) -> Floats:
    slower: Floats = np.maximum(
        times[0] / costs.nvlink.efficiency, times[1] / costs.network.efficiency
    )
    return slower

"""Builds a layout from hops that meet at points."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.collectives.layout import Layout, Pairs
from simflow.routing.router import Router, check_entry_count
from simflow.routing.routes import joined, ranges, routes_at
from simflow_native.connections import Connections, Routes
from simflow_native.distances import offsets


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
        self._pairs: list[Pairs] = []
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
        self._pairs.append(pairs)
        count = len(routes.latency)
        self._columns.append([np.broadcast_to(column, count) for column in (*place, over_network)])

    def layout(self) -> Layout:
        columns = [np.concatenate(parts) for parts in zip(*self._columns, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        stream, starts_at, ends_at, work, over_network = (column[order] for column in columns)
        stream = np.cumsum(np.diff(stream, prepend=stream[0]) > 0)
        points = max(starts_at.max(), ends_at.max()) + 1
        starts_at, ends_at = stream * points + starts_at, stream * points + ends_at
        by_end = np.argsort(ends_at, kind="stable").astype(np.int32)
        first, last = (
            np.searchsorted(ends_at[by_end], starts_at, side) for side in ("left", "right")
        )
        return Layout(
            Pairs._make(map(np.concatenate, zip(*self._pairs, strict=True))),
            routes_at(joined(self._routes), order),
            over_network,
            offsets(stream, stream[-1] + 1),
            np.r_[0, np.cumsum(last - first)],
            by_end[ranges(first, last - first)],
            work=work.astype(np.float64),
        )

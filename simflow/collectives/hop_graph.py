"""Builds a pattern from hops that meet at points."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.collectives.pattern import Pairs, Pattern
from simflow.routing.router import Router, check_entry_count
from simflow.routing.routes import joined, ranges, routes_at
from simflow_native.connections import Connections, Routes
from simflow_native.pipelines import Places, upstream_hops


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
        self._pairs: list[list[NDArray[Any]]] = []
        self._ended: list[list[NDArray[Any]]] = []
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
        self._pairs.append(list(pairs))
        count = len(routes.latency)
        self._columns.append([np.broadcast_to(column, count) for column in (*place, over_network)])

    def end_streams(self) -> None:
        """Call once the streams added so far have all their hops. Doing so keeps the work small."""
        columns = [np.concatenate(parts) for parts in zip(*self._columns, strict=True)]
        self._columns = []
        stream, starts_at, ends_at, work, over_network = columns
        places = Places._make(
            each.astype(np.int64, copy=False) for each in (stream, starts_at, ends_at)
        )
        counts, upstream = upstream_hops(places)
        upstream += sum(len(each[0]) for each in self._ended)
        self._ended.append(
            [stream.astype(np.int32), counts, upstream, work.astype(np.float64), over_network]
        )

    def pattern(self) -> Pattern:
        if self._columns:
            self.end_streams()
        stream, counts, upstream, work, over_network = _drained(self._ended)
        pairs, routes = Pairs._make(_drained(self._pairs)), joined(self._routes)
        self._routes.clear()
        first_upstream = np.r_[0, np.cumsum(counts)]
        if (stream[1:] < stream[:-1]).any():
            order = np.argsort(stream, kind="stable")
            place = np.empty(len(order), np.int32)
            place[order] = np.arange(len(order))
            upstream = place[upstream[ranges(first_upstream[order], counts[order])]]
            first_upstream = np.r_[0, np.cumsum(counts[order])]
            routes, work, over_network = routes_at(routes, order), work[order], over_network[order]
        hops = np.bincount(stream)
        first_hop = np.r_[0, np.cumsum(hops[hops > 0])]
        return Pattern(pairs, routes, over_network, first_hop, first_upstream, upstream, work=work)


def _drained(rows: list[list[NDArray[Any]]]) -> list[NDArray[Any]]:
    """Joins each column, and frees its parts before the next."""
    return [np.concatenate([row.pop(0) for row in rows]) for _ in range(len(rows[0]))]

"""Finds the links that connections load."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from simflow.errors import InputError
from simflow.names import Routing
from simflow.routing.routes import network_graph, nics_of_gpus, nvlink_graph, summed_routes
from simflow.topology.blame import no_route
from simflow.topology.connectivity import components
from simflow.topology.fabric import Fabric
from simflow.topology.links import Links
from simflow_native import connections as native
from simflow_native.all_pairs import AllPairs, route_all_pairs
from simflow_native.connections import ANY_NIC, NO_ROUTE, Connections, Routes
from simflow_native.distances import Graph
from simflow_native.jit import Ints
from simflow_native.packets import route_flows
from simflow_native.paths import WALK
from simflow_native.threads import in_threads

MAX_ROUTE_ENTRIES = 1 << 27
MAX_PAIRS = 1 << 32
_LEAST_SPLIT_PAIRS, _PIECES = 1 << 24, 16
_USUAL_ENTRIES = 6  # Of a route over three tiers.
_CONNECTIONS_PER_CALL = 1 << 20  # Python gets control back this often, for progress and Ctrl-C.


def connect(
    source: ArrayLike,
    destination: ArrayLike,
    source_nic: ArrayLike = ANY_NIC,
    destination_nic: ArrayLike = ANY_NIC,
    channel: ArrayLike = 0,
    load: ArrayLike = 1.0,
) -> Connections:
    """Connections from arrays that broadcast against each other."""
    given = (source, destination, source_nic, destination_nic, channel, load)
    shape = np.broadcast(*given).shape
    columns = [np.empty(shape, kind) for kind in [np.int32] * 5 + [np.float64]]
    for column, values in zip(columns, given, strict=True):
        column[...] = values
    return Connections._make(column.ravel() for column in columns)


@dataclass(frozen=True, eq=False)
class Router:
    """Shortest paths over a fabric.

    GPUs never forward on their own. With `gpus_relay`, a collective library may hand data to
    another GPU of the same NVLink domain, to use its NIC or to cross a partial mesh.
    """

    fabric: Fabric
    links: Links
    routing: Routing
    seed: int
    gpus_relay: bool = False
    queue_pairs: int = 1
    on_progress: Callable[[float], None] = lambda fraction: None

    @cached_property
    def nvlink(self) -> Graph:
        return nvlink_graph(self.fabric, self.links, self.gpus_relay)

    @property
    def domain(self) -> Ints:
        """Each GPU's NVLink domain, named by its lowest GPU."""
        return self.nvlink.component[: self.fabric.gpus]

    @cached_property
    def nics(self) -> native.Nics:
        return nics_of_gpus(self.fabric, self.links, self.nvlink.component, self.gpus_relay)

    @cached_property
    def has_shared_nics(self) -> bool:
        return bool(np.bincount(self.nics.nic).max(initial=0) > 1)

    def with_queue_pairs(self, count: int) -> "Router":
        """It shares this one's graphs and distances."""
        return self._sharing(replace(self, queue_pairs=count))

    def with_seed(self, seed: int) -> "Router":
        """It shares this one's graphs and distances, and reports no progress."""
        return self._sharing(replace(self, seed=seed, on_progress=lambda fraction: None))

    def _sharing(self, own: "Router") -> "Router":
        state = self._native._replace(seed=np.uint64(own.seed))
        vars(own).update(nvlink=self.nvlink, nics=self.nics, _native=state)
        return own

    @cached_property
    def _native(self) -> native.RoutingState:
        """Made on first use, so that a case that is too large is refused before this work."""
        return native.new_router(
            self.nvlink,
            network_graph(self.fabric, self.links, self.nics),
            self.nics,
            self.links.head,
            self.links.latency_us,
            self.links.gbps,
            self.routing is Routing.ADAPTIVE,
            self.seed,
        )

    @cached_property
    def _network_of_node(self) -> Ints:
        ends = self.links.head.reshape(-1, 2)
        ends = ends[ends.min(axis=1) >= self.fabric.gpus]
        return components(len(self.fabric.node_kind), ends[:, 0], ends[:, 1])

    def network_of(self, nics: Ints) -> Ints:
        """Equal for those that switches join: on one plane, or one rail of a rail-only fabric."""
        return self._network_of_node[self.links.head[nics]]

    def route(self, connections: Connections, channels: int = 1) -> Routes:
        """One route a connection. Each has its queue pairs for each of `channels`."""
        return self._routed(native.route_connections, self._with_channels(channels), connections)

    def route_flows(self, flows: Connections) -> Routes:
        """With SimAI's hash, for which a flow's `channel` counts the earlier ones of its pair."""
        if self._native.adaptive:
            return self.route(flows)
        return self._routed(route_flows, self._with_channels(1), flows)

    def _routed(
        self, kernel: Callable[..., int], router: native.RoutingState, connections: Connections
    ) -> Routes:
        count, done = len(connections.source), 0
        routes = _empty_routes(count, min(_USUAL_ENTRIES * count, MAX_ROUTE_ENTRIES))
        while done < count:
            last = min(count, done + _CONNECTIONS_PER_CALL)
            done = kernel(router, connections, routes, done, last)
            if done < last:
                # With room to spare, since pages that are never written take no memory.
                routes = _grown(routes, 2 * len(routes.link) * count // max(done, 1))
            self.on_progress(done / count)
        for stuck in np.flatnonzero(routes.latency == NO_ROUTE)[:1]:
            raise self.no_route(connections.source[stuck], connections.destination[stuck])
        return self._finished(routes)

    def route_all_pairs(self, members: Ints, sender: Ints, channels: int) -> Routes:
        """One route for each row of `members`: the sum of the routes between all its pairs.

        sender[g, i] is the GPU whose NIC takes g's traffic to GPUs of index i in their server.
        """
        if (count := members.size * (members.shape[1] - 1)) > MAX_PAIRS:
            raise InputError(
                f"this all-to-all has {count:,} pairs, over the limit of {MAX_PAIRS:,}",
                "Use smaller groups",
            )
        leaf = np.append(self.links.head[self.nics.nic], 0)[self.nics.first_nic[members]]
        order = np.lexsort((members % sender.shape[1], leaf), axis=1)
        destinations = np.take_along_axis(members, order, axis=1)
        route_to = partial(self._route_pairs_to, members, sender, self._with_channels(channels))
        if count < _LEAST_SPLIT_PAIRS or members.shape[1] < _PIECES:
            return route_to(destinations, self.on_progress)
        # The pieces, and the order in which they are added, do not depend on the threads.
        pieces = in_threads(
            route_to, np.array_split(destinations, _PIECES, axis=1), self.on_progress
        )
        return summed_routes(pieces)

    def _route_pairs_to(
        self,
        members: Ints,
        sender: Ints,
        router: native.RoutingState,
        destinations: Ints,
        on_progress: Callable[[float], None],
    ) -> Routes:
        pairs = AllPairs(
            members,
            np.ascontiguousarray(destinations),
            self.domain[members],
            sender,
            np.zeros(sender.shape),
            np.zeros(len(sender), np.int64),
            np.zeros(len(sender), np.int64),
            np.zeros(destinations.shape[1], WALK),
            np.zeros((len(members), 2)),
            np.full(2, -1, np.int64),
        )
        router = router if destinations.size == members.size else native.with_own_room(router)
        routes, done = _empty_routes(len(members), 4 * members.size + len(self.links.head)), 0
        while done < destinations.size:
            done = route_all_pairs(router, pairs, routes, done)
            if pairs.stuck[0] >= 0:
                raise self.no_route(*pairs.stuck)
            if routes.first_entry.max() > len(routes.link):
                routes = _grown(routes)
            on_progress(done / destinations.size)
        return self._finished(routes._replace(latency=pairs.longest.max(axis=1)))

    def _finished(self, routes: Routes) -> Routes:
        """Without spare room, and with the PCIe link behind each NIC that it limits."""
        first_entry, entries = routes.first_entry, routes.first_entry[-1]
        link, load = routes.link[:entries], routes.load[:entries]
        if self.links.pcie is not None:
            at = np.flatnonzero(self.links.pcie[link] >= 0)
            first_entry = first_entry + np.searchsorted(at, first_entry)
            link, load = (
                np.insert(link, at, self.links.pcie[link[at]]),
                np.insert(load, at, load[at]),
            )
        return Routes(first_entry, link, load, routes.latency)

    def _with_channels(self, channels: int) -> native.RoutingState:
        return self._native._replace(queue_pairs=self.queue_pairs * channels)

    def no_route(self, one: int, other: int) -> InputError:
        return no_route(self.fabric, self.links, int(one), int(other))


def _empty_routes(count: int, entries: int) -> Routes:
    return Routes(
        np.zeros(count + 1, np.int64),
        np.empty(entries, np.int32),
        np.empty(entries),
        np.empty(count),
    )


def check_entry_count(count: int) -> None:
    if count > MAX_ROUTE_ENTRIES:
        raise InputError(
            f"these routes cross links more than {MAX_ROUTE_ENTRIES:,} times, which is the limit",
            "Use --routing ecmp, which gives each connection one path, or a smaller case",
        )


def _grown(routes: Routes, wanted: int = 0) -> Routes:
    check_entry_count((had := len(routes.link)) + 1)
    entries = min(max(2 * had, wanted), MAX_ROUTE_ENTRIES)
    link, load = np.empty(entries, np.int32), np.empty(entries)
    link[:had], load[:had] = routes.link, routes.load
    return routes._replace(link=link, load=load)

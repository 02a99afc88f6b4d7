"""Finds the links that connections load."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from simflow.errors import InputError
from simflow.names import Routing
from simflow.routing.balanced import balance_of, copy_for_thread
from simflow.routing.dragonfly import dragonfly_of, with_detours
from simflow.routing.leaf_traffic import LeafTraffic, is_worth_estimating
from simflow.routing.pair_blocks import Attachment, pair_blocks, set_latencies
from simflow.routing.routes import network_graph, nics_of_gpus, nvlink_graph, summed_routes
from simflow.routing.static import static_routes
from simflow.topology.blame import no_route
from simflow.topology.connectivity import components
from simflow.topology.fabric import Fabric
from simflow.topology.links import Links
from simflow_native import connections as native
from simflow_native.all_pairs import GroupServers, load_servers
from simflow_native.balancing import Balance
from simflow_native.connections import ANY_NIC, NO_ROUTE, Connections, Routes
from simflow_native.distances import Graph
from simflow_native.dragonfly import Dragonfly
from simflow_native.jit import Ints
from simflow_native.paths import copy_of, new_link_loads
from simflow_native.simai_flows import route_flows
from simflow_native.static_routes import StaticRoutes

MAX_ROUTE_ENTRIES = 1 << 27
MAX_PAIRS = 1 << 38  # A pair counts once for each port that it is split over.
_FEW_PAIRS, _MOST_SWEEP_STEPS = 1 << 32, 1 << 35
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
    """Shortest paths over a fabric, or a dragonfly's minimal routes and detours.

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
    def network(self) -> Graph:
        return network_graph(self.fabric, self.links, self.nics)

    @cached_property
    def has_shared_nics(self) -> bool:
        return bool(np.bincount(self.nics.nic).max(initial=0) > 1)

    def with_queue_pairs(self, count: int) -> "Router":
        """It shares this one's graphs and distances."""
        return self._sharing(replace(self, queue_pairs=count))

    def with_seed(self, seed: int) -> "Router":
        """It shares this one's graphs and distances, and reports no progress."""
        return self._sharing(replace(self, seed=seed, on_progress=lambda fraction: None))

    def for_thread(self) -> "Router":
        """With its own copy of all that routing writes to."""
        own, state, static = self.with_seed(self.seed), self._native, self._static
        vars(own)["_native"] = state._replace(
            nvlink=copy_of(state.nvlink),
            network=copy_of(state.network)._replace(runs=state.network.runs.copy()),
            loads=new_link_loads(self.links.head, self.links.latency_us),
        )
        vars(own)["_static"] = static and static._replace(walker=copy_of(static.walker))
        vars(own)["_balance"] = self._balance and copy_for_thread(self._balance)
        return own

    @property
    def _salt(self) -> int:
        """The seed, spread over all bits. The hash XORs it with the destination, so a small one
        would only swap paths among the GPUs of a leaf, and leave an all-to-all's loads the same."""
        return int(self.seed) * 0x9E3779B97F4A7C15 % 2**64

    def _sharing(self, own: "Router") -> "Router":
        state = self._native._replace(seed=np.uint64(own._salt))
        vars(own).update(nvlink=self.nvlink, nics=self.nics, _native=state)
        vars(own).update(network=self.network, _network_of_node=self._network_of_node)
        vars(own).update(_static=self._static, _balance=self._balance, _fly=self._fly)
        return own

    @cached_property
    def _native(self) -> native.RoutingState:
        """Made on first use, so that a case that is too large is refused before this work."""
        return native.new_router(
            self.nvlink,
            self.network,
            self.nics,
            self.links.head,
            self.links.latency_us,
            self.links.gbps,
            self.routing.sprays,
            self._salt,
        )

    @cached_property
    def _static(self) -> StaticRoutes | None:
        if self.routing is not Routing.STATIC:
            return None
        return static_routes(self.network, self.nics.nic, self.links.head)

    @cached_property
    def _balance(self) -> Balance | None:
        if self.routing is not Routing.BALANCED:
            return None
        return balance_of(self.network, self.links.gbps)

    @cached_property
    def _fly(self) -> Dragonfly | None:
        each = self.fabric.switches_per_group
        if not each or self.routing not in (Routing.ADAPTIVE, Routing.MINIMAL):
            return None
        return dragonfly_of(self.fabric, self.links, each)

    def _adapted(self, find: Callable[[Dragonfly | None], Routes]) -> Routes:
        if (fly := self._fly) is None or self.routing is Routing.MINIMAL:
            return find(fly)
        return with_detours(find(fly), lambda: find(fly._replace(detours=True)), self.links)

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
        kernel = partial(native.route_connections, self._static, self._balance)
        router = self._with_channels(channels)
        return self._adapted(lambda fly: self._routed(partial(kernel, fly), router, connections))

    def route_flows(self, flows: Connections) -> Routes:
        """ECMP uses SimAI's hash here, so a flow's `channel` counts earlier ones of its pair."""
        if self.routing is not Routing.ECMP:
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
        count, lanes = members.size * (members.shape[1] - 1), self._most_lanes(members)
        if count > (limit := max(MAX_PAIRS // lanes, _FEW_PAIRS)):
            ports = f" for GPUs with {lanes} ports" * (lanes > 1)
            raise InputError(
                f"this all-to-all has {count:,} pairs, over the limit of {limit:,}{ports}",
                "Use smaller groups",
            )
        attachment = Attachment(
            self.nics, self.domain, self.links.head, self._network_of_node, self.no_route
        )
        servers, blocks = pair_blocks(attachment, members, sender)
        routes = self._in_servers(servers)
        if not len(blocks.receivers):
            return self._finished(routes)
        set_latencies(blocks)
        traffic = LeafTraffic(self.network, self.links, blocks, len(members), self.on_progress)
        if count > _FEW_PAIRS and traffic.sweep_steps() > _MOST_SWEEP_STEPS:
            raise InputError(
                f"this all-to-all has {count:,} pairs, over the limit of {_FEW_PAIRS:,} for groups "
                "that are spread over so many switches",
                "Use smaller groups, or place each under fewer switches",
            )

        def find(fly: Dragonfly | None) -> Routes:
            if fly:
                across = traffic.over_dragonfly(fly)
            elif self._static:
                across = traffic.by_destination(self._static)
            elif self._balance:
                across = traffic.by_capacity(self._balance)
            elif self.routing.sprays:
                across = traffic.spread()
            elif self.estimates_all_pairs(members, channels):
                across = traffic.estimated(self._salt, self.queue_pairs * channels, routes)
            else:
                across = traffic.hashed(self._salt, self.queue_pairs * channels)
            across = across._replace(latency=across.latency + servers.pxn_latency)
            return self._finished(summed_routes([routes, across]))

        return self._adapted(find)

    def estimates_all_pairs(self, members: Ints, channels: int) -> bool:
        """Whether `route_all_pairs` draws ECMP's loads at random, in place of hashing each pair."""
        paths = members.shape[1] * self.queue_pairs * channels
        return (
            self.routing is Routing.ECMP
            and is_worth_estimating(members.size * self._most_lanes(members), paths)
            and bool(np.ptp(self.domain[members], axis=1).any())
        )

    def _most_lanes(self, gpus: Ints) -> int:
        return int(np.diff(self.nics.first_nic)[gpus].max(initial=1))

    def _in_servers(self, servers: GroupServers) -> Routes:
        (groups, ranks), done = servers.members.shape, 0
        routes = _empty_routes(groups, 6 * groups * ranks)
        while done < groups:
            last = min(groups, done + max(1, _CONNECTIONS_PER_CALL // 8 // ranks))
            done = load_servers(self._native, servers, routes, done, last)
            if done < last:
                routes = _grown(routes)
        return _trimmed(routes)

    def _finished(self, routes: Routes) -> Routes:
        """Without spare room, and with the PCIe link behind each NIC that it limits."""
        first_entry, link, load, _ = _trimmed(routes)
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


def _trimmed(routes: Routes) -> Routes:
    entries = routes.first_entry[-1]
    return routes._replace(link=routes.link[:entries], load=routes.load[:entries])


def check_entry_count(count: int) -> None:
    if count > MAX_ROUTE_ENTRIES:
        raise InputError(
            f"these routes cross links more than {MAX_ROUTE_ENTRIES:,} times, which is the limit",
            "Use --routing ecmp or static, which give each connection one path, or a smaller case",
        )


def _grown(routes: Routes, wanted: int = 0) -> Routes:
    check_entry_count((had := len(routes.link)) + 1)
    entries = min(max(2 * had, wanted), MAX_ROUTE_ENTRIES)
    link, load = np.empty(entries, np.int32), np.empty(entries)
    link[:had], load[:had] = routes.link, routes.load
    return routes._replace(link=link, load=load)

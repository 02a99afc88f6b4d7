"""A cable that fails during a run. Its packets are lost, and its connections take other paths."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.packets.hops import PacketHops, is_network_link
from simflow.engine.packets.paths import PacketPaths, packet_paths
from simflow.engine.settings import place_in_conf
from simflow.errors import CutFabricError, InputError
from simflow.hardware.congestion import LinkDown
from simflow.routing.router import connect
from simflow.routing.routes import joined, ranges, starts
from simflow.topology.links import describe_link
from simflow_native.connections import ANY_NIC, Routes
from simflow_native.jit import Flags, Ints, Longs
from simflow_native.packets.tables import NS_PER_US, PacketNet


class Failure(NamedTuple):
    time_ns: int
    is_down: Flags
    """Per link of the fabric."""
    moved: Longs
    """The connections that may cross it."""
    detour: Longs | None
    """For each of those, the connection of the paths that has its new one. None if one has none."""


def with_detours(
    cluster: Cluster, down: LinkDown, hops: PacketHops, paths: PacketPaths
) -> tuple[PacketPaths, Failure]:
    """The paths gain a route for each connection that will have to move."""
    links, gpus, sprays = cluster.links, cluster.fabric.gpus, cluster.settings.routing.sprays
    is_down = (
        np.isin(links.tail, down[1:]) & np.isin(links.head, down[1:]) & is_network_link(cluster)
    )
    if not is_down.any():
        raise InputError(
            f"LINK_DOWN names nodes {down.one} and {down.other}, which no network link joins",
            "Give the node ids of a NIC's link or of one between switches",
            *place_in_conf(cluster.settings, "LINK_DOWN"),
        )
    crosses, last_link = _followed(paths, is_down, sprays)
    failure = Failure(round(down.time_us * NS_PER_US), is_down, np.flatnonzero(crosses), None)
    if not len(moved := failure.moved):
        return paths, failure
    first, last = paths.steps["port"][paths.first_step[moved]], last_link[moved]
    keeps_nics = ~(is_down[first] | is_down[last])
    out, into = np.where(keeps_nics, [first, last ^ 1], ANY_NIC)
    # As a loop the cable leads nowhere, and all others keep their numbers.
    is_up = ~is_down[links.nic]
    head = np.where(is_down, max(down[1:]), links.head).astype(np.int32)
    left = replace(
        links, head=head, nic=links.nic[is_up], nic_user=links.nic_user[is_up], pcie=None
    )
    try:
        router = replace(cluster.wire_router, links=left)
        routes = router.route(connect(links.tail[first], links.head[last], out, into, moved))
    except InputError:
        return paths, failure
    if links.is_intra[routes.link].any():
        return paths, failure
    queue_pairs = np.r_[hops.queue_pairs, np.ones(len(moved), np.int64)]
    whole: Routes = joined([hops.routes, routes])
    paths = packet_paths(whole, queue_pairs, links, gpus, sprays)
    detour = np.searchsorted(paths.route, len(hops.stream) + np.arange(len(moved)))
    return paths, failure._replace(detour=detour)


def _followed(paths: PacketPaths, is_down: Flags, sprays: bool) -> tuple[Flags, Ints]:
    """Per connection: whether its packets can cross those links, and a link on which they end."""
    steps, at = paths.steps, paths.first_step.copy()
    crosses = is_down[steps["port"][at]]
    while (goes_on := steps["choices"][at] > 0).any():
        at[goes_on] = steps["first_next"][at[goes_on]]
        crosses |= is_down[steps["port"][at]]
    if sprays:
        count = paths.route_end - paths.route_start
        of_steps = is_down[steps["port"][ranges(paths.route_start, count)]]
        crosses = np.logical_or.reduceat(of_steps, starts(count)[:-1])
    return crosses, steps["port"][at]


def fail(
    net: PacketNet, link: Ints, failure: Failure, paths: PacketPaths, cluster: Cluster, total: Longs
) -> None:
    """`total` has the bytes that each connection has to send in the whole run."""
    connections, moved = net.connections, failure.moved
    if failure.detour is not None:
        connections["first_step"][moved] = paths.first_step[failure.detour]
        connections["route_start"][moved] = paths.route_start[failure.detour]
        connections["route_end"][moved] = paths.route_end[failure.detour]
    elif (connections["acked"][moved] < total[moved]).any():
        cable = describe_link(cluster.fabric, cluster.links, int(failure.is_down.argmax()))
        raise CutFabricError(
            f"LINK_DOWN takes away {cable}, and some of its flows have no other path",
            "Choose a link that has a spare",
        )
    net.ports["error_rate"][failure.is_down[link]] = 1

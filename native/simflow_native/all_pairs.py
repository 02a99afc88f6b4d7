"""What an all-to-all puts on NVLink and on the NICs. `leaf_pairs` has the links among switches."""

from typing import NamedTuple

import numpy as np

from simflow_native.connections import Routes, RoutingState, gpu_at_nic, over_nvlink, store_loads
from simflow_native.jit import Floats, Ints, Longs, Records, inlined, kernel, widened
from simflow_native.paths import add_load, pour, spread

END = np.dtype(
    [
        ("gpu", "i4"),
        ("nic", "i4"),
        ("load", "f8"),
        ("latency", "f8"),  # between the GPU and the NIC's switch; `load_servers` sets it
        ("domain", "i4"),
        ("pxn", "?"),  # a source that is relayed, if at all, only to stay on its rail
    ],
    align=True,
)
"""A GPU as the source or the destination of some pairs, and the NIC that they cross."""


class GroupServers(NamedTuple):
    members: Ints
    """Shaped (groups, ranks), with those of an NVLink domain together."""
    domains: Ints
    sources: Records
    destinations: Records
    first_end: Longs
    """Where each group's sources begin, and in a second row its destinations."""
    pxn_latency: Floats
    """Per group, all zero: set to the longest of its relays by PXN."""


@kernel
def load_servers(
    router: RoutingState, servers: GroupServers, routes: Routes, first: int, last: int
) -> int:
    """Route groups `first` to `last` - 1 while there is room. Returns the next to do.

    A route's latency is that of the pairs that share an NVLink domain.
    """
    for group in range(first, last):
        routes.latency[group] = _load_domains(router, servers, group)
        for side in range(2):
            ends = servers.destinations if side else servers.sources
            own = ends[servers.first_end[side, group] : servers.first_end[side, group + 1]]
            latency = _load_ends(router, own, side)
            servers.pxn_latency[group] = max(servers.pxn_latency[group], latency)
        if not store_loads(router.loads, routes, group):
            return group
    return last


@inlined
def _load_ends(router: RoutingState, ends: Records, inwards: int) -> float:
    """Returns the longest latency of a relay by PXN."""
    longest = 0.0
    for end in ends:
        if end["load"] == 0:
            continue
        gpu, nic, latency = widened(end["gpu"]), widened(end["nic"]), 0.0
        relay = gpu_at_nic(router, gpu, nic)
        if relay != gpu:
            source, destination = (relay, gpu) if inwards else (gpu, relay)
            latency = over_nvlink(router.nvlink, router.loads, source, destination, end["load"])
        if end["pxn"]:
            longest, latency = max(longest, latency), 0.0
        end["latency"] = latency + add_load(router.loads, nic ^ inwards, end["load"])
    return longest


@inlined
def _load_domains(router: RoutingState, servers: GroupServers, group: int) -> float:
    ranks, first, longest = servers.members.shape[1], 0, 0.0
    for rank in range(ranks):
        domain, destination = servers.domains[group, rank], widened(servers.members[group, rank])
        if domain != servers.domains[group, first]:
            first = rank
        for peer in range(first, ranks):
            if servers.domains[group, peer] != domain:
                break
            if peer != rank:
                pour(router.nvlink, widened(servers.members[group, peer]), 1.0, 0.0)
        longest = max(longest, spread(router.nvlink, router.loads, destination))
    return longest

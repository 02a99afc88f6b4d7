"""The summed routes of every pair in a group, with no pair stored."""

from typing import NamedTuple

from simflow_native.connections import (
    NO_ROUTE,
    Router,
    Routes,
    between_given_nics,
    connection_key,
    gpu_at_nic,
    hops_between_nics,
    nic_count,
    over_nvlink,
    store_loads,
)
from simflow_native.distances import UNREACHABLE
from simflow_native.jit import Floats, Ints, Longs, inlined, kernel
from simflow_native.paths import add_load, pour, spread, walk

_PAIRS_PER_CALL = 5_000_000  # Python gets control back this often, for progress and Ctrl-C.


class AllPairs(NamedTuple):
    members: Ints
    """Shaped (groups, ranks)."""
    destinations: Ints
    """The same, in an order that keeps those under one switch together."""
    sender: Ints
    """sender[g, i]: the GPU whose NIC carries g's traffic to GPUs of index i in their server."""
    relayed: Floats
    """Shaped like `sender`, all zero: room to add up the load from g to that GPU."""
    longest: Floats
    """Per group, all zero: the longest latency over NVLink alone, and over the network."""
    stuck: Longs
    """Set to a source and a destination that have no route."""


@kernel
def route_all_pairs(router: Router, pairs: AllPairs, routes: Routes, done: int) -> int:
    """Add up a load of 1 between each two members, as one route a group.

    Works through the destinations of all groups in turn, from number `done`, and returns how many
    are done. If `routes` is full it goes back to the start of a group. A transfer is split evenly
    over the NICs of its destination.
    """
    ranks = pairs.members.shape[1]
    last = min(pairs.members.size, done + max(1, _PAIRS_PER_CALL // ranks))
    for number in range(done, last):
        group, rank = number // ranks, number % ranks
        _load_destination(router, pairs, group, pairs.destinations[group, rank])
        if rank == ranks - 1:
            pairs.longest[group, 1] += _load_relays(router, pairs, group)
            if not store_loads(router.loads, routes, group):
                pairs.longest[group, 0] = pairs.longest[group, 1] = 0
                return int(group * ranks)
    return last


@inlined
def _load_destination(router: Router, pairs: AllPairs, group: int, destination: int) -> None:
    nics, loads, domain = router.nics, router.loads, router.nvlink.graph.component
    remote = 0
    for source in pairs.members[group]:
        if domain[source] != domain[destination]:
            remote += 1
            if nic_count(nics, source) == 0 or nic_count(nics, destination) == 0:
                pairs.stuck[0], pairs.stuck[1] = source, destination
                return
        elif source != destination:
            pour(router.nvlink, source, 1.0, 0.0)
    local_latency = spread(router.nvlink, loads, destination)
    pairs.longest[group, 0] = max(pairs.longest[group, 0], local_latency)
    if remote:
        for lane in range(nic_count(nics, destination)):
            latency = _load_nic(router, pairs, group, destination, lane)
            pairs.longest[group, 1] = max(pairs.longest[group, 1], latency)


@inlined
def _load_nic(router: Router, pairs: AllPairs, group: int, destination: int, lane: int) -> float:
    """Load the paths into one of a GPU's NICs. Returns the longest latency."""
    nics, loads, domain = router.nics, router.loads, router.nvlink.graph.component
    destination_nic = nics.nic[nics.first_nic[destination] + lane]
    target, load = nics.head[destination_nic], 1.0 / nic_count(nics, destination)
    index = destination % pairs.sender.shape[1]
    longest, longest_detour, arriving = 0.0, 0.0, 0.0
    for source in pairs.members[group]:
        if domain[source] == domain[destination]:
            continue
        sender = pairs.sender[source, index]
        first_nic, lanes = nics.first_nic[sender], nic_count(nics, sender)
        source_nic = nics.nic[first_nic + (lane if lane < lanes else lane % lanes)]
        key = connection_key(router, source, destination, lane)
        if (
            nics.borrows[destination]
            or nics.borrows[sender]
            or hops_between_nics(router, source_nic, destination_nic) == UNREACHABLE
        ):
            # Spreading moves all that is poured, so what is waiting must go first.
            longest = max(longest, spread(router.network, loads, target))
            latency = between_given_nics(
                router, source, destination, source_nic, destination_nic, key, load
            )
            if latency == NO_ROUTE:
                pairs.stuck[0], pairs.stuck[1] = source, destination
            longest_detour = max(longest_detour, latency)
            continue
        if gpu_at_nic(nics, source, source_nic) != source:
            pairs.relayed[source, index] += load
        arriving += load
        latency = add_load(loads, source_nic, load)
        if router.adaptive:
            pour(router.network, nics.head[source_nic], load, latency)
        else:
            latency += walk(router.network, loads, nics.head[source_nic], target, key, load)
            longest = max(longest, latency)
    if arriving:
        longest = max(longest, spread(router.network, loads, target))
        longest += add_load(loads, destination_nic ^ 1, arriving)
    return max(longest, longest_detour)


@inlined
def _load_relays(router: Router, pairs: AllPairs, group: int) -> float:
    nics, longest = router.nics, 0.0
    for source in pairs.members[group]:
        for index in range(pairs.sender.shape[1]):
            if pairs.relayed[source, index]:
                first_nic = nics.nic[nics.first_nic[pairs.sender[source, index]]]
                relay = gpu_at_nic(nics, source, first_nic)
                latency = over_nvlink(router, source, relay, pairs.relayed[source, index])
                longest = max(longest, latency)
                pairs.relayed[source, index] = 0
    return longest

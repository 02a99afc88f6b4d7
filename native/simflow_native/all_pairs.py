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
    over_nvlink,
    store_loads,
)
from simflow_native.distances import UNREACHABLE
from simflow_native.jit import Floats, Ints, Longs, inlined, kernel, widened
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
        _load_destination(router, pairs, group, widened(pairs.destinations[group, rank]))
        if rank == ranks - 1:
            pairs.longest[group, 1] += _load_relays(router, pairs, group)
            if not store_loads(router.loads, routes, group):
                pairs.longest[group, 0] = pairs.longest[group, 1] = 0
                return int(group * ranks)
    return last


@inlined
def _load_destination(router: Router, pairs: AllPairs, group: int, destination: int) -> None:
    nodes, remote = router.nvlink.nodes, False
    lanes = router.gpus[destination]["end_nic"] - router.gpus[destination]["first_nic"]
    for rank in range(pairs.members.shape[1]):
        source = widened(pairs.members[group, rank])
        if nodes[source]["component"] != nodes[destination]["component"]:
            remote = True
            if lanes == 0 or router.gpus[source]["first_nic"] == router.gpus[source]["end_nic"]:
                pairs.stuck[0], pairs.stuck[1] = source, destination
                return
        elif source != destination:
            pour(router.nvlink, source, 1.0, 0.0)
    local_latency = spread(router.nvlink, router.loads, destination)
    pairs.longest[group, 0] = max(pairs.longest[group, 0], local_latency)
    for lane in range(lanes if remote else 0):
        latency = _load_nic(router, pairs, group, destination, lane, 1.0 / lanes)
        pairs.longest[group, 1] = max(pairs.longest[group, 1], latency)


@inlined
def _load_nic(
    router: Router, pairs: AllPairs, group: int, destination: int, lane: int, load: float
) -> float:
    """Load the paths into one of a GPU's NICs. Returns the longest latency."""
    loads, nodes, receiver = router.loads, router.nvlink.nodes, router.gpus[destination]
    destination_nic = router.nics[receiver["first_nic"] + lane]
    target, index = loads.links[destination_nic]["head"], destination % pairs.sender.shape[1]
    longest, longest_detour, arriving = 0.0, 0.0, 0.0
    for rank in range(pairs.members.shape[1]):
        source = widened(pairs.members[group, rank])
        if nodes[source]["component"] == nodes[destination]["component"]:
            continue
        sender = router.gpus[pairs.sender[source, index]]
        lanes = sender["end_nic"] - sender["first_nic"]
        source_nic = router.nics[sender["first_nic"] + (lane if lane < lanes else lane % lanes)]
        key = connection_key(router.seed, source, destination, lane)
        if (
            receiver["borrows"]
            or sender["borrows"]
            or hops_between_nics(router, source_nic, destination_nic) == UNREACHABLE
        ):
            # Spreading moves all that is poured, so what is waiting must go first.
            longest = max(longest, spread(router.network, loads, target))
            nics = source_nic, destination_nic
            latency = between_given_nics(router, source, destination, nics, key, load)
            if latency == NO_ROUTE:
                pairs.stuck[0], pairs.stuck[1] = source, destination
            longest_detour = max(longest_detour, latency)
            continue
        if gpu_at_nic(router, source, source_nic) != source:
            pairs.relayed[source, index] += load
        arriving += load
        latency, leaf = add_load(loads, source_nic, load), loads.links[source_nic]["head"]
        if router.adaptive:
            pour(router.network, leaf, load, latency)
        else:
            latency += walk(router.network, loads, leaf, target, key, load, router.queue_pairs)
            longest = max(longest, latency)
    if arriving:
        longest = max(longest, spread(router.network, loads, target))
        longest += add_load(loads, destination_nic ^ 1, arriving)
    return max(longest, longest_detour)


@inlined
def _load_relays(router: Router, pairs: AllPairs, group: int) -> float:
    longest = 0.0
    for rank in range(pairs.members.shape[1]):
        source = widened(pairs.members[group, rank])
        for index in range(pairs.sender.shape[1]):
            load = pairs.relayed[source, index]
            if load:
                nic = router.nics[router.gpus[pairs.sender[source, index]]["first_nic"]]
                relay = gpu_at_nic(router, source, nic)
                longest = max(
                    longest, over_nvlink(router.nvlink, router.loads, source, relay, load)
                )
                pairs.relayed[source, index] = 0
    return longest

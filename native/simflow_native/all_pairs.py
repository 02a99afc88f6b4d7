"""The summed routes of every pair in a group, with no pair stored."""

from typing import NamedTuple

from simflow_native.connections import (
    NO_ROUTE,
    Routes,
    RoutingState,
    between_given_nics,
    connection_key,
    gpu_at_nic,
    hops_between_nics,
    over_nvlink,
    store_loads,
)
from simflow_native.distances import UNREACHABLE
from simflow_native.jit import Floats, Ints, Longs, Records, inlined, kernel, widened
from simflow_native.paths import add_load, pour, spread, walk_together

_PAIRS_PER_CALL = 5_000_000  # Python gets control back this often, for progress and Ctrl-C.


class AllPairs(NamedTuple):
    members: Ints
    """Shaped (groups, ranks)."""
    destinations: Ints
    """Some or all of each row, in an order that keeps those under one switch together."""
    domains: Ints
    """Of the members."""
    sender: Ints
    """sender[g, i]: the GPU whose NIC carries g's traffic to GPUs of index i in their server."""
    relayed: Floats
    """Shaped like `sender`, all zero: room to add up the load from g to that GPU."""
    arriving: Longs
    detoured: Longs
    """Per GPU, all zero: room to count its sources on the network, and those that take a detour."""
    walks: Records
    """Room for one to each destination of a group."""
    longest: Floats
    """Per group, all zero: the longest latency over NVLink alone, and over the network."""
    stuck: Longs
    """Set to a source and a destination that have no route."""


@kernel
def route_all_pairs(router: RoutingState, pairs: AllPairs, routes: Routes, done: int) -> int:
    """Add up a load of 1 between each two members, as one route a group.

    Works through the destinations of all groups in turn, from number `done`, and returns how many
    are done. If `routes` is full it goes back to the start of a group. A transfer is split evenly
    over the NICs of its destination.
    """
    count = pairs.destinations.shape[1]
    pause = min(pairs.destinations.size, done + max(1, _PAIRS_PER_CALL // pairs.members.shape[1]))
    while done < pause:
        group, first = done // count, done % count
        row, end = pairs.destinations[group], first + 1
        while end < count and _are_alike(router, pairs, widened(row[first]), widened(row[end])):
            end += 1
        _load_destinations(router, pairs, group, row[first:end])
        done += end - first
        if end == count:
            pairs.longest[group, 1] += _load_relays(router, pairs, group)
            if not store_loads(router.loads, routes, group):
                pairs.longest[group, 0] = pairs.longest[group, 1] = 0
                return int(group * count)
    return done


@inlined
def _are_alike(router: RoutingState, pairs: AllPairs, gpu: int, other: int) -> bool:
    """Whether any source sends to both from the same NIC to the same switch."""
    one, two, links = router.gpus[gpu], router.gpus[other], router.loads.links
    lanes = one["end_nic"] - one["first_nic"]
    if one["borrows"] or two["borrows"] or lanes != two["end_nic"] - two["first_nic"]:
        return False
    for lane in range(lanes):
        nics = router.nics[one["first_nic"] + lane], router.nics[two["first_nic"] + lane]
        if links[nics[0]]["head"] != links[nics[1]]["head"]:
            return False
    return bool((gpu - other) % pairs.sender.shape[1] == 0)


@inlined
def _load_destinations(router: RoutingState, pairs: AllPairs, group: int, alike: Ints) -> None:
    nodes, members = router.nvlink.nodes, pairs.members[group]
    lanes = router.gpus[alike[0]]["end_nic"] - router.gpus[alike[0]]["first_nic"]
    for destination in alike:
        domain, remote = nodes[destination]["component"], 0
        for rank in range(len(members)):
            if pairs.domains[group, rank] != domain:
                remote += 1
            elif members[rank] != destination:
                pour(router.nvlink, widened(members[rank]), 1.0, 0.0)
        local_latency = spread(router.nvlink, router.loads, widened(destination))
        pairs.longest[group, 0] = max(pairs.longest[group, 0], local_latency)
        pairs.arriving[destination] = remote
    for lane in range(max(lanes, 1)):
        latency = _load_lane(router, pairs, group, alike, lane, lanes)
        pairs.longest[group, 1] = max(pairs.longest[group, 1], latency)


@inlined
def _load_lane(
    router: RoutingState, pairs: AllPairs, group: int, alike: Ints, lane: int, lanes: int
) -> float:
    """Load the paths into one NIC of each of some GPUs. Returns the longest latency."""
    loads, nodes, receiver = router.loads, router.nvlink.nodes, router.gpus[alike[0]]
    first_nic = router.nics[receiver["first_nic"] + lane] if lanes else 0
    target, index, load = (
        loads.links[first_nic]["head"],
        alike[0] % pairs.sender.shape[1],
        1 / max(lanes, 1),
    )
    longest, longest_detour, detoured = 0.0, 0.0, pairs.detoured
    for rank in range(pairs.members.shape[1]):
        source, domain = widened(pairs.members[group, rank]), pairs.domains[group, rank]
        sender = router.gpus[pairs.sender[source, index]]
        own_lanes = sender["end_nic"] - sender["first_nic"]
        source_nic = router.nics[sender["first_nic"] + lane % own_lanes] if own_lanes else 0
        is_direct = lanes > 0 and own_lanes > 0 and not (receiver["borrows"] or sender["borrows"])
        is_direct = is_direct and hops_between_nics(router, source_nic, first_nic) != UNREACHABLE
        leaf, count = loads.links[source_nic]["head"], 0
        for gpu in alike:
            destination = widened(gpu)
            if nodes[destination]["component"] == domain:
                continue
            key = connection_key(router.seed, source, destination, lane)
            if is_direct:
                pairs.walks[count]["key"] = key
                count += 1
                continue
            detour = NO_ROUTE
            if lanes and own_lanes:
                # Spreading moves all that is poured, so what is waiting must go first.
                longest = max(longest, spread(router.network, loads, target))
                nics = source_nic, router.nics[router.gpus[destination]["first_nic"] + lane]
                detour = between_given_nics(router, source, destination, nics, key, load)
            if detour == NO_ROUTE:
                pairs.stuck[0], pairs.stuck[1] = source, destination
                return 0.0
            longest_detour = max(longest_detour, detour)
            detoured[destination] += 1
        if count:
            if gpu_at_nic(router, source, source_nic) != source:
                pairs.relayed[source, index] += count * load
            latency = add_load(loads, source_nic, count * load)
            if router.adaptive:
                pour(router.network, leaf, count * load, latency)
            else:
                walks, paths = pairs.walks[:count], router.queue_pairs
                latency += walk_together(router.network, loads, (leaf, target), walks, load, paths)
            longest = max(longest, latency)
    longest, last_latency = max(longest, spread(router.network, loads, target)), 0.0
    for gpu in alike:
        direct = pairs.arriving[gpu] - detoured[gpu]
        if direct:
            nic = router.nics[router.gpus[gpu]["first_nic"] + lane]
            last_latency = max(last_latency, add_load(loads, nic ^ 1, direct * load))
        detoured[gpu] = 0
    return max(longest + last_latency, longest_detour)


@inlined
def _load_relays(router: RoutingState, pairs: AllPairs, group: int) -> float:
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

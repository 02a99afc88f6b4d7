"""Flows as SimAI's packet simulator sends them: one hashed path each, in whole nanoseconds."""

import math
from typing import NamedTuple

import numpy as np

from simflow_native.connections import (
    NO_ROUTE,
    Connections,
    Routes,
    RoutingState,
    between_given_nics,
    connection_key,
    store_loads,
)
from simflow_native.distances import UNREACHABLE
from simflow_native.jit import Floats, inlined, kernel, widened
from simflow_native.paths import Walker, add_load, hops_between

_FIRST_PORT, _DESTINATION_PORT = 10000, 100
_FIRST_ADDRESS = (11 << 24) + 1
_GPU_SEED = 0x8BADF00D
_WORD = 0xFFFFFFFF
_LEAST_NS = 1e-3  # A flow must load its links, however small it is.


class Packets(NamedTuple):
    """Sizes in bytes."""

    payload: int
    header: int
    acknowledgement: int


class WireTimes(NamedTuple):
    busy_ns: Floats
    """Per entry: how long the flow holds the link."""
    forwarding_ns: Floats
    """Per route: what storing and forwarding adds to its slowest link's time."""
    last_packet_ns: Floats
    """Per entry."""


@kernel
def route_flows(
    router: RoutingState, flows: Connections, routes: Routes, first: int, last: int
) -> int:
    """As `route_connections`. A flow's `channel` counts the earlier flows between its GPUs.

    Channel ~c is for the acknowledgements of flow c in the other direction."""
    for index in range(first, last):
        source, destination = widened(flows.source[index]), widened(flows.destination[index])
        flow = (source, destination, widened(flows.channel[index]))
        if hops_between(router.nvlink, source, destination) != UNREACHABLE:
            latency = _walk(router, router.nvlink, source, flow, False)
        else:
            latency = _over_network(router, flow)
        routes.latency[index] = latency
        if not store_loads(router.loads, routes, index):
            return index
    return last


@kernel
def wire_times(
    routes: Routes, size: Floats, gbps: Floats, packets: Packets, result: WireTimes
) -> None:
    """For one flow of size[r] bytes on each route r."""
    for route in range(len(size)):
        full = math.ceil(size[route] / packets.payload) - 1
        last_bytes = size[route] - full * packets.payload + packets.header
        total, slowest = 0.0, 0.0
        for entry in range(routes.first_entry[route], routes.first_entry[route + 1]):
            rate = gbps[routes.link[entry]]
            packet = _whole_ns(packets.payload + packets.header, rate)
            packet = packet or 8 * (packets.payload + packets.header) / rate
            last, answer = _whole_ns(last_bytes, rate), _whole_ns(packets.acknowledgement, rate)
            # A collective sends as much as it receives, so each link also carries as many ACKs.
            result.busy_ns[entry] = max(full * (packet + answer) + last, _LEAST_NS)
            result.last_packet_ns[entry] = last
            longest = packet if full else last
            total += (longest + answer) * routes.load[entry]
            slowest = max(slowest, longest * routes.load[entry])
        result.forwarding_ns[route] = total - slowest


def payload_speedup(gbps: Floats, packets: Packets) -> Floats:
    """The rate of the payload in full packets, as `wire_times` has it, over the link's rate."""
    exact_ns = 8 * (packets.payload + packets.header) / gbps
    packet_ns = np.where(exact_ns < 1, exact_ns, np.floor(exact_ns))
    answer_ns = np.floor(8 * packets.acknowledgement / gbps)
    speedup: Floats = 8 * packets.payload / gbps / (packet_ns + answer_ns)
    return speedup


@inlined
def _whole_ns(size_bytes: float, gbps: float) -> float:
    return float(np.floor(8 * size_bytes / gbps))


@inlined
def _over_network(router: RoutingState, flow: tuple[int, int, int]) -> float:
    source, destination, earlier = flow
    near, far, links = router.gpus[source], router.gpus[destination], router.loads.links
    if near["first_nic"] == near["end_nic"] or far["first_nic"] == far["end_nic"]:
        return NO_ROUTE
    fewest, ties = widened(UNREACHABLE), 0
    for nic in router.nics[near["first_nic"] : near["end_nic"]]:
        hops = _hops_to(router, router.network, links[nic]["head"], destination, True)
        if hops < fewest:
            fewest, ties = hops, 0
        ties += hops == fewest
    if fewest == UNREACHABLE or near["borrows"] or far["borrows"]:
        # SimAI has no answer here. Relay over NVLink, as NCCL would.
        nics = router.nics[near["first_nic"]], router.nics[far["first_nic"]]
        key = connection_key(router.seed, source, destination, earlier)
        return between_given_nics(None, None, None, router, source, destination, nics, key, 1.0)
    turn = _hashed(router, flow, _GPU_SEED) % ties
    for nic in router.nics[near["first_nic"] : near["end_nic"]]:
        if _hops_to(router, router.network, links[nic]["head"], destination, True) == fewest:
            if turn == 0:
                latency = add_load(router.loads, nic, 1.0)
                return latency + _walk(router, router.network, links[nic]["head"], flow, True)
            turn -= 1
    return NO_ROUTE


@inlined
def _hops_to(router: RoutingState, walker: Walker, node: int, gpu: int, by_nic: bool) -> int:
    """To the GPU itself, or to the nearest of its NICs' switches."""
    if not by_nic:
        return hops_between(walker, node, gpu)
    fewest = widened(UNREACHABLE)
    for nic in router.nics[router.gpus[gpu]["first_nic"] : router.gpus[gpu]["end_nic"]]:
        fewest = min(fewest, hops_between(walker, node, router.loads.links[nic]["head"]))
    return fewest


@inlined
def _walk(
    router: RoutingState, walker: Walker, node: int, flow: tuple[int, int, int], by_nic: bool
) -> float:
    destination, latency = flow[1], 0.0
    for nearer in range(_hops_to(router, walker, node, destination, by_nic) - 1, -1, -1):
        state, choices = walker.nodes[node], 0
        state["listed_for"] = -1  # Its list of next hops is overwritten.
        for arc in range(state["first_arc"], state["end_arc"]):
            neighbour = widened(walker.arcs[arc]["neighbour"])
            passes = nearer == 0 or walker.nodes[neighbour]["forwards"]
            if passes and _hops_to(router, walker, neighbour, destination, by_nic) == nearer:
                walker.arcs[state["first_arc"] + choices]["next_hop"] = arc
                choices += 1
        turn = _hashed(router, flow, _GPU_SEED if node < len(router.gpus) else node) % choices
        chosen = walker.arcs[walker.arcs[state["first_arc"] + turn]["next_hop"]]
        latency += add_load(router.loads, widened(chosen["link"]), 1.0)
        node = widened(chosen["neighbour"])
    if by_nic:
        far = router.gpus[destination]
        for nic in router.nics[far["first_nic"] : far["end_nic"]]:
            if router.loads.links[nic]["head"] == node:
                return latency + add_load(router.loads, nic ^ 1, 1.0)
    return latency


@inlined
def _hashed(router: RoutingState, flow: tuple[int, int, int], seed: int) -> int:
    """Of the flow's addresses and ports. Node i has the address 11.(i // 256).(i % 256).1."""
    source, destination, earlier = flow
    port = (_FIRST_PORT + max(earlier, ~earlier)) % (1 << 16)
    ports = port + (_DESTINATION_PORT << 16) if earlier >= 0 else _DESTINATION_PORT + (port << 16)
    words = (_FIRST_ADDRESS + (source << 8), _FIRST_ADDRESS + (destination << 8), ports)
    return murmur3(words, seed ^ widened(router.seed) & _WORD)


@inlined
def murmur3(words: tuple[int, int, int], seed: int) -> int:
    """MurmurHash3 x86-32 of three little-endian words."""
    state = seed
    for word in words:
        state ^= _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
        state = (_rotated(state, 13) * 5 + 0xE6546B64) & _WORD
    state ^= 4 * len(words)
    state = (state ^ state >> 16) * 0x85EBCA6B & _WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & _WORD
    return state ^ state >> 16


@inlined
def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD

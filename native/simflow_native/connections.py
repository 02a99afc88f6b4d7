"""Routes between GPUs: over NVLink inside a domain, and from NIC to NIC between domains.

A NIC is named by the link from it to its switch. Link `l ^ 1` is the reverse of link `l`.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.distances import UNREACHABLE, hops_between
from simflow_native.jit import Flags, Floats, Ints, Longs, inlined, kernel, outlined
from simflow_native.paths import LinkLoads, Walker, add_load, mix, pick, pour, spread, walk

ANY_NIC = -1
NO_ROUTE = -1.0
"""In place of a latency."""


class Nics(NamedTuple):
    """GPU g uses nic[first_nic[g] : first_nic[g + 1]]."""

    first_nic: Longs
    nic: Ints
    borrows: Flags
    """Per GPU: it has no NIC, and those listed are a neighbour's."""
    head: Ints
    """Per link: the node that it leads to."""
    next_in_domain: Ints
    """Per GPU: links the GPUs of an NVLink domain in a cycle."""


class Router(NamedTuple):
    nvlink: Walker
    network: Walker
    nics: Nics
    loads: LinkLoads
    adaptive: bool
    seed: np.uint64


class Connections(NamedTuple):
    source: Ints
    destination: Ints
    source_nic: Ints
    """ANY_NIC for NVLink, or else for the two GPUs' nearest NICs. A NIC of another GPU of the
    domain is reached over NVLink."""
    destination_nic: Ints
    queue_pair: Ints
    """Tells apart connections between the same GPUs, for the hash."""
    load: Floats


class Routes(NamedTuple):
    """Route r loads link[first_entry[r] : first_entry[r + 1]]."""

    first_entry: Longs
    link: Ints
    load: Floats
    latency: Floats


@kernel
def route_connections(
    router: Router, connections: Connections, routes: Routes, first: int, last: int
) -> int:
    """Route connections `first` to `last` - 1 while there is room. Returns the next to do."""
    for index in range(first, last):
        source, destination = connections.source[index], connections.destination[index]
        key = connection_key(router, source, destination, connections.queue_pair[index])
        load, source_nic = connections.load[index], connections.source_nic[index]
        if source_nic != ANY_NIC:
            latency = between_given_nics(
                router,
                source,
                destination,
                source_nic,
                connections.destination_nic[index],
                key,
                load,
            )
        elif hops_between(router.nvlink.graph, source, destination) != UNREACHABLE:
            latency = over_nvlink(router, source, destination, load)
        else:
            latency = _between_nearest_nics(router, source, destination, key, load)
        routes.latency[index] = latency
        if not store_loads(router.loads, routes, index):
            return index
    return last


@inlined
def connection_key(router: Router, source: int, destination: int, queue_pair: int) -> np.uint64:
    return mix(router.seed, (queue_pair << 42) + (source << 21) + destination)


@inlined
def store_loads(loads: LinkLoads, routes: Routes, index: int) -> bool:
    """Move the summed loads into route `index`. Returns whether they fitted."""
    first, count = routes.first_entry[index], loads.loaded_count[0]
    fits = first + count <= len(routes.link)
    for offset in range(count):
        link = loads.loaded[offset]
        if fits:
            routes.link[first + offset], routes.load[first + offset] = link, loads.load[link]
        loads.load[link] = 0
    loads.loaded_count[0] = 0
    routes.first_entry[index + 1] = first + count
    return bool(fits)


@outlined
def over_nvlink(router: Router, source: int, destination: int, load: float) -> float:
    """NVLink stripes a transfer over all its paths, whatever the network's routing."""
    pour(router.nvlink, source, load, 0.0)
    return spread(router.nvlink, router.loads, destination)


@inlined
def nic_count(nics: Nics, gpu: int) -> int:
    return int(nics.first_nic[gpu + 1] - nics.first_nic[gpu])


@inlined
def hops_between_nics(router: Router, source_nic: int, destination_nic: int) -> int:
    head = router.nics.head
    return hops_between(router.network.graph, head[source_nic], head[destination_nic])


@inlined
def gpu_at_nic(nics: Nics, gpu: int, nic: int) -> int:
    """The GPU through which `gpu` uses a NIC: itself, if it is attached."""
    if not nics.borrows[gpu]:
        for own in nics.nic[nics.first_nic[gpu] : nics.first_nic[gpu + 1]]:
            if own == nic:
                return gpu
    return int(nics.head[nic ^ 1])


@outlined
def _between_nics(
    router: Router, source_nic: int, destination_nic: int, key: np.uint64, load: float
) -> float:
    loads, head = router.loads, router.nics.head
    latency = add_load(loads, source_nic, load)
    if router.adaptive:
        pour(router.network, head[source_nic], load, 0.0)
        latency += spread(router.network, loads, head[destination_nic])
    else:
        latency += walk(router.network, loads, head[source_nic], head[destination_nic], key, load)
    return latency + add_load(loads, destination_nic ^ 1, load)


@inlined
def _between_nearest_nics(
    router: Router, source: int, destination: int, key: np.uint64, load: float
) -> float:
    nics, fewest, ties = router.nics, UNREACHABLE, 0
    for source_nic in nics.nic[nics.first_nic[source] : nics.first_nic[source + 1]]:
        for destination_nic in nics.nic[
            nics.first_nic[destination] : nics.first_nic[destination + 1]
        ]:
            hops = hops_between_nics(router, source_nic, destination_nic)
            if hops < fewest:
                fewest, ties = hops, 0
            ties += hops == fewest
    if fewest == UNREACHABLE:
        return NO_ROUTE
    latency, turn = 0.0, pick(key, ties)
    share = load / ties if router.adaptive else load
    for source_nic in nics.nic[nics.first_nic[source] : nics.first_nic[source + 1]]:
        for destination_nic in nics.nic[
            nics.first_nic[destination] : nics.first_nic[destination + 1]
        ]:
            if hops_between_nics(router, source_nic, destination_nic) == fewest:
                if router.adaptive or turn == 0:
                    delay = _between_nics(router, source_nic, destination_nic, key, share)
                    latency = max(latency, delay)
                turn -= 1
    return latency


@outlined
def between_given_nics(
    router: Router,
    source: int,
    destination: int,
    source_nic: int,
    destination_nic: int,
    key: np.uint64,
    load: float,
) -> float:
    """With relays over NVLink where a NIC is not the GPU's own."""
    if hops_between_nics(router, source_nic, destination_nic) == UNREACHABLE:
        source_nic, destination_nic = _joined_nics(router, source, destination, destination_nic)
        if source_nic == ANY_NIC:
            return NO_ROUTE
    latency = _between_nics(router, source_nic, destination_nic, key, load)
    sender = gpu_at_nic(router.nics, source, source_nic)
    if sender != source:
        latency += over_nvlink(router, source, sender, load)
    receiver = gpu_at_nic(router.nics, destination, destination_nic)
    if receiver != destination:
        latency += over_nvlink(router, receiver, destination, load)
    return latency


@inlined
def _joined_nics(router: Router, source: int, destination: int, preferred: int) -> tuple[int, int]:
    """A NIC in each GPU's domain with a path between them, `preferred` at the far end if it can."""
    found = _nic_that_reaches(router, source, preferred)
    if found != ANY_NIC:
        return found, preferred
    nics, gpu = router.nics, destination
    while True:
        for destination_nic in nics.nic[nics.first_nic[gpu] : nics.first_nic[gpu + 1]]:
            found = _nic_that_reaches(router, source, destination_nic)
            if found != ANY_NIC:
                return found, destination_nic
        gpu = nics.next_in_domain[gpu]
        if gpu == destination:
            return ANY_NIC, ANY_NIC


@inlined
def _nic_that_reaches(router: Router, source: int, destination_nic: int) -> int:
    nics, gpu = router.nics, source
    while True:
        for nic in nics.nic[nics.first_nic[gpu] : nics.first_nic[gpu + 1]]:
            if hops_between_nics(router, nic, destination_nic) != UNREACHABLE:
                return int(nic)
        gpu = nics.next_in_domain[gpu]
        if gpu == source:
            return ANY_NIC

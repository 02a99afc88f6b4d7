"""Routes between GPUs: over NVLink inside a domain, and from NIC to NIC between domains.

A NIC is named by the link from it to its switch. Link `l ^ 1` is the reverse of link `l`.

`static`, `balance` and `fly` are None under other routings. They are arguments of their own because
numba then leaves out the code that reads them, so only a run that needs it compiles it.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.balancing import Balance, spread_by_capacity
from simflow_native.distances import UNREACHABLE, Graph
from simflow_native.dragonfly import Dragonfly, cross
from simflow_native.jit import (
    Flags,
    Floats,
    Ints,
    Longs,
    Records,
    inlined,
    kernel,
    outlined,
    records,
    widened,
)
from simflow_native.paths import (
    LinkLoads,
    Walker,
    add_load,
    hops_between,
    mix,
    new_link_loads,
    new_walker,
    pick,
    pour,
    spread,
    walk,
)
from simflow_native.static_routes import StaticRoutes, follow

ANY_NIC = -1
NO_ROUTE = -1.0
"""In place of a latency."""

_GPU = np.dtype([("first_nic", "i4"), ("end_nic", "i4"), ("next", "i4"), ("borrows", "i4")])


class Nics(NamedTuple):
    """GPU g uses nic[first_nic[g] : first_nic[g + 1]]."""

    first_nic: Longs
    nic: Ints
    borrows: Flags
    """Per GPU: it has no NIC, and those listed are a neighbour's."""
    next_in_domain: Ints
    """Per GPU: links the GPUs of an NVLink domain in a cycle."""


class RoutingState(NamedTuple):
    nvlink: Walker
    network: Walker
    loads: LinkLoads
    gpus: Records
    nics: Longs
    sprays: bool
    seed: np.uint64
    queue_pairs: int = 1
    """How many separately hashed paths share each connection."""


class Connections(NamedTuple):
    source: Ints
    destination: Ints
    source_nic: Ints
    """ANY_NIC for NVLink, or else for the two GPUs' nearest NICs. A NIC of another GPU of the
    domain is reached over NVLink."""
    destination_nic: Ints
    channel: Ints
    """Tells apart connections between the same GPUs, for the hash."""
    load: Floats


class Routes(NamedTuple):
    """Route r loads link[first_entry[r] : first_entry[r + 1]]."""

    first_entry: Longs
    link: Ints
    load: Floats
    latency: Floats


def new_router(
    nvlink: Graph,
    network: Graph,
    nics: Nics,
    head: Ints,
    latency: Floats,
    speed: Floats,
    sprays: bool,
    seed: int,
) -> RoutingState:
    """Link l leads to node head[l] in latency[l]."""
    gpus = records(
        _GPU,
        len(nics.borrows),
        first_nic=nics.first_nic[:-1],
        end_nic=nics.first_nic[1:],
        next=nics.next_in_domain,
        borrows=nics.borrows,
    )
    walkers, loads = (
        (new_walker(nvlink, speed[nvlink.link]), new_walker(network, 1.0)),
        new_link_loads(head, latency),
    )
    return RoutingState(*walkers, loads, gpus, nics.nic.astype(np.int64), sprays, np.uint64(seed))


@kernel
def route_connections(
    static: StaticRoutes | None,
    balance: Balance | None,
    fly: Dragonfly | None,
    router: RoutingState,
    connections: Connections,
    routes: Routes,
    first: int,
    last: int,
) -> int:
    """Route connections `first` to `last` - 1 while there is room. Returns the next to do."""
    for index in range(first, last):
        source = widened(connections.source[index])
        destination = widened(connections.destination[index])
        key = connection_key(router.seed, source, destination, widened(connections.channel[index]))
        if static is not None:  # It chooses only among a GPU's NICs, and always the same.
            key = connection_key(np.uint64(0), source, destination, widened(0))
        nics = widened(connections.source_nic[index]), widened(connections.destination_nic[index])
        load = connections.load[index]
        if nics[0] != ANY_NIC:
            latency = between_given_nics(
                static, balance, fly, router, source, destination, nics, key, load
            )
        elif hops_between(router.nvlink, source, destination) != UNREACHABLE:
            latency = over_nvlink(router.nvlink, router.loads, source, destination, load)
        else:
            latency = _between_nearest_nics(
                static, balance, fly, router, source, destination, key, load
            )
        routes.latency[index] = latency
        if not store_loads(router.loads, routes, index):
            return index
    return last


@kernel
def copy_routes(routes: Routes, indices: Ints, copies: Routes) -> None:
    """Route r of `copies` becomes route indices[r]."""
    place = 0
    for index in range(len(indices)):
        route = indices[index]
        for entry in range(routes.first_entry[route], routes.first_entry[route + 1]):
            copies.link[place], copies.load[place] = routes.link[entry], routes.load[entry]
            place += 1
        copies.first_entry[index + 1], copies.latency[index] = place, routes.latency[route]


@inlined
def connection_key(seed: np.uint64, source: int, destination: int, channel: int) -> np.uint64:
    return mix(seed, (channel << 42) + (source << 21) + destination)


@inlined
def store_loads(loads: LinkLoads, routes: Routes, index: int) -> bool:
    """Move the summed loads into route `index`. Returns whether they fitted."""
    first, count = routes.first_entry[index], loads.loaded[0]
    fits = first + count <= len(routes.link)
    for offset in range(count):
        link = loads.loaded[1 + offset]
        if fits:
            routes.link[first + offset] = link
            routes.load[first + offset] = loads.links[link]["load"]
        loads.links[link]["load"] = 0
    loads.loaded[0] = 0
    routes.first_entry[index + 1] = first + count
    return bool(fits)


@inlined
def over_nvlink(
    nvlink: Walker, loads: LinkLoads, source: int, destination: int, load: float
) -> float:
    """NVLink stripes a transfer over all its paths by speed, whatever the network does."""
    pour(nvlink, source, load, 0.0)
    return spread(nvlink, loads, destination)


@inlined
def hops_between_nics(router: RoutingState, source_nic: int, destination_nic: int) -> int:
    links = router.loads.links
    return hops_between(router.network, links[source_nic]["head"], links[destination_nic]["head"])


@inlined
def gpu_at_nic(router: RoutingState, gpu: int, nic: int) -> int:
    """The GPU through which `gpu` uses a NIC: itself, if it is attached."""
    state = router.gpus[gpu]
    for index in range(state["first_nic"], state["end_nic"]):
        if router.nics[index] == nic and not state["borrows"]:
            return gpu
    return widened(router.loads.links[nic ^ 1]["head"])


@outlined
def between_given_nics(
    static: StaticRoutes | None,
    balance: Balance | None,
    fly: Dragonfly | None,
    router: RoutingState,
    source: int,
    destination: int,
    nics: tuple[int, int],
    key: np.uint64,
    load: float,
) -> float:
    """With relays over NVLink where a NIC is not the GPU's own."""
    if hops_between_nics(router, nics[0], nics[1]) == UNREACHABLE:
        nics = _joined_nics(router, source, destination, nics[1])
        if nics[0] == ANY_NIC:
            return NO_ROUTE
    loads = router.loads
    first, last = loads.links[nics[0]]["head"], loads.links[nics[1]]["head"]
    latency = add_load(loads, nics[0], load)
    if static is not None:
        latency += follow(static, loads, first, nics[1], load)
    elif balance is not None:
        pour(balance.walker, first, load, 0.0)
        latency += spread_by_capacity(balance, loads, last)
    elif fly is not None:
        latency += cross(fly, router.network, loads, first, last, source, load)
    elif router.sprays:
        pour(router.network, first, load, 0.0)
        latency += spread(router.network, loads, last)
    else:
        latency += walk(router.network, loads, first, last, key, load, router.queue_pairs)
    latency += add_load(loads, nics[1] ^ 1, load)
    sender, receiver = gpu_at_nic(router, source, nics[0]), gpu_at_nic(router, destination, nics[1])
    if sender != source:
        latency += over_nvlink(router.nvlink, loads, source, sender, load)
    if receiver != destination:
        latency += over_nvlink(router.nvlink, loads, receiver, destination, load)
    return latency


@inlined
def _between_nearest_nics(
    static: StaticRoutes | None,
    balance: Balance | None,
    fly: Dragonfly | None,
    router: RoutingState,
    source: int,
    destination: int,
    key: np.uint64,
    load: float,
) -> float:
    near, far = router.gpus[source], router.gpus[destination]
    fewest, ties, total_gbps = widened(UNREACHABLE), 0, 0.0
    for out in range(near["first_nic"], near["end_nic"]):
        for into in range(far["first_nic"], far["end_nic"]):
            hops = hops_between_nics(router, router.nics[out], router.nics[into])
            if hops < fewest:
                fewest, ties, total_gbps = hops, 0, 0.0
            ties += hops == fewest
            if balance is not None:  # noqa: SIM102
                if hops == fewest:
                    total_gbps += _slower_gbps(balance, router.nics[out], router.nics[into])
    if fewest == UNREACHABLE:
        return NO_ROUTE
    latency, turn = 0.0, pick(key, ties)
    share = load / ties if router.sprays else load
    for out in range(near["first_nic"], near["end_nic"]):
        for into in range(far["first_nic"], far["end_nic"]):
            nics = router.nics[out], router.nics[into]
            if hops_between_nics(router, nics[0], nics[1]) == fewest:
                if balance is not None:
                    share = load * (_slower_gbps(balance, nics[0], nics[1]) / total_gbps)
                if router.sprays or turn == 0:
                    delay = between_given_nics(
                        static, balance, fly, router, source, destination, nics, key, share
                    )
                    latency = max(latency, delay)
                turn -= 1
    return latency


@inlined
def _slower_gbps(balance: Balance, source_nic: int, destination_nic: int) -> float:
    return float(min(balance.link_gbps[source_nic], balance.link_gbps[destination_nic ^ 1]))


@inlined
def _joined_nics(
    router: RoutingState, source: int, destination: int, preferred: int
) -> tuple[int, int]:
    """A NIC in each GPU's domain with a path between them, `preferred` at the far end if it can."""
    found = _nic_that_reaches(router, source, preferred)
    if found != ANY_NIC:
        return found, preferred
    gpu = destination
    while True:
        for index in range(router.gpus[gpu]["first_nic"], router.gpus[gpu]["end_nic"]):
            found = _nic_that_reaches(router, source, router.nics[index])
            if found != ANY_NIC:
                return found, router.nics[index]
        gpu = router.gpus[gpu]["next"]
        if gpu == destination:
            return found, found


@outlined
def _nic_that_reaches(router: RoutingState, source: int, destination_nic: int) -> int:
    gpu = source
    while True:
        for index in range(router.gpus[gpu]["first_nic"], router.gpus[gpu]["end_nic"]):
            if hops_between_nics(router, router.nics[index], destination_nic) != UNREACHABLE:
                return widened(router.nics[index])
        gpu = router.gpus[gpu]["next"]
        if gpu == source:
            return ANY_NIC

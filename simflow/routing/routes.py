"""What routes run over (NVLink, the network and the NICs between them), and sets of routes."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.topology.connectivity import components
from simflow.topology.fabric import Fabric
from simflow.topology.links import Links, Tier
from simflow_native.connections import Nics, Routes, copy_routes
from simflow_native.distances import UNREACHABLE, Graph, build_graph, grouped, offsets, table_size
from simflow_native.jit import Flags, Ints, Longs

Table = TypeVar("Table", bound=NamedTuple)
MAX_HOP_COUNTS = 1 << 30


def starts(count: NDArray[np.integer]) -> Longs:
    """Where runs of these lengths begin, one after another, and where the last ends."""
    first = np.zeros(len(count) + 1, np.int64)
    first[1:] = count  # Summing narrower numbers would first copy them all.
    return first.cumsum(out=first)


def ranges(first: NDArray[np.integer], count: NDArray[np.integer]) -> Longs:
    """first[0], first[0] + 1, ... for count[0] numbers, then the same for each next entry."""
    numbers: Longs = (first - starts(count)[:-1]).repeat(count)
    numbers += np.arange(len(numbers))
    return numbers


def earlier_flows(source: Ints, destination: Ints) -> Ints:
    """For each flow: how many before it join the same two GPUs."""
    pair = source.astype(np.int64) << 32 | destination
    order, earlier = np.argsort(pair, kind="stable"), np.empty(len(pair), np.int32)
    earlier[order] = np.arange(len(pair)) - np.searchsorted(pair[order], pair[order])
    return earlier


def tails(graph: Graph) -> Ints:
    """The node that each of the graph's links leaves."""
    return np.arange(len(graph.row), dtype=np.int32).repeat(np.diff(graph.first_link))


def reordered(routes: Routes, order: Ints) -> Routes:
    copies = Routes._make(map(np.empty_like, routes))
    copies.first_entry[0] = 0
    copy_routes(routes, order, copies)
    return copies


def joined(parts: Sequence[Table]) -> Table:
    """Routes or streams one after another: any named tuple that starts with `first_entry`."""
    first_entries, *columns = zip(*parts, strict=True)
    before = np.cumsum([0, *(each[-1] for each in first_entries)])
    shifted = [each[:-1] + shift for each, shift in zip(first_entries, before, strict=False)]
    return parts[0]._make([np.concatenate([*shifted, before[-1:]]), *map(np.concatenate, columns)])


def merged_routes(routes: Routes, owner: Longs, owners: int, join: np.ufunc = np.maximum) -> Routes:
    """One route for each owner. By default data crosses a link once however many routes use it,
    which is what switches do when they reduce or multicast."""
    links = int(routes.link.max(initial=0)) + 1
    key = np.repeat(owner, np.diff(routes.first_entry)) * links + routes.link
    distinct, index = np.unique(key, return_inverse=True)
    load, latency = np.zeros(len(distinct)), np.zeros(owners)
    join.at(load, index, routes.load)
    np.maximum.at(latency, owner, routes.latency)
    return Routes(
        offsets(distinct // links, owners), (distinct % links).astype(np.int32), load, latency
    )


def summed_routes(parts: Sequence[Routes]) -> Routes:
    """Route r has the loads of route r of every part."""
    count = len(parts[0].latency)
    return merged_routes(joined(parts), np.tile(np.arange(count), len(parts)), count, np.add)


def nvlink_graph(fabric: Fabric, links: Links, gpus_relay: bool) -> Graph:
    """The links among GPUs and NVSwitches. Its components are the NVLink domains.

    With `gpus_relay`, GPUs forward in those domains where some pair has no other path.
    """
    is_gpu = np.arange(len(fabric.node_kind)) < fabric.gpus
    intra = links.tier[::2] == Tier.INTRA
    graph = _graph(fabric, links, intra, targets=is_gpu, forwards=~is_gpu)
    gaps = np.flatnonzero(graph.hops == UNREACHABLE)
    if not gpus_relay or not len(gaps):
        return graph
    by_row = np.argsort(graph.row[: fabric.gpus], kind="stable")
    gpu_of_gap = by_row[np.searchsorted(graph.row[by_row], gaps, side="right") - 1]
    irregular = np.isin(graph.component, graph.component[gpu_of_gap])
    return _graph(fabric, links, intra, targets=is_gpu, forwards=~is_gpu | irregular)


def network_graph(fabric: Fabric, links: Links, nics: Nics) -> Graph:
    """The links among switches, with routes to every switch that has a NIC."""
    has_nic = np.zeros(len(fabric.node_kind), np.bool_)
    has_nic[links.head[nics.nic]] = True
    among_switches = np.minimum(links.head[::2], links.head[1::2]) >= fabric.gpus
    return _graph(fabric, links, among_switches, has_nic, forwards=np.ones_like(has_nic))


def nics_of_gpus(fabric: Fabric, links: Links, domain: Ints, gpus_relay: bool) -> Nics:
    """With `gpus_relay`, a GPU that has no NIC borrows those of the next in its domain that has."""
    user, nic = _with_ports_of_gateways(fabric, links, domain)
    domain = domain[: fabric.gpus]
    in_order = grouped(domain, fabric.gpus)[1]
    is_last = np.r_[np.diff(domain[in_order]) != 0, True]
    next_in_domain = np.empty_like(in_order)
    next_in_domain[in_order] = np.where(is_last, domain[in_order], np.roll(in_order, -1))
    first_nic = offsets(user, fabric.gpus)
    has_nic = np.diff(first_nic) > 0
    if has_nic.all():
        return Nics(first_nic, nic, ~has_nic, next_in_domain)
    lender = np.arange(fabric.gpus, dtype=np.int32)
    borrows = ~has_nic & np.isin(domain, domain[has_nic]) & gpus_relay
    waiting = np.flatnonzero(borrows)
    while len(waiting):
        lender[waiting] = next_in_domain[lender[waiting]]
        waiting = waiting[~has_nic[lender[waiting]]]
    count = np.diff(first_nic)[lender]
    used = ranges(first_nic[lender], count)
    return Nics(starts(count), nic[used], borrows, next_in_domain)


def _with_ports_of_gateways(fabric: Fabric, links: Links, domain: Ints) -> tuple[Ints, Ints]:
    """Where a server's own switch is cabled to the network, a GPU's link to it serves as a NIC."""
    tail = links.tail
    gateways = domain[tail[links.tier == Tier.UPLINK]]
    if not len(gateways := gateways[gateways < fabric.gpus]):
        return links.nic_user, links.nic
    ports = np.flatnonzero((links.tier == Tier.INTRA) & (tail < fabric.gpus))
    ports = ports[(links.head[ports] >= fabric.gpus) & np.isin(domain[tail[ports]], gateways)]
    ports = ports[~np.isin(tail[ports], links.nic_user)]
    user, nic = np.r_[links.nic_user, tail[ports]], np.r_[links.nic, ports].astype(np.int32)
    order = np.argsort(user, kind="stable")
    return user[order], nic[order]


def _graph(fabric: Fabric, links: Links, chosen: Flags, targets: Flags, forwards: Flags) -> Graph:
    """Of the `chosen` cables."""
    is_chosen = chosen.repeat(2)
    ids = np.arange(len(links.head), dtype=np.int32)[is_chosen]
    tail, head = links.tail[is_chosen], links.head[is_chosen]
    component = components(len(targets), tail[::2], head[::2])
    if (size := table_size(component, targets)) > MAX_HOP_COUNTS:
        raise InputError(
            f"routing this fabric needs {size:,} hop counts, over the limit of {MAX_HOP_COUNTS:,}",
            "Use fewer switches, or smaller NVLink domains",
            fabric.path,
        )
    return build_graph(ids, tail, head, component, targets, forwards)

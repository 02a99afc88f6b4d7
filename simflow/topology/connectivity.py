"""What a fabric's wiring shows: which GPUs can reach which, and its tiers, pods and sites."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.links import Links, Tier
from simflow.topology.naming import Namer

_TIERS_BY_ARRAY = 4
SITE_LINK_LATENCY_RATIO = 10
SPINE_TIER = 2


def components(node_count: int, a: NDArray[np.int32], b: NDArray[np.int32]) -> NDArray[np.int32]:
    """The lowest node of each node's connected component, where a[i] is joined to b[i].

    Every two rounds at least halve the pieces. Importing scipy for this would take longer than
    all the rounds on a million GPUs.
    """
    lowest = np.arange(node_count, dtype=np.int32)
    while len(a):
        np.minimum.at(lowest, np.maximum(a, b), np.minimum(a, b))
        while ((above := lowest.take(lowest)) != lowest).any():
            lowest = above
        a, b = lowest.take(a), lowest.take(b)
        a, b = a[apart := a != b], b[apart]
    return lowest


def nvlink_domains(fabric: Fabric, links: Links) -> NDArray[np.int32]:
    """For each GPU, the lowest GPU that it reaches without a network switch."""
    ends = links.head.reshape(-1, 2)[links.tier[::2] == Tier.INTRA]
    return components(len(fabric.node_kind), ends[:, 0], ends[:, 1])[: fabric.gpus]


def check_connected(fabric: Fabric, links: Links) -> None:
    island = islands(fabric, links)[: fabric.gpus]
    if island.any():
        raise no_route(fabric, links, 0, int(np.argmax(island > 0)))


def no_route(fabric: Fabric, links: Links, one: int, other: int) -> InputError:
    """The error for two GPUs that have no route, with the likeliest cause."""
    low, high = sorted((one, other))
    island = islands(fabric, links)[: fabric.gpus]
    fix, name = "Add the missing links", Namer(fabric)
    for gpu in (low, high):
        if not (fabric.cables.ends == gpu).any():
            return InputError(f"{name.gpu(gpu)} has no links", fix, fabric.path)
    if island[low] != island[high]:
        near, far = (name.gpus(np.flatnonzero(island == island[gpu])) for gpu in (low, high))
        return InputError(f"{far} cannot reach {near}", fix, fabric.path)
    how = "only through another GPU, and GPUs do not forward"
    cause = f"{name.gpu(high)} can reach {name.gpu(low)} {how}"
    for gpu in (low, high):
        if (links.tier == Tier.NIC).any() and gpu not in links.nic_user:
            cause = f"{name.gpu(gpu)} has no NIC, so it cannot reach {name.gpu(low + high - gpu)}"
    return InputError(cause, fix, fabric.path)


def islands(fabric: Fabric, links: Links, through_gpus: bool = True) -> NDArray[np.int32]:
    """Per node: the lowest node that cables join it to."""
    ends = np.concatenate([fabric.cables.ends, links.head.reshape(-1, 2)])
    ends = ends if through_gpus else ends[ends.min(axis=1) >= fabric.gpus]
    return components(len(fabric.node_kind), ends[:, 0], ends[:, 1])


class Regions(NamedTuple):
    """Per node, but for the last. A region is named by its lowest node."""

    tier: NDArray[np.int64]
    network: NDArray[np.int32]
    """The switches that reach each other with no GPU between: a plane, or a rail on its own."""
    pod: NDArray[np.int32]
    """Servers, and the leaves and spines that join them within a site."""
    site: NDArray[np.int32]
    is_site_link: NDArray[np.bool_]
    """Per cable: within a tier, with ten times a NIC link's latency, and between two sites."""


def regions_of(fabric: Fabric, links: Links) -> Regions:
    tier, nodes = switch_tiers(fabric, links), len(fabric.node_kind)
    (a, b), latency_us = fabric.cables.ends.T, fabric.cables.latency_us
    is_nic, is_uplink = links.tier[::2] == Tier.NIC, links.tier[::2] == Tier.UPLINK
    nic_us = np.median(latency_us[is_nic]) if is_nic.any() else np.inf
    is_long = is_uplink & (tier[a] == tier[b]) & (latency_us > nic_us)
    is_long &= latency_us >= SITE_LINK_LATENCY_RATIO * nic_us
    in_pod = ~is_long & (np.maximum(tier[a], tier[b]) <= SPINE_TIER)
    gpu = np.arange(fabric.gpus, dtype=np.int32)
    first_in_server = gpu - gpu % fabric.gpus_per_server
    pod = components(nodes, np.r_[gpu, a[in_pod]], np.r_[first_in_server, b[in_pod]])
    among_pods = ~is_long & ~in_pod
    site = components(nodes, pod[a[among_pods]], pod[b[among_pods]])[pod]
    network = components(nodes, a[is_uplink], b[is_uplink])
    return Regions(tier, network, pod, site, site[a] != site[b])


Zones = dict[str, NDArray[np.int32]]
"""For sites, and then for pods or a dragonfly's groups: the one that each GPU is in."""


def zones_of(fabric: Fabric, links: Links) -> Zones:
    if fabric.switches_per_group:
        group = np.zeros(fabric.gpus, np.int32)
        group[links.nic_user] = groups_of_nodes(fabric)[links.head[links.nic]]
        return {"groups": group}
    regions = regions_of(fabric, links)
    return {"sites": regions.site[: fabric.gpus], "pods": regions.pod[: fabric.gpus]}


def groups_of_nodes(fabric: Fabric) -> NDArray[np.int64]:
    """In a dragonfly; -1 inside servers."""
    is_switch = fabric.node_kind == NodeKind.SWITCH
    return np.where(is_switch, (np.cumsum(is_switch) - 1) // (fabric.switches_per_group or 1), -1)


def switch_tiers(fabric: Fabric, links: Links) -> NDArray[np.int64]:
    """Per node: 0 inside servers, 1 for leaves, 2 for spines; -1 if no server reaches it."""
    tiers = np.where(fabric.node_kind == NodeKind.SWITCH, -1, 0)
    if fabric.names and fabric.names.tiers:
        tiers[tiers < 0] = fabric.names.tiers
        return tiers
    tail, head, low = links.tail, links.head, tiers.astype(np.int8)
    for tier in range(_TIERS_BY_ARRAY):
        is_open = low.take(head) < 0
        tail, head = tail[is_open], head[is_open]
        low[head[low.take(tail) == tier]] = tier + 1
    tiers[:] = low
    # A pass over all links for each tier would take quadratic time on a long chain of switches.
    neighbours: defaultdict[int, list[int]] = defaultdict(list)
    is_open = tiers[head] < 0
    for node, neighbour in zip(tail[is_open].tolist(), head[is_open].tolist(), strict=True):
        neighbours[node].append(neighbour)
    queue = np.flatnonzero(tiers == _TIERS_BY_ARRAY).tolist()
    for node in queue:
        for neighbour in neighbours[node]:
            if tiers[neighbour] < 0:
                tiers[neighbour] = tiers[node] + 1
                queue.append(neighbour)
    return tiers

"""The nodes and cables of servers under tiers of switches, numbered as SimAI numbers them.

Unless ports are filled, each leaf has one cable to each spine of its pod, because SimAI uses only
one of several cables between the same two switches. Cores take several, since with one each four
pods would need 4,096, and so do the spines of a rail on its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.errors import InputError
from simflow.names import Family
from simflow.topology.fabric import MAX_CABLES, MAX_NODES, Cables, NodeKind
from simflow.topology.options import Shape


class CableType(NamedTuple):
    gbps: float
    latency_us: float
    error_rate: float = 0.0


@dataclass(frozen=True)
class Servers:
    count: int
    gpus_each: int
    nics_each: int
    nvswitches_each: int
    intra_cable: CableType
    nic_cable: CableType
    meshed: int = 1
    """Each run of this many GPUs has a cable for every pair."""
    mesh_cable: CableType | None = None
    """Where it is not `intra_cable`."""

    @property
    def gpus(self) -> int:
        return self.count * self.gpus_each

    def cable_count(self, leaf_sets: int) -> int:
        mesh = self.gpus * (self.meshed - 1) // 2
        to_leaves = self.count * max(self.gpus_each, self.nics_each) * leaf_sets
        return mesh + self.gpus * self.nvswitches_each + to_leaves


class Pods(NamedTuple):
    """The third tier. Spine j of every pod spreads its uplinks over core group j % groups."""

    leaves_each: int
    """Of each set. The last pod may have fewer."""
    uplinks_per_spine: int
    cores_per_group: int
    groups: int


class LongLinks(NamedTuple):
    """What joins the top switches of a Clos network to those of its like at each other site."""

    sites: int = 1
    per_pair: int = 0
    cable: CableType = CableType(0, 0)

    @property
    def ports(self) -> int:
        return self.per_pair * (self.sites - 1)


@dataclass(frozen=True, eq=False)
class Network:
    """One Clos network. Each site has one for each plane, and for each rail if they are apart."""

    shape: Shape
    leaf_of_nic: NDArray[np.int64]
    """Its index in a set of leaves, shaped (servers of a site, their NICs on this network)."""
    spines_per_pod: int
    """Two tiers are one pod."""
    uplink_cable: CableType
    switch_ports: int | None = None
    """None where the switches are as large as the wiring needs."""
    extra_uplinks: int = 0
    """Of a leaf, beyond one for each spine."""
    pods: Pods | None = None
    long_links: LongLinks = LongLinks()  # noqa: RUF009

    @property
    def leaves_per_set(self) -> int:
        return int(self.leaf_of_nic.max()) + 1

    @property
    def leaves(self) -> int:
        """Of all planes."""
        return self.leaves_per_set * self.shape.leaf_sets

    @property
    def uplinks_per_leaf(self) -> int:
        return self.spines_per_pod + self.extra_uplinks

    @property
    def pod_count(self) -> int:
        return -(-self.leaves_per_set // self.pods.leaves_each) if self.pods else 1

    @property
    def switches(self) -> int:
        return sum(_counts(self)[0])


def assign_leaves(servers: Servers, family: Family, nics_per_leaf: int) -> NDArray[np.int64]:
    """`Network.leaf_of_nic`. On rails, a leaf takes the same NIC of each of its servers."""
    check_limit(servers.cable_count(leaf_sets=1), MAX_CABLES, "links")
    server, nic = np.indices((servers.count, servers.nics_each), np.int64, sparse=True)
    if family is Family.RAIL:
        return server // nics_per_leaf * servers.nics_each + nic
    return (server * servers.nics_each + nic) // nics_per_leaf


def wire(servers: Servers, network: Network) -> tuple[NDArray[np.int8], Cables]:
    """The kind of each node, and the cables. Ids run: GPUs, NVSwitches, leaves, spines, cores."""
    shape, sites = network.shape, network.long_links.sites
    nvswitches = servers.count * servers.nvswitches_each
    rails = servers.nics_each // network.leaf_of_nic.shape[1]
    copies = sites * shape.planes * rails
    per_tier, switch_cables = _counts(network)
    check_limit(
        servers.cable_count(shape.leaf_sets) + int(copies * switch_cables), MAX_CABLES, "links"
    )
    switches = copies * sum(per_tier)
    check_limit(servers.gpus + nvswitches + switches, MAX_NODES, "nodes")
    ids = np.arange(switches, dtype=np.int32) + servers.gpus + nvswitches
    leaves, spines, cores = np.split(ids, copies * np.cumsum(per_tier[:2]))
    leaves = leaves.reshape(sites, shape.leaf_sets, -1, rails)
    leaves_by_network = np.moveaxis(
        leaves.reshape(sites, shape.planes, shape.sets_per_plane, -1, rails), -1, 2
    ).reshape(copies, shape.sets_per_plane, -1)
    cables = sorted_cables(
        intra_cables(servers),
        *(
            nic_cables(servers, leaf_set[:, network.leaf_of_nic].reshape(servers.count, -1))
            for leaf_set in leaves.swapaxes(0, 1)
        ),
        *_switch_cables(network, leaves_by_network, spines, cores),
    )
    kinds = np.array(list(NodeKind), np.int8)
    return np.repeat(kinds, [servers.gpus, nvswitches, switches]), cables


def _counts(network: Network) -> tuple[list[int], float]:
    """One network's switches by tier, and its cables between switches. A long one counts half."""
    leaves = network.leaves_per_set * network.shape.sets_per_plane
    spines = network.pod_count * network.spines_per_pod
    pods = network.pods or Pods(0, 0, 0, 0)
    uplinks = leaves * network.uplinks_per_leaf + spines * pods.uplinks_per_spine
    cores = pods.groups * pods.cores_per_group
    return [leaves, spines, cores], uplinks + network.long_links.ports / 2


def _switch_cables(
    network: Network, leaves: NDArray[np.int32], spines: NDArray[np.int32], cores: NDArray[np.int32]
) -> Iterator[Cables]:
    """`leaves` is shaped (networks, sets, leaves of a set)."""
    copies, pods, uplink = len(leaves), network.pods, network.uplink_cable
    spines = spines.reshape(copies, network.pod_count, network.spines_per_pod)
    pod = np.arange(leaves.shape[2]) // (pods.leaves_each if pods else leaves.shape[2])
    spine = np.resize(np.arange(network.spines_per_pod), network.uplinks_per_leaf)
    yield cables_between(leaves[..., None], spines[..., spine][:, None, pod], uplink)
    tops = spines if spines.size else leaves
    if pods:
        groups = cores.reshape(copies, 1, pods.groups, pods.cores_per_group)
        group = np.arange(network.spines_per_pod) % pods.groups
        core = np.arange(pods.uplinks_per_spine) % pods.cores_per_group
        yield cables_between(spines[..., None], groups[:, :, group][..., core], uplink)
        tops = groups.swapaxes(2, 3)  # So that a few long links land in different groups.
    if network.long_links.ports:
        yield mesh_cables(tops.reshape(copies, -1), *network.long_links)


def mesh_cables(tops: NDArray[np.int32], places: int, per_pair: int, cable: CableType) -> Cables:
    """Between every two sites or groups. `tops` has a row for each network of each place, whose
    switches take the links in turn, peer after peer."""
    top_of_port = tops[:, np.arange(per_pair * (places - 1)) % tops.shape[1]]
    ends = top_of_port.reshape(places, len(tops) // places, places - 1, per_pair)
    near, far = np.triu_indices(places, 1)
    return cables_between(ends[near, :, far - 1], ends[far, :, near], cable)


def check_limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(
            f"this fabric has at least {count:,} {things}, over the limit of {limit:,}",
            "Use fewer GPUs, NICs or switches",
        )


def intra_cables(servers: Servers) -> Cables:
    gpus, size = np.arange(servers.gpus)[:, None], servers.gpus_each
    low, high = (gpus[:: servers.meshed] + each for each in np.triu_indices(servers.meshed, 1))
    first_nvswitch = servers.gpus + gpus // size * servers.nvswitches_each
    nvswitches = first_nvswitch + np.arange(servers.nvswitches_each)
    parts = (
        cables_between(low, high, servers.mesh_cable or servers.intra_cable),
        cables_between(gpus, nvswitches, servers.intra_cable),
    )
    return Cables.concatenate(parts)


def gpus_of_nic(nic: int, nics: int, gpus: int) -> range:
    """Those that use it, by their index in a server that has this many of each."""
    if nics >= gpus:
        return range(nic * gpus // nics, nic * gpus // nics + 1)
    return range(-(-nic * gpus // nics), -(-(nic + 1) * gpus // nics))


def nic_cables(servers: Servers, leaf_of_nic: NDArray[np.int64]) -> Cables:
    gpus, nics = servers.gpus_each, servers.nics_each
    if nics >= gpus:
        nic = np.arange(nics)
        gpu = nic * gpus // nics
    else:
        gpu = np.arange(gpus)
        nic = gpu * nics // gpus
    first_gpu = np.arange(0, servers.gpus, gpus)[:, None]
    return cables_between(
        first_gpu + gpu, leaf_of_nic[:, nic], servers.nic_cable, np.bincount(nic)[nic]
    )


def cables_between(
    low: ArrayLike, high: ArrayLike, cable: CableType, sharers: ArrayLike = 1
) -> Cables:
    shape = np.broadcast_shapes(*map(np.shape, (low, high, sharers)))
    ends = np.empty((*shape, 2), np.int32)
    ends[..., 0], ends[..., 1] = low, high
    # Views, until the parts are joined.
    gbps, latency_us, error_rate = (
        np.broadcast_to(np.float64(value), shape).reshape(-1)
        for value in (np.divide(cable.gbps, sharers), cable.latency_us, cable.error_rate)
    )
    return Cables(ends.reshape(-1, 2), gbps, latency_us, error_rate)


def sorted_cables(*parts: Cables) -> Cables:
    """All the cables, by their lower end."""
    cables = Cables.concatenate(parts)
    order = np.argsort(cables.ends[:, 0], kind="stable")
    # Most are in order already: those of the switches, which are the last.
    moved = order[: np.flatnonzero(order != np.arange(len(order))).max(initial=-1) + 1]
    for column in (cables.ends, cables.gbps, cables.latency_us, cables.error_rate):
        column[: len(moved)] = column.take(moved, axis=0)
    return cables

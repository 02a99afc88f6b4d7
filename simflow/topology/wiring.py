"""The nodes and cables of servers under leaves and spines, numbered as SimAI numbers them.

Each leaf has one cable to each spine of its plane, because SimAI uses only one of several cables
between the same two switches.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.errors import InputError
from simflow.names import Family
from simflow.topology.fabric import MAX_CABLES, MAX_NODES, Cables, NodeKind
from simflow.topology.shape import Shape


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
    is_mesh: bool
    intra_cable: CableType
    nic_cable: CableType

    @property
    def gpus(self) -> int:
        return self.count * self.gpus_each

    def cable_count(self, leaf_sets: int) -> int:
        mesh = self.gpus * (self.gpus_each - 1) // 2 if self.is_mesh else 0
        to_leaves = self.count * max(self.gpus_each, self.nics_each) * leaf_sets
        return mesh + self.gpus * self.nvswitches_each + to_leaves


@dataclass(frozen=True, eq=False)
class Network:
    shape: Shape
    leaf_of_nic: NDArray[np.int64]
    """Its index in a set of leaves, shaped (servers, NICs per server)."""
    spines_per_plane: int
    uplink_cable: CableType

    @property
    def leaves_per_set(self) -> int:
        return int(self.leaf_of_nic.max()) + 1

    @property
    def leaves(self) -> int:
        return self.leaves_per_set * self.shape.leaf_sets


def assign_leaves(servers: Servers, family: Family, nics_per_leaf: int) -> NDArray[np.int64]:
    """`Network.leaf_of_nic`. On rails, a leaf takes the same NIC of each of its servers."""
    _check_limit(servers.cable_count(leaf_sets=1), MAX_CABLES, "links")
    server, nic = np.indices((servers.count, servers.nics_each), np.int64, sparse=True)
    if family is Family.RAIL:
        return server // nics_per_leaf * servers.nics_each + nic
    return (server * servers.nics_each + nic) // nics_per_leaf


def wire(servers: Servers, network: Network) -> tuple[NDArray[np.int8], Cables]:
    """The kind of each node, and the cables. Ids run: GPUs, NVSwitches, leaves, spines."""
    shape, nvswitches = network.shape, servers.count * servers.nvswitches_each
    switches = network.leaves + network.spines_per_plane * shape.planes
    uplinks = network.leaves * network.spines_per_plane
    _check_limit(servers.cable_count(shape.leaf_sets) + uplinks, MAX_CABLES, "links")
    _check_limit(servers.gpus + nvswitches + switches, MAX_NODES, "nodes")
    leaves, spines = np.split(servers.gpus + nvswitches + np.arange(switches), [network.leaves])
    leaf_sets = leaves.reshape(shape.leaf_sets, -1)
    cables = _joined(
        _intra_cables(servers),
        *(_nic_cables(servers, leaf_set[network.leaf_of_nic]) for leaf_set in leaf_sets),
        _cables(
            leaves.reshape(shape.planes, -1, 1),
            spines.reshape(shape.planes, 1, network.spines_per_plane),
            network.uplink_cable,
        ),
    )
    kinds = np.array(list(NodeKind), np.int8)
    return np.repeat(kinds, [servers.gpus, nvswitches, switches]), cables


def _check_limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InputError(
            f"this fabric has at least {count:,} {things}, over the limit of {limit:,}",
            "Use fewer GPUs, NICs or switches",
        )


def _intra_cables(servers: Servers) -> Cables:
    gpus, size = np.arange(servers.gpus)[:, None], servers.gpus_each
    if servers.is_mesh:
        low, high = np.triu_indices(size, 1)
        return _cables(gpus[::size] + low, gpus[::size] + high, servers.intra_cable)
    first_nvswitch = servers.gpus + gpus // size * servers.nvswitches_each
    return _cables(gpus, first_nvswitch + np.arange(servers.nvswitches_each), servers.intra_cable)


def _nic_cables(servers: Servers, leaf_of_nic: NDArray[np.int64]) -> Cables:
    gpus, nics = servers.gpus_each, servers.nics_each
    if nics >= gpus:
        nic = np.arange(nics)
        gpu = nic * gpus // nics
    else:
        gpu = np.arange(gpus)
        nic = gpu * nics // gpus
    first_gpu = np.arange(0, servers.gpus, gpus)[:, None]
    return _cables(first_gpu + gpu, leaf_of_nic[:, nic], servers.nic_cable, np.bincount(nic)[nic])


def _cables(low: ArrayLike, high: ArrayLike, cable: CableType, sharers: ArrayLike = 1) -> Cables:
    low, high, sharers = (array.ravel() for array in np.broadcast_arrays(low, high, sharers))
    ends = np.stack([low, high], axis=1).astype(np.int32)
    gbps, latency_us, error_rate = (np.full(len(ends), value, np.float64) for value in cable)
    return Cables(ends, gbps / sharers, latency_us, error_rate)


def _joined(*parts: Cables) -> Cables:
    """All the cables, by their lower end."""
    cables = Cables.concatenate(parts)
    order = np.argsort(cables.ends[:, 0], kind="stable")
    return Cables(
        cables.ends[order], cables.gbps[order], cables.latency_us[order], cables.error_rate[order]
    )

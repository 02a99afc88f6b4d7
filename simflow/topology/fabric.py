"""A cluster's GPUs, switches and cables, as arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simflow.hardware.gpus import GpuType
from simflow.names import Intra, NicKind

MAX_GPUS = 1 << 20
MAX_NODES = 1 << 21
MAX_CABLES = 1 << 23


class NodeKind(IntEnum):
    GPU = 0
    NVSWITCH = 1
    SWITCH = 2


@dataclass(frozen=True, eq=False)
class Cables:
    """Full-duplex links, as the lines of a SimAI topology file."""

    ends: NDArray[np.int32]
    """Node ids, shaped (cables, 2)."""
    gbps: NDArray[np.float64]
    latency_us: NDArray[np.float64]
    error_rate: NDArray[np.float64]
    ports: NDArray[np.str_] | None = None
    """Shaped as `ends`: a NIC's name at a GPU, a port's number at a switch, or empty."""

    def take(self, chosen: NDArray[np.integer]) -> "Cables":
        columns = (self.ends, self.gbps, self.latency_us, self.error_rate, self.ports)
        return Cables(*(None if each is None else each[chosen] for each in columns))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.ends)

    @staticmethod
    def concatenate(parts: Sequence["Cables"]) -> "Cables":
        return Cables(
            ends=np.concatenate([part.ends for part in parts]),
            gbps=np.concatenate([part.gbps for part in parts]),
            latency_us=np.concatenate([part.latency_us for part in parts]),
            error_rate=np.concatenate([part.error_rate for part in parts]),
        )


@dataclass(frozen=True)
class Inventory:
    """All that a dump of a network holds, with what was set aside."""

    switches: int
    switch_chassis: int
    switches_with_hosts: int
    hosts: int
    """Those that have a name."""
    adapters: int
    adapters_without_host_name: int
    aggregation_nodes: int
    """These count as no adapters, and their links as no links."""
    fabric_managers: int
    other_hosts: int
    host_links: int
    switch_to_switch_links: int
    links_inside_a_chassis: int
    switch_to_switch_cables: int
    common_speed_gbps: float
    links_below_common_speed: int
    links_above_common_speed: int


@dataclass(frozen=True)
class Names:
    hosts: tuple[str, ...]
    """By server."""
    switches: tuple[str, ...] = ()
    """Of the network's switches, in the order of their ids. Empty if only hosts have names."""
    tiers: tuple[int, ...] = ()
    """Of those switches. The cables alone do not show a leaf whose hosts were set aside."""
    cables_are_assumed: bool = False
    inventory: Inventory | None = None
    lids: Mapping[str, int] = field(default_factory=dict)
    """By `host:nic`."""
    read_with: Mapping[str, Any] | None = None
    """The arguments of `read_topology`, for a file that leaves the servers to them."""


@dataclass(frozen=True)
class PartSizes:
    """What the options of a generated fabric say of its hardware, and its cables do not."""

    switch_ports: int | None
    ports_per_nic: int
    switches_if_filled: int | None = None
    """Set where `--fill-ports` needs fewer."""
    has_planes: bool = False
    """From `--planes`. A fabric that SimAI can make, dual-ToR too, gets no sidecar for its bill."""


@dataclass(frozen=True, eq=False)
class Fabric:
    """A cluster. Get one from `build_fabric` or `read_topology`.

    Of its attributes, `gpus`, `servers`, `gpus_per_server` and `warnings` are public.

    GPUs have the lowest ids, GPU i is in server i // gpus_per_server, and a cable from a GPU to a
    network switch is a NIC. The fields from `nic_kind` on are what a SimAI file cannot hold.
    """

    node_kind: NDArray[np.int8]
    cables: Cables
    gpus_per_server: int
    gpu_type: GpuType
    nic_kind: NicKind
    intra: Intra
    shared_nics_per_server: int | None = None
    """Set where GPUs share NICs. GPU j of a server then uses NIC j * nics // gpus_per_server,
    and its cable has its share of that NIC's speed."""
    nvlink_domain: int | None = None
    """Set where NVLink spans servers. The NVSwitches of each run of this many GPUs act as one."""
    pcie_gbps: float | None = None
    """Set where a GPU's NICs are together faster than its PCIe link, which then limits them."""
    switches_per_group: int | None = None
    """Set for a dragonfly. Each run of this many network switches is a group."""
    parts: PartSizes | None = None
    names: Names | None = None
    path: str | None = None
    """The file that it was read from, for messages."""
    warnings: tuple[str, ...] = ()

    @cached_property
    def gpus(self) -> int:
        return int(np.count_nonzero(self.node_kind == NodeKind.GPU))

    @property
    def servers(self) -> int:
        return -(-self.gpus // self.gpus_per_server)

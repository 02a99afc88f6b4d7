"""A cluster's GPUs, switches and cables, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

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


@dataclass(frozen=True, eq=False)
class Fabric:
    """A cluster. Get one from `build_fabric` or `read_topology`.

    Of its attributes, `gpus`, `servers`, `gpus_per_server` and `warnings` are public.

    Nodes and cables are exactly those of a SimAI file: GPUs have the lowest ids, GPU i is in
    server i // gpus_per_server, and a cable from a GPU to a network switch is a NIC. The fields
    from `nic_kind` on are what that file cannot hold; `simflow.topology.links` applies them.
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
    path: str | None = None
    """The file that it was read from, for messages."""
    warnings: tuple[str, ...] = ()

    @property
    def gpus(self) -> int:
        return int(np.count_nonzero(self.node_kind == NodeKind.GPU))

    @property
    def servers(self) -> int:
        return -(-self.gpus // self.gpus_per_server)

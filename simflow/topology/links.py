"""A fabric's directed links, with shared NICs and NVLink domains applied."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from simflow.hardware.gpus import Architecture
from simflow.names import Intra
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.naming import Namer
from simflow.units import BYTES_PER_US_PER_GBPS


class Tier(IntEnum):
    INTRA = 0
    """Among GPUs and NVSwitches."""
    NIC = 1
    UPLINK = 2
    """From a network switch to another switch."""
    FOLDED = 3
    """A GPU's share of a NIC, counted in the link of the NIC's first GPU."""
    PCIE = 4
    """Between a GPU and its NICs, where that limits them. It has no cable."""


@dataclass(frozen=True, eq=False)
class Links:
    """Cable c is link 2c, from its first end, and link 2c + 1 back."""

    head: NDArray[np.int32]
    """The node that each link leads to. One NVSwitch stands for all those of an NVLink domain."""
    gbps: NDArray[np.float64]
    latency_us: NDArray[np.float64]
    tier: NDArray[np.int8]
    nic_user: NDArray[np.int32]
    """GPU nic_user[i] is attached to the NIC whose link to its switch is nic[i]. Sorted."""
    nic: NDArray[np.int32]
    pcie: NDArray[np.int32] | None = None
    """Per link: the PCIe link that its traffic crosses too, or -1."""

    @cached_property
    def tail(self) -> NDArray[np.int32]:
        return _swapped_in_pairs(self.head)

    @cached_property
    def bytes_per_us(self) -> NDArray[np.float64]:
        return self.gbps * BYTES_PER_US_PER_GBPS

    @cached_property
    def is_intra(self) -> NDArray[np.bool_]:
        return np.equal(self.tier, Tier.INTRA)


def links_of(fabric: Fabric) -> Links:
    ends, gbps = fabric.cables.ends, fabric.cables.gbps.copy()
    low, high = np.minimum(ends[:, 0], ends[:, 1]), np.maximum(ends[:, 0], ends[:, 1])
    is_switch = (fabric.node_kind == NodeKind.SWITCH).take(ends)
    tier = np.full(len(ends), Tier.UPLINK, np.int8)
    tier[low < fabric.gpus] = Tier.NIC
    tier[~(is_switch[:, 0] | is_switch[:, 1])] = Tier.INTRA
    nic_cables = np.flatnonzero(tier == Tier.NIC)
    nic_cables = nic_cables[np.argsort(low[nic_cables], kind="stable")]
    users, switches = low[nic_cables], high[nic_cables]
    if fabric.shared_nics_per_server:
        nic_number = (
            users.astype(np.int64) * fabric.shared_nics_per_server // fabric.gpus_per_server
        )
        port = nic_number * len(fabric.node_kind) + switches
        _, first, nic = np.unique(port, return_index=True, return_inverse=True)
        # Rounded, so that three thirds of a NIC are exactly its speed.
        gbps[nic_cables[first]] = np.bincount(nic, gbps[nic_cables]).round(9)
        tier[nic_cables] = Tier.FOLDED
        nic_cables = nic_cables[first][nic]
        tier[nic_cables] = Tier.NIC
    head = _swapped_in_pairs(ends.ravel())
    if fabric.nvlink_domain:
        head = _domain_switches(fabric, tier, fabric.nvlink_domain)[head]
    return Links(
        head=head,
        gbps=gbps.repeat(2),
        latency_us=fabric.cables.latency_us.repeat(2),
        tier=tier.repeat(2),
        nic_user=users,
        nic=(2 * nic_cables + (ends[nic_cables, 0] >= fabric.gpus)).astype(np.int32),
    )


def _swapped_in_pairs(nodes: NDArray[np.int32]) -> NDArray[np.int32]:
    swapped = np.empty(len(nodes), np.int32)
    swapped[::2], swapped[1::2] = nodes[1::2], nodes[::2]
    return swapped


def with_pcie_links(fabric: Fabric, links: Links) -> Links:
    """With one more pair of links for each GPU whose NICs are faster than its PCIe link."""
    if fabric.pcie_gbps is None:
        return links
    nics = np.unique(links.nic)
    owner = links.tail[nics]
    is_limited = np.bincount(owner, links.gbps[nics])[owner] > fabric.pcie_gbps
    gpus, index = np.unique(owner[is_limited], return_inverse=True)
    pcie, added = np.full(len(links.head) + 2 * len(gpus), -1, np.int32), (0, 2 * len(gpus))
    for back in (0, 1):
        pcie[nics[is_limited] ^ back] = len(links.head) + 2 * index + back
    return replace(
        links,
        head=np.r_[links.head, gpus.repeat(2)],
        gbps=np.pad(links.gbps, added, constant_values=fabric.pcie_gbps),
        latency_us=np.pad(links.latency_us, added),
        tier=np.pad(links.tier, added, constant_values=Tier.PCIE),
        pcie=pcie,
    )


def _domain_switches(fabric: Fabric, tier: NDArray[np.int8], domain_gpus: int) -> NDArray[np.int32]:
    """The node that stands for each node."""
    stand_in = np.arange(len(fabric.node_kind), dtype=np.int32)
    low, high = np.sort(fabric.cables.ends[tier == Tier.INTRA], axis=1).T
    to_switch = (low < fabric.gpus) & (high >= fabric.gpus)
    domain, switch = low[to_switch] // domain_gpus, high[to_switch]
    lowest = np.full(fabric.gpus, len(stand_in), np.int32)
    np.minimum.at(lowest, domain, switch)
    stand_in[switch] = lowest[domain]
    return stand_in


def describe_link(fabric: Fabric, links: Links, link: int) -> str:
    """`NIC link 11-18 (GPU 11 to switch 18, 100Gbps)`, by name or by the file's node ids."""
    speed, name, tier = f"{links.gbps[link]:g}Gbps", Namer(fabric), int(links.tier[link])
    if tier == Tier.PCIE:
        way = "from" if link % 2 else "to"
        return f"the PCIe link of {name.gpu(int(links.head[link]))} ({way} its NICs, {speed})"
    ends = fabric.cables.ends[link // 2]
    inside, hub = "NVLink", "NVSwitch"
    if fabric.intra is Intra.PCIE and ends.max() >= fabric.gpus:
        inside, hub = "PCIe link", "PCIe switch"
    elif fabric.gpu_type.architecture is Architecture.CDNA:
        inside, hub = "xGMI link", "xGMI mesh"
    nouns = (name.gpu, f"{hub} {{}}".format, name.switch)
    tail, head = (
        nouns[fabric.node_kind[end]](end) for end in ends[:: -1 if link % 2 else 1].tolist()
    )
    kind = (inside, "NIC link", "switch link")[tier]
    cable = f"{ends[0]}-{ends[1]}" if fabric.cables.ports is None else name.cable(link // 2)
    return f"{kind} {cable} ({tail} to {head}, {speed})"

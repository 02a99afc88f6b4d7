"""What NCCL's path search finds in a server: how many paths, and its budget for each.

NCCL searches the server's graph. These rules give the same answers on the usual servers, from
their link speeds alone. The budgets choose algorithms and channel counts; they pace nothing.
"""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.plugins import Plugin, plugin_of
from simflow.collectives.ring import MAX_RINGS, ring_counts
from simflow.collectives.tuning import MAX_CHANNELS, Tuning
from simflow.hardware.gpus import Architecture
from simflow.names import Intra
from simflow.topology.faults import rated_gbps

_SPEEDS_GBS = (96, 90, 80, 60, 48, 45, 40, 30, 24, 22, 20, 17.5, 15, 12, 6, 3)
_AMPERE_SPEEDS_GBS = (48, 40, 30, 24, 20, 18, 15, 12, 6, 3)
# What one NVLink carries in a fabric, and what NCCL budgets for it.
_NVLINK_GBS = {Architecture.HOPPER: (20, 20.6), Architecture.BLACKWELL: (40, 40.1)}
_MOST_PATHS = 16
_OTHER_MAKERS = (Architecture.CDNA, Architecture.OTHER)


@dataclass(frozen=True)
class Paths:
    """Speeds are GB/s a path. A "server" is an NVLink domain, as it is to NCCL."""

    architecture: Architecture
    arm_host: bool
    plugin: Plugin
    ranks: int
    servers: int
    ranks_per_server: int
    one_per_server: bool
    """In every group."""
    has_nvlink: bool
    inner_gbs: float
    """What a GPU can send to the others in its server."""
    nvlinks: int
    """Per GPU."""
    nics: int
    """In use in each server."""
    nic_gbs: float
    """The line rate of one NIC."""
    gpu_nic_gbs: float
    """The same for all the NICs that one GPU sends on, or its PCIe link's if that is less."""
    count: int
    ring_gbs: float
    tree_inner_gbs: float
    channels: int
    heads: int
    """GPUs that reduce through the NVSwitch; 0 where it cannot."""
    head_inner_gbs: float
    head_outer_gbs: float

    @property
    def since_hopper(self) -> bool:
        return self.architecture in (Architecture.HOPPER, Architecture.BLACKWELL)

    @property
    def tree_depth(self) -> int:
        return self.servers.bit_length() - 1


def search_paths(communicator: Communicator, tuning: Tuning, as_usual: bool = False) -> Paths:
    """For the fullest server of the most widely spread group.

    `as_usual` is as if no server had lost a NIC, and NVSwitch links had the GPU type's speed.
    """
    router = communicator.router
    architecture = router.fabric.gpu_type.architecture
    since_hopper = architecture in _NVLINK_GBS
    group = int(np.argmax(communicator.segments_in_group))
    first, servers = communicator.first_segment[group], int(communicator.segments_in_group[group])
    segment = int(first + np.argmax(communicator.segment_size[first : first + servers]))
    local = math.ceil(communicator.ranks / servers)
    rings = int(ring_counts(communicator)[group])
    link_gbs, budget_gbs = _NVLINK_GBS.get(architecture, (20, 20))
    wired_gbs = _inner_gbs(communicator, segment)
    if as_usual and servers > 1:
        rings = min(
            max(rings, int(communicator.all_nics.count[first : first + servers].max())),
            max(rings, MAX_RINGS),
        )
    if as_usual and local > 1 and communicator.all_on_nvswitch:
        wired_gbs = router.fabric.gpu_type.nvlink / 8
    # Another maker's mesh has links of its own size, which its library is taken to fill.
    is_other_mesh = architecture in _OTHER_MAKERS and router.fabric.intra is Intra.MESH
    nvlinks = max(1, (math.ceil if is_other_mesh else round)(wired_gbs / link_gbs))
    has_nvlink = router.fabric.intra is not Intra.PCIE or bool(communicator.in_full_mesh.all())
    inner_gbs = nvlinks * budget_gbs if has_nvlink else wired_gbs

    def budget(gbs: float) -> float:
        ladder = _SPEEDS_GBS if since_hopper else _AMPERE_SPEEDS_GBS
        return next((speed for speed in ladder if speed <= gbs), gbs)

    nics = communicator.nics
    own_nics = nics.nic[nics.first[segment] : nics.first[segment + 1]]
    rated = rated_gbps(router.fabric, router.links, own_nics).tolist()
    nic_gbs = median(rated) / 8 if rated else 1.0
    pcie_gbs = (router.fabric.pcie_gbps or math.inf) / 8
    own_gbs = nic_gbs * max(1, math.ceil(len(own_nics) / communicator.segment_size[segment]))
    if servers == 1:
        ring_gbs: float = 45 if link_gbs > 20 else 30 if since_hopper and nvlinks > 12 else 20
        count = min(max(rings if not has_nvlink else 1, int(inner_gbs / ring_gbs)), _MOST_PATHS)
        tree_inner_gbs, heads = ring_gbs, min(local, MAX_RINGS)
        head_inner_gbs = budget(min(inner_gbs / (heads + 1), 80 if nvlinks > 12 else 15))
        head_outer_gbs: float = 90 if link_gbs > 20 else 60 if nvlinks > 12 else 30
    else:
        # The ports of one GPU's NICs count as one NIC.
        heads = min(rings, local)
        outer_gbs = budget(min(nic_gbs * rings / heads, pcie_gbs))
        paths_per_nic = math.ceil(outer_gbs / 48) * (2 if outer_gbs >= 48 and heads <= 4 else 1)
        count = min(heads * paths_per_nic, MAX_RINGS)
        relayed = heads < local
        room_gbs = inner_gbs * (1 if relayed else local / (local - 1)) if local > 1 else math.inf
        ring_gbs = budget(min(outer_gbs * heads, room_gbs) / count)
        tree_inner_gbs = max(ring_gbs, budget(min(2 * ring_gbs, room_gbs / count)))
        head_inner_gbs = budget(min(outer_gbs, inner_gbs / (heads + 1)))
        head_outer_gbs = outer_gbs
    doubles_channels = since_hopper and servers > 1 and ring_gbs > 45 and 2 * count < 16
    per_path = 4 if doubles_channels else 2
    if architecture is Architecture.CDNA:  # A compute unit is narrower than an SM.
        per_path = 4 if router.fabric.gpu_type.sparse_mesh else 8
    elif tuning.sharp and tree_inner_gbs > ring_gbs and local > 1:
        per_path += per_path // 2
    # Every ring gets as many. A dead port leaves them just short, which must not add a round.
    channels = max(math.ceil(per_path * count / rings - 0.25), 1) * rings
    channels = min(channels, MAX_CHANNELS // rings * rings, tuning.max_channels, tuning.max_ctas)
    multicasts = since_hopper and local > 1 and has_nvlink and communicator.all_on_nvswitch
    return Paths(
        architecture=architecture,
        arm_host=router.fabric.gpu_type.arm_host,
        plugin=plugin_of(router.fabric, nic_gbs) if tuning.plugin and servers > 1 else Plugin(),
        ranks=communicator.ranks,
        servers=servers,
        ranks_per_server=local,
        one_per_server=bool(communicator.segment_size.max() == 1),
        has_nvlink=has_nvlink,
        inner_gbs=wired_gbs,
        nvlinks=nvlinks,
        nics=rings if servers > 1 else 0,
        nic_gbs=nic_gbs,
        gpu_nic_gbs=min(own_gbs, pcie_gbs),
        count=count,
        ring_gbs=ring_gbs,
        tree_inner_gbs=tree_inner_gbs,
        channels=max(channels, tuning.min_channels, tuning.min_ctas),
        heads=heads if multicasts else 0,
        head_inner_gbs=head_inner_gbs,
        head_outer_gbs=head_outer_gbs,
    )


def _inner_gbs(communicator: Communicator, segment: int) -> float:
    """What a segment's first GPU can send to the other members, inside the server."""
    graph, links = communicator.router.nvlink, communicator.router.links
    first = communicator.first_member[segment]
    members = communicator.members[first : first + communicator.segment_size[segment]]
    own = graph.link[graph.first_link[members[0]] : graph.first_link[members[0] + 1]]
    peers = links.head[own]
    useful = (peers[:, None] == members).any(axis=1) | graph.forwards[peers]
    if communicator.router.fabric.intra is Intra.PCIE:  # Either the bridge, or PCIe.
        useful &= (peers < communicator.router.fabric.gpus) == communicator.in_full_mesh[segment]
    return float(rated_gbps(communicator.router.fabric, links, own[useful]).sum()) / 8 or 20.0

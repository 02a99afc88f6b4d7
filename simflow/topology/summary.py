"""The figures that describe a fabric."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from simflow.topology.connectivity import check_connected, nvlink_domains
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.irregular import irregularities
from simflow.topology.links import Links, Tier, links_of

_TIERS_BY_ARRAY = 4


class FabricSummary(BaseModel, frozen=True, defer_build=True):
    path: str | None
    gpus: int
    gpu_type: str
    servers: int
    gpus_per_server: int
    intra: str
    nvlink_domain: int
    nvswitches: int
    nics: int
    nic_kind: str
    nic_gbps: list[float]
    """The distinct NIC speeds."""
    switches: int
    """Network switches; NVSwitches are not counted."""
    switches_per_tier: list[int]
    links: int
    tiers: int
    oversubscription: float
    """The worst ratio, over all switches that have uplinks, of bandwidth down to bandwidth up."""
    warnings: list[str]


def summarize(fabric: Fabric) -> FabricSummary:
    """Describe a fabric, after checking that all its GPUs are connected."""
    links = links_of(fabric)
    check_connected(fabric, links)
    tiers = switch_tiers(fabric, links)
    nics = np.unique(links.nic)
    domain = nvlink_domains(fabric, links)
    stated_domain = fabric.nvlink_domain or fabric.gpus_per_server
    return FabricSummary(
        path=fabric.path,
        gpus=fabric.gpus,
        gpu_type=fabric.gpu_type.name,
        servers=fabric.servers,
        gpus_per_server=fabric.gpus_per_server,
        intra=fabric.intra if (links.tier == Tier.INTRA).any() else "none",
        nvlink_domain=max(stated_domain, np.bincount(domain).max()),
        nvswitches=int(np.count_nonzero(fabric.node_kind == NodeKind.NVSWITCH)),
        nics=len(nics),
        nic_kind=fabric.nic_kind,
        nic_gbps=np.unique(links.gbps[nics]).tolist(),
        switches=int(np.count_nonzero(fabric.node_kind == NodeKind.SWITCH)),
        switches_per_tier=np.bincount(tiers[tiers > 0])[1:].tolist(),
        links=len(fabric.cables),
        tiers=tiers.max(),
        oversubscription=_oversubscription(links, tiers),
        warnings=[*fabric.warnings, *irregularities(fabric, links, domain, tiers)],
    )


def switch_tiers(fabric: Fabric, links: Links) -> NDArray[np.int64]:
    """Per node: 0 inside servers, 1 for leaves, 2 for spines; -1 if no server reaches it."""
    tiers = np.where(fabric.node_kind == NodeKind.SWITCH, -1, 0)
    tail, head = links.tail, links.head
    for tier in range(_TIERS_BY_ARRAY):
        is_open = tiers[head] < 0
        tail, head = tail[is_open], head[is_open]
        tiers[head[tiers[tail] == tier]] = tier + 1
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


def _oversubscription(links: Links, tiers: NDArray[np.int64]) -> float:
    tail, gbps = links.tail, np.where(links.tier == Tier.FOLDED, 0, links.gbps)
    rise = tiers[links.head] - tiers[tail]
    up = np.bincount(tail, gbps * (rise > 0), len(tiers))
    down = np.bincount(tail, gbps * (rise < 0), len(tiers))
    has_uplinks = (tiers > 0) & (up > 0)
    return round((down[has_uplinks] / up[has_uplinks]).max(), 9) if has_uplinks.any() else 1.0

"""The figures that describe a fabric."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from simflow.topology.bisection import bisection
from simflow.topology.connectivity import check_connected, nvlink_domains
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.faults import DamagedFabric
from simflow.topology.irregular import irregularities
from simflow.topology.links import Links, Tier, links_of
from simflow.topology.outline import Block, outline_of
from simflow.topology.regions import SPINE_TIER, regions_of

COPPER_REACH_GPUS = 72
"""A rack or two."""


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
    oversubscription_per_tier: list[float]
    pods: int
    """0 below three tiers."""
    networks: int
    """That only GPUs join: planes, and the rails of a rail-only fabric."""
    sites: int
    site_links: int
    site_latency_us: float | None
    """Of the longest link between sites."""
    cables: int
    """Links outside servers. A shared NIC has one."""
    copper_cables: int
    optical_cables: int
    optics: int
    """Transceivers: one at each end of an optical cable."""
    bisection_gbps: float | None
    """The maximum flow from the first half of the servers to the second; None for one server."""
    bisection_fraction: float | None
    """Of the NIC bandwidth of a half."""
    outline: list[Block] = Field(exclude=True, repr=False)
    """For the picture; not public."""
    warnings: list[str]


def summarize(fabric: Fabric) -> FabricSummary:
    """Describe a fabric, after checking that all its GPUs are connected."""
    links = links_of(fabric)
    check_connected(fabric, links)
    regions = regions_of(fabric, links)
    tiers, site_latency_us = regions.tier, fabric.cables.latency_us[regions.is_site_link]
    nics = np.flatnonzero(np.bincount(links.nic))
    cables = len(nics) + int(np.count_nonzero(links.tier[::2] == Tier.UPLINK))
    copper, ratios = _copper_cables(fabric, links, nics), _oversubscription(links, tiers)
    gpu_nic_gbps = np.bincount(links.tail[nics], links.gbps[nics], fabric.gpus).astype(float)
    halves = bisection(fabric, gpu_nic_gbps)
    domain = nvlink_domains(fabric, links)
    stated_domain = fabric.nvlink_domain or fabric.gpus_per_server
    is_working = np.ones(len(fabric.node_kind), np.bool_)
    if isinstance(fabric, DamagedFabric):
        is_working[np.setdiff1d(fabric.healthy.cables.ends, fabric.cables.ends)] = False
    return FabricSummary(
        path=fabric.path,
        gpus=fabric.gpus,
        gpu_type=fabric.gpu_type.name,
        servers=fabric.servers,
        gpus_per_server=fabric.gpus_per_server,
        intra=fabric.intra if (links.tier == Tier.INTRA).any() else "none",
        nvlink_domain=max(stated_domain, np.bincount(domain).max()),
        nvswitches=int(np.count_nonzero((fabric.node_kind == NodeKind.NVSWITCH) & is_working)),
        nics=len(nics),
        nic_kind=fabric.nic_kind,
        nic_gbps=np.unique(links.gbps[nics]).tolist(),
        switches=int(np.count_nonzero((fabric.node_kind == NodeKind.SWITCH) & is_working)),
        switches_per_tier=np.bincount(tiers[tiers > 0])[1:].tolist(),
        links=len(fabric.cables),
        tiers=tiers.max(),
        oversubscription=max(ratios, default=1.0),
        oversubscription_per_tier=ratios,
        pods=len(np.unique(regions.pod[: fabric.gpus])) if tiers.max() > SPINE_TIER else 0,
        networks=len(np.unique(regions.network[tiers > 0])),
        sites=len(np.unique(regions.site[: fabric.gpus])),
        site_links=len(site_latency_us),
        site_latency_us=site_latency_us.max() if len(site_latency_us) else None,
        cables=cables,
        copper_cables=copper,
        optical_cables=cables - copper,
        optics=2 * (cables - copper),
        bisection_gbps=halves.gbps if halves else None,
        bisection_fraction=halves.fraction if halves else None,
        outline=outline_of(fabric, links, regions),
        warnings=[*fabric.warnings, *irregularities(fabric, links, domain, regions)],
    )


def _oversubscription(links: Links, tiers: NDArray[np.int64]) -> list[float]:
    """The worst in each tier but the top one."""
    tail, gbps = links.tail, np.where(links.tier == Tier.FOLDED, 0, links.gbps)
    rise = tiers[links.head] - tiers[tail]
    up = np.bincount(tail, gbps * (rise > 0), len(tiers))
    down = np.bincount(tail, gbps * (rise < 0), len(tiers))
    has_uplinks, worst = (tiers > 0) & (up > 0), np.zeros(max(tiers.max() - 1, 0))
    np.maximum.at(worst, tiers[has_uplinks] - 1, down[has_uplinks] / up[has_uplinks])
    return [round(ratio, 9) for ratio in worst.tolist()]


def _copper_cables(fabric: Fabric, links: Links, nics: NDArray[np.intp]) -> int:
    """Those from NICs to a switch whose servers are few enough to stand within reach of it."""
    switch = links.head[links.nic].astype(np.int64)
    pairs = np.sort(switch * fabric.servers + links.nic_user // fabric.gpus_per_server)
    distinct = pairs[np.diff(pairs, prepend=-1) > 0]
    gpus_served = np.bincount(distinct // fabric.servers) * fabric.gpus_per_server
    return int(np.count_nonzero(gpus_served[links.head[nics]] <= COPPER_REACH_GPUS))

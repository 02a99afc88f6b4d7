"""What describes a fabric: its parts, oversubscription, bisection and outline."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from simflow.hardware.prices import Prices
from simflow.topology.bill import Bill, bill_of, is_copper
from simflow.topology.cabling.audit import MAX_AUDITED_GPUS, Audit, Defect
from simflow.topology.cabling.rails import LeafRow, leaf_rows, rails_of
from simflow.topology.checks import irregularities
from simflow.topology.connectivity import (
    SPINE_TIER,
    Regions,
    check_connected,
    groups_of_nodes,
    nvlink_domains,
    regions_of,
)
from simflow.topology.fabric import Fabric, Inventory, NodeKind
from simflow.topology.faults import DamagedFabric, healthy
from simflow.topology.links import Links, Tier, links_of

MOST_KINDS = 3
LAST_TIER = 4
"""Stands for every tier from it on."""

_Mask = NDArray[np.bool_]
_SOURCE, _SINK = 0, 1
_MOST_CAPACITY = 1 << 29  # SciPy's capacities are int32, and a residual may be twice one.


class Bundle(NamedTuple):
    cables: int
    gbps: float
    """Their sum."""
    is_uniform: bool


class OutlineLayer(NamedTuple):
    """The switches of one tier in a block."""

    tier: int
    switches: int
    networks: int
    most_ports: int
    """In use on one switch."""
    down: Bundle
    across: Bundle
    """Between switches of this layer."""


class OutlineBlock(NamedTuple):
    """A site or a pod."""

    copies: int
    is_alike: bool
    """Whether the figures are those of each copy. If not, they are sums over unlike blocks."""
    servers: int
    gpus: int
    up: Bundle
    """The cables that leave it."""
    layers: list[OutlineLayer]
    """From the top down, without those of `pods`."""
    pods: list["OutlineBlock"]


def outline_of(fabric: Fabric, links: Links, regions: Regions) -> list[OutlineBlock]:
    """The kinds of site. Switches that no server reaches are left out."""
    return list(_Outliner(fabric, links, regions).blocks(regions.tier >= 0, regions.site))


class _Outliner:
    def __init__(self, fabric: Fabric, links: Links, regions: Regions) -> None:
        self._regions, self._tier = regions, regions.tier.clip(max=LAST_TIER)
        counted = np.isin(links.tier[::2], (Tier.NIC, Tier.UPLINK))
        a, b = fabric.cables.ends[counted].T
        is_rising = self._tier[a] <= self._tier[b]
        self._low, self._high = np.where(is_rising, a, b), np.where(is_rising, b, a)
        self._gbps, nodes = links.gbps[::2][counted], len(self._tier)
        self._ports = np.bincount(np.r_[a, b], minlength=nodes)
        self._node_gbps = np.bincount(np.r_[a, b], np.tile(self._gbps, 2), nodes)
        self._is_gpu = np.arange(nodes) < fabric.gpus
        self._is_server = self._is_gpu & (np.arange(nodes) % fabric.gpus_per_server == 0)

    def blocks(self, nodes: _Mask, region: NDArray[np.int32]) -> Iterator[OutlineBlock]:
        """The regions that these nodes form. Those of the rarest kinds are taken together."""
        names, member = np.unique(region[nodes], return_inverse=True)
        traits = [self._is_gpu, self._ports, self._node_gbps]
        traits += [self._tier == tier for tier in range(1, LAST_TIER + 1)]
        table = np.stack([np.bincount(member, trait[nodes]).round(3) for trait in traits], axis=1)
        kind = np.unique(table, axis=0, return_inverse=True)[1].ravel()
        ranked = np.argsort(-np.bincount(kind, table[:, 0]), kind="stable")
        shown = ranked if len(ranked) <= MOST_KINDS else ranked[: MOST_KINDS - 1]
        is_site = region is self._regions.site
        for alike in (names[kind == one] for one in shown):
            yield self._block(nodes & (region == alike[0]), len(alike), True, is_site)
        if len(rest := names[~np.isin(kind, shown)]):
            yield self._block(nodes & np.isin(region, rest), len(rest), False, is_site)

    def _block(self, nodes: _Mask, copies: int, is_alike: bool, is_site: bool) -> OutlineBlock:
        top = int(self._tier[nodes].max())
        has_pods = is_site and top > SPINE_TIER
        pods = self.blocks(nodes & (self._tier <= SPINE_TIER), self._regions.pod)
        tiers = range(top, SPINE_TIER if has_pods else 0, -1)
        return OutlineBlock(
            copies,
            is_alike,
            int(np.count_nonzero(nodes & self._is_server)),
            int(np.count_nonzero(nodes & self._is_gpu)),
            self._bundle(nodes[self._low] != nodes[self._high]),
            [self._layer(nodes & (self._tier == tier), tier) for tier in tiers],
            list(pods) if has_pods else [],
        )

    def _layer(self, switches: _Mask, tier: int) -> OutlineLayer:
        reaches = switches[self._high]
        return OutlineLayer(
            tier,
            int(np.count_nonzero(switches)),
            len(np.unique(self._regions.network[switches])),
            int(self._ports[switches].max()),
            self._bundle(reaches & (self._tier < tier)[self._low]),
            self._bundle(reaches & switches[self._low]),
        )

    def _bundle(self, cables: _Mask) -> Bundle:
        gbps = self._gbps[cables]
        return Bundle(len(gbps), float(gbps.sum()), bool((gbps == gbps[:1]).all()))


class Finding(BaseModel, frozen=True, defer_build=True):
    kind: str
    """A stable name, such as `missing_uplink`."""
    where: str
    summary: str
    cost_gbps: float | None
    """What its repair would add to the traffic of the NICs that it holds back, one way."""
    switches: list[int] = Field(exclude=True, repr=False)
    """For the picture; not public."""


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
    """The worst ratio, over all switches that have uplinks, of bandwidth down to bandwidth up.
    Where there are only leaves, the links between them count as uplinks."""
    oversubscription_per_tier: list[float]
    pods: int
    """0 below three tiers."""
    groups: int = 0
    """Of a dragonfly. Its oversubscription is a group's NICs over its links to other groups."""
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
    """The ends of optical cables. The bill counts modules."""
    bill: Bill | None = None
    """Without faults. None if the file does not list the cables."""
    bisection_gbps: float | None
    """The maximum flow from the first half of the servers to the second; None for one server."""
    bisection_fraction: float | None
    """Of the NIC bandwidth of a half."""
    outline: list[OutlineBlock] = Field(exclude=True, repr=False)
    leaves: list[LeafRow] = Field(default_factory=list, exclude=True, repr=False)
    """Both are for the picture, and not public."""
    findings: list[Finding] = Field(default_factory=list)
    """On the cabling, costliest first."""
    inventory: Inventory | None = None
    """Of a dump."""
    warnings: list[str]


def summary_of(fabric: Fabric, prices: Prices) -> tuple[FabricSummary, list[Defect]]:
    """With no findings yet, but with the defects that they come from."""
    links = links_of(fabric)
    if not (fabric.names and fabric.names.switches):  # A real one's audit says who is cut off.
        check_connected(fabric, links)
    regions = regions_of(fabric, links)
    tiers, site_latency_us = regions.tier, fabric.cables.latency_us[regions.is_site_link]
    nics = np.flatnonzero(np.bincount(links.nic))
    cables = len(nics) + int(np.count_nonzero(links.tier[::2] == Tier.UPLINK))
    inventory = fabric.names.inventory if fabric.names else None
    cables -= inventory.links_inside_a_chassis if inventory else 0
    copper, ratios = int(is_copper(fabric, links, nics).sum()), _oversubscription(links, regions)
    groups = 0
    if fabric.switches_per_group:
        groups, ratios = _groups_and_oversubscription(fabric, links)
    gpu_nic_gbps = np.bincount(links.tail[nics], links.gbps[nics], fabric.gpus).astype(float)
    halves = _bisection(fabric, gpu_nic_gbps)
    domain = nvlink_domains(fabric, links)
    stated_domain = fabric.nvlink_domain or fabric.gpus_per_server
    is_working = np.ones(len(fabric.node_kind), np.bool_)
    if isinstance(fabric, DamagedFabric):
        is_working[np.setdiff1d(fabric.healthy.cables.ends, fabric.cables.ends)] = False
    defects, leaves, unaudited = [], [], []
    is_as_designed = fabric.path is None and not isinstance(fabric, DamagedFabric)
    if fabric.gpus <= MAX_AUDITED_GPUS and not groups:  # The audit and its picture are of trees.
        rails = rails_of(fabric, links)
        defects = [] if is_as_designed else list(Audit(fabric, links, regions, rails).defects())
        leaves = leaf_rows(fabric, links, regions, rails)
    elif fabric.names and fabric.names.switches:
        unaudited.append(f"The cabling is audited only up to {MAX_AUDITED_GPUS:,} GPUs.")
    notes = [*fabric.warnings, *irregularities(fabric, links, domain, regions), *unaudited]
    if fabric.parts and (fewer := fabric.parts.switches_if_filled):
        switches = np.count_nonzero(fabric.node_kind == NodeKind.SWITCH)
        notes.append(
            f"This is wired as SimAI wires it. With --fill-ports, as vendors do, {fewer:,} "
            f"switches would do in place of {switches:,}."
        )
    summary = FabricSummary(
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
        groups=groups,
        networks=len(np.unique(regions.network[tiers > 0])),
        sites=len(np.unique(regions.site[: fabric.gpus])),
        site_links=len(site_latency_us),
        site_latency_us=site_latency_us.max() if len(site_latency_us) else None,
        cables=cables,
        copper_cables=copper,
        optical_cables=cables - copper,
        optics=2 * (cables - copper),
        bill=fabric_bill(fabric, prices, links),
        bisection_gbps=halves.gbps if halves else None,
        bisection_fraction=halves.fraction if halves else None,
        outline=outline_of(fabric, links, regions),
        leaves=leaves,
        inventory=inventory,
        warnings=notes,
    )
    return summary, defects


def fabric_bill(fabric: Fabric, prices: Prices, links: Links | None = None) -> Bill | None:
    """`links` are the fabric's, if they are at hand."""
    if fabric.names and fabric.names.cables_are_assumed:
        return None
    bought = healthy(fabric)
    return bill_of(bought, links if links and bought is fabric else links_of(bought), prices)


def _groups_and_oversubscription(fabric: Fabric, links: Links) -> tuple[int, list[float]]:
    group = groups_of_nodes(fabric)
    tail, head, groups = group[links.tail], group[links.head], int(group.max()) + 1
    down, up = (
        np.bincount(tail[chosen], links.gbps[chosen], groups)
        for chosen in (
            (tail >= 0) & (links.tier == Tier.NIC),
            (tail != head) & (np.minimum(tail, head) >= 0),
        )
    )
    return groups, [round(float((down[up > 0] / up[up > 0]).max()), 9)] if up.any() else []


def _oversubscription(links: Links, regions: Regions) -> list[float]:
    """The worst in each tier but the top one, or among leaves that are joined directly."""
    tiers, tail = regions.tier, links.tail
    gbps, rise = np.where(links.tier == Tier.FOLDED, 0, links.gbps), tiers[links.head] - tiers[tail]
    is_up, count = rise > 0, max(tiers.max() - 1, 0)
    if tiers.max() == 1:
        is_up = links.tier == Tier.UPLINK
        is_up[: 2 * len(regions.is_site_link)] &= ~regions.is_site_link.repeat(2)
        count = int(is_up.any())
    up = np.bincount(tail, gbps * is_up, len(tiers))
    down = np.bincount(tail, gbps * (rise < 0), len(tiers))
    has_uplinks, worst = (tiers > 0) & (up > 0), np.zeros(count)
    np.maximum.at(worst, tiers[has_uplinks] - 1, down[has_uplinks] / up[has_uplinks])
    return [round(ratio, 9) for ratio in worst.tolist()]


class _Bisection(NamedTuple):
    gbps: float
    """One way."""
    fraction: float
    """Of what the weaker half's GPUs can send to the network."""


def _bisection(fabric: Fabric, nic_gbps: NDArray[np.float64]) -> _Bisection | None:
    """Between the first half of the servers and the second, given each GPU's NIC bandwidth.

    An odd server joins the side that gives less. None for a single server.
    """
    if fabric.servers == 1:
        return None
    found = []
    for servers in {fabric.servers // 2, (fabric.servers + 1) // 2}:
        half = servers * fabric.gpus_per_server
        gbps, most = _flow_gbps(fabric, half), min(nic_gbps[:half].sum(), nic_gbps[half:].sum())
        found.append(_Bisection(round(gbps, 6), round(float(gbps / most), 9) if most else 1.0))
    return min(found)


def _flow_gbps(fabric: Fabric, half: int) -> float:
    """From the GPUs below `half` to the others."""
    switches = len(fabric.node_kind) - fabric.gpus
    node = np.r_[np.repeat([_SOURCE, _SINK], [half, fabric.gpus - half]), 2 + np.arange(switches)]
    ends = node.astype(np.int32)[fabric.cables.ends]
    tail, head, gbps = ends.ravel(), ends[:, ::-1].ravel(), fabric.cables.gbps.repeat(2)
    return _minimum_cut_gbps(2 + switches, tail, head, gbps)


def _minimum_cut_gbps(
    nodes: int, tail: NDArray[np.int32], head: NDArray[np.int32], gbps: NDArray[np.float64]
) -> float:
    """SciPy's flows are whole numbers, so they only find the cut, and the true speeds are added."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    graph = csr_array((np.where(tail == head, 0, gbps), (tail, head)), shape=(nodes, nodes))
    whole = (graph * (_MOST_CAPACITY / graph.data.max())).rint().astype(np.int32)
    room = whole - maximum_flow(whole, _SOURCE, _SINK).flow
    room.eliminate_zeros()
    is_reached = np.isin(range(nodes), breadth_first_order(room, _SOURCE)[0])
    return float(gbps[is_reached[tail] & ~is_reached[head]].sum())

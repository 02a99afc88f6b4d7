"""A fabric of any size as a few groups of alike parts, for a picture."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.topology.fabric import Fabric
from simflow.topology.links import Links, Tier
from simflow.topology.regions import SPINE_TIER, Regions

MOST_KINDS = 3
LAST_TIER = 4
"""Stands for every tier from it on."""

_Mask = NDArray[np.bool_]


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

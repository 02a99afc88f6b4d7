"""A fabric with its upper switches merged, which is far quicker to simulate.

Adaptive routing loads the links of an evenly wired tier alike, so they act as one wide link. And
merging more than that only removes limits, which gives a bound on the time.
"""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from simflow.topology.connectivity import SPINE_TIER, regions_of
from simflow.topology.fabric import Cables, Fabric
from simflow.topology.links import links_of


class Merging(IntEnum):
    """What becomes one switch, in each network of each site."""

    ALL = 1
    ABOVE_LEAVES = 2
    BY_TIER = 3
    """The spines of a pod, and the cores."""


def merged(fabric: Fabric, merging: Merging) -> Fabric:
    """Nodes keep their ids, so most switches are left with no cable."""
    regions, nodes = regions_of(fabric, links_of(fabric)), len(fabric.node_kind)
    place = regions.site.astype(np.int64)
    if merging is Merging.BY_TIER:
        place = np.where(regions.tier == SPINE_TIER, nodes + regions.pod, place)
    joined, stand_in = np.flatnonzero(regions.tier >= min(merging, SPINE_TIER)), np.arange(nodes)
    key = (place * nodes + regions.network)[joined]
    _, first, which = np.unique(key, return_index=True, return_inverse=True)
    stand_in[joined] = joined[first][which]
    cables = replace(fabric.cables, ends=stand_in[fabric.cables.ends].astype(np.int32))
    low, high = cables.ends.T.astype(np.int64)
    among = np.flatnonzero((np.minimum(low, high) >= fabric.gpus) & (low != high))
    _, first, which = np.unique((low * nodes + high)[among], return_index=True, return_inverse=True)
    gbps = np.bincount(which, cables.gbps[among]).astype(np.float64)
    wide = replace(cables.take(among[first]), gbps=gbps)
    of_gpus = cables.take(np.flatnonzero(np.minimum(low, high) < fabric.gpus))
    return replace(fabric, cables=Cables.concatenate([of_gpus, wide]))

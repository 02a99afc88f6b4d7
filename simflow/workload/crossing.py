"""Lays one parallel dimension across sites or pods, and says which ones cross."""

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.names import Dimension, Group
from simflow.notes import Note, NoteKind
from simflow.topology.connectivity import SITE_LINK_LATENCY_RATIO
from simflow.workload.groups import ParallelLayout
from simflow.workload.placement import PlacedLayout, gpus_by_replica
from simflow_native.jit import Ints

_GROUPS = {
    "TP": (Group.TP, Group.EXPERT_TP),
    "CP": (Group.CP, Group.CP_HEADS),
    "EP": (Group.EP,),
    "PP": (Group.PP,),
}


def laid_out(layout: ParallelLayout, gpus: Ints, cluster: Cluster) -> PlacedLayout:
    """Each site or pod gets an even part of the dimension. Inside one, ranks keep their order."""
    across = cluster.settings.across
    if across is None or not (zones := _spanned(cluster, gpus)):
        return PlacedLayout(layout, gpus, cluster.router.domain)
    place, size = _places(layout, across)
    zone, by_rank = zones[1][gpus], np.empty_like(gpus)
    part = place.astype(np.int64) * len(np.unique(zone)) // size
    by_rank[np.argsort(part, kind="stable")] = gpus[np.argsort(zone, kind="stable")]
    return PlacedLayout(layout, by_rank, cluster.router.domain)


def crossing_notes(ranks: PlacedLayout, cluster: Cluster) -> list[str]:
    """If a dimension was chosen, or the job may span sites."""
    across, latency_us = cluster.settings.across, cluster.fabric.cables.latency_us
    nic_us = cluster.links.latency_us[cluster.links.nic[:1]]
    if across is None and not (latency_us.max(initial=0) >= SITE_LINK_LATENCY_RATIO * nic_us).any():
        return []
    zones = _spanned(cluster, ranks.gpus)
    if not zones or (across is None and zones[0] != "sites"):
        return ["The job lies in one site and one pod, so --across has no effect."] * bool(across)
    noun, layout, zone = zones[0], ranks.layout, zones[1][ranks.gpus]
    crossing = [
        name
        for name, groups in _GROUPS.items()
        if any(np.ptp(zone[layout.members(group)], axis=1).any() for group in groups)
    ]
    crossing += ["DP"] * bool(np.ptp(gpus_by_replica(layout, zone), axis=1).any())
    text = f"The job spans {len(np.unique(zone)):,} {noun}, and {' and '.join(crossing)} "
    text += f"cross{'' if crossing[1:] else 'es'} between them"
    if across and crossing != [across.name]:
        text += f", since {across.name} alone cannot be divided evenly among them"
    return [Note(f"{text} (--across).", NoteKind.PLACEMENT)]


def _spanned(cluster: Cluster, gpus: Ints) -> tuple[str, Ints] | None:
    """The widest kind of zone of which the job has several, and each GPU's."""
    return next((each for each in cluster.zones.items() if np.ptp(each[1][gpus])), None)


def _places(layout: ParallelLayout, across: Dimension) -> tuple[Ints, int]:
    """Each rank's place in a dimension, and its size."""
    place = np.arange(layout.gpus, dtype=np.int32)
    ranks = gpus_by_replica(layout, place)
    stride, size = {
        Dimension.PP: (ranks[0].size, layout.pp),
        Dimension.DP: (ranks.shape[2], ranks.shape[1]),  # A replica's experts stay together.
        Dimension.CP: (layout.tp, layout.cp),
        Dimension.EP: (layout.size(Group.EXPERT_TP), layout.ep),
    }[across]
    place[ranks.ravel()] = np.arange(layout.gpus) // stride % size
    return place, size

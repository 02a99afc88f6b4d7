"""Which leaf each server's NICs go to, as a table of servers by NICs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.topology.connectivity import Regions
from simflow.topology.fabric import Fabric
from simflow.topology.links import Links, Tier
from simflow.topology.naming import Namer

ABSENT = -1


@dataclass(frozen=True, eq=False)
class Rails:
    """A column is one NIC, or one port, of the usual server."""

    cable: NDArray[np.int64]
    """Shaped (servers, columns). Of a NIC that GPUs share, the first GPU's."""
    leaf: NDArray[np.int64]
    gpu: NDArray[np.int64]
    """Per column: the index in its server of the first GPU that uses it."""


def rails_of(fabric: Fabric, links: Links) -> Rails:
    size, cables = fabric.gpus_per_server, np.flatnonzero(links.tier[::2] == Tier.NIC)
    cables = cables[np.argsort(fabric.cables.ends[cables].min(1), kind="stable")]
    gpus, leaves = np.sort(fabric.cables.ends[cables], axis=1).astype(np.int64).T
    nth = np.arange(len(gpus)) - np.searchsorted(gpus, gpus)
    depth = int(nth.max(initial=0)) + 1
    place = gpus % size * depth + nth
    is_usual = 4 * np.bincount(place, minlength=size * depth) >= fabric.servers
    if fabric.names and fabric.names.switches:  # These were built for a known number of NICs.
        nics = fabric.shared_nics_per_server or size
        is_usual[np.unique(np.arange(size) * nics // size, return_index=True)[1] * depth] = True
    columns, kept = np.flatnonzero(is_usual), is_usual[place]
    cable, leaf = np.full((2, fabric.servers, len(columns)), ABSENT)
    cell = gpus[kept] // size, np.searchsorted(columns, place[kept])
    cable[cell], leaf[cell] = cables[kept], leaves[kept]
    return Rails(cable, leaf, columns // depth)


class Leaf(NamedTuple):
    node: int
    name: str
    rail: int | None
    """None if it serves several."""
    nics: int
    uplinks: int


class LeafRow(NamedTuple):
    """Servers that share leaves."""

    servers: str
    count: int  # type: ignore[assignment]
    leaves: list[Leaf]


def leaf_groups(rails: Rails) -> NDArray[np.int64]:
    """Per server: its group, counted in the order of the servers. One stray cable joins none."""
    group_of_leaf: dict[int, int] = {}
    rows, first, row, counts = np.unique(
        rails.leaf, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    group = np.empty(len(rows), np.int64)
    for index in np.argsort(-counts, kind="stable").tolist():
        leaves = [leaf for leaf in rows[index].tolist() if leaf != ABSENT]
        votes = [group_of_leaf.get(leaf, int(first[index])) for leaf in leaves] or [ABSENT]
        group[index] = max(votes, key=votes.count)
        for leaf in leaves:
            group_of_leaf.setdefault(leaf, int(group[index]))
    return np.unique(group[row.ravel()], return_inverse=True)[1].astype(np.int64)


def leaf_rows(fabric: Fabric, links: Links, regions: Regions, rails: Rails) -> list[LeafRow]:
    """Each leaf is in the row of most of its servers. Leaves with no server make the last row."""
    if not (has_nic := rails.leaf != ABSENT).any():
        return []
    namer, tier, group = Namer(fabric), regions.tier, leaf_groups(rails)
    uplinks = np.bincount(links.tail[links.tier == Tier.UPLINK], minlength=len(tier))
    (server, column), leaf = np.nonzero(has_nic), rails.leaf[has_nic]
    order = np.argsort(leaf, kind="stable")
    nodes, starts = np.unique(leaf[order], return_index=True)
    rows = [
        LeafRow(namer.servers(own), len(own), [])
        for own in (np.flatnonzero(group == each) for each in range(group.max() + 1))
    ]
    for node, own in zip(nodes.tolist(), np.split(order, starts[1:]), strict=True):
        by_rail = np.bincount(column[own])
        is_rail = len(rails.gpu) > 1 and 2 * by_rail.max() > len(own)
        entry = Leaf(
            node,
            namer.switch(node),
            int(by_rail.argmax()) if is_rail else None,
            len(own),
            int(uplinks[node]),
        )
        rows[np.bincount(group[server[own]]).argmax()].leaves.append(entry)
    idle = np.setdiff1d(np.flatnonzero(tier == 1), nodes).tolist()
    rows.append(
        LeafRow(
            "", 0, [Leaf(node, namer.switch(node), None, 0, int(uplinks[node])) for node in idle]
        )
    )
    for row in rows:
        row.leaves.sort(key=lambda leaf: leaf.rail or 0)
    return [row for row in rows if row.leaves]

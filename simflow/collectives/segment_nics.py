"""The NICs by which a group enters and leaves each of its NVLink domains."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from simflow.routing.router import Router
from simflow.routing.routes import ranges
from simflow_native.distances import offsets
from simflow_native.jit import Ints, Longs


@dataclass(frozen=True)
class SegmentNics:
    """A ring or a tree joins those that have the same place in their segments' lists."""

    first: Longs
    count: Longs
    owners: Longs
    """Per segment: how many members have a NIC to themselves or come first on a shared one."""
    nic: Ints
    """One spare entry lets segments with no NIC be indexed like the others."""
    position: Longs
    """Each NIC's member, counted within the segment."""

    def matched(self, router: Router, group_of_segment: Longs) -> Self:
        """So that each place is on one plane throughout a group, although ports are missing.

        In each plane, all segments keep as many as the poorest has. A group is left as it is if
        that would cost it over half of its ports, since most of its hops could then use more.
        """
        planes, plane = np.unique(router.network_of(self.nic[:-1]), return_inverse=True)
        if len(planes) < 2:
            return self
        segment = np.repeat(np.arange(len(self.count)), self.count)
        group = group_of_segment[segment]
        run, in_run = _classes(segment * len(planes) + plane)
        # A share is the ports of one group on one plane.
        shares, share = np.unique(group * len(planes) + plane, return_inverse=True)
        segments_in_group, group_of_share = np.bincount(group_of_segment), shares // len(planes)
        common = np.full(len(shares), len(self.nic))
        np.minimum.at(common, share, in_run[run])
        common *= np.bincount(share, 1 / in_run[run]).round() == segments_in_group[group_of_share]
        starts = np.cumsum(segments_in_group) - segments_in_group
        fewest = np.minimum.reduceat(self.count, starts)
        is_matched = (2 * np.bincount(group_of_share, common, len(starts)) >= fewest.clip(1))[group]

        # Those on rails that all segments have come first, so that rings stay on their rails.
        rail, on_rail = _classes(share * (self.position.max() + 1) + self.position[:-1])
        keys = self.position[:-1], -on_rail[rail], plane
        order = np.lexsort((*(key * is_matched for key in keys), segment))
        place = np.arange(len(order)) - (np.cumsum(in_run) - in_run)[run[order]]
        kept = order[~is_matched[order] | (place < common[share[order]])]
        first = offsets(segment[kept], len(self.count))
        kept = np.append(kept, len(order))
        return replace(
            self,
            first=first,
            count=np.diff(first),
            nic=self.nic[kept],
            position=self.position[kept],
        )


def _classes(keys: Longs) -> tuple[Longs, Longs]:
    """Each key's class of equal ones, and each class's size."""
    return np.unique(keys, return_inverse=True, return_counts=True)[1:]


def nics_of_segments(router: Router, members: Ints, segment_of_member: Longs) -> SegmentNics:
    """The distinct ones: every member's first, then every member's second."""
    nics, segments = router.nics, int(segment_of_member[-1]) + 1
    counts = np.diff(nics.first_nic)[members]
    member = np.repeat(np.arange(len(members)), counts)
    lane = ranges(np.zeros_like(counts), counts)
    nic = nics.nic[nics.first_nic[members[member]] + lane]
    segment = segment_of_member[member]
    # A NIC that several members use goes to the first that is attached to it.
    order = np.lexsort((lane, nics.borrows[members[member]], segment))
    first_uses = np.unique((segment * len(router.links.head) + nic)[order], return_index=True)[1]
    kept = order[np.sort(first_uses)]
    first = offsets(segment[kept], segments)
    return SegmentNics(
        first,
        np.diff(first),
        np.bincount(segment[kept][lane[kept] == 0], minlength=segments),
        np.append(nic[kept], -1).astype(np.int32),
        np.append(member[kept] - offsets(segment_of_member, segments)[segment[kept]], 0),
    )

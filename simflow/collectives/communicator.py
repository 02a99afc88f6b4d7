"""Where the ranks of some groups are, and the NICs by which they leave their NVLink domains."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from simflow.graph.tasks import Members
from simflow.names import Intra
from simflow.routing.router import Router
from simflow.routing.routes import ranges
from simflow_native.distances import offsets
from simflow_native.jit import Flags, Ints, Longs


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
    kept: Longs | slice = slice(None)
    if router.has_shared_nics:
        # A NIC that several members use goes to the first that is attached to it.
        order = np.lexsort((lane, nics.borrows[members[member]], segment))
        uses = (segment * len(router.links.head) + nic)[order]
        kept = order[np.sort(np.unique(uses, return_index=True)[1])]
    elif lane.any():
        kept = np.lexsort((lane, segment))
    first = offsets(segment[kept], segments)
    return SegmentNics(
        first,
        np.diff(first),
        np.bincount(segment[kept][lane[kept] == 0], minlength=segments),
        np.append(nic[kept], -1).astype(np.int32),
        np.append(member[kept] - offsets(segment_of_member, segments)[segment[kept]], 0),
    )


@dataclass(frozen=True, eq=False)
class Communicator:
    """Groups of one size that run the same collective at once.

    A *segment* is the members of one group in one NVLink domain: as a rule, in one server.
    Segments are numbered over all groups, and `members` keeps each one's GPUs together.
    """

    router: Router
    given: Members

    @property
    def by_rank(self) -> Ints:
        return self.given.gpus

    @property
    def parts(self) -> int:
        return self.given.parts

    @property
    def groups(self) -> int:
        return len(self.by_rank)

    @cached_property
    def ranks(self) -> int:
        return int(self.by_rank.shape[1])

    @cached_property
    def members(self) -> Ints:
        domain = self.router.domain[self.by_rank]
        if (domain[:, 1:] >= domain[:, :-1]).all():
            return self.by_rank.ravel()
        key = domain if self.given.one_way else _domain_order(domain)
        return np.take_along_axis(self.by_rank, np.argsort(key, axis=1, kind="stable"), 1).ravel()

    @cached_property
    def first_member(self) -> Longs:
        domain, starts = self.router.domain.take(self.members), np.empty(self.by_rank.size, bool)
        starts[1:] = domain[1:] != domain[:-1]
        starts[:: self.ranks] = True
        return np.flatnonzero(starts)

    @cached_property
    def segment_size(self) -> Longs:
        return np.append(self.first_member[1:], len(self.members)) - self.first_member

    @cached_property
    def segment_of_member(self) -> Longs:
        return np.arange(len(self.first_member)).repeat(self.segment_size)

    @cached_property
    def group_of_segment(self) -> Longs:
        return self.first_member // self.ranks

    @cached_property
    def first_segment(self) -> Longs:
        return offsets(self.group_of_segment, self.groups)

    @cached_property
    def segments_in_group(self) -> Longs:
        return np.diff(self.first_segment)

    @cached_property
    def spans_domains(self) -> bool:
        return bool(self.segments_in_group.max() > 1)

    @property
    def senders(self) -> Ints:
        """Those of `by_rank` that send in a sendrecv: in a one-way pair, only the first."""
        return self.by_rank[:, :1] if self.given.one_way else self.by_rank

    @cached_property
    def servers_spanned(self) -> int:
        """By the most widely spread group."""
        servers = np.sort(self.by_rank // self.router.fabric.gpus_per_server, axis=1)
        return int(np.count_nonzero(np.diff(servers, axis=1), axis=1).max()) + 1

    @cached_property
    def in_full_mesh(self) -> Flags:
        """Per segment: whether its GPUs are each wired to all the others."""
        graph, gpus = self.router.nvlink, self.router.fabric.gpus
        if self._bridge is not None:
            bridge, starts = self._bridge[self.members], self.first_member
            alike = np.minimum.reduceat(bridge, starts) == np.maximum.reduceat(bridge, starts)
            on_one_bridge: Flags = alike & (self.segment_size > 1)
            return on_one_bridge
        first = self.members[self.first_member]
        has_peers = graph.first_link[first + 1] > graph.first_link[first]
        to_gpu = np.append(graph.neighbour, gpus)[graph.first_link[first]] < gpus
        result: Flags = has_peers & to_gpu & ~graph.forwards[first]
        return result

    @cached_property
    def in_partial_mesh(self) -> Flags:
        """Per segment: whether only some of its GPUs are wired to each other."""
        if self._bridge is not None:
            return ~self.in_full_mesh
        return self.router.nvlink.forwards[self.members[self.first_member]]

    @cached_property
    def _bridge(self) -> Longs | None:
        """Per PCIe card: the lowest one on its NVLink bridge. None where there are no bridges."""
        fabric = self.router.fabric
        if fabric.intra is not Intra.PCIE:
            return None
        ends, lowest = np.sort(fabric.cables.ends), np.arange(fabric.gpus)
        low, high = ends[ends[:, 1] < fabric.gpus].T
        np.minimum.at(lowest, high, low)
        return lowest if len(low) else None

    @cached_property
    def all_on_nvswitch(self) -> bool:
        graph, gpus = self.router.nvlink, self.router.fabric.gpus
        direct = (graph.neighbour[: graph.first_link[gpus]] < gpus).any()
        is_switch = self.router.fabric.intra is Intra.SWITCH
        return bool(is_switch and not direct and np.diff(graph.first_link)[self.members].all())

    @cached_property
    def all_nics(self) -> SegmentNics:
        return nics_of_segments(self.router, self.members, self.segment_of_member)

    @cached_property
    def nics(self) -> SegmentNics:
        """Those that rings and trees use."""
        nics = self.router.nics
        counts = np.diff(nics.first_nic)[self.members]
        if (counts != counts[0]).any() or nics.borrows[self.members].any():
            return self.all_nics.matched(self.router, self.group_of_segment)
        return self.all_nics

    def sender_table(self, pxn: bool) -> Ints:
        """table[g, i]: the GPU whose NIC takes g's traffic to GPUs of index i in their server.

        With PXN that is the GPU of the same index in g's own server, so that traffic stays on its
        rail, provided that it is in g's group and NVLink domain. Otherwise it is g.
        """
        fabric = self.router.fabric
        gpu = np.arange(fabric.gpus, dtype=np.int32)[:, None]
        if not pxn or self.given.one_way:
            return gpu.repeat(fabric.gpus_per_server, axis=1)
        segment = np.full(fabric.servers * fabric.gpus_per_server, -1)
        segment[self.members] = self.segment_of_member
        same_index = gpu - gpu % fabric.gpus_per_server + np.arange(fabric.gpus_per_server)
        return np.where(segment[same_index] == segment[gpu], same_index, gpu).astype(np.int32)


def _domain_order(domain: Ints) -> Ints:
    """Per member: a key that orders its group's domains by their first ranks, as NCCL does."""
    own = domain + np.arange(len(domain))[:, None] * (int(domain.max()) + 1)
    _, first, index = np.unique(own.ravel(), return_index=True, return_inverse=True)
    return first[index].reshape(domain.shape).astype(np.int32)

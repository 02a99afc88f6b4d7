"""Patterns that reduce inside each server, then across servers, and send the result back out.

Tree, NVLS, NVLSTree and the two CollNet algorithms are each one way to do the inner part with one
way to do the outer. In each server a stream has a *head*, the GPU beside the NIC that it uses.
Servers form NCCL's double binary tree: one that is interior in one tree is a leaf in the other.
"""

from enum import Enum, auto
from functools import cached_property, partial

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import HopGraph, Pairs, Pattern, Place
from simflow.collectives.ring import segments_of, visit_servers
from simflow.names import Collective
from simflow.routing.router import connect
from simflow.routing.routes import joined, merged_routes, ranges, starts
from simflow_native.connections import ANY_NIC, Connections, Routes
from simflow_native.jit import Ints, Longs


def tree_parents(index: Longs, count: Longs, mirrored: bool) -> tuple[Longs, Longs]:
    """For server `index` of `count`: its parent (-1 for the root), and its height.

    The second tree is the first reversed, or shifted by one where the count is odd.
    """
    is_odd = count % 2 == 1
    label = np.where(is_odd, (index - 1) % count, count - 1 - index) if mirrored else index
    lowest_bit = label & -label
    above = (label - lowest_bit) | (2 * lowest_bit)
    parent = np.where(above < count, above, label - lowest_bit)
    if mirrored:
        parent = np.where(is_odd, (parent + 1) % count, count - 1 - parent)
    return np.where(label == 0, -1, parent), np.where(label == 0, count, lowest_bit)


class Inner(Enum):
    CHAIN = auto()
    """Each GPU adds its data and passes the sum on towards the head."""
    DIRECT = auto()
    """Each GPU sends to the head."""
    SWITCH = auto()
    """The NVSwitch adds and multicasts (NVLS)."""


class Outer(Enum):
    TREE = auto()
    """A binary tree of heads."""
    SHARP = auto()
    """The network's switches add and multicast."""


def lay_out_hierarchy(
    communicator: Communicator,
    collective: Collective,
    inner: Inner,
    outer: Outer,
    streams: int,
    first_mirrored: int,
    balanced: bool = False,
) -> Pattern:
    """`streams` for each group. Those from `first_mirrored` on use the second of the two trees.

    In a `balanced` tree the head leaves one of its children to the next GPU, which eases its work.
    """
    graph, shard = HopGraph(communicator.router, streams), 1 / communicator.ranks
    servers = _Servers(communicator)
    for stream in range(streams):
        lane = _Lane(graph, servers, inner, stream, streams, stream % first_mirrored)
        if outer is Outer.TREE:
            lane.plant_tree(stream >= first_mirrored, balanced)
        else:
            lane.join_heads()
        if collective is not Collective.ALLGATHER or inner is not Inner.SWITCH:
            lane.add_inner(True, shard if collective is Collective.ALLGATHER else 1.0)
        if outer is Outer.TREE:
            lane.add_tree()
        elif communicator.spans_domains:
            lane.add_sharp(collective)
        if collective is not Collective.REDUCESCATTER or inner is not Inner.SWITCH:
            lane.add_inner(False, shard if collective is Collective.REDUCESCATTER else 1.0)
        graph.end_lane()
    return graph.pattern()


class _Servers:
    """What the lanes have in common. Each is per segment, unless it says otherwise."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator, self.segments = communicator, segments_of(communicator)
        self.in_group = communicator.segments_in_group[communicator.group_of_segment]
        self.first_in_group = communicator.first_segment[communicator.group_of_segment]
        self._trees: dict[bool, tuple[Longs, Longs, Longs, Longs]] = {}

    def tree(self, mirrored: bool) -> tuple[Longs, Longs, Longs, Longs]:
        """The roots; all others, from the lowest up; their parents; and each one's neighbours."""
        if mirrored not in self._trees:
            first = self.first_in_group
            parent, height = tree_parents(np.arange(len(first)) - first, self.in_group, mirrored)
            children = np.flatnonzero(parent >= 0)
            children = children[np.argsort(height[children], kind="stable")]
            above = (first + parent)[children]
            neighbours = np.bincount(np.concatenate([children, above]), minlength=len(first))
            self._trees[mirrored] = np.flatnonzero(parent < 0), children, above, neighbours
        return self._trees[mirrored]

    def to_switch(self, head: Ints) -> Routes:
        """From all members to the NVSwitch, and from there to the GPU at the `head`."""
        ports, graph = self._ports, self.communicator.router.nvlink
        count = graph.first_link[head + 1] - graph.first_link[head]
        first_entry = ports.first_entry + starts(count)
        link, load = np.empty(first_entry[-1], np.int32), np.empty(first_entry[-1])
        is_shared, back = np.ones(len(link), np.bool_), ranges(first_entry[:-1], count)
        is_shared[back] = False
        link[is_shared], load[is_shared] = ports.link, ports.load
        link[back] = graph.link[ranges(graph.first_link[head], count)] ^ 1
        load[back] = (1 / count).repeat(count)
        return Routes(first_entry, link, load, ports.latency)

    @cached_property
    def _ports(self) -> Routes:
        communicator = self.communicator
        graph, gpu = communicator.router.nvlink, communicator.members
        count = np.diff(graph.first_link)[gpu]
        link = graph.link[ranges(graph.first_link[gpu], count)]
        first_entry = starts(count)[np.append(communicator.first_member, len(gpu))]
        latency_us = np.maximum.reduceat(
            communicator.router.links.latency_us[link], first_entry[:-1]
        )
        return Routes(first_entry, link, (1 / count).repeat(count), 2 * latency_us)


class _Lane:
    """One stream of every group. Each member has a point on the way up, and one on the way down.

    Where the NVSwitch does the inner part, the heads are the lane's only members.
    """

    def __init__(
        self,
        graph: HopGraph,
        servers: _Servers,
        inner: Inner,
        stream: int,
        streams: int,
        path: int,
    ) -> None:
        communicator, group = servers.communicator, servers.communicator.group_of_segment
        self._graph, self._communicator, self._shared = graph, communicator, servers
        self._inner, self._number, self._servers = inner, stream, servers.in_group
        visits = visit_servers(servers.segments, range(path, path + 1), cross_nic=0)
        self._gpu, self._head = visits.gpu.ravel(), communicator.first_member
        self._nic = visits.nic_in.ravel()[self._head]
        if inner is Inner.SWITCH:
            # Alone in a server, every GPU takes its turn as head.
            turned = self._head + path % communicator.segment_size * (self._servers == 1)
            self._gpu[self._head], self._gpu[turned] = self._gpu[turned], self._gpu[self._head]
            self._to_heads = partial(_pairs_at_switches, self._gpu, self._head)
            self._gpu = self._gpu[self._head]
            self._head = self._segment = np.arange(len(group))
            self._to_switch = servers.to_switch(self._gpu)
        else:
            self._segment = communicator.segment_of_member
        self._stream = group * streams + stream
        self._up = np.arange(len(self._gpu))
        self._down = self._up + len(self._gpu)
        self._turn_at(self._head[self._servers == 1])
        self._children = np.empty(0, np.int64)
        self._parent = np.empty(0, np.int64)
        # Under NVLS a channel's message is a chunk for every head, of which a head forwards one.
        self._work = np.full(len(self._gpu), 1 / streams if inner is Inner.SWITCH else 1.0)
        self._switch_work = np.ones(len(self._head))
        if inner is Inner.DIRECT:  # A channel's block both scatters and gathers.
            self._work *= 2
        if inner is Inner.CHAIN:
            follows = np.diff(self._segment, prepend=-1) == 0
            self._work = follows + np.r_[follows[1:], False].astype(np.float64)

    def _turn_at(self, members: Longs) -> None:
        self._down[members] = self._up[members]

    def plant_tree(self, mirrored: bool, balanced: bool) -> None:
        roots, self._children, self._parent, links = self._shared.tree(mirrored)
        self._turn_at(self._head[roots])
        self._switch_work = 1 + links / self._communicator.segment_size
        if self._inner is Inner.CHAIN:
            self._work[self._head] += np.minimum(links, 2) if balanced else links

    def join_heads(self) -> None:
        """Let all the heads of a group meet at the points of its first."""
        first = self._head[self._shared.first_in_group]
        self._up[self._head], self._down[self._head] = self._up[first], self._down[first]
        self._work[self._head] += (self._servers > 1) * (self._inner is Inner.CHAIN)

    def add_tree(self) -> None:
        for order, upward in ((slice(None), True), (slice(None, None, -1), False)):
            ends = (self._children[order], self._parent[order])
            source, destination = ends if upward else ends[::-1]
            self._add_hops(
                self._head[source], self._head[destination], upward, 1.0, (source, destination)
            )

    def add_inner(self, upward: bool, load: float) -> None:
        if self._inner is Inner.SWITCH:
            self._add_switch_hops(upward)
            return
        members = np.delete(np.arange(len(self._gpu)), self._head)
        nearer = members - 1 if self._inner is Inner.CHAIN else self._head[self._segment[members]]
        if upward:
            self._add_hops(members[::-1], nearer[::-1], True, load)
        else:
            self._add_hops(nearer, members, False, load)

    def _add_hops(
        self,
        source: Longs,
        destination: Longs,
        upward: bool,
        load: float,
        segments: tuple[Longs, Longs] | None = None,
    ) -> None:
        point = self._up if upward else self._down
        work = np.maximum(self._work[source], self._work[destination]) * load
        place = Place(self._stream[self._segment[source]], point[source], point[destination], work)
        self._graph.connect(place, self._connect(source, destination, load, segments))

    def _connect(
        self,
        source: Longs,
        destination: Longs,
        load: float,
        segments: tuple[Longs, Longs] | None,
    ) -> Connections:
        nics: tuple[Ints | int, Ints | int] = ANY_NIC, ANY_NIC
        if segments is not None:
            near, far = self._nic[segments[0]], self._nic[segments[1]]
            no_nic = (near == ANY_NIC) | (far == ANY_NIC)
            near[no_nic] = far[no_nic] = ANY_NIC
            nics = near, far
        return connect(self._gpu[source], self._gpu[destination], *nics, self._number, load)

    def _add_switch_hops(self, upward: bool) -> None:
        """One hop a server. The head's own data goes through the switch like the others'."""
        routes, spare = self._to_switch, 2 * len(self._gpu) + upward
        points = (spare, self._up) if upward else (self._down, spare)
        self._graph.add(
            Place(self._stream, points[0], points[1], self._switch_work),
            routes if upward else routes._replace(link=routes.link ^ 1),
            False,
            partial(self._to_heads, upward),
        )

    def add_sharp(self, collective: Collective) -> None:
        """One hop a group: up a tree of switches from every head, and back down it."""
        communicator, router = self._communicator, self._communicator.router
        segments = np.flatnonzero(self._servers > 1)
        group = communicator.group_of_segment[segments]
        root = communicator.first_segment[group]
        # The routes of all other heads to the first one span the tree.
        others, roots = segments[segments != root], root[segments != root]
        to_root = self._connect(self._head[others], self._head[roots], 1.0, (others, roots))
        up = router.route(to_root)
        groups, owner = np.unique(communicator.group_of_segment[others], return_inverse=True)
        both_ways = joined([up, up._replace(link=up.link ^ 1)])
        routes = merged_routes(both_ways, np.r_[owner, owner], len(groups))
        if collective is not Collective.ALLREDUCE:
            # A server has only its own shards to give to an allgather, or to get from a scatter.
            sent = router.links.head[routes.link ^ (collective is Collective.ALLGATHER)]
            servers = communicator.segments_in_group[groups].repeat(np.diff(routes.first_entry))
            routes.load[:] /= np.where(sent < router.fabric.gpus, servers, 1)
        first = self._head[communicator.first_segment[groups]]
        ends = (
            np.r_[to_root.source, to_root.destination],
            np.r_[to_root.destination, to_root.source],
        )
        place = Place(
            self._stream[self._segment[first]],
            self._up[first],
            self._down[first],
            self._work[first],
        )
        self._graph.add(place, routes, True, partial(Pairs, *ends, np.ones(2 * len(others))))


def _pairs_at_switches(gpu: Ints, head: Longs, upward: bool) -> Pairs:
    """Between the GPU at each `head` and those that follow it."""
    ends = np.delete(gpu, head), gpu[head].repeat(np.diff(head, append=len(gpu)) - 1)
    return Pairs(*(ends if upward else ends[::-1]), np.ones(len(ends[0])))

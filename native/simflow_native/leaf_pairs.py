"""What an all-to-all puts on the links among switches, summed by pairs of leaves.

The paths are those of `paths`. Here all traffic to one leaf moves together, so loads are kept by
arc, where those of a switch lie side by side.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow_native.connections import connection_key
from simflow_native.distances import Graph
from simflow_native.jit import Floats, Ints, Longs, Records, inlined, kernel, records, widened
from simflow_native.paths import mix, pick

SENDERS = np.dtype([("first", "i8"), ("end", "i8"), ("leaf", "i8"), ("latency", "f8")])
"""The sources of a block that are under one leaf, and the longest of their latencies."""
RECEIVERS = np.dtype(
    [
        ("first", "i8"),
        ("end", "i8"),
        ("leaf", "i8"),
        ("latency", "f8"),
        ("group", "i8"),
        ("lane", "i8"),
        ("load", "f8"),  # of one pair
        ("first_senders", "i8"),
        ("end_senders", "i8"),
    ]
)
"""The same for its destinations, with what they know of their block."""
ENTRY = np.dtype([("group", "i4"), ("link", "i4"), ("load", "f8")])

_SWITCH = np.dtype(
    [
        ("poured", "f8"),  # load waiting here to be spread
        ("delay", "f8"),  # the longest latency that this load has met
        ("first_arc", "u4"),
        ("choices", "u4"),
        ("listed_for", "i8"),  # the target of `choices`; _UNUSED if its arcs have no load
    ]
)
_UNUSED = -1
_WALKS_AT_ONCE = 512
STEPS_PER_CALL = 1 << 24  # Python gets control back this often, for progress and Ctrl-C.

# Unsigned, since numba tests every signed index for being negative.
Indices = NDArray[np.uint32]


class PairBlocks(NamedTuple):
    """In a block, every source sends to every destination that is in another NVLink domain."""

    sources: Records
    destinations: Records
    senders: Records
    receivers: Records
    """In order of group and leaf."""
    senders_by_domain: Ints
    """Per source, in order of block and NVLink domain: which of `senders` it is in."""
    neighbours: Longs
    """Per destination: the range of `senders_by_domain` that has its own block and domain."""


class Arcs(NamedTuple):
    """The graph's links, in its order."""

    neighbour: Indices
    column: Indices
    """The neighbour's."""
    latency: Floats


class Hashing(NamedTuple):
    seed: np.uint64
    paths: int
    """Of each pair. With none, load is spread evenly over each switch's next hops."""
    wanted: NDArray[np.uint64]
    """Per node, a mask as a source and one as a target. Only leaves that share a bit are hashed."""


class Room(NamedTuple):
    switches: Records
    load: Floats
    """Per arc."""
    next_hop: Indices
    """A switch's first `choices` arcs have here the indices of its arcs towards the target."""
    used: Longs
    """A count, then that many switches whose arcs may have a load."""
    wet: Longs
    """The same for those that have poured load."""
    local: Longs
    """Per leaf, all zero: room to count the pairs that share an NVLink domain."""
    key: NDArray[np.uint64]
    """Per walk, as are the next five."""
    lead: Floats
    draw: NDArray[np.uint64]
    node: Indices
    arc: Indices
    latency: Floats
    longest: Floats
    """Per group: the longest latency so far."""
    entries: Records
    """The loads of finished groups."""


def arcs_of(graph: Graph, latency: Floats) -> Arcs:
    """Link l takes latency[l]."""
    column = graph.column[graph.neighbour]
    return Arcs(graph.neighbour.astype(np.uint32), column.astype(np.uint32), latency[graph.link])


def new_room(graph: Graph, receivers: Records, groups: int) -> Room:
    nodes, arcs = len(graph.row), len(graph.link)
    walks = _WALKS_AT_ONCE + int((receivers["end"] - receivers["first"]).max())
    return Room(
        records(_SWITCH, nodes, first_arc=graph.first_link[:-1], listed_for=_UNUSED),
        np.zeros(arcs),
        np.empty(arcs, np.uint32),
        np.zeros(nodes + 1, np.int64),
        np.zeros(nodes + 1, np.int64),
        np.zeros(nodes, np.int64),
        np.empty(walks, np.uint64),
        np.empty(walks),
        np.empty(walks, np.uint64),
        np.empty(walks, np.uint32),
        np.empty(walks, np.uint32),
        np.empty(walks),
        np.zeros(groups),
        np.empty(2 * arcs, ENTRY),
    )


@kernel
def route_leaf_pairs(
    graph: Graph, arcs: Arcs, hashing: Hashing, blocks: PairBlocks, room: Room, done: int
) -> tuple[int, int]:
    """Work through the receivers from number `done`, for a while.

    Returns how many are done, and how many of `room.entries` this call has filled.
    """
    receivers, steps, filled = blocks.receivers, 0, 0
    while done < len(receivers):
        to = receivers[done]
        group, target, latency = to["group"], to["leaf"], 0.0
        if hashing.paths:
            for index in range(to["first_senders"], to["end_senders"]):
                senders = blocks.senders[index]
                if hashing.wanted[senders["leaf"], 0] & hashing.wanted[target, 1]:
                    walked = _hash_pairs(graph, arcs, blocks, hashing, room, senders, to)
                    latency = max(latency, walked)
                    steps += (senders["end"] - senders["first"]) * (to["end"] - to["first"])
        else:
            pour_pairs(blocks, room, to)
        done += 1
        ends_group = done == len(receivers) or receivers[done]["group"] != group
        ends_leaf = ends_group or receivers[done]["leaf"] != target
        if ends_leaf and room.wet[0]:
            steps += 16 * room.used[0]
            latency = _spread(graph, arcs, room, target)
        room.longest[group] = max(room.longest[group], latency)
        if ends_group:
            filled = _store(graph, room, group, filled)
        if steps > STEPS_PER_CALL or filled > len(room.load):
            break
    return done, filled


@inlined
def _hops(graph: Graph, node: int, leaf: int) -> int:
    return 0 if node == leaf else widened(graph.hops[graph.row[leaf] + graph.column[node]])


@inlined
def _hash_pairs(
    graph: Graph,
    arcs: Arcs,
    blocks: PairBlocks,
    hashing: Hashing,
    room: Room,
    senders: Any,
    to: Any,
) -> float:
    """Load the paths of all pairs between two leaves. Returns the longest latency."""
    start, target, lane, share = senders["leaf"], to["leaf"], to["lane"], to["load"] / hashing.paths
    destinations, longest, count = blocks.destinations[to["first"] : to["end"]], 0.0, 0
    for index in range(senders["first"], senders["end"]):
        source = blocks.sources[index]
        gpu, domain, lead = widened(source["gpu"]), source["domain"], source["latency"]
        for each in destinations:
            if each["domain"] != domain:
                room.key[count] = connection_key(hashing.seed, gpu, widened(each["gpu"]), lane)
                room.lead[count] = lead + each["latency"]
                count += 1
        if count < _WALKS_AT_ONCE and index + 1 < senders["end"]:
            continue
        for path in range(hashing.paths):
            for walk in range(count):
                room.node[walk], room.latency[walk] = start, room.lead[walk]
            for _ in range(_hops(graph, start, target)):
                # In short loops the hashes are vectorised, and no lookup waits for a store.
                for walk in range(count):
                    room.draw[walk] = mix(room.key[walk], (path << 32) + widened(room.node[walk]))
                for walk in range(count):
                    switch = room.switches[room.node[walk]]
                    if switch["listed_for"] != target:
                        _list_next_hops(graph, arcs, room, widened(room.node[walk]), target)
                    choice = pick(room.draw[walk], widened(switch["choices"]))
                    arc = room.next_hop[np.uint64(switch["first_arc"] + choice)]
                    room.arc[walk] = arc
                for walk in range(count):
                    arc = room.arc[walk]
                    room.load[arc] += share
                    room.latency[walk] += arcs.latency[arc]
                    room.node[walk] = arcs.neighbour[arc]
            for walk in range(count):
                if room.latency[walk] > longest:
                    longest = room.latency[walk]
        count = 0
    return longest


@inlined
def pour_pairs(blocks: PairBlocks, room: Room, to: Any) -> None:
    """Put the load of all pairs that end at some receivers at their sources' leaves."""
    count_local(blocks, room, to)
    for index in range(to["first_senders"], to["end_senders"]):
        senders = blocks.senders[index]
        leaf, latency = senders["leaf"], senders["latency"] + to["latency"]
        pairs = (senders["end"] - senders["first"]) * (to["end"] - to["first"]) - room.local[leaf]
        if room.local[leaf]:
            room.local[leaf], latency = 0, _longest_ends(blocks, senders, to)
        if pairs:
            _pour(room, leaf, pairs * to["load"], latency)


@inlined
def count_local(blocks: PairBlocks, room: Room, to: Any) -> None:
    """Set `room.local` for the pairs that end at some receivers."""
    for destination in range(to["first"], to["end"]):
        for index in range(blocks.neighbours[destination, 0], blocks.neighbours[destination, 1]):
            room.local[blocks.senders[blocks.senders_by_domain[index]]["leaf"]] += 1


@inlined
def _longest_ends(blocks: PairBlocks, senders: Any, to: Any) -> float:
    """The longest latency outside the switches, over the pairs that cross the network."""
    longest = 0.0
    for source in blocks.sources[senders["first"] : senders["end"]]:
        if source["latency"] + to["latency"] > longest:
            for each in blocks.destinations[to["first"] : to["end"]]:
                if each["domain"] != source["domain"]:
                    longest = max(longest, source["latency"] + each["latency"])
    return longest


@inlined
def _pour(room: Room, node: int, load: float, delay: float) -> None:
    switch = room.switches[np.uint64(node)]
    if switch["poured"] == 0:
        room.wet[0] += 1
        room.wet[room.wet[0]] = node
        switch["delay"] = delay
    switch["poured"] += load
    if delay > switch["delay"]:
        switch["delay"] = delay


@inlined
def _spread(graph: Graph, arcs: Arcs, room: Room, target: int) -> float:
    """Move all poured load to `target`. Returns the longest latency."""
    wet, farthest = room.wet, 0
    for index in range(1, wet[0] + 1):
        farthest = max(farthest, _hops(graph, wet[index], target))
    for distance in range(farthest, 0, -1):
        for index in range(1, wet[0] + 1):
            if _hops(graph, wet[index], target) == distance:
                _list_next_hops(graph, arcs, room, wet[index], target)
                switch = room.switches[wet[index]]
                first, choices = widened(switch["first_arc"]), widened(switch["choices"])
                load, delay = switch["poured"] * (1 / choices), switch["delay"]
                for arc in room.next_hop[first : first + choices]:
                    room.load[arc] += load
                    _pour(room, widened(arcs.neighbour[arc]), load, delay + arcs.latency[arc])
    for index in range(1, wet[0] + 1):
        room.switches[wet[index]]["poured"] = 0
    wet[0] = 0
    return float(room.switches[target]["delay"])


@inlined
def _list_next_hops(graph: Graph, arcs: Arcs, room: Room, node: int, target: int) -> None:
    switch, hops = room.switches[node], graph.hops[graph.row[target] :]
    if switch["listed_for"] == _UNUSED:
        room.used[0] += 1
        room.used[room.used[0]] = node
    first, nearer = graph.first_link[node], _hops(graph, node, target) - 1
    place = first
    for arc in range(first, graph.first_link[node + 1]):
        # The target may share its counts with its twins, and then its own is not 0.
        if (
            hops[arcs.column[np.uint64(arc)]] == nearer
            if nearer
            else graph.neighbour[arc] == target
        ):
            room.next_hop[np.uint64(place)] = arc
            place += 1
    switch["listed_for"], switch["choices"] = target, place - first


@inlined
def _store(graph: Graph, room: Room, group: int, filled: int) -> int:
    for node in room.used[1 : room.used[0] + 1]:
        room.switches[node]["listed_for"] = _UNUSED
        for arc in range(graph.first_link[node], graph.first_link[node + 1]):
            if room.load[arc]:
                entry = room.entries[filled]
                entry["group"], entry["link"], entry["load"] = (
                    group,
                    graph.link[arc],
                    room.load[arc],
                )
                room.load[arc] = 0
                filled += 1
    room.used[0] = 0
    return filled

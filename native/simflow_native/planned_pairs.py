"""An all-to-all's loads among switches under static and balanced routing, and on a dragonfly.

As in `leaf_pairs`, all traffic to one leaf moves together. These kernels stand apart so that only
a run with such routing compiles them.
"""

from typing import Any, NamedTuple

import numpy as np

from simflow_native.balancing import Balance, spread_by_capacity
from simflow_native.dragonfly import Dragonfly, cross
from simflow_native.jit import Flags, Records, inlined, kernel, widened
from simflow_native.leaf_pairs import STEPS_PER_CALL, PairBlocks, Room, count_local, pour_pairs
from simflow_native.paths import LinkLoads, Walker, add_load, hops_between, pour
from simflow_native.static_routes import StaticRoutes, arc_for, ports_towards

_WAITING = np.dtype([("load", "f8"), ("delay", "f8")])


class Waiting(NamedTuple):
    """Load on its way to one leaf. Static routes keep that for each of its NICs apart."""

    by_nic: Records
    """Shaped (nodes, the most NICs of a leaf)."""
    is_wet: Flags
    """Per node: it is listed in `Room.wet`."""


def new_waiting(static: StaticRoutes) -> Waiting:
    nodes, width = len(static.switches), static.switches["nics"].max()
    return Waiting(np.zeros((nodes, width), _WAITING), np.zeros(nodes, np.bool_))


@kernel
def route_static_pairs(
    static: StaticRoutes,
    waiting: Waiting,
    loads: LinkLoads,
    blocks: PairBlocks,
    room: Room,
    done: int,
) -> tuple[int, int]:
    """Returns what `route_leaf_pairs` does."""
    receivers, steps, filled = blocks.receivers, 0, 0
    while done < len(receivers) and steps <= STEPS_PER_CALL and filled <= len(room.load):
        to, latency = receivers[done], 0.0
        _pour_by_nic(static, waiting, blocks, room, to)
        done += 1
        if _ends_leaf(receivers, done):
            steps += 16 * room.wet[0]
            latency = _forward(static, waiting, loads, room, to["leaf"])
        filled = _record(receivers, done, latency, loads, room, filled)
    return done, filled


@kernel
def route_balanced_pairs(
    balance: Balance, loads: LinkLoads, blocks: PairBlocks, room: Room, done: int
) -> tuple[int, int]:
    """Returns what `route_leaf_pairs` does."""
    receivers, steps, filled = blocks.receivers, 0, 0
    while done < len(receivers) and steps <= STEPS_PER_CALL and filled <= len(room.load):
        to, latency = receivers[done], 0.0
        pour_pairs(blocks, room, to)
        done += 1
        if _ends_leaf(receivers, done):
            steps += 16 * room.wet[0]
            for index in range(1, room.wet[0] + 1):
                switch = room.switches[room.wet[index]]
                pour(balance.walker, room.wet[index], switch["poured"], switch["delay"])
                switch["poured"] = 0
            room.wet[0] = 0
            latency = spread_by_capacity(balance, loads, to["leaf"])
        filled = _record(receivers, done, latency, loads, room, filled)
    return done, filled


@kernel
def route_dragonfly_pairs(
    fly: Dragonfly, walker: Walker, loads: LinkLoads, blocks: PairBlocks, room: Room, done: int
) -> tuple[int, int]:
    """Returns what `route_leaf_pairs` does."""
    receivers, steps, filled = blocks.receivers, 0, 0
    while done < len(receivers) and steps <= STEPS_PER_CALL and filled <= len(room.load):
        to, latency = receivers[done], 0.0
        pour_pairs(blocks, room, to)
        done += 1
        if _ends_leaf(receivers, done):
            steps += 64 * room.wet[0]
            for index in range(1, room.wet[0] + 1):
                first, last = room.wet[index], to["leaf"]
                switch = room.switches[first]
                delay = cross(fly, walker, loads, first, last, first + last, switch["poured"])
                latency, switch["poured"] = max(latency, switch["delay"] + delay), 0
            room.wet[0] = 0
        filled = _record(receivers, done, latency, loads, room, filled)
    return done, filled


@inlined
def _ends_group(receivers: Records, done: int) -> bool:
    return bool(done == len(receivers) or receivers[done]["group"] != receivers[done - 1]["group"])


@inlined
def _ends_leaf(receivers: Records, done: int) -> bool:
    return _ends_group(receivers, done) or receivers[done]["leaf"] != receivers[done - 1]["leaf"]


@inlined
def _record(
    receivers: Records, done: int, latency: float, loads: LinkLoads, room: Room, filled: int
) -> int:
    """Keep a group's longest latency, and its loads once it is done. Returns the new `filled`."""
    group = receivers[done - 1]["group"]
    room.longest[group] = max(room.longest[group], latency)
    if _ends_group(receivers, done):
        for index in range(1, loads.loaded[0] + 1):
            link, entry = loads.loaded[index], room.entries[filled]
            entry["group"], entry["link"], entry["load"] = group, link, loads.links[link]["load"]
            loads.links[link]["load"] = 0
            filled += 1
        loads.loaded[0] = 0
    return filled


@inlined
def _pour_by_nic(
    static: StaticRoutes, waiting: Waiting, blocks: PairBlocks, room: Room, to: Any
) -> None:
    """Put the load of all pairs that end at some receivers at their sources' leaves."""
    count_local(blocks, room, to)
    first_address = static.switches[to["leaf"]]["first_address"]
    destinations = blocks.destinations[to["first"] : to["end"]]
    for index in range(to["first_senders"], to["end_senders"]):
        senders = blocks.senders[index]
        leaf = senders["leaf"]
        for each in destinations:
            pairs, latency = senders["end"] - senders["first"], senders["latency"]
            if room.local[leaf]:  # Some of these pairs share an NVLink domain.
                pairs, latency = 0, 0.0
                for source in blocks.sources[senders["first"] : senders["end"]]:
                    if source["domain"] != each["domain"]:
                        pairs, latency = pairs + 1, max(latency, source["latency"])
            if pairs:
                nic = widened(static.address[each["nic"]] - first_address)
                _add(waiting, room, leaf, nic, pairs * to["load"], latency + each["latency"])
        room.local[leaf] = 0


@inlined
def _add(waiting: Waiting, room: Room, node: int, nic: int, load: float, delay: float) -> None:
    if not waiting.is_wet[np.uint64(node)]:
        room.wet[0] += 1
        room.wet[room.wet[0]], waiting.is_wet[node] = node, True
    own = waiting.by_nic[np.uint64(node), np.uint64(nic)]
    own["load"], own["delay"] = own["load"] + load, max(own["delay"], delay)


@inlined
def _forward(
    static: StaticRoutes, waiting: Waiting, loads: LinkLoads, room: Room, target: int
) -> float:
    """Move all waiting load to `target`. Returns the longest latency."""
    walker, wet, leaf, farthest = static.walker, room.wet, static.switches[target], 0
    for index in range(1, wet[0] + 1):
        farthest = max(farthest, hops_between(walker, wet[index], target))
    for distance in range(farthest, 0, -1):
        for index in range(1, wet[0] + 1):
            node = wet[index]
            if hops_between(walker, node, target) != distance:
                continue
            ports, waiting.is_wet[node] = ports_towards(static, node, target), False
            for nic in range(leaf["nics"]):
                own = waiting.by_nic[np.uint64(node), np.uint64(nic)]
                if own["load"]:
                    arc = walker.arcs[arc_for(static, node, ports, leaf["first_address"] + nic)]
                    delay = own["delay"] + add_load(loads, widened(arc["link"]), own["load"])
                    _add(waiting, room, widened(arc["neighbour"]), nic, own["load"], delay)
                    own["load"], own["delay"] = 0.0, 0.0
    longest, wet[0], waiting.is_wet[target] = 0.0, 0, False
    for nic in range(leaf["nics"]):
        own = waiting.by_nic[target, nic]
        longest, own["load"], own["delay"] = max(longest, own["delay"]), 0.0, 0.0
    return longest

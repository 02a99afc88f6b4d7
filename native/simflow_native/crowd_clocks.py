"""A virtual clock for each crowd, so that a change of its level touches none of its members.

A clock reads the bytes that a member of weight 1 has sent. The reading at which a member will have
sent its message does not depend on the level, so members wait in a heap by that reading.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Records, inlined, records
from simflow_native.pairing_heap import EMPTY, insert, new_nodes, remove

_CLOCK = np.dtype(
    [
        ("reading", "f8"),
        ("as_of", "f8"),
        ("level", "f8"),
        ("next_to_end", "i8"),  # the root of a heap of its members
        ("first_low", "i8"),
        ("end_low", "i8"),
        ("end_of_room", "i8"),
    ]
)
_LOW = np.dtype([("level", "f8"), ("round", "i8")])


class Clocks(NamedTuple):
    hubs: Records
    """Per link."""
    ends: Records
    """Heap nodes, by stream."""
    lows: Records
    """For each clock, oldest first, the levels that it has had and has not been below since."""


def new_clocks(first_user: Records, entries: int, streams: int) -> Clocks:
    """A clock has room for as many lows as its link can have users."""
    hubs = records(
        _CLOCK,
        len(first_user),
        next_to_end=EMPTY,
        first_low=first_user,
        end_low=first_user,
        end_of_room=np.r_[first_user[1:], entries],
    )
    return Clocks(hubs, new_nodes(streams), records(_LOW, entries))


@inlined
def add(clocks: Clocks, hub: int, stream: int, left: float, level: float, now: float) -> None:
    """`left` is the member's bytes to send, over its weight."""
    clock = clocks.hubs[hub]
    if clock["next_to_end"] == EMPTY:
        clock["reading"], clock["as_of"], clock["level"] = 0.0, now, level
    end = _reading(clocks, hub, now) + left
    clock["next_to_end"] = insert(clocks.ends, clock["next_to_end"], stream, end)


@inlined
def take(clocks: Clocks, hub: int, stream: int, now: float) -> float:
    """The opposite of `add`. Returns what is left."""
    clock = clocks.hubs[hub]
    clock["next_to_end"] = remove(clocks.ends, clock["next_to_end"], stream)
    return float(max(clocks.ends[stream]["key"] - _reading(clocks, hub, now), 0.0))


@inlined
def next_end(clocks: Clocks, hub: int) -> float:
    """When the first member will have sent its message."""
    clock = clocks.hubs[hub]
    if clock["next_to_end"] == EMPTY:
        return np.inf
    left = max(clocks.ends[clock["next_to_end"]]["key"] - clock["reading"], 0.0)
    return float(clock["as_of"] + left / clock["level"])


@inlined
def set_level(clocks: Clocks, hub: int, level: float, now: float, this_round: int) -> bool:
    """Returns whether the room for lows is used up. Members must then read them, to `forget`."""
    clock = clocks.hubs[hub]
    clock["reading"] = _reading(clocks, hub, now)
    clock["as_of"], clock["level"] = now, level
    end = clock["end_low"]
    while end > clock["first_low"] and clocks.lows[end - 1]["level"] >= level:
        end -= 1
    clocks.lows[end]["level"], clocks.lows[end]["round"] = level, this_round
    clock["end_low"] = end + 1
    return bool(clock["end_low"] == clock["end_of_room"])


@inlined
def forget(clocks: Clocks, hub: int) -> None:
    clocks.hubs[hub]["end_low"] = clocks.hubs[hub]["first_low"]


@inlined
def lowest_level(clocks: Clocks, hub: int, after_round: int) -> float:
    clock = clocks.hubs[hub]
    first, end = clock["first_low"], clock["end_low"]
    while first < end:
        middle = (first + end) >> 1
        if clocks.lows[middle]["round"] > after_round:
            end = middle
        else:
            first = middle + 1
    return float(clocks.lows[first]["level"]) if first < clock["end_low"] else np.inf


@inlined
def _reading(clocks: Clocks, hub: int, now: float) -> float:
    clock = clocks.hubs[hub]
    return float(clock["reading"] + clock["level"] * (now - clock["as_of"]))

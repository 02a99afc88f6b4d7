"""Weighted max-min sharing of links, re-solved only where it changes.

A stream that moves at rate r takes r * load of each of its links. Its *level* is r / weight. The
fair rates are those of water-filling: all levels rise together, and a stream stops when one of its
links is full (its bottleneck) or when it reaches its own cap.

After streams join or leave, `rebalance` replays that rise, but only on *open* links: those where
it may differ from last time. It starts with the links of the streams that came or went. A stream
on an open link is *rising* until one of three things happens:

- an open link fills and stops it. If that is below its old level, the room it leaves matters only
  on links that were a bottleneck, so those open;
- the water reaches its old level and its old bottleneck is not open. It stops there as before, and
  the change spreads no further;
- the water reaches its old level and its old bottleneck is open but not full. It will go higher,
  so all its links open.

The result is that of a full solve, and the work follows the streams whose rate changes.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.heap import clear, least_key, new_heap, pop, push
from simflow_native.jit import Floats, Ints, Longs, Records, inlined, records, widened

OWN_CAP = -1
"""The bottleneck of a stream that runs at its cap."""
_UNSOLVED = -2
_TIE = 1e-12  # Levels this close, relatively, are equal.

_LINK = np.dtype(
    [
        ("capacity", "f8"),
        ("spare", "f8"),  # capacity less what stopped streams take
        ("demand", "f8"),  # weight * load, summed over rising streams
        ("rising", "i4"),
        ("first_user", "i4"),
        ("users", "i4"),
        ("limited", "i4"),  # streams whose bottleneck this is
        ("seeded_in", "i4"),  # *_in fields hold the round in which they last became true
        ("open_in", "i4"),
        ("watched_in", "i4"),
    ],
    align=True,
)
_STREAM = np.dtype(
    [
        ("weight", "f8"),
        ("cap", "f8"),
        ("level", "f8"),
        ("first_entry", "i4"),
        ("end_entry", "i4"),
        ("bottleneck", "i4"),
        ("seen_in", "i4"),
        ("stopped_in", "i4"),
        ("freed_in", "i4"),  # no longer held to its old level
    ],
    align=True,
)
_ENTRY = np.dtype([("demand", "f8"), ("link", "i4"), ("user", "i4")])  # demand is weight * load
_USER = np.dtype([("demand", "f8"), ("stream", "i4"), ("entry", "i4")])
_TALLY = np.dtype([("round", "i8"), ("seeds", "i8"), ("changed", "i8"), ("rising", "i8")])


class Streams(NamedTuple):
    """The solver's variables. Stream s has entries first_entry[s] to first_entry[s + 1] - 1."""

    first_entry: Longs
    link: Ints
    """Per entry. A stream has at least one, and may name a link more than once."""
    load: Floats
    """Per entry: bytes on the link for each byte of the stream."""
    weight: Floats
    cap: Floats
    """The highest rate of each stream; may be infinite."""


class Solver(NamedTuple):
    links: Records
    streams: Records
    entries: Records
    users: Records
    """The active streams of each link, from its `first_user` on."""
    seeds: Ints
    changed: Ints
    """The streams whose rate the last `rebalance` changed."""
    heap: Records
    """By level: link l fills (item l), held l's streams before (L + l), s is capped (2L + s)."""
    tally: Records


def new_solver(capacity: Floats, streams: Streams) -> Solver:
    """A solver with no stream active."""
    link_count, stream_count, entry_count = len(capacity), len(streams.weight), len(streams.link)
    most_users = np.bincount(streams.link, minlength=link_count)
    demand = streams.load * np.repeat(streams.weight, np.diff(streams.first_entry))
    return Solver(
        records(
            _LINK, link_count, capacity=capacity, first_user=np.cumsum(most_users) - most_users
        ),
        records(
            _STREAM,
            stream_count,
            weight=streams.weight,
            cap=streams.cap,
            first_entry=streams.first_entry[:-1],
            end_entry=streams.first_entry[1:],
        ),
        records(_ENTRY, entry_count, demand=demand, link=streams.link),
        records(_USER, entry_count),
        np.empty(link_count, np.int32),
        np.empty(stream_count, np.int32),
        new_heap(2 * link_count + stream_count),
        records(_TALLY, 1, round=1),
    )


@inlined
def join(solver: Solver, stream: int) -> None:
    state = solver.streams[stream]
    state["level"], state["bottleneck"] = np.inf, _UNSOLVED
    state["freed_in"] = solver.tally[0]["round"]
    for index in range(state["first_entry"], state["end_entry"]):
        entry = solver.entries[index]
        link = solver.links[entry["link"]]
        entry["user"] = link["first_user"] + link["users"]
        link["users"] += 1
        user = solver.users[entry["user"]]
        user["demand"], user["stream"], user["entry"] = entry["demand"], stream, index
        _seed(solver, entry["link"])


@inlined
def leave(solver: Solver, stream: int) -> None:
    state = solver.streams[stream]
    if state["bottleneck"] >= 0:
        solver.links[state["bottleneck"]]["limited"] -= 1
    for index in range(state["first_entry"], state["end_entry"]):
        entry = solver.entries[index]
        link = solver.links[entry["link"]]
        link["users"] -= 1
        last = solver.users[link["first_user"] + link["users"]]
        solver.users[entry["user"]] = last
        solver.entries[last["entry"]]["user"] = entry["user"]
        if link["limited"]:
            _seed(solver, entry["link"])


@inlined
def rebalance(solver: Solver) -> int:
    """Bring all rates up to date. Returns how many streams it put in `solver.changed`."""
    tally, heap, link_count = solver.tally[0], solver.heap, len(solver.links)
    tally["changed"] = tally["rising"] = 0
    water = 0.0
    while True:
        while tally["seeds"]:
            tally["seeds"] -= 1
            _open(solver, solver.seeds[tally["seeds"]], water)
        if not tally["rising"]:
            break
        key = least_key(heap)
        item = pop(heap)
        if item < link_count:
            link = solver.links[item]
            if not link["rising"]:
                continue
            full_at = link["spare"] / link["demand"]
            if full_at > key * (1 + _TIE):
                # Streams that stopped since have left the others more room.
                push(heap, full_at, item)
                continue
            water = max(water, full_at)
            _stop_users(solver, item, water)
        elif item < 2 * link_count:
            water = max(water, key / (1 + _TIE))
            _pass_old_level(solver, item - link_count)
        elif _is_rising(solver, item - 2 * link_count):
            water = max(water, key)
            _stop(solver, item - 2 * link_count, key, widened(OWN_CAP))
    clear(heap)
    tally["round"] += 1
    return int(tally["changed"])


@inlined
def _seed(solver: Solver, link: int) -> None:
    """Have a link opened before the water rises any further."""
    tally = solver.tally[0]
    if solver.links[link]["seeded_in"] != tally["round"]:
        solver.links[link]["seeded_in"] = tally["round"]
        solver.seeds[tally["seeds"]] = link
        tally["seeds"] += 1


@inlined
def _open(solver: Solver, link_id: int, water: float) -> None:
    link, this_round = solver.links[link_id], solver.tally[0]["round"]
    spare, demand, rising = link["capacity"], 0.0, 0
    for place in range(link["first_user"], link["first_user"] + link["users"]):
        user = solver.users[place]
        state = solver.streams[user["stream"]]
        if state["seen_in"] != this_round and state["level"] >= water * (1 - 2 * _TIE):
            _start_rising(solver, user["stream"])
        if _is_rising(solver, widened(user["stream"])):
            demand += user["demand"]
            rising += 1
        else:
            spare -= user["demand"] * state["level"]
    link["open_in"] = this_round
    link["spare"], link["demand"], link["rising"] = spare, demand, rising
    if rising:
        push(solver.heap, spare / demand, link_id)


@inlined
def _start_rising(solver: Solver, stream: int) -> None:
    state, tally, link_count = solver.streams[stream], solver.tally[0], len(solver.links)
    state["seen_in"] = tally["round"]
    tally["rising"] += 1
    cap = state["cap"]
    if cap < np.inf:
        push(solver.heap, cap / state["weight"], 2 * link_count + stream)
    bottleneck = state["bottleneck"]
    if bottleneck >= 0 and solver.links[bottleneck]["watched_in"] != tally["round"]:
        solver.links[bottleneck]["watched_in"] = tally["round"]
        # Just above the old level, so that a link that fills there again gets to act first.
        push(solver.heap, state["level"] * (1 + _TIE), link_count + bottleneck)


@inlined
def _is_rising(solver: Solver, stream: int) -> bool:
    state, this_round = solver.streams[stream], solver.tally[0]["round"]
    return bool(state["seen_in"] == this_round and state["stopped_in"] != this_round)


@inlined
def _stop_users(solver: Solver, link_id: int, level: float) -> None:
    link = solver.links[link_id]
    for place in range(link["first_user"], link["first_user"] + link["users"]):
        stream = widened(solver.users[place]["stream"])
        if _is_rising(solver, stream):
            _stop(solver, stream, level, link_id)


@inlined
def _pass_old_level(solver: Solver, link_id: int) -> None:
    """The water has reached the level at which this link used to stop its streams."""
    link, this_round = solver.links[link_id], solver.tally[0]["round"]
    link["watched_in"] = 0
    for place in range(link["first_user"], link["first_user"] + link["users"]):
        stream = widened(solver.users[place]["stream"])
        state = solver.streams[stream]
        if state["bottleneck"] != link_id or not _is_rising(solver, stream):
            continue
        if link["open_in"] != this_round:
            _stop(solver, stream, state["level"], link_id)
        elif state["freed_in"] != this_round:
            state["freed_in"] = this_round
            for entry in solver.entries[state["first_entry"] : state["end_entry"]]:
                _seed(solver, entry["link"])


@inlined
def _stop(solver: Solver, stream: int, level: float, bottleneck: int) -> None:
    state, tally = solver.streams[stream], solver.tally[0]
    state["stopped_in"] = tally["round"]
    tally["rising"] -= 1
    if state["bottleneck"] >= 0:
        solver.links[state["bottleneck"]]["limited"] -= 1
    if bottleneck >= 0:
        solver.links[bottleneck]["limited"] += 1
    state["bottleneck"] = bottleneck
    changed = abs(level - state["level"]) > level * _TIE
    if changed:
        state["level"] = level
        solver.changed[tally["changed"]] = stream
        tally["changed"] += 1
    for entry in solver.entries[state["first_entry"] : state["end_entry"]]:
        link = solver.links[entry["link"]]
        if link["open_in"] == tally["round"]:
            link["spare"] -= entry["demand"] * state["level"]
            link["demand"] -= entry["demand"]
            link["rising"] -= 1
        elif changed and link["limited"]:
            _seed(solver, entry["link"])

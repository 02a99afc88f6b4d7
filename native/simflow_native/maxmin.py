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

A crowd (see `crowding`) takes part as one stream. `crowds` is None until some are needed, and numba
then compiles none of the code that deals with them.
"""

from typing import NamedTuple

import numpy as np

from simflow_native import crowding
from simflow_native import solver_tables as tables
from simflow_native.crowding import Crowds
from simflow_native.heap import clear, least_key, new_heap, pop, push
from simflow_native.jit import Floats, Ints, Longs, inlined, records, widened
from simflow_native.solver_tables import Solver, add_user, drop_user, seed

OWN_CAP = -1
"""The bottleneck of a stream that runs at its cap."""
_UNSOLVED = -2
_TIE = 1e-12  # Levels this close, relatively, are equal.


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


def new_solver(capacity: Floats, streams: Streams) -> Solver:
    """A solver with no stream active."""
    link_count, stream_count, entry_count = len(capacity), len(streams.weight), len(streams.link)
    most_users = np.bincount(streams.link, minlength=link_count)
    demand = streams.load * np.repeat(streams.weight, np.diff(streams.first_entry))
    return Solver(
        records(
            tables.LINK,
            link_count,
            capacity=capacity,
            first_user=np.cumsum(most_users) - most_users,
        ),
        records(
            tables.STREAM,
            stream_count,
            weight=streams.weight,
            cap=streams.cap,
            first_entry=streams.first_entry[:-1],
            end_entry=streams.first_entry[1:],
        ),
        records(tables.ENTRY, entry_count, demand=demand, link=streams.link),
        records(tables.USER, entry_count),
        np.empty(link_count, np.int32),
        np.empty(stream_count, np.int32),
        new_heap(2 * link_count + stream_count),
        records(tables.TALLY, 1, round=1),
    )


@inlined
def join(solver: Solver, stream: int) -> None:
    state = solver.streams[stream]
    state["level"], state["bottleneck"] = np.inf, _UNSOLVED
    state["freed_in"] = solver.tally[0]["round"]
    for index in range(state["first_entry"], state["end_entry"]):
        add_user(solver, widened(index), stream)
        seed(solver, solver.entries[index]["link"])


@inlined
def leave(solver: Solver, stream: int) -> None:
    state = solver.streams[stream]
    if state["bottleneck"] >= 0:
        solver.links[state["bottleneck"]]["limited"] -= 1
    for index in range(state["first_entry"], state["end_entry"]):
        drop_user(solver, widened(index))
        link = solver.entries[index]["link"]
        if solver.links[link]["limited"]:
            seed(solver, link)


@inlined
def rebalance(solver: Solver, crowds: Crowds | None) -> int:
    """Bring all rates up to date. Returns how many streams it put in `solver.changed`."""
    tally, heap, link_count = solver.tally[0], solver.heap, len(solver.links)
    tally["changed"] = tally["rising"] = 0
    water = 0.0
    while True:
        while tally["seeds"]:
            tally["seeds"] -= 1
            _open(solver, crowds, solver.seeds[tally["seeds"]], water)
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
            if crowds is not None:
                _split_crowds(solver, crowds, item, water)
            _stop_users(solver, crowds, item, water)
        elif item < 2 * link_count:
            water = max(water, key / (1 + _TIE))
            _pass_old_level(solver, crowds, item - link_count)
        elif _is_rising(solver, item - 2 * link_count):
            water = max(water, key)
            stream = item - 2 * link_count
            if crowds is not None and stream >= len(crowds.members):
                _raise_crowd(solver, crowds, stream, water)
            else:
                _stop(solver, crowds, stream, key, widened(OWN_CAP))
    if crowds is not None:
        crowding.renew_limits(solver, crowds)
    clear(heap)
    tally["round"] += 1
    return int(tally["changed"])


@inlined
def _open(solver: Solver, crowds: Crowds | None, link_id: int, water: float) -> None:
    link, this_round = solver.links[link_id], solver.tally[0]["round"]
    spare, demand, rising = link["capacity"], 0.0, 0
    for place in range(link["first_user"], link["first_user"] + link["users"]):
        user = solver.users[place]
        state = solver.streams[user["stream"]]
        if state["seen_in"] != this_round and state["level"] >= water * (1 - 2 * _TIE):
            _start_rising(solver, user["stream"])
        if crowds is not None and user["stream"] >= len(crowds.members):
            crowding.note_open(solver, crowds, widened(user["entry"]))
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
def _stop_users(solver: Solver, crowds: Crowds | None, link_id: int, level: float) -> None:
    link = solver.links[link_id]
    for place in range(link["first_user"], link["first_user"] + link["users"]):
        stream = widened(solver.users[place]["stream"])
        if _is_rising(solver, stream):
            _stop(solver, crowds, stream, level, link_id)


@inlined
def _pass_old_level(solver: Solver, crowds: Crowds | None, link_id: int) -> None:
    """The water has reached the level at which this link used to stop its streams."""
    link, this_round = solver.links[link_id], solver.tally[0]["round"]
    link["watched_in"] = 0
    for place in range(link["first_user"], link["first_user"] + link["users"]):
        stream = widened(solver.users[place]["stream"])
        state = solver.streams[stream]
        if state["bottleneck"] != link_id or not _is_rising(solver, stream):
            continue
        if link["open_in"] != this_round:
            _stop(solver, crowds, stream, state["level"], link_id)
        elif state["freed_in"] != this_round:
            state["freed_in"] = this_round
            if crowds is not None and stream >= len(crowds.members):
                _raise_crowd(solver, crowds, stream, state["level"])
            for entry in solver.entries[state["first_entry"] : state["end_entry"]]:
                seed(solver, entry["link"])


@inlined
def _stop(
    solver: Solver, crowds: Crowds | None, stream: int, level: float, bottleneck: int
) -> None:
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
    if crowds is not None and stream >= len(crowds.members):
        crowding.stop(solver, crowds, bottleneck, changed)
    for entry in solver.entries[state["first_entry"] : state["end_entry"]]:
        link = solver.links[entry["link"]]
        if link["open_in"] == tally["round"]:
            link["spare"] -= entry["demand"] * state["level"]
            link["demand"] -= entry["demand"]
            link["rising"] -= 1
        elif changed and link["limited"]:
            seed(solver, entry["link"])


@inlined
def _raise_crowd(solver: Solver, crowds: Crowds, stream: int, water: float) -> None:
    """Open the links on which the crowd has reached its limit, and come back at the next limit."""
    limit = crowding.seed_up_to(solver, crowds, stream - len(crowds.members), water)
    if limit < np.inf:
        push(solver.heap, limit, 2 * len(solver.links) + stream)


@inlined
def _split_crowds(solver: Solver, crowds: Crowds, link_id: int, level: float) -> None:
    """This link is full, so the members of other links' crowds that cross it rise on their own."""
    link, tally = solver.links[link_id], solver.tally[0]
    # Backwards, as a user that is dropped gives its place to the last.
    for place in range(link["first_user"] + link["users"] - 1, link["first_user"] - 1, -1):
        stream, share = widened(solver.users[place]["stream"]), solver.users[place]["entry"]
        hub_id = stream - len(crowds.members)
        if hub_id < 0 or hub_id == link_id or not _is_rising(solver, stream):
            continue
        hub, state = solver.links[hub_id], solver.streams[stream]
        is_open = hub["open_in"] == tally["round"]
        hub_level = hub["spare"] / hub["demand"] if is_open else state["level"]
        if hub_level <= level * (1 + _TIE):
            # Equal links in a row fill together, and must not take the crowd from each other.
            _stop(solver, crowds, stream, hub_level, hub_id)
            continue
        while crowds.entries[share]["stream"] == stream:
            member = widened(crowds.entries[crowds.entries[share]["next"]]["stream"])
            crowding.release(solver, crowds, member)
            solver.streams[member]["level"] = np.inf  # So that it counts as changed.
            solver.streams[member]["seen_in"] = tally["round"]
            tally["rising"] += 1
        if not crowds.hubs[hub_id]["members"]:
            state["stopped_in"] = tally["round"]
            tally["rising"] -= 1

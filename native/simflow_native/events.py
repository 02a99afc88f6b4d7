"""The event loop: messages with dependencies, sent over streams that share links.

A message is *ready* once those before it have arrived. It then queues on its stream, which sends
one message at a time at its fair rate, and it arrives its latency after its last byte is sent. A
message of no bytes needs no stream, so it can stand for a computation or a join.

Once much work has gone to streams that change rate together, those move as crowds (`crowding`),
each by its own clock (`crowd_clocks`). Until then `crowds` and `clocks` are None, and numba
compiles none of the code that deals with them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simflow_native import crowd_clocks, crowding, maxmin
from simflow_native.crowd_clocks import Clocks
from simflow_native.crowding import Crowds
from simflow_native.heap import least_key, new_heap, pop, pop_keyed, push, set_key
from simflow_native.jit import (
    HEAD_START,
    Floats,
    Ints,
    Longs,
    Records,
    inlined,
    kernel,
    lengthened,
    outlined,
    records,
    widened,
)
from simflow_native.maxmin import Streams
from simflow_native.solver_tables import Solver

_SAME_INSTANT = 1e-13  # Events this close, relatively, share one solve.
WORK_PER_CALL = 1_000_000  # Python gets control back this often, for progress and Ctrl-C.
# Where most links are full, as under dense random traffic, small crowds cost more than they save.
_SMALLEST_CROWD = 128
_CHANGES_BEFORE_JOINING = 4  # Joining and leaving cost as much as a few changes of rate.
_CROWDED_CHANGES = 500_000  # Crowds start after this many changes of streams that could join one.

_SENDER = np.dtype(
    [
        ("rate", "f8"),
        ("bytes_left", "f8"),
        ("as_of", "f8"),  # the time at which bytes_left was true
        ("lowest_rate", "f8"),
        ("tightest_link", "i4"),
        ("first_queued", "i4"),
        ("last_queued", "i4"),
        ("changes", "i4"),  # of its rate, since it last left a crowd
        ("hub", "i4"),
        ("member_since", "i4"),  # the solver's round in which it joined its crowd, or 0
        ("in_solver", "?"),
        ("stirred", "?"),  # its first message changed in this instant
    ],
    align=True,
)
_MESSAGE = np.dtype(
    [
        ("size", "f8"),
        ("latency", "f8"),
        ("arrival", "f8"),
        ("stream", "i4"),
        ("first_successor", "i4"),
        ("waiting_for", "i4"),
        ("next_queued", "i4"),
    ]
)
_ROOT = np.dtype([("start", "f8"), ("message", "i8")])
_TALLY = np.dtype(
    [
        ("next_root", "i8"),
        ("stirred", "i8"),
        ("arrived", "i8"),
        ("handed_over", "i8"),
        ("crowded_changes", "i8"),
        ("smallest_crowd", "i8"),
        ("changes_before_joining", "i8"),
    ]
)


class Messages(NamedTuple):
    stream: Ints
    size: Floats
    """In bytes. An infinite message never arrives; it only competes."""
    latency: Floats
    first_successor: Longs
    successors: Ints
    """Those that wait for message m: successors[first_successor[m] : first_successor[m + 1]]."""


class Outcome(NamedTuple):
    arrival: Floats
    """Per message."""
    tightest_link: Ints
    """Per stream: its bottleneck when it was slowest, or maxmin.OWN_CAP."""


class Loop(NamedTuple):
    messages: Records
    successors: Ints
    roots: Records
    """The messages that wait for no other, by start time."""
    senders: Records
    stirred: Ints
    last_bytes: Records
    """A heap of streams and crowds, by when they will have sent their first message."""
    slot_of_stream: Ints
    in_flight: Records
    """A heap of sent messages, by arrival."""
    handed_over: Ints
    """Messages that are ready for the packet engine, which sends the streams numbered below 0."""
    tally: Records


def simulate(
    capacity: Floats,
    streams: Streams,
    messages: Messages,
    start: Floats | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> Outcome:
    """Run until every finite message has arrived.

    `start` gives the time at which each message that waits for no other is ready; it defaults to 0.
    `on_progress` is called now and then with the fraction of messages that have arrived.
    """
    loop = new_loop(messages, start, len(streams.weight))
    solver = maxmin.new_solver(capacity, streams)
    crowds = clocks = None
    HEAD_START.wait()
    while advance(loop, solver, crowds, clocks, WORK_PER_CALL):
        if crowds is None and loop.tally[0]["crowded_changes"] >= _CROWDED_CHANGES:
            clocks = crowd_clocks.new_clocks(
                solver.links["first_user"], len(streams.link), len(loop.senders)
            )
            solver, crowds = crowding.with_crowds(solver)
            loop = loop._replace(
                last_bytes=lengthened(loop.last_bytes, len(capacity)),
                slot_of_stream=lengthened(loop.slot_of_stream, len(capacity)),
            )
        if on_progress:
            on_progress(loop.tally[0]["arrived"] / len(messages.size))
    return Outcome(loop.messages["arrival"][:-1].copy(), loop.senders["tightest_link"].copy())


def compile_loop() -> None:
    """By sending one message."""
    one, zero = np.ones(1), np.zeros(1, np.int32)
    streams = Streams(np.arange(2), zero, one, one, one)
    simulate(one, streams, Messages(zero, one, one, np.zeros(2, np.int64), zero[:0]))


def new_loop(messages: Messages, start: Floats | None, stream_count: int) -> Loop:
    count = len(messages.size)
    # Both tables end with a row that only marks the end.
    table = records(_MESSAGE, count + 1, first_successor=messages.first_successor, arrival=np.inf)
    rows = table[:-1]
    rows["size"], rows["latency"], rows["stream"] = messages.size, messages.latency, messages.stream
    rows["waiting_for"] = np.bincount(messages.successors, minlength=count)
    first = np.flatnonzero(rows["waiting_for"] == 0)
    starts = np.zeros(len(first)) if start is None else start[first]
    order = np.argsort(starts, kind="stable")
    roots = records(_ROOT, len(first) + 1, start=np.inf)
    roots["start"][:-1], roots["message"][:-1] = starts[order], first[order]
    return Loop(
        table,
        messages.successors,
        roots,
        records(
            _SENDER, stream_count, first_queued=-1, lowest_rate=np.inf, tightest_link=maxmin.OWN_CAP
        ),
        np.empty(stream_count, np.int32),
        new_heap(stream_count),
        np.zeros(stream_count, np.int32),
        new_heap(count),
        np.empty(np.count_nonzero(messages.stream < 0), np.int32),
        records(
            _TALLY,
            1,
            smallest_crowd=_SMALLEST_CROWD,
            changes_before_joining=_CHANGES_BEFORE_JOINING,
        ),
    )


@kernel
def advance(
    loop: Loop, solver: Solver, crowds: Crowds | None, clocks: Clocks | None, most_work: int
) -> bool:
    """Handle some instants. Returns whether any are left."""
    tally, work = loop.tally[0], 0
    while work < most_work:
        now = next_instant(loop)
        if now == np.inf:
            return False
        horizon = now * (1 + _SAME_INSTANT)
        while least_key(loop.last_bytes) <= horizon:
            stream = pop_keyed(loop.last_bytes, loop.slot_of_stream)
            if crowds is not None and clocks is not None and stream >= len(loop.senders):
                stream = clocks.hubs[stream - len(loop.senders)]["next_to_end"]
                crowding.release(solver, crowds, stream)
                _leave_clock(loop, solver, clocks, stream, now)
            _end_first_message(loop, stream, now)
        while loop.roots[tally["next_root"]]["start"] <= horizon:
            _make_ready(loop, loop.roots[tally["next_root"]]["message"], now)
            tally["next_root"] += 1
        while least_key(loop.in_flight) <= horizon:
            _arrive(loop, pop(loop.in_flight), now)
        work += 1 + tally["stirred"]
        _restart_stirred(loop, solver, now)
        changed = maxmin.rebalance(solver, crowds)
        for index in range(changed):
            stream = widened(solver.changed[index])
            if crowds is not None and clocks is not None:
                if stream >= len(loop.senders):
                    _change_level(loop, solver, crowds, clocks, stream, now)
                    continue
                if loop.senders[stream]["member_since"]:
                    _leave_clock(loop, solver, clocks, stream, now)
            _change_rate(loop, solver, stream, now)
        if crowds is not None and clocks is not None:
            for index in range(changed):
                _join_crowd(loop, solver, crowds, clocks, widened(solver.changed[index]), now)
        work += changed
    return True


@inlined
def next_instant(loop: Loop) -> float:
    next_root = loop.roots[loop.tally[0]["next_root"]]["start"]
    return float(min(least_key(loop.last_bytes), least_key(loop.in_flight), next_root))


@inlined
def _make_ready(loop: Loop, message: int, now: float) -> None:
    if loop.messages[message]["size"] == 0:
        push(loop.in_flight, now + loop.messages[message]["latency"], message)
        return
    stream = widened(loop.messages[message]["stream"])
    if stream < 0:
        loop.handed_over[loop.tally[0]["handed_over"]] = message
        loop.tally[0]["handed_over"] += 1
        return
    sender = loop.senders[stream]
    loop.messages[message]["next_queued"] = -1
    if sender["first_queued"] < 0:
        sender["first_queued"] = message
        _stir(loop, stream)
    else:
        loop.messages[sender["last_queued"]]["next_queued"] = message
    sender["last_queued"] = message


@inlined
def _end_first_message(loop: Loop, stream: int, now: float) -> None:
    sender = loop.senders[stream]
    message = widened(sender["first_queued"])
    sender["first_queued"] = loop.messages[message]["next_queued"]
    _stir(loop, stream)
    push(loop.in_flight, now + loop.messages[message]["latency"], message)


@inlined
def _arrive(loop: Loop, message: int, now: float) -> None:
    loop.messages[message]["arrival"] = now
    loop.tally[0]["arrived"] += 1
    first = loop.messages[message]["first_successor"]
    for index in range(first, loop.messages[message + 1]["first_successor"]):
        successor = widened(loop.successors[index])
        loop.messages[successor]["waiting_for"] -= 1
        if loop.messages[successor]["waiting_for"] == 0:
            _make_ready(loop, successor, now)


@inlined
def _stir(loop: Loop, stream: int) -> None:
    if not loop.senders[stream]["stirred"]:
        loop.senders[stream]["stirred"] = True
        loop.stirred[loop.tally[0]["stirred"]] = stream
        loop.tally[0]["stirred"] += 1


@inlined
def _restart_stirred(loop: Loop, solver: Solver, now: float) -> None:
    """Start each stirred stream on its next message. One that goes straight on keeps its rate."""
    for index in range(loop.tally[0]["stirred"]):
        stream = widened(loop.stirred[index])
        sender = loop.senders[stream]
        sender["stirred"] = False
        if sender["first_queued"] < 0:
            sender["in_solver"] = False
            maxmin.leave(solver, stream)
            continue
        sender["bytes_left"], sender["as_of"] = loop.messages[sender["first_queued"]]["size"], now
        if sender["in_solver"]:
            _expect_last_byte(loop, stream)
        else:
            sender["in_solver"] = True
            maxmin.join(solver, stream)
    loop.tally[0]["stirred"] = 0


@inlined
def _change_rate(loop: Loop, solver: Solver, stream: int, now: float) -> None:
    sender, solved = loop.senders[stream], solver.streams[stream]
    sent = sender["rate"] * (now - sender["as_of"])
    sender["bytes_left"], sender["as_of"] = max(sender["bytes_left"] - sent, 0.0), now
    sender["rate"] = solved["level"] * solved["weight"]
    if sender["rate"] < sender["lowest_rate"]:
        sender["lowest_rate"] = sender["rate"]
        sender["tightest_link"] = solved["bottleneck"]
    sender["changes"] += 1
    if _may_join_crowd(loop, solver, stream):
        limited, tally = solver.links[solved["bottleneck"]]["limited"], loop.tally[0]
        tally["crowded_changes"] += limited >= tally["smallest_crowd"]
    _expect_last_byte(loop, stream)


@inlined
def _expect_last_byte(loop: Loop, stream: int) -> None:
    sender = loop.senders[stream]
    due = sender["as_of"] + sender["bytes_left"] / sender["rate"]
    set_key(loop.last_bytes, loop.slot_of_stream, stream, due)


@inlined
def _may_join_crowd(loop: Loop, solver: Solver, stream: int) -> bool:
    """Whether a stream's rate keeps changing, and it has no cap to part it from the others."""
    is_restless = loop.senders[stream]["changes"] >= loop.tally[0]["changes_before_joining"]
    return bool(is_restless and solver.streams[stream]["cap"] == np.inf)


@inlined
def _join_crowd(
    loop: Loop, solver: Solver, crowds: Crowds, clocks: Clocks, stream: int, now: float
) -> None:
    """If that is worth it."""
    if stream >= len(loop.senders) or not _may_join_crowd(loop, solver, stream):
        return
    sender, solved = loop.senders[stream], solver.streams[stream]
    hub = widened(solved["bottleneck"])
    if (
        crowds.hubs[hub]["members"]
        or solver.links[hub]["limited"] >= loop.tally[0]["smallest_crowd"]
    ):
        crowding.admit(solver, crowds, stream)
        crowd_clocks.add(
            clocks, hub, stream, sender["bytes_left"] / solved["weight"], solved["level"], now
        )
        sender["hub"], sender["member_since"] = hub, solver.tally[0]["round"]
        set_key(loop.last_bytes, loop.slot_of_stream, stream, np.inf)
        _expect_next_end(loop, clocks, hub)


@outlined
def _leave_clock(loop: Loop, solver: Solver, clocks: Clocks, stream: int, now: float) -> None:
    sender, weight = loop.senders[stream], solver.streams[stream]["weight"]
    hub = widened(sender["hub"])
    _note_lowest_rate(loop, solver, clocks, stream)
    sender["bytes_left"], sender["as_of"] = (
        weight * crowd_clocks.take(clocks, hub, stream, now),
        now,
    )
    sender["rate"] = weight * clocks.hubs[hub]["level"]
    sender["member_since"] = sender["changes"] = 0
    _expect_next_end(loop, clocks, hub)


@inlined
def _change_level(
    loop: Loop, solver: Solver, crowds: Crowds, clocks: Clocks, crowd: int, now: float
) -> None:
    hub, this_round = crowd - len(loop.senders), solver.tally[0]["round"]
    if crowd_clocks.set_level(clocks, hub, solver.streams[crowd]["level"], now, this_round):
        share = crowding.share_of(solver, crowds, crowd, hub)
        entry = crowds.entries[share]["next"]
        while entry != share:
            _note_lowest_rate(loop, solver, clocks, widened(crowds.entries[entry]["stream"]))
            entry = crowds.entries[entry]["next"]
        crowd_clocks.forget(clocks, hub)
    _expect_next_end(loop, clocks, hub)


@inlined
def _note_lowest_rate(loop: Loop, solver: Solver, clocks: Clocks, member: int) -> None:
    sender = loop.senders[member]
    level = crowd_clocks.lowest_level(clocks, widened(sender["hub"]), sender["member_since"])
    rate = level * solver.streams[member]["weight"]
    if rate < sender["lowest_rate"]:
        sender["lowest_rate"], sender["tightest_link"] = rate, sender["hub"]


@inlined
def _expect_next_end(loop: Loop, clocks: Clocks, hub: int) -> None:
    due = crowd_clocks.next_end(clocks, hub)
    set_key(loop.last_bytes, loop.slot_of_stream, len(loop.senders) + hub, due)

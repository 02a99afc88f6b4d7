"""The event loop: messages with dependencies, sent over streams that share links.

A message is *ready* once those before it have arrived. It then queues on its stream, which sends
one message at a time at its fair rate, and it arrives its latency after its last byte is sent. A
message of no bytes needs no stream, so it can stand for a computation or a join.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simflow_native import maxmin
from simflow_native.heap import (
    Heap,
    KeyedHeap,
    least_key,
    new_heap,
    new_keyed_heap,
    pop,
    pop_keyed,
    push,
    set_key,
)
from simflow_native.jit import Floats, Ints, Longs, inlined, kernel
from simflow_native.maxmin import Solver, Streams

_SAME_INSTANT = 1e-13  # Events this close, relatively, share one solve.
_WORK_PER_CALL = 1_000_000  # Python gets control back this often, for progress and Ctrl-C.

_SENDER = np.dtype(
    [
        ("rate", "f8"),
        ("bytes_left", "f8"),
        ("as_of", "f8"),  # the time at which bytes_left was true
        ("lowest_rate", "f8"),
        ("tightest_link", "i4"),
        ("first_queued", "i4"),
        ("last_queued", "i4"),
        ("in_solver", "?"),
        ("stirred", "?"),  # its first message changed in this instant
    ],
    align=True,
)
_TALLY = np.dtype([("next_root", "i8"), ("stirred", "i8"), ("arrived", "i8")])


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


class _Loop(NamedTuple):
    messages: Messages
    roots: Ints
    """The messages that wait for no other, by start time."""
    root_start: Floats
    waiting_for: Ints
    next_queued: Ints
    arrival: Floats
    senders: np.ndarray
    stirred: Ints
    last_bytes: KeyedHeap
    """Streams, by when they will have sent their first message."""
    in_flight: Heap
    """Sent messages, by arrival."""
    tally: np.ndarray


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
    message_count, stream_count = len(messages.size), len(streams.weight)
    waiting_for = np.bincount(messages.successors, minlength=message_count).astype(np.int32)
    roots = np.flatnonzero(waiting_for == 0).astype(np.int32)
    if start is not None:
        roots = roots[np.argsort(start[roots], kind="stable")]
    senders = np.zeros(stream_count, _SENDER)
    senders["first_queued"], senders["lowest_rate"] = -1, np.inf
    senders["tightest_link"] = maxmin.OWN_CAP
    loop = _Loop(
        messages,
        roots,
        np.append(np.zeros(len(roots)) if start is None else start[roots], np.inf),
        waiting_for,
        np.empty(message_count, np.int32),
        np.full(message_count, np.inf),
        senders,
        np.empty(stream_count, np.int32),
        new_keyed_heap(stream_count),
        new_heap(message_count),
        np.zeros(1, _TALLY),
    )
    solver = maxmin.new_solver(capacity, streams)
    while _advance(loop, solver):
        if on_progress:
            on_progress(loop.tally[0]["arrived"] / message_count)
    return Outcome(loop.arrival, senders["tightest_link"].copy())


@kernel
def _advance(loop: _Loop, solver: Solver) -> bool:
    """Handle some instants. Returns whether any are left."""
    tally, work = loop.tally[0], 0
    while work < _WORK_PER_CALL:
        next_root = loop.root_start[tally["next_root"]]
        now = min(least_key(loop.last_bytes), least_key(loop.in_flight), next_root)
        if now == np.inf:
            return False
        horizon = now * (1 + _SAME_INSTANT)
        while least_key(loop.last_bytes) <= horizon:
            _end_first_message(loop, pop_keyed(loop.last_bytes), now)
        while loop.root_start[tally["next_root"]] <= horizon:
            _make_ready(loop, loop.roots[tally["next_root"]], now)
            tally["next_root"] += 1
        while least_key(loop.in_flight) <= horizon:
            _arrive(loop, pop(loop.in_flight), now)
        work += 1 + tally["stirred"]
        _restart_stirred(loop, solver, now)
        changed = maxmin.rebalance(solver)
        for index in range(changed):
            _change_rate(loop, solver, solver.changed[index], now)
        work += changed
    return True


@inlined
def _make_ready(loop: _Loop, message: int, now: float) -> None:
    if loop.messages.size[message] == 0:
        push(loop.in_flight, now + loop.messages.latency[message], message)
        return
    stream = loop.messages.stream[message]
    sender = loop.senders[stream]
    loop.next_queued[message] = -1
    if sender["first_queued"] < 0:
        sender["first_queued"] = message
        _stir(loop, stream)
    else:
        loop.next_queued[sender["last_queued"]] = message
    sender["last_queued"] = message


@inlined
def _end_first_message(loop: _Loop, stream: int, now: float) -> None:
    sender = loop.senders[stream]
    message = sender["first_queued"]
    sender["first_queued"] = loop.next_queued[message]
    _stir(loop, stream)
    push(loop.in_flight, now + loop.messages.latency[message], message)


@inlined
def _arrive(loop: _Loop, message: int, now: float) -> None:
    messages = loop.messages
    loop.arrival[message] = now
    loop.tally[0]["arrived"] += 1
    for index in range(messages.first_successor[message], messages.first_successor[message + 1]):
        successor = messages.successors[index]
        loop.waiting_for[successor] -= 1
        if loop.waiting_for[successor] == 0:
            _make_ready(loop, successor, now)


@inlined
def _stir(loop: _Loop, stream: int) -> None:
    if not loop.senders[stream]["stirred"]:
        loop.senders[stream]["stirred"] = True
        loop.stirred[loop.tally[0]["stirred"]] = stream
        loop.tally[0]["stirred"] += 1


@inlined
def _restart_stirred(loop: _Loop, solver: Solver, now: float) -> None:
    """Start each stirred stream on its next message. One that goes straight on keeps its rate."""
    for index in range(loop.tally[0]["stirred"]):
        stream = loop.stirred[index]
        sender = loop.senders[stream]
        sender["stirred"] = False
        if sender["first_queued"] < 0:
            sender["in_solver"] = False
            maxmin.leave(solver, stream)
            continue
        sender["bytes_left"], sender["as_of"] = loop.messages.size[sender["first_queued"]], now
        if sender["in_solver"]:
            set_key(loop.last_bytes, stream, now + sender["bytes_left"] / sender["rate"])
        else:
            sender["in_solver"] = True
            maxmin.join(solver, stream)
    loop.tally[0]["stirred"] = 0


@inlined
def _change_rate(loop: _Loop, solver: Solver, stream: int, now: float) -> None:
    sender = loop.senders[stream]
    sent = sender["rate"] * (now - sender["as_of"])
    sender["bytes_left"], sender["as_of"] = max(sender["bytes_left"] - sent, 0.0), now
    sender["rate"] = maxmin.rate_of(solver, stream)
    if sender["rate"] < sender["lowest_rate"]:
        sender["lowest_rate"] = sender["rate"]
        sender["tightest_link"] = solver.states[stream]["bottleneck"]
    set_key(loop.last_bytes, stream, now + sender["bytes_left"] / sender["rate"])

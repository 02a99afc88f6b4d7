"""Runs a graph of ops, some of which hold links and slow each other there.

An op spends its *lead* off the links, then sends its transfer, if any, then spends its *tail*.
While it sends, its *company* is the other running transfers that share a link with it. The caller
says how much each company slows a transfer, and is asked once for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simflow_native.heap import least_key, new_heap, pop_keyed, set_key
from simflow_native.jit import Floats, Ints, Longs, Records, inlined, kernel, records, widened
from simflow_native.paths import mix

NONE = -1
"""In place of a transfer or a stack."""

_SAME_INSTANT = 1e-13
_WORK_PER_CALL = 1_000_000  # Python gets control back this often, for progress and Ctrl-C.
_DONE, _PAUSED = -1, -2
_LEADING, _SENDING, _TRAILING = range(3)
_UNKNOWN, _APART, _MEET = range(3)
_CACHE_SLOTS = 1 << 14

_OP = np.dtype(
    [
        ("lead", "f8"),
        ("tail", "f8"),
        ("start", "f8"),
        # Durations, not instants, so that an undisturbed op's time does not depend on its start.
        ("spent", "f8"),  # on the links, up to `since`
        ("since", "f8"),
        ("left", "f8"),  # the fraction still to send at `since`
        ("whole", "f8"),  # what all of it would take at the present pace
        ("company", "u8"),  # the sum of their tokens
        ("transfer", "i4"),
        ("first_successor", "i4"),
        ("waiting_for", "i4"),
        ("stack", "i4"),
        ("below", "i4"),
        ("state", "i1"),
        ("unsettled", "?"),  # its company changed in this instant
    ],
    align=True,
)
_TRANSFER = np.dtype([("alone", "f8"), ("footprint", "i8")])
_STACK = np.dtype([("top", "i4"), ("busy", "i4")])
_SLOWDOWN = np.dtype([("key", "u8"), ("factor", "f8")])
_TALLY = np.dtype(
    [("now", "f8"), ("started", "i8"), ("ended", "i8"), ("marked", "i8"), ("asked_key", "u8")]
)


class Ops(NamedTuple):
    lead: Floats
    transfer: Ints
    tail: Floats
    stack: Ints
    """The ops of a stack run one at a time, and of those that are ready the newest goes first."""
    first_successor: Longs
    successors: Ints


class Transfers(NamedTuple):
    alone: Floats
    footprint: Longs
    first_link: Longs
    links: Ints
    """Footprint f is links[first_link[f] : first_link[f + 1]]."""


class _Loop(NamedTuple):
    ops: Records
    successors: Ints
    roots: Longs
    transfers: Records
    first_link: Longs
    links: Ints
    mark: Ints
    """Per link: 1 + the last footprint that was marked on it."""
    meetings: np.ndarray
    stacks: Records
    sending: Ints
    """A count, then that many ops. So is `unsettled`."""
    unsettled: Ints
    due: Records
    slot_of_op: Ints
    slowdowns: Records
    tally: Records


def run_ops(
    ops: Ops,
    transfers: Transfers,
    slowdown: Callable[[int, tuple[int, ...]], float],
    on_progress: Callable[[float], None],
) -> tuple[Floats, Floats]:
    """Each op's start, and its time up to its tail."""
    loop, count = _new_loop(ops, transfers), len(ops.lead)
    while (op := _advance(loop)) != _DONE:
        if op != _PAUSED:
            others = loop.sending[1 : 1 + loop.sending[0]]
            own, others = ops.transfer[op], ops.transfer[others[others != op]]
            meet = loop.meetings[transfers.footprint[own], transfers.footprint[others]] == _MEET
            key = loop.tally[0]["asked_key"]
            factor = slowdown(int(own), tuple(sorted(others[meet].tolist())))
            loop.slowdowns[int(key) % _CACHE_SLOTS] = key, factor
        on_progress(loop.tally[0]["ended"] / count)
    if loop.tally[0]["ended"] < count:
        raise ValueError("the ops wait for each other in a cycle")
    table = loop.ops[:-1]
    return table["start"].copy(), table["lead"] + table["spent"]


def _new_loop(ops: Ops, transfers: Transfers) -> _Loop:
    count, footprints = len(ops.lead), len(transfers.first_link) - 1
    table = records(_OP, count + 1, first_successor=ops.first_successor)  # The last marks the end.
    rows = table[:-1]
    rows["lead"], rows["transfer"], rows["tail"], rows["stack"] = ops[:4]
    rows["waiting_for"] = np.bincount(ops.successors, minlength=count)
    return _Loop(
        table,
        ops.successors,
        np.flatnonzero(rows["waiting_for"] == 0),
        records(
            _TRANSFER, len(transfers.alone), alone=transfers.alone, footprint=transfers.footprint
        ),
        transfers.first_link,
        transfers.links,
        np.zeros(transfers.links.max(initial=0) + 1, np.int32),
        np.zeros((footprints, footprints), np.int8),
        records(_STACK, ops.stack.max(initial=NONE) + 1, top=NONE),
        np.zeros(count + 1, np.int32),
        np.zeros(count + 1, np.int32),
        new_heap(count),
        np.zeros(count, np.int32),
        np.zeros(_CACHE_SLOTS, _SLOWDOWN),
        records(_TALLY, 1),
    )


@kernel
def _advance(loop: _Loop) -> int:
    """Returns _DONE, _PAUSED, or an op whose slowdown is needed."""
    tally = loop.tally[0]
    while tally["started"] < len(loop.roots):
        _make_ready(loop, loop.roots[tally["started"]])
        tally["started"] += 1
    for _ in range(_WORK_PER_CALL):
        due = least_key(loop.due)
        if loop.unsettled[0] and due > tally["now"] * (1 + _SAME_INSTANT):
            op = widened(loop.unsettled[loop.unsettled[0]])
            if not _settle(loop, op):
                return op
            loop.unsettled[0] -= 1
        elif due == np.inf:
            return _DONE
        else:
            tally["now"] = max(tally["now"], due)
            _move_on(loop, pop_keyed(loop.due, loop.slot_of_op))
    return _PAUSED


@inlined
def _make_ready(loop: _Loop, op: int) -> None:
    if loop.ops[op]["stack"] != NONE:
        stack = loop.stacks[loop.ops[op]["stack"]]
        if stack["busy"]:
            loop.ops[op]["below"], stack["top"] = stack["top"], op
            return
        stack["busy"] = 1
    now = loop.tally[0]["now"]
    loop.ops[op]["start"] = now
    set_key(loop.due, loop.slot_of_op, op, now + loop.ops[op]["lead"])


@inlined
def _move_on(loop: _Loop, op: int) -> None:
    own, now = loop.ops[op], loop.tally[0]["now"]
    if own["state"] != _TRAILING and own["transfer"] != NONE:
        enters = own["state"] == _LEADING
        _change_company(loop, op, enters)
        if enters:
            own["state"], own["since"], own["left"] = _SENDING, now, 1.0
            own["whole"] = loop.transfers[own["transfer"]]["alone"]
            set_key(loop.due, loop.slot_of_op, op, now + own["whole"])
            return
        own["spent"] += own["left"] * own["whole"]
    has_tail = own["state"] != _TRAILING and own["tail"] > 0
    own["state"] = _TRAILING
    if has_tail:
        set_key(loop.due, loop.slot_of_op, op, now + own["tail"])
    else:
        _end(loop, op)


@inlined
def _end(loop: _Loop, op: int) -> None:
    loop.tally[0]["ended"] += 1
    if loop.ops[op]["stack"] != NONE:
        stack = loop.stacks[loop.ops[op]["stack"]]
        stack["busy"], newest = 0, widened(stack["top"])
        if newest != NONE:
            stack["top"] = loop.ops[newest]["below"]
            _make_ready(loop, newest)
    for index in range(loop.ops[op]["first_successor"], loop.ops[op + 1]["first_successor"]):
        successor = widened(loop.successors[index])
        loop.ops[successor]["waiting_for"] -= 1
        if loop.ops[successor]["waiting_for"] == 0:
            _make_ready(loop, successor)


@inlined
def _change_company(loop: _Loop, op: int, enters: bool) -> None:
    own, sending, kept = loop.ops[op], loop.sending, 0
    for index in range(1, sending[0] + 1):
        other = widened(sending[index])
        if other == op:
            continue
        kept += 1
        sending[kept] = other
        if not _meet(loop, widened(own["transfer"]), widened(loop.ops[other]["transfer"])):
            continue
        if enters:
            loop.ops[other]["company"] += _token(loop, op)
            own["company"] += _token(loop, other)
        else:
            loop.ops[other]["company"] -= _token(loop, op)
        _unsettle(loop, other)
    sending[0] = kept + enters
    if enters:
        sending[kept + 1] = op
        _unsettle(loop, op)


@inlined
def _token(loop: _Loop, op: int) -> np.uint64:
    return mix(np.uint64(0), widened(loop.ops[op]["transfer"]))


@inlined
def _meet(loop: _Loop, transfer: int, other_transfer: int) -> bool:
    one, other = loop.transfers[transfer]["footprint"], loop.transfers[other_transfer]["footprint"]
    if loop.meetings[one, other] == _UNKNOWN:
        if loop.tally[0]["marked"] != one + 1:
            loop.tally[0]["marked"] = one + 1
            for index in range(loop.first_link[one], loop.first_link[one + 1]):
                loop.mark[loop.links[index]] = one + 1
        found = _APART
        for index in range(loop.first_link[other], loop.first_link[other + 1]):
            if loop.mark[loop.links[index]] == one + 1:
                found = _MEET
                break
        loop.meetings[one, other] = loop.meetings[other, one] = found
    return bool(loop.meetings[one, other] == _MEET)


@inlined
def _unsettle(loop: _Loop, op: int) -> None:
    if not loop.ops[op]["unsettled"]:
        loop.ops[op]["unsettled"] = True
        loop.unsettled[0] += 1
        loop.unsettled[loop.unsettled[0]] = op


@inlined
def _settle(loop: _Loop, op: int) -> bool:
    """Give an op the pace of its present company. Returns whether that is known."""
    own, now = loop.ops[op], loop.tally[0]["now"]
    if own["state"] == _SENDING:
        whole = loop.transfers[own["transfer"]]["alone"]
        if own["company"]:
            key = mix(own["company"], widened(own["transfer"]))
            cached = loop.slowdowns[key % np.uint64(_CACHE_SLOTS)]
            if cached["key"] != key:
                loop.tally[0]["asked_key"] = key
                return False
            whole *= cached["factor"]
        if whole != own["whole"]:
            own["left"] = max(own["left"] - (now - own["since"]) / own["whole"], 0.0)
            own["spent"] += now - own["since"]
            own["since"], own["whole"] = now, whole
            set_key(loop.due, loop.slot_of_op, op, now + own["left"] * whole)
    own["unsettled"] = False
    return True

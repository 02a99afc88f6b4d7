"""Runs a graph of tasks, some of which hold links and slow each other there.

A task spends its *lead* off the links, then sends its transfer, if any, then spends its *tail*.
While it sends, its *contenders* are the other running transfers that share a link with it. The
caller says how much each set of contenders slows a transfer, and is asked once for each set. Once
it has been asked often, the loop takes the transfers' streams and answers most questions itself.

A transfer's *footprint* is the links that it uses. Each link lists the footprints that are in use
on it, and each footprint its sending tasks, so a task meets only those that it contends with.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from simflow_native import contention
from simflow_native.contention import Contenders, Senders
from simflow_native.heap import least_key, new_heap, pop_keyed, set_key
from simflow_native.jit import Floats, Ints, Longs, Records, inlined, kernel, records, widened
from simflow_native.paths import mix
from simflow_native.renumbering import link_classes

NONE = -1
"""In place of a task, a transfer or a stack."""

_SAME_INSTANT = 1e-13
_WORK_PER_CALL = 1_000_000  # Python gets control back this often, for progress and Ctrl-C.
_DONE, _PAUSED = -1, -2
_LEADING, _SENDING, _TRAILING, _UNRELEASED = range(4)
_CACHE_SLOTS = 1 << 14
_ANSWERS_PER_CALL = 10_000
# Listing a transfer's streams costs about as much as a question, so it pays only after this many.
_FREE_QUESTIONS, _QUESTIONS_PER_TRANSFER = 500, 4
_CONTENDERS_PER_QUESTION = 8  # A question about more costs as much as several.

_TASK = np.dtype(
    [
        ("lead", "f8"),
        ("tail", "f8"),
        ("start", "f8"),  # its release time, until it starts
        # Durations, not instants, so that an undisturbed task's time does not depend on its start.
        ("spent", "f8"),  # on the links, up to `since`
        ("since", "f8"),
        ("left", "f8"),  # the fraction still to send at `since`
        ("whole", "f8"),  # what all of it would take at the present pace
        ("contenders_hash", "u8"),  # identifies the set of transfers that share its links
        ("transfer", "i4"),
        ("first_successor", "i4"),
        ("waiting_for", "i4"),
        ("stack", "i4"),
        ("next", "i4"),  # below it on its stack, and later among its footprint's senders
        ("state", "i1"),
        ("unsettled", "?"),  # its contenders changed in this instant
    ],
    align=True,
)
_TRANSFER = np.dtype([("alone", "f8"), ("footprint", "i8")])
_FOOTPRINT = np.dtype([("first_link", "i8"), ("first_sender", "i8"), ("seen_in", "i8")])
_LINK = np.dtype([("first_user", "i8"), ("users", "i8")])
_STACK = np.dtype([("top", "i4"), ("busy", "i4")])
_SLOWDOWN = np.dtype([("key", "u8"), ("factor", "f8")])
_TALLY = np.dtype(
    [("now", "f8"), ("started", "i8"), ("ended", "i8"), ("searches", "i8"), ("asked_key", "u8")]
)


class Work(NamedTuple):
    """Per task."""

    lead: Floats
    transfer: Ints
    tail: Floats
    release: Floats
    stack: Ints
    """The tasks of a stack run one at a time, and of those that are ready the newest goes first."""
    first_successor: Longs
    successors: Ints


class Transfers(NamedTuple):
    alone: Floats
    footprint: Longs
    first_link: Longs
    links: Ints
    """Footprint f is links[first_link[f] : first_link[f + 1]], each at most once."""


class _Loop(NamedTuple):
    tasks: Records
    successors: Ints
    roots: Longs
    """The tasks that wait for no other, and those that have a release time."""
    transfers: Records
    footprints: Records
    footprint_links: Ints
    links: Records
    users: Ints
    """The footprints in use on each link, from its `first_user` on."""
    stacks: Records
    contenders: Ints
    """A count, then that many tasks. So is `unsettled`."""
    unsettled: Ints
    due: Records
    slot_of_task: Ints
    slowdowns: Records
    tally: Records


def run_tasks(
    work: Work,
    transfers: Transfers,
    slowdown: Callable[[int, tuple[int, ...]], float],
    on_progress: Callable[[float], None],
    senders: Callable[[], Senders | None] = lambda: None,
    check_visits: Callable[[int, float], None] = lambda *_: None,
) -> tuple[Floats, Floats]:
    """Each task's start, and its time up to its tail. A task that never starts has NaN.

    `senders` gives the streams from which `slowdown` follows, unless they are too many to list.
    `check_visits` is told the work of solving them so far, and the fraction of tasks that ended.
    """
    loop, count = _new_loop(work, transfers), len(work.lead)
    advance, among = partial(_advance, loop), None
    questions_left = _FREE_QUESTIONS + _QUESTIONS_PER_TRANSFER * len(transfers.alone)
    while (task := advance()) != _DONE:
        if task != _PAUSED:
            was_free = questions_left > 0
            questions_left -= 1 + int(loop.contenders[0]) // _CONTENDERS_PER_QUESTION
            if was_free and questions_left <= 0 and (listed := senders()):
                counted = np.zeros(len(transfers.alone) + 1, np.int32)
                among = contention.new_contention(listed)
                advance = partial(_answer, loop, among, counted)
            others = work.transfer[loop.contenders[1 : 1 + loop.contenders[0]]]
            key = loop.tally[0]["asked_key"]
            factor = slowdown(int(work.transfer[task]), tuple(sorted(others.tolist())))
            loop.slowdowns[int(key) % _CACHE_SLOTS] = key, factor
        on_progress(done := loop.tally[0]["ended"] / count)
        if among:
            check_visits(int(among.tally[0]["visits"]), done)
    table = loop.tasks[:-1]
    return np.where(table["waiting_for"], np.nan, table["start"]), table["lead"] + table["spent"]


def _new_loop(work: Work, transfers: Transfers) -> _Loop:
    count, is_held = len(work.lead), work.release > 0
    # Both tables end with a row that only marks the end.
    table = records(_TASK, count + 1, first_successor=work.first_successor)
    rows = table[:-1]
    rows["lead"], rows["transfer"], rows["tail"], rows["start"], rows["stack"] = work[:5]
    rows["waiting_for"] = np.bincount(work.successors, minlength=count) + is_held
    rows["state"][is_held] = _UNRELEASED
    first_link, links = link_classes(transfers.first_link, transfers.links)
    most_users = np.bincount(links)
    return _Loop(
        table,
        work.successors,
        np.flatnonzero((rows["waiting_for"] == 0) | is_held),
        records(
            _TRANSFER, len(transfers.alone), alone=transfers.alone, footprint=transfers.footprint
        ),
        records(_FOOTPRINT, len(first_link), first_link=first_link, first_sender=NONE),
        links,
        records(_LINK, len(most_users), first_user=np.cumsum(most_users) - most_users),
        np.empty(len(links), np.int32),
        records(_STACK, work.stack.max(initial=NONE) + 1, top=NONE),
        np.zeros(count + 1, np.int32),
        np.zeros(count + 1, np.int32),
        new_heap(count),
        np.zeros(count, np.int32),
        np.zeros(_CACHE_SLOTS, _SLOWDOWN),
        records(_TALLY, 1),
    )


@kernel
def _advance(loop: _Loop) -> int:
    """Returns _DONE, _PAUSED, or a task whose slowdown beside `loop.contenders` is needed."""
    tally = loop.tally[0]
    while tally["started"] < len(loop.roots):
        task = loop.roots[tally["started"]]
        tally["started"] += 1
        if loop.tasks[task]["state"] == _UNRELEASED:
            set_key(loop.due, loop.slot_of_task, task, loop.tasks[task]["start"])
        else:
            _make_ready(loop, task)
    for _ in range(_WORK_PER_CALL):
        due = least_key(loop.due)
        if loop.unsettled[0] and due > tally["now"] * (1 + _SAME_INSTANT):
            task = widened(loop.unsettled[loop.unsettled[0]])
            if not _settle(loop, task):
                _find_contenders(loop, task)
                return int(task)
            loop.unsettled[0] -= 1
        elif due == np.inf:
            return _DONE
        else:
            tally["now"] = max(tally["now"], due)
            _move_on(loop, pop_keyed(loop.due, loop.slot_of_task))
    return _PAUSED


@kernel
def _answer(loop: _Loop, among: Contenders, counted: Ints) -> int:
    """As `_advance`, but with only the questions that `contention` cannot answer.

    `counted` is a count, then a task for each transfer that is counted there.
    """
    for _ in range(_ANSWERS_PER_CALL):
        task = _advance(loop)
        if task < 0:
            return task
        factor = _slowdown_of(loop, among, counted, task)
        if factor == contention.UNSOLVED:
            return task
        key = loop.tally[0]["asked_key"]
        cached = loop.slowdowns[key % np.uint64(_CACHE_SLOTS)]
        cached["key"], cached["factor"] = key, factor
    return _PAUSED


@inlined
def _slowdown_of(loop: _Loop, among: Contenders, counted: Ints, task: int) -> float:
    for index in range(counted[0], 0, -1):
        if loop.tasks[counted[index]]["state"] != _SENDING:
            ended = widened(loop.tasks[counted[index]]["transfer"])
            contention.set_counted(among, ended, widened(0))
            counted[index] = counted[counted[0]]
            counted[0] -= 1
    contention.new_question(among)
    for index in range(loop.contenders[0] + 1):
        present = loop.contenders[index] if index else task
        transfer = widened(loop.tasks[present]["transfer"])
        if not contention.make_present(among, transfer):  # Two tasks run it at once.
            return contention.UNSOLVED
        if not among.transfers[transfer]["is_counted"]:
            contention.set_counted(among, transfer, widened(1))
            counted[0] += 1
            counted[counted[0]] = present
    return contention.slowdown_of(among, widened(loop.tasks[task]["transfer"]))


@inlined
def _count_down(loop: _Loop, task: int) -> None:
    loop.tasks[task]["waiting_for"] -= 1
    if loop.tasks[task]["waiting_for"] == 0:
        _make_ready(loop, task)


@inlined
def _make_ready(loop: _Loop, task: int) -> None:
    own, now = loop.tasks[task], loop.tally[0]["now"]
    if own["stack"] != NONE:
        stack = loop.stacks[own["stack"]]
        if stack["busy"]:
            own["next"], stack["top"] = stack["top"], task
            return
        stack["busy"] = 1
    own["start"] = now
    set_key(loop.due, loop.slot_of_task, task, now + own["lead"])


@inlined
def _move_on(loop: _Loop, task: int) -> None:
    own, now = loop.tasks[task], loop.tally[0]["now"]
    if own["state"] == _UNRELEASED:
        own["state"] = _LEADING
        _count_down(loop, task)
        return
    if own["state"] != _TRAILING and own["transfer"] != NONE:
        enters = own["state"] == _LEADING
        _tell_contenders(loop, task, enters)
        if enters:
            _list_sender(loop, task)
            own["state"], own["since"], own["left"] = _SENDING, now, 1.0
            own["whole"] = loop.transfers[own["transfer"]]["alone"]
            set_key(loop.due, loop.slot_of_task, task, now + own["whole"])
            return
        _unlist_sender(loop, task)
        own["spent"] += own["left"] * own["whole"]
    has_tail = own["state"] != _TRAILING and own["tail"] > 0
    own["state"] = _TRAILING
    if has_tail:
        set_key(loop.due, loop.slot_of_task, task, now + own["tail"])
    else:
        _end(loop, task)


@inlined
def _end(loop: _Loop, task: int) -> None:
    own = loop.tasks[task]
    loop.tally[0]["ended"] += 1
    if own["stack"] != NONE:
        stack = loop.stacks[own["stack"]]
        stack["busy"], newest = 0, widened(stack["top"])
        if newest != NONE:
            stack["top"] = loop.tasks[newest]["next"]
            _make_ready(loop, newest)
    for index in range(own["first_successor"], loop.tasks[task + 1]["first_successor"]):
        _count_down(loop, widened(loop.successors[index]))


@inlined
def _footprint_of(loop: _Loop, task: int) -> int:
    return widened(loop.transfers[loop.tasks[task]["transfer"]]["footprint"])


@inlined
def _entries_of(loop: _Loop, footprint: int) -> range:
    own, following = loop.footprints[footprint], loop.footprints[footprint + 1]
    return range(own["first_link"], following["first_link"])


@inlined
def _list_sender(loop: _Loop, task: int) -> None:
    footprint = _footprint_of(loop, task)
    own = loop.footprints[footprint]
    if own["first_sender"] == NONE:
        for entry in _entries_of(loop, footprint):
            link = loop.links[loop.footprint_links[entry]]
            loop.users[link["first_user"] + link["users"]] = footprint
            link["users"] += 1
    loop.tasks[task]["next"], own["first_sender"] = own["first_sender"], task


@inlined
def _unlist_sender(loop: _Loop, task: int) -> None:
    footprint = _footprint_of(loop, task)
    own = loop.footprints[footprint]
    earlier = own["first_sender"]
    if earlier != task:
        while loop.tasks[earlier]["next"] != task:
            earlier = loop.tasks[earlier]["next"]
        loop.tasks[earlier]["next"] = loop.tasks[task]["next"]
        return
    own["first_sender"] = loop.tasks[task]["next"]
    if own["first_sender"] == NONE:
        for entry in _entries_of(loop, footprint):
            link = loop.links[loop.footprint_links[entry]]
            place = link["first_user"]
            while loop.users[place] != footprint:
                place += 1
            link["users"] -= 1
            loop.users[place] = loop.users[link["first_user"] + link["users"]]


@inlined
def _find_contenders(loop: _Loop, task: int) -> None:
    tally, count = loop.tally[0], 0
    tally["searches"] += 1
    for entry in _entries_of(loop, _footprint_of(loop, task)):
        link = loop.links[loop.footprint_links[entry]]
        for place in range(link["first_user"], link["first_user"] + link["users"]):
            user = loop.footprints[loop.users[place]]
            other = NONE if user["seen_in"] == tally["searches"] else user["first_sender"]
            user["seen_in"] = tally["searches"]
            while other != NONE:
                if other != task:
                    count += 1
                    loop.contenders[count] = other
                other = loop.tasks[other]["next"]
    loop.contenders[0] = count


@inlined
def _tell_contenders(loop: _Loop, task: int, enters: bool) -> None:
    _find_contenders(loop, task)
    for index in range(1, loop.contenders[0] + 1):
        other = widened(loop.contenders[index])
        if enters:
            loop.tasks[other]["contenders_hash"] += _hash_of(loop, task)
            loop.tasks[task]["contenders_hash"] += _hash_of(loop, other)
        else:
            loop.tasks[other]["contenders_hash"] -= _hash_of(loop, task)
        _unsettle(loop, other)
    if enters:
        _unsettle(loop, task)


@inlined
def _hash_of(loop: _Loop, task: int) -> np.uint64:
    return mix(np.uint64(0), widened(loop.tasks[task]["transfer"]))


@inlined
def _unsettle(loop: _Loop, task: int) -> None:
    if not loop.tasks[task]["unsettled"]:
        loop.tasks[task]["unsettled"] = True
        loop.unsettled[0] += 1
        loop.unsettled[loop.unsettled[0]] = task


@inlined
def _settle(loop: _Loop, task: int) -> bool:
    """Give a task the pace that its present contenders leave it. Returns whether that is known."""
    own, now = loop.tasks[task], loop.tally[0]["now"]
    if own["state"] == _SENDING:
        whole = loop.transfers[own["transfer"]]["alone"]
        if own["contenders_hash"]:
            key = mix(own["contenders_hash"], widened(own["transfer"]))
            cached = loop.slowdowns[key % np.uint64(_CACHE_SLOTS)]
            if cached["key"] != key:
                loop.tally[0]["asked_key"] = key
                return False
            whole *= cached["factor"]
        if whole != own["whole"]:
            own["left"] = max(own["left"] - (now - own["since"]) / own["whole"], 0.0)
            own["spent"] += now - own["since"]
            own["since"], own["whole"] = now, whole
            set_key(loop.due, loop.slot_of_task, task, now + own["left"] * whole)
    own["unsettled"] = False
    return True

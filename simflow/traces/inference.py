"""Infers from timestamps what each op and the host waited for, and takes that waiting out.

A trace records launches, streams and syncs, but not which stream a `cudaStreamWaitEvent` is for.
"""

from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.traces.rank import OpKind, Program
from simflow_native.jit import Floats, Ints, Longs

_SLACK_US = 15  # Timestamps of one file contradict each other by up to about this.
_LEAST_STALL_US, _WAKING_US, _LONG_STALL_US = 15, 20, 50
_QUEUED_LAG_US = 1.0  # Between two kernels that are already queued.
_FULL_QUEUE = 512  # CUDA holds about 1,024 launches, and then blocks the host.


class SyncKind(IntEnum):
    STREAM = 0
    DEVICE = 1
    OTHER = 2


class Launched(NamedTuple):
    """Ops in the order of their launch, with times from the first launch."""

    start_us: Floats
    time_us: Floats
    stream: Ints
    kind: NDArray[np.int8]
    name: Ints
    launch_us: Floats
    call_us: Floats
    """How long the launch took the host; 0 for the later ops of one CUDA graph."""
    thread: Longs


class HostEvents(NamedTuple):
    """In the order of their start."""

    start_us: Floats
    end_us: Floats
    thread: Longs
    kind: Ints


def program_of(
    ops: Launched, syncs: HostEvents, waits: HostEvents, known: Longs, earlier_end_us: float
) -> Program:
    """`waits` make a stream wait for some event, and `known` are edges that the trace states.
    Work from before the trace runs until `earlier_end_us`."""
    end_us, count = ops.start_us + ops.time_us, len(ops.start_us)
    streams = _runs_of(ops.stream)
    held_until_us = np.array([min(ops.start_us[own[0]], earlier_end_us) for own in streams])
    ready_us = np.empty(count)
    for own, first_us in zip(streams, held_until_us, strict=True):
        ready_us[own] = np.r_[first_us, end_us[own[:-1]]]
    edges = np.hstack([known, _into_collectives(ops)])
    np.maximum.at(ready_us, edges[1], end_us[edges[0]])
    stalls = _stalls(ops, streams, np.maximum(ready_us, ops.launch_us + ops.call_us))
    edges = np.hstack([edges, stalls, _after_waits(ops, waits, stalls)])
    edges = edges[:, (ops.stream[edges[0]] != ops.stream[edges[1]]) & (edges[0] < edges[1])]
    np.maximum.at(ready_us, edges[1], end_us[edges[0]])

    # An op that was waiting for its launch owes the usual delay to the host, and not to the GPU.
    lag_us = (ops.start_us - np.maximum(ready_us, ops.launch_us)).clip(0)
    in_launch_us = np.minimum(lag_us - _QUEUED_LAG_US, ops.call_us + _WAKING_US).clip(0)
    in_launch_us *= ops.launch_us + ops.call_us > ready_us
    syncs = _blocking(syncs, ops)
    sync_edges = _sync_edges(ops, streams, syncs)
    woken_us = syncs.start_us.copy()
    np.maximum.at(woken_us, sync_edges[1], end_us[sync_edges[0]])
    stalled_us = np.r_[0, np.cumsum(np.minimum(woken_us, syncs.end_us) - syncs.start_us)]
    syncs_before = np.searchsorted(syncs.start_us, ops.launch_us)
    blocked_us = np.r_[0, np.cumsum(_blocked_us(ops, end_us, syncs))]
    launch_us = ops.launch_us - stalled_us[syncs_before] - blocked_us[:-1]
    sync_us = syncs.start_us - stalled_us[:-1]
    sync_us -= blocked_us[np.searchsorted(ops.launch_us, syncs.start_us, "right")]
    return Program(
        time_us=ops.time_us,
        lag_us=lag_us - in_launch_us,
        stream=ops.stream,
        kind=ops.kind,
        name=ops.name,
        launch_us=launch_us + in_launch_us,
        syncs_before=syncs_before.astype(np.int32),
        edges=np.unique(edges, axis=1),
        sync_us=np.maximum.accumulate(sync_us.clip(0)),
        sync_edges=sync_edges,
        held_until_us=held_until_us.clip(0),
    )


def _runs_of(key: NDArray[np.integer]) -> list[Longs]:
    """The indices that have each value, in the order of the values."""
    order = np.argsort(key, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(key[order])) + 1)


def _pairs(before: Longs, after: Longs) -> Longs:
    return np.array([before, after], np.int64).reshape(2, -1)


def _into_collectives(ops: Launched) -> Longs:
    """A collective follows the last other work that its thread launched."""
    found = []
    for own in _runs_of(ops.thread):
        calls, others = own[ops.kind[own] == OpKind.NCCL], own[ops.kind[own] != OpKind.NCCL]
        place = np.searchsorted(others, calls) - 1
        found.append(_pairs(others[place[place >= 0]], calls[place >= 0]))
    edges = np.hstack(found)
    return edges[:, ops.start_us[edges[0]] <= ops.start_us[edges[1]]]


def _stalls(ops: Launched, streams: list[Longs], ready_us: Floats) -> Longs:
    """A stalled op waited for what ended just before it began, or else for a collective that
    ended during the stall. So no collective's waiting stays behind as a gap."""
    stalled = np.flatnonzero(ops.start_us - ready_us > _LEAST_STALL_US)
    start_us, is_long = ops.start_us[stalled], (ops.start_us - ready_us)[stalled] > _LONG_STALL_US
    cause, latest_us = np.full(len(stalled), -1), ready_us[stalled]
    for own in streams:
        end_us = np.maximum.accumulate(ops.start_us[own] + ops.time_us[own])
        place = np.minimum(np.searchsorted(end_us, start_us + 2), np.searchsorted(own, stalled)) - 1
        is_near = start_us - end_us[place] <= _WAKING_US
        is_cause = (place >= 0) & (end_us[place] > latest_us)
        is_cause &= is_near | (is_long & (ops.kind[own[place]] == OpKind.NCCL))
        cause[is_cause], latest_us[is_cause] = own[place[is_cause]], end_us[place[is_cause]]
    return _pairs(cause[cause >= 0], stalled[cause >= 0])


def _after_waits(ops: Launched, waits: HostEvents, stalls: Longs) -> Longs:
    """A wait that never stalled leaves no gap, yet matters on a slower network. It is for the
    collective just launched, or else the oldest that is not waited for yet, if that had ended."""
    is_call, end_us = ops.kind == OpKind.NCCL, ops.start_us + ops.time_us
    following, last = np.full((2, len(waits.start_us)), -1)
    for own in _runs_of(ops.thread):
        asked, work = np.flatnonzero(waits.thread == ops.thread[own[0]]), own[~is_call[own]]
        at_us = waits.start_us[asked]
        following[asked] = np.r_[work, -1][np.searchsorted(ops.launch_us[work], at_us)]
        last[asked] = np.r_[-1, own][np.searchsorted(ops.launch_us[own], at_us)]
    calls, open_calls, found = deque(np.flatnonzero(is_call).tolist()), list[int](), []
    stalled_by = dict(zip(stalls[1].tolist(), stalls[0].tolist(), strict=True))
    for at_us, op, latest in zip(waits.start_us, following.tolist(), last.tolist(), strict=True):
        while calls and ops.launch_us[calls[0]] <= at_us:
            open_calls.append(calls.popleft())
        if op < 0:
            continue
        for call in (stalled_by.get(op), latest, *open_calls[:1]):
            if call in open_calls and end_us[call] <= ops.start_us[op] + _SLACK_US:
                found.append((call, op))
                its = ops.stream[call]
                open_calls = [each for each in open_calls if each > call or ops.stream[each] != its]
                break
    return np.array(found, np.int64).reshape(-1, 2).T


def _blocking(syncs: HostEvents, ops: Launched) -> HostEvents:
    """Those that hold up all launches. A helper thread's do not."""
    during = np.searchsorted(ops.launch_us, syncs.end_us)
    during -= np.searchsorted(ops.launch_us, syncs.start_us, "right")
    is_kept = np.isin(syncs.thread, ops.thread) & (during <= 0) & (syncs.start_us >= 0)
    earlier_end_us = np.maximum.accumulate(np.where(is_kept, syncs.end_us, 0))
    is_kept[1:] &= syncs.start_us[1:] >= earlier_end_us[:-1]
    return HostEvents._make(column[is_kept] for column in syncs)


def _sync_edges(ops: Launched, streams: list[Longs], syncs: HostEvents) -> Longs:
    end_us, number = ops.start_us + ops.time_us, np.arange(len(syncs.start_us))

    def launched(own: Longs) -> Longs:
        return np.searchsorted(ops.launch_us[own], syncs.start_us, "right") - 1

    def found() -> Iterator[Longs]:
        for own in _runs_of(ops.thread):  # The stream is that of the thread's last work.
            if len(work := own[ops.kind[own] != OpKind.NCCL]):
                op = work[place := launched(work)]
                is_its = (syncs.kind == SyncKind.STREAM) & (syncs.thread == ops.thread[own[0]])
                is_its &= (place >= 0) & (ops.start_us[op] <= syncs.end_us + _SLACK_US)
                yield _pairs(op[is_its], number[is_its])
        for own in streams:
            ended = np.searchsorted(np.maximum.accumulate(end_us[own]), syncs.end_us + _SLACK_US)
            op = own[place := np.minimum(launched(own), ended - 1)]
            wakes = (syncs.end_us - end_us[op] <= _LONG_STALL_US) | (ops.kind[op] == OpKind.NCCL)
            wakes &= (end_us[op] > syncs.start_us) & (syncs.end_us - syncs.start_us > _SLACK_US)
            is_its = (place >= 0) & ((syncs.kind == SyncKind.DEVICE) | wakes)
            yield _pairs(op[is_its], number[is_its])

    return np.hstack([*found()])


def _blocked_us(ops: Launched, end_us: Floats, syncs: HostEvents) -> Floats:
    """Per op: how long its launch waited for room in the GPU's queue."""
    queued = np.arange(len(end_us)) - np.searchsorted(np.sort(end_us), ops.launch_us)
    until_next_us = np.diff(ops.launch_us, append=np.inf)
    excess_us = np.minimum(ops.call_us, until_next_us) - np.median(ops.call_us)
    is_blocked = (queued >= _FULL_QUEUE) & ~np.isin(ops.launch_us, syncs.start_us)
    return np.where(is_blocked, excess_us.clip(0), 0.0)

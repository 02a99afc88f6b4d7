"""Builds a traced job's task graph.

A *run* is consecutive ops of a stream that nothing else meets. It ends at the later of two paths:
its ops back to back once the stream is ready, or the worst of its launches and the ops from there
on. So a run is three tasks however many ops it has, and the graph stays small.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simflow.engine.backends.base import Timeline
from simflow.graph.tasks import NONE, Communication, TaskGraph, check_task_count, task_table
from simflow.traces.matching import MatchedJob, per_part
from simflow.traces.rank import LONG_LAG_US, OpKind, Program
from simflow_native.jit import Floats, Ints, Longs


class Role(IntEnum):
    """A task's label."""

    QUEUED = 0
    LAUNCHED = 1
    """These two are a run's paths. For a collective they lead only to its kernel's start."""
    JOIN = 2
    HOST = 3
    TRANSFER = 4


@dataclass(frozen=True, eq=False)
class Runs:
    """A rank's tasks, counted from its first: each run's two paths, their join and its end, and
    then for each sync the host's work before it and its end. The last is the host's start."""

    order: Longs
    """The ops, stream by stream."""
    first: Longs
    """Per run, in that order."""
    of_op: Longs
    edges: Longs
    syncs: int

    @property
    def count(self) -> int:
        return len(self.first)

    @property
    def tasks(self) -> int:
        return 4 * self.count + 2 * self.syncs + 1

    def anchor(self, syncs_before: Ints) -> Longs:
        """The task after which the host goes on."""
        after_sync = 4 * self.count + self.syncs + syncs_before.astype(np.int64) - 1
        return np.where(syncs_before, after_sync, self.tasks - 1)


def runs_of(program: Program) -> Runs:
    order = np.argsort(program.stream, kind="stable")
    is_call = program.kind == OpKind.NCCL
    begins, ends = is_call.copy(), is_call.copy()
    begins[program.edges[1]] = ends[program.edges[0]] = ends[program.sync_edges[0]] = True
    is_new = begins[order]
    is_new[1:] |= ends[order][:-1] | (np.diff(program.syncs_before[order]) != 0)
    follows = np.r_[False, np.diff(program.stream[order]) == 0]
    first = np.flatnonzero(is_new := is_new | ~follows)
    of_op = np.empty(len(order), np.int64)
    of_op[order] = np.cumsum(is_new) - 1
    runs = Runs(order, first, of_op, np.empty((2, 0), np.int64), len(program.sync_us))
    run, sync = np.arange(count := runs.count), np.arange(runs.syncs, dtype=np.int32)
    queued, launched, joined, ended = (run + role * count for role in range(4))
    working, later = 4 * count + sync, run[follows[first]]
    pairs = (
        (ended[later - 1], queued[later]),
        (ended[of_op[program.edges[0]]], queued[of_op[program.edges[1]]]),
        (runs.anchor(program.syncs_before[order[first]]), launched),
        (queued, joined),
        (launched, joined),
        (joined, ended),
        (runs.anchor(sync), working),
        (working, working + runs.syncs),
        (ended[of_op[program.sync_edges[0]]], working[program.sync_edges[1]] + runs.syncs),
    )
    return replace(runs, edges=np.hstack([np.array(pair, np.int64) for pair in pairs]))


class _Paths(NamedTuple):
    """Per op, stream by stream."""

    until_us: Floats
    """From its run's start to its end, with no waiting. For a collective, to its start."""
    slack_us: Floats
    """How long after the host's last sync its run would have to start, to end it back to back."""


def _since_sync_us(program: Program) -> Floats:
    """Per op: the host's work from its last sync to the launch."""
    since_us: Floats = program.launch_us - np.r_[0, program.sync_us][program.syncs_before]
    return since_us.clip(0)


def _paths(program: Program, runs: Runs) -> _Paths:
    order = runs.order
    step_us = (program.lag_us + program.time_us * (program.kind != OpKind.NCCL))[order]
    until_us = np.cumsum(step_us)
    until_us -= (until_us - step_us)[runs.first][runs.of_op[order]]
    return _Paths(until_us, _since_sync_us(program)[order] - (until_us - step_us))


class RankTimes(NamedTuple):
    duration_us: Floats
    release_us: Floats
    """Both per task of the rank."""
    host_us: Floats
    """Per run: the part of its launched path that is the host's."""
    idle_us: Floats
    """Per path, the queued ones first: its long lags."""


def times_of(program: Program, runs: Runs, origin_us: float) -> RankTimes:
    until_us, slack_us = _paths(program, runs)
    queued_us = until_us[np.r_[runs.first[1:], len(until_us)] - 1]
    worst_us = np.maximum.reduceat(slack_us, runs.first)
    run = runs.of_op[runs.order]
    at_worst = np.flatnonzero(slack_us == worst_us[run])
    host_us = np.zeros(runs.count)
    host_us[run[at_worst]] = _since_sync_us(program)[runs.order[at_worst]]
    duration_us, release_us = np.zeros((2, runs.tasks))
    duration_us[: 2 * runs.count] = np.r_[queued_us, queued_us + worst_us]
    duration_us[4 * runs.count :][: runs.syncs] = np.diff(program.sync_us, prepend=0).clip(0)
    held_us = program.held_until_us[program.stream[runs.order[runs.first]]]
    release_us[: runs.count], release_us[-1] = (origin_us + held_us).clip(0), max(origin_us, 0)
    long_us = (program.lag_us * (program.lag_us > LONG_LAG_US))[runs.order]
    before_us, launched_us = np.r_[0, np.cumsum(long_us)], np.zeros(runs.count)
    launched_us[run[at_worst]] = before_us[at_worst]
    ends_us = before_us[np.r_[runs.first[1:], len(run)]]
    idle_us = np.r_[ends_us - before_us[runs.first], ends_us - launched_us]
    return RankTimes(duration_us, release_us, host_us, idle_us)


@dataclass(frozen=True, eq=False)
class TraceLayout:
    """Which tasks wait for which. It holds for any times of the ops."""

    job: MatchedJob
    runs: Sequence[Runs]
    first_task: Longs
    """Per rank, and then that of the meetings' transfers."""
    arrival: Longs
    """Per part: the task at whose end its kernel starts."""
    dependencies: Longs
    role: Ints
    rank: Ints

    @property
    def transfers(self) -> slice:
        return slice(int(self.first_task[-1]), None)

    def graph(
        self,
        times: Sequence[RankTimes],
        transfer_us: Floats,
        communications: Sequence[Communication] = (),
        of_meeting: Ints | None = None,
    ) -> TaskGraph:
        """A meeting takes its `transfer_us`, unless it has one of the communications."""
        sent = np.full(len(self.role), NONE, np.int32)
        sent[self.transfers] = NONE if of_meeting is None else of_meeting
        fixed_us = np.where(sent[self.transfers] == NONE, transfer_us, 0)
        tasks = task_table(
            len(self.role),
            queue=NONE,
            duration_us=np.concatenate([*(each.duration_us for each in times), fixed_us]),
            release_us=np.concatenate([*(each.release_us for each in times), 0 * fixed_us]),
            communication=sent,
            label=self.role,
        )
        return TaskGraph(tasks, communications, self.dependencies)

    def op_times_us(self, rank: int, program: Program, timeline: Timeline) -> tuple[Floats, Floats]:
        """The start and end of each of a rank's ops."""
        runs, own = self.runs[rank], slice(*self.first_task[rank : rank + 2])
        start_us, end_us = timeline.start_us[own], timeline.end_us[own]
        (until_us, slack_us), run = _paths(program, runs), runs.of_op[runs.order]
        began_us = np.maximum(start_us[run], start_us[runs.count + run] + slack_us)
        apart_us = run * (np.ptp(began_us) + 1)  # So that one accumulation serves all runs.
        ended_us = np.empty(len(run))
        ended_us[runs.order] = np.maximum.accumulate(began_us + apart_us) - apart_us + until_us
        is_call = program.kind == OpKind.NCCL
        return (
            np.where(is_call, ended_us, ended_us - program.time_us),
            np.where(is_call, end_us[3 * runs.count + runs.of_op], ended_us),
        )


def layout_of(job: MatchedJob) -> TraceLayout:
    runs = [runs_of(each.program) for each in job.ranks]
    first_task = np.cumsum([0, *(each.tasks for each in runs)])
    check_task_count(int(first_task[-1]) + len(job.kind))
    joins = [
        first + 2 * own.count + own.of_op for first, own in zip(first_task, runs, strict=False)
    ]
    arrival = per_part(joins, job.rank, job.op).astype(np.int64)
    transfer, counts = first_task[-1] + job.meeting, np.array([each.count for each in runs])
    edges = [own.edges + first for own, first in zip(runs, first_task, strict=False)]
    edges += [
        np.array([arrival, transfer])[:, job.is_awaited],
        np.array([transfer, arrival + counts[job.rank]]),
    ]
    roles = (Role.QUEUED, Role.LAUNCHED, Role.JOIN, Role.HOST, Role.JOIN)
    role = [np.repeat(roles, [e.count, e.count, 2 * e.count, e.syncs, e.syncs + 1]) for e in runs]
    rank = np.repeat(np.arange(len(runs)), np.diff(first_task))
    return TraceLayout(
        job,
        [replace(own, edges=own.edges[:, :0].copy()) for own in runs],
        first_task,
        arrival,
        np.hstack(edges),
        np.concatenate([*role, np.full(len(job.kind), Role.TRANSFER)]).astype(np.int32),
        np.r_[rank, np.full(len(job.kind), NONE)].astype(np.int32),
    )

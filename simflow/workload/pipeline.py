"""Builds the task graph of a pipeline from blocks of tasks.

All the ranks of a stage run one program, whose queues are its lanes. A task is *issued* when the
foreground task before it ends, as a host thread launches work on CUDA streams.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simflow.engine.backends.base import Timeline
from simflow.graph.tasks import NONE, Communication, TaskGraph, check_task_count, task_table
from simflow.names import Group
from simflow.workload.placement import PlacedLayout
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Flags, Floats, Ints, Longs

_ROUNDING = 1e-12


class Lane(IntEnum):
    FOREGROUND = 0
    GRADIENTS = 1
    OVERLAPPED = 2
    EXPERTS = 3
    HOST_COPIES = 4
    SEND_FORWARD = 5
    """To the next stage."""
    SEND_BACKWARD = 6


class TaskBlock(NamedTuple):
    """Tasks that any stage may run, in the order of issue. Most columns are those of `Tasks`."""

    lane: Ints
    duration_us: Floats
    communication: Ints
    tail_us: Floats
    label: Ints
    joins: Ints
    """A background lane for whose tasks it waits, or FOREGROUND."""
    pending: Ints
    """How many of that lane's latest tasks it does not wait for."""


def task_block(
    lane: ArrayLike = Lane.FOREGROUND,
    duration_us: ArrayLike = 0.0,
    communication: ArrayLike = NONE,
    tail_us: ArrayLike = 0.0,
    label: ArrayLike = NONE,
) -> TaskBlock:
    """From arrays that broadcast against each other."""
    return block_from(np.broadcast_arrays(lane, duration_us, communication, tail_us, label, 0, 0))


def block_from(columns: Iterable[np.ndarray]) -> TaskBlock:
    types = (np.int32, np.float64, np.int32, np.float64, np.int32, np.int32, np.int32)
    return TaskBlock._make(
        [column.astype(kind).ravel() for column, kind in zip(columns, types, strict=True)]
    )


def joined_blocks(blocks: Sequence[TaskBlock]) -> TaskBlock:
    return TaskBlock._make(map(np.concatenate, zip(*blocks, strict=True)))


_MARK = task_block()


class Passes(NamedTuple):
    """What the stages do, stage by stage and in order: each pass runs one block."""

    stage: Longs
    block: Longs
    receives_from: Longs
    """The pass whose send it waits for, or NONE."""
    also_from: Longs | None = None
    """A second such pass, where a forward and a backward pass run as a pair."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PipelineGraph(TaskGraph):
    """A task graph with the labels that analysis reads back."""

    first_task: Longs
    """Pass p has tasks first_task[p] to first_task[p + 1] - 1. The first only marks its start."""
    issued_by: Longs
    """Per task: the foreground task before it, or NONE."""
    joined: Longs
    """Pairs of a background task and the task that joins it."""

    @property
    def stage(self) -> Ints:
        return self.tasks.program

    @property
    def lane(self) -> Ints:
        return self.tasks.queue

    @property
    def stages(self) -> int:
        return int(self.stage[-1]) + 1

    @property
    def groups(self) -> list[Group]:
        """By communication."""
        return [Group(each.members.name) for each in self.communications]

    def runs_on(self, groups: Sequence[Group]) -> Flags:
        """Per task: whether it is a collective of one of these kinds of group."""
        return self.per_task([each in groups for each in self.groups], False)

    def slowed(self, speed: Floats | None, already: ArrayLike = ()) -> "PipelineGraph":
        """With each stage's compute at its `speed`, but for the tasks that have it `already`."""
        if speed is None:
            return self
        tasks, own = self.tasks, speed[self.stage]
        own[np.asarray(already, np.int64)] = 1
        slower = tasks._replace(duration_us=tasks.duration_us / own, tail_us=tasks.tail_us / own)
        return replace(self, tasks=slower)

    def wait_us(self, timeline: Timeline) -> Floats:
        """How long each task was queued behind others of its lane."""
        issued_us = np.where(self.issued_by == NONE, 0.0, timeline.end_us[self.issued_by])
        wait_us = timeline.start_us - issued_us
        queued = (self.lane != Lane.FOREGROUND) & (wait_us > _ROUNDING * timeline.start_us)
        return np.where(queued, wait_us, 0.0)

    def pass_times_us(self, timeline: Timeline) -> tuple[Floats, Floats]:
        """Each pass's start, and its time until its last foreground task ends."""
        first_task = self.first_task[:-1]
        in_front = timeline.end_us * (self.lane == Lane.FOREGROUND)
        start_us = timeline.start_us[first_task]
        return start_us, np.maximum.reduceat(in_front, first_task) - start_us


def pipeline_graph(
    blocks: Sequence[TaskBlock],
    collectives: Iterable[GroupCollective],
    passes: Passes,
    ranks: PlacedLayout,
    newest_first: bool = False,
    sends_block: bool = False,
) -> PipelineGraph:
    """A block's last task is its send, which a pass that nothing receives from leaves out.

    With `newest_first`, gradients that are queued start newest first. With `sends_block`, a stage's
    next pass waits for its send.
    """
    lengths = np.array([1 + len(block.lane) for block in blocks])
    table = joined_blocks([part for block in blocks for part in (_MARK, block)])
    ends = np.cumsum(lengths)
    has_send = table.lane[ends - 1] >= Lane.SEND_FORWARD
    sources = np.array([each for each in passes[2:] if each is not None])
    receivers, senders = np.nonzero(sources >= 0)[1], sources[sources >= 0]
    unused = has_send[passes.block]
    unused[senders] = False
    count = lengths[passes.block] - unused
    check_task_count(int(count.sum()))
    first_task = np.r_[0, np.cumsum(count)]
    row = np.arange(first_task[-1]) + ((ends - lengths)[passes.block] - first_task[:-1]).repeat(
        count
    )
    rows, stage = TaskBlock._make(column[row] for column in table), passes.stage.repeat(count)

    stages = int(stage[-1]) + 1
    issued_by, joined = _issued_by(rows.lane, stage), _joined(rows, stage)
    issued = np.flatnonzero((issued_by != NONE) & (rows.lane != Lane.FOREGROUND))
    sent = first_task[senders + 1] - 1
    blocking = sent[has_send[passes.block[senders]] & sends_block]
    waits = (issued_by[issued], issued), (sent, first_task[receivers]), (blocking, blocking + 1)
    part = stage + stages * (rows.lane == Lane.SEND_BACKWARD)
    communications, index = _communications([*collectives], ranks, stages, rows.communication, part)
    tasks = task_table(
        len(stage),
        program=stage,
        queue=rows.lane,
        duration_us=rows.duration_us,
        communication=index,
        part=part,
        tail_us=rows.tail_us,
        newest_first=newest_first and rows.lane == Lane.GRADIENTS,
        label=rows.label,
    )
    return PipelineGraph(
        tasks,
        communications,
        np.hstack([*waits, joined]),
        first_task=first_task,
        issued_by=issued_by,
        joined=joined,
    )


def _communications(
    collectives: list[GroupCollective], ranks: PlacedLayout, stages: int, index: Ints, part: Longs
) -> tuple[list[Communication], Ints]:
    """And each task's. Those of the collectives come first, and then those of near sends."""
    found = [ranks.communication(each, stages) for each in collectives]
    sends = [at for at, each in enumerate(collectives) if each.group is Group.PP]
    if not sends or not (is_near := ranks.near_sends(stages)).any():
        return found, index
    if_near = np.r_[np.arange(len(found)), NONE].astype(np.int32)
    if_near[sends] = len(found) + np.arange(len(sends))
    found += [ranks.communication(collectives[at], stages, near=True) for at in sends]
    return found, np.where(is_near[part], if_near[index], index)


def _issued_by(lane: Ints, stage: Longs) -> Longs:
    latest = np.maximum.accumulate(np.where(lane == Lane.FOREGROUND, np.arange(len(lane)), NONE))
    before = np.r_[NONE, latest[:-1]]
    return np.where(stage[before] == stage, before, NONE)


def _joined(rows: TaskBlock, stage: Longs) -> Longs:
    found = []
    for lane in range(Lane.GRADIENTS, Lane.SEND_FORWARD):
        tasks, joins = np.flatnonzero(rows.lane == lane), np.flatnonzero(rows.joins == lane)
        place = np.searchsorted(tasks, joins) - 1 - rows.pending[joins]
        pairs = np.stack([tasks[place[place >= 0]], joins[place >= 0]])
        found.append(pairs[:, stage[pairs[0]] == stage[pairs[1]]])
    return np.hstack(found)


def alternating(units: int, warm_up: Longs) -> Longs:
    """order[s, i] is what stage s does i-th: 2u for unit u forward, 2u + 1 backward. It takes
    warm_up[s] forward, and then one of each in turn."""
    unit = np.arange(units)
    turn = np.empty((len(warm_up), 2 * units), np.int64)
    turn[:, 0::2], turn[:, 1::2] = 2 * unit, 2 * (unit + warm_up[:, None]) + 1
    return np.argsort(turn, axis=1, kind="stable")

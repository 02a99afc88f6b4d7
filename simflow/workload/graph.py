"""The op graph that the engine runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simflow.errors import InputError
from simflow.names import Group
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Flags, Floats, Ints, Longs

MAX_OPS = 10_000_000
NONE = -1
"""In place of an op, a communication or a label."""
_ACROSS_REPLICAS = (Group.DP, Group.DP_EP, Group.EMBEDDING)


class Lane(IntEnum):
    """A rank's queues. Each runs one op at a time, like a CUDA stream."""

    FOREGROUND = 0
    GRADIENTS = 1
    OVERLAPPED = 2
    SEND_FORWARD = 3
    SEND_BACKWARD = 4


class Ops(NamedTuple):
    """A table of ops. Each is a computation of known length or a communication."""

    lane: Ints
    compute_us: Floats
    communication: Ints
    """An index into the graph's `communications`."""
    tail_us: Floats
    """Spent on its lane after it ends, as for an update of the weights."""
    label: Ints
    """What it stands for, to whoever made the graph."""
    joins: Ints
    """A background lane for whose ops it waits, or FOREGROUND."""
    pending: Ints
    """How many of that lane's latest ops it does not wait for."""

    def at(self, chosen: ArrayLike) -> "Ops":
        return Ops._make(column[np.asarray(chosen)] for column in self)


def ops_table(
    lane: ArrayLike = Lane.FOREGROUND,
    compute_us: ArrayLike = 0.0,
    communication: ArrayLike = NONE,
    tail_us: ArrayLike = 0.0,
    label: ArrayLike = NONE,
    joins: ArrayLike = Lane.FOREGROUND,
    pending: ArrayLike = 0,
) -> Ops:
    """From arrays that broadcast against each other."""
    return ops_from(
        np.broadcast_arrays(lane, compute_us, communication, tail_us, label, joins, pending)
    )


def ops_from(columns: Iterable[np.ndarray]) -> Ops:
    types = (np.int32, np.float64, np.int32, np.float64, np.int32, np.int32, np.int32)
    return Ops._make(
        [column.astype(kind).ravel() for column, kind in zip(columns, types, strict=True)]
    )


def joined_ops(tables: Sequence[Ops]) -> Ops:
    return Ops._make(map(np.concatenate, zip(*tables, strict=True)))


def check_op_count(count: int) -> None:
    if count > MAX_OPS:
        raise InputError(
            f"over all stages this is at least {count:,} ops, over the limit of {MAX_OPS:,}",
            "Use fewer micro-batches, layers or stages",
        )


def parts_of(group: Group, stages: int, copies: int = 1) -> int:
    """Into how many equal runs, which start apart, a graph splits the groups of a kind."""
    if group in _ACROSS_REPLICAS:
        return 1 if group is Group.EMBEDDING else stages // copies
    return stages * (2 if group is Group.PP else 1)


@dataclass(frozen=True, eq=False)
class OpGraph:
    """A program for each stage, one after another in `ops`. Every rank of a stage runs it.

    An op is *issued* when the foreground op before it ends. It starts once its lane is free and
    the ops that it waits for have ended.
    """

    ops: Ops
    communications: Sequence[GroupCollective]
    stage: Ints
    waits: tuple[Longs, Longs]
    """Op waits[1][i] also waits for op waits[0][i]."""
    newest_first: bool = False
    """Whether gradients that are queued start newest first, and not in the order of issue."""
    copies: int = 1
    """Above 1, each run of this many stages is one pipeline stage. See `unfolded`."""

    @classmethod
    def in_turn(cls, communications: Sequence[GroupCollective]) -> "OpGraph":
        ops, none = ops_table(communication=np.arange(len(communications))), np.empty(0, np.int64)
        return cls(ops, communications, np.zeros(len(communications), np.int32), (none, none))

    @property
    def stages(self) -> int:
        return int(self.stage[-1]) + 1

    @cached_property
    def part(self) -> Ints:
        """Per op: which share of its kind of groups runs it. See `ParallelLayout.members`."""
        part = np.where(self.ops.lane == Lane.SEND_BACKWARD, self.stage + self.stages, self.stage)
        return np.where(self.spans_copies, part // self.copies, part) if self.copies > 1 else part

    @property
    def spans_copies(self) -> Flags:
        """Per op: whether its groups join the replicas of a stage."""
        spanning = [each.group in _ACROSS_REPLICAS for each in self.communications]
        result: Flags = np.array([*spanning, False])[self.ops.communication]
        return result

    @cached_property
    def joined(self) -> tuple[Longs, Longs]:
        """Pairs of a background op and the op that joins it."""
        awaited, joining = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for lane in (Lane.GRADIENTS, Lane.OVERLAPPED):
            ops, joins = (
                np.flatnonzero(self.ops.lane == lane),
                np.flatnonzero(self.ops.joins == lane),
            )
            place = np.searchsorted(ops, joins) - 1 - self.ops.pending[joins]
            latest, joins = ops[place[place >= 0]], joins[place >= 0]
            is_own = self.stage[latest] == self.stage[joins]
            awaited.append(latest[is_own])
            joining.append(joins[is_own])
        return np.concatenate(awaited), np.concatenate(joining)

    @cached_property
    def issued_by(self) -> Longs:
        index = np.arange(len(self.stage))
        latest = np.maximum.accumulate(np.where(self.ops.lane == Lane.FOREGROUND, index, NONE))
        before = np.r_[NONE, latest[:-1]]
        return np.where(self.stage[before] == self.stage, before, NONE)

    @cached_property
    def stack(self) -> Ints:
        """Per op: the queue in which the newest goes first, if it is in one."""
        stacked = (self.ops.lane == Lane.GRADIENTS) & self.newest_first
        return np.where(stacked, self.stage, NONE).astype(np.int32)

    def edges(self, start_us: Floats | None = None) -> tuple[Longs, Longs]:
        """All pairs of an op and one that must follow it. With `start_us` from an earlier run,
        stacks keep the order that they had in it."""
        issued = np.flatnonzero(self.issued_by != NONE)
        background = self.ops.lane != Lane.FOREGROUND
        queued = np.flatnonzero(background & ((self.stack == NONE) | (start_us is not None)))
        if start_us is not None:
            queued = queued[np.argsort(start_us[queued], kind="stable")]
        queue = self.stage[queued] * len(Lane) + self.ops.lane[queued]
        order = np.argsort(queue, kind="stable")
        queued, follows = queued[order], np.diff(queue[order]) == 0
        return (
            np.r_[self.issued_by[issued], queued[:-1][follows], self.waits[0], self.joined[0]],
            np.r_[issued, queued[1:][follows], self.waits[1], self.joined[1]],
        )


def unfolded(graph: OpGraph, copies: int) -> tuple[OpGraph, Longs]:
    """With a program for each of `copies` sets of replicas, and each new op's original.

    The first set runs a collective that joins them, once all have reached it; the others wait.
    """
    check_op_count(len(graph.stage) * copies)
    count = np.bincount(graph.stage)
    first = (np.cumsum(count) - count)[graph.stage]
    own = np.arange(len(first)) + first * (copies - 1)
    index = own + np.arange(copies)[:, None] * count[graph.stage]
    original, stage = np.empty((2, index.size), np.int64)
    original[index] = np.arange(len(own))
    stage[index] = graph.stage * copies + np.arange(copies)[:, None]
    ops, shared = graph.ops.at(original), np.flatnonzero(graph.spans_copies)
    others = index[1:, shared]
    ops.communication[others], ops.tail_us[others] = NONE, 0
    firsts = np.broadcast_to(own[shared], others.shape)
    before = (index[:, graph.waits[0]], index[1:, graph.issued_by[shared]], firsts)
    after = (index[:, graph.waits[1]], firsts, others)
    waits = np.concatenate(before, axis=None), np.concatenate(after, axis=None)
    return replace(
        graph, ops=ops, stage=stage.astype(np.int32), waits=waits, copies=copies
    ), original

"""The tasks of each pass of a training step, made from the actions of its layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simflow.graph.tasks import NONE
from simflow.names import Collective, Group
from simflow.training.model.actions import Action, Compute, Join, Message, Start
from simflow.training.model.operators import ACTIVATION, Roofline
from simflow.training.pipeline.chunks import Chunks, Redo, Slot
from simflow.training.pipeline.data_parallel import Around, DataParallelActions
from simflow.training.pipeline.schedules import PassKind
from simflow.workload.groups import ParallelLayout
from simflow.workload.pipeline import Lane, TaskBlock, block_from
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Floats

Rows = Floats
"""A row for each task, with the columns of `TaskBlock`."""

_COLUMNS = len(TaskBlock._fields)
_LAUNCHES_PER_MESSAGE = 2

SLOWED_BY_DP = "lost to DP traffic"


class RowWriter:
    def __init__(
        self,
        layout: ParallelLayout,
        roofline: Roofline,
        alone_us: Callable[[GroupCollective], float],
    ) -> None:
        self._layout, self._roofline, self._alone_us = layout, roofline, alone_us
        self.communications: dict[GroupCollective, int] = {}
        self.labels: dict[str | Message, int] = {}
        """What tasks stand for: a computation's title, or a message."""

    def rows(self, title: str, actions: Iterable[Action], lane: Lane = Lane.OVERLAPPED) -> Rows:
        """Started messages go on `lane`. If the host launches the actions more slowly than the GPU
        runs them, the difference is added."""
        label, common = self.label(title), self._roofline.common
        skew_us = common.skew_us if lane is Lane.OVERLAPPED else 0.0
        rows: list[tuple[float, ...]] = []
        unwritten_us, busy_us, launches, has_started = 0.0, 0.0, 0.0, lane is Lane.GRADIENTS
        for action in actions:
            if isinstance(action, Compute):
                unwritten_us, launches = unwritten_us + action.time_us, launches + action.launches
                continue
            sent = action.message if isinstance(action, Start) else action
            if not (has_started if isinstance(sent, Join) else self._sends(sent)):
                continue
            rows += [(Lane.FOREGROUND, unwritten_us, NONE, 0, label, 0, 0)] * (unwritten_us > 0)
            busy_us, unwritten_us = busy_us + unwritten_us, 0.0
            if isinstance(sent, Join):
                rows.append((Lane.FOREGROUND, 0, NONE, 0, NONE, lane, sent.pending))
                continue
            launches += _LAUNCHES_PER_MESSAGE
            if isinstance(action, Start):
                rows.append(self._row(sent, lane, skew_us))
                has_started = True
                if lane is Lane.OVERLAPPED:
                    unwritten_us = self._lost_us(sent)
                elif action.slows_next:
                    rows.append(self._slowed_row([sent]))
            else:
                rows.append(self._row(sent, Lane.FOREGROUND, skew_us))
                busy_us += skew_us and skew_us + self._alone_us(sent.communication)
        if lane is Lane.OVERLAPPED:
            # Kernels differ in length, so gaps open before the host is slower on average.
            host_us, gpu_us = launches * self._roofline.host_us, busy_us + unwritten_us
            unwritten_us += (host_us**3 + gpu_us**3) ** (1 / 3) - gpu_us if host_us else 0.0
        rows += [(Lane.FOREGROUND, unwritten_us, NONE, 0, label, 0, 0)] * (unwritten_us > 0)
        return np.array(rows, np.float64).reshape(-1, _COLUMNS)

    def send(self, sent: Message, lane: Lane) -> Rows:
        return np.array([self._row(sent, lane, 0.0)], np.float64)

    def slowed(self, beside: Iterable[Message]) -> Rows:
        """The compute that is lost to these DP collectives."""
        return np.array([self._slowed_row(beside)], np.float64)

    def label(self, meaning: str | Message) -> int:
        return self.labels.setdefault(meaning, len(self.labels))

    def _sends(self, sent: Message) -> bool:
        each = sent.communication
        return each.size_bytes > 0 and self._layout.size(each.group) > 1

    def _lost_us(self, sent: Message) -> float:
        return self._roofline.overlap_cost * self._alone_us(sent.communication)

    def _slowed_row(self, beside: Iterable[Message]) -> tuple[float, ...]:
        lost_us = sum(map(self._lost_us, beside))
        return Lane.FOREGROUND, lost_us, NONE, 0, self.label(SLOWED_BY_DP), 0, 0

    def _row(self, sent: Message, lane: Lane, tail_us: float) -> tuple[float, ...]:
        index = self.communications.setdefault(sent.communication, len(self.communications))
        return lane, 0, index, tail_us, self.label(sent), 0, 0


def block_of(parts: Iterable[Rows]) -> TaskBlock:
    return block_from(np.concatenate([np.empty((0, _COLUMNS)), *parts]).T)


class PassKey(NamedTuple):
    chunk: int
    kind: PassKind
    slice: int
    is_outer: bool = False
    """A chunk's first forward or last backward pass, where DP traffic runs beside it."""


class Blocks:
    def __init__(self, chunks: Chunks, writer: RowWriter) -> None:
        self._chunks, self._writer, self._job = chunks, writer, chunks.job
        self.data = DataParallelActions(chunks)
        self._layer_rows: dict[tuple[Slot, PassKind, int], Rows] = {}
        self._data_rows: dict[tuple[object, ...], Rows] = {}

    def rows(self, key: PassKey) -> Iterator[Rows]:
        slots, kind = self._chunks.contents[key.chunk], key.kind
        if kind is PassKind.FORWARD:
            around = self.data.forward(key.chunk, key.is_outer)
        elif kind is PassKind.RECOMPUTE:
            around = [Around()] * len(slots)
        else:
            needs, makes = kind is not PassKind.WEIGHT_GRADIENT, kind is not PassKind.INPUT_GRADIENT
            slots, around = slots[::-1], self.data.backward(key.chunk, key.is_outer, needs, makes)
        if self._job.parallel.pp > 1 and kind is not PassKind.RECOMPUTE:
            yield self.data_rows([Compute(self._chunks.roofline.common.pass_us)], "host")
        for slot, (before, after) in zip(slots, around, strict=True):
            if (slot, kind, key.slice) not in self._layer_rows:
                title = f"{slot.kind} {kind.title}"
                actions = layer_actions(self._chunks, slot, kind, key.slice)
                self._layer_rows[slot, kind, key.slice] = self._writer.rows(title, actions)
            if before:
                yield self.data_rows(before)
            yield self._layer_rows[slot, kind, key.slice]
            if after:
                yield self.data_rows(after)

    def data_rows(self, actions: Sequence[Action], title: str = "copies for DP") -> Rows:
        # Actions are tuples, so those of two types can be equal.
        key = tuple(part for action in actions for part in (action, type(action)))
        if key not in self._data_rows:
            self._data_rows[key] = self._writer.rows(title, actions, Lane.GRADIENTS)
        return self._data_rows[key]

    def sent(self, key: PassKey) -> Message | None:
        if self._job.parallel.pp == 1 or key.kind in (PassKind.WEIGHT_GRADIENT, PassKind.RECOMPUTE):
            return None
        name = "activations" if key.kind is PassKind.FORWARD else "their gradients"
        return self._chunks.activations(name, Collective.SENDRECV, Group.PP, key.slice)

    def send_rows(self, key: PassKey) -> list[Rows]:
        lane = Lane.SEND_FORWARD if key.kind is PassKind.FORWARD else Lane.SEND_BACKWARD
        return [self._writer.send(sent, lane)] if (sent := self.sent(key)) else []


def layer_actions(chunks: Chunks, slot: Slot, kind: PassKind, piece: int) -> list[Action]:
    operators = chunks.layer(slot.kind, piece).operators
    if kind is PassKind.FORWARD:
        return [action for each in operators for action in each.forward]
    again, is_early = redone_actions(chunks, slot, piece), chunks.job.pipeline.recompute_early
    if kind is PassKind.RECOMPUTE:
        return again
    actions = [*again * (not is_early), *(s for each in reversed(operators) for s in each.backward)]
    if kind is PassKind.BACKWARD:
        return actions
    deferred = kind is PassKind.WEIGHT_GRADIENT
    return [s for s in actions if (isinstance(s, Compute) and s.is_weight_gradient) == deferred]


def redone_actions(chunks: Chunks, slot: Slot, piece: int) -> list[Action]:
    redone = [
        each
        for each in chunks.layer(slot.kind, piece).operators
        if slot.redo is Redo.ALL or (slot.redo is Redo.ACTIVATION and each.name == ACTIVATION)
    ]
    actions = [action for each in redone for action in each.forward]
    job = chunks.job
    if (
        slot.redo is Redo.ALL
        and job.kernels.distribute_checkpoints
        and not job.parallel.sequence_parallel
    ):
        return [chunks.activations("checkpoint", Collective.ALLGATHER, Group.TP, piece), *actions]
    return actions

"""The ops of each pass of a training step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from simflow.names import Collective, Group
from simflow.training.chunks import Chunks, Redo, Slot
from simflow.training.data_parallel import Around, DataParallelSteps
from simflow.training.operators import ACTIVATION
from simflow.training.schedules import PassKind
from simflow.training.steps import Compute, Message, Step
from simflow.training.tape import Rows, Tape
from simflow.workload.graph import Lane


class PassKey(NamedTuple):
    chunk: int
    kind: PassKind
    slice: int
    is_outer: bool = False
    """A chunk's first forward or last backward pass, where DP traffic runs beside it."""


class Blocks:
    def __init__(self, chunks: Chunks, tape: Tape) -> None:
        self._chunks, self._tape, self._job = chunks, tape, chunks.job
        self.data = DataParallelSteps(chunks)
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
                steps = layer_steps(self._chunks, slot, kind, key.slice)
                self._layer_rows[slot, kind, key.slice] = self._tape.rows(title, steps)
            if before:
                yield self.data_rows(before)
            yield self._layer_rows[slot, kind, key.slice]
            if after:
                yield self.data_rows(after)

    def data_rows(self, steps: Sequence[Step], title: str = "copies for DP") -> Rows:
        # Steps are tuples, so those of two types can be equal.
        key = tuple(part for step in steps for part in (step, type(step)))
        if key not in self._data_rows:
            self._data_rows[key] = self._tape.rows(title, steps, Lane.GRADIENTS)
        return self._data_rows[key]

    def sent(self, key: PassKey) -> Message | None:
        if self._job.parallel.pp == 1 or key.kind in (PassKind.WEIGHT_GRADIENT, PassKind.RECOMPUTE):
            return None
        name = "activations" if key.kind is PassKind.FORWARD else "their gradients"
        return self._chunks.activations(name, Collective.SENDRECV, Group.PP, key.slice)

    def send_rows(self, key: PassKey) -> list[Rows]:
        lane = Lane.SEND_FORWARD if key.kind is PassKind.FORWARD else Lane.SEND_BACKWARD
        return [self._tape.send(sent, lane)] if (sent := self.sent(key)) else []


def layer_steps(chunks: Chunks, slot: Slot, kind: PassKind, piece: int) -> list[Step]:
    operators = chunks.layer(slot.kind, piece).operators
    if kind is PassKind.FORWARD:
        return [step for each in operators for step in each.forward]
    again, is_early = redone_steps(chunks, slot, piece), chunks.job.pipeline.recompute_early
    if kind is PassKind.RECOMPUTE:
        return again
    steps = [*again * (not is_early), *(s for each in reversed(operators) for s in each.backward)]
    if kind is PassKind.BACKWARD:
        return steps
    deferred = kind is PassKind.WEIGHT_GRADIENT
    return [s for s in steps if (isinstance(s, Compute) and s.is_weight_gradient) == deferred]


def redone_steps(chunks: Chunks, slot: Slot, piece: int) -> list[Step]:
    redone = [
        each
        for each in chunks.layer(slot.kind, piece).operators
        if slot.redo is Redo.ALL or (slot.redo is Redo.ACTIVATION and each.name == ACTIVATION)
    ]
    steps = [step for each in redone for step in each.forward]
    job = chunks.job
    if (
        slot.redo is Redo.ALL
        and job.kernels.distribute_checkpoints
        and not job.parallel.sequence_parallel
    ):
        return [chunks.activations("checkpoint", Collective.ALLGATHER, Group.TP, piece), *steps]
    return steps

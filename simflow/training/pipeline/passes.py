"""The tasks of each pass of a training step, made from the actions of its layers."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from simflow.names import Collective, Group
from simflow.training.model.actions import (
    Action,
    Compute,
    ComputePart,
    HostCopy,
    Join,
    Message,
    redone,
)
from simflow.training.model.operators import ACTIVATION
from simflow.training.options import PipelineSchedule
from simflow.training.pipeline.chunks import Chunks, Redo, Slot
from simflow.training.pipeline.data_parallel import Around, DataParallelActions
from simflow.training.pipeline.pairs import paired, split_off_tail, split_off_weight_gradients
from simflow.training.pipeline.rows import Rows, RowWriter
from simflow.training.pipeline.schedules import BACKWARD_KINDS, FORWARD_KINDS, PassKind
from simflow.workload.pipeline import Lane


class PassKey(NamedTuple):
    chunk: int
    kind: PassKind
    slice: int
    is_outer: bool = False
    """A chunk's first forward or last backward pass, where DP traffic runs beside it."""
    partner: int = 0
    """Of a pair: the chunk that goes backward."""


class Blocks:
    def __init__(self, chunks: Chunks, writer: RowWriter) -> None:
        self._chunks, self._writer, self._job = chunks, writer, chunks.job
        self.data = DataParallelActions(chunks)
        self._layer_rows: dict[Hashable, Rows] = {}
        self._data_rows: dict[tuple[object, ...], Rows] = {}

    def rows(self, key: PassKey) -> Iterator[Rows]:
        if key.kind is PassKind.PAIR_TAIL:
            last = self._chunks.contents[key.chunk][:1]
            backward = [
                a for s in last for a in layer_actions(self._chunks, s, PassKind.BACKWARD, 0)
            ]
            yield self._writer.rows("weight gradients after a pair", split_off_tail(backward)[1])
        if key.kind in (PassKind.PAIRED_BACKWARD, PassKind.PAIR_TAIL):
            return
        if key.kind is not PassKind.RECOMPUTE and (turn_us := self._chunks.roofline.pass_us):
            yield self.data_rows([Compute(turn_us, 1, ComputePart.HOST)], "host")
        layers = self._pair(key) if key.kind is PassKind.PAIR else self._layers(key)
        copies = self._host_copies(key)
        for index, (rows, around) in enumerate(layers):
            copying = copies[index] if copies else Around()
            if before := [*copying.before, *around.before]:
                yield self.data_rows(before)
            yield rows
            if after := [*around.after, *copying.after]:
                yield self.data_rows(after)

    def _layers(self, key: PassKey) -> Iterator[tuple[Rows, Around]]:
        slots, kind = self._chunks.contents[key.chunk], key.kind
        if kind is PassKind.FORWARD:
            around = self.data.forward(key.chunk, key.is_outer)
        elif kind is PassKind.RECOMPUTE:
            around = [Around()] * len(slots)
        else:
            needs, makes = kind is not PassKind.WEIGHT_GRADIENT, kind is not PassKind.INPUT_GRADIENT
            slots, around = slots[::-1], self.data.backward(key.chunk, key.is_outer, needs, makes)
        for slot, own in zip(slots, around, strict=True):
            if (slot, kind, key.slice) not in self._layer_rows:
                title = f"{slot.kind} {kind.title}"
                actions = layer_actions(self._chunks, slot, kind, key.slice)
                self._layer_rows[slot, kind, key.slice] = self._writer.rows(title, actions)
            yield self._layer_rows[slot, kind, key.slice], own

    def _pair(self, key: PassKey) -> Iterator[tuple[Rows, Around]]:
        """Forward layer i runs beside the i-th from the end of the other chunk."""
        ahead, back = self._chunks.contents[key.chunk], self._chunks.contents[key.partner][::-1]
        has_tail = self._job.parallel.delay_wgrad and self._job.parallel.ep_overlap
        both = zip(zip_longest(ahead, back), self.data.pair(key.chunk, key.partner), strict=True)
        for index, (slots, around) in enumerate(both):
            if (known := (slots, has_tail and index == len(back) - 1)) not in self._layer_rows:
                actions = pair_actions(self._chunks, *slots, leaves_tail=known[1])
                self._layer_rows[known] = self._writer.rows(
                    "a forward and a backward layer", actions
                )
            yield self._layer_rows[known], around

    def _host_copies(self, key: PassKey) -> list[Around]:
        """Activations leave after their layer's forward pass. A backward pass fetches them in the
        order in which it needs them."""
        kernels, chunks = self._job.kernels, self._chunks
        if not (kernels.offload_layers or kernels.offload_modules):
            return []

        def copies(chunk: int) -> list[list[Action]]:
            sizes = (chunks.host_bytes(slot, key.slice) for slot in chunks.contents[chunk])
            return [[HostCopy(chunks.roofline.host_copy_us(size))] * (size > 0) for size in sizes]

        leaving = copies(key.chunk) * (key.kind in FORWARD_KINDS)
        coming = copies(key.partner if key.kind is PassKind.PAIR else key.chunk)[::-1]
        coming *= key.kind in (*BACKWARD_KINDS, PassKind.PAIR)
        around: list[Around] = []
        pending = sum(map(len, coming))
        for out, back in zip_longest(leaving, coming, fillvalue=list[Action]()):
            pending -= len(back)
            first = [] if around else [copy for each in coming for copy in each]
            waits = [Join(pending, Lane.HOST_COPIES)] * len(back)
            around.append(Around([*first, *waits], out))
            pending += len(out)
        if any(leaving):
            around[-1] = around[-1]._replace(after=[*around[-1].after, Join(0, Lane.HOST_COPIES)])
        return around

    def data_rows(self, actions: Sequence[Action], title: str = "copies for DP") -> Rows:
        # Actions are tuples, so those of two types can be equal.
        key = tuple(part for action in actions for part in (action, type(action)))
        if key not in self._data_rows:
            self._data_rows[key] = self._writer.rows(title, actions, Lane.GRADIENTS)
        return self._data_rows[key]

    def sent(self, key: PassKey) -> Message | None:
        return None if self._send_lane(key) is None else self._activations(key)

    def _activations(self, key: PassKey) -> Message:
        name = "activations" if key.kind in FORWARD_KINDS else "their gradients"
        return self._chunks.activations(name, Collective.SENDRECV, Group.PP, key.slice)

    def send_rows(self, key: PassKey) -> list[Rows]:
        lane = self._send_lane(key)
        return [] if lane is None else [self._writer.send(self._activations(key), lane)]

    def _send_lane(self, key: PassKey) -> Lane | None:
        job, step = self._job, (key.kind in FORWARD_KINDS) - (key.kind in BACKWARD_KINDS)
        if not 0 <= key.chunk + step < len(job.chunks):
            return None
        if not (moved := job.stage_of(key.chunk + step) - job.stage_of(key.chunk)):
            return None
        # In the other schedules, the first stage follows the last.
        is_onward = (moved if job.pipeline.schedule is PipelineSchedule.DUALPIPE_V else step) > 0
        return Lane.SEND_FORWARD if is_onward else Lane.SEND_BACKWARD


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
    return split_off_weight_gradients(actions)[kind is PassKind.WEIGHT_GRADIENT]


def pair_actions(
    chunks: Chunks, ahead: Slot | None, back: Slot | None, leaves_tail: bool = False
) -> list[Action]:
    forward = layer_actions(chunks, ahead, PassKind.FORWARD, 0) if ahead else []
    backward = layer_actions(chunks, back, PassKind.BACKWARD, 0) if back else []
    backward = split_off_tail(backward)[0] if leaves_tail else backward
    return paired(forward, backward, chunks.job.parallel.delay_wgrad)


def redone_actions(chunks: Chunks, slot: Slot, piece: int) -> list[Action]:
    actions = redone(
        each
        for each in chunks.layer(slot.kind, piece).operators
        if slot.redo is Redo.ALL or (slot.redo is Redo.ACTIVATION and each.name == ACTIVATION)
    )
    job = chunks.job
    if (
        slot.redo is Redo.ALL
        and job.kernels.distribute_checkpoints
        and not job.parallel.sequence_parallel
    ):
        return [chunks.activations("checkpoint", Collective.ALLGATHER, Group.TP, piece), *actions]
    return actions

"""How the rows of a SimAI workload become the ops of one training step."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simflow.names import Collective, Group, Phase
from simflow.workload.graph import NONE, Lane, Ops, check_op_count, joined_ops, ops_table
from simflow.workload.pipeline import Passes, Program, alternating, program_of
from simflow.workload.simai.layers import GroupCollective, Workload
from simflow_native.jit import Longs
from simflow_native.repeats import longest_repeat


class Work(NamedTuple):
    """One column group of one row, which each stage does once."""

    row: int
    phase: Phase
    recomputed: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    program: Program
    works: list[Work]
    """By an op's label. A pipeline send's label is its micro-batch."""
    turn: Longs
    """Per pass: 2m for micro-batch m forward, 2m + 1 backward, and -1 outside the pipeline."""
    warnings: list[str]


def step_of(workload: Workload, newest_first: bool = False) -> Step:
    """Forward and input-gradient collectives block. Weight-gradient ones run in the background."""
    blocks, rows = _Blocks(workload), range(len(workload.layers))
    first, length = _micro_batch(workload) if workload.pp > 1 else (0, 0)
    if length:
        tables, passes, turn = _pipelined(workload, blocks, first, length)
    else:
        tables, turn = [blocks.both_ways(rows)], np.array([NONE])
        passes = Passes(np.array([0]), np.array([0]), turn)
    program = program_of(tables, list(blocks.communications), passes, newest_first)
    return Step(program, blocks.works, turn, list(_warnings(workload, bool(length))))


def _micro_batch(workload: Workload) -> tuple[int, int]:
    """Its first row and its length. Times are not compared: AICB's differ between repeats."""
    if workload.micro_batches <= 1:
        return 0, len(workload.layers)
    kinds: dict[object, int] = {}
    keys = (
        (layer.name, *(phase.communication for phase in layer.phases.values()))
        for layer in workload.layers
    )
    items = np.array([kinds.setdefault(key, len(kinds)) for key in keys], np.int64)
    return longest_repeat(items, workload.micro_batches)


def _pipelined(
    workload: Workload, blocks: "_Blocks", first: int, length: int
) -> tuple[list[Ops], Passes, Longs]:
    """1F1B. Rows before the micro-batches go forward first and backward last. Rows after them,
    the loss and the optimizer, run once when the stage has done its micro-batches."""
    stages, batches = workload.pp, workload.micro_batches
    check_op_count(stages * 2 * batches)
    send = blocks.index_of(
        GroupCollective(Collective.SENDRECV, Group.PP, workload.pipeline_send_bytes)
    )
    tables = []
    for batch in range(batches):
        rows = range(first + batch * length, first + (batch + 1) * length)
        for ops, lane in (
            (blocks.forward(rows), Lane.SEND_FORWARD),
            (blocks.backward(rows), Lane.SEND_BACKWARD),
        ):
            tables.append(joined_ops([ops, ops_table(lane, communication=send, label=batch)]))
    after = blocks.both_ways(range(first + batches * length, len(workload.layers)))
    tables += [blocks.forward(range(first)), joined_ops([after, blocks.backward(range(first))])]

    order = alternating(batches, stages - 1 - np.arange(stages))
    stage, per_stage = np.arange(stages)[:, None], 2 * batches + 2
    pass_of = stage * per_stage + 1 + np.argsort(order, axis=1)
    sender = stage + np.where(order % 2, 1, -1)
    sent_by = np.where((sender >= 0) & (sender < stages), pass_of[sender % stages, order], NONE)

    def framed(inner: Longs, ends: tuple[int, int] = (NONE, NONE)) -> Longs:
        return np.pad(inner, ((0, 0), (1, 1)), constant_values=((0, 0), ends)).ravel()

    block = framed(order, (2 * batches, 2 * batches + 1))
    return tables, Passes(stage.repeat(per_stage), block, framed(sent_by)), framed(order)


def _warnings(workload: Workload, is_pipelined: bool) -> Iterator[str]:
    if workload.pp > 1 and not is_pipelined:
        yield (
            f"pp is {workload.pp} and ga is {workload.micro_batches}, but no block of rows repeats "
            f"{workload.micro_batches} times, so there is no micro-batch to pipeline. All stages "
            "ran one pass together, with no sends and no bubble."
        )
    elif workload.micro_batches > 1 and not is_pipelined and not _micro_batch(workload)[1]:
        yield (
            f"ga is {workload.micro_batches}, but no block of rows repeats that many times. The "
            "rows ran as one pass; list them once for each micro-batch."
        )
    elif is_pipelined and not workload.pipeline_send_bytes:
        yield f"pp is {workload.pp} but pp_comm is 0 or missing, so pipeline sends take no time."


class _Blocks:
    """Makes the ops of runs of rows."""

    def __init__(self, workload: Workload) -> None:
        self._layers = workload.layers
        self._checkpoints = sorted(workload.checkpoints)
        self._initiates = set(workload.checkpoint_initiates)
        self.works: list[Work] = []
        self.communications: dict[GroupCollective, int] = {}

    def index_of(self, communication: GroupCollective) -> int:
        return self.communications.setdefault(communication, len(self.communications))

    def forward(self, rows: range) -> Ops:
        return self._ops(Work(row, Phase.FORWARD) for row in rows)

    def backward(self, rows: range) -> Ops:
        return self._ops(self._backward(rows))

    def both_ways(self, rows: range) -> Ops:
        return joined_ops([self.forward(rows), self.backward(rows)])

    def _backward(self, rows: range) -> Iterator[Work]:
        again = {
            row: range(max(self._checkpoints[kept - 1], rows.start), row)
            for row in rows
            if row in self._initiates and (kept := bisect_right(self._checkpoints, row))
        }
        check_op_count(len(self.works) + sum(map(len, again.values())))
        for row in reversed(rows):
            yield from (Work(each, Phase.FORWARD, recomputed=True) for each in again.get(row, ()))
            yield from (Work(row, Phase.INPUT_GRADIENT), Work(row, Phase.WEIGHT_GRADIENT))

    def _ops(self, works: Iterable[Work]) -> Ops:
        rows: list[tuple[float, ...]] = []
        for work in works:
            layer, label = self._layers[work.row], len(self.works)
            phase = layer.phases[work.phase]
            self.works.append(work)
            if phase.compute_ns:
                rows.append((Lane.FOREGROUND, phase.compute_ns / 1e3, NONE, 0, label))
            if phase.communication:
                lane = Lane.GRADIENTS if work.phase is Phase.WEIGHT_GRADIENT else Lane.FOREGROUND
                index = self.index_of(phase.communication)
                rows.append((lane, 0, index, layer.update_ns / 1e3, label))
        return ops_table(*np.array(rows).reshape(-1, 5).T)

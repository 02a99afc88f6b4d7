"""Joins a job's passes into the program of one step."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from simflow.training.blocks import Blocks, PassKey
from simflow.training.chunks import Chunks
from simflow.training.schedules import Order, PassKind
from simflow.training.tape import Tape, ops_of
from simflow.workload.graph import NONE, Ops, joined_ops
from simflow.workload.pipeline import Passes, Program, program_of
from simflow.workload.trace import Communication
from simflow_native.jit import Flags, Longs

_CLOSING_PASSES = 3


class StepProgram(NamedTuple):
    program: Program
    pass_of: Longs
    """Per entry of the order: its pass in the program."""
    folded: Longs
    """Per entry: the pass of the probe that its one op stands for, or NONE if it is spelled out."""


class Programs:
    def __init__(self, chunks: Chunks, alone_us: Callable[[Communication], float]) -> None:
        self._chunks, self._job = chunks, chunks.job
        self.tape = Tape(self._job.layout, chunks.roofline, alone_us)
        self.blocks = Blocks(chunks, self.tape)
        self._tables: dict[Hashable, Ops] = {}
        pipeline = self._job.pipeline
        kinds = [PassKind.FORWARD, *[PassKind.BACKWARD] * (not pipeline.schedule.is_zero_bubble)]
        if pipeline.schedule.is_zero_bubble or pipeline.nanopipe:
            kinds += [PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT]
        kinds += [PassKind.RECOMPUTE] * pipeline.recompute_early
        keys = (
            PassKey(chunk, kind, piece)
            for stage in range(self._job.parallel.pp)
            for chunk in chunks.on_stage(stage)
            for kind in kinds
            for piece in range(pipeline.sp_splits)
        )
        self.probed: Mapping[PassKey, int] = {key: index for index, key in enumerate(keys)}

    def probe(self) -> Program:
        """Each stage runs each kind of its passes once, with no sends."""
        tables = [self.table(key) for key in self.probed]
        stage = np.array([key.chunk for key in self.probed]) % self._job.parallel.pp
        passes = Passes(stage, np.arange(len(stage)), np.full(len(stage), NONE))
        return program_of(tables, list(self.tape.communications), passes)

    def table(self, key: PassKey) -> Ops:
        alike = key if key.is_outer else (self._chunks.contents[key.chunk], key.chunk > 0, *key[1:])
        if alike not in self._tables:
            self._tables[alike] = ops_of(self.blocks.rows(key))
        return self._tables[alike]

    def step(self, order: Order, folded_us: Mapping[PassKey, float]) -> StepProgram:
        """A pass with a time in `folded_us` becomes one op of that length."""
        job, stages = self._job, self._job.parallel.pp
        shape = (len(job.chunks), len(PassKind), job.pipeline.sp_splits, 2)
        code = np.ravel_multi_index(
            (order.chunk, order.kind, order.slice, self._outer(order)), shape
        )
        distinct, block = np.unique(code, return_inverse=True)
        columns = (column.tolist() for column in np.unravel_index(distinct, shape))
        keys = [PassKey(c, PassKind(k), s, bool(o)) for c, k, s, o in zip(*columns, strict=True)]
        tables = [self._pass_table(key, folded_us.get(key)) for key in keys]

        stage, each = np.arange(stages), 1 + _CLOSING_PASSES
        pass_of = np.arange(len(block)) + order.stage * each + 1
        start = pass_of[np.searchsorted(order.stage, stage)] - 1
        count = len(block) + stages * each
        reduce = np.r_[start[1:], count] - _CLOSING_PASSES
        passes = Passes(np.empty(count, np.int64), np.empty(count, np.int64), np.full(count, NONE))
        passes.stage[pass_of], passes.block[pass_of] = order.stage, block
        passes.receives_from[pass_of] = self._senders(order, pass_of)
        outer = np.stack([start, reduce, reduce + 1, reduce + 2], axis=1)
        passes.stage[outer] = stage[:, None]
        passes.block[outer] = len(tables) + np.arange(outer.size).reshape(outer.shape)
        tables += [table for own in range(stages) for table in self._outer_tables(own)]
        if not job.pipeline.schedule.is_zero_bubble:
            # No stage can update its weights until the norm of all gradients is known.
            passes.receives_from[reduce[:-1] + 1] = reduce[1:] + 1
            passes.receives_from[reduce[1:] + 2] = reduce[0] + 1
        communications = list(self.tape.communications)
        program = program_of(tables, communications, passes, False, not job.pipeline.p2p_overlap)
        folded = np.array([self.probed[key] if key in folded_us else NONE for key in keys])
        return StepProgram(program, pass_of, folded[block])

    def _pass_table(self, key: PassKey, folded_us: float | None) -> Ops:
        if folded_us is None:
            return joined_ops([self.table(key), ops_of(self.blocks.send_rows(key))])
        return ops_of(
            [np.array([[0, folded_us, NONE, 0, NONE, 0, 0]]), *self.blocks.send_rows(key)]
        )

    def _outer_tables(self, stage: int) -> list[Ops]:
        data, rows = self.blocks.data, self.blocks.data_rows
        tied = data.tie_embeddings() if stage == 0 else []
        parts = rows(data.start(stage)), rows([*data.reduce(stage)]), rows(tied)
        return [ops_of([each]) for each in (*parts, rows([*data.update(stage)], "optimizer"))]

    def _outer(self, order: Order) -> Flags:
        is_outer, data = np.zeros(len(order.kind), np.bool_), self.blocks.data
        if data.overlaps_first_pass:
            passes = np.flatnonzero(order.kind == PassKind.FORWARD)
            is_outer[passes[np.unique(order.chunk[passes], return_index=True)[1]]] = True
        if data.overlaps_last_pass:
            ending = np.isin(order.kind, (PassKind.BACKWARD, PassKind.WEIGHT_GRADIENT))
            passes = np.flatnonzero(ending)[::-1]
            is_outer[passes[np.unique(order.chunk[passes], return_index=True)[1]]] = True
        return is_outer

    def _senders(self, order: Order, pass_of: Longs) -> Longs:
        job, backward = self._job, order.kind != PassKind.FORWARD
        sends = order.kind <= PassKind.INPUT_GRADIENT
        item = order.micro_batch * job.pipeline.sp_splits + order.slice
        # The spare chunk at the end stands before the first one too.
        made_by = np.full((2, len(job.chunks) + 1, item.max() + 1), NONE)
        direction = backward.astype(np.int64)
        made_by[direction[sends], order.chunk[sends], item[sends]] = pass_of[sends]
        return np.where(sends, made_by[direction, order.chunk + 2 * direction - 1, item], NONE)

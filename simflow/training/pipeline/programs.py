"""Joins a job's passes into the task graph of one step."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from simflow.graph.tasks import NONE, check_task_count
from simflow.training.pipeline.chunks import Chunks
from simflow.training.pipeline.passes import Blocks, PassKey, RowWriter, block_of
from simflow.training.pipeline.schedules import Order, PassKind
from simflow.workload.pipeline import (
    Passes,
    PipelineGraph,
    TaskBlock,
    joined_blocks,
    pipeline_graph,
)
from simflow.workload.placement import PlacedLayout
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Flags, Longs

_CLOSING_PASSES = 3


class StepGraph(NamedTuple):
    graph: PipelineGraph
    pass_of: Longs
    """Per entry of the order: its pass in the graph."""
    folded: Longs
    """Per entry: the pass of the probe that its one task stands for, or NONE."""


class Programs:
    def __init__(
        self, chunks: Chunks, ranks: PlacedLayout, alone_us: Callable[[GroupCollective], float]
    ) -> None:
        self._chunks, self._job, self._ranks = chunks, chunks.job, ranks
        self.writer = RowWriter(self._job.layout, chunks.roofline, alone_us)
        self.blocks = Blocks(chunks, self.writer)
        self._tables: dict[Hashable, TaskBlock] = {}
        self._task_count = 0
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

    def probe(self) -> PipelineGraph:
        """Each stage runs each kind of its passes once, with no sends."""
        numbers: dict[Hashable, int] = {}
        tables: list[TaskBlock] = []
        block = []
        for key in self.probed:
            if (alike := self._alike(key)) not in numbers:
                numbers[alike] = len(tables)
                tables.append(self._table(key))
            block.append(numbers[alike])
        stage = np.array([key.chunk for key in self.probed]) % self._job.parallel.pp
        passes = Passes(stage, np.array(block), np.full(len(stage), NONE))
        return pipeline_graph(tables, self.writer.communications, passes, self._ranks)

    def step(self, order: Order, folded_us: Mapping[PassKey, float]) -> StepGraph:
        """A pass with a time in `folded_us` becomes one task of that length."""
        job, stages, is_outer = self._job, self._job.parallel.pp, self._outer(order)
        keys, block = self._distinct(order, is_outer)
        tables = [self._pass_table(key, folded_us.get(key)) for key in keys]

        # A stage has an opening pass, those of the order, and its closing passes. A chunk's last
        # pass is followed by the time that its reductions take from the stage's later passes.
        has_later = np.diff(order.stage, append=stages) == 0
        is_trailed = is_outer & (order.kind != PassKind.FORWARD) & has_later
        added = order.stage * (1 + _CLOSING_PASSES) + 1 + np.cumsum(is_trailed) - is_trailed
        pass_of = np.arange(len(block)) + added
        count = pass_of[-1] + 1 + _CLOSING_PASSES
        start = pass_of[np.searchsorted(order.stage, np.arange(stages))] - 1
        reduce = np.r_[start[1:], count] - _CLOSING_PASSES
        tie, update = reduce + 1, reduce + 2
        stage = np.arange(stages).repeat(np.diff(start, append=count))
        passes = Passes(stage, np.empty(count, np.int64), np.full(count, NONE))
        passes.block[pass_of] = block
        passes.receives_from[pass_of] = self._senders(order, pass_of)

        others = np.r_[np.c_[start, reduce, tie, update].ravel(), pass_of[is_trailed] + 1]
        passes.block[others] = len(tables) + np.arange(len(others))
        tables += [table for own in range(stages) for table in self._outer_tables(own)]
        trailing = map(self.blocks.data.trailing, order.chunk[is_trailed].tolist())
        tables += [block_of([self.writer.slowed(each)]) for each in trailing]
        if not job.pipeline.schedule.is_zero_bubble:
            # No stage can update its weights until the norm of all gradients is known.
            passes.receives_from[tie[:-1]] = tie[1:]
            passes.receives_from[update[1:]] = tie[0]
        graph = pipeline_graph(
            tables,
            self.writer.communications,
            passes,
            self._ranks,
            sends_block=not job.pipeline.p2p_overlap,
        )
        folded = np.array([self.probed[key] if key in folded_us else NONE for key in keys])
        return StepGraph(graph, pass_of, folded[block])

    def _distinct(self, order: Order, is_outer: Flags) -> tuple[list[PassKey], Longs]:
        """The keys of the order's passes, and each entry's index among them."""
        shape = (len(self._job.chunks), len(PassKind), self._job.pipeline.sp_splits, 2)
        code = np.ravel_multi_index((order.chunk, order.kind, order.slice, is_outer), shape)
        distinct, index = np.unique(code, return_inverse=True)
        columns = zip(*(each.tolist() for each in np.unravel_index(distinct, shape)), strict=True)
        return [PassKey(c, PassKind(k), s, bool(o)) for c, k, s, o in columns], index

    def _alike(self, key: PassKey) -> Hashable:
        """Equal for passes with the same tasks."""
        return key if key.is_outer else (self._chunks.contents[key.chunk], key.chunk > 0, *key[1:])

    def _table(self, key: PassKey) -> TaskBlock:
        if (alike := self._alike(key)) not in self._tables:
            parts = list(self.blocks.rows(key))
            self._task_count += sum(map(len, parts))
            check_task_count(self._task_count)
            self._tables[alike] = block_of(parts)
        return self._tables[alike]

    def _pass_table(self, key: PassKey, folded_us: float | None) -> TaskBlock:
        if folded_us is None:
            return joined_blocks([self._table(key), block_of(self.blocks.send_rows(key))])
        return block_of(
            [np.array([[0, folded_us, NONE, 0, NONE, 0, 0]]), *self.blocks.send_rows(key)]
        )

    def _outer_tables(self, stage: int) -> list[TaskBlock]:
        data, rows = self.blocks.data, self.blocks.data_rows
        tied = data.tie_embeddings() if stage == 0 else []
        parts = rows(data.start(stage)), rows([*data.reduce(stage)]), rows(tied)
        return [block_of([each]) for each in (*parts, rows([*data.update(stage)], "optimizer"))]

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

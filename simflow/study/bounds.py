"""Times that a layout's step cannot beat, found without simulating it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np

from simflow.study.message_times import TimeOf
from simflow.training.blocks import Blocks, PassKey, layer_steps
from simflow.training.chunks import Chunks, Slot
from simflow.training.data_parallel import COPY_GROUPS, DataParallelSteps
from simflow.training.options import Pipeline
from simflow.training.schedules import PassKind
from simflow.training.steps import Compute, Message, Step
from simflow.training.tape import Rows, Tape
from simflow.workload.graph import NONE, Lane
from simflow_native.jit import Floats

_WHOLE = (PassKind.FORWARD, PassKind.BACKWARD)
_SPLIT = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)


class Staging(NamedTuple):
    """Where a pipeline's layers are, whatever they cost."""

    pipeline: Pipeline
    stages: int
    slots: tuple[Slot, ...]
    counts: Floats
    """Of each slot, by chunk."""
    stage_counts: list[list[float]]

    @classmethod
    def of(cls, chunks: Chunks) -> Self:
        contents = dict.fromkeys(chunks.contents)
        slots = tuple(dict.fromkeys(slot for content in contents for slot in content))
        counts = {content: [*map(content.count, slots)] for content in contents}
        by_chunk = np.array([counts[content] for content in chunks.contents], np.float64)
        stages = chunks.job.parallel.pp
        by_stage = by_chunk.reshape(-1, stages, len(slots)).sum(axis=0)
        return cls(chunks.job.pipeline, stages, slots, by_chunk, by_stage.tolist())


class PipelineBound(NamedTuple):
    any_stage_us: float
    """That the busiest stage works."""
    first_stage_us: float
    """Until the first stage's last pass ends."""


class LayerTimes:
    """Of the layers of `chunks`, each with the GPU and the links to itself."""

    def __init__(self, chunks: Chunks, time_of: TimeOf) -> None:
        self._chunks, self._time_of = chunks, cache(partial(time_of, chunks.job.layout))
        self._tape = Tape(
            chunks.job.layout, chunks.roofline, lambda sent: self._time_of(sent).slowest_us
        )

    def work_us(self, slots: Iterable[Slot]) -> float:
        """Of one micro-batch. Splitting a backward pass never shortens it."""
        counts = Counter(slots).items()
        return sum(n * sum(self.slot_us(slot, kind)) for slot, n in counts for kind in _WHOLE)

    def sharded_us(self) -> float:
        """Of one slice on the first chunk, with the DP traffic that its passes start."""
        blocks, schedule = Blocks(self._chunks, self._tape), self._chunks.job.pipeline.schedule
        passes = (PassKey(0, kind, 0) for kind in (_SPLIT if schedule.is_zero_bubble else _WHOLE))
        return sum(self._alone_us(np.concatenate([*blocks.rows(key)])) for key in passes)

    def pipeline_bound(self, staging: Staging, micro_batches: int) -> PipelineBound:
        """A stage must do its work, after a first pass has come down and before a last goes up."""
        pipeline, stages = staging.pipeline, staging.stages
        kinds = _SPLIT if pipeline.schedule.is_zero_bubble else _WHOLE
        slot_us = np.array([[self.slot_us(s, kind) for kind in kinds] for s in staging.slots])
        pass_us = (staging.counts @ slot_us.reshape(len(slot_us), -1)).reshape(
            -1, *slot_us.shape[1:]
        )
        pass_us += self._chunks.roofline.common.pass_us * (stages > 1)  # By chunk, kind and slice.
        work_us = micro_batches * pass_us.reshape(pipeline.vpp, stages, -1).sum((0, 2))
        # The first slice is the first to go forward, and the last to go back.
        trip_us = pass_us[:stages, :2, 0].sum(axis=1)
        outside_us = np.cumsum(trip_us) - trip_us
        if pipeline.nanopipe or pipeline.recompute_early:  # These work while they would wait.
            first_us = work_us[0]
        elif pipeline.schedule.is_zero_bubble:
            # Until its first gradient is back, the first stage can only fill its memory.
            stored = min(pipeline.schedule.most_stored(stages), micro_batches)
            idle_us = max(trip_us[1:].sum() - (stored - 1) * pass_us[0, 0, 0], 0)
            # Only weight gradients can be put off until the last gradient is back.
            back_us = (outside_us + micro_batches * trip_us).max() + pass_us[0, 2, 0]
            first_us = max(work_us[0] + idle_us, back_us)
        else:
            first_us = (outside_us + work_us).max()
        return PipelineBound(float(work_us.max()), float(first_us))

    def slot_us(self, slot: Slot, kind: PassKind) -> list[float]:
        """By slice."""
        chunks, kinds = self._chunks, [kind]
        if chunks.job.pipeline.recompute_early and kind in (_WHOLE[1], _SPLIT[1]):
            kinds.append(PassKind.RECOMPUTE)
        return [
            sum(self._alone_us(self._tape.rows("", layer_steps(chunks, slot, k, p))) for k in kinds)
            for p in range(len(chunks.makers))
        ]

    def _alone_us(self, rows: Rows) -> float:
        """Each lane runs its ops in turn, and the foreground joins the others where it says."""
        communications, now_us = list(self._tape.communications), 0.0
        ends_us: dict[int, list[float]] = defaultdict(list)
        for lane, compute_us, sent, tail_us, _, joins, pending in rows.tolist():
            time_us = compute_us + tail_us
            if sent != NONE:
                time_us += self._time_of(communications[int(sent)]).least_us
            if lane != Lane.FOREGROUND:
                ends_us[lane].append(max([now_us, *ends_us[lane][-1:]]) + time_us)
            elif len(ends_us[joins]) > pending:
                now_us = max(now_us, ends_us[joins][-1 - int(pending)]) + time_us
            else:
                now_us += time_us
        return now_us


def step_bound_us(chunks: Chunks, passes: PipelineBound, time_of: TimeOf) -> float:
    """With what the first stage sends for DP, and its update."""
    job, data = chunks.job, DataParallelSteps(chunks)

    def time_us(step: Step) -> float:
        if isinstance(step, Message) and step.communication.group in COPY_GROUPS:
            return time_of(job.layout, step.communication).least_us
        return step.time_us if isinstance(step, Compute) else 0.0

    ready_us = passes.first_stage_us + sum(map(time_us, data.reduce(0)))
    if data.reduces_every_pass:
        sharded_us = job.batch.micro_batches * LayerTimes(chunks, time_of).sharded_us()
        ready_us = max(ready_us, sharded_us)
    return max(passes.any_stage_us, ready_us + sum(map(time_us, data.update(0))))

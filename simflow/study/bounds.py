"""Times that a layout's step cannot beat, found without simulating it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np

from simflow.training.blocks import layer_steps
from simflow.training.chunks import Chunks, Slot
from simflow.training.data_parallel import COPY_GROUPS, DataParallelSteps
from simflow.training.names import Schedule
from simflow.training.options import Pipeline
from simflow.training.schedules import PassKind
from simflow.training.steps import Compute, Message, Start, Step
from simflow.training.tape import Rows, Tape
from simflow.workload.graph import NONE, Lane
from simflow.workload.groups import ParallelLayout
from simflow.workload.trace import Communication
from simflow_native.jit import Floats

LeastUs = Callable[[ParallelLayout, Communication], float]

_WHOLE = (PassKind.FORWARD, PassKind.BACKWARD)
_SPLIT = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)


class Staging(NamedTuple):
    """Where a pipeline's layers are, whatever they cost."""

    pipeline: Pipeline
    stages: int
    slots: tuple[Slot, ...]
    counts: Floats
    """Of each slot, by chunk."""

    @classmethod
    def of(cls, chunks: Chunks) -> Self:
        contents = dict.fromkeys(chunks.contents)
        slots = tuple(dict.fromkeys(slot for content in contents for slot in content))
        counts = {content: [*map(content.count, slots)] for content in contents}
        by_chunk = np.array([counts[content] for content in chunks.contents], np.float64)
        return cls(chunks.job.pipeline, chunks.job.parallel.pp, slots, by_chunk)


class PipelineBound(NamedTuple):
    any_stage_us: float
    """That the busiest stage works."""
    first_stage_us: float
    """Until the first stage's last pass ends."""


class LayerTimes:
    """Of the layers of `chunks`, each with the GPU and the links to itself."""

    def __init__(self, chunks: Chunks, least_us: LeastUs) -> None:
        self._chunks, self._least_us = chunks, partial(least_us, chunks.job.layout)
        self._tape = Tape(chunks.job.layout, chunks.roofline, self._least_us)
        self._by_slice_us = cache(self._slot_us)

    def work_us(self, slots: Iterable[Slot]) -> float:
        """Of one micro-batch. Splitting a backward pass never shortens it."""
        return sum(sum(self._by_slice_us(slot, kind)) for slot in slots for kind in _WHOLE)

    def pipeline_bound(self, staging: Staging, micro_batches: int) -> PipelineBound:
        """A stage must do its work, after a first pass has come down and before a last goes up."""
        pipeline, stages = staging.pipeline, staging.stages
        kinds = _SPLIT if pipeline.schedule.is_zero_bubble else _WHOLE
        slot_us = np.array([[self._by_slice_us(s, kind) for kind in kinds] for s in staging.slots])
        pass_us = (staging.counts @ slot_us.reshape(len(slot_us), -1)).reshape(
            -1, *slot_us.shape[1:]
        )
        pass_us += self._chunks.roofline.common.pass_us * (stages > 1)  # By chunk, kind and slice.
        work_us = micro_batches * pass_us.reshape(pipeline.vpp, stages, -1).sum((0, 2))
        # The first slice is the first to go forward, and the last to go back.
        trip_us = pass_us[:stages, :2, 0].sum(axis=1)
        if pipeline.nanopipe or pipeline.recompute_early:  # These work while they would wait.
            first_us = work_us[0]
        elif pipeline.schedule.is_zero_bubble:
            # Until its first gradient is back, the first stage can only fill its memory.
            stored = min(stages * (2 if pipeline.schedule is Schedule.ZB_2P else 1), micro_batches)
            first_us = work_us[0] + max(trip_us[1:].sum() - (stored - 1) * pass_us[0, 0, 0], 0)
        else:
            first_us = (np.cumsum(trip_us) - trip_us + work_us).max()
        return PipelineBound(float(work_us.max()), float(first_us))

    def _slot_us(self, slot: Slot, kind: PassKind) -> list[float]:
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
        ends_us: dict[int, list[float]] = defaultdict(lambda: [0.0])
        for lane, compute_us, sent, tail_us, _, joins, pending in rows.tolist():
            sent_us = 0.0 if sent == NONE else self._least_us(communications[int(sent)])
            time_us = compute_us + sent_us + tail_us
            if lane == Lane.FOREGROUND:
                now_us = max(now_us, ends_us[joins][-1 - int(pending)]) + time_us
            else:
                ends_us[lane].append(max(ends_us[lane][-1], now_us) + time_us)
        return now_us


def step_bound_us(chunks: Chunks, passes: PipelineBound, least_us: LeastUs) -> float:
    """With what the first stage sends for DP, and its update."""
    job, data = chunks.job, DataParallelSteps(chunks)

    @cache
    def sent_us(sent: Communication) -> float:
        is_for_dp = sent.group in COPY_GROUPS and job.layout.size(sent.group) > 1
        return least_us(job.layout, sent) if is_for_dp else 0.0

    def traffic_us(steps: Iterable[Step]) -> float:
        messages = (each.message if isinstance(each, Start) else each for each in steps)
        return sum(sent_us(each.communication) for each in messages if isinstance(each, Message))

    ready_us = passes.first_stage_us + traffic_us(data.reduce(0))
    if data.reduces_every_pass:
        around = [*data.forward(0, False), *data.backward(0, False, True, True)]
        pass_us = sum(traffic_us([*each.before, *each.after]) for each in around)
        ready_us = max(ready_us, job.batch.micro_batches * pass_us)
    update = list(data.update(0))
    update_us = traffic_us(update) + sum(s.time_us for s in update if isinstance(s, Compute))
    return max(passes.any_stage_us, ready_us + update_us)

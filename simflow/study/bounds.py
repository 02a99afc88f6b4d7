"""Times that a layout's step cannot beat, found without simulating it."""

from collections import defaultdict
from functools import cache, partial

import numpy as np

from simflow.engine.bounds import bound_us_per_byte
from simflow.engine.cluster import Cluster
from simflow.names import Group
from simflow.training.blocks import layer_steps
from simflow.training.chunks import Chunks, Slot
from simflow.training.data_parallel import DataParallelSteps
from simflow.training.names import Schedule
from simflow.training.schedules import PassKind
from simflow.training.steps import Compute, Message, Start
from simflow.training.tape import Rows, Tape
from simflow.workload.graph import NONE, Lane
from simflow.workload.groups import ParallelLayout
from simflow.workload.trace import Communication
from simflow_native.jit import Floats

_MOST_EFFICIENCY = 1.25  # A profile may take NVLink up to its line rate.


class Bounds:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[object, float] = {}

    def least_us(self, layout: ParallelLayout, sent: Communication) -> float:
        """Inside NVLink domains, groups do not meet, so their time alone is exact. On the network,
        it is what the hardware allows."""
        key = (layout.identity(sent.group), sent)
        if key not in self._known:
            cluster = self._cluster
            library = cluster.library_for(layout, sent.group, 1)
            if library.communicator.spans_domains:
                per_byte = bound_us_per_byte(library, sent.collective) / _MOST_EFFICIENCY
                self._known[key] = sent.size_bytes * per_byte
            else:
                (self._known[key],) = cluster.times_us(library, sent.collective, [sent.size_bytes])
        return self._known[key]


class LayerBounds:
    """For all layouts that have the layers of `chunks`."""

    def __init__(self, chunks: Chunks, bounds: Bounds) -> None:
        self.chunks, self._bounds = chunks, bounds
        self._least_us = partial(bounds.least_us, chunks.job.layout)
        self._tape = Tape(chunks.job.layout, chunks.roofline, self._least_us)
        self._layer_us = cache(self._one_layer_us)

    def spread_evenly_us(self, global_batch: int) -> float:
        """If there were no bubble and no DP traffic. `chunks` must have one stage."""
        job, slots = self.chunks.job, self.chunks.contents[0]
        whole = self._work_us(slots, (PassKind.FORWARD, PassKind.BACKWARD))
        split = self._work_us(
            slots, (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)
        )
        return min(whole, split) * global_batch / job.batch.micro_batch / job.parallel.dp

    def step_us(self, chunks: Chunks) -> float:
        """A stage must do its work, after a first pass has come down and before a last goes up."""
        job, stages = chunks.job, chunks.job.parallel.pp
        is_split = job.pipeline.schedule.is_zero_bubble
        kinds = [PassKind.FORWARD, PassKind.INPUT_GRADIENT if is_split else PassKind.BACKWARD]
        kinds += [PassKind.WEIGHT_GRADIENT] * is_split
        pass_us = self._pass_us(chunks, kinds)
        work_us = job.batch.micro_batches * pass_us.reshape(-1, stages, pass_us[0].size).sum((0, 2))
        before_us, after_us, traffic_us = self._data_parallel_us(chunks)
        # The first slice is the first to go forward, and the last to go back.
        round_us = pass_us[:stages, :2, 0].sum(axis=1)
        if is_split:
            stored = min(
                stages * (1 + (job.pipeline.schedule is Schedule.ZB_2P)), job.batch.micro_batches
            )
            work_us[0] += max(round_us.sum() - round_us[0] - (stored - 1) * pass_us[0, 0, 0], 0)
            return max(float(work_us.max()), work_us[0] + before_us + after_us, traffic_us)
        if job.pipeline.nanopipe or job.pipeline.recompute_early:
            return float(work_us.max())
        longest_us = float((np.cumsum(round_us) - round_us + work_us).max())
        return max(longest_us + before_us, traffic_us) + after_us

    def _pass_us(self, chunks: Chunks, kinds: list[PassKind]) -> Floats:
        """By chunk, kind and slice."""
        pieces, host_us = (
            range(len(chunks.makers)),
            chunks.roofline.common.pass_us * (chunks.job.parallel.pp > 1),
        )
        by_content = {
            content: [
                [host_us + sum(self._layer_us(s, k, p) for s in content) for p in pieces]
                for k in kinds
            ]
            for content in set(chunks.contents)
        }
        return np.array([by_content[content] for content in chunks.contents])

    def _work_us(self, slots: tuple[Slot, ...], kinds: tuple[PassKind, ...]) -> float:
        return sum(self._layer_us(slot, kind, 0) for slot in slots for kind in kinds)

    def _data_parallel_us(self, chunks: Chunks) -> tuple[float, float, float]:
        """On the first stage: the exposed reduction, the update, and all that passes send."""
        data, layout = DataParallelSteps(chunks), chunks.job.layout

        def time_us(step: object) -> float:
            if isinstance(step, Compute):
                return step.time_us
            sent = step.message if isinstance(step, Start) else step
            if not isinstance(sent, Message) or layout.size(sent.communication.group) == 1:
                return 0.0
            return (
                self._bounds.least_us(layout, sent.communication)
                if sent.communication.group is not Group.TP
                else 0.0
            )

        traffic_us = 0.0
        if data.reduces_every_pass:
            passes = [*data.forward(0, False), *data.backward(0, False, True, True)]
            sent = (
                s
                for each in passes
                for s in (*each.before, *each.after)
                if not isinstance(s, Compute)
            )
            traffic_us = chunks.job.batch.micro_batches * sum(map(time_us, sent))
        return sum(map(time_us, data.reduce(0))), sum(map(time_us, data.update(0))), traffic_us

    def _one_layer_us(self, slot: Slot, kind: PassKind, piece: int) -> float:
        return self._alone_us(self._tape.rows("", layer_steps(self.chunks, slot, kind, piece)))

    def _alone_us(self, rows: Rows) -> float:
        communications, now_us = list(self._tape.communications), 0.0
        ends_us: dict[int, list[float]] = defaultdict(lambda: [0.0])
        for lane, compute_us, sent, tail_us, _, joins, pending in rows.tolist():
            time_us = (
                compute_us
                + tail_us
                + (self._least_us(communications[int(sent)]) if sent != NONE else 0)
            )
            if lane != Lane.FOREGROUND:
                ends_us[lane].append(max(ends_us[lane][-1], now_us) + time_us)
            else:
                now_us = max(now_us, ends_us[joins][-1 - int(pending)]) + time_us
        return now_us

"""Bounds on a layout's step time and memory, found without simulating it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from simflow.analysis.bottlenecks import bound_us_per_byte
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import BACKENDS, collective_time_us
from simflow.graph.tasks import NONE
from simflow.names import Engine, Group
from simflow.study.plan.layouts import Space, Values
from simflow.topology.links import Tier
from simflow.training.model.actions import Action, Compute, Message
from simflow.training.model.layers import COPY_GROUPS, Tally
from simflow.training.options import Mlp, Pipeline, Recompute
from simflow.training.pipeline.chunks import Chunks, Slot
from simflow.training.pipeline.data_parallel import DataParallelActions
from simflow.training.pipeline.memory import copy_bytes, pass_bytes
from simflow.training.pipeline.optimizer import Shards, state_bytes
from simflow.training.pipeline.passes import Blocks, PassKey, layer_actions
from simflow.training.pipeline.rows import Rows, RowWriter
from simflow.training.pipeline.schedules import PassKind
from simflow.training.shapes import LayerShape
from simflow.workload.groups import ParallelLayout
from simflow.workload.pipeline import Lane
from simflow.workload.placement import Placed, PlacedLayout
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Floats

_MOST_EFFICIENCY = 1.25  # A profile may take NVLink up to its line rate.
T = TypeVar("T")
_WHOLE = (PassKind.FORWARD, PassKind.BACKWARD)
_SPLIT = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)


class MessageTime(NamedTuple):
    least_us: float
    """On any stage."""
    slowest_us: float
    """As on the slowest stage, by which a step judges what the host's launches cost."""


TimeOf = Callable[[ParallelLayout, GroupCollective], MessageTime]


class _Groups(NamedTuple):
    are_alike: bool
    network_us_per_byte: float | None
    """None inside NVLink domains."""


class MessageTimes:
    """They are from streams under any backend, since a search asks for thousands."""

    def __init__(self, cluster: Cluster, placed: Placed) -> None:
        self._cluster, self._gpus = cluster, placed.gpus
        self._alone: dict[Hashable, MessageTime] = {}
        self._groups: dict[Hashable, _Groups] = {}
        self._has_even_nvlink = _is_even(cluster, Tier.INTRA) and not cluster.settings.slow_gpu
        self._has_even_nics = _is_even(cluster, Tier.NIC)

    def rough(self, layout: ParallelLayout, sent: GroupCollective) -> MessageTime:
        """For any number of stages. It is exact inside an NVLink domain, where groups do not meet,
        and on the network it is what the hardware allows."""
        if (key := (layout.identity(sent.group), sent.collective)) not in self._groups:
            self._groups[key] = self._groups_of(layout, sent)
        are_alike, us_per_byte = self._groups[key]
        if not are_alike:  # The slowest group then says nothing of another stage.
            return self._alone_in(layout, sent, 1)._replace(least_us=0.0)
        if us_per_byte is None:
            return self._alone_in(layout, sent, 1)
        return MessageTime(us_per_byte * sent.size_bytes, us_per_byte * sent.size_bytes)

    def exact(self, layout: ParallelLayout, sent: GroupCollective) -> MessageTime:
        """With no other traffic. It costs as much as routing the groups."""
        return self._alone_in(layout, sent, layout.pp)

    def _groups_of(self, layout: ParallelLayout, sent: GroupCollective) -> _Groups:
        library = self._cluster.library(PlacedLayout(layout, self._gpus).members(sent.group, 1))
        are_alike = self._has_even_nvlink and not np.ptp(library.communicator.segment_size)
        if not library.communicator.spans_domains:
            return _Groups(are_alike, None)
        us_per_byte = bound_us_per_byte(library, sent.collective) / _MOST_EFFICIENCY
        return _Groups(are_alike and self._has_even_nics, us_per_byte)

    def _alone_in(self, layout: ParallelLayout, sent: GroupCollective, stages: int) -> MessageTime:
        if (key := (layout.identity(sent.group), sent, stages)) not in self._alone:
            communication = PlacedLayout(layout, self._gpus).communication(sent, stages)
            by_part_us = collective_time_us(communication, self._cluster, BACKENDS[Engine.STREAMS])
            self._alone[key] = MessageTime(float(by_part_us.min()), float(by_part_us.max()))
        return self._alone[key]


def _is_even(cluster: Cluster, tier: Tier) -> bool:
    """Whether every server has the same bandwidth and latency in this tier, GPU by GPU."""
    fabric, links = cluster.fabric, cluster.links
    is_own = (links.tier == tier) & (links.tail < fabric.gpus)
    size = fabric.servers * fabric.gpus_per_server
    by_gpu = (
        np.bincount(links.tail[is_own], each[is_own], size).reshape(fabric.servers, -1)
        for each in (links.gbps, links.latency_us)
    )
    return all(np.allclose(each, each[0]) for each in by_gpu)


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
        self._writer = RowWriter(
            chunks.job.layout, chunks.roofline, lambda sent: self._time_of(sent).slowest_us
        )

    def work_us(self, slots: Iterable[Slot]) -> float:
        """Of one micro-batch. Splitting a backward pass never shortens it."""
        counts = Counter(slots).items()
        return sum(n * sum(self.slot_us(slot, kind)) for slot, n in counts for kind in _WHOLE)

    def sharded_us(self) -> float:
        """Of one slice on the first chunk, with the DP traffic that its passes start."""
        blocks, schedule = Blocks(self._chunks, self._writer), self._chunks.job.pipeline.schedule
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
        pass_us += self._chunks.roofline.common.pass_us * (
            stages > 1 and not self._chunks.roofline.is_one_graph
        )  # By chunk, kind and slice.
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
            sum(
                self._alone_us(self._writer.rows("", layer_actions(chunks, slot, k, p)))
                for k in kinds
            )
            for p in range(len(chunks.makers))
        ]

    def _alone_us(self, rows: Rows) -> float:
        """Each lane runs its tasks in turn, and the foreground joins the others where it says."""
        communications, now_us = list(self._writer.communications), 0.0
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
    job, data = chunks.job, DataParallelActions(chunks)

    def time_us(action: Action) -> float:
        if isinstance(action, Message) and action.communication.group in COPY_GROUPS:
            return time_of(job.layout, action.communication).least_us
        return action.time_us if isinstance(action, Compute) else 0.0

    ready_us = passes.first_stage_us + sum(map(time_us, data.reduce(0)))
    if data.reduces_every_pass:
        sharded_us = job.batch.micro_batches * LayerTimes(chunks, time_of).sharded_us()
        ready_us = max(ready_us, sharded_us)
    return max(passes.any_stage_us, ready_us + sum(map(time_us, data.update(0))))


class LayoutFamily:
    """`plain` is the family on one stage, once for each way in which it may split experts.

    `known` holds the costs of layers, most of which several families have in common.
    """

    def __init__(
        self, space: Space, plain: list[Chunks], time_of: TimeOf, known: dict[Hashable, Any]
    ) -> None:
        self._space, self._plain = space, plain
        self._layers = [_SharedLayers(chunks, time_of, known) for chunks in plain]

    def spread_evenly_us(self) -> float:
        """If there were no bubble and no DP traffic."""
        job, slots = self._plain[0].job, self._plain[0].contents[0]
        if self._space.fixed.get("recompute_early"):  # A pipeline then keeps its last layer.
            slots = tuple(Slot(slot.kind) for slot in slots)
        batches: float = self._space.global_batch / job.batch.micro_batch / job.parallel.dp
        return batches * min(each.work_us(slots) for each in self._layers)

    def pipeline_bound(self, staging: Staging, micro_batches: int) -> PipelineBound:
        bounds = [each.pipeline_bound(staging, micro_batches) for each in self._layers]
        return PipelineBound(*map(min, zip(*bounds, strict=True)))

    def least_bytes(self, staging: Staging, member: Values) -> float:
        """Of the first stage, or of one that is past an MoE model's dense layers."""
        stages = {0, staging.stages // 4}
        return min(
            max(self._stage_bytes(layers, staging, stage, member) for stage in stages)
            for layers in self._layers
        )

    def _stage_bytes(
        self, layers: "_SharedLayers", staging: Staging, stage: int, member: Values
    ) -> float:
        counts = zip(staging.slots, staging.stage_counts[stage], strict=True)
        sizes = [(count, layers.sizes(slot)) for slot, count in counts]
        stored_bytes = sum(count * each[1] for count, each in sizes)
        data, state = self._space.data_parallel(member["zero"]), 0.0
        for group, copies in zip(COPY_GROUPS, layers.copies, strict=True):
            tally = Tally.of((count, each[0][group]) for count, each in sizes)
            shards = Shards(copies / staging.stages, copies / staging.stages)
            state += sum(state_bytes(data, tally, shards, layers.copy_bytes))
        # Under any schedule, a stage stores a slice for itself and for each stage after it.
        batches = max((staging.stages - stage) // member["sp_splits"], 1)
        return state + min(batches, int(member["micro_batches"])) * stored_bytes


class _SharedLayers(LayerTimes):
    def __init__(self, chunks: Chunks, time_of: TimeOf, known: dict[Hashable, Any]) -> None:
        super().__init__(chunks, time_of)
        job, parallel, self._known = chunks.job, chunks.job.parallel, known
        inside = job.kernels.recompute is Recompute.OPERATOR, job.kernels.recompute_modules
        sizes = job.batch.micro_batch, job.pipeline.sp_splits
        self._shape = parallel.tp, parallel.cp, *sizes, inside
        self._moe_shape = *self._shape, parallel.ep, parallel.expert_tp
        self.copies = job.layout.size(Group.DP), job.layout.size(Group.DP_EP)
        self.copy_bytes = copy_bytes(chunks)

    def slot_us(self, slot: Slot, kind: PassKind) -> list[float]:
        slot, find = Slot(slot.kind) if kind is PassKind.FORWARD else slot, super().slot_us
        return self._shared(slot, kind, lambda: find(slot, kind))

    def sizes(self, slot: Slot) -> tuple[dict[Group, Tally], float]:
        """Its weights, and the bytes that it stores for a micro-batch."""

        def find() -> tuple[dict[Group, Tally], float]:
            chunks = self._chunks
            stored = (pass_bytes(chunks, (slot,), piece)[0] for piece in range(len(chunks.makers)))
            return chunks.layer(slot.kind).tally, sum(stored)

        return self._shared(slot, None, find)

    def _shared(self, slot: Slot, kind: PassKind | None, find: Callable[[], T]) -> T:
        is_moe = isinstance(slot.kind, LayerShape) and slot.kind.mlp is Mlp.MOE
        key = self._moe_shape if is_moe else self._shape, slot, kind
        if (found := self._known.get(key)) is None:
            found = self._known[key] = find()
        return found

"""Bounds on a layout's step time and memory, found without simulating it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from math import gcd
from operator import itemgetter, mul
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from simflow.analysis.bottlenecks import bound_us_per_byte
from simflow.engine.backends.base import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import BACKENDS, collective_time_us, retimed
from simflow.graph.tasks import NONE
from simflow.names import Engine, Group
from simflow.study.plan.layouts import OF_FAMILIES, Space, Values
from simflow.topology.faults import healthy
from simflow.topology.links import Tier
from simflow.training.model.actions import Action, Compute, Message, Start
from simflow.training.model.layers import COPY_GROUPS, Tally
from simflow.training.options import Mlp, Pipeline, PipelineSchedule
from simflow.training.pipeline.chunks import Chunks, Slot
from simflow.training.pipeline.data_parallel import DataParallelActions
from simflow.training.pipeline.memory import copy_bytes, pass_bytes
from simflow.training.pipeline.optimizer import Shards, state_bytes
from simflow.training.pipeline.passes import Blocks, PassKey, layer_actions, pair_actions
from simflow.training.pipeline.rows import Rows, RowWriter
from simflow.training.pipeline.schedules import PassKind, fixed_order, with_early_recompute
from simflow.training.shapes import LayerShape
from simflow.training.step import Programs
from simflow.workload.crossing import laid_out
from simflow.workload.groups import ParallelLayout
from simflow.workload.pipeline import Lane, PipelineGraph
from simflow.workload.placement import Placed, PlacedLayout
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Floats, Longs

_MOST_EFFICIENCY = 1.25  # A profile may take NVLink up to its line rate.
T = TypeVar("T")
_WHOLE = (PassKind.FORWARD, PassKind.BACKWARD)
_SPLIT = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)
_OF_EXPERTS = ("ep", "expert_tp", "dispatcher")
_of_experts = itemgetter(*_OF_EXPERTS)
# A slot says whether it is recomputed whole.
_of_any_layer = itemgetter(*(n for n in OF_FAMILIES if n not in (*_OF_EXPERTS, "recompute")))


class MessageTime(NamedTuple):
    least_us: float
    """On any stage."""
    slowest_us: float
    """As on the slowest stage, by which a step judges what the host's launches cost."""


TimeOf = Callable[[ParallelLayout, GroupCollective], MessageTime]


class SlowRank(NamedTuple):
    """The job's slowest GPU, which sets the pace of its stage."""

    rank: int
    speed: float

    @classmethod
    def of(cls, cluster: Cluster, placed: Placed) -> Self | None:
        if cluster.gpu_speed is None or cluster.settings.across:  # Its stage is not known then.
            return None
        speed = cluster.gpu_speed[placed.gpus]
        return cls(int(speed.argmin()), float(speed.min())) if speed.min() < 1 else None

    def stage(self, layout: ParallelLayout, stages: int) -> int:
        together = layout.tp * layout.cp if layout.pp_before_dp else layout.gpus // stages
        return self.rank // together % stages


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
        self._has_even_nvlink = _is_even(cluster, Tier.INTRA)
        self._at_full_speed: MessageTimes | None = None
        if cluster.gpu_speed is not None:
            unslowed = cluster.settings.replace(slow_gpu=())
            self._at_full_speed = MessageTimes(Cluster(healthy(cluster.fabric), unslowed), placed)
        self._has_even_nics = _is_even(cluster, Tier.NIC)

    def rough(self, layout: ParallelLayout, sent: GroupCollective) -> MessageTime:
        """For any number of stages. It is exact inside an NVLink domain, where groups do not meet,
        and on the network it is what the hardware allows."""
        if (key := (self._identity(layout, sent), sent.collective)) not in self._groups:
            self._groups[key] = self._groups_of(layout, sent)
        are_alike, us_per_byte = self._groups[key]
        if not are_alike:  # The slowest group then says nothing of another stage.
            return self._alone_in(layout, sent, 1)._replace(least_us=0.0)
        if us_per_byte is None:  # A slow GPU holds back only its own group.
            least_us = (self._at_full_speed or self)._alone_in(layout, sent, 1).least_us
            return self._alone_in(layout, sent, 1)._replace(least_us=least_us)
        return MessageTime(us_per_byte * sent.size_bytes, us_per_byte * sent.size_bytes)

    def exact(self, layout: ParallelLayout, sent: GroupCollective) -> MessageTime:
        """With no other traffic. It costs as much as routing the groups."""
        return self._alone_in(layout, sent, layout.pp)

    def _identity(self, layout: ParallelLayout, sent: GroupCollective) -> Hashable:
        """Under `across`, where one kind of group lies depends on all the others."""
        return (
            (layout, sent.group) if self._cluster.settings.across else layout.identity(sent.group)
        )

    def _groups_of(self, layout: ParallelLayout, sent: GroupCollective) -> _Groups:
        ranks = laid_out(layout, self._gpus, self._cluster)
        library = self._cluster.library(ranks.members(sent.group, 1))
        are_alike = self._has_even_nvlink and not np.ptp(library.communicator.segment_size)
        if not library.communicator.spans_domains:
            return _Groups(are_alike, None)
        us_per_byte = bound_us_per_byte(library, sent.collective) / _MOST_EFFICIENCY
        return _Groups(are_alike and self._has_even_nics, us_per_byte)

    def _alone_in(self, layout: ParallelLayout, sent: GroupCollective, stages: int) -> MessageTime:
        if (key := (self._identity(layout, sent), sent, stages)) not in self._alone:
            ranks = laid_out(layout, self._gpus, self._cluster)

            def by_part_us(near: bool) -> Floats:
                communication = ranks.communication(sent, stages, near)
                return collective_time_us(communication, self._cluster, BACKENDS[Engine.STREAMS])

            least_us = (far_us := by_part_us(near=False)).min()
            if sent.group is Group.PP and ranks.near_sends(stages).any():
                least_us = min(least_us, by_part_us(near=True).min())
            self._alone[key] = MessageTime(float(least_us), float(far_us.max()))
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


@dataclass(frozen=True, eq=False)
class Staging:
    """Where a pipeline's layers are, whatever they cost."""

    pipeline: Pipeline
    stages: int
    slots: tuple[Slot, ...]
    counts: Floats
    """Of each slot, by chunk."""
    chunks_by_stage: Longs
    stage_counts: list[list[float]]

    @classmethod
    def of(cls, chunks: Chunks) -> Self:
        contents = dict.fromkeys(chunks.contents)
        slots = tuple(dict.fromkeys(slot for content in contents for slot in content))
        counts = {content: [*map(content.count, slots)] for content in contents}
        by_chunk = np.array([counts[content] for content in chunks.contents], np.float64)
        job, own = chunks.job, np.array(chunks.job.chunks_by_stage)
        by_stage = by_chunk[own].sum(axis=1).tolist()
        return cls(job.pipeline, job.parallel.pp, slots, by_chunk, own, by_stage)


class PipelineBound(NamedTuple):
    any_stage_us: float
    """That the busiest stage works."""
    first_stage_us: float
    """Until the first stage's last pass ends."""


class Gathering(NamedTuple):
    """What FSDP adds to each micro-batch, whatever its size."""

    computing_us: float
    sending_us: float

    def bound_us(self, passes: PipelineBound, micro_batches: int) -> float:
        work_us = passes.any_stage_us + micro_batches * self.computing_us
        return max(work_us, micro_batches * self.sending_us)


class LayerTimes:
    """Of the layers of `chunks`, each with the GPU and the links to itself."""

    def __init__(self, chunks: Chunks, time_of: TimeOf, slow: SlowRank | None) -> None:
        self._chunks, self._slow, self._speed = chunks, slow, 1.0
        self._time_of = message_time = cache(partial(time_of, chunks.job.layout))
        self._writer = RowWriter(
            chunks.job.layout, chunks.roofline, lambda sent: message_time(sent).slowest_us
        )

    def on_stage(self, stage: int, stages: int) -> Self:
        """At that stage's pace."""
        if self._slow is None or self._slow.stage(self._chunks.job.layout, stages) != stage:
            return self
        slowed = copy(self)
        slowed._speed = self._slow.speed
        return slowed

    def sharded_us(self) -> float:
        """Of the first chunk, with the DP traffic that its passes start. 0 if there is none."""
        job, blocks = self._chunks.job, Blocks(self._chunks, self._writer)
        if not blocks.data.reduces_every_pass or (job.runs_pairs and job.parallel.pp > 1):
            return 0.0

        def time_us(kind: PassKind) -> float:
            return self._alone_us(np.concatenate([*blocks.rows(PassKey(0, kind, 0))]))

        alone_us = sum(map(time_us, _SPLIT if job.pipeline.schedule.is_zero_bubble else _WHOLE))
        later_us = time_us(PassKind.PAIR) if job.runs_pairs else alone_us
        return alone_us + (job.batch.micro_batches - 1) * later_us

    def gathering(self) -> Gathering:
        """Of a job that gathers its layers, on one stage."""
        data, computing_us, sending_us = DataParallelActions(self._chunks), 0.0, 0.0
        around = [*data.forward(0, False), *data.backward(0, False, True, True)]
        for action, count in Counter(a for each in around for part in each for a in part).items():
            if isinstance(action, Start):
                sending_us += count * self._time_of(action.message.communication).least_us
            computing_us += count * self._alone_us(self._writer.rows("", [action], Lane.GRADIENTS))
        return Gathering(computing_us, sending_us)

    def pipeline_bound(self, staging: Staging, micro_batches: int, pairs: bool) -> PipelineBound:
        """A stage must do its work, after a first pass has come down and before a last goes up."""
        pipeline, stages, roofline = staging.pipeline, staging.stages, self._chunks.roofline
        kinds = _SPLIT if pipeline.schedule.is_zero_bubble else _WHOLE
        slots = staging.slots
        turn_us = roofline.common.pass_us * (stages > 1 and not roofline.is_one_graph)

        def by_chunk(of_slots: Callable[[LayerTimes], ArrayLike]) -> Floats:
            times_us: Floats = staging.counts @ np.reshape(of_slots(self), (len(slots), -1))
            if self._slow:
                stage = self._slow.stage(self._chunks.job.layout, stages)
                own, slowed_us = (
                    staging.chunks_by_stage[stage],
                    of_slots(self.on_stage(stage, stages)),
                )
                times_us[own] = staging.counts[own] @ np.reshape(slowed_us, (len(slots), -1))
            return times_us + turn_us

        pass_us = by_chunk(lambda times: times.slots_us(slots, kinds))
        chunk_us = pass_us.sum(axis=1)[staging.chunks_by_stage]
        pass_us = pass_us.reshape(len(pass_us), len(kinds), -1)  # By chunk, kind and slice.
        work_us = micro_batches * chunk_us.sum(axis=1)
        is_v = pipeline.schedule is PipelineSchedule.DUALPIPE_V
        if pairs:
            paired_us = by_chunk(lambda times: times.paired_us(slots))[:, 0]
            # A chunk's first and last passes have no partner, and interleaving has more such.
            unpaired = np.array([1 if is_v else stages] * (pipeline.vpp - 1) + [1])
            saved_us = chunk_us - paired_us[staging.chunks_by_stage]
            work_us -= saved_us @ (micro_batches - unpaired).clip(0)
        # The first slice is the first to go forward, and the last to go back.
        trip_us = pass_us[:stages, :2, 0].sum(axis=1)
        outside_us = np.cumsum(trip_us) - trip_us
        if (
            pipeline.nanopipe or pipeline.recompute_early or is_v
        ):  # These work while they would wait.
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

    def paired_us(self, slots: tuple[Slot, ...]) -> Sequence[float]:
        """What each slot's two passes take at the least, whichever others they are paired with.

        Each pass gets a share such that no two shares add up to more than their pair's time, and
        none is more than the pass's time alone. The slot that gains most from a pair goes first.
        """
        pair_us = np.array([[self.pair_us(ahead, back) for back in slots] for ahead in slots])
        forward_us, backward_us = np.array(
            [
                (
                    min(self.slot_us(each, _WHOLE[0])[0], self.pair_us(each, None)),
                    min(self.slot_us(each, _WHOLE[1])[0], self.pair_us(None, each)),
                )
                for each in slots
            ]
        ).T
        gains_us = (forward_us + backward_us - pair_us.diagonal()).clip(0)
        first = gains_us.argmax()
        first_us = forward_us[first] - gains_us[first] / 2
        backward_us = np.minimum(backward_us, pair_us[first] - first_us)
        forward_us = np.minimum(forward_us, (pair_us - backward_us).min(axis=1))
        return [*forward_us + backward_us]

    def pair_us(self, ahead: Slot | None, back: Slot | None) -> float:
        return self._alone_us(self._writer.rows("", pair_actions(self._chunks, ahead, back)))

    def slots_us(self, slots: tuple[Slot, ...], kinds: tuple[PassKind, ...]) -> Floats:
        return np.array([[self.slot_us(slot, kind) for kind in kinds] for slot in slots])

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
            time_us = (compute_us + tail_us) / self._speed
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
    return max(passes.any_stage_us, ready_us + sum(map(time_us, data.update(0))))


def uncontended_us(chunks: Chunks, placed: Placed, time_of: TimeOf, slow: SlowRank | None) -> float:
    """The whole step, if no two messages met on a link. Its schedule must have a fixed order."""
    job, message_time = chunks.job, cache(partial(time_of, chunks.job.layout))
    order = with_early_recompute(job, fixed_order(job, job.batch.micro_batches))
    ranks = PlacedLayout(job.layout, placed.gpus)
    programs = Programs(chunks, ranks, lambda sent: message_time(sent).slowest_us, order)

    def timeline_of(graph: PipelineGraph) -> Timeline:
        sent_us = [message_time(each).least_us for each in programs.writer.communications]
        return retimed(graph, graph.tasks.duration_us + graph.per_task(sent_us, 0.0))

    speed = np.ones(job.parallel.pp)
    if slow:
        speed[slow.stage(job.layout, job.parallel.pp)] = slow.speed
    probe = programs.probe().slowed(speed)
    pass_us = probe.pass_times_us(timeline_of(probe))[1].tolist()
    folded_us = dict(zip(programs.probed, pass_us, strict=True))
    return timeline_of(programs.step(order, folded_us, speed).graph).total_us


class LayoutFamily(LayerTimes):
    """`plain` is the family on one stage. `known` holds the costs of layers, most of which several
    families have in common."""

    def __init__(
        self,
        space: Space,
        plain: Chunks,
        time_of: TimeOf,
        slow: SlowRank | None,
        known: dict[Hashable, Any],
    ) -> None:
        super().__init__(plain, time_of, slow)
        job, options, slots = plain.job, plain.job.options, plain.contents[0]
        self._space, self._known = space, known
        self._shape = _of_any_layer(options)
        self._moe_shape = self._shape, _of_experts(options)
        self._weights = job.parallel.tp, job.parallel.ep, job.parallel.expert_tp
        if space.fixed.get("recompute_early"):  # A pipeline then keeps its last layer.
            slots = tuple(Slot(slot.kind) for slot in slots)
        self._counts = Counter(slots)
        self._batches: float = space.global_batch / job.batch.micro_batch / job.parallel.dp

    def computing_us(self) -> float:
        """If no message took any time, and the host could launch a whole step ahead."""

        def kernels(slot: Slot) -> list[float]:
            pieces = range(len(self._chunks.makers))
            passes = (layer_actions(self._chunks, slot, k, p) for k in _WHOLE for p in pieces)
            own = (each for actions in passes for each in actions if isinstance(each, Compute))
            return [*np.sum([(each.time_us, each.launches) for each in own], axis=0)]

        each = [self._shared("kernels", (slot,), partial(kernels, slot)) for slot in self._counts]
        time_us, launches = np.dot([*self._counts.values()], each).tolist()
        return self._batches * self._alone_us(self._writer.rows("", [Compute(time_us, launches)]))

    def spread_evenly_us(self, pairs: bool) -> float:
        """If there were no bubble and no DP traffic. A split backward pass is no shorter."""
        slots = (*self._counts,)
        each_us = self.paired_us(slots) if pairs else self.slots_us(slots, _WHOLE).sum(axis=(1, 2))
        return self._batches * float(np.dot([*self._counts.values()], each_us))

    def least_bytes(self, staging: Staging, member: Values) -> float:
        states = self.state_bytes(staging, member).items()
        return max(state + self._stored_bytes(staging, stage, member) for stage, state in states)

    def slot_us(self, slot: Slot, kind: PassKind) -> list[float]:
        slot, find = Slot(slot.kind) if kind is PassKind.FORWARD else slot, super().slot_us
        return self._shared(kind, (slot,), lambda: find(slot, kind))

    def slots_us(self, slots: tuple[Slot, ...], kinds: tuple[PassKind, ...]) -> Floats:
        return self._shared(kinds, slots, partial(super().slots_us, slots, kinds))

    def paired_us(self, slots: tuple[Slot, ...]) -> Sequence[float]:
        return self._shared("paired", slots, partial(super().paired_us, slots))

    def pair_us(self, ahead: Slot | None, back: Slot | None) -> float:
        return self._shared("pair", (ahead, back), partial(super().pair_us, ahead, back))

    def state_bytes(self, staging: Staging, sharding: Values) -> dict[int, float]:
        """Of the first stage, and of one that is past an MoE model's dense layers."""
        chunks, zero, replicas = self._chunks, sharding["zero"], sharding["dp_replicate"]
        if (key := (self._weights, staging, zero, replicas)) in self._known:
            return cast(dict[int, float], self._known[key])
        data = self._space.data_parallel(zero)
        by_stage = dict.fromkeys((0, staging.stages // 4), 0.0)
        for group, stage in product(COPY_GROUPS, by_stage):
            whole = -(-chunks.job.layout.size(group) // staging.stages)
            shard = whole // gcd(whole, replicas)
            shards = Shards(shard, whole if data.spread_optimizer else shard)
            tallies = (chunks.layer(slot.kind).tally[group] for slot in staging.slots)
            tally = Tally.of(zip(staging.stage_counts[stage], tallies, strict=True))
            by_stage[stage] += sum(state_bytes(data, tally, shards, copy_bytes(chunks)))
        self._known[key] = by_stage
        return by_stage

    def _stored_bytes(self, staging: Staging, stage: int, member: Values) -> float:
        """Under any schedule, a stage stores a slice for itself and for each stage after it."""

        def find(slot: Slot) -> float:
            pieces = range(len(self._chunks.makers))
            return sum(pass_bytes(self._chunks, (slot,), piece)[0] for piece in pieces)

        slots = staging.slots
        each = self._shared("stored", slots, lambda: [*map(find, slots)])
        is_v = staging.pipeline.schedule is PipelineSchedule.DUALPIPE_V  # Its way back stores few.
        counts = staging.counts[stage] if is_v else staging.stage_counts[stage]
        batches = max((staging.stages - stage) // member["sp_splits"], 1)
        return float(min(batches, member["micro_batches"]) * sum(map(mul, counts, each)))

    def _shared(self, what: Hashable, slots: tuple[Slot | None, ...], find: Callable[[], T]) -> T:
        kinds = (each.kind for each in slots if each)
        is_moe = any(isinstance(kind, LayerShape) and kind.mlp is Mlp.MOE for kind in kinds)
        key = self._moe_shape if is_moe else self._shape, what, slots, self._speed
        if (found := self._known.get(key)) is None:
            found = self._known[key] = find()
        return found

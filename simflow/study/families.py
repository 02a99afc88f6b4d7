"""Quick bounds on time and memory for the layouts of a family, without making their jobs."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from simflow.names import Group
from simflow.study.bounds import LayerTimes, PipelineBound, Staging
from simflow.study.layouts import Space, Values
from simflow.study.message_times import TimeOf
from simflow.training.chunks import Chunks, Slot
from simflow.training.layers import LayerKind
from simflow.training.memory import pass_bytes, state_bytes
from simflow.training.names import Recompute
from simflow.training.schedules import PassKind

T = TypeVar("T")


class Family:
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
        dense = expert = stored_bytes = 0.0
        for slot, count in zip(staging.slots, staging.stage_counts[stage], strict=True):
            sizes = layers.sizes(slot)
            dense, expert = dense + count * sizes[0], expert + count * sizes[1]
            stored_bytes += count * sizes[2]
        own = (dense / layers.copies[0] + expert / layers.copies[1]) * staging.stages
        # Under any schedule, a stage stores a slice for itself and for each stage after it.
        batches = max((staging.stages - stage) // member["sp_splits"], 1)
        state = state_bytes(self._space.data_parallel(member["zero"]), dense + expert, own)
        return sum(state) + min(batches, int(member["micro_batches"])) * stored_bytes


class _SharedLayers(LayerTimes):
    def __init__(self, chunks: Chunks, time_of: TimeOf, known: dict[Hashable, Any]) -> None:
        super().__init__(chunks, time_of)
        job, parallel, self._known = chunks.job, chunks.job.parallel, known
        is_selective = job.kernels.recompute is Recompute.SELECTIVE
        sizes = job.batch.micro_batch, job.pipeline.sp_splits
        self._shape = parallel.tp, parallel.cp, *sizes, is_selective
        self._moe_shape = *self._shape, parallel.ep, parallel.expert_tp
        self.copies = job.layout.size(Group.DP), job.layout.size(Group.DP_EP)

    def slot_us(self, slot: Slot, kind: PassKind) -> list[float]:
        slot, find = Slot(slot.kind) if kind is PassKind.FORWARD else slot, super().slot_us
        return self._shared(slot, kind, lambda: find(slot, kind))

    def sizes(self, slot: Slot) -> tuple[int, int, float]:
        """Its weights, its experts' weights, and the bytes that it stores for a micro-batch."""

        def find() -> tuple[int, int, float]:
            chunks, weights = self._chunks, self._chunks.layer(slot.kind).weights
            stored = (pass_bytes(chunks, (slot,), piece)[0] for piece in range(len(chunks.makers)))
            return sum(weights[Group.DP]), sum(weights[Group.DP_EP]), sum(stored)

        return self._shared(slot, None, find)

    def _shared(self, slot: Slot, kind: PassKind | None, find: Callable[[], T]) -> T:
        key = self._moe_shape if slot.kind is LayerKind.MOE else self._shape, slot, kind
        if (found := self._known.get(key)) is None:
            found = self._known[key] = find()
        return found

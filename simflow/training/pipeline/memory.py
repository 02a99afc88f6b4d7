"""What each stage holds in GPU memory at its peak."""

from typing import NamedTuple

import numpy as np

from simflow.training.model.actions import ELEMENT_BYTES
from simflow.training.model.operators import Memory
from simflow.training.options import DataParallel, Sharding
from simflow.training.pipeline.chunks import Chunks, Content, Redo
from simflow.training.pipeline.data_parallel import COPY_GROUPS
from simflow.training.pipeline.schedules import Order, PassKind
from simflow_native.jit import Floats

GIB = 1 << 30
_FLOAT_BYTES = 4
_ADAM_BYTES = 3 * _FLOAT_BYTES  # The fp32 weight, and two moments.


class Held(NamedTuple):
    """Bytes that PyTorch has allocated, per stage."""

    weights: Floats
    gradients: Floats
    optimizer: Floats
    activations: Floats
    workspace: Floats
    """Recomputed layers, gathered weights and the tensors of the running operator."""

    @property
    def total(self) -> Floats:
        total: Floats = np.sum(self, axis=0)
        return total

    def needed(self, constants: Memory) -> Floats:
        """With what the allocator wastes, and what lies outside it."""
        wasted = constants.fragmentation * (self.activations + self.workspace)
        needed: Floats = self.total + wasted + constants.context_gib * GIB
        return needed


def held_bytes(chunks: Chunks, order: Order) -> Held:
    stages = range(chunks.job.parallel.pp)
    states = np.array([_state_bytes(chunks, stage) for stage in stages]).T
    by_content = {content: _workspace_bytes(chunks, content) for content in set(chunks.contents)}
    workspace = [max(by_content[chunks.contents[c]] for c in chunks.on_stage(s)) for s in stages]
    return Held(
        states[0], states[1], states[2], _activation_bytes(chunks, order), np.array(workspace)
    )


def pass_bytes(chunks: Chunks, content: Content, piece: int) -> tuple[float, float]:
    """What a pass stores, and what stays of that if its weight gradients are put off."""
    job, make = chunks.job, chunks.makers[piece]
    input_bytes = make.own_tokens * job.model.hidden * ELEMENT_BYTES
    shared = make.tp if job.kernels.distribute_checkpoints and not make.is_split else 1
    stored, deferred = 0.0, 0.0
    for slot in content:
        layer = chunks.layer(slot.kind, piece)
        deferred += layer.deferred_bytes
        if slot.redo is Redo.ALL:
            stored += input_bytes / shared / job.kernels.recompute_every
        else:
            stored += layer.stored_bytes - (slot.redo is Redo.ACTIVATION) * layer.activated_bytes
    return stored, deferred


def _activation_bytes(chunks: Chunks, order: Order) -> Floats:
    job, pieces = chunks.job, range(len(chunks.makers))
    by_content = {
        c: [pass_bytes(chunks, c, piece) for piece in pieces] for c in set(chunks.contents)
    }
    stored, deferred = np.array([by_content[each] for each in chunks.contents]).transpose(2, 0, 1)
    change = np.zeros((len(PassKind), *stored.shape))
    change[PassKind.FORWARD], change[PassKind.BACKWARD] = stored, -stored
    change[PassKind.INPUT_GRADIENT], change[PassKind.WEIGHT_GRADIENT] = deferred - stored, -deferred
    # A stage frees all that it stores, so one running sum serves all stages.
    held = np.cumsum(change[order.kind, order.chunk, order.slice])
    peak = np.maximum.reduceat(held, np.searchsorted(order.stage, np.arange(job.parallel.pp)))
    if job.pipeline.recompute_in_bubble:
        by_stage = stored.max(axis=1).reshape(job.pipeline.vpp, -1).mean(axis=0)
        peak = np.minimum(peak, len(stored) * by_stage)
    return peak


def _state_bytes(chunks: Chunks, stage: int) -> tuple[float, float, float]:
    job, counts = chunks.job, [chunks.weights(stage, group) for group in COPY_GROUPS]
    own = sum(count / job.layout.size(g) for g, count in zip(COPY_GROUPS, counts, strict=True))
    return state_bytes(job.data, sum(counts), own)


def state_bytes(data: DataParallel, whole: float, own: float) -> tuple[float, float, float]:
    """Weights, gradients and optimizer, for `whole` weights on a rank, of which it owns a shard."""
    updated = own if data.zero else whole
    if data.sharding is Sharding.FSDP and data.zero > 1:  # Its shards of both are in fp32.
        gathered = whole * ELEMENT_BYTES * (data.zero == 2)
        return own * _FLOAT_BYTES + gathered, own * _FLOAT_BYTES, own * (_ADAM_BYTES - _FLOAT_BYTES)
    # DeepSpeed makes its fp32 gradients only for the update, once the activations are gone.
    keeps_fp32 = data.sharding is not Sharding.DEEPSPEED and data.gradient_bytes < _FLOAT_BYTES
    fp32_gradient = _FLOAT_BYTES * keeps_fp32
    return (
        (own if data.zero == 3 else whole) * ELEMENT_BYTES,
        (own if data.zero > 1 else whole) * data.gradient_bytes,
        updated * (_ADAM_BYTES + fp32_gradient - data.reuse_fp32_param * ELEMENT_BYTES),
    )


def _workspace_bytes(chunks: Chunks, content: Content) -> float:
    job, data = chunks.job, chunks.job.data
    layers = [
        (slot, chunks.layer(slot.kind, p))
        for slot in set(content)
        for p in range(len(chunks.makers))
    ]
    redone = sum(slot.redo is Redo.ALL for slot in content)
    live = redone if job.pipeline.recompute_early else min(redone, job.kernels.recompute_every)
    running = (
        each.scratch_bytes + (slot.redo is Redo.ALL) * live * each.stored_bytes
        for slot, each in layers
    )
    largest = max((sum(map(sum, each.weights.values())) for _, each in layers), default=0)
    # Under ZeRO-3, a layer and the next are gathered, beside one's whole gradient.
    gathered = largest * (
        2 * ELEMENT_BYTES * (data.zero == 3) + data.gradient_bytes * (data.zero > 1)
    )
    is_deepspeed = data.sharding is Sharding.DEEPSPEED and data.zero > 0
    return max(running, default=0) + gathered + is_deepspeed * data.bucket * data.gradient_bytes

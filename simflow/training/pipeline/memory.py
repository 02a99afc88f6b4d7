"""What each stage holds in GPU memory at its peak."""

from itertools import product
from typing import NamedTuple

import numpy as np

from simflow.names import Group
from simflow.training.model.actions import ELEMENT_BYTES
from simflow.training.model.layers import COPY_GROUPS, Tally
from simflow.training.model.operators import quantized_copy_bytes
from simflow.training.model.roofline import Constants, Memory
from simflow.training.options import Sharding, Stack
from simflow.training.pipeline.chunks import Chunks, Content, Redo
from simflow.training.pipeline.optimizer import Shards, state_bytes
from simflow.training.pipeline.schedules import Order, PassKind
from simflow.workload.groups import ParallelLayout
from simflow_native.jit import Floats

GIB = 1 << 30
_GROUPS = (Group.TP, Group.CP, Group.CP_HEADS, Group.DP, Group.EP)
_RETRIES_FROM = 0.85  # Of the GPU's memory. Below that, the allocator's cache has room for all.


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

    def needed(self, constants: Memory, layout: ParallelLayout) -> Floats:
        """With what the allocator wastes, and what lies outside it."""
        groups = sum(layout.size(each) > 1 for each in _GROUPS) + (layout.pp > 1)
        outside_gib = constants.context_gib + constants.group_gib * groups
        wasted = constants.fragmentation * (self.activations + self.workspace)
        needed: Floats = self.total + wasted + outside_gib * GIB
        return needed


def held_bytes(chunks: Chunks, order: Order) -> Held:
    stages = range(chunks.job.parallel.pp)
    states = np.array([_state_bytes(chunks, stage) for stage in stages]).T
    by_content = {content: _workspace_bytes(chunks, content) for content in set(chunks.contents)}
    workspace = [max(by_content[chunks.contents[c]] for c in chunks.on_stage(s)) for s in stages]
    return Held(
        states[0], states[1], states[2], _activation_bytes(chunks, order), np.array(workspace)
    )


def retry_shares(chunks: Chunks, held: Held, constants: Constants) -> Floats:
    """Per stage: how much longer its compute takes, on average, since an allocator that is short
    of memory waits for the GPU, empties its cache and tries again. A job that does not fit is timed
    as if it had room."""
    job, memory_bytes = chunks.job, (chunks.roofline.gpu.memory_gib or 0) * GIB
    full = held.needed(constants.memory, job.layout) / memory_bytes
    shares: Floats = ((full - _RETRIES_FROM) / (1 - _RETRIES_FROM)).clip(0) * (full.max() <= 1)
    return shares * constants.stack[job.kernels.stack].retry_cost


def pass_bytes(chunks: Chunks, content: Content, piece: int) -> tuple[float, float]:
    """What a pass stores, and what stays of that if its weight gradients are put off."""
    stored, deferred = 0.0, 0.0
    for slot in content:
        layer = chunks.layer(slot.kind, piece)
        deferred += layer.deferred_bytes
        if slot.is_offloaded:
            continue
        if slot.redo is Redo.ALL:
            stored += chunks.checkpoint_bytes(piece)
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
    # In a pair, each layer stores as one of the other frees, so one layer is added at most.
    layers = np.array([max(len(each), 1) for each in chunks.contents])[:, None]
    change[PassKind.PAIR], change[PassKind.PAIRED_BACKWARD] = stored / layers, -stored
    added = change[order.kind, order.chunk, order.slice]
    pairs = np.flatnonzero(order.kind == PassKind.PAIR)
    added[pairs + 1] += stored[order.chunk[pairs], 0] - added[pairs]
    # A stage frees all that it stores, so one running sum serves all stages.
    held = np.cumsum(added)
    peak = np.maximum.reduceat(held, np.searchsorted(order.stage, np.arange(job.parallel.pp)))
    if job.pipeline.recompute_in_bubble:
        by_stage = stored.max(axis=1).reshape(job.pipeline.vpp, -1).mean(axis=0)
        peak = np.minimum(peak, len(stored) * by_stage)
    return peak


def copy_bytes(chunks: Chunks) -> float:
    """Of a quantized weight. Only Transformer Engine keeps one between micro-batches."""
    job = chunks.job
    is_kept = job.kernels.stack is Stack.TUNED or job.data.quantized_weights
    return quantized_copy_bytes(job, chunks.roofline) * is_kept


def _state_bytes(chunks: Chunks, stage: int) -> list[float]:
    job, each = chunks.job, copy_bytes(chunks)
    by_group = (
        state_bytes(job.data, chunks.tally(stage, group), Shards.of(job, group), each)
        for group in COPY_GROUPS
    )
    return [*map(sum, zip(*by_group, strict=True))]


def _workspace_bytes(chunks: Chunks, content: Content) -> float:
    job, data = chunks.job, chunks.job.data
    redone = sum(slot.redo is Redo.ALL for slot in content)
    live = redone if job.pipeline.recompute_early else min(redone, job.kernels.recompute_every)
    running, gathered = 0.0, 0.0
    for slot, piece in product(set(content), range(len(chunks.makers))):
        layer = chunks.layer(slot.kind, piece)
        whole_bytes = (slot.redo is Redo.ALL) * live * (layer.stored_bytes + layer.offloaded_bytes)
        # One layer's activations are in use while the next one's come back from the host.
        running = max(
            running, layer.scratch_bytes + whole_bytes + 2 * chunks.host_bytes(slot, piece)
        )
        shared = Tally.of((1, t) for group, t in layer.tally.items() if job.layout.size(group) > 1)
        # Under ZeRO-3, a layer and the next are gathered, beside one's whole gradient.
        weight_bytes = 2 * ELEMENT_BYTES * (shared.weights - shared.persistent) * (data.zero == 3)
        gathered = max(gathered, weight_bytes + shared.trained * data.gradient_bytes)
    gathered *= data.zero > 1 and not data.defer_sync
    is_deepspeed = data.sharding is Sharding.DEEPSPEED and data.zero > 0
    return running + gathered + is_deepspeed * data.bucket * data.gradient_bytes

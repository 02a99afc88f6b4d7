"""The update of the weights, on the GPU or the host, and the state that it keeps."""

from typing import NamedTuple

from simflow.names import Group
from simflow.training.job import Job
from simflow.training.model.actions import ELEMENT_BYTES, FLOAT_BYTES, Compute, ComputePart
from simflow.training.model.layers import COPY_GROUPS, Tally
from simflow.training.options import DataParallel, Optimizer, Sharding, Stack
from simflow.training.pipeline.chunks import Chunks

_ADAM_BYTES = 3 * FLOAT_BYTES  # The fp32 weight, and two moments.
# For each weight: scaling, the norm, Adam and the copy back. PyTorch's Adam is many kernels.
_UPDATE_BYTES = {False: 50, True: 110}
_UPDATE_LAUNCHES = 200
_HOST_UPDATE_BYTES = 28


class Shards(NamedTuple):
    """Into how many pieces the state of some weights is cut, where it is."""

    weights: float
    optimizer: float

    @classmethod
    def of(cls, job: Job, group: Group) -> "Shards":
        shard = job.layout.size(job.layout.shard_group(group))
        return cls(shard, job.layout.size(group) if job.data.spread_optimizer else shard)


def update_actions(chunks: Chunks, stage: int) -> list[Compute]:
    job, data, roofline = chunks.job, chunks.job.data, chunks.roofline
    own = cleared = muon_flops = 0.0
    for group in COPY_GROUPS:
        tally, shards = chunks.tally(stage, group), Shards.of(job, group)
        pieces = shards.optimizer if data.zero else 1
        own, muon_flops = own + tally.trained / pieces, muon_flops + tally.muon_flops / pieces
        cleared += tally.trained / (shards.weights if data.zero > 1 else 1)
    # Each byte of the state is read and written once.
    saved_bytes = 2 * (_ADAM_BYTES - data.master_bytes - data.moment_bytes)
    each_bytes = _UPDATE_BYTES[job.kernels.stack is Stack.EAGER] - saved_bytes
    on_host = own * data.offload_optimizer
    moved_bytes = (own - on_host) * each_bytes + cleared * data.accumulation_bytes
    work = [roofline.memory(moved_bytes, _UPDATE_LAUNCHES)]
    if data.optimizer is Optimizer.MUON:
        work.append(roofline.arithmetic(data.muon_steps * muon_flops, 0))
    if on_host:
        times_us = (
            roofline.host_copy_us(on_host * data.accumulation_bytes),
            roofline.host_memory_us(on_host * _HOST_UPDATE_BYTES),
            roofline.host_copy_us(on_host * ELEMENT_BYTES) * (not data.offload_weights),
        )
        work.append(Compute(max(times_us) if data.offload_overlap else sum(times_us)))
    return [each._replace(part=ComputePart.OPTIMIZER) for each in work]


def state_bytes(
    data: DataParallel, tally: Tally, shards: Shards, copy_bytes: float
) -> tuple[float, float, float]:
    """Weights, gradients and optimizer on the GPU. `copy_bytes` are those of a quantized weight."""
    on_gpu, frozen = 1 - data.offload_optimizer, tally.weights - tally.trained
    moments = tally.trained - tally.matrices / 2 * (data.optimizer is Optimizer.MUON)
    pieces = shards.optimizer if data.zero else 1
    is_fsdp = data.sharding is Sharding.FSDP and data.zero > 1
    if data.zero == 3 and not data.defer_sync:
        weights = tally.persistent * ELEMENT_BYTES
        sharded = 0 if is_fsdp else tally.weights - tally.persistent
    else:
        extra_bytes = copy_bytes - ELEMENT_BYTES * data.quantized_weights
        weights, sharded = tally.weights * ELEMENT_BYTES + tally.quantized * extra_bytes, 0
    if is_fsdp:  # The optimizer updates the shards themselves, which are in fp32 unless it is told.
        shard_bytes = (
            tally.trained * (ELEMENT_BYTES + min(data.master_bytes, 2)) + frozen * ELEMENT_BYTES
        )
        each = data.accumulation_bytes if data.precision_aware else FLOAT_BYTES
        waiting_bytes = tally.trained * data.accumulation_bytes * data.defer_sync
        return (
            weights + shard_bytes / shards.weights * (not data.offload_weights),
            tally.trained * each / shards.weights * on_gpu + waiting_bytes,
            moments * data.moment_bytes / pieces * on_gpu,
        )
    # DeepSpeed makes its fp32 gradients only for the update, once the activations are gone.
    has_copy = data.sharding is not Sharding.DEEPSPEED and not data.precision_aware
    each = data.master_bytes + FLOAT_BYTES * (has_copy and data.accumulation_bytes < FLOAT_BYTES)
    each -= ELEMENT_BYTES * data.reuse_fp32_param
    return (
        weights + sharded * ELEMENT_BYTES / shards.weights * (not data.offload_weights),
        tally.trained * data.accumulation_bytes * (on_gpu / shards.weights if data.zero > 1 else 1),
        (tally.trained * each + moments * data.moment_bytes) / pieces * on_gpu,
    )

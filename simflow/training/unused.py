"""Notes on options that a user gave and that the job has no use for."""

from collections.abc import Iterator, Mapping
from typing import Any

from simflow.names import Group, flag
from simflow.training.job import Job
from simflow.training.names import (
    ContextAlgorithm,
    Norm,
    PipelineSchedule,
    Positions,
    Recompute,
    Sharding,
)
from simflow.training.options import JOB_OPTIONS

_OF_EXPERTS = (
    "topk shared_ffn dense_layers expert_tp dispatcher capacity_factor pad_to_capacity "
    "fused_permute grouped_gemm one_hot_dispatch"
)
_OVERRULED_BY = {
    "micro_batches": "--global-batch",
    "schedule": "--vpp or --sp-splits",
    "imbalance": "what EP and top-k allow",
}


def unused_notes(job: Job, given: Mapping[str, Any]) -> list[str]:
    """`given` are checked options. One that is off or at its default asks for nothing."""
    asked = {name for name, value in given.items() if value != JOB_OPTIONS[name].default}
    asked -= {name for name in asked if not given[name] and JOB_OPTIONS[name].default is not True}
    notes = []
    for names, is_used, need in _needs(job):
        unused = [] if is_used else [name for name in names.split() if name in asked]
        asked -= set(unused)
        if unused:
            flags = ", ".join(_flag(name, given[name]) for name in unused)
            notes.append(f"{flags} {'have' if unused[1:] else 'has'} no effect without {need}.")
    options = job.options
    return notes + [
        f"{_flag(name, given[name])} is {options[name]}, not {given[name]}, because of {cause}."
        for name, cause in _OVERRULED_BY.items()
        if name in asked and given[name] != options[name]
    ]


def _needs(job: Job) -> Iterator[tuple[str, object, str]]:
    """Some options, whether the job uses them, and what they need for that."""
    model, parallel, pipeline, kernels = job.model, job.parallel, job.pipeline, job.kernels
    has_experts = model.experts > 0 and model.dense_layers < model.layers
    yield _OF_EXPERTS, model.experts, "--experts"
    yield "imbalance", parallel.ep > 1, "--ep"
    yield "imbalance", not parallel.pad_to_capacity, "--no-pad-to-capacity"
    dispatches = has_experts and parallel.ep * parallel.expert_tp > 1
    yield "dispatcher ep_pieces overlap_permute", dispatches, "--ep or --expert-tp"
    yield "overlap_permute", parallel.ep_pieces == 1, "--ep-pieces 1"
    yield "dense_ffn", not model.experts or model.dense_layers, "--dense-layers"
    yield "q_rank rope_dim v_dim", model.kv_rank, "--kv-rank"
    yield "fused_norm", model.norm is Norm.RMS, "--norm rms"
    yield "fused_activation", model.gated_mlp, "--gated-mlp"
    yield "fused_rope", model.positions is Positions.ROPE, "--positions rope"

    split = "sequence_parallel tp_overlap mask_broadcast distribute_checkpoints parallel_loss"
    yield split, parallel.tp > 1, "--tp"
    yield "tp_pieces", parallel.tp_overlap and parallel.tp > 1, "--tp-overlap"
    yield "cp_algo", parallel.cp > 1, "--cp"
    is_hybrid = parallel.cp > 1 and parallel.cp_algo is ContextAlgorithm.HYBRID
    yield "ulysses", is_hybrid, "--cp and --cp-algo hybrid"
    has_ring = parallel.cp > parallel.ulysses and parallel.cp_algo is not ContextAlgorithm.ALLGATHER
    yield "cp_duplex fused_ring_update", has_ring, "a CP ring"

    yield "p2p_overlap nanopipe recompute_early pp_before_dp", parallel.pp > 1, "--pp"
    yield "pp_before_dp", parallel.dp > 1, "--dp"
    yield "layers_per_chunk", pipeline.layers_per_chunk, "leaving out --vpp"
    yield "split_strategy", pipeline.sp_splits > 1, "--schedule seq1f1b"
    yield "nanopipe", not pipeline.schedule.is_zero_bubble, "a schedule other than zero-bubble"
    yield (
        "recompute_in_bubble",
        pipeline.schedule is PipelineSchedule.INTERLEAVED,
        "--schedule interleaved",
    )
    is_full = kernels.recompute is Recompute.FULL
    yield "recompute_early", pipeline.recompute_early, "--recompute full"
    yield "recompute_layers recompute_every distribute_checkpoints", is_full, "--recompute full"
    yield "distribute_checkpoints", not parallel.sequence_parallel, "--no-sequence-parallel"
    keeps_layers = not is_full or kernels.recompute_layers
    yield "recompute_activation", keeps_layers, "layers that are not recomputed whole"
    yield from _data_needs(job)


def _data_needs(job: Job) -> Iterator[tuple[str, object, str]]:
    data, is_deepspeed = job.data, job.data.sharding is Sharding.DEEPSPEED
    has_copies = max(map(job.layout.size, (Group.DP, Group.DP_EP))) > 1
    yield "zero dp_overlap param_overlap bucket", has_copies, "--dp or --cp"
    gathers_layers = data.gathers_layers
    yield "param_overlap", data.zero, "--zero"
    yield "param_overlap", data.dp_overlap or not gathers_layers, "--dp-overlap"
    has_buckets = is_deepspeed or (not gathers_layers and (data.dp_overlap or data.param_overlap))
    yield "bucket", has_buckets, "--dp-overlap at --zero 0 or 1"
    is_fsdp = data.sharding is Sharding.FSDP and data.zero > 1
    yield "reuse_fp32_param", not is_fsdp, "--sharding megatron or deepspeed"


def _flag(name: str, value: object) -> str:
    return flag(f"no_{name}" if value is False else name)

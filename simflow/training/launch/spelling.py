"""A job's options as Megatron arguments."""

import shlex
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from simflow.training.launch.megatron.data_parallel import FSDP_STAGES
from simflow.training.launch.megatron.parallel import CP_TYPES, DISPATCHERS
from simflow.training.options import (
    Attention,
    ContextAlgorithm,
    Dispatcher,
    Norm,
    PipelineSchedule,
    Positions,
    Precision,
    Recompute,
    Stack,
)

_Options = Mapping[str, Any]
_Arguments = dict[str, object]
"""By flag. True is a bare switch, and None or False leaves the flag out."""


def megatron_arguments(options: _Options) -> str:
    """Arguments that read back to the same model, batch and layout. `options` has every field.

    What Megatron has no flag for is left out: the number of replicas, GPipe, plain PyTorch,
    DeepSpeed, and MindSpeed's optimisations. Seq1F1B and zero-bubble use their forks' flags.
    """
    words = []
    for topic in (_model, _experts, _layout, _pipeline, _sharding, _kernels):
        for name, value in topic(options).items():
            if value is not None and value is not False:
                values = value if isinstance(value, tuple) else () if value is True else (value,)
                words += [f"--{name}", *map(str, values)]
    return shlex.join(words)


def needs_transformer_engine(job: _Options) -> bool:
    """Megatron-Core's local layers refuse these jobs."""
    return bool(job["cp"] > 1 or (job["norm"] == Norm.RMS and job["sequence_parallel"]))


def _spelt(meaning: object, spellings: Mapping[str, object]) -> str:
    return next(spelling for spelling, each in spellings.items() if each == meaning)


def _model(job: _Options) -> _Arguments:
    is_grouped, is_latent = job["kv_heads"] != job["heads"], job["kv_rank"] > 0
    has_own_heads = job["head_dim"] * job["heads"] != job["hidden"] and not is_latent
    arguments: _Arguments = {
        "num-layers": job["layers"],
        "hidden-size": job["hidden"],
        "num-attention-heads": job["heads"],
        "group-query-attention": is_grouped,
        "num-query-groups": is_grouped and job["kv_heads"],
        "kv-channels": has_own_heads and job["head_dim"],
        "ffn-hidden-size": job["dense_ffn" if job["experts"] else "ffn"],
        "swiglu": job["gated_mlp"],
        # Gated models have no biases, and Megatron's grouped GEMM takes none.
        "disable-bias-linear": job["gated_mlp"] or (job["experts"] > 0 and job["grouped_gemm"]),
        "vocab-size": job["vocab"],
        "make-vocab-size-divisible-by": job["vocab_multiple"] != 128 and job["vocab_multiple"],
        "untie-embeddings-and-output-weights": job["untied_embeddings"],
        "normalization": job["norm"] == Norm.RMS and "RMSNorm",
        "qk-layernorm": job["qk_norm"],
        "position-embedding-type": job["positions"] != Positions.LEARNED and job["positions"],
        "attention-dropout": None if job["dropout"] else 0,
        "hidden-dropout": None if job["dropout"] else 0,
    }
    if is_latent:
        arguments |= {
            "multi-latent-attention": True,
            "kv-lora-rank": job["kv_rank"],
            "q-lora-rank": job["q_rank"] or None,
            "qk-head-dim": job["head_dim"],
            "qk-pos-emb-head-dim": job["rope_dim"],
            "v-head-dim": job["v_dim"],
        }
    return arguments


def _experts(job: _Options) -> _Arguments:
    if not job["experts"]:
        return {}
    dense = job["dense_layers"]
    return {
        "num-experts": job["experts"],
        "moe-router-topk": job["topk"],
        "moe-ffn-hidden-size": job["ffn"],
        "moe-shared-expert-intermediate-size": job["shared_ffn"] or None,
        "moe-layer-freq": dense > 0 and f"[0]*{dense}+[1]*{max(job['layers'] - dense, 0)}",
        "expert-model-parallel-size": job["ep"],
        "expert-tensor-parallel-size": job["expert_tp"],
        "moe-token-dispatcher-type": _spelt(job["dispatcher"], DISPATCHERS),
        "moe-enable-deepep": job["dispatcher"] == Dispatcher.DEEPEP,
        "moe-expert-capacity-factor": job["capacity_factor"] or None,
        "moe-pad-expert-input-to-capacity": job["pad_to_capacity"],
        "moe-grouped-gemm": job["grouped_gemm"],
        "moe-permute-fusion": job["fused_permute"],
    }


def _layout(job: _Options) -> _Arguments:
    cp, ulysses = job["cp"], job["ulysses"]
    is_hybrid = cp > 1 and job["cp_algo"] == ContextAlgorithm.HYBRID
    return {
        "seq-length": job["seq"],
        "max-position-embeddings": job["seq"],
        "micro-batch-size": job["micro_batch"],
        "global-batch-size": job["global_batch"],
        "tensor-model-parallel-size": job["tp"],
        "pipeline-model-parallel-size": job["pp"],
        "context-parallel-size": cp > 1 and cp,
        "cp-comm-type": cp > 1 and _spelt(job["cp_algo"], CP_TYPES),
        "hierarchical-context-parallel-sizes": is_hybrid and (ulysses, cp // ulysses),
        "sequence-parallel": job["sequence_parallel"],
        "tp-comm-overlap": job["tp_overlap"],
        "use-tp-pp-dp-mapping": job["pp_before_dp"],
        "no-create-attention-mask-in-dataloader": not job["mask_broadcast"],
    }


def _pipeline(job: _Options) -> _Arguments:
    schedule, is_sliced = PipelineSchedule(job["schedule"]), job["sp_splits"] > 1
    pending = schedule.most_stored(job["pp"])
    return _split(list(job["chunk_layers"]), job["vpp"]) | {
        "no-overlap-p2p-communication": job["vpp"] > 1 and not job["p2p_overlap"],
        "pipe-sp-splits": is_sliced and job["sp_splits"],
        "pipe-sp-strategy": is_sliced and job["split_strategy"],
        "enable-zero-bubble": schedule.is_zero_bubble,
        "zero-bubble-max-pending-backward": schedule.is_zero_bubble and pending,
    }


def _split(chunks: list[int], vpp: int) -> _Arguments:
    """The oldest flags that give these chunks."""
    if len(set(chunks)) <= 1:
        return {"num-layers-per-virtual-pipeline-stage": vpp > 1 and chunks[0]}
    first, *middle, last = chunks
    if len(set(middle)) <= 1 and vpp == 1 and first and last:
        return {
            "decoder-first-pipeline-num-layers": first,
            "decoder-last-pipeline-num-layers": last,
        }
    if set(middle) == {most := max(chunks)} and min(first, last) >= most - 1:
        return {
            "num-layers-per-virtual-pipeline-stage": vpp > 1 and most,
            "account-for-embedding-in-pipeline-split": first < most,
            "account-for-loss-in-pipeline-split": last < most,
        }
    runs = [(count, len(list(same))) for count, same in groupby(middle)]
    between = "".join(f"({'t' * count}|)*{times}" for count, times in runs)
    return {"pipeline-model-parallel-layout": f"E{'t' * first}|{between}{'t' * last}L"}


def _sharding(job: _Options) -> _Arguments:
    zero = job["zero"]
    is_fp16 = job["precision"] == Precision.FP16
    return {
        "use-distributed-optimizer": zero > 0,
        "use-custom-fsdp": zero > 1,
        "data-parallel-sharding-strategy": zero > 1 and _spelt(zero, FSDP_STAGES),
        "overlap-grad-reduce": job["dp_overlap"],
        "overlap-param-gather": zero > 0 and job["dp_overlap"] and job["param_overlap"],
        "accumulate-allreduce-grads-in-fp32": is_fp16 and job["gradient_bytes"] == 4,
        "grad-reduce-in-bf16": not is_fp16 and job["gradient_bytes"] == 2,
    }


def _kernels(job: _Options) -> _Arguments:
    is_tuned = job["stack"] == Stack.TUNED or job["precision"] == Precision.FP8
    is_local = not is_tuned and not needs_transformer_engine(job)
    is_flash, is_full = job["attention"] == Attention.FLASH, job["recompute"] == Recompute.FULL
    activation = "swiglu" if job["gated_mlp"] else "gelu"
    return {
        "fp16" if job["precision"] == Precision.FP16 else "bf16": True,
        "fp8-format": job["precision"] == Precision.FP8 and "hybrid",
        "transformer-impl": "transformer_engine" if is_tuned else is_local and "local",
        "use-flash-attn": is_flash,
        "attention-backend": not is_flash and not is_local and "unfused",
        "recompute-granularity": job["recompute"] != Recompute.NONE and job["recompute"],
        "recompute-method": is_full and ("block" if job["recompute_layers"] else "uniform"),
        "recompute-num-layers": is_full and (job["recompute_layers"] or job["recompute_every"]),
        "distribute-saved-activations": is_full and job["distribute_checkpoints"],
        f"no-bias-{activation}-fusion": not job["fused_activation"],
        "no-rope-fusion": job["positions"] == Positions.ROPE and not job["fused_rope"],
        "cross-entropy-loss-fusion": job["fused_loss"],
    }

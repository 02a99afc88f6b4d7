"""A job's options as the arguments and variables of today's Megatron."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any

from simflow.training.launch.megatron.data_parallel import FSDP_STAGES
from simflow.training.launch.megatron.limits import (
    MOMENT_TYPES,
    graph_scopes,
    keeps_low_bits,
    megatron_refusal,
    needs_transformer_engine,
    shapes_of,
    used_options,
)
from simflow.training.launch.megatron.model import (
    HYBRID_LAYERS,
    LATENT_SIZES,
    MIXER_SIZES,
    period_of,
)
from simflow.training.launch.megatron.parallel import CP_TYPES, DISPATCHERS
from simflow.training.options import (
    Attention,
    ContextAlgorithm,
    Dispatcher,
    GraphScope,
    Mixer,
    Mlp,
    Norm,
    Optimizer,
    PipelineSchedule,
    Positions,
    Precision,
    Recompute,
    RecomputedModule,
    Stack,
)

__all__ = [
    "megatron_arguments",
    "megatron_environment",
    "megatron_refusal",
    "needs_transformer_engine",
]

_Options = Mapping[str, Any]
_Arguments = dict[str, object]
"""By flag. True is a bare switch, and None or False leaves the flag out."""
_RANK_CAPACITY = 1.5  # As in NVIDIA's recipes with a paged stash.


def megatron_arguments(options: _Options) -> str:
    """Arguments that read back to the same job, unless `megatron_refusal` says otherwise.

    `options` is a `Job`'s. What Megatron has no flag for is left out, but Seq1F1B and zero-bubble
    use their forks' flags. The data, the tokenizer and the learning rate are for the user to add.
    """
    job, words = used_options(options), []
    topics = (_model, _mixers, _experts, _layout, _pipeline, _sharding, _optimizer, _precision)
    for topic in (*topics, _kernels, _memory):
        for name, value in topic(job).items():
            if value is not None and value is not False and value != ():
                values = value if isinstance(value, tuple) else () if value is True else (value,)
                words += [f"--{name}", *map(str, values)]
    return shlex.join(words)


def megatron_environment(options: _Options, architecture: str) -> dict[str, str]:
    """The variables that those arguments need, on GPUs of an architecture such as `hopper`."""
    job, variables = used_options(options), {}
    if job["zero"] > 1 or job["ep_overlap"]:  # These need streams that run side by side.
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    elif max(job["tp"], job["cp"]) > 1 and not architecture.lower().startswith("blackwell"):
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if job["offload_modules"]:
        variables["NVTE_CPU_OFFLOAD_V1"] = "1"
    return variables


def _spelt(meaning: object, spellings: Mapping[str, object]) -> str:
    return next(spelling for spelling, each in spellings.items() if each == meaning)


def _model(job: _Options) -> _Arguments:
    is_latent = job["kv_rank"] > 0
    is_grouped = job["kv_heads"] != job["heads"] and not is_latent
    has_own_heads = job["head_dim"] * job["heads"] != job["hidden"] and not is_latent
    arguments: _Arguments = {
        "num-layers": len(_hybrid_layers(job, "")) or job["layers"],
        "hidden-size": job["hidden"],
        "num-attention-heads": job["heads"],
        "group-query-attention": is_grouped,
        "num-query-groups": is_grouped and job["kv_heads"],
        "kv-channels": has_own_heads and job["head_dim"],
        "ffn-hidden-size": job["dense_ffn" if job["experts"] else "ffn"],
        "swiglu": job["gated_mlp"],
        # Of today's models only GPT's kind has biases, and split experts take none.
        "disable-bias-linear": any(job[n] for n in ("gated_mlp", "experts", "kv_rank", "mixers")),
        "vocab-size": job["vocab"],
        "make-vocab-size-divisible-by": job["vocab_multiple"] != 128 and job["vocab_multiple"],
        "untie-embeddings-and-output-weights": job["untied_embeddings"],
        "normalization": job["norm"] == Norm.RMS and "RMSNorm",
        "qk-layernorm": job["qk_norm"],
        "attention-output-gate": job["attention_gate"],
        "mtp-num-layers": job["mtp_layers"] or None,
        "position-embedding-type": job["positions"] != Positions.LEARNED and job["positions"],
        "attention-dropout": None if job["dropout"] else 0,
        "hidden-dropout": None if job["dropout"] else 0,
    }
    if is_latent:
        arguments |= {"multi-latent-attention": True} | _sizes(job, LATENT_SIZES)
    return arguments


def _sizes(job: _Options, sizes: Mapping[str, tuple[str, int | None]]) -> _Arguments:
    return {names.split()[0]: job[option] or None for option, (names, _) in sizes.items()}


def _mixers(job: _Options) -> _Arguments:
    mixers, pattern = [shape.mixer for shape in shapes_of(job)], _hybrid_layers(job, "|")
    arguments: _Arguments = {"window-size": Mixer.WINDOW in mixers and f"{job['window']},0"}
    if pattern:
        arguments["hybrid-layer-pattern"] = (
            pattern + f"/{pattern.strip('|')[-1]}" * job["mtp_layers"]
        )
        arguments["spec"] = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")
    elif Mixer.LINEAR in mixers:
        arguments["experimental-attention-variant"] = "gdn"
        arguments["linear-attention-freq"] = _listed([each is Mixer.LINEAR for each in mixers])
    elif Mixer.SPARSE in mixers:
        arguments["experimental-attention-variant"] = "dsa"
    if Mixer.WINDOW in mixers and Mixer.FULL in mixers and not pattern:
        arguments["window-attn-skip-freq"] = _listed([each is Mixer.WINDOW for each in mixers])
    for mixer, sizes in MIXER_SIZES.items():
        if mixer in mixers:
            arguments |= _sizes(job, sizes)
    return arguments


def _hybrid_layers(job: _Options, cut: str) -> str:
    """A letter for each part of each layer, with `cut` between chunks. Empty for a transformer."""
    shapes = shapes_of(job)
    if not any(each.mixer in (Mixer.MAMBA, Mixer.NONE) or each.mlp is Mlp.NONE for each in shapes):
        return ""
    attention = "+" if job["kv_rank"] else "*"
    mixers = {mixer: letter for letter, (mixer, _) in HYBRID_LAYERS.items()}
    mlps = {mlp: letter for letter, (_, mlp) in HYBRID_LAYERS.items()} | {Mlp.NONE: ""}
    mixers |= {Mixer.FULL: attention, Mixer.NONE: ""}
    layers = (mixers.get(shape.mixer, attention) + mlps[shape.mlp] for shape in shapes)
    return cut.join("".join(islice(layers, count)) for count in job["chunk_layers"])


def _listed(chosen: Sequence[bool]) -> str:
    """As a short Python expression, like `([1]*3+[0]*1)*12`."""
    period = period_of(chosen)
    times, rest = divmod(len(chosen), len(period))
    if times == 1 or len(period) == 1:
        return "+".join(f"[{int(each)}]*{len(list(run))}" for each, run in groupby(chosen))
    return f"({_listed(period)})*{times}" + (f"+{_listed(period[:rest])}" if rest else "")


def _experts(job: _Options) -> _Arguments:
    if not job["experts"]:
        return {}
    is_moe = [shape.mlp is Mlp.MOE for shape in shapes_of(job)]
    dispatcher, has_groups = Dispatcher(job["dispatcher"]), job["expert_groups"] > 1
    return {
        "num-experts": job["experts"],
        "moe-router-topk": job["topk"],
        "moe-ffn-hidden-size": job["ffn"],
        "moe-shared-expert-intermediate-size": job["shared_ffn"] or None,
        "moe-layer-freq": not all(is_moe) and not _hybrid_layers(job, "") and _listed(is_moe),
        "moe-latent-size": job["expert_latent"] or None,
        "moe-router-pre-softmax": job["topk"] == 1,  # A softmax of one has no gradient.
        "moe-router-num-groups": has_groups and job["expert_groups"],
        "moe-router-group-topk": has_groups and job["group_topk"],
        "expert-model-parallel-size": job["ep"],
        "expert-tensor-parallel-size": job["expert_tp"],
        "moe-token-dispatcher-type": "flex"
        if dispatcher.is_fused
        else _spelt(dispatcher, DISPATCHERS),
        "moe-flex-dispatcher-backend": dispatcher.is_fused and dispatcher,
        "moe-flex-dispatcher-num-sms": dispatcher.is_fused and job["dispatch_sms"],
        "moe-router-dtype": dispatcher.is_fused and "fp32",  # Their kernels take no other.
        "overlap-moe-expert-parallel-comm": job["ep_overlap"],
        "delay-wgrad-compute": job["delay_wgrad"],
        "moe-shared-expert-overlap": job["shared_overlap"],
        "moe-paged-stash": job["paged_stash"],
        "moe-expert-rank-capacity-factor": job["paged_stash"] and _RANK_CAPACITY,
        "moe-use-grouped-tensor": job["paged_stash"] and not job["fused_experts"],
        "moe-expert-capacity-factor": job["capacity_factor"] or None,
        "moe-pad-expert-input-to-capacity": job["pad_to_capacity"],
        "moe-grouped-gemm" if job["grouped_gemm"] else "no-moe-grouped-gemm": True,
        "moe-router-fusion": job["fused_router"],
        "use-transformer-engine-op-fuser": job["fused_experts"],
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
    group = job["vpp"] > 1 and job["micro_batch_group"] != job["pp"] and job["micro_batch_group"]
    return ({} if _hybrid_layers(job, "") else _split(job)) | {
        "microbatch-group-size-per-virtual-pipeline-stage": group,
        "no-overlap-p2p-communication": job["vpp"] > 1 and not job["p2p_overlap"],
        "pipe-sp-splits": is_sliced and job["sp_splits"],
        "pipe-sp-strategy": is_sliced and job["split_strategy"],
        "enable-zero-bubble": schedule.is_zero_bubble,
        "zero-bubble-max-pending-backward": schedule.is_zero_bubble and pending,
    }


def _split(job: _Options) -> _Arguments:
    """The oldest flags that give these chunks."""
    chunks, vpp, mtp = job["chunk_layers"], job["vpp"], "m" * job["mtp_layers"]
    is_early = bool(mtp) and job["mtp_before_head"] and len(chunks) > 1
    if len(set(chunks)) == 1 and not is_early:
        return {"num-layers-per-virtual-pipeline-stage": vpp > 1 and chunks[0]}
    first, *middle, last = chunks
    if len(set(middle)) <= 1 and vpp == 1 and all(chunks) and not is_early:
        return {
            "decoder-first-pipeline-num-layers": first,
            "decoder-last-pipeline-num-layers": last,
        }
    if set(middle) == {most := max(chunks)} and min(first, last) >= most - 1 and not is_early:
        return {
            "num-layers-per-virtual-pipeline-stage": vpp > 1 and most,
            "account-for-embedding-in-pipeline-split": first < most,
            "account-for-loss-in-pipeline-split": last < most,
        }
    stages = ["t" * count for count in chunks]
    stages[-2 if is_early else -1] += mtp
    runs = [(stage, len(list(same))) for stage, same in groupby(stages[1:-1])]
    between = "".join(f"({stage}|)*{times}" for stage, times in runs)
    return {"pipeline-model-parallel-layout": f"E{stages[0]}|{between}{stages[-1]}L"}


def _sharding(job: _Options) -> _Arguments:
    zero, is_fp16 = job["zero"], job["precision"] == Precision.FP16
    copies = zero > 0 and job["dp_replicate"] > 1 and job["dp_replicate"]
    is_usual_bucket = job["sharding"] == "deepspeed" or job["bucket"] == 10**6 * max(40, job["dp"])
    return {
        "use-distributed-optimizer": zero > 0,
        "use-megatron-fsdp": zero > 1,
        "data-parallel-sharding-strategy": zero > 1 and _spelt(zero, FSDP_STAGES),
        "ckpt-format": zero > 1 and "fsdp_dtensor",
        "megatron-fsdp-main-grads-dtype": zero > 1 and job["gradient_bytes"] == 4 and "fp32",
        "num-distributed-optimizer-instances": copies,
        "outer-dp-sharding-strategy": zero > 1 and job["spread_optimizer"] and "optim",
        "overlap-grad-reduce": job["dp_overlap"],
        "overlap-param-gather": zero > 0 and job["dp_overlap"] and job["param_overlap"],
        "ddp-bucket-size": not is_usual_bucket and job["bucket"],
        "accumulate-allreduce-grads-in-fp32": is_fp16 and job["gradient_bytes"] == 4,
        "grad-reduce-in-bf16": not is_fp16 and job["gradient_bytes"] == 2,
    }


def _optimizer(job: _Options) -> _Arguments:
    is_muon, offloaded = job["optimizer"] == Optimizer.MUON, job["offload_optimizer"]
    arguments: _Arguments = {
        "optimizer": is_muon and "muon",
        "muon-num-ns-steps": is_muon and job["muon_steps"],
        "optimizer-cpu-offload": offloaded > 0,
        "optimizer-offload-fraction": offloaded or None,
        "overlap-cpu-optimizer-d2h-h2d": offloaded > 0 and job["offload_overlap"],
    }
    if job["precision_aware"]:
        first, second = MOMENT_TYPES.get(job["moment_bytes"], MOMENT_TYPES[8])
        is_bf16 = job["gradient_bytes"] == 2 and job["precision"] != Precision.FP16
        arguments |= {
            "use-precision-aware-optimizer": True,
            "main-grads-dtype": is_bf16 and "bf16",
            "main-params-dtype": job["master_bytes"] == 2 and not keeps_low_bits(job) and "fp16",
            "exp-avg-dtype": first != "fp32" and first,
            "exp-avg-sq-dtype": second != "fp32" and second,
        }
    return arguments


def _precision(job: _Options) -> _Arguments:
    precision, is_gathered = job["precision"], job["quantized_weights"]
    is_mx, is_fp4 = precision == Precision.MXFP8, precision == Precision.NVFP4
    has_bf16 = job["bf16_first_layers"] + job["bf16_last_layers"] > 0
    return {
        "fp16" if precision == Precision.FP16 else "bf16": True,
        "fp8-format": "e4m3" if is_mx else precision == Precision.FP8 and "hybrid",
        "fp8-recipe": "mxfp8" if is_mx else precision == Precision.FP8 and job["fp8_scaling"],
        "fp4-format": is_fp4 and "e2m1",
        "fp4-param-gather" if is_fp4 else "fp8-param-gather": is_gathered,
        "reuse-grad-buf-for-mxfp8-param-ag": is_mx and is_gathered and job["zero"] < 2,
        "fp8-output-proj": job["fp8_head"],
        "first-last-layers-bf16": has_bf16,
        "num-layers-at-start-in-bf16": has_bf16 and job["bf16_first_layers"],
        "num-layers-at-end-in-bf16": has_bf16 and job["bf16_last_layers"],
    }


def _kernels(job: _Options) -> _Arguments:
    is_tuned = job["stack"] == Stack.TUNED
    # With no flag, today's Megatron takes Transformer Engine, and MindSpeed its own kernels.
    is_local = not is_tuned and not needs_transformer_engine(job)
    is_flash, graphs = job["attention"] == Attention.FLASH, job["cuda_graphs"]
    is_whole = GraphScope.FULL_ITERATION in graphs
    # Sparse attention refuses the fused kernel.
    has_fused_rope = job["fused_rope"] and not job["index_topk"]
    return {
        "transformer-impl": "transformer_engine" if is_tuned else is_local and "local",
        "use-flash-attn": is_flash and not is_tuned,
        "attention-backend": not is_flash and not is_local and "unfused",
        "no-persist-layer-norm": is_local and job["norm"] == Norm.RMS,
        f"no-bias-{'swiglu' if job['gated_mlp'] else 'gelu'}-fusion": not job["fused_activation"],
        "no-rope-fusion": job["positions"] == Positions.ROPE and not has_fused_rope,
        "cross-entropy-loss-fusion": job["fused_loss"],
        "cuda-graph-impl": "full_iteration" if is_whole else bool(graphs) and "transformer_engine",
        "cuda-graph-modules": graph_scopes(job),
        "no-check-for-nan-in-loss-and-grad": is_whole,  # A graph cannot wait for the host.
        "fine-grained-offloading-max-inflight-offloads": is_whole and job["offload_modules"] and 1,
    }


def _memory(job: _Options) -> _Arguments:
    recompute, modules = job["recompute"], job["recompute_modules"]
    is_full = recompute == Recompute.FULL
    return {
        "recompute-granularity": recompute in (Recompute.FULL, Recompute.SELECTIVE) and recompute,
        "recompute-modules": modules != (RecomputedModule.CORE_ATTN,) and modules,
        "recompute-method": is_full and ("block" if job["recompute_layers"] else "uniform"),
        "recompute-num-layers": is_full and (job["recompute_layers"] or job["recompute_every"]),
        "distribute-saved-activations": job["distribute_checkpoints"],
        "cpu-offloading-num-layers": job["offload_layers"] or None,
        "fine-grained-activation-offloading": bool(job["offload_modules"]),
        "offload-modules": job["offload_modules"],
    }

"""The jobs that Megatron-LM 0.21 refuses, or has no arguments for.

`benchmarks/megatron_check.py` holds these tables against Megatron's own checks.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from simflow.names import flag
from simflow.training.launch.megatron.kernels import WHOLE_LAYERS
from simflow.training.options import Model
from simflow.training.shapes import LayerShape, layer_shapes

_Rules = dict[str, Callable[[Any], object]]
_OF_MODEL = tuple(each.name for each in fields(Model))
_EXPERT_INPUTS = {"expert_fc1", "moe_act"}
MOMENT_TYPES = {8: ("fp32", "fp32"), 6: ("bf16", "fp32"), 4: ("bf16", "bf16"), 2: ("fp8", "fp8")}
"""By the bytes of both moments."""

ARGUMENT_CHECKS: _Rules = {
    "TP overlap needs sequence parallelism": lambda j: (
        j.tp_overlap and j.tp > 1 and not j.sequence_parallel
    ),
    "2 x CP must divide the sequence": lambda j: j.cp > 1 and j.seq % (2 * j.cp),
    "interleaving on 2 stages needs P2P overlap": lambda j: (
        j.vpp > 1 and j.pp == 2 and not j.p2p_overlap
    ),
    "no layer may follow those of MTP": lambda j: (
        j.has_early_mtp and j.chunk_layers[-1] and not j.is_hybrid
    ),
    "EP overlap and shared-expert overlap do not go with the allgather dispatcher": lambda j: (
        (j.ep_overlap or j.shared_overlap) and j.dispatcher == "allgather"
    ),
    "EP overlap excludes shared-expert overlap": lambda j: j.ep_overlap and j.shared_overlap,
    "EP overlap excludes recomputing moe": lambda j: j.ep_overlap and "moe" in j.redone,
    "EP overlap excludes CUDA graphs of mlp or moe": lambda j: (
        j.ep_overlap and j.scopes & {"mlp", "moe"}
    ),
    "DeepEP cannot pad to capacity": lambda j: (
        j.experts and j.dispatcher == "deepep" and j.pad_to_capacity
    ),
    "a paged stash needs fused experts, or grouped ones with fused SwiGLU": lambda j: (
        j.paged_stash
        and not (j.fused_experts or (j.grouped_gemm and j.gated_mlp and j.fused_activation))
    ),
    "a paged stash excludes offloading the experts' inputs": lambda j: (
        j.paged_stash and (j.offload_layers or j.offloaded & _EXPERT_INPUTS)
    ),
    "recomputing moe_act needs grouped GEMMs": lambda j: (
        "moe_act" in j.redone and j.experts and not j.grouped_gemm
    ),
    "recomputing mla_up_proj needs MLA": lambda j: "mla_up_proj" in j.redone and not j.kv_rank,
    "recomputing gdn_norm_out needs linear attention": lambda j: (
        "gdn_norm_out" in j.redone and "linear" not in j.kinds and not j.is_hybrid
    ),
    "shared experts cannot be both overlapped and recomputed": lambda j: (
        "shared_experts" in j.redone and j.shared_overlap
    ),
    "fp8 with delayed scaling cannot recompute moe_act or layernorm": lambda j: (
        j.is_delayed and j.redone & {"moe_act", "layernorm"}
    ),
    "fp8 with delayed scaling keeps no layers in bf16": lambda j: j.is_delayed and j.bf16_layers,
    "fp8's layers in bf16 must fit in one stage": lambda j: (
        j.precision in ("fp8", "mxfp8") and j.bf16_layers > j.layers // j.pp
    ),
    "a quantized head needs MXFP8 or NVFP4": lambda j: j.fp8_head and j.precision == "fp8",
    "quantized weights need a sharded optimizer": lambda j: j.quantized_weights and not j.zero,
    "Muon does not go with FSDP or a precision-aware optimizer": lambda j: (
        j.optimizer == "muon" and (j.zero > 1 or j.precision_aware)
    ),
    "offloading the optimizer needs a precision-aware one": lambda j: (
        j.offload_optimizer and not j.precision_aware
    ),
    "an offloaded optimizer takes fp8 weights only with delayed scaling": lambda j: (
        j.offload_optimizer
        and j.quantized_weights
        and j.precision in ("fp8", "mxfp8")
        and not j.is_delayed
    ),
    "offloading layers excludes a pipeline, recomputation and offload by module": lambda j: (
        j.offload_layers and (j.pp > 1 or j.recompute != "none" or j.offloaded)
    ),
    "the last layer cannot be offloaded": lambda j: j.offload_layers >= j.layers,
    "offloading attn_proj needs core_attn too": lambda j: (
        "attn_proj" in j.offloaded and "core_attn" not in j.offloaded
    ),
    "experts cannot be both recomputed and offloaded": lambda j: (
        "moe" in j.redone and j.offloaded & _EXPERT_INPUTS
    ),
    "CUDA graphs of layers exclude full recomputation and offloaded layers": lambda j: (
        j.graphs_layers and (j.recompute == "full" or j.offload_layers)
    ),
    "a CUDA graph of moe excludes moe_router and offload": lambda j: (
        "moe" in j.scopes and ("moe_router" in j.scopes or j.offloaded)
    ),
    "a CUDA graph of moe_preprocess needs moe_router": lambda j: (
        "moe_preprocess" in j.scopes and "moe_router" not in j.scopes
    ),
    "a CUDA graph of moe_router excludes recomputing moe": lambda j: (
        "moe_router" in j.scopes and "moe" in j.redone
    ),
    "a CUDA graph names a part that the model lacks": lambda j: (
        (j.scopes & {"moe", "moe_router"} and not j.experts)
        or ("mlp" in j.scopes and j.experts and (j.is_hybrid or "dense" not in j.kinds))
    ),
    "a CUDA graph cannot recompute dropout": lambda j: (
        j.dropout
        and j.cuda_graphs
        and j.redone
        & {each.replace("attn", "core_attn") for each in j.scopes or ("attn", "mlp", "moe")}
    ),
    "TP x CP must divide linear attention's key heads": lambda j: (
        "linear" in j.kinds and not j.is_hybrid and j.state_groups % (j.tp * j.cp)
    ),
    "sparse attention's CP must be allgather": lambda j: (
        "sparse" in j.kinds and j.cp > 1 and j.cp_algo != "allgather"
    ),
    "MTP needs rotary positions": lambda j: j.mtp_layers and j.positions != "rope",
    "MLA takes no output gate": lambda j: j.kv_rank and j.attention_gate,
    "it has no ALiBi": lambda j: j.positions == "alibi",
}
"""What its checks of the arguments stop."""

_LATER_CHECKS: _Rules = {
    "FSDP goes with neither a pipeline nor fp16": lambda j: (
        j.zero > 1 and (j.pp > 1 or j.precision == "fp16")
    ),
    "DeepEP and HybridEP need EP or expert TP": lambda j: (
        j.experts and j.dispatcher in ("deepep", "hybridep") and j.ep * j.expert_tp == 1
    ),
    "experts with TP need sequence parallelism": lambda j: (
        j.experts and j.tp > 1 and not j.sequence_parallel
    ),
    "EP overlap excludes full recomputation": lambda j: j.ep_overlap and j.recompute == "full",
    "a hybrid model has no EP overlap": lambda j: j.ep_overlap and j.is_hybrid,
    "a paged stash needs HybridEP": lambda j: j.paged_stash and j.dispatcher != "hybridep",
    "a CUDA graph of experts needs a paged stash, or padding to capacity": lambda j: (
        j.experts
        and {"moe", "full_iteration"} & {*j.cuda_graphs}
        and not (j.pad_to_capacity or (j.paged_stash and not j.graphs_layers))
    ),
    "CP needs flash attention": lambda j: j.cp > 1 and j.attention != "flash",
    "TP x Ulysses ranks must divide the KV heads": lambda j: (
        j.ulysses > 1 and not j.kv_rank and j.kv_heads % (j.tp * j.ulysses)
    ),
    "TP must divide Mamba's groups": lambda j: "mamba" in j.kinds and j.state_groups % j.tp,
    "each interleaved group needs a micro-batch for each stage": lambda j: (
        j.vpp > 1
        and (
            not j.pp <= j.micro_batch_group <= j.micro_batches
            or 0 < j.micro_batches % j.micro_batch_group < j.pp
        )
    ),
}
"""What stops once the model is built or a step runs, or in other recent releases."""

_ONLY_VALUES = {
    **dict.fromkeys(("ep_pieces", "recompute_interval"), 1),
    **dict.fromkeys(("cp_duplex", "fused_norm", "fused_ring_update", "parallel_loss"), True),
    **dict.fromkeys(
        """tp_pieces fp8_dispatch overlap_permute nanopipe recompute_early recompute_in_bubble
        reuse_fp32_param defer_sync persistent_size lora_rank offload_weights fp8_attention
        recompute_activation one_hot_dispatch stored_bias""".split(),  # noqa: SIM905
        0,
    ),
}


def _only(option: str, value: int) -> tuple[str, Callable[[Any], object]]:
    return flag(f"no_{option}" if value is True else option), lambda j: getattr(j, option) != value


_NO_ARGUMENTS: _Rules = {
    "this schedule": lambda j: j.schedule not in ("1f1b", "interleaved"),
    "plain PyTorch": lambda j: j.stack == "eager",
    "this job without Transformer Engine (--stack tuned)": lambda j: (
        j.stack != "tuned" and (needs_transformer_engine(vars(j)) or (j.experts and j.grouped_gemm))
    ),
    "this kind of sharding": lambda j: j.sharding != ("fsdp" if j.zero > 1 else "megatron"),
    "FSDP without overlap": lambda j: j.zero > 1 and not (j.dp_overlap and j.param_overlap),
    "overlapping the weights' gather alone": lambda j: (
        j.zero and j.param_overlap and not j.dp_overlap
    ),
    "spreading the optimizer without FSDP": lambda j: j.spread_optimizer and j.zero < 2,
    "P2P overlap without interleaving": lambda j: j.p2p_overlap and j.pp > 1 and j.vpp == 1,
    "recomputation by operator": lambda j: j.recompute == "op",
    "the alltoall-seq dispatcher": lambda j: j.experts and j.dispatcher == "alltoall-seq",
    "layers that only hold a place": lambda j: j.noop_layers,
    "gradients of these sizes": lambda j: (
        j.gradient_bytes not in (2, 4) or j.accumulation_bytes != j.gradient_bytes
    ),
    "optimizer states of these sizes": lambda j: (
        j.moment_bytes not in MOMENT_TYPES
        or j.master_bytes not in (2, 4 - 2 * keeps_low_bits(vars(j)))
        or (not j.precision_aware and (j.master_bytes, j.moment_bytes) != (4, 8))
    ),
    **dict(_only(name, value) for name, value in _ONLY_VALUES.items()),
    # No layout of these models can be expressed, so they come last.
    "this model's attention": lambda j: (
        not j.causal
        or j.out_rank
        or "chunked" in j.kinds
        or any(j.layer_compression)
        or (j.v_dim != j.head_dim and not j.kv_rank)
        or ("sparse" in j.kinds and (not j.kv_rank or j.kinds & {"full", "window", "linear"}))
    ),
    "this model's layers": lambda j: (
        j.post_norms
        or any((*j.layer_heads, *j.layer_kv_heads, *j.layer_head_dim, *j.layer_ffn))
        or (j.is_hybrid and j.kinds >= {"full", "window"})
        or (j.is_hybrid and any("none" not in (each.mixer, each.mlp) for each in j.shapes))
    ),
    "MTP before the head of a hybrid model": lambda j: j.is_hybrid and j.has_early_mtp,
}


def megatron_refusal(options: Mapping[str, Any]) -> str | None:
    """Why today's Megatron would refuse this job or cannot express it. `options` is a `Job`'s."""
    job = SimpleNamespace(**used_options(options))
    job.shapes = shapes_of(options)
    job.kinds = {kind for shape in set(job.shapes) for kind in (shape.mixer, shape.mlp)}
    job.is_hybrid = bool(job.kinds & {"mamba", "none"})
    job.redone, job.offloaded = set(job.recompute_modules), set(job.offload_modules)
    job.graphs_layers = job.cuda_graphs and "full_iteration" not in job.cuda_graphs
    job.scopes = set(graph_scopes(options))
    job.is_delayed = job.precision == "fp8" and job.fp8_scaling == "delayed"
    job.bf16_layers = max(job.bf16_first_layers, job.bf16_last_layers)
    job.has_early_mtp = job.mtp_before_head and job.mtp_layers and job.pp > 1
    for start, rules in (
        ("Megatron refuses this: ", ARGUMENT_CHECKS),
        ("Megatron refuses this: ", _LATER_CHECKS),
        ("Megatron has no arguments for ", _NO_ARGUMENTS),
    ):
        for cause, applies in rules.items():
            if applies(job):
                return start + cause
    return None


def used_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """With those off that do nothing in this job, and that Megatron might refuse."""
    job, unused = dict(options), ""
    if not job["experts"]:
        unused += " paged_stash fused_experts"
    if not job["ep_overlap"]:
        unused += " delay_wgrad"
    if not (job["experts"] and job["shared_ffn"]):
        unused += " shared_overlap"
    if job["precision"] in ("bf16", "fp16"):
        unused += " fp8_attention fp8_head bf16_first_layers bf16_last_layers"
    if job["tp"] == 1:
        unused += " tp_overlap"
    if job["tp"] == 1 or job["sequence_parallel"] or job["recompute"] != "full":
        unused += " distribute_checkpoints"
    return job | {name: type(job[name])() for name in unused.split()}


def shapes_of(options: Mapping[str, Any]) -> list[LayerShape]:
    return layer_shapes(Model(**{name: options[name] for name in _OF_MODEL}))


def graph_scopes(options: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that Megatron must be told. None means whole layers, or the whole iteration."""
    scopes = tuple(options["cuda_graphs"])
    return () if "full_iteration" in scopes or {*scopes} == {*WHOLE_LAYERS} else scopes


def keeps_low_bits(job: Mapping[str, Any]) -> bool:
    """Whether the optimizer keeps only what a bf16 weight lacks of its fp32 copy."""
    is_delayed = job["precision"] == "fp8" and job["fp8_scaling"] == "delayed"
    return bool(job["precision_aware"] and (job["precision"] == "bf16" or is_delayed))


def needs_transformer_engine(job: Mapping[str, Any]) -> bool:
    """Megatron-Core's local layers cannot run these jobs."""
    return bool(
        job["attention"] == "flash"
        or job["precision"] not in ("bf16", "fp16")
        or (job["norm"] == "rms" and job["sequence_parallel"])
        or job["cp"] > 1
        or job["kv_heads"] % job["tp"]
        or (job["tp_overlap"] and job["tp"] > 1)
        or any(job[name] for name in ("state_heads", "index_topk", "cuda_graphs", "delay_wgrad"))
        or any(job[name] for name in ("offload_layers", "offload_modules", "fused_experts"))
    )

"""Precision, kernels, recomputation and offload in Megatron's flags."""

import re
from collections.abc import Iterable
from typing import TypeVar

from simflow.names import Name
from simflow.training.launch.flags import Draft
from simflow.training.options import (
    MAX_LAYERS,
    Attention,
    Fp8Scaling,
    GraphScope,
    OffloadedModule,
    Precision,
    Recompute,
    RecomputedModule,
    Stack,
)

N = TypeVar("N", bound=Name)

_FLASH = ("use-flash-attn", "use-flash-attn-v1", "use-flash-attn-v2", "use-flash-attn-triton")
_BACKENDS = {
    **dict.fromkeys(("flash", "fused"), Attention.FLASH),
    **dict.fromkeys(("unfused", "local"), Attention.UNFUSED),
    "auto": None,
}
_STACKS = {"local": Stack.FUSED, "transformer_engine": Stack.TUNED}
_GRANULARITIES = {"selective": Recompute.SELECTIVE, "full": Recompute.FULL}
_METHODS = ("recompute-method", "activations-checkpoint-method")
_SWITCHES = {
    "fused_norm": "use-fused-rmsnorm",
    "fused_activation": "use-fused-swiglu",
    "fused_rope": "use-fused-rotary-pos-emb",
    "fused_loss": "cross-entropy-loss-fusion",
    "fused_permute": "moe-permute-fusion use-fused-moe-token-permute-and-unpermute",
    "fused_ring_update": "use-fused-ring-attention-update",
    "fused_router": "moe-router-fusion",
    "fused_experts": "use-transformer-engine-op-fuser",
    "grouped_gemm": "moe-grouped-gemm",
    "stored_bias": "square-alibi-mask",
}
_QUANTIZED_SWITCHES = {
    "quantized_weights": "fp8-param-gather fp4-param-gather",
    "fp8_attention": "fp8-dot-product-attention fp8-multi-head-attention",
    "fp8_head": "fp8-output-proj",
}
WHOLE_LAYERS = (GraphScope.ATTN, GraphScope.MLP, GraphScope.MOE, GraphScope.MAMBA)
# Names that stand for several modules.
_GROUPS = {"full": WHOLE_LAYERS, "fused_group_mlp": ("expert_fc1", "moe_act")}


def read_kernels(draft: Draft) -> None:
    flags = draft.flags
    draft.state(stack=flags.choice("transformer-impl", _STACKS, "stack"))
    _read_precision(draft)
    draft.switch("attention", *_FLASH, "use-fusion-attn-v2", to=Attention.FLASH)
    draft.state(attention=flags.choice("attention-backend", _BACKENDS, "attention"))
    is_gated = draft.value("gated_mlp", False)
    unfused_activation = "no-bias-swiglu-fusion" if is_gated else "no-bias-gelu-fusion"
    draft.switch("fused_activation", unfused_activation, to=False)
    draft.switch("fused_rope", "no-rope-fusion", to=False)
    draft.read({"offload_layers": "cpu-offloading-num-layers"}, _SWITCHES)
    draft.switch("grouped_gemm", "no-moe-grouped-gemm", "disable-moe-grouped-gemm", to=False)
    if (kind := flags.count("alibi-fusion-attn-type", option="stored_bias", least=0)) is not None:
        draft.state(stored_bias=kind == 0)  # The other kinds build the bias in the kernel.
    if flags.on("fine-grained-activation-offloading"):
        draft.state(offload_modules=_modules(draft, OffloadedModule, "offload-modules"))
    _read_graphs(draft)
    _read_recompute(draft)


def _read_precision(draft: Draft) -> None:
    flags = draft.flags
    draft.switch("precision", "fp16", to=Precision.FP16)
    draft.switch("precision", "bf16", to=Precision.BF16)
    if flags.on("fp4-format"):
        draft.state(precision=Precision.NVFP4, stack=Stack.TUNED)
    elif flags.on("fp8-format", "fp8-hybrid", "fp8-e4m3"):
        draft.state(precision=Precision.FP8, stack=Stack.TUNED)
    precision = Precision(draft.value("precision", Precision.BF16))
    if not precision.is_quantized:
        return
    if precision is not Precision.NVFP4:
        recipes = {each.value: each for each in (*Fp8Scaling, Precision.MXFP8)} | {"custom": None}
        recipe = flags.choice("fp8-recipe", recipes, "fp8_scaling")
        draft.state(**{"precision" if recipe is Precision.MXFP8 else "fp8_scaling": recipe})
    draft.read({}, _QUANTIZED_SWITCHES)
    if flags.on("first-last-layers-bf16"):
        draft.count("bf16_first_layers", "num-layers-at-start-in-bf16")
        draft.count("bf16_last_layers", "num-layers-at-end-in-bf16")
        draft.assume(bf16_first_layers=1, bf16_last_layers=1)


def _read_graphs(draft: Draft) -> None:
    flags = draft.flags
    kinds = {each: each for each in ("local", "transformer_engine", "full_iteration")}
    kind = flags.choice("cuda-graph-impl", {**kinds, "none": None}, "cuda_graphs")
    if kind == "full_iteration":
        draft.state(cuda_graphs=(GraphScope.FULL_ITERATION,))
    elif kind or flags.on("enable-cuda-graph", "external-cuda-graph"):
        scopes = _modules(draft, GraphScope, "cuda-graph-modules", "cuda-graph-scope")
        draft.state(cuda_graphs=scopes or WHOLE_LAYERS)


def _modules(draft: Draft, kind: type[N], *names: str) -> tuple[N, ...]:
    """Those that a flag lists. Any that are not simulated are reported."""
    flag = draft.flags.find(*names)
    if flag is None or not flag.values:
        return ()
    # A log prints them as `<CudaGraphScope.attn: 1>`.
    words = re.sub(r"<\w+\.|: \d+>", "", " ".join(draft.flags.words(*names))).lower().split()
    listed: Iterable[str] = (each for word in words for each in _GROUPS.get(word, (word,)))
    known, chosen = {each.value: each for each in kind}, dict.fromkeys(listed)
    if others := " ".join(each for each in chosen if each not in known):
        draft.request.not_modelled.append(f"{flag.shown} {ascii(others[:60])[1:-1]}")
    return tuple(known[each] for each in chosen if each in known)


def _read_recompute(draft: Draft) -> None:
    flags = draft.flags
    draft.state(recompute=flags.choice("recompute-granularity", _GRANULARITIES, "recompute"))
    draft.switch("recompute", "checkpoint-activations", _METHODS[1], to=Recompute.FULL)
    draft.switch("recompute", "recompute-activations", to=Recompute.SELECTIVE)
    if flags.on("recompute-activation-function"):
        name = "recompute-activation-function-num-layers"
        layers = flags.count(name, option="recompute_activation", least=0)
        draft.state(recompute_activation=MAX_LAYERS if layers is None else layers)
    stated = draft.request.options.get("recompute")
    modules: tuple[RecomputedModule, ...] = ()
    if stated is Recompute.SELECTIVE:
        modules = (RecomputedModule.CORE_ATTN,)
        if "recompute-modules" in flags:
            modules = _modules(draft, RecomputedModule, "recompute-modules")
            draft.state(recompute=stated if modules else Recompute.NONE, recompute_modules=modules)
    if stated is not Recompute.FULL and flags.on("moe-layer-recompute"):
        modules = tuple(dict.fromkeys((*modules, RecomputedModule.MOE)))
        draft.state(recompute=Recompute.SELECTIVE, recompute_modules=modules)
    if stated is not Recompute.FULL:
        return
    is_block = any(flags.choice(name, {"uniform": False, "block": True}) for name in _METHODS)
    option = "recompute_layers" if is_block else "recompute_every"
    draft.count(
        option, "recompute-num-layers", "checkpoint-num-layers", "activations-checkpoint-num-layers"
    )
    if draft.request.options.get("recompute_layers") == 0:
        draft.state(recompute=Recompute.NONE)
    draft.switch(
        "distribute_checkpoints",
        "distribute-saved-activations",
        "distribute-checkpointed-activations",
        "partition-activations",
    )
    if flags.on("checkpoint-in-cpu"):
        offload_checkpoints(draft)


def offload_checkpoints(draft: Draft) -> None:
    """DeepSpeed's way, which moves only what full recompute keeps."""
    if draft.value("recompute") is Recompute.FULL:
        draft.state(offload_layers=draft.value("layers"))

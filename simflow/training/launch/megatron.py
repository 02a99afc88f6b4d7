"""A job's options from the flags of Megatron, MindSpeed and their forks."""

from simflow.training.launch.draft import Draft
from simflow.training.launch.megatron_model import read_model
from simflow.training.launch.megatron_parallel import read_parallel
from simflow.training.launch.megatron_pipeline import read_pipeline
from simflow.training.names import (
    Attention,
    ContextAlgorithm,
    Dispatcher,
    Norm,
    Precision,
    Recompute,
    Sharding,
    Stack,
)
from simflow.training.options import MAX_LAYERS

_FLASH = ("use-flash-attn", "use-flash-attn-v1", "use-flash-attn-v2", "use-flash-attn-triton")
_BACKENDS = {
    **dict.fromkeys(("flash", "fused"), Attention.FLASH),
    **dict.fromkeys(("unfused", "local"), Attention.UNFUSED),
    "auto": None,
}
_STACKS = {"local": Stack.FUSED, "transformer_engine": Stack.TUNED}
_GRANULARITIES = {"selective": Recompute.SELECTIVE, "full": Recompute.FULL}
_UNFUSED_NOTE = (
    "No Megatron flag asks for flash attention or Transformer Engine, so attention is unfused. "
    "If yours uses them by default, give --attention flash or --stack tuned."
)


def read_megatron(draft: Draft, shape_has_defaults: bool) -> None:
    """State what the flags themselves say."""
    read_model(draft, shape_has_defaults)
    draft.count("seq", "seq-length", "encoder-seq-length")
    draft.count("micro_batch", "micro-batch-size")
    draft.count("global_batch", "global-batch-size")
    read_parallel(draft)
    read_pipeline(draft)
    _read_kernels(draft)
    _read_recompute(draft)


def assume_megatron(draft: Draft) -> None:
    """State Megatron's defaults where they are not ours."""
    if not any(draft.value(name) for name in ("global_batch", "micro_batches")):
        draft.state(micro_batches=1)
    if draft.flags.on("use-mcore-models") and not draft.is_mindspeed:
        draft.assume(stack=Stack.TUNED)  # Megatron-Core's layers default to Transformer Engine.
    # Context parallelism exists only in the fused attention kernels.
    is_fused = draft.value("stack") == Stack.TUNED or draft.value("cp", 1) > 1
    if not is_fused and draft.value("attention") is None:
        draft.request.warnings.append(_UNFUSED_NOTE)
    draft.assume(
        attention=Attention.FLASH if is_fused else Attention.UNFUSED,
        # These forks predate the broadcast: each rank builds its own mask.
        mask_broadcast=draft.flags.find("pipe-sp-splits", "enable-zero-bubble", "deepspeed")
        is None,
        fused_loss=False,
    )
    is_megatrons = draft.value("sharding", Sharding.MEGATRON) == Sharding.MEGATRON
    if draft.value("precision") == Precision.FP8 and draft.flags.on("bf16") and is_megatrons:
        draft.assume(gradient_bytes=4)  # fp8 changes only the GEMMs of a bf16 job.
    if draft.value("experts"):
        draft.assume(
            dispatcher=Dispatcher.ALLGATHER,
            expert_tp=draft.value("tp", 1),
            fused_permute=False,
            grouped_gemm=False,
        )
    if draft.is_mindspeed:
        draft.assume(cp_algo=ContextAlgorithm.ULYSSES, cp_duplex=False)
        draft.assume(fused_rope=False, fused_ring_update=False)
        is_gated = draft.value("gated_mlp", False)
        if is_gated:
            draft.assume(fused_activation=False)
        if draft.value("norm", Norm.RMS if is_gated else Norm.LAYER) == Norm.RMS:
            draft.assume(fused_norm=False)


def _read_kernels(draft: Draft) -> None:
    flags = draft.flags
    draft.switch("precision", "fp16", to=Precision.FP16)
    draft.switch("precision", "bf16", to=Precision.BF16)
    draft.state(stack=flags.choice("transformer-impl", _STACKS, "stack"))
    if flags.on("fp8-format", "fp8-hybrid", "fp8-e4m3"):
        draft.state(precision=Precision.FP8, stack=Stack.TUNED)
    draft.switch("attention", *_FLASH, "use-fusion-attn-v2", to=Attention.FLASH)
    draft.state(attention=flags.choice("attention-backend", _BACKENDS, "attention"))
    draft.switch("fused_norm", "use-fused-rmsnorm")
    is_gated = draft.value("gated_mlp", False)
    unfused_activation = "no-bias-swiglu-fusion" if is_gated else "no-bias-gelu-fusion"
    draft.switch("fused_activation", unfused_activation, to=False)
    draft.switch("fused_activation", "use-fused-swiglu")
    draft.switch("fused_rope", "no-rope-fusion", to=False)
    draft.switch("fused_rope", "use-fused-rotary-pos-emb")
    draft.switch("fused_loss", "cross-entropy-loss-fusion")
    draft.switch("fused_permute", "moe-permute-fusion", "use-fused-moe-token-permute-and-unpermute")
    draft.switch("fused_ring_update", "use-fused-ring-attention-update")
    draft.switch("grouped_gemm", "moe-grouped-gemm")
    draft.switch("stored_bias", "square-alibi-mask")
    if (kind := flags.count("alibi-fusion-attn-type", option="stored_bias", least=0)) is not None:
        draft.state(stored_bias=kind == 0)  # The other kinds build the bias in the kernel.


def _read_recompute(draft: Draft) -> None:
    flags = draft.flags
    draft.state(recompute=flags.choice("recompute-granularity", _GRANULARITIES, "recompute"))
    draft.switch("recompute", "checkpoint-activations", to=Recompute.FULL)
    draft.switch("recompute", "recompute-activations", to=Recompute.SELECTIVE)
    if flags.on("recompute-activation-function"):
        name = "recompute-activation-function-num-layers"
        layers = flags.count(name, option="recompute_activation", least=0)
        draft.state(recompute_activation=MAX_LAYERS if layers is None else layers)
    stated = draft.request.options.get("recompute")
    if stated is Recompute.SELECTIVE and (modules := set(flags.words("recompute-modules"))):
        draft.state(recompute=stated if "core_attn" in modules else Recompute.NONE)
        draft.state(recompute_activation=MAX_LAYERS if "moe_act" in modules else None)
        if modules - {"core_attn", "moe_act"}:
            draft.skip("recompute-modules", with_value=True)
    if stated is not Recompute.FULL:
        return
    is_block = flags.choice("recompute-method", {"uniform": False, "block": True})
    option = "recompute_layers" if is_block else "recompute_every"
    draft.count(option, "recompute-num-layers", "checkpoint-num-layers")
    if draft.request.options.get("recompute_layers") == 0:
        draft.state(recompute=Recompute.NONE)
    draft.switch("distribute_checkpoints", "distribute-saved-activations")

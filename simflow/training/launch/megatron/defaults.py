"""What a flag's absence means, which depends on the program that the flags are for."""

from simflow.training.launch.flags import OLD, Draft
from simflow.training.options import (
    Attention,
    ContextAlgorithm,
    Dispatcher,
    Norm,
    Precision,
    Sharding,
    Stack,
)

_DIMENSIONS = ("num-layers", "hidden-size", "num-attention-heads")
_UNFUSED_NOTE = (
    "These flags are an old Megatron's or a fork's, and none asks for flash attention, so "
    "attention is unfused. If yours has it by default, give --attention flash or --stack tuned."
)
_TUNED_NOTE = (
    "Transformer Engine and flash attention are assumed, as in today's Megatron "
    "(--stack, --attention)."
)
_LOCAL_NOTE = (
    "Megatron's local layers have no flash attention, whatever the flags ask. Leave out "
    "--transformer-impl local, or give --attention flash for a Megatron from before 2024."
)
_BF16_OPTIMIZER_NOTE = (
    "At stage 0, DeepSpeed's pipeline shards the optimizer of a bf16 job, so --zero is 1."
)


def is_old(draft: Draft) -> bool:
    """Whether the flags are for a fork, or a Megatron from before its Core models of 2024."""
    is_deepspeed = draft.value("sharding") == Sharding.DEEPSPEED
    return draft.is_mindspeed or is_deepspeed or draft.flags.find(*OLD) is not None


def is_fragment(draft: Draft) -> bool:
    """Whether these are a few typed flags that add to the options, and not a whole command."""
    flags = draft.flags
    has_file = any(flag.path is not None for flag in flags.by_name.values())
    is_whole = "micro-batch-size" in flags or all(name in flags for name in _DIMENSIONS)
    return not (has_file or is_whole or is_old(draft))


def assume_megatron(draft: Draft) -> None:
    """State Megatron's defaults where they are not ours."""
    (_assume_old if is_old(draft) else _assume_current)(draft)
    if is_fragment(draft):
        return
    if not any(draft.value(name) for name in ("global_batch", "micro_batches")):
        draft.state(micro_batches=1)
    draft.assume(
        # These forks predate the broadcast: each rank builds its own mask.
        mask_broadcast=not draft.flags.find("pipe-sp-splits", "enable-zero-bubble", "deepspeed"),
        fused_loss=False,
    )
    has_own_fsdp = draft.flags.on("use-megatron-fsdp", "use-custom-fsdp")
    is_megatrons = draft.value("sharding", Sharding.MEGATRON) == Sharding.MEGATRON
    is_quantized = Precision(draft.value("precision", Precision.BF16)).is_quantized
    if draft.flags.on("bf16") and (has_own_fsdp or (is_quantized and is_megatrons)):
        draft.assume(gradient_bytes=4)  # Only --grad-reduce-in-bf16 makes them narrower.
    if draft.value("experts"):
        draft.assume(
            dispatcher=Dispatcher.ALLTOALL,
            expert_tp=draft.value("tp", 1),
            fused_permute=False,
            fused_router=False,
        )


def _assume_current(draft: Draft) -> None:
    stated = draft.request.options
    if draft.value("stack") is None:
        draft.request.warnings.append(_TUNED_NOTE)
    if stated.get("stack") is Stack.FUSED and draft.value("stack") is Stack.FUSED:
        if stated.get("attention") is Attention.FLASH and "attention" not in draft.given:
            draft.request.warnings.append(_LOCAL_NOTE)
        draft.state(attention=Attention.UNFUSED)
        draft.state(grouped_gemm=False if draft.value("experts") else None)
    draft.assume(stack=Stack.TUNED)
    if not is_fragment(draft):
        draft.assume(attention=Attention.FLASH)


def _assume_old(draft: Draft) -> None:
    flags = draft.flags
    if flags.on("use-mcore-models") and not draft.is_mindspeed:
        draft.assume(stack=Stack.TUNED)  # Megatron-Core's layers default to Transformer Engine.
    # Context parallelism exists only in the fused attention kernels.
    is_fused = draft.value("stack") == Stack.TUNED or draft.value("cp", 1) > 1
    if not is_fused and draft.value("attention") is None:
        draft.request.warnings.append(_UNFUSED_NOTE)
    draft.assume(attention=Attention.FLASH if is_fused else Attention.UNFUSED)
    if draft.value("experts"):
        draft.assume(dispatcher=Dispatcher.ALLGATHER, grouped_gemm=False)
    if draft.is_mindspeed:
        draft.assume(cp_algo=ContextAlgorithm.ULYSSES, cp_duplex=False)
        draft.assume(fused_rope=False, fused_ring_update=False)
        is_gated = draft.value("gated_mlp", False)
        if is_gated:
            draft.assume(fused_activation=False)
        if draft.value("norm", Norm.RMS if is_gated else Norm.LAYER) == Norm.RMS:
            draft.assume(fused_norm=False)
    is_pipelined = flags.find("deepspeed", "deepspeed-config") and not flags.on(
        "no-pipeline-parallel"
    )
    is_unsharded = not draft.value("zero") and "zero" not in draft.given
    if is_pipelined and is_unsharded and draft.value("precision") == Precision.BF16:
        draft.state(zero=1)
        draft.assume(accumulation_bytes=4)
        draft.request.warnings.append(_BF16_OPTIMIZER_NOTE)

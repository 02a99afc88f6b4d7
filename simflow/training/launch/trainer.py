"""A job's options from the flags of Hugging Face's Trainer and of LLaMA-Factory."""

from simflow.training.launch.flags import Draft
from simflow.training.launch.launch_command import Launch, named_json, shown_path
from simflow.training.launch.lora import read_lora
from simflow.training.options import Attention, Precision, Recompute, Sharding, Stack

_LENGTHS = (
    "cutoff-len",
    "cutoff",
    "max-seq-length",
    "max-seq-len",
    "block-size",
    "model-max-length",
    "max-length",
)
_FSDP_STAGES = {
    "no_shard": 0,
    "shard_grad_op": 2,
    "hybrid_shard_zero2": 2,
    "full_shard": 3,
    "hybrid_shard": 3,
}
_ADAM = (
    "adamw_torch",
    "adamw_hf",
    "adamw_torch_fused",
    "adamw_apex_fused",
    "adamw_torch_npu_fused",
)
_DTYPES = {"bfloat16": Precision.BF16, "float16": Precision.FP16}
_TRAINER_MICRO_BATCH = 8
_LLAMA_FACTORY_CUTOFF = 2048
_LLAMA_FACTORY_RANK = 8
_TRL_RANK = 16
_USUAL_SERVER_GPUS = 8


def read_trainer(draft: Draft, launch: Launch) -> None:
    flags = draft.flags
    draft.count("seq", *_LENGTHS)
    draft.count("micro_batch", "per-device-train-batch-size", "per-gpu-train-batch-size")
    draft.count("micro_batches", "gradient-accumulation-steps")
    draft.state(precision=_DTYPES.get(flags.text("torch-dtype", option="precision") or ""))
    draft.switch("precision", "pure-bf16", to=Precision.BF16)
    draft.switch("precision", "fp8", to=Precision.FP8)
    draft.switch("stack", "torch-compile", to=Stack.FUSED)
    draft.switch("recompute", "gradient-checkpointing", to=Recompute.FULL)
    draft.switch("recompute", "disable-gradient-checkpointing", to=Recompute.NONE)
    for name in ("flash-attn", "attn-implementation"):
        if (flag := flags.find(name)) and flag.values:
            is_plain = flags.text(name, option="attention") in ("disabled", "eager")
            draft.state(attention=Attention.UNFUSED if is_plain else Attention.FLASH)
    if flags.on("use-liger-kernel", "enable-liger-kernel"):
        draft.state(fused_norm=True, fused_activation=True, fused_rope=True, fused_loss=True)
    for name, simulated in (
        ("stage", ("pt", "sft")),
        ("finetuning-type", ("full", "lora")),
        ("optim", _ADAM),
    ):
        if flags.text(name) not in (None, *simulated):
            draft.skip(name, with_value=True)
    method = flags.text("finetuning-type") or ("lora" if _is_llama_factory(draft) else None)
    if method == "lora":
        if "finetuning-type" not in flags and "lora_rank" not in draft.given:
            draft.request.warnings.append(
                "LLaMA-Factory trains only LoRA adapters unless --finetuning_type is given."
            )
        read_lora(draft, _LLAMA_FACTORY_RANK)
    elif method is None and flags.on("use-peft"):
        read_lora(draft, _TRL_RANK, "q_proj v_proj")
    elif method is None and flags.on("use-lora", "lora-enable"):
        read_lora(draft)
    _read_fsdp(draft, launch)


def _is_llama_factory(draft: Draft) -> bool:
    return draft.flags.find("finetuning-type", "cutoff-len", "cutoff", "stage") is not None


def assume_trainer(draft: Draft) -> None:
    draft.assume(stack=Stack.EAGER, vocab_multiple=1, micro_batch=_TRAINER_MICRO_BATCH)
    if draft.value("global_batch") is None:
        draft.assume(micro_batches=1)
    if draft.value("sharding") is None and not draft.value("zero"):
        # PyTorch's DDP, which is FSDP with nothing sharded.
        draft.assume(sharding=Sharding.FSDP, dp_overlap=True)
    if not _is_llama_factory(draft):
        return
    draft.assume(seq=_LLAMA_FACTORY_CUTOFF)
    if draft.value("recompute") is None:
        draft.state(recompute=Recompute.FULL)
        draft.request.warnings.append(
            "LLaMA-Factory is taken to recompute every layer. Give --recompute none if it does not."
        )


def _read_fsdp(draft: Draft, launch: Launch) -> None:
    flags = draft.flags
    modes = [mode.lower() for mode in flags.words("fsdp")]
    if not modes or modes == ["false"]:
        return
    stage = next((_FSDP_STAGES[mode] for mode in modes if mode in _FSDP_STAGES), 3)
    draft.state(zero=stage, sharding=Sharding.FSDP, dp_overlap=True)
    if "offload" in modes:
        draft.state(offload_optimizer=1.0, offload_weights=True)
    is_hybrid = any(mode.startswith("hybrid") for mode in modes)
    if is_hybrid and "dp_replicate" not in draft.given:  # It shards inside each server.
        server = draft.given.get("gpus_per_server") or draft.request.gpus_per_server
        if server is None and "dp_shard" not in draft.given:
            draft.request.warnings.append(
                f"Hybrid sharding is taken to span servers of {_USUAL_SERVER_GPUS} (--dp-shard)."
            )
        server = server or _USUAL_SERVER_GPUS
        ranks = draft.given.get("dp") or draft.given.get("gpus") or draft.request.gpus
        draft.assume(dp_shard=min(server, ranks or server))
    if (flag := flags.find("fsdp-config")) and flag.values:
        config = named_json(flag, launch, draft)
        if config is None:
            draft.request.warnings.append(f"The FSDP file {shown_path(flag)} was not found.")
        elif any(config.switch(f"{start}activation_checkpointing") for start in ("", "fsdp_")):
            draft.state(recompute=Recompute.FULL)

"""How Megatron's flags shard the state, and what its optimizer keeps."""

from simflow.training.launch.flags import DTYPE_BYTES, Draft
from simflow.training.launch.lora import read_lora
from simflow.training.launch.megatron.defaults import is_fragment
from simflow.training.options import Optimizer, Sharding

FSDP_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_SWITCHES = {"param_overlap": "overlap-param-gather", "reuse_fp32_param": "reuse-fp32-param"}
_MINDSPEED_LORA_RANK = 16
_STRATEGY_NOTE = (
    "With no --data-parallel-sharding-strategy, FSDP is taken to shard everything, as it does "
    "from Megatron 0.18. For an earlier one, give --zero 0."
)


def read_data_parallel(draft: Draft) -> None:
    flags = draft.flags
    draft.switch("zero", "use-distributed-optimizer", to=1)
    if flags.on("use-torch-fsdp2"):
        stage = 2 if flags.on("torch-fsdp2-no-reshard-after-forward") else 3
        draft.state(zero=stage, sharding=Sharding.FSDP)
    elif flags.on("use-custom-fsdp", "use-megatron-fsdp"):
        _read_fsdp(draft)
    elif flags.on("overlap-grad-reduce"):
        draft.state(dp_overlap=True, param_overlap=None if is_fragment(draft) else False)
    draft.read({"bucket": "ddp-bucket-size"}, _SWITCHES)
    if "gradient_bytes" not in draft.request.options:
        draft.switch("gradient_bytes", "accumulate-allreduce-grads-in-fp32", to=4)
        draft.switch("gradient_bytes", "grad-reduce-in-bf16", to=2)
    copies = flags.count("num-distributed-optimizer-instances", option="dp_replicate") or 1
    if copies > 1 and "dp_shard" not in draft.given:
        draft.state(dp_replicate=copies)
    _read_optimizer(draft)
    # A Trainer's flags may list targets for a LoRA that is switched off.
    if "lora-target-modules" in flags and (draft.is_mindspeed or "micro-batch-size" in flags):
        read_lora(draft, _MINDSPEED_LORA_RANK)


def _read_fsdp(draft: Draft) -> None:
    flags = draft.flags
    stage = flags.choice("data-parallel-sharding-strategy", FSDP_STAGES, "zero")
    if stage is None:
        stage = 3 if flags.on("use-megatron-fsdp") else 0  # The default of each name's releases.
        if stage and "zero" not in draft.given:
            draft.request.warnings.append(_STRATEGY_NOTE)
    draft.state(zero=stage, sharding=Sharding.FSDP)
    draft.switch("dp_overlap", "overlap-grad-reduce")
    outer = flags.choice("outer-dp-sharding-strategy", {"no_shard": None, "optim": True})
    draft.state(spread_optimizer=outer)
    draft.switch("spread_optimizer", "enable-full-sharding-in-hsdp")
    kept = _size(draft, "megatron-fsdp-main-grads-dtype")
    sent = _size(draft, "megatron-fsdp-grad-comm-dtype")
    draft.state(accumulation_bytes=kept, gradient_bytes=sent or kept)
    if _size(draft, "megatron-fsdp-main-params-dtype") == 2:
        draft.state(master_bytes=2)


def _read_optimizer(draft: Draft) -> None:
    flags = draft.flags
    name = (flags.text("optimizer", option="optimizer") or "adam").lower()
    if name in ("muon", "dist_muon"):
        draft.state(optimizer=Optimizer.MUON, zero=1 if name == "dist_muon" else None)
        draft.count("muon_steps", "muon-num-ns-steps")
    elif "adam" not in name:
        draft.skip("optimizer", with_value=True)
    flags.by_name.pop("optimizer", None)  # It is dealt with, whatever its value.
    if flags.on("use-precision-aware-optimizer"):
        moments = [_size(draft, each) or 4 for each in ("exp-avg-dtype", "exp-avg-sq-dtype")]
        draft.state(precision_aware=True, moment_bytes=sum(moments))
        for option, name in (("gradient_bytes", "grads"), ("master_bytes", "params")):
            if _size(draft, f"main-{name}-dtype") == 2:
                draft.state(**{option: 2})
    if flags.on("optimizer-cpu-offload"):
        share = flags.number("optimizer-offload-fraction", option="offload_optimizer")
        draft.state(offload_optimizer=1.0 if share is None else share)
        draft.switch("offload_overlap", "overlap-cpu-optimizer-d2h-h2d")
    draft.switch("offload_optimizer", "cpu-optimizer", to=1.0)


def _size(draft: Draft, name: str) -> int | None:
    return draft.flags.choice(name, {**DTYPE_BYTES, "auto": None})

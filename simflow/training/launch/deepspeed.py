"""DeepSpeed's JSON, with "auto" filled in as Hugging Face's Trainer does."""

from simflow.errors import InputError
from simflow.training.launch.flags import DTYPE_BYTES, Draft
from simflow.training.launch.json_file import Section
from simflow.training.launch.megatron.kernels import offload_checkpoints
from simflow.training.launch.shell.state import known_part
from simflow.training.options import Precision, Sharding

_BATCH_KEYS = {
    "micro_batch": "train_micro_batch_size_per_gpu",
    "micro_batches": "gradient_accumulation_steps",
    "global_batch": "train_batch_size",
}
_PERSISTENT_SIZE = 100_000
_SECTIONS = (
    "bf16",
    "bfloat16",
    "fp16",
    "optimizer",
    "zero_optimization",
    "communication_data_type",
    "data_types",
)
_NO_EFFECT = frozenset(
    """scheduler gradient_clipping steps_per_print wall_clock_breakdown prescale_gradients
    gradient_predivide_factor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer dump_state
    flops_profiler tensorboard wandb csv_monitor comet comms_logger memory_breakdown checkpoint
    activation_checkpointing aio""".split()  # noqa: SIM905
)
_ZERO_READ = frozenset(
    """stage overlap_comm reduce_bucket_size param_persistence_threshold mics_shard_size cpu_offload
    offload_optimizer offload_param cpu_offload_param""".split()  # noqa: SIM905
)
_ZERO_NO_EFFECT = frozenset(
    """allgather_partitions allgather_bucket_size reduce_scatter contiguous_gradients sub_group_size
    round_robin_gradients ignore_unused_parameters load_from_fp32_weights elastic_checkpoint
    prefetch_bucket_size cpu_offload_use_pin_memory gather_16bit_weights_on_model_save
    gather_fp16_weights_on_model_save memory_efficient_linear""".split()  # noqa: SIM905
)
# Only these values, or none, are simulated.
_ZERO_DEFAULTS = {
    "max_live_parameters": 1e9,
    "max_reuse_distance": 1e9,
    "zero_hpz_partition_size": 1,
    "use_multi_rank_bucket_allreduce": True,
}


def read_deepspeed(draft: Draft, config: Section) -> None:
    """The program's own flags hold where both speak, but for the stage."""
    zero = config.section("zero_optimization")
    known = (*_BATCH_KEYS.values(), *_SECTIONS)
    if not any(key in config.values for key in known):
        fix = "Give the file that holds zero_optimization or the batch sizes"
        raise InputError("this JSON has none of DeepSpeed's keys", fix, config.path)
    stage = zero.count("stage", least=0)
    if stage is not None and stage > 3:
        raise zero.error("stage", "Write 0, 1, 2 or 3")
    draft.state(zero=stage, sharding=Sharding.DEEPSPEED, dp_overlap=zero.switch("overlap_comm"))
    draft.state(bucket=zero.count("reduce_bucket_size"))
    if zero.values.get("reduce_bucket_size") == "auto" and draft.value("hidden"):
        draft.state(bucket=draft.value("hidden") ** 2)
    for key, precision in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        if "precision" not in draft.request.options and config.section(key).switch("enabled"):
            draft.state(precision=Precision(precision))
    sent = _dtype_bytes(config, "communication_data_type")
    kept = _dtype_bytes(config.section("data_types"), "grad_accum_dtype")
    draft.state(gradient_bytes=sent, accumulation_bytes=kept)
    if sent == 4:  # It widens them only for the wire.
        draft.assume(accumulation_bytes=2)
    if draft.value("zero") == 3:
        _read_sharded_weights(draft, zero)
    _read_offload(draft, zero)
    _read_checkpoints(draft, config.section("activation_checkpointing"))
    _read_batch(draft, config)
    skipped = [key for key in config.values if key not in known and key not in _NO_EFFECT]
    skipped = [key for key in skipped if _is_on(config.get(key)) and not key.startswith("_")]
    skipped += _zero_keys_not_modelled(zero, draft.value("zero", 0))
    optimizer = str(config.section("optimizer").get("type") or "adam")
    if optimizer.lower() not in ("adam", "adamw", "fusedadam"):
        skipped.append(f"optimizer.type {optimizer}")
    draft.request.not_modelled += [ascii(known_part(key)[:80])[1:-1] for key in skipped]


def _dtype_bytes(section: Section, key: str) -> int | None:
    if (kind := section.get(key)) is None:
        return None
    if (size := DTYPE_BYTES.get(str(kind).lower().replace("bfp", "bf"), 0)) < 2:
        raise section.error(key, "Write fp32, bf16 or fp16")
    return size


def _read_sharded_weights(draft: Draft, zero: Section) -> None:
    keys = ("stage3_param_persistence_threshold", "param_persistence_threshold")
    draft.state(persistent_size=zero.count(*keys, least=0))
    if any(key in zero.values and zero.get(key) != zero.values[key] for key in keys):  # "auto"
        draft.state(persistent_size=10 * draft.value("hidden", 0) or None)
    draft.assume(persistent_size=_PERSISTENT_SIZE)
    if zero.get("mics_shard_size") not in (None, -1, 0) and "dp_replicate" not in draft.given:
        draft.state(dp_shard=zero.count("mics_shard_size"))


def _read_offload(draft: Draft, zero: Section) -> None:
    """What goes to NVMe leaves the GPU too, but the disk's time is not simulated."""
    stage = draft.value("zero", 0)
    for key, old_key, least_stage in (
        ("offload_optimizer", "cpu_offload", 1),
        ("offload_param", "cpu_offload_param", 3),
    ):
        section, usual = zero.section(key), "cpu" if zero.switch(old_key) else "none"
        device = str(section.get("device") or usual).strip().lower()
        if device not in ("none", "cpu", "nvme"):
            raise section.error("device", "Write cpu, nvme or none")
        if device == "none" or stage < least_stage:
            continue
        if device == "nvme":
            draft.request.not_modelled.append(f"zero_optimization.{key} to nvme (taken as cpu)")
        if key == "offload_param":
            draft.state(offload_weights=True)
        elif (ratio := section.number("ratio")) is not None and ratio > 1:
            raise section.error("ratio", "Write a share from 0 to 1")
        else:  # Only stage 3 can keep a part on the GPU.
            draft.state(offload_optimizer=1.0 if ratio is None or stage < 3 else ratio)


def _read_checkpoints(draft: Draft, section: Section) -> None:
    """These keys hold only in a program that recomputes through DeepSpeed."""
    if draft.flags.on("deepspeed-activation-checkpointing"):
        draft.state(distribute_checkpoints=section.switch("partition_activations") or None)
        if section.switch("cpu_checkpointing"):
            offload_checkpoints(draft)
    elif section.switch("cpu_checkpointing"):
        draft.request.not_modelled.append("activation_checkpointing.cpu_checkpointing")


def _read_batch(draft: Draft, config: Section) -> None:
    """Any two of the three sizes give the third."""
    options = draft.request.options
    sizes = {}
    for option, key in _BATCH_KEYS.items():
        if option in options or option in draft.given:
            if isinstance(listed := config.get(key), int) and listed != options.get(option, listed):
                draft.request.warnings.append(
                    f"DeepSpeed's {key} is {listed}, but the flags' {options[option]} is used."
                )
        elif (size := config.count(key)) is not None:
            sizes[option] = size
    draft.state(**sizes)
    if "global_batch" not in sizes or "micro_batches" in draft.given:
        return
    total, steps = sizes["global_batch"], draft.value("micro_batches", 1)
    ranks = draft.value("tp", 1) * draft.value("pp", 1) * draft.value("cp", 1)
    replicas = draft.value("dp") or (draft.given.get("gpus") or draft.request.gpus or 0) // ranks
    if (micro_batch := draft.value("micro_batch")) is None:
        if not replicas:
            raise config.error("train_batch_size", "Give --gpus or --micro-batch, to divide it")
        if total % (replicas * steps):
            raise config.error("train_batch_size", f"Make it a multiple of {replicas * steps}")
        draft.state(micro_batch=total // (replicas * steps))
    elif "micro_batches" in options:
        if not replicas and total % (micro_batch * steps) == 0:
            draft.request.gpus = total // (micro_batch * steps) * ranks
        elif replicas * micro_batch * steps != total:
            draft.request.warnings.append(
                f"DeepSpeed's batch of {total} is kept, and not its {steps} accumulation steps."
            )
        del options["micro_batches"]


def _zero_keys_not_modelled(zero: Section, stage: int) -> list[str]:
    keys = []
    for key in zero.values:
        name, value = key.removeprefix("stage3_"), zero.get(key)
        is_inert = name in _ZERO_NO_EFFECT or (name.startswith("max_") and stage != 3)
        if name in _ZERO_READ or is_inert or value is None:
            continue
        if value != _ZERO_DEFAULTS[name] if name in _ZERO_DEFAULTS else _is_on(value):
            keys.append(f"zero_optimization.{key}")
    return keys


def _is_on(value: object) -> bool:
    if isinstance(value, dict):
        return _is_on(value.get("enabled", value.get("device", bool(value))))
    return bool(value) and str(value).lower() not in ("none", "false")

"""One request from a user's options, model, launch script, arguments and DeepSpeed file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from simflow.errors import InputError
from simflow.files import StrPath
from simflow.names import folded
from simflow.training.job import checked_options
from simflow.training.launch.catalogue import model_request
from simflow.training.launch.deepspeed import read_deepspeed
from simflow.training.launch.flags import (
    MEGATRON,
    MINDSPEED,
    SHAPE,
    TRAINER,
    Draft,
    Flag,
    Flags,
    by_importance,
    has_no_effect,
    parse_flags,
    split_arguments,
)
from simflow.training.launch.frameworks.sources import Source, find_source
from simflow.training.launch.json_file import read_json
from simflow.training.launch.launch_command import (
    Launch,
    count_ranks,
    named_json,
    read_named_model,
    shown_path,
)
from simflow.training.launch.megatron import assume_megatron, read_megatron
from simflow.training.launch.request import Env, Request, Words
from simflow.training.launch.shell.state import is_known, known_part, without_unset
from simflow.training.launch.trainer import assume_trainer, read_trainer
from simflow.training.options import Precision, Recompute, Sharding

_DIMENSIONS = {"layers": "num-layers", "hidden": "hidden-size", "heads": "num-attention-heads"}
_ONLY_MEGATRON = ("num-layers", "micro-batch-size", "tensor-model-parallel-size")
_MOST_NOT_MODELLED = 100
# Each pair says one thing in two ways, so giving the first drops an imported second.
_REPLACES = (
    ("micro_batches", "global_batch"),
    ("layers_per_chunk", "vpp"),
    ("layers_per_chunk", "chunk_layers"),
    ("recompute", "recompute_interval"),
    ("dp_shard", "dp_replicate"),
    ("dp_replicate", "dp_shard"),
)


def launch_request(
    script: StrPath | None,
    megatron_args: str | None,
    deepspeed: StrPath | None,
    given: Mapping[str, Any],
    script_args: Words | None = None,
    env: Env | None = None,
) -> Request:
    """What the three sources say. `megatron_args` override the script, and `deepspeed` its file.

    `given` holds the user's own options in their checked types, and `model`, `gpus` and `gpu_type`.
    They decide what is needed here, and are for the caller to lay over the result.
    """
    # Another kind of file, such as a log, needs only a `Source`: see `nemo_source`.
    source = Source() if script is None else find_source(script, script_args, env)
    return source_request(source, megatron_args, deepspeed, given)


def source_request(
    source: Source, megatron_args: str | None, deepspeed: StrPath | None, given: Mapping[str, Any]
) -> Request:
    given = {name: value for name, value in given.items() if value is not None}
    launch, typed = source.launch, parse_flags(split_arguments(megatron_args or ""))
    draft = Draft(Flags(launch.flags | typed, given))
    request = draft.request
    request.inputs, request.warnings = list(launch.inputs), list(launch.warnings)
    if "model" in given:
        draft.model_shape = model_request(str(given["model"])).options
        _yield_to_model(draft, launch.flags, typed)
    draft.flags.by_name = source.read(draft) | draft.flags.by_name
    _read_surroundings(draft, launch)
    flags = draft.flags
    own = launch.flags or typed
    is_trainer = bool(TRAINER & own.keys()) and not any(name in own for name in _ONLY_MEGATRON)
    is_megatron = not is_trainer and bool(launch.inputs or megatron_args is not None)
    if source.reader is not None:
        is_trainer, is_megatron = source.reader == "trainer", source.reader == "megatron"
    names_size = all(name in given or flag in flags for name, flag in _DIMENSIONS.items())
    if "model" not in given and (is_trainer or not names_size):
        read_named_model(draft, launch, is_needed=not names_size)
    if is_trainer:
        read_trainer(draft, launch)
    is_whole = all(flag in flags for flag in _DIMENSIONS.values())
    read_megatron(draft, shape_has_defaults=is_megatron and not draft.model_shape)
    _read_deepspeed(draft, launch, deepspeed)
    if is_trainer:
        assume_trainer(draft)
    elif is_megatron:
        assume_megatron(draft)
    source.derive(draft)
    if (launch.inputs or is_whole) and draft.value("precision") is None:
        names = "bf16 nor fp16" if source.readings else "--bf16 nor --fp16"
        request.not_modelled.append(f"fp32 training (neither {names} is set)")
    _report_the_rest(draft, MEGATRON | TRAINER if is_trainer or request.model else MEGATRON)
    return request


def _yield_to_model(draft: Draft, scripted: dict[str, Flag], typed: dict[str, Flag]) -> None:
    """The user's model replaces a whole one in the flags. Single flags change the user's model."""
    for source, overriding in ((typed, {}), (scripted, typed)):
        if all(flag in source for flag in _DIMENSIONS.values()):
            for name in SHAPE & source.keys() - overriding.keys():
                draft.flags.by_name.pop(name, None)
            draft.request.warnings.append("--model replaces the model that the flags describe.")


def _read_surroundings(draft: Draft, launch: Launch) -> None:
    request, command = draft.request, launch.command
    environment: dict[str, str] = {}
    if command is not None:
        ranks = count_ranks(command, launch.slurm, draft.given)
        request.gpus, request.gpus_per_server = ranks.gpus, ranks.per_server
        # `env` and mpirun's -x pass variables as arguments.
        passed = dict(word.partition("=")[::2] for word in command.words if "=" in word)
        environment = command.environment | passed
    request.gpus = draft.flags.count("world-size", option="gpus") or request.gpus
    for name, value in environment.items():
        if name.startswith("NCCL_") and name.isidentifier() and without_unset(value):
            if is_known(value):
                request.nccl[name] = value
            elif not name.startswith(("NCCL_DEBUG", "NCCL_SOCKET")):
                request.warnings.append(f"{name} is left out: only a run would give its value.")
    draft.is_mindspeed = (
        bool(MINDSPEED & draft.flags.by_name.keys())
        or any(name.startswith(("ASCEND_", "HCCL_")) for name in environment)
        or folded(str(draft.given.get("gpu_type"))).startswith("910")
    )


def _read_deepspeed(draft: Draft, launch: Launch, replacement: StrPath | None) -> None:
    flags, request = draft.flags, draft.request
    flag = flags.find("deepspeed-config", "deepspeed")
    if flag is None and replacement is None:
        return
    draft.state(sharding=Sharding.DEEPSPEED)
    draft.count("zero", "zero-stage")
    if (
        flag is not None
        and not known_part("".join(flag.values))
        and "deepspeed-config" not in flags
    ):
        if "zero-stage" in flags or not flag.values:  # Megatron-DeepSpeed's bare switch.
            flag = None
    elif flag is not None and not flag.values:
        raise flag.error("Give it one")
    if replacement is not None:
        request.inputs.append(str(replacement))
        read_deepspeed(draft, read_json(replacement))
        if flag is not None:
            request.warnings.append(f"--deepspeed replaces the script's {shown_path(flag)}.")
    elif flag is not None and (config := named_json(flag, launch, draft)) is not None:
        read_deepspeed(draft, config)
    elif flag is not None:
        cause = f"the DeepSpeed file {shown_path(flag)} was not found"
        if "zero" not in draft.given and "zero-stage" not in flags:
            fix = "Put it beside the script, name another with --deepspeed, or give --zero"
            raise InputError(cause, fix, flag.path, flag.line)
        request.warnings.append(f"T{cause[1:]}, so DeepSpeed's defaults are used.")


def _report_the_rest(draft: Draft, modelled: frozenset[str]) -> None:
    flags, request = draft.flags, draft.request
    for name, flag in flags.by_name.items():
        is_off = "".join(flag.values).lower() in ("false", "none")
        if name not in modelled and not has_no_effect(name) and not is_off:
            request.not_modelled.append(flag.shown)
    if (optimizer := flags.find("optimizer")) and "adam" not in "".join(optimizer.values).lower():
        request.not_modelled.append(optimizer.shown)
    if "use-checkpoint-args" in flags:
        request.warnings.append(
            "--use-checkpoint-args takes the model from a checkpoint, which is not read."
        )
    listed = by_importance([*dict.fromkeys(request.not_modelled)])
    request.not_modelled = listed[:_MOST_NOT_MODELLED]


def request_of(
    options: Mapping[str, Any],
    gpus: int | None = None,
    model: StrPath | None = None,
    script: StrPath | None = None,
    megatron_args: str | None = None,
    deepspeed: StrPath | None = None,
    gpu_type: StrPath | None = None,
    script_args: Words | None = None,
    env: Env | None = None,
) -> Request:
    given, launch = checked_options(options), Request()
    if script is not None or megatron_args is not None or deepspeed is not None:
        named = {"model": model, "gpus": gpus, "gpu_type": gpu_type}
        named = {name: value for name, value in named.items() if value}
        launch = launch_request(script, megatron_args, deepspeed, given | named, script_args, env)
    if script is None and (script_args or env):
        launch.warnings.append("--script-args and --env have no effect without --from.")
    return overridden(launch, given, gpus, model)


def overridden(
    launch: Request, given: dict[str, Any], gpus: int | None, model: StrPath | None
) -> Request:
    """The user's checked options over what was imported, and that over the model's."""
    name = launch.model if model is None else str(model)
    shape = Request() if name is None else model_request(name)
    is_mxfp8 = launch.options.get("precision") is Precision.MXFP8 and "fp8_scaling" not in given
    if is_mxfp8 and given.get("precision") is Precision.FP8:
        given["precision"] = Precision.MXFP8  # It is a kind of fp8.
    dropped = _overruled(shape.options | launch.options, given)
    imported = {key: value for key, value in launch.options.items() if key not in dropped}
    return replace(
        launch,
        options=shape.options | imported | given,
        given=given,
        model=name,
        gpus=launch.gpus if gpus is None else gpus,
        not_modelled=by_importance([*launch.not_modelled, *shape.not_modelled]),
        warnings=[*launch.warnings, *shape.warnings],
        inputs=[*launch.inputs, *shape.inputs],
    )


def _overruled(imported: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The imported options that make no sense beside the given ones."""
    dropped = {old for new, old in _REPLACES if new in given}
    if given.get("recompute", Recompute.SELECTIVE) is not Recompute.SELECTIVE:
        dropped.add("recompute_modules")
    if (chunks := imported.get("chunk_layers")) and given.keys() & {"pp", "vpp", "layers"}:
        job = {"pp": 1, **imported, **given}
        vpp = job.get("vpp", len(chunks) // imported.get("pp", job["pp"]))
        if (sum(chunks), len(chunks)) != (job.get("layers"), job["pp"] * vpp):
            dropped.add("chunk_layers")
    return dropped

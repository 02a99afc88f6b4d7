"""Recognises a training log, and makes a request of its job and the user's options."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from simflow.errors import InputError, located
from simflow.files import StrPath, read_text
from simflow.hardware.gpus import gpu_type_of_device
from simflow.names import flag
from simflow.training.launch.logs import megatron, nemo, torchtitan
from simflow.training.launch.logs.log import MAX_LOG_MIB, TrainingLog
from simflow.training.launch.reading import overridden, request_of, source_request
from simflow.training.launch.request import Request

_READERS = (megatron, nemo, torchtitan)
_NOT_LOGS = (".sh", ".bash", ".slurm", ".sbatch", ".py", ".yaml", ".yml", ".toml")
_START_UP_CHARACTERS = 1 << 22
_DEVICE = re.compile(
    r" capacity: ([^\n]{1,60}?) with [0-9.]++GiB"
    r"|((?:NVIDIA|Tesla|AMD Instinct) [A-Z]{1,2}[0-9]{2,3}[\w-]{0,20}+(?: PCIe| NVL\b)?)"
)
_UNDESCRIBED = "The log does not describe its job, so what no option gives has its default."
_BATCH = ("global_batch", "micro_batches")
_MAKE_A_JOB = ("layers", "hidden", "seq", "micro_batch", "global_batch", "tp", "pp", "cp", "ep")


def _text_of_log(path: StrPath) -> str | None:
    """None for other files, and for stdin and pipes, which can be read only once."""
    if not os.path.isfile(path) or Path(path).suffix.lower() in _NOT_LOGS:  # noqa: PTH113
        return None
    text = read_text(path, MAX_LOG_MIB)
    if text.startswith("#!"):  # People paste a run's output into its script.
        return None
    is_marked = any(mark in text for reader in _READERS for mark in reader.MARKS)
    # MLPerf's jobs print nccl-tests' table before they start.
    is_benchmark = "algbw" in text and not re.search("per iteration|train_step_tim|ps:", text)
    return text if is_marked and not is_benchmark else None


def is_training_log(path: StrPath) -> bool:
    try:
        return _text_of_log(path) is not None
    except InputError:
        return False


def find_log(path: StrPath) -> TrainingLog | None:
    text = _text_of_log(path)
    return None if text is None else _parsed(text, path)


def read_log(path: StrPath) -> TrainingLog:
    return _parsed(read_text(path, MAX_LOG_MIB), path)


def _parsed(text: str, path: StrPath) -> TrainingLog:
    """NeMo's log holds lines of Megatron's, so the reader that finds steps is the one."""
    with located(path):
        logs = [x.read(text, path) for x in _READERS if any(mark in text for mark in x.MARKS)]
    if not logs:
        cause = "it has no line of a training step of Megatron, NeMo or torchtitan"
        raise InputError(cause, "Give the log of the rank that prints the steps", path)
    log: TrainingLog = max(logs, key=lambda each: (bool(each.steps), not each.no_job))
    if log.no_job and (described := next((each for each in logs if not each.no_job), None)):
        log.source, log.no_job = described.source, ""
    named = {"".join(found) for found in _DEVICE.findall(text, 0, _START_UP_CHARACTERS)}
    by_type = {getattr(gpu_type_of_device(name), "name", None): name for name in sorted(named)}
    log.device = next(iter(by_type.values())) if len(by_type) == 1 else None
    return log


def logged_request(
    log: TrainingLog, options: Mapping[str, Any], sources: Mapping[str, Any]
) -> Request:
    """The log's job under the user's options. A script takes the place of the log's own account."""
    own = request_of(options, sources.get("gpus"), sources.get("model"))
    given = own.given | {name: sources.get(name) for name in ("model", "gpus", "gpu_type")}
    arguments, deepspeed = sources.get("megatron_args"), sources.get("deepspeed")
    stated = Request()
    if "script" in sources:
        request = request_of(options, **sources)
        if not log.no_job:
            log.warnings.append("The script describes the job, so the log's account is not used.")
            with suppress(InputError):
                stated = source_request(log.source(), None, deepspeed, given)
    else:
        stated = source_request(log.source(), None, deepspeed, given) if not log.no_job else stated
        source = replace(log.source(), reader=None) if log.no_job and arguments else log.source()
        logged = source_request(source, arguments, deepspeed, given)
        request = overridden(logged, own.given, own.gpus, own.model)
        is_open = log.no_job or "global_batch" not in request.options
        if log.global_batch and is_open and not own.given.keys() & _BATCH:
            request.options["global_batch"] = log.global_batch
            request.options.pop("micro_batches", None)
        if log.no_job:
            log.warnings.append(_UNDESCRIBED)
    if not log.steps:
        log.warnings.append(f"The log has no whole {log.no_steps}, so nothing is measured.")
    if log.global_batch:
        stated.options["global_batch"] = log.global_batch
        stated.assumed.discard("global_batch")
    log.differences = _differences(stated, request)
    request.inputs.append(str(log.path))
    return replace(request, log=log, warnings=[*log.warnings, *request.warnings])


def _differences(stated: Request, request: Request) -> list[str]:
    was = {name: each for name, each in stated.options.items() if name not in stated.assumed}
    was, now = was | {"gpus": stated.gpus}, request.options | {"gpus": request.gpus}
    return [
        f"the log's {flag(name)[2:].replace('-', ' ')} is {was[name]}, but the job's is {now[name]}"
        for name in dict.fromkeys(("gpus", *_MAKE_A_JOB, *request.given))
        if None not in (was.get(name), now.get(name)) and was[name] != now[name]
    ]


def require_whole_job(request: Request, has_fabric: bool) -> None:
    """Sizes that have a default elsewhere have none here, since the run had its own."""
    log, options = request.log, request.options
    assert log is not None
    batch = options.keys() - (request.assumed - request.given.keys() if log.no_job else set())
    lacking = {
        "--model": not {"layers", "hidden", "heads"} <= options.keys(),
        "--seq": "seq" not in options,
        "--gpus": not (request.gpus or has_fabric or "dp" in options),
        "--global-batch": not (log.global_batch or batch & {*_BATCH}),
    }
    if missing := [option for option, lacks in lacking.items() if lacks]:
        fix = f"Give {', '.join(missing)}"
        if log.no_job:
            fix += ", and the layout (--tp, --pp, --micro-batch, --zero, --recompute)"
        fix += ". Or give the job's script or file with --from, and this with --log"
        cause = log.no_job or "it does not describe the whole job"
        if log.steps and not log.is_per_token:
            cause = f"its median step takes {log.step_time_s(1):.4g} s, but {cause}"
        raise InputError(cause, fix, log.path)

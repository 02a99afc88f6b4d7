"""Turns a case's keys into a task. Every file is read here, on the client."""

import os
import shlex
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from simflow.engine.brief import brief_of
from simflow.engine.settings import Settings
from simflow.errors import InputError, quoted
from simflow.hardware.profiles import DEFAULT_PROFILE, is_simai
from simflow.names import Collective, folded, unknown_name
from simflow.study.identity import digest, own_identity
from simflow.study.keys import (
    BENCH_KEYS,
    FABRIC_KEYS,
    FILE_KEYS,
    LABELS,
    SETTING_KEYS,
    TRAIN_KEYS,
)
from simflow.study.mindspeed import without_mindspeed_keys
from simflow.study.shared import Shared
from simflow.study.tasks import Benchmark, Task, Training
from simflow.topology.fabric import Fabric
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.training.job import checked_options, job_of
from simflow.training.launch.reading import launch_request
from simflow.training.options import JOB_OPTIONS
from simflow.units import parse_size

Values = dict[str, Any]

_OWN_KEYS = {"train": TRAIN_KEYS, "bench": BENCH_KEYS, "run": ("workload",)}
_SERVER_KEYS = ("gpu_type", "gpus_per_server", "nics_per_server", "nic", "nic_kind", "nvlink")


class Cases:
    """`filling` holds the command's options, which fill in what a case leaves out."""

    def __init__(self, folder: Path, filling: Mapping[str, Any], shared: Shared) -> None:
        self._folder, self._filling, self._shared = folder, dict(filling), shared
        self._found = lru_cache(1024)(self._beside_matrix)

    def task_of(self, inputs: Mapping[str, str]) -> tuple[str, Task]:
        """With a hash of all that its outcome depends on."""
        own: Values = {key: value for key, value in inputs.items() if key not in LABELS}
        own |= {key: self._found(own[key]) for key in FILE_KEYS if key in own}
        command = _command_of(own)
        own.pop("command", None)
        foreign = {key for name, keys in _OWN_KEYS.items() if name != command for key in keys}
        if misplaced := sorted(foreign & own.keys()):
            raise InputError(f"{command} has no option {misplaced[0]}", "Remove it from this row")
        filling = {key: value for key, value in self._filling.items() if key not in foreign}
        values = _filled(own, filling)
        fabric = self._shared.topology(values.pop("topo")) if "topo" in values else None
        settings = self._settings(values)
        work: Training | Benchmark | str
        if command == "train":
            brief = brief_of(fabric, settings, values | _gpus(values))
            job, assumed = job_of(brief.request.options, brief.gpus)
            hardware, notes = brief.hardware(job.layout.gpus)
            work, settings = Training(job, brief.request.not_modelled), brief.settings
            notes += assumed
        elif command == "bench":
            work, hardware, notes = _benchmark(values), _hardware(fabric, values, None), []
        else:
            if "workload" not in values:
                raise InputError("run needs a workload", "Add the key, with its file")
            work, workload = self._shared.workload(values["workload"])
            self._shared.offer(work, lambda: workload)
            hardware, notes = _hardware(fabric, values, workload.gpus), []
        profile = None
        if not is_simai(settings.profile) and settings.profile != DEFAULT_PROFILE:
            profile, constants = self._shared.profile(settings.profile)
            self._shared.offer(profile, lambda: constants)
            settings = settings.replace(profile=f"{profile}.toml")
        task = Task(work, self._shared.fabric_key(hardware), profile, settings, notes)
        return digest(own_identity(), task), task

    def _beside_matrix(self, name: str) -> str:
        """A file is looked for beside the matrix, and then in the working directory."""
        return str(self._folder / name) if os.path.isfile(self._folder / name) else name  # noqa: PTH113

    def _settings(self, values: Values) -> Settings:
        given = {key: values.pop(key) for key in SETTING_KEYS if key in values}
        for key in ("nccl", "simai"):
            if isinstance(text := given.get(key), str):
                given[key] = _variables(key, text)
        settings = Settings(**given)
        if logs := values.pop("calibration", None):
            files = [logs] if os.path.isfile(logs) else [*map(self._found, logs.split())]  # noqa: PTH113
            server = {key: values[key] for key in _SERVER_KEYS if key in values}
            return settings.replace(profile=self._shared.calibrated(files, settings, server))
        return settings


def _command_of(own: Values) -> str:
    usual = "run" if "workload" in own else "bench" if "collective" in own else "train"
    if (command := folded(own.get("command", usual))) not in _OWN_KEYS:
        raise unknown_name("command", own["command"], _OWN_KEYS)
    return command


def _filled(own: Values, filling: Values) -> Values:
    own, stated = without_mindspeed_keys(
        own, has_gpus=bool({"gpus", "topo"} & (own | filling).keys())
    )
    if "topo" in own:
        stated |= {"gpus", *FABRIC_KEYS}
    elif own.keys() & {"gpus", *FABRIC_KEYS}:
        stated.add("topo")
    if own.keys() & {"micro_batches", "vpp", "layers_per_chunk"}:
        stated |= {"global_batch"} if "micro_batches" in own else {"vpp", "layers_per_chunk"}
    if own.keys() & {"megatron_args", "script"} and filling.keys() & JOB_OPTIONS.keys():
        stated |= _stated_by_launch(filling | own)
    values = {key: value for key, value in filling.items() if key not in stated} | own
    if "megatron_args" in own and "megatron_args" in filling:
        values["megatron_args"] = f"{filling['megatron_args']} {own['megatron_args']}"
    return values


def _stated_by_launch(values: Values) -> set[str]:
    """The options that a case's arguments set, as opposed to Megatron's defaults."""
    given = checked_options({key: values[key] for key in values.keys() & JOB_OPTIONS.keys()})
    given |= {key: values[key] for key in ("model", "gpu_type") if key in values} | _gpus(values)
    sources = values.get("script"), values.get("megatron_args"), values.get("deepspeed")
    said, usual = (
        launch_request(*sources, given).options,
        launch_request(None, "", None, given).options,
    )
    return {key for key, value in said.items() if usual.get(key) != value}


def _gpus(values: Values) -> Values:
    text = str(values.get("gpus", ""))
    if text and not (text.isascii() and text.isdigit() and int(text[:12]) > 0):
        raise InputError(f"gpus is {quoted(text)}", "Give a count")
    return {"gpus": int(text[:12])} if text else {}


def _variables(key: str, text: str) -> dict[str, str]:
    try:
        return dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        raise InputError(f"{key} is {quoted(text)}", "Write NAME=VALUE for each") from None


def _benchmark(values: Values) -> Benchmark:
    if missing := [key for key in ("collective", "size") if key not in values]:
        raise InputError(f"bench needs a {missing[0]}", "Add the key")
    return Benchmark(Collective.parse(values["collective"]), parse_size(values["size"]))


def _hardware(fabric: Fabric | None, values: Values, usual_gpus: int | None) -> Fabric | Design:
    options: FabricOptions = {key: values[key] for key in FABRIC_KEYS if key in values}  # type: ignore[assignment]
    gpus = _gpus(values).get("gpus")
    if fabric and (options or gpus not in (None, fabric.gpus)):
        raise InputError("topo describes the whole fabric", "Drop it, or the other fabric keys")
    if not (fabric or gpus or usual_gpus):
        raise InputError("no fabric was given", "Give gpus or topo")
    return fabric or design_of(gpus or usual_gpus or 0, options, fill_servers=gpus is None)

"""Turns a case's keys into a task. Every file is read here, on the client."""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from simflow.engine.brief import brief_of
from simflow.engine.settings import Settings
from simflow.errors import InputError
from simflow.hardware.profiles import DEFAULT_PROFILE, is_simai
from simflow.names import Collective, folded, unknown_name
from simflow.study.filling import Values, filled
from simflow.study.identity import digest, own_identity
from simflow.study.keys import BENCH_KEYS, FABRIC_KEYS, FILE_KEYS, LABELS, SETTING_KEYS, TRAIN_KEYS
from simflow.study.matrix import Matrix
from simflow.study.mindspeed import count_of, without_mindspeed_keys
from simflow.study.shared import Shared
from simflow.study.tasks import Benchmark, Outcome, Task, Training, guarded
from simflow.topology.fabric import Fabric
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.topology.sidecar import sidecar_path
from simflow.training.job import job_of
from simflow.training.unused import unused_notes
from simflow.units import parse_size

_OWN_KEYS = {"train": TRAIN_KEYS, "bench": BENCH_KEYS, "run": ("workload",)}
_FOREIGN_KEYS = {
    command: {key for other, keys in _OWN_KEYS.items() if other != command for key in keys}
    for command in _OWN_KEYS
}
_SERVER_KEYS = ("gpu_type", "gpus_per_server", "nics_per_server", "nic", "nic_kind", "nvlink")


class Case(NamedTuple):
    inputs: dict[str, str]
    """Its own keys, and the options that filled it in."""
    key: str
    """A hash of all that its outcome depends on."""
    task: Task | Outcome
    """The outcome of one that cannot run is known at once."""


class Cases:
    """`options` are the command's, which fill in what a case leaves out."""

    def __init__(self, matrix: Matrix, options: Values, shared: Shared) -> None:
        self._folder, self._options, self._shared = matrix.path.parent, options, shared
        self._found = lru_cache(1024)(self._beside_matrix)
        self.used_options: set[str] = set()
        self.files = {str(matrix.path), *self._named_files(matrix)}
        """Inputs, which no output may replace. Those that a script names are added when read."""

    def case_of(self, own: Mapping[str, str]) -> Case:
        inputs = dict(own)

        def task() -> Task:
            command, values, used = self._completed(own)
            agreeing = (k for k, v in self._options.items() if str(values.get(k)) == str(v))
            self.used_options.update(used, agreeing)
            inputs.update({key: _shown(values[key]) for key in used})
            return self._task_of(command, values)

        made = guarded(task)
        return Case(inputs, digest(own_identity(), made), made)

    def task_of(self, own: Mapping[str, str]) -> Task:
        """Unlike `case_of`, it raises the error of a bad case."""
        return self._task_of(*self._completed(own)[:2])

    def _completed(self, inputs: Mapping[str, str]) -> tuple[str, Values, Values]:
        own: Values = {key: value for key, value in inputs.items() if key not in LABELS}
        own |= {key: self._found(own[key]) for key in FILE_KEYS if key in own}
        command = _command_of(own)
        own.pop("command", None)
        if misplaced := _FOREIGN_KEYS[command] & own.keys():
            raise InputError(f"{command} has no option {min(misplaced)}", "Remove it from this row")
        options = {k: v for k, v in self._options.items() if k not in _FOREIGN_KEYS[command]}
        own = without_mindspeed_keys(own, (options | own).get("gpus_per_server"))
        if command != "train" and own.keys() & {"gpus", "topo"}:  # Either is the whole fabric.
            options = {key: options[key] for key in options if key not in ("gpus", "topo")}
        return command, *filled(own, options)

    def _task_of(self, command: str, values: Values) -> Task:
        if "gpus" in values:
            values["gpus"] = count_of("gpus", values["gpus"])
        fabric = self._shared.topology(values.pop("topo")) if "topo" in values else None
        settings, notes = self._settings(values), list[str]()
        work: Training | Benchmark | str
        if command == "train":
            brief = brief_of(fabric, settings, values)
            self.files.update(brief.request.inputs)
            job, assumed = job_of(brief.request.options, brief.gpus)
            hardware, notes = brief.hardware(job.layout.gpus)
            work, settings = Training(job, brief.request.not_modelled), brief.settings
            notes += [*assumed, *unused_notes(job, brief.request.given)]
        elif command == "bench":
            work, hardware = _benchmark(values), _hardware(fabric, values, None)
        elif "workload" in values:
            work, gpus = self._shared.workload_key(values["workload"])
            hardware = _hardware(fabric, values, gpus)
        else:
            raise InputError("run needs a workload", "Add the key, with its file")
        profile = None
        if not is_simai(settings.profile) and settings.profile != DEFAULT_PROFILE:
            profile = self._shared.profile_key(settings.profile)
            settings = settings.replace(profile=f"{profile}.toml")
        return Task(work, self._shared.fabric_key(hardware), profile, settings, notes)

    def _settings(self, values: Values) -> Settings:
        """Takes their keys out of `values`."""
        if "placement" in values:
            values["placement"] = self._shared.placement(values["placement"])
        settings = Settings(**{key: values.pop(key) for key in SETTING_KEYS if key in values})
        if "calibration" not in values:
            return settings
        logs = self._logs(values.pop("calibration"))
        server = tuple((key, values[key]) for key in _SERVER_KEYS if key in values)
        return settings.replace(profile=self._shared.calibrated(logs, settings.profile, server))

    def _beside_matrix(self, name: str) -> str:
        """A file is looked for beside the matrix, and then in the working directory."""
        beside = self._folder / os.path.expanduser(name)  # noqa: PTH111  (Path's would raise)
        return str(beside) if _is_file(beside) or _is_file(beside / "config.json") else name

    def _logs(self, names: str) -> tuple[str, ...]:
        whole = self._found(names)
        return (whole,) if _is_file(whole) else tuple(map(self._found, names.split()))

    def _named_files(self, matrix: Matrix) -> Iterable[str]:
        own = {name for row in matrix.rows for key in FILE_KEYS for name in row.get(key, ())}
        given = [str(self._options[key]) for key in FILE_KEYS if key in self._options]
        files = [*filter(_is_file, [*given, *(file for name in own for file in self._logs(name))])]
        return [*files, *(str(sidecar_path(each)) for each in files)]


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  (Path.is_file raises on a name that is too long)


def _command_of(own: Values) -> str:
    usual = "run" if "workload" in own else "bench" if "collective" in own else "train"
    if (command := folded(own.get("command", usual))) not in _OWN_KEYS:
        raise unknown_name("command", own["command"], _OWN_KEYS)
    return command


def _benchmark(values: Values) -> Benchmark:
    if missing := [key for key in ("collective", "size") if key not in values]:
        raise InputError(f"bench needs a {missing[0]}", "Add the key")
    return Benchmark(Collective.parse(values["collective"]), parse_size(values["size"]))


def _hardware(fabric: Fabric | None, values: Values, usual_gpus: int | None) -> Fabric | Design:
    options: FabricOptions = {key: values[key] for key in FABRIC_KEYS if key in values}  # type: ignore[assignment]
    gpus = values.get("gpus")
    if fabric and (options or gpus not in (None, fabric.gpus)):
        raise InputError("topo describes the whole fabric", "Drop it, or the other fabric keys")
    if not (fabric or gpus or usual_gpus):
        raise InputError("no fabric was given", "Give gpus or topo")
    return fabric or design_of(gpus or usual_gpus or 0, options, fill_servers=gpus is None)


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{name}={each}" for name, each in value.items())
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

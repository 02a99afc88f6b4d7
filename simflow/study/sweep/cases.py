"""Prepares a matrix's cases to run. Every file is read here, on the client.

The command's options fill in what a case leaves out, and never override it.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from simflow.engine.settings import Settings, congestion_of, with_usual_routing
from simflow.errors import InputError, quoted
from simflow.hardware.congestion import MODELLED_KEYS, checked_keys
from simflow.hardware.profiles import DEFAULT_PROFILE, is_simai
from simflow.names import Collective, Family, folded, unknown_name
from simflow.study.sweep.identity import digest
from simflow.study.sweep.inputs import Shared
from simflow.study.sweep.keys import (
    BENCH_KEYS,
    FABRIC_KEYS,
    FILE_KEYS,
    LABELS,
    SETTING_KEYS,
    TRAIN_KEYS,
    count_of,
    without_mindspeed_keys,
)
from simflow.study.sweep.matrix import Matrix
from simflow.study.sweep.runner import Benchmark, CaseOutcome, PreparedCase, Training, guarded
from simflow.topology.fabric import Fabric
from simflow.topology.formats.sidecar import sidecar_path
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.training.job import checked_options, job_of
from simflow.training.launch.catalogue import model_request
from simflow.training.launch.launch_command import variables_of
from simflow.training.launch.logs.reading import find_log, read_log
from simflow.training.launch.reading import launch_request, source_request
from simflow.training.launch.request import Request
from simflow.training.options import JOB_OPTIONS
from simflow.training.setup import read_job_inputs, unused_notes
from simflow.units import parse_size

Values = dict[str, Any]

_LAUNCH_KEYS = ("script", "megatron_args", "deepspeed")
# The keys of each set say one thing in several ways.
_RIVALS = ({"global_batch", "micro_batches"}, {"vpp", "layers_per_chunk", "chunk_layers"})
_SHAPE = {"layers", "hidden", "heads"}
_OWN_KEYS = {"train": TRAIN_KEYS, "bench": BENCH_KEYS, "run": ("workload",)}
_OF_A_FILE = ("hosts", "server_topo")
_FOREIGN_KEYS = {
    command: {key for other, keys in _OWN_KEYS.items() if other != command for key in keys}
    for command in _OWN_KEYS
}
_SERVER_KEYS = ("gpu_type", "gpus_per_server", "nics_per_server", "nic", "nic_kind", "nvlink")


def filled(own: Values, options: Values) -> tuple[Values, Values]:
    """A case's values with `options` filled in, and those of the options that took effect."""
    imported = _imported(own, options) if options else {}
    stated = own.keys() | imported.keys()
    for rivals in _RIVALS:
        stated |= rivals if stated & rivals else set()
    if "topo" in own:
        stated |= set(FABRIC_KEYS)
    if own.keys() & FABRIC_KEYS:
        stated.add("topo")
    if imported.keys() >= _SHAPE:
        stated.add("model")
    variables = imported.pop("nccl", {}) | _variables(own, "nccl")
    stated |= {name.upper().removeprefix("NCCL_").lower() for name in variables} & {"algo", "proto"}
    used = {key: value for key, value in options.items() if key not in stated}
    values = used | own
    if "megatron_args" in own and "megatron_args" in options:
        used["megatron_args"] = options["megatron_args"]
        values["megatron_args"] = f"{options['megatron_args']} {own['megatron_args']}"
    if "env" in own and "env" in options:
        used["env"], values["env"] = options["env"], _environment(own, options)
    if used.keys() & {*_LAUNCH_KEYS, "log"}:  # These would override the case's script or model.
        values = imported | values
    of_own = {key: _variables(own, key) for key in ("simai", "congestion")}
    for key, said in {"nccl": variables, **of_own}.items():
        if more := _variables(options, key):
            used[key] = more
        if said or more:
            values[key] = more | said
    return values, used


def _imported(own: Values, options: Values) -> Values:
    """What the case's model and launch state, as opposed to their defaults."""
    stated: Values = {}
    model = own.get("model")
    if own.keys() & {*_LAUNCH_KEYS, "log"}:
        script, arguments, deepspeed = map(own.get, _LAUNCH_KEYS)
        both = options | own
        given = checked_options({key: both[key] for key in both.keys() & JOB_OPTIONS.keys()})
        given |= {"model": model, "gpu_type": both.get("gpu_type")}
        given["gpus"] = count_of("gpus", both["gpus"]) if "gpus" in both else None
        started = both.get("script_args"), _environment(own, options)
        log = find_log(script) if script else read_log(own["log"]) if "log" in own else None

        def read() -> Request:
            if log is not None:
                return source_request(log.source(), arguments, deepspeed, given)
            return launch_request(script, arguments, deepspeed, given, *started)

        try:
            launch = read()
        except InputError:
            if "model" not in options:
                raise
            given["model"] = options["model"]  # The launch needs one.
            launch = read()
        stated = {k: v for k, v in launch.options.items() if k not in launch.assumed}
        around = {"gpus": launch.gpus, "gpus_per_server": launch.gpus_per_server}
        stated |= {key: value for key, value in (around | {"nccl": launch.nccl}).items() if value}
        model = model or launch.model
    if model:  # Its sequence is only the usual one.
        stated = {k: v for k, v in model_request(model).options.items() if k != "seq"} | stated
    return stated


def _environment(own: Values, options: Values) -> dict[str, str]:
    return variables_of(options.get("env", ())) | variables_of(own.get("env", ()))


def _variables(values: Values, key: str) -> dict[str, str]:
    given = values.get(key, {})
    try:
        if isinstance(given, Mapping):
            return dict(given)
        return dict(word.split("=", 1) for word in shlex.split(given))
    except ValueError:
        raise InputError(f"{key} is {quoted(given)}", "Write NAME=VALUE for each") from None


def _congestion_keys(given: Any) -> dict[str, str]:
    """A matrix gives them as one text, in which a value such as a map may have spaces."""
    return checked_keys(re.split(r"\s+(?=\w+=)", given) if isinstance(given, str) else given)


class Case(NamedTuple):
    inputs: dict[str, str]
    """Its own keys, and the options that filled it in."""
    key: str
    """A hash of all that its outcome depends on, but for the code."""
    prepared: PreparedCase | CaseOutcome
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

        def prepare() -> PreparedCase:
            command, values, used = self._completed(own)
            agreeing = (k for k, v in self._options.items() if str(values.get(k)) == str(v))
            self.used_options.update(used, agreeing)
            inputs.update({key: _shown(values[key]) for key in used})
            return self._prepare(command, values)

        made = guarded(prepare)
        return Case(inputs, digest(made), made)

    def prepared(self, own: Mapping[str, str]) -> PreparedCase:
        """Unlike `case_of`, it raises the error of a bad case."""
        return self._prepare(*self._completed(own)[:2])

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
        return command, *filled(*self._with_congestion(own, options))

    def _with_congestion(self, own: Values, options: Values) -> tuple[Values, Values]:
        """Gathers the case's keys of SimAI.conf, and drops the options that would override them."""
        keys = _congestion_keys(own.pop("congestion", {}))
        keys |= {key: own.pop(key) for key in MODELLED_KEYS if key in own}
        if "cc" in own and "CC_MODE" in keys:
            raise InputError("both cc and CC_MODE are given", "Keep one")
        stated = {*keys, *(self._shared.conf(own["conf"]).values if "conf" in own else ())}
        stated |= {"cc", "CC_MODE"} if "CC_MODE" in stated or "cc" in own else set()
        offered = _congestion_keys(options.get("congestion", {}))
        offered |= {key: str(options[key]) for key in MODELLED_KEYS if key in options}
        options = {k: v for k, v in options.items() if k not in (*stated, *offered, "congestion")}
        if more := {key: text for key, text in offered.items() if key not in stated}:
            options["congestion"] = more
            self.used_options.update(more)
        return own | ({"congestion": keys} if keys else {}), options

    def _prepare(self, command: str, values: Values) -> PreparedCase:
        if "gpus" in values:
            values["gpus"] = count_of("gpus", values["gpus"])
        fabric, prices = None, self._shared.prices(values.pop("prices", None))
        if "topo" in values:
            own = [(key, values.pop(key)) for key in (*FABRIC_KEYS, *_OF_A_FILE) if key in values]
            fabric = self._shared.topology(values.pop("topo"), tuple(own))
        elif stray := values.keys() & _OF_A_FILE:
            raise InputError(f"{min(stray)} goes with topo", "Add topo, or drop it")
        settings, notes = self._settings(values), list[str]()
        work: Training | Benchmark | str
        if command == "train":
            asked = read_job_inputs(fabric, settings, values)
            self.files.update(asked.request.inputs)
            job, assumed = job_of(asked.request.options, asked.gpus)
            hardware, notes = asked.hardware(job.layout.gpus)
            work, settings = Training(job, asked.request.not_modelled), asked.settings
            notes += [*assumed, *unused_notes(job, asked.request.given)]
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
        is_dragonfly = (
            hardware.family is Family.DRAGONFLY
            if isinstance(hardware, Design)
            else hardware.switches_per_group is not None
        )
        settings = with_usual_routing(settings, is_dragonfly)  # It is part of the case's identity.
        return PreparedCase(
            work, self._shared.fabric_key(hardware), profile, settings, notes, prices
        )

    def _settings(self, values: Values) -> Settings:
        """Takes their keys out of `values`."""
        if "placement" in values:
            values["placement"] = self._shared.placement(values["placement"])
        if isinstance(values.get("conf"), str | os.PathLike):
            values["conf"] = self._shared.conf(values["conf"])
        if "congestion" in values:  # Their order is no part of a case's identity.
            values["congestion"] = dict(sorted(values["congestion"].items()))
        settings = Settings(**{key: values.pop(key) for key in SETTING_KEYS if key in values})
        congestion_of(settings)  # A bad value is refused here, where its file is known.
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
    if usual == "train" and "size" in own and not own.keys() & TRAIN_KEYS:
        usual = "bench"  # Which then asks for its collective.
    if (command := folded(own.get("command", usual))) not in _OWN_KEYS:
        raise unknown_name("command", own["command"], _OWN_KEYS)
    return command


def _benchmark(values: Values) -> Benchmark:
    if missing := [key for key in ("collective", "size") if key not in values]:
        raise InputError(f"bench needs a {missing[0]}", f"Add the key {missing[0]}")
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

"""Lets the command's options fill in what a case leaves out, and never override it."""

import shlex
from collections.abc import Mapping
from typing import Any

from simflow.errors import InputError, quoted
from simflow.study.keys import FABRIC_KEYS
from simflow.study.mindspeed import count_of
from simflow.training.job import checked_options
from simflow.training.launch.reading import launch_request
from simflow.training.models import model_request
from simflow.training.options import JOB_OPTIONS

Values = dict[str, Any]

_LAUNCH_KEYS = ("script", "megatron_args", "deepspeed")
# The keys of each set say one thing in several ways.
_RIVALS = ({"global_batch", "micro_batches"}, {"vpp", "layers_per_chunk", "chunk_layers"})
_SHAPE = {"layers", "hidden", "heads"}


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
    if used.keys() & _LAUNCH_KEYS:  # These would override the case's script or model.
        values = imported | values
    for key, said in (("nccl", variables), ("simai", _variables(own, "simai"))):
        if more := _variables(options, key):
            used[key] = more
        if said or more:
            values[key] = more | said
    return values, used


def _imported(own: Values, options: Values) -> Values:
    """What the case's model and launch state, as opposed to their defaults."""
    stated: Values = {}
    model = own.get("model")
    if own.keys() & _LAUNCH_KEYS:
        script, arguments, deepspeed = map(own.get, _LAUNCH_KEYS)
        both = options | own
        given = checked_options({key: both[key] for key in both.keys() & JOB_OPTIONS.keys()})
        given |= {"model": model, "gpu_type": both.get("gpu_type")}
        given["gpus"] = count_of("gpus", both["gpus"]) if "gpus" in both else None
        try:
            launch = launch_request(script, arguments, deepspeed, given)
        except InputError:
            if "model" not in options:
                raise
            given["model"] = options["model"]  # The launch needs one.
            launch = launch_request(script, arguments, deepspeed, given)
        stated = {k: v for k, v in launch.options.items() if k not in launch.assumed}
        around = {"gpus": launch.gpus, "gpus_per_server": launch.gpus_per_server}
        stated |= {key: value for key, value in (around | {"nccl": launch.nccl}).items() if value}
        model = model or launch.model
    if model:  # Its sequence is only the usual one.
        stated = {k: v for k, v in model_request(model).options.items() if k != "seq"} | stated
    return stated


def _variables(values: Values, key: str) -> dict[str, str]:
    given = values.get(key, {})
    try:
        if isinstance(given, Mapping):
            return dict(given)
        return dict(word.split("=", 1) for word in shlex.split(given))
    except ValueError:
        raise InputError(f"{key} is {quoted(given)}", "Write NAME=VALUE for each") from None

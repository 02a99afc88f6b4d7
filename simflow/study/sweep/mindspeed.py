"""Turns the keys of a MindSpeed test matrix into Megatron's arguments, as its launcher does."""

import re
import shlex
from typing import Any

from simflow.errors import InputError, quoted
from simflow.study.sweep.keys import MINDSPEED_FLAGS, MINDSPEED_KEYS

_DEVICES_PER_NODE = 8
_OFF = ("0", "false", "none")


def without_mindspeed_keys(values: dict[str, Any], gpus_per_server: object) -> dict[str, Any]:
    own = {key: str(values[key]) for key in MINDSPEED_KEYS if key in values}
    rest = {key: value for key, value in values.items() if key not in own}
    if "nnodes" in own:
        per_node = count_of("gpus_per_server", gpus_per_server or _DEVICES_PER_NODE)
        rest.setdefault("gpus", count_of("nnodes", own.pop("nnodes")) * per_node)
    if own:
        rest["megatron_args"] = f"{rest.get('megatron_args', '')} {_arguments(own)}".strip()
    return rest


def count_of(key: str, value: object) -> int:
    if not re.fullmatch(r"0{0,9}[1-9]\d{0,8}", str(value), re.A):
        raise InputError(f"{key} is {quoted(value)}", "Give a count")
    return int(str(value))


def _arguments(own: dict[str, str]) -> str:
    """`extra_args` come last, and so override the other keys."""
    words = []
    for key, flag in MINDSPEED_FLAGS.items():
        if key in own and not (key == "vp_size" and own[key].lower() in _OFF):
            words += [flag, own[key]]
    if dtype := own.get("training_dtype", "").lower():
        if dtype not in ("bf16", "fp16"):
            raise InputError(f"training_dtype is {quoted(dtype)}", "Use bf16 or fp16")
        words.append(f"--{dtype}")
    if own.get("adaptive_recomputing", "0").lower() not in _OFF:
        words.append("--adaptive-recompute-device-size=-1")
    extra = own.get("extra_args", "")
    if len(extra) > 1 and extra[0] == extra[-1] and extra[0] in "\"'":  # The launcher's own quotes.
        extra = extra[1:-1]
    return f"{shlex.join(words)} {extra}"

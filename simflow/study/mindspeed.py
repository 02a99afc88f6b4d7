"""Turns the keys of a MindSpeed test matrix into Megatron's arguments, as its launcher does."""

import shlex
from typing import Any

from simflow.errors import InputError, quoted
from simflow.study.keys import MINDSPEED_FLAGS, MINDSPEED_KEYS

_DEVICES_PER_NODE = 8
_OFF = ("0", "false", "none")


def without_mindspeed_keys(
    values: dict[str, Any], has_gpus: bool
) -> tuple[dict[str, Any], set[str]]:
    """With the options that those keys set. `extra_args` come last, and so override them."""
    own = {key: str(values[key]) for key in MINDSPEED_KEYS if key in values}
    rest = {key: value for key, value in values.items() if key not in own}
    nodes = own.pop("nnodes", None)
    if nodes and not has_gpus:
        if not (nodes.isascii() and nodes.isdigit() and len(nodes) < 9):
            raise InputError(f"nnodes is {quoted(nodes)}", "Give a count")
        rest["gpus"] = int(nodes) * _DEVICES_PER_NODE
    if not own:
        return rest, set()
    given = [
        key
        for key in MINDSPEED_FLAGS
        if own.get(key, "0").lower() not in _OFF or (key in own and key != "vp_size")
    ]
    words = [word for key in given for word in (MINDSPEED_FLAGS[key][0], own[key])]
    if dtype := own.get("training_dtype", "").lower():
        if dtype not in ("bf16", "fp16"):
            raise InputError(f"training_dtype is {quoted(dtype)}", "Use bf16 or fp16")
        words.append(f"--{dtype}")
    if own.get("adaptive_recomputing", "0").lower() not in _OFF:
        words.append("--adaptive-recompute-device-size=-1")
    extra = own.get("extra_args", "")
    if len(extra) > 1 and extra[0] == extra[-1] and extra[0] in "\"'":  # The launcher's own quotes.
        extra = extra[1:-1]
    rest["megatron_args"] = " ".join(
        [rest.get("megatron_args", ""), shlex.join(words), extra]
    ).strip()
    return rest, {MINDSPEED_FLAGS[key][1] for key in given} | ({"precision"} if dtype else set())

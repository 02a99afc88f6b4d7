"""The keys that a sweep's matrix may have. MindSpeed's become Megatron's arguments."""

import re
import shlex
from difflib import get_close_matches
from typing import Any

from simflow.engine.settings import Settings
from simflow.errors import InputError, quoted
from simflow.hardware.congestion import MODELLED_KEYS
from simflow.names import folded
from simflow.topology.options import FabricOptions
from simflow.training.options import JOB_OPTIONS
from simflow.training.setup import SOURCES

SECTIONS = ("spec", "products", "layout", "format_version")
MINDSPEED_FLAGS = {
    "tp_size": "--tensor-model-parallel-size",
    "pp_size": "--pipeline-model-parallel-size",
    "vp_size": "--num-layers-per-virtual-pipeline-stage",
    "cp_size": "--context-parallel-size",
    "ep_size": "--expert-model-parallel-size",
    "seq_len": "--seq-length",
    "mbs": "--micro-batch-size",
    "gbs": "--global-batch-size",
    "coc_parallel_num": "--coc-parallel-num",
}
"""The Megatron argument that each key of MindSpeed's becomes."""
MINDSPEED_KEYS = (
    *MINDSPEED_FLAGS,
    "training_dtype",
    "adaptive_recomputing",
    "extra_args",
    "nnodes",
)
LABELS = ("id", "name", "note", "model_size", "use_mcore", "checkpoint_resume_test", "args_meta")
"""These only appear in the results."""
UNUSED = ("data_path", "vocab_file", "merge_file", "checkpoint_path", "max_steps")
"""MindSpeed's, which neither affect a step nor tell cases apart."""
SIZE_RANGE = ("minbytes", "maxbytes", "stepfactor")
FABRIC_KEYS = tuple(FabricOptions.__annotations__)
SETTING_KEYS = tuple(Settings.model_fields)
TRAIN_KEYS = (*JOB_OPTIONS, *(name for name in SOURCES if name != "gpus"), *MINDSPEED_KEYS)
BENCH_KEYS = ("collective", "size", *SIZE_RANGE)
FILE_KEYS = (
    "topo",
    "server_topo",
    "workload",
    "script",
    "log",
    "deepspeed",
    "calibration",
    "prices",
    "profile",
    "placement",
    "conf",
    "model",
    "gpu_type",
)

_KEYS = (
    *("command", "gpus", "topo", "hosts", "server_topo", "workload", "calibration", "prices"),
    *(FABRIC_KEYS + SETTING_KEYS + MODELLED_KEYS + TRAIN_KEYS + BENCH_KEYS + LABELS + UNUSED),
)
_BY_FOLDED = {folded(key): key for key in _KEYS} | {"from": "script"}
_DEVICES_PER_NODE = 8
_OFF = ("0", "false", "none")


def known_key(name: str) -> str | None:
    """Keys may be spelt as flags."""
    return _BY_FOLDED.get(folded(name))


def key_named(name: str) -> str:
    if key := known_key(name):
        return key
    if folded(name) == "seeds":
        raise InputError("a matrix takes no seeds key", "List them, as in seed: [0, 1, 2]")
    nearest = get_close_matches(folded(name)[:64], _BY_FOLDED, n=1)
    hint = f"Did you mean {_BY_FOLDED[nearest[0]]}? " if nearest else ""
    fix = f"{hint}Keys are the options of train, bench or run, and those of SimAI.conf"
    raise InputError(f"unknown key {quoted(name)}", fix)


def without_mindspeed_keys(values: dict[str, Any], gpus_per_server: object) -> dict[str, Any]:
    own = {key: str(values[key]) for key in MINDSPEED_KEYS if key in values}
    rest = {key: value for key, value in values.items() if key not in own}
    if "nnodes" in own:
        per_node = count_of("gpus_per_server", gpus_per_server or _DEVICES_PER_NODE)
        rest.setdefault("gpus", count_of("nnodes", own.pop("nnodes")) * per_node)
    if own:
        # These keys are for a Megatron from before Transformer Engine was its default.
        era = "" if "script" in rest else "--use-legacy-models "
        rest["megatron_args"] = f"{rest.get('megatron_args', '')} {era}{_arguments(own)}".strip()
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

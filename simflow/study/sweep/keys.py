"""The keys that a sweep's matrix may have."""

from difflib import get_close_matches

from simflow.engine.settings import Settings
from simflow.errors import InputError, quoted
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
    "workload",
    "script",
    "deepspeed",
    "calibration",
    "profile",
    "placement",
    "model",
    "gpu_type",
)

_KEYS = (
    *("command", "gpus", "topo", "workload", "calibration"),
    *(FABRIC_KEYS + SETTING_KEYS + TRAIN_KEYS + BENCH_KEYS + LABELS + UNUSED),
)
_BY_FOLDED = {folded(key): key for key in _KEYS} | {"from": "script"}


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
    fix = f"{hint}Keys are the options of train, bench or run"
    raise InputError(f"unknown key {quoted(name)}", fix)

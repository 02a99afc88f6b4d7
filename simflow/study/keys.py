"""The keys that a sweep's matrix may have."""

import re

from simflow.engine.brief import SOURCES
from simflow.engine.settings import Settings
from simflow.errors import InputError, quoted
from simflow.names import folded, unknown_name
from simflow.topology.options import FabricOptions
from simflow.training.options import JOB_OPTIONS

MINDSPEED_FLAGS = {
    "tp_size": ("--tensor-model-parallel-size", "tp"),
    "pp_size": ("--pipeline-model-parallel-size", "pp"),
    "vp_size": ("--num-layers-per-virtual-pipeline-stage", "vpp"),
    "cp_size": ("--context-parallel-size", "cp"),
    "ep_size": ("--expert-model-parallel-size", "ep"),
    "seq_len": ("--seq-length", "seq"),
    "mbs": ("--micro-batch-size", "micro_batch"),
    "gbs": ("--global-batch-size", "global_batch"),
    "coc_parallel_num": ("--coc-parallel-num", "tp_pieces"),
}
"""The Megatron argument that each key of MindSpeed's becomes, and the option that it sets."""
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
    "model",
    "gpu_type",
    "placement",
)

_KEYS = (
    *("command", "gpus", "topo", "workload", "calibration"),
    *(FABRIC_KEYS + SETTING_KEYS + TRAIN_KEYS + BENCH_KEYS + LABELS + UNUSED),
)
_BY_FOLDED = {folded(key): key for key in _KEYS} | {"from": "script"}


def key_named(name: str) -> str:
    """Keys may be spelt as flags."""
    if folded(name) in _BY_FOLDED:
        return _BY_FOLDED[folded(name)]
    nearest = re.match(r"Did you mean [^?]*\? |", unknown_name("key", name, _KEYS).fix or "")
    raise InputError(
        f"unknown key {quoted(name)}",
        f"{nearest[0] if nearest else ''}Keys are the options of train, bench or run",
    )

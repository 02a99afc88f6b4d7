"""Published training runs, as options of `simflow.train`."""

import csv
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from simflow.training.launch.reading import request_of

_SHAPE = "hidden heads kv_heads head_dim ffn vocab experts topk gated_mlp"
_COUNTS = "layers seq micro_batch global_batch gpus tp pp vpp cp ep zero sp_splits"
_SWITCHES = ("gated_mlp", "sequence_parallel", "tp_overlap", "dp_overlap")
_STACK_OF_FRAMEWORK = {
    "Aleph Alpha": "eager",
    "Composer": "eager",
    "Megatron-Core": "tuned",
    "Megatron-Bridge": "tuned",
    "Transformer Engine": "tuned",
}
# The columns cannot hold these, so their shapes are the catalogue's.
_MODELS = ("DeepSeek-V2", "DeepSeek-V3", "Kimi-K2", "gpt-oss-20b", "gpt-oss-120b", "Qwen3-30B-A3B")
_MODELS += ("Qwen3-235B-A22B",)
# What a row's note says of its job.
_NOTED: dict[str, dict[str, Any]] = {
    "Eager": {"stack": "eager"},
    "uniform_comp": {"split_strategy": "uniform_comp"},
    " fused RMSNorm": {"fused_norm": True},
    "Per-operator selective": {"recompute": "op"},
    "Defaults of the 8B recipe": {"recompute": "op"},
    "Ulysses": {"cp_algo": "ulysses"},
    "Gradients reduced in bf16": {"gradient_bytes": 2},
    "1 dense layer": {"dense_layers": 1},
    "padded to capacity 1": {
        "dispatcher": "alltoall",
        "capacity_factor": 1,
        "pad_to_capacity": True,
    },
}
# Rows of grade C count once simflow can describe them, but not if their source contradicts itself.
_DESCRIBED = ("Columns cannot describe", "Needs MLA", "NVFP4")
_ONE_PUBLISHER = {"bridge26": "bridge"}
# torchtitan's H100s have slower memory, and 500 W for 700. Speed goes with power's cube root.
_H100_HBM2E = 'like = "H100"\nmemory_gib = 95\nmemory_tbs = 2.4\nbest_gemm_share = 0.718\n'
_FOLDER = tempfile.TemporaryDirectory()


class Run(NamedTuple):
    row: dict[str, str]
    options: dict[str, Any]

    @property
    def source(self) -> str:
        prefix = self.row["id"].rpartition("-")[0]
        return _ONE_PUBLISHER.get(prefix, prefix)

    @property
    def step_time_s(self) -> float | None:
        return float(self.row["step_time_s"]) if self.row["step_time_s"] else None

    @property
    def is_fitted(self) -> bool:
        """Some are scored but not fitted: those that their source calls bound by its own software,
        and those whose time comes from TFLOP/s by a formula that it does not state."""
        is_unsure = "2021 DeepSpeed" in self.row["note"] or self.source == "nemolong"
        return self.step_time_s is not None and not is_unsure

    @property
    def is_plain(self) -> bool:
        """Dense, in bf16 or fp16."""
        return self.row["precision"] in ("bf16", "fp16") and self.row["experts"] == "0"

    @property
    def has_flags(self) -> bool:
        return "megatron_args" in self.options


def read_runs(folder: Path) -> list[Run]:
    flags = {row["id"]: row["megatron_args"] for row in _rows(folder / "recipe_flags.csv")}
    return [
        Run(row, with_flags(options_of(row), flags.get(row["id"])))
        for row in (*_rows(folder / "measured.csv"), *_rows(folder / "recent.csv"))
        if row["grade"] != "C" or any(words in row["note"] for words in _DESCRIBED)
    ]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [*csv.DictReader(file)]


def options_of(row: dict[str, str]) -> dict[str, Any]:
    """From the columns, and from what the note adds."""
    counts = [name for name in f"{_SHAPE} {_COUNTS}".split() if name not in _SWITCHES]
    options: dict[str, Any] = {name: int(row[name]) for name in counts}
    options |= {name: row[name] == "true" for name in _SWITCHES if row[name]}
    options |= {name: row[name] for name in ("recompute", "attention", "precision")}
    stacks = (stack for name, stack in _STACK_OF_FRAMEWORK.items() if name in row["framework"])
    options |= {
        "topk": int(row["topk"]) or None,
        "untied_embeddings": row["tied_embeddings"] == "false",
        "schedule": None if row["schedule"] == "none" else row["schedule"].split("-inter")[0],
        "stack": next(stacks, "fused"),
        "gpu_type": _gpu_type(row["gpu"]),
    }
    if "Composer" in row["framework"]:
        options["fused_loss"] = True  # llm-foundry's default.
    if (model := row["model"].removesuffix("-4L")) in _MODELS:
        options = {name: options[name] for name in options if name not in _SHAPE.split()}
        options["model"] = model
    for words, said in _NOTED.items():
        options |= said if words in row["note"] else {}
    if row["nics_per_node"] and int(row["gpus_per_node"]) <= 8:
        options |= {"nics_per_server": int(row["nics_per_node"]), "nic": float(row["nic_gbps"])}
    return options


def with_flags(options: dict[str, Any], flags: str | None) -> dict[str, Any]:
    """Where the recipe's flags and a column disagree, the flags hold."""
    if flags is None:
        return options
    stated = request_of({}, megatron_args=flags).options.keys() & {"recompute", "precision", "zero"}
    return {name: options[name] for name in options if name not in stated} | {
        "megatron_args": flags
    }


@cache
def _gpu_type(name: str) -> str:
    if name != "H100-96-HBM2e":
        return name.removesuffix("-80")
    path = Path(_FOLDER.name) / f"{name}.toml"
    path.write_text(_H100_HBM2E)
    return str(path)

"""Published training runs, as options of `simflow.train`."""

import csv
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_COUNTS = "layers hidden heads kv_heads head_dim ffn vocab experts seq micro_batch global_batch"
_LAYOUT = "gpus tp pp vpp cp ep zero sp_splits"
_SWITCHES = ("gated_mlp", "sequence_parallel", "tp_overlap", "dp_overlap")
_STACK_OF_FRAMEWORK = {
    "Aleph Alpha": "eager",
    "Composer": "eager",
    "Megatron-Core": "tuned",
    "Megatron-Bridge": "tuned",
}
# torchtitan's H100s have slower memory, and 500 W for 700. Speed goes with power's cube root.
_H100_HBM2E = 'like = "H100"\nmemory_gib = 95\nmemory_tbs = 2.4\nbest_gemm_share = 0.718\n'
_FOLDER = tempfile.TemporaryDirectory()


class Run(NamedTuple):
    row: dict[str, str]
    options: dict[str, Any]

    @property
    def source(self) -> str:
        return self.row["id"].rpartition("-")[0]

    @property
    def step_time_s(self) -> float | None:
        return float(self.row["step_time_s"]) if self.row["step_time_s"] else None

    @property
    def is_fitted(self) -> bool:
        """Runs that their source calls bound by its own software are scored, but not fitted."""
        return self.step_time_s is not None and "2021 DeepSpeed" not in self.row["note"]

    @property
    def is_plain(self) -> bool:
        """Dense, in bf16 or fp16."""
        return self.row["precision"] != "fp8" and self.row["experts"] == "0"


def read_runs(folder: Path) -> list[Run]:
    """Those of measured.csv, without grade C."""
    with (folder / "measured.csv").open(newline="", encoding="utf-8") as file:
        return [Run(row, options_of(row)) for row in csv.DictReader(file) if row["grade"] != "C"]


def options_of(row: dict[str, str]) -> dict[str, Any]:
    """From the columns. Of the notes, only eager mode, a fused norm and the split are read."""
    options: dict[str, Any] = {name: int(row[name]) for name in f"{_COUNTS} {_LAYOUT}".split()}
    options |= {name: row[name] == "true" for name in _SWITCHES if row[name]}
    options |= {name: row[name] for name in ("recompute", "attention", "precision")}
    stacks = (stack for name, stack in _STACK_OF_FRAMEWORK.items() if name in row["framework"])
    options |= {
        "topk": int(row["topk"]) or None,
        "untied_embeddings": row["tied_embeddings"] == "false",
        "schedule": None if row["schedule"] == "none" else row["schedule"].split("-inter")[0],
        "split_strategy": "uniform_comp" if "uniform_comp" in row["note"] else None,
        "stack": "eager" if "Eager" in row["note"] else next(stacks, "fused"),
        "fused_norm": True if " fused RMSNorm" in row["note"] else None,
        "gpu_type": _gpu_type(row["gpu"]),
    }
    if row["nics_per_node"] and int(row["gpus_per_node"]) <= 8:
        options |= {"nics_per_server": int(row["nics_per_node"]), "nic": float(row["nic_gbps"])}
    return options


@cache
def _gpu_type(name: str) -> str:
    if name != "H100-96-HBM2e":
        return name.removesuffix("-80")
    path = Path(_FOLDER.name) / f"{name}.toml"
    path.write_text(_H100_HBM2E)
    return str(path)

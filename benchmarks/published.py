"""Published nccl-tests runs, from a folder with `runs.csv` and `points.csv`, ready to simulate."""

import csv
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

import simflow
from simflow.analysis.confidence import kind_of
from simflow.collectives.tuning import Tuning, tuning_from
from simflow.engine.cluster import Cluster
from simflow.measure.curve import Curve
from simflow.names import Collective
from simflow.workload.benchmark import benchmark_members

SHIPPED = Path(__file__).parents[1] / "measurements" / "published"
_INTRA = {"nvswitch": "switch", "nvlink-mesh": "mesh", "xgmi-mesh": "mesh", "pcie": "pcie"}

_WORDED = {
    "SHARP on": {"NCCL_COLLNET_ENABLE": "1"},
    "NVLS and SHARP disabled": {"NCCL_NVLS_ENABLE": "0"},
}
# Names in the table that stand for one machine or operator, and so are left out together.
_ONE_SITE = re.compile(r"cscs-alps|alcf-polaris|nersc|together")


@dataclass(eq=False)
class Run:
    row: dict[str, str]
    sizes: list[int] = field(default_factory=list)
    times_us: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.row = defaultdict(str, self.row)

    @property
    def site(self) -> str:
        shared = _ONE_SITE.match(self.row["site"])
        return shared[0] if shared else self.row["site"]

    @property
    def servers(self) -> int:
        return int(self.row["nodes"])

    @property
    def collective(self) -> Collective:
        return Collective.parse(self.row["collective"])

    @property
    def is_healthy(self) -> bool:
        return self.row["health"] == "healthy"

    @property
    def variables(self) -> dict[str, str]:
        """The settings that the source states, some of them only in words."""
        text = self.row["forced_settings"]
        named = re.match(r"(ring|NVLS) configuration", text)
        variables = {"NCCL_ALGO": named[1]} if named else {}
        variables |= next((each for words, each in _WORDED.items() if words in text), {})
        return variables | dict(re.findall(r"(NCCL_\w+)=(\w+)", text))

    @property
    def in_scope(self) -> bool:
        """Healthy NVSwitch servers, alone or over InfiniBand or RoCE, with default algorithms."""
        return (
            self.is_healthy
            and self.row["intra"] == "nvswitch"
            and self.row["nic_kind"] in ("", "none", "ib", "roce")
            and "NCCL_ALGO" not in self.variables
            and not self.is_nvl72
        )

    @property
    def gpus(self) -> int:
        return int(self.row["total_gpus"])

    @cached_property
    def algorithms(self) -> list[str]:
        """For each size."""
        return [each.algorithm for each in self.curve.schedules(self.curve.cluster.profile)]

    @property
    def kind(self) -> str:
        return kind_of(self.curve.library, self.algorithms[-1])

    @property
    def is_nvl72(self) -> bool:
        return self.row["gpu"] in ("GB200", "GB300") and self.servers > 1

    @property
    def options(self) -> dict:
        row = self.row
        options = {"gpu_type": row["gpu"], "intra": _INTRA[row["intra"]]}
        options["gpus_per_server"] = int(row["gpus_per_node"])
        # InfiniBand and RoCE share their constants.
        options["nic_kind"] = "ib" if row["nic_kind"] in ("", "none", "roce") else row["nic_kind"]
        if self.servers > 1 and row["nic_gbps"] and row["nics_per_node"]:
            # The table counts all of a server's NICs, but NCCL uses those beside its own GPUs.
            server_size = 4 if row["intra"] == "nvlink-mesh" or self.is_nvl72 else 8
            nics = int(row["nics_per_node"])
            used = min(nics, options["gpus_per_server"] * max(1, nics // server_size))
            options |= {"nics_per_server": used, "nic": row["nic_gbps"]}
        if self.is_nvl72 and row["nvlink_domain_gpus"]:
            options["nvlink_domain"] = int(row["nvlink_domain_gpus"])
        return options

    @property
    def gpus_per_thread(self) -> int:
        return int(self.row["gpus_per_node"]) if self.row["launch"] == "one-thread-many-gpus" else 1

    @cached_property
    def curve(self) -> Curve:
        fabric = simflow.build_fabric(self.gpus, **self.options)
        tuning = Tuning(gpus_per_thread=self.gpus_per_thread).for_version(self.row["nccl_version"])
        settings = simflow.Settings(datatype=self.row["dtype"] or None)
        if self.row["tool"] == "blink":  # One call of `max`, timed on the slowest rank.
            settings = settings.replace(op="max", average="max")
        cluster = Cluster(fabric, settings, tuning=tuning_from(self.variables, tuning)[0])
        members = benchmark_members(np.arange(fabric.gpus, dtype=np.int32)[None])
        return Curve(
            cluster, members, self.collective, np.array(self.sizes), np.array(self.times_us)
        )


def read_runs(folder: Path) -> list[Run]:
    with (folder / "runs.csv").open(newline="") as file:
        runs = {row["run_id"]: Run(row) for row in csv.DictReader(file)}
    best: dict[str, dict[int, float]] = defaultdict(dict)
    with (folder / "points.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            times = (float(row[name]) for name in ("time_us", "time_inplace_us") if row.get(name))
            best[row["run_id"]][int(row["bytes"])] = min(times)
    for name, run in runs.items():
        run.sizes = sorted(size for size in best[name] if size)
        run.times_us = [best[name][size] for size in run.sizes]
    return list(runs.values())

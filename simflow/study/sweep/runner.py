"""One case as it travels to whoever runs it, and its outcome. It names no file."""

import os
import socket
import time
from collections.abc import Callable, Hashable
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache, cached

from simflow.analysis.benchmark import bench_result
from simflow.analysis.training import train_result
from simflow.analysis.workload import run_result
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.hardware.prices import Prices
from simflow.names import Collective
from simflow.results.congestion import ResultWithPackets
from simflow.study.sweep.inputs import MOST_KEPT
from simflow.topology.summary import fabric_bill
from simflow.training.job import Job
from simflow.training.launch.request import Request
from simflow.training.model.roofline import built_in_constants
from simflow.training.setup import TrainingSetup
from simflow.workload.benchmark import compile_benchmark
from simflow.workload.simai.graph import compile_workload

T = TypeVar("T")
Fetch = Callable[[str], Any]
"""Gives the fabric, profile or workload with a key."""

_MOST_GPUS_KEPT, _LEAST_CHARGED_GPUS = 1 << 14, 1 << 11
_BENCH_COLUMNS = {
    "bytes",
    "time_us",
    "algbw_gbs",
    "busbw_gbs",
    "algorithm",
    "protocol",
    "bottleneck",
}
_BILL_COLUMNS = {"switches", "cables", "optics", "cost_usd", "power_kw"}
_RUN_COLUMNS = {"total_us", "compute_us", "bubble_us"}
_PACKET_COLUMNS = {"pauses", "marks", "drops"}
_TRAIN_COLUMNS = {"gpus", "step_time_s", "tokens_per_s", "tflops_per_gpu", "mfu", "peak_memory_gb"}
_JOB_COLUMNS = (
    *("tp", "pp", "vpp", "cp", "ep", "dp", "seq", "micro_batch", "micro_batches", "global_batch"),
    *("recompute", "zero", "sequence_parallel", "schedule", "sp_splits", "split_strategy"),
    *("attention", "stack"),
)


class Status(StrEnum):
    OK = "ok"
    OOM = "oom"
    INVALID = "invalid"
    """The case cannot run, as on a real cluster."""
    FAILED = "failed"
    """simflow or its worker broke. Such a case is tried again by the next run."""


class Training(NamedTuple):
    job: Job
    not_modelled: list[str]


class Benchmark(NamedTuple):
    collective: Collective
    size_bytes: int


class PreparedCase(NamedTuple):
    work: Training | Benchmark | str
    """A text is a workload's key."""
    fabric: str
    profile: str | None
    settings: Settings
    notes: list[str]
    prices: Prices

    @property
    def shared(self) -> list[str]:
        return [key for key in (self.work, self.fabric, self.profile) if isinstance(key, str)]


class CaseOutcome(NamedTuple):
    status: Status
    reason: str
    values: dict[str, Any]
    worker: str = ""
    seconds: float = 0.0


class Runner:
    """Keeps its latest clusters, whose routes and solved collectives serve later cases."""

    def __init__(self) -> None:
        self._inputs: LRUCache[Hashable, Any] = LRUCache(MOST_KEPT)
        self._bills: LRUCache[Hashable, dict[str, Any]] = LRUCache(MOST_KEPT)
        self._clusters: LRUCache[Hashable, Cluster] = LRUCache(
            _MOST_GPUS_KEPT, lambda cluster: max(cluster.fabric.gpus, _LEAST_CHARGED_GPUS)
        )

    def run(self, case: PreparedCase, fetch: Fetch) -> CaseOutcome:
        began, fetch = time.perf_counter(), cached(self._inputs)(fetch)

        @cached(self._clusters, lambda: (case.fabric, case.settings.model_dump_json()))
        def cluster() -> Cluster:
            profile = fetch(case.profile) if case.profile else None
            return Cluster(fetch(case.fabric), case.settings, profile=profile)

        @cached(self._bills, lambda: (case.fabric, repr(case.prices)))
        def bill() -> dict[str, Any]:
            found = fabric_bill(fetch(case.fabric), case.prices)
            return found.model_dump(include=_BILL_COLUMNS) if found else {}

        def simulated() -> CaseOutcome:
            own = _simulated(case, cluster(), fetch)
            return own._replace(values=own.values | bill())

        outcome = guarded(simulated)
        worker = f"{socket.gethostname()}:{os.getpid()}"
        return outcome._replace(worker=worker, seconds=time.perf_counter() - began)


def guarded(work: Callable[[], T]) -> T | CaseOutcome:
    """One bad case never stops the rest."""
    try:
        return work()
    except InputError as error:
        return CaseOutcome(Status.INVALID, str(error), {})
    except Exception as error:
        return CaseOutcome(Status.FAILED, f"{type(error).__name__}: {error}", {})


def _simulated(case: PreparedCase, cluster: Cluster, fetch: Fetch) -> CaseOutcome:
    if isinstance(case.work, Training):
        return _trained(cluster, case.work, case.notes)
    if isinstance(case.work, Benchmark):
        benchmark = compile_benchmark(case.work.collective, [case.work.size_bytes], cluster)
        bench = bench_result(benchmark, simulate(benchmark.graph, cluster))
        values = bench.rows[0].model_dump(mode="json", include=_BENCH_COLUMNS) | _counts(bench)
        gpus, notes = bench.gpus, bench.warnings
    else:
        compiled = compile_workload(fetch(case.work), cluster)
        run = run_result(compiled, simulate(compiled.graph, cluster))
        values = run.model_dump(include=_RUN_COLUMNS)
        values["exposed_us"] = float(sum(run.exposed_us.values()))
        values |= _counts(run)
        gpus, notes = run.gpus, run.warnings
    return CaseOutcome(Status.OK, "", values | {"gpus": gpus, "warnings": " ".join(notes)})


def _counts(result: ResultWithPackets) -> dict[str, Any]:
    return result.model_dump(include=_PACKET_COLUMNS, exclude_none=True)


def _trained(cluster: Cluster, work: Training, notes: list[str]) -> CaseOutcome:
    request = Request(not_modelled=work.not_modelled)
    setup = TrainingSetup(work.job, cluster, request, notes, built_in_constants())
    step = train_result(setup, setup.simulate())
    values = step.model_dump(include=_TRAIN_COLUMNS)
    values |= {name: step.job[name] for name in _JOB_COLUMNS}
    values |= {f"{name}_s": time_s for name, time_s in step.breakdown_s.items()}
    values["memory_per_stage_gb"] = "/".join(f"{each:.2f}" for each in step.memory_per_stage_gb)
    values |= _counts(step)
    values |= {"not_modelled": " ".join(step.not_modelled), "warnings": " ".join(step.warnings)}
    if not step.oom:
        return CaseOutcome(Status.OK, "", values)
    reason = f"It needs {step.needed_memory_gb:.1f} GiB, and a GPU has {step.gpu_memory_gb:g}."
    return CaseOutcome(Status.OOM, reason, values)

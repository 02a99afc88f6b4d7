"""Ranks the parallel layouts of a training job."""

from collections.abc import Iterator
from typing import Any

from simflow.engine.brief import brief_of
from simflow.engine.cluster import Cluster
from simflow.engine.kept import cluster_of
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.training_result import result_of
from simflow.errors import InputError
from simflow.results.study import Plan, PlanResult
from simflow.results.training import TrainResult
from simflow.study.layouts import Values
from simflow.study.search import Search
from simflow.topology.fabric import Fabric
from simflow.training.constants import Constants, built_in_constants
from simflow.training.launch.spelling import megatron_arguments
from simflow.training.names import Recompute, Schedule

MAX_TOP = 1000
_MOST_GPUS_TRIED = 1 << 17
_FORKS = {
    Schedule.SEQ1F1B: "github.com/thunlp/Seq1F1B",
    Schedule.ZB_1P: "github.com/sail-sg/zero-bubble-pipeline-parallelism",
    Schedule.ZB_2P: "github.com/sail-sg/zero-bubble-pipeline-parallelism",
}


def plan(
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    top: int = 5,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> PlanResult:
    """The `top` fastest layouts that fit in memory. Any option of `train` stays as given."""
    if not 1 <= top <= MAX_TOP:
        raise InputError(f"top is {top}", f"Give 1 to {MAX_TOP}")
    brief, constants = brief_of(fabric, settings, options), built_in_constants()
    fixed, gpus = brief.request.options, brief.request.gpus or (fabric.gpus if fabric else None)
    if gpus is None or "global_batch" not in fixed:
        raise InputError("a plan needs the GPUs and the batch", "Give --gpus and --global-batch")
    hardware, notes = brief.hardware(gpus)
    cluster = cluster_of(hardware, brief.settings)
    cluster.on_progress = on_progress
    search = Search(cluster, fixed, gpus, constants)
    steps = [result_of(each, constants, brief.request, []) for each in search.best(top)]
    if search.errors and not search.any_possible:
        raise search.errors[0]
    if not search.any_possible:
        raise InputError(
            f"these options allow no layout of {gpus} GPUs for a batch of {fixed['global_batch']}",
            "Fix fewer options, or change the batch or the GPUs",
        )
    needed = None if steps else _gpus_needed(cluster, fixed, gpus, constants)
    notes += [*cluster.fabric.warnings, *(note for step in steps for note in step.warnings)]
    return PlanResult(
        gpus=gpus,
        gpu_type=cluster.fabric.gpu_type.name,
        considered=search.considered,
        simulated=search.simulated,
        plans=[_plan_of(step) for step in steps],
        gpus_needed=needed,
        warnings=[*dict.fromkeys([*notes, *_fork_notes(steps, fixed)])],
    )


def _plan_of(step: TrainResult) -> Plan:
    names = Plan.model_fields.keys()
    values = {name: value for name, value in (step.job | dict(step)).items() if name in names}
    return Plan(**values, limit=_limit(step), megatron_args=megatron_arguments(step.job))


def _limit(step: TrainResult) -> str:
    shares = {name: time_s / step.step_time_s for name, time_s in step.breakdown_s.items()}
    compute, name = shares.pop("compute"), max(shares, key=shares.__getitem__)
    if step.job["recompute"] is Recompute.FULL and compute / 4 > shares[name]:
        return "recompute"
    what = "the bubble" if name == "bubble" else f"exposed {name.upper()}"
    return f"{what} ({shares[name]:.0%})" if shares[name] >= 0.01 else "compute"


def _gpus_needed(cluster: Cluster, fixed: Values, gpus: int, constants: Constants) -> int | None:
    """The first that fits among 2, 3, 4, 6, 8, 12... servers. Memory does not depend on links."""
    server = cluster.fabric.gpus_per_server
    counts = {server * factor << power for power in range(18) for factor in (1, 3)}
    for count in sorted(counts | {gpus << power for power in range(18)}):
        if (
            gpus < count <= _MOST_GPUS_TRIED
            and Search(cluster, fixed, count, constants).anything_fits()
        ):
            return count
    return None


def _fork_notes(steps: list[TrainResult], fixed: Values) -> Iterator[str]:
    for schedule in dict.fromkeys(step.job["schedule"] for step in steps):
        if schedule in _FORKS and "schedule" not in fixed:
            yield (
                f"{schedule} needs a fork of Megatron ({_FORKS[schedule]}). --schedule 1f1b or "
                "--schedule interleaved keeps to Megatron's own."
            )

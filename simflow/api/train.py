"""Predicts a training step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from simflow.analysis.seeds import over_seeds
from simflow.analysis.training import result_of
from simflow.engine.cluster import Cluster
from simflow.engine.kept import cluster_of
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.results.training import TrainResult
from simflow.topology.fabric import Fabric
from simflow.training.job import Job, job_of
from simflow.training.launch.request import Request
from simflow.training.model.roofline import Constants, built_in_constants
from simflow.training.setup import brief_of
from simflow.training.simai_workload import workload_of
from simflow.training.step import TrainingStep, chunks_on
from simflow.training.unused import unused_notes
from simflow.workload.simai.layers import Workload


class Setting(NamedTuple):
    """A job on its cluster."""

    job: Job
    cluster: Cluster
    request: Request
    warnings: list[str]
    constants: Constants


def train(
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    seeds: int | None = None,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> TrainResult:
    """Simulate one training step.

    `options` are the job's and, with no `fabric`, those of `build_fabric` and `gpus`. `model`,
    `script`, `megatron_args` and `deepspeed` supply what they leave out. `seeds` repeats
    the step over that many seeds.
    """
    return predicted(setting_of(fabric, settings, options, on_progress), seeds)


def predicted(setting: Setting, seeds: int | None = None) -> TrainResult:
    def on(cluster: Cluster) -> TrainResult:
        return _predicted(setting._replace(cluster=cluster))

    return over_seeds(setting.cluster, seeds, on)


def _predicted(setting: Setting) -> TrainResult:
    step = TrainingStep(setting.cluster, setting.job, setting.constants)
    return result_of(step, setting.constants, setting.request, setting.warnings)


def training_workload(
    fabric: Fabric | None = None, settings: Settings | None = None, **options: Any
) -> Workload:
    """The step of `train` as a SimAI workload. Its warnings say what that format cannot hold."""
    return workload_for(setting_of(fabric, settings, options))


def workload_for(setting: Setting) -> Workload:
    return workload_of(chunks_on(setting.cluster, setting.job, setting.constants), setting.warnings)


def setting_of(
    fabric: Fabric | None,
    settings: Settings | None,
    options: Mapping[str, Any],
    on_progress: OnProgress = ignore_progress,
) -> Setting:
    brief = brief_of(fabric, settings, options)
    job, assumed = job_of(brief.request.options, brief.gpus)
    hardware, notes = brief.hardware(job.layout.gpus)
    cluster = cluster_of(hardware, brief.settings)
    cluster.on_progress = on_progress
    unused = unused_notes(job, brief.request.given)
    warnings = [*notes, *assumed, *unused, *cluster.fabric.warnings]
    return Setting(job, cluster, brief.request, warnings, built_in_constants())

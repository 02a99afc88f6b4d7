"""Predicts a training step."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.training_result import result_of
from simflow.engine.training_step import TrainingStep, chunks_on
from simflow.errors import InputError
from simflow.hardware.profiles import DEFAULT_PROFILE, is_simai, load_profile
from simflow.results.training import TrainResult
from simflow.topology.fabric import Fabric
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.training.constants import Constants, built_in_constants
from simflow.training.job import Job, job_of
from simflow.training.request import Request
from simflow.training.simai_trace import workload_of
from simflow.training.sources import request_of
from simflow.units import counted
from simflow.workload.trace import Workload

SOURCES = ("gpus", "model", "script", "megatron_args", "deepspeed")
_MOST_KEPT_GPUS = 1 << 14
_kept_clusters: dict[Hashable, Cluster] = {}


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
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> TrainResult:
    """Simulate one training step.

    `options` are the job's and, with no `fabric`, those of `build_fabric` and `gpus`. `model`,
    `script`, `megatron_args` and `deepspeed` supply what they leave out.
    """
    return predicted(setting_of(fabric, settings, options, on_progress))


def predicted(setting: Setting) -> TrainResult:
    step = TrainingStep(setting.cluster, setting.job, setting.constants)
    return result_of(step, setting.constants, setting.request.not_modelled, setting.warnings)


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
    given = {name: value for name, value in options.items() if value is not None}
    hardware = {name: given.pop(name) for name in FabricOptions.__annotations__ if name in given}
    sources = {name: given.pop(name) for name in SOURCES if name in given}
    if fabric and hardware:
        raise InputError("both a fabric and options to build one were given", "Give only one")
    request = request_of(
        given, gpu_type=fabric.gpu_type.name if fabric else hardware.get("gpu_type"), **sources
    )
    gpus = request.gpus
    if gpus is None and fabric and "dp" not in request.options:
        gpus = fabric.gpus
    job, notes = job_of(request.options, gpus)
    gpus, settings = job.layout.gpus, settings or Settings()
    if request.nccl:
        settings = settings.replace(nccl=request.nccl | dict(settings.nccl))
    if fabric is None:
        if request.gpus_per_server:
            hardware.setdefault("gpus_per_server", request.gpus_per_server)
        design = design_of(gpus, cast(FabricOptions, hardware), fill_servers=True)
        if "nvlink_domain" not in hardware and (used := _used_domain(design)):
            notes.append(
                f"The job takes {used} of each NVLink domain's {design.nvlink_domain} GPUs, so "
                "that its groups lie inside one (--nvlink-domain)."
            )
            design = replace(design, nvlink_domain=used)
        if "gpu_type" not in hardware:
            notes.append(f"No --gpu-type was given, so these are {design.gpu_type.name}s.")
    elif gpus > fabric.gpus:
        cause = f"the job has {gpus} GPUs, but the fabric has {fabric.gpus}"
        raise InputError(cause, "Use a larger fabric or a smaller job", fabric.path)
    elif gpus < fabric.gpus:
        notes.append(f"The job ran on the first {counted(gpus, 'GPU')} of {fabric.gpus:,}.")
    if request.not_modelled:
        listed = ", ".join(request.not_modelled)
        notes.append(f"These may change timing or memory and are not modelled: {listed}.")
    cluster = _cluster(fabric or design, settings)
    cluster.on_progress = on_progress
    return Setting(
        job,
        cluster,
        request,
        [*request.warnings, *notes, *cluster.fabric.warnings],
        built_in_constants(),
    )


def _used_domain(design: Design) -> int | None:
    """A job of 256 GPUs takes 64 in each rack of 72."""
    size, server = design.nvlink_domain, design.gpus_per_server
    used = server << (size // server).bit_length() - 1
    return used if design.gpus > size and design.gpus % size and design.gpus % used == 0 else None


def _cluster(hardware: Fabric | Design, settings: Settings) -> Cluster:
    """The latest few are kept, since routes and solved collectives serve the next job too."""
    is_built_in = is_simai(settings.profile) or settings.profile == DEFAULT_PROFILE
    profile = None if is_built_in else load_profile(settings.profile).model_dump_json()
    key = (hardware, settings.model_dump_json(), profile)
    cluster = _kept_clusters.pop(key, None) or Cluster(
        hardware if isinstance(hardware, Fabric) else fabric_of(hardware), settings
    )
    _kept_clusters[key] = cluster
    while sum(max(each.fabric.gpus, 2048) for each in _kept_clusters.values()) > _MOST_KEPT_GPUS:
        del _kept_clusters[next(iter(_kept_clusters))]
    return cluster

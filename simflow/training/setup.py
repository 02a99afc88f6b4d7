"""From a user's options and files to a training job on its cluster."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.notes import Note, NoteKind
from simflow.topology.fabric import Fabric
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.training.job import Job, job_of
from simflow.training.launch.request import Request
from simflow.training.launch.sources import request_of
from simflow.training.model.roofline import Constants, built_in_constants
from simflow.training.step import Folding, TrainingStep, simulate_step
from simflow.training.unused import unused_notes
from simflow.units import counted
from simflow.workload.placement import Placed

SOURCES = ("gpus", "model", "script", "megatron_args", "deepspeed")


class TrainingSetup(NamedTuple):
    job: Job
    cluster: Cluster
    request: Request
    notes: list[str]
    constants: Constants

    def simulate(
        self, placed: Placed | None = None, folding: Folding = Folding.ANY
    ) -> TrainingStep:
        return simulate_step(self.job, self.cluster, self.constants, placed, folding)


class JobInputs(NamedTuple):
    """What a user asks of a job, with every file read and nothing yet built."""

    request: Request
    fabric: Fabric | None
    fabric_options: FabricOptions
    settings: Settings
    fabric_gpus: int | None = None
    """Of a fabric to be built that is larger than the job."""

    @property
    def gpus(self) -> int | None:
        """None leaves them to the layout."""
        if self.request.gpus is None and self.fabric and "dp" not in self.request.options:
            return self.fabric.gpus
        return self.request.gpus

    def hardware(self, gpus: int) -> tuple[Fabric | Design, list[str]]:
        """For a job of that many GPUs, with notes on all that was assumed."""
        notes = list(self.request.warnings)
        if listed := ", ".join(self.request.not_modelled):
            notes.append(f"These may change timing or memory and are not modelled: {listed}.")
        whole = self.fabric.gpus if self.fabric else self.fabric_gpus or gpus
        if gpus > whole:
            cause, path = (
                f"the job has {gpus} GPUs, but the fabric has {whole}",
                self.fabric.path if self.fabric else None,
            )
            raise InputError(cause, "Use a larger fabric or a smaller job", path)
        if gpus < whole:
            text = f"The job ran on {counted(gpus, 'GPU')} of {whole:,}."
            notes.append(Note(text, NoteKind.PLACEMENT))
        return self.fabric or self._design(whole, notes), notes

    def cluster(self, gpus: int, on_progress: OnProgress) -> tuple[Cluster, list[str]]:
        hardware, notes = self.hardware(gpus)
        fabric = hardware if isinstance(hardware, Fabric) else fabric_of(hardware)
        return Cluster(fabric, self.settings, on_progress), notes

    def _design(self, gpus: int, notes: list[str]) -> Design:
        design = design_of(gpus, self.fabric_options, fill_servers=True)
        if "gpu_type" not in self.fabric_options:
            notes.append(f"No --gpu-type was given, so these are {design.gpu_type.name}s.")
        if "nvlink_domain" in self.fabric_options or not (used := _used_domain(design)):
            return design
        notes.append(
            f"The job takes {used} of each NVLink domain's {design.nvlink_domain} GPUs, so that "
            "its groups lie inside one (--nvlink-domain)."
        )
        return replace(design, nvlink_domain=used)


def read_job_inputs(
    fabric: Fabric | None, settings: Settings | None, options: Mapping[str, Any]
) -> JobInputs:
    given = {name: value for name, value in options.items() if value is not None}
    hardware = {name: given.pop(name) for name in FabricOptions.__annotations__ if name in given}
    sources = {name: given.pop(name) for name in SOURCES if name in given}
    if fabric and hardware:
        raise InputError("both a fabric and options to build one were given", "Give only one")
    gpu_type = fabric.gpu_type.name if fabric else hardware.get("gpu_type")
    settings, fabric_gpus = settings or Settings(), None
    if settings.job_gpus:
        fabric_gpus, sources["gpus"] = sources.get("gpus"), settings.job_gpus
    request = request_of(given, gpu_type=gpu_type, **sources)
    if request.nccl:
        settings = settings.replace(nccl=request.nccl | dict(settings.nccl))
    if request.gpus_per_server:
        hardware.setdefault("gpus_per_server", request.gpus_per_server)
    return JobInputs(request, fabric, cast(FabricOptions, hardware), settings, fabric_gpus)


def training_setup(
    fabric: Fabric | None,
    settings: Settings | None,
    options: Mapping[str, Any],
    on_progress: OnProgress = ignore_progress,
) -> TrainingSetup:
    inputs = read_job_inputs(fabric, settings, options)
    job, assumed = job_of(inputs.request.options, inputs.gpus)
    cluster, notes = inputs.cluster(job.layout.gpus, on_progress)
    notes += [*assumed, *unused_notes(job, inputs.request.given)]
    return TrainingSetup(job, cluster, inputs.request, notes, built_in_constants())


def _used_domain(design: Design) -> int | None:
    """A job of 256 GPUs takes 64 in each rack of 72."""
    size, server = design.nvlink_domain, design.gpus_per_server
    used = server << (size // server).bit_length() - 1
    return used if design.gpus > size and design.gpus % size and design.gpus % used == 0 else None

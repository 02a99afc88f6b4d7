"""The stand-in for SimAI_analytical: its flags describe a fabric, on which the workload runs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pydantic import Field

from simflow.analysis.workload import run_result
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import retimed, simulate
from simflow.errors import InputError, quoted
from simflow.hardware.gpus import (
    DEFAULT_GPU_TYPE,
    MAX_GPUS_PER_SERVER,
    MAX_NICS_PER_SERVER,
    catalogue,
    find_gpu_type,
)
from simflow.hardware.validation import Record
from simflow.names import Group, folded, unknown_name
from simflow.results.collectives import RunResult
from simflow.simai.end_to_end import EndToEnd, end_to_end
from simflow.topology.fabric import MAX_GPUS, Fabric
from simflow.topology.formats.simai_hardware import implied_fabric
from simflow.topology.generate import describe_design, fabric_of
from simflow.topology.options import design_of
from simflow.workload.simai.graph import compile_workload
from simflow.workload.simai.layers import Workload

# SimAI_analytical's own rates, in GiB/s.
_NVLINK_GIBS = {"H100": 370.8, "H20": 370.8, "H800": 164.8, "A100": 240.0, "A800": 160.0}
_NIC_GIBS = {"cx7": 48.5, "bf3": 48.5, "cx6": 23.5}
_GBPS_PER_GIBS = 8 * 2**30 / 1e9


class AnalyticalOptions(Record):
    """Named as SimAI_analytical's long flags."""

    gpus: int | None = Field(default=None, ge=1, le=MAX_GPUS)
    gpus_per_server: int | None = Field(default=None, ge=1, le=MAX_GPUS_PER_SERVER)
    nic_per_server: int | None = Field(default=None, ge=1, le=MAX_NICS_PER_SERVER)
    nvlink: float | None = Field(default=None, ge=1e-3, le=1e5)
    nic_busbw: float | None = Field(default=None, ge=1e-3, le=1e5)
    gpu_type: str = DEFAULT_GPU_TYPE
    nic_type: str = "cx7"
    dp_overlap: float = Field(default=0, ge=0, le=1)
    tp_overlap: float = Field(default=0, ge=0, le=1)
    ep_overlap: float = Field(default=0, ge=0, le=1)
    pp_overlap: float = Field(default=1, ge=0, le=1)

    def overlap(self, group: Group) -> float:
        by_group = {Group.TP: self.tp_overlap, Group.EP: self.ep_overlap, Group.PP: self.pp_overlap}
        return by_group.get(group, self.dp_overlap)


def analyse(
    workload: Workload, options: AnalyticalOptions, on_progress: OnProgress = ignore_progress
) -> tuple[RunResult, EndToEnd]:
    """The result's ops have their whole times. Its totals leave out what the options hide."""
    gpus = options.gpus or workload.gpus
    if gpus is None:
        raise InputError("the header has no all_gpus", "Add it, or give -g", workload.path)
    # The flags give NVLink's rate for rings, which switches that reduce would exceed.
    settings = Settings(nccl={"NCCL_NVLS_ENABLE": "0"})
    cluster = Cluster(_fabric(gpus, options), settings, on_progress)
    compiled = compile_workload(replace(workload, gpus=gpus), cluster)
    graph, simulation = compiled.graph, simulate(compiled.graph, cluster)
    whole_us, shown = simulation.timeline.time_us, [1 - options.overlap(g) for g in graph.groups]
    timeline = retimed(graph, whole_us * graph.per_task(shown, 1.0))
    result = run_result(compiled, simulation, timeline=timeline)
    warnings = [*result.warnings, *_notes(workload, gpus, options, result.exposed_us)]
    table = end_to_end(compiled, timeline, whole_us)
    return result.model_copy(update={"warnings": warnings}), table


def _fabric(gpus: int, options: AnalyticalOptions) -> Fabric:
    nvlink_gibs = options.nvlink or _rate_of(options.gpu_type, _NVLINK_GIBS)
    nic_gibs = options.nic_busbw or _rate_of(options.nic_type, _NIC_GIBS)
    if nic_gibs is None:
        raise unknown_name("NIC type", options.nic_type, _NIC_GIBS)
    name = options.gpu_type
    is_unknown = find_gpu_type(name) is None and not name.lower().endswith(".toml")
    if is_unknown and nvlink_gibs is None:
        raise InputError(
            f"unknown GPU type {quoted(name)}",
            f"Give its NVLink rate with -nv, or choose from {', '.join(catalogue())}",
        )
    design = design_of(
        gpus,
        {
            "gpu_type": DEFAULT_GPU_TYPE if is_unknown else name,
            "gpus_per_server": options.gpus_per_server,
            "switch_ports": MAX_GPUS,  # The flags name no switches, so all NICs share one.
            "nics_per_server": options.nic_per_server,
            "nic": round(nic_gibs * _GBPS_PER_GIBS, 3),
            "nvlink": nvlink_gibs and round(nvlink_gibs * _GBPS_PER_GIBS, 3),
        },
        fill_servers=True,
    )
    # The generator's own warnings name flags that this command does not have.
    fabric, notes = fabric_of(design), []
    if is_unknown:
        gpu = implied_fabric(fabric.node_kind, fabric.cables, design.gpus_per_server, name).gpu_type
        fabric, design = replace(fabric, gpu_type=gpu), replace(design, gpu_type=gpu)
        notes.append(f"GPU type {quoted(name)} is unknown, so only the flags describe it.")
    return replace(fabric, warnings=(f"The flags describe {describe_design(design)}.", *notes))


def _rate_of(name: str, rates: Mapping[str, float]) -> float | None:
    return next((rate for known, rate in rates.items() if folded(known) == folded(name)), None)


def _notes(
    workload: Workload, gpus: int, options: AnalyticalOptions, exposed_us: Mapping[Group, float]
) -> Iterator[str]:
    if workload.gpus not in (None, gpus):
        yield f"-g is {gpus:,} and all_gpus is {workload.gpus:,}. As in SimAI, -g was used."
    if Group.PP in exposed_us and "pp_overlap" not in options.model_fields_set:
        yield "As in SimAI, pipeline sends count as hidden by default. -pp_o 0 charges them."

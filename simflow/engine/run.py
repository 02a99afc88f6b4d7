"""Simulates a workload."""

from collections.abc import Iterable
from typing import Unpack

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import simulate_ops
from simflow.errors import InputError, located, quoted
from simflow.names import Group, Phase
from simflow.results.collectives import OpResult, RunResult
from simflow.topology.fabric import Fabric
from simflow.topology.generate import default_fabric
from simflow.topology.options import FabricOptions
from simflow.units import counted
from simflow.workload.graph import ops_of
from simflow.workload.groups import ParallelLayout
from simflow.workload.trace import Workload


def run(
    workload: Workload,
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    record_traffic: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> RunResult:
    """Simulate one pass of a workload, on `fabric` or else on the default for its GPU count.

    `record_traffic` keeps what the result's `flows` and `traffic_matrix` need.
    """
    fabric = fabric or fabric_for_workload(workload)
    gpus = workload.gpus or fabric.gpus
    warnings = [*fabric.warnings, *workload.warnings, *_check_fit(workload, fabric, gpus)]
    with located(workload.path):
        layout = ParallelLayout(gpus, workload.tp, workload.ep, workload.pp)
    ops = ops_of(workload)
    cluster = Cluster(fabric, settings or Settings(), on_progress)
    groups = dict.fromkeys(op.communication.group for op in ops if op.communication)
    libraries = {group: cluster.library(layout.members(group)) for group in groups}
    timeline = simulate_ops(cluster, ops, libraries, record_traffic)
    in_file_order = sorted(
        timeline.collectives,
        key=lambda index: (ops[index].row, list(Phase).index(ops[index].phase)),
    )
    results = [timeline.collectives[index] for index in in_file_order]
    computes_ns = (work.compute_ns for layer in workload.layers for work in layer.phases.values())
    return RunResult(
        gpus=gpus,
        total_us=timeline.total_us,
        compute_us=sum(computes_ns) / 1e3,
        ops=results,
        traffic=timeline.traffic,
        warnings=[*warnings, *timeline.warnings, *_idle_network_notes(results, fabric)],
    )


def fabric_for_workload(workload: Workload, **options: Unpack[FabricOptions]) -> Fabric:
    if workload.gpus is None:
        raise InputError(
            "the header has no all_gpus",
            "Add it, or give a fabric (--gpus or --topo)",
            workload.path,
        )
    return default_fabric(workload.gpus, options)


def _check_fit(workload: Workload, fabric: Fabric, gpus: int) -> Iterable[str]:
    if gpus > fabric.gpus:
        raise InputError(
            f"all_gpus is {gpus}, but {fabric.path or 'the fabric'} has {fabric.gpus} GPUs",
            "Use a larger fabric or a smaller workload",
            workload.path,
        )
    if gpus < fabric.gpus:
        yield (
            f"The workload has {counted(gpus, 'GPU')} and the fabric {fabric.gpus:,}: GPUs "
            f"0-{gpus - 1} were used, and the rest were idle."
        )
    if workload.pp > 1:
        yield (
            f"pp is {workload.pp}: groups are formed within each stage and all stages run the rows "
            "together, but pipeline sends (pp_comm) and the bubble are not modelled."
        )


def _idle_network_notes(results: list[OpResult], fabric: Fabric) -> Iterable[str]:
    """Why a result does not depend on the network, and how to get one that does."""
    for group in Group:
        ops = [op for op in results if op.group is group]
        if not ops or any(op.network_bytes for op in ops) or not any(op.bytes for op in ops):
            continue
        first, kind = ops[0], group.upper()
        rows = f"row {quoted(first.name)}" + (f" and {len(ops) - 1:,} more" if ops[1:] else "")
        if first.group_size == 1:
            cause = f"{kind} = 1, so each {kind} group has one rank and takes no time ({rows})"
        else:
            place = "server" if first.servers_spanned == 1 else "domain of NVLinks or direct links"
            cause = f"Each {kind} group has {first.group_size} ranks inside one {place} ({rows})"
        column = (
            " The forward and input-gradient columns use the TP group; the weight-gradient column "
            "uses DP."
        )
        gpus = max(fabric.gpus, 2 * (fabric.nvlink_domain or fabric.gpus_per_server))
        yield (
            f"{cause}: the network carried nothing for {'them' if ops[1:] else 'it'}, and more "
            f"servers will not change that.{column if group is Group.TP else ''} To test the "
            f"network, run one collective over all GPUs: `simflow bench {first.collective} --gpus "
            f"{gpus}`, or `simflow workload --dp {gpus} {first.collective}`."
        )

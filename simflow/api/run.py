"""Simulates a workload."""

from collections.abc import Iterable
from functools import cached_property
from typing import Unpack

import numpy as np

from simflow.analysis.activity import passes_of, spans_of
from simflow.analysis.breakdown import breakdown_of
from simflow.analysis.hot_links import hot_links, loads_of
from simflow.analysis.seeds import over_seeds
from simflow.engine.backends.streams import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import Simulation
from simflow.errors import InputError, located, quoted
from simflow.names import Group, Phase
from simflow.results.activity import Activity
from simflow.results.collectives import OpResult, RunResult
from simflow.topology.fabric import Fabric
from simflow.topology.generate import default_fabric
from simflow.topology.options import FabricOptions
from simflow.units import counted
from simflow.workload.graph import NONE, Lane
from simflow.workload.groups import ParallelLayout
from simflow.workload.simai.layers import ROW_GROUPS, Workload
from simflow.workload.simai.program import step_of
from simflow.workload.stragglers import slowed, slowest_pace
from simflow_native.jit import Floats, Longs


def run(
    workload: Workload,
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    seeds: int | None = None,
    record_traffic: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> RunResult:
    """Simulate one step of a workload, on `fabric` or else on the default for its GPU count.

    `record_traffic` keeps what the result's `flows` and `traffic_matrix` need. `seeds` repeats
    the step over that many seeds.
    """
    cluster = Cluster(fabric or fabric_for_workload(workload), settings or Settings(), on_progress)
    return over_seeds(cluster, seeds, lambda on: WorkloadRun(workload, on, record_traffic).result())


class WorkloadRun:
    """Making one runs it."""

    def __init__(self, workload: Workload, cluster: Cluster, record_traffic: bool = False) -> None:
        self.workload, self._records, fabric = workload, record_traffic, cluster.fabric
        gpus = workload.gpus or cluster.job_gpus
        self._warnings = [
            *fabric.warnings,
            *workload.warnings,
            *_check_fit(workload, cluster, gpus),
        ]
        with located(workload.path):
            self.layout = ParallelLayout(gpus, workload.tp, workload.ep, workload.pp)
            self.step = step_of(workload, newest_first=cluster.simai is not None)
        graph = self.step.program.graph
        libraries = cluster.libraries(self.layout, graph)

        def simulated(speed: Floats | None) -> Simulation:
            return Simulation(cluster, slowed(graph, speed), libraries, record_traffic)

        in_lockstep = bool((graph.spans_copies & (graph.ops.lane == Lane.FOREGROUND)).any())
        placed = cluster.placed(gpus).gpus
        pace = slowest_pace(
            fabric, self.layout, placed, in_lockstep, lambda speed: simulated(speed).total_us
        )
        self._warnings += pace.notes
        self.simulation = simulated(pace.speed)
        self.graph = self.simulation.graph

    def result(self, timeline: Timeline | None = None) -> RunResult:
        """With `timeline`, the totals are its own, and the ops are still as simulated."""
        simulation, traffic = self.simulation, None
        timeline = timeline or simulation.timeline
        ops = [simulation.result(op, *self._name_of(op)) for op in self._listed_ops()]
        if self._records:
            sending = self._communicating.tolist()
            traffic = [t for op in sending for t in simulation.traffic(op, *self._name_of(op))]
        spent = breakdown_of(self.graph, timeline)
        uses = np.full(len(self.graph.stage), 1 / (simulation.total_us or 1))
        return RunResult(
            gpus=self.layout.gpus,
            total_us=float(timeline.end_us.max()),
            compute_us=spent.compute_us,
            exposed_us=spent.exposed_us,
            bubble_us=spent.bubble_us,
            stages=self.workload.pp,
            ops=ops,
            hot_links=hot_links(simulation.cluster, loads_of(simulation, uses)),
            traffic=traffic,
            activity=self._activity(timeline),
            warnings=[
                *self._warnings,
                *self.step.warnings,
                *simulation.warnings(ops),
                *_idle_network_notes(ops, simulation.cluster.fabric),
            ],
        )

    @cached_property
    def _communicating(self) -> Longs:
        return np.flatnonzero(self.graph.ops.communication != NONE)

    def _listed_ops(self) -> list[int]:
        """Each row's collectives on their slowest stage, in the file's order; then all sends."""
        table, timeline, ops = self.graph.ops, self.simulation.timeline, self._communicating
        is_send = table.lane[ops] >= Lane.SEND_FORWARD
        sends, ops = ops[is_send], ops[~is_send]
        ops = ops[np.argsort(-timeline.time_us[ops], kind="stable")]
        labels, first = np.unique(table.label[ops], return_index=True)
        works, phases = [self.step.works[label] for label in labels], list(Phase)
        places = [(work.row, work.recomputed, phases.index(work.phase)) for work in works]
        in_order = ops[first[sorted(range(len(places)), key=places.__getitem__)]]
        sends = sends[np.argsort(timeline.start_us[sends], kind="stable")]
        return [*in_order.tolist(), *sends.tolist()]

    def _name_of(self, op: int) -> tuple[str, Phase]:
        lane, label, stage = self.graph.ops.lane[op], self.graph.ops.label[op], self.graph.stage[op]
        if lane == Lane.SEND_FORWARD:
            return f"send_{stage}_to_{stage + 1}_micro_batch_{label}", Phase.FORWARD
        if lane == Lane.SEND_BACKWARD:
            return f"send_{stage}_to_{stage - 1}_micro_batch_{label}", Phase.INPUT_GRADIENT
        work = self.step.works[label]
        name = self.workload.layers[work.row].name
        return f"{name} (recomputed)" if work.recomputed else name, work.phase

    def _activity(self, timeline: Timeline) -> Activity:
        turns, ops = list(enumerate(self.step.turn.tolist())), np.flatnonzero(timeline.time_us)
        listed = [(i, ("forward", "backward")[t % 2], t // 2) for i, t in turns if t != NONE]
        return Activity(
            lambda: passes_of(self.step.program, timeline, listed),
            lambda: spans_of(self.graph, timeline, ops, self._title_of),
            len(ops),
        )

    def _title_of(self, op: int) -> str:
        return " ".join(self._name_of(op))


def fabric_for_workload(workload: Workload, **options: Unpack[FabricOptions]) -> Fabric:
    if workload.gpus is None:
        raise InputError(
            "the header has no all_gpus",
            "Add it, or give a fabric (--gpus or --topo)",
            workload.path,
        )
    return default_fabric(workload.gpus, options)


def _check_fit(workload: Workload, cluster: Cluster, gpus: int) -> Iterable[str]:
    fabric, asked = cluster.fabric, cluster.settings.job_gpus
    if asked not in (None, gpus):
        cause = f"all_gpus is {gpus}, but --job-gpus is {asked}"
        raise InputError(cause, "Drop that option", workload.path)
    if workload.gpus and gpus > fabric.gpus:
        raise InputError(
            f"all_gpus is {gpus}, but {fabric.path or 'the fabric'} has {fabric.gpus} GPUs",
            "Use a larger fabric or a smaller workload",
            workload.path,
        )
    yield from (notes := cluster.placed(gpus).notes)
    if gpus < fabric.gpus and not notes:
        yield (
            f"The workload has {counted(gpus, 'GPU')} and the fabric {fabric.gpus:,}: GPUs "
            f"0-{gpus - 1} were used, and the rest were idle."
        )


def _idle_network_notes(results: list[OpResult], fabric: Fabric) -> Iterable[str]:
    """Why a result does not depend on the network, and how to get one that does."""
    for group in ROW_GROUPS:
        ops = [op for op in results if op.group is group]
        if not ops or any(op.network_bytes for op in ops) or not any(op.bytes for op in ops):
            continue
        first, kind = ops[0], group.upper()
        more = f" and {counted(len(ops) - 1, 'more collective')}" if ops[1:] else ""
        rows = f"row {quoted(first.name)}{more}"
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

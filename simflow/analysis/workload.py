"""Turns a simulated SimAI workload into its result."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from simflow.analysis.bottlenecks import Explainer
from simflow.analysis.breakdown import breakdown_of, passes_of, spans_of
from simflow.analysis.congestion import packet_fields
from simflow.analysis.notes import simulation_notes
from simflow.analysis.traffic import hot_links, loads_of, traffic_of
from simflow.engine.backends.base import Timeline
from simflow.engine.simulate import Simulation
from simflow.errors import quoted
from simflow.graph.tasks import NONE
from simflow.names import Group, Phase
from simflow.results.collectives import OpResult, RunResult
from simflow.results.training import Activity
from simflow.topology.fabric import Fabric
from simflow.units import counted
from simflow.workload.pipeline import Lane
from simflow.workload.simai.graph import CompiledWorkload
from simflow.workload.simai.layers import ROW_GROUPS


def run_result(
    compiled: CompiledWorkload,
    simulation: Simulation,
    record_traffic: bool = False,
    timeline: Timeline | None = None,
) -> RunResult:
    """With `timeline`, the totals are its own, and the ops are still as simulated."""
    graph, cluster, simulated = compiled.graph, simulation.cluster, simulation.timeline
    timeline, named = timeline or simulated, partial(_named, compiled)
    ops = [*_ops(compiled, simulation)]
    sending = np.flatnonzero(graph.tasks.communication != NONE)
    spent, uses = breakdown_of(graph, timeline), np.full(len(graph), 1 / (simulated.total_us or 1))
    notes = [*compiled.notes, *simulation_notes(simulation, ops)]
    notes += _idle_network_notes(ops, cluster.fabric)
    return RunResult(
        gpus=compiled.layout.gpus,
        total_us=timeline.total_us,
        compute_us=spent.compute_us,
        exposed_us=spent.exposed_us,
        bubble_us=spent.bubble_us,
        stages=compiled.layout.pp,
        ops=ops,
        hot_links=hot_links(cluster, loads_of(simulation, uses)),
        traffic=traffic_of(simulation, map(named, sending.tolist())) if record_traffic else None,
        activity=_activity(compiled, timeline),
        warnings=notes,
        notes=notes,
        **packet_fields([simulation]),
    )


def _ops(compiled: CompiledWorkload, simulation: Simulation) -> Iterator[OpResult]:
    """A long workload repeats a few collectives. Those that took one time are explained once."""
    tasks, timeline = compiled.graph.tasks, simulation.timeline
    listed, explainer = _listed_tasks(compiled, timeline), Explainer(simulation.cluster)
    times_us = compiled.graph.wait_us(timeline), timeline.start_us, timeline.time_us
    columns = *times_us, tasks.communication, tasks.part, tasks.program
    explained: dict[tuple[float, ...], OpResult] = {}
    own = (column[listed].tolist() for column in columns)
    for task, wait_us, start_us, *kind in zip(listed, *own, strict=True):
        _, name, phase = _named(compiled, task)
        if (op := explained.get(key := tuple(kind))) is None:
            op = explained[key] = explainer.result(simulation, task, name, phase, wait_us)
        else:
            op = op.model_copy(
                update={"name": name, "phase": phase, "start_us": start_us, "wait_us": wait_us}
            )
        yield op


def _listed_tasks(compiled: CompiledWorkload, timeline: Timeline) -> list[int]:
    """Each row's collectives on their slowest stage, in the file's order; then all sends."""
    graph, phases = compiled.graph, list(Phase)
    tasks = np.flatnonzero(graph.tasks.communication != NONE)
    is_send = graph.lane[tasks] >= Lane.SEND_FORWARD
    sends, tasks = tasks[is_send], tasks[~is_send]
    tasks = tasks[np.argsort(-timeline.time_us[tasks], kind="stable")]
    labels, first = np.unique(graph.tasks.label[tasks], return_index=True)
    columns = (compiled.columns[label] for label in labels)
    places = [(each.row, each.recomputed, phases.index(each.phase)) for each in columns]
    in_order = tasks[first[sorted(range(len(places)), key=places.__getitem__)]]
    sends = sends[np.argsort(timeline.start_us[sends], kind="stable")]
    return [*in_order.tolist(), *sends.tolist()]


def _named(compiled: CompiledWorkload, task: int) -> tuple[int, str, Phase]:
    graph = compiled.graph
    lane, label, stage = int(graph.lane[task]), graph.tasks.label[task], graph.stage[task]
    if lane == Lane.SEND_FORWARD:
        return task, f"send_{stage}_to_{stage + 1}_micro_batch_{label}", Phase.FORWARD
    if lane == Lane.SEND_BACKWARD:
        return task, f"send_{stage}_to_{stage - 1}_micro_batch_{label}", Phase.INPUT_GRADIENT
    column = compiled.columns[label]
    name = compiled.workload.layers[column.row].name
    return task, f"{name} (recomputed)" if column.recomputed else name, column.phase


def _activity(compiled: CompiledWorkload, timeline: Timeline) -> Activity:
    graph, tasks = compiled.graph, np.flatnonzero(timeline.time_us)
    turns = enumerate(compiled.turn.tolist())
    listed = [(i, ("forward", "backward")[t % 2], t // 2) for i, t in turns if t != NONE]
    return Activity(
        lambda: passes_of(graph, timeline, listed),
        lambda: spans_of(graph, timeline, tasks, lambda task: " ".join(_named(compiled, task)[1:])),
        len(tasks),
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

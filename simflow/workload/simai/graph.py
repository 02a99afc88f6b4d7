"""How the rows of a SimAI workload become the task graph of one training step."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.simulate import simulate
from simflow.errors import InputError, located
from simflow.graph.tasks import NONE, check_task_count
from simflow.names import Collective, Group, Phase
from simflow.notes import Note, NoteKind
from simflow.topology.fabric import Fabric
from simflow.topology.generate import default_fabric
from simflow.topology.options import FabricOptions
from simflow.units import counted
from simflow.workload.crossing import crossing_notes, laid_out
from simflow.workload.groups import ACROSS_REPLICAS, ParallelLayout
from simflow.workload.pipeline import (
    Lane,
    Passes,
    PipelineGraph,
    TaskBlock,
    alternating,
    joined_blocks,
    pipeline_graph,
    task_block,
)
from simflow.workload.placement import Placed, place, slowest_pace
from simflow.workload.simai.layers import GroupCollective, Workload
from simflow_native.jit import Longs
from simflow_native.repeats import longest_repeat

MAX_DISTINCT_COLLECTIVES = 1 << 17


class RowColumn(NamedTuple):
    """One column group of one row, which each stage does once."""

    row: int
    phase: Phase
    recomputed: bool = False


@dataclass(frozen=True, eq=False)
class CompiledWorkload:
    workload: Workload
    layout: ParallelLayout
    graph: PipelineGraph
    columns: list[RowColumn]
    """By a task's label. A pipeline send's label is its micro-batch."""
    turn: Longs
    """Per pass: 2m for micro-batch m forward, 2m + 1 backward, and NONE outside the pipeline."""
    notes: list[str]


def compile_workload(
    workload: Workload, cluster: Cluster, placed: Placed | None = None
) -> CompiledWorkload:
    """Forward and input-gradient collectives block. Weight-gradient ones run in the background."""
    fabric = cluster.fabric
    _check_fit(workload, fabric, cluster.settings.job_gpus)
    placed = placed or place(cluster, workload.gpus)
    with located(workload.path):
        layout = ParallelLayout(len(placed.gpus), workload.tp, workload.ep, workload.pp)
        ranks, blocks = laid_out(layout, placed.gpus, cluster), _Blocks(workload)
        first, length = _micro_batch(workload) if workload.pp > 1 else (0, 0)
        if length:
            tables, passes, turn = _pipelined(workload, blocks, first, length)
        else:
            tables, turn = [blocks.both_ways(range(len(workload.layers)))], np.array([NONE])
            passes = Passes(np.array([0]), np.array([0]), turn)
        newest_first = cluster.simai is not None
        graph = pipeline_graph(tables, blocks.communications, passes, ranks, newest_first)
    pace = slowest_pace(
        cluster,
        ranks,
        bool((graph.runs_on(ACROSS_REPLICAS) & (graph.lane == Lane.FOREGROUND)).any()),
        lambda speed: simulate(graph.slowed(speed), cluster).timeline.total_us,
    )
    notes = [*fabric.warnings, *workload.warnings, *_placement_notes(placed, fabric), *pace.notes]
    notes += [*crossing_notes(ranks, cluster), *_pipeline_notes(workload, bool(length))]
    return CompiledWorkload(workload, layout, graph.slowed(pace.speed), blocks.columns, turn, notes)


def fabric_for_workload(workload: Workload, options: FabricOptions) -> Fabric:
    if workload.gpus is None:
        fix = "Add it, or give a fabric (--gpus or --topo)"
        raise InputError("the header has no all_gpus", fix, workload.path)
    return default_fabric(workload.gpus, options)


def _check_fit(workload: Workload, fabric: Fabric, job_gpus: int | None) -> None:
    if workload.gpus and job_gpus not in (None, workload.gpus):
        cause = f"all_gpus is {workload.gpus}, but --job-gpus is {job_gpus}"
        raise InputError(cause, "Drop that option", workload.path)
    if workload.gpus and workload.gpus > fabric.gpus:
        raise InputError(
            f"all_gpus is {workload.gpus}, but {fabric.path or 'the fabric'} has "
            f"{fabric.gpus} GPUs",
            "Use a larger fabric or a smaller workload",
            workload.path,
        )


def _placement_notes(placed: Placed, fabric: Fabric) -> list[str]:
    if placed.notes or (gpus := len(placed.gpus)) == fabric.gpus:
        return placed.notes
    text = (
        f"The workload has {counted(gpus, 'GPU')} and the fabric {fabric.gpus:,}: GPUs "
        f"0-{gpus - 1} were used, and the rest were idle."
    )
    return [Note(text, NoteKind.PLACEMENT)]


def _micro_batch(workload: Workload) -> tuple[int, int]:
    """Its first row and its length. Times are not compared: AICB's differ between repeats."""
    if workload.micro_batches <= 1:
        return 0, len(workload.layers)
    kinds: dict[object, int] = {}
    keys = (
        (layer.name, *(phase.communication for phase in layer.phases.values()))
        for layer in workload.layers
    )
    items = np.array([kinds.setdefault(key, len(kinds)) for key in keys], np.int64)
    return longest_repeat(items, workload.micro_batches)


def _pipelined(
    workload: Workload, blocks: "_Blocks", first: int, length: int
) -> tuple[list[TaskBlock], Passes, Longs]:
    """1F1B. Rows before the micro-batches go forward first and backward last. Rows after them,
    the loss and the optimizer, run once when the stage has done its micro-batches."""
    stages, batches = workload.pp, workload.micro_batches
    check_task_count(stages * 2 * batches)
    send = blocks.index_of(
        GroupCollective(Collective.SENDRECV, Group.PP, workload.pipeline_send_bytes)
    )
    tables = []
    for batch in range(batches):
        rows = range(first + batch * length, first + (batch + 1) * length)
        for tasks, lane in (
            (blocks.forward(rows), Lane.SEND_FORWARD),
            (blocks.backward(rows), Lane.SEND_BACKWARD),
        ):
            tables.append(joined_blocks([tasks, task_block(lane, communication=send, label=batch)]))
    after = blocks.both_ways(range(first + batches * length, len(workload.layers)))
    tables += [blocks.forward(range(first)), joined_blocks([after, blocks.backward(range(first))])]

    order = alternating(batches, stages - 1 - np.arange(stages))
    stage, per_stage = np.arange(stages)[:, None], 2 * batches + 2
    pass_of = stage * per_stage + 1 + np.argsort(order, axis=1)
    sender = stage + np.where(order % 2, 1, -1)
    sent_by = np.where((sender >= 0) & (sender < stages), pass_of[sender % stages, order], NONE)

    def framed(inner: Longs, ends: tuple[int, int] = (NONE, NONE)) -> Longs:
        return np.pad(inner, ((0, 0), (1, 1)), constant_values=((0, 0), ends)).ravel()

    block = framed(order, (2 * batches, 2 * batches + 1))
    return tables, Passes(stage.repeat(per_stage), block, framed(sent_by)), framed(order)


def _pipeline_notes(workload: Workload, is_pipelined: bool) -> Iterator[str]:
    if workload.pp > 1 and not is_pipelined:
        yield (
            f"pp is {workload.pp} and ga is {workload.micro_batches}, but no block of rows repeats "
            f"{workload.micro_batches} times, so there is no micro-batch to pipeline. All stages "
            "ran one pass together, with no sends and no bubble."
        )
    elif workload.micro_batches > 1 and not is_pipelined and not _micro_batch(workload)[1]:
        yield (
            f"ga is {workload.micro_batches}, but no block of rows repeats that many times. The "
            "rows ran as one pass; list them once for each micro-batch."
        )
    elif is_pipelined and not workload.pipeline_send_bytes:
        yield f"pp is {workload.pp} but pp_comm is 0 or missing, so pipeline sends take no time."


class _Blocks:
    """Makes the tasks of runs of rows."""

    def __init__(self, workload: Workload) -> None:
        self._layers = workload.layers
        self._checkpoints = sorted(workload.checkpoints)
        self._initiates = set(workload.checkpoint_initiates)
        self.columns: list[RowColumn] = []
        self.communications: dict[GroupCollective, int] = {}

    def index_of(self, communication: GroupCollective) -> int:
        index = self.communications.setdefault(communication, len(self.communications))
        if index == MAX_DISTINCT_COLLECTIVES:
            raise InputError(
                f"it has over {index:,} collectives that differ in kind, group or size, the limit",
                "Round the sizes, or split the workload",
            )
        return index

    def forward(self, rows: range) -> TaskBlock:
        return self._block(RowColumn(row, Phase.FORWARD) for row in rows)

    def backward(self, rows: range) -> TaskBlock:
        return self._block(self._backward(rows))

    def both_ways(self, rows: range) -> TaskBlock:
        return joined_blocks([self.forward(rows), self.backward(rows)])

    def _backward(self, rows: range) -> Iterator[RowColumn]:
        again = {
            row: range(max(self._checkpoints[kept - 1], rows.start), row)
            for row in rows
            if row in self._initiates and (kept := bisect_right(self._checkpoints, row))
        }
        check_task_count(len(self.columns) + sum(map(len, again.values())))
        for row in reversed(rows):
            yield from (
                RowColumn(each, Phase.FORWARD, recomputed=True) for each in again.get(row, ())
            )
            yield from (RowColumn(row, Phase.INPUT_GRADIENT), RowColumn(row, Phase.WEIGHT_GRADIENT))

    def _block(self, columns: Iterable[RowColumn]) -> TaskBlock:
        rows: list[tuple[float, ...]] = []
        for column in columns:
            layer, label = self._layers[column.row], len(self.columns)
            phase = layer.phases[column.phase]
            self.columns.append(column)
            if phase.compute_ns:
                rows.append((Lane.FOREGROUND, phase.compute_ns / 1e3, NONE, 0, label))
            if phase.communication:
                lane = Lane.GRADIENTS if column.phase is Phase.WEIGHT_GRADIENT else Lane.FOREGROUND
                index = self.index_of(phase.communication)
                rows.append((lane, 0, index, layer.update_ns / 1e3, label))
        return task_block(*np.array(rows).reshape(-1, 5).T)

"""Compiles one step of a training job into a task graph, and runs it.

Two things are folded. The replicas of a stage run one program. And a pass that meets no other
traffic is simulated once, in a *probe*, and is then one task of that length in the step.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from simflow.engine.backends.base import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import BACKENDS, Simulation, collective_time_us, simulate
from simflow.graph.tasks import NONE, check_task_count
from simflow.names import Engine
from simflow.notes import Note, NoteKind
from simflow.training.job import Job
from simflow.training.model.roofline import Constants, Roofline
from simflow.training.pipeline.chunks import Chunks
from simflow.training.pipeline.memory import Held, held_bytes, pass_bytes, retry_shares
from simflow.training.pipeline.passes import Blocks, PassKey
from simflow.training.pipeline.rows import Rows, RowWriter, blocks_of, joined_rows
from simflow.training.pipeline.schedules import (
    BACKWARD_KINDS,
    FORWARD_KINDS,
    Order,
    PassCosts,
    PassKind,
    fixed_order,
    split_passes,
    with_early_recompute,
    zero_bubble_order,
)
from simflow.workload.crossing import laid_out
from simflow.workload.pipeline import (
    Passes,
    PipelineGraph,
    pipeline_graph,
)
from simflow.workload.placement import Placed, PlacedLayout, place, slowest_pace
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Flags, Floats, Longs

_CLOSING_PASSES = 3
_LEAST_NOTED_SHARE = 0.02
_MOST_SPELLED_TASKS = 2_000_000


class StepGraph(NamedTuple):
    graph: PipelineGraph
    pass_of: Longs
    """Per entry of the order: its pass in the graph."""
    folded: Longs
    """Per entry: the pass of the probe that its one task stands for, or NONE."""


class Programs:
    def __init__(
        self,
        chunks: Chunks,
        ranks: PlacedLayout,
        alone_us: Callable[[GroupCollective], float],
        sample: Order,
    ) -> None:
        """`sample` has every kind of pass that the step will have."""
        self._chunks, self._job, self._ranks = chunks, chunks.job, ranks
        self.writer = RowWriter(self._job.layout, chunks.roofline, alone_us)
        self.blocks = Blocks(chunks, self.writer)
        self._tables: dict[Hashable, Rows] = {}
        self._task_count = 0
        keys = self._distinct(sample, np.zeros(len(sample.kind), np.bool_))[0]
        keys.sort(key=lambda key: self._job.stage_of(key.chunk))
        self.probed: Mapping[PassKey, int] = {key: index for index, key in enumerate(keys)}

    def probe(self) -> PipelineGraph:
        """Each stage runs each kind of its passes once, with no sends."""
        numbers: dict[Hashable, int] = {}
        tables: list[Rows] = []
        block = []
        for key in self.probed:
            if (alike := self._alike(key)) not in numbers:
                numbers[alike] = len(tables)
                tables.append(self._table(key))
            block.append(numbers[alike])
        stage = np.array([self._job.stage_of(key.chunk) for key in self.probed])
        passes = Passes(stage, np.array(block), np.full(len(stage), NONE))
        return pipeline_graph(blocks_of(tables), self.writer.communications, passes, self._ranks)

    def uses(self, order: Order) -> Longs:
        """How often the order has each pass of the probe."""
        keys, index = self._distinct(order, np.zeros(len(order.kind), np.bool_))
        return np.bincount(np.array([self.probed[key] for key in keys])[index])

    def step(
        self, order: Order, folded_us: Mapping[PassKey, float], speed: Floats | None = None
    ) -> StepGraph:
        """A pass with a time in `folded_us` becomes one task of that length. The other compute
        runs at its stage's `speed`."""
        job, stages, is_outer = self._job, self._job.parallel.pp, self._outer(order)
        keys, block = self._distinct(order, is_outer)
        tables = [self._pass_table(key, folded_us.get(key)) for key in keys]

        # A stage has an opening pass, those of the order, and its closing passes. A chunk's last
        # pass is followed by the time that its reductions take from the stage's later passes.
        has_later = np.diff(order.stage, append=stages) == 0
        is_trailed = is_outer & (order.kind != PassKind.FORWARD) & has_later
        added = order.stage * (1 + _CLOSING_PASSES) + 1 + np.cumsum(is_trailed) - is_trailed
        pass_of = np.arange(len(block)) + added
        count = pass_of[-1] + 1 + _CLOSING_PASSES
        start = pass_of[np.searchsorted(order.stage, np.arange(stages))] - 1
        reduce = np.r_[start[1:], count] - _CLOSING_PASSES
        tie, update = reduce + 1, reduce + 2
        stage = np.arange(stages).repeat(np.diff(start, append=count))
        passes = Passes(stage, np.empty(count, np.int64), np.full(count, NONE))
        passes.block[pass_of] = block
        passes.receives_from[pass_of] = senders = self._senders(order, pass_of)
        if len(pairs := np.flatnonzero(order.kind == PassKind.PAIR)):
            passes = passes._replace(also_from=(also_from := np.full(count, NONE)))
            also_from[pass_of[pairs]] = senders[pairs + 1]

        others = np.r_[np.c_[start, reduce, tie, update].ravel(), pass_of[is_trailed] + 1]
        passes.block[others] = len(tables) + np.arange(len(others))
        tables += [table for own in range(stages) for table in self._outer_tables(own)]
        trailing = map(self.blocks.data.trailing, order.chunk[is_trailed].tolist())
        tables += [self.writer.slowed(each) for each in trailing]
        if not job.pipeline.schedule.is_zero_bubble:
            # No stage can update its weights until the norm of all gradients is known.
            passes.receives_from[tie[:-1]] = tie[1:]
            passes.receives_from[update[1:]] = tie[0]
        graph = pipeline_graph(
            blocks_of(tables),
            self.writer.communications,
            passes,
            self._ranks,
            sends_block=not job.pipeline.p2p_overlap,
        )
        folded = np.array([self.probed[key] if key in folded_us else NONE for key in keys])
        graph = graph.slowed(speed, graph.first_task[pass_of[folded[block] != NONE]] + 1)
        return StepGraph(graph, pass_of, folded[block])

    def _distinct(self, order: Order, is_outer: Flags) -> tuple[list[PassKey], Longs]:
        """The keys of the order's passes, and each entry's index among them."""
        count, slices = len(self._job.chunks), self._job.pipeline.sp_splits
        partner = np.where(order.kind == PassKind.PAIR, np.roll(order.chunk, -1), 0)
        shape = (count, len(PassKind), slices, 2, count)
        code = np.ravel_multi_index(
            (order.chunk, order.kind, order.slice, is_outer, partner), shape
        )
        distinct, index = np.unique(code, return_inverse=True)
        columns = zip(*(each.tolist() for each in np.unravel_index(distinct, shape)), strict=True)
        return [PassKey(c, PassKind(k), s, bool(o), p) for c, k, s, o, p in columns], index

    def _alike(self, key: PassKey) -> Hashable:
        """Equal for passes with the same tasks."""
        if key.is_outer:
            return key
        contents = self._chunks.contents
        partner = key.kind is PassKind.PAIR and (contents[key.partner], key.partner > 0)
        return contents[key.chunk], key.chunk > 0, key.kind, key.slice, partner

    def _table(self, key: PassKey) -> Rows:
        if (alike := self._alike(key)) not in self._tables:
            parts = list(self.blocks.rows(key))
            self._task_count += sum(map(len, parts))
            check_task_count(self._task_count)
            self._tables[alike] = joined_rows(parts)
        return self._tables[alike]

    def _pass_table(self, key: PassKey, folded_us: float | None) -> Rows:
        work = (
            self._table(key)
            if folded_us is None
            else np.array([[0, folded_us, NONE, 0, NONE, 0, 0]])
        )
        return np.concatenate([work, *self.blocks.send_rows(key)])

    def _outer_tables(self, stage: int) -> list[Rows]:
        data, rows = self.blocks.data, self.blocks.data_rows
        tied = data.tie_embeddings() if stage == 0 else []
        parts = rows(data.start(stage)), rows([*data.reduce(stage)]), rows(tied)
        return [*parts, rows([*data.update(stage)], "optimizer")]

    def _outer(self, order: Order) -> Flags:
        is_outer, data = np.zeros(len(order.kind), np.bool_), self.blocks.data
        if data.overlaps_first_pass:
            passes = np.flatnonzero(order.kind == PassKind.FORWARD)
            is_outer[passes[np.unique(order.chunk[passes], return_index=True)[1]]] = True
        if data.overlaps_last_pass:
            ending = np.isin(order.kind, (PassKind.BACKWARD, PassKind.WEIGHT_GRADIENT))
            passes = np.flatnonzero(ending)[::-1]
            is_outer[passes[np.unique(order.chunk[passes], return_index=True)[1]]] = True
        return is_outer

    def _senders(self, order: Order, pass_of: Longs) -> Longs:
        job, backward = self._job, np.isin(order.kind, BACKWARD_KINDS)
        sends = backward | np.isin(order.kind, FORWARD_KINDS)
        item = order.micro_batch * job.pipeline.sp_splits + order.slice
        # The spare chunk at the end stands before the first one too.
        made_by = np.full((2, len(job.chunks) + 1, item.max() + 1), NONE)
        direction = backward.astype(np.int64)
        made_by[direction[sends], order.chunk[sends], item[sends]] = pass_of[sends]
        return np.where(sends, made_by[direction, order.chunk + 2 * direction - 1, item], NONE)


class Folding(Enum):
    """Which passes may become one task."""

    ANY = auto()
    INSIDE_DOMAINS = auto()
    """Only those that stay off the network, so that other jobs can meet the rest."""
    NO_PASS = auto()


@dataclass(frozen=True, eq=False)
class TrainingStep:
    """A step that has been simulated."""

    chunks: Chunks
    placed: Placed
    ranks: PlacedLayout
    programs: Programs
    order: Order
    probe: PipelineGraph
    probed: Simulation
    graph: PipelineGraph
    simulation: Simulation
    pass_of: Longs
    folded: Longs
    """These two are those of `StepGraph`."""
    held: Held
    notes: list[str]

    @property
    def job(self) -> Job:
        return self.chunks.job

    @property
    def cluster(self) -> Cluster:
        return self.simulation.cluster

    @cached_property
    def time_us(self) -> float:
        return self.length_us(self.simulation.timeline)

    def length_us(self, timeline: Timeline) -> float:
        """With zero bubble no stage waits for the others at the end, so steps interlock: a stage's
        first wait for the one before it is filled by the end of the last step."""
        if not self.job.pipeline.schedule.is_zero_bubble:
            return timeline.total_us
        first_pass = self.pass_of[np.searchsorted(self.order.stage, range(self.graph.stages))]
        opens, begins = self.graph.first_task[[first_pass - 1, first_pass]]
        opened_us = np.maximum.reduceat(timeline.end_us, np.c_[opens, begins].ravel())[::2]
        filled_us = (timeline.start_us[begins] - opened_us).clip(0)
        return float((np.maximum.reduceat(timeline.end_us, opens) - filled_us).max())

    @cached_property
    def uses_of_probe(self) -> Floats:
        """Per task of the probe: how often a folded pass stands for it."""
        uses = np.bincount(self.folded + 1, minlength=len(self.programs.probed) + 1)[1:]
        return uses.repeat(np.diff(self.probe.first_task)).astype(np.float64)


def chunks_on(
    cluster: Cluster, job: Job, constants: Constants, like: Chunks | None = None
) -> Chunks:
    gpu = cluster.fabric.gpu_type
    speed = cluster.profile.gpu[gpu.architecture].compute_efficiency
    gpus_per_domain = int(np.bincount(cluster.router.domain).max())
    return Chunks(job, Roofline(gpu, job, constants, speed), gpus_per_domain, like)


def simulate_step(
    job: Job,
    cluster: Cluster,
    constants: Constants,
    placed: Placed | None = None,
    folding: Folding = Folding.ANY,
) -> TrainingStep:
    chunks, placed = chunks_on(cluster, job, constants), placed or place(cluster, job.layout.gpus)
    ranks = laid_out(job.layout, placed.gpus, cluster)

    @cache
    def alone_us(sent: GroupCollective) -> float:
        return estimated_us(sent, ranks, cluster)

    is_fixed = not job.pipeline.schedule.is_zero_bubble
    order = with_early_recompute(
        job,
        fixed_order(job, job.batch.micro_batches) if is_fixed else split_passes(job.parallel.pp, 1),
    )
    programs = Programs(chunks, ranks, alone_us, order)
    probe = programs.probe()
    at_full_speed = simulate(probe, cluster)
    if not is_fixed:  # All replicas keep this order, however slow a GPU is.
        times_us = _pass_us(programs, probe, at_full_speed)
        order = with_early_recompute(job, _zero_bubble_order(chunks, programs, times_us, alone_us))
    foldable, notes = _foldable(probe, at_full_speed, programs.uses(order), folding)
    held = held_bytes(chunks, order)
    retries = retry_shares(chunks, held, constants)
    if (share := retries.max()) >= _LEAST_NOTED_SHARE:
        notes.append(
            f"Memory is nearly full, so compute takes {share:.0%} longer for the allocator's "
            "retries. That is an average: most such runs lose nothing, and some a quarter."
        )

    def at_speed(speed: Floats | None) -> TrainingStep:
        """With each stage's compute at its `speed`."""
        if retries.any():
            speed = (1 if speed is None else speed) / (1 + retries)
        slowed = probe.slowed(speed)
        probed = at_full_speed if speed is None else simulate(slowed, cluster)
        times_us = _pass_us(programs, probe, probed)
        folded_us = dict(compress(times_us.items(), foldable))
        graph, pass_of, folded = programs.step(order, folded_us, speed)
        simulation = simulate(graph, cluster)
        return TrainingStep(
            chunks,
            placed,
            ranks,
            programs,
            order,
            slowed,
            probed,
            graph,
            simulation,
            pass_of,
            folded,
            held,
            [],
        )

    in_lockstep = job.data.gathers_layers
    pace = slowest_pace(cluster, ranks, in_lockstep, lambda at: at_speed(at).time_us)
    return replace(at_speed(pace.speed), notes=[*placed.notes, *pace.notes, *notes])


def estimated_us(sent: GroupCollective, ranks: PlacedLayout, cluster: Cluster) -> float:
    """On the slowest stage, if nothing else runs. It shapes the graph (the compute lost to an
    overlap, a zero-bubble order), so it is from streams, and every backend gets the same graph."""
    communication = ranks.communication(sent, ranks.layout.pp)
    return float(collective_time_us(communication, cluster, BACKENDS[Engine.STREAMS]).max())


def _pass_us(programs: Programs, probe: PipelineGraph, run: Simulation) -> dict[PassKey, float]:
    return dict(zip(programs.probed, probe.pass_times_us(run.timeline)[1].tolist(), strict=True))


def _foldable(
    probe: PipelineGraph, probed: Simulation, uses: Longs, folding: Folding
) -> tuple[Flags, list[str]]:
    """Per pass of the probe. On the network a pass meets sends and other stages, so a pipeline
    with such passes is spelled out, unless it is too long for that."""
    communicators = (probed.libraries[each.members].communicator for each in probe.communications)
    is_remote = probe.per_task([each.spans_domains for each in communicators], False)
    has_remote = np.logical_or.reduceat(is_remote, probe.first_task[:-1])
    meets, count = probe.stages > 1 and has_remote.any(), int(np.diff(probe.first_task) @ uses)
    if folding is Folding.NO_PASS or (meets and count <= _MOST_SPELLED_TASKS):
        return np.zeros_like(has_remote), []
    if folding is Folding.INSIDE_DOMAINS:
        return ~has_remote, []
    text = (
        f"Spelled out, this step has {count:,} tasks, over the limit of {_MOST_SPELLED_TASKS:,}. "
        "So each kind of pass was timed once, and its collectives do not compete with the "
        "pipeline's sends or with other stages' later passes. The step may take a little longer."
    )
    return np.ones_like(has_remote), [Note(text, NoteKind.APPROXIMATION)] if meets else []


def _zero_bubble_order(
    chunks: Chunks,
    programs: Programs,
    times_us: Mapping[PassKey, float],
    alone_us: Callable[[GroupCollective], float],
) -> Order:
    job, stages = chunks.job, chunks.job.parallel.pp
    kinds = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)
    pass_us = [[times_us[PassKey(s, k, 0)] for k in kinds] for s in range(stages)]
    for stage, own_us in enumerate(pass_us):
        own_us[1] += times_us.get(PassKey(stage, PassKind.RECOMPUTE, 0), 0.0)
    sent = programs.blocks.sent(PassKey(0, PassKind.FORWARD, 0))
    stored, deferred = pass_bytes(chunks, chunks.contents[stages // 2], 0)
    send_us = alone_us(sent.communication) if sent else 0.0
    costs = PassCosts(pass_us, send_us, min(deferred / (stored or 1), 1.0))
    most_stored = job.pipeline.schedule.most_stored(stages)
    return zero_bubble_order(costs, job.batch.micro_batches, most_stored)

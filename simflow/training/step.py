"""Compiles one step of a training job into a task graph, and runs it.

Two things are folded. The replicas of a stage run one program. And a pass that meets no other
traffic is simulated once, in a *probe*, and is then one task of that length in the step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property
from itertools import compress

import numpy as np

from simflow.engine.backends.base import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import BACKENDS, Simulation, collective_time_us, simulate
from simflow.graph.tasks import NONE
from simflow.names import Engine
from simflow.notes import Note, NoteKind
from simflow.training.job import Job
from simflow.training.model.roofline import Constants, Roofline
from simflow.training.pipeline.chunks import Chunks
from simflow.training.pipeline.memory import pass_bytes
from simflow.training.pipeline.passes import PassKey
from simflow.training.pipeline.programs import Programs
from simflow.training.pipeline.schedules import (
    Order,
    PassCosts,
    PassKind,
    fixed_order,
    with_early_recompute,
    zero_bubble_order,
)
from simflow.workload.pipeline import PipelineGraph
from simflow.workload.placement import Placed, PlacedLayout, place
from simflow.workload.simai.layers import GroupCollective
from simflow.workload.stragglers import slowest_pace
from simflow_native.jit import Flags, Floats, Longs

_MOST_SPELLED_TASKS = 2_000_000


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
    ranks = PlacedLayout(job.layout, placed.gpus)

    @cache
    def alone_us(sent: GroupCollective) -> float:
        return estimated_us(sent, ranks, cluster)

    programs = Programs(chunks, ranks, alone_us)
    probe = programs.probe()
    at_full_speed = simulate(probe, cluster)
    # All replicas keep this order, however slow a GPU is.
    order = _order(chunks, programs, _pass_us(programs, probe, at_full_speed), alone_us)
    foldable, notes = _foldable(job, probe, at_full_speed, folding)

    def at_speed(speed: Floats | None) -> TrainingStep:
        """With each stage's compute at its `speed`."""
        probed = at_full_speed if speed is None else simulate(probe.slowed(speed), cluster)
        times_us = _pass_us(programs, probe, probed)
        graph, pass_of, folded = programs.step(order, dict(compress(times_us.items(), foldable)))
        graph = graph.slowed(speed, graph.first_task[pass_of[folded != NONE]] + 1)
        simulation = simulate(graph, cluster)
        return TrainingStep(
            chunks, ranks, programs, order, probe, probed, graph, simulation, pass_of, folded, []
        )

    in_lockstep = job.data.gathers_layers
    pace = slowest_pace(cluster.gpu_speed, ranks, in_lockstep, lambda at: at_speed(at).time_us)
    return replace(at_speed(pace.speed), notes=[*placed.notes, *pace.notes, *notes])


def estimated_us(sent: GroupCollective, ranks: PlacedLayout, cluster: Cluster) -> float:
    """On the slowest stage, if nothing else runs. It shapes the graph (the compute lost to an
    overlap, a zero-bubble order), so it is from streams, and every backend gets the same graph."""
    communication = ranks.communication(sent, ranks.layout.pp)
    return float(collective_time_us(communication, cluster, BACKENDS[Engine.STREAMS]).max())


def _pass_us(programs: Programs, probe: PipelineGraph, run: Simulation) -> dict[PassKey, float]:
    return dict(zip(programs.probed, probe.pass_times_us(run.timeline)[1].tolist(), strict=True))


def _foldable(
    job: Job, probe: PipelineGraph, probed: Simulation, folding: Folding
) -> tuple[Flags, list[str]]:
    """Per pass of the probe. On the network a pass meets sends and other stages, so a pipeline
    with such passes is spelled out, unless it is too long for that."""
    communicators = (probed.libraries[each.members].communicator for each in probe.communications)
    is_remote = probe.per_task([each.spans_domains for each in communicators], False)
    has_remote = np.logical_or.reduceat(is_remote, probe.first_task[:-1])
    meets, count = probe.stages > 1 and has_remote.any(), len(probe) * job.batch.micro_batches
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


def _order(
    chunks: Chunks,
    programs: Programs,
    times_us: Mapping[PassKey, float],
    alone_us: Callable[[GroupCollective], float],
) -> Order:
    job, stages = chunks.job, chunks.job.parallel.pp
    if job.pipeline.schedule.is_zero_bubble:
        kinds = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)
        pass_us = [[times_us[PassKey(s, k, 0)] for k in kinds] for s in range(stages)]
        for stage, own_us in enumerate(pass_us):
            own_us[1] += times_us.get(PassKey(stage, PassKind.RECOMPUTE, 0), 0.0)
        sent = programs.blocks.sent(PassKey(0, PassKind.FORWARD, 0))
        stored, deferred = pass_bytes(chunks, chunks.contents[stages // 2], 0)
        send_us = alone_us(sent.communication) if sent else 0.0
        costs = PassCosts(pass_us, send_us, min(deferred / (stored or 1), 1.0))
        most_stored = job.pipeline.schedule.most_stored(stages)
        order = zero_bubble_order(costs, job.batch.micro_batches, most_stored)
    else:
        order = fixed_order(job.pipeline, stages, job.batch.micro_batches)
    return with_early_recompute(order) if job.pipeline.recompute_early else order

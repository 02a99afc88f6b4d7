"""Runs one step of a training job on a cluster.

Two things are folded. The replicas of a stage run one program. And a pass that meets no other
traffic is simulated once, in a *probe*, and is then one op of that length in the step.
"""

from functools import cache, cached_property

import numpy as np

from simflow.analysis.activity import pass_times_us
from simflow.collectives.library import Library
from simflow.engine.backends.streams import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import Simulation
from simflow.engine.transfer import Transfer
from simflow.names import Group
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
from simflow.workload.graph import NONE, OpGraph, parts_of, unfolded
from simflow.workload.simai.layers import GroupCollective
from simflow.workload.stragglers import gpu_speeds, gpus_by_replica, slowed, slowest_pace
from simflow_native.jit import Floats

_MOST_SPELLED_OPS = 2_000_000


def chunks_on(
    cluster: Cluster, job: Job, constants: Constants, like: Chunks | None = None
) -> Chunks:
    gpu = cluster.fabric.gpu_type
    speed = cluster.profile.gpu[gpu.architecture].compute_efficiency
    gpus_per_domain = int(np.bincount(cluster.router.domain).max())
    return Chunks(job, Roofline(gpu, job, constants, speed), gpus_per_domain, like)


class TrainingStep:
    """Making one runs it. Without `folds`, each replica runs every op of every pass. Without
    `hides_network`, no pass that uses the network is folded, so that other jobs can meet it."""

    def __init__(
        self,
        cluster: Cluster,
        job: Job,
        constants: Constants,
        folds: bool = True,
        hides_network: bool = True,
    ) -> None:
        self.cluster, self.job, self.chunks = cluster, job, chunks_on(cluster, job, constants)
        self.transfer_of = cache(self._transfer_of)
        self.programs = Programs(self.chunks, self.alone_us)
        self.probe = self.programs.probe()
        self._folds, self._hides_network = folds, hides_network
        self._placed = cluster.placed(job.layout.gpus).gpus
        self._probe(None)
        self.order = self._order()  # All replicas keep it, however slow a GPU is.
        in_lockstep = job.data.gathers_layers
        self.pace = slowest_pace(cluster.fabric, job.layout, self._placed, in_lockstep, self._run)
        self._run(self.pace.speed)

    def _probe(self, speed: Floats | None) -> None:
        self.probed = self._simulated(slowed(self.probe.graph, speed))
        _, pass_us = pass_times_us(self.probe, self.probed.timeline)
        self._pass_us: dict[PassKey, float] = dict(
            zip(self.programs.probed, pass_us.tolist(), strict=True)
        )

    def _run(self, speed: Floats | None) -> float:
        """With each stage's compute at its `speed`. Returns the step's time."""
        if speed is not None:
            self._probe(speed)
        self.step = self.programs.step(self.order, self._folded_us())
        program, pass_of, folded = self.step
        if self._folds:
            self.graph = slowed(program.graph, speed, program.first_op[pass_of[folded != NONE]] + 1)
        else:
            gpus = gpus_by_replica(self.job.layout, self._placed)
            if (speed := gpu_speeds(self.cluster.fabric)) is not None:
                speed = speed[gpus].min(axis=2).ravel()
            self.graph = slowed(unfolded(program.graph, gpus.shape[1])[0], speed)
        self.simulation = self._simulated(self.graph)
        self.time_us = self.length_us(self.simulation.timeline)
        return self.time_us

    def _folded_us(self) -> dict[PassKey, float]:
        if not self._folds or not self._can_fold():
            return {}
        if self._hides_network:
            return self._pass_us
        graph = self.probe.graph
        spans = [
            self.library_of(each.group).communicator.spans_domains for each in graph.communications
        ]
        is_remote = np.array([*spans, False])[graph.ops.communication]
        has_remote = np.logical_or.reduceat(is_remote, self.probe.first_op[:-1])
        passes = zip(self._pass_us.items(), has_remote, strict=True)
        return dict(each for each, is_spelled in passes if not is_spelled)

    def _simulated(self, graph: OpGraph) -> Simulation:
        return Simulation(self.cluster, graph, self.cluster.libraries(self.job.layout, graph))

    def library_of(self, group: Group) -> Library:
        return self.cluster.library_for(self.job.layout, group, parts_of(group, self.job.layout.pp))

    def _transfer_of(self, sent: GroupCollective) -> Transfer:
        library = self.library_of(sent.group)
        schedule = library.schedule(sent.collective, sent.size_bytes, self.cluster.profile)
        assert schedule is not None
        return self.cluster.kept_transfer(library, schedule)

    def alone_us(self, sent: GroupCollective) -> float:
        transfer = self.transfer_of(sent)
        return float((transfer.lead_us + transfer.alone_us).max())

    def _order(self) -> Order:
        job, stages = self.job, self.job.parallel.pp
        if job.pipeline.schedule.is_zero_bubble:
            kinds = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)
            pass_us = [[self._pass_us[PassKey(s, k, 0)] for k in kinds] for s in range(stages)]
            for stage, own_us in enumerate(pass_us):
                own_us[1] += self._pass_us.get(PassKey(stage, PassKind.RECOMPUTE, 0), 0.0)
            sent = self.programs.blocks.sent(PassKey(0, PassKind.FORWARD, 0))
            stored, deferred = pass_bytes(self.chunks, self.chunks.contents[stages // 2], 0)
            send_us = self.alone_us(sent.communication) if sent else 0.0
            costs = PassCosts(pass_us, send_us, min(deferred / (stored or 1), 1.0))
            most_stored = job.pipeline.schedule.most_stored(stages)
            order = zero_bubble_order(costs, job.batch.micro_batches, most_stored)
        else:
            order = fixed_order(job.pipeline, stages, job.batch.micro_batches)
        return with_early_recompute(order) if job.pipeline.recompute_early else order

    def _can_fold(self) -> bool:
        """On the network, a pass meets sends and other stages, so there it is spelled out."""
        graph = self.probe.graph
        if graph.stages == 1 or len(graph.stage) * self.job.batch.micro_batches > _MOST_SPELLED_OPS:
            return True
        groups = {each.group for each in graph.communications}
        return not any(self.library_of(group).communicator.spans_domains for group in groups)

    def length_us(self, timeline: Timeline) -> float:
        """With zero bubble no stage waits for the others at the end, so steps interlock: a stage's
        first wait for the one before it is filled by the end of the last step."""
        if not self.job.pipeline.schedule.is_zero_bubble:
            return float(timeline.end_us.max())
        first_op, stages = self.step.program.first_op, np.arange(self.job.parallel.pp)
        first_pass = self.step.pass_of[np.searchsorted(self.order.stage, stages)]
        opening_ops = (first_op[first_pass] - first_op[first_pass - 1]).repeat(self.graph.copies)
        opens = np.flatnonzero(np.diff(self.graph.stage, prepend=-1))
        begins = opens + opening_ops
        opened_us = np.maximum.reduceat(timeline.end_us, np.c_[opens, begins].ravel())[::2]
        filled_us = (timeline.start_us[begins] - opened_us).clip(0)
        return float((np.maximum.reduceat(timeline.end_us, opens) - filled_us).max())

    @cached_property
    def uses_of_probe(self) -> Floats:
        """Per op of the probe: how often a folded pass stands for it."""
        uses = np.bincount(self.step.folded + 1, minlength=len(self._pass_us) + 1)[1:]
        return uses.repeat(np.diff(self.probe.first_op)).astype(np.float64)

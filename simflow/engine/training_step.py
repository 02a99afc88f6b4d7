"""Runs one step of a training job on a cluster.

Two things are folded. The replicas of a stage run one program. And a pass that meets no other
traffic is simulated once, in a *probe*, and is then one op of that length in the step.
"""

from functools import cache, cached_property
from math import lcm

import numpy as np

from simflow.collectives.library import Library
from simflow.engine.activity import pass_times_us
from simflow.engine.breakdown import breakdown_of, exposed_per_op
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import Simulation
from simflow.engine.transfer import Transfer
from simflow.names import Group
from simflow.training.blocks import PassKey
from simflow.training.chunks import Chunks
from simflow.training.constants import Constants
from simflow.training.job import Job
from simflow.training.memory import pass_bytes
from simflow.training.names import Schedule
from simflow.training.program import Programs
from simflow.training.roofline import Roofline
from simflow.training.schedules import Order, PassKind, fixed_order, with_early_recompute
from simflow.training.zero_bubble import Costs, zero_bubble_order
from simflow.workload.graph import NONE, Lane, OpGraph, parts_of, unfolded
from simflow.workload.trace import Communication
from simflow_native.jit import Floats

_MOST_SPELLED_OPS = 2_000_000
_CHARGED_TO = {
    Group.TP: "tp",
    Group.EXPERT_TP: "tp",
    Group.CP: "cp",
    Group.CP_HEADS: "cp",
    Group.EP: "ep",
    Group.TP_EP: "ep",
    Group.PP: "pp",
    Group.DP: "dp",
    Group.DP_EP: "dp",
    Group.EMBEDDING: "dp",
}


def chunks_on(cluster: Cluster, job: Job, constants: Constants) -> Chunks:
    gpu = cluster.fabric.gpu_type
    speed = cluster.profile.gpu[gpu.architecture].compute_efficiency
    gpus_per_domain = int(np.bincount(cluster.router.domain).max())
    return Chunks(job, Roofline(gpu, job, constants, speed), gpus_per_domain)


class TrainingStep:
    """Making one runs it. Without `folds`, each replica runs every op of every pass."""

    def __init__(
        self, cluster: Cluster, job: Job, constants: Constants, folds: bool = True
    ) -> None:
        self.cluster, self.job, self.chunks = cluster, job, chunks_on(cluster, job, constants)
        self.transfer_of = cache(self._transfer_of)
        self.programs = Programs(self.chunks, self.alone_us)
        self.probe = self.programs.probe()
        self.probed = self._simulated(self.probe.graph)
        _, pass_us = pass_times_us(self.probe, self.probed.timeline)
        self._pass_us: dict[PassKey, float] = dict(
            zip(self.programs.probed, pass_us.tolist(), strict=True)
        )
        self.order = self._order()
        self.step = self.programs.step(
            self.order, self._pass_us if folds and self._can_fold() else {}
        )
        self.graph = self.step.program.graph
        if not folds:
            self.graph, _ = unfolded(self.graph, _replica_sets(job))
        self.simulation = self._simulated(self.graph)

    def _simulated(self, graph: OpGraph) -> Simulation:
        return Simulation(self.cluster, graph, self.cluster.libraries(self.job.layout, graph))

    def library_of(self, group: Group) -> Library:
        return self.cluster.library_for(self.job.layout, group, parts_of(group, self.job.layout.pp))

    def _transfer_of(self, sent: Communication) -> Transfer:
        library = self.library_of(sent.group)
        schedule = library.schedule(sent.collective, sent.size_bytes, self.cluster.profile)
        assert schedule is not None
        return self.cluster.kept_transfer(library, schedule)

    def alone_us(self, sent: Communication) -> float:
        transfer = self.transfer_of(sent)
        return float((transfer.lead_us + transfer.alone_us).max())

    def _order(self) -> Order:
        job, stages = self.job, self.job.parallel.pp
        if job.pipeline.schedule.is_zero_bubble:
            kinds = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)
            pass_us = [[self._pass_us[PassKey(s, k, 0)] for k in kinds] for s in range(stages)]
            sent = self.programs.blocks.sent(PassKey(0, PassKind.FORWARD, 0))
            stored, deferred = pass_bytes(self.chunks, self.chunks.contents[stages // 2], 0)
            send_us = self.alone_us(sent.communication) if sent else 0.0
            costs = Costs(pass_us, send_us, min(deferred / (stored or 1), 1.0))
            most_stored = stages * (2 if job.pipeline.schedule is Schedule.ZB_2P else 1)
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

    @cached_property
    def time_us(self) -> float:
        """With zero bubble no stage waits for the others at the end, so steps interlock."""
        timeline = self.simulation.timeline
        if not self.job.pipeline.schedule.is_zero_bubble:
            return self.simulation.total_us
        stage, first_op = self.graph.stage, self.step.program.first_op
        first_pass = self.step.pass_of[
            np.searchsorted(self.order.stage, np.arange(self.job.parallel.pp))
        ]
        offset = first_op[first_pass] - first_op[first_pass - 1]
        starts = np.flatnonzero(np.diff(stage, prepend=-1))
        begins_us = timeline.start_us[starts + offset.repeat(self.graph.copies)]
        return float((np.maximum.reduceat(timeline.end_us, starts) - begins_us).max())

    @cached_property
    def uses_of_probe(self) -> Floats:
        """Per op of the probe: how often a folded pass stands for it."""
        uses = np.bincount(self.step.folded + 1, minlength=len(self._pass_us) + 1)[1:]
        return uses.repeat(np.diff(self.probe.first_op)).astype(np.float64)

    @cached_property
    def busiest_stage(self) -> int:
        in_front = self.simulation.timeline.time_us * (self.graph.ops.lane == Lane.FOREGROUND)
        return int(np.bincount(self.graph.stage, in_front).argmax())

    def breakdown_us(self) -> dict[str, float]:
        spent = breakdown_of(
            self.graph, self.simulation.timeline, self.busiest_stage, ends_together=True
        )
        parts = dict.fromkeys(["compute", "bubble", *_CHARGED_TO.values()], 0.0)
        for group, time_us in spent.exposed_us.items():
            parts[_CHARGED_TO[group]] += time_us
        graph, stage = self.probe.graph, self.busiest_stage // self.graph.copies
        held_us = exposed_per_op(graph, self.probed.timeline, stage) * self.uses_of_probe
        inside_us = np.bincount(
            graph.ops.communication - NONE, held_us, len(graph.communications) + 1
        )
        for each, time_us in zip(graph.communications, inside_us[1:].tolist(), strict=True):
            parts[_CHARGED_TO[each.group]] += time_us
        parts["compute"] = spent.compute_us - float(inside_us[1:].sum())
        parts["pp"] = max(min(parts["pp"], self.time_us - sum(parts.values()) + parts["pp"]), 0.0)
        idle_us = self.time_us - sum(parts.values())
        return parts | {"bubble": idle_us if idle_us > 1e-9 * self.time_us else 0.0}


def _replica_sets(job: Job) -> int:
    """How many sets of a stage's ranks meet only for DP's collectives."""
    parallel = job.parallel
    together = lcm(parallel.tp * parallel.cp, parallel.expert_tp * parallel.ep)
    return job.layout.gpus // parallel.pp // together

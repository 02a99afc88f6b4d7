"""Training jobs that are small enough to work out by hand."""

from collections import Counter
from dataclasses import replace

import numpy as np

import simflow
from simflow.analysis.training import train_result
from simflow.engine.backends.base import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import simulate
from simflow.graph.joining import union
from simflow.graph.tasks import TaskGraph
from simflow.training.setup import training_setup
from simflow.training.step import Folding, chunks_on
from simflow.workload.groups import ACROSS_REPLICAS
from simflow.workload.placement import gpus_by_replica

LAYERS, HIDDEN, HEADS, SEQ, VOCAB = 8, 1024, 16, 2048, 32768
SMALL = {"layers": LAYERS, "hidden": HIDDEN, "heads": HEADS, "seq": SEQ, "vocab": VOCAB}
SMALL |= {"gpu_type": "H100"}


def trained(**options):
    return simflow.train(**SMALL | options)


def predicted(setup):
    return train_result(setup, setup.simulate())


def step_of(settings=None, folding=Folding.ANY, **options):
    return training_setup(None, settings, SMALL | options).simulate(folding=folding)


def unfolded_time_us(settings=None, **options):
    """The reference for folding: every replica of every stage runs every task of every pass, at
    its own GPUs' speed, and the replicas meet only in their common collectives."""
    step = step_of(None, Folding.NO_PASS, **options)
    cluster = Cluster(step.cluster.fabric, settings or simflow.Settings())
    gpus = gpus_by_replica(step.job.layout, step.ranks.gpus)
    copies, graph = gpus.shape[1], step.graph
    speed = (np.ones(gpus.size) if cluster.gpu_speed is None else cluster.gpu_speed)[gpus].min(
        axis=2
    )
    whole = union([graph.slowed(speed[:, copy]) for copy in range(copies)])
    is_own = ~np.tile(graph.runs_on(ACROSS_REPLICAS), copies)
    tasks = whole.tasks._replace(
        communication=np.tile(graph.tasks.communication, copies),
        part=np.where(is_own, copies, 1) * whole.tasks.part
        + is_own * np.arange(copies).repeat(len(graph)),
    )
    communications = [
        each
        if each.members.name in ACROSS_REPLICAS
        else replace(each, members=replace(each.members, parts=each.members.parts * copies))
        for each in graph.communications
    ]
    timeline = simulate(TaskGraph(tasks, communications, whole.dependencies), cluster).timeline
    by_copy = zip(*(column.reshape(copies, -1) for column in timeline), strict=True)
    return max(step.length_us(Timeline(*each)) for each in by_copy)


def chunks_of(**options):
    setup = training_setup(None, None, {"gpu_type": "H100"} | options)
    return chunks_on(setup.cluster, setup.job, setup.constants)


def sent(result, *groups, stage=0):
    """How many of each (collective, group, bytes) a GPU of the stage has in a step."""
    counts = Counter()
    for each in result.messages:
        if each.group in groups:
            counts[str(each.collective), str(each.group), each.bytes] += each.count_per_stage[stage]
    return +counts


def total_bytes(result, group):
    totals = Counter()
    for (collective, _, size), count in sent(result, group).items():
        totals[collective] += size * count
    return totals

"""What slow GPUs do to compute, and to the kernels that copy a collective's data."""

from collections.abc import Callable
from dataclasses import replace
from math import lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import Pattern
from simflow.names import Group
from simflow.topology.fabric import Fabric
from simflow.topology.faults import DamagedFabric
from simflow.units import first_few
from simflow.workload.graph import OpGraph
from simflow.workload.groups import ParallelLayout
from simflow_native.jit import Floats, Ints

_MOST_TRIED = 16
_MOST_NAMED = 3


def gpu_speeds(fabric: Fabric) -> Floats | None:
    """None if no GPU is slow."""
    if isinstance(fabric, DamagedFabric) and fabric.gpu_speed.min() < 1:
        return fabric.gpu_speed
    return None


def slow_gpus_text(fabric: Fabric, among: Ints) -> str:
    """`slow GPU 3 (--slow-gpu 3=0.5)`, slowest first. Empty if there is none."""
    speed = gpu_speeds(fabric)
    if speed is None or not len(slow := np.unique(among[speed[among] < 1])):
        return ""
    named = slow[np.argsort(speed[slow], kind="stable")].tolist()
    flags = ", ".join(f"--slow-gpu {gpu}={speed[gpu]:g}" for gpu in named[:_MOST_NAMED])
    return f"slow GPU{'s' * (len(slow) > 1)} {first_few(named, _MOST_NAMED)} ({flags})"


def with_slow_copies(layout: Pattern, communicator: Communicator) -> Pattern:
    """A hop is copied at the pace of the slowest member whose links it uses."""
    router, routes = communicator.router, layout.routes
    if (speed := gpu_speeds(router.fabric)) is None:
        return layout
    links, of_node = router.links, np.ones(len(router.fabric.node_kind))
    of_node[communicator.members] = speed[communicator.members]
    of_cable = np.minimum(of_node[links.head[::2]], of_node[links.head[1::2]])
    np.minimum.at(of_cable, links.nic // 2, of_node[links.nic_user])
    entries = np.flatnonzero((of_cable < 1)[routes.link // 2])
    hop, of_hop = (
        np.searchsorted(routes.first_entry, entries, "right") - 1,
        np.ones(len(routes.latency)),
    )
    np.minimum.at(of_hop, hop, of_cable[routes.link[entries] // 2])
    return replace(layout, work=layout.work / of_hop)


def slowed(graph: OpGraph, speed: Floats | None, already: ArrayLike = ()) -> OpGraph:
    """With each stage's compute at its `speed`, except for the ops that have it `already`."""
    if speed is None:
        return graph
    of_op = speed[graph.stage]
    of_op[np.asarray(already, np.int64)] = 1
    ops = graph.ops
    return replace(
        graph, ops=ops._replace(compute_us=ops.compute_us / of_op, tail_us=ops.tail_us / of_op)
    )


def replica_sets(layout: ParallelLayout) -> int:
    """How many sets of a stage's ranks meet only for DP's collectives."""
    return layout.gpus // layout.pp // lcm(layout.tp * layout.cp, layout.size(Group.TP_EP))


def gpus_by_replica(layout: ParallelLayout, placed: Ints) -> Ints:
    """Shaped (stages, replica sets, GPUs that work together)."""
    by_stage = layout.members(Group.PP)[: layout.gpus, 0]
    return placed[by_stage].reshape(layout.pp, replica_sets(layout), -1)


class Pace(NamedTuple):
    speed: Floats | None
    """Per stage. None if no GPU of the job is slow."""
    notes: list[str]


def slowest_pace(
    fabric: Fabric,
    layout: ParallelLayout,
    placed: Ints,
    in_lockstep: bool,
    time_us: Callable[[Floats], float],
) -> Pace:
    """The speeds of the pipeline that ends last, which the others then wait for.

    Slow GPUs of different replicas do not add up, so each replica's are timed on their own.
    Replicas `in_lockstep` wait for each other in every pass, and so act as one pipeline.
    """
    speed = gpu_speeds(fabric)
    if speed is None or speed[placed].min() == 1:
        return Pace(None, [] if speed is None else ["No slow GPU is part of the job."])
    gpus = gpus_by_replica(layout, placed)
    gpus = gpus.reshape(layout.pp, 1, -1) if in_lockstep else gpus
    paces, replica = np.unique(speed[gpus].min(axis=2).T, axis=0, return_index=True)
    left = np.lexsort((-(1 / paces).sum(axis=1), paces.min(axis=1)))
    tried: list[int] = []
    while len(left) and len(tried) < _MOST_TRIED:
        tried.append(left[0])
        left = left[(paces[left] < paces[left[0]]).any(axis=1)]  # The others cannot end later.
    worst = max(tried, key=lambda each: time_us(paces[each])) if tried[1:] else tried[0]
    notes = [f"Compute is held back by {slow_gpus_text(fabric, gpus[:, replica[worst]].ravel())}."]
    if len(left):
        notes.append(
            f"Of the replicas with slow GPUs, only the {_MOST_TRIED} with the slowest were timed, "
            "so the step may take a little longer."
        )
    return Pace(paces[worst], notes)

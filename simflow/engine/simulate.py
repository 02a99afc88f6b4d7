"""The engine's entry: runs a task graph on a cluster, with a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from simflow.collectives.library import Library
from simflow.engine.backends.base import Backend, Timeline
from simflow.engine.backends.packets import PacketsBackend
from simflow.engine.backends.steps import StepsBackend
from simflow.engine.backends.streams import StreamsBackend, without_links
from simflow.engine.cluster import Cluster
from simflow.engine.packets.outcome import PacketRun
from simflow.engine.transfer import Transfer
from simflow.errors import CycleError
from simflow.graph.joining import with_collectives_joined
from simflow.graph.tasks import Communication, Members, TaskGraph
from simflow.names import Engine
from simflow_native.jit import Floats, Ints, Longs

BACKENDS: Mapping[Engine, Backend] = {
    Engine.STREAMS: StreamsBackend(),
    Engine.STEPS: StepsBackend(),
    Engine.PACKETS: PacketsBackend(),
}


@dataclass(frozen=True, eq=False)
class Simulation:
    """A graph that has been run."""

    graph: TaskGraph
    cluster: Cluster
    timeline: Timeline
    libraries: Mapping[Members, Library]
    transfers: Sequence[Transfer | None]
    """By communication. None where the library sends nothing."""
    tightest_link: Ints | None
    """Per task that is a bare flow: the link that held it back when it was slowest, or NONE."""
    packets: PacketRun | None
    """What happened in the queues, if the packet engine ran."""


def simulate(graph: TaskGraph, cluster: Cluster, backend: Backend | None = None) -> Simulation:
    """Run a graph. The backend defaults to the one that the cluster's settings name.

    A bare flow is one message, so streams have nothing to save on it and leave it to steps.
    """
    backend = backend or BACKENDS[cluster.settings.engine]
    if any(each.is_bare for each in graph.communications):
        backend = backend if backend.sends_bare_flows else BACKENDS[Engine.STEPS]
    by_library = (each.members for each in graph.communications if not each.is_bare)
    libraries = {members: cluster.library(members) for members in by_library}
    joined, worker = with_collectives_joined(graph)
    timeline, transfers, tightest_link, packets = backend.run(joined, cluster)
    return Simulation(
        graph,
        cluster,
        _own_timeline(timeline, worker),
        libraries,
        transfers,
        None if tightest_link is None else tightest_link[worker],
        packets,
    )


def collective_time_us(
    communication: Communication, cluster: Cluster, backend: Backend | None = None
) -> Floats:
    """How long each part of a collective takes, if nothing else runs."""
    return (backend or BACKENDS[cluster.settings.engine]).alone_us(communication, cluster)


def retimed(graph: TaskGraph, time_us: Floats) -> Timeline:
    """The timeline if each task took this long. No link is simulated."""
    joined, worker = with_collectives_joined(graph)
    duration_us = np.zeros(len(joined))
    duration_us[worker] = time_us
    return _own_timeline(without_links(joined, duration_us), worker)


def _own_timeline(joined: Timeline, worker: Longs) -> Timeline:
    """Each program's task for a collective gets the start and the time of the collective."""
    if len(stuck := np.flatnonzero(~np.isfinite(joined.end_us))):
        raise CycleError(
            f"task {stuck[0]} never starts, since tasks wait for each other in a cycle"
        )
    if len(worker) == len(joined.end_us):
        return joined
    return Timeline(joined.start_us[worker], joined.time_us[worker], joined.end_us[: len(worker)])

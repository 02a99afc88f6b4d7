"""What a backend does, and what the backends have in common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.transfer import Transfer
from simflow.graph.tasks import NONE, Communication, TaskGraph, task_table
from simflow_native.jit import Floats, Ints

if TYPE_CHECKING:
    from simflow.engine.packets.outcome import PacketRun


class Timeline(NamedTuple):
    """Per task."""

    start_us: Floats
    time_us: Floats
    end_us: Floats
    """After its tail."""

    @property
    def total_us(self) -> float:
        return float(self.end_us.max())


class BackendRun(NamedTuple):
    """See `Simulation`."""

    timeline: Timeline
    transfers: Sequence[Transfer | None]
    tightest_link: Ints | None = None
    packets: "PacketRun | None" = None


class Backend(Protocol):
    """Decides how the communications of a graph share the links."""

    sends_bare_flows: bool

    def run(self, graph: TaskGraph, cluster: Cluster) -> BackendRun:
        """Each collective of `graph` is one task. A task that never starts has no finite end."""

    def alone_us(self, communication: Communication, cluster: Cluster) -> Floats:
        """Per part. This runs each in turn; a backend may know a shorter way."""
        parts = np.arange(communication.members.parts)
        graph = TaskGraph(task_table(len(parts), communication=0, part=parts), [communication])
        return self.run(graph, cluster).timeline.time_us


class Sends(NamedTuple):
    """What the library puts on the links for the tasks of a graph."""

    transfers: Sequence[Transfer | None]
    """By communication."""
    of_task: Ints
    """The task's part, as `TaskGraph.first_part` numbers them, or NONE if it has no transfer."""
    lead_us: Floats
    """Per task: its time off the links, which is its duration or the library's launch."""
    alone_us: Floats
    """Per part: its time on the links, if nothing else runs."""


def sends_of(graph: TaskGraph, transfers: Sequence[Transfer | None], cluster: Cluster) -> Sends:
    """This routes and times the transfers, which is most of the work on a large fabric."""
    first_part, tasks = graph.first_part, graph.tasks
    lead_us, alone_us = np.zeros((2, first_part[-1] + 1))
    for index, transfer in enumerate(transfers):
        if transfer:
            own = slice(first_part[index], first_part[index + 1])
            calls = graph.communications[index].calls
            lead_us[own], alone_us[own] = calls * transfer.lead_us, calls * transfer.alone_us
            cluster.on_progress("Timing collectives", (index + 1) / len(transfers))
    sends = graph.per_task([each is not None for each in transfers], False)
    of_task = np.where(sends, first_part[tasks.communication] + tasks.part, NONE).astype(np.int32)
    return Sends(transfers, of_task, tasks.duration_us + lead_us[of_task], alone_us[:-1])

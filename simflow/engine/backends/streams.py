"""Runs an op graph with each collective as streams.

How much collectives that run at the same time slow each other.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from simflow.engine.messages import finish_times
from simflow.engine.settings import OnProgress, ignore_progress
from simflow.engine.transfer import Transfer
from simflow.routing.routes import joined
from simflow.workload.graph import NONE, Lane, OpGraph
from simflow_native import op_loop
from simflow_native.distances import offsets
from simflow_native.jit import Floats, Ints
from simflow_native.maxmin import Streams
from simflow_native.renumbering import renumbered

_ROUNDING = 1e-12


class Timeline(NamedTuple):
    """Per op."""

    start_us: Floats
    time_us: Floats
    end_us: Floats
    """After its tail."""

    def wait_us(self, graph: OpGraph) -> Floats:
        """How long each op was queued behind others of its lane."""
        issued_us = np.where(graph.issued_by == NONE, 0.0, self.end_us[graph.issued_by])
        wait_us = self.start_us - issued_us
        queued = (graph.ops.lane != Lane.FOREGROUND) & (wait_us > _ROUNDING * self.start_us)
        return np.where(queued, wait_us, 0.0)


class Sends(NamedTuple):
    """What the ops of a graph put on the links."""

    parts: Sequence[tuple[Transfer, int]]
    """Each distinct transfer and part."""
    of_op: Ints
    """An index into `parts`, or NONE."""

    def lead_us(self, graph: OpGraph) -> Floats:
        launch_us = np.array([*(transfer.lead_us[part] for transfer, part in self.parts), 0.0])
        lead_us: Floats = graph.ops.compute_us + launch_us[self.of_op]
        return lead_us


def run_as_streams(
    graph: OpGraph, sends: Sends, sharing: "Sharing", on_progress: OnProgress
) -> Timeline:
    """Between two events the set of running collectives is fixed, and each advances at the pace
    that it would keep beside the others. That pace is simulated once for each set."""
    return _run(graph, sends.lead_us(graph), sends, sharing, on_progress)


def replayed(graph: OpGraph, time_us: Floats) -> Timeline:
    """If each op took this long."""
    nothing = Sends((), np.full(len(time_us), NONE, np.int32))
    return _run(graph, time_us, nothing, Sharing(np.empty(0)), ignore_progress)


def _run(
    graph: OpGraph, lead_us: Floats, sends: Sends, sharing: "Sharing", on_progress: OnProgress
) -> Timeline:
    before, after = graph.edges()
    successors = after[np.argsort(before, kind="stable")].astype(np.int32)
    tail_us, first_successor = graph.ops.tail_us, offsets(before, len(lead_us))
    start_us, time_us = op_loop.run_ops(
        op_loop.Ops(lead_us, sends.of_op, tail_us, graph.stack, first_successor, successors),
        _footprints(sends.parts),
        sharing.among(sends.parts),
        partial(on_progress, "Simulating"),
    )
    return Timeline(start_us, time_us, start_us + time_us + tail_us)


def _footprints(parts: Sequence[tuple[Transfer, int]]) -> op_loop.Transfers:
    places = [(transfer.loaded, part) for transfer, part in parts]
    number = {place: index for index, place in enumerate(dict.fromkeys(places))}
    links = [loaded.fabric_link[loaded.links_of(part)] for loaded, part in number]
    return op_loop.Transfers(
        np.array([transfer.alone_us[part] for transfer, part in parts]),
        np.array([number[place] for place in places], np.int64),
        np.cumsum([0, *map(len, links)]),
        np.concatenate([np.empty(0, np.int32), *links]),
    )


Part = tuple[Transfer, int]

_FULL = 1 + 1e-12
_MOST_REMEMBERED = 1 << 14


class Sharing:
    def __init__(self, capacity: Floats) -> None:
        self.capacity = capacity
        self._known: dict[tuple[Part, ...], float] = {}

    def forget(self) -> None:
        self._known.clear()

    def among(self, parts: Sequence[Part]) -> Callable[[int, tuple[int, ...]], float]:
        """By their indices: how much longer one takes while some others keep running."""

        @cache
        def streams_of(index: int) -> Streams:
            return parts[index][0].paced_streams(parts[index][1])

        def slowdown(own: int, others: tuple[int, ...]) -> float:
            key = tuple(parts[index] for index in (own, *others))
            if key not in self._known:
                if len(self._known) >= _MOST_REMEMBERED:
                    self.forget()
                self._known[key] = self._solve(key[0], [*map(streams_of, (own, *others))])
            return self._known[key]

        return slowdown

    def _solve(self, own: Part, all_streams: Sequence[Streams]) -> float:
        """Only links that cannot carry all of them at their own paces slow any."""
        streams, count = joined(all_streams), len(all_streams[0].weight)
        used = renumbered(streams.link, streams.first_entry[[0, -1]], len(self.capacity))
        capacity = self.capacity[used.original]
        stream = np.arange(len(streams.weight)).repeat(np.diff(streams.first_entry))
        wanted = np.bincount(used.link, streams.load * streams.cap[stream])
        tight = np.flatnonzero((wanted > _FULL * capacity)[used.link])
        meeting, index = np.unique(stream[tight], return_inverse=True)
        if not (is_own := meeting < count).any():
            return 1.0
        first_entry, weight, cap = offsets(index, len(meeting)), streams.weight, streams.cap
        few = Streams(
            first_entry, used.link[tight], streams.load[tight], weight[meeting], cap[meeting]
        )
        transfer, part = own
        beside_us = finish_times(capacity, few, np.where(is_own, transfer.hop_bytes, np.inf))
        return max(float(beside_us[is_own].max() / transfer.alone_us[part]), 1.0)

"""Runs an op graph with each collective as streams."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from simflow.engine.settings import OnProgress, ignore_progress
from simflow.engine.sharing import Sharing
from simflow.engine.transfer import Transfer
from simflow.workload.graph import NONE, Lane, OpGraph
from simflow_native import op_loop
from simflow_native.distances import offsets
from simflow_native.jit import Floats, Ints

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
    graph: OpGraph, sends: Sends, sharing: Sharing, on_progress: OnProgress
) -> Timeline:
    """Between two events the set of running collectives is fixed, and each advances at the pace
    that it would keep beside the others. That pace is simulated once for each set."""
    return _run(graph, sends.lead_us(graph), sends, sharing, on_progress)


def replayed(graph: OpGraph, time_us: Floats) -> Timeline:
    """If each op took this long."""
    nothing = Sends((), np.full(len(time_us), NONE, np.int32))
    return _run(graph, time_us, nothing, Sharing(np.empty(0)), ignore_progress)


def _run(
    graph: OpGraph, lead_us: Floats, sends: Sends, sharing: Sharing, on_progress: OnProgress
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

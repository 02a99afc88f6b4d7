"""Lists what each stage did and when, for timelines."""

from collections.abc import Callable, Iterator

import numpy as np

from simflow.engine.streams import Timeline
from simflow.results.activity import Activity, Pass, Span
from simflow.units import format_size
from simflow.workload.graph import NONE, Lane
from simflow.workload.pipeline import Program
from simflow_native.jit import Longs


def activity_of(
    program: Program, turn: Longs, timeline: Timeline, title_of: Callable[[int], str]
) -> Activity:
    """`turn` is 2m for the forward pass of micro-batch m, 2m + 1 for its backward, or NONE."""
    graph, first_op = program.graph, program.first_op[:-1]
    busy = np.flatnonzero(timeline.time_us > 0)

    def passes() -> Iterator[Pass]:
        in_front = np.where(graph.ops.lane == Lane.FOREGROUND, timeline.end_us, 0.0)
        end_us = np.maximum.reduceat(in_front, first_op)
        for index in np.flatnonzero(turn != NONE):
            op, (batch, backward) = first_op[index], divmod(int(turn[index]), 2)
            start_us = float(timeline.start_us[op])
            kind = "backward" if backward else "forward"
            yield Pass(int(graph.stage[op]), kind, batch, start_us, float(end_us[index]) - start_us)

    def spans() -> Iterator[Span]:
        for op in busy.tolist():
            kind, detail = "compute", ""
            if (index := graph.ops.communication[op]) != NONE:
                each = graph.communications[index]
                kind, detail = each.group, f"{each.collective} of {format_size(each.size_bytes)}"
            lane = Lane(graph.ops.lane[op]).name.lower().replace("_", " ")
            times = float(timeline.start_us[op]), float(timeline.time_us[op])
            yield Span(int(graph.stage[op]), lane, title_of(op), kind, detail, *times)

    return Activity(passes, spans, len(busy))

"""Lists what each stage did and when, for timelines."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from simflow.engine.backends.streams import Timeline
from simflow.results.activity import Pass, Span
from simflow.units import format_size
from simflow.workload.graph import NONE, Lane, OpGraph
from simflow.workload.pipeline import Program
from simflow_native.jit import Floats, Longs


def pass_times_us(program: Program, timeline: Timeline) -> tuple[Floats, Floats]:
    """Each pass's start, and its time until its last foreground op ends."""
    first_op = program.first_op[:-1]
    in_front = timeline.end_us * (program.graph.ops.lane == Lane.FOREGROUND)
    start_us = timeline.start_us[first_op]
    return start_us, np.maximum.reduceat(in_front, first_op) - start_us


def passes_of(
    program: Program, timeline: Timeline, listed: Iterable[tuple[int, str, int]]
) -> Iterator[Pass]:
    """Each is listed by its number in the program, its kind and its micro-batch."""
    stage = program.graph.stage[program.first_op[:-1]].tolist()
    start_us, time_us = (each.tolist() for each in pass_times_us(program, timeline))
    for index, kind, micro_batch in listed:
        yield Pass(stage[index], kind, micro_batch, start_us[index], time_us[index])


def spans_of(
    graph: OpGraph, timeline: Timeline, ops: Longs, title_of: Callable[[int], str]
) -> Iterator[Span]:
    """Of those ops that take any time."""
    for op in ops[timeline.time_us[ops] > 0].tolist():
        kind, detail = "compute", ""
        if (index := graph.ops.communication[op]) != NONE:
            each = graph.communications[index]
            kind, detail = each.group, f"{each.collective} of {format_size(each.size_bytes)}"
        lane = Lane(graph.ops.lane[op]).name.lower().replace("_", " ")
        times = float(timeline.start_us[op]), float(timeline.time_us[op])
        yield Span(int(graph.stage[op]), lane, title_of(op), kind, detail, *times)

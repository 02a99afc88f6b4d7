"""Lists what each stage did and when, for timelines."""

from collections.abc import Callable, Iterable, Iterator

from simflow.engine.backends.base import Timeline
from simflow.graph.tasks import NONE
from simflow.results.activity import Pass, Span
from simflow.units import format_size
from simflow.workload.pipeline import Lane, PipelineGraph
from simflow_native.jit import Longs


def passes_of(
    graph: PipelineGraph, timeline: Timeline, listed: Iterable[tuple[int, str, int]]
) -> Iterator[Pass]:
    """Each is listed by its number in the graph, its kind and its micro-batch."""
    stage = graph.stage[graph.first_task[:-1]].tolist()
    start_us, time_us = (each.tolist() for each in graph.pass_times_us(timeline))
    for index, kind, micro_batch in listed:
        yield Pass(stage[index], kind, micro_batch, start_us[index], time_us[index])


def spans_of(
    graph: PipelineGraph, timeline: Timeline, tasks: Longs, title_of: Callable[[int], str]
) -> Iterator[Span]:
    """Of those tasks that take any time."""
    for task in tasks[timeline.time_us[tasks] > 0].tolist():
        kind, detail = "compute", ""
        if (index := graph.tasks.communication[task]) != NONE:
            each = graph.communications[index]
            kind, detail = each.members.name, f"{each.collective} of {format_size(each.size_bytes)}"
        lane = Lane(graph.lane[task]).name.lower().replace("_", " ")
        times = float(timeline.start_us[task]), float(timeline.time_us[task])
        yield Span(int(graph.stage[task]), lane, title_of(task), kind, detail, *times)

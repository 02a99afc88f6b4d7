"""What each stage did and when, and where its time went."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from simflow.engine.backends.base import Timeline
from simflow.engine.simulate import retimed
from simflow.graph.tasks import NONE
from simflow.names import Group
from simflow.results.training import Pass, Span
from simflow.units import format_size
from simflow.workload.pipeline import Lane, PipelineGraph
from simflow_native.jit import Floats, Longs

_ROUNDING = 1e-9


class Breakdown(NamedTuple):
    """These add up to the time of the whole graph."""

    compute_us: float
    exposed_us: dict[Group, float]
    bubble_us: float


def breakdown_of(graph: PipelineGraph, timeline: Timeline, stage: int | None = None) -> Breakdown:
    """By default on the stage that ends last. Sends are charged what the whole would gain if they
    took no time, and the rest of the waiting for other stages is the bubble."""
    if stage is None:
        stage = int(graph.stage[np.argmax(timeline.end_us)])
    total_us, table = timeline.total_us, graph.tasks
    held_us = exposed_per_task(graph, timeline, stage)
    by_communication = np.bincount(table.communication + 1, held_us, len(graph.communications) + 1)
    exposed_us = dict.fromkeys(graph.groups, 0.0)
    for group, time_us in zip(graph.groups, by_communication[1:].tolist(), strict=True):
        exposed_us[group] += time_us
    idle_us = total_us - float(by_communication.sum())
    idle_us *= idle_us > _ROUNDING * total_us
    if (is_send := graph.lane >= Lane.SEND_FORWARD).any():
        unsent = retimed(graph, np.where(is_send, 0.0, timeline.time_us))
        exposed_us[Group.PP] = min(max(total_us - unsent.total_us, 0.0), idle_us)
    in_order = {group: exposed_us[group] for group in Group if group in exposed_us}
    return Breakdown(float(by_communication[0]), in_order, abs(idle_us - in_order.get(Group.PP, 0)))


def exposed_per_task(graph: PipelineGraph, timeline: Timeline, stage: int) -> Floats:
    """How long each task held up a stage. That is all of a foreground task. Of a background one,
    it is the wait of the task that joined it, or what ran after the last foreground task."""
    own, lane = graph.stage == stage, graph.lane
    foreground, spent_us = own & (lane == Lane.FOREGROUND), timeline.time_us + graph.tasks.tail_us
    late_us = (timeline.end_us - timeline.end_us[foreground].max()).clip(0, spent_us)
    held_us = np.where(foreground, spent_us, late_us * (own & (lane == Lane.GRADIENTS)))
    awaited, joining = (tasks[own[tasks]] for tasks in graph.joined)
    gap_us = timeline.start_us[joining] - timeline.end_us[graph.issued_by[joining]]
    np.add.at(held_us, awaited, gap_us.clip(0))
    return held_us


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

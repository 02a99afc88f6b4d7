"""A replay against time: its critical path, its ranks' lanes, and every op."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from simflow.engine.backends.base import Timeline
from simflow.results.replay import CriticalStep, RankLane
from simflow.results.training import Activity, Span
from simflow.traces.graph import RankTimes, Role, TraceLayout
from simflow.traces.rank import OpKind, Program
from simflow_native.distances import grouped
from simflow_native.jit import Floats

_BARS_ACROSS = 1200
_LONGEST_NAME = 120


def critical_path(
    layout: TraceLayout, times: Sequence[RankTimes], timeline: Timeline, first_us: float
) -> list[CriticalStep]:
    """The chain of work that sets the span, which begins at `first_us`. Its steps add up to it."""
    before, after = layout.dependencies
    first_edge, by_after = grouped(after, len(layout.role))
    job, numbers, task = layout.job, layout.job.rank_numbers(), int(timeline.end_us.argmax())
    pieces: list[tuple[tuple[Any, int | None, str], float]] = []  # With their ends, the last first.
    while True:
        role, rank, end_us = layout.role[task], layout.rank[task], float(timeline.end_us[task])
        start_us = float(timeline.start_us[task])
        if role == Role.TRANSFER:
            kind = job.kinds[job.kind[task - layout.first_task[-1]]]
            pieces.append((("transfer", None, kind.collective or kind.name), end_us))
        elif role != Role.JOIN:
            own, runs = task - layout.first_task[rank], layout.runs[rank]
            run = own % runs.count
            is_host = (
                role == Role.HOST
                or job.ranks[rank].program.kind[runs.order[runs.first[run]]] == OpKind.HOST
            )
            pieces.append((("host" if is_host else "compute", numbers[rank], ""), end_us))
            if role != Role.HOST:  # A run's gaps are gathered before its work.
                launched_us = start_us + times[rank].host_us[run] * (role == Role.LAUNCHED)
                pieces.append((("idle", numbers[rank], ""), launched_us + times[rank].idle_us[own]))
                pieces.append((("host", numbers[rank], ""), launched_us))
        earlier = before[by_after[first_edge[task] : first_edge[task + 1]]]
        if not len(earlier) or timeline.end_us[earlier].max() < start_us * (1 - 1e-9):
            pieces.append((("start", numbers[rank] if rank >= 0 else None, ""), start_us))
            break
        task = int(earlier[timeline.end_us[earlier].argmax()])
    ends_us = np.maximum.accumulate([max(end_us - first_us, 0) for _, end_us in pieces[::-1]])
    timed = zip((what for what, _ in pieces[::-1]), np.r_[0, ends_us[:-1]], ends_us, strict=True)
    steps = []
    for (kind, rank, name), same in groupby(
        (each for each in timed if each[2] - each[1] > 1e-6), lambda each: each[0]
    ):
        spans = [*same]
        start_us, end_us = spans[0][1], spans[-1][2]
        steps.append(
            CriticalStep(
                kind=kind, rank=rank, name=name, start_us=start_us, time_us=end_us - start_us
            )
        )
    return steps


def lanes_of(
    layout: TraceLayout,
    programs: Sequence[Program],
    timeline: Timeline,
    first_us: float,
    ranks: Sequence[int],
) -> dict[str, list[RankLane]]:
    """For these ranks: as measured, if the trace has times, and as simulated."""
    job, found = layout.job, dict[str, list[RankLane]]()
    gap_us = (timeline.total_us - first_us) / _BARS_ACROSS
    for rank in ranks:
        trace, is_own = job.ranks[rank], job.rank == rank
        views = {
            "simulated": (
                *layout.op_times_us(rank, programs[rank], timeline),
                timeline.time_us[layout.transfers],
            )
        }
        if trace.start_us is not None and trace.origin_ns is not None:
            began_us = trace.start_us + job.origin_us[rank]
            views = {
                "measured": (began_us, began_us + trace.program.time_us, job.transfer_us)
            } | views
        for view, (start_us, end_us, transfer_us) in views.items():
            works, calls = trace.program.is_gpu_work, job.op[is_own]
            sent_us = np.maximum(end_us[calls] - transfer_us[job.meeting[is_own]], start_us[calls])
            bars = {
                "compute": (start_us[works], end_us[works]),
                "waiting": (start_us[calls], sent_us),
                "transfer": (sent_us, end_us[calls]),
            }
            found.setdefault(view, []).extend(
                RankLane(trace.rank or 0, kind, *_merged(a - first_us, b - first_us, gap_us))
                for kind, (a, b) in bars.items()
            )
    return found


def _merged(start_us: Floats, end_us: Floats, gap_us: float) -> tuple[list[float], list[float]]:
    """Bars that are closer than the gap become one."""
    order = np.argsort(start_us)
    order = order[(end_us - start_us)[order] > 1e-3]
    start_us, end_us = start_us[order], np.maximum.accumulate(end_us[order])
    is_first = start_us > np.r_[-np.inf, end_us[:-1]] + gap_us
    return start_us[is_first].tolist(), end_us[np.roll(is_first, -1)].tolist()


def activity_of(
    layout: TraceLayout, programs: Sequence[Program], timeline: Timeline, first_us: float
) -> Activity:
    def spans() -> Iterator[Span]:
        for rank, (trace, program) in enumerate(zip(layout.job.ranks, programs, strict=True)):
            start_us, end_us = layout.op_times_us(rank, program, timeline)
            columns = (
                program.stream,
                program.name,
                program.kind,
                start_us - first_us,
                end_us - start_us,
            )
            lanes = _lanes_of_streams(program)
            for stream, name, kind, at_us, time_us in zip(
                *(each.tolist() for each in columns), strict=True
            ):
                title = trace.names[name][:_LONGEST_NAME]
                yield Span(
                    trace.rank or 0,
                    lanes[stream],
                    title,
                    OpKind(kind).name.lower(),
                    "",
                    at_us,
                    time_us,
                )

    return Activity(lambda: iter(()), spans, sum(len(each.kind) for each in programs), "rank")


def _lanes_of_streams(program: Program) -> list[str]:
    """A Chakra graph gives each send and receive a stream, and those share a lane."""
    counts = np.bincount(program.stream)
    is_lone = np.bincount(program.stream, program.kind == OpKind.NCCL) * (counts == 1)
    return ["single calls" if lone else f"stream {index}" for index, lone in enumerate(is_lone)]

"""A step's ops as Chrome trace events, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from simflow.errors import InputError
from simflow.results.training import Activity

MAX_TRACE_EVENTS = 2_000_000
_PASSES = "passes"


def write_trace(activity: Activity, file: TextIO) -> None:
    """A process is a pipeline stage or a rank, and a thread one of its lanes."""
    if activity.span_count > MAX_TRACE_EVENTS:
        raise InputError(
            f"a trace of {activity.span_count:,} ops is over the limit of {MAX_TRACE_EVENTS:,}",
            "Trace fewer micro-batches, layers or ranks",
        )
    file.write('{"displayTimeUnit":"ms","traceEvents":[')
    for index, event in enumerate(_events(activity)):
        file.write(("," if index else "") + "\n" + json.dumps(event, separators=(",", ":")))
    file.write("\n]}\n")


def _events(activity: Activity) -> Iterator[dict[str, Any]]:
    threads: dict[tuple[int, str], int] = {}

    def event(stage: int, lane: str, start_us: float, time_us: float) -> dict[str, Any]:
        # In whole nanoseconds, as Perfetto keeps them, so that neighbours never overlap.
        start_ns, end_ns = round(start_us * 1e3), round((start_us + time_us) * 1e3)
        thread = threads.setdefault((stage, lane), len(threads) + 1)
        times = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        return {"ph": "X", "pid": stage + 1, "tid": thread, **times}

    for each in activity.passes():
        name = {"name": f"{each.kind} {each.micro_batch}{each.place}", "cat": each.kind}
        yield name | event(each.stage, _PASSES, each.start_us, each.time_us)
    for span in activity.spans():
        name = {"name": f"{span.title}: {span.detail or span.kind}", "cat": span.kind}
        yield name | event(span.stage, span.lane, span.start_us, span.time_us)
    for stage in dict.fromkeys(stage for stage, _ in threads):
        yield {
            "ph": "M",
            "name": "process_name",
            "pid": stage + 1,
            "args": {"name": f"{activity.noun} {stage}"},
        }
    for (stage, lane), thread in threads.items():
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": stage + 1,
            "tid": thread,
            "args": {"name": lane},
        }

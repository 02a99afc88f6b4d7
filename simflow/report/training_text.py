"""A training step as text for people."""

from simflow.report.table import table
from simflow.report.training_summary import (
    AlikeMessages,
    alike_messages,
    fullest_stage,
    job_lines,
    memory_advice,
    memory_parts_gb,
    memory_verdict,
    time_parts_s,
)
from simflow.results.training import TrainResult
from simflow.units import counted, format_seconds, format_time

_MOST_NAMES = 2


def training_text(result: TrainResult) -> list[str]:
    speed = (
        f"Step {format_seconds(result.step_time_s)}{', if it fitted in memory' * result.oom}: "
        f"{result.tokens_per_s:,.0f} tokens/s, {result.tflops_per_gpu:,.1f} TFLOP/s per GPU, "
        f"MFU {result.mfu:.1%}"
    )
    return [*job_lines(result), "", speed, *_time(result), "", *_memory(result), *_messages(result)]


def _time(result: TrainResult) -> list[str]:
    return [
        f"  {name:<12}{format_seconds(time_s):>11}{time_s / result.step_time_s:>8.1%}"
        for name, time_s in time_parts_s(result).items()
    ]


def _memory(result: TrainResult) -> list[str]:
    stage, per_stage_gb = fullest_stage(result), result.memory_per_stage_gb
    where = f" on stage {stage}, and {min(per_stage_gb):,.1f} GiB on the emptiest"
    return [
        f"Memory {result.peak_memory_gb:,.1f} GiB per GPU{where if per_stage_gb[1:] else ''}",
        *(
            f"  {name:<12}{size_gb:>7,.1f} GiB"
            for name, size_gb in memory_parts_gb(result.memory_parts[stage]).items()
        ),
        memory_verdict(result),
        *memory_advice(result),
    ]


def _messages(result: TrainResult) -> list[str]:
    rows = alike_messages(result)
    if not rows:
        return []
    header = ("message", "collective", "group", ">count", ">size", ">alone", "why")
    lines = ["", *table(header, map(_message_row, rows))]
    lines.append("Counts are per GPU and step. Alone is the time of one, with no other traffic.")
    if len(rows) < len(result.messages):
        lines.append("Alike messages share a row, which explains the largest; --json lists each.")
    return lines


def _message_row(alike: AlikeMessages) -> tuple[str, ...]:
    message, more = alike.largest, len(alike.names) - _MOST_NAMES
    return (
        ", ".join(alike.names[:_MOST_NAMES]) + (f" +{more}" if more > 0 else ""),
        message.collective,
        f"{message.group} {message.group_size}",
        f"{alike.most_on_a_stage:,}",
        alike.sizes,
        format_time(message.time_us),
        f"{message.why}, across {counted(message.servers_spanned, 'server')}",
    )

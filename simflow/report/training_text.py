"""A training step in words, for the terminal and for its page."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from simflow.report.table import table
from simflow.results.training import StageMemory, TrainMessage, TrainResult
from simflow.units import counted, format_seconds, format_size, format_time

_NUMBER = re.compile(r"\d[\d,.]*")
_MOST_NAMES = 2


class AlikeMessages(NamedTuple):
    """Messages that differ only in name, or only in the numbers behind their size."""

    names: list[str]
    largest: TrainMessage
    sizes: str
    most_on_a_stage: int


def job_lines(result: TrainResult) -> list[str]:
    job = result.job
    shape = counted(job["layers"], "layer")
    if job["experts"]:
        shape += f", top {job['topk']} of {counted(job['experts'], 'expert')}"
    ranks = [f"{name.upper()} {job[name]:,}" for name in ("tp", "cp", "pp") if job[name] > 1]
    layout = " x ".join([*ranks, f"DP {job['dp']:,}"])
    layout += f", EP {job['ep']:,}" if job["ep"] > 1 else ""
    choices = {
        f"{job['schedule']}": job["pp"] > 1 or job["sp_splits"] > 1,
        f"{job['vpp']} chunks a stage": job["vpp"] > 1,
        f"{job['sp_splits']} slices": job["sp_splits"] > 1,
        "sequence parallel": job["sequence_parallel"],
        f"ZeRO-{job['zero']}": job["zero"],
        f"{job['recompute']} recompute": job["recompute"] != "none",
        "unfused attention": job["attention"] != "flash",
        f"{job['precision']}, {job['stack']} stack": True,
    }
    name = f"{result.model}, " if result.model else ""
    return [
        f"{name}{parameters_text(result.parameters)} parameters ({shape}) on {result.gpus:,} x "
        f"{result.gpu_type}",
        f"{layout}; {', '.join(text for text, applies in choices.items() if applies)}",
        f"{counted(job['global_batch'], 'sequence')} of {counted(job['seq'], 'token')}, in "
        f"{counted(job['micro_batches'], 'micro-batch', 'micro-batches')} of {job['micro_batch']}",
    ]


def parameters_text(count: int) -> str:
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"))
    return next((f"{count / n:.4g}{unit}" for n, unit in units if count >= n), f"{count:,}")


def time_parts_s(result: TrainResult) -> dict[str, float]:
    """Those that take any time."""
    return {
        name if name in ("compute", "bubble") else f"exposed {name.upper()}": time_s
        for name, time_s in result.breakdown_s.items()
        if time_s > 1e-9 * result.step_time_s
    }


def fullest_stage(result: TrainResult) -> int:
    return result.memory_per_stage_gb.index(result.peak_memory_gb)


def memory_parts_gb(memory: StageMemory) -> dict[str, float]:
    return {name.removesuffix("_gb"): size_gb for name, size_gb in memory}


def memory_verdict(result: TrainResult) -> str:
    spare_gb = result.gpu_memory_gb - result.needed_memory_gb
    needs = (
        f"it needs {result.needed_memory_gb:,.1f} of the GPU's {result.gpu_memory_gb:,.1f} GiB, "
        "with fragmentation and what lies outside PyTorch"
    )
    if result.oom:
        return f"Out of memory by {-spare_gb:,.1f} GiB: {needs}."
    return f"Fits with {spare_gb:,.1f} GiB to spare: {needs}."


def memory_advice(result: TrainResult) -> list[str]:
    """What would shrink the state and the activations, with the larger of the two first."""
    memory = result.memory_parts[fullest_stage(result)]
    state_gb = memory.weights_gb + memory.gradients_gb + memory.optimizer_gb
    running_gb = memory.activations_gb + memory.workspace_gb
    over_gb = result.needed_memory_gb - result.gpu_memory_gb
    kinds = [
        (state_gb, "weights, gradients and optimizer", _for_less_state(result)),
        (running_gb, "activations and workspace", _for_fewer_activations(result)),
    ]
    return [
        f"To shrink {name} ({size_gb:,.1f} GiB): {', or '.join(remedies)}."
        for size_gb, name, remedies in sorted(kinds, key=lambda kind: -kind[0])
        if result.oom and size_gb > min(over_gb, state_gb + running_gb) / 4
    ]


def _for_less_state(result: TrainResult) -> Iterator[str]:
    job = result.job
    if job["dp"] * job["cp"] == 1:
        yield "more GPUs with --zero 1"
    elif job["zero"] < 3:
        yield "--zero 3" if job["zero"] else "--zero 1"
    if job["ep"] < job["experts"]:
        yield "a larger --ep"
    yield "more GPUs" if job["zero"] == 3 else "a larger --tp or --pp"


def _for_fewer_activations(result: TrainResult) -> Iterator[str]:
    job = result.job
    remedies = {
        "--attention flash": job["attention"] != "flash",
        "--sequence-parallel": job["tp"] > 1 and not job["sequence_parallel"],
        "a smaller --micro-batch": job["micro_batch"] > 1,
        "--schedule 1f1b": job["schedule"] in ("gpipe", "zb-2p"),
        "--schedule seq1f1b": job["pp"] > 1 and job["schedule"] == "1f1b",
        "--recompute full": job["recompute"] != "full",
        "a larger --tp or --cp": True,
    }
    return (text for text, applies in remedies.items() if applies)


def alike_messages(result: TrainResult) -> list[AlikeMessages]:
    """The most time-consuming first."""
    by_name: dict[object, list[TrainMessage]] = {}
    for each in result.messages:
        key = (each.name, each.collective, each.group, _NUMBER.sub("", each.why))
        by_name.setdefault(key, []).append(each)
    by_sizes: dict[object, list[TrainMessage]] = {}
    for named in by_name.values():
        sizes = frozenset((each.collective, each.group, each.bytes, each.why) for each in named)
        by_sizes.setdefault(sizes, []).extend(named)
    rows = map(_folded, by_sizes.values())
    return sorted(rows, key=lambda row: -row.most_on_a_stage * row.largest.time_us)


def _folded(alike: Sequence[TrainMessage]) -> AlikeMessages:
    largest = max(alike, key=lambda each: each.bytes)
    ends = (min(each.bytes for each in alike), largest.bytes)
    by_count = sorted(alike, key=lambda each: -each.count)
    return AlikeMessages(
        names=list(dict.fromkeys(each.name for each in by_count)),
        largest=largest,
        sizes=" to ".join(dict.fromkeys(map(format_size, ends))),
        most_on_a_stage=max(map(sum, zip(*(each.count_per_stage for each in alike), strict=True))),
    )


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

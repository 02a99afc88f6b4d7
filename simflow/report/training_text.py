"""A training step in words, for the terminal and for its page."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from simflow.report.table import table, wrapped
from simflow.results.training import MeasuredStep, StageMemory, TrainMessage, TrainResult, WholeRun
from simflow.units import counted, format_seconds, format_size, format_time, format_usd

RUN_HEADER = ("This assumes", "set by", "basis")

_NUMBER = re.compile(r"\d[\d,.]*")
_MOST_NAMES = 2
_MIXERS = {
    "full": "full attention",
    "window": "windowed",
    "chunked": "chunked",
    "sparse": "sparse",
    "linear": "linear",
    "mamba": "Mamba",
}
_COMPUTE_PARTS = {"gemms": "GEMMs", "host": "host waits"}


class AlikeMessages(NamedTuple):
    """Messages that differ only in name, or only in the numbers behind their size."""

    names: list[str]
    largest: TrainMessage
    sizes: str
    most_on_a_stage: int


def job_lines(result: TrainResult) -> list[str]:
    job = result.job
    ranks = [f"{name.upper()} {job[name]:,}" for name in ("tp", "cp", "pp") if job[name] > 1]
    layout = " x ".join([*ranks, f"DP {job['dp']:,}"])
    layout += f", EP {job['ep']:,}" if job["ep"] > 1 else ""
    name = f"{result.model}, " if result.model else ""
    return [
        f"{name}{parameters_text(result.parameters)} parameters ({_those(_shape(job))}) on "
        f"{result.gpus:,} x {result.gpu_type}",
        f"{layout}; {_those(_choices(job))}",
        f"{counted(job['global_batch'], 'sequence')} of {counted(job['seq'], 'token')}, in "
        f"{counted(job['micro_batches'], 'micro-batch', 'micro-batches')} of {job['micro_batch']}",
    ]


def _those(texts: Mapping[str, object]) -> str:
    return ", ".join(text for text, applies in texts.items() if applies)


def _shape(job: Mapping[str, Any]) -> dict[str, object]:
    mixers = Counter(islice(cycle(job["mixers"]), job["layers"]))
    kinds = " + ".join(f"{n} {_MIXERS[kind]}" for kind, n in mixers.items() if kind in _MIXERS)
    return {
        counted(job["layers"], "layer"): True,
        kinds: mixers.keys() - {"full"},
        f"top {job['topk']} of {counted(job['experts'], 'expert')}": job["experts"],
        counted(job["mtp_layers"], "MTP layer"): job["mtp_layers"],
    }


def _choices(job: Mapping[str, Any]) -> dict[str, object]:
    modules = " + ".join(job["recompute_modules"]) if job["recompute"] == "selective" else ""
    redone = f" of {modules}" * (modules not in ("", "core_attn"))
    if job["recompute"] == "full" and job["recompute_interval"] > 1:
        redone = f" of 1 layer in {job['recompute_interval']}"
    offloaded = {
        "optimizer": job["offload_optimizer"],
        "weights": job["offload_weights"],
        "activations": job["offload_layers"] or job["offload_modules"],
    }
    on_host = " + ".join(name for name, applies in offloaded.items() if applies)
    scaling = f" ({job['fp8_scaling']})" * (job["precision"] == "fp8")
    return {
        f"{job['schedule']}": job["pp"] > 1 or job["sp_splits"] > 1,
        f"{job['vpp']} chunks a stage": job["vpp"] > 1,
        f"{job['sp_splits']} slices": job["sp_splits"] > 1,
        "sequence parallel": job["sequence_parallel"],
        f"{job['dispatcher']} dispatcher": job["ep"] > 1,
        "EP overlap": job["ep_overlap"] and job["ep"] > 1,
        f"ZeRO-{job['zero']}": job["zero"],
        f"HSDP in {job['dp_replicate']} copies": job["zero"] and job["dp_replicate"] > 1,
        f"LoRA rank {job['lora_rank']}": job["lora_rank"],
        "Muon": job["optimizer"] == "muon",
        f"{on_host} offloaded": on_host,
        f"{job['recompute']} recompute{redone}": job["recompute"] != "none",
        "CUDA graphs": job["cuda_graphs"],
        "unfused attention": job["attention"] != "flash",
        f"{job['precision']}{scaling}, {job['stack']} stack": True,
    }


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


def compute_parts_s(result: TrainResult) -> dict[str, float]:
    """Those that take any time."""
    return {
        _COMPUTE_PARTS.get(name, name): time_s
        for name, time_s in result.compute_s.items()
        if time_s > 1e-9 * result.step_time_s
    }


def time_rows_s(result: TrainResult) -> Iterator[tuple[str, float, bool]]:
    """With compute's parts after it, and whether each row is one of those."""
    for name, time_s in time_parts_s(result).items():
        yield name, time_s, False
        if name == "compute":
            yield from ((*part, True) for part in compute_parts_s(result).items())


def measured_rows(result: TrainResult, run: MeasuredStep) -> Iterator[tuple[str, str, str, str]]:
    """What is measured, its value, the predicted one if they compare, and where it is from."""
    compares = run.ratio is not None
    predicted = format_seconds(result.step_time_s) if compares else "-"
    origin = f"median of {counted(run.iterations, 'logged time')}"
    yield "step", format_seconds(run.step_time_s), predicted, origin
    if run.peak_memory_gb is not None:
        predicted = f"{run.predicted_memory_gb:,.1f} GiB" if compares else "-"
        origin = _those(
            {
                f"peak {run.memory_kind or 'of an unstated kind'}": True,
                f"rank {run.memory_rank}": run.memory_rank is not None,
                f"stage {run.memory_stage}": run.memory_stage is not None and result.job["pp"] > 1,
                "against allocated": compares and run.memory_kind != "allocated",
            }
        )
        yield "memory", f"{run.peak_memory_gb:,.1f} GiB", predicted, origin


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
    if job["zero"] and job["dp_replicate"] > 1:
        yield "a smaller --dp-replicate"
    yield "more GPUs" if job["zero"] == 3 else "a larger --tp or --pp"
    if job["lora_rank"]:  # Its optimizer is small already.
        return
    if job["precision"] not in ("bf16", "fp16") and job["zero"] and not job["quantized_weights"]:
        yield "--quantized-weights"
    if job["zero"] and job["sharding"] == "megatron" and job["moment_bytes"] > 4:
        yield "--precision-aware --moment-bytes 4"
    if job["offload_optimizer"] < 1:
        yield "--offload-optimizer 1"


def _for_fewer_activations(result: TrainResult) -> Iterator[str]:
    job = result.job
    can_offload = job["stack"] == "tuned" and job["recompute"] in ("none", "selective")
    # Megatron cannot redo the experts' activation alone under delayed scaling.
    is_delayed = job["precision"] == "fp8" and job["fp8_scaling"] == "delayed"
    module = ("moe" if is_delayed else "moe_act") if job["experts"] else "mlp"
    can_redo = can_offload and module not in job["recompute_modules"]
    cheap = module + ",mla_up_proj" * bool(job["kv_rank"])
    remedies = {
        "--attention flash": job["attention"] != "flash",
        "--sequence-parallel": job["tp"] > 1 and not job["sequence_parallel"],
        "a smaller --micro-batch": job["micro_batch"] > 1,
        "--schedule 1f1b": job["schedule"] in ("gpipe", "zb-2p"),
        "--schedule seq1f1b": job["pp"] > 1 and job["schedule"] == "1f1b",
        f"--recompute selective --recompute-modules {cheap}": can_redo,
        "--recompute full": job["recompute"] != "full",
        "--recompute-interval 1": job["recompute"] == "full" and job["recompute_interval"] > 1,
        "--offload-modules core_attn,attn_proj": can_offload and not job["offload_modules"],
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
        f"MFU {result.mfu:.1%} of the bf16 peak, {result.peak_tflops:,.0f} TFLOP/s"
    )
    prediction = [speed, *_time(result), "", *_memory(result), *_messages(result)]
    return [*job_lines(result), "", *_measured(result), *prediction, *run_lines(result.run)]


def run_lines(run: WholeRun | None, lead: str = "") -> list[str]:
    if run is None:
        return []
    return ["", *wrapped(lead + run_summary(run)), *table(RUN_HEADER, assumption_rows(run))]


def run_summary(run: WholeRun) -> str:
    cost = "" if run.cost_usd is None else f", about {format_usd(run.cost_usd)}"
    return (
        f"{parameters_text(round(run.tokens))} tokens take {days_text(run.days)} days, in "
        f"{counted(run.steps, 'step')}: {run.gpu_hours:,.0f} GPU-hours{cost}. The goodput is "
        f"{run.goodput:.1%}, with about {run.failures:,.{0 if run.failures >= 10 else 1}f} "
        f"failures; with no stop it would take {days_text(run.days_without_stops)} days."
    )


def days_text(days: float) -> str:
    return f"{days:,.1f}" if days >= 10 else f"{days:.3g}"


def assumption_rows(run: WholeRun) -> list[tuple[str, str, str]]:
    return [(each.value, each.option, each.source) for each in run.assumptions]


def _measured(result: TrainResult) -> list[str]:
    if (run := result.measured) is None:
        return []
    lines = [*table(("", ">measured", ">predicted", ""), measured_rows(result, run)), run.summary]
    for title, texts in (("The log shows", run.observations), ("Next", run.next_checks)):
        lines += [f"{title}:", *(f"  {text}" for text in texts)] if texts else []
    return [*lines, ""]


def _time(result: TrainResult) -> list[str]:
    return [
        f"  {'  ' * is_inner + name:<12}{format_seconds(time_s):>11}"
        f"{time_s / result.step_time_s:>8.1%}"
        for name, time_s, is_inner in time_rows_s(result)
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

"""A logged training step beside the predicted one: the gap, and what the log shows about it."""

import statistics
from collections.abc import Iterator
from typing import Any

from simflow.results.training import MeasuredStep, TrainResult
from simflow.training.launch.logs.log import TrainingLog
from simflow.training.options import Precision
from simflow.units import counted, format_seconds

# The prediction's mean error on published runs, and the error that one run in ten is beyond.
_DENSE_ERROR, _RECIPE_ERROR, _RARE_ERROR = 0.09, 0.13, 0.22
_SAME_SIZE = 0.03
_UNSTEADY = 1.05
_NEARLY_FULL = 0.92
_MOST_TIMERS = 6


def measured_step(log: TrainingLog, step: TrainResult) -> MeasuredStep:
    job = step.job
    gpu_tokens = job["global_batch"] * job["seq"] / step.gpus
    time_s = log.step_time_s(gpu_tokens)
    is_plain = not job["experts"] and not Precision(job["precision"]).is_quantized
    usual = _DENSE_ERROR if is_plain else _RECIPE_ERROR
    doubts = [
        *_other_job(log, step, gpu_tokens),
        *([] if log.has_gpu_type else [_no_gpu(log, step)]),
    ]
    ratio = None if doubts else time_s / step.step_time_s
    if ratio is None:
        verdict, summary = "unknown", f"The two cannot be compared: {'; '.join(doubts)}."
    else:
        verdict, summary = _judged(ratio, usual)
        if verdict != "healthy" and step.not_modelled:
            summary += " The job also has settings that are not modelled."
    return MeasuredStep(
        path=str(log.path),
        step_time_s=time_s,
        iterations=len(log.steps),
        ratio=ratio,
        usual_error=usual,
        verdict=verdict,
        summary=summary,
        observations=list(_observations(log, step, time_s, is_comparable=not doubts)),
        next_checks=list(_checks(log, step, verdict)),
        **_memory(log, step),
    )


def _no_gpu(log: TrainingLog, step: TrainResult) -> str:
    said = (
        f"'s GPU, {log.device}, is not in the catalogue" if log.device else " does not name its GPU"
    )
    return f"the log{said}, and the prediction is for {step.gpu_type}s. Give --gpu-type"


def _other_job(log: TrainingLog, step: TrainResult, gpu_tokens: float) -> Iterator[str]:
    yield from log.differences
    sizes = {
        "parameters": (log.parameters, step.parameters),
        "tokens a step for each GPU": (None if log.differences else log.gpu_tokens, gpu_tokens),
    }
    for name, (logged, own) in sizes.items():
        if logged and abs(own / logged - 1) > _SAME_SIZE:
            yield f"the log shows {logged:,.0f} {name}, but the job has {own:,.0f}"


def _judged(ratio: float, usual: float) -> tuple[str, str]:
    gap = abs(ratio - 1)
    run = f"The run's step is {gap:.0%} {'longer' if ratio > 1 else 'shorter'} than predicted"
    if gap <= usual:
        return "healthy", f"{run}, which is within simflow's usual error of about {usual:.0%}."
    if gap <= _RARE_ERROR:
        return "healthy", (
            f"{run}. That is over simflow's usual error of about {usual:.0%}, but shows no fault:"
            f" one prediction in ten is off by over {_RARE_ERROR:.0%}."
        )
    return "slow" if ratio > 1 else "faster", (
        f"{run}. simflow's usual error is about {usual:.0%}, and only one prediction in ten is off"
        f" by over {_RARE_ERROR:.0%}."
    )


def _memory(log: TrainingLog, step: TrainResult) -> dict[str, Any]:
    """The fullest rank's. What is allocated comes first, since that is what is predicted."""
    for kind in ("allocated", "reserved", None):
        peaks = [(getattr(each, f"{kind or 'other'}_gb"), each.rank) for each in log.memory]
        peak_gb, rank = max(peaks, key=lambda peak: peak[0] or 0, default=(None, None))
        if peak_gb:
            stage = _stage_of(rank, step)
            predicted_gb = step.peak_memory_gb if stage is None else step.memory_per_stage_gb[stage]
            return {
                "peak_memory_gb": peak_gb,
                "memory_kind": kind,
                "memory_rank": rank,
                "memory_stage": stage,
                "predicted_memory_gb": predicted_gb,
            }
    return {}


def _stage_of(rank: int | None, step: TrainResult) -> int | None:
    job = step.job
    if rank is None or rank >= step.gpus:
        return None
    in_a_row = job["tp"] * job["cp"] * (1 if job["pp_before_dp"] else job["dp"])
    return int(rank // in_a_row % job["pp"])


def _observations(
    log: TrainingLog, step: TrainResult, time_s: float, is_comparable: bool
) -> Iterator[str]:
    times = sorted(each.time_s for each in log.steps)
    shares = [each / statistics.median(times) for each in times]
    fast, slow = shares[len(shares) // 10], shares[-1 - len(shares) // 10]
    if slow / fast > _UNSTEADY:
        yield (
            f"Steps are unsteady: the middle four fifths take {format_seconds(fast * time_s)} to"
            f" {format_seconds(slow * time_s)}."
        )
    if (mean := statistics.fmean(shares)) > _UNSTEADY:
        yield (
            f"Long steps, of up to {format_seconds(shares[-1] * time_s)}, put the mean"
            f" {mean - 1:.0%} above the median."
        )
    if log.skipped:
        yield f"{counted(log.skipped, 'iteration')} skipped the optimizer, after an overflow."
    held_gb = max((size or 0 for each in log.memory for size in each[1:]), default=0)
    if is_comparable and held_gb > _NEARLY_FULL * step.gpu_memory_gb:
        yield f"Memory is near the limit: {held_gb:,.1f} of {step.gpu_memory_gb:,.1f} GiB are held."
    if log.allocator_retries:
        yield f"PyTorch's allocator had to free its cache {counted(log.allocator_retries, 'time')}."
    if is_comparable and step.oom:
        yield "The job ran, although it is predicted not to fit, so an option may be missing."
    timers = sorted(log.timers_ms.items(), key=lambda timer: -timer[1][1])[:_MOST_TIMERS]
    if listed := [
        f"{name} {' to '.join(dict.fromkeys(format_seconds(ms / 1e3) for ms in ends))}"
        for name, ends in timers
    ]:
        yield f"Its longest timers, which may overlap: {', '.join(listed)}."


def _checks(log: TrainingLog, step: TrainResult, verdict: str) -> Iterator[str]:
    if verdict not in ("slow", "faster"):
        return
    yield "See that the job above is the run's: its GPUs, attention, recompute and precision."
    if step.not_modelled:
        yield f"Try a run without what is not modelled: {', '.join(step.not_modelled[:4])}."
    if verdict == "faster":
        return
    if step.gpus > 1:
        yield (
            "Run nccl-tests on the same servers and give its log to `simflow compare`. The"
            " prediction assumes a healthy network, with the NICs of --nics-per-server and --nic."
        )
    yield (
        "Profile a few steps, and set them beside the predicted parts. Data loading, evaluation,"
        " checkpoints and a throttled GPU are not in the prediction."
    )

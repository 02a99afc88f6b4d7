"""Finds how many GPUs finish a run in time."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import fields

from simflow.analysis.whole_run import DAY_S
from simflow.errors import InputError
from simflow.hardware.gpus import GpuType
from simflow.results.study import Deadline, PlanResult, TriedCount
from simflow.topology.fabric import MAX_GPUS
from simflow.topology.options import design_of
from simflow.training.job import job_of
from simflow.training.model.counts import model_flops
from simflow.training.model.roofline import peak_tflops
from simflow.training.options import Model, Precision
from simflow.training.setup import JobInputs

_MOST_WITHOUT_GAIN = 8  # Two doublings.
_LEAST_GAIN = 0.97
_TOO_LARGE = "no layout fits in memory"


def fewest_gpus(
    plan_on: Callable[[int], PlanResult], inputs: JobInputs, tokens: float, days: float
) -> PlanResult:
    """More GPUs may be slower, where the batch or the layers divide badly, so counts are tried in
    turn, from those that would do at their peak. If none does, fewer are tried too, and the result
    is of the fastest."""
    if "global_batch" not in inputs.request.options:
        raise InputError("a plan needs the batch", "Give --global-batch")
    hardware = inputs.fabric or design_of(MAX_GPUS // 2, inputs.fabric_options, fill_servers=True)
    server, most = hardware.gpus_per_server, inputs.fabric.gpus if inputs.fabric else MAX_GPUS
    most = min(most, inputs.request.gpus or most)
    least = tokens * _peak_s_per_token(inputs, hardware.gpu_type) / (days * DAY_S)
    tried: list[TriedCount] = []
    best: tuple[float, PlanResult] | None = None
    refusal, counts = None, [*_counts(server, most)]
    first = min(bisect_left(counts, least), len(counts) - 1)
    for onward in (counts[first:], counts[:first][::-1]):
        without_gain = 0
        for gpus in onward:
            try:
                ranking = plan_on(gpus)
            except InputError as error:
                ranking, refusal = None, refusal or error
            run = ranking.plans[0].run if ranking and ranking.plans else None
            remark = "" if run else _TOO_LARGE if ranking else "no layout divides them"
            tried.append(TriedCount(gpus=gpus, days=run.days if run else None, remark=remark))
            is_gain = run and (best is None or run.days < _LEAST_GAIN * best[0])
            without_gain = 0 if is_gain or (ranking and not best) else without_gain + 1
            if ranking and run and (best is None or run.days < best[0]):
                best = run.days, ranking
            # Fewer than this could not be the fastest, even at their peak.
            is_too_few = best and gpus < counts[first] and gpus * best[0] < least * days
            if (run and run.days <= days) or is_too_few or without_gain >= _MOST_WITHOUT_GAIN:
                break
        if best is None or best[0] <= days:
            break
    tried.sort(key=lambda each: each.gpus)
    if best is None:
        if refusal and all(each.remark != _TOO_LARGE for each in tried):
            raise refusal
        cause = f"no layout fits in memory on {tried[0].gpus:,} to {tried[-1].gpus:,} GPUs"
        raise InputError(cause, "Fix fewer options, or shorten --seq")
    found = Deadline(days=days, gpus=best[1].gpus if best[0] <= days else None, tried=tried)
    return best[1].model_copy(update={"deadline": found})


def _peak_s_per_token(inputs: JobInputs, gpu: GpuType) -> float:
    """On one GPU. The model's FLOPs are the same in any layout, so it is given none."""
    options = inputs.request.options
    kept = {each.name for each in fields(Model)} | {"seq", "lora_rank", "capacity_factor"}
    job = job_of({name: options[name] for name in kept & options.keys()}, 1)[0]
    if gpu.bf16_tflops is None:
        return 0.0  # The first plan says what is missing.
    peak = peak_tflops(gpu, options.get("precision", Precision.BF16)) * 1e12
    return model_flops(job) / (job.batch.global_batch * job.batch.seq) / peak


def _counts(server: int, most: int) -> Iterator[int]:
    """Whole servers, in four steps to each doubling, and then `most`."""
    servers = 1
    while servers * server < most:
        yield servers * server
        servers += max(1, 1 << servers.bit_length() >> 3)
    yield most

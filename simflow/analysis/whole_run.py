"""From one step to a whole run, with failures, restarts and checkpoints.

Failures come at random, at a steady rate, and also during checkpoints and restarts. Each sends the
job back to its last checkpoint. The expected time is Daly's (2006).
"""

import math
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from simflow.errors import InputError
from simflow.hardware.prices import Prices, built_in_prices, load_prices
from simflow.hardware.validation import Record
from simflow.names import flag
from simflow.results.training import RunAssumption, TrainResult, WholeRun
from simflow.units import format_size, format_usd, parse_count, parse_speed_gbps

DAY_S, HOUR_S = 86_400, 3600
_GPUS_OF_A_RATE = 8 * 1000
_USUAL_FAILURE_RATE, _USUAL_RESTART_S = 3.8, 600
_STORAGE_GBS_A_GPU, _MOST_STORAGE_GBS = 0.15, 2000
_WEIGHT_BYTES, _MASTER_BYTES = 2, 4
_MOST_EXPONENT = 10
_LOW_GOODPUT = 0.5
_SOURCES = {
    "failure_rate": "Llama 3 on H100s; Meta's A100 clusters had 2.3 and 6.5",
    "restart_s": "Meta reports 5 to 20 minutes",
    "storage_speed": "0.15 GB/s a GPU as for BLOOM, up to Llama 3's 2 TB/s",
}


class RunOptions(Record):
    tokens: Annotated[float, BeforeValidator(lambda count: parse_count(count))] = Field(
        ge=1, le=1e18
    )
    failure_rate: float | None = Field(default=None, ge=0, le=1e6)
    """In 1,000 days of 8 GPUs."""
    mtbf_h: float | None = Field(default=None, ge=1e-6, le=1e9)
    restart_s: float | None = Field(default=None, ge=0, le=1e7)
    storage_speed: (
        Annotated[float, BeforeValidator(lambda speed: parse_speed_gbps(speed, "GB/s") / 8)] | None
    ) = None
    """In GB/s."""
    checkpoint_s: float | None = Field(default=None, ge=0, le=1e7)
    checkpoint_interval_s: float | None = Field(default=None, gt=0, le=1e9)
    gpu_hour_usd: float | None = Field(default=None, ge=0, le=1e6)


class Outlook:
    """What is assumed of a run, whatever its step."""

    def __init__(self, given: RunOptions, prices: Prices) -> None:
        self.given, self._prices = given, prices

    def of(self, step: TrainResult) -> tuple[WholeRun, list[str]]:
        given, gpus, step_s = self.given, step.gpus, step.step_time_s
        steps = math.ceil(given.tokens / (step.job["global_batch"] * step.job["seq"]))
        rate = _USUAL_FAILURE_RATE if given.failure_rate is None else given.failure_rate
        mtbf_s = _GPUS_OF_A_RATE * DAY_S / (rate * gpus) if rate else math.inf
        mtbf_s = given.mtbf_h * HOUR_S if given.mtbf_h else mtbf_s
        restart_s = _USUAL_RESTART_S if given.restart_s is None else given.restart_s
        storage_gbs = given.storage_speed or min(_STORAGE_GBS_A_GPU * gpus, _MOST_STORAGE_GBS)
        stored = 0 if step.job["lora_rank"] else _MASTER_BYTES + step.job["moment_bytes"]
        size_bytes = round(step.parameters * (_WEIGHT_BYTES + stored))
        write_s = size_bytes / 1e9 / storage_gbs
        write_s = write_s if given.checkpoint_s is None else given.checkpoint_s
        wanted_s = given.checkpoint_interval_s or best_interval_s(mtbf_s, write_s)
        interval_s = min(max(wanted_s, step_s), steps * step_s)
        share = goodput(mtbf_s, restart_s, write_s, interval_s)
        total_s = steps * step_s / share
        price = self._prices.gpu("hour_usd", step.gpu_type)
        hour_usd = price.value if given.gpu_hour_usd is None and price else given.gpu_hour_usd
        of_prices = f"a rough rent of {built_in_prices().date}" if price else "none is built in"
        shown = {
            "failure_rate": not given.mtbf_h and f"{rate:g} in 1,000 days of 8 GPUs",
            "mtbf_h": rate + (given.mtbf_h or 0) and f"a failure every {mtbf_s / HOUR_S:,.4g} h",
            "restart_s": f"{restart_s:,g} s to restart",
            "storage_speed": given.checkpoint_s is None and f"{storage_gbs:,.4g} GB/s to storage",
            "checkpoint_s": f"{write_s:,.4g} s to write {format_size(size_bytes)}",
            "checkpoint_interval_s": f"a checkpoint every {interval_s:,.0f} s"
            + " (one step)" * (interval_s > wanted_s)
            + " (the whole run)" * (interval_s < wanted_s),
            "gpu_hour_usd": "no price"
            if hour_usd is None
            else f"{format_usd(hour_usd)} a GPU-hour",
        }
        sources = _SOURCES | {
            "mtbf_h": f"that rate on {gpus:,} GPUs",
            "checkpoint_s": "the job waits for it",
            "checkpoint_interval_s": "the best",
            "gpu_hour_usd": "from --prices" if price and price.is_quoted else of_prices,
        }
        run = WholeRun(
            tokens=given.tokens,
            steps=steps,
            days=total_s / DAY_S,
            gpu_hours=total_s / HOUR_S * gpus,
            goodput=share,
            cost_usd=None if hour_usd is None else total_s / HOUR_S * gpus * hour_usd,
            days_without_stops=steps * step_s / DAY_S,
            failures=total_s / mtbf_s,
            mtbf_h=mtbf_s / HOUR_S if mtbf_s < math.inf else None,
            restart_s=restart_s,
            checkpoint_bytes=size_bytes,
            checkpoint_s=write_s,
            checkpoint_interval_s=interval_s,
            gpu_hour_usd=hour_usd,
            assumptions=[
                RunAssumption(
                    option=flag(name),
                    value=str(text),
                    source=sources[name] if getattr(given, name) is None else "given",
                )
                for name, text in shown.items()
                if text
            ],
        )
        notes = [
            f"Failures leave a goodput of {share:.2g}, since each stops the whole job. Jobs of "
            "this size restart in parts or from memory, which is not modelled: try a lower "
            "--restart-s and --checkpoint-s."
        ]
        notes *= share < _LOW_GOODPUT
        if given.gpu_hour_usd is None:
            notes += self._prices.gpu_notes("hour_usd", step.gpu_type)
        return run, notes


def take_outlook(options: dict[str, Any]) -> Outlook | None:
    """Takes a whole run's options out of those of `train`. None without `tokens`."""
    own = {name: options.pop(name, None) for name in (*RunOptions.model_fields, "prices")}
    own = {name: value for name, value in own.items() if value is not None}
    if "tokens" not in own:
        for name in own:
            raise InputError(f"{flag(name)} is about a whole run", "Add --tokens N, or drop it")
        return None
    for one, other in (("failure_rate", "mtbf_h"), ("storage_speed", "checkpoint_s")):
        if one in own and other in own:
            raise InputError(f"{flag(one)} and {flag(other)} set the same thing", "Drop one")
    prices = load_prices(own.pop("prices", None))
    return Outlook(RunOptions(**own), prices)


def goodput(mtbf_s: float, restart_s: float, write_s: float, interval_s: float) -> float:
    """The share of the time that goes into steps that are kept."""
    if mtbf_s == math.inf:
        return interval_s / (interval_s + write_s)
    if (restart_s + write_s + interval_s) / mtbf_s > _MOST_EXPONENT:
        raise InputError(
            f"the run would hardly ever end, with a failure every {mtbf_s:,.3g} s and "
            f"{restart_s + write_s + interval_s:,.0f} s from a failure to the next checkpoint",
            "Give rarer failures (--failure-rate or --mtbf-h), or a faster restart or checkpoint",
        )
    tries = math.exp(restart_s / mtbf_s) * math.expm1((interval_s + write_s) / mtbf_s)
    return interval_s / (mtbf_s * tries)


def best_interval_s(mtbf_s: float, write_s: float) -> float:
    """Of work between checkpoints. Young's sqrt(2 * write * MTBF) is its first approximation."""
    if mtbf_s == math.inf:
        return math.inf
    low, high = 0.0, 1.0  # In MTBFs. The optimum x has x + ln(1 - x) = -write / MTBF.
    while high - low > 1e-12:
        middle = (low + high) / 2
        is_short = middle + math.log1p(-middle) > -write_s / mtbf_s
        low, high = (middle, high) if is_short else (low, middle)
    return high * mtbf_s

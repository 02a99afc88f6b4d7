"""Repeats a simulation over seeds, for the median and the tail."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.errors import CutFabricError, FieldError, InputError, quoted
from simflow.results.collectives import BenchResult, RunResult
from simflow.results.network import Seeds, SeedSpread
from simflow.results.training import TrainResult
from simflow.units import format_size

MAX_SEEDS = 10_000

R = TypeVar("R", BenchResult, RunResult, TrainResult)


def over_seeds(cluster: Cluster, count: int | None, simulate: Callable[[Cluster], R]) -> R:
    """The result of the first seed that runs, with `seeds` filled in. A `count` of None is one run.

    The seeds are the cluster's and those that follow it.
    """
    if count is None:
        return simulate(cluster)
    if not isinstance(count, int) or not 1 <= count <= MAX_SEEDS:
        error = FieldError(f"seeds is {quoted(count)}", f"Give a count of 1 to {MAX_SEEDS:,}")
        error.key = "seeds"
        raise error
    first_seed, on_progress = cluster.settings.seed, cluster.on_progress
    results: list[R] = []  # Only the first is kept, since each may be large.
    times_us: dict[int, list[float]] = {}
    cuts: dict[int, str] = {}
    for index, seed in enumerate(range(first_seed, first_seed + count)):
        try:
            result = simulate(cluster.with_seed(seed) if index else cluster)
        except CutFabricError as cut:
            cuts[seed] = cut.cause
        else:
            results = results or [result]
            times_us[seed] = [time_us for _, time_us in _times_us(result)]
        on_progress("Trying seeds", (index + 1) / count)
    if not results:
        cause = f"with all {count:,} seeds {cuts[first_seed]}" if count > 1 else cuts[first_seed]
        raise InputError(cause, "Remove a fault", cluster.fabric.path)
    first: R = results[0]
    ran, columns = list(times_us), list(zip(*times_us.values(), strict=True))
    named = zip(_times_us(first), columns, strict=True)
    rows = [_spread(name, column, ran) for (name, _), column in named]
    notes: list[str] = [f"With seed {seed}, {cause}." for seed, cause in list(cuts.items())[:1]]
    if ran[0] != first_seed:
        notes.append(f"The result above is that of seed {ran[0]}, the first that ran.")
    if ran[1:] and all(row.best_us == row.worst_us for row in rows):
        notes.append("Every seed that ran gave the same time.")
    seeds = Seeds(count=count, first_seed=first_seed, cut=len(cuts), cut_seeds=[*cuts], rows=rows)
    return first.model_copy(update={"seeds": seeds, "warnings": [*first.warnings, *notes]})


def _times_us(result: BenchResult | RunResult | TrainResult) -> list[tuple[str, float]]:
    if isinstance(result, BenchResult):
        return [(format_size(row.bytes), row.time_us) for row in result.rows]
    if isinstance(result, RunResult):
        return [("total", result.total_us)]
    return [("step", result.step_time_s * 1e6)]


def _spread(name: str, times_us: Sequence[float], seeds: list[int]) -> SeedSpread:
    p95_us, p99_us = np.percentile(times_us, [95, 99], method="inverted_cdf").tolist()
    return SeedSpread(
        name=name,
        best_us=min(times_us),
        median_us=float(np.median(times_us)),
        p95_us=p95_us,
        p99_us=p99_us,
        worst_us=max(times_us),
        worst_seed=seeds[int(np.argmax(times_us))],
        times_us=list(times_us),
    )

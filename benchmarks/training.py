"""How close `train` comes to published runs, on sources that the fit has not seen.

    python benchmarks/training.py FOLDER [--refit] [--jobs N]

FOLDER holds `measured.csv`, `recent.csv` and `recipe_flags.csv`. Each source is simulated with
constants fitted without it. `--refit` also rewrites the built-in constants, fitted to all sources.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from math import nan
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from kernel_fit import KEYS, START, Values, constants_of, error_of, improved, kernels_text, slope_of
from numpy import nanmean, quantile
from training_runs import Run, read_runs

import simflow.training
from simflow.analysis.training import train_result
from simflow.measure.calibration.training import fitted_efficiency, with_efficiency
from simflow.training.setup import TrainingSetup, training_setup

ROUNDS = 3
CALIBRATIONS = 5
"""So many runs of each source and GPU, evenly spaced, are each tried as the one to calibrate on.
So is the *typical* run, whose uncalibrated error is their median."""


class Outcome(NamedTuple):
    run: Run
    step_time_s: float
    fitted_s: float
    """With the constants that all sources give."""
    memory_gb: float
    oom: bool
    calibrated_s: list[float]
    after_typical_s: float | None

    @property
    def error(self) -> float:
        return self.step_time_s / self.run.step_time_s - 1


def fitted(runs: Sequence[Run], pool: Executor) -> tuple[Values, dict[str, Values]]:
    """For all sources, and without each. A fit without one starts anew, and is corrected with the
    others' simulated errors at its own constants. It borrows only the last round's gradients."""
    used, values = [run for run in runs if run.is_fitted], START
    for _ in range(ROUNDS):
        at, slopes = values, list(pool.map(partial(slope_of, values), used, chunksize=8))
        values = improved(at, used, slopes)
    without = {}
    for source in dict.fromkeys(run.source for run in used):
        pairs = (pair for pair in zip(used, slopes, strict=True) if pair[0].source != source)
        others, their_slopes = zip(*pairs, strict=True)
        first = improved(at, others, their_slopes)
        errors = pool.map(partial(error_of, first), others, chunksize=8)
        corrected = [s._replace(error=e) for s, e in zip(their_slopes, errors, strict=True)]
        without[source] = improved(first, others, corrected)
    return values, without


def outcomes_of(fitted: Values, runs: Sequence[Run], values: Values) -> list[Outcome]:
    """Of one source and GPU."""

    def setup_of(run: Run) -> TrainingSetup:
        return training_setup(None, None, run.options)._replace(constants=constants_of(values))

    results = [train_result(each, each.simulate()) for each in map(setup_of, runs)]
    timed = [index for index, run in enumerate(runs) if run.step_time_s]
    by_error = sorted(timed, key=lambda index: results[index].step_time_s / runs[index].step_time_s)
    typical = by_error[len(timed) // 2]
    spaced = {timed[int((turn + 0.5) * len(timed) / CALIBRATIONS)] for turn in range(CALIBRATIONS)}
    efficiency = {
        i: fitted_efficiency(setup_of(runs[i]), runs[i].step_time_s) for i in {*spaced, typical}
    }
    outcomes = []
    for index, (run, result) in enumerate(zip(runs, results, strict=True)):
        own = setup_of(run)
        after_s = {
            other: with_efficiency(own, each).simulate().time_us / 1e6
            for other, each in efficiency.items()
            if other != index and run.step_time_s
        }
        calibrated_s = [time_s for other, time_s in after_s.items() if other in spaced]
        outcomes.append(
            Outcome(
                run,
                result.step_time_s,
                own._replace(constants=constants_of(fitted)).simulate().time_us / 1e6,
                result.peak_memory_gb,
                result.oom,
                calibrated_s,
                after_s.get(typical),
            )
        )
    return outcomes


def grouped(items: Iterable, key: Callable) -> dict:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def print_times(title: str, outcomes: Iterable[Outcome]) -> None:
    print(f"\n| {title} | Runs | Bias | Error | Worst | Fitted | After a typical run | After any |")
    print("|---|---|---|---|---|---|---|---|")
    totals, outcomes = [], list(outcomes)
    for source, own in grouped(outcomes, lambda each: each.run.source).items():
        typical = [(each.after_typical_s, each) for each in own if each.after_typical_s]
        spaced = [(time_s, each) for each in own for time_s in each.calibrated_s]
        errors = [
            mean([abs(time_s / each.run.step_time_s - 1) for time_s, each in pairs] or [nan])
            for pairs in (
                [(each.step_time_s, each) for each in own],
                [(each.fitted_s, each) for each in own],
                typical,
                spaced,
            )
        ]
        totals.append(errors)
        worst = max(abs(each.error) for each in own)
        cells = " | ".join(f"{e:.1%}" for e in (errors[0], worst, *errors[1:])).replace("nan%", "")
        print(f"| {source} | {len(own)} | {mean(each.error for each in own):+.1%} | {cells} |")
    first, *others = (f"**{nanmean(column):.1%}**" for column in zip(*totals, strict=True))
    print(f"| **mean** | | | {first} | | {' | '.join(others)} |")
    errors = [abs(each.error) for each in outcomes]
    print(f"\nOver the {len(errors)} runs: mean {mean(errors):.1%}, median", end=" ")
    print(f"{quantile(errors, 0.5):.1%}, and nine in ten within {quantile(errors, 0.9):.1%}.")


def print_memory(outcomes: Iterable[Outcome]) -> None:
    print("\n| Source | Runs (OOM) | Verdicts right | Memory logged as | Its error |")
    print("|---|---|---|---|---|")
    for source, own in grouped(outcomes, lambda each: each.run.source).items():
        failed = [each.run.row["oom"] == "true" for each in own]
        right = mean(each.oom == oom for each, oom in zip(own, failed, strict=True))
        logged = [each for each in own if each.run.row["peak_memory_gb"]]
        errors = [each.memory_gb / float(each.run.row["peak_memory_gb"]) - 1 for each in logged]
        memory = (
            f"{logged[0].run.row['memory_kind']} | {mean(map(abs, errors)):.1%}" if logged else "|"
        )
        print(f"| {source} | {len(own)} ({sum(failed)}) | {right:.1%} | {memory} |")


def print_choices(outcomes: Iterable[Outcome]) -> None:
    """Among the layouts that ran: how much slower than the best was the one predicted fastest."""
    ran = (each for each in outcomes if each.run.source == "layouts")
    sweeps = grouped(ran, lambda each: tuple(each.run.row[key] for key in ("model", "seq", "gpus")))
    losses = [
        min(own, key=lambda each: each.step_time_s).run.step_time_s
        / min(each.run.step_time_s for each in own)
        - 1
        for own in sweeps.values()
    ]
    print(f"\nIn {len(losses)} sweeps of layouts, the one predicted fastest was measured", end=" ")
    print(f"{mean(losses):.1%} slower than the best on average, and {max(losses):.1%} at worst.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    runs = read_runs(given.folder)
    sites = grouped(runs, lambda run: (run.source, run.row["gpu"]))
    with ProcessPoolExecutor(given.jobs) as pool:
        values, without = fitted(runs, pool)
        by_site = pool.map(
            partial(outcomes_of, values),
            sites.values(),
            [without.get(source, values) for source, _ in sites],
        )
        outcomes = [each for own in by_site for each in own]
    timed = [each for each in outcomes if each.run.step_time_s]
    print_times("Dense bf16 and fp16", (each for each in timed if each.run.is_plain))
    print_times("Low precision and MoE", (each for each in timed if not each.run.is_plain))
    print_times("With their recipe's flags", (each for each in timed if each.run.has_flags))
    print_memory(outcomes)
    ran = [each.oom for each in outcomes if each.run.row["oom"] != "true"]
    print(f"\n{sum(ran)} of the {len(ran)} runs that ran are called OOM ({mean(ran):.1%}).")
    print_choices(timed)
    if given.refit:
        heading = (
            f"The speed of training kernels: {len(KEYS)} constants, fitted to "
            f"{sum(run.is_fitted for run in runs)} published runs from {len(without)} sources. "
            "roofline.py explains each. Written by `benchmarks/training.py --refit`; "
            "docs/training-accuracy.md has the method."
        )
        path = Path(simflow.training.__file__).parent / "model" / "data" / "kernels.toml"
        path.write_text(kernels_text(values, heading))


if __name__ == "__main__":
    main()

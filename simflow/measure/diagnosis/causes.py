"""Ranks the causes of slow runs: by the log's clues, each fault's fit, and how common it is."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from statistics import fmean, median_high
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.hardware.accuracy import band_of
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.advice import ADVICE, Advice
from simflow.measure.diagnosis.candidates import (
    LEVEL_RATIO,
    Candidate,
    candidates_for,
    rebuilt,
    with_nics,
)
from simflow.measure.diagnosis.clues import Clues
from simflow.measure.diagnosis.yardstick import judge, judged_part
from simflow.results.measured import Cause
from simflow.units import counted

# By band of size: the inverse of how far healthy runs are from their simulations.
_WEIGHTS = np.array([1 / 3, 1 / 2, 1])
_LATENCY_ONLY_BYTES = 16 << 10
_MOST_JUMPS = 5
_ERROR_OF_ONE_SIZE = 0.06
# The model's errors at nearby sizes go together, so a long curve says no more than this many.
_MOST_INDEPENDENT_SIZES = 8
_ODDS_OF_A_SUSPECT = 5
_MOST_LEFT_BY_A_MAIN_CAUSE = 0.65
_MOST_PLATEAU_ERROR = 0.14
_MOST_MISFIT = 0.3
# Misfits are alike if they differ by less than the model's own error could make them.
_ALIKE_RATIO, _ALIKE_MARGIN = 1.25, 0.02
_LISTED_RATIO, _LISTED_MARGIN = 2, 0.05
_MOST_LISTED, _MOST_BESIDE_A_SHOWN_ONE = 8, 3


class FaultFit(NamedTuple):
    cause: str
    description: str
    log_error: float
    """The weighted mean of |log(simulated / measured)|."""
    reaches_plateau: bool
    """Whether it gives the measured bandwidth at the largest sizes."""
    cost: float
    """The negative log likelihood. A fault that can take many levels pays for that freedom."""
    simulated: Callable[[], Curve]


class FaultSearch:
    """For runs of one set-up, collective and sizes, which share their simulations."""

    def __init__(self, curve: Curve, network_is_known: bool = False) -> None:
        octave = np.log2(np.maximum(curve.sizes, _LATENCY_ONLY_BYTES)).round()
        self._chosen = np.diff(octave, append=np.inf) > 0
        curve = curve.at(self._chosen)
        self._judged = len(judged_part(curve).sizes)
        self._weights = _WEIGHTS[[band_of(size) for size in curve.sizes.tolist()]]
        self._points = min(self._weights.sum(), _MOST_INDEPENDENT_SIZES)
        self._candidates = list(candidates_for(curve, network_is_known))
        self._times_us: dict[Hashable, NDArray[np.float64]] = {}

    def fits(self, measured_us: NDArray[np.float64], skipped: set[str]) -> list[FaultFit]:
        """The best for each cause, likeliest first."""
        fits: list[FaultFit] = []
        starts: dict[Hashable, int] = {}
        for candidate in self._candidates:
            # A fault that cuts a user's fabric in two would have stopped the run.
            with suppress(InputError):
                if candidate.cause not in skipped:
                    fits.append(self._best(candidate, measured_us[self._chosen], starts))
        best: dict[str, FaultFit] = {}
        for fit in sorted(fits, key=lambda fit: (not fit.reaches_plateau, fit.cost)):
            best.setdefault(fit.cause, fit)
        return list(best.values())

    def _best(
        self, candidate: Candidate, measured_us: NDArray[np.float64], starts: dict[Hashable, int]
    ) -> FaultFit:
        """Laying out a fault is the cost, so levels are first tried on the largest sizes alone."""
        levels, curve_at = candidate.levels, cache(candidate.curve_at)

        def errors(index: int, first: int = 0) -> NDArray[np.float64]:
            if (key := (candidate.curve_at, levels[index], first)) not in self._times_us:
                self._times_us[key] = curve_at(levels[index]).at(slice(first, None)).simulated_us()
            return np.log(self._times_us[key] / measured_us[first:])

        def plateau_error(index: int) -> float:
            return float(median_high(errors(index, -self._judged)))

        def fit_at(index: int) -> FaultFit:
            log_error = float(np.average(np.abs(errors(index)), weights=self._weights))
            # Laplace errors of unknown scale, and any level as likely as another.
            floor = _ERROR_OF_ONE_SIZE / math.sqrt(self._points)
            is_fine = len(levels) > 1 and levels[-1] < 1.01 * LEVEL_RATIO * levels[-2]
            fitting = max(2 * floor / math.log(LEVEL_RATIO), 1) if is_fine else 1
            chance = candidate.share * min(fitting / len(levels), 1)
            return FaultFit(
                candidate.cause,
                candidate.describe(levels[index]),
                log_error,
                abs(plateau_error(index)) < _MOST_PLATEAU_ERROR,
                self._points * math.log1p(log_error / floor) - math.log(chance),
                lambda: candidate.curve_at(levels[index]),
            )

        if candidate.proportional:
            tried = [starts.get(levels, len(levels) // 3)]
            for _ in range(_MOST_JUMPS):
                wanted = math.log(levels[tried[-1]]) + plateau_error(tried[-1])
                tried.append(int(np.abs(np.log(levels) - wanted).argmin()))
            index = min(tried, key=lambda index: abs(plateau_error(index)))
            starts.setdefault(levels, index)
            toward = 1 if np.average(errors(index), weights=self._weights) > 0 else -1
            tried = [index, min(max(index + toward, 0), len(levels) - 1)]
        else:
            tried = list(range(len(levels)))
        tried.sort(key=lambda index: abs(plateau_error(index)))
        close = [index for index in tried if abs(plateau_error(index)) < _MOST_PLATEAU_ERROR]
        return min(map(fit_at, close or tried[:1]), key=lambda fit: fit.cost)


class Examination(NamedTuple):
    """What one slow run says of each cause."""

    fits: dict[str, FaultFit]
    clues: Clues
    first: tuple[str, str] | None = None
    """A cause that the log shows, and a sentence on the loss that it leaves. The fits add to it."""


def examine(curve: Curve, clues: Clues, search_of: Callable[[Curve], FaultSearch]) -> Examination:
    """Where a fault in the log explains much of the loss but not all, a second one is sought."""

    def fits_on(base: Curve, skipped: set[str]) -> dict[str, FaultFit]:
        return {fit.cause: fit for fit in search_of(base).fits(curve.measured_us, skipped)}

    fits, known = fits_on(curve, clues.ruled_out), dict[str, Curve]()
    if clues.nics_used and "fewer_nics" in fits:
        members = curve.library.communicator.members
        known["fewer_nics"] = rebuilt(
            curve, with_nics(curve.cluster.fabric, members, clues.nics_used)
        )
    for name in clues.shown:
        if name in fits and not fits[name].reaches_plateau and name not in known:
            known[name] = replace(
                fits[name].simulated(), sizes=curve.sizes, measured_us=curve.measured_us
            )
    for name, faulty in known.items():
        verdict, left = judge(faulty)
        alone = judge(curve).fraction_of_expected / left
        if verdict == "slow" and alone < _MOST_LEFT_BY_A_MAIN_CAUSE:
            loss = (
                f"Alone it would leave {alone:.0%} of the bandwidth. The run reaches only "
                f"{left:.0%} of that, so one of the causes below is at work too."
            )
            return Examination(fits_on(faulty, clues.ruled_out | {name}), clues, (name, loss))
    return Examination(fits, clues)


def rank_causes(tests: Sequence[Examination], advice_for: Callable[[str], Advice]) -> list[Cause]:
    """For the first test. The others are slow runs of the same hosts, which a cause should explain
    too. First come those that a log shows and that can slow a run this much; then the curves';
    then the rest of the logs'."""
    own = tests[0]
    reaching = [fit for fit in own.fits.values() if fit.reaches_plateau]
    shared = [fit for fit in reaching if all(_reaches(test, fit.cause) for test in tests)]
    tests, reaching = (tests, shared) if shared else ([own], reaching)
    shown, suspected = dict[str, list[str]](), dict[str, list[str]]()
    for test in reversed(tests):
        shown |= test.clues.shown
        suspected |= test.clues.suspected
    errors = {
        fit.cause: fmean(test.fits[fit.cause].log_error for test in tests) for fit in reaching
    }

    def cost(fit: FaultFit) -> tuple[bool, float]:
        odds = (ADVICE[fit.cause].reports + 1) * (
            _ODDS_OF_A_SUSPECT if fit.cause in suspected else 1
        )
        return fit.cause not in shown, fmean(t.fits[fit.cause].cost for t in tests) - math.log(odds)

    def cause(name: str, evidence: list[str], alike: Sequence[str] = ()) -> Cause:
        advice = advice_for(name)
        return Cause(
            cause=name,
            summary=advice.summary,
            evidence=[*shown.get(name, ()), *suspected.get(name, ()), *evidence],
            check=advice.check,
            misfit=own.fits[name].log_error if name in errors else None,
            alike=list(alike),
        )

    reaching.sort(key=cost)
    most = min(min(errors.values(), default=0) * _LISTED_RATIO + _LISTED_MARGIN, _MOST_MISFIT)
    confirmed = [fit.cause for fit in reaching if fit.cause in shown]
    most = min([most, *(errors[name] for name in confirmed[:1])])
    listed = [fit for fit in reaching if fit.cause in shown or errors[fit.cause] <= most]
    listed = listed[: max(len(confirmed), _MOST_BESIDE_A_SHOWN_ONE) if confirmed else _MOST_LISTED]
    also = [f"It fits {counted(len(tests) - 1, 'other slow test')} of these hosts too."] * (
        len(tests) > 1
    )
    causes = [cause(own.first[0], [own.first[1]])] if own.first else []
    for fit in listed:
        # A log that shows a cause has told it from the others.
        rivals = (other.cause for other in listed if other is not fit and not confirmed)
        alike = [name for name in rivals if _are_alike(errors[fit.cause], errors[name])]
        causes.append(cause(fit.cause, [_match(fit), *also], alike))
    for name in shown:
        if all(each.cause != name for each in causes):
            doubt = ["Simulated alone, it does not give this curve."] * (name in own.fits)
            causes.append(cause(name, doubt))
    if not listed:
        closest = sorted(reaching or own.fits.values(), key=lambda fit: fit.log_error)[:1]
        causes.append(
            cause("unexplained", [f"The closest is {f.cause}. {_match(f)}" for f in closest])
        )
    return causes


def _reaches(test: Examination, cause: str) -> bool:
    return cause in test.fits and test.fits[cause].reaches_plateau


def _are_alike(one: float, other: float) -> bool:
    return max(one, other) <= min(one, other) * _ALIKE_RATIO + _ALIKE_MARGIN


def _match(fit: FaultFit) -> str:
    return f"With {fit.description}, the simulation is {fit.log_error:.0%} off the curve."

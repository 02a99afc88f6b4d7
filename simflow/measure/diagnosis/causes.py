"""Ranks the causes of a slow run, by how well each fault fits and by the log's clues."""

import math
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from statistics import median_high
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.hardware.accuracy import band_of
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.advice import ADVICE
from simflow.measure.diagnosis.candidates import Candidate, candidates_for
from simflow.measure.diagnosis.clues import Clues
from simflow.measure.diagnosis.verdict import judged_part
from simflow.results.measured import Cause

# By band of size: the inverse of how far healthy runs are from their simulations.
_WEIGHTS = np.array([1 / 3, 1 / 2, 1])
_LATENCY_ONLY_BYTES = 16 << 10
_MOST_JUMPS = 5
_LOG_ERROR_FLOOR = 0.01
_MOST_PLATEAU_ERROR = 0.14
_MOST_MISFIT = 0.3
# Misfits are alike if they differ by less than the model's own error could make them.
_ALIKE_RATIO, _ALIKE_MARGIN = 1.25, 0.02
_LISTED_RATIO, _LISTED_MARGIN = 2, 0.05


class FaultFit(NamedTuple):
    cause: str
    description: str
    log_error: float
    """The weighted mean of |log(simulated / measured)|."""
    reaches_plateau: bool
    """Whether it gives the measured bandwidth at the largest sizes."""
    cost: float
    """Lower is likelier. A fault that can take many levels pays for that freedom."""


class FaultSearch:
    """For runs of one set-up, collective and sizes, which share their simulations."""

    def __init__(self, curve: Curve, network_is_known: bool = False) -> None:
        octave = np.log2(np.maximum(curve.sizes, _LATENCY_ONLY_BYTES)).round()
        self._chosen = np.diff(octave, append=np.inf) > 0
        curve = curve.at(self._chosen)
        self._judged = len(judged_part(curve).sizes)
        self._weights = _WEIGHTS[[band_of(size) for size in curve.sizes.tolist()]]
        self._candidates = list(candidates_for(curve, network_is_known))
        self._times_us: dict[tuple[Candidate, int, int], NDArray[np.float64]] = {}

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
            if (key := (candidate, index, first)) not in self._times_us:
                self._times_us[key] = curve_at(levels[index]).at(slice(first, None)).simulated_us()
            return np.log(self._times_us[key] / measured_us[first:])

        def plateau_error(index: int) -> float:
            return float(median_high(errors(index, -self._judged)))

        def fit_at(index: int) -> FaultFit:
            log_error = float(np.average(np.abs(errors(index)), weights=self._weights))
            # The negative log likelihood of Laplace errors of unknown scale, under a flat prior.
            cost = self._weights.sum() * math.log(log_error + _LOG_ERROR_FLOOR) + math.log(
                len(levels)
            )
            reaches = abs(plateau_error(index)) < _MOST_PLATEAU_ERROR
            return FaultFit(
                candidate.cause, candidate.describe(levels[index]), log_error, reaches, cost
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


def rank_causes(curve: Curve, search: FaultSearch, clues: Clues) -> list[Cause]:
    """Those that the log shows and that can slow a run this much; then the curve's; then the rest
    of the log's."""
    fits = {fit.cause: fit for fit in search.fits(curve.measured_us, clues.ruled_out)}
    reaching = [fit for fit in fits.values() if fit.reaches_plateau]
    confirmed = [fit for fit in reaching if fit.cause in clues.shown]
    least = min((fit.log_error for fit in reaching), default=0)
    most = min(least * _LISTED_RATIO + _LISTED_MARGIN, _MOST_MISFIT)
    if confirmed:
        most = min(most, confirmed[0].log_error)
    listed = confirmed + [fit for fit in reaching if fit not in confirmed and fit.log_error <= most]
    causes = [
        _cause(
            fit.cause,
            [*clues.shown.get(fit.cause, ()), _match(fit)],
            fit.log_error,
            [other.cause for other in listed if _are_alike(fit, other)],
        )
        for fit in listed
    ]
    for name, evidence in clues.shown.items():
        if all(fit.cause != name for fit in listed):
            doubt = ["Simulated alone, it does not give this curve."] * (name in fits)
            causes.append(_cause(name, evidence + doubt))
    if not listed:
        closest = sorted(reaching or fits.values(), key=lambda fit: fit.log_error)[:1]
        evidence = [f"The closest is {fit.cause}. {_match(fit)}" for fit in closest]
        causes.append(_cause("unexplained", evidence))
    return causes


def _are_alike(one: FaultFit, other: FaultFit) -> bool:
    better, worse = sorted((one.log_error, other.log_error))
    return one is not other and worse <= better * _ALIKE_RATIO + _ALIKE_MARGIN


def _match(fit: FaultFit) -> str:
    return f"With {fit.description}, the simulation is {fit.log_error:.0%} off the curve."


def _cause(
    name: str, evidence: list[str], misfit: float | None = None, alike: list[str] | None = None
) -> Cause:
    summary, check = ADVICE[name]
    return Cause(
        cause=name,
        summary=summary,
        evidence=evidence,
        check=check,
        misfit=misfit,
        alike=alike or [],
    )

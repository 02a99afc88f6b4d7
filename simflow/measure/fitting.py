"""Fits a profile's constants to measured curves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from simflow.hardware.profiles import Profile, value_range
from simflow.measure.curve import Curve

Floats = NDArray[np.float64]

_ROBUST_ABOVE = 0.02  # Larger errors count in proportion, not squared, so spikes pull little.
_STEP = 0.01  # For slopes, in the logarithm of a constant. Time is only piecewise smooth.
_LEAST_START = 0.01  # The fit moves logarithms, so a constant cannot start at 0.


class Fit(NamedTuple):
    profile: Profile
    values: dict[str, float]
    changes: Floats
    """Of the constants' logarithms."""
    slopes: Floats
    """d log(time) / d log(constant) at the result: a row for each point, a column for each key."""


class Method(NamedTuple):
    anchor: float
    """A constant that changes by a factor of e costs as much as this mean error, so one that the
    data do not determine stays near its starting value."""
    outlier_above: float = 1e6
    """Errors beyond this pull less and less: for pooling sites, some of which are odd."""
    most_steps: int = 30


def fit(
    curves: Sequence[Curve],
    start: Profile,
    keys: Sequence[str],
    weights: Floats,
    method: Method,
    ceilings: Mapping[str, float] | None = None,
) -> Fit:
    """Least robust error in log time. `weights` has one for each size of each curve in turn."""
    problem = _Problem(curves, start, keys, weights, method)
    low, high = np.log(np.maximum([value_range(key) for key in keys], 1e-4)).T
    high = np.minimum(high, np.log([(ceilings or {}).get(key, np.inf) for key in keys]))
    solution = least_squares(
        problem.residuals,
        np.clip(problem.origin, low + 1e-3, high - 1e-3) - problem.origin,
        problem.jacobian,
        bounds=(low - problem.origin, high - problem.origin),
        loss=cast(Any, problem.loss),  # The stubs expect a loss that can skip its slopes.
        x_scale=0.3,
        ftol=2e-3,
        max_nfev=method.most_steps,
    )
    values = problem.values(solution.x)
    return Fit(start.with_values(values), values, solution.x, problem.slopes)


class _Problem:
    """The unknowns are the logarithms of the constants over their starting values."""

    def __init__(
        self,
        curves: Sequence[Curve],
        start: Profile,
        keys: Sequence[str],
        weights: Floats,
        method: Method,
    ) -> None:
        self._curves, self._start, self._keys, self._method = curves, start, keys, method
        self._measured = np.log(np.concatenate([curve.measured_us for curve in curves]))
        self._weights = weights / weights.sum()
        self._reads = [[curve.reads(key) for curve in curves] for key in keys]
        self._last = (np.empty(0), np.empty(0))
        self.origin = np.log([max(start.value(key), _LEAST_START) for key in keys])
        self.slopes = np.zeros((len(self._measured), len(keys)))

    def values(self, changes: Floats) -> dict[str, float]:
        return dict(zip(self._keys, np.exp(self.origin + changes).tolist(), strict=True))

    def _log_times(self, changes: Floats, curves: Sequence[Curve]) -> Floats:
        profile = self._start.with_values(self.values(changes))
        return np.concatenate([np.empty(0), *(np.log(c.simulated_us(profile)) for c in curves)])

    def residuals(self, changes: Floats) -> Floats:
        if not np.array_equal(changes, self._last[0]):
            self._last = changes.copy(), self._log_times(changes, self._curves)
        return np.concatenate([self._last[1] - self._measured, changes])

    def jacobian(self, changes: Floats) -> Floats:
        here = self.residuals(changes)[: len(self._measured)] + self._measured
        for column, reads in enumerate(self._reads):
            curves = [c.at(read) for c, read in zip(self._curves, reads, strict=True) if read.any()]
            rows, stepped = np.concatenate(reads), changes.copy()
            stepped[column] -= _STEP  # Downwards, since efficiencies often sit at their limit.
            self.slopes[rows, column] = (here[rows] - self._log_times(stepped, curves)) / _STEP
        return np.vstack([self.slopes, np.eye(len(changes))])

    def loss(self, squares: Floats, /) -> Floats:
        """Each residual's cost and its slope by the square; no curvature, as in reweighting."""
        errors, changes = np.split(squares, [len(self._measured)])
        root = np.sqrt(errors + _ROBUST_ABOVE**2)
        anchor, far = self._method.anchor, self._method.outlier_above
        cost = np.r_[self._weights * far * np.log1p((root - _ROBUST_ABOVE) / far), anchor * changes]
        pull = self._weights / (2 * root * (1 + (root - _ROBUST_ABOVE) / far))
        slope = np.r_[pull, np.full(len(changes), anchor)]
        return np.array([cost, slope, np.zeros(len(cost))])

"""Fits some of a profile's constants to measured curves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.optimize import least_squares

from simflow.hardware.profiles import Profile, value_range
from simflow.measure.calibration.slopes import slopes_of
from simflow.measure.curve import Curve
from simflow_native.jit import Floats

_ROBUST_ABOVE = 0.02  # Larger errors count in proportion, not squared, so spikes pull little.
_LEAST_START = 0.01  # The fit moves logarithms, so a constant cannot start at 0.
_NOISE = 0.03  # Of one measured time.
_MOST_DOUBT = 0.3  # A constant is determined if that noise leaves it known to about this fraction.


class Fit(NamedTuple):
    profile: Profile
    values: dict[str, float]
    cost: float
    changes: Floats
    """Of the constants' logarithms."""
    slopes: Floats
    """d log(time) / d log(constant) at the result: a row for each point, a column for each key."""

    @property
    def undetermined(self) -> list[str]:
        """The keys that a measurement's noise leaves in doubt, with the others free too."""
        information = self.slopes.T @ self.slopes / _NOISE**2 + np.eye(len(self.values))
        doubts = np.sqrt(np.diag(np.linalg.inv(information)))
        return [key for key, doubt in zip(self.values, doubts, strict=True) if doubt > _MOST_DOUBT]


class Method(NamedTuple):
    anchor: float
    """A constant that changes by a factor of e costs as much as this mean error, so one that the
    data do not determine stays near its starting value."""
    outlier_above: float = 1e6
    """Errors beyond this pull less and less: for pooling sites, some of which are odd."""
    most_steps: int = 40
    least_gain: float = 1e-3
    """The search ends at a step that lowers the cost by less than this share."""


def fit(
    curves: Sequence[Curve],
    start: Profile,
    keys: Sequence[str],
    weights: Floats,
    method: Method,
    ceilings: Mapping[str, float] | None = None,
    guess: Mapping[str, float] | None = None,
) -> Fit:
    """Least robust error in log time. `weights` has one for each size of each curve in turn.

    The search begins at the values in `guess`, but constants are still anchored to `start`.
    """
    problem = _Problem(curves, start, keys, weights, method)
    low, high = np.log(np.maximum([value_range(key) for key in keys], 1e-4)).T
    high = np.minimum(high, np.log([(ceilings or {}).get(key, np.inf) for key in keys]))
    first = [
        (guess or {}).get(key, np.exp(own)) for key, own in zip(keys, problem.origin, strict=True)
    ]
    # SciPy's first step is as long as its starting point, unless that is 0.
    shift = np.clip(np.log(first), low + 1e-3, high - 1e-3) - problem.origin

    def residuals(moves: Floats) -> Floats:
        return problem.residuals(shift + moves)

    def jacobian(moves: Floats) -> Floats:
        return problem.jacobian(shift + moves)

    solution = least_squares(
        residuals,
        np.zeros(len(keys)),
        jacobian,
        bounds=(low - problem.origin - shift, high - problem.origin - shift),
        loss=cast(Any, problem.loss),  # The stubs expect a loss that can skip its slopes.
        x_scale=0.5,
        ftol=method.least_gain,
        max_nfev=method.most_steps,
    )
    values = problem.values(shift + solution.x)
    return Fit(start.with_values(values), values, solution.cost, shift + solution.x, problem.slopes)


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
        self.origin = np.log([max(start.value(key), _LEAST_START) for key in keys])
        self.slopes = np.zeros((len(self._measured), len(keys)))

    def values(self, changes: Floats) -> dict[str, float]:
        return dict(zip(self._keys, np.exp(self.origin + changes).tolist(), strict=True))

    def residuals(self, changes: Floats) -> Floats:
        profile = self._start.with_values(self.values(changes))
        simulated = np.concatenate([curve.simulated_us(profile) for curve in self._curves])
        return np.concatenate([np.log(simulated) - self._measured, changes])

    def jacobian(self, changes: Floats) -> Floats:
        profile = self._start.with_values(self.values(changes))
        self.slopes = slopes_of(self._curves, profile, self._keys)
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

"""Chooses the few constants that make a profile a site's own, and fits them to its curves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from simflow.engine.settings import OnProgress, ignore_progress
from simflow.hardware.accuracy import band_of
from simflow.hardware.profiles import KernelKind, Profile, value_range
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


MAX_SITE_CONSTANTS = 8
_METHOD = Method(anchor=5e-4)
_CLOSE = 0.05
_NOISE = 0.03  # Of one measured time.
_MOST_DOUBT = 0.3  # A constant is determined if that noise leaves it known to about this fraction.


class SiteFit(NamedTuple):
    profile: Profile
    values: dict[str, float]
    undetermined: list[str]
    """Among `values`, and among the hardware's constants that the runs do not exercise."""


def fit_site(curves: Sequence[Curve], start: Profile) -> SiteFit:
    """All `curves` are of one GPU architecture and one kind of NIC."""
    hardware, others = _candidates(curves, start)
    nics = next(key for key in hardware if key.endswith(".efficiency"))
    if hardware[nics] and not _limits_any(curves, start, nics):
        # Such runs show only that the NICs are fast enough. Left free, the fit would slow the NICs
        # until they limit too; so it may do that only if nothing else explains the runs.
        held = _fit_best(curves, start, hardware | {nics: False}, others)
        across = [curve for curve in curves if curve.reads(nics).any()]
        if max(curve.at(slice(-2, None)).errors(held.profile).min() for curve in across) < _CLOSE:
            return held
    return _fit_best(curves, start, hardware, others)


def _limits_any(curves: Sequence[Curve], profile: Profile, efficiency: str) -> bool:
    """Whether a tenth less of an efficiency would slow any measured size by half as much."""
    less = profile.with_values({efficiency: profile.value(efficiency) / 1.1})
    return any((c.simulated_us(less) > 1.05 * c.simulated_us(profile)).any() for c in curves)


def _fit_best(
    curves: Sequence[Curve], start: Profile, hardware: dict[str, bool], others: dict[str, bool]
) -> SiteFit:
    keys = [key for key, used in (hardware | others).items() if used]
    # Half of a usual sweep is sizes that all take the same time, so each band counts alike.
    band = np.array([band_of(size) for curve in curves for size in curve.sizes.tolist()])
    weights = 1 / np.bincount(band)[band]
    # All candidates are fitted once, only to find the few that make the most difference.
    trial = fit(curves, start, keys, weights, _METHOD)
    effects = weights @ np.abs(trial.slopes * trial.changes)
    keys = [
        keys[index] for index in sorted(np.argsort(-effects, kind="stable")[:MAX_SITE_CONSTANTS])
    ]
    result = fit(curves, start, keys, weights, _METHOD)
    doubtful = [
        key for key, doubt in zip(keys, _doubts(result.slopes), strict=True) if doubt > _MOST_DOUBT
    ]
    unexercised = [key for key, used in hardware.items() if not used]
    return SiteFit(result.profile, result.values, [*doubtful, *unexercised])


def left_out_errors(
    curves: Sequence[Curve], start: Profile, on_progress: OnProgress = ignore_progress
) -> Floats:
    """The error at every size of every curve in turn, under a fit to every other size."""
    counts = [len(curve.sizes) for curve in curves]
    is_odd = np.arange(sum(counts)) % 2 == 1
    errors = np.empty(sum(counts))
    for done, judged in enumerate((is_odd, ~is_odd)):
        on_progress("Fitting", done / 3)
        parts = list(zip(curves, np.split(judged, np.cumsum(counts)[:-1]), strict=True))
        profile = fit_site([curve.at(~part) for curve, part in parts], start).profile
        errors[judged] = np.concatenate([curve.at(part).errors(profile) for curve, part in parts])
    return errors


def _candidates(curves: Sequence[Curve], start: Profile) -> tuple[dict[str, bool], dict[str, bool]]:
    """The hardware's constants and the kernels', each with whether these runs exercise it."""
    fabric = max(curves, key=lambda curve: curve.library.communicator.spans_domains).cluster.fabric
    gpu, network = f"gpu.{fabric.gpu_type.architecture}", f"network.{fabric.nic_kind}"

    def used(*keys: str) -> bool:
        return any(np.all([curve.reads(key) for key in keys], axis=0).any() for curve in curves)

    kernels = [f"kernel.{kind}" for kind in KernelKind]
    ll, ll128, simple, nvls, p2p = map(used, kernels)
    ll_across, ll128_across, simple_across, nvls_across, p2p_across = (
        used(k, network) for k in kernels
    )
    uses_nvlink = any(curve.library.paths.ranks_per_server > 1 for curve in curves)
    hardware = {
        f"{gpu}.launch_us": True,
        f"{gpu}.flag_hop_us": ll or ll128,
        f"{gpu}.fence_hop_us": simple or nvls or p2p,
        f"{gpu}.channel_gbs": simple,
        f"{gpu}.nvlink_efficiency": uses_nvlink and (ll or ll128 or simple or p2p),
        f"{network}.latency_us": used(network),
        # Send/recv has limits of its own, so it cannot show what collectives get from a NIC.
        f"{network}.efficiency": ll128_across or simple_across or nvls_across,
    }
    others = {
        f"{gpu}.nvls_efficiency": nvls,
        f"{network}.rendezvous_us": used(network) and start.value(f"{network}.rendezvous_us") > 0,
        "host.launch_us_per_gpu": used("host.launch_us_per_gpu"),
        "kernel.ll.channel_factor": ll,
        "kernel.ll.nvlink_factor": ll and uses_nvlink,
        "kernel.ll.network_factor": ll_across,
        "kernel.ll128.start_us": ll128,
        "kernel.ll128.channel_factor": ll128,
        "kernel.simple.start_us": simple,
        "kernel.nvls.start_us": nvls,
        "kernel.nvls.step_us": nvls,
        "kernel.nvls.channel_factor": nvls,
        "kernel.p2p.start_us": p2p,
        "kernel.p2p.channel_factor": p2p,
        "kernel.p2p.network_factor": p2p_across,
        "kernel.p2p.network_channel_gbs": p2p_across,
    }
    return hardware, others


def _doubts(slopes: Floats) -> Floats:
    """The standard error of each constant's logarithm, with the others free too."""
    information = slopes.T @ slopes / _NOISE**2 + np.eye(slopes.shape[1])
    doubts: Floats = np.sqrt(np.diag(np.linalg.inv(information)))
    return doubts

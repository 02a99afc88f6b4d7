"""How near a measured run must come to its simulation to be healthy."""

from statistics import median_high
from typing import Literal, NamedTuple

import numpy as np

from simflow.analysis.confidence import kind_of
from simflow.hardware.accuracy import USUAL_KINDS
from simflow.measure.curve import Curve, NicCurve
from simflow_native.jit import Flags, Floats

Verdict = Literal["healthy", "slow", "faster", "unknown"]

_PLATEAU_BYTES = 64 << 30
_JUDGED_SIZES, _JUDGED_SPAN = 3, 17
# Healthy sites differ little in bandwidth and a lot in latency. So each limit runs from its first
# value to its second as the sizes go from reaching a quarter of the plateau to three quarters.
_SHARES_OF_PLATEAU = (0.25, 0.75)
_HEALTHY_FROM = (0.55, 0.8)
_SLOW_BELOW = (0.25, 0.8)
_SLOW_BELOW_WHERE_LESS_SURE = (0.25, 0.6)
# NCCL often beats the simulation a little, and a false "faster" sends people after other hardware.
_LEAST_FASTER = 1.3
_LATENCY_BOUND_BYTES = 1 << 20
_MANY_RANKS = 128  # From here the model's error at large sizes is three times as large.


class Judgement(NamedTuple):
    verdict: Verdict
    """`unknown` between the limits: both healthy and faulty runs have been that far off."""
    fraction_of_expected: float


class Yardstick(NamedTuple):
    """For all runs of one set-up, collective and sizes."""

    judged: Flags
    expected_us: Floats
    """At the judged sizes."""
    latency_us: float | None
    """At the smallest size, if that is small."""
    reaches_plateau: bool
    healthy_from: float
    slow_below: float

    def judge(self, measured_us: Floats) -> Judgement:
        if not self.expected_us.any():
            return Judgement("unknown", 1.0)
        # Spikes only ever add time, so the faster of two sizes is the one to trust.
        fraction = float(median_high(self.expected_us / measured_us[self.judged]))
        if fraction < self.healthy_from:
            return Judgement("slow" if fraction < self.slow_below else "unknown", fraction)
        is_faster = fraction > max(_LEAST_FASTER, 1 / self.healthy_from)
        return Judgement("faster" if is_faster else "healthy", fraction)

    def allows_latency(self, measured_us: Floats) -> bool:
        return not self.latency_us or self.latency_us / measured_us[:3].min() >= _SLOW_BELOW[0]


def yardstick_of(curve: Curve) -> Yardstick:
    judged, ranks = _judged(curve), curve.library.communicator.ranks
    if ranks == 1:
        return Yardstick(judged, np.zeros(1), None, False, 0, 0)
    largest = curve.at(judged)
    size = median_high(largest.sizes.tolist())
    reached = curve.share_of_bandwidth(size, _PLATEAU_BYTES)
    algorithm = next(iter(curve.at(slice(-1, None)).algorithms()), "")
    # With under 1 MiB for each rank, latency limits even a large size.
    is_usual = kind_of(curve.library, algorithm) in USUAL_KINDS and ranks < _MANY_RANKS
    is_sure = isinstance(curve, NicCurve) or (is_usual and size > ranks << 20)
    healthy_from, slow_below = (
        float(np.interp(reached, _SHARES_OF_PLATEAU, limits))
        for limits in (_HEALTHY_FROM, _SLOW_BELOW if is_sure else _SLOW_BELOW_WHERE_LESS_SURE)
    )
    is_small = curve.sizes[0] < _LATENCY_BOUND_BYTES
    return Yardstick(
        judged,
        largest.simulated_us(),
        float(curve.at(slice(1)).simulated_us()[0]) if is_small else None,
        reached >= _SHARES_OF_PLATEAU[1],
        healthy_from,
        slow_below,
    )


def judge(curve: Curve) -> Judgement:
    return yardstick_of(curve).judge(curve.measured_us)


def judged_part(curve: Curve) -> Curve:
    return curve.at(_judged(curve))


def _judged(curve: Curve) -> Flags:
    """The three largest sizes, without any that are far below the largest."""
    is_last = np.arange(len(curve.sizes), 0, -1) <= _JUDGED_SIZES
    return np.asarray(is_last & (curve.sizes >= curve.sizes[-1] / _JUDGED_SPAN))

"""Whether a run is as fast as its simulation."""

from statistics import median_high
from typing import Literal, NamedTuple

import numpy as np

from simflow.engine.simulate import BACKENDS, collective_time_us
from simflow.graph.tasks import Communication
from simflow.measure.curve import Curve
from simflow.names import Engine

_PLATEAU_BYTES = 64 << 30
_ON_PLATEAU = 0.75
_LATENCY_BOUND = 1 / 3
# The least healthy fraction of the expected bandwidth, by how much of the plateau the judged sizes
# should reach. Healthy sites differ little in bandwidth and a lot in latency.
_LEAST_HEALTHY = {_ON_PLATEAU: 0.8, _LATENCY_BOUND: 0.6, 0.0: 0.25}
# NCCL often beats the simulation a little, and a false "faster" sends people after other hardware.
_LEAST_FASTER = 1.3
_JUDGED_SIZES = 3
_JUDGED_SPAN = 17


class Judgement(NamedTuple):
    verdict: Literal["healthy", "slow", "faster"]
    fraction_of_expected: float


def judge(curve: Curve) -> Judgement:
    if curve.library.communicator.ranks == 1:
        return Judgement("healthy", 1.0)
    largest = judged_part(curve)
    # Spikes only ever add time, so the faster of two sizes is the one to trust.
    fraction = float(median_high(largest.simulated_us() / largest.measured_us))
    reached = _share_of_plateau(curve)
    least = next(value for share, value in _LEAST_HEALTHY.items() if reached >= share)
    if fraction < least:
        return Judgement("slow", fraction)
    return Judgement("faster" if fraction > max(_LEAST_FASTER, 1 / least) else "healthy", fraction)


def judged_part(curve: Curve) -> Curve:
    """The three largest sizes, without any that are far below the largest."""
    return curve.at(curve.sizes >= curve.sizes[-1] / _JUDGED_SPAN).at(slice(-_JUDGED_SIZES, None))


def reaches_plateau(curve: Curve) -> bool:
    return curve.library.communicator.ranks > 1 and _share_of_plateau(curve) >= _ON_PLATEAU


def _share_of_plateau(curve: Curve) -> float:
    """The simulated bandwidth at the judged sizes, over that of a very large message."""
    sizes = [median_high(judged_part(curve).sizes.tolist()), _PLATEAU_BYTES]
    # This only picks a threshold, and so large a message is too many for any backend but streams.
    sent = (Communication(curve.collective, curve.members, size) for size in sizes)
    times_us = [collective_time_us(each, curve.cluster, BACKENDS[Engine.STREAMS]) for each in sent]
    rates = np.divide(sizes, np.concatenate(times_us))
    return float(rates[0] / rates[1])

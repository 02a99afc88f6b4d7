"""Learns which algorithm and protocol a site's NCCL chose, where the modelled tuner differs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from simflow.collectives.library import DIRECT_COLLECTIVES
from simflow.collectives.plugins import Choice
from simflow.collectives.tuner import switch_can_reduce
from simflow.hardware.profiles import Profile, SeenChoice
from simflow.measure.curve import Curve
from simflow.names import Collective
from simflow.units import MAX_SIZE_BYTES
from simflow_native.jit import Floats

# The curve alone must gain this much in log time, summed over sizes, to overrule the tuner.
_DOUBT_A_SIZE, _DOUBT_A_SWITCH = 0.04, 0.1
_CERTAIN = 100.0
_LEAST_TELLING_BYTES = 32 << 10  # Below it, a slow launch looks just like another choice.
_OUTLIER = 0.3  # A size that no choice explains counts no more than this.
_PLATEAU_BYTES = 1 << 30  # A choice that is seen here holds for all larger sizes too.


def with_choices(curves: Sequence[Curve], profile: Profile, from_times: bool) -> Profile:
    """From the logs' tuning lines and, with `from_times`, from the choices that fit best.

    Earlier choices are kept for the shapes of group that these curves do not have.
    """
    if profile.version == 1:
        return profile
    by_shape: dict[tuple[Collective, int, int], list[Curve]] = defaultdict(list)
    for curve in filter(_chooses_freely, curves):
        paths = curve.library.paths
        by_shape[curve.collective, paths.ranks, paths.servers].append(curve)
    seen = [s for s in profile.seen if (s.collective, s.ranks, s.servers) not in by_shape]
    for alike in by_shape.values():
        seen += _ranges(alike, profile, from_times)
    return profile.model_copy(update={"seen": tuple(seen)})


def _chooses_freely(curve: Curve) -> bool:
    """A run whose settings narrow the choice says nothing of other runs."""
    tuning, collective = curve.cluster.tuning, curve.collective
    if collective in (*DIRECT_COLLECTIVES, *tuning.algorithms, *tuning.protocols):
        return False
    has_nvls = tuning.nvls and switch_can_reduce(tuning.data_type, tuning.reduction)
    return len(curve.sizes) > 0 and (has_nvls or not curve.library.paths.heads)


def _ranges(curves: Sequence[Curve], profile: Profile, from_times: bool) -> Iterator[SeenChoice]:
    library, collective = curves[0].library, curves[0].collective
    sizes = np.unique(np.concatenate([curve.sizes for curve in curves])).tolist()
    candidates = library.candidates(collective)
    tuned = [library.choose(collective, size) for size in sizes]
    logged = {size: choice for curve in curves for size, choice in curve.logged_choices.items()}
    differs = np.array([[each != own for each in candidates] for own in tuned])
    is_open = from_times & (np.array(sizes)[:, None] >= _LEAST_TELLING_BYTES)
    cost = differs * np.where(is_open, _DOUBT_A_SIZE, _CERTAIN)
    if from_times:
        cost += _misfits(curves, sizes, candidates, profile)
    for row, size in enumerate(sizes):
        if logged.get(size) in candidates:
            cost[row] = [0 if each == logged[size] else np.inf for each in candidates]
    chosen = [candidates[index] for index in _cheapest_path(cost)]

    def reach(own: int, other: int) -> int:
        """The sizes between two that were measured go to the tuner's choice, or else half each."""
        middle = math.isqrt(sizes[own] * sizes[other])
        return sizes[own] if library.choose(collective, middle) == chosen[other] else middle

    for choice, rows in groupby(range(len(sizes)), chosen.__getitem__):
        first, *_, last = 2 * (own := list(rows))
        if any(tuned[row] != choice for row in own):
            beyond = MAX_SIZE_BYTES if sizes[-1] >= _PLATEAU_BYTES else 2 * sizes[-1]
            yield _seen(curves[0], choice).replace(
                least_bytes=reach(first, first - 1) if first else sizes[0] // 2,
                most_bytes=reach(last, last + 1) if last + 1 < len(sizes) else beyond,
                evidence="log" if all(logged.get(sizes[row]) == choice for row in own) else "curve",
            )


def _misfits(
    curves: Sequence[Curve], sizes: list[int], candidates: list[Choice], profile: Profile
) -> Floats:
    """A row for each size and a column for each candidate."""
    cost = np.zeros((len(sizes), len(candidates)))
    for column, choice in enumerate(candidates):
        forced = profile.model_copy(update={"seen": (_seen(curves[0], choice),)})
        for curve in curves:
            error = np.abs(np.log(curve.simulated_us(forced) / curve.measured_us))
            cost[np.searchsorted(sizes, curve.sizes), column] += error
    cost *= _OUTLIER / np.maximum(cost.min(axis=1, keepdims=True), _OUTLIER)
    return cost


def _seen(curve: Curve, choice: Choice) -> SeenChoice:
    paths = curve.library.paths
    return SeenChoice(
        collective=curve.collective,
        ranks=paths.ranks,
        servers=paths.servers,
        least_bytes=0,
        most_bytes=MAX_SIZE_BYTES,
        **choice._asdict(),
    )


def _cheapest_path(cost: Floats) -> list[int]:
    """A column for each row, where each change of column costs more (Viterbi's algorithm)."""
    switch = _DOUBT_A_SWITCH * (1 - np.eye(cost.shape[1]))
    total, came_from = cost[0], []
    for row in cost[1:]:
        came_from.append((total[:, None] + switch).argmin(axis=0))
        total = (total[:, None] + switch).min(axis=0) + row
    path = [int(total.argmin())]
    for previous in reversed(came_from):
        path.append(int(previous[path[-1]]))
    return path[::-1]

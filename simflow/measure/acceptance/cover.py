"""Finds few parts that explain the slow runs, by taking the one that explains most, in turn."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simflow.measure.acceptance.site import Part, Reach
from simflow.measure.acceptance.trials import Trial
from simflow_native.jit import Flags, Floats

_SLOW_RUNS_PER_LUCKY_ONE = 4
_LEAST_RUNS_FOR_A_MEAN, _LEAST_SHIFT, _LEAST_SIGMAS, _LEAST_NOISE = 8, 0.07, 6, 0.02
_MOST_UNEXPLAINED, LEAST_SCATTERED = 0.1, 3
_FEW_HOSTS = 8


class Standing(NamedTuple):
    """A trial beside its peers."""

    trial: Trial
    peers: int
    """Equal for those that are each other's peers."""
    typical_gbs: float
    is_slow: bool
    is_fast: bool


class Explanation(NamedTuple):
    parts: list[Part]
    """Any one of them would do."""
    runs: list[Standing]
    """The first part's, but for those that an earlier part explained."""


class Cover(NamedTuple):
    explanations: list[Explanation]
    unexplained: list[Standing]
    scattered: set[int]
    """The peers among which slow runs are too common to accuse anything one at a time."""


def cover_of(standings: Sequence[Standing], only_hosts: bool = False) -> Cover:
    first = _Search(standings, only_hosts, set()).cover()
    return _Search(standings, only_hosts, first.scattered).cover() if first.scattered else first


class _Search:
    """A part is accused if nearly all its runs are slow, or if their mean is far below the rest."""

    def __init__(
        self, standings: Sequence[Standing], only_hosts: bool, scattered: set[int]
    ) -> None:
        self._standings, self._only_hosts, self._scattered = standings, only_hosts, scattered
        crossings = [
            (part, run)
            for run, each in enumerate(standings)
            for part in each.trial.parts
            if part.kind == "host" or not only_hosts
        ]
        self._parts = sorted({part for part, _ in crossings}, key=lambda part: part[:2])
        index = {part: number for number, part in enumerate(self._parts)}
        self._part, self._run = np.array([(index[part], run) for part, run in crossings]).T
        self._share = np.array([each.trial.gbs / each.typical_gbs for each in standings])
        self._peers = np.array([each.peers for each in standings])
        self._reach = np.array([each.trial.reach for each in standings])
        self._is_in_a_host = np.array([part.host is not None for part in self._parts])
        self._is_slow = np.array([each.is_slow for each in standings])
        self._is_fast = np.array([each.is_fast for each in standings])
        self._accuses = self._is_slow & (
            ~np.isin(self._peers, list(scattered)) | (self._share == 0)
        )
        self._is_open = np.ones(len(standings), np.bool_)

    def cover(self) -> Cover:
        explanations = list(self._explanations())
        is_left, scattered = self._is_open & self._is_slow, set(self._scattered)
        for peers in set(self._peers.tolist()):
            own = self._is_open & (self._peers == peers) & (self._share > 0)
            if is_left[own].sum() >= max(LEAST_SCATTERED, _MOST_UNEXPLAINED * own.sum()):
                scattered.add(peers)
        hosts = sum(part.kind == "host" for part in self._parts)
        accused = [each for each in explanations if each.parts[0].kind == "host"]
        is_loose = any(run.is_fast for each in accused for run in each.runs)
        if 2 * len(accused) > hosts > _FEW_HOSTS and is_loose:
            scattered |= set(self._peers.tolist())
        return Cover(explanations, self._chosen(is_left), scattered)

    def _chosen(self, runs: Flags) -> list[Standing]:
        return [self._standings[run] for run in np.flatnonzero(runs).tolist()]

    def _sum(self, values: Floats | Flags | float) -> Floats:
        """For each part, over its runs that nothing explains yet."""
        weights = (values * self._is_open)[self._run]
        return np.bincount(self._part, weights, len(self._parts)).astype(np.float64)

    def _explanations(self) -> Iterator[Explanation]:
        while self._is_open.any():
            runs, slow, fast = map(self._sum, (1.0, self._accuses, self._is_fast))
            is_accused = (slow > 0) & (slow >= _SLOW_RUNS_PER_LUCKY_ONE * fast)
            # What one level of loss for all the part's runs takes off the squared error.
            lost = self._sum((1 - self._share).clip(0))
            gain = np.maximum(is_accused * lost**2 / runs.clip(1), self._gain_of_means())
            if not gain.max() > 0:
                return
            best = int(np.where(gain == gain.max(), runs, np.inf).argmin())
            own = np.zeros(len(self._standings), np.bool_)
            own[self._run[self._part == best]] = True
            if is_accused[best]:
                is_tied = (self._sum(own & self._accuses) == slow[best]) & (fast == fast[best])
            else:
                is_tied = (self._sum(own) == runs[best]) & (runs == runs[best])
            tied = [self._parts[part] for part in np.flatnonzero(is_tied) if part != best]
            yield Explanation([self._parts[best], *tied], self._chosen(own & self._is_open))
            self._is_open &= ~own

    def _gain_of_means(self) -> Floats:
        """This finds a mild fault, one that spares some runs, and one among hash collisions."""
        gain = np.zeros(len(self._parts))
        for peers in () if self._only_hosts else np.unique(self._peers):
            own = (self._peers == peers) & (self._share > 0)
            moments = [own * self._share**power for power in range(3)]
            runs, total, squares = map(self._sum, moments)
            others, other_total, other_squares = (
                values[self._is_open].sum() - inside
                for values, inside in zip(moments, (runs, total, squares), strict=True)
            )
            has_enough = np.minimum(runs, others) >= _LEAST_RUNS_FOR_A_MEAN
            runs, others = runs.clip(1), others.clip(1)
            shift = (usual := other_total / others) - total / runs
            variance = (other_squares / others - usual**2).clip(_LEAST_NOISE**2)
            least = np.maximum(
                _LEAST_SHIFT * usual, _LEAST_SIGMAS * np.sqrt(variance * (1 / runs + 1 / others))
            )
            # A host's runs between leaves may all take one route, so only its nearest accuse it.
            is_nearest = self._reach[own].min(initial=Reach.FABRIC) == self._reach.min()
            gain += (
                (has_enough & (shift >= least) & (is_nearest | ~self._is_in_a_host))
                * runs
                * shift**2
            )
        return gain

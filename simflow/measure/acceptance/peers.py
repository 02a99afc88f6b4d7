"""How each run stands among the same test on other hosts, and the groups that hosts fall into."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from simflow.measure.acceptance.trials import Trial
from simflow.topology.connectivity import components
from simflow.topology.host_list import natural_order
from simflow.topology.naming import listed

CLEARLY_SLOWER = 0.8
_LEAST_SLOWER = 0.9
_SIGMAS_TO_SLOW = 4.5  # One run in 300,000 is this far down by chance.
UNKNOWN_NOISE = (1 - CLEARLY_SLOWER) / _SIGMAS_TO_SLOW
_LEAST_FOR_NOISE = 12
_MAD_TO_SIGMA = 1.4826
_MOST_SLOW_INSIDE_GROUPS = 0.1
_LEAST_GROUP_PAIRS_TESTED = 0.8


class Peers(NamedTuple):
    """Runs of one kind and reach."""

    trials: list[Trial]
    typical_gbs: float
    """Of the fastest band of them, since more than half may be slow."""
    noise: float
    """The relative standard deviation in that band."""
    sharers: int
    """How many of a round's runs usually share a link, in that band."""

    @property
    def _slow_below(self) -> float:
        return min(max(1 - _SIGMAS_TO_SLOW * self.noise, CLEARLY_SLOWER), _LEAST_SLOWER)

    def expected_gbs(self, trial: Trial) -> float:
        """Less than the typical for a run whose route collided with others of its round."""
        sharers = trial.run.measurement.sharers if trial.run else 1
        least_gbs = self.typical_gbs * self.sharers / sharers
        return min(max(least_gbs, trial.gbs), self.typical_gbs)

    def is_slow(self, trial: Trial) -> bool:
        return trial.gbs < self._slow_below * self.expected_gbs(trial)

    def is_fast(self, trial: Trial) -> bool:
        """A run that is neither slow nor fast accuses nothing, and clears nothing."""
        return trial.gbs >= (1 + self._slow_below) / 2 * self.typical_gbs


def peers_of(trials: list[Trial]) -> Peers | None:
    """None if no run finished."""
    rates_gbs = np.sort([trial.gbs for trial in trials if trial.run])[::-1]
    if not len(rates_gbs):
        return None
    hosts = len({host for trial in trials for host in trial.hosts})
    typical_gbs = rates_gbs[min(len(rates_gbs) // 10, hosts // 4)]  # Past any lucky few.
    for _ in range(2):
        band = rates_gbs[rates_gbs >= CLEARLY_SLOWER * typical_gbs]
        typical_gbs = np.median(band)
    noise = _MAD_TO_SIGMA * np.median(np.abs(band / typical_gbs - 1))
    sharers = median_low(t.run.measurement.sharers for t in trials if t.run and t.gbs >= band[-1])
    return Peers(
        trials,
        float(typical_gbs),
        float(noise) if len(band) >= _LEAST_FOR_NOISE else UNKNOWN_NOISE,
        sharers,
    )


class HostGroups(NamedTuple):
    groups: list[list[str]]
    evidence: str


def host_groups(pairs: Peers) -> HostGroups | None:
    """Where fast pairs join the hosts into several groups, and the pairs between those are slow."""
    finished = [trial for trial in pairs.trials if trial.run]
    slow_gbs = [trial.gbs for trial in finished if trial.gbs < CLEARLY_SLOWER * pairs.typical_gbs]
    if len(slow_gbs) < 2:
        return None
    between_gbs = median(slow_gbs)
    fast_from_gbs = max(CLEARLY_SLOWER * pairs.typical_gbs, (pairs.typical_gbs + between_gbs) / 2)
    hosts = sorted({host for trial in finished for host in trial.hosts}, key=natural_order)
    index = {host: number for number, host in enumerate(hosts)}
    ends = np.array([[index[host] for host in trial.hosts] for trial in finished], np.int32)
    rates_gbs = np.array([trial.gbs for trial in finished])
    group = components(len(hosts), *ends[rates_gbs >= fast_from_gbs].T)
    is_member = np.bincount(group)[group] > 1
    count, (one, other) = len(set(group[is_member])), group[ends].T
    is_between = is_member[ends].all(axis=1) & (one != other)
    tested = Counter(
        zip(np.minimum(one, other)[is_between], np.maximum(one, other)[is_between], strict=True)
    )
    if (
        tested.total() < 2
        or len(tested) < _LEAST_GROUP_PAIRS_TESTED * count * (count - 1) / 2
        or np.mean(rates_gbs[one == other] < CLEARLY_SLOWER * pairs.typical_gbs)
        > _MOST_SLOW_INSIDE_GROUPS
    ):
        return None
    between_gbs = float(np.median(rates_gbs[is_between]))
    members, strays = defaultdict(list), []
    for number, host in enumerate(hosts):
        own = (ends == number).any(axis=1)
        # A slow host is still faster with its own group than groups are with each other.
        partner = ends[own][rates_gbs[own].argmax()].sum() - number
        if is_member[number]:
            members[group[number]].append(host)
        elif is_member[partner] and CLEARLY_SLOWER * rates_gbs[own].max() > between_gbs:
            members[group[partner]].append(host)
        else:
            strays.append(host)
    evidence = (
        f"In {finished[0].kind}, pairs within a group reach {pairs.typical_gbs:.3g} GB/s, and "
        f"pairs between groups {between_gbs:.3g}. Look at the switches and cables between them."
    )
    if strays:
        evidence += f" No group holds {listed(strays)}, which no partner makes faster."
    return HostGroups(list(members.values()), evidence)


def by_reach(trials: Sequence[Trial], groups: HostGroups | None) -> list[Peers]:
    """Fastest first. Without a topology, being in one group stands for being on one leaf."""
    group = {
        host: index for index, own in enumerate(groups.groups if groups else ()) for host in own
    }
    alike: dict[Hashable, list[Trial]] = defaultdict(list)
    for trial in trials:
        is_apart = bool(group) and len({group.get(host, host) for host in trial.hosts}) > 1
        alike[trial.reach, is_apart].append(trial)
    found = filter(None, map(peers_of, alike.values()))
    return sorted(found, key=lambda peers: -peers.typical_gbs)

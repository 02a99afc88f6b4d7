"""Which hosts explain the slow runs among many."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from simflow.results.measured import SuspectHost

_MOST_TIED_HOSTS = 4
# One lucky run does not clear a host that is slow in this many others.
_SLOW_RUNS_PER_LUCKY_ONE = 4


class Trial(NamedTuple):
    hosts: frozenset[str]
    is_slow: bool
    kind: Hashable
    """Only a healthy run of the same kind clears a host: one server says nothing of its NICs."""


def suspect_hosts(trials: Sequence[Trial]) -> list[SuspectHost]:
    by_kind = defaultdict(list)
    for trial in trials:
        by_kind[trial.kind].append(trial)
    suspects = {host for alike in by_kind.values() for host in _covering(alike)}
    runs = Counter(host for trial in trials for host in trial.hosts)
    slow = Counter(host for trial in trials if trial.is_slow for host in trial.hosts)
    return [
        SuspectHost(host=host, slow_runs=slow[host], runs=runs[host])
        for host in sorted(suspects, key=lambda host: (-slow[host], runs[host], host))
    ]


def _covering(trials: list[Trial]) -> list[str]:
    """Greedily, and with all the hosts that the runs cannot tell from a chosen one."""
    healthy = Counter(host for trial in trials if not trial.is_slow for host in trial.hosts)
    if not healthy:
        return []
    slow_runs = defaultdict(set)
    for index, trial in enumerate(trials):
        for host in sorted(trial.hosts) if trial.is_slow else ():
            slow_runs[host].add(index)
    left = {
        host: runs
        for host, runs in slow_runs.items()
        if len(runs) >= _SLOW_RUNS_PER_LUCKY_ONE * healthy[host]
    }
    suspects = []
    while left:
        ranks = {host: (-healthy[host], len(runs)) for host, runs in left.items()}
        worst = max(ranks, key=ranks.__getitem__)
        tied = [host for host in left if slow_runs[host] == slow_runs[worst]]
        tied = [host for host in tied if healthy[host] == healthy[worst]]
        suspects += tied if len(tied) <= _MOST_TIED_HOSTS else []
        left = {host: rest for host, runs in left.items() if (rest := runs - slow_runs[worst])}
    return suspects

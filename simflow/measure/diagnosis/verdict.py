"""Whether a run is as fast as its simulation, and which hosts explain the slow runs among many."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import median_high
from typing import Literal, NamedTuple

import numpy as np

from simflow.engine.simulate import BACKENDS, collective_time_us
from simflow.graph.tasks import Communication
from simflow.measure.curve import Curve
from simflow.names import Engine
from simflow.results.measured import SuspectHost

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
_MOST_TIED_HOSTS = 4
# One lucky run does not clear a host that is slow in this many others.
_SLOW_RUNS_PER_LUCKY_ONE = 4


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

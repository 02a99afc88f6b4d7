"""Finds the fabrics that no cheaper one matches, without simulating them all.

Fabrics are taken from the cheapest up. One is skipped if a bound on its time is no better than the
best so far. The bounds assume that merging switches, or spraying, never slows the work.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import inf

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, tuning_of
from simflow.errors import CutFabricError
from simflow.hardware.profiles import is_simai
from simflow.names import Engine, Family, Policy, Routing
from simflow.study.design.space import FabricCandidate, Wiring
from simflow.study.design.work import FabricWork, Timed
from simflow.topology.fabric import NodeKind
from simflow.topology.generate import fabric_of
from simflow.topology.merging import Merging, merged
from simflow_native.threads import Progress, in_threads

LEAST_GAIN = 0.001
"""A dearer fabric must be faster by this much. Less is a tie."""
FAILED_FRACTION = 0.01

_MOST_THREADS = 4  # Each holds a whole simulation.

Score = Callable[[FabricCandidate, float], float]
"""Of a fabric, if it took that time."""


class FabricSearch:
    def __init__(self, work: FabricWork, is_exhaustive: bool, on_progress: OnProgress) -> None:
        self._work, self._on_progress, settings = work, on_progress, work.settings
        self._merged: dict[Hashable, Timed] = {}
        self.timed: dict[FabricCandidate, Timed] = {}
        self._mergings = list(Merging)
        if settings.placement is not Policy.PACKED or settings.across:  # These follow the switches.
            self._mergings = [Merging.BY_TIER]
        is_fluid = settings.engine is Engine.STREAMS and not is_simai(settings.profile)
        if is_exhaustive or not is_fluid or tuning_of(settings)[0].sharp:
            self._mergings = []

    def frontier(self, candidates: Sequence[FabricCandidate]) -> list[FabricCandidate]:
        """The cheapest first. Of two that cost and take the same, it has the one listed first."""
        found: list[FabricCandidate] = []
        needed_s = inf
        for number, each in enumerate(sorted(candidates, key=lambda each: each.cents)):
            self._on_progress("Simulating fabrics", number / len(candidates))
            if self._beats(each, lambda _, time_s: time_s, needed_s):
                if found and found[-1].cents == each.cents:
                    found.pop()
                found.append(each)
                needed_s = self.timed[each].time_s * (1 - LEAST_GAIN)
        return found

    def best(
        self, candidates: Sequence[FabricCandidate], score: Score, holder: FabricCandidate
    ) -> FabricCandidate:
        """`holder`, unless another's score is clearly lower."""
        for each in candidates:
            if self._beats(each, score, score(holder, self.time(holder).time_s) * (1 - LEAST_GAIN)):
                holder = each
        return holder

    def time(self, candidate: FabricCandidate) -> Timed:
        if candidate not in self.timed:
            self.timed[candidate] = self._simulated(candidate)
        return self.timed[candidate]

    def failure_losses(self, frontier: Sequence[FabricCandidate]) -> list[float | None]:
        """The share of its speed that each loses. None if the failures cut it."""

        def loss(candidate: FabricCandidate, report: Progress) -> float | None:
            report(0)
            fabric = fabric_of(candidate.wiring.design)
            links = (fabric.node_kind == NodeKind.SWITCH)[fabric.cables.ends].all(axis=1).sum()
            fraction = max(FAILED_FRACTION, 1 / links if links else 0)
            failing = self._settings(candidate.routing).replace(fail_fraction=fraction)
            try:
                timed = self._work.run_on(Cluster(fabric, failing))
            except CutFabricError:
                return None
            finally:
                report(1)
            return 1 - self.timed[candidate].time_s / timed.time_s

        return in_threads(
            loss, frontier, partial(self._on_progress, "Failing links"), _MOST_THREADS
        )

    def _beats(self, candidate: FabricCandidate, score: Score, needed: float) -> bool:
        bounds_s = self._bounds_s(candidate.wiring) if needed < inf else ()
        if candidate not in self.timed and any(
            score(candidate, bound_s) >= needed for bound_s in chain([0.0], bounds_s)
        ):
            return False
        return score(candidate, self.time(candidate).time_s) < needed

    def _bounds_s(self, wiring: Wiring) -> Iterator[float]:
        """The loosest first, since more fabrics share it."""
        for merging in self._mergings if wiring.design.family is not Family.DRAGONFLY else ():
            if merging is not Merging.ABOVE_LEAVES or wiring.tiers == 3:
                yield self._on_merged(wiring, merging).time_s

    def _simulated(self, candidate: FabricCandidate) -> Timed:
        design = candidate.wiring.design
        is_even = (
            design.fills_ports and design.sites.count == 1 and design.family is not Family.DRAGONFLY
        )
        if self._mergings and is_even and candidate.routing.sprays:
            return self._on_merged(candidate.wiring, Merging.BY_TIER)
        return self._work.run_on(Cluster(fabric_of(design), self._settings(candidate.routing)))

    def _on_merged(self, wiring: Wiring, merging: Merging) -> Timed:
        if (key := (merging, wiring.keys[merging])) not in self._merged:
            fabric = merged(fabric_of(wiring.design), merging)
            self._merged[key] = self._work.run_on(Cluster(fabric, self._settings(Routing.ADAPTIVE)))
        return self._merged[key]

    def _settings(self, routing: Routing) -> Settings:
        return self._work.settings.replace(routing=routing)

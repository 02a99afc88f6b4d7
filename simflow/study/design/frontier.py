"""Finds the fabrics that no cheaper one matches, without simulating them all.

Fabrics are taken from the cheapest up. One is skipped if a bound on its time is no better than the
best so far. The bounds assume that merging switches, or spraying, never slows the work.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from math import inf

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, tuning_of
from simflow.errors import CutFabricError
from simflow.hardware.profiles import is_simai
from simflow.names import Engine, Family, Policy, Routing
from simflow.study.design.space import FabricCandidate, Wiring
from simflow.study.design.work import FabricWork, Timed
from simflow.topology.generate import fabric_of
from simflow.topology.merging import Merging, merged

LEAST_GAIN = 0.001
"""A dearer fabric must be faster by this much. Less is a tie."""
FAILED_FRACTION = 0.01

CostOf = Callable[[FabricCandidate], float]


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

    def frontier(
        self, candidates: Sequence[FabricCandidate], cost_of: CostOf
    ) -> list[FabricCandidate]:
        """The cheapest first. Of two that cost and take the same, it has the one listed first."""
        found: list[FabricCandidate] = []
        needed_s = inf
        for number, each in enumerate(sorted(candidates, key=lambda each: round(cost_of(each), 2))):
            if each not in self.timed:
                if any(bound_s >= needed_s for bound_s in self._bounds_s(each.wiring, needed_s)):
                    continue
                self.timed[each] = self._simulated(each)
                self._on_progress("Simulating fabrics", number / len(candidates))
            if (time_s := self.timed[each].time_s) < needed_s:
                if found and round(cost_of(found[-1]), 2) == round(cost_of(each), 2):
                    found.pop()
                found.append(each)
                needed_s = time_s * (1 - LEAST_GAIN)
        return found

    def failure_loss(self, candidate: FabricCandidate) -> float | None:
        """The share of its speed. None if the failures cut it."""
        failing = self._settings(candidate.routing).replace(fail_fraction=FAILED_FRACTION)
        try:
            timed = self._work.run_on(Cluster(fabric_of(candidate.wiring.design), failing))
        except CutFabricError:
            return None
        return 1 - self.timed[candidate].time_s / timed.time_s if timed.time_s else 0.0

    def _bounds_s(self, wiring: Wiring, needed_s: float) -> Iterator[float]:
        """The loosest first, since more fabrics share it."""
        if needed_s < inf and wiring.design.family is not Family.DRAGONFLY:
            for merging in self._mergings:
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

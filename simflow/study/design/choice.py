"""Picks one fabric from the frontier, and tries that choice under other prices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from simflow.results.design import PriceCase
from simflow.study.design.frontier import LEAST_GAIN, FabricSearch
from simflow.study.design.space import FabricCandidate
from simflow.units import format_usd

USUAL_SLOWDOWN = 0.01
_OFF_BY_HALF = (0.5, 1.5)


class PriceFactors(NamedTuple):
    switches: float = 1
    links: float = 1
    """Of optics and cables."""
    servers: float = 1
    """Of GPUs and NICs."""

    def network_usd(self, candidate: FabricCandidate) -> float:
        own = {"switches": self.switches, "NICs": self.servers}
        return sum(each.cost_usd * own.get(each.part, self.links) for each in candidate.bill.items)


@dataclass(frozen=True)
class Goal:
    """The first of these that is set decides."""

    budget_usd: float | None
    slowdown: float | None
    gpus_usd: float | None
    unit: str
    """Of the work, such as `a token`."""
    factors: PriceFactors = PriceFactors()  # noqa: RUF009

    def __str__(self) -> str:
        if self.budget_usd is not None:
            return f"the fastest network for at most {format_usd(self.budget_usd)}"
        if self.slowdown is not None:
            return f"the cheapest network within {100 * self.slowdown:g}% of the fastest"
        return f"the least cost for {self.unit}, GPUs included"

    @property
    def measure(self) -> str:
        if self.budget_usd is not None:
            return "time"
        return "network cost" if self.slowdown is not None else f"cost for {self.unit}"

    def cluster_usd(self, candidate: FabricCandidate) -> float:
        return (self.gpus_usd or 0) * self.factors.servers + self.factors.network_usd(candidate)

    def score(self, candidate: FabricCandidate, time_s: float) -> float:
        if self.budget_usd is not None:
            return time_s
        if self.slowdown is not None:
            return self.factors.network_usd(candidate)
        return self.cluster_usd(candidate) * time_s

    def affords(self, candidate: FabricCandidate) -> bool:
        return self.budget_usd is None or self.factors.network_usd(candidate) <= self.budget_usd

    def choice(
        self, frontier: Sequence[FabricCandidate], time_s: Callable[[FabricCandidate], float]
    ) -> FabricCandidate | None:
        allowed = [*filter(self.affords, frontier)]
        if self.slowdown is not None:
            most_s = time_s(frontier[-1]) * (1 + self.slowdown)
            allowed = [each for each in allowed if time_s(each) <= most_s]
        return min(allowed, key=lambda each: self.score(each, time_s(each)), default=None)


def price_cases(
    goal: Goal, chosen: FabricCandidate, candidates: Sequence[FabricCandidate], search: FabricSearch
) -> Iterator[PriceCase]:
    """Costs are linear in the prices, so what wins in every corner also wins between them."""

    def time_s(candidate: FabricCandidate) -> float:
        return search.timed[candidate].time_s

    of_servers = _OFF_BY_HALF if goal.slowdown is None else (1,)  # They cost the same in all.
    for factors in map(PriceFactors._make, product(_OFF_BY_HALF, _OFF_BY_HALF, of_servers)):
        own = replace(goal, factors=factors)
        best = own.choice(search.frontier(candidates, factors.network_usd), time_s)
        regret = None
        if best and own.affords(chosen):
            scores = [own.score(each, time_s(each)) for each in (chosen, best)]
            regret = max(0.0, scores[0] / scores[1] - 1) if scores[1] else 0.0
        holds = regret is not None and regret <= LEAST_GAIN
        yield PriceCase(
            **factors._asdict(),
            holds=holds,
            regret=regret,
            best=chosen.options if holds else best.options if best else None,
        )

"""Picks one fabric from the frontier, and tries that choice under other prices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from typing import NamedTuple

from simflow.results.design import PriceCase
from simflow.study.design.frontier import FabricSearch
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
    """The first of these three that is set decides."""

    budget_usd: float | None
    slowdown: float | None
    gpus_usd: float | None
    unit: str
    """Of the work, such as `a token`."""
    fastest_s: float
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
        """Less is better, and it never falls with the time. Infinite for one that is ruled out."""
        network_usd = self.factors.network_usd(candidate)
        if self.budget_usd is not None:
            return time_s if network_usd <= self.budget_usd else inf
        if self.slowdown is not None:
            return network_usd if time_s <= self.fastest_s * (1 + self.slowdown) else inf
        return self.cluster_usd(candidate) * time_s

    def choice(
        self, frontier: Sequence[FabricCandidate], search: FabricSearch
    ) -> FabricCandidate | None:
        scores = {each: self.score(each, search.timed[each].time_s) for each in frontier}
        return min(
            (each for each in frontier if scores[each] < inf), key=scores.__getitem__, default=None
        )


def price_cases(
    goal: Goal, chosen: FabricCandidate, candidates: Sequence[FabricCandidate], search: FabricSearch
) -> Iterator[PriceCase]:
    """Costs are linear in the prices, so what wins in every corner also wins between them."""
    of_servers = _OFF_BY_HALF if goal.slowdown is None else (1,)  # They cost the same in all.
    for factors in map(PriceFactors._make, product(_OFF_BY_HALF, _OFF_BY_HALF, of_servers)):
        own = replace(goal, factors=factors)
        best = search.best(sorted(candidates, key=factors.network_usd), own.score, chosen)
        score, least = (own.score(each, search.timed[each].time_s) for each in (chosen, best))
        yield PriceCase(
            **factors._asdict(),
            holds=best is chosen and score < inf,
            regret=None if score == inf else score / least - 1 if least else 0.0,
            best=best.options if least < inf else None,
        )

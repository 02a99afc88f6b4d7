"""The result of `design`."""

from typing import TYPE_CHECKING

from pydantic import Field

from simflow.results.base import Result, frame_of

if TYPE_CHECKING:
    import pandas as pd


class FabricDesign(Result):
    options: str
    """Those that build it, for any command."""
    family: str
    tiers: int
    switch_ports: int
    planes: int
    pod_gpus: int | None
    """None where pods are as large as the switches allow, or there are none."""
    oversubscription: float
    spine_oversubscription: float
    routing: str
    switches: int
    cables: int
    optics: int
    cost_usd: float
    """Of the network, as is the power."""
    power_kw: float
    time_s: float
    slowdown: float
    """The time beyond the fastest design's, as a share of that."""
    on_frontier: bool
    limit: str
    failure_loss: float | None
    """The share of its speed that it loses with 1% of the links between switches failed. None off
    the frontier, or if those failures cut it."""
    usd_per_million_tokens: float | None
    """To buy the GPUs and the network, written off over `years`. Only for a training step."""
    relative_cost: float | None
    """Of the same work, over the least of any design. None without the GPUs' price."""


class PriceCase(Result):
    """The choice, with some prices multiplied by these factors."""

    switches: float
    links: float
    """Optics and cables."""
    servers: float
    """GPUs and NICs."""
    holds: bool
    regret: float | None
    """How much worse than the best it then is, by the goal's measure. None if over the budget."""
    best: str | None
    """The options of the design that then wins."""


class DesignResult(Result):
    work: str
    gpus: int
    gpu_type: str
    considered: int
    simulated: int
    designs: list[FabricDesign]
    """The cheapest first: the frontier, and the simulated ones that it beats."""
    goal: str
    measure: str
    choice: FabricDesign | None
    """None if nothing is within the budget."""
    choice_time_s: dict[str, float]
    """Under each routing that was searched."""
    survives_prices: bool | None
    """Whether the choice holds in all of `price_cases`."""
    price_cases: list[PriceCase]
    gpu_usd: float | None
    years: float
    warnings: list[str]
    inputs: list[str] = Field(default_factory=list, exclude=True, repr=False)
    """Not public: the files that were read."""

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.designs, FabricDesign)

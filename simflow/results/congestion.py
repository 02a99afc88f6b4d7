"""What the packet engine adds to a result."""

from typing import Literal, NamedTuple

from pydantic import Field, SkipValidation

from simflow.names import CongestionControl
from simflow.results.base import Result


class CongestedLink(Result):
    """The sending end of a link."""

    link: str
    peak_queue_bytes: int
    marks: int
    pauses: int
    paused_us: float
    paused_by: str | None
    """The link whose congestion caused most of its pauses."""
    drops: int


class Victim(Result):
    """A flow, or a connection of a collective, that pauses held up for congestion on a link that
    it does not use."""

    name: str
    src: int
    dst: int
    held_us: float
    held_at: str
    """The link that was paused."""
    congestion_at: str
    slowdown: float | None
    """Of a bare flow, against its fair share."""


class TimeCurve(NamedTuple):
    edges_us: list[float]
    values: list[float]
    """For each interval between two edges."""


class Rates(NamedTuple):
    gbps: TimeCurve
    fair_share_gbps: TimeCurve | None
    """With each flow or collective at its mean rate."""


class FlowHistory(NamedTuple):
    """Of a flow, or a connection of a collective."""

    name: str
    size_bytes: int
    slowdown: float | None
    is_victim: bool
    rates: Rates


Coverage = Literal["all", "unfolded", "passes"]
"""The whole run; a training step without the traffic inside its folded passes; or each kind of
those passes once."""


class CongestionHistory(NamedTuple):
    """Of a few links and flows: those of most interest. The counts are of all that there were."""

    covers: Coverage
    has_nvlink: bool
    """Whether its traffic goes as packets too."""
    start_us: float
    end_us: float
    fair_share_end_us: float
    delivered: Rates
    flows: list[FlowHistory]
    flow_count: int
    queue_bytes: dict[str, TimeCurve]
    """By link: the most in each interval."""
    queue_count: int
    idle_bytes: int
    """Queues up to this long do not count."""
    paused_share: dict[str, TimeCurve]
    paused_count: int


class CongestionReport(Result):
    cc: CongestionControl
    packets_us: float
    fair_share_us: float
    """The same work with no queues, as the flow engine times it."""
    timeouts: int
    resent_bytes: int
    links: list[CongestedLink]
    """Those that dropped, marked, queued or were paused most."""
    victims: list[Victim]
    """The worst of `victim_count`."""
    victim_count: int
    history: SkipValidation[CongestionHistory] = Field(exclude=True, repr=False)
    """Not public."""


class ResultWithPackets(Result):
    """These are None unless the engine is `packets`."""

    engine_cpu_s: float | None = None
    """Of its event loop alone."""
    pauses: int | None = None
    """PFC pause frames that were received."""
    marks: int | None = None
    drops: int | None = None
    congestion: CongestionReport | None = None
    """None too if nothing crossed the network."""

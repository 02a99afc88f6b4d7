"""What the page of `flows` shows. Its size does not grow with the flows. It is not public."""

from typing import NamedTuple

from simflow.results.congestion import ResultWithPackets


class Dots(NamedTuple):
    """Each stands for a flow, and for others that are close to it."""

    x: list[float]
    y: list[float]
    number: list[int]
    """Of that flow, from 1."""
    flows: list[int]


class FlowLimit(NamedTuple):
    """The flows that have one link as their bottleneck."""

    link: str
    flows: int
    bytes: float
    summed_us: float
    median_gbps: float
    last_finish_us: float


class ListedFlow(NamedTuple):
    number: int
    src: int
    dst: int
    bytes: float
    start_us: float
    finish_us: float
    gbps: float | None
    bottleneck: str
    fair_share_finish_us: float | None = None
    slowdown: float | None = None


class FlowSummary(ResultWithPackets):
    count: int
    bytes: float
    total_us: float
    median_us: float
    p99_us: float
    """These two are of the time from a flow's start to its finish."""
    counts: list[int]
    reached_us: dict[str, list[float]]
    """For each column of times: when each of `counts` flows had reached it."""
    dots: dict[str, Dots]
    """`time_us` against size. With packets, also `slowdown` against size, and `finish_us` against
    the finish with fair shares. Those against size need two sizes."""
    limits: list[FlowLimit]
    """Of `limit_count`, those whose flows take longest in all."""
    limit_count: int
    worst: list[ListedFlow]
    """The last to finish, or with packets the most slowed."""
    warnings: list[str]

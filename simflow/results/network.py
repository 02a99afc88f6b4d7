"""What results say of the fabric's links, of many seeds, and of jobs that share a fabric."""

from typing import TYPE_CHECKING

from simflow.results.base import Result, frame_of
from simflow.results.congestion import ResultWithPackets


class HotLink(Result):
    link: str
    """With the node ids of the topology file, and any fault that bears on it."""
    utilization: float
    """Its payload over what it could carry in that time."""
    loaded_by: dict[str, float]
    """Each job's or collective's part of that utilization, largest first."""


class SeedSpread(Result):
    """One time, over the seeds that left the fabric whole. Percentiles are by nearest rank."""

    name: str
    best_us: float
    median_us: float
    p95_us: float
    p99_us: float
    worst_us: float
    worst_seed: int
    times_us: list[float]
    """In the order of the seeds."""


class Seeds(Result):
    count: int
    first_seed: int
    cut: int
    """How many seeds cut the fabric, so that the job could not run."""
    cut_seeds: list[int]
    rows: list[SeedSpread]


if TYPE_CHECKING:
    import pandas as pd


class SharedJob(Result):
    name: str
    command: str
    """`train`, `bench` or `run`."""
    gpus: int
    servers: str
    alone_us: float
    """Of one step or collective, in the same place and with the same faults."""
    shared_us: float
    """The mean of `rounds` of them, beside the other jobs."""
    slowdown: float
    rounds: int
    shares_links_with: list[str]


class ShareResult(ResultWithPackets):
    gpus: int
    """Of the fabric."""
    window_us: float
    """From the common start until every job has ended a round."""
    jobs: list[SharedJob]
    hot_links: list[HotLink]
    warnings: list[str]

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.jobs, SharedJob)

"""The result of `share`."""

from typing import TYPE_CHECKING

from simflow.results.base import Result, frame_of
from simflow.results.network import HotLink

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


class ShareResult(Result):
    gpus: int
    """Of the fabric."""
    window_us: float
    """From the common start until every job has ended a round."""
    jobs: list[SharedJob]
    hot_links: list[HotLink]
    warnings: list[str]

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.jobs, SharedJob)

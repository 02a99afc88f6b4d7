"""The result of `compare`."""

from typing import TYPE_CHECKING

from simflow.names import Collective
from simflow.results.base import Result, frame_of

if TYPE_CHECKING:
    import pandas as pd


class ComparedSize(Result):
    bytes: int
    measured_us: float
    simulated_us: float
    measured_busbw_gbs: float
    simulated_busbw_gbs: float
    error: float
    """(simulated - measured) / measured time."""
    algorithm: str
    protocol: str
    bottleneck: str


class ComparedRun(Result):
    path: str
    line: int | None
    collective: Collective
    gpus: int
    group_size: int
    servers: int
    gpu_type: str
    median_abs_error: float
    assumptions: list[str]
    """What the log does not state, and what was taken in its place."""
    rows: list[ComparedSize]

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.rows, ComparedSize)


class Comparison(Result):
    runs: list[ComparedRun]
    warnings: list[str]

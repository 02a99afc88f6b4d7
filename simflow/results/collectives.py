"""The results of `run` and `bench`."""

from typing import TYPE_CHECKING

from simflow.names import Collective, Group, Phase
from simflow.results.base import Result, frame_of
from simflow.results.traffic import ResultWithTraffic

if TYPE_CHECKING:
    import pandas as pd


class BenchRow(Result):
    """One collective at one size. Time and bandwidths are those of the slowest group."""

    bytes: int
    time_us: float
    algbw_gbs: float
    busbw_gbs: float
    algorithm: str
    protocol: str
    channels: int
    bottleneck: str
    network_bytes: float
    """Sent by all NICs together."""


class OpResult(BenchRow):
    name: str
    phase: Phase
    collective: Collective
    group: Group
    group_size: int
    groups: int
    servers_spanned: int
    start_us: float
    wait_us: float
    """Spent queued behind other collectives, before `start_us`."""


class RunResult(ResultWithTraffic):
    gpus: int
    total_us: float
    compute_us: float
    ops: list[OpResult]
    """The collectives, in the order of the workload's rows."""
    warnings: list[str]

    def to_frame(self) -> "pd.DataFrame":
        frame = frame_of(self.ops, OpResult)
        first = [name for name in frame.columns if name not in BenchRow.model_fields]
        return frame[[*first, *BenchRow.model_fields]]


class BenchResult(ResultWithTraffic):
    collective: Collective
    gpus: int
    gpu_type: str
    gpus_per_server: int
    servers: int
    rows: list[BenchRow]
    warnings: list[str]

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.rows, BenchRow)

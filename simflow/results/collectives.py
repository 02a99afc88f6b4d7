"""The results of `run` and `bench`."""

from typing import TYPE_CHECKING

from pydantic import Field

from simflow.names import Average, Collective, DataType, Group, Phase, Reduction
from simflow.results.base import Result, frame_of
from simflow.results.congestion import ResultWithPackets
from simflow.results.network import HotLink, Seeds
from simflow.results.traffic import ResultWithTraffic
from simflow.results.training import Activity

if TYPE_CHECKING:
    import pandas as pd


class TierLoad(Result):
    """What one collective puts on one tier of links."""

    tier: str
    """`NVLink` (or `PCIe`), `NIC`, `tier 1-2` for leaf to spine, and so on."""
    bytes: float
    """Payload, summed over the tier's links in the upward direction."""
    peak_utilization: float
    """Of the busiest link: its payload over what it could carry in the collective's time."""


class BenchRow(Result):
    """One collective at one size. Time and bandwidths are those of the slowest group, except in
    a benchmark, where they are what nccl-tests would print."""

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
    bound_us: float
    """What the hardware's links allow to any algorithm, with no latency."""
    expected_error: float | None
    """The median relative error of this kind of prediction on sites left out of the fit; None
    where no measurement is of this kind."""
    expected_error_p90: float | None = None
    """The error that nine such predictions in ten stay within."""
    tiers: list[TierLoad]


class OpResult(BenchRow):
    name: str
    phase: Phase
    collective: Collective
    group: Group
    group_size: int
    groups: int
    servers_spanned: int
    stage: int = 0
    """The pipeline stage on which it was slowest, or which sent it."""
    start_us: float
    wait_us: float
    """Spent queued behind other collectives, before `start_us`."""


class RunResult(ResultWithTraffic, ResultWithPackets):
    """Compute, exposed times and bubble add up to the total, on the stage that ends last."""

    gpus: int
    total_us: float
    compute_us: float
    exposed_us: dict[Group, float] = Field(default_factory=dict)
    """For each kind of group: how long the GPUs waited for its collectives."""
    bubble_us: float = 0.0
    """Spent waiting for other stages, beyond the time of their sends."""
    stages: int = 1
    ops: list[OpResult]
    """The collectives, in the order of the workload's rows, and then the pipeline's sends."""
    hot_links: list[HotLink] = Field(default_factory=list)
    seeds: Seeds | None = None
    warnings: list[str]
    activity: Activity | None = Field(None, exclude=True, repr=False)
    """Not public."""

    def to_frame(self) -> "pd.DataFrame":
        frame = frame_of(self.ops, OpResult)
        first = [name for name in frame.columns if name not in BenchRow.model_fields]
        return frame[[*first, *(name for name in frame.columns if name not in first)]]


class BenchResult(ResultWithTraffic, ResultWithPackets):
    collective: Collective
    gpus: int
    gpu_type: str
    gpus_per_server: int
    servers: int
    gpus_per_thread: int
    datatype: DataType = DataType.FLOAT
    op: Reduction = Reduction.SUM
    average: Average = Average.AVG
    iterations: int = 20
    nccl_version: str | None = None
    """As given. None stands for the newest release."""
    group_size: int
    """Below `gpus` under a split mask."""
    group_of_rank: list[int] = Field(exclude=True, repr=False)
    hosts: list[str] = Field(default_factory=list)
    """The name of each of the fabric's servers, if they have names."""
    gpu_of_rank: list[int] = Field(default_factory=list, exclude=True, repr=False)
    nccl: dict[str, str] = Field(default_factory=dict)
    """The `NCCL_*` variables that were simulated."""
    rows: list[BenchRow]
    hot_links: list[HotLink] = Field(default_factory=list)
    """At the largest size."""
    seeds: Seeds | None = None
    warnings: list[str]

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.rows, BenchRow)

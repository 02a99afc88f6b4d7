"""The results of `sweep` and `plan`."""

from typing import TYPE_CHECKING

from simflow.results.base import Result, frame_of

if TYPE_CHECKING:
    import pandas as pd


class SweepResult(Result):
    path: str
    """Of results.csv. results.parquet and timings.csv are beside it."""
    html: str | None
    cases: int
    ok: int
    oom: int
    invalid: int
    failed: int
    resumed: int
    """Cases that an earlier run had finished."""
    warnings: list[str]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.read_parquet(self.path.removesuffix(".csv") + ".parquet")


class Plan(Result):
    tp: int
    pp: int
    vpp: int
    cp: int
    ep: int
    dp: int
    micro_batch: int
    recompute: str
    zero: int
    sequence_parallel: bool
    schedule: str
    sp_splits: int
    step_time_s: float
    mfu: float
    peak_memory_gb: float
    breakdown_s: dict[str, float]
    limit: str
    """What costs it the most."""
    megatron_args: str


class PlanResult(Result):
    gpus: int
    gpu_type: str
    considered: int
    """Layouts that were simulated, or ruled out by a bound or by memory."""
    simulated: int
    plans: list[Plan]
    """The fastest first. Empty if nothing fits in memory."""
    gpus_needed: int | None
    """If nothing fits: a count of GPUs on which something does, if one was found."""
    warnings: list[str]

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.plans, Plan)

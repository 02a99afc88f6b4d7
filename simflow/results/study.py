"""The results of `sweep` and `plan`."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from simflow.results.base import Result, frame_of
from simflow.results.training import WholeRun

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
    """The fields up to `gradient_bytes` are options of `train`."""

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
    stack: str
    recompute_modules: list[str]
    chunk_layers: list[int]
    mtp_before_head: bool
    expert_tp: int
    dispatcher: str
    ep_overlap: bool
    delay_wgrad: bool
    tp_overlap: bool
    dp_overlap: bool
    dp_replicate: int
    fused_rope: bool
    gradient_bytes: int
    step_time_s: float
    tokens_per_s: float
    mfu: float
    """Over the result's `peak_tflops`."""
    peak_memory_gb: float
    needed_memory_gb: float
    memory_gb: dict[str, float]
    """What the peak consists of."""
    breakdown_s: dict[str, float]
    compute_s: dict[str, float]
    limit: str
    """What costs it the most."""
    extra_s: dict[str, float] = Field(default_factory=dict)
    """What each part of those two takes more than in the first plan. They add up to the gap."""
    reason: str = ""
    """That in words."""
    options: str
    """For `train`, after the options that `plan` was given."""
    env: dict[str, str]
    """The variables that the arguments need."""
    megatron_args: str
    megatron_refusal: str | None
    """Why today's Megatron would not run it, if the given options leave no layout that it would."""
    run: WholeRun | None = None
    """None without `tokens`."""


class Rival(Result):
    """The best layout with some choices, beside the first plan."""

    asked: str
    verdict: Literal["best", "faster", "slower", "out_of_memory", "cannot_run"]
    reason: str
    plan: Plan | None
    """If none fits, the one that comes nearest. None if none can run."""


class TriedCount(Result):
    gpus: int
    days: float | None
    """With the fastest layout. If there is none, `remark` says why."""
    remark: str


class Deadline(Result):
    days: float
    gpus: int | None
    """The fewest that were found to finish in that time. None if no count does."""
    tried: list[TriedCount]


class PlanResult(Result):
    gpus: int
    gpu_type: str
    gpu_memory_gb: float
    peak_tflops: float
    """The GPU's dense bf16 peak, under fp8 and fp4 too."""
    considered: int
    """Layouts that were simulated, or ruled out by a bound or by memory."""
    simulated: int
    plans: list[Plan]
    """The fastest first. Empty if nothing fits in memory."""
    why: list[Rival]
    """One for each that was asked about, and under `any_layout` the imported one."""
    gpus_needed: int | None
    """If nothing fits: a count of GPUs on which something does, if one was found."""
    deadline: Deadline | None = None
    warnings: list[str]
    inputs: list[str] = Field(default_factory=list, exclude=True, repr=False)
    """Not public: the files that were read."""

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.plans, Plan)

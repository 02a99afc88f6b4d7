"""The result of `train`, and what each pipeline stage did and when."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import Field

from simflow.names import Collective, Group
from simflow.results.base import Result, ResultWithNotes, frame_of
from simflow.results.congestion import ResultWithPackets
from simflow.results.network import HotLink, Seeds

if TYPE_CHECKING:
    import pandas as pd


class Pass(NamedTuple):
    """One micro-batch through one stage's layers."""

    stage: int
    kind: str
    micro_batch: int
    start_us: float
    time_us: float
    chunk: int | None = None
    """In the model's order, where a stage has several."""
    slice: int | None = None
    """Of the sequence, where that is cut."""

    @property
    def place(self) -> str:
        """What follows the micro-batch's number in a label."""
        numbers = {"chunk": self.chunk, "slice": self.slice}
        return "".join(f", {name} {each}" for name, each in numbers.items() if each is not None)


class Span(NamedTuple):
    """One op."""

    stage: int
    lane: str
    title: str
    kind: str
    """`compute`, or the kind of group that communicates."""
    detail: str
    start_us: float
    time_us: float


@dataclass(frozen=True, eq=False)
class Activity:
    """Listed only on demand, since a step may have millions of ops."""

    passes: Callable[[], Iterator[Pass]]
    spans: Callable[[], Iterator[Span]]
    span_count: int
    noun: str = "stage"
    """What a span's `stage` is."""


class StageMemory(Result):
    """What PyTorch allocates on one GPU of a stage at its peak, in GiB."""

    weights_gb: float
    gradients_gb: float
    optimizer_gb: float
    activations_gb: float
    workspace_gb: float


class TrainMessage(Result):
    name: str
    collective: Collective
    group: Group
    group_size: int
    servers_spanned: int
    bytes: int
    why: str
    """How its size comes about."""
    count: int
    """In a step, on the stage that has the most."""
    count_per_stage: list[int] = Field(exclude=True, repr=False)
    """Not public."""
    time_us: float
    """Of one, on the slowest stage, if nothing else runs."""
    algorithm: str
    bottleneck: str


class MeasuredStep(Result):
    """What the log of a run says, beside the prediction."""

    path: str
    step_time_s: float
    """The median of the steady iterations."""
    iterations: int
    """How many logged times that is."""
    ratio: float | None
    """Measured over predicted. None if the GPU type is not known, or the job is not the log's."""
    usual_error: float
    """The prediction's mean relative error on published runs of this kind."""
    verdict: str
    """`healthy`, `slow`, `faster` or `unknown`."""
    summary: str
    peak_memory_gb: float | None = None
    memory_kind: str | None = None
    """`allocated`, as is predicted, or `reserved`, which is more. None if the log does not say."""
    memory_rank: int | None = None
    memory_stage: int | None = None
    predicted_memory_gb: float | None = None
    """For that stage, or else the fullest."""
    observations: list[str]
    """What the log itself shows, such as unsteady steps."""
    next_checks: list[str]


class RunAssumption(Result):
    option: str
    """The flag that sets it."""
    value: str
    source: str


class WholeRun(Result):
    """Expected values, over the failures that a run may meet."""

    tokens: float
    steps: int
    days: float
    gpu_hours: float
    goodput: float
    """The share of the time that goes into steps that are kept."""
    cost_usd: float | None
    """None if the GPU type has no price."""
    days_without_stops: float
    failures: float
    mtbf_h: float | None
    """None if nothing fails."""
    restart_s: float
    checkpoint_bytes: int
    checkpoint_s: float
    checkpoint_interval_s: float
    gpu_hour_usd: float | None
    assumptions: list[RunAssumption]


class TrainResult(ResultWithNotes, ResultWithPackets):
    model: str | None = None
    """The name or config.json that gave its shape, which options may have changed."""
    gpus: int
    gpu_type: str
    parameters: int
    step_time_s: float
    tokens_per_s: float
    tflops_per_gpu: float
    """The model's FLOPs: no recompute or dropped tokens, and half of causal attention."""
    mfu: float
    """That over `peak_tflops`."""
    peak_tflops: float
    """The GPU's dense bf16 peak, under fp8 and fp4 too."""
    breakdown_s: dict[str, float]
    """Compute, bubble and exposed tp, cp, ep, pp and dp, which add up to the step."""
    compute_s: dict[str, float]
    """The compute, as attention, gemms, recompute, optimizer, overlap (lost to the messages that
    run beside it), host (the GPU waits for launches or for copies to and from the host) and other
    (norms, activations, casts and the loss)."""
    busiest_stage: int
    """The stage whose time that is."""
    peak_memory_gb: float
    memory_per_stage_gb: list[float]
    memory_parts: list[StageMemory]
    needed_memory_gb: float
    """The peak, with headroom for fragmentation and for what lies outside PyTorch."""
    gpu_memory_gb: float
    oom: bool
    messages: list[TrainMessage]
    job: dict[str, Any]
    """Every job option, as given or assumed."""
    not_modelled: list[str]
    measured: MeasuredStep | None = None
    """None without a log."""
    run: WholeRun | None = None
    """None without `tokens`."""
    hot_links: list[HotLink] = Field(default_factory=list)
    seeds: Seeds | None = None
    warnings: list[str]
    activity: Activity | None = Field(None, exclude=True, repr=False)
    inputs: list[str] = Field(default_factory=list, exclude=True, repr=False)
    """The files that were read. Neither of these two is public."""

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.messages, TrainMessage)

"""The result of `train`."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from simflow.names import Collective, Group
from simflow.results.activity import Activity
from simflow.results.base import Result, ResultWithNotes, frame_of
from simflow.results.network import HotLink, Seeds

if TYPE_CHECKING:
    import pandas as pd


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


class TrainResult(ResultWithNotes):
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
    """That over the GPU's dense bf16 peak, under fp8 too."""
    breakdown_s: dict[str, float]
    """Compute, bubble and exposed tp, cp, ep, pp and dp, which add up to the step."""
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
    hot_links: list[HotLink] = Field(default_factory=list)
    seeds: Seeds | None = None
    warnings: list[str]
    activity: Activity | None = Field(None, exclude=True, repr=False)
    inputs: list[str] = Field(default_factory=list, exclude=True, repr=False)
    """The files that were read. Neither of these two is public."""

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.messages, TrainMessage)

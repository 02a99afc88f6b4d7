"""The fitted constants of training kernels, from `data/kernels.toml`."""

import tomllib
from functools import cache
from importlib import resources

from pydantic import Field

from simflow.hardware.gpus import Architecture
from simflow.hardware.validation import Record
from simflow.training.names import Stack


class Common(Record):
    kernel_us: float = Field(description="A kernel's start and end on the GPU.")
    speed_spread: float = Field(description="Among GPUs, of which the slowest sets the pace.")
    fp8_efficiency: float = Field(description="Its share of the fp8 peak, over that of bf16.")
    exposed_share: float = Field(description="Of the lesser of a GEMM's arithmetic and traffic.")
    gemm_tail_waves: float = Field(description="Waves of tiles that a GEMM's last one wastes.")
    attention_tail_waves: float = Field(description="The same for attention.")
    attention_ramp_tokens: float = Field(description="Keys' worth of set-up for each query.")
    pass_us: float = Field(description="Idle while the host turns to a stage's next pass.")
    skew_us: float = Field(description="Between the ranks that arrive at a blocking collective.")
    dispatch_sync_us: float = Field(description="Idle while the host reads the experts' counts.")


class ByArchitecture(Record):
    gemm_efficiency: float = Field(description="Share of the best GEMM that power sustains.")
    attention_efficiency: float = Field(description="FlashAttention-2's share of the best GEMM.")
    tuned_attention_efficiency: float = Field(description="That of cuDNN or FlashAttention-3.")


class ByStack(Record):
    gemm_factor: float = Field(description="Its GEMMs' speed over the usual.")
    attention_factor: float = Field(description="The same for attention.")
    overlap_cost: float = Field(description="Of a collective's time, taken from compute beside it.")
    memory_efficiency: float = Field(description="Of the passes over memory that are counted.")
    host_us: float = Field(description="The host's time to launch one kernel.")


class Memory(Record):
    fragmentation: float = Field(description="Reserved and unusable, for each byte of activations.")
    context_gib: float = Field(description="Outside PyTorch: the driver, kernels and NCCL.")


class Constants(Record):
    common: Common
    architecture: dict[Architecture, ByArchitecture]
    stack: dict[Stack, ByStack]
    memory: Memory


@cache
def built_in_constants() -> Constants:
    file = resources.files(__package__).joinpath("data/kernels.toml")
    return Constants(**tomllib.loads(file.read_text(encoding="utf-8")))

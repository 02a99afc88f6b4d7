"""How long a kernel takes: a roofline whose efficiency depends on the kernel's shape."""

import tomllib
from functools import cache
from importlib import resources
from math import log, sqrt

from pydantic import Field

from simflow.errors import InputError
from simflow.hardware.gpus import Architecture, GpuType
from simflow.hardware.validation import Record
from simflow.training.job import Job
from simflow.training.model.actions import ELEMENT_BYTES, Compute
from simflow.training.names import Precision, Stack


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


_GEMM_TILE_AREA = 128 * 256
_GEMM_GRAIN, _HEAD_GRAIN, _QUERY_BLOCK = 64, 32, 128


class Roofline:
    def __init__(self, gpu: GpuType, job: Job, constants: Constants, speed: float) -> None:
        """`speed` is the site's compute efficiency."""
        kernels = job.kernels
        if gpu.bf16_tflops is None or gpu.memory_tbs is None or gpu.memory_gib is None:
            raise InputError(
                f"the GPU type {gpu.name} has no bf16_tflops, memory_tbs or memory_gib",
                "Add them to its TOML file, or use a type from the catalogue",
            )
        self.uses_fp8 = kernels.precision is Precision.FP8
        if self.uses_fp8 and gpu.fp8_tflops is None:
            raise InputError(f"the {gpu.name} has no fp8", "Use --precision bf16")
        self.common = constants.common
        # About the greatest of that many normal deviates.
        self._speed = speed / (1 + self.common.speed_spread * sqrt(2 * log(job.layout.gpus)))
        self._multiprocessors = gpu.multiprocessors
        own, stack = constants.architecture[gpu.architecture], constants.stack[kernels.stack]
        best_flops_per_us = 1e6 * gpu.bf16_tflops * gpu.best_gemm_share
        # The fitted factors can exceed 1, but no GEMM exceeds the data sheet's peak.
        gemm_share = min(gpu.best_gemm_share * own.gemm_efficiency * stack.gemm_factor, 1.0)
        fp8_efficiency = min(self.common.fp8_efficiency, 1 / gemm_share)
        self._gemm_flops_per_us = 1e6 * gpu.bf16_tflops * gemm_share
        self._fp8_gain = (gpu.fp8_tflops or 0) / gpu.bf16_tflops * fp8_efficiency
        is_tuned = kernels.stack is Stack.TUNED
        attention = own.tuned_attention_efficiency if is_tuned else own.attention_efficiency
        self._attention_flops_per_us = best_flops_per_us * attention * stack.attention_factor
        self._bytes_per_us, self._memory_efficiency = 1e6 * gpu.memory_tbs, stack.memory_efficiency
        self.host_us, self.overlap_cost = stack.host_us / speed, stack.overlap_cost

    def memory(self, size_bytes: float, launches: float = 1) -> Compute:
        """Kernels that only move this much to and from memory."""
        return self._kernels(size_bytes / self._bytes_per_us / self._memory_efficiency, launches)

    def gemm(
        self,
        rows: float,
        columns: float,
        depth: float,
        count: int = 1,
        fp8: bool = False,
        result_bytes: float = ELEMENT_BYTES,
    ) -> Compute:
        """`count` products in one kernel. `result_bytes` move for each element of a result."""
        area = count * _padded(rows, _GEMM_GRAIN) * _padded(columns, _GEMM_GRAIN / 2)
        area += self.common.gemm_tail_waves * self._multiprocessors * _GEMM_TILE_AREA
        arithmetic_us = 2 * area * depth / self._gemm_flops_per_us / (self._fp8_gain if fp8 else 1)
        moved = (rows + columns) * depth * (1 if fp8 else 2) + rows * columns * result_bytes
        lesser_us, greater_us = sorted((arithmetic_us, count * moved / self._bytes_per_us))
        return self._kernels(greater_us + self.common.exposed_share * lesser_us, 1)

    def flash(self, heads: float, queries: float, keys: float, widths: tuple[int, int]) -> Compute:
        """Forward. Each query sees `keys` on average. `widths` are a key's and a value's."""
        tail = self.common.attention_tail_waves * self._multiprocessors * _QUERY_BLOCK
        scores = (heads * queries + tail) * (keys + self.common.attention_ramp_tokens)
        flops = 2 * scores * sum(_padded(width, _HEAD_GRAIN) for width in widths)
        return self._kernels(flops / self._attention_flops_per_us, 1)

    def _kernels(self, time_us: float, launches: float) -> Compute:
        return Compute((time_us + launches * self.common.kernel_us) / self._speed, launches)


def _padded(size: float, grain: float) -> float:
    return -(-size // grain) * grain

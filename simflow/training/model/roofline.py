"""The time of a kernel from its shape, and the constants behind that."""

import tomllib
from functools import cache
from importlib import resources
from math import log, sqrt
from typing import Any

from pydantic import Field

from simflow.errors import InputError
from simflow.hardware.gpus import Architecture, GpuType
from simflow.hardware.validation import Record
from simflow.training.job import Job
from simflow.training.model.actions import ELEMENT_BYTES, Compute, ComputePart
from simflow.training.options import Fp8Scaling, GraphScope, Precision, Stack


class Common(Record):
    kernel_us: float = Field(description="A kernel's start and end on the GPU.")
    speed_spread: float = Field(description="Among GPUs, of which the slowest sets the pace.")
    result_cost: float = Field(description="Writing a GEMM's result, over its time at full speed.")
    gemm_tail_share: float = Field(description="Of the gap in a GEMM's last wave, what is lost.")
    attention_tail_waves: float = Field(description="Waves of blocks that attention's last wastes.")
    attention_ramp_tokens: float = Field(description="Keys' worth of set-up for each query.")
    cudnn_efficiency: float = Field(description="Of its benchmarked rate, what a job sustains.")
    pass_us: float = Field(description="Idle while the host turns to a stage's next pass.")
    skew_us: float = Field(description="Between the ranks that arrive at a blocking collective.")
    jitter: float = Field(description="In the time that they took since the last, as a share.")
    dispatch_sync_us: float = Field(description="Idle while the host reads the experts' counts.")
    expert_us: float = Field(description="What each further expert adds to a grouped kernel.")


class ByGeneration(Record):
    gemm_efficiency: float = Field(description="Share of the best GEMM that power sustains.")
    fp8_efficiency: float = Field(1.0, description="Its share of the fp8 peak, over that of bf16.")
    fp4_efficiency: float = Field(1.0, description="The same for fp4.")
    attention_efficiency: float | None = Field(
        None, description="FlashAttention-2's share of the best GEMM. Without it, cuDNN's rate."
    )


class ByStack(Record):
    attention_factor: float = Field(description="Its attention's speed over the usual.")
    overlap_cost: float = Field(description="Of a collective's time, taken from compute beside it.")
    memory_efficiency: float = Field(description="Of the passes over memory that are counted.")
    host_us: float = Field(description="The host's time to launch one kernel.")
    retry_cost: float = Field(description="Of compute, lost to the allocator when memory is full.")


class Memory(Record):
    fragmentation: float = Field(description="Reserved and unusable, for each byte of activations.")
    context_gib: float = Field(description="Outside PyTorch: the driver and the kernels.")
    group_gib: float = Field(description="NCCL's buffers, for each kind of group.")


class Constants(Record):
    common: Common
    generation: dict[str, ByGeneration]
    stack: dict[Stack, ByStack]
    memory: Memory


@cache
def _data(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(f"data/{name}").read_text("utf-8"))


@cache
def built_in_constants() -> Constants:
    return Constants(**_data("kernels.toml"))


def generation_of(gpu: GpuType) -> str:
    return f"{gpu.architecture}_ultra" if gpu.ultra else gpu.architecture


_GEMM_TILE_AREA = 128 * 256
_GEMM_GRAIN, _HEAD_GRAIN, _QUERY_BLOCK = 128, 32, 128
_USUAL_WIDTHS = 256  # Of a key and a value together.
_FLASH_BACKWARD = 2.5  # It forms the scores again, and then four products for the forward's two.
_QUANTIZED_BYTES = {Precision.FP8: 1.0, Precision.MXFP8: 33 / 32, Precision.NVFP4: 9 / 16}


class Roofline:
    def __init__(self, gpu: GpuType, job: Job, constants: Constants, speed: float) -> None:
        """`speed` is the site's compute efficiency."""
        kernels = job.kernels
        if gpu.bf16_tflops is None or gpu.memory_tbs is None or gpu.memory_gib is None:
            raise InputError(
                f"the GPU type {gpu.name} has no bf16_tflops, memory_tbs or memory_gib",
                "Add them to its TOML file, or use a type from the catalogue",
            )
        self.gpu, self.common, self.rates = gpu, constants.common, _data("rates.toml")
        self.quantized_bytes = _QUANTIZED_BYTES.get(kernels.precision, ELEMENT_BYTES)
        # About the greatest of that many normal deviates.
        self._speed = speed / (1 + self.common.speed_spread * sqrt(2 * log(job.layout.gpus)))
        stack = constants.stack[kernels.stack]
        own = constants.generation.get(generation_of(gpu), constants.generation[Architecture.OTHER])
        # The fitted factors can exceed 1, but no GEMM exceeds the data sheet's peak.
        gemm_share = min(gpu.best_gemm_share * own.gemm_efficiency, 1.0)
        self._gemm_flops_per_us = self._quantized_flops_per_us = 1e6 * gpu.bf16_tflops * gemm_share
        if kernels.precision.is_quantized:
            share = gemm_share * self._quantized_efficiency(job, own)
            self._quantized_flops_per_us = 1e6 * peak_tflops(gpu, kernels.precision) * min(share, 1)
        forward, backward = self._attention_shares(job, own)
        self._attention_flops_per_us = 1e6 * gpu.bf16_tflops * forward * stack.attention_factor
        self.attention_backward = _FLASH_BACKWARD * forward / backward
        """Its time over the forward kernel's."""
        self._bytes_per_us, self._memory_efficiency = 1e6 * gpu.memory_tbs, stack.memory_efficiency
        is_static = not job.model.experts or job.parallel.has_fixed_loads
        self.is_one_graph = GraphScope.FULL_ITERATION in kernels.cuda_graphs and is_static
        launched = not self.is_one_graph
        self.host_us, self.overlap_cost = launched * stack.host_us / speed, stack.overlap_cost
        self.pass_us = launched * self.common.pass_us * (job.parallel.pp > 1)

    def _quantized_efficiency(self, job: Job, own: ByGeneration) -> float:
        kernels = job.kernels
        if kernels.precision is Precision.NVFP4:
            return own.fp4_efficiency
        is_slower = (
            kernels.precision is Precision.FP8 and kernels.fp8_scaling is Fp8Scaling.BLOCKWISE
        )
        return own.fp8_efficiency * (self.rates["blockwise_gemm_share"] if is_slower else 1.0)

    def _attention_shares(self, job: Job, own: ByGeneration) -> tuple[float, float]:
        """Of the bf16 peak, forward and backward, for a query that sees very many keys."""
        kernels, measured = job.kernels, self.rates["cudnn"].get(generation_of(self.gpu))
        if own.attention_efficiency and not (measured and kernels.stack is Stack.TUNED):
            return (self.gpu.best_gemm_share * own.attention_efficiency,) * 2
        is_fp8 = kernels.fp8_attention and kernels.precision.is_quantized
        forward, backward = (
            measured.get(kernels.precision, measured["fp8"]) if is_fp8 else measured["bf16"]
        )
        keys = self.rates["cudnn_seq"] / 2
        ramp = 1 + self.common.attention_ramp_tokens / keys
        scale = ramp * self.common.cudnn_efficiency / measured["peak"]
        return forward * scale, backward * scale

    def memory(self, size_bytes: float, launches: float = 1) -> Compute:
        """Kernels that only move this much to and from memory."""
        time_us = size_bytes / self._bytes_per_us / self._memory_efficiency
        return self._kernels(time_us, launches, ComputePart.OTHER)

    def gemm(
        self,
        rows: float,
        columns: float,
        depth: float,
        count: int = 1,
        quantized: bool = False,
        result_bytes: float = ELEMENT_BYTES,
    ) -> Compute:
        """`count` products in one kernel. `result_bytes` move for each element of a result."""
        area = count * _tiled(rows) * _tiled(columns)
        area += self.common.gemm_tail_share * (-area % (self.gpu.multiprocessors * _GEMM_TILE_AREA))
        rate = self._quantized_flops_per_us if quantized else self._gemm_flops_per_us
        read = (rows + columns) * depth * (self.quantized_bytes if quantized else ELEMENT_BYTES)
        read_us, written_us = (
            count * each / self._bytes_per_us for each in (read, rows * columns * result_bytes)
        )
        # Operands arrive during the arithmetic, but a tile's result leaves only after it.
        time_us = max(
            2 * area * depth / rate + self.common.result_cost * written_us, read_us + written_us
        )
        return self._kernels(time_us, 1, ComputePart.GEMMS)

    def arithmetic(self, flops: float, launches: float) -> Compute:
        """Large GEMMs in bf16."""
        return self._kernels(flops / self._gemm_flops_per_us, launches, ComputePart.GEMMS)

    def flash(self, heads: float, queries: float, keys: float, widths: tuple[int, int]) -> Compute:
        """Forward. Each query sees `keys` on average. `widths` are a key's and a value's."""
        tail = self.common.attention_tail_waves * self.gpu.multiprocessors * _QUERY_BLOCK
        each = keys * sum(_padded(width, _HEAD_GRAIN) for width in widths)
        each += self.common.attention_ramp_tokens * _USUAL_WIDTHS
        time_us = 2 * (heads * queries + tail) * each / self._attention_flops_per_us
        return self._kernels(time_us, 1, ComputePart.ATTENTION)

    def host_copy_us(self, size_bytes: float) -> float:
        """One way. The GPUs of one Grace share its link's far end."""
        gpu, sharing = self.gpu, 1 + (self.gpu.architecture is Architecture.BLACKWELL)
        gbs: float = self.rates["grace_link_gbs"] / sharing if gpu.arm_host else gpu.pcie / 8
        return size_bytes / gbs / 1e3

    def host_memory_us(self, size_bytes: float) -> float:
        """For the host's cores to move this much, for each GPU of the server."""
        gbs: float = self.rates["host_update_gbs"] / self.gpu.gpus_per_server
        return size_bytes / gbs / 1e3

    def _kernels(self, time_us: float, launches: float, part: ComputePart) -> Compute:
        return Compute((time_us + launches * self.common.kernel_us) / self._speed, launches, part)


def peak_tflops(gpu: GpuType, precision: Precision) -> float:
    """Dense. InputError if the GPU lacks that type."""
    peaks = {
        Precision.FP8: gpu.fp8_tflops,
        Precision.MXFP8: gpu.fp4_tflops and gpu.fp8_tflops,  # Block scales came with fp4.
        Precision.NVFP4: gpu.fp4_tflops,
    }
    if not (peak := peaks.get(precision, gpu.bf16_tflops)):
        other = "fp8" if gpu.fp8_tflops else "bf16"
        raise InputError(f"the {gpu.name} has no {precision}", f"Use --precision {other}")
    return peak


def _tiled(size: float) -> float:
    """A thin matrix gets smaller tiles."""
    return _padded(size, _GEMM_GRAIN if size > _GEMM_GRAIN else _GEMM_GRAIN / 4)


def _padded(size: float, grain: float) -> float:
    return -(-size // grain) * grain

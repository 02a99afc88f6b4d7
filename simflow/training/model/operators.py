"""The operators around attention, and the roofline that times their kernels by shape.

A pass is counted in bytes moved for each element, forward and backward, kernel by kernel.
"""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from math import log, sqrt
from typing import NamedTuple

from pydantic import Field

from simflow.errors import InputError
from simflow.hardware.gpus import Architecture, GpuType
from simflow.hardware.validation import Record
from simflow.names import Collective, Group
from simflow.training.job import Job
from simflow.training.model.actions import (
    ELEMENT_BYTES,
    Action,
    Compute,
    Join,
    Message,
    Operator,
    Start,
    message,
    pipelined,
)
from simflow.training.options import Norm, Precision, Stack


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
        usual, stack = constants.architecture[Architecture.OTHER], constants.stack[kernels.stack]
        own = constants.architecture.get(gpu.architecture, usual)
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


class Traffic(NamedTuple):
    forward_bytes: float
    backward_bytes: float
    forward_launches: int = 1
    backward_launches: int = 1
    stored_bytes: float = 0


NORM, ACTIVATION = "norm", "activation"

_NORM = Traffic(4, 10, 1, 2, 2)
_UNFUSED_RMS_NORM = Traffic(36, 76, 7, 14, 6)  # It works in fp32, and keeps that copy.
_RESIDUAL, _DROPOUT = Traffic(6, 6), Traffic(1, 5, 0, 1, 1)
_GELU, _SWIGLU, _UNFUSED_SWIGLU = (
    Traffic(4, 8, 1, 2, 2),
    Traffic(6, 10, 1, 1, 4),
    Traffic(10, 26, 2, 4, 6),
)
# Transformer Engine casts inside the kernel before. Others look for the largest value, then cast.
_CAST_BYTES = {True: 2, False: 8}


class Products(NamedTuple):
    """The kernels of a linear layer."""

    forward: Sequence[Compute]
    input_gradient: Sequence[Compute]
    weight_gradient: Sequence[Compute]


class Operators:
    """For one micro-batch on one rank, of a slice of `length` tokens that ends at `end`."""

    def __init__(self, job: Job, roofline: Roofline, length: int, end: int) -> None:
        self.job, self.roofline, self.length, self.end = job, roofline, length, end
        self.tokens = length * job.batch.micro_batch // job.parallel.cp
        self.tp, self.is_split = job.parallel.tp, job.parallel.sequence_parallel
        self.own_tokens = self.tokens // self.tp if self.is_split else self.tokens
        """Between the linear layers."""

    def elementwise(self, name: str, elements: float, each: Traffic, weights: int = 0) -> Operator:
        forward = self.roofline.memory(elements * each.forward_bytes, each.forward_launches)
        backward = self.roofline.memory(elements * each.backward_bytes, each.backward_launches)
        return Operator(name, [forward], [backward], elements * each.stored_bytes, weights=weights)

    def norm(self, elements: float | None = None, width: int | None = None) -> Operator:
        model = self.job.model
        is_rms, elements = model.norm is Norm.RMS, elements or self.own_tokens * model.hidden
        each = _UNFUSED_RMS_NORM if is_rms and not self.job.kernels.fused_norm else _NORM
        return self.elementwise(NORM, elements, each, (width or model.hidden) * (2 - is_rms))

    def residual(self) -> list[Operator]:
        elements = self.own_tokens * self.job.model.hidden
        dropout = [self.elementwise("dropout", elements, _DROPOUT)] * self.job.model.dropout
        return [*dropout, self.elementwise("residual", elements, _RESIDUAL)]

    def activation(self, elements: float) -> Operator:
        gated = _SWIGLU if self.job.kernels.fused_activation else _UNFUSED_SWIGLU
        return self.elementwise(ACTIVATION, elements, gated if self.job.model.gated_mlp else _GELU)

    def mlp(self, name: str, ffn: int) -> list[Operator]:
        return [
            self.column(f"{name} up", ffn * (1 + self.job.model.gated_mlp)),
            self.activation(self.tokens * ffn / self.tp),
            self.row(f"{name} down", ffn),
        ]

    def products(
        self, tokens: float, inputs: int, outputs: int, count: int = 1, fp8: bool = True
    ) -> Products:
        roofline, stack = self.roofline, self.job.kernels.stack
        fp8 &= roofline.uses_fp8
        # Megatron's GEMM adds straight into an fp32 gradient; PyTorch adds in another kernel.
        is_eager = stack is Stack.EAGER
        forward = [roofline.gemm(tokens, outputs, inputs, count, fp8)]
        backward = [roofline.gemm(tokens, inputs, outputs, count, fp8)]
        weight = [roofline.gemm(outputs, inputs, tokens, count, fp8, 2 if is_eager else 8)]
        if is_eager and self.job.data.zero < 2:
            weight.append(roofline.memory(6 * count * inputs * outputs))
        if fp8:
            cast_bytes = _CAST_BYTES[stack is Stack.TUNED] * count * tokens
            forward.append(roofline.memory(cast_bytes * inputs))
            backward.append(roofline.memory(cast_bytes * outputs))
        return Products(forward, backward, [Compute(*each[:2], True) for each in weight])

    def local(
        self, name: str, tokens: float, inputs: int, outputs: int, count: int = 1
    ) -> Operator:
        """A linear layer that sends nothing."""
        work = self.products(tokens, inputs, outputs, count)
        backward = [*work.input_gradient, *work.weight_gradient]
        return self._linear(name, work.forward, backward, count * tokens, inputs, outputs, count)

    def column(self, name: str, outputs: int, inputs: int = 0, fp8: bool = True) -> Operator:
        """Each TP rank makes a share of the outputs, from all the inputs."""
        inputs, outputs = inputs or self.job.model.hidden, outputs // self.tp
        work = self.products(self.tokens, inputs, outputs, fp8=fp8)
        forward: Sequence[Action] = work.forward
        reduction = self.reduction(name, inputs)
        first: list[Action] = [*work.input_gradient]
        if self.is_split:  # Only a share of the input was kept, so it is gathered again.
            forward = self._gathered(reduction.mirrored(), work.forward)
            first = self._beside(reduction.mirrored(), work.input_gradient)
        backward = [*first, *self._beside(reduction, work.weight_gradient)]
        return self._linear(name, forward, backward, self.own_tokens, inputs, outputs)

    def row(self, name: str, inputs: int) -> Operator:
        """Each TP rank has a share of the inputs, and their results are summed."""
        inputs, outputs = inputs // self.tp, self.job.model.hidden
        work, reduction = self.products(self.tokens, inputs, outputs), self.reduction(name, outputs)
        backward: Sequence[Action] = work.input_gradient
        if self.is_split:
            backward = self._gathered(reduction.mirrored(), work.input_gradient)
        forward, backward = (
            self._reduced(work.forward, reduction),
            [*backward, *work.weight_gradient],
        )
        return self._linear(name, forward, backward, self.tokens, inputs, outputs)

    def reduction(self, name: str, width: int) -> Message:
        collective = Collective.REDUCESCATTER if self.is_split else Collective.ALLREDUCE
        size = (self.tokens, "tokens"), (width, "wide"), (ELEMENT_BYTES, "B")
        return message(name, collective, Group.TP, *size)

    def _linear(
        self,
        name: str,
        forward: Sequence[Action],
        backward: Sequence[Action],
        stored_tokens: float,
        inputs: int,
        outputs: int,
        count: int = 1,
    ) -> Operator:
        keeps_fp8 = self.roofline.uses_fp8 and self.job.kernels.stack is Stack.TUNED
        stored_bytes = stored_tokens * inputs * (1 if keeps_fp8 else ELEMENT_BYTES)
        gradient_bytes = max(stored_tokens, self.tokens) * outputs * ELEMENT_BYTES
        return Operator(
            name,
            forward,
            backward,
            stored_bytes,
            scratch_bytes=gradient_bytes
            + 2 * max(stored_tokens, self.tokens) * inputs * ELEMENT_BYTES,
            weights=count * inputs * outputs,
            deferred_bytes=stored_bytes + gradient_bytes,
        )

    def _beside(self, sent: Message, work: Sequence[Compute]) -> list[Action]:
        if self.job.kernels.stack is Stack.EAGER and not self.job.parallel.tp_overlap:
            return [sent, *work]
        return [Start(sent), *work, Join()]

    def _gathered(self, gather: Message, work: Sequence[Compute]) -> list[Action]:
        if pieces := self._pieces():
            return pipelined([gather], work, [], pieces)
        # One kernel works on each rank's share as it arrives, so only the last must wait.
        return [Start(gather), *self._share(work, self.tp - 1), Join(), *self._share(work, 1)]

    def _reduced(self, work: Sequence[Compute], reduction: Message) -> list[Action]:
        if pieces := self._pieces():
            return pipelined([], work, [reduction], pieces)
        return [*self._share(work, 1), Start(reduction), *self._share(work, self.tp - 1), Join()]

    def _pieces(self) -> int:
        return self.job.parallel.tp_pieces if self.job.parallel.tp_overlap and self.tp > 1 else 1

    def _share(self, work: Sequence[Compute], ranks: int) -> list[Compute]:
        return [each.times(ranks / self.tp) for each in work]

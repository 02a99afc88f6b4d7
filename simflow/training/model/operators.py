"""The operators around attention: linear layers with their TP messages, and passes over memory.

A pass is counted in bytes moved for each element, forward and backward, kernel by kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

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
from simflow.training.model.roofline import Roofline
from simflow.training.names import Norm, Stack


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

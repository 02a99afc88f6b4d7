"""The operators that layers are made of: norms, activations and linear layers.

A pass is counted in bytes moved for each element, forward and backward, kernel by kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from simflow.hardware.gpus import Architecture
from simflow.names import Collective, Group
from simflow.training.job import Job
from simflow.training.model.actions import (
    ELEMENT_BYTES,
    Action,
    Compute,
    ComputePart,
    Join,
    Message,
    Operator,
    Start,
    Tensor,
    graphed,
    message,
    pipelined,
)
from simflow.training.model.roofline import Roofline
from simflow.training.options import (
    Fp8Scaling,
    GraphScope,
    LoraTarget,
    Norm,
    OffloadedModule,
    Precision,
    RecomputedModule,
    Stack,
)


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
_SCALE_BYTES = 4


class Cast(NamedTuple):
    """How a GEMM's operand is quantized."""

    moved_bytes: float
    launches: int
    orientations: int
    """Block scales suit rows or columns, so such a tensor is quantized both ways."""
    finds_largest: bool


# Transformer Engine's, by its published gains with and without them. Under delayed scaling, the
# kernel before does the cast.
_CASTS = {
    Fp8Scaling.DELAYED: Cast(2, 1, 1, False),
    Fp8Scaling.TENSORWISE: Cast(6, 2, 1, True),
    Fp8Scaling.BLOCKWISE: Cast(5, 1, 2, False),
    Precision.MXFP8: Cast(5, 2, 2, False),
    Precision.NVFP4: Cast(8, 3, 2, True),
}
_COMPILED_CAST = Cast(8, 1, 1, False)


class WeightMatrix(NamedTuple):
    """Of a linear layer, whole. Several with one input may share a GEMM."""

    inputs: int
    outputs: int
    target: LoraTarget | None = None


class Products(NamedTuple):
    """The kernels of a linear layer."""

    forward: Sequence[Compute]
    input_gradient: Sequence[Compute]
    weight_gradient: Sequence[Compute]


class Operators:
    """For one micro-batch on one rank, of a slice of `length` tokens that ends at `end`."""

    def __init__(
        self, job: Job, roofline: Roofline, length: int, end: int, quantized: bool
    ) -> None:
        self.job, self.roofline, self.length, self.end = job, roofline, length, end
        self.tokens = length * job.batch.micro_batch // job.parallel.cp
        self.tp, self.is_split = job.parallel.tp, job.parallel.sequence_parallel
        self.own_tokens = self.tokens // self.tp if self.is_split else self.tokens
        """Between the linear layers."""
        self.quantized = quantized
        self._keeps_quantized = quantized and job.kernels.stack is Stack.TUNED
        self._cast = cast_of(job)

    @property
    def input_bytes(self) -> float:
        """Of a layer."""
        return self.own_tokens * self.job.model.hidden * ELEMENT_BYTES

    def redoes(self, module: RecomputedModule) -> bool:
        return module in self.job.kernels.recompute_modules

    def offloading(self, module: OffloadedModule, operator: Operator) -> Operator:
        if module not in self.job.kernels.offload_modules:
            return operator
        return operator._replace(stored_bytes=0, offloaded_bytes=operator.stored_bytes)

    def in_scope(self, operators: list[Operator], *scopes: GraphScope) -> list[Operator]:
        """As a CUDA graph, if the job has one for any of these."""
        is_graphed = {GraphScope.FULL_ITERATION, *scopes} & set(self.job.kernels.cuda_graphs)
        return graphed(operators) if is_graphed else operators

    def vector(self, size: int) -> tuple[Tensor]:
        """Weights outside the linear layers, which LoRA leaves as they are."""
        return (Tensor(size, not self.job.data.lora_rank),)

    def elementwise(self, name: str, elements: float, each: Traffic, weights: int = 0) -> Operator:
        forward = self.roofline.memory(elements * each.forward_bytes, each.forward_launches)
        backward = self.roofline.memory(elements * each.backward_bytes, each.backward_launches)
        tensors = self.vector(weights) if weights else ()
        return Operator(name, [forward], [backward], elements * each.stored_bytes, tensors=tensors)

    def norm(self, elements: float | None = None, width: int | None = None) -> Operator:
        model = self.job.model
        is_rms, elements = model.norm is Norm.RMS, elements or self.own_tokens * model.hidden
        each = _UNFUSED_RMS_NORM if is_rms and not self.job.kernels.fused_norm else _NORM
        return self.elementwise(NORM, elements, each, (width or model.hidden) * (2 - is_rms))

    def residual(self) -> list[Operator]:
        model = self.job.model
        elements = self.own_tokens * model.hidden
        dropout = [self.elementwise("dropout", elements, _DROPOUT)] if model.dropout else []
        norm = [self.norm()] if model.post_norms else []
        return [*norm, *dropout, self.elementwise("residual", elements, _RESIDUAL)]

    def activation(self, elements: float) -> Operator:
        gated = _SWIGLU if self.job.kernels.fused_activation else _UNFUSED_SWIGLU
        return self.elementwise(ACTIVATION, elements, gated if self.job.model.gated_mlp else _GELU)

    def mlp_matrices(self, inputs: int, ffn: int) -> tuple[list[WeightMatrix], WeightMatrix]:
        gate = [WeightMatrix(inputs, ffn, LoraTarget.GATE)] * self.job.model.gated_mlp
        return [*gate, WeightMatrix(inputs, ffn, LoraTarget.UP)], WeightMatrix(
            ffn, inputs, LoraTarget.DOWN
        )

    def mlp(self, name: str, ffn: int) -> list[Operator]:
        up, down = self.mlp_matrices(self.job.model.hidden, ffn)
        columns = [self.column(f"{name} up", *up)]
        if self.job.kernels.stack is Stack.EAGER and not self.is_split:
            # Each is a module of its own, which reduces its own gradient of the input they share.
            first, *others = (self.column(f"{name} up", each) for each in up)
            columns = [first, *(each._replace(stored_bytes=0) for each in others)]
        return [
            *columns,
            self.activation(self.tokens * ffn / self.tp),
            self.row(f"{name} down", down),
        ]

    def local(
        self,
        name: str,
        tokens: float,
        *matrices: WeightMatrix,
        count: int = 1,
        split: tuple[int, int] = (1, 1),
        casts: bool = True,
    ) -> Operator:
        """`count` linear layers that send nothing. `split` divides their inputs and outputs."""
        work, operator = self._linear(name, matrices, split, tokens, tokens, count, casts)
        backward = [*work.input_gradient, *work.weight_gradient]
        return operator._replace(forward=work.forward, backward=backward)

    def column(self, name: str, *matrices: WeightMatrix) -> Operator:
        """Each TP rank makes a share of the outputs, from all the inputs."""
        # Megatron keeps only its share of the input, and gathers again. PyTorch keeps it whole.
        regathers = self.is_split and self.job.kernels.stack is not Stack.EAGER
        kept_tokens = self.own_tokens if regathers else self.tokens
        work, operator = self._linear(name, matrices, (1, self.tp), self.tokens, kept_tokens)
        forward: Sequence[Action] = work.forward
        reduction = self.reduction(name, matrices[0].inputs)
        first: list[Action] = [*work.input_gradient]
        if self.is_split:
            gather = self._gather(name, matrices[0].inputs, 1)
            forward = [*self._largest(), *self._gathered(gather, work.forward)]
            if regathers and work.weight_gradient:
                first = self._beside(gather, work.input_gradient)
        backward = [*first, *self._beside(reduction, work.weight_gradient)]
        return operator._replace(forward=forward, backward=backward)

    def row(self, name: str, matrix: WeightMatrix) -> Operator:
        """Each TP rank has a share of the inputs, and their results are summed."""
        work, operator = self._linear(name, [matrix], (self.tp, 1), self.tokens, self.tokens)
        backward: Sequence[Action] = work.input_gradient
        if self.is_split:
            gather = self._gather(name, matrix.outputs, self._cast.orientations)
            backward = [*self._largest(), *self._gathered(gather, work.input_gradient)]
        return operator._replace(
            forward=self._reduced(work.forward, self.reduction(name, matrix.outputs)),
            backward=[*backward, *work.weight_gradient],
            result_bytes=(self.own_tokens * matrix.outputs * ELEMENT_BYTES,),
        )

    def reduction(self, name: str, width: int) -> Message:
        collective = Collective.REDUCESCATTER if self.is_split else Collective.ALLREDUCE
        size = (self.tokens, "tokens"), (width, "wide"), (ELEMENT_BYTES, "B")
        return message(name, collective, Group.TP, *size)

    def _gather(self, name: str, width: int, orientations: int) -> Message:
        each = self.roofline.quantized_bytes * orientations if self._keeps_quantized else 0
        size = (self.tokens, "tokens"), (width, "wide"), (each or ELEMENT_BYTES, "B")
        return message(name, Collective.ALLGATHER, Group.TP, *size)

    def _largest(self) -> list[Message]:
        """The ranks agree on a scale before they quantize what they gather."""
        if not (self._keeps_quantized and self._cast.finds_largest):
            return []
        return [message("scale", Collective.ALLREDUCE, Group.TP, (_SCALE_BYTES, "B"))]

    def _linear(
        self,
        name: str,
        matrices: Sequence[WeightMatrix],
        split: tuple[int, int],
        tokens: float,
        stored_tokens: float,
        count: int = 1,
        casts: bool = True,
    ) -> tuple[Products, Operator]:
        """Its kernels, and the operator with no actions yet."""
        data, ranks = self.job.data, split[0] * split[1]
        inputs, outputs = (
            matrices[0].inputs // split[0],
            sum(m.outputs for m in matrices) // split[1],
        )
        work = self._products(tokens, inputs, outputs, count, casts)
        muon_flops = count * sum(_newton_schulz_flops(*each[:2]) for each in matrices)
        whole = Tensor(count * inputs * outputs, not data.lora_rank, self.quantized)
        tensors = [whole._replace(muon_flops=muon_flops * (matrices[0].target is not None))]
        if data.lora_rank:
            targets = data.lora_targets or tuple(LoraTarget)
            adapted = [each for each in matrices if each.target in targets]
            work = self._with_adapters(work, tokens, inputs, adapted, split[1], count)
            size = count * data.lora_rank * sum(each.inputs + each.outputs for each in adapted)
            tensors += [Tensor(size // ranks)] * bool(adapted)
        each = self.roofline.quantized_bytes if self._keeps_quantized else ELEMENT_BYTES
        stored_bytes = count * stored_tokens * inputs * each * bool(work.weight_gradient)
        passing = max(count * stored_tokens, self.tokens) * ELEMENT_BYTES
        return work, Operator(
            name,
            (),
            (),
            stored_bytes,
            scratch_bytes=passing * (outputs + 2 * inputs),
            tensors=tuple(tensors),
            deferred_bytes=(stored_bytes + passing * outputs) * bool(work.weight_gradient),
            result_bytes=tuple(tokens * m.outputs / split[1] * ELEMENT_BYTES for m in matrices),
        )

    def _products(
        self, tokens: float, inputs: int, outputs: int, count: int, casts: bool
    ) -> Products:
        roofline, quantized = self.roofline, self.quantized
        # Megatron's GEMM adds straight into the gradient; PyTorch adds in another kernel.
        is_eager = self.job.kernels.stack is Stack.EAGER
        added_bytes = 2 if is_eager else 2 * self.job.data.accumulation_bytes
        forward = [roofline.gemm(tokens, outputs, inputs, count, quantized)]
        backward = [roofline.gemm(tokens, inputs, outputs, count, quantized)]
        weight = [roofline.gemm(outputs, inputs, tokens, count, quantized, added_bytes)]
        if is_eager and self.job.data.zero < 2:
            weight.append(roofline.memory(6 * count * inputs * outputs))
        if quantized and casts:
            cast_bytes, launches = self._cast.moved_bytes * count * tokens, self._cast.launches
            forward.append(roofline.memory(cast_bytes * inputs, launches))
            backward.append(roofline.memory(cast_bytes * outputs, launches))
        return Products(forward, backward, [Compute(*each[:3], True) for each in weight])

    def _with_adapters(
        self,
        frozen: Products,
        tokens: float,
        inputs: int,
        adapted: Sequence[WeightMatrix],
        split: int,
        count: int,
    ) -> Products:
        """Each adds two thin GEMMs, and a pass to sum their result with the frozen one's."""
        gemm, rank = self.roofline.gemm, self.job.data.lora_rank
        work = Products([*frozen.forward], [*frozen.input_gradient], [])
        for outputs in (each.outputs // split for each in adapted):
            there = [
                gemm(tokens, rank, inputs, count),
                gemm(tokens, outputs, rank, count, False, 6),
            ]
            back = [gemm(tokens, rank, outputs, count), gemm(tokens, inputs, rank, count, False, 6)]
            own = (gemm(width, rank, tokens, count) for width in (inputs, outputs))
            weight = [Compute(*each[:3], True) for each in own]
            work = Products(*([*a, *b] for a, b in zip(work, (there, back, weight), strict=True)))
        return work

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


def cast_of(job: Job) -> Cast:
    kernels = job.kernels
    if kernels.stack is not Stack.TUNED:
        return _COMPILED_CAST
    return _CASTS.get(kernels.precision) or _CASTS[kernels.fp8_scaling]


def quantized_copy_bytes(job: Job, roofline: Roofline) -> float:
    """For each weight. Before Blackwell, a GEMM needs a transposed copy too."""
    is_newer = roofline.gpu.architecture is Architecture.BLACKWELL
    return roofline.quantized_bytes * (cast_of(job).orientations if is_newer else 2)


def as_attention(actions: Sequence[Action]) -> list[Action]:
    return [
        a._replace(part=ComputePart.ATTENTION) if isinstance(a, Compute) else a for a in actions
    ]


def _newton_schulz_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return 4 * short**2 * long + 2 * short**3

"""A model's layers as lists of operators."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import cycle, pairwise
from typing import NamedTuple

from simflow.names import Collective, Group
from simflow.training.model.actions import (
    ELEMENT_BYTES,
    FLOAT_BYTES,
    Action,
    Compute,
    Message,
    Operator,
    Start,
    Tensor,
    checkpointed,
    freeing,
    message,
    redone,
)
from simflow.training.model.attention import ATTENTION, attention
from simflow.training.model.experts import experts
from simflow.training.model.operators import ACTIVATION, Operators, Traffic, WeightMatrix
from simflow.training.model.recurrent import recurrent
from simflow.training.options import (
    GraphScope,
    LoraTarget,
    Mixer,
    Mlp,
    OffloadedModule,
    Positions,
    Recompute,
    RecomputedModule,
    Stack,
)
from simflow.training.shapes import LayerShape

COPY_GROUPS = (Group.DP, Group.DP_EP)

_LOOKUP = Traffic(8, 12, 4, 6)
# For each logit. Unfused, it is cast to fp32 and passed over five times.
_LOSS = {True: Traffic(14, 10, 4, 2, 4), False: Traffic(38, 14, 12, 4, 4)}
# Megatron turns the logits into their gradient in place. PyTorch makes two fp32 gradients.
_EAGER_LOSS = Traffic(16, 22, 3, 3, 4)
_LOSS_SCRATCH_BYTES = {True: 2, False: 8}


class OuterLayer(StrEnum):
    """What lies around the model's own layers."""

    EMBEDDING = "embedding"
    HEAD = "head"
    MTP_INPUT = "MTP input"
    MTP_HEAD = "MTP head"


LayerKind = OuterLayer | LayerShape


class Tally(NamedTuple):
    """Weights on one rank, and how many of them are of each kind."""

    weights: float = 0
    trained: float = 0
    quantized: float = 0
    persistent: float = 0
    """Trained or not, they stay gathered under ZeRO-3."""
    matrices: float = 0
    """Those that Muon would update."""
    muon_flops: float = 0

    @classmethod
    def of(cls, counted: Iterable[tuple[float, "Tally"]]) -> "Tally":
        """The sum of so many of each."""
        scaled = ([count * part for part in each] for count, each in counted)
        return cls(*map(sum, zip(*scaled, strict=True)))


@dataclass(frozen=True, eq=False)
class Layer:
    kind: LayerKind
    operators: list[Operator]
    persistent_size: int

    @cached_property
    def stored_bytes(self) -> float:
        return sum(each.stored_bytes for each in self.operators)

    @cached_property
    def offloaded_bytes(self) -> float:
        return sum(each.offloaded_bytes for each in self.operators)

    @cached_property
    def activated_bytes(self) -> float:
        """Of those stored, the outputs of a dense or shared MLP's activation."""
        pairs = pairwise(self.operators)
        return sum(after.stored_bytes for each, after in pairs if each.name == ACTIVATION)

    @cached_property
    def deferred_bytes(self) -> float:
        return sum(each.deferred_bytes for each in self.operators)

    @cached_property
    def scratch_bytes(self) -> float:
        return max((each.scratch_bytes for each in self.operators), default=0)

    @cached_property
    def tensors(self) -> dict[Group, list[Tensor]]:
        """By the group that holds their copies."""
        every = [tensor for each in self.operators for tensor in each.tensors]
        return {group: [each for each in every if each.copies is group] for group in COPY_GROUPS}

    @cached_property
    def tally(self) -> dict[Group, Tally]:
        return {g: Tally.of((1, self.tally_of(t)) for t in own) for g, own in self.tensors.items()}

    def tally_of(self, tensor: Tensor) -> Tally:
        size, flops = tensor.size, tensor.muon_flops * tensor.is_trained
        kinds = tensor.is_trained, tensor.is_quantized, size <= self.persistent_size, flops > 0
        return Tally._make((size, *(size * each for each in kinds), flops))


def layer_of(kind: LayerKind, make: Operators, plain: Operators, gpus_per_domain: int) -> Layer:
    """`plain` makes operators that are never quantized."""
    if isinstance(kind, LayerShape):
        make = plain if kind.stays_bf16 else make
        operators = [*_mixer(make, kind), *_mlp(make, plain, kind, gpus_per_domain)]
        if make.job.kernels.recompute is Recompute.OPERATOR:
            operators = _by_operator(make, operators)
    elif kind is OuterLayer.EMBEDDING:
        operators = plain.in_scope(_embedding(plain))
    elif kind is OuterLayer.MTP_INPUT:
        operators = make.in_scope(_mtp_input(make))
    else:
        operators = make.in_scope(_head(make if make.job.kernels.fp8_head else plain, kind))
    return Layer(kind, operators, make.job.data.persistent_size)


def _mixer(make: Operators, shape: LayerShape) -> list[Operator]:
    if shape.mixer is Mixer.NONE:
        return []
    inner = attention(make, shape) if shape.mixer.is_attention else recurrent(make, shape.mixer)
    norm = make.offloading(OffloadedModule.ATTN_NORM, make.norm())
    if shape.mixer.is_attention and make.job.model.kv_rank:
        inner = _after_own_norm(make, norm, inner)
    scope = GraphScope.MAMBA if shape.mixer is Mixer.MAMBA else GraphScope.ATTN
    return make.in_scope([norm, *inner, *make.residual()], scope)


def _mlp(
    make: Operators, plain: Operators, shape: LayerShape, gpus_per_domain: int
) -> list[Operator]:
    if shape.mlp is Mlp.NONE:
        return []
    norm = make.offloading(OffloadedModule.MLP_NORM, make.norm())
    if shape.mlp is Mlp.MOE:
        inner = _after_own_norm(make, norm, experts(make, plain, gpus_per_domain))
        first = make.in_scope([norm], GraphScope.MOE, GraphScope.MOE_ROUTER)
        return [*first, *inner, *make.in_scope(make.residual(), GraphScope.MOE)]
    inner = make.mlp("MLP", shape.ffn)
    if make.redoes(RecomputedModule.MLP):
        inner = checkpointed(inner, make.input_bytes)
    return make.in_scope([norm, *inner, *make.residual()], GraphScope.MLP)


def _after_own_norm(make: Operators, norm: Operator, inner: list[Operator]) -> list[Operator]:
    """Where a norm is no part of the linear layer after it, its output need not be kept."""
    if not make.redoes(RecomputedModule.LAYERNORM):
        return inner
    return [freeing(inner[0], [norm], inner[0].stored_bytes), *inner[1:]]


def _by_operator(make: Operators, operators: list[Operator]) -> list[Operator]:
    """Keeps the layer's input, attention's output, what TP reduces and every second product."""
    keeps, kept_bytes = cycle((True, False)), make.input_bytes
    again: list[Action] = []
    for each in operators:
        results = [(size, each.name == ATTENTION or next(keeps)) for size in each.result_bytes]
        own_bytes = sum(size for size, is_kept in results if is_kept)
        share = 1 - own_bytes / sum(each.result_bytes) if results else 1.0
        sent = [a.message if isinstance(a, Start) else a for a in each.forward]
        gathers = [
            a
            for a in sent
            if isinstance(a, Message) and a.communication.collective is not Collective.REDUCESCATTER
        ]
        reduces = make.is_split and len(gathers) < sum(isinstance(a, Message) for a in sent)
        kept_bytes += sum(each.result_bytes) if reduces else own_bytes
        computed = (a for a in redone([each]) if isinstance(a, Compute))
        again += [*gathers, *(a.times(share) for a in computed)] * (share > 0)
    *others, last = checkpointed(operators, kept_bytes)
    return [*others, last._replace(backward=[*again, *operators[-1].backward])]


def _embedding(make: Operators) -> list[Operator]:
    model, words = make.job.model, make.job.padded_vocab // make.tp
    rows = words + make.job.batch.seq * (model.positions is Positions.LEARNED)
    lookup = make.elementwise("embedding", make.tokens * model.hidden, _LOOKUP, rows * model.hidden)
    # Its gradient is a whole table, which is cleared, filled and added.
    table = make.roofline.memory(words * model.hidden * (2 * ELEMENT_BYTES + 2 * FLOAT_BYTES), 2)
    summed = make.reduction("embedding", model.hidden)
    backward: list[Action] = [*[summed.mirrored()] * make.is_split, *lookup.backward, table]
    forward = [*_mask(make), *lookup.forward, summed]
    if make.job.data.lora_rank:
        return [lookup._replace(forward=forward, backward=())]
    scratch_bytes = words * model.hidden * ELEMENT_BYTES
    return [lookup._replace(forward=forward, backward=backward, scratch_bytes=scratch_bytes)]


def _mtp_input(make: Operators) -> list[Operator]:
    """Joins the last layer's output with the next token's embedding."""
    hidden = make.job.model.hidden
    lookup = _embedding(make)[0]._replace(tensors=())
    join = make.column("MTP join", WeightMatrix(2 * hidden, hidden, LoraTarget.UP))
    return [lookup, make.norm(), make.norm(), join]


def _head(make: Operators, kind: OuterLayer) -> list[Operator]:
    job = make.job
    head = make.column("head", WeightMatrix(job.model.hidden, job.padded_vocab))
    if kind is OuterLayer.MTP_HEAD or not (job.model.untied_embeddings or job.copies_embedding):
        head = head._replace(tensors=())
    logits = make.tokens * job.padded_vocab / (make.tp if job.kernels.parallel_loss else 1)
    in_place = job.kernels.fused_loss or job.kernels.stack is not Stack.EAGER
    loss = make.elementwise(
        "loss", logits, _LOSS[job.kernels.fused_loss] if in_place else _EAGER_LOSS
    )
    forward = [*_mask(make) * (job.parallel.pp > 1), *loss.forward]
    scratch_bytes = logits * _LOSS_SCRATCH_BYTES[in_place]
    if job.kernels.parallel_loss or make.tp == 1:
        size = (make.tokens, "tokens"), (FLOAT_BYTES, "B")
        forward += [message("loss", Collective.ALLREDUCE, Group.TP, *size)] * (
            3 - job.kernels.fused_loss
        )
    else:
        whole = (make.tokens, "tokens"), (job.padded_vocab, "words"), (ELEMENT_BYTES, "B")
        forward.insert(0, message("logits", Collective.ALLGATHER, Group.TP, *whole))
        scratch_bytes += 3 * logits * ELEMENT_BYTES  # As received, as joined, and their gradient.
    return [make.norm(), head, loss._replace(forward=forward, scratch_bytes=scratch_bytes)]


def _mask(make: Operators) -> list[Action]:
    size = (make.job.batch.micro_batch, "sequences"), (make.length, "queries"), (make.end, "keys")
    mask = message("attention mask", Collective.BROADCAST, Group.TP, *size)
    return [mask] if make.job.parallel.mask_broadcast else []

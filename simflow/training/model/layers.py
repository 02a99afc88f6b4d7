"""A model's layers as lists of operators."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import pairwise

from simflow.names import Collective, Group
from simflow.training.model.actions import ELEMENT_BYTES, Action, Operator, message
from simflow.training.model.attention import attention
from simflow.training.model.experts import experts
from simflow.training.model.operators import ACTIVATION, Operators, Traffic
from simflow.training.options import Positions, Stack

_LOOKUP = Traffic(8, 12, 4, 6)
# For each logit. Unfused, it is cast to fp32 and passed over five times.
_LOSS = {True: Traffic(14, 10, 4, 2, 4), False: Traffic(38, 14, 12, 4, 4)}
# Megatron turns the logits into their gradient in place. PyTorch makes two fp32 gradients.
_LOSS_SCRATCH_BYTES = {True: 2, False: 8}
_FLOAT_BYTES = 4


class LayerKind(StrEnum):
    EMBEDDING = "embedding"
    DENSE = "dense layer"
    MOE = "MoE layer"
    HEAD = "head"


@dataclass(frozen=True, eq=False)
class Layer:
    kind: LayerKind
    operators: list[Operator]

    @cached_property
    def stored_bytes(self) -> float:
        return sum(each.stored_bytes for each in self.operators)

    @cached_property
    def activated_bytes(self) -> float:
        """Of those, the outputs of the MLP's activation."""
        pairs = pairwise(self.operators)
        return sum(after.stored_bytes for each, after in pairs if each.name == ACTIVATION)

    @cached_property
    def deferred_bytes(self) -> float:
        return sum(each.deferred_bytes for each in self.operators)

    @cached_property
    def scratch_bytes(self) -> float:
        return max(each.scratch_bytes for each in self.operators)

    @cached_property
    def weights(self) -> dict[Group, list[int]]:
        """The sizes of its tensors on one rank, by the group that holds their copies."""
        return {
            Group.DP: [each.weights for each in self.operators if each.weights],
            Group.DP_EP: [each.expert_weights for each in self.operators if each.expert_weights],
        }


def layer_of(kind: LayerKind, make: Operators, gpus_per_domain: int) -> Layer:
    if kind is LayerKind.EMBEDDING:
        return Layer(kind, _embedding(make))
    if kind is LayerKind.HEAD:
        return Layer(kind, _head(make))
    is_moe = kind is LayerKind.MOE
    mlp = experts(make, gpus_per_domain) if is_moe else make.mlp("MLP", make.job.model.dense_ffn)
    first_half = [make.norm(), *attention(make), *make.residual()]
    return Layer(kind, [*first_half, make.norm(), *mlp, *make.residual()])


def _embedding(make: Operators) -> list[Operator]:
    model, words = make.job.model, make.job.padded_vocab // make.tp
    rows = words + make.job.batch.seq * (model.positions is Positions.LEARNED)
    lookup = make.elementwise("embedding", make.tokens * model.hidden, _LOOKUP, rows * model.hidden)
    # Its gradient is a whole table, which is cleared, filled and added.
    table = make.roofline.memory(words * model.hidden * (2 * ELEMENT_BYTES + 2 * _FLOAT_BYTES), 2)
    summed = make.reduction("embedding", model.hidden)
    backward: list[Action] = [*[summed.mirrored()] * make.is_split, *lookup.backward, table]
    forward = [*_mask(make), *lookup.forward, summed]
    scratch_bytes = words * model.hidden * ELEMENT_BYTES
    return [lookup._replace(forward=forward, backward=backward, scratch_bytes=scratch_bytes)]


def _head(make: Operators) -> list[Operator]:
    job = make.job
    head = make.column("head", job.padded_vocab, fp8=False)
    if not job.model.untied_embeddings and job.parallel.pp == 1:
        head = head._replace(weights=0)
    logits = make.tokens * job.padded_vocab / (make.tp if job.kernels.parallel_loss else 1)
    loss = make.elementwise("loss", logits, _LOSS[job.kernels.fused_loss])
    forward = [*_mask(make) * (job.parallel.pp > 1), *loss.forward]
    in_place = job.kernels.fused_loss or job.kernels.stack is not Stack.EAGER
    scratch_bytes = logits * _LOSS_SCRATCH_BYTES[in_place]
    if job.kernels.parallel_loss or make.tp == 1:
        size = (make.tokens, "tokens"), (_FLOAT_BYTES, "B")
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

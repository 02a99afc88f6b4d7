"""A mixture-of-experts MLP: the router, the dispatchers and the experts."""

import math

from simflow.names import Collective, Group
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
from simflow.training.model.operators import Operators, Traffic
from simflow.training.options import Dispatcher

_COUNT_BYTES = 8
_ROUTING = Traffic(40, 24, 14, 10, 8)
# For each routed element, there and back again.
_PERMUTE = {True: Traffic(8, 10, 4, 4, 2), False: Traffic(20, 28, 10, 10, 4)}


def experts(make: Operators, gpus_per_domain: int) -> list[Operator]:
    model, parallel = make.job.model, make.job.parallel
    tokens = make.tokens / make.tp
    router = make.local("router", tokens, model.hidden, model.experts)
    parts = [router, make.elementwise("routing", tokens * model.experts, _ROUTING)]
    parts.append(_routed(make, tokens, gpus_per_domain))
    if not make.is_split and make.tp > 1:  # Each TP rank routed its share of the tokens.
        size = (make.tokens, "tokens"), (model.hidden, "wide"), (ELEMENT_BYTES, "B")
        gather = message("experts' output", Collective.ALLGATHER, Group.TP, *size)
        parts.append(Operator("gather", [gather], [gather]))
    if model.shared_ffn:
        parts += make.mlp("shared expert", model.shared_ffn // parallel.tp * parallel.tp)
    return parts


def _load(make: Operators, tokens: float) -> tuple[float, str]:
    """The busiest rank's routed tokens over the mean. It sets the time of all."""
    model, parallel = make.job.model, make.job.parallel
    mean = tokens * model.topk / model.experts
    capacity = math.ceil(mean * parallel.capacity_factor) / mean
    if parallel.pad_to_capacity or 0 < capacity < parallel.imbalance:
        return capacity, "capacity"
    return parallel.imbalance, "imbalance"


def _routed(make: Operators, tokens: float, gpus_per_domain: int) -> Operator:
    job, roofline = make.job, make.roofline
    model, parallel = job.model, job.parallel
    routed = tokens * model.topk * _load(make, tokens)[0]
    own, width = model.experts // parallel.ep, model.ffn // parallel.expert_tp
    each = routed * parallel.expert_tp / own
    grouped = own if job.kernels.grouped_gemm else 1
    inner = [
        make.local("", each, model.hidden, width * (1 + model.gated_mlp), grouped),
        make.activation(each * width * grouped),
        make.local("", each, width, model.hidden, grouped),
    ]
    repeats = own // grouped
    forward, backward = (
        [
            action.times(repeats)
            for actions in passes
            for action in actions
            if isinstance(action, Compute)
        ]
        for passes in ([part.forward for part in inner], [part.backward for part in inner[::-1]])
    )
    shuffle = make.elementwise("", routed * model.hidden, _PERMUTE[job.kernels.fused_permute])
    if job.kernels.one_hot_dispatch:
        product = roofline.gemm(routed, model.hidden, tokens)
        shuffle = shuffle._replace(forward=[product.times(2)], backward=[product.times(3)])
    there = _dispatch(make, tokens, gpus_per_domain)
    there = [each for each in there if job.layout.size(each.communication.group) > 1]
    back = [each.mirrored()._replace(name="combine") for each in reversed(there)]

    def around(work: list[Compute], shuffling: list[Action]) -> list[Action]:
        if parallel.overlap_permute and parallel.ep_pieces == 1:
            return [*map(Start, there), *shuffling, Join(), *work, *back]
        return [*shuffling, *pipelined(there, work, back, parallel.ep_pieces)]

    return Operator(
        "experts",
        [*_counts(make), *around(forward, [*shuffle.forward])],
        around(backward, [*shuffle.backward]),
        shuffle.stored_bytes + repeats * sum(part.stored_bytes for part in inner),
        3 * routed * parallel.expert_tp * model.hidden * ELEMENT_BYTES,
        expert_weights=repeats * sum(part.weights for part in inner),
        deferred_bytes=repeats * sum(part.deferred_bytes for part in inner),
    )


def _counts(make: Operators) -> list[Action]:
    """Without padding, the host must learn how many tokens each expert gets."""
    model, parallel = make.job.model, make.job.parallel
    if parallel.pad_to_capacity:
        return []
    size = (model.experts, "experts"), (parallel.expert_tp * parallel.ep, "ranks")
    counts = message("token counts", Collective.ALLGATHER, Group.TP_EP, *size, (_COUNT_BYTES, "B"))
    return [counts, Compute(make.roofline.common.dispatch_sync_us)]


def _dispatch(make: Operators, tokens: float, gpus_per_domain: int) -> list[Message]:
    """What takes tokens to their experts. Its mirror image brings them back."""
    model, parallel = make.job.model, make.job.parallel
    split = (parallel.expert_tp, "expert TP")
    copies = (model.topk, "top-k"), _load(make, tokens)

    def sent(collective: Collective, group: Group, *factors: tuple[float, str]) -> Message:
        size = (tokens, "tokens"), *factors, (model.hidden, "wide"), (ELEMENT_BYTES, "B")
        return message("dispatch", collective, group, *size)

    if parallel.dispatcher is Dispatcher.ALLGATHER:
        return [sent(Collective.ALLGATHER, Group.TP_EP, split, (parallel.ep, "EP"))]
    exchange = sent(Collective.ALLTOALL, Group.EP, *copies)
    domains = parallel.ep * min(parallel.expert_tp, gpus_per_domain) // gpus_per_domain
    if parallel.dispatcher is Dispatcher.DEEPEP and domains > 1:
        # A token crosses the network once to each server that has any of its experts.
        reached = domains * (1 - (1 - 1 / domains) ** model.topk)
        exchange = sent(Collective.ALLTOALL, Group.EP, (reached, "servers reached"), copies[1])
    actions = [exchange, sent(Collective.ALLGATHER, Group.EXPERT_TP, *copies, split)]
    if parallel.dispatcher is Dispatcher.ALLTOALL_SEQ:
        return [sent(Collective.ALLTOALL, Group.TP), *actions]
    return actions

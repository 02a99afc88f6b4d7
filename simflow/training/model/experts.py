"""A mixture-of-experts MLP: the router, the dispatchers and the experts."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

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
    checkpointed,
    freeing,
    graphed,
    message,
    pipelined,
)
from simflow.training.model.operators import Operators, Traffic, WeightMatrix
from simflow.training.options import (
    Dispatcher,
    GraphScope,
    LoraTarget,
    OffloadedModule,
    RecomputedModule,
)
from simflow.workload.pipeline import Lane

DISPATCH, COMBINE = "dispatch", "combine"

_COUNT_BYTES = 8
_ROUTING = {True: Traffic(16, 12, 4, 3, 8), False: Traffic(40, 24, 14, 10, 8)}
# For each routed element, there and back again.
_PERMUTE = {True: Traffic(8, 10, 4, 4, 0), False: Traffic(20, 28, 10, 10, 4)}
_STASH_SPARE = 1.2  # NVIDIA's recipes give the paged stash this much over the mean load.


def experts(make: Operators, plain: Operators, gpus_per_domain: int) -> list[Operator]:
    """`plain` makes operators that are never quantized."""
    model, parallel = make.job.model, make.job.parallel
    tokens, hidden = make.tokens / make.tp, model.hidden
    routing = _ROUTING[make.job.kernels.fused_router]
    before = [
        plain.local("router", tokens, WeightMatrix(hidden, model.experts)),
        make.elementwise("routing", tokens * model.experts, routing),
    ]
    after, shared = [], []
    if latent := model.expert_latent:
        before.append(make.local("narrowing", tokens, WeightMatrix(hidden, latent, LoraTarget.UP)))
        after.append(make.local("widening", tokens, WeightMatrix(latent, hidden, LoraTarget.DOWN)))
    if not make.is_split and make.tp > 1:  # Each TP rank routed its share of the tokens.
        size = (make.tokens, "tokens"), (hidden, "wide"), (ELEMENT_BYTES, "B")
        gather = message("experts' output", Collective.ALLGATHER, Group.TP, *size)
        after.append(Operator("gather", [gather], [gather]))
    if model.shared_ffn:
        shared = make.mlp("shared expert", model.shared_ffn // parallel.tp * parallel.tp)
        if make.redoes(RecomputedModule.SHARED_EXPERTS):
            shared = checkpointed(shared, 0)  # The router keeps the same input.
    before, shared = (
        make.in_scope(each, GraphScope.MOE, GraphScope.MOE_ROUTER) for each in (before, shared)
    )
    beside = Operator("", (), ())
    if parallel.shared_overlap and shared:
        beside = Operator("", *_actions_of(shared))
        shared = [each._replace(forward=(), backward=()) for each in shared]
    routed = [_routed(make, tokens, gpus_per_domain, beside)]
    if parallel.has_fixed_loads:
        routed = make.in_scope(routed, GraphScope.MOE)
    parts = [*before, *routed, *after, *shared]
    return checkpointed(parts, make.input_bytes) if make.redoes(RecomputedModule.MOE) else parts


def _actions_of(operators: Sequence[Operator]) -> tuple[list[Action], list[Action]]:
    return (
        [action for each in operators for action in each.forward],
        [action for each in reversed(operators) for action in each.backward],
    )


def _load(make: Operators, tokens: float) -> tuple[float, str]:
    """The busiest rank's routed tokens over the mean. It sets the time of all."""
    model, parallel = make.job.model, make.job.parallel
    mean = tokens * model.topk / model.experts
    capacity = math.ceil(mean * parallel.capacity_factor) / mean
    if parallel.pad_to_capacity or 0 < capacity < parallel.imbalance:
        return capacity, "capacity"
    return parallel.imbalance, "imbalance"


def _own_experts(make: Operators, routed: float) -> tuple[list[Operator], int]:
    """The operators of as many experts as share a launch, and how many such launches there are."""
    model, parallel, kernels = make.job.model, make.job.parallel, make.job.kernels
    own, split = model.experts // parallel.ep, parallel.expert_tp
    each, count = routed * split / own, own if kernels.grouped_gemm else 1
    ups, down = make.mlp_matrices(model.expert_latent or model.hidden, model.ffn)
    casts = not kernels.fused_experts
    first = make.local("", each, *ups, count=count, split=(1, split))
    second = make.local("", each, down, count=count, split=(split, 1), casts=casts)
    activation = make.activation(each * count * model.ffn / split)
    if make.redoes(RecomputedModule.MOE_ACT) or kernels.recompute_activation >= model.layers:
        second = freeing(second, [activation], second.stored_bytes)
    if kernels.fused_experts:
        activation = activation._replace(forward=(), backward=())
    else:
        first, second = (_by_expert(make, each, count) for each in (first, second))
    first = make.offloading(OffloadedModule.EXPERT_FC1, first)
    return [first, make.offloading(OffloadedModule.MOE_ACT, activation), second], own // count


def _by_expert(make: Operators, linear: Operator, count: int) -> Operator:
    """One launch starts a kernel for each expert, on a few streams."""
    added_us = (count - 1) * make.roofline.common.expert_us

    def slower(actions: Sequence[Action]) -> list[Action]:
        return [a._replace(time_us=a.time_us + added_us) for a in actions if isinstance(a, Compute)]

    return linear._replace(forward=slower(linear.forward), backward=slower(linear.backward))


def _routed(make: Operators, tokens: float, gpus_per_domain: int, beside: Operator) -> Operator:
    """`beside` runs during the dispatch."""
    job, roofline = make.job, make.roofline
    model, parallel = job.model, job.parallel
    routed = tokens * model.topk * _load(make, tokens)[0]
    width = model.expert_latent or model.hidden
    inner, repeats = _own_experts(make, routed)
    forward, backward = (
        [action.times(repeats) for action in actions if isinstance(action, Compute)]
        for actions in _actions_of(inner)
    )
    shuffle = make.elementwise("", routed * width, _PERMUTE[job.kernels.fused_permute])
    if job.kernels.one_hot_dispatch:
        product = roofline.gemm(routed, width, tokens)
        shuffle = shuffle._replace(forward=[product.times(2)], backward=[product.times(3)])
    if GraphScope.MOE_PREPROCESS in job.kernels.cuda_graphs:
        (shuffle,) = graphed([shuffle])
    there = _dispatch(make, tokens, gpus_per_domain, 1 if parallel.fp8_dispatch else ELEMENT_BYTES)
    back = _dispatch(make, tokens, gpus_per_domain, ELEMENT_BYTES)
    back = [each.mirrored()._replace(name=COMBINE) for each in reversed(back)]

    def around(
        work: list[Compute], shuffling: Iterable[Action], other: Sequence[Action]
    ) -> list[Action]:
        if other:
            started = [Start(each, lane=Lane.EXPERTS) for each in there]
            return [*shuffling, *started, *other, Join(0, Lane.EXPERTS), *work, *back]
        if parallel.overlap_permute and parallel.ep_pieces == 1:
            return [*map(Start, there), *shuffling, Join(), *work, *back]
        return [*shuffling, *pipelined(there, work, back, parallel.ep_pieces)]

    tensors = (each for part in inner for each in part.tensors)
    spare = _STASH_SPARE if parallel.paged_stash else 1.0
    return Operator(
        "experts",
        [*_counts(make), *around(forward, shuffle.forward, beside.forward)],
        around(backward, shuffle.backward, beside.backward),
        shuffle.stored_bytes + spare * repeats * sum(part.stored_bytes for part in inner),
        3 * routed * parallel.expert_tp * width * ELEMENT_BYTES,
        tensors=tuple(
            each._replace(
                size=repeats * each.size, muon_flops=repeats * each.muon_flops, copies=Group.DP_EP
            )
            for each in tensors
        ),
        deferred_bytes=repeats * sum(part.deferred_bytes for part in inner),
        offloaded_bytes=repeats * sum(part.offloaded_bytes for part in inner),
    )


def _counts(make: Operators) -> list[Action]:
    """Without buffers of a fixed size, the host must learn how many tokens each expert gets."""
    model, parallel = make.job.model, make.job.parallel
    if parallel.has_fixed_loads:
        return []
    size = (model.experts, "experts"), (parallel.expert_tp * parallel.ep, "ranks")
    counts = message("token counts", Collective.ALLGATHER, Group.TP_EP, *size, (_COUNT_BYTES, "B"))
    sync = Compute(make.roofline.common.dispatch_sync_us, 1, ComputePart.HOST)
    return [sync] if parallel.dispatcher.is_fused else [counts, sync]  # Those count as they send.


def _dispatch(
    make: Operators, tokens: float, gpus_per_domain: int, element_bytes: int
) -> list[Message]:
    """What takes tokens to their experts. Its mirror image brings them back."""
    model, parallel = make.job.model, make.job.parallel
    split = (parallel.expert_tp, "expert TP")
    copies = (model.topk, "top-k"), _load(make, tokens)
    each_token = (model.expert_latent or model.hidden, "wide"), (element_bytes, "B")

    def sent(collective: Collective, group: Group, *factors: tuple[float, str]) -> Message:
        return message(DISPATCH, collective, group, (tokens, "tokens"), *factors, *each_token)

    def reached(places: int) -> float:
        return places_reached(
            model.experts, model.topk, model.expert_groups, model.group_topk, places
        )

    exchange = sent(Collective.ALLTOALL, Group.EP, *copies)
    if parallel.dispatcher.is_fused:
        # A token goes once to each rank that has any of its experts, and crosses the network once
        # to each NVLink domain that does.
        exchange = sent(
            Collective.ALLTOALL, Group.EP, (reached(parallel.ep), "ranks reached"), copies[1]
        )
        is_wide = needs_hybridep(make.job, make.roofline.gpu.gpus_per_server, gpus_per_domain)
        library = Dispatcher.HYBRIDEP if is_wide else parallel.dispatcher
        gbs = parallel.dispatch_sms * make.roofline.rates["sm_gbs"][library]
        least_us = exchange.communication.size_bytes / gbs / 1e3
        domains = parallel.ep * min(parallel.expert_tp, gpus_per_domain) // gpus_per_domain
        if domains > 1:
            exchange = sent(
                Collective.ALLTOALL, Group.EP, (reached(domains), "servers reached"), copies[1]
            )
        sm_share = min(parallel.dispatch_sms / make.roofline.gpu.multiprocessors, 1)
        exchange = exchange._replace(least_us=least_us, sm_share=sm_share)
    sends = [exchange, sent(Collective.ALLGATHER, Group.EXPERT_TP, *copies, split)]
    if parallel.dispatcher is Dispatcher.ALLGATHER:
        sends = [sent(Collective.ALLGATHER, Group.TP_EP, split, (parallel.ep, "EP"))]
    elif parallel.dispatcher is Dispatcher.ALLTOALL_SEQ:
        sends.insert(0, sent(Collective.ALLTOALL, Group.TP))
    return [each for each in sends if make.job.layout.size(each.communication.group) > 1]


def needs_hybridep(job: Job, gpus_per_server: int, gpus_per_domain: int) -> bool:
    """Whether tokens take NVLink between servers, which DeepEP cannot do."""
    return min(job.layout.size(Group.TP_EP), gpus_per_domain) > gpus_per_server


@cache
def places_reached(experts: int, topk: int, groups: int, group_topk: int, places: int) -> float:
    """Of `places` with equal runs of the experts, how many hold any of a token's, on average. The
    token picks `group_topk` groups at random, and then its experts among theirs."""
    open_experts = experts * group_topk // groups

    def misses(held: float) -> float:
        """The chance that none of the token's experts is among that many open ones."""
        return math.prod(max(1 - held / (open_experts - drawn), 0) for drawn in range(topk))

    if places >= groups:
        return places * group_topk / groups * (1 - misses(experts / places))
    own, ways = round(groups / places), math.comb(groups, group_topk)
    return places * sum(
        math.comb(own, picked)
        * math.comb(groups - own, group_topk - picked)
        / ways
        * (1 - misses(picked * experts / groups))
        for picked in range(1, min(own, group_topk) + 1)
    )

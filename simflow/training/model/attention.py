"""Attention: its projections, its core, and what context parallelism sends."""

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
)
from simflow.training.model.operators import Operators, Traffic
from simflow.training.options import Attention, ContextAlgorithm, Positions, Recompute, Stack

_FLASH_BACKWARD = 2.5  # It forms the scores again, and then four products for the forward's two.
_ROPE, _UNFUSED_ROPE = Traffic(4, 4, 2, 2), Traffic(24, 28, 12, 14)
_COPY = Traffic(4, 4, 3, 3)
# For each score. Unfused, softmax has a scale, a mask and two casts around it.
_SOFTMAX, _UNFUSED_SOFTMAX = Traffic(4, 6, 1, 1, 2), Traffic(28, 32, 5, 5, 6)
_SCORE_DROPOUT = Traffic(5, 5, 1, 1, 3)
_MERGE_BYTES = {True: 10, False: 30}


def attention(make: Operators) -> list[Operator]:
    model, kernels = make.job.model, make.job.kernels
    key_width, value_width = _widths(make)
    queries, keys = model.heads * key_width, model.kv_heads * key_width
    values, per_width = model.kv_heads * value_width, make.tokens / make.tp
    parts = (
        _latent_projections(make)
        if model.kv_rank
        else [make.column("qkv", queries + keys + values)]
    )
    if model.qk_norm:
        parts += [make.norm(per_width * width, model.head_dim) for width in (queries, keys)]
    if model.positions is Positions.ROPE:
        turned = (model.heads + 1) * model.rope_dim if model.kv_rank else queries + keys
        each = _ROPE if kernels.fused_rope else _UNFUSED_ROPE
        parts.append(make.elementwise("rope", per_width * turned, each))
    if kernels.stack is not Stack.TUNED:  # The core wants another order of axes.
        parts.append(make.elementwise("transpose", per_width * (queries + keys + values), _COPY))
    if make.end > make.length:
        earlier = per_width * make.end / make.length * (keys + values)
        parts.append(make.elementwise("earlier keys", earlier, Traffic(4, 6, 2, 2)))
    return [*parts, _core(make), make.row("attention out", model.heads * value_width)]


def _widths(make: Operators) -> tuple[int, int]:
    model = make.job.model
    if model.kv_rank:
        return model.head_dim + model.rope_dim, model.v_dim
    return model.head_dim, model.head_dim


def _latent_projections(make: Operators) -> list[Operator]:
    """MLA's projections down are copied on each TP rank, and those up are split."""
    model = make.job.model
    latent = model.q_rank + model.kv_rank
    return [
        make.local("latent", make.own_tokens, model.hidden, latent + model.rope_dim),
        make.norm(make.own_tokens * latent, latent),
        make.column("q", model.heads * (model.head_dim + model.rope_dim), model.q_rank),
        make.column("kv", model.heads * (model.head_dim + model.v_dim), model.kv_rank),
    ]


def _core(make: Operators) -> Operator:
    job = make.job
    model, parallel = job.model, job.parallel
    (key_width, value_width), ring = _widths(make), parallel.cp // parallel.ulysses
    heads = model.heads / make.tp
    kv_heads = max(model.kv_heads / make.tp, parallel.ulysses)  # Too few are copied.

    def sent(name: str, collective: Collective, group: Group, *size: tuple[float, str]) -> Message:
        return message(
            name, collective, group, (make.tokens, "tokens"), *size, (ELEMENT_BYTES, "B")
        )

    forward: list[Action]
    backward: list[Action]
    keys = (kv_heads, "KV heads"), (key_width + value_width, "wide")
    if ring == 1 or parallel.cp_algo is ContextAlgorithm.ALLGATHER:
        block = _block(make, ring, 1)
        gather = sent("keys and values", Collective.ALLGATHER, Group.CP, *keys, (ring, "CP"))
        forward, backward = [gather, *block.forward], [gather, *block.backward, gather.mirrored()]
    else:
        block = _block(make, ring, ring)
        passed = sent("keys and values", Collective.SENDRECV, Group.CP, *keys)
        merged = make.tokens * heads * value_width * _MERGE_BYTES[job.kernels.fused_ring_update]
        forward, backward = _ring(make, block, passed, make.roofline.memory(merged, 2), ring)
    *inputs, output = (
        sent(name, Collective.ALLTOALL, Group.CP_HEADS, (count, "heads"), (width, "wide"))
        for name, count, width in (
            ("queries", heads, key_width),
            ("keys", kv_heads, key_width),
            ("values", kv_heads, value_width),
            ("attention output", heads, value_width),
        )
    )
    input_bytes = sum(each.communication.size_bytes for each in inputs)
    stored_bytes = input_bytes + ring * block.stored_bytes
    if parallel.ulysses > 1:  # Each exchange is packed and unpacked, and the output is kept twice.
        stored_bytes += (output_bytes := output.communication.size_bytes)
        packing = make.roofline.memory(4 * (input_bytes + output_bytes), 8)
        forward, backward = (
            [*inputs, packing, *forward, output],
            [output, packing, *backward, *inputs],
        )
    if job.kernels.recompute is Recompute.SELECTIVE:
        backward = [*(each for each in forward if isinstance(each, Compute)), *backward]
        stored_bytes -= ring * block.stored_bytes
    return Operator("attention", forward, backward, stored_bytes, block.scratch_bytes + input_bytes)


def _ring(
    make: Operators, block: Operator, passed: Message, merge: Compute, ranks: int
) -> tuple[list[Action], list[Action]]:
    """Each turn passes its keys on while it works on them. Their gradients follow a turn behind."""

    def exchange(name: str) -> list[Action]:
        received = [] if make.job.parallel.cp_duplex else [f"{name}, received in turn"]
        return [Start(passed._replace(name=each)) for each in (name, *received)]

    keys, gradients = exchange(passed.name), exchange(f"gradients of {passed.name}")
    forward: list[Action] = []
    backward: list[Action] = []
    for turn in range(ranks):
        onward = keys * (turn < ranks - 1)
        forward += [*onward, *block.forward, merge, Join()]
        backward += [*onward, *block.backward, Join(), merge, *gradients]
    return forward, [*backward, Join()]


def _block(make: Operators, ring: int, turns: int) -> Operator:
    """One of `turns` equal shares of a rank's attention."""
    job, roofline = make.job, make.roofline
    heads = job.batch.micro_batch * job.model.heads // (make.tp * job.parallel.ulysses)
    queries, keys, widths = make.length / ring, make.end / turns, _widths(make)
    scores = heads * queries * keys
    bias = [roofline.memory(scores * ELEMENT_BYTES, 0)] * job.kernels.stored_bias
    if job.kernels.attention is Attention.FLASH:
        seen = keys - job.model.causal * make.length / 2 / turns
        work = roofline.flash(heads, queries, seen, widths)
        backward = Compute(work.time_us * _FLASH_BACKWARD, 3)
        return Operator("", [work, *bias], [backward, *bias], 0, len(bias) * scores * ELEMENT_BYTES)
    softmax = _UNFUSED_SOFTMAX if job.kernels.stack is Stack.EAGER else _SOFTMAX
    passes = [make.elementwise("", scores, softmax)]
    passes += [make.elementwise("", scores, _SCORE_DROPOUT)] * job.model.dropout
    wide = [roofline.gemm(queries, keys, width, heads) for width in widths]
    narrow = [roofline.gemm(queries, width, keys, heads) for width in widths]
    stored_bytes = sum(each.stored_bytes for each in passes)
    return Operator(
        "",
        [wide[0], *bias, *(action for each in passes for action in each.forward), narrow[1]],
        [wide[1], *(action for each in passes for action in each.backward), *narrow, narrow[0]],
        stored_bytes,
        stored_bytes,
    )

"""Attention: its projections, its core, and what context parallelism sends."""

from simflow.names import Collective, Group
from simflow.training.model.actions import (
    ELEMENT_BYTES,
    Action,
    Compute,
    ComputePart,
    Join,
    Message,
    Operator,
    Start,
    freeing,
    message,
    redone,
)
from simflow.training.model.counts import head_widths, keys_seen
from simflow.training.model.operators import Operators, Traffic, WeightMatrix, as_attention
from simflow.training.options import (
    Attention,
    ContextAlgorithm,
    LoraTarget,
    Mixer,
    OffloadedModule,
    Positions,
    RecomputedModule,
    Stack,
)
from simflow.training.shapes import LayerShape

ATTENTION = "attention"

_ROPE, _UNFUSED_ROPE = Traffic(4, 4, 2, 2), Traffic(24, 28, 12, 14)
_COPY, _GATE = Traffic(4, 4, 3, 3), Traffic(6, 10, 1, 1, 4)
# For each score. Unfused, softmax has a scale, a mask and two casts around it.
_SOFTMAX, _UNFUSED_SOFTMAX = Traffic(4, 6, 1, 1, 2), Traffic(28, 32, 5, 5, 6)
_SCORE_DROPOUT = Traffic(5, 5, 1, 1, 3)
_MERGE_BYTES = {True: 10, False: 30}
_KEY_BLOCK = 128  # A kernel takes keys in whole blocks, and a window cuts one at each end.
_INDEX_BYTES = 4


def attention(make: Operators, shape: LayerShape) -> list[Operator]:
    model, kernels = make.job.model, make.job.kernels
    key_width = shape.head_dim + model.rope_dim * (model.kv_rank > 0)
    queries, keys = shape.heads * key_width, shape.kv_heads * key_width
    values, per_width = shape.kv_heads * shape.v_dim, make.tokens / make.tp
    down, parts = _projections(make, shape, queries)
    if model.qk_norm and not model.kv_rank:  # In MLA, the norms are those of the latents.
        parts += [make.norm(per_width * width, shape.head_dim) for width in (queries, keys)]
    if model.positions is Positions.ROPE:
        turned = (shape.heads + 1) * model.rope_dim if model.kv_rank else queries + keys
        each = _ROPE if kernels.fused_rope else _UNFUSED_ROPE
        parts.append(make.elementwise("rope", per_width * turned, each))
    if kernels.stack is not Stack.TUNED:  # The core wants another order of axes.
        parts.append(make.elementwise("transpose", per_width * (queries + keys + values), _COPY))
    if make.end > make.length:
        earlier = per_width * make.end / make.length * (keys + values)
        parts.append(make.elementwise("earlier keys", earlier, Traffic(4, 6, 2, 2)))
    core, input_bytes = _core(make, shape)
    if model.kv_rank and make.redoes(RecomputedModule.MLA_UP_PROJ):
        core = freeing(core, parts, input_bytes)
    core = make.offloading(OffloadedModule.CORE_ATTN, core)
    return [*down, *parts, *_indexer(make, shape), core, *_output(make, shape)]


def _projections(
    make: Operators, shape: LayerShape, queries: int
) -> tuple[list[Operator], list[Operator]]:
    """Those down to latents, which each TP rank has whole, and those up to heads."""
    model, hidden = make.job.model, make.job.model.hidden
    query = [WeightMatrix(model.q_rank or hidden, queries, LoraTarget.Q)]
    query += [
        WeightMatrix(query[0].inputs, shape.heads * shape.v_dim, LoraTarget.Q)
    ] * model.attention_gate
    kv_heads = shape.heads if model.kv_rank else shape.kv_heads * (1 + (shape.compression > 0))
    kv = [
        WeightMatrix(model.kv_rank or hidden, kv_heads * width, target)
        for width, target in ((shape.head_dim, LoraTarget.K), (shape.v_dim, LoraTarget.V))
    ]
    if latent := model.q_rank + model.kv_rank:
        outputs = latent + model.rope_dim * (model.kv_rank > 0)
        first = make.local("latent", make.own_tokens, WeightMatrix(hidden, outputs, LoraTarget.Q))
        down = [first, make.norm(make.own_tokens * latent, latent)]
        return down, [make.column("q", *query), make.column("kv", *kv)]
    up = [make.offloading(OffloadedModule.QKV_LINEAR, make.column("qkv", *query, *kv))]
    if shape.kv_heads < make.tp:  # No rank has made a whole KV head.
        width = sum(each.outputs for each in (*query, *kv))
        size = (make.tokens, "tokens"), (width, "wide"), (ELEMENT_BYTES, "B")
        gather = message("shared KV heads", Collective.ALLGATHER, Group.TP, *size)
        up.append(Operator(gather.name, [gather], [gather.mirrored()]))
    return [], up


def _output(make: Operators, shape: LayerShape) -> list[Operator]:
    model, width = make.job.model, shape.heads * shape.v_dim
    parts = []
    if model.attention_gate:
        parts.append(make.elementwise("gate", make.tokens * width / make.tp, _GATE))
    if model.out_rank:
        down = WeightMatrix(width, model.out_rank, LoraTarget.OUT)
        parts.append(make.local("output latent", make.tokens, down, split=(make.tp, 1)))
        width = model.out_rank * model.out_groups
    out = make.row("attention out", WeightMatrix(width, model.hidden, LoraTarget.OUT))
    return [*parts, make.offloading(OffloadedModule.ATTN_PROJ, out)]


def _indexer(make: Operators, shape: LayerShape) -> list[Operator]:
    """It scores every earlier token, and learns from those that it picked. TP ranks share out the
    queries."""
    if shape.mixer is not Mixer.SPARSE:
        return []
    model, tokens, roofline = make.job.model, make.tokens / make.tp, make.roofline
    queries = WeightMatrix(model.q_rank or model.hidden, model.index_heads * model.index_dim)
    keys = WeightMatrix(model.hidden, model.index_dim + model.index_heads)
    earlier = (make.end - make.length / 2) / (shape.compression or 1)
    picked = min(earlier, model.index_topk)
    scoring, learning = (
        roofline.flash(model.index_heads, tokens, seen, (model.index_dim, 0))
        for seen in (earlier, picked)
    )
    picking = roofline.memory(2 * tokens * earlier * _INDEX_BYTES, 2)
    return [
        *(make.local("indexer", tokens, each) for each in (queries, keys)),
        Operator(
            "indexer", [scoring, picking], [learning.times(3)], tokens * picked * _INDEX_BYTES
        ),
    ]


def _core(make: Operators, shape: LayerShape) -> tuple[Operator, float]:
    """With the bytes of its queries, keys and values."""
    job = make.job
    model, parallel = job.model, job.parallel
    (key_width, value_width), ring = head_widths(model, shape), parallel.cp // parallel.ulysses
    heads = shape.heads / make.tp
    is_absorbed = model.kv_rank and shape.mixer is Mixer.SPARSE
    # Too few are copied.
    kv_heads = max((1 if is_absorbed else shape.kv_heads) / make.tp, parallel.ulysses)

    def sent(name: str, collective: Collective, group: Group, *size: tuple[float, str]) -> Message:
        return message(
            name, collective, group, (make.tokens, "tokens"), *size, (ELEMENT_BYTES, "B")
        )

    forward: list[Action]
    backward: list[Action]
    keys = (kv_heads, "KV heads"), (key_width + value_width, "wide")
    if ring == 1 or parallel.cp_algo is ContextAlgorithm.ALLGATHER:
        block = _block(make, shape, ring, 1)
        gather = sent("keys and values", Collective.ALLGATHER, Group.CP, *keys, (ring, "CP"))
        forward, backward = [gather, *block.forward], [gather, *block.backward, gather.mirrored()]
    else:
        block = _block(make, shape, ring, ring)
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
    input_bytes: float = sum(each.communication.size_bytes for each in inputs)
    output_bytes, scratch_bytes = output.communication.size_bytes, block.scratch_bytes + input_bytes
    if job.kernels.fp8_attention and make.quantized:
        casts = [make.roofline.memory(2 * each, 2) for each in (input_bytes, output_bytes)]
        forward, backward, input_bytes = (
            [casts[0], *forward],
            [casts[1], *backward],
            input_bytes / 2,
        )
    stored_bytes = input_bytes + ring * block.stored_bytes
    if parallel.ulysses > 1:  # Each exchange is packed and unpacked, and the output is kept twice.
        stored_bytes += output_bytes
        packing = make.roofline.memory(4 * (input_bytes + output_bytes), 8)
        forward, backward = (
            [*inputs, packing, *forward, output],
            [output, packing, *backward, *inputs],
        )
    core = Operator(
        ATTENTION, forward, backward, stored_bytes, scratch_bytes, result_bytes=(output_bytes,)
    )
    if make.redoes(RecomputedModule.CORE_ATTN):
        again = [each for each in redone([core]) if isinstance(each, Compute)]
        kept_bytes = stored_bytes - ring * block.stored_bytes
        core = core._replace(backward=[*again, *backward], stored_bytes=kept_bytes)
    return core, input_bytes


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


def _block(make: Operators, shape: LayerShape, ring: int, turns: int) -> Operator:
    """One of `turns` equal shares of a rank's attention."""
    job, roofline = make.job, make.roofline
    heads = job.batch.micro_batch * shape.heads // (make.tp * job.parallel.ulysses)
    queries, keys, widths = make.length / ring, make.end / turns, head_widths(job.model, shape)
    scores = heads * queries * keys
    bias = [roofline.memory(scores * ELEMENT_BYTES, 0)] * job.kernels.stored_bias
    if job.kernels.attention is Attention.FLASH:
        seen = keys_seen(job.model, shape, make.end - make.length, make.end)
        seen += _KEY_BLOCK * (shape.mixer is Mixer.WINDOW and job.model.window < make.end)
        work = roofline.flash(heads, queries, seen / turns, widths)
        backward = Compute(work.time_us * roofline.attention_backward, 3, ComputePart.ATTENTION)
        return Operator("", [work, *bias], [backward, *bias], 0, len(bias) * scores * ELEMENT_BYTES)
    softmax = _UNFUSED_SOFTMAX if job.kernels.stack is Stack.EAGER else _SOFTMAX
    passes = [make.elementwise("", scores, softmax)]
    passes += [make.elementwise("", scores, _SCORE_DROPOUT)] * job.model.dropout
    wide = [roofline.gemm(queries, keys, width, heads) for width in widths]
    narrow = [roofline.gemm(queries, width, keys, heads) for width in widths]
    stored_bytes = sum(each.stored_bytes for each in passes)
    there = [action for each in passes for action in each.forward]
    back = [action for each in passes for action in each.backward]
    return Operator(
        "",
        as_attention([wide[0], *bias, *there, narrow[1]]),
        as_attention([wide[1], *back, *narrow, narrow[0]]),
        stored_bytes,
        stored_bytes,
    )

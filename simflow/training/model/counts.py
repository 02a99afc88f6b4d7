"""A model's parameters and FLOPs, however it is laid out."""

from collections import Counter

from simflow.training.job import Job
from simflow.training.options import Mixer, Mlp, Model, Norm, Positions
from simflow.training.shapes import LayerShape

CONVOLUTION_WIDTH = 4


def parameters(job: Job) -> int:
    """Without biases, LoRA's adapters or the vocabulary's padding."""
    model = job.model
    norm = model.hidden * (2 if model.norm is Norm.LAYER else 1)
    total = 0.0
    for shape, count in _shapes(job).items():
        parts = (shape.mixer is not Mixer.NONE) + (shape.mlp is not Mlp.NONE)
        norms = parts * (1 + model.post_norms) * norm
        total += count * (_weights(model, shape, model.experts) + norms)
    rows = model.vocab * (1 + model.untied_embeddings)
    rows += job.batch.seq * (model.positions is Positions.LEARNED)
    return round(total) + rows * model.hidden + norm + model.mtp_layers * (_join(model) + 3 * norm)


def model_flops(job: Job) -> float:
    """Of one step: with no recompute, and only the scores that the mask leaves."""
    model, seq = job.model, job.batch.seq
    # A capacity under the mean load drops tokens.
    experts = model.topk * min(job.parallel.capacity_factor or 1, 1)
    weights = (1 + model.mtp_layers) * model.hidden * model.vocab + model.mtp_layers * _join(model)
    shapes = _shapes(job).items()
    linear = weights + sum(count * _weights(model, shape, experts) for shape, count in shapes)
    mixing = sum(count * _mixing_flops(model, shape, seq) for shape, count in shapes)
    passes = 2 if job.data.lora_rank else 3  # Frozen weights have no gradient.
    return job.batch.global_batch * seq * (2 * passes * linear + 3 * mixing)


def keys_seen(model: Model, shape: LayerShape, start: float, end: float) -> float:
    """By a query between these places in the sequence, on average."""

    def mean_below(limit: float) -> float:
        """Of min(place, limit)."""
        if not model.causal:
            return min(end, limit)
        turn = min(max(limit, start), end)
        return ((turn**2 - start**2) / 2 + limit * (end - turn)) / (end - start)

    if shape.compression:
        most = model.index_topk * shape.compression if shape.mixer is Mixer.SPARSE else end
        return mean_below(model.window) + mean_below(most) / shape.compression
    if shape.mixer is Mixer.CHUNKED and model.window < end:
        return model.window / (1 + model.causal)
    limits = {Mixer.WINDOW: model.window, Mixer.SPARSE: model.index_topk}
    return mean_below(limits.get(shape.mixer, end))


def head_widths(model: Model, shape: LayerShape) -> tuple[int, int]:
    """A key's and a value's, in attention's own products."""
    if not model.kv_rank:
        return shape.head_dim, shape.v_dim
    if shape.mixer is Mixer.SPARSE:  # The projections up are absorbed into queries and outputs.
        return model.kv_rank + model.rope_dim, model.kv_rank
    return shape.head_dim + model.rope_dim, shape.v_dim


def state_widths(model: Model, mixer: Mixer) -> tuple[int, int, int]:
    """Of a recurrent mixer: its projection in, what it convolves, and its output."""
    inner, keys = model.state_heads * model.state_head_dim, model.state_groups * model.state_size
    gates = model.state_heads * (2 if mixer is Mixer.LINEAR else 1)
    return 2 * inner + 2 * keys + gates, inner + 2 * keys, inner


def scan_flops(model: Model, mixer: Mixer) -> int:
    """Forward, for a token, as Megatron counts them."""
    state = model.state_heads * model.state_head_dim * model.state_size
    return state * (8 if mixer is Mixer.LINEAR else 7)


def indexer_weights(model: Model) -> int:
    queries = (model.q_rank or model.hidden) * model.index_heads * model.index_dim
    return queries + model.hidden * (model.index_dim + model.index_heads)


def _shapes(job: Job) -> Counter[LayerShape]:
    """Each layer of multi-token prediction is like the model's last."""
    listed = [job.shapes[layer] for chunk in job.chunks for layer in chunk]
    return Counter(listed + job.shapes[-1:] * job.model.mtp_layers)


def _join(model: Model) -> int:
    """An MTP layer's projection of its input and the next token's embedding."""
    return 2 * model.hidden**2


def _mixing_flops(model: Model, shape: LayerShape, seq: int) -> float:
    if not shape.mixer.is_attention:
        return scan_flops(model, shape.mixer) * shape.mixer.is_recurrent
    flops = 2 * keys_seen(model, shape, 0, seq) * shape.heads * sum(head_widths(model, shape))
    indexing = model.index_heads * model.index_dim * seq / (shape.compression or 1)
    return flops + indexing * (shape.mixer is Mixer.SPARSE)


def _weights(model: Model, shape: LayerShape, experts: float) -> float:
    """Of a layer's matrices, with that many of its routed experts."""
    hidden, matrices = model.hidden, 2 + model.gated_mlp
    mlp: float = matrices * hidden * shape.ffn * (shape.mlp is Mlp.DENSE)
    if shape.mlp is Mlp.MOE:
        routed = matrices * (model.expert_latent or hidden) * model.ffn * experts
        around = model.experts + matrices * model.shared_ffn + 2 * model.expert_latent
        mlp = routed + hidden * around
    if shape.mixer.is_recurrent:
        projected, convolved, inner = state_widths(model, shape.mixer)
        return mlp + hidden * (projected + inner) + CONVOLUTION_WIDTH * convolved
    return mlp + _attention_weights(model, shape) * shape.mixer.is_attention


def _attention_weights(model: Model, shape: LayerShape) -> int:
    hidden, heads = model.hidden, shape.heads
    queries = heads * (shape.head_dim + model.rope_dim * (model.kv_rank > 0))
    outputs, each_kv = heads * shape.v_dim, shape.head_dim + shape.v_dim
    keys = hidden * shape.kv_heads * each_kv
    if model.kv_rank:
        keys = model.kv_rank * (hidden + heads * each_kv) + hidden * model.rope_dim
    return (
        (model.q_rank * (hidden + queries) or hidden * queries)
        + keys * (1 + (shape.compression > 0))  # Compressed keys have projections of their own.
        + (model.out_rank * (outputs + model.out_groups * hidden) or outputs * hidden)
        + model.attention_gate * hidden * outputs
        + indexer_weights(model) * (shape.mixer is Mixer.SPARSE)
    )

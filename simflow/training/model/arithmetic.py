"""A model's parameters and FLOPs, however it is laid out."""

from simflow.training.job import Job
from simflow.training.names import Norm, Positions
from simflow.training.options import Model


def parameters(job: Job) -> int:
    """Without biases or the vocabulary's padding."""
    model = job.model
    norm = model.hidden * (2 if model.norm is Norm.LAYER else 1)
    layers = (_layer_weights(job, layer, model.experts) + 2 * norm for layer in _layers(job))
    rows = model.vocab * (1 + model.untied_embeddings)
    rows += job.batch.seq * (model.positions is Positions.LEARNED)
    return round(sum(layers)) + rows * model.hidden + norm


def model_flops(job: Job) -> float:
    """Of one step: with no recompute, and with half of attention under a causal mask."""
    model, seq = job.model, job.batch.seq
    widths = model.head_dim + (model.rope_dim + model.v_dim if model.kv_rank else model.head_dim)
    attention = 2 * seq * model.heads * widths * (0.5 if model.causal else 1)
    # A capacity under the mean load drops tokens.
    experts = model.topk * min(job.parallel.capacity_factor or 1, 1)
    layers = sum(2 * _layer_weights(job, layer, experts) + attention for layer in _layers(job))
    return 3 * job.batch.global_batch * seq * (layers + 2 * model.hidden * model.vocab)


def _layers(job: Job) -> list[int]:
    return [layer for chunk in job.chunks for layer in chunk]


def _layer_weights(job: Job, layer: int, experts: float) -> float:
    model = job.model
    width, router = float(model.dense_ffn), 0
    if job.is_moe(layer):
        width, router = experts * model.ffn + model.shared_ffn, model.hidden * model.experts
    return _attention_weights(model) + (2 + model.gated_mlp) * model.hidden * width + router


def _attention_weights(model: Model) -> int:
    hidden, heads = model.hidden, model.heads
    if not model.kv_rank:
        return 2 * hidden * (heads + model.kv_heads) * model.head_dim
    queries = heads * (model.head_dim + model.rope_dim)
    return (
        (model.q_rank * (hidden + queries) or hidden * queries)
        + model.kv_rank * (hidden + heads * (model.head_dim + model.v_dim))
        + hidden * (model.rope_dim + heads * model.v_dim)
    )

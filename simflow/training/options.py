"""Every option of a training job, by topic. A field's name is its flag and its keyword.

The command line is made from these tables, so they import nothing heavy. A field with no default
is required, or follows from the others in `job.py`.
"""

# ruff: noqa: RUF009 - `_option` makes a dataclass field.

from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any

from simflow.names import Name

MAX_LAYERS = 4096
_MOST_WIDTH = 1 << 24
_MOST_RANKS = 1 << 20


class Norm(Name):
    LAYER = "layer"
    RMS = "rms"


class Positions(Name):
    LEARNED = "learned"
    ROPE = "rope"
    ALIBI = "alibi"


class ContextAlgorithm(Name):
    RING = "ring"
    ULYSSES = "ulysses"
    HYBRID = "hybrid"
    ALLGATHER = "allgather"


class Dispatcher(Name):
    ALLTOALL = "alltoall"
    ALLGATHER = "allgather"
    ALLTOALL_SEQ = "alltoall-seq"
    DEEPEP = "deepep"


class PipelineSchedule(Name):
    GPIPE = "gpipe"
    ONE_F_ONE_B = "1f1b"
    INTERLEAVED = "interleaved"
    SEQ1F1B = "seq1f1b"
    ZB_1P = "zb-1p"
    ZB_2P = "zb-2p"

    @property
    def is_zero_bubble(self) -> bool:
        return self in (PipelineSchedule.ZB_1P, PipelineSchedule.ZB_2P)

    def most_stored(self, stages: int) -> int:
        """How many forward passes a stage may hold under a zero-bubble schedule."""
        return stages * (2 if self is PipelineSchedule.ZB_2P else 1)


class SplitStrategy(Name):
    AVERAGE = "average"
    UNIFORM_COMP = "uniform_comp"


class Sharding(Name):
    """Whose code reduces the gradients and shards the state."""

    MEGATRON = "megatron"
    DEEPSPEED = "deepspeed"
    FSDP = "fsdp"


class Recompute(Name):
    NONE = "none"
    SELECTIVE = "selective"
    FULL = "full"


class Attention(Name):
    FLASH = "flash"
    UNFUSED = "unfused"


class Precision(Name):
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"


class Stack(Name):
    """Plain PyTorch; Megatron's own kernels or a compiler; Transformer Engine."""

    EAGER = "eager"
    FUSED = "fused"
    TUNED = "tuned"


def _option(text: str, default: Any = MISSING, least: float = 1, most: float = _MOST_WIDTH) -> Any:
    return field(default=default, metadata={"help": text, "least": least, "most": most})


@dataclass(frozen=True, kw_only=True)
class Model:
    layers: int = _option("Transformer layers.", most=MAX_LAYERS)
    hidden: int = _option("Hidden size.")
    heads: int = _option("Attention heads.")
    kv_heads: int = _option("Key and value heads (--heads).")
    head_dim: int = _option("A head's width, without MLA's rotary part (hidden / heads).")
    ffn: int = _option("Width of one MLP matrix, or of an expert's (4 x hidden; 8/3 if gated).")
    gated_mlp: bool = _option("SwiGLU: three MLP matrices.", False)
    vocab: int = _option("Vocabulary, before padding.", 50257)
    vocab_multiple: int = _option("Pad the vocabulary to a multiple of this x TP.", 128)
    untied_embeddings: bool = _option("The output head has its own weights.", False)
    experts: int = _option("Routed experts in a layer; 0 is dense.", 0, 0, 1 << 16)
    topk: int = _option("Experts for each token (2).", most=1 << 16)
    shared_ffn: int = _option("Width of the shared experts together.", 0, 0)
    dense_layers: int = _option("First layers of an MoE model that are dense.", 0, 0, MAX_LAYERS)
    dense_ffn: int = _option("Their MLP width (--ffn).")
    kv_rank: int = _option("MLA's latent size for keys and values; 0 is no MLA.", 0, 0)
    q_rank: int = _option("MLA's latent size for queries; 0 is none.", 0, 0)
    rope_dim: int = _option("MLA's rotary part of a head.", 64, 0)
    v_dim: int = _option("MLA's value head (--head-dim).")
    norm: Norm = _option("The kind of norm (rms if gated).")
    qk_norm: bool = _option("Norms on queries and keys.", False)
    positions: Positions = _option("Position encoding (rope if gated, else learned).")
    dropout: bool = _option("Dropout (on only for an ungated model with unfused attention).")
    causal: bool = _option("A causal mask, which halves flash attention's work.", True)


@dataclass(frozen=True, kw_only=True)
class Batch:
    seq: int = _option("Tokens in a sequence.", most=1 << 26)
    micro_batch: int = _option("Sequences in a micro-batch.", 1, most=1 << 20)
    global_batch: int = _option("Sequences in a step (from --micro-batches).", most=1 << 30)
    micro_batches: int = _option("Micro-batches in a step, on each replica (--pp).", most=1 << 20)


@dataclass(frozen=True, kw_only=True)
class Parallel:
    tp: int = _option("Tensor-parallel ranks.", 1, most=_MOST_RANKS)
    pp: int = _option("Pipeline stages.", 1, most=_MOST_RANKS)
    cp: int = _option("Context-parallel ranks.", 1, most=_MOST_RANKS)
    ep: int = _option("Expert-parallel ranks, out of the others.", 1, most=_MOST_RANKS)
    dp: int = _option("Data-parallel replicas (from --gpus).", most=_MOST_RANKS)
    expert_tp: int = _option("Ranks that split one expert (--tp, or 1 for narrow experts).")
    pp_before_dp: bool = _option("Number ranks tp-cp-pp-dp, and not tp-cp-dp-pp.", False)
    sequence_parallel: bool = _option("Split norms and residuals over TP too.", False)
    tp_overlap: bool = _option("Pipeline TP's collectives with their GEMMs.", False)
    tp_pieces: int = _option("Pieces of --tp-overlap, as in CoC; 0 is one kernel.", 0, 0, 64)
    cp_algo: ContextAlgorithm = _option("How CP attends.", ContextAlgorithm.RING)
    ulysses: int = _option("Of the CP ranks, those that exchange heads in the hybrid.")
    cp_duplex: bool = _option("A ring step sends and receives at once.", True)
    dispatcher: Dispatcher = _option("How tokens reach experts (alltoall; deepep if tuned).")
    imbalance: float = _option("The busiest EP rank's tokens over the mean.", 1.0, most=1 << 16)
    capacity_factor: float = _option("Caps an expert's tokens; 0 is no cap.", 0.0, 0, 1 << 16)
    pad_to_capacity: bool = _option("Every expert gets its full capacity.", False)
    ep_pieces: int = _option("Pipeline the dispatch with the experts in pieces.", 1, most=64)
    overlap_permute: bool = _option("The dispatch overlaps the local shuffle of tokens.", False)
    mask_broadcast: bool = _option("Broadcast a seq x seq mask over TP.", False)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    schedule: PipelineSchedule = _option(
        "(1f1b; interleaved with --vpp; seq1f1b with --sp-splits)."
    )
    vpp: int = _option("Chunks on each stage (1).", most=MAX_LAYERS)
    layers_per_chunk: int = _option("Sets --vpp, as Megatron's flag does.", 0, 0, MAX_LAYERS)
    chunk_layers: tuple[int, ...] = _option(
        "Layers of each chunk, in the model's order (even).", ()
    )
    noop_layers: tuple[int, ...] = _option("Layers, from 0, that only hold a place.", ())
    sp_splits: int = _option("Slices of a sequence in Seq1F1B (4).", most=1024)
    split_strategy: SplitStrategy = _option("How Seq1F1B cuts a sequence.", SplitStrategy.AVERAGE)
    p2p_overlap: bool = _option("A stage computes while it sends (off in gpipe and plain 1F1B).")
    nanopipe: bool = _option("Defer some weight gradients to the end of the drain.", False)
    recompute_early: bool = _option("Recompute before the gradient arrives.", False)
    recompute_in_bubble: bool = _option("Recompute in idle time, to store fewer passes.", False)


@dataclass(frozen=True, kw_only=True)
class DataParallel:
    zero: int = _option("1 shards the optimizer, 2 gradients too, 3 weights too.", 0, 0, 3)
    sharding: Sharding = _option("Whose code does it (megatron; fsdp for --zero 2 and 3).")
    dp_overlap: bool = _option("Reduce gradients during the backward pass (on for --zero 2, 3).")
    param_overlap: bool = _option("Gather weights during the forward pass (--dp-overlap).")
    gradient_bytes: int = _option(
        "A gradient's size on the wire (4 in Megatron's bf16, else 2).", most=8
    )
    bucket: int = _option("Gradients in one collective (the library's own).", most=1 << 40)
    reuse_fp32_param: bool = _option("bf16 weights share the fp32 copy's memory.", False)

    @property
    def gathers_layers(self) -> bool:
        """Whether every pass fetches each layer's weights."""
        return self.zero > (2 if self.sharding is Sharding.DEEPSPEED else 1)


@dataclass(frozen=True, kw_only=True)
class Kernels:
    stack: Stack = _option(
        "Plain PyTorch, Megatron's kernels or a compiler, or Transformer Engine.", Stack.FUSED
    )
    precision: Precision = _option("", Precision.BF16)
    attention: Attention = _option("", Attention.FLASH)
    recompute: Recompute = _option("", Recompute.NONE)
    recompute_layers: int = _option("Full recompute of a chunk's first N only.", 0, 0, MAX_LAYERS)
    recompute_every: int = _option(
        "Layers between full recompute's checkpoints.", 1, most=MAX_LAYERS
    )
    recompute_activation: int = _option("A chunk's layers that redo the MLP's activation.", 0, 0)
    distribute_checkpoints: bool = _option("Split checkpoints over TP.", False)
    fused_norm: bool = _option("One kernel for a norm (on unless eager).")
    fused_activation: bool = _option("One kernel for the MLP's activation (on unless eager).")
    fused_rope: bool = _option("One kernel for rotary positions (on unless eager).")
    fused_loss: bool = _option("One kernel for the cross-entropy (on if tuned).")
    parallel_loss: bool = _option("Keep the logits split over TP (on unless eager).")
    fused_permute: bool = _option("One kernel to shuffle tokens to experts (on if tuned).")
    fused_ring_update: bool = _option("One kernel to merge a CP ring's steps (on unless eager).")
    grouped_gemm: bool = _option("One launch for all local experts (on unless eager).")
    one_hot_dispatch: bool = _option("Shuffle tokens by a GEMM, as DeepSpeed MoE does.", False)
    stored_bias: bool = _option("Attention reads a seq x seq bias for each head.", False)


TOPICS = (Model, Batch, Parallel, Pipeline, DataParallel, Kernels)
JOB_OPTIONS: dict[str, Field[Any]] = {each.name: each for topic in TOPICS for each in fields(topic)}

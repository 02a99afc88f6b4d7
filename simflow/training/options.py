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


class Mixer(Name):
    """The part of a layer that mixes tokens."""

    FULL = "full"
    WINDOW = "window"
    CHUNKED = "chunked"
    SPARSE = "sparse"
    """DeepSeek's: an indexer picks the keys that each query sees."""
    LINEAR = "linear"
    """Gated DeltaNet."""
    MAMBA = "mamba"
    """Mamba-2."""
    NONE = "none"

    @property
    def is_recurrent(self) -> bool:
        return self in (Mixer.LINEAR, Mixer.MAMBA)

    @property
    def is_attention(self) -> bool:
        return not self.is_recurrent and self is not Mixer.NONE


class Mlp(Name):
    DENSE = "dense"
    MOE = "moe"
    NONE = "none"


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
    HYBRIDEP = "hybridep"

    @property
    def is_fused(self) -> bool:
        """Whether it has kernels of its own, which send a token once to each NVLink domain."""
        return self in (Dispatcher.DEEPEP, Dispatcher.HYBRIDEP)


class PipelineSchedule(Name):
    GPIPE = "gpipe"
    ONE_F_ONE_B = "1f1b"
    INTERLEAVED = "interleaved"
    SEQ1F1B = "seq1f1b"
    ZB_1P = "zb-1p"
    ZB_2P = "zb-2p"
    DUALPIPE_V = "dualpipe-v"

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
    OPERATOR = "op"
    """torchtitan's selective kind, which keeps attention's output and every second product."""


class RecomputedModule(Name):
    """As in Megatron's `--recompute-modules`."""

    CORE_ATTN = "core_attn"
    LAYERNORM = "layernorm"
    MOE_ACT = "moe_act"
    MLA_UP_PROJ = "mla_up_proj"
    MLP = "mlp"
    SHARED_EXPERTS = "shared_experts"
    MOE = "moe"
    GDN_NORM_OUT = "gdn_norm_out"


class OffloadedModule(Name):
    """As in Megatron's `--offload-modules`. What moves is the module's input."""

    ATTN_NORM = "attn_norm"
    QKV_LINEAR = "qkv_linear"
    CORE_ATTN = "core_attn"
    ATTN_PROJ = "attn_proj"
    MLP_NORM = "mlp_norm"
    EXPERT_FC1 = "expert_fc1"
    MOE_ACT = "moe_act"


class GraphScope(Name):
    """As in Megatron's `--cuda-graph-modules`."""

    ATTN = "attn"
    MLP = "mlp"
    MOE = "moe"
    MOE_ROUTER = "moe_router"
    MOE_PREPROCESS = "moe_preprocess"
    MAMBA = "mamba"
    FULL_ITERATION = "full_iteration"


class Optimizer(Name):
    ADAM = "adam"
    MUON = "muon"


class LoraTarget(Name):
    Q = "q"
    K = "k"
    V = "v"
    OUT = "o"
    GATE = "gate"
    UP = "up"
    DOWN = "down"


class Attention(Name):
    FLASH = "flash"
    UNFUSED = "unfused"


class Precision(Name):
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"
    MXFP8 = "mxfp8"
    NVFP4 = "nvfp4"

    @property
    def is_quantized(self) -> bool:
        return self not in (Precision.BF16, Precision.FP16)


class Fp8Scaling(Name):
    """A tensor's scale from its history, from the tensor itself, or for each 128 values."""

    DELAYED = "delayed"
    TENSORWISE = "tensorwise"
    BLOCKWISE = "blockwise"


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
    q_rank: int = _option("The latent size for queries; 0 is none.", 0, 0)
    rope_dim: int = _option("MLA's rotary part of a head.", 64, 0)
    v_dim: int = _option("A value head's width (--head-dim).")
    norm: Norm = _option("The kind of norm (rms if gated).")
    qk_norm: bool = _option("Norms on queries and keys.", False)
    positions: Positions = _option("Position encoding (rope if gated, else learned).")
    dropout: bool = _option("Dropout (on only for an ungated model with unfused attention).")
    causal: bool = _option("A causal mask, which halves flash attention's work.", True)
    post_norms: bool = _option("Norms after the mixer and the MLP too, as in Gemma.", False)
    attention_gate: bool = _option("A gate on attention's output, as wide as it is.", False)
    out_rank: int = _option("The latent size of attention's output projection; 0 is none.", 0, 0)
    out_groups: int = _option("Groups of heads, each with such a latent.", 1)
    mixers: tuple[Mixer, ...] = _option(
        "Each layer's mixer, in a list that repeats, like linear*3,full (full; window if "
        "--window; sparse if --index-topk).",
        (),
    )
    mlps: tuple[Mlp, ...] = _option(
        "Each layer's MLP, in a list that repeats (moe if --experts, after --dense-layers).", ()
    )
    window: int = _option("Keys in a sliding window, or tokens in a chunk.", 0, 0, 1 << 26)
    layer_heads: tuple[int, ...] = _option("--heads by layer, in a list that repeats.", ())
    layer_kv_heads: tuple[int, ...] = _option("The same for --kv-heads.", ())
    layer_head_dim: tuple[int, ...] = _option("The same for --head-dim.", ())
    layer_ffn: tuple[int, ...] = _option("The same for the width of a dense MLP.", ())
    layer_compression: tuple[int, ...] = _option(
        "Tokens in a compressed key, which a query sees beside its window; 0 is none.", ()
    )
    index_topk: int = _option("Keys that sparse attention's indexer picks.", 0, 0, 1 << 26)
    index_heads: int = _option("The indexer's heads.", 64)
    index_dim: int = _option("Their width.", 128)
    state_heads: int = _option("Mamba's heads, or linear attention's value heads.", 0, 0)
    state_head_dim: int = _option("Their width.", 0, 0)
    state_groups: int = _option("Mamba's groups, or linear attention's key heads.", 0, 0)
    state_size: int = _option("Mamba's state size, or the width of those key heads.", 0, 0)
    expert_latent: int = _option("Tokens are narrowed to this for the experts; 0 is not.", 0, 0)
    expert_groups: int = _option("Groups of experts for group-limited routing.", 1, most=1 << 16)
    group_topk: int = _option("Groups that a token may use (all).", most=1 << 16)
    mtp_layers: int = _option("Layers of multi-token prediction.", 0, 0, 64)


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
    dispatch_sms: int = _option("SMs of a fused dispatcher (deepep 20, hybridep 32).", most=1024)
    fp8_dispatch: bool = _option("Send tokens to experts in fp8, as DeepSeek does.", False)
    paged_stash: bool = _option("Experts' buffers have fixed sizes, with no tokens dropped.", False)
    ep_overlap: bool = _option("Hide a pass's all-to-alls behind a pass of the other kind.", False)
    delay_wgrad: bool = _option("In such a pair, put weight gradients off to hide more.", False)
    shared_overlap: bool = _option("The shared experts run during the dispatch.", False)
    imbalance: float = _option("The busiest EP rank's tokens over the mean.", 1.0, most=1 << 16)
    capacity_factor: float = _option("Caps an expert's tokens; 0 is no cap.", 0.0, 0, 1 << 16)
    pad_to_capacity: bool = _option("Every expert gets its full capacity.", False)
    ep_pieces: int = _option("Pipeline the dispatch with the experts in pieces.", 1, most=64)
    overlap_permute: bool = _option("The dispatch overlaps the local shuffle of tokens.", False)
    mask_broadcast: bool = _option("Broadcast a seq x seq mask over TP.", False)

    @property
    def has_fixed_loads(self) -> bool:
        """Whether the host can launch the experts without learning how many tokens each gets."""
        return self.pad_to_capacity or self.paged_stash


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    schedule: PipelineSchedule = _option(
        "(1f1b; interleaved with --vpp; seq1f1b with --sp-splits)."
    )
    vpp: int = _option("Chunks on each stage (1).", most=MAX_LAYERS)
    layers_per_chunk: int = _option("Sets --vpp, as Megatron's flag does.", 0, 0, MAX_LAYERS)
    chunk_layers: tuple[int, ...] = _option(
        "Layers of each chunk, in the model's order (even).", (), most=MAX_LAYERS
    )
    mtp_before_head: bool = _option("MTP's layers are in the chunk before the last.", False)
    micro_batch_group: int = _option(
        "Micro-batches that an interleaved chunk takes in a row (--pp, or the least that works).",
        most=1 << 20,
    )
    noop_layers: tuple[int, ...] = _option(
        "Layers, from 0, that only hold a place.", (), most=MAX_LAYERS
    )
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
    dp_replicate: int = _option("HSDP: copies of the sharded state (1).", most=_MOST_RANKS)
    dp_shard: int = _option("HSDP: ranks that share one copy (DP x CP).", most=_MOST_RANKS)
    spread_optimizer: bool = _option("HSDP: shard the optimizer over the copies too.", False)
    defer_sync: bool = _option(
        "FSDP gathers and reduces once a step, not for each micro-batch (on with --pp)."
    )
    persistent_size: int = _option(
        "Under ZeRO-3, tensors of up to this many weights stay gathered.", 0, 0, 1 << 53
    )
    accumulation_bytes: int = _option("A gradient's size in memory (--gradient-bytes).", most=8)
    precision_aware: bool = _option("The optimizer keeps no fp32 copy of the gradients.", False)
    master_bytes: int = _option(
        "The optimizer's copy of a weight (4; 2 where --precision-aware keeps only the low bits).",
        least=0,
        most=8,
    )
    moment_bytes: int = _option("Adam's two moments together.", 8, 2, 16)
    quantized_weights: bool = _option("Keep and gather weights in fp8 or fp4, not bf16.", False)
    optimizer: Optimizer = _option("What updates the matrices.", Optimizer.ADAM)
    muon_steps: int = _option("Muon's Newton-Schulz iterations.", 5, most=64)
    lora_rank: int = _option("Train only LoRA adapters of this rank; 0 trains all.", 0, 0, 1 << 14)
    lora_targets: tuple[LoraTarget, ...] = _option("The matrices with adapters (all).", ())
    offload_optimizer: float = _option("The optimizer's share that is on the host.", 0.0, 0, 1)
    offload_overlap: bool = _option("Its copies overlap the host's update.", False)
    offload_weights: bool = _option("ZeRO-3's shards of the weights are on the host.", False)

    @property
    def gathers_layers(self) -> bool:
        """Whether every pass fetches each layer's weights."""
        return self.zero > (2 if self.sharding is Sharding.DEEPSPEED else 1) and not self.defer_sync


@dataclass(frozen=True, kw_only=True)
class Kernels:
    stack: Stack = _option(
        "Plain PyTorch, Megatron's kernels or a compiler, or Transformer Engine.", Stack.FUSED
    )
    precision: Precision = _option("", Precision.BF16)
    fp8_scaling: Fp8Scaling = _option("Under --precision fp8 (delayed if tuned, else tensorwise).")
    fp8_attention: bool = _option("Attention's own products are in fp8 too.", False)
    fp8_head: bool = _option("So is the output head.", False)
    bf16_first_layers: int = _option("First layers that stay in bf16.", 0, 0, MAX_LAYERS)
    bf16_last_layers: int = _option("Last layers that stay in bf16.", 0, 0, MAX_LAYERS)
    attention: Attention = _option("", Attention.FLASH)
    recompute: Recompute = _option("", Recompute.NONE)
    recompute_modules: tuple[RecomputedModule, ...] = _option(
        "What selective recompute redoes (core_attn).", ()
    )
    recompute_interval: int = _option("Full recompute of every Nth layer only.", 1, most=MAX_LAYERS)
    recompute_layers: int = _option("Full recompute of a chunk's first N only.", 0, 0, MAX_LAYERS)
    recompute_every: int = _option(
        "Layers between full recompute's checkpoints.", 1, most=MAX_LAYERS
    )
    recompute_activation: int = _option("A chunk's layers that redo the MLP's activation.", 0, 0)
    distribute_checkpoints: bool = _option("Split checkpoints over TP.", False)
    offload_layers: int = _option("Layers whose activations wait on the host.", 0, 0, MAX_LAYERS)
    offload_modules: tuple[OffloadedModule, ...] = _option("Those of every layer that do.", ())
    cuda_graphs: tuple[GraphScope, ...] = _option("What is launched as a CUDA graph.", ())
    fused_norm: bool = _option("One kernel for a norm (on unless eager).")
    fused_activation: bool = _option("One kernel for the MLP's activation (on unless eager).")
    fused_rope: bool = _option("One kernel for rotary positions (on unless eager).")
    fused_loss: bool = _option("One kernel for the cross-entropy (on if tuned).")
    parallel_loss: bool = _option("Keep the logits split over TP (on unless eager).")
    fused_permute: bool = _option("One kernel to shuffle tokens to experts (on if tuned).")
    fused_ring_update: bool = _option("One kernel to merge a CP ring's steps (on unless eager).")
    grouped_gemm: bool = _option("One launch for all local experts (on unless eager).")
    fused_router: bool = _option("One kernel to pick a token's experts (on if tuned).")
    fused_experts: bool = _option("The experts' GEMMs do their activation and casts.", False)
    one_hot_dispatch: bool = _option("Shuffle tokens by a GEMM, as DeepSpeed MoE does.", False)
    stored_bias: bool = _option("Attention reads a seq x seq bias for each head.", False)


TOPICS = (Model, Batch, Parallel, Pipeline, DataParallel, Kernels)
JOB_OPTIONS: dict[str, Field[Any]] = {each.name: each for topic in TOPICS for each in fields(topic)}

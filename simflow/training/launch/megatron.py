"""A job's options from the flags of Megatron, MindSpeed and their forks.

`read_megatron` states what the flags say, topic by topic: the model, parallelism, the pipeline,
kernels and recomputation. `assume_megatron` then adds Megatron's defaults.
"""

import re

from simflow.errors import InputError
from simflow.training.launch.catalogue import catalogue, find_model
from simflow.training.launch.flags import Draft
from simflow.training.options import (
    JOB_OPTIONS,
    MAX_LAYERS,
    Attention,
    ContextAlgorithm,
    Dispatcher,
    Norm,
    PipelineSchedule,
    Positions,
    Precision,
    Recompute,
    Sharding,
    SplitStrategy,
    Stack,
)
from simflow.units import counted

_NORMS = {"LayerNorm": Norm.LAYER, "RMSNorm": Norm.RMS}
_POSITIONS = {
    "learned_absolute": Positions.LEARNED,
    "alibi": Positions.ALIBI,
    **dict.fromkeys(("rope", "rotary", "yarn", "mrope", "none"), Positions.ROPE),
}
_VOCABULARIES = {"Llama2Tokenizer": 32000, "Llama3Tokenizer": 128256, "GPT2BPETokenizer": 50257}
_PATTERN_TERM = re.compile(r"\[([01](?:,[01])*)\](?:\*([0-9]{1,4}))?")

CP_TYPES = {
    "p2p": ContextAlgorithm.RING,
    "a2a": ContextAlgorithm.ULYSSES,
    "a2a+p2p": ContextAlgorithm.HYBRID,
    "all_gather": ContextAlgorithm.ALLGATHER,
}
DISPATCHERS = {
    "allgather": Dispatcher.ALLGATHER,
    "alltoall": Dispatcher.ALLTOALL,
    "alltoall_seq": Dispatcher.ALLTOALL_SEQ,
    "flex": Dispatcher.DEEPEP,
}
FSDP_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_MINDSPEED_CP = {
    "megatron_cp_algo": ContextAlgorithm.RING,
    "ulysses_cp_algo": ContextAlgorithm.ULYSSES,
    "hybrid_cp_algo": ContextAlgorithm.HYBRID,
    "kvallgather_cp_algo": ContextAlgorithm.ALLGATHER,
    "adaptive_cp_algo": ContextAlgorithm.RING,
    "hybrid_adaptive_cp_algo": ContextAlgorithm.HYBRID,
}
_MOST_PIECES = JOB_OPTIONS["ep_pieces"].metadata["most"]

_ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_PLACEHOLDERS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")
_REPEATED = re.compile(r"(?:\(([^()]*+)\)|([EtmL|]))\*([0-9]{1,4})")

_FLASH = ("use-flash-attn", "use-flash-attn-v1", "use-flash-attn-v2", "use-flash-attn-triton")
_BACKENDS = {
    **dict.fromkeys(("flash", "fused"), Attention.FLASH),
    **dict.fromkeys(("unfused", "local"), Attention.UNFUSED),
    "auto": None,
}
_STACKS = {"local": Stack.FUSED, "transformer_engine": Stack.TUNED}
_GRANULARITIES = {"selective": Recompute.SELECTIVE, "full": Recompute.FULL}
_UNFUSED_NOTE = (
    "No Megatron flag asks for flash attention or Transformer Engine, so attention is unfused. "
    "If yours uses them by default, give --attention flash or --stack tuned."
)


def read_megatron(draft: Draft, shape_has_defaults: bool) -> None:
    """State what the flags themselves say."""
    _read_model(draft, shape_has_defaults)
    draft.count("seq", "seq-length", "encoder-seq-length")
    draft.count("micro_batch", "micro-batch-size")
    draft.count("global_batch", "global-batch-size")
    _read_parallel(draft)
    _read_pipeline(draft)
    _read_kernels(draft)
    _read_recompute(draft)


def assume_megatron(draft: Draft) -> None:
    """State Megatron's defaults where they are not ours."""
    if not any(draft.value(name) for name in ("global_batch", "micro_batches")):
        draft.state(micro_batches=1)
    if draft.flags.on("use-mcore-models") and not draft.is_mindspeed:
        draft.assume(stack=Stack.TUNED)  # Megatron-Core's layers default to Transformer Engine.
    # Context parallelism exists only in the fused attention kernels.
    is_fused = draft.value("stack") == Stack.TUNED or draft.value("cp", 1) > 1
    if not is_fused and draft.value("attention") is None:
        draft.request.warnings.append(_UNFUSED_NOTE)
    draft.assume(
        attention=Attention.FLASH if is_fused else Attention.UNFUSED,
        # These forks predate the broadcast: each rank builds its own mask.
        mask_broadcast=draft.flags.find("pipe-sp-splits", "enable-zero-bubble", "deepspeed")
        is None,
        fused_loss=False,
    )
    is_megatrons = draft.value("sharding", Sharding.MEGATRON) == Sharding.MEGATRON
    if draft.value("precision") == Precision.FP8 and draft.flags.on("bf16") and is_megatrons:
        draft.assume(gradient_bytes=4)  # fp8 changes only the GEMMs of a bf16 job.
    if draft.value("experts"):
        draft.assume(
            dispatcher=Dispatcher.ALLGATHER,
            expert_tp=draft.value("tp", 1),
            fused_permute=False,
            grouped_gemm=False,
        )
    if draft.is_mindspeed:
        draft.assume(cp_algo=ContextAlgorithm.ULYSSES, cp_duplex=False)
        draft.assume(fused_rope=False, fused_ring_update=False)
        is_gated = draft.value("gated_mlp", False)
        if is_gated:
            draft.assume(fused_activation=False)
        if draft.value("norm", Norm.RMS if is_gated else Norm.LAYER) == Norm.RMS:
            draft.assume(fused_norm=False)


def _read_model(draft: Draft, has_defaults: bool) -> None:
    """Without `has_defaults`, a named model keeps whatever the flags do not mention."""
    flags = draft.flags
    draft.count("layers", "num-layers", "encoder-num-layers")
    draft.count("hidden", "hidden-size")
    draft.count("heads", "num-attention-heads")
    draft.count("head_dim", "kv-channels")
    draft.count("vocab", "padded-vocab-size", "vocab-size")
    draft.count("vocab_multiple", "make-vocab-size-divisible-by")
    draft.count("kv_heads", "num-key-value-heads")
    if flags.on("group-query-attention"):
        draft.count("kv_heads", "num-query-groups")
        draft.assume(kv_heads=1)
    draft.switch("gated_mlp", "swiglu", "geglu")
    draft.switch("untied_embeddings", "untie-embeddings-and-output-weights")
    draft.switch("qk_norm", "qk-layernorm")
    draft.state(
        norm=flags.choice("normalization", _NORMS, "norm"),
        positions=flags.choice("position-embedding-type", _POSITIONS, "positions"),
    )
    draft.switch("positions", "use-rotary-position-embeddings", to=Positions.ROPE)
    draft.switch("positions", "use-alibi-position-embeddings", to=Positions.ALIBI)
    masks = {"causal": True, "general": False, "full": False}
    for name in ("cp-attention-mask-type", "attention-mask-type"):
        draft.state(causal=flags.choice(name, masks, "causal"))
    rates = [flags.number(f"{part}-dropout", option="dropout") for part in ("attention", "hidden")]
    if has_defaults or rates != [None, None]:
        draft.state(dropout=rates != [0, 0])
    _read_mlp(draft)
    if flags.on("multi-latent-attention", "multi-head-latent-attention"):
        _read_latent_attention(draft)
    if has_defaults:
        draft.assume(norm=Norm.LAYER, positions=Positions.LEARNED)
        _assume_vocabulary(draft)


def _read_mlp(draft: Draft) -> None:
    flags = draft.flags
    draft.count("experts", "num-experts")
    if draft.request.options.get("experts") == 1:  # Megatron-DeepSpeed's way to say dense.
        draft.state(experts=0)
    if not draft.value("experts"):
        draft.count("ffn", "ffn-hidden-size")
        return
    draft.count("topk", "moe-router-topk", "topk")
    if "experts" not in draft.model_shape and draft.value("experts") != 1:
        draft.assume(topk=2)
    draft.count("dense_layers", "first-k-dense-replace")
    _read_layer_pattern(draft)
    draft.count("ffn", "moe-ffn-hidden-size", "moe-intermediate-size")
    if "ffn" in draft.request.options or "dense_ffn" in draft.model_shape:
        draft.count("dense_ffn", "ffn-hidden-size")
    else:
        draft.count("ffn", "ffn-hidden-size")
    draft.count("shared_ffn", "moe-shared-expert-intermediate-size")
    if (shared := flags.count("n-shared-experts", least=0)) and draft.value("ffn"):
        draft.assume(shared_ffn=shared * draft.value("ffn"))


def _read_layer_pattern(draft: Draft) -> None:
    """`--moe-layer-freq` is N for every Nth layer, or a Python list like `[0]*3+[1]*58`."""
    flag = draft.flags.find("moe-layer-freq")
    if flag is None or draft.flags.text("moe-layer-freq", option="dense_layers") in (None, "-1"):
        return
    text = re.sub(r"[\s'\"]", "", "".join(flag.values))
    if re.fullmatch(r"[1-9][0-9]{0,3}", text):
        layers = min(draft.value("layers", 0), MAX_LAYERS)
        pattern = "".join("0" if layer % int(text) else "1" for layer in range(layers))
    else:
        grouped = re.fullmatch(r"\((.*)\)(?:\*([0-9]{1,4}))?", text)
        inner, repeats = (grouped[1], int(grouped[2] or 1)) if grouped else (text, 1)
        pattern = ""
        for term in inner.split("+"):
            found = _PATTERN_TERM.fullmatch(term.strip("()"))
            if found is None or len(pattern) > MAX_LAYERS or len(term) > 2 * MAX_LAYERS + 8:
                raise flag.error("Give a number, or a list like [0]*3+[1]*58")
            pattern += found[1].replace(",", "") * int(found[2] or 1)
        pattern = pattern[: MAX_LAYERS + 1] * repeats
    if "0" in pattern or "dense_layers" not in draft.request.options:
        draft.state(dense_layers=pattern.count("0"))
    if "10" in pattern:
        draft.request.not_modelled.append(f"{flag.shown} (its dense layers are put first)")


def _read_latent_attention(draft: Draft) -> None:
    draft.request.options.pop("head_dim", None)
    draft.count("kv_rank", "kv-lora-rank")
    draft.count("q_rank", "q-lora-rank")
    draft.count("head_dim", "qk-nope-head-dim", "qk-head-dim")
    draft.count("rope_dim", "qk-rope-head-dim", "qk-pos-emb-head-dim")
    draft.count("v_dim", "v-head-dim")
    if "kv_rank" not in draft.model_shape:
        draft.assume(kv_rank=32, head_dim=128, v_dim=128)


def _assume_vocabulary(draft: Draft) -> None:
    """Megatron takes it from the tokenizer's files, so only their names can tell."""
    if draft.value("vocab") is not None:
        return
    kind = draft.flags.find("tokenizer-type")
    source = draft.flags.find("tokenizer-model", "tokenizer-name-or-path")
    folders = "".join(source.values[:1]).split("/") if source else []
    model = next(filter(None, map(find_model, reversed(folders[-4:]))), None)
    if model is not None:
        draft.state(vocab=catalogue()[model]["vocab"])
    elif kind is not None and "".join(kind.values[:1]) in _VOCABULARIES:
        draft.state(vocab=_VOCABULARIES[kind.values[0]])
    elif kind is not None or source is not None:
        draft.request.warnings.append(
            "The vocabulary is in the tokenizer's files, so GPT-2's is assumed. Give --vocab."
        )


def _read_parallel(draft: Draft) -> None:
    draft.count("tp", "tensor-model-parallel-size")
    draft.count("pp", "pipeline-model-parallel-size")
    draft.switch("sequence_parallel", "sequence-parallel")
    draft.switch("pp_before_dp", "use-tp-pp-dp-mapping")
    draft.switch("mask_broadcast", "no-create-attention-mask-in-dataloader", to=False)
    _read_tp_overlap(draft)
    _read_context(draft)
    _read_experts(draft)
    _read_sharding(draft)


def _read_tp_overlap(draft: Draft) -> None:
    flags = draft.flags
    if flags.on("tp-comm-overlap", "use-ascend-mc2", "use-mc2"):
        draft.state(tp_overlap=True, tp_pieces=0)
    elif flags.on("use-ascend-coc"):
        is_fused = flags.on("coc-fused-kernel")
        pieces = 0 if is_fused else flags.count("coc-parallel-num", option="tp_pieces")
        draft.state(tp_overlap=True, tp_pieces=1 if pieces is None else pieces)


def _read_context(draft: Draft) -> None:
    flags = draft.flags
    draft.count("cp", "context-parallel-size")
    draft.state(cp_algo=flags.choice("cp-comm-type", CP_TYPES, "cp_algo"))
    draft.state(cp_algo=flags.choice("context-parallel-algo", _MINDSPEED_CP, "cp_algo"))
    if "adaptive" in (flags.text("context-parallel-algo", option="cp_algo") or ""):
        draft.skip("context-parallel-algo", with_value=True)
    if (ranks := flags.count("ds-sequence-parallel-size", option="cp") or 1) > 1:
        draft.state(cp=ranks, cp_algo=ContextAlgorithm.ULYSSES)
    draft.count("ulysses", "ulysses-degree-in-cp")
    if sizes := flags.counts("hierarchical-context-parallel-sizes"):
        draft.state(ulysses=sizes[0])
    draft.switch("cp_duplex", "use-cp-send-recv-overlap")


def _read_experts(draft: Draft) -> None:
    flags = draft.flags
    draft.count("ep", "expert-model-parallel-size", "moe-expert-parallel-size")
    draft.count("expert_tp", "expert-tensor-parallel-size")
    draft.state(
        dispatcher=flags.choice("moe-token-dispatcher-type", DISPATCHERS, "dispatcher"),
        capacity_factor=flags.number("moe-expert-capacity-factor", option="capacity_factor"),
    )
    draft.switch("dispatcher", "moe-enable-deepep", to=Dispatcher.DEEPEP)
    draft.switch("pad_to_capacity", "moe-pad-expert-input-to-capacity")
    draft.switch("overlap_permute", "moe-permutation-async-comm")
    if flags.on("moe-tp-extend-ep") and draft.value("experts"):
        ep = draft.request.options.get("ep", 1) * draft.value("tp", 1)
        draft.state(ep=ep, expert_tp=1, dispatcher=Dispatcher.ALLTOALL)
    if flags.choice("moe-model-type", {"megatron_moe": False, "deepspeed_moe": True}):
        _read_deepspeed_experts(draft)


def _read_deepspeed_experts(draft: Draft) -> None:
    flags = draft.flags
    factor = flags.number("moe-train-capacity-factor", option="capacity_factor") or 1.0
    # Without dropping, the capacity is the busiest expert's load, which `imbalance` gives.
    if flags.on("moe-no-drop"):
        factor = float(draft.value("imbalance", 1.0))
    draft.state(
        dispatcher=Dispatcher.ALLTOALL,
        capacity_factor=factor,
        pad_to_capacity=True,
        one_hot_dispatch=not flags.on("enable-token-rearrange-opt"),
    )
    pieces = flags.count("ampipe-degree", option="ep_pieces", least=0) or 1
    if pieces > 1:
        draft.switch("tp_overlap", "ampipe-tp-sp-comm-overlap")
    if flags.on("use-pipe-experts"):
        local_experts = draft.value("experts", 1) // max(draft.value("ep", 1), 1)
        slices = flags.count("pipe-experts-multi-data", option="ep_pieces") or 1
        pieces = max(pieces, local_experts * slices)
    draft.state(ep_pieces=min(pieces, _MOST_PIECES))


def _read_sharding(draft: Draft) -> None:
    flags = draft.flags
    draft.switch("zero", "use-distributed-optimizer", to=1)
    if flags.on("use-torch-fsdp2"):
        draft.state(zero=3, sharding=Sharding.FSDP)
    elif flags.on("use-custom-fsdp", "use-megatron-fsdp"):
        stage = flags.choice("data-parallel-sharding-strategy", FSDP_STAGES, "zero")
        draft.state(zero=3 if stage is None else stage, sharding=Sharding.FSDP)
    elif flags.on("overlap-grad-reduce"):
        draft.state(dp_overlap=True, param_overlap=False)
    draft.switch("param_overlap", "overlap-param-gather")
    draft.switch("gradient_bytes", "accumulate-allreduce-grads-in-fp32", to=4)
    draft.switch("gradient_bytes", "grad-reduce-in-bf16", to=2)
    draft.switch("reuse_fp32_param", "reuse-fp32-param")
    draft.count("bucket", "ddp-bucket-size")


def _read_pipeline(draft: Draft) -> None:
    flags = draft.flags
    draft.count("layers_per_chunk", "num-layers-per-virtual-pipeline-stage")
    draft.count(
        "vpp", "num-virtual-stages-per-pipeline-rank", "virtual-pipeline-model-parallel-size"
    )
    draft.state(noop_layers=flags.counts("noop-layers") or None)
    chunks = _listed_chunks(draft) or _chunks_with_short_ends(draft)
    # A list made for the script's pipeline says nothing about another that the user asks for.
    if chunks and len(chunks) % (pp := max(draft.value("pp", 1), 1)) == 0:
        if draft.given.get("vpp", len(chunks) // pp) == len(chunks) // pp:
            draft.request.options.pop("layers_per_chunk", None)
            draft.state(chunk_layers=chunks, vpp=len(chunks) // pp)
    elif chunks and "pp" not in draft.given:
        flag = flags.find("pipeline-model-parallel-layout", "num-layer-list")
        assert flag is not None
        raise flag.error(f"List a multiple of {pp} stages, not {len(chunks)}")
    if draft.value("vpp", 1) > 1 or draft.value("layers_per_chunk"):
        draft.switch("p2p_overlap", "no-overlap-p2p-communication", to=False)
        draft.switch("p2p_overlap", "optimize-vpp-send-recv-comm")
    draft.switch("nanopipe", "use-nanopipe")
    draft.switch("recompute_early", "recompute-in-advance")
    draft.switch("recompute_in_bubble", "recompute-in-bubble")
    _read_schedule(draft)


def _read_schedule(draft: Draft) -> None:
    flags = draft.flags
    splits = flags.count("pipe-sp-splits", option="sp_splits") or 1
    if splits > 1:
        draft.state(schedule=PipelineSchedule.SEQ1F1B, sp_splits=splits)
    strategies = {strategy.value: strategy for strategy in SplitStrategy}
    draft.state(split_strategy=flags.choice("pipe-sp-strategy", strategies, "split_strategy"))
    if not flags.on("enable-zero-bubble", "zero-bubble-v-schedule"):
        return
    name = "zero-bubble-max-pending-backward"
    pending = 0
    if flags.text(name, option="schedule") == "auto":
        draft.skip(name, with_value=True)
    else:
        pending = flags.count(name, option="schedule") or 0
    is_double = pending >= 2 * draft.value("pp", 1)
    draft.state(schedule=PipelineSchedule.ZB_2P if is_double else PipelineSchedule.ZB_1P)
    if flags.on("zero-bubble-v-schedule"):
        draft.skip("zero-bubble-v-schedule")
        for option in ("vpp", "layers_per_chunk", "p2p_overlap"):
            draft.request.options.pop(option, None)


def _listed_chunks(draft: Draft) -> tuple[int, ...]:
    """A layout like `Et*3|(tt|)*29,L`: E is the embedding, t a layer, L the loss and | a cut."""
    flag = draft.flags.find("pipeline-model-parallel-layout")
    if flag is None:
        return draft.flags.counts("num-layer-list")
    text = "".join(draft.flags.words("pipeline-model-parallel-layout")).replace("\\", "")
    while len(text) <= 4 * MAX_LAYERS and (found := _REPEATED.search(text)):
        text = (
            text[: found.start()]
            + (found[1] or found[2] or "") * int(found[3])
            + text[found.end() :]
        )
    if len(text) > 4 * MAX_LAYERS or not re.fullmatch(r"[EtmL|]+", text):
        raise flag.error(f"Write it like 'Et*3|(tt|)*2,tL', with at most {MAX_LAYERS} layers")
    return tuple(stage.count("t") for stage in text.split("|"))


def _chunks_with_short_ends(draft: Draft) -> tuple[int, ...]:
    flags, layers, pp = draft.flags, draft.value("layers"), draft.value("pp", 1)
    first, last = (flags.count(name, option="chunk_layers", least=0) for name in _ENDS)
    embedding, loss = (int(flags.on(name)) for name in _PLACEHOLDERS)
    if not layers or not 1 < pp <= MAX_LAYERS or (first, last, embedding + loss) == (None, None, 0):
        return ()
    ends = [count for count in (first, last) if count is not None]
    rest, others = layers + embedding + loss - sum(ends), pp - len(ends)
    stages = [rest // others if others else 0] * pp
    stages[0] = stages[0] if first is None else first
    stages[-1] = stages[-1] if last is None else last
    each = draft.request.options.get("layers_per_chunk")
    vpp = draft.value("vpp") or (max(stages) // each if each else 1)
    if (
        rest < 0
        or sum(stages) != layers + embedding + loss
        or not 0 < vpp * pp <= MAX_LAYERS
        or any(count % vpp for count in stages)
        or (each and "vpp" not in draft.given and max(stages) % each)
    ):
        if {"pp", "vpp", "layers", "chunk_layers"} & draft.given.keys():
            draft.request.warnings.append("The script's split of the layers no longer fits.")
            return ()
        flag = flags.find(*_ENDS, *_PLACEHOLDERS)
        assert flag is not None
        room = f"{counted(others, 'stage')} of {counted(vpp or 1, 'chunk')} each"
        cause = f"{flag.shown} leaves {counted(rest, 'layer')} for {room}"
        raise InputError(cause, "Make the layers divide evenly", flag.path, flag.line)
    chunks = [count // vpp for count in stages] * vpp
    chunks[0] -= embedding
    chunks[-1] -= loss
    return tuple(chunks)


def _read_kernels(draft: Draft) -> None:
    flags = draft.flags
    draft.switch("precision", "fp16", to=Precision.FP16)
    draft.switch("precision", "bf16", to=Precision.BF16)
    draft.state(stack=flags.choice("transformer-impl", _STACKS, "stack"))
    if flags.on("fp8-format", "fp8-hybrid", "fp8-e4m3"):
        draft.state(precision=Precision.FP8, stack=Stack.TUNED)
    draft.switch("attention", *_FLASH, "use-fusion-attn-v2", to=Attention.FLASH)
    draft.state(attention=flags.choice("attention-backend", _BACKENDS, "attention"))
    draft.switch("fused_norm", "use-fused-rmsnorm")
    is_gated = draft.value("gated_mlp", False)
    unfused_activation = "no-bias-swiglu-fusion" if is_gated else "no-bias-gelu-fusion"
    draft.switch("fused_activation", unfused_activation, to=False)
    draft.switch("fused_activation", "use-fused-swiglu")
    draft.switch("fused_rope", "no-rope-fusion", to=False)
    draft.switch("fused_rope", "use-fused-rotary-pos-emb")
    draft.switch("fused_loss", "cross-entropy-loss-fusion")
    draft.switch("fused_permute", "moe-permute-fusion", "use-fused-moe-token-permute-and-unpermute")
    draft.switch("fused_ring_update", "use-fused-ring-attention-update")
    draft.switch("grouped_gemm", "moe-grouped-gemm")
    draft.switch("stored_bias", "square-alibi-mask")
    if (kind := flags.count("alibi-fusion-attn-type", option="stored_bias", least=0)) is not None:
        draft.state(stored_bias=kind == 0)  # The other kinds build the bias in the kernel.


def _read_recompute(draft: Draft) -> None:
    flags = draft.flags
    draft.state(recompute=flags.choice("recompute-granularity", _GRANULARITIES, "recompute"))
    draft.switch("recompute", "checkpoint-activations", to=Recompute.FULL)
    draft.switch("recompute", "recompute-activations", to=Recompute.SELECTIVE)
    if flags.on("recompute-activation-function"):
        name = "recompute-activation-function-num-layers"
        layers = flags.count(name, option="recompute_activation", least=0)
        draft.state(recompute_activation=MAX_LAYERS if layers is None else layers)
    stated = draft.request.options.get("recompute")
    if stated is Recompute.SELECTIVE and (modules := set(flags.words("recompute-modules"))):
        draft.state(recompute=stated if "core_attn" in modules else Recompute.NONE)
        draft.state(recompute_activation=MAX_LAYERS if "moe_act" in modules else None)
        if modules - {"core_attn", "moe_act"}:
            draft.skip("recompute-modules", with_value=True)
    if stated is not Recompute.FULL:
        return
    is_block = flags.choice("recompute-method", {"uniform": False, "block": True})
    option = "recompute_layers" if is_block else "recompute_every"
    draft.count(option, "recompute-num-layers", "checkpoint-num-layers")
    if draft.request.options.get("recompute_layers") == 0:
        draft.state(recompute=Recompute.NONE)
    draft.switch("distribute_checkpoints", "distribute-saved-activations")

"""What a family's code works out from its keys. A family names its function in `special`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from simflow.training.launch.hf_config.family import BY_OPTIONS, Config
from simflow.training.launch.hf_config.layers import layer_count, mixers_of
from simflow.training.options import Mixer, Mlp, Norm, Positions

Derived = dict[str, Any]


def _baichuan(config: Config) -> Derived:
    """The 13B models use ALiBi, and their files have no count of positions."""
    return {} if config.get("max_position_embeddings") else {"positions": Positions.ALIBI}


def _bamba(config: Config) -> Derived:
    full = set(config.counts("attn_layer_indices"))
    kinds = ["attention" if n in full else "mamba" for n in range(layer_count(config))]
    return {"layer_types": kinds} | _mamba_width(config)


def _chatglm(config: Config) -> Derived:
    groups = config.need("multi_query_group_num") if config.switch("multi_query_attention") else 0
    return {"kv_heads": groups, "norm": Norm.RMS if config.switch("rmsnorm") else Norm.LAYER}


def _cohere2_moe(config: Config) -> Derived:
    if config.count("dense_layers") and not config.get("layer_types"):
        raise config.missing("layer_types")  # The dense layers have a pattern of their own.
    return {"norm": Norm.RMS} if config.get("rms_norm_eps") else {}


def _deepseek_v4(config: Config) -> Derived:
    sparse, heavy = config.need("sparse_rate"), config.need("heavy_rate")
    rates = {"compressed_sparse_attention": sparse, "heavily_compressed_attention": heavy}
    rates |= {"4": sparse, "128": heavy}
    kinds = config.listed("layer_types")[: layer_count(config)]
    return {"layer_compression": [rates.get(str(kind), 0) for kind in kinds]}


def _gemma4(config: Config) -> Derived:
    derived: Derived = {}
    if config.is_stated("per_layer_config"):
        derived |= {"full_head_dim": 0, "full_kv_heads": 0}
    elif not config.switch("attention_k_eq_v"):
        derived["full_kv_heads"] = 0
    if not config.switch("enable_moe_block"):
        return derived | {"experts": 0}
    return derived | {"shared_ffn": config.need("ffn")}  # The dense MLP stays beside the experts.


def _granite_hybrid(config: Config) -> Derived:
    dense = {} if config.count("experts") else {"ffn": config.need("shared_ffn")}
    return dense | _mamba_width(config)


def _inkling(config: Config) -> Derived:
    if rows := config.count("unpadded_vocab_size"):  # The head's.
        unused = abs(config.need("vocab") - rows)
        config.uncounted["unpadded_vocab_size"] = unused * config.need("hidden")
    if not config.get("dense_intermediate_size"):
        return {}
    return {"ffn": config.need("dense_intermediate_size"), "expert_ffn": config.need("ffn")}


def _kda(config: Config) -> Derived:
    """Kimi Delta Attention is Gated DeltaNet with a gate for each channel."""
    layers = layer_count(config)
    if not config.get("layer_types") and (linear := config.counts("linear_attn_config.kda_layers")):
        kinds = ["linear_attention" if n + 1 in linear else "attention" for n in range(layers)]
        config.derived["layer_types"] = kinds
    # Its gates have about one such matrix more, or less if they are of low rank.
    matrix = config.need("hidden") * config.need("state_heads") * config.need("state_head_dim")
    config.uncounted["state_heads"] = mixers_of(config, layers).count(Mixer.LINEAR) * matrix
    return {}


def _laguna(config: Config) -> Derived:
    """A gate for each head is too small to count."""
    return {"attention_gate": config.get("gating") not in (True, "per-head")}


def _lfm2(config: Config) -> Derived:
    is_listed = not config.get("layer_types") and config.get("full_attn_idxs") is not None
    if is_listed and len(config.listed("full_attn_idxs")) < layer_count(config):
        raise config.refusal("full_attn_idxs", "the convolutions in the other layers")
    if not config.switch("block_auto_adjust_ff_dim"):
        return {}
    width = 2 * config.need("ffn") // 3
    if factor := config.number("block_ffn_dim_multiplier"):
        width = _rounded_up(int(factor * width), config.need("block_multiple_of"))
    return {"ffn": width}


def _longcat(config: Config) -> Derived:
    """A layer is two blocks of attention and a dense MLP, with experts beside the second."""
    experts, topk = config.need("experts"), config.need("topk")
    if idle := config.count("zero_expert_num"):
        topk = max(round(topk * experts / (experts + idle)), 1)
        config.notes.append(f"With even routing, {topk} of a token's experts compute (--topk).")
    layers = layer_count(config)
    mlps = [Mlp.DENSE, Mlp.MOE] * layers
    return {"layers": 2 * layers, "mlps": mlps, "shared_ffn": config.need("ffn"), "topk": topk}


def _mamba_width(config: Config) -> Derived:
    inner = config.need("mamba_expand") * config.need("hidden")
    return {"state_head_dim": inner // config.need("state_heads")}


def _mimo(config: Config) -> Derived:
    return {"window_kv_heads": config.count("window_kv_heads") or 2 * config.need("kv_heads")}


def _minimax(config: Config) -> Derived:
    """Lightning attention has the projections of Gated DeltaNet, with as many key heads."""
    heads = config.need("heads")
    width = config.count("head_dim") or config.need("hidden") // heads
    return {
        "state_heads": heads,
        "state_groups": heads,
        "state_head_dim": width,
        "state_size": width,
    }


def _minimax_m3(config: Config) -> Derived:
    if Mixer.SPARSE not in mixers_of(config, layer_count(config)):
        return {}
    return {"index_topk": config.need("index_blocks") * config.need("index_block_size")}


def _modernbert(config: Config) -> Derived:
    return {"window": config.need("local_attention") // 2}


def _mpt(config: Config) -> Derived:
    derived: Derived = {"gated_mlp": config.get("ffn_config.ffn_type") == "mptglu"}
    if config.get("attn_config.attn_type") == "multiquery_attention":
        derived["kv_heads"] = 1
    if "rms" in str(config.get("norm_type")):
        derived["norm"] = Norm.RMS
    if not config.switch("alibi"):
        has_rope = config.switch("attn_config.rope")
        derived["positions"] = Positions.ROPE if has_rope else Positions.LEARNED
    return derived


def _multi_query(config: Config) -> Derived:
    if config.switch("new_decoder_architecture") or config.get("n_head_kv"):
        return {}
    return {"kv_heads": int(config.switch("multi_query"))}


def _nemotron_nas(config: Config) -> Derived:
    """Each block has its own attention and MLP, or lacks them."""
    heads, hidden = config.need("heads"), config.need("hidden")
    blocks = config.listed("block_configs")
    if len(blocks) != layer_count(config):
        raise config.error("block_configs", "Give one block for each layer")
    kv_heads, widths = [], []
    for values in blocks:
        block = replace(config.section, values={"block_configs": values}).section("block_configs")
        attention, mlp = block.section("attention"), block.section("ffn")
        for part in (attention, mlp):
            for key in ("replace_with_linear", "window_length", "sparsify", "mamba", "moe"):
                if part.get(key):
                    raise part.error(key, f"simflow cannot model such a block. {BY_OPTIONS}")
        group = 0 if attention.switch("no_op") else Config(attention, {}).need("n_heads_in_group")
        kv_heads.append(group and max(heads // group, 1))
        if not (factor := mlp.number("ffn_mult") or 0) and not mlp.switch("no_op"):
            raise mlp.error("ffn_mult", "Give the MLP's width over the hidden size")
        widths.append(0 if mlp.switch("no_op") else _rounded_up(int(2 * factor * hidden / 3), 256))
    return {
        "layer_types": ["attention" if each else "no_op" for each in kv_heads],
        "mlps": [Mlp.DENSE if each else Mlp.NONE for each in widths],
        "kv_heads": max(kv_heads),
        "layer_kv_heads": kv_heads,
        "ffn": max(widths),
        "layer_ffn": widths,
    }


def _qwen4(config: Config) -> Derived:
    width = config.need("hc_count") * config.need("hidden")
    config.uncounted["hc_lowrank"] = 4 * layer_count(config) * width * config.need("hc_lowrank")
    return {}


def _rounded_up(width: int, multiple: int) -> int:
    return -(-width // multiple) * multiple


SPECIAL: dict[str, Callable[[Config], Derived]] = {
    each.__name__[1:]: each
    for each in (
        *(_baichuan, _bamba, _chatglm, _cohere2_moe, _deepseek_v4, _gemma4, _granite_hybrid),
        *(_inkling, _kda, _laguna, _lfm2, _longcat, _mimo, _minimax, _minimax_m3),
        *(_modernbert, _mpt, _multi_query, _nemotron_nas, _qwen4),
    )
}

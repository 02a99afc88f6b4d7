"""A model's options from a Hugging Face config.json."""

from typing import Any

from simflow.errors import InputError, quoted
from simflow.training.launch.json_file import Section
from simflow.training.launch.request import Request
from simflow.training.options import Norm, Positions

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_NESTED = ("text_config", "llm_config", "language_config")
_DROPOUT = ("attn_pdrop", "resid_pdrop", "hidden_dropout", "attention_dropout", "dropout")
# What a family's code fixes and its file does not say. All have LayerNorm and a two-matrix MLP.
_UNGATED = {
    "gpt2": Positions.LEARNED,
    "gpt_bigcode": Positions.LEARNED,
    "opt": Positions.LEARNED,
    "gpt_neox": Positions.ROPE,
    "gptj": Positions.ROPE,
    "phi": Positions.ROPE,
    "starcoder2": Positions.ROPE,
    "falcon": Positions.ROPE,
    "refinedweb": Positions.ROPE,
    "refinedwebmodel": Positions.ROPE,
    "bloom": Positions.ALIBI,
    "mpt": Positions.ALIBI,
}
_GATED = ("llama", "mistral", "mixtral", "qwen", "deepseek", "kimi", "gemma", "phi3", "internlm")
_TIED = ("gpt2", "gpt_big", "opt", "starcoder", "falcon", "refinedweb", "bloom", "mpt", "gemma")
_NOT_MODELLED = (
    "attention_chunk_size",
    "attn_logit_softcapping",
    "index_topk",
    "linear_num_value_heads",
    "mamba_d_state",
    "num_nextn_predict_layers",
    "parallel_attn",
    "quantization_config",
    "use_parallel_residual",
)


def config_options(top: Section) -> Request:
    config = next((top.section(key) for key in _NESTED if top.get(key)), top)
    family = str(config.get("model_type") or top.get("model_type") or "").strip().lower()
    if config.get("is_encoder_decoder"):
        raise config.error("is_encoder_decoder", "Give a decoder-only model")
    request = Request()
    options = _dimensions(config, family)
    options |= _block(config, family, options["hidden"])
    tied = [each.switch("tie_word_embeddings") for each in (config, top)]
    options["untied_embeddings"] = not next(
        (each for each in tied if each is not None), family.startswith(_TIED)
    )
    options |= _experts(config, options, request.not_modelled) | _latent_attention(config)
    request.options = {name: value for name, value in options.items() if value is not None}
    request.not_modelled += [key for key in _NOT_MODELLED if config.get(key)]
    request.not_modelled += [key for key in ("vision_config", "audio_config") if top.get(key)]
    if config.get("sliding_window") and config.switch("use_sliding_window") is not False:
        request.not_modelled.append("sliding_window")
    if family not in _UNGATED and not family.startswith(_GATED):
        like = "Llama" if options["gated_mlp"] else "GPT"
        request.warnings.append(f"Model type {quoted(family)} is not known; it is read as {like}.")
    return request


def _dimensions(config: Section, family: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, keys in (("layers", _LAYERS), ("hidden", _HIDDEN), ("heads", _HEADS)):
        options[name] = config.count(*keys)
        if options[name] is None:
            fix = "Give a model's whole config.json, or --layers, --hidden and --heads"
            raise InputError(f"it has no `{keys[0]}`", fix, config.path)
    attention = config.section("attn_config")
    kv_heads = config.count(
        "num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"
    ) or attention.count("kv_n_heads")
    multi_query = config.switch("multi_query")
    if multi_query is None:
        multi_query = family in ("falcon", "gpt_bigcode")
    if attention.get("attn_type") == "multiquery_attention" or (
        multi_query and not config.switch("new_decoder_architecture")
    ):
        kv_heads = 1
    head_dim = config.count("head_dim", "kv_channels") or (256 if "gemma" in family else None)
    # Values that follow from the others are left out, so that they follow an override too.
    if kv_heads != options["heads"]:
        options["kv_heads"] = kv_heads
    if head_dim and head_dim * options["heads"] != options["hidden"]:
        options["head_dim"] = head_dim
    return options | {"vocab": config.count("vocab_size", "padded_vocab_size")}


def _block(config: Section, family: str, hidden: int) -> dict[str, Any]:
    activation = str(config.get("hidden_act")).lower()
    gated = family.startswith(_GATED) or (
        family not in _UNGATED
        and (activation in ("silu", "swiglu") or "rms_norm_eps" in config.values)
    )
    ffn = config.count("intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim")
    if ffn and family == "qwen":
        ffn //= 2  # Qwen 1 counts the gate and the up projection together.
    if ratio := config.number("expansion_ratio"):
        ffn = int(ratio * hidden)
    positions = _UNGATED.get(family, Positions.ROPE if gated else Positions.LEARNED)
    if config.switch("alibi"):
        positions = Positions.ALIBI
    elif (attention := config.section("attn_config")).switch("alibi") is False:
        positions = Positions.ROPE if attention.switch("rope") else Positions.LEARNED
    rates = [rate for key in _DROPOUT if (rate := config.number(key)) is not None]
    return {
        "ffn": ffn,
        "gated_mlp": gated,
        "norm": Norm.RMS if gated else Norm.LAYER,
        "positions": positions,
        "qk_norm": family.startswith(("qwen3", "gemma3")) or config.switch("use_qk_norm") or None,
        "dropout": any(rates) if rates else None,
    }


def _experts(config: Section, shape: dict[str, Any], not_modelled: list[str]) -> dict[str, Any]:
    experts = config.count("num_local_experts", "n_routed_experts", "num_experts", least=0)
    if not experts or experts == 1:
        return {}
    ffn = config.count("moe_intermediate_size") or shape["ffn"]
    shared_ffn = config.count("shared_expert_intermediate_size", least=0) or (
        (config.count("n_shared_experts", "num_shared_experts", least=0) or 0) * (ffn or 0)
    )
    dense_layers = config.count("first_k_dense_replace", least=0)
    listed = config.get("mlp_only_layers")
    if isinstance(listed, list) and listed:
        dense_layers = len(listed)
        if listed != list(range(dense_layers)):
            not_modelled.append("mlp_only_layers")
    steps = ("decoder_sparse_step", "moe_layer_freq", "interleave_moe_layer_step")
    not_modelled += [key for key in steps if config.get(key) not in (None, 1)]
    return {
        "experts": experts,
        "topk": config.count("num_experts_per_tok", "experts_per_token"),
        "ffn": ffn,
        "shared_ffn": shared_ffn or None,
        "dense_layers": dense_layers or None,
        "dense_ffn": shape["ffn"] if dense_layers else None,
    }


def _latent_attention(config: Section) -> dict[str, Any]:
    kv_rank = config.count("kv_lora_rank", least=0)
    if not kv_rank:
        return {}
    return {
        "kv_rank": kv_rank,
        "q_rank": config.count("q_lora_rank", least=0),
        "head_dim": config.count("qk_nope_head_dim") or 128,
        "rope_dim": config.count("qk_rope_head_dim", least=0),
        "v_dim": config.count("v_head_dim"),
    }

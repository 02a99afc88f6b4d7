"""The model's shape from Megatron's flags."""

import re

from simflow.training.launch.draft import Draft
from simflow.training.models import catalogue, find_model
from simflow.training.names import Norm, Positions
from simflow.training.options import MAX_LAYERS

_NORMS = {"LayerNorm": Norm.LAYER, "RMSNorm": Norm.RMS}
_POSITIONS = {
    "learned_absolute": Positions.LEARNED,
    "alibi": Positions.ALIBI,
    **dict.fromkeys(("rope", "rotary", "yarn", "mrope", "none"), Positions.ROPE),
}
_VOCABULARIES = {"Llama2Tokenizer": 32000, "Llama3Tokenizer": 128256, "GPT2BPETokenizer": 50257}
_PATTERN_TERM = re.compile(r"\[([01](?:,[01])*)\](?:\*([0-9]{1,4}))?")


def read_model(draft: Draft, has_defaults: bool) -> None:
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

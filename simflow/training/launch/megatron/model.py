"""The model that Megatron's flags describe."""

import ast
import re
from collections.abc import Sequence
from typing import TypeVar

from simflow.errors import InputError
from simflow.training.job import usual_ffn
from simflow.training.launch.catalogue import find_model, model_request
from simflow.training.launch.flags import Draft
from simflow.training.launch.megatron.defaults import is_fragment
from simflow.training.options import MAX_LAYERS, Mixer, Mlp, Norm, Positions

T = TypeVar("T")

_COUNTS = {
    "layers": "num-layers encoder-num-layers",
    "hidden": "hidden-size",
    "heads": "num-attention-heads",
    "head_dim": "kv-channels",
    "kv_heads": "num-key-value-heads",
    "vocab": "padded-vocab-size pad-vocab-size-to vocab-size",
    "vocab_multiple": "make-vocab-size-divisible-by",
    "mtp_layers": "mtp-num-layers num-nextn-predict-layers",
}
_SWITCHES = {
    "gated_mlp": "swiglu geglu quick-geglu gelu-tanh glu-activation",
    "untied_embeddings": "untie-embeddings-and-output-weights",
    "qk_norm": "qk-layernorm qk-l2-norm",
    "post_norms": "post-norm",
    "attention_gate": "attention-output-gate",
}
# The sizes of each kind of mixer: an option's flags, and Megatron's default.
LATENT_SIZES = {
    "kv_rank": ("kv-lora-rank", 32),
    "q_rank": ("q-lora-rank", None),
    "head_dim": ("qk-head-dim qk-nope-head-dim", 128),
    "rope_dim": ("qk-pos-emb-head-dim qk-rope-head-dim", None),
    "v_dim": ("v-head-dim", 128),
}
MIXER_SIZES: dict[Mixer, dict[str, tuple[str, int | None]]] = {
    Mixer.LINEAR: {
        "state_heads": ("linear-num-value-heads", 32),
        "state_head_dim": ("linear-value-head-dim", 128),
        "state_groups": ("linear-num-key-heads", 16),
        "state_size": ("linear-key-head-dim", 128),
    },
    Mixer.MAMBA: {
        "state_heads": ("mamba-num-heads", None),
        "state_head_dim": ("mamba-head-dim", 64),
        "state_groups": ("mamba-num-groups", 8),
        "state_size": ("mamba-state-dim", 128),
    },
    Mixer.SPARSE: {
        "index_topk": ("dsa-indexer-topk", None),
        "index_heads": ("dsa-indexer-n-heads", None),
        "index_dim": ("dsa-indexer-head-dim", None),
    },
}
HYBRID_LAYERS = {
    "M": (Mixer.MAMBA, Mlp.NONE),
    "G": (Mixer.LINEAR, Mlp.NONE),
    "*": (Mixer.FULL, Mlp.NONE),
    "+": (Mixer.FULL, Mlp.NONE),
    "D": (Mixer.SPARSE, Mlp.NONE),
    "-": (Mixer.NONE, Mlp.DENSE),
    "E": (Mixer.NONE, Mlp.MOE),
}
HYBRID_PATTERN = ("hybrid-layer-pattern", "hybrid-override-pattern")
_HYBRID_RATIOS = {"*": "hybrid-attention-ratio", "-": "hybrid-mlp-ratio"}
_VARIANTS = {"gdn": Mixer.LINEAR, "gated_delta_net": Mixer.LINEAR, "dsa": Mixer.SPARSE}
_NORMS = {"LayerNorm": Norm.LAYER, "RMSNorm": Norm.RMS}
_POSITIONS = {
    "learned_absolute": Positions.LEARNED,
    "alibi": Positions.ALIBI,
    **dict.fromkeys(("rope", "rotary", "yarn", "mrope", "none"), Positions.ROPE),
}
_VOCABULARIES = {
    "TikTokenizer": 131072,
    "Llama2Tokenizer": 32000,
    "Llama3Tokenizer": 128256,
    "GPT2BPETokenizer": 50257,
}
# In a model's name, such as Yi-6B-200K, the thousands are a context length.
_TOKENIZER_NAME = re.compile(r"(?!.*[0-9]b\b).*(?:tokeni[sz]er|vocab|bpe|\.model$)")
_THOUSANDS = re.compile(r"\b([1-9][0-9]{1,2})k\b")


def read_model(draft: Draft, has_defaults: bool) -> None:
    """Without `has_defaults`, a named model keeps whatever the flags do not mention."""
    flags = draft.flags
    draft.read(_COUNTS, _SWITCHES)
    draft.switch("vocab_multiple", "no-pad-vocab-size", "disable-pad-vocab-size", to=1)
    if flags.on("group-query-attention"):
        draft.count("kv_heads", "num-query-groups")
        draft.assume(kv_heads=1)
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
        draft.state(dropout=any(rates) if is_fragment(draft) else rates != [0, 0])
    _read_mlp(draft)
    pattern = _read_hybrid_pattern(draft)
    if flags.on("multi-latent-attention", "multi-head-latent-attention") or {*pattern} & {*"+D"}:
        draft.request.options.pop("head_dim", None)
        _read_sizes(draft, LATENT_SIZES, is_new="kv_rank" not in draft.model_shape)
    _read_mixers(draft, is_hybrid=bool(pattern))
    if has_defaults:
        draft.assume(norm=Norm.LAYER, positions=Positions.LEARNED)
        if draft.value("gated_mlp") and not flags.on("swiglu") and draft.value("hidden"):
            draft.assume(ffn=4 * draft.value("hidden"))  # Only SwiGLU's default is narrower.
        _assume_vocabulary(draft)


def _read_sizes(draft: Draft, sizes: dict[str, tuple[str, int | None]], is_new: bool) -> None:
    for option, (names, default) in sizes.items():
        draft.count(option, *names.split())
        if is_new and default:
            draft.assume(**{option: default})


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
    _read_dense_layers(draft)
    draft.count("ffn", "moe-ffn-hidden-size", "moe-intermediate-size")
    if "ffn" in draft.request.options or "dense_ffn" in draft.model_shape:
        draft.count("dense_ffn", "ffn-hidden-size")
        if not draft.model_shape and not is_fragment(draft) and (hidden := draft.value("hidden")):
            draft.assume(dense_ffn=usual_ffn(hidden, flags.on("swiglu")))
    else:
        draft.count("ffn", "ffn-hidden-size")
    draft.count("shared_ffn", "moe-shared-expert-intermediate-size")
    if (shared := flags.count("n-shared-experts", least=0)) and draft.value("ffn"):
        draft.assume(shared_ffn=shared * draft.value("ffn"))
    draft.count("expert_latent", "moe-latent-size")
    names = ("moe-router-group-topk", "topk-group", "moe-router-topk-limited-devices")
    if kept := flags.count(*names, option="group_topk", least=0):
        # Before groups had a flag, each EP rank's experts were one.
        groups = flags.count("moe-router-num-groups", "n-group", option="expert_groups")
        groups = groups or draft.model_shape.get("expert_groups")
        groups = groups or flags.count("expert-model-parallel-size", option="ep") or 1
        draft.state(expert_groups=groups, group_topk=min(kept, groups))


def _read_dense_layers(draft: Draft) -> None:
    flags = draft.flags
    if flags.text("first-k-dense-replace", option="dense_layers") != "-1":  # MindSpeed's "unset".
        draft.count("dense_layers", "first-k-dense-replace")
    if flags.text("moe-layer-freq", option="dense_layers") in (None, "-1"):
        return
    is_moe = _pattern(draft, "moe-layer-freq", once=1, is_first=True)
    first = is_moe.index(1) if 1 in is_moe else len(is_moe)
    if all(is_moe[first:]):
        draft.state(mlps=() if "mlps" in draft.model_shape else None)
    else:
        first = 0
        draft.state(mlps=period_of([Mlp.MOE if each else Mlp.DENSE for each in is_moe]))
    if first or "dense_layers" not in draft.request.options:
        draft.state(dense_layers=first)


def _read_hybrid_pattern(draft: Draft) -> str:
    """Each letter is a layer of one part. `|` cuts the pipeline, and `/` starts a depth of MTP."""
    flags = draft.flags
    flag, text = flags.find(*HYBRID_PATTERN), flags.text(*HYBRID_PATTERN, option="mixers")
    if flag is None:
        flag, text = flags.find(*_HYBRID_RATIOS.values()), _pattern_of_ratios(draft)
    if flag is None or text is None:
        if _has_hybrid_spec(draft) and draft.value("mixers") is None:
            fix = "Say which layers are Mamba's, with --hybrid-layer-pattern"
            raise flags.by_name["spec"].error(fix)
        return ""
    layers, *depths = text.replace("|", "").split("/")
    letters = set(layers)
    if not 0 < len(layers) <= MAX_LAYERS or letters - HYBRID_LAYERS.keys():
        raise flag.error(f"Use up to {MAX_LAYERS} of the layers {' '.join(HYBRID_LAYERS)}")
    if letters >= {*"MG"} or ("*" in letters and letters & {*"+D"}):
        raise flag.error("simflow cannot mix M with G, or * with + or D")
    if "E" in letters and not draft.value("experts"):
        raise flag.error("Give --num-experts for its E layers")
    mixers, mlps = zip(*map(HYBRID_LAYERS.__getitem__, layers), strict=True)
    draft.state(layers=len(layers), mixers=period_of(mixers), mlps=period_of(mlps))
    draft.state(mtp_layers=len(depths) or None)
    if set(depths) - {layers[-1]}:
        draft.request.not_modelled.append(f"{flag.shown} (MTP's layers are like the last one)")
    return layers


def _has_hybrid_spec(draft: Draft) -> bool:
    spec = draft.flags.find("spec")
    return bool(spec and re.search("mamba|hybrid", " ".join(spec.values)))


def _pattern_of_ratios(draft: Draft) -> str | None:
    """Megatron spreads attention evenly among Mamba's layers, and then MLPs among the rest."""
    flags = draft.flags
    shares = {x: flags.number(name, option="mixers") or 0 for x, name in _HYBRID_RATIOS.items()}
    # A log of any model lists both, as 0.
    if not (any(shares.values()) or _has_hybrid_spec(draft)) or not draft.value("layers"):
        return None
    if sum(shares.values()) > 1 and (flag := flags.find(*_HYBRID_RATIOS.values())):
        raise flag.error("The shares of attention and MLPs may add up to 1 at most")
    layers = ["M"] * min(draft.value("layers"), MAX_LAYERS + 1)
    for letter, share in shares.items():
        if count := round(share * len(layers)):
            free = [at for at, each in enumerate(layers) if each == "M"]
            wait = gap = (len(free) - count) / (count + (letter == "*"))
            for at in free:
                layers[at], wait = (letter, wait + gap) if wait < 0.5 else ("M", wait - 1)
    return "".join(layers)


def _read_mixers(draft: Draft, is_hybrid: bool) -> None:
    flags = draft.flags
    _read_window(draft)
    names = ("experimental-attention-variant", "linear-attention-type")
    variant = None
    if (flag := flags.find(*names)) and flags.on(*names):
        variant = _VARIANTS.get(flags.text(*names) or "")
        if variant is None:
            raise flag.error(f"simflow can simulate only {', '.join(_VARIANTS)}")
        if variant is Mixer.LINEAR and not is_hybrid and "linear-attention-freq" in flags:
            _alternate(draft, "linear-attention-freq", variant)
        elif variant is Mixer.LINEAR and variant not in draft.value("mixers", ()):
            raise flag.error("Say which layers are linear, with --linear-attention-freq")
    for mixer, sizes in MIXER_SIZES.items():
        if mixer is variant or mixer in draft.value("mixers", ()):
            _read_sizes(draft, sizes, is_new=not sizes.keys() & draft.model_shape.keys())
            if mixer is Mixer.MAMBA and draft.value("state_heads") is None:
                inner = 2 * draft.value("hidden", 0)
                draft.assume(state_heads=inner // max(draft.value("state_head_dim"), 1))
            if mixer is Mixer.SPARSE and not draft.value("index_topk"):
                raise InputError("sparse attention has no --dsa-indexer-topk", "Give it")


def _read_window(draft: Draft) -> None:
    flags = draft.flags
    draft.count("window", "sliding-window", "interleave-sliding-window")
    if "interleave-sliding-window" in flags:
        draft.state(mixers=(Mixer.WINDOW, Mixer.FULL))
    if sides := flags.words("window-size"):
        if not (left := re.fullmatch(r"\(?(-1|[0-9]{1,8})", sides[0])):
            raise flags.by_name["window-size"].error("Give the keys on each side, like 128,0")
        draft.state(window=max(int(left[1]), 0))
    if not draft.value("window"):
        return
    if stated := draft.request.options.get("mixers", ()):
        if "window-attn-skip-freq" in flags:
            raise flags.by_name["window-attn-skip-freq"].error("It cannot go with a layer pattern")
        if Mixer.WINDOW not in stated:
            draft.state(mixers=tuple(Mixer.WINDOW if m is Mixer.FULL else m for m in stated))
    elif "window-attn-skip-freq" in flags:
        _alternate(draft, "window-attn-skip-freq", Mixer.WINDOW)


def _alternate(draft: Draft, name: str, mixer: Mixer) -> None:
    """Layers of `mixer` where the flag's pattern has a 1, among those that there were."""
    usual = Mixer.WINDOW if mixer is Mixer.LINEAR and draft.value("window") else Mixer.FULL
    others = draft.request.options.get("mixers", (usual,))
    chosen = _pattern(draft, name, once=0, is_first=False)
    mixers = [mixer if each else others[at % len(others)] for at, each in enumerate(chosen)]
    draft.state(mixers=period_of(mixers))


def _pattern(draft: Draft, name: str, once: int, is_first: bool) -> list[int]:
    """A 0 or 1 for each layer, from a Python list like `[0]*3+[1]*58`, or from a number N.

    Of each N layers, the first or the last is `once`.
    """
    flag = draft.flags.by_name[name]
    draft.flags.text(name)
    text = re.sub(r"[\s'\"]", "", "".join(flag.values))
    try:
        listed = _evaluated(ast.parse(text, mode="eval").body)
        if isinstance(listed, int):
            rest = [1 - once] * (listed - 1)
            cycle = [once, *rest] if is_first else [*rest, once]
            layers = min(draft.value("layers") or len(cycle), MAX_LAYERS)
            listed = (cycle * layers)[:layers] if listed else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        listed = []
    if not listed or not set(listed) <= {0, 1}:
        raise flag.error("Give a number, or a list like [0]*3+[1]*58")
    return listed


def _evaluated(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(int(number)) if number <= MAX_LAYERS:
            return number
        case ast.List(items):
            numbers = [each for each in map(_evaluated, items) if isinstance(each, int)]
            if len(numbers) == len(items) <= MAX_LAYERS:
                return numbers
        case ast.BinOp(left, operator, right):
            match _evaluated(left), operator, _evaluated(right):
                case list(start), ast.Add(), list(end) if len(start) + len(end) <= MAX_LAYERS:
                    return start + end
                case (list(part), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(part)):
                    if len(part) * times <= MAX_LAYERS:
                        return part * times
    raise ValueError


def period_of(layers: Sequence[T]) -> tuple[T, ...]:
    """The shortest list that gives these when it repeats."""
    size = next(n for n in range(1, len(layers) + 1) if layers[n:] == layers[:-n])
    return tuple(layers[:size])


def _assume_vocabulary(draft: Draft) -> None:
    """Megatron takes it from the tokenizer's files, so only their names can tell."""
    if draft.value("vocab") is not None:
        return
    kind = draft.flags.find("tokenizer-type")
    source = draft.flags.find("tokenizer-model", "tokenizer-name-or-path")
    folders = "".join(source.values[:1]).rstrip("/").split("/") if source else [""]
    model = next(filter(None, map(find_model, reversed(folders[-4:]))), None)
    name = folders[-1][-200:].lower().replace("_", "-")
    if model is not None:
        draft.state(vocab=model_request(model).options["vocab"])
    elif kind is not None and "".join(kind.values[:1]) in _VOCABULARIES:
        draft.state(vocab=_VOCABULARIES[kind.values[0]])
    elif _TOKENIZER_NAME.match(name) and len(sizes := _THOUSANDS.findall(name)) == 1:
        draft.assume(vocab=int(sizes[0]) * 1000)
        draft.request.warnings.append(
            f"The vocabulary is taken to be {sizes[0]},000, from the tokenizer's name (--vocab)."
        )
    elif kind is not None or source is not None:
        draft.request.warnings.append(
            "The vocabulary is in the tokenizer's files, so GPT-2's is assumed. Give --vocab."
        )

"""From a config.json's values to a model's options."""

from typing import Any

from simflow.errors import located
from simflow.training.job import checked_options, job_of
from simflow.training.launch.hf_config.family import Config, table, text_config
from simflow.training.launch.hf_config.layers import (
    layer_count,
    layer_widths,
    mixers_of,
    mlps_of,
    shortest,
)
from simflow.training.launch.hf_config.special import SPECIAL
from simflow.training.launch.json_file import Section
from simflow.training.launch.request import Request
from simflow.training.options import Mixer, Mlp, Norm, Positions

Options = dict[str, Any]

_MOST_UNCOUNTED = 0.015
_MAIN = ("layers", "hidden", "heads", "ffn", "vocab")
_STATE = ("state_heads", "state_head_dim", "state_groups", "state_size")


def config_options(config: Section) -> Request:
    """The shape in a parsed config.json. One that the options cannot hold is refused."""
    text = text_config(config)
    _refuse_other_models(text)
    if special := text.family.get("special"):
        text.derived |= SPECIAL[special](text)
    layers = layer_count(text)
    mixers = mixers_of(text, layers)
    options = {"layers": layers} | _block(text) | _attention(text, mixers) | _mlp(text, layers)
    usual = {"heads": options["heads"], "ffn": options.get("dense_ffn") or options["ffn"] or 0}
    usual["kv_heads"] = options.get("kv_heads") or options["heads"]
    usual["head_dim"] = options.get("head_dim") or options["hidden"] // options["heads"]
    options |= layer_widths(text, mixers, usual)
    with located(config.path):
        options = checked_options(options)
    _refuse_uncounted(text, options)
    return Request(options, not_modelled=_not_modelled(text, config), warnings=_notes(text))


def _refuse_other_models(config: Config) -> None:
    for name, feature in table("keys")["refused"].items():
        if config.get(name):
            raise config.refusal(name, feature)
    if config.get("bidirectional") in (True, "all"):
        raise config.refusal("bidirectional", "an encoder")
    if config.count("embedding_size") not in (0, config.need("hidden")):
        raise config.refusal("embedding_size", "an embedding that is narrower than the layers")
    if config.count("output_vocab_size") not in (0, config.need("vocab")):
        raise config.refusal("output_vocab_size", "a head with its own vocabulary")


def _refuse_uncounted(config: Config, options: Options) -> None:
    if not config.uncounted:
        return
    from simflow.training.model.counts import parameters

    with located(config.section.path):
        total = parameters(job_of(options | {"seq": 2}, 1)[0])
    for name, weights in config.uncounted.items():
        if weights > _MOST_UNCOUNTED * total:
            raise config.refusal(name, f"the {weights / total:.0%} of the weights that this sets")


def _block(config: Config) -> Options:
    traits = config.family | config.derived
    rates = {config.section.number(key) for key in config.spellings("dropout")} - {None}
    positions = traits.get("positions", Positions.ROPE)
    is_encoder = traits.get("encoder") and not config.switch("is_decoder")
    if is_encoder:
        config.notes.append(
            "This is an encoder (`is_decoder` is not true), so it has no causal mask. Its head is "
            "taken to run on every token."
        )
    return {
        "causal": False if is_encoder else None,
        "hidden": config.need("hidden"),
        "vocab": config.need("vocab"),
        "untied_embeddings": not config.switch("tied"),
        "gated_mlp": traits.get("gated_mlp", True),
        "norm": traits.get("norm", Norm.RMS),
        "post_norms": config.switch("post_norms") or None,
        "positions": Positions.ALIBI if config.switch("alibi") else positions,
        "dropout": any(rates) if rates else None,
    }


def _attention(config: Config, mixers: list[Mixer]) -> Options:
    heads, kv_heads, head_dim = (
        config.need("heads"),
        config.count("kv_heads"),
        config.count("head_dim"),
    )
    hidden = config.need("hidden")
    if not head_dim and hidden % heads and not config.count("kv_rank"):
        config.notes.append(
            f"{heads} heads do not divide {hidden}, so their width is rounded down."
        )
    head_dim = head_dim or hidden // heads
    compression = config.derived.get("layer_compression", ())
    has_window = Mixer.WINDOW in mixers or Mixer.CHUNKED in mixers or any(compression)
    usual = Mixer.SPARSE if Mixer.SPARSE in mixers else Mixer.WINDOW if has_window else Mixer.FULL
    options: Options = {
        "heads": heads,
        # Values that follow from the others are left out, so that they follow an override too.
        "kv_heads": kv_heads if kv_heads not in (0, heads) else None,
        "head_dim": head_dim if head_dim * heads != hidden else None,
        "v_dim": config.count("v_dim") or None,
        "q_rank": config.count("q_rank") or None,
        "qk_norm": config.switch("qk_norm") or None,
        "attention_gate": config.switch("attention_gate") or None,
        "mixers": shortest(mixers) if set(mixers) != {usual} else None,
    }
    needed = ["window"] * has_window
    if Mixer.SPARSE in mixers:
        needed += ["index_topk", "index_heads", "index_dim"]
    if any(mixer.is_recurrent for mixer in mixers):
        needed += _STATE
    if config.count("out_rank"):
        needed += ["out_rank", "out_groups"]
    if config.count("kv_rank"):
        needed += ["kv_rank", "v_dim"]
        options |= {"kv_heads": None, "head_dim": config.need("nope_dim")}
        options["rope_dim"] = config.count("rope_dim")
    if any(compression):
        options["layer_compression"] = shortest(compression)
    return options | {name: config.need(name) for name in needed}


def _mlp(config: Config, layers: int) -> Options:
    experts = config.count("experts")
    # Dense models' files may say that they have one expert.
    mlps = mlps_of(config, layers, experts > ("experts" not in config.family))
    dense_ffn = _dense_ffn(config) if Mlp.DENSE in mlps else None
    if Mlp.MOE not in mlps:
        return {"ffn": dense_ffn, "mlps": shortest(mlps) if Mlp.NONE in mlps else None}
    ffn = config.count("expert_ffn") or _dense_ffn(config)
    first = mlps.index(Mlp.MOE)
    is_plain = mlps == [Mlp.DENSE] * first + [Mlp.MOE] * (layers - first)
    options = {
        "experts": config.need("experts"),
        "topk": config.need("topk"),
        "ffn": ffn,
        "shared_ffn": config.count("shared_ffn") or config.count("shared_experts") * ffn or None,
        "expert_latent": config.count("expert_latent") or None,
        "dense_ffn": dense_ffn,
        "dense_layers": (first or None) if is_plain else None,
        "mlps": None if is_plain else shortest(mlps),
    }
    groups, allowed = config.count("expert_groups"), config.count("group_topk")
    if 0 < allowed < groups and config.get("topk_method") != "greedy":
        options |= {"expert_groups": groups, "group_topk": allowed}
    return options


def _dense_ffn(config: Config) -> int:
    if not config.get("ffn") and (ratio := config.number("ffn_ratio")):
        return int(ratio * config.need("hidden"))
    # Some families count the gate and the up projection together.
    return config.need("ffn") // (2 if config.family.get("fused_ffn") else 1)


def _not_modelled(config: Config, top: Section) -> list[str]:
    keys = table("keys")
    found = [config.key(name) for name in keys["not_modelled"] if config.get(name)]
    found += [key for key in keys["of_whole_model"] if top.get(key) or config.section.get(key)]
    if "shared" in config.listed("indexer_types"):
        found.append("indexer_types")
    return [*config.family.get("not_modelled", ()), *config.not_modelled, *found]


def _notes(config: Config) -> list[str]:
    notes = list(config.notes)
    absent = [name for name in _MAIN if name in config.family and not config.is_stated(name)]
    if absent:
        keys = ", ".join(f"`{config.key(name)}`" for name in absent)
        notes.append(f"The file leaves out {keys}, so {config.family['name']}'s defaults are used.")
    if depth := config.count("mtp_layers"):
        notes.append(
            f"`{config.key('mtp_layers')}` does not switch multi-token prediction on. Give "
            f"--mtp-layers {depth} if it is trained."
        )
    return notes

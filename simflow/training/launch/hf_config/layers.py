"""What differs from layer to layer in a config.json."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from simflow.errors import InputError, quoted
from simflow.training.launch.hf_config.family import BY_OPTIONS, Config, table
from simflow.training.options import MAX_LAYERS, Mixer, Mlp

T = TypeVar("T")

_BY_LAYER = ("heads", "kv_heads", "head_dim", "ffn")


def layer_count(config: Config) -> int:
    name = "layers"
    if config.family.get("one_part_layers") and not config.get("layers"):
        name, count = "layer_types", len(_layer_types(config))
    else:
        count = config.need("layers")
    if not 0 < count <= MAX_LAYERS:
        raise config.error(name, f"Give 1 to {MAX_LAYERS:,} layers")
    return count


def shortest(items: Sequence[T]) -> tuple[T, ...]:
    """The shortest list that gives these when it repeats."""
    return next(tuple(items[:n]) for n in range(1, len(items) + 1) if items[n:] == items[:-n])


def mixers_of(config: Config, layers: int) -> list[Mixer]:
    if _layer_types(config):
        return [Mixer(kind) if kind in list(Mixer) else Mixer.NONE for kind in _kinds(config)]
    if config.family.get("layer_types"):
        raise config.missing("layer_types")
    local = Mixer(config.family.get("local", Mixer.FULL))
    full = Mixer(config.family.get("kinds", {}).get("full_attention", Mixer.FULL))
    switched_off = config.get("use_window") is not None and not config.switch("use_window")
    has_window = bool(config.get("window")) and not switched_off
    if local is Mixer.FULL and has_window:
        config.not_modelled.append(config.key("window"))  # Its layers are not known.
    if local in (Mixer.FULL, Mixer.WINDOW, Mixer.CHUNKED) and not has_window:
        return [full] * layers
    period = config.count("period") if "period" in config.family else 0
    first = config.count("first_window") if "first_window" in config.family else 0
    offset = not config.family.get("full_first")
    are_full = (n < first or (period and (n + offset) % period == 0) for n in range(layers))
    return [full if is_full else local for is_full in are_full]


def mlps_of(config: Config, layers: int, has_experts: bool) -> list[Mlp]:
    if config.family.get("one_part_layers"):
        return [Mlp(kind) if kind in list(Mlp) else Mlp.NONE for kind in _kinds(config)]
    if "mlps" in config.derived:
        return list(config.derived["mlps"])
    if not has_experts:
        return [Mlp(config.family.get("mlp", Mlp.DENSE))] * layers
    if config.get("mlp_types"):
        kinds = table("keys")["mlp_kinds"]
        listed = _one_each(config, "mlp_types", config.listed("mlp_types"))
        return [Mlp(_kind(config, "mlp_types", each, kinds)) for each in listed]
    if isinstance(config.get("moe_layer_freq"), list):
        are_moe = map(bool, _one_each(config, "moe_layer_freq", config.counts("moe_layer_freq")))
        return [Mlp.MOE if is_moe else Mlp.DENSE for is_moe in are_moe]
    if isinstance(text := config.get("moe_layers"), str):
        config.derived["moe_layers"] = text.replace(",", " ").split()
    if config.get("moe_layers") is not None:
        moe = set(config.counts("moe_layers"))
    else:
        last = config.get("last_moe_layer")
        end = layers if last in (None, -1) else min(config.count("last_moe_layer") + 1, layers)
        step, freq = config.count("moe_step") or 1, config.count("moe_layer_freq") or 1
        moe = {
            n for n in range(config.count("dense_layers"), end) if (n + 1) % step == 0 == n % freq
        }
        moe -= set(config.counts("mlp_only_layers"))
    return [Mlp.MOE if layer in moe else Mlp.DENSE for layer in range(layers)]


def layer_widths(config: Config, mixers: list[Mixer], usual: dict[str, int]) -> dict[str, Any]:
    """The `layer_*` options, for the widths in `usual` that are not the same in all layers."""
    own = _per_layer_config(config, len(mixers))
    options = {}
    for name, width in usual.items():
        by_kind = {kind: config.count(f"{kind}_{name}") for kind in (Mixer.FULL, Mixer.WINDOW)}
        listed = [by_kind.get(mixer, 0) for mixer in mixers]
        if config.get(f"layer_{name}"):
            listed = _one_each(config, f"layer_{name}", config.counts(f"layer_{name}"))
        widths = [own.get((n, name)) or each or width for n, each in enumerate(listed)]
        if set(widths) != {width}:
            options[f"layer_{name}"] = shortest(widths)
    return options


def _per_layer_config(config: Config, layers: int) -> dict[tuple[int, str], int]:
    """transformers' own way to override a layer's keys."""
    names = {key: name for name in _BY_LAYER for key in config.spellings(name)}
    overrides, widths = config.section.section("per_layer_config"), {}
    for layer in map(str, overrides.values):
        if not (layer.isdecimal() and len(layer) < 9 and int(layer) < layers):
            cause = f"`per_layer_config` has a layer {quoted(layer)}"
            raise InputError(cause, f"Number them from 0 to {layers - 1}", overrides.path)
        numbered = replace(overrides, values={str(k): v for k, v in overrides.values.items()})
        section = numbered.section(layer)
        for key in section.values:
            if key not in names:
                fix = f"simflow cannot model layers that differ in this. {BY_OPTIONS}"
                raise section.error(key, fix)
            widths[int(layer), names[key]] = section.count(key) or 0
    return widths


def _layer_types(config: Config) -> list[Any]:
    value = config.get("layer_types")
    return list(value) if isinstance(value, str) else config.listed("layer_types")


def _kinds(config: Config) -> list[str]:
    kinds = table("keys")["kinds"] | config.family.get("kinds", {})
    if config.family.get("one_part_layers"):
        kinds |= table("keys")["one_part_kinds"]
    listed = _one_each(config, "layer_types", _layer_types(config))
    return [_kind(config, "layer_types", each, kinds) for each in listed]


def _kind(config: Config, name: str, item: object, kinds: dict[str, str]) -> str:
    if (kind := kinds.get(str(item))) is None:
        raise config.refusal(name, f"its {quoted(item)} layers")
    return kind


def _one_each(config: Config, name: str, items: list[T]) -> list[T]:
    """Some files go on to list the layers of multi-token prediction."""
    layers = layer_count(config)
    if len(items) not in (layers, layers + config.count("mtp_layers")):
        raise config.error(
            name, f"It has {len(items)} entries; give one for each of {layers} layers"
        )
    return items[:layers]

"""A config.json and its family, which says how keys are spelt and what absent ones mean."""

import re
import tomllib
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from typing import Any

from simflow.errors import InputError, quoted
from simflow.names import folded
from simflow.training.launch.json_file import Section

BY_OPTIONS = "Give the nearest decoder by its options instead: --layers, --hidden, --heads, --ffn"
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_REQUIRED = "?"
_MERGED = ("keys", "kinds")


@cache
def table(name: str) -> dict[str, Any]:
    file = resources.files("simflow.training.launch").joinpath(f"data/hf_{name}.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))


@dataclass
class Config:
    """Values are asked for by the names in data/hf_keys.toml."""

    section: Section
    """The text model's. A key of an inner object is there as `outer.inner` too."""
    family: dict[str, Any]
    derived: dict[str, Any] = field(default_factory=dict)
    """Values that the family's own code works out. They come before the file's."""
    uncounted: dict[str, int] = field(default_factory=dict)
    """By key, the weights that no option counts, or that the options count too many."""
    not_modelled: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def spellings(self, name: str) -> list[str]:
        usual = table("keys")["spellings"].get(name, name)
        return str(self.family.get("keys", {}).get(name, usual)).split()

    def key(self, name: str) -> str:
        """As the file spells it, or would."""
        keys = self.spellings(name) or [name]
        return next((key for key in keys if self.section.get(key) not in (None, [])), keys[0])

    def is_stated(self, name: str) -> bool:
        return any(key in self.section.values for key in self.spellings(name))

    def get(self, name: str) -> Any:
        """As in transformers, an absent key has the family's default, and a null has none."""
        if name in self.derived:
            return self.derived[name]
        if self.is_stated(name):
            return self.section.get(self.key(name))
        if self.family.get(name) == _REQUIRED:
            raise self.missing(name)
        return self.family.get(name)

    def count(self, name: str) -> int:
        """0 if there is none."""
        return self._typed(name).count(self.key(name), least=0) or 0

    def need(self, name: str) -> int:
        if count := self._typed(name).count(self.key(name)):
            return count
        raise self.missing(name)

    def number(self, name: str) -> float:
        return self._typed(name).number(self.key(name)) or 0

    def switch(self, name: str) -> bool:
        return bool(self._typed(name).switch(self.key(name)))

    def listed(self, name: str) -> list[Any]:
        value = self.get(name) or []
        if not isinstance(value, list):
            raise self.error(name, "Write a list in brackets")
        return value

    def counts(self, name: str) -> list[int]:
        key = self.key(name)
        items = (replace(self.section, values={key: item}) for item in self.listed(name))
        return [item.count(key, least=0) or 0 for item in items]

    def _typed(self, name: str) -> Section:
        value = self.get(name)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]  # Hunyuan repeats a number for each layer.
        return replace(self.section, values={self.key(name): value})

    def error(self, name: str, fix: str) -> InputError:
        key = self.key(name)
        return replace(self.section, values={key: self.get(name)}).error(key, fix)

    def refusal(self, name: str, feature: str) -> InputError:
        return self.error(name, f"simflow cannot model {feature}. {BY_OPTIONS}")

    def missing(self, name: str) -> InputError:
        fix = "Add it, or give the shape by options: --layers, --hidden, --heads, --ffn"
        return InputError(f"it has no `{self.key(name)}`", fix, self.section.path)


def text_config(top: Section) -> Config:
    """Of the language model, which a multimodal file nests."""
    text = top
    for key in _NESTED:
        text = text.section(key) if text.get(key) else text
    for section in (top, text):
        if section.switch("is_encoder_decoder"):
            fix = f"simflow cannot model an encoder-decoder. {BY_OPTIONS}"
            raise section.error("is_encoder_decoder", fix)
    inner = {
        f"{outer}.{key}": value
        for outer, values in text.values.items()
        if isinstance(values, dict)
        for key, value in values.items()
    }
    name, notes = _family_name(text, top)
    config = Config(replace(text, values=text.values | inner), _family(name), notes=notes)
    # Both levels may say whether the head is tied. Most wrappers leave it to the text model.
    tied = top.switch("tie_word_embeddings")
    rules = config.family.get("wrapper_ties")
    is_left_open = text is not top and not config.is_stated("tied")
    if tied is not None and (rules or (tied and is_left_open)):
        config.derived["tied"] = tied
    return config


def _family_name(text: Section, top: Section) -> tuple[str, list[str]]:
    typed = text if text.get("model_type") else top
    model_type = str(typed.get("model_type") or "")
    key = _type_key(model_type)
    for feature, types in table("keys")["refused_types"].items():
        if key in map(_type_key, types.split()):
            raise typed.error("model_type", f"simflow cannot model {feature}. {BY_OPTIONS}")
    names = {
        _type_key(alias): name
        for name, family in table("families").items()
        for alias in [name, *family.get("aliases", "").split()]
        if not name.startswith("_")
    }
    if key in names:
        return names[key], []
    classes = text.get("architectures")
    for each in classes if isinstance(classes, list) else []:
        found = re.fullmatch(r"(\w+)(ForCausalLM|LMHeadModel)", str(each)[:100])
        if found and (name := names.get(_type_key(found[1]))):
            unknown = f"Model type {quoted(model_type)} is not known"
            return name, [f"{unknown}, so it is read as the {found[0]} in its `architectures`."]
    if not model_type:
        fix = "Give a model's whole config.json, or its shape: --layers, --hidden, --heads, --ffn"
        raise InputError("it has no `model_type`", fix, top.path)
    raise typed.error("model_type", f"simflow does not know this type's layers. {BY_OPTIONS}")


def _type_key(model_type: str) -> str:
    return folded(model_type).removesuffix("text")


def _family(name: str) -> dict[str, Any]:
    entry = table("families")[name]
    family: dict[str, Any] = {}
    for part in [*map(_family, entry.get("like", "").split()), entry]:
        family |= part | {each: family.get(each, {}) | part.get(each, {}) for each in _MERGED}
    return family | {"name": name}

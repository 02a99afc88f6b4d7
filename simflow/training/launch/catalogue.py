"""Models by name from the catalogue, or from a Hugging Face config.json."""

import os
import re
import tomllib
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from simflow.errors import InputError
from simflow.files import StrPath
from simflow.names import folded, unknown_name
from simflow.training.job import checked_options
from simflow.training.launch.hf_config import config_options
from simflow.training.launch.hf_config.layers import shortest
from simflow.training.launch.json_file import read_json
from simflow.training.launch.request import Request

_SIZE = re.compile(r"(?:\d+x)?\d+(?:\.\d+)?[bm]")
# Tunings, releases and number formats, which leave the shape as it is.
_VARIANT = re.compile(
    r"^(meta|nvidia)|(hf|chat|instruct|base|it|pt|thinking|exp|terminus|bf16|fp8|nvfp4|8k|v01"
    r"|2507|0324|0528|0905)+(?=(v0\d)?$)"
)
_NOT_OPTIONS = ("source", "aliases", "not_modelled")
_MIXERS = {"M": "mamba", "*": "full"}
_MLPS = {"-": "dense", "E": "moe"}


def config_request(path: StrPath) -> Request:
    return replace(config_options(read_json(path)), inputs=[str(path)])


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """The options of each built-in model, and their `source`."""
    text = resources.files(__package__).joinpath("data/models.toml").read_text(encoding="utf-8")
    models: dict[str, dict[str, Any]] = {}
    for name, entry in tomllib.loads(text).items():
        if pattern := entry.pop("pattern", None):
            entry["mixers"] = shortest([_MIXERS.get(letter, "none") for letter in pattern])
            entry["mlps"] = shortest([_MLPS.get(letter, "none") for letter in pattern])
        like = models[entry.pop("like")] if "like" in entry else {}
        models[name] = like | {"aliases": []} | entry
    return models


def find_model(name: str) -> str | None:
    """The catalogue's name for a model, also from a hub id like `meta-llama/Llama-2-7b-hf`."""
    name = name.rstrip("/").rpartition("/")[2].strip()[:100]
    # Where a name has separators they count, so that gemma-31b is not gemma3-1b.
    spelt = _key if re.search(r"[-_]", name) else lambda each: _key(folded(each))
    key = spelt(name)
    for model, entry in catalogue().items():
        if key in map(spelt, [model, *entry["aliases"]]):
            return model
    return None


def _key(name: str) -> str:
    """Without separators, but for a mark before the size, and without a variant's words."""
    marked = _SIZE.sub(lambda size: "/" + size[0].replace(".", ","), name.lower(), count=1)
    return _VARIANT.sub("", folded(marked).replace(".", ""))


def model_request(name_or_path: str) -> Request:
    """The shape of a catalogue model, or of a config.json or the folder that holds one."""
    path = Path(name_or_path)
    config = path / "config.json"
    name = find_model(name_or_path)
    # os.path, since Path's tests raise on a name that is too long.
    if name is None or "/" in name_or_path:
        if name_or_path and os.path.exists(config):  # noqa: PTH110
            return config_request(config)
        if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
            return config_request(path)
    if name is not None:
        entry = catalogue()[name]
        options = {key: value for key, value in entry.items() if key not in _NOT_OPTIONS}
        return Request(checked_options(options), not_modelled=[*entry.get("not_modelled", ())])
    if name_or_path and os.path.isdir(path):  # noqa: PTH112
        raise InputError("this folder has no config.json", "Give the model's own folder", path)
    if path.suffix.lower() == ".json":
        return config_request(path)
    raise unknown_name("model", name_or_path, ["the path of its config.json", *catalogue()])

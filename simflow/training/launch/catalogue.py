"""Models by name from the catalogue, or from a Hugging Face config.json."""

import os
import re
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from simflow.errors import InputError
from simflow.names import folded, unknown_name
from simflow.training.launch.hf_config import config_request
from simflow.training.launch.request import Request


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """The options of each built-in model, and their `source`."""
    return tomllib.loads(
        resources.files(__package__).joinpath("data/models.toml").read_text(encoding="utf-8")
    )


def find_model(name: str) -> str | None:
    """The catalogue's name for a model, also from a hub id like `meta-llama/Llama-2-7b-hf`."""
    key = folded(name.rstrip("/").rpartition("/")[2])[:100].removeprefix("meta")
    key = re.sub(r"(hf|chat|instruct|base|v0\.\d)+$", "", key)
    # Llama 3.1 and 3.3 have the shapes of Llama 3.
    key = re.sub(r"^llama3\.[13](?=(8|70|405)b)", "llama3", key)
    return next((each for each in catalogue() if folded(each) == key), None)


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
        return Request({key: value for key, value in catalogue()[name].items() if key != "source"})
    if name_or_path and os.path.isdir(path):  # noqa: PTH112
        raise InputError("this folder has no config.json", "Give the model's own folder", path)
    if path.suffix.lower() == ".json":
        return config_request(path)
    raise unknown_name("model", name_or_path, ["the path of its config.json", *catalogue()])

"""Profiles: the constants that turn wire speeds into a collective library's behaviour."""

import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field

from simflow.files import StrPath
from simflow.hardware.validation import Record, TomlFile
from simflow.names import folded, unknown_name

PROFILE_FORMAT_VERSION = 1
DEFAULT_PROFILE = "nccl"


class Profile(Record):
    launch_us: float = Field(ge=0, le=1e6)
    nvlink_hop_us: float = Field(ge=0, le=1e6)
    network_hop_us: float = Field(ge=0, le=1e6)
    network_efficiency: float = Field(ge=1e-6, le=1)


def load_profile(name_or_path: StrPath) -> Profile:
    """The built-in profile, or a TOML file's changes to it."""
    if folded(str(name_or_path)) == DEFAULT_PROFILE:
        return Profile(**_built_in())
    if Path(name_or_path).suffix.lower() != ".toml":
        raise unknown_name("profile", name_or_path, [DEFAULT_PROFILE, "FILE.toml"])
    return TomlFile(name_or_path, PROFILE_FORMAT_VERSION).build(Profile, _built_in())


@cache
def _built_in() -> dict[str, Any]:
    file = resources.files(__package__).joinpath(f"data/{DEFAULT_PROFILE}.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))

"""The `simai` profile: the constants of SimAI's packet simulator."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources

from pydantic import Field

from simflow.errors import InputError, quoted
from simflow.hardware.validation import Record

_SWITCHES = {"AS_PXN_ENABLE": "pxn", "AS_NVLS_ENABLE": "nvls"}
_MOST = 10**9


class SimaiProfile(Record):
    """`data/simai.toml` explains each."""

    send_latency_us: float = Field(ge=0, le=1e9)
    pxn: bool
    nvls: bool
    payload_bytes: int = Field(ge=1, le=1 << 30)
    header_bytes: int = Field(ge=0, le=1 << 20)
    acknowledgement_bytes: int = Field(ge=0, le=1 << 20)
    release_us: float = Field(ge=0, le=1e6)
    reduction_us: float = Field(ge=0, le=1e6)
    turn_share: float = Field(ge=0, le=1)
    nvls_chunks: int = Field(ge=1, le=64)
    nvls_least_ranks: int = Field(ge=2)


def simai_profile(variables: Mapping[str, str]) -> tuple[SimaiProfile, list[str]]:
    """With what these variables change, and warnings about them. An empty one counts as unset."""
    file = resources.files(__package__).joinpath("data/simai.toml")
    values, warnings, unknown = tomllib.loads(file.read_text(encoding="utf-8")), [], []
    for name, text in ((name.upper(), text.strip()) for name, text in variables.items()):
        if not text or name == "AS_LOG_LEVEL":
            continue
        if name in _SWITCHES:
            values[_SWITCHES[name]] = text == "1"
            if text not in ("0", "1"):
                warnings.append(f"{name} is {quoted(text)}, which is off. Only 1 turns it on.")
        elif name == "AS_SEND_LAT":
            values["send_latency_us"] = latency_us = _number(name, text, 0, "microseconds")
            if not latency_us.is_integer():
                warnings.append(f"{name} is {text} us. SimAI would cut it to {int(latency_us)}.")
        elif name == "PACKET_PAYLOAD_SIZE":
            values["payload_bytes"] = int(_number(name, text, 1, "bytes"))
        elif text != "0" or not name.endswith("_ENABLE"):
            unknown.append(name)
    if unknown:
        warnings.append(f"SimAI 1.6 does not read {', '.join(unknown)}, and nor does simflow.")
    return SimaiProfile(**values), warnings


def _number(name: str, text: str, least: int, unit: str) -> float:
    with suppress(ValueError):
        if least <= float(text) <= _MOST:
            return float(text)
    raise InputError(f"{name} is {quoted(text)}", f"Give {unit}, from {least} to {_MOST:,}")

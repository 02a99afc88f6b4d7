"""Profiles: the constants that turn wire speeds into a collective library's behaviour.

A profile is read from TOML and written to it. A user's file lists changes to the built-in one of
its format's version, so that a later refit cannot undo a site's fit.
"""

import json
import textwrap
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from pydantic.fields import FieldInfo

from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.hardware.gpus import Architecture
from simflow.hardware.validation import Record, TomlFile
from simflow.names import Algorithm, Collective, Name, NicKind, Protocol, folded, unknown_name

PROFILE_FORMAT_VERSION = 2
DEFAULT_PROFILE = "nccl"
SIMAI_PROFILE = "simai"
_SWITCHES = {"AS_PXN_ENABLE": "pxn", "AS_NVLS_ENABLE": "nvls"}
_MOST = 10**9
_LEAST_LIKE_NANOSECONDS = 1000


def _time_us(meaning: str, default: Any = ...) -> Any:
    return Field(default, ge=0, le=1e6, description=meaning)


def _ratio(meaning: str, default: Any = ..., most: float = 1) -> Any:
    return Field(default, ge=1e-5, le=most, description=meaning)


class KernelKind(Name):
    """The families of GPU kernel that move data: one for each protocol, and two more."""

    LL = "ll"
    LL128 = "ll128"
    SIMPLE = "simple"
    NVLS = "nvls"
    P2P = "p2p"


class GpuConstants(Record):
    launch_us: float = _time_us("From the start of a kernel to its first send, and its exit.")
    flag_hop_us: float = _time_us("One hop of LL or LL128, whose data carry their own flags.")
    fence_hop_us: float = _time_us("One hop of the other kernels, which fence and then signal.")
    channel_gbs: float = _ratio("What one channel's thread block moves under Simple.", most=1e4)
    nvlink_efficiency: float = _ratio(
        "Share of the fabric's NVLink speed that is reached; 1.25 is the line rate.", most=1.25
    )
    nvls_efficiency: float = _ratio("The same when the NVSwitch adds or multicasts.", 1, 1.25)
    compute_efficiency: float = _ratio("The speed of training kernels over the usual.", 1, 100)


class KernelConstants(Record):
    start_us: float = _time_us("Set-up on top of the launch.", 0)
    step_us: float = _time_us("A channel's overhead for each chunk.", 0)
    hop_us: float = _time_us("Added to every hop.", 0)
    channel_factor: float = _ratio("Its channel speed over Simple's.", 1, 1e4)
    gather_factor: float = _ratio("Its channel speed where it both keeps and passes on data.", 1)
    nvlink_factor: float = _ratio("Its NVLink efficiency over Simple's, apart from flags.", 1)
    network_factor: float = _ratio("Its network efficiency over Simple's, apart from flags.", 1)
    network_hop_us: float = _time_us("Added to a hop over the network.", 0)
    network_channel_gbs: float = _ratio(
        "What a send/recv channel moves over the network, with 8 chunks in flight.", 1e4, 1e4
    )


class NetworkConstants(Record):
    latency_us: float = _time_us("Proxy thread and NICs, for each hop; wires are in the fabric.")
    rendezvous_us: float = _time_us("Added for a message of over 8 KiB.", 0)
    efficiency: float = _ratio("Payload over line rate.")
    message_us: float = _time_us("The least time between a proxy thread's send/recv transfers.", 2)
    pcie_share: float = _ratio(
        "What a NIC gets of a PCIe link, where it hangs off the CPU.", 100, 100
    )


class HostConstants(Record):
    launch_us_per_gpu: float = _time_us("The host's time to launch on one GPU.")
    launch_us_per_peer: float = _time_us("The same for each peer of a send/recv.")
    launch_us_per_channel: float = _time_us("The same for each channel.", 0)
    start_us_per_channel: float = _time_us("The GPU's time to fetch each channel's work.", 0)
    transfer_setup_us: float = _time_us("A proxy thread's time to start a send/recv transfer.", 0)
    flag_check_us_per_kib: float = _time_us("Its time to check LL's flags before it sends.", 0)
    late_share: float = Field(
        0, ge=0, le=1, description="The chance that it is late in a ring's step."
    )
    late_us: float = _time_us("How long that step then takes.", 0)


class SeenChoice(Record):
    """What a site's NCCL chose in place of the modelled tuner, on groups of one shape."""

    collective: Collective
    ranks: int = Field(ge=2)
    servers: int = Field(ge=1)
    least_bytes: int = Field(ge=0)
    most_bytes: int = Field(ge=0)
    algorithm: Algorithm
    protocol: Protocol
    evidence: Literal["log", "curve"] = "log"
    """NCCL's own tuning lines, or only that this choice explains the times best."""


class Profile(Record):
    host: HostConstants
    gpu: dict[Architecture, GpuConstants]
    kernel: dict[KernelKind, KernelConstants]
    network: dict[NicKind, NetworkConstants]
    seen: tuple[SeenChoice, ...] = Field((), max_length=10_000)
    version: int = PROFILE_FORMAT_VERSION
    """Of the format, and so of the model that the constants were fitted under."""

    def choice_at(
        self, collective: Collective, ranks: int, servers: int, size_bytes: int
    ) -> tuple[Algorithm, Protocol] | None:
        for each in self.seen:
            is_alike = (each.collective, each.ranks, each.servers) == (collective, ranks, servers)
            if is_alike and each.least_bytes <= size_bytes <= each.most_bytes:
                return each.algorithm, each.protocol
        return None

    def value(self, key: str) -> float:
        """The constant with a dotted key, such as `gpu.hopper.launch_us`."""
        return float(self.table(key))

    def table(self, key: str) -> Any:
        """The table with a dotted key, such as `gpu.hopper`."""
        found: Any = self
        for part in key.split("."):
            found = found[part] if isinstance(found, dict) else getattr(found, part)
        return found

    def values(self) -> dict[str, float]:
        """Every constant, by dotted key."""
        return dict(flattened(self.model_dump(mode="json", exclude={"seen", "version"})))

    def with_values(self, values: Mapping[str, float]) -> "Profile":
        tables = self.model_dump(mode="json")
        for key, value in values.items():
            *path, name = key.split(".")
            table = tables
            for part in path:
                table = table[part]
            table[name] = float(value)
        return Profile(**tables)


def flattened(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in tables.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def changes_from_built_in(profile: Profile) -> dict[str, float]:
    built_in = Profile(**_built_in(profile.version)).values()
    return {key: value for key, value in profile.values().items() if value != built_in[key]}


def _field_of(key: str) -> FieldInfo:
    """The definition of the constant with a dotted key."""
    tables: dict[str, type[Record]] = {
        "host": HostConstants,
        "gpu": GpuConstants,
        "kernel": KernelConstants,
        "network": NetworkConstants,
    }
    return tables[key.partition(".")[0]].model_fields[key.rpartition(".")[2]]


def value_range(key: str) -> tuple[float, float]:
    least, greatest = _field_of(key).metadata
    return least.ge, greatest.le


def is_simai(name_or_path: StrPath | None) -> bool:
    return folded(str(name_or_path)) == SIMAI_PROFILE


def check_can_calibrate(start: StrPath, output: StrPath) -> None:
    if Path(output).suffix.lower() != ".toml":
        raise InputError("a profile's name must end in .toml", "Rename it", output)
    if is_simai(start):
        raise InputError("the simai profile has no constant to fit", "Leave out --profile")


def load_profile(name_or_path: StrPath) -> Profile:
    """The built-in profile, or a TOML file's changes to it."""
    if folded(str(name_or_path)) == DEFAULT_PROFILE:
        return Profile(**_built_in(PROFILE_FORMAT_VERSION))
    if Path(name_or_path).suffix.lower() != ".toml":
        raise unknown_name("profile", name_or_path, [DEFAULT_PROFILE, SIMAI_PROFILE, "FILE.toml"])
    file = TomlFile(name_or_path, PROFILE_FORMAT_VERSION)
    if not file.values:
        raise InputError("this profile sets no constant", "Write it again", name_or_path)
    if "version" in file.values:
        raise InputError(
            "unknown key 'version'", "Write format_version", file.path, file.line_of("version")
        )
    return file.build(Profile, _built_in(file.version))


@cache
def _built_in(version: int) -> dict[str, Any]:
    suffix = "" if version == PROFILE_FORMAT_VERSION else f"-{version}"
    file = resources.files(__package__).joinpath(f"data/{DEFAULT_PROFILE}{suffix}.toml")
    tables = tomllib.loads(file.read_text(encoding="utf-8"))
    return {"version": tables.pop("format_version")} | tables


def profile_text(
    heading: str,
    values: Mapping[str, float],
    remarks: Mapping[str, str] | None = None,
    like: Profile | None = None,
) -> str:
    """A profile as TOML, with a comment that explains each constant where it first occurs.

    `values` and `remarks` are by dotted key. The version and the seen choices are those of `like`.
    """
    lines = [
        *_comment(heading),
        f"format_version = {like.version if like else PROFILE_FORMAT_VERSION}",
    ]
    tables: dict[str, list[str]] = {}
    for key in values:
        tables.setdefault(key.rpartition(".")[0], []).append(key)
    explained = set()
    for table, keys in tables.items():
        lines += ["", f"[{table}]"]
        for key in keys:
            meaning = _field_of(key).description or ""
            lines += _comment("" if meaning in explained else meaning)
            lines += _comment((remarks or {}).get(key, ""))
            explained.add(meaning)
            lines.append(f"{key.rpartition('.')[2]} = {values[key]!r}")
    for seen in like.seen if like else ():
        lines += ["", "# What NCCL chose at these sizes, by its log or by the curve.", "[[seen]]"]
        fields = seen.model_dump(mode="json")
        lines += [f"{name} = {json.dumps(value)}" for name, value in fields.items()]
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    # File names may hold anything, and a line break or control character would end the comment.
    plain = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(plain, 100, initial_indent="# ", subsequent_indent="# ")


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
            if latency_us >= _LEAST_LIKE_NANOSECONDS:
                warnings.append(
                    f"{name} is {text}, read as microseconds, as SimAI's code does. SimAI 1.7's "
                    f"manual says nanoseconds; if those were meant, give {latency_us / 1000:g}."
                )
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

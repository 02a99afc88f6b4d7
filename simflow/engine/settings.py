"""How to simulate."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, SerializationInfo

from simflow.collectives.tuning import Tuning, tuning_from
from simflow.errors import FieldError, InputError, quoted
from simflow.hardware.congestion import (
    Congestion,
    checked_keys,
    congestion_from,
    notes_with_packets,
    notes_without_packets,
)
from simflow.hardware.profiles import DEFAULT_PROFILE, SimaiProfile, is_simai, simai_profile
from simflow.names import (
    Algorithm,
    Average,
    CongestionControl,
    DataType,
    Dimension,
    Engine,
    Policy,
    Reduction,
    Routing,
    folded,
)
from simflow.topology.fabric import MAX_GPUS
from simflow.topology.fault_options import Faults
from simflow.topology.formats.conf import PAYLOAD_KEY, Conf, read_conf
from simflow.topology.formats.host_file import Hosts, is_host_list, read_hosts

OnProgress = Callable[[str, float], None]
"""Called during long work with what is being done, and the fraction of it that is done."""


def _parsed_placement(given: Any) -> Policy | Hosts:
    """A file is read at once, so that settings hold all that a result depends on."""
    if isinstance(given, Hosts):
        return given
    if isinstance(given, str) and folded(given) in list(Policy):
        return Policy(folded(given))
    is_file = isinstance(given, str | os.PathLike) and os.path.exists(given)  # noqa: PTH110
    if not (is_file or is_host_list(given)):
        raise InputError(
            f"{quoted(given)} is neither a placement nor a file",
            "Give packed, spread, random, a host file or a list like node[1-4]",
        )
    try:
        return read_hosts(given)
    except InputError as error:  # So that the message names the option too.
        place = f"{error.path}, line {error.line}" if error.line else error.path or given
        raise InputError(f"{place}: {error.cause}", error.fix) from None


def _dumped_placement(placement: Policy | Hosts, info: SerializationInfo) -> str:
    """JSON serves as a key of caches, so there a file stands for its content."""
    if isinstance(placement, Policy):
        return placement.value
    return repr(placement) if info.mode_is_json() else placement.path


def _checked_version(given: Any) -> str:
    if not isinstance(given, str) or not re.fullmatch(r"2\.\d{1,3}([.+-][\w.+-]{1,40})?", given):
        raise InputError(
            f"{quoted(given)} is not a release of NCCL", 'Write it as text, like "2.27"'
        )
    return given


def _parsed_conf(given: Any) -> Conf | None:
    if given is None or isinstance(given, Conf):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{quoted(given)} is not a file", "Give the path of a SimAI.conf")
    return read_conf(given)


def _dumped_conf(conf: Conf | None, info: SerializationInfo) -> str | None:
    return None if conf is None else repr(conf) if info.mode_is_json() else conf.path


ConfFile = Annotated[Conf | None, PlainValidator(_parsed_conf), PlainSerializer(_dumped_conf)]
Placement = Annotated[
    Policy | Hosts, PlainValidator(_parsed_placement), PlainSerializer(_dumped_placement)
]


class Settings(Faults):
    """Options that are neither the fabric's nor the workload's. Names may be given as text."""

    routing: Routing = Routing.ECMP
    """If it is not given, a dragonfly has `adaptive`."""
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    """Of the ECMP hash, random failures and random placement."""
    placement: Placement = Policy.PACKED
    """`packed`, `spread`, `random`, a host file or a Slurm host list."""
    across: Dimension | None = None
    """The parallel dimension that is laid across sites, or in one site across pods."""
    job_gpus: int | None = Field(default=None, ge=1, le=MAX_GPUS)
    """How many of the fabric's GPUs the job takes."""
    profile: str | Path = DEFAULT_PROFILE
    engine: Engine = Engine.STREAMS
    cc: CongestionControl | None = None
    """For the packet engine, as are the next two. By default the conf's, or else DCQCN."""
    conf: ConfFile = None
    """The path of a SimAI.conf."""
    congestion: Annotated[Mapping[str, str], BeforeValidator(checked_keys)] = {}
    """Keys of SimAI.conf, such as `RP_TIMER`. They override the file's."""
    algo: str | None = None
    """As `NCCL_ALGO`."""
    proto: str | None = None
    """As `NCCL_PROTO`."""
    nccl: Mapping[str, str] = {}
    """Other `NCCL_*` variables."""
    nccl_version: Annotated[str, BeforeValidator(_checked_version)] | None = None
    """The release whose rules apply, such as `2.27`. By default a log's, or else the newest."""
    datatype: DataType | None = None
    """nccl-tests' `-d`. This and the next three are by default a log's, or else nccl-tests' own."""
    op: Reduction | None = None
    """Its `-o`."""
    average: Average | None = None
    """Its `-a`, for `bench`, `compare` and `calibrate`."""
    gpus_per_thread: int | None = Field(default=None, ge=1, le=1024)
    """Its `-g`: one thread launches on this many GPUs in turn."""
    simai: Mapping[str, str] = {}
    """For the `simai` profile: `AS_*` variables, and SimAI.conf's `PACKET_PAYLOAD_SIZE`."""

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        """A sweep knows a case by this text, so the newer fields show only if set."""
        newer = ("cc", "conf", "congestion", "across")
        return [(name, each) for name, each in super().__repr_args__() if each or name not in newer]


def with_usual_routing(settings: Settings, is_dragonfly: bool) -> Settings:
    if is_dragonfly and "routing" not in settings.model_fields_set:
        return settings.replace(routing=Routing.ADAPTIVE)
    return settings


def variables_of(settings: Settings) -> dict[str, str]:
    """The `NCCL_*` variables that would have the same effect."""
    given = [*settings.nccl.items(), ("ALGO", settings.algo), ("PROTO", settings.proto)]
    return {
        f"NCCL_{name.upper().removeprefix('NCCL_')}": value
        for name, value in given
        if value is not None
    }


def tuning_of(settings: Settings, base: Tuning | None = None) -> tuple[Tuning, list[str]]:
    """The settings on top of `base`, and a warning for those that are not modelled."""
    tuning, not_modelled = tuning_from(variables_of(settings), base or Tuning())
    asked = frozenset().union(*tuning.algorithms.values()) if settings.algo else frozenset()
    if asked and asked <= {Algorithm.COLLNET_CHAIN, Algorithm.COLLNET_DIRECT}:
        tuning = replace(tuning, sharp=True)
    given: dict[str, Any] = {
        "gpus_per_thread": settings.gpus_per_thread,
        "data_type": settings.datatype,
        "reduction": settings.op,
        "average": settings.average,
    }
    tuning = replace(tuning, **{name: value for name, value in given.items() if value})
    return tuning.for_version(settings.nccl_version), not_modelled_warning(not_modelled)


def conf_values(settings: Settings) -> dict[str, str]:
    """The keys of SimAI.conf that would have the same effect."""
    values = {**(settings.conf.values if settings.conf else {}), **settings.congestion}
    return values | ({"CC_MODE": settings.cc.value} if settings.cc else {})


def congestion_of(settings: Settings) -> tuple[Congestion | None, list[str]]:
    """None under another engine than packets. Warns of the keys that have no effect."""
    conf, values = settings.conf, conf_values(settings)
    warnings = list(conf.warnings) if conf else []
    if settings.engine is not Engine.PACKETS:
        is_sized = is_simai(settings.profile)
        unused = {key: text for key, text in values.items() if key != PAYLOAD_KEY or not is_sized}
        return None, [*warnings, *notes_without_packets(unused)]
    if conf and not conf.lines:
        warnings.append(f"{conf.path} sets no key, so those of the stock SimAI.conf are used.")
    if PAYLOAD_KEY in settings.simai and is_simai(settings.profile):
        values.setdefault(PAYLOAD_KEY, settings.simai[PAYLOAD_KEY])
    try:
        congestion = congestion_from(values, is_stock=bool(conf) or is_simai(settings.profile))
    except FieldError as error:
        raise InputError(error.cause, error.fix, *place_in_conf(settings, error.key)) from None
    return congestion, [*warnings, *notes_with_packets(values)]


def place_in_conf(settings: Settings, *keys: str) -> tuple[str | None, int | None]:
    """For an error: the file and the line of the first of these keys that the conf decides."""
    if conf := settings.conf:
        for key in (key for key in keys if key in conf.lines and key not in settings.congestion):
            return conf.path, conf.lines[key]
    return None, None


def simai_profile_of(settings: Settings) -> tuple[SimaiProfile | None, list[str]]:
    """None under another profile. Warns of settings that are for the profile not in use."""
    if not is_simai(settings.profile):
        unused = ", ".join(settings.simai)
        return None, [f"Only the simai profile uses {unused}."] if unused else []
    payload = {key: text for key, text in conf_values(settings).items() if key == PAYLOAD_KEY}
    profile, warnings = simai_profile({**settings.simai, **payload})
    # The benchmark, and not NCCL, reads NCCL_TESTS_SPLIT, so it holds under any profile.
    for_nccl = [name for name in variables_of(settings) if not name.startswith("NCCL_TESTS_SPLIT")]
    if unused := ", ".join([*for_nccl, *["-g"] * bool(settings.gpus_per_thread)]):
        warnings.append(f"The simai profile runs as SimAI does, so it does not use {unused}.")
    return profile, warnings


def not_modelled_warning(variables: list[str]) -> list[str]:
    text = f"These settings may change timing and are not modelled: {', '.join(variables)}."
    return [text] if variables else []


def ignore_progress(activity: str, fraction: float) -> None:
    pass

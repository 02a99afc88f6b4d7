"""How NICs and switches deal with congestion, in the keys of SimAI.conf."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from simflow.errors import FieldError, InputError, quoted
from simflow.hardware.validation import Record
from simflow.names import CongestionControl, folded, unknown_name
from simflow.units import first_few, parse_speed_gbps

_MODES = {"0": "none", "1": "dcqcn", "3": "hpcc", "7": "timely", "8": "dctcp"}
_ANY_SPEED = 0.0
_KEYS_NAMED = 4


def _parsed_mode(given: Any) -> CongestionControl:
    if str(given).isdigit() and str(given) not in _MODES:
        what = "HPCC-PINT" if str(given) == "10" else f"mode {quoted(given)}"
        listed = ", ".join(f"{number} ({name})" for number, name in _MODES.items())
        raise InputError(f"{what} is not modelled", f"Choose from {listed}")
    return CongestionControl.parse(_MODES.get(str(given), str(given)))


def _parsed_map(given: str) -> dict[float, str]:
    """A count, then that many pairs of a speed and a value. Or one value, for all speeds."""
    count, *words = given.split() or [""]
    if not words:
        return {_ANY_SPEED: count}
    if not count.isdigit() or count != str(len(words) / 2).removesuffix(".0"):
        raise InputError(
            f"its count is {quoted(count)}, but {len(words)} numbers follow",
            "Give a count and that many pairs of bit/s and a value, or one value for all speeds",
        )
    return {
        parse_speed_gbps(rate, "bps"): each
        for rate, each in zip(words[::2], words[1::2], strict=True)
    }


class LinkDown(NamedTuple):
    time_us: Annotated[float, Field(ge=0, le=1e12)]
    one: Annotated[int, Field(ge=0, lt=1 << 31)]
    other: Annotated[int, Field(ge=0, lt=1 << 31)]


def _parsed_link_down(given: str) -> list[str] | None:
    if _is_off(given):
        return None
    if len(words := given.split()) != len(LinkDown._fields):
        raise InputError(f"cannot read {quoted(given)}", "Give microseconds and two node ids")
    return words


def _is_off(text: str) -> bool:
    return not text.strip("0. ")


_Share = Annotated[float, Field(ge=0, le=1)]
_Microseconds = Annotated[float, Field(ge=0.01, le=1e9)]
_Gbps = Annotated[float, BeforeValidator(lambda speed: parse_speed_gbps(speed, "bps"))]
_Kilobytes = Annotated[
    Mapping[float, Annotated[float, Field(ge=0, le=1e9)]], BeforeValidator(_parsed_map)
]
_STOCK_GBPS = (25.0, 50.0, 100.0, 200.0, 400.0, 1600.0)


def _stock_map(*values: float) -> dict[float, float]:
    return dict(zip(_STOCK_GBPS, values, strict=True))


class Congestion(Record):
    """The defaults are those of the stock SimAI.conf of SimAI 1.6. docs/packets.md has each key."""

    cc_mode: Annotated[CongestionControl, BeforeValidator(_parsed_mode)] = CongestionControl.DCQCN
    enable_qcn: bool = True
    kmin_map: _Kilobytes = _stock_map(100, 200, 400, 300, 800, 600)
    kmax_map: _Kilobytes = _stock_map(400, 800, 1600, 1200, 3200, 2400)
    pmax_map: Annotated[Mapping[float, _Share], BeforeValidator(_parsed_map)] = _stock_map(
        0.2, 0.2, 0.2, 0.8, 0.2, 0.2
    )
    buffer_size: Annotated[float, Field(gt=0, le=1 << 20)] | None = 32
    """In MiB. None leaves the same time's worth to share at any speed, whatever the headroom."""
    has_win: bool = True
    var_win: bool = True
    global_t: bool = False
    packet_payload_size: int = Field(default=9000, ge=1, le=1 << 20)
    ack_high_prio: bool = False
    rate_bound: bool = True
    min_rate: _Gbps = 0.1
    rate_ai: _Gbps | None = 0.05
    """This and the next: None makes them follow the line rate."""
    rate_hai: _Gbps | None = 0.1
    ewma_gain: _Share = 1 / 256
    rp_timer: _Microseconds = 900
    rate_decrease_interval: _Microseconds = 4
    alpha_resume_interval: _Microseconds = 1
    fast_recovery_times: int = Field(default=1, ge=0, le=1_000_000)
    clamp_target_rate: bool = False
    u_target: float = Field(default=0.95, gt=0, le=10)
    mi_thresh: int = Field(default=0, ge=0, le=1_000_000)
    fast_react: bool = True
    dctcp_rate_ai: _Gbps = 1.0
    error_rate_per_link: float = Field(default=0.0, ge=0, lt=1)
    link_down: Annotated[LinkDown | None, BeforeValidator(_parsed_link_down)] = None
    # SimAI has no keys for the rest.
    enable_pfc: bool = True
    headroom_factor: Annotated[float, Field(ge=0, le=1000)] | None = 3
    """Times a port's rate and one-way delay. None is what keeps the port lossless."""
    retransmit_timeout: _Microseconds = 1000
    window_packets_per_hop: float = Field(default=1, ge=0, le=1000)
    """A window's round trip counts the links' delays, and this many packets' time at each."""


# Without a conf, these replace stock values that suit only some speeds and lengths of link.
_SOUND: Mapping[str, Any] = {
    "kmin_map": "1 400Gbps 800",
    "kmax_map": "1 400Gbps 3200",
    "pmax_map": "0.2",
    "buffer_size": None,
    "headroom_factor": None,
    "rate_ai": None,
    "rate_hai": None,
    "rp_timer": 55,
    # A packet and its answer each wait behind another packet, if traffic runs both ways.
    "window_packets_per_hop": 3,
}
_DCTCP_GAIN = 1 / 16  # It updates alpha once a round trip, and DCQCN every microsecond.

MODELLED_KEYS = tuple(name.upper() for name in Congestion.model_fields)
# With the stock value, which is what the packet engine does.
_FIXED_KEYS = {
    "USE_DYNAMIC_PFC_THRESHOLD": "1",
    "L2_ACK_INTERVAL": "1",
    "L2_BACK_TO_ZERO": "0",
    "MULTI_RATE": "0",
    "SAMPLE_FEEDBACK": "0",
}
WRITTEN_KEYS = ("FCT_OUTPUT_FILE", "PFC_OUTPUT_FILE")
_UNWRITTEN_KEYS = [
    "TRACE_OUTPUT_FILE",
    "SEND_OUTPUT_FILE",
    "QLEN_MON_FILE",
    "BW_MON_FILE",
    "RATE_MON_FILE",
    "CNP_MON_FILE",
]
# These steer ns-3's traces and clock, give way to the command line and the topology, or matter
# only in a mode that is refused or noted.
_IDLE_KEYS = [
    "FLOW_FILE",
    "TRACE_FILE",
    "TOPOLOGY_FILE",
    "DATA_RATE",
    "LINK_DELAY",
    "SIMULATOR_STOP_TIME",
    "ENABLE_TRACE",
    "MON_START",
    "MON_END",
    "QLEN_MON_START",
    "QLEN_MON_END",
    "QP_MON_INTERVAL",
    "QLEN_MON_INTERVAL",
    "BW_MON_INTERVAL",
    "PAUSE_TIME",
    "L2_CHUNK_SIZE",
    "INT_MULTI",
    "PINT_LOG_BASE",
    "PINT_PROB",
]
KNOWN_KEYS = {
    folded(key): key
    for key in (*MODELLED_KEYS, *_FIXED_KEYS, *WRITTEN_KEYS, *_UNWRITTEN_KEYS, *_IDLE_KEYS)
}
_FAULT_KEYS = ("LINK_DOWN", "ERROR_RATE_PER_LINK")


def checked_keys(given: Any) -> dict[str, str]:
    """From a mapping, or from a list of KEY=VALUE."""
    if not isinstance(given, Mapping):
        listed = [*map(str, given if isinstance(given, list | tuple) else [given])]
        for item in (each for each in listed if "=" not in each):
            raise InputError(f"cannot read {quoted(item)}", "Write it like RP_TIMER=55")
        given = dict(item.split("=", 1) for item in listed)
    for key in (key for key in given if folded(str(key)) not in KNOWN_KEYS):
        raise unknown_name("key", key, MODELLED_KEYS)
    return {KNOWN_KEYS[folded(key)]: str(value).strip() for key, value in given.items()}


def congestion_from(values: Mapping[str, str], is_stock: bool) -> Congestion:
    """What `values` leave out is as in the stock conf, or else suits any fabric."""
    given: dict[str, Any] = {
        key.lower(): text for key, text in values.items() if key in MODELLED_KEYS
    }
    try:
        mode = Congestion(**given).cc_mode
    except FieldError as error:
        name = error.key.partition(".")[0]
        named = FieldError(name.upper() + error.cause.removeprefix(error.key), error.fix)
        named.key = name.upper()
        raise named from None
    if is_stock:
        return Congestion(**given)
    by_mode: dict[CongestionControl, dict[str, Any]] = {
        CongestionControl.NONE: {"has_win": False},
        CongestionControl.DCTCP: {"ewma_gain": _DCTCP_GAIN},
    }
    return Congestion(**{**_SOUND, **by_mode.get(mode, {}), **given})


def at_speed(values: Mapping[float, float], gbps: float, scales: bool) -> float:
    """A map's value for a port. One that it lacks comes from the nearest speed that it has."""
    if _ANY_SPEED in values:
        return values[_ANY_SPEED]
    nearest = min(values, key=lambda listed: max(listed / gbps, gbps / listed))
    return values[nearest] * (gbps / nearest if scales else 1)


def lacks_speed(values: Mapping[float, float], gbps: float) -> bool:
    return _ANY_SPEED not in values and gbps not in values


def notes_with_packets(values: Mapping[str, str]) -> Iterator[str]:
    changed = [
        f"{key} {quoted(values[key])}"
        for key, stock in _FIXED_KEYS.items()
        if values.get(key, stock) != stock
    ]
    if changed:
        yield f"These keys may change timing and are not modelled: {', '.join(changed)}."
    yield from _notes_on_others(values)


def notes_without_packets(values: Mapping[str, str]) -> Iterator[str]:
    for key in _FAULT_KEYS:
        if not _is_off(values.get(key, "")):
            yield f"{key} {quoted(values[key])} is ignored, since it needs --engine packets."
    timing = [key for key in (*MODELLED_KEYS, *_FIXED_KEYS) if key not in _FAULT_KEYS]
    if unused := [key for key in timing if key in values]:
        yield (
            "Flows share links fairly here, with no queues, so these settings have no effect: "
            f"{first_few(unused, _KEYS_NAMED)}. They count under --engine packets."
        )
    yield from _notes_on_others(values)


def _notes_on_others(values: Mapping[str, str]) -> Iterator[str]:
    if outputs := [key for key in (*WRITTEN_KEYS, *_UNWRITTEN_KEYS) if key in values]:
        yield f"The conf's output files ({first_few(outputs, _KEYS_NAMED)}) are not written."
    if unknown := [key for key in values if folded(key) not in KNOWN_KEYS]:
        yield f"The conf's unknown keys ({first_few(unknown, _KEYS_NAMED)}) are ignored."

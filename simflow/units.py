"""Sizes, link speeds and times, to and from text."""

import re
from collections.abc import Sequence
from decimal import Decimal
from math import isqrt

from simflow.errors import InputError, quoted

MAX_SIZE_BYTES = 1 << 50
MIN_SPEED_GBPS, MAX_SPEED_GBPS = 1e-9, 1e9
MAX_LADDER_SIZES = 10_000
BENCH_SIZE_RANGE = (8, 8 << 30)
BYTES_PER_US_PER_GBPS = 125.0

_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,30}(?:\.\d{0,400})?|\.\d{1,400})(?:e[+-]?\d{1,3})?)\s*([a-zµμ/]*)",
    re.IGNORECASE | re.ASCII,
)
_SIZE_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgtp", start=1):
    _SIZE_UNITS |= {_prefix: 1024**_power, f"{_prefix}ib": 1024**_power}
    _SIZE_UNITS[f"{_prefix}b"] = 1000**_power
_COUNT_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_SPEED_UNIT = re.compile(r"([kmgt]i?|)(bit|b)(ps|/s|)", re.IGNORECASE)
_TIME_UNITS_US = {"s": "1e6", "ms": "1e3", "us": "1", "µs": "1", "μs": "1", "ns": "1e-3"}
_TIME_UNITS_US |= {"ps": "1e-6", "fs": "1e-9"}


def _split(text: str) -> tuple[Decimal, str] | None:
    # Decimal keeps 0.0005ms exactly 0.5 us, so that a written file reads back equal.
    match = _QUANTITY.fullmatch(text.strip())
    return (Decimal(match[1]), match[2]) if match else None


def parse_size(size: str | int) -> int:
    """Bytes in `1024`, `64K` or `16MiB` (binary) or in `1GB` (decimal)."""
    parts = _split(str(size))
    if parts is None or parts[1].lower() not in _SIZE_UNITS:
        raise InputError(f"{quoted(size)} is not a size", "Write it like 1024, 64K, 16MiB or 1GB")
    size_bytes = parts[0] * _SIZE_UNITS[parts[1].lower()]
    if not 0 <= size_bytes <= MAX_SIZE_BYTES:
        raise InputError(f"size {quoted(size)} is out of range", "Sizes run from 0 to 1 PiB")
    if size_bytes % 1 and (size_bytes < 1 or parts[1].lower() in ("", "b")):
        raise InputError(
            f"size {quoted(size)} is not a whole number of bytes", "Write it like 1500 or 1.5MiB"
        )
    return int(size_bytes)


def parse_speed_gbps(speed: str | float, bare_unit: str = "Gbps") -> float:
    """Gbit/s in `400Gbps` or `50GB/s`. A capital B means bytes; a bare number is `bare_unit`."""
    parts = _split(str(speed))
    unit_text = (parts[1] or bare_unit) if parts else ""
    unit = _SPEED_UNIT.fullmatch(unit_text + "b" if unit_text.upper() in ("G", "T") else unit_text)
    if parts is None or unit is None:
        raise InputError(
            f"{quoted(speed)} is not a link speed",
            "Write it like 400Gbps or 50GB/s; the units are bps, Kbps, Mbps, Gbps, Tbps and B/s "
            "with the same prefixes",
        )
    prefix = unit[1].lower()
    scale = (1024 if prefix.endswith("i") else 1000) ** " kmgt".index(prefix[:1] or " ")
    # GBPS is Gbps typed in capitals; GBps and GB/s are bytes.
    in_bytes = unit[2] == "B" and unit[3] != "PS"
    gbps = float(parts[0] * scale * (8 if in_bytes else 1) / 10**9)
    if gbps == 0:
        raise InputError(f"{quoted(speed)} is zero bandwidth", "Give the link a positive speed")
    if not MIN_SPEED_GBPS <= gbps <= MAX_SPEED_GBPS:
        raise InputError(
            f"link speed {quoted(speed)} is out of range", "Speeds run from 1bps to 1e9Gbps"
        )
    return gbps


def parse_ratio(ratio: str | float) -> float:
    """The number in `0.5`, `3:2` or `2%`."""
    text = str(ratio).strip()
    above, colon, below = (f"{text[:-1]}:100" if text.endswith("%") else text).partition(":")
    try:
        return float(above) / float(below if colon else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f"{quoted(ratio)} is not a ratio", "Write it like 0.5, 4:1 or 2%"
        ) from None


def parse_count(count: str | float) -> float:
    """The number in `15T`, `300B`, `1.5e13` or `2,000,000`. Prefixes are decimal."""
    parts = _split(re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", str(count)))
    if parts is None or parts[1].lower() not in _COUNT_POWERS:
        raise InputError(f"{quoted(count)} is not a count", "Write it like 15T, 300B or 1.5e13")
    return float(parts[0].scaleb(_COUNT_POWERS[parts[1].lower()]))


def parse_time_us(time: str, bare_unit: str = "us") -> float:
    """Microseconds in `0.0005ms`, `500ns` or `2us`; a bare number is `bare_unit`."""
    parts = _split(time)
    scale = _TIME_UNITS_US.get((parts[1] or bare_unit).lower()) if parts else None
    if parts is None or scale is None or not 0 <= parts[0] * Decimal(scale) <= 10**12:
        raise InputError(
            f"{quoted(time)} is not a time",
            "Write it like 0.0005ms or 500ns, from 0 to 1e6s; the units are s, ms, us, ns and ps",
        )
    return abs(float(parts[0] * Decimal(scale)))


def size_ladder(begin: str | int, end: str | int, factor: float = 2) -> list[int]:
    """The sizes that nccl-tests runs for `-b begin -e end -f factor`."""
    size, last = parse_size(begin), parse_size(end)
    if not 0 < size <= last:
        raise InputError(
            f"cannot step from {format_size(size)} up to {format_size(last)}",
            "Give -b a size of at least 1 and at most -e",
        )
    if not 1 < factor <= MAX_SIZE_BYTES:
        raise InputError(f"the size factor is {factor:g}", "Give -f a number above 1")
    sizes: list[int] = []
    while size <= last:
        if len(sizes) == MAX_LADDER_SIZES:
            raise InputError(f"that is over {MAX_LADDER_SIZES:,} sizes", "Raise -f")
        sizes.append(size)
        size = max(size + 1, int(size * factor))
    return sizes


def divisors(number: int) -> list[int]:
    """In rising order."""
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def format_size(size_bytes: float) -> str:
    """`16 MiB`, to four digits."""
    power = next((p for p in range(5, 0, -1) if size_bytes >= 1024**p), 0)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def format_decimal(number: float, power_of_ten: int = 0) -> str:
    """`number * 10**power_of_ten` in the fewest digits that read back equal, with no exponent."""
    return f"{Decimal(repr(float(number))).scaleb(power_of_ten).normalize():f}"


def format_speed(gbps: float) -> str:
    return f"{format_decimal(gbps)}Gbps"


def format_time(time_us: float) -> str:
    """A time in the unit that suits it."""
    if time_us >= 1e7:
        return f"{time_us / 1e6:.3f} s"
    return f"{time_us / 1e3:.3f} ms" if time_us >= 1e4 else f"{time_us:.2f} us"


def format_seconds(time_s: float) -> str:
    """A training step's time, or a part of it: `2.418 s`, `37.20 ms`."""
    return f"{time_s:,.3f} s" if time_s >= 1 else f"{time_s * 1e3:.2f} ms"


def format_usd(usd: float) -> str:
    """`$12.35M`, `$69,760`, `$0.412`."""
    for least, unit in ((1e9, "B"), (1e6, "M")):
        if usd >= least:
            return f"${usd / least:,.{max(0, 4 - len(str(int(usd / least))))}f}{unit}"
    return f"${usd:,.0f}" if usd >= 100 else f"${usd:.2f}" if usd >= 1 or not usd else f"${usd:.3g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 server`, `2,048 GPUs`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(names: Sequence[object], most: int) -> str:
    """`a, b and 3 more`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def bandwidth_gbs(size_bytes: float, time_us: float) -> float:
    """GB/s (10^9), and 0 for a transfer that takes no time."""
    return size_bytes / time_us / 1e3 if time_us > 0 else 0.0

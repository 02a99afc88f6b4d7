"""What nccl-tests printed, as text or JSON, before anything is inferred from it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from simflow.measure.logs.measurement import InfoLine

ELEMENT_BYTES = {
    name: size_bytes
    for size_bytes, names in {
        1: "char int8 uint8 f8e4m3 f8e5m2 fp8_e4m3 fp8_e5m2",
        2: "half float16 fp16 bfloat16 bf16",
        4: "int int32 uint32 float float32",
        8: "int64 uint64 double float64",
    }.items()
    for name in names.split()
}
_RELATIVE_SLACK = 1e-7


class Interval(NamedTuple):
    low: float
    high: float

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def overlaps(self, other: Self) -> bool:
        return self.low <= other.high and other.low <= self.high


class Rounded(NamedTuple):
    """A printed number, and how far the true one may lie from it."""

    value: float
    slack: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """NaN for text that is no finite number."""
        digits, _, exponent = text.lower().partition("e")
        try:
            value = float(text)
            last_place = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
        except (ValueError, OverflowError):
            return cls(math.nan, 0.0)
        if not math.isfinite(value):
            return cls(math.nan, 0.0)
        return cls(value, last_place / 2 + abs(value) * _RELATIVE_SLACK)

    @property
    def interval(self) -> Interval:
        return Interval(max(self.value - self.slack, 0.0), self.value + self.slack)

    def times(self, scale: float) -> "Rounded":
        return Rounded(round(self.value * scale, 9), self.slack * scale)


class MeasuredTime(NamedTuple):
    """The out-of-place or the in-place columns of a row."""

    time_us: Rounded
    algbw_gbs: Rounded
    busbw_gbs: Rounded
    check: float | None
    """The `#wrong` or `error` column; None for `N/A`."""

    def rate_gbs(self, size_bytes: int) -> Interval:
        """Where size / time lies. It has more digits than algbw on small rows."""
        shortest_us, longest_us = self.time_us.interval
        if not shortest_us > 0:
            return Interval(0.0, math.inf)
        return Interval(size_bytes / longest_us / 1e3, size_bytes / shortest_us / 1e3)

    def agrees_with(self, size_bytes: int) -> bool:
        """Whether algbw is size / time, as far as the rounding can tell."""
        return self.rate_gbs(size_bytes).overlaps(self.algbw_gbs.interval)


@dataclass(frozen=True)
class Row:
    line: int | None
    size_bytes: int
    count: int
    data_type: str
    reduction: str | None
    """`sum`, `none` and so on; None where the column is blank or absent."""
    root: int | None
    out_of_place: MeasuredTime | None
    in_place: MeasuredTime | None

    @property
    def timings(self) -> list[MeasuredTime]:
        return [timing for timing in (self.out_of_place, self.in_place) if timing is not None]

    @property
    def shares(self) -> int | None:
        """How many times `count` elements go into the size, if that is a whole number."""
        share_bytes = self.count * ELEMENT_BYTES.get(self.data_type, 0)
        if share_bytes <= 0 or self.size_bytes % share_bytes:
            return None
        return self.size_bytes // share_bytes


class Rank(NamedTuple):
    host: str
    group: int | None
    pid: int | None
    device_name: str


@dataclass
class Invocation:
    """One start of an nccl-tests program."""

    line: int | None = None
    program: str | None = None
    """As the program itself states it: `all_reduce_perf`."""
    echoed_program: str | None = None
    """From a command line above the run, which may belong to something else."""
    options: dict[str, int] = field(default_factory=dict)
    """By the names in `options.py`."""
    ranks: dict[int, Rank] = field(default_factory=dict)
    ranks_repeat: bool = False
    ranks_elided: bool = False
    columns: tuple[str, ...] = ()
    rows: list[Row] = field(default_factory=list)
    nccl_version: str | None = None
    nccl_settings: dict[str, str] = field(default_factory=dict)
    info_lines: list[InfoLine] = field(default_factory=list)
    wrong_results: bool = False
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_rank(self, number: int, rank: Rank) -> None:
        self.ranks_repeat |= self.ranks.setdefault(number, rank) != rank


def version_name(code: int) -> str:
    """22902 is 2.29.2. Up to 2.8 the code had four digits."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"

"""What all plots share, such as log axes. A plot is Plotly's JSON, which static/plots.js draws."""

import math
import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby, pairwise
from typing import Any, TypeVar

from simflow.report.table import printable
from simflow.units import format_size, format_time

Json = dict[str, Any]

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
PALETTE = (BLUE, "#e69f00", GREEN, PURPLE, "#56b4e9", VERMILION, "#000000")
GREY, INK = "#6b7280", "#1f2937"


def literal(text: str) -> str:
    """Text in which Plotly finds neither tags nor %{templates}."""
    shown = text if text.isprintable() else printable(text)
    return escape(shown, quote=False).replace("%{", "&#37;{")


def plotted(number: float | None) -> float | None:
    """Six digits keep a page small. None is a gap; JSON has no infinity."""
    return float(f"{number:.6g}") if number is not None and math.isfinite(number) else None


def time_text(time_us: float) -> str:
    return with_micro_sign(format_time(time_us))


def with_micro_sign(text: str) -> str:
    return re.sub(r"(?<=\d) us\b", " µs", text)


_MOST_TICKS = 7
"""As many as fit across a phone."""
_TIME_UNITS_US = (("s", 1e6), ("ms", 1e3), ("µs", 1.0), ("ns", 1e-3))

T = TypeVar("T")


class SizeAxis:
    """Each size owns the stretch of the axis that is nearer to it than to its neighbours."""

    def __init__(self, sizes_bytes: Sequence[int]) -> None:
        self.sizes_bytes = sizes_bytes
        octaves = [math.log2(size) for size in sizes_bytes]
        middles = ((left + right) / 2 for left, right in pairwise(octaves))
        self._edge_octaves = [octaves[0] - 0.6, *middles, octaves[-1] + 0.6]

    def layout(self) -> Json:
        low, high = self._edge_octaves[0], self._edge_octaves[-1]
        # Each step divides 10, so that 1 KiB, 1 MiB and 1 GiB are always among the ticks.
        step = next((step for step in (1, 2, 5) if (high - low) / step <= _MOST_TICKS), 10)
        ticks = [2**n for n in range(math.ceil(low), math.floor(high) + 1) if n % step == 0]
        if len(self.sizes_bytes) == 1:
            ticks = [*self.sizes_bytes]
        labels = [format_size(tick) for tick in ticks]
        return _log_axis("size", 2**low, 2**high, ticks, labels)

    def stretches(self, values: Sequence[T]) -> Iterator[tuple[T, float, float]]:
        """Given a value for each size, each run of equal ones and its two ends in bytes."""
        first = 0
        for value, same in groupby(values):
            end = first + len(list(same))
            yield value, 2 ** self._edge_octaves[first], 2 ** self._edge_octaves[end]
            first = end

    def fraction(self, size_bytes: float) -> float:
        """How far along the axis a size is."""
        low, high = self._edge_octaves[0], self._edge_octaves[-1]
        return round((math.log2(size_bytes) - low) / (high - low), 4)


def time_axis(shortest_us: float, longest_us: float) -> Json:
    low_us, high_us = shortest_us / 1.6, longest_us * 1.6
    decades = range(math.floor(math.log10(low_us)), math.ceil(math.log10(high_us)))
    spread = high_us / low_us
    multiples = (1, 2, 3, 5, 7) if spread < 10 else (1, 2, 5) if spread < 300 else (1,)
    ticks_us = [multiple * 10.0**decade for decade in decades for multiple in multiples]
    return _log_axis("time", low_us, high_us, ticks_us, [_round_time(us) for us in ticks_us])


def linear_time_axis(title: str, first_us: float, last_us: float) -> tuple[Json, float]:
    """And the length of its unit in microseconds."""
    name, unit_us = time_unit(last_us)
    spare_us = (last_us - first_us) / 100 or unit_us
    ends = [first_us / unit_us, (last_us + spare_us) / unit_us]
    return {"title": {"text": f"{title} ({name})", "standoff": 6}, "range": ends}, unit_us


def time_unit(time_us: float) -> tuple[str, float]:
    """The name of the unit that suits a time, and its length in microseconds."""
    return next((unit for unit in _TIME_UNITS_US if time_us >= unit[1]), _TIME_UNITS_US[-1])


def _round_time(time_us: float) -> str:
    name, unit_us = time_unit(time_us)
    return f"{time_us / unit_us:g} {name}"


def _log_axis(
    title: str, low: float, high: float, ticks: Sequence[float], labels: Sequence[str]
) -> Json:
    return {
        "title": {"text": title, "standoff": 8},
        "type": "log",
        "range": [round(math.log10(low), 4), round(math.log10(high), 4)],
        "tickvals": ticks,
        "ticktext": labels,
    }

"""The plots of one collective against size: bandwidth, time, error and load."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from typing import Self

from simflow.report.html.plotting import (
    BLUE,
    GREY,
    PALETTE,
    VERMILION,
    Json,
    SizeAxis,
    literal,
    plotted,
    time_axis,
)
from simflow.results.collectives import BenchRow, OpResult
from simflow.results.measured import ComparedSize
from simflow.units import bandwidth_gbs, format_size

Row = BenchRow | ComparedSize


@dataclass(frozen=True)
class SizeSeries:
    rows: Sequence[Row]
    bus_factor: float

    @classmethod
    def of(cls, rows: Sequence[Row], bus_factor: float) -> Self:
        """Without the rows of 0 bytes, which have no place on a log axis."""
        sending = (row for row in rows if row.bytes)
        return cls(sorted(sending, key=lambda row: row.bytes), bus_factor)

    def bound_busbw_gbs(self, row: Row) -> float | None:
        return self.bus_factor * bandwidth_gbs(row.bytes, row.bound_us) or None

    def regimes(self) -> list[list[Row]]:
        """The runs of sizes that share an algorithm, a protocol and a limit."""
        alike = groupby(
            self.rows, lambda row: (row.algorithm, row.protocol, row.bottleneck.partition(";")[0])
        )
        return [list(rows) for _, rows in alike]


def series_of_ops(ops: Sequence[OpResult]) -> list[tuple[list[OpResult], SizeSeries]]:
    """The ops of each collective and group, and a series of the slowest at each size."""
    kinds: dict[object, list[OpResult]] = {}
    for op in ops:
        kinds.setdefault((op.collective, op.group, op.group_size), []).append(op)
    return [(alike, _slowest_by_size(alike)) for alike in kinds.values()]


def _slowest_by_size(ops: Sequence[OpResult]) -> SizeSeries:
    slowest = {op.bytes: op for op in sorted(ops, key=lambda op: op.time_us)}
    return SizeSeries.of([*slowest.values()], ops[0].collective.bus_factor(ops[0].group_size))


Values = Sequence[float | None]

_MOST_MARKERS = 100
_BAND_NAME, _BAND_COLOUR = "9 in 10 healthy runs", "rgba(86,180,233,0.3)"
_TIER_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x")
_CURVE_STYLES = {
    "measured": (VERMILION, "diamond", "solid"),
    "simulated": (BLUE, "circle", "solid"),
    "bound": (GREY, "square-open", "dash"),
}


def size_plots(series: SizeSeries) -> dict[str, Json]:
    """By caption. A plot with nothing to show is left out."""
    if not series.rows:
        return {}
    axis = SizeAxis([row.bytes for row in series.rows])
    plots = {
        "Bus bandwidth": _busbw(series, axis),
        "Time": _time(series, axis),
        "Error of the simulated time (below 0, the run was slower)": _error(series, axis),
        "Load on the busiest link of each tier": _load(series, axis),
    }
    return {caption: plot for caption, plot in plots.items() if plot}


def _busbw(series: SizeSeries, axis: SizeAxis) -> Json:
    rows = series.rows
    curves: dict[str, Values] = {
        "measured": [row.measured_busbw_gbs for row in rows if isinstance(row, ComparedSize)],
        "simulated": [
            row.simulated_busbw_gbs if isinstance(row, ComparedSize) else row.busbw_gbs
            for row in rows
        ],
        "bound": [series.bound_busbw_gbs(row) for row in rows],
    }
    y_axis = {"title": {"text": "busbw (GB/s)"}, "rangemode": "tozero"}
    plot = _plot(series, axis, _curves(axis, curves), y_axis, "{:,.2f} GB/s")
    plot["data"][:0] = _busbw_band(series, axis, curves["simulated"], curves["bound"])
    return plot


def _busbw_band(series: SizeSeries, axis: SizeAxis, simulated: Values, bound: Values) -> list[Json]:
    """An error of e in time is one of e in the measured bandwidth. No run beats the bound."""
    outline: list[tuple[float | None, float | None]] = []
    errors = [row.expected_error_p90 for row in series.rows]
    points = zip(errors, axis.sizes_bytes, simulated, bound, strict=True)
    for _, alike in groupby(points, lambda point: point[0] is None):
        spans = [
            (size, gbs * max(1 - error, 0), max(gbs, min(gbs * (1 + error), most_gbs or math.inf)))
            for error, size, gbs, most_gbs in alike
            if error and gbs
        ]
        outline += [(size, low) for size, low, _ in spans]
        outline += [(size, high) for size, _, high in reversed(spans)] + [(None, None)] * bool(
            spans
        )
    return _band([plotted(x) for x, _ in outline], [plotted(y) for _, y in outline])


def _time(series: SizeSeries, axis: SizeAxis) -> Json | None:
    rows = series.rows
    curves: dict[str, Values] = {
        "measured": [row.measured_us or None for row in rows if isinstance(row, ComparedSize)],
        "simulated": [
            (row.simulated_us if isinstance(row, ComparedSize) else row.time_us) or None
            for row in rows
        ],
        "bound": [row.bound_us or None for row in rows],
    }
    lines = _curves(axis, curves)
    times_us = {line["name"]: [us for us in line["y"] if us] for line in lines}
    if not times_us:
        return None
    # The bound has no latency and falls to picoseconds, which would flatten the other curves.
    floor_us = min(times_us.get("simulated", [0])) / 10
    shortest_us = min(
        min(max(min(times), floor_us), max(times)) if name == "bound" else min(times)
        for name, times in times_us.items()
    )
    y_axis = time_axis(shortest_us, max(map(max, times_us.values())))
    return _plot(series, axis, lines, y_axis, "{:,.2f} µs")


def _error(series: SizeSeries, axis: SizeAxis) -> Json | None:
    errors = [100 * row.error for row in series.rows if isinstance(row, ComparedSize)]
    if not errors:
        return None
    y_axis = {
        "title": {"text": "error (% of measured time)"},
        "autorangeoptions": {"include": [-10, 10]},
        "zerolinecolor": GREY,
    }
    plot = _plot(series, axis, [_line(axis, "error", errors, "#000000")], y_axis, "{:+.1f}%")
    plot["data"][:0] = _expected_error_band(series, axis)
    return plot


def _expected_error_band(series: SizeSeries, axis: SizeAxis) -> list[Json]:
    x: list[float | None] = []
    y: list[float | None] = []
    for error, left, right in axis.stretches([row.expected_error_p90 for row in series.rows]):
        if error is not None:
            x += map(plotted, (left, right, right, left, None))
            y += map(plotted, (100 * error, 100 * error, -100 * error, -100 * error, None))
    return _band(x, y)


def _band(x: Values, y: Values) -> list[Json]:
    band = {"name": _BAND_NAME, "x": x, "y": y, "mode": "none", "hoverinfo": "skip"}
    return [band | {"fill": "toself", "fillcolor": _BAND_COLOUR}] if x else []


def _load(series: SizeSeries, axis: SizeAxis) -> Json | None:
    loads = [{load.tier: 100 * load.peak_utilization for load in row.tiers} for row in series.rows]
    tiers = dict.fromkeys(tier for load in loads for tier in load)
    lines = [
        _line(axis, tier, [load.get(tier) for load in loads], colour, symbol)
        for tier, colour, symbol in zip(tiers, cycle(PALETTE), cycle(_TIER_SYMBOLS))
    ]
    y_axis = {
        "title": {"text": "peak utilization (%)"},
        "autorangeoptions": {"include": [0, 103]},
        "rangemode": "tozero",
    }
    return _plot(series, axis, lines, y_axis, "{:.1f}%") if lines else None


def _curves(axis: SizeAxis, curves: Mapping[str, Values]) -> list[Json]:
    lines = (_line(axis, name, values, *_CURVE_STYLES[name]) for name, values in curves.items())
    return [line for line in lines if any(value is not None for value in line["y"])]


def _line(
    axis: SizeAxis,
    name: str,
    values: Values,
    colour: str,
    symbol: str = "circle",
    dash: str = "solid",
) -> Json:
    marked = len(values) <= (_MOST_MARKERS if dash == "solid" else 1)
    return {
        "name": literal(name),
        "x": axis.sizes_bytes,
        "y": [plotted(value) for value in values],
        "mode": "lines+markers" if marked else "lines",
        "line": {"color": colour, "dash": dash},
        "marker": {"symbol": symbol, "size": 6 if len(values) > 1 else 11},
    }


def _plot(
    series: SizeSeries, axis: SizeAxis, lines: list[Json], y_axis: Json, value_format: str
) -> Json:
    methods = [literal(f"{row.algorithm} {row.protocol}".strip()) for row in series.rows]
    hover = [
        f"<b>{format_size(size)}</b>, {method}"
        + "".join(
            f"<br>{line['name']}: {value_format.format(line['y'][index])}"
            for line in lines
            if line["y"][index] is not None
        )
        for index, (size, method) in enumerate(zip(axis.sizes_bytes, methods, strict=True))
    ]
    return {
        "data": lines,
        "layout": {"xaxis": axis.layout(), "yaxis": y_axis},
        "hover": hover,
        "bands": [
            {"label": method, "left": axis.fraction(left), "right": axis.fraction(right)}
            for method, left, right in axis.stretches(methods)
        ],
    }

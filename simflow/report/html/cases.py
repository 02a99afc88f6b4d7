"""A sweep's cases on a page: a table by column, and a plot for each of train, bench and run."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import inf
from typing import Any, NamedTuple

import numpy as np

from simflow.report.html.plotting import (
    BLUE,
    PALETTE,
    VERMILION,
    Json,
    SizeAxis,
    literal,
    plotted,
    time_unit,
)
from simflow.report.study_text import HEADLINE_COLUMNS
from simflow.report.table import printable

MAX_CASES_SHOWN = 100_000
MOST_POINTS = 3000
"""In a trace. A browser draws that many at once, and more would only cover each other."""
_MOST_HOVER_CHARACTERS = 60
_MOST_HOVER_INPUTS = 12
# Each kind of case's measure of speed: its title, and -1 where less is better.
_SPEEDS = {
    "tokens_per_s": ("tokens/s", 1),
    "busbw_gbs": ("busbw (GB/s)", 1),
    "total_us": ("total time (µs)", -1),
}


class CaseTable:
    """`inputs` name the columns that came from the matrix."""

    def __init__(
        self, title: str, inputs: Sequence[str], records: Iterable[Mapping[str, Any]]
    ) -> None:
        self.title = title
        self.cells: dict[str, list[Any]] = {}
        for record in islice(records, MAX_CASES_SHOWN):
            for name, value in record.items():
                cell = sys.intern(value) or None if isinstance(value, str) else value
                self.cells.setdefault(name, []).append(cell)
        self.count = len(self.cells["case"])
        self.varied = [name for name in inputs if len(set(self.cells[name])) > 1]
        self.common = {name: self.cells[name][0] for name in inputs if name not in self.varied}

    def having(self, *names: str) -> list[int]:
        """The indices of the cases with all these results."""
        if not all(name in self.cells for name in names):
            return []
        columns = [self.cells[name] for name in names]
        return [i for i in range(self.count) if all(each[i] is not None for each in columns)]

    def columns(self) -> list[Json]:
        """The main results first, so that they show without scrolling."""
        first = ["case", "status", *HEADLINE_COLUMNS, *self.varied, "reason"]
        names = [name for name in dict.fromkeys([*first, *self.cells]) if name in self.cells]
        return [
            _column(name, self.cells[name])
            for name in names
            if name not in self.common and any(cell is not None for cell in self.cells[name])
        ]


def _column(name: str, cells: list[Any]) -> Json:
    """A column of text lists each text once, and its cells are indices into those."""
    if not any(isinstance(cell, str | bool) for cell in cells):
        return {"name": name, "cells": [plotted(c) if isinstance(c, float) else c for c in cells]}
    index = {text: number for number, text in enumerate(dict.fromkeys(cells))}
    return {
        "name": name,
        "texts": ["" if text is None else printable(str(text)) for text in index],
        "cells": [None if cell is None else index[cell] for cell in cells],
    }


class CasePlot(NamedTuple):
    caption: str
    figure: Json
    remark: str


def case_plots(table: CaseTable) -> Iterator[CasePlot]:
    for plot, names in (
        (_speed_against_memory, ("peak_memory_gb", "tflops_per_gpu")),
        (_bandwidth_against_size, ("bytes", "busbw_gbs")),
        (_time_against_traffic, ("exposed_us", "total_us")),
        *((_speed_against_cost, ("cost_usd", speed)) for speed in _SPEEDS),
    ):
        points = _Points(table, *names)
        if plot is _speed_against_cost and len({points.x[i] for i in table.having(*names)}) < 2:
            continue
        # A size of 0 has no place on a log axis.
        if cases := [i for i in table.having(*names) if points.x[i] or names[0] != "bytes"]:
            caption, figure = plot(points, cases)
            remark = f"Of cases that overlap, one is drawn: {points.left_out:,} are left out."
            yield CasePlot(caption, figure, remark * bool(points.left_out))


class _Points:
    def __init__(self, table: CaseTable, x: str, y: str) -> None:
        self.table, self.names = table, (y, x)
        self.x, self.y = table.cells.get(x, []), table.cells.get(y, [])
        self.left_out = 0

    def trace(
        self, name: str, cases: Sequence[int], colour: str, mode: str = "markers", unit: float = 1
    ) -> Json:
        shown = self._thinned(cases)
        self.left_out += len(cases) - len(shown)
        return {
            "type": "scatter",
            "mode": mode,
            "name": literal(name),
            "x": [plotted(self.x[i] / unit) for i in shown],
            "y": [plotted(self.y[i] / unit) for i in shown],
            "hovertext": [self._hover(i) for i in shown],
            "marker": {"color": colour, "size": 7 if len(shown) < 500 else 4, "opacity": 0.75},
            "line": {"color": colour, "width": 1.5},
        }

    def _thinned(self, cases: Sequence[int]) -> Sequence[int]:
        """The highest in each cell of a grid that is coarse enough."""
        if len(cases) <= MOST_POINTS:
            return cases
        by_height = sorted(cases, key=lambda i: -self.y[i])
        places = np.array([(self.x[i], self.y[i]) for i in by_height], np.float64)
        if self.names[1] == "bytes":
            places[:, 0] = np.log2(places[:, 0])
        places = (places - places.min(axis=0)) / np.maximum(np.ptp(places, axis=0), 1e-300)
        for cells in (400, 200, 140, 100, 70, 50):
            first = np.unique((places * cells).round() @ [cells + 1, 1], return_index=True)[1]
            if len(first) <= MOST_POINTS:
                break
        return [by_height[index] for index in first]

    def _hover(self, index: int) -> str:
        cells = self.table.cells
        lines = [f"<b>case {cells['case'][index]}</b>"]
        lines += [f"{name}: {cells[name][index]:,.6g}" for name in self.names]
        inputs = [name for name in self.table.varied if cells[name][index] is not None]
        for name in inputs[:_MOST_HOVER_INPUTS]:
            lines.append(literal(f"{name}: {cells[name][index]}"[:_MOST_HOVER_CHARACTERS]))
        return "<br>".join(lines)


def _speed_against_memory(points: _Points, cases: list[int]) -> tuple[str, Json]:
    status = points.table.cells["status"]
    fitting, too_large = ([i for i in cases if status[i] == each] for each in ("ok", "oom"))
    front, fastest = [], -inf
    for index in sorted(fitting, key=lambda i: (points.x[i], -points.y[i])):
        if points.y[index] > fastest:
            front.append(index)
            fastest = points.y[index]
    traces = [
        points.trace("out of memory", too_large, VERMILION),
        points.trace("fits", fitting, BLUE),
        points.trace("fastest for its memory", front, PALETTE[-1], "lines"),
    ]
    traces[0]["marker"]["symbol"] = "x-open"
    traces[2]["line"]["shape"] = "hv"
    memory, memories_gb = _axis("peak memory of a GPU (GiB)"), [points.x[i] for i in cases]
    if max(memories_gb) > 20 * min(memories_gb):
        memory |= {"type": "log", "dtick": "D2", "tickformat": ",~g"}
    return "Speed against memory", _figure(traces, memory, _axis("model TFLOP/s per GPU"))


def _bandwidth_against_size(points: _Points, cases: list[int]) -> tuple[str, Json]:
    """A line for each set of the other inputs, or if those are many, a colour a collective."""
    cells, cases = points.table.cells, sorted(cases, key=points.x.__getitem__)
    names = [
        n for n in points.table.varied if n != "size" and len({cells[n][i] for i in cases}) > 1
    ]
    mode = "lines+markers"
    if len({tuple(cells[name][i] for name in names) for i in cases}) > len(PALETTE):
        names, mode = ["collective"], "markers"
    series: dict[str, list[int]] = {}
    for i in cases:
        words = (f"{name} {cells[name][i]}" for name in names if cells[name][i] is not None)
        series.setdefault(", ".join(words) or "busbw", []).append(i)
    traces = [
        points.trace(name[:_MOST_HOVER_CHARACTERS], own, PALETTE[index % len(PALETTE)], mode)
        for index, (name, own) in enumerate(series.items())
    ]
    sizes = SizeAxis(sorted({points.x[i] for i in cases})).layout()
    return "Bus bandwidth against size", _figure(traces, sizes, _axis("busbw (GB/s)"))


def _time_against_traffic(points: _Points, cases: list[int]) -> tuple[str, Json]:
    unit, unit_us = time_unit(max(points.y[i] for i in cases))
    traces = [points.trace("workloads", cases, BLUE, unit=unit_us)]
    axes = _axis(f"exposed communication ({unit})"), _axis(f"total time ({unit})")
    return "A workload's time against its exposed communication", _figure(traces, *axes)


def _speed_against_cost(points: _Points, cases: list[int]) -> tuple[str, Json]:
    (speed, _), status = points.names, points.table.cells["status"]
    title, sign = _SPEEDS[speed]
    fitting, front, best = [i for i in cases if status[i] == "ok"], [], -inf
    for index in sorted(fitting, key=lambda i: (points.x[i], -sign * points.y[i])):
        if sign * points.y[index] > best:
            front.append(index)
            best = sign * points.y[index]
    traces = [
        points.trace("cases that run", fitting, BLUE),
        points.trace("fastest for its cost", front, PALETTE[-1], "lines"),
    ]
    traces[1]["line"]["shape"] = "hv"
    cost = _axis("cost of the network ($)")
    return "Speed against the network's cost", _figure(traces, cost, _axis(title))


def _axis(title: str) -> Json:
    return {"title": {"text": title, "standoff": 8}, "rangemode": "tozero"}


def _figure(traces: list[Json], x: Json, y: Json) -> Json:
    axes = {"xaxis": x | {"fixedrange": False}, "yaxis": y | {"fixedrange": False}}
    layout = axes | {"dragmode": "zoom", "height": 440}
    return {"data": [each for each in traces if each["x"]], "layout": layout}

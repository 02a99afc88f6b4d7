"""Where a heat map's cells and labels go, and their colours."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from simflow.results.acceptance import HeatCell, HeatMap

SHADES = {0.9: "#2f7fb8", 0.8: "#9cc6e2", 0.6: "#f6cf7d", 0.4: "#ec9340", 0.0: "#c0400e"}
"""From this share of the typical bandwidth up."""
FAILED = "#111827"
DARK = (SHADES[0.9], SHADES[0.0], FAILED)

_SIDE, _LARGEST_CELL, _LEAST_ROW, _CHARACTER, _LONGEST_NAME = 1040, 46, 18, 6.8, 28
_LEAST_CELL_FOR_NAMES, _LEAST_CELL_FOR_FIGURES, _LEAST_MARK = 12, 28, 6
_MOST_TOOLTIPS = 2000


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    figure: str
    tooltip: str


class Drawing(NamedTuple):
    """In pixels, from the first cell's corner."""

    left: float
    top: float
    width: float
    height: float
    boxes: list[Box]
    paths: dict[str, str]
    """By colour: the cells that are too many to be drawn one by one."""
    rows: list[tuple[float, str]]
    columns: list[tuple[float, str]]
    dividers: list[float]


def drawing(heat: HeatMap) -> Drawing:
    across = min(_SIDE / len(heat.columns), _LARGEST_CELL)
    down = across if heat.rows == heat.columns else max(across, _LEAST_ROW)
    boxes, paths = [], defaultdict[str, list[str]](list)
    for rank, cell in enumerate(sorted(heat.cells, key=lambda cell: cell.gbs)):
        x, y, colour = cell.column * across, cell.row * down, _colour(cell, heat)
        if rank < _MOST_TOOLTIPS and (cell.is_slow or len(heat.cells) <= _MOST_TOOLTIPS):
            width, height = (max(side, _LEAST_MARK * cell.is_slow) for side in (across, down))
            value = f"{cell.gbs:.3g} GB/s" if cell.gbs else "failed"
            tooltip = f"{heat.rows[cell.row]}, {heat.columns[cell.column]}: {value}"
            figure = value.split()[0][:4] * (across >= _LEAST_CELL_FOR_FIGURES)
            x, y = x + (across - width) / 2, y + (down - height) / 2
            boxes.append(
                Box(
                    round(x, 1),
                    round(y, 1),
                    round(width, 1),
                    round(height, 1),
                    colour,
                    figure,
                    tooltip,
                )
            )
        else:
            side = max(across, 1.5)
            paths[colour].append(f"M{x:.1f} {y:.1f}h{side:.1f}v{max(down, 1.5):.1f}h-{side:.1f}z")
    columns = _labels(heat.columns, heat.groups, across)
    rows = columns if heat.rows == heat.columns else _labels(heat.rows, [], down)
    return Drawing(
        _margin(rows),
        _margin(columns),
        round(across * len(heat.columns), 1),
        round(down * len(heat.rows), 1),
        boxes[::-1],
        {colour: "".join(own) for colour, own in paths.items()},
        rows,
        columns,
        [round(first * across, 1) for first, _ in heat.groups[1:]],
    )


def _colour(cell: HeatCell, heat: HeatMap) -> str:
    shades = (colour for least, colour in SHADES.items() if cell.gbs >= least * heat.typical_gbs)
    return next(shades) if cell.gbs else FAILED


def _labels(
    names: list[str], groups: list[tuple[int, str]], side: float
) -> list[tuple[float, str]]:
    """Where there is no room for each name, a group's, or else one in every few."""
    middles = [(index + 0.5, name) for index, name in enumerate(names)]
    if side < _LEAST_CELL_FOR_NAMES and groups:
        ends = pairwise([*groups, (len(names), "")])
        middles = [((first + end) / 2, name) for (first, name), (end, _) in ends]
    labels: list[tuple[float, str]] = []
    for middle, name in middles:
        if not labels or middle * side - labels[-1][0] >= _LEAST_CELL_FOR_NAMES - 0.1:
            short = name if len(name) <= _LONGEST_NAME else "\u2026" + name[1 - _LONGEST_NAME :]
            labels.append((round(middle * side, 1), short))
    return labels


def _margin(labels: list[tuple[float, str]]) -> int:
    return round(max(len(name) for _, name in labels) * _CHARACTER) + 10

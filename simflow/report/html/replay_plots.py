"""A replay's ranks against time, with the critical path above them."""

from collections.abc import Iterator, Sequence

from simflow.report.html.plotting import (
    BLUE,
    GREEN,
    GREY,
    PALETTE,
    PURPLE,
    Json,
    literal,
    plotted,
    time_unit,
)
from simflow.report.replay_text import step_name
from simflow.results.replay import CriticalStep, RankLane, ReplayResult
from simflow.units import format_time

_COLOURS = {
    "compute": BLUE,
    "waiting": PALETTE[1],
    "transfer": GREEN,
    "host": PURPLE,
    "idle": "#c9ced6",
    "start": GREY,
}
# A rank's row has its compute above, and its collectives below.
_OFFSETS = {"compute": -0.42, "waiting": 0.02, "transfer": 0.02}
_PATH = "critical path"
_MOST_STEPS = 4000


def timelines(result: ReplayResult) -> Iterator[tuple[str, Json]]:
    total_us = max(result.simulated_us, result.measured_us or 0) or 1
    unit, unit_us = time_unit(total_us)
    for view, lanes in result.lanes().items():
        path = result.critical_path if view == "simulated" else []
        rows = [*[_PATH] * bool(path), *dict.fromkeys(f"rank {lane.rank}" for lane in lanes)]
        bars = [_lane_bars(kind, lanes, unit_us) for kind in _OFFSETS]
        longest = sorted(path, key=lambda step: -step.time_us)[:_MOST_STEPS]
        bars += [
            _path_bars(kind, longest, unit_us) for kind in dict.fromkeys(s.kind for s in longest)
        ]
        x_axis = {"title": {"text": f"time ({unit})", "standoff": 8}, "fixedrange": False}
        layout = {
            "xaxis": x_axis | {"range": [0, total_us / unit_us]},
            "yaxis": {"categoryarray": rows, "autorange": "reversed", "showgrid": False},
            "barmode": "overlay",
            "dragmode": "zoom",
            "height": 142 + 34 * len(rows),
        }
        yield view, {"data": bars, "layout": layout}


def _lane_bars(kind: str, lanes: Sequence[RankLane], unit_us: float) -> Json:
    spans = [
        (f"rank {lane.rank}", start_us, end_us - start_us, kind)
        for lane in lanes
        if lane.kind == kind
        for start_us, end_us in zip(lane.start_us, lane.end_us, strict=True)
    ]
    return _bars(kind, spans, unit_us) | {"width": 0.4, "offset": _OFFSETS[kind]}


def _path_bars(kind: str, path: Sequence[CriticalStep], unit_us: float) -> Json:
    spans = [(_PATH, s.start_us, s.time_us, step_name(s)) for s in path if s.kind == kind]
    return _bars(kind, spans, unit_us) | {
        "width": 0.7,
        "offset": -0.35,
        "showlegend": kind not in _OFFSETS,
    }


def _bars(kind: str, spans: Sequence[tuple[str, float, float, str]], unit_us: float) -> Json:
    return {
        "type": "bar",
        "orientation": "h",
        "name": "late start" if kind == "start" else kind,
        "legendgroup": kind,
        "y": [row for row, *_ in spans],
        "base": [plotted(start_us / unit_us) for _, start_us, *_ in spans],
        "x": [plotted(time_us / unit_us) for *_, time_us, _ in spans],
        "hovertext": [f"{literal(name)}: {format_time(time_us)}" for *_, time_us, name in spans],
        "marker": {"color": _COLOURS[kind], "line": {"color": _COLOURS[kind], "width": 0.3}},
    }

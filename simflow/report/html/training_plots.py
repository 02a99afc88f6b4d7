"""Where a training step's time and memory go."""

from simflow.report.html.plotting import GREY, PALETTE, Json, plotted, time_unit
from simflow.report.training_summary import memory_parts_gb, time_parts_s
from simflow.results.training import TrainResult
from simflow.units import format_seconds

_MOST_LABELLED_STAGES = 16


def breakdown_plot(result: TrainResult) -> Json:
    parts_s, step_s = time_parts_s(result), result.step_time_s
    unit, unit_us = time_unit(step_s * 1e6)
    colours = {"compute": PALETTE[0], "bubble": GREY}
    bars = {
        "type": "bar",
        "orientation": "h",
        "name": "time",
        "y": list(parts_s),
        "x": [plotted(time_s * 1e6 / unit_us) for time_s in parts_s.values()],
        "text": [f"{format_seconds(s)} ({s / step_s:.1%})" for s in parts_s.values()],
        "textposition": "auto",
        "textangle": 0,
        "hoverinfo": "skip",
        "marker": {"color": [colours.get(name, PALETTE[1]) for name in parts_s]},
    }
    layout = {
        "xaxis": {
            "title": {"text": f"time in a step ({unit})", "standoff": 8},
            "range": [0, step_s * 1e6 / unit_us],
        },
        "yaxis": {"autorange": "reversed", "showgrid": False, "ticksuffix": " "},
        "showlegend": False,
        "margin": {"l": 72, "r": 16, "t": 8, "b": 48},
        "height": 56 + 34 * len(parts_s),
    }
    return {"data": [bars], "layout": layout}


def memory_plot(result: TrainResult) -> Json:
    stages = [memory_parts_gb(memory) for memory in result.memory_parts]
    bars = [
        {
            "type": "bar",
            "name": name,
            "x": list(range(len(stages))),
            "y": [plotted(parts[name]) for parts in stages],
            "hovertext": [
                f"<b>stage {stage}</b><br>{name}: {stages[stage][name]:,.2f} of {total_gb:,.2f} GiB"
                for stage, total_gb in enumerate(result.memory_per_stage_gb)
            ],
            "marker": {"color": colour},
        }
        for name, colour in zip(stages[0], PALETTE, strict=False)
    ]
    spare = max(4 - len(stages), 0) / 2  # Keeps a lone bar from filling the plot.
    ends = [-0.5 - spare, len(stages) - 0.5 + spare]
    lines = [
        _level("capacity", result.gpu_memory_gb, ends, "solid"),
        _level("needed", result.needed_memory_gb, ends, "dash"),
    ]
    x_axis: Json = {
        "title": {"text": "pipeline stage", "standoff": 8},
        "range": ends,
        "showgrid": False,
    }
    if len(stages) <= _MOST_LABELLED_STAGES:
        x_axis["tickvals"] = list(range(len(stages)))
    y_axis = {
        "title": {"text": "GiB per GPU"},
        "range": [0, 1.06 * max(result.gpu_memory_gb, result.needed_memory_gb)],
    }
    layout = {"xaxis": x_axis, "yaxis": y_axis, "barmode": "stack", "height": 400}
    # On top, since on a phone it takes several lines, which would cover the axis's title.
    layout["legend"] = {"orientation": "h", "traceorder": "normal", "y": 1.02, "yanchor": "bottom"}
    layout["margin"] = {"l": 72, "r": 16, "t": 32, "b": 48}
    return {"data": [*bars, *lines], "layout": layout}


def _level(name: str, size_gb: float, ends: list[float], dash: str) -> Json:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "x": ends,
        "y": [plotted(size_gb)] * 2,
        "hovertext": f"{name}: {size_gb:,.1f} GiB",
        "line": {"color": "#1f2937", "dash": dash, "width": 2},
    }

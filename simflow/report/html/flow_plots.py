"""The plots of bare flows: when they finish, and how long they take."""

import math

from simflow.report.html.plotting import (
    BLUE,
    GREY,
    INK,
    Json,
    SizeAxis,
    linear_time_axis,
    plotted,
    time_axis,
    time_text,
)
from simflow.results.flow_summary import Dots, FlowSummary
from simflow.units import format_size

_PROGRESS_LINES = {
    "start_us": ("started", GREY, "solid"),
    "finish_us": ("finished", BLUE, "solid"),
    "fair_share_finish_us": ("finished with fair sharing", INK, "dash"),
}
_AS_FAIR = {"name": "as with fair sharing", "mode": "lines", "hoverinfo": "skip"} | {
    "line": {"color": INK, "dash": "dash", "width": 1.5}
}


def finish_plots(summary: FlowSummary) -> dict[str, Json]:
    """By caption. A plot with nothing to show is left out."""
    plots = {"Flows started and finished": _progress(summary)}
    for name, caption, draw in (
        ("finish_us", "Each flow's finish against its finish with fair sharing", _finishes),
        ("time_us", "Time from start to finish, by size", _times),
        ("slowdown", "Slowdown against fair sharing, by size", _slowdowns),
    ):
        if (dots := summary.dots.get(name)) and dots.x:
            plots[caption] = draw(dots)
    return plots


def _progress(summary: FlowSummary) -> Json:
    first_us = summary.reached_us["start_us"][0]
    last_us = max(times_us[-1] for times_us in summary.reached_us.values())
    x_axis, unit_us = linear_time_axis("time", first_us, last_us)
    lines = [
        {
            "name": name,
            "x": [us / unit_us for us in (times_us[0], *times_us, last_us)],
            "y": [0, *summary.counts, summary.count],
            "mode": "lines",
            "line": {"color": colour, "dash": dash, "shape": "hv"},
            "hovertemplate": f"%{{y:,}} {name}<extra></extra>",
        }
        for column, (name, colour, dash) in _PROGRESS_LINES.items()
        if (times_us := summary.reached_us.get(column))
    ]
    y_axis: Json = {"title": {"text": "flows"}, "range": [0, 1.04 * summary.count]}
    y_axis |= {"dtick": 1} if summary.count < 8 else {}
    margin = {"l": 72, "r": 16, "t": 32, "b": 112}  # On a phone, the legend takes three lines.
    return {"data": lines, "layout": {"xaxis": x_axis, "yaxis": y_axis, "margin": margin}}


def _finishes(dots: Dots) -> Json:
    last_us = 1.03 * max(*dots.x, *dots.y)
    x_axis, unit_us = linear_time_axis("finish with fair sharing", 0, last_us)
    y_axis, _ = linear_time_axis("finish as packets", 0, last_us)
    texts = [
        f"{time_text(finish_us)}, against {time_text(fair_us)}"
        for fair_us, finish_us in zip(dots.x, dots.y, strict=True)
    ]
    level = _AS_FAIR | {"x": x_axis["range"], "y": x_axis["range"]}
    data = [_markers(dots, texts, unit_us), level]
    return {"data": data, "layout": {"xaxis": x_axis, "yaxis": y_axis}}


def _times(dots: Dots) -> Json:
    return _by_size(dots, [*map(time_text, dots.y)], time_axis(min(dots.y), max(dots.y)))


def _slowdowns(dots: Dots) -> Json:
    y_axis = {
        "title": {"text": "slowdown"},
        "ticksuffix": "\N{MULTIPLICATION SIGN}",
        "rangemode": "tozero",
    }
    figure = _by_size(dots, [f"{each:.2f} times as long" for each in dots.y], y_axis)
    ends_bytes = [10**end for end in figure["layout"]["xaxis"]["range"]]
    figure["data"].append(_AS_FAIR | {"x": ends_bytes, "y": [1, 1]})
    return figure


def _by_size(dots: Dots, values: list[str], y_axis: Json) -> Json:
    texts = [f"{format_size(size)}: {value}" for size, value in zip(dots.x, values, strict=True)]
    x_axis = SizeAxis(sorted({math.ceil(min(dots.x)), math.ceil(max(dots.x))})).layout()
    return {"data": [_markers(dots, texts)], "layout": {"xaxis": x_axis, "yaxis": y_axis}}


def _markers(dots: Dots, texts: list[str], unit: float = 1) -> Json:
    most = max(dots.flows)
    return {
        "name": "a flow" if most == 1 else f"flows (up to {most:,} in a large dot)",
        "x": [plotted(x / unit) for x in dots.x],
        "y": [plotted(y / unit) for y in dots.y],
        "mode": "markers",
        "marker": {
            "color": BLUE,
            "opacity": 0.6,
            "line": {"width": 0},
            "size": [round(6 + 8 * math.log(flows, max(most, 16))) for flows in dots.flows],
        },
        "hovertext": [
            f"<b>flow {number}</b>{f' and {flows - 1:,} like it' * (flows > 1)}<br>{text}"
            for number, flows, text in zip(dots.number, dots.flows, texts, strict=True)
        ],
    }

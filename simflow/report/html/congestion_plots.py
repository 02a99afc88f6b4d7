"""Rates, queues and pauses against time: low plots, one above another, on the same axis."""

from collections.abc import Sequence

from simflow.report.html.plotting import (
    BLUE,
    INK,
    PURPLE,
    VERMILION,
    Json,
    linear_time_axis,
    plotted,
    time_unit,
)
from simflow.results.congestion import CongestionHistory, Rates, TimeCurve

_TALL_PX, _LOW_PX, _TITLE_PX = 230, 96, 22
_FAIR_LINE = {"color": INK, "dash": "dash", "width": 1.5}


def delivered_plot(history: CongestionHistory) -> Json:
    """It names the two ends that all the plots mark."""
    figure = _rate_plot(history, history.delivered, is_last=True)
    layout = figure["layout"]
    layout["height"], layout["margin"]["t"], layout["yaxis"]["nticks"] = _TALL_PX, 38, 6
    ends = zip(layout["shapes"], ("end with packets", "end with fair sharing"), strict=True)
    # The later is the higher, since the two may be close together.
    layout["annotations"] = [
        {"text": text, "x": line["x0"], "yref": "paper", "y": 1, "yanchor": "bottom"}
        | {"xanchor": "left" if line["x0"] < sum(layout["xaxis"]["range"]) / 2 else "right"}
        | {"showarrow": False, "font": {"color": line["line"]["color"]}, "yshift": 16 * place}
        for place, (line, text) in enumerate(sorted(ends, key=lambda end: end[0]["x0"]))
    ]
    for line in layout["shapes"]:
        line["y1"] = 1.2 if line["x0"] == layout["annotations"][1]["x"] else 1.1
    return figure


def flow_plots(history: CongestionHistory) -> list[Json]:
    return [_rate_plot(history, flow.rates, flow is history.flows[-1]) for flow in history.flows]


def queue_plots(history: CongestionHistory) -> list[Json]:
    curves = [*history.queue_bytes.values()]
    most_bytes = max(max(curve.values) for curve in curves)
    unit, unit_bytes = ("MiB", 1 << 20) if most_bytes >= 1 << 20 else ("KiB", 1 << 10)
    return _link_plots(history, curves, PURPLE, unit, unit_bytes, most_bytes)


def pause_plots(history: CongestionHistory) -> list[Json]:
    return _link_plots(history, [*history.paused_share.values()], VERMILION, "% paused", 0.01, 1)


def _link_plots(
    history: CongestionHistory,
    curves: Sequence[TimeCurve],
    colour: str,
    unit: str,
    unit_size: float,
    most: float,
) -> list[Json]:
    lines = (_steps(history, "packets", curve, unit, unit_size) for curve in curves)
    return [
        _plot(history, [line | _filled(colour)], unit, most / unit_size, number == len(curves))
        for number, line in enumerate(lines, 1)
    ]


def _rate_plot(history: CongestionHistory, rates: Rates, is_last: bool) -> Json:
    most_gbps = max(max(curve.values) for curve in rates if curve)
    unit, unit_gbps = ("Tbps", 1e3) if most_gbps >= 2e3 else ("Gbps", 1)
    lines = [_steps(history, "packets", rates.gbps, unit, unit_gbps) | _filled(BLUE)]
    if rates.fair_share_gbps:
        fair = _steps(history, "fair sharing", rates.fair_share_gbps, unit, unit_gbps)
        lines.append(fair | {"line": _FAIR_LINE | {"shape": "hv", "simplify": False}})
    return _plot(history, lines, unit, most_gbps / unit_gbps, is_last)


def _filled(colour: str) -> Json:
    line = {"color": colour, "shape": "hv", "width": 1.5}
    return {"line": line, "fill": "tozeroy", "fillcolor": f"{colour}33"}


def _last_us(history: CongestionHistory) -> float:
    return max(history.end_us, history.fair_share_end_us)


def _steps(
    history: CongestionHistory, name: str, curve: TimeCurve, unit: str, unit_size: float
) -> Json:
    """It rises from 0 and falls back to it."""
    time_name, unit_us = time_unit(_last_us(history))
    return {
        "name": name,
        # A short run may start late, so six digits are too few.
        "x": [float(f"{us / unit_us:.12g}") for us in (curve.edges_us[0], *curve.edges_us)],
        "y": [0, *(plotted(value / unit_size) for value in curve.values), 0],
        "mode": "lines",
        "hovertemplate": f"{name}: %{{y:,.4~r}} {unit}, from %{{x:,.5~r}} {time_name}"
        "<extra></extra>",
    }


def _plot(
    history: CongestionHistory, lines: list[Json], unit: str, most: float, is_last: bool
) -> Json:
    """Only the last of a group has room for the title of the time axis."""
    x_axis, unit_us = linear_time_axis("time", history.start_us, _last_us(history))
    ends = [
        {"type": "line", "x0": us / unit_us, "x1": us / unit_us, "yref": "paper", "y0": 0, "y1": 1}
        | {"line": {"color": colour, "width": 1, "dash": "dot"}}
        for us, colour in ((history.end_us, BLUE), (history.fair_share_end_us, INK))
    ]
    y_axis = {"title": {"text": unit, "standoff": 6}, "range": [0, plotted(1.08 * most)]}
    layout = {
        "height": _LOW_PX + _TITLE_PX * is_last,
        "margin": {"l": 60, "r": 16, "t": 6, "b": 24 + _TITLE_PX * is_last},
        "showlegend": False,
        "hovermode": "x",
        "shapes": ends,
        "xaxis": x_axis if is_last else x_axis | {"title": None},
        "yaxis": y_axis | {"automargin": False, "nticks": 4},
    }
    return {"data": lines, "layout": layout}

"""Fabrics as points of cost against time."""

from collections.abc import Callable
from math import inf

from simflow.report.design_text import duration, numbered, shape_text
from simflow.report.html.plotting import (
    BLUE,
    GREY,
    VERMILION,
    Json,
    literal,
    plotted,
    time_unit,
)
from simflow.results.design import DesignResult, FabricDesign
from simflow.units import format_usd

_WIDE_SPREAD = 4
_LABEL_WIDTH = 0.04


def time_plot(result: DesignResult) -> Json:
    unit, unit_us = time_unit(min(each.time_s for each in result.designs) * 1e6)
    figure = _against_cost(result, f"time ({unit})", lambda each: each.time_s * 1e6 / unit_us)
    figure["data"][1] |= {"mode": "lines+markers+text", "line": {"shape": "hv", "width": 1.5}}
    return figure


def work_cost_plot(result: DesignResult) -> Json:
    if result.designs[0].usd_per_million_tokens is None:
        return _against_cost(result, "over the least", lambda each: each.relative_cost or 0)
    return _against_cost(
        result, "$ a million tokens", lambda each: each.usd_per_million_tokens or 0
    )


def _against_cost(
    result: DesignResult, title: str, height: Callable[[FabricDesign], float]
) -> Json:
    def trace(name: str, designs: list[FabricDesign], marker: Json) -> Json:
        return {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "x": [plotted(each.cost_usd / 1e6) for each in designs],
            "y": [plotted(height(each)) for each in designs],
            "hovertext": [
                f"<b>{literal(shape_text(each))}</b><br>{format_usd(each.cost_usd)}, "
                f"{duration(each.time_s)}<br>{literal(each.limit)}"
                for each in designs
            ],
            "marker": marker,
        }

    frontier, chosen = numbered(result), [result.choice] if result.choice else []
    beaten = [each for each in result.designs if not each.on_frontier]
    ring = {"color": VERMILION, "size": 18, "symbol": "circle-open", "line": {"width": 2}}
    heights, costs = [*map(height, result.designs)], [each.cost_usd for each in result.designs]
    names, labelled_usd = [], -inf
    for name, each in frontier.items():  # A label is left out where it would cover the last.
        is_clear = each.cost_usd - labelled_usd > _LABEL_WIDTH * (max(costs) - min(costs))
        names.append(name * is_clear)
        labelled_usd = each.cost_usd if is_clear else labelled_usd
    labels = {"mode": "markers+text", "text": names, "textposition": "bottom left"}
    scale = (
        {"type": "log", "dtick": "D2", "tickformat": ",~g"}
        if max(heights) > _WIDE_SPREAD * min(heights)
        else {}
    )
    return {
        "data": [
            trace("beaten", beaten, {"color": GREY, "size": 6, "opacity": 0.5}),
            trace("frontier", [*frontier.values()], {"color": BLUE, "size": 8}) | labels,
            trace("choice", chosen, ring),
        ],
        "layout": {
            "xaxis": {"title": {"text": "network cost ($M)", "standoff": 8}, "fixedrange": False},
            "yaxis": {"title": {"text": title, "standoff": 8}, "fixedrange": False} | scale,
            "dragmode": "zoom",
            "height": 420,
        },
    }

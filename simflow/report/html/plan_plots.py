"""Plots that set plans side by side: where their time goes, and what fills their memory."""

from collections.abc import Mapping

from simflow.report.html.plotting import GREY, PALETTE, Json, literal, plotted, time_unit
from simflow.results.study import Plan, PlanResult

_MOST_PLANS = 20
_TIME_COLOURS = {
    **dict(zip(("compute", "recompute", "host waits"), PALETTE, strict=False)),
    "bubble": GREY,
    **{
        f"exposed {name}": colour
        for name, colour in zip(
            ("TP", "CP", "EP", "PP", "DP"), (*PALETTE[3:], "#7b61b8"), strict=True
        )
    },
}
_HEADROOM = "fragmentation and driver"


def plans_by_name(result: PlanResult, too_large: bool) -> dict[str, Plan]:
    """The first plans, and those that `--why` found. `too_large` keeps those out of memory."""
    ranked = {f"plan {n}": plan for n, plan in enumerate(result.plans[:_MOST_PLANS], 1)}
    return ranked | {
        f"why {n}": each.plan
        for n, each in enumerate(result.why, 1)
        if each.plan and (too_large or each.verdict != "out_of_memory")
    }


def time_plot(plans: Mapping[str, Plan]) -> Json:
    unit, unit_us = time_unit(max(plan.step_time_s for plan in plans.values()) * 1e6)
    parts = {
        name: {part: time_s * 1e6 / unit_us for part, time_s in _time_parts_s(plan).items()}
        for name, plan in plans.items()
    }
    return _stacked(parts, _TIME_COLOURS, "time in a step", unit)


def _time_parts_s(plan: Plan) -> dict[str, float]:
    parts_s = {
        name if name in ("compute", "bubble") else f"exposed {name.upper()}": time_s
        for name, time_s in plan.breakdown_s.items()
    }
    wasted_s = {"recompute": plan.compute_s["recompute"], "host waits": plan.compute_s["host"]}
    return parts_s | wasted_s | {"compute": parts_s["compute"] - sum(wasted_s.values())}


def memory_plot(plans: Mapping[str, Plan], capacity_gb: float) -> Json:
    parts = {
        name: plan.memory_gb | {_HEADROOM: plan.needed_memory_gb - plan.peak_memory_gb}
        for name, plan in plans.items()
    }
    colours = dict(zip(next(iter(parts.values())), PALETTE, strict=False)) | {_HEADROOM: GREY}
    figure = _stacked(parts, colours, "memory on the fullest stage", "GiB")
    line = {"type": "line", "x0": capacity_gb, "x1": capacity_gb, "yref": "paper", "y0": 0, "y1": 1}
    most_gb = max(capacity_gb, *(plan.needed_memory_gb for plan in plans.values()))
    figure["layout"]["shapes"] = [line | {"line": {"color": "#1f2937", "width": 2}}]
    figure["layout"]["xaxis"]["range"] = [0, 1.03 * most_gb]
    return figure


def _stacked(
    parts: Mapping[str, Mapping[str, float]], colours: Mapping[str, str], title: str, unit: str
) -> Json:
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "y": [*parts],
            "x": [plotted(own[part]) for own in parts.values()],
            "hovertext": [
                f"<b>{literal(name)}</b><br>{part}: {own[part]:,.3f} {unit}"
                for name, own in parts.items()
            ],
            "marker": {"color": colour},
        }
        for part, colour in colours.items()
        if any(own[part] > 1e-9 for own in parts.values())
    ]
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": f"{title} ({unit})", "standoff": 8}},
        "yaxis": {"autorange": "reversed", "showgrid": False, "ticksuffix": " "},
        "legend": {"orientation": "h", "traceorder": "normal", "y": 1.02, "yanchor": "bottom"},
        "margin": {"l": 72, "r": 16, "t": 32, "b": 48},
        "height": 150 + 30 * len(parts),
    }
    return {"data": bars, "layout": layout}

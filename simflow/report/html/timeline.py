"""Plots of a step: when its collectives and passes ran, and where its time and memory went."""

from collections.abc import Sequence

from simflow.names import Collective, Group, Phase
from simflow.report.html.plotting import GREY, PALETTE, Json, literal, plotted, time_text, time_unit
from simflow.report.training_text import memory_parts_gb, time_rows_s
from simflow.results.collectives import OpResult, RunResult
from simflow.results.training import Activity, Pass, TrainResult
from simflow.units import format_seconds, format_size

_QUEUED = "queued"
_MOST_PASSES = 20_000  # Beyond these a browser is slow, so only some stages are drawn.
_MOST_STAGES = 64
_MOST_IN_A_ROW = 300  # Narrower bars would hide each other, so each kind then gets its own row.
_MOST_LABELLED_STAGES = 16


def timeline(result: RunResult) -> Json:
    """A lane for each group and phase. Waits overlap what runs, so they get lanes of their own."""
    unit_us = time_unit(result.total_us or 1.0)[1]
    bars = [
        _bars(collective, ops, colour, unit_us)
        for collective, colour in zip(Collective, PALETTE, strict=True)
        if (ops := [op for op in result.ops if op.collective is collective])
    ]
    if waiting := [op for op in result.ops if op.wait_us > 0]:
        bars.append(_bars(_QUEUED, waiting, GREY, unit_us))
    used = {lane for trace in bars for lane in trace["y"]}
    every = (_lane(g, p, queued) for g in Group for p in Phase for queued in (False, True))
    lanes = [lane for lane in every if lane in used]
    return _figure(bars, lanes, result.total_us, lane_px=44)


def pipeline_timeline(activity: Activity, total_us: float) -> Json:
    """It runs past `total_us` where steps interlock. Its `remark` says what is left out."""
    by_stage: dict[int, list[Pass]] = {}
    for each in activity.passes():
        by_stage.setdefault(each.stage, []).append(each)
        total_us = max(total_us, each.start_us + each.time_us)
    unit_us, count = time_unit(total_us)[1], sum(map(len, by_stage.values()))
    shown = sorted(by_stage)[:: 1 + max(count // _MOST_PASSES, (len(by_stage) - 1) // _MOST_STAGES)]
    remark = "Only some stages are drawn." * (len(shown) < len(by_stage))
    by_kind: dict[str, list[Pass]] = {}
    for passes in (by_stage[stage] for stage in shown):
        if len(passes) > _MOST_PASSES:
            del passes[_MOST_PASSES // 2 : -_MOST_PASSES // 2]
            remark = "There are too many passes, so only the first and last are drawn."
        for each in passes:
            by_kind.setdefault(each.kind, []).append(each)
    rows = len(by_kind) if count > _MOST_IN_A_ROW * len(by_stage) else 1
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": kind,
            "y": [f"stage {each.stage}" for each in alike],
            "base": [each.start_us / unit_us for each in alike],
            "x": [plotted(each.time_us / unit_us) for each in alike],
            "hovertext": [
                f"<b>{kind}, micro-batch {each.micro_batch}{each.place}</b><br>starts at "
                f"{time_text(each.start_us)}<br>takes {time_text(each.time_us)}"
                for each in alike
            ],
            "width": 0.7 / rows,
            "offset": 0.7 * (index % rows / rows - 0.5),
            "marker": _marker(PALETTE[index]),
        }
        for index, (kind, alike) in enumerate(by_kind.items())
    ]
    lanes = [f"stage {stage}" for stage in shown]
    return _figure(bars, lanes, total_us, lane_px=26) | {"remark": remark}


def _marker(colour: str) -> Json:
    """The outline parts neighbours, and keeps a bar of under a pixel in sight."""
    return {"color": f"{colour}99", "line": {"color": colour, "width": 1}}


def _figure(bars: list[Json], lanes: list[str], total_us: float, lane_px: int) -> Json:
    unit, unit_us = time_unit(total_us or 1.0)
    x_axis = {
        "title": {"text": f"time since the start ({unit})", "standoff": 8},
        "range": [0, total_us / unit_us or 1],
        "fixedrange": False,
    }
    y_axis = {"categoryarray": lanes, "autorange": "reversed", "showgrid": False}
    layout = {"xaxis": x_axis, "yaxis": y_axis, "barmode": "overlay", "dragmode": "zoom"}
    return {"data": bars, "layout": layout | {"height": 142 + lane_px * len(lanes)}}


def _lane(group: Group, phase: Phase, queued: bool) -> str:
    return f"{group} {phase}<br>{_QUEUED}" if queued else f"{group} {phase}"


def _bars(name: str, ops: Sequence[OpResult], colour: str, unit_us: float) -> Json:
    queued = name == _QUEUED
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": [_lane(op.group, op.phase, queued) for op in ops],
        "base": [(op.start_us - (op.wait_us if queued else 0)) / unit_us for op in ops],
        "x": [plotted((op.wait_us if queued else op.time_us) / unit_us) for op in ops],
        "hovertext": [_hover(op) for op in ops],
        "width": 0.4 if queued else 0.7,
        "marker": _marker(colour),
    }


def _hover(op: OpResult) -> str:
    return (
        f"<b>{literal(op.name)}</b><br>{op.collective} of {format_size(op.bytes)}, "
        f"{literal(op.algorithm)} {literal(op.protocol)}<br>starts at {time_text(op.start_us)}"
        f"<br>takes {time_text(op.time_us)}"
        + (f"<br>queued for {time_text(op.wait_us)}" if op.wait_us > 0 else "")
    )


def breakdown_plot(result: TrainResult) -> Json:
    rows, step_s = list(time_rows_s(result)), result.step_time_s
    parts_s = {f"compute: {name}" if is_inner else name: time_s for name, time_s, is_inner in rows}
    unit, unit_us = time_unit(step_s * 1e6)
    colours = {"compute": PALETTE[0], "bubble": GREY}
    bars = {
        "type": "bar",
        "orientation": "h",
        "name": "time",
        "y": list(parts_s),
        "x": [plotted(time_s * 1e6 / unit_us) for time_s in parts_s.values()],
        "text": [f"{format_seconds(s)} ({s / step_s:.1%})" for s in parts_s.values()],
        "textposition": ["outside" if row[2] and row[1] < 0.8 * step_s else "auto" for row in rows],
        "textangle": 0,
        "hoverinfo": "skip",
        "marker": {
            "color": [colours.get(name.partition(":")[0], PALETTE[1]) for name in parts_s],
            "opacity": [0.45 if is_inner else 1 for _, _, is_inner in rows],
        },
    }
    layout = {
        "xaxis": {
            "title": {"text": f"time in a step ({unit})", "standoff": 8},
            "range": [0, step_s * 1e6 / unit_us],
        },
        "yaxis": {
            "autorange": "reversed",
            "showgrid": False,
            "ticksuffix": " ",
            "automargin": True,
        },
        "showlegend": False,
        "margin": {"l": 72, "r": 16, "t": 8, "b": 48},
        "height": 56 + 30 * len(parts_s),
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

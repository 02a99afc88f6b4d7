"""Sweeps and plans as text for people."""

import csv
import re
from pathlib import Path

from simflow.report.table import WIDTH, printable, table, wrapped
from simflow.results.study import Plan, PlanResult, SweepResult
from simflow.units import counted, format_seconds

HEADLINE_COLUMNS = {
    "step_time_s": ".3f",
    "tflops_per_gpu": ".1f",
    "mfu": ".1%",
    "peak_memory_gb": ".1f",
    "time_us": ",.1f",
    "busbw_gbs": ".1f",
    "total_us": ",.1f",
    "exposed_us": ",.1f",
}
"""A sweep's main results, and how each is printed."""

_MOST_CASES_PRINTED = 32
_MOST_INPUT_CHARACTERS = 40
_PLAN_HEADER = (
    *("", ">tp", ">pp", ">vpp", ">cp", ">ep", ">dp", ">micro", "recompute", ">zero", "schedule"),
    *(">step", ">MFU", ">GiB", "limited by"),
)


def sweep_text(result: SweepResult) -> list[str]:
    counts = {name: getattr(result, name) for name in ("ok", "oom", "invalid", "failed")}
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    resumed = f" {result.resumed:,} came from an earlier run." if result.resumed else ""
    paths = [printable(path) for path in (result.path, result.html) if path]
    cases = [*_case_table(Path(result.path)), ""] if result.cases <= _MOST_CASES_PRINTED else []
    return [*cases, *paths, f"  {counted(result.cases, 'case')}: {listed}.{resumed}"]


def _case_table(results_csv: Path) -> list[str]:
    """The inputs that tell cases apart, and the main results."""
    with results_csv.open(newline="", encoding="utf-8") as file:
        by_column = {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}
    names = [*by_column]
    shown = {">case": by_column["case"]}
    for name in names[1 : names.index("status")]:
        if len(set(by_column[name]) - {""}) > 1:
            shown[name] = [_shortened(cell) for cell in by_column[name]]
    inputs = table([*shown], zip(*shown.values(), strict=True))
    # Where one table would be too wide, the results get their own.
    results = {">case": by_column["case"], "status": by_column["status"]}
    for name, spec in HEADLINE_COLUMNS.items():
        if name in by_column:
            results[f">{name}"] = [cell and format(float(cell), spec) for cell in by_column[name]]
    whole = table([*shown | results], zip(*(shown | results).values(), strict=True))
    if len(whole) == len(inputs) and max(map(len, whole)) <= WIDTH:
        return whole
    return [*inputs, "", *table([*results], zip(*results.values(), strict=True))]


def _shortened(text: str) -> str:
    is_long = len(text) > _MOST_INPUT_CHARACTERS
    return f"{text[: _MOST_INPUT_CHARACTERS - 3]}..." if is_long else text


def plan_text(result: PlanResult) -> list[str]:
    layouts, where = counted(result.considered, "layout"), f"{result.gpus:,} x {result.gpu_type}"
    if not result.plans:
        advice = "No larger count that was tried does either: fix fewer options, or shorten --seq."
        if result.gpus_needed:
            advice = f"One would on {result.gpus_needed:,} GPUs."
        return [f"None of {layouts} fits in memory on {where}. {advice}"]
    ranked = list(enumerate(result.plans, 1))
    lines = [
        f"The fastest of {layouts} on {where}. Bounds and memory left {result.simulated:,} to "
        "simulate.",
        "",
        *table(_PLAN_HEADER, (_plan_cells(rank, plan) for rank, plan in ranked)),
        "",
        "Megatron's arguments:",
    ]
    for rank, plan in ranked:
        # As a shell continues a line, and never between a flag and its value.
        flags = re.sub(r" (?!--)", "\u00b7", plan.megatron_args)
        text = " \\\n".join(wrapped(flags, f"{rank}: ", WIDTH - 2)).replace("\u00b7", " ")
        lines += ["", *text.splitlines()]
    return lines


def _plan_cells(rank: int, plan: Plan) -> list[str]:
    sizes = rank, plan.tp, plan.pp, plan.vpp, plan.cp, plan.ep, plan.dp, plan.micro_batch
    return [
        *map(str, (*sizes, plan.recompute, plan.zero)),
        plan.schedule if plan.pp > 1 else "",
        format_seconds(plan.step_time_s),
        f"{plan.mfu:.1%}",
        f"{plan.peak_memory_gb:.1f}",
        plan.limit,
    ]

"""Sweeps and plans as text for people."""

import csv
import re
import shlex
from pathlib import Path

from simflow.report.table import WIDTH, printable, table, wrapped
from simflow.report.training_text import days_text, run_lines
from simflow.results.study import Deadline, Plan, PlanResult, SweepResult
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
    "pauses": ",.0f",
    "marks": ",.0f",
    "drops": ",.0f",
    "cost_usd": ",.0f",
}
"""A sweep's main results, and how each is printed."""

_MOST_CASES_PRINTED = 32
_MOST_INPUT_CHARACTERS = 40
TRIED_HEADER = (">GPUs", ">days", " ")
PLAN_HEADER = (
    *("", ">tp", ">pp", ">vpp", ">cp", ">ep", ">dp", ">micro", "recompute", ">zero"),
    *(">step", ">tokens/s", ">MFU", ">GiB"),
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
        if name in by_column and (name != "cost_usd" or len(set(by_column[name]) - {""}) > 1):
            results[f">{name}"] = [cell and format(float(cell), spec) for cell in by_column[name]]
    whole = table([*shown | results], zip(*(shown | results).values(), strict=True))
    if len(whole) == len(inputs) and max(map(len, whole)) <= WIDTH:
        return whole
    return [*inputs, "", *table([*results], zip(*results.values(), strict=True))]


def _shortened(text: str) -> str:
    is_long = len(text) > _MOST_INPUT_CHARACTERS
    return f"{text[: _MOST_INPUT_CHARACTERS - 3]}..." if is_long else text


def plan_text(result: PlanResult) -> list[str]:
    lines, ranked = [search_summary(result)], [(f"{n}: ", p) for n, p in enumerate(result.plans, 1)]
    if found := result.deadline:
        lines[:0] = [
            *wrapped(deadline_text(result, found)),
            *table(TRIED_HEADER, tried_rows(found)),
            "",
        ]
    if ranked:
        rows = [plan_cells(str(rank), plan) for rank, plan in enumerate(result.plans, 1)]
        lines += ["", *table(PLAN_HEADER, rows), peak_text(result), ""]
    for lead, plan in ranked:
        lines += wrapped(f"{features_text(plan)} {plan.reason}".strip(), lead)
    lines += run_lines(result.plans[0].run if ranked else None, "With plan 1: ")
    for rival in result.why:
        lines += ["", f"Why not {printable(rival.asked)}?", *wrapped(rival.reason, "   ")]
        lines += command_lines(rival.plan.options, "   ") if rival.plan else []
    if ranked:
        lines += ["", "Options to add for `simflow train`:"]
        lines += [line for lead, plan in ranked for line in command_lines(plan.options, lead)]
        lines += ["", "Megatron's variables and arguments:"]
    for lead, plan in ranked:
        leads = [lead, *[" " * len(lead)] * len(plan.env)]
        lines += ["", *map(str.__add__, leads, export_lines(plan))]
        lines += command_lines(plan.megatron_args, leads[-1])
    return lines


def deadline_text(result: PlanResult, deadline: Deadline) -> str:
    if deadline.gpus:
        return (
            f"{deadline.gpus:,} GPUs are the fewest found, in whole servers, that finish in "
            f"{deadline.days:g} days."
        )
    return (
        f"No count that was tried finishes in {deadline.days:g} days; {result.gpus:,} GPUs come "
        "nearest. A larger --global-batch lets more GPUs help, if --gpus allows them."
    )


def tried_rows(deadline: Deadline) -> list[tuple[str, str, str]]:
    return [
        (f"{each.gpus:,}", "" if each.days is None else days_text(each.days), each.remark)
        for each in deadline.tried
    ]


def search_summary(result: PlanResult) -> str:
    layouts, where = counted(result.considered, "layout"), f"{result.gpus:,} x {result.gpu_type}"
    if result.plans:
        return (
            f"The fastest of {layouts} on {where}. Bounds and memory left {result.simulated:,} to "
            "simulate."
        )
    advice = "No larger count that was tried does either: fix fewer options, or shorten --seq."
    if result.gpus_needed:
        advice = f"One would on {result.gpus_needed:,} GPUs."
    return f"None of {layouts} fits in memory on {where}. {advice}"


def peak_text(result: PlanResult) -> str:
    return f"MFU is over the GPU's dense bf16 peak, {result.peak_tflops:,.0f} TFLOP/s."


def plan_cells(name: str, plan: Plan) -> list[str]:
    sizes = plan.tp, plan.pp, plan.vpp, plan.cp, plan.ep, plan.dp, plan.micro_batch
    return [
        *map(str, (name, *sizes, plan.recompute, plan.zero)),
        format_seconds(plan.step_time_s),
        f"{plan.tokens_per_s:,.0f}",
        f"{plan.mfu:.1%}",
        f"{plan.peak_memory_gb:.1f}",
    ]


def features_text(plan: Plan) -> str:
    """What the table does not show."""
    features = {
        plan.schedule: plan.pp > 1 or plan.sp_splits > 1,
        "uneven chunks": len({*plan.chunk_layers}) > 1,
        f"recompute of {' + '.join(plan.recompute_modules)}": plan.recompute_modules,
        f"{plan.dispatcher} dispatcher": plan.ep > 1,
        f"expert TP {plan.expert_tp}": plan.expert_tp != plan.tp,
        "EP overlap": plan.ep_overlap,
        f"HSDP in {plan.dp_replicate} copies": plan.zero and plan.dp_replicate > 1,
    }
    days = f" The run takes {days_text(plan.run.days)} days." if plan.run else ""
    listed = ", ".join(text for text, applies in features.items() if applies)
    return f"{f'With {listed}. ' * bool(listed)}Limited by {plan.limit}.{days}"


def export_lines(plan: Plan) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in plan.env.items()]


def command_lines(words: str, lead: str) -> list[str]:
    """As a shell continues a line, and never between a flag and its value."""
    flags = re.sub(r" (?!--)", "\u00b7", words)
    return " \\\n".join(wrapped(flags, lead, WIDTH - 2)).replace("\u00b7", " ").splitlines()

"""Sweeps and plans as text for people."""

from simflow.report.table import printable, table
from simflow.results.study import Plan, PlanResult, SweepResult
from simflow.units import counted, format_seconds

_PLAN_HEADER = (
    *("", ">tp", ">pp", ">vpp", ">cp", ">ep", ">dp", ">micro", "recompute", ">zero", "schedule"),
    *(">step", ">MFU", ">GiB", "limited by"),
)


def sweep_text(result: SweepResult) -> list[str]:
    counts = {name: getattr(result, name) for name in ("ok", "oom", "invalid", "failed")}
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    resumed = f" {result.resumed:,} came from an earlier run." if result.resumed else ""
    paths = [printable(path) for path in (result.path, result.html) if path]
    return [*paths, f"  {counted(result.cases, 'case')}: {listed}.{resumed}"]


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
        lines += ["", f"{rank}: {plan.megatron_args}"]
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

"""Sweeps and plans as text for people."""

from simflow.report.table import printable, table
from simflow.results.study import PlanResult, SweepResult
from simflow.units import counted, format_seconds


def sweep_text(result: SweepResult) -> list[str]:
    counts = {name: getattr(result, name) for name in ("ok", "oom", "invalid", "failed")}
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    resumed = f" {result.resumed:,} came from an earlier run." if result.resumed else ""
    return [printable(result.path), f"  {counted(result.cases, 'case')}: {listed}.{resumed}"]


def plan_text(result: PlanResult) -> list[str]:
    where = f"{result.gpus:,} x {result.gpu_type}"
    if not result.plans:
        more = (
            f"One would on {result.gpus_needed:,} GPUs."
            if result.gpus_needed
            else ("More GPUs would not help: fix fewer options, or shorten the sequence.")
        )
        return [f"None of {counted(result.considered, 'layout')} fits in memory on {where}. {more}"]
    header = ["", ">tp", ">pp", ">vpp", ">cp", ">ep", ">dp", ">batch", "recompute", ">zero"]
    header += ["schedule", ">step", ">MFU", ">GiB", "limited by"]
    rows = (
        (
            *map(
                str, (rank, p.tp, p.pp, p.vpp, p.cp, p.ep, p.dp, p.micro_batch, p.recompute, p.zero)
            ),
            *(p.schedule if p.pp > 1 else "", format_seconds(p.step_time_s), f"{p.mfu:.1%}"),
            *(f"{p.peak_memory_gb:.1f}", p.limit),
        )
        for rank, p in enumerate(result.plans, 1)
    )
    return [
        f"The fastest of {counted(result.considered, 'layout')} on {where}. "
        f"{result.simulated:,} were simulated, and the rest ruled out by bounds or memory.",
        "",
        *table(header, rows),
        "",
        "Megatron's arguments:",
        *(
            line
            for rank, p in enumerate(result.plans, 1)
            for line in ("", f"{rank}: {p.megatron_args}")
        ),
    ]

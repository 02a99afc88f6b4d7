"""Says why one layout is slower than another, or does not fit in memory."""

from simflow.results.study import Plan
from simflow.units import format_seconds

_LEAST_LIMITING_SHARE = 0.01
_LEAST_TOLD_SHARE = 0.001  # Of the step.
_MOST_LOSSES, _MOST_GAINS = 3, 2
_NAMES = {
    "gemms": "GEMMs",
    "overlap": "compute lost to overlapped messages",
    "host": "waits for the host",
    "other": "small kernels",
    "optimizer": "the optimizer",
    "bubble": "the bubble",
    **{name: f"exposed {name.upper()}" for name in ("tp", "cp", "ep", "pp", "dp")},
}


def _parts_s(breakdown_s: dict[str, float], compute_s: dict[str, float]) -> dict[str, float]:
    return compute_s | {name: time_s for name, time_s in breakdown_s.items() if name != "compute"}


def limit_of(breakdown_s: dict[str, float], compute_s: dict[str, float]) -> str:
    """The largest part of a step that is not the model's own arithmetic."""
    wasted_s = _parts_s(breakdown_s, {name: compute_s[name] for name in ("recompute", "host")})
    name = max(wasted_s, key=wasted_s.__getitem__)
    share = wasted_s[name] / sum(breakdown_s.values())
    return (
        f"{_NAMES.get(name, name)} ({share:.0%})" if share >= _LEAST_LIMITING_SHARE else "compute"
    )


def compared(plan: Plan, best: Plan) -> Plan:
    """With its `extra_s` and `reason`."""
    own_s, best_s = (_parts_s(each.breakdown_s, each.compute_s) for each in (plan, best))
    extra_s = {name: own_s[name] - best_s[name] for name in own_s}
    gap_s, names = plan.step_time_s - best.step_time_s, _NAMES
    if plan.tp * plan.cp * plan.sp_splits / plan.micro_batch > (
        best.tp * best.cp * best.sp_splits / best.micro_batch
    ):
        names = names | {"gemms": "smaller GEMMs"}

    def told(sign: int, most: int) -> str:
        parts = sorted(extra_s, key=lambda name: -sign * extra_s[name])[:most]
        large = (
            name for name in parts if sign * extra_s[name] > _LEAST_TOLD_SHARE * best.step_time_s
        )
        return ", ".join(f"{format_seconds(abs(extra_s[n]))} in {names.get(n, n)}" for n in large)

    clauses = [f"loses {each}" for each in [told(1, _MOST_LOSSES)] if each]
    names = _NAMES
    clauses += [f"gains {each}" for each in [told(-1, _MOST_GAINS)] if each]
    reason = "As fast as plan 1."
    if abs(share := gap_s / best.step_time_s) >= _LEAST_TOLD_SHARE / 2:
        way = "slower" if gap_s > 0 else "faster"
        reason = f"{abs(share):.1%} ({format_seconds(abs(gap_s))}) {way} than plan 1."
    if clauses:
        reason += f" It {'; it '.join(clauses if gap_s > 0 else clauses[::-1])}."
    if (fullest := _fullest_share(plan)) > _fullest_share(best) and extra_s["gemms"] > 0:
        reason += f" Its fullest stage has {fullest - 1:.0%} more layers than the mean."
    return plan.model_copy(update={"extra_s": extra_s, "reason": reason})


def _fullest_share(plan: Plan) -> float:
    """The most layers on a stage, over the mean."""
    layers, stages = plan.chunk_layers, plan.pp
    if plan.schedule == "dualpipe-v":
        layers = layers[:stages] + layers[: stages - 1 : -1]
    return max(sum(layers[stage::stages]) for stage in range(stages)) * stages / sum(layers)


def memory_reason(plan: Plan, gpu_memory_gb: float) -> str:
    parts = sorted(plan.memory_gb.items(), key=lambda part: -part[1])
    listed = ", ".join(f"{name} {size_gb:,.1f}" for name, size_gb in parts if size_gb >= 0.05)
    return (
        f"Out of memory by {plan.needed_memory_gb - gpu_memory_gb:,.1f} GiB: it needs "
        f"{plan.needed_memory_gb:,.1f} of the GPU's {gpu_memory_gb:,.1f} GiB ({listed}, and "
        f"{plan.needed_memory_gb - plan.peak_memory_gb:,.1f} for fragmentation and the driver)."
    )

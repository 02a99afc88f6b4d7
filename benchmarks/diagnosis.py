"""How well `simflow compare` tells slow runs from healthy ones, and finds the cause.

    python benchmarks/diagnosis.py FOLDER

FOLDER holds `runs.csv` and `points.csv`, whose health labels are model-labelled. Run alone, this
uses the built-in profile, which was fitted to the healthy runs.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from published import Run, read_runs
from scoring import print_markdown

import simflow
from simflow.engine.cluster import Cluster
from simflow.hardware.profiles import DEFAULT_PROFILE, Profile, load_profile
from simflow.measure.curve import Curve
from simflow.measure.diagnosis import candidates
from simflow.measure.diagnosis.causes import FaultSearch, rank_causes
from simflow.measure.diagnosis.clues import Clues
from simflow.measure.diagnosis.verdict import judge
from simflow.names import Collective
from simflow.results.measured import Cause
from simflow.workload.benchmark import benchmark_members

NOISE, SEEDS, MOST_DRAWS = 0.05, 20, 100
SIZES = 2 ** np.arange(10, 34)
SETUPS = [
    ("H100", 8, Collective.ALLREDUCE),
    ("H100", 16, Collective.ALLREDUCE),
    ("A100", 32, Collective.ALLGATHER),
    ("H100", 64, Collective.ALLREDUCE),
]
NETWORK_CAUSES = [
    "fewer_nics",
    "slow_links",
    "no_gpudirect",
    "tcp_fallback",
    "ecmp_collisions",
    "slow_server",
]
SERVER_CAUSES = ["nvls_off", "slow_nvlink", "pcie_path"]


def report(runs: list[Run], profile_of: Callable[[Run], Profile]) -> None:
    faulty = [
        run
        for run in runs
        if run.row["health"].startswith("unhealthy") and "validation" not in run.row["health"]
    ]
    report_faulty({run: under(run.curve, profile_of(run)) for run in faulty})
    report_healthy({run: under(run.curve, profile_of(run)) for run in runs if run.is_healthy})
    report_injected()


def under(curve: Curve, profile: Profile) -> Curve:
    return replace(curve, cluster=curve.cluster.with_profile(profile))


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    print_markdown(header, rows)


def report_faulty(curves: dict[Run, Curve]) -> None:
    rows = []
    for run, curve in curves.items():
        verdict, fraction = judge(curve)
        causes = rank_causes(curve, FaultSearch(curve), Clues()) if verdict == "slow" else []
        label = run.row["health"].partition(":")[2]
        names = ", ".join(cause.cause for cause in causes[:3])
        rows.append([run.row["run_id"], label, verdict, f"{fraction:.0%}", names])
    slow = sum(row[2] == "slow" for row in rows)
    title = f"Runs labelled slow for a network cause: {slow} of {len(rows)} are called slow."
    print_table(title, ["run", "label", "verdict", "of expected", "causes, by curve alone"], rows)


def report_healthy(curves: dict[Run, Curve]) -> None:
    rows = []
    for name, in_scope in (("in scope", True), ("other hardware or forced algorithms", False)):
        chosen = [run for run in curves if run.in_scope == in_scope]
        slow = Counter(run.site for run in chosen if judge(curves[run]).verdict == "slow")
        share = f"{slow.total()} ({slow.total() / max(len(chosen), 1):.1%})"
        sites = ", ".join(f"{site} ({count})" for site, count in slow.items())
        rows.append([name, str(len(chosen)), share, sites])
    print_table("Runs labelled healthy:", ["", "runs", "called slow", "their sites"], rows)


def injected(cause: str, healthy: Curve, random: np.random.Generator) -> Curve:
    """With a random severity. Where fabric options can state the fault, they build it."""
    fabric = healthy.cluster.fabric
    gpu = fabric.gpu_type

    def between(least: float, most: float) -> float:
        return float(np.exp(random.uniform(np.log(least), np.log(most))))

    def built(seed: int = 0, **options) -> Curve:
        other = simflow.build_fabric(fabric.gpus, gpu_type=gpu.name, **options)
        return candidates.rebuilt(healthy, other, seed=seed)

    match cause:
        case "fewer_nics":
            return built(nics_per_server=int(random.integers(1, 8)))
        case "slow_links":
            return built(nic=gpu.nic * between(0.1, 0.8))
        case "no_gpudirect":
            staged = candidates.through_host_memory(healthy)
            return candidates.throttled(staged, between(0.15, 0.7), random.uniform(0, 3))
        case "tcp_fallback":
            sockets = candidates.over_sockets(healthy)
            return candidates.throttled(sockets, between(5, 80) / gpu.nic, between(10, 100))
        case "ecmp_collisions":
            # One server under each leaf, or two where that leaves traffic between leaves.
            ports = int(random.choice([16, 32][: fabric.servers // 2]))
            if fabric.servers * 8 <= ports:
                leaves = candidates.with_a_leaf_a_server(
                    fabric, int(random.integers(4, 9)), gpu.nic
                )
                return candidates.rebuilt(healthy, leaves, seed=int(random.integers(100, 1 << 30)))
            return built(
                int(random.integers(100, 1 << 30)),
                family="non-rail",
                switch_ports=ports,
                oversubscription=random.uniform(1, 2),
            )
        case "slow_server":
            # Not the first, from which the model reads what NCCL plans for.
            server = int(random.integers(1, fabric.servers))
            slower = candidates.with_slower_server(fabric, server, between(0.1, 0.8))
            return candidates.rebuilt(healthy, slower)
        case "slow_nvlink":
            return built(nvlink=gpu.nvlink * between(0.2, 0.8))
        case "pcie_path":
            return built(intra="pcie", nvlink=gpu.pcie * between(0.1, 1))
    return candidates.without_nvls(healthy)


def trials(cause: str, healthy: Curve, search: FaultSearch) -> list[list[Cause]]:
    """The causes found for each of `SEEDS` runs. A fault too mild to be slow is drawn again."""
    found = []
    for seed in range(MOST_DRAWS):
        random = np.random.default_rng([seed, healthy.cluster.fabric.gpus, *cause.encode()])
        times_us = injected(cause, healthy, random).simulated_us()
        curve = replace(healthy, measured_us=times_us * random.lognormal(0, NOISE, len(SIZES)))
        if judge(curve).verdict == "slow":
            found.append(rank_causes(curve, search, Clues()))
        if len(found) == SEEDS:
            break
    return found


def report_injected() -> None:
    cells: dict[str, list[str]] = {cause: [] for cause in NETWORK_CAUSES + SERVER_CAUSES}
    totals = {cause: Counter() for cause in cells}
    ahead = {cause: Counter() for cause in cells}
    for gpu_type, gpus, collective in SETUPS:
        cluster = Cluster(simflow.build_fabric(gpus, gpu_type=gpu_type), simflow.Settings())
        members = benchmark_members(np.arange(gpus, dtype=np.int32)[None])
        healthy = Curve(cluster, members, collective, SIZES, np.ones(len(SIZES)))
        search = FaultSearch(healthy)
        causes = SERVER_CAUSES if gpus == 8 else NETWORK_CAUSES + ["nvls_off"] * (gpus == 16)
        for cause, row in cells.items():
            counts = Counter()
            for found in trials(cause, healthy, search) if cause in causes else ():
                names = [each.cause for each in found]
                named = cause in names[:2] + found[0].alike
                counts.update(runs=1, first=names[0] == cause, two=cause in names[:2], named=named)
                ahead[cause].update(names[:2] * (cause not in names[:2]))
            row.append(f"{counts['two']}/{counts['runs']}" if counts else "")
            totals[cause].update(counts)
    totals["all"], ahead["all"] = sum(totals.values(), Counter()), Counter()
    cells["all"] = [""] * len(SETUPS)
    rows = [
        [
            cause,
            *cells[cause],
            *(f"{total[key] / total['runs']:.0%}" for key in ("two", "first", "named")),
            ", ".join(name for name, _ in ahead[cause].most_common(2)),
        ]
        for cause, total in totals.items()
    ]
    title = (
        f"Injected causes under {NOISE:.0%} noise, by curve alone: runs with the true cause in the "
        "top two. The faults come from the same simulator, so this is an upper bound."
    )
    setups = [f"{gpus} x {gpu_type} {collective}" for gpu_type, gpus, collective in SETUPS]
    header = ["cause", *setups, "top two", "first", "top two, or alike the first", "loses to"]
    print_table(title, header, rows)


if __name__ == "__main__":
    report(read_runs(Path(sys.argv[1])), lambda run: load_profile(DEFAULT_PROFILE))

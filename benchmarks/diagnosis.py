"""How well `simflow compare` tells slow runs from healthy ones, and finds the cause.

    python benchmarks/diagnosis.py FOLDER [--profiles PROFILES] [--list]

FOLDER holds `runs.csv` and `points.csv`, whose health labels are model-labelled. Each run is
written as a log with a rank list and no INFO lines, and given to `simflow.compare`. PROFILES is
the folder that `accuracy.py --keep` writes. Without it the built-in profile is used, which has seen
the runs.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from published import Run, read_runs
from scoring import print_markdown

import simflow
from simflow.engine.cluster import Cluster
from simflow.hardware.profiles import DEFAULT_PROFILE
from simflow.measure.curve import Curve
from simflow.measure.diagnosis import candidates
from simflow.measure.diagnosis.advice import advice_for
from simflow.measure.diagnosis.causes import FaultSearch, examine, rank_causes
from simflow.measure.diagnosis.clues import Clues
from simflow.measure.diagnosis.yardstick import judge, yardstick_of
from simflow.names import Collective
from simflow.results.measured import Cause, ComparedRun
from simflow.workload.benchmark import benchmark_members

SLOWED_TO = 0.4
VERDICTS = ("healthy", "faster", "unknown", "slow")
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
    "pcie_acs",
    "vm_topology",
    "cpu_binding",
    "tcp_fallback",
    "ecmp_collisions",
    "slow_server",
]
SERVER_CAUSES = ["nvls_off", "slow_nvlink", "pcie_path"]
# The share of a NIC's speed that public reports show.
SPEED_LEFT = {"pcie_acs": (0.4, 0.56), "vm_topology": (0.1, 0.8), "cpu_binding": (0.7, 0.8)}


def log_lines(run: Run, speed: float) -> Iterator[str]:
    row, collective, threads = run.row, run.collective, run.gpus_per_thread
    device = row["gpu_detail"] or row["gpu"] + " PCIe" * (row["intra"] == "pcie")
    yield f"# Collective test starting: {collective.program}"
    yield f"# nThread 1 nGpus {threads} minBytes {run.sizes[0]} maxBytes {run.sizes[-1]}"
    yield "# Using devices"
    for rank in range(run.gpus):
        host, index = divmod(rank, int(row["gpus_per_node"]))
        place = f"n{host} device {index} [0x1] {device}"
        yield f"#  Rank {rank} Group 0 Pid {rank // threads} on {place}"
    if row["nccl_version"]:
        yield f"NCCL version {row['nccl_version']}"
    yield "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
    labels = f"float {'sum' if collective.reduces else 'none'} {collective.is_rooted - 1}"
    for size, time_us in zip(run.sizes, run.times_us, strict=True):
        gbs = size * speed / time_us / 1e3
        figures = f"{time_us / speed:.2f} {gbs:.2f} {gbs * collective.bus_factor(run.gpus):.2f} 0"
        count = size // 4 // (run.gpus if collective.splits_buffer else 1)
        yield f"{size} {count} {labels} {figures} {figures}"
    yield "# Out of bounds values : 0 OK"


def compared(run: Run, profiles: Path | None, has_hardware: bool, speed: float = 1) -> ComparedRun:
    own = profiles and profiles / f"{run.site}.toml"
    profile = own if own and own.exists() else DEFAULT_PROFILE
    settings = simflow.Settings(profile=profile, nccl=run.variables if has_hardware else {})
    with TemporaryDirectory() as folder:
        (log := Path(folder, "run.log")).write_text("\n".join(log_lines(run, speed)))
        [result] = simflow.compare(log, None, settings, **run.options if has_hardware else {}).runs
    return result


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    print_markdown(header, rows)


def report_verdicts(runs: list[Run], profiles: Path | None, lists_misses: bool) -> None:
    healthy = [run for run in runs if run.is_healthy]
    labels = {run: run.row["health"].partition(":")[2] for run in runs}
    faulty = [run for run in runs if labels[run] and "validation" not in labels[run]]

    def compare_all(chosen: list[Run], has_hardware: bool, speed: float) -> dict[Run, ComparedRun]:
        one = partial(compared, profiles=profiles, has_hardware=has_hardware, speed=speed)
        with ProcessPoolExecutor() as pool:
            return dict(zip(chosen, pool.map(one, chosen), strict=True))

    plateau = [run for run in healthy if yardstick_of(replace(run).curve).reaches_plateau]
    rows, misses = [], []
    for name, chosen, speed, wrong in (
        ("healthy", healthy, 1, {"slow"}),
        (f"healthy, slowed to {SLOWED_TO:.0%}", plateau, SLOWED_TO, {"healthy", "faster"}),
        ("labelled slow", faulty, 1, set(VERDICTS)),
    ):
        for options, has_hardware in (("none", False), ("its hardware", True)):
            results = compare_all(chosen, has_hardware, speed)
            counts = Counter(result.verdict for result in results.values())
            shares = (f"{counts[each]} ({counts[each] / len(chosen):.1%})" for each in VERDICTS)
            rows.append([name, options, str(len(chosen)), *shares])
            misses += [
                [
                    *(name, options, run.row["run_id"], labels[run], result.verdict),
                    f"{result.fraction_of_expected:.0%}",
                    ", ".join(cause.cause for cause in result.causes[:3]),
                ]
                for run, result in results.items()
                if result.verdict in wrong
                or (speed < 1 and has_hardware and result.verdict != "slow")
            ]
    print_table("Verdicts:", ["Runs", "Options", "Count", *VERDICTS], rows)
    if lists_misses:
        header = ["Runs", "Options", "Run", "Label", "Verdict", "Of expected", "Causes"]
        print_table("Wrong verdicts, and all runs labelled slow:", header, misses)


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
        case "pcie_acs" | "vm_topology" | "cpu_binding":
            return candidates.throttled(healthy, between(*SPEED_LEFT[cause]))
        case "tcp_fallback":
            sockets = candidates.over_sockets(healthy)
            return candidates.throttled(sockets, between(5, 200) / gpu.nic, between(10, 100))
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
            # As in any log of one server that shows no socket channel.
            clues = Clues(
                ruled_out={"tcp_fallback"} if healthy.cluster.fabric.servers == 1 else set()
            )
            advice = partial(advice_for, test="", on_amd=False)
            found.append(rank_causes([examine(curve, clues, lambda _: search)], advice))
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
                named = cause in names
                counts.update(
                    runs=1, first=names[0] == cause, three=cause in names[:3], named=named
                )
                ahead[cause].update(names[:2] * (cause not in names[:3]))
            row.append(f"{counts['three']}/{counts['runs']}" if counts else "")
            totals[cause].update(counts)
    totals["all"], ahead["all"] = sum(totals.values(), Counter()), Counter()
    cells["all"] = [""] * len(SETUPS)
    rows = [
        [
            cause,
            *cells[cause],
            *(f"{total[key] / total['runs']:.0%}" for key in ("three", "first", "named")),
            ", ".join(name for name, _ in ahead[cause].most_common(2)),
        ]
        for cause, total in totals.items()
        if total
    ]
    title = (
        f"Injected causes under {NOISE:.0%} noise, by curve alone: runs with the true cause in the "
        "top three. The faults come from the same simulator, so this is an upper bound."
    )
    setups = [f"{gpus} x {gpu_type} {collective}" for gpu_type, gpus, collective in SETUPS]
    header = ["cause", *setups, "top three", "first", "listed", "loses to"]
    print_table(title, header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--profiles", type=Path)
    parser.add_argument("--list", action="store_true", help="list the runs that were missed")
    arguments = parser.parse_args()
    report_verdicts(read_runs(arguments.folder), arguments.profiles, arguments.list)
    report_injected()

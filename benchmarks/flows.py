"""Incasts of growing size, and the first answer after an install, as whole processes.

    python benchmarks/flows.py

Times are medians. Exits 1 if a target is missed.
"""

import math
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from processes import Cost, floor_command, measure

REPEATS = 3
GPUS = 1024
NIC_BYTES_PER_US = 50e3
SIMFLOW = [sys.executable, "-m", "simflow"]
SMALLER, LARGER = "20,000 flows into one GPU", "200,000 flows into one GPU"


class Case(NamedTuple):
    command: list[str]
    most_floors: float | None = None
    most_mb: float = math.inf
    compiles: bool = False


def incast(folder: Path, count: int, targets: int = 1, is_mixed: bool = False) -> list[str]:
    """Flows of unequal sizes. Mixed ones start at twice the rate that their targets can take, and
    a fifth of them go to any GPU."""
    random, path = np.random.default_rng(1), folder / f"incast_{count}_{targets}.csv"
    source, size_bytes = random.integers(64, GPUS, size=count), random.integers(2**16, 2**24, count)
    destination, start_us = 9 * random.integers(targets, size=count), np.zeros(count)
    if is_mixed:
        destination[::5] = random.integers(GPUS, size=len(destination[::5]))
        start_us = random.uniform(0, size_bytes.sum() / (2 * targets * NIC_BYTES_PER_US), count)
    table, header = np.c_[source, destination, size_bytes, start_us], "src,dst,bytes,start_us"
    np.savetxt(path, table, "%.17g", ",", header=header, comments="")
    return [*SIMFLOW, "flows", path.name, "--gpus", str(GPUS)]


def all_cases(folder: Path) -> dict[str, Case]:
    small = incast(folder, 2_000)
    few = incast(folder, 100)
    bench = [*SIMFLOW, "bench", "allreduce", "--gpus", "64"]
    train = [*SIMFLOW, "train", "--model", "llama3-8b", "--gpus", "64"]
    return {
        "the floor": Case(floor_command(folder)),
        "2,000 flows into one GPU": Case(small),
        SMALLER: Case(incast(folder, 20_000), 3, 400),
        LARGER: Case(incast(folder, 200_000)),
        "20,000 into four GPUs, staggered, among others": Case(incast(folder, 20_000, 4, True), 3),
        "first `bench allreduce`, 64 GPUs, with its compile": Case(bench, 8, compiles=True),
        "first `train`, Llama 3 8B, 64 GPUs": Case(train, compiles=True),
        "first `flows`, 100 flows": Case(few, compiles=True),
        "first `flows`, 2,000 into one GPU": Case(small, compiles=True),
    }


def cost_of(case: Case, folder: Path) -> Cost:
    if not case.compiles:
        return measure(case.command, folder)
    with tempfile.TemporaryDirectory() as empty:
        return measure(["env", f"NUMBA_CACHE_DIR={empty}", *case.command], folder)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        cases = all_cases(folder := Path(name))
        for case in cases.values():
            measure(case.command, folder)  # Fills the usual cache.
        runs = [[cost_of(case, folder) for case in cases.values()] for _ in range(REPEATS)]
    costs = {
        name: Cost(*map(median, zip(*each, strict=True)))
        for name, *each in zip(cases, *runs, strict=True)
    }
    print("| Case | Wall s | CPU s | x floor | Peak MB | Target |\n|---|---|---|---|---|---|")
    met = []
    for name, case in cases.items():
        cost, target = costs[name], ""
        floors = cost.wall_s / costs["the floor"].wall_s
        if case.most_floors:
            met.append(floors <= case.most_floors and cost.peak_mb <= case.most_mb)
            memory = f", {case.most_mb} MB" if case.most_mb < math.inf else ""
            target = f"{case.most_floors}x{memory}: {'met' if met[-1] else 'MISSED'}"
        print(
            f"| {name} | {cost.wall_s:.2f} | {cost.cpu_s:.2f} | {floors:.2f} "
            f"| {cost.peak_mb:.0f} | {target} |"
        )
    growth = costs[LARGER].cpu_s / costs[SMALLER].cpu_s
    most_growth = 10 * math.log(200_000) / math.log(20_000)
    met.append(growth <= most_growth)
    print(
        f"\nTen times the flows cost {growth:.1f} times the CPU time; n log n allows "
        f"{most_growth:.1f}: {'met' if met[-1] else 'MISSED'}."
    )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

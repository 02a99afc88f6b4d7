"""Whole-process time and memory of simflow's commands, in multiples of the start-up floor.

    python benchmarks/speed.py [--repeats N] [--simai-example workload_analytical.txt]

It also times `simflow.train` in this process, once that is warm.
Cases and the floor take turns, so that a busy machine slows them alike. Exits 1 on a missed target.
"""

import argparse
import math
import os
import shlex
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from processes import Cost, floor_command, measure
from warm_training import warm_times_ms

SIMFLOW = [sys.executable, "-m", "simflow"]
WORKLOADS = Path(__file__).resolve().parents[1] / "workloads"
SIMAI_SIZES = (4096, 1024)
MOST_WARM_MS = 10


class Case(NamedTuple):
    name: str
    arguments: list[str]
    most_floors: float
    most_mb: float = math.inf


CASES = [
    Case("`--help`", ["--help"], 0.5),
    Case(
        "`run`, 1 KiB DP allreduce, 2,048 GPUs, from files",
        ["run", str(WORKLOADS / "tp8_dp256_allreduce_1k.txt"), "--topo", "topology"],
        2.5,
        400,
    ),
    Case(
        "`run`, the same with all-to-all",
        ["run", str(WORKLOADS / "tp8_dp256_alltoall_1k.txt"), "--topo", "topology"],
        2.5,
        400,
    ),
    Case(
        "`bench allreduce`, 2,048 GPUs, 8 B to 16 GiB",
        ["bench", "allreduce", "--gpus", "2048", "-b", "8", "-e", "16G"],
        3,
        500,
    ),
    Case(
        "`bench alltoall`, 2,048 GPUs, 1 GiB",
        ["bench", "alltoall", "--gpus", "2048", "--size", "1G"],
        5,
        1000,
    ),
    *(
        Case(
            f"`simai simulator`, {size} B DP allreduce, 2,048 GPUs",
            ["simai", "simulator", "-w", f"{size}.txt", "-n", "topology"],
            3,
        )
        for size in SIMAI_SIZES
    ),
    Case(
        "`train`, Llama 3 405B, 16,384 GPUs, TP 8, PP 16",
        shlex.split(
            "train --model llama3-405b --gpus 16384 --tp 8 --pp 16 --vpp 8 --sequence-parallel "
            "--zero 1 --dp-overlap --seq 8192 --global-batch 2048"
        ),
        5,
        2000,
    ),
    Case(
        "`train`, DeepSeek-V3, 2,048 GPUs, EP 64, PP 16",
        shlex.split(
            "train --model deepseek-v3 --gpus 2048 --gpu-type H800 --ep 64 --pp 16 --zero 1 "
            "--dp-overlap --stack tuned --precision fp8 --seq 4096 --global-batch 15360"
        ),
        5,
        2000,
    ),
]


def example_cases(workload: Path) -> list[Case]:
    flags = shlex.split("-g 9216 -nv 360 -nic 48.5 -n_p_s 8 -g_p_s 8 -r example-")
    return [
        Case(f"`run {workload.name}`, 9,216 GPUs", ["run", str(workload)], 5, 1000),
        Case(
            "`simai analytical`, the same",
            ["simai", "analytical", "-w", str(workload), *flags],
            5,
            1000,
        ),
    ]


def median_costs(cases: list[Case], repeats: int) -> list[Cost]:
    """The floor's, then each case's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure([*SIMFLOW, "topo", "--gpus", "2048", "--nvlink", "1440", "-o", "topology"], folder)
        for size in SIMAI_SIZES:
            layout = f"--tp 8 --dp 256 --size {size} -o {size}.txt".split()
            measure([*SIMFLOW, "workload", "allreduce", *layout], folder)
        commands = [floor_command(folder), *(SIMFLOW + case.arguments for case in cases)]
        rounds = [[measure(command, folder) for command in commands] for _ in range(1 + repeats)]
    warm = zip(*rounds[1:], strict=True)
    return [Cost(*map(median, zip(*costs, strict=True))) for costs in warm]


def print_costs(cases: list[Case], floor: Cost, costs: list[Cost]) -> bool:
    """Returns whether all meet their targets."""
    print("| Case | Wall s | CPU s | x floor | Peak MB | Target |\n|---|---|---|---|---|---|")
    print(f"| the floor | {floor.wall_s:.2f} | {floor.cpu_s:.2f} | 1 | {floor.peak_mb:.0f} | |")
    all_met = True
    for case, cost in zip(cases, costs, strict=True):
        floors = cost.wall_s / floor.wall_s
        met = floors <= case.most_floors and cost.peak_mb <= case.most_mb
        all_met &= met
        target = f"{case.most_floors}x" + (
            f", {case.most_mb} MB" if case.most_mb < math.inf else ""
        )
        print(
            f"| {case.name} | {cost.wall_s:.2f} | {cost.cpu_s:.2f} | {floors:.2f} | "
            f"{cost.peak_mb:.0f} | {target}: {'met' if met else 'MISSED'} |"
        )
    return all_met


def print_warm_training() -> bool:
    """Returns whether the spread of jobs meets its target."""
    print("\n| `train`, warm | Jobs | Median ms | Slowest ms |\n|---|---|---|---|")
    medians_ms = []
    for name, times_ms in warm_times_ms().items():
        medians_ms.append(median(times_ms))
        print(f"| {name} | {len(times_ms)} | {medians_ms[-1]:.0f} | {max(times_ms):.0f} |")
    met = medians_ms[0] <= MOST_WARM_MS
    print(f"\nThe first median's target is {MOST_WARM_MS} ms: {'met' if met else 'MISSED'}.")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--simai-example", type=Path, help="SimAI's workload_analytical.txt")
    given = parser.parse_args()
    cases = CASES + (example_cases(given.simai_example.resolve()) if given.simai_example else [])
    os.environ.update(AS_SEND_LAT="2", AS_PXN_ENABLE="1")
    floor, *costs = median_costs(cases, given.repeats)
    all_met = print_costs(cases, floor, costs)
    all_met &= print_warm_training()
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

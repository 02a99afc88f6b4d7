"""What ten times the input costs each command, in CPU time and memory beyond its own start-up's.

    python benchmarks/growth.py [--only COMMAND ...]

Every figure is of one whole process, less the same command on a tiny input. Exits 1 where a cost
grows much more than the job does.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import large_inputs as inputs
from processes import Cost, floor_command, measure

SIMFLOW = [sys.executable, "-m", "simflow"]
SLACK = 1.6  # For a logarithm, for caches that the larger case outgrows, and for noise.
# A smaller cost than these is mostly noise, so growth is counted from them.
LEAST_FLOORS, LEAST_MB = 0.5, 30


class Case(NamedTuple):
    command: str
    unit: str
    size: int
    arguments: Callable[[Path, int], str]
    """For a size. It writes what they name into the folder."""
    time_needed: float = 10
    """How much the job itself grows. So is `memory_needed`."""
    memory_needed: float = 10
    tiny_size: int = 2
    """One that costs next to nothing, but loads the same modules and kernels."""


def _simulator(folder: Path, rows: int) -> str:
    measure([*SIMFLOW, "topo", "--gpus", "128", "-o", "fabric"], folder)
    return f"-w {inputs.workload(folder, rows, 128, 10)} -n fabric"


CASES = [
    Case("topo", "GPUs", 52_424, lambda _, n: f"--gpus {n} -o fabric", tiny_size=128),
    Case("workload", "sizes", 5000, lambda _, n: f"allreduce --dp 64 {inputs.sizes(n)}"),
    Case("run", "rows of 10 sizes", 2000, lambda at, n: inputs.workload(at, n, 1024, 10)),
    Case("run", "rows of distinct sizes", 1000, lambda at, n: inputs.workload(at, n, 1024, n)),
    # With TP 4, the DP rings meet TP's on the NVLinks.
    Case("run", "such rows that contend", 500, lambda at, n: inputs.workload(at, n, 1024, n, 4)),
    Case(
        "bench",
        "GPUs, allreduce",
        26_208,
        lambda _, n: f"allreduce --gpus {n} --size 16G",
        tiny_size=128,
    ),
    # Every GPU sends to every other.
    Case(
        "bench",
        "GPUs, all-to-all",
        1632,
        lambda _, n: f"alltoall --gpus {n} --size 16G",
        100,
        tiny_size=128,
    ),
    Case("compare", "logs", 200, inputs.logs),
    Case(
        "calibrate",
        "sizes in a log",
        30,
        lambda at, n: f"{inputs.logs(at, 1, n)} -o site.toml",
        tiny_size=5,
    ),
    Case("flows", "flows", 100_000, lambda at, n: f"{inputs.flows(at, n)} --gpus 1024"),
    Case(
        "train",
        "GPUs",
        12_800,
        lambda _, n: (
            f"--model llama3-405b --gpus {n} --tp 8 --pp 16 --zero 1 --seq 8192 "
            f"--global-batch {n // 8}"
        ),
        tiny_size=256,
    ),
    Case(
        "plan",
        "GPUs",
        256,
        lambda _, n: f"--model llama3-70b --gpus {n} --global-batch {n} --seq 8192",
        tiny_size=32,
    ),
    Case(
        "sweep",
        "cases",
        300,
        lambda at, n: f"{inputs.matrix(at, n)} --workers 0",
        memory_needed=1,
    ),
    # Ten times the jobs have ten times the events, and each meets several times the neighbours.
    Case(
        "share",
        "jobs placed at random",
        6,
        lambda at, n: f"{inputs.training_jobs(at, n)} --gpus 1024 --placement random",
        30,
    ),
    Case(
        "share",
        "sequences beside a 1 KiB probe",
        128,
        lambda at, n: f"{inputs.probed_job(at, n)} --gpus 256 --switch-ports 32 --placement spread",
        tiny_size=16,
    ),
    Case("scan", "servers", 400, lambda _, n: f"--hosts node[0001-{n:04}] -o scan"),
    Case(
        "simai topo",
        "GPUs",
        8192,
        lambda _, n: f"-topo Spectrum-X -g {n} -gt H100 -app 2048",
        tiny_size=512,
    ),
    Case("simai simulator", "rows", 1000, _simulator),
    Case(
        "simai analytical",
        "rows",
        1000,
        lambda at, n: (
            f"-w {inputs.workload(at, n, 1024, 10)} -g 1024 -g_p_s 8 -n_p_s 8 -nv 360 -nic 48.5"
        ),
    ),
]


def cost_of(case: Case, size: int) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        arguments = f"{case.command} {case.arguments(Path(name), size)}"
        return measure(SIMFLOW + arguments.split(), Path(name))


def floor_cost() -> Cost:
    with tempfile.TemporaryDirectory() as name:
        command = floor_command(Path(name))
        measure(command, Path(name))  # This one compiles.
        return measure(command, Path(name))


def beyond(cost: Cost, tiny: Cost, floor: Cost) -> tuple[float, float]:
    """CPU time in floors, and MB. Commands start up at different costs, most below the floor."""
    return max(cost.cpu_s - tiny.cpu_s, 0) / floor.cpu_s, max(cost.peak_mb - tiny.peak_mb, 0)


def least(*costs: Cost) -> Cost:
    return Cost(*map(min, zip(*costs, strict=True)))


def print_case(case: Case, floor: Cost) -> bool:
    # The large one runs in the middle, so that the later ones find every kernel compiled.
    sizes = (case.tiny_size, case.size, 10 * case.size, case.size, case.tiny_size)
    first_tiny, first_small, large, small, tiny = (cost_of(case, size) for size in sizes)
    small, tiny = least(first_small, small), least(first_tiny, tiny)
    small_floors, small_mb = beyond(small, tiny, floor)
    large_floors, large_mb = beyond(large, tiny, floor)
    time = large_floors / max(small_floors, LEAST_FLOORS)
    memory = large_mb / max(small_mb, LEAST_MB)
    is_met = time <= SLACK * case.time_needed and memory <= SLACK * case.memory_needed
    print(
        f"| `{case.command}` | {case.size:,} {case.unit} | {small_floors:.2f} | {large_floors:.2f} "
        f"| {time:.1f}x of {case.time_needed}x | {small_mb:.0f} | {large_mb:.0f} "
        f"| {memory:.1f}x of {case.memory_needed}x | {'met' if is_met else 'MISSED'} |",
        flush=True,
    )
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = list(dict.fromkeys(case.command for case in CASES))
    parser.add_argument("--only", nargs="+", choices=commands, default=commands)
    asked = parser.parse_args().only
    print("| Command | Input | Floors | At 10x | Growth, of the job's | MB | At 10x | Growth | |")
    print("|---|---|---|---|---|---|---|---|---|")
    floor = floor_cost()
    results = [print_case(case, floor) for case in CASES if case.command in asked]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

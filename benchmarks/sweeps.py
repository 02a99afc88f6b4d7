"""How a sweep scales with workers and with cases, and how long a plan takes.

    python benchmarks/sweeps.py [--only workers|memory|plan] [--cases N]

Every figure is of whole processes, start-up included. Exits 1 on a missed target.
"""

import argparse
import shlex
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from statistics import median

import psutil
from processes import Cost, floor_command, measure

SIMFLOW = [sys.executable, "-m", "simflow"]
LEAST_SPEED_UP = 1.6
MOST_MEMORY_GROWTH = 1.15
MOST_PLAN_FLOORS = 20
PLANS = [(512, 4096), (1024, 8192), (4096, 8192)]

# Each has 100 layouts, and as many sequence lengths as make up the cases.
_TRAINING = """
spec: {{model: llama3-70b, gpu_type: H100, gpus: 256, sequence_parallel: true, zero: 1}}
products:
  - seq: {seqs}
    global_batch: [256, 512, 768, 1024, 1280]
    tp: [4, 8]
    pp: [4, 8]
    vpp: [1, 2, 3, 4, 5]
"""
# The client's cost for a case does not depend on the model, so a small one shows it sooner.
_SMALL_TRAINING = """
spec: {{layers: 2, hidden: 512, heads: 8, gpu_type: H100, gpus: 8}}
products:
  - {{seq: {seqs}, micro_batch: {sizes}, recompute: [none, full], zero: [0, 1]}}
"""
_runs = count()


def swept(matrix: str, cases: int, workers: int, folder: Path) -> Cost:
    seqs = [2048 + 256 * step for step in range(cases // 100)]
    (folder / "matrix.yaml").write_text(matrix.format(seqs=seqs, sizes=list(range(1, 26))))
    arguments = shlex.split(f"sweep matrix.yaml -o out{next(_runs)} --workers {workers}")
    cost = measure(SIMFLOW + arguments, folder)
    said = (folder / "output.txt").read_text()
    if "invalid" in said or "failed" in said:
        sys.exit(f"Not every case ran:\n{said}")
    return cost


@contextmanager
def watched_memory() -> Iterator[dict[str, float]]:
    """Gives the peak MB of the client, which holds the scheduler, and of its largest worker."""
    peaks_mb, is_over = {"client": 0.0, "worker": 0.0}, threading.Event()

    def watch() -> None:
        while not is_over.wait(0.25):
            with suppress(psutil.Error):
                for client in psutil.Process().children():
                    for name, own in (("client", [client]), ("worker", client.children())):
                        sizes_mb = [each.memory_info().rss / 1e6 for each in own]
                        peaks_mb[name] = max([peaks_mb[name], *sizes_mb])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks_mb
    finally:
        is_over.set()
        watcher.join()


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def print_workers(cases: int, folder: Path) -> bool:
    print(f"| {cases:,} training cases | Wall s | CPU s |\n|---|---|---|")
    costs = {workers: swept(_TRAINING, cases, workers, folder) for workers in (1, 2)}
    for workers, cost in costs.items():
        print(f"| `--workers {workers}` | {cost.wall_s:.1f} | {cost.cpu_s:.1f} |")
    speed_up = costs[1].wall_s / costs[2].wall_s
    is_met = speed_up >= LEAST_SPEED_UP
    print(f"\nTwo are {speed_up:.2f}x as fast. Target {LEAST_SPEED_UP}x: {verdict(is_met)}.\n")
    return is_met


def print_memory(cases: int, folder: Path) -> bool:
    print("| Cases, on two workers | Wall s | Client MB | A worker's MB |\n|---|---|---|---|")
    peaks = []
    for own in (cases, 10 * cases):
        with watched_memory() as mb:
            cost = swept(_SMALL_TRAINING, own, 2, folder)
        print(f"| {own:,} | {cost.wall_s:.1f} | {mb['client']:.0f} | {mb['worker']:.0f} |")
        peaks.append(mb)
    growth = max(peaks[1][name] / peaks[0][name] for name in peaks[0])
    is_met = growth <= MOST_MEMORY_GROWTH
    print(f"\nMemory grew {growth:.2f}x. Target {MOST_MEMORY_GROWTH}x: {verdict(is_met)}.\n")
    return is_met


def print_plan(cases: int, folder: Path) -> bool:
    floor, all_met = floor_command(folder), True
    print("| `plan`, Llama 3 70B, 1,024 H100s | Wall s | CPU s | x floor | Target |")
    print("|---|---|---|---|---|")
    for batch, seq in PLANS:
        floor_s = median(measure(floor, folder).wall_s for _ in range(3))
        job = f"plan --model llama3-70b --gpus 1024 --global-batch {batch} --seq {seq}"
        cost = measure(SIMFLOW + job.split(), folder)
        floors = cost.wall_s / floor_s
        all_met &= floors <= MOST_PLAN_FLOORS
        print(
            f"| batch {batch:,}, sequence {seq:,} | {cost.wall_s:.1f} | {cost.cpu_s:.1f} | "
            f"{floors:.1f} | {MOST_PLAN_FLOORS}x: {verdict(floors <= MOST_PLAN_FLOORS)} |"
        )
    return all_met


def main() -> int:
    parts = {"workers": print_workers, "memory": print_memory, "plan": print_plan}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--cases", type=int, default=2000, help="a multiple of 100")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        swept(_TRAINING, 100, 0, Path(name))  # Compiles the kernels, if they are new.
        chosen = [parts[given.only]] if given.only else parts.values()
        results = [part(given.cases, Path(name)) for part in chosen]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

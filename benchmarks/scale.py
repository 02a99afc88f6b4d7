"""Whole-process time and memory on the largest fabrics, in multiples of the start-up floor.

    python benchmarks/scale.py [--repeats N]

It needs 6 GB of memory. Exits 1 on a missed target.
"""

import argparse
import shlex
import sys

from speed import Case, median_costs, print_costs

MOST_GROWTH = 12


def bench(name: str, arguments: str, most_floors: float, most_mb: float) -> Case:
    return Case(name, ["bench", *shlex.split(arguments)], most_floors, most_mb)


def train(gpus: int, most_floors: float, most_mb: float) -> Case:
    job = f"--model llama3-405b --tp 8 --pp 16 --zero 1 --seq 8192 --global-batch {gpus // 8}"
    arguments = ["train", "--gpus", str(gpus), *job.split()]
    return Case(f"`train`, Llama 3 405B, {gpus:,} GPUs", arguments, most_floors, most_mb)


SLOW_PLAN = "plan --model llama3-70b --gpus 1024 --global-batch 1024 --seq 8192 --slow-gpu 3=0.5"
DESIGNS = {
    "Llama 3 405B": "--model llama3-405b --tp 8 --pp 16 --zero 1 --seq 8192 --global-batch 2048",
    "DeepSeek-V3": "--model deepseek-v3 --ep 64 --pp 16 --zero 1 --recompute full --seq 4096 "
    "--global-batch 32768",
    "an all-to-all": "--collective alltoall --size 1G",
}
CASES = [
    bench("allreduce, 16,384 GPUs", "allreduce --gpus 16384 --size 1G", 3, 600),
    bench("allreduce, 131,072 GPUs", "allreduce --gpus 131072 --size 1G", 8, 2000),
    bench(
        "the same, 1% of links failed",
        "allreduce --gpus 131072 --size 1G --fail-fraction 0.01",
        15,
        3000,
    ),
    bench(
        "allreduce, 16,384 GPUs, 50 seeds", "allreduce --gpus 16384 --size 1G --seeds 50", 8, 400
    ),
    bench("allreduce, 1,048,576 GPUs, 16 GiB", "allreduce --gpus 1048576 --size 16G", 10, 3000),
    bench("16 trees, 524,288 GPUs, 1 MiB", "allreduce --gpus 524288 --size 1M", 30, 6000),
    bench("all-to-all, 16,384 GPUs", "alltoall --gpus 16384 --size 1G", 20, 2000),
    bench("all-to-all, 65,536 GPUs, 16 GiB", "alltoall --gpus 65536 --size 16G", 15, 2000),
    bench("all-to-all, 262,144 GPUs, 16 GiB", "alltoall --gpus 262144 --size 16G", 60, 6000),
    train(262_144, 5, 1500),
    train(1_048_576, 20, 6000),
    Case("`plan`, Llama 3 70B, 1,024 GPUs, one of them slow", SLOW_PLAN.split(), 15, 600),
    *(
        Case(f"`design`, 16,384 GPUs, {name}", f"design --gpus 16384 {work}".split(), 60, 4000)
        for name, work in DESIGNS.items()
    ),
    bench("16 rings, 51,200 GPUs", "allreduce --gpus 51200 --size 256G --algo ring", 8, 2000),
    bench("16 rings, 512,000 GPUs", "allreduce --gpus 512000 --size 256G --algo ring", 30, 6000),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    floor, *costs = median_costs(CASES, parser.parse_args().repeats)
    all_met = print_costs(CASES, floor, costs)
    small, large = costs[-2:]
    growth = large.wall_s / small.wall_s, large.peak_mb / small.peak_mb
    met = max(growth) <= MOST_GROWTH
    print(f"\nTen times the GPUs cost the rings {growth[0]:.1f} times the time and", end=" ")
    print(f"{growth[1]:.1f} times the memory. {MOST_GROWTH}x: {'met' if met else 'MISSED'}.")
    return 0 if all_met and met else 1


if __name__ == "__main__":
    sys.exit(main())

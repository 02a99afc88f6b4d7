"""The packet engine beside SimAI's packet simulator, and its largest cases.

    python benchmarks/packets.py [FOLDER] [--seed N] [--all]

FOLDER holds results.csv, flows/, topologies/ and confs/; by default it is measurements/congestion.
An error is against the nearer end of the range of SimAI's runs. Exits 1 if a target is missed.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from processes import floor_command, measure

import simflow

RECORDED_FLOOR_S = 0.7
"""Of the machine on which SimAI's `cpu_s` was measured."""
TOLERANCE = 0.1
# With the most floors and megabytes that each may take.
LARGE = {
    "bench allreduce --gpus 128 --size 1G": (15, np.inf),
    "bench allreduce --gpus 2048 --size 16M": (20, 2000),
}


def errors_of(folder: Path, row: dict[str, str], settings: simflow.Settings) -> list[float]:
    """Of the total and of the mean duration, and then the CPU time of the event loop."""
    fabric = simflow.read_topology(folder / "topologies" / row["topology"])
    settings = settings.replace(conf=folder / f"confs/{row['conf']}.conf")
    result = simflow.run_flows(folder / f"flows/{row['flows']}.csv", fabric, settings)
    mean_us = (result.flows.finish_us - result.flows.start_us).mean()
    errors = [
        time_us / np.clip(time_us, float(row[f"{name}_min"]), float(row[f"{name}_max"])) - 1
        for name, time_us in (("total_us", result.total_us), ("mean_duration_us", mean_us))
    ]
    return [*errors, result.engine_cpu_s or 0.0]


def print_rows(folder: Path, seed: int, lists_all: bool, floor_s: float) -> bool:
    with (folder / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    print("| Engine | Of | Median error | Within 10% | Worst |\n|---|---|---|---|---|")
    for engine in ("steps", "packets"):
        settings = simflow.Settings(engine=engine, seed=seed)
        table = np.array([errors_of(folder, row, settings) for row in rows])
        errors = np.abs(table[:, :2])
        for name, own in zip(("total", "mean duration"), errors.T, strict=True):
            within = np.mean(own <= TOLERANCE)
            print(f"| {engine} | {name} | {np.median(own):.2%} | {within:.0%} | {own.max():.0%} |")
    print("\n| Topology | Flows | Conf | Total | Mean duration |\n|---|---|---|---|---|")
    for row, (total, mean, _) in zip(rows, table, strict=True):
        if lists_all or max(abs(total), abs(mean)) > TOLERANCE:
            case = " | ".join(row[name] for name in ("topology", "flows", "conf"))
            print(f"| {case} | {total:+.1%} | {mean:+.1%} |")
    recorded_s, own_s = sum(float(row["cpu_s"]) for row in rows), table[:, 2].sum()
    ratio = recorded_s * floor_s / RECORDED_FLOOR_S / own_s
    print(
        f"\n{len(rows)} event loops: {own_s:.2f} s, against {recorded_s:.1f} s recorded. "
        f"Scaled by the floors ({floor_s:.2f} s here), that is {ratio:.0f} times as fast.\n"
    )
    is_accurate = (
        np.median(errors, axis=0).max() <= 0.02 and (errors <= TOLERANCE).mean(0).min() >= 0.85
    )
    return bool(is_accurate and ratio >= 10)


def print_large(folder: Path, floor_s: float) -> bool:
    print("| Case | Wall s | x floor | Peak MB |\n|---|---|---|---|")
    all_met = True
    for line, (most_floors, most_mb) in LARGE.items():
        cost = measure([sys.executable, "-m", "simflow", *line.split(), "--engine=packets"], folder)
        print(
            f"| `{line}` | {cost.wall_s:.1f} | {cost.wall_s / floor_s:.1f} | {cost.peak_mb:.0f} |"
        )
        all_met &= cost.wall_s <= most_floors * floor_s and cost.peak_mb <= most_mb
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = Path(__file__).resolve().parents[1] / "measurements/congestion"
    parser.add_argument("folder", nargs="?", type=Path, default=usual)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all", action="store_true", help="list every row")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        floor_s = median(measure(floor_command(folder), folder).wall_s for _ in range(5))
        all_met = print_rows(given.folder, given.seed, given.all, floor_s)
        all_met &= print_large(folder, floor_s)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

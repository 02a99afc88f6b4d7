"""The `simai` profile beside SimAI's packet simulator, on the same files.

    python benchmarks/against_simai.py FOLDER [--all]

FOLDER holds packet_level_results.csv and workloads/. The error is rank 0's time against the nearer
end of the range that SimAI's own runs spanned.
"""

import csv
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import simflow
from simflow.simai.end_to_end import EndToEnd
from simflow.simai.simulator import run_simulator
from simflow.simai.topo import fabric_for

COLUMNS = ("fwd", "wg", "ig")
TOLERANCE = 0.05


class Compared(NamedTuple):
    row: dict[str, str]
    time_us: float
    error: float


@cache
def table_for(workload_file: Path, generator_args: str, env: str) -> EndToEnd:
    variables = dict(setting.split("=") for setting in env.split())
    fabric = fabric_for(generator_args.split())
    return run_simulator(simflow.read_workload(workload_file), fabric, variables).table


def compared(folder: Path, row: dict[str, str]) -> Compared:
    table = table_for(
        folder / "workloads" / row["workload_file"], row["generator_args"], row["env"]
    )
    time_us = table.communication_us[int(row["layer_index"]), COLUMNS.index(row["column"])]
    nearest_us = np.clip(time_us, float(row["time_us_min"]), float(row["time_us_max"]))
    return Compared(row, time_us, time_us / nearest_us - 1)


def main(folder: Path, lists_all: bool) -> None:
    with (folder / "packet_level_results.csv").open(newline="") as file:
        results = [compared(folder, row) for row in csv.DictReader(file)]
    errors = np.abs([each.error for each in results])
    tutorial = errors[["tutorial" in each.row["workload_file"] for each in results]]
    print(f"{len(errors)} rows: median error {np.median(errors):.3%}, ", end="")
    print(f"{np.mean(errors <= 0.01):.1%} within 1%, {np.mean(errors <= TOLERANCE):.1%} within 5%.")
    print(f"The tutorial's {len(tutorial)} rows: at most {tutorial.max():.2%}.\n")
    print("| Generator's flags | Variables | Collective | SimAI (µs) | simflow (µs) | Error |")
    print("|---|---|---|---|---|---|")
    for row, time_us, error in results:
        if lists_all or abs(error) > TOLERANCE:
            what = f"{row['group_kind']} {row['group_size']} {row['collective'].lower()}"
            span = " to ".join(dict.fromkeys([row["time_us_min"], row["time_us_max"]]))
            print(
                f"| `{row['generator_args']}` | {row['env']} | {what}, {row['bytes']} B | {span} "
                f"| {time_us:.3f} | {error:+.1%} |"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--all" in sys.argv[2:])

"""The `simai` profile, under both engines, beside SimAI's packet simulator on the same files.

    python benchmarks/against_simai.py FOLDER [--all]

FOLDER holds packet_level_results.csv and workloads/. The error is rank 0's time against the nearer
end of the range that SimAI's own runs spanned. The table has the rows that either engine misses.
"""

import csv
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import simflow
from simflow.names import Engine
from simflow.simai.backlog import queueing_note
from simflow.simai.simulator import run_simulator
from simflow.simai.topo import fabric_for
from simflow_native.jit import Floats

COLUMNS = ("fwd", "wg", "ig")
TOLERANCE = 0.05
MOST_SIMAI_CPU_S = 1800
"""Past this, a run would take minutes as packets here too."""


class Compared(NamedTuple):
    """The time and the error are NaN if the row was skipped."""

    time_us: float
    error: float
    is_noted: bool = False
    """Whether the flow engine says that packets would differ."""


@cache
def simulated(workload: Path, generator_args: str, env: str, engine: Engine) -> tuple[Floats, bool]:
    variables = dict(setting.split("=") for setting in env.split())
    fabric = fabric_for(generator_args.split())
    answer = run_simulator(simflow.read_workload(workload), fabric, variables, engine=engine)
    is_noted = engine is Engine.STREAMS and any(queueing_note(answer.simulation))
    return answer.table.communication_us, is_noted


def compared(folder: Path, row: dict[str, str], engine: Engine) -> Compared:
    workload = folder / "workloads" / row["workload_file"]
    try:
        if engine is Engine.PACKETS and float(row["cpu_s"]) > MOST_SIMAI_CPU_S:
            raise simflow.InputError("it would take minutes")
        times_us, is_noted = simulated(workload, row["generator_args"], row["env"], engine)
    except simflow.InputError as error:
        print(f"{engine} skips {workload.name} on {row['generator_args']}: {error.cause}.")
        return Compared(np.nan, np.nan)
    time_us = times_us[int(row["layer_index"]), COLUMNS.index(row["column"])]
    nearest_us = np.clip(time_us, float(row["time_us_min"]), float(row["time_us_max"]))
    return Compared(time_us, time_us / nearest_us - 1, is_noted)


def summary(rows: list[dict[str, str]], results: list[Compared]) -> str:
    errors = np.abs([each.error for each in results])
    tutorial = errors[["tutorial" in row["workload_file"] for row in rows]]
    errors, tutorial = (each[~np.isnan(each)] for each in (errors, tutorial))
    return (
        f"{len(errors)} of {len(rows)} rows, median error {np.median(errors):.3%}, "
        f"{np.mean(errors <= 0.01):.1%} within 1%, {np.mean(errors <= TOLERANCE):.1%} within 5%. "
        f"The tutorial's {len(tutorial)} rows: at most {tutorial.max(initial=0):.2%}."
    )


def cell(each: Compared) -> str:
    if np.isnan(each.error):
        return "skipped"
    return f"{each.time_us:.1f} ({f'{each.error:+.1%}' if each.error else 'inside'})"


def main(folder: Path, lists_all: bool) -> None:
    with (folder / "packet_level_results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    flows, packets = (
        [compared(folder, row, engine) for row in rows]
        for engine in (Engine.STREAMS, Engine.PACKETS)
    )
    print(f"Flows: {summary(rows, flows)}\nPackets: {summary(rows, packets)}")
    for is_noted, which in ((True, "with"), (False, "without")):
        errors = np.abs([each.error for each in flows if each.is_noted is is_noted])
        print(
            f"Flows {which} the note on queues: {len(errors)} rows, {sum(errors > 0.01)} over 1% "
            f"off and {sum(errors > TOLERANCE)} over 5%."
        )
    print("\n| Generator's flags | Variables | Collective | SimAI (µs) | Flows | Note | Packets |")
    print("|---|---|---|---|---|---|---|")
    for row, flow, packet in zip(rows, flows, packets, strict=True):
        if lists_all or max(abs(flow.error), abs(packet.error)) > TOLERANCE:
            what = f"{row['group_kind']} {row['group_size']} {row['collective'].lower()}"
            span = " to ".join(dict.fromkeys([row["time_us_min"], row["time_us_max"]]))
            print(
                f"| `{row['generator_args']}` | {row['env']} | {what}, {row['bytes']} B | {span} "
                f"| {cell(flow)} | {'yes' if flow.is_noted else 'no'} | {cell(packet)} |"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--all" in sys.argv[2:])

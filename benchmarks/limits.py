"""Runs a command at each limit that the manual states, and prints its time and memory.

    python benchmarks/limits.py [NAME ...] [--fraction 0.1]

Every figure is of one whole process. Exits 1 if one is refused, or is over its budget.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import large_inputs as inputs
from processes import measure

from simflow.analysis.seeds import MAX_SEEDS
from simflow.api.design import MAX_DESIGNED_GPUS
from simflow.engine.backends.packets import MAX_CROSSINGS
from simflow.engine.backends.spelling import MAX_MESSAGES
from simflow.graph.tasks import MAX_TASKS
from simflow.measure.acceptance.plan import MAX_SCANNED_SERVERS
from simflow.measure.logs import measurement
from simflow.report.html.cases import MAX_CASES_SHOWN
from simflow.results.traffic import MAX_EXPORTED_FLOWS
from simflow.routing.router import MAX_PAIRS
from simflow.study.share.jobs import MAX_JOBS
from simflow.study.sweep import matrix
from simflow.topology.fabric import MAX_GPUS
from simflow.training import checks
from simflow.training.options import MAX_LAYERS
from simflow.units import MAX_LADDER_SIZES
from simflow.workload.flows import MAX_FLOWS
from simflow.workload.groups import MAX_STAGES
from simflow.workload.simai import file as workload_file
from simflow.workload.simai.graph import MAX_DISTINCT_COLLECTIVES

SIMFLOW = [sys.executable, "-m", "simflow"]
MOST_CPU_S, MOST_MB = 150, 8000
_JOBS_UNDER_CONTENTION_LIMIT = 96  # MAX_CONTENTION_VISITS counts work, which no option sets.
_TRAIN = "train --hidden 1024 --heads 8 --seq 4096"


class Limit(NamedTuple):
    value: int
    unit: str
    arguments: Callable[[Path, int], str]
    """For a value. It writes what they name into the folder."""
    is_many_runs: bool = False
    """It counts whole simulations, whose time is the user's to choose. Only memory has a budget."""


def _servers(gpus: float) -> int:
    return int(gpus) // 8 * 8


def _pipeline_workload(folder: Path, tasks: int) -> str:
    """1,024 stages, on which a row of a micro-batch is two tasks, and the sends add a few."""
    batches = tasks // (1024 * (2 * 64 + 5))
    header = (
        f"HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 1 ep: 1 pp: 1024 vpp: 1 "
        f"ga: {batches} all_gpus: 1024 checkpoints: 0 checkpoint_initiates: 0 pp_comm: 1048576"
    )
    rows = [f"l{row}\t-1\t1000\tNONE\t0\t1000\tNONE\t0\t0\tNONE\t0\t0" for row in range(64)]
    return inputs.written(folder / "workload.txt", header, str(64 * batches), *rows * batches)


def _incast(folder: Path, packets: int) -> str:
    """Under one leaf, so that a packet and its answer cross four links."""
    rows = (f"{8 * server},0,{packets // 16 * 9000},0" for server in range(1, 17))
    return inputs.written(folder / "flows.csv", "src,dst,bytes,start_us", *rows)


def _ring_messages(_: Path, messages: int) -> str:
    gpus = _servers((messages / 2) ** 0.5)
    return (
        f"bench allreduce --gpus {gpus} --size 1M --engine steps --algo ring --proto LL "
        "--nccl NCCL_MAX_NCHANNELS=1"
    )


LIMITS = {
    "gpus": Limit(
        MAX_GPUS, "GPUs", lambda _, n: f"bench allreduce --gpus {_servers(n)} --size 16G"
    ),
    "fabric": Limit(MAX_GPUS, "GPUs", lambda _, n: f"topo --gpus {_servers(n)} -o fabric"),
    "pairs": Limit(
        MAX_PAIRS, "pairs", lambda _, n: f"bench alltoall --gpus {_servers(n**0.5)} --size 16G"
    ),
    "flows": Limit(MAX_FLOWS, "flows", lambda at, n: f"flows {inputs.flows(at, n)} --gpus 1024"),
    "exported-flows": Limit(
        MAX_EXPORTED_FLOWS,
        "flows",
        lambda _, n: f"bench alltoall --gpus {_servers(n**0.5)} --size 1G --flows flows.csv",
    ),
    "crossings": Limit(
        MAX_CROSSINGS,
        "crossings of a link by a packet",
        lambda at, n: f"flows {_incast(at, n // 4)} --gpus 256 --engine packets",
    ),
    "messages": Limit(MAX_MESSAGES, "messages", _ring_messages),
    "tasks": Limit(MAX_TASKS, "tasks", lambda at, n: f"run {_pipeline_workload(at, n)}"),
    "sizes": Limit(
        MAX_LADDER_SIZES, "sizes", lambda _, n: f"bench allreduce --gpus 1024 {inputs.sizes(n)}"
    ),
    "seeds": Limit(
        MAX_SEEDS, "seeds", lambda _, n: f"bench allreduce --gpus 64 --size 1G --seeds {n}", True
    ),
    "rows": Limit(
        workload_file.MAX_ROWS, "rows", lambda at, n: f"run {inputs.workload(at, n, 1024, 10)}"
    ),
    "collectives": Limit(
        MAX_DISTINCT_COLLECTIVES,
        "distinct collectives",
        lambda at, n: f"run {inputs.workload(at, n // 3, 1024, n, 4)}",
    ),
    "jobs": Limit(
        MAX_JOBS, "jobs", lambda at, n: f"share {inputs.training_jobs(at, n)} --gpus {16 * n}"
    ),
    "contention": Limit(
        _JOBS_UNDER_CONTENTION_LIMIT,
        "jobs placed at random",
        lambda at, n: f"share {inputs.training_jobs(at, n)} --gpus {16 * n} --placement random",
    ),
    "matrix-rows": Limit(
        matrix.MAX_ROWS, "rows", lambda at, n: f"sweep {inputs.matrix(at, n, n)} --workers 0", True
    ),
    "cases": Limit(
        matrix.MAX_CASES, "cases", lambda at, n: f"sweep {inputs.matrix(at, n)} --workers 0", True
    ),
    "cases-shown": Limit(
        MAX_CASES_SHOWN,
        "cases",
        lambda at, n: f"sweep {inputs.matrix(at, n)} --workers 0 --html",
        True,
    ),
    "designed-gpus": Limit(
        MAX_DESIGNED_GPUS,
        "GPUs",
        lambda _, n: f"design --collective allreduce --size 4G --gpus {_servers(n)}",
        True,
    ),
    "layers": Limit(
        MAX_LAYERS, "layers", lambda _, n: f"{_TRAIN} --layers {n} --gpus 64 --tp 8 --zero 3"
    ),
    "stages": Limit(
        MAX_STAGES,
        "stages",
        lambda _, n: f"{_TRAIN} --layers {n} --gpus {8 * n} --tp 4 --pp {n} --micro-batches 512",
    ),
    "passes": Limit(
        checks._MOST_PASSES,
        "passes",
        lambda _, n: f"{_TRAIN} --layers 32 --gpus 256 --tp 8 --pp 16 --micro-batches {n // 32}",
    ),
    "zero-bubble-passes": Limit(
        checks._MOST_ZERO_BUBBLE_PASSES,
        "passes",
        lambda _, n: (
            f"{_TRAIN} --layers 32 --gpus 256 --tp 8 --pp 16 --schedule zb-1p "
            f"--micro-batches {n // 48}"
        ),
    ),
    "slices": Limit(
        checks._MOST_SLICED_LAYERS,
        "slices of layers",
        lambda _, n: (
            f"{_TRAIN} --layers {n // 256 * 8} --gpus 64 --tp 8 --pp 8 --schedule seq1f1b "
            "--sp-splits 32 --micro-batches 16"
        ),
    ),
    "scanned-servers": Limit(
        MAX_SCANNED_SERVERS, "servers", lambda _, n: f"scan --hosts node[0001-{n:04}] -o scan"
    ),
    "log-rows": Limit(
        measurement.MAX_ROWS, "rows", lambda at, n: f"compare {inputs.logs(at, 1, n)}"
    ),
    "logs": Limit(
        measurement.MAX_FILES_IN_FOLDER, "logs", lambda at, n: f"compare {inputs.logs(at, n)}", True
    ),
}


def print_limit(name: str, fraction: float) -> bool:
    limit = LIMITS[name]
    value = round(limit.value * fraction)
    with tempfile.TemporaryDirectory() as folder:
        arguments = limit.arguments(Path(folder), value)
        cost = measure(SIMFLOW + arguments.split(), Path(folder))
    is_met = cost.peak_mb <= MOST_MB and (limit.is_many_runs or cost.cpu_s <= MOST_CPU_S)
    print(
        f"| {name} | {value:,} {limit.unit} | `{arguments.split()[0]}` | {cost.cpu_s:.1f} "
        f"| {cost.peak_mb:.0f} | {'met' if is_met else 'MISSED'} |",
        flush=True,
    )
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all: {', '.join(LIMITS)}")
    parser.add_argument("--fraction", type=float, default=1.0, help="of each limit")
    given = parser.parse_args()
    if unknown := set(given.names) - LIMITS.keys():
        parser.error(f"no limit is named {min(unknown)}")
    print("| Limit | Input | Command | CPU s | Peak MB | Budget |\n|---|---|---|---|---|---|")
    results = [print_limit(name, given.fraction) for name in given.names or LIMITS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

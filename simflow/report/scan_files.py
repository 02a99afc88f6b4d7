"""A scan's tests as a table, as a Slurm script, and as text."""

import csv
import shlex
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import groupby
from typing import TextIO

from simflow.report.table import printable, spreadsheet_text, table
from simflow.results.acceptance import Scan
from simflow.results.scan_plan import SCAN_FORMAT_VERSION, SCAN_JOB_OUTPUT, PlannedTest, ScanStage
from simflow.topology.host_list import compressed
from simflow.units import counted

_PURPOSES = {
    ScanStage.SERVERS: "each server alone",
    ScanStage.PAIRS: "pairs of servers",
    ScanStage.INSIDE_LEAVES: "pairs of NICs on one leaf",
    ScanStage.ACROSS_LEAVES: "pairs of NICs on different leaves, to load every uplink",
    ScanStage.LEAVES: "the servers that share leaves",
    ScanStage.WHOLE: "all servers",
}
_ITERATIONS = 20
_ITERATIONS_UNDER_LOAD = 200  # So that the round's tests overlap, whenever each starts.


def write_table(planned: Sequence[PlannedTest], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*PlannedTest._fields, "format_version"])
    for test in planned:
        hosts, gpus = spreadsheet_text(" ".join(test.hosts)), " ".join(map(str, test.gpus))
        writer.writerow([*test[:4], hosts, gpus or "all", test.uplink_share, SCAN_FORMAT_VERSION])


def script_lines(
    planned: Sequence[PlannedTest],
    gpus_per_server: int,
    lids: Mapping[tuple[str, int], int],
    has_nvlink_between_servers: bool,
) -> Iterator[str]:
    """`lids` are by host and GPU."""
    hosts = list(dict.fromkeys(host for test in planned for host in test.hosts))
    yield "#!/bin/bash"
    yield "#SBATCH --job-name=simflow-scan --exclusive"
    yield f"#SBATCH --output={SCAN_JOB_OUTPUT}%j.txt"
    yield f"#SBATCH --nodes={len(hosts)} --ntasks-per-node={gpus_per_server}"
    yield f"#SBATCH --gpus-per-node={gpus_per_server}"
    yield f"#SBATCH --nodelist={shlex.quote(','.join(compressed(hosts)))}"
    yield from ("", f"gpus_per_server={gpus_per_server}")
    yield files(__package__).joinpath("scan_functions.sh").read_text(encoding="utf-8")
    for (number, stage), tests in groupby(planned, lambda test: test[:2]):
        yield f"echo 'Round {number}: {_PURPOSES[stage]}'"
        is_of_network = stage not in (ScanStage.SERVERS, ScanStage.LEAVES, ScanStage.WHOLE)
        is_loaded = stage is ScanStage.ACROSS_LEAVES
        yield f"iterations={_ITERATIONS_UNDER_LOAD if is_loaded else _ITERATIONS}"
        yield f"settings=({'NCCL_MNNVL_ENABLE=0' * (is_of_network and has_nvlink_between_servers)})"
        for test in tests:
            words: list[object] = ["nics" if test.gpus else "servers", test.log]
            words += [test.collective.program, *test.hosts, *test.gpus]
            ends = [lids.get(end) for end in zip(test.hosts, test.gpus, strict=False)]
            words += ends if is_loaded and all(ends) else []
            yield f"{shlex.join(map(str, words))} &"
        yield from ("wait", "")


def scan_text(result: Scan) -> Iterator[str]:
    yield (
        f"{printable(result.path)}: {counted(result.tests, 'test')} of "
        f"{counted(result.hosts, 'server')}, in {counted(result.rounds, 'round')}"
    )
    rows = []
    for stage, alike in groupby(result.planned, lambda test: test.stage):
        tests = list(alike)
        rounds = "-".join(dict.fromkeys(str(test.round) for test in (tests[0], tests[-1])))
        rows.append((rounds, f"{len(tests):,}", tests[0].collective, _PURPOSES[stage]))
    yield from ("", *table(("round", ">tests", "collective", "of"), rows))

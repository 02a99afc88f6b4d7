"""`simflow bench`."""

import sys
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options.common import (
    BenchmarkFlags,
    FlowsFile,
    HtmlFile,
    Json,
    MatrixFile,
    SeedCount,
    SimulationFlags,
    SizeFlags,
)
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import csv_of, html_of, network_lines, progress, show, write_files
from simflow.files import check_outputs

EXAMPLE = "simflow bench allreduce --gpus 64 --gpu-type H100 -b 8 -e 16G -f 2"


def main(
    collective: Annotated[
        str,
        Argument(help="allreduce, allgather, reducescatter, alltoall, broadcast, reduce, sendrecv"),
    ],
    size_flags: SizeFlags,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: BenchmarkFlags,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="CSV", help="Write a row for each size.")
    ] = None,
    seeds: SeedCount = None,
    flows_file: FlowsFile = None,
    matrix_file: MatrixFile = None,
    html_file: HtmlFile = None,
    list_ranks: Annotated[
        bool, Option("--list-ranks", help="Print a line for every rank, as nccl-tests does.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the table that nccl-tests would print on all the GPUs.

    With no size given, the sizes are 8 B to 8 GiB.
    """
    from simflow.report.nccl_table import nccl_table
    from simflow.units import BENCH_SIZE_RANGE

    inputs = [*fabric_flags.inputs, *simulation_flags.inputs]
    check_outputs([output, flows_file, matrix_file, html_file], inputs)
    sizes, settings = size_flags.sizes(*BENCH_SIZE_RANGE), simulation_flags.settings(library_flags)
    fabric, record = fabric_flags.fabric(), bool(flows_file or matrix_file)
    with progress() as report:
        result = simflow.bench(
            collective,
            fabric,
            sizes,
            settings,
            seeds=seeds,
            record_traffic=record,
            on_progress=report,
        )
    write_files(
        {
            output: csv_of(result.to_frame),
            flows_file: csv_of(result.flows),
            matrix_file: csv_of(result.traffic_matrix),
            html_file: html_of(result),
        }
    )
    # `compare` and other parsers read where the ranks are; a person would only scroll past that.
    listed = list_ranks or (False if sys.stdout.isatty() else None)
    table = nccl_table(result, size_flags.factor, listed)
    more = (f"# {line}".rstrip() for line in network_lines(result, settings))
    show(result, result.warnings, None if as_json else chain(table, more))

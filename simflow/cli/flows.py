"""`simflow flows`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options.common import Json, MatrixFile, SimulationFlags
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import csv_of, progress, show, write_files
from simflow.files import check_outputs

EXAMPLE = "simflow flows workloads/incast_flows.csv --gpus 64"


def main(
    flows_file: Annotated[
        Path, Argument(metavar="FLOWS.csv", help="Columns src,dst,bytes,start_us, with GPU ids.")
    ],
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="CSV", help="Write a row for each flow.")
    ] = None,
    matrix_file: MatrixFile = None,
    as_json: Json = False,
) -> None:
    """Simulate bare transfers at wire speed, with no library overhead."""
    from simflow.report.text import flows_text

    check_outputs(
        [output, matrix_file], [flows_file, *fabric_flags.inputs, *simulation_flags.inputs]
    )
    fabric, settings = fabric_flags.fabric(), simulation_flags.settings()
    with progress() as report:
        result = simflow.run_flows(flows_file, fabric, settings, on_progress=report)
    write_files({output: csv_of(lambda: result.flows), matrix_file: csv_of(result.traffic_matrix)})
    show(result, result.warnings, None if as_json else flows_text(result))

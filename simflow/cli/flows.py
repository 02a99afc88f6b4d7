"""`simflow flows`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from simflow.cli.options.common import HtmlFile, Json, MatrixFile, SimulationFlags
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import Writer, csv_of, html_of, progress, show, write_files
from simflow.files import check_outputs
from simflow.report.table import write_columns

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
    html_file: HtmlFile = None,
    as_json: Json = False,
) -> None:
    """Simulate bare transfers at wire speed, with no library overhead."""
    from simflow.api.flows import flow_table
    from simflow.report.text import flows_text

    check_outputs(
        [output, matrix_file, html_file],
        [flows_file, *fabric_flags.inputs, *simulation_flags.inputs],
    )
    fabric, settings = fabric_flags.fabric(), simulation_flags.settings()
    with progress() as report:
        table = flow_table(flows_file, fabric, settings, report)
    writers: dict[Path | None, Writer] = {output: partial(write_columns, table.flows)}
    if matrix_file:
        from simflow.results.flows import with_frame

        writers[matrix_file] = csv_of(with_frame(table).traffic_matrix)
    if html_file:
        from simflow.analysis.flows import flow_summary

        writers[html_file] = html_of(flow_summary(table))
    write_files(writers)
    show(table, table.warnings, None if as_json else flows_text(table))

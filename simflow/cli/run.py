"""`simflow run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options.common import (
    FlowsFile,
    HtmlFile,
    Json,
    LibraryFlags,
    MatrixFile,
    SeedCount,
    SimulationFlags,
    TraceFile,
)
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import csv_of, html_of, network_lines, progress, show, trace_of, write_files
from simflow.files import check_outputs

EXAMPLE = (
    "simflow run allreduce_dp_tp1_dp2048.txt --topo Rail_Opti_SingleToR_2048g_8gps_400Gbps_H100"
)


def main(
    workload_file: Annotated[Path, Argument(metavar="WORKLOAD", help="A SimAI workload file.")],
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="CSV", help="Write a row for each collective."),
    ] = None,
    seeds: SeedCount = None,
    flows_file: FlowsFile = None,
    matrix_file: MatrixFile = None,
    html_file: HtmlFile = None,
    trace_file: TraceFile = None,
    as_json: Json = False,
) -> None:
    """Simulate a SimAI workload.

    With neither --topo nor --gpus, it runs on the default fabric for its GPU count.
    """
    from simflow.report.text import run_text

    inputs = [workload_file, *fabric_flags.inputs, *simulation_flags.inputs]
    check_outputs([output, flows_file, matrix_file, html_file, trace_file], inputs)
    workload, settings = (
        simflow.read_workload(workload_file),
        simulation_flags.settings(library_flags),
    )
    if not fabric_flags.given.keys() & {"topo", "gpus", "hosts", "server_topo"}:
        from simflow.workload.simai.graph import fabric_for_workload

        fabric = fabric_for_workload(workload, fabric_flags.options)
    else:
        fabric = fabric_flags.fabric()
    record = bool(flows_file or matrix_file)
    with progress() as report:
        result = simflow.run(
            workload, fabric, settings, seeds=seeds, record_traffic=record, on_progress=report
        )
    write_files(
        {
            output: csv_of(result.to_frame),
            flows_file: csv_of(result.flows),
            matrix_file: csv_of(result.traffic_matrix),
            html_file: html_of(result),
            trace_file: trace_of(result),
        }
    )
    lines = None if as_json else run_text(result) + network_lines(result, settings)
    show(result, result.warnings, lines)

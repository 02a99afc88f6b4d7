"""`simflow simai simulator`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import simflow
from simflow.cli.options.common import FlowsFile, HtmlFile, Json, TraceFile, option, simai_variables
from simflow.cli.output import csv_of, html_of, lines_of, progress, show, trace_of, write_files
from simflow.errors import InputError
from simflow.files import check_outputs

EXAMPLE = (
    "AS_SEND_LAT=3 simflow simai simulator -w workload.txt -n Spectrum-X_128g_8gps_100Gbps_A100"
)


def main(
    workload_file: Annotated[Path, option("FILE", "A SimAI workload file.", "-w")],
    topology_file: Annotated[Path, option("FILE", "A SimAI topology file.", "-n")],
    conf_file: Annotated[
        Path | None, option("FILE", "SimAI.conf. Only its PACKET_PAYLOAD_SIZE has an effect.", "-c")
    ] = None,
    threads: Annotated[int, Option("-t", metavar="N", min=1, help="Has no effect.")] = 1,
    folder: Annotated[
        Path, option("FOLDER", "Where the result goes, as in some forks of SimAI.", "-o")
    ] = Path(),
    flows_file: FlowsFile = None,
    html_file: HtmlFile = None,
    trace_file: TraceFile = None,
    as_json: Json = False,
) -> None:
    """Stand in for SimAI_simulator: write ncclFlowModel_EndToEnd.csv.

    It reads AS_SEND_LAT (microseconds, 6 if unset), AS_PXN_ENABLE and AS_NVLS_ENABLE.
    """
    from simflow.report.text import run_text
    from simflow.simai.simulator import RESULT_FILE, run_simulator

    if folder.exists() and not folder.is_dir():
        raise InputError("this is not a folder", "Give -o a folder for the result", folder)
    result_file = folder / RESULT_FILE
    outputs = [result_file if folder.is_dir() else None, flows_file, html_file, trace_file]
    check_outputs(outputs, [workload_file, topology_file, conf_file])
    workload, fabric = simflow.read_workload(workload_file), simflow.read_topology(topology_file)
    with progress() as report:
        result, table = run_simulator(
            workload, fabric, simai_variables(), conf_file, bool(flows_file), report
        )
    folder.mkdir(parents=True, exist_ok=True)
    write_files(
        {
            result_file: lines_of(table.simulator_lines()),
            flows_file: csv_of(result.flows),
            html_file: html_of(result),
            trace_file: trace_of(result),
        }
    )
    show(result, result.warnings, None if as_json else [*run_text(result), f"Wrote {result_file}."])

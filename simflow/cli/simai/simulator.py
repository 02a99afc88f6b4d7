"""`simflow simai simulator`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import simflow
from simflow.cli.options.common import (
    FlowsFile,
    HtmlFile,
    Json,
    Texts,
    TraceFile,
    option,
    simai_variables,
)
from simflow.cli.output import csv_of, html_of, lines_of, progress, show, trace_of, write_files
from simflow.errors import InputError
from simflow.files import check_outputs
from simflow.names import Engine

EXAMPLE = (
    "AS_SEND_LAT=3 simflow simai simulator -w workload.txt -n Spectrum-X_128g_8gps_100Gbps_A100"
)


def main(
    workload_file: Annotated[Path, option("FILE", "A SimAI workload file.", "-w")],
    topology_file: Annotated[Path, option("FILE", "A SimAI topology file.", "-n")],
    conf_file: Annotated[
        Path | None,
        option("FILE", "SimAI.conf. Most of its keys need --engine packets.", "-c", "--conf"),
    ] = None,
    threads: Annotated[int, Option("-t", metavar="N", min=1, help="Has no effect.")] = 1,
    folder: Annotated[
        Path, option("FOLDER", "Where the result goes, as in some forks of SimAI.", "-o")
    ] = Path(),
    engine: Annotated[
        str, option("NAME", "streams (default), with fair shares; or packets, with queues.")
    ] = Engine.STREAMS.value,
    cc: Annotated[
        str | None, option("NAME", "For packets, over CC_MODE: dcqcn, hpcc, timely, dctcp or none.")
    ] = None,
    congestion: Annotated[
        Texts, option("KEY=VALUE", "For packets: a key, over the conf's. May repeat.")
    ] = None,
    flows_file: FlowsFile = None,
    html_file: HtmlFile = None,
    trace_file: TraceFile = None,
    as_json: Json = False,
) -> None:
    """Stand in for SimAI_simulator: write ncclFlowModel_EndToEnd.csv.

    It reads AS_SEND_LAT (microseconds, 6 if unset), AS_PXN_ENABLE and AS_NVLS_ENABLE.
    With --engine packets it also writes SimAI's flow and PFC files.
    """
    from simflow.report.congestion_text import congestion_text
    from simflow.report.text import run_text
    from simflow.simai.packet_files import chosen_paths, file_lines
    from simflow.simai.simulator import RESULT_FILE, found_conf, run_simulator
    from simflow.topology.formats.sidecar import sidecar_path

    given: dict[str, Any] = {"engine": engine, "cc": cc, "congestion": congestion or {}}
    asked = simflow.Settings(**given)
    if folder.exists() and not folder.is_dir():
        raise InputError("this is not a folder", "Give -o a folder for the result", folder)
    result_file = folder / RESULT_FILE
    outputs = [result_file if folder.is_dir() else None, flows_file, html_file, trace_file]
    inputs = [workload_file, topology_file, conf_file]
    check_outputs(outputs, inputs)
    workload, fabric = simflow.read_workload(workload_file), simflow.read_topology(topology_file)
    (conf, notes), paths = found_conf(conf_file), dict[str, Path]()
    if asked.engine is Engine.PACKETS:
        taken = [*inputs, sidecar_path(topology_file), result_file, *outputs]
        paths, moved = chosen_paths(conf, folder, taken)
        notes += moved
    with progress() as report:
        result, table, simulation = run_simulator(
            workload,
            fabric,
            simai_variables(),
            conf,
            bool(flows_file),
            report,
            asked.engine,
            cc=asked.cc,
            congestion=asked.congestion,
        )
    result = result.model_copy(update={"warnings": [*result.warnings, *notes]})
    folder.mkdir(parents=True, exist_ok=True)
    write_files(
        {
            result_file: lines_of(table.simulator_lines()),
            flows_file: csv_of(result.flows),
            html_file: html_of(result),
            trace_file: trace_of(result),
            **{path: lines_of(file_lines(key, simulation)) for key, path in paths.items()},
        }
    )
    written = f"Wrote {', '.join(map(str, [result_file, *paths.values()]))}."
    lines = None if as_json else [*run_text(result), *congestion_text(result), written]
    show(result, result.warnings, lines)

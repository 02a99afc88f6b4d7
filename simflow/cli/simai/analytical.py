"""`simflow simai analytical`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import simflow
from simflow.cli.options.common import Json, option
from simflow.cli.output import html_of, lines_of, progress, show, write_files
from simflow.errors import InputError, quoted
from simflow.files import check_outputs
from simflow.report.table import printable

EXAMPLE = (
    "simflow simai analytical -w workload.txt -g 32 -g_p_s 8 -n_p_s 8 -nv 360 -nic 48.5 -r my-"
)


@dataclass(frozen=True)
class ClusterFlags:
    gpus: Annotated[int | None, option("N", "GPUs (all_gpus).", "-g", "--gpus")] = None
    gpus_per_server: Annotated[
        int | None, option("N", "GPUs in a server (8).", "-g_p_s", "--gpus-per-server")
    ] = None
    nic_per_server: Annotated[
        int | None, option("N", "NICs in a server (one a GPU).", "-n_p_s", "--nic_per_server")
    ] = None
    nvlink: Annotated[float | None, option("GIB/S", "A GPU's NVLink.", "-nv", "--nvlink")] = None
    nic_busbw: Annotated[float | None, option("GIB/S", "One NIC.", "-nic", "--nic_busbw")] = None
    gpu_type: Annotated[
        str | None, option("NAME", "H100 (default) or another. Sets -nv.", "-g_type", "--gpu_type")
    ] = None
    nic_type: Annotated[
        str | None, option("NAME", "cx7 (default), bf3 or cx6. Sets -nic.", "-nic_t", "--nic_type")
    ] = None
    dp_overlap: Annotated[
        float | None, option("F", "Share of DP time to hide (0).", "-dp_o", "--dp_overlap")
    ] = None
    tp_overlap: Annotated[float | None, option("F", "Of TP (0).", "-tp_o", "--tp_overlap")] = None
    ep_overlap: Annotated[float | None, option("F", "Of EP (0).", "-ep_o", "--ep_overlap")] = None
    pp_overlap: Annotated[float | None, option("F", "Of PP (1).", "-pp_o", "--pp_overlap")] = None


def main(
    workload_file: Annotated[Path, option("FILE", "A SimAI workload file.", "-w", "--workload")],
    cluster_flags: ClusterFlags,
    prefix: Annotated[
        str | None, option("PREFIX", "Starts the result's name (the workload's).", "-r", "--result")
    ] = None,
    folder: Annotated[
        str | None, option("NAME", "A folder inside results.", "-r_f", "--result_folder")
    ] = None,
    visual: Annotated[int, option("0|1", "1 adds PREFIXchart.html.", "-v", "--visual")] = 0,
    language: Annotated[str, option("NAME", "en or ja. The chart is in English.", "-l")] = "en",
    busbw_file: Annotated[str | None, Option("-busbw", hidden=True)] = None,
    as_json: Json = False,
) -> None:
    """Stand in for SimAI_analytical: write results/PREFIXEndToEnd.csv.

    It builds a non-blocking fabric from the flags and simulates the workload on it.
    """
    from simflow.report.text import run_text
    from simflow.simai.analytical import AnalyticalOptions, analyse

    if busbw_file is not None:  # SimAI documents it, and refuses it too.
        raise InputError(
            "-busbw is not read, as links are simulated", "Give speeds as -nv and -nic"
        )
    if language.lower() not in ("en", "ja"):
        raise InputError(f"-l is {quoted(language)}", "Use en or ja")
    given = {name: value for name, value in asdict(cluster_flags).items() if value is not None}
    options = AnalyticalOptions(**given)
    prefix = f"{workload_file.stem}-" if prefix is None else prefix
    start = f"results/{folder or '.'}/{prefix}"
    table_file, chart_file = Path(f"{start}EndToEnd.csv"), Path(f"{start}chart.html")
    workload = simflow.read_workload(workload_file)
    with progress() as report:
        result, table = analyse(workload, options, report)
    table_file.parent.mkdir(parents=True, exist_ok=True)
    writers = {
        table_file: lines_of(table.analytical_lines(prefix)),
        chart_file if visual else None: html_of(result),
    }
    check_outputs(writers, [workload_file])
    write_files(writers)
    wrote = printable(f"Wrote {' and '.join(str(path) for path in writers if path)}.")
    show(result, result.warnings, None if as_json else [*run_text(result), wrote])

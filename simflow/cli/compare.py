"""`simflow compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options import FabricFlags, HtmlFile, Json, LibraryFlags, SimulationFlags
from simflow.cli.output import html_of, progress, show, write_files
from simflow.files import check_outputs

EXAMPLE = "simflow compare all_reduce.log --nic 200Gbps"


def main(
    logs: Annotated[
        list[Path],
        Argument(
            metavar="LOG...", help="nccl-tests text or JSON, a CSV, a folder, or - for stdin."
        ),
    ],
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    collective: Annotated[
        str | None, Option(metavar="NAME", help="The collective, if the log does not tell.")
    ] = None,
    html_file: HtmlFile = None,
    as_json: Json = False,
) -> None:
    """Show simulated beside measured times for nccl-tests logs.

    The fabric comes from what each log states; options fill in or override that.
    """
    from simflow.report.text import compared_run_text

    check_outputs([html_file], [*logs, *fabric_flags.inputs, simulation_flags.profile])
    fabric, settings = fabric_flags.from_file(), simulation_flags.settings(library_flags)
    with progress() as report:
        result = simflow.compare(
            logs,
            fabric,
            settings,
            collective=collective,
            gpus=fabric_flags.gpus,
            on_progress=report,
            **fabric_flags.options,
        )
    write_files({html_file: html_of(result)})
    lines = [line for run in result.runs for line in ("", *compared_run_text(run))][1:]
    show(result, result.warnings, None if as_json else lines)

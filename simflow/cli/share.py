"""`simflow share`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import simflow
from simflow.cli.options.common import HtmlFile, Json, LibraryFlags, SimulationFlags
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import html_of, progress, show, write_files
from simflow.files import check_outputs

EXAMPLE = (
    "simflow share workloads/shared_fabric.yaml --gpus 256 --switch-ports 32 --family non-rail "
    "--oversubscription 4 --placement spread"
)


def main(
    jobs: Annotated[
        Path, Argument(metavar="JOBS.yaml", help="A matrix as for sweep; each case is a job.")
    ],
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    html_file: HtmlFile = None,
    as_json: Json = False,
) -> None:
    """Run several jobs on one fabric at once, and show how much each is slowed.

    The options describe the fabric. In the file, gpus is a job's size.
    """
    from simflow.report.text import share_text
    from simflow.study.share.jobs import files_of

    if html_file:
        inputs = [*files_of(jobs), *fabric_flags.inputs, *simulation_flags.inputs]
        check_outputs([html_file], inputs)
    fabric, settings = fabric_flags.fabric(), simulation_flags.settings(library_flags)
    with progress() as report:
        result = simflow.share(jobs, fabric, settings, on_progress=report)
    write_files({html_file: html_of(result)})
    show(result, result.warnings, None if as_json else share_text(result))

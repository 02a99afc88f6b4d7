"""`simflow sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.fabric_flags import FabricFlags
from simflow.cli.job_flags import JobFlags
from simflow.cli.options import Json, LibraryFlags, SimulationFlags, option
from simflow.cli.output import progress, show

EXAMPLE = "simflow sweep workloads/seq1f1b_sweep.yaml -o seq1f1b"


def main(
    matrix: Annotated[Path, Argument(metavar="FILE", help="A YAML matrix: spec and products.")],
    job_flags: JobFlags,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    output: Annotated[
        Path | None, option("DIR", "The folder for results (FILE-results).", "-o", "--output")
    ] = None,
    workers: Annotated[
        int | None, option("N", "Start N Dask workers; 0 is none (one a core, from 500 cases).")
    ] = None,
    scheduler: Annotated[
        str | None, option("ADDRESS", "Use this Dask scheduler's workers.")
    ] = None,
    dashboard: Annotated[bool, Option("--dashboard", help="Serve Dask's, on loopback.")] = False,
    layout: Annotated[str | None, option("NAME", "seq1f1b also writes that script's CSV.")] = None,
    as_json: Json = False,
) -> None:
    """Run a matrix of train, bench or run cases. Options fill in what the file leaves out.

    Run again with the same folder, it does only the cases that are missing or changed.
    """
    from simflow.report.study_text import sweep_text

    settings = simulation_flags.settings(library_flags).model_dump(exclude_defaults=True)
    fabric = {**fabric_flags.options, "gpus": fabric_flags.gpus, "topo": fabric_flags.topo}
    with progress() as report:
        result = simflow.sweep(
            matrix,
            output,
            workers=workers,
            scheduler=scheduler,
            dashboard=dashboard,
            layout=layout,
            on_progress=report,
            **(job_flags.options | fabric | settings),
        )
    show(result, result.warnings, None if as_json else sweep_text(result))

"""`simflow sweep`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options.common import Json, LibraryFlags, PricesFile, SimulationFlags, option
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.output import progress, say, show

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
        int | None, option("N", "Start N Dask workers; 0 is none (one a core, if it is long).")
    ] = None,
    scheduler: Annotated[
        str | None, option("ADDRESS", "Use this Dask scheduler's workers.")
    ] = None,
    dashboard: Annotated[bool, Option("--dashboard", help="Serve Dask's, on loopback.")] = False,
    layout: Annotated[str | None, option("NAME", "seq1f1b also writes that script's CSV.")] = None,
    prices: PricesFile = None,
    html: Annotated[
        str | None,
        option("[FILE]", "Write a table and plots that work offline (DIR/results.html)."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a matrix of train, bench or run cases. Options fill in what the file leaves out.

    Run again with the same folder, it does only the cases that are missing or changed.
    """
    from simflow.report.study_text import sweep_text

    checked = simulation_flags.settings(library_flags)
    # As they were typed, which is how the matrix and the results spell them.
    settings = asdict(simulation_flags) | library_flags.values() | {"simai": checked.simai}
    settings = {name: value for name, value in settings.items() if value != {}}
    fabric = {"gpus": None, "topo": None, "prices": prices} | fabric_flags.given
    with _resumable(), progress() as report:
        result = simflow.sweep(
            matrix,
            output,
            workers=workers,
            scheduler=scheduler,
            dashboard=dashboard,
            layout=layout,
            html=html == "" or html or False,
            on_progress=report,
            **(job_flags.options | fabric | settings),
        )
    show(result, result.warnings, None if as_json else sweep_text(result))


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped. Finished cases are kept, and the same command goes on from there.")
        raise

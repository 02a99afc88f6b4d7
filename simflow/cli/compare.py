"""`simflow compare`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import simflow
from simflow.cli.options.common import (
    BenchmarkFlags,
    CollectiveName,
    HtmlFile,
    Json,
    Logs,
    SimulationFlags,
)
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import html_of, progress, say, show, write_files
from simflow.errors import InputError
from simflow.files import check_outputs
from simflow.units import counted

EXAMPLE = "simflow compare all_reduce.log --nic 200Gbps --fail-below 0.9"


def main(
    logs: Logs,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: BenchmarkFlags,
    collective: CollectiveName = None,
    fail_below: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="Exit with 1 if a run breaks, or reaches less than this much of the expected.",
        ),
    ] = None,
    details: Annotated[
        bool, Option("--details", help="Print every run in full, however many there are.")
    ] = False,
    html_file: HtmlFile = None,
    as_json: Json = False,
) -> None:
    """Say whether nccl-tests runs are as fast as they should be, and if not, why.

    The fabric comes from what each log states; options fill in or override that.
    """
    from simflow.report.comparison_text import comparison_text, place_of

    if fail_below is not None and not 0 < fail_below <= 1:
        raise InputError(
            f"--fail-below is {fail_below:g}", "Give a fraction above 0 and up to 1: 0.8 for 80%"
        )
    # An earlier page may be replaced, but not a log that is skipped as unreadable.
    in_folders = (
        [path for log in logs for path in log.rglob("*") if path.suffix.lower() != ".html"]
        if html_file
        else []
    )
    check_outputs([html_file], [*logs, *in_folders, *fabric_flags.inputs, *simulation_flags.inputs])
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
    check_outputs([html_file], {Path(run.path) for run in result.runs})
    write_files({html_file: html_of(result)})
    show(result, result.warnings, None if as_json else comparison_text(result, details))
    if fail_below and result.failures:
        say(f"failed: {counted(len(result.failures), 'run')} broke; first, {result.failures[0]}")
        raise Exit(1)
    if failed := [run for run in result.runs if run.fraction_of_expected < (fail_below or 0)]:
        worst = min(failed, key=lambda run: run.fraction_of_expected)
        say(
            f"failed: {counted(len(failed), 'run')} below {fail_below:g} of the expected "
            f"bandwidth; the lowest is {worst.fraction_of_expected:.3f} ({place_of(worst)})."
        )
        raise Exit(1)

"""`simflow compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import simflow
from simflow.cli.options.common import (
    BenchmarkFlags,
    CollectiveName,
    HtmlFile,
    Json,
    SimulationFlags,
)
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import html_of, lines_of, progress, say, show, write_files
from simflow.errors import InputError, NoRunError
from simflow.files import check_outputs
from simflow.units import counted

EXAMPLE = "simflow compare all_reduce.log --nic 200Gbps --fail-below 0.9"
_OF_A_SCAN = (".log", ".out", ".csv", ".json", ".sbatch")


def main(
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: BenchmarkFlags,
    logs: Annotated[
        list[Path] | None,
        Argument(
            metavar="LOG...",
            help="Output of nccl-tests or ib_write_bw, a table, a folder, or - for stdin.",
        ),
    ] = None,
    collective: CollectiveName = None,
    busbw: Annotated[
        str | None, Option(metavar="GB/S", help="One measured figure, in place of a log.")
    ] = None,
    size: Annotated[
        str | None,
        Option("--size", metavar="SIZE", help="Of that figure, or of a table that gives none."),
    ] = None,
    fail_below: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="Exit with 1 if a log is empty, hung or broken, "
            "or a run reaches less than this much of the expected.",
        ),
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="DIR", help="An earlier scan's logs, to show what changed.")
    ] = None,
    drain: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Write the suspect hosts, and those of suspect NICs, for Slurm."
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
    from simflow.report.comparison_text import comparison_text, drain_list, place_of

    logs = logs or []
    read = [*logs, baseline] if baseline else logs
    if fail_below is not None and not 0 < fail_below <= 1:
        raise InputError(
            f"--fail-below is {fail_below:g}", "Give a fraction above 0 and up to 1: 0.8 for 80%"
        )
    # An earlier page may be replaced, but not a log that is skipped as unreadable.
    in_folders = (
        [path for log in read for path in log.rglob("*") if path.suffix.lower() != ".html"]
        if html_file or drain
        else []
    )
    inputs = [*read, *fabric_flags.inputs, *simulation_flags.inputs]
    check_outputs([html_file, drain], inputs)
    check_outputs([html_file], in_folders)
    check_outputs([drain], [path for path in in_folders if path.suffix.lower() in _OF_A_SCAN])
    # Without a file, --hosts says who should have been tested, and the logs say what they hold.
    roster = None if fabric_flags.topo else fabric_flags.hosts
    fabric_flags = replace(fabric_flags, hosts=None) if roster else fabric_flags
    fabric, settings = fabric_flags.from_file(), simulation_flags.settings(library_flags)
    with progress() as report:
        try:
            result = simflow.compare(
                logs,
                fabric,
                settings,
                collective=collective,
                gpus=fabric_flags.gpus,
                busbw=busbw,
                size=size,
                hosts=roster,
                baseline=baseline,
                on_progress=report,
                **fabric_flags.options,
            )
        except NoRunError as error:
            if not fail_below:
                raise
            # To a gate, a run that left nothing is a failed check and not bad input.
            failures = error.failures
            result = simflow.Comparison(runs=[], suspect_hosts=[], failures=failures, warnings=[])
    check_outputs([html_file, drain], {Path(run.path) for run in result.runs})
    write_files({html_file: html_of(result), drain: lines_of(drain_list(result))})
    notes = [note for note in result.warnings if as_json or note not in result.failures]
    show(result, notes, None if as_json else comparison_text(result, details))
    if fail_below and result.failures:
        say(f"failed: {counted(len(result.failures), 'log')}; the first is {result.failures[0]}")
        raise Exit(1)
    if failed := [run for run in result.runs if run.fraction_of_expected < (fail_below or 0)]:
        worst = min(failed, key=lambda run: run.fraction_of_expected)
        say(
            f"failed: {counted(len(failed), 'run')} below {fail_below:g} of the expected "
            f"bandwidth; the lowest is {worst.fraction_of_expected:.3f} ({place_of(worst)})."
        )
        raise Exit(1)

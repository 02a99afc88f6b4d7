"""`simflow train`."""

from pathlib import Path
from typing import Annotated

import simflow
from simflow.cli.options.common import (
    HtmlFile,
    Json,
    LibraryFlags,
    SeedCount,
    SimulationFlags,
    TraceFile,
    option,
)
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.options.whole_run import RunFlags
from simflow.cli.output import html_of, network_lines, progress, show, trace_of, write_files
from simflow.files import check_outputs

EXAMPLE = (
    "simflow train --model llama3-70b --gpus 256 --tp 8 --pp 4 --sequence-parallel --zero 1 "
    "--seq 8192 --global-batch 256"
)


def main(
    job_flags: JobFlags,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    run_flags: RunFlags,
    seeds: SeedCount = None,
    html_file: HtmlFile = None,
    trace_file: TraceFile = None,
    chakra: Annotated[
        Path | None, option("DIR", "Write the step as Chakra files, one for each rank.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Predict a training step's time and memory, and with --tokens a whole run.

    Defaults are in brackets. A job that runs out of memory is an answer too, so it exits with 0.
    """
    from simflow.report.training_text import training_text

    settings, outputs = simulation_flags.settings(library_flags), [html_file, trace_file]
    check_outputs(outputs, [*fabric_flags.inputs, *simulation_flags.inputs, run_flags.prices])
    fabric, options = (
        fabric_flags.from_file(),
        job_flags.with_fabric(fabric_flags) | run_flags.options,
    )
    with progress() as report:
        result = simflow.train(
            fabric, settings, seeds=seeds, chakra=chakra, on_progress=report, **options
        )
    check_outputs(outputs, result.inputs)
    write_files({html_file: html_of(result), trace_file: trace_of(result)})
    lines = None if as_json else training_text(result) + network_lines(result, settings)
    show(result, result.warnings, lines)

"""`simflow plan`."""

from typing import Annotated

import simflow
from simflow.cli.options.common import Json, LibraryFlags, SimulationFlags, option
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.output import progress, show

EXAMPLE = "simflow plan --model llama3-70b --gpus 1024 --global-batch 1024 --seq 8192"


def main(
    job_flags: JobFlags,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    top: Annotated[int, option("K", "How many layouts to list (5).")] = 5,
    as_json: Json = False,
) -> None:
    """Find the fastest parallel layouts that fit in memory.

    It searches TP, PP, chunks, CP, EP, micro-batch, recompute, ZeRO stage and schedule. Any option
    that you give stays fixed.
    """
    from simflow.report.study_text import plan_text

    fabric, settings = fabric_flags.from_file(), simulation_flags.settings(library_flags)
    options = {**job_flags.options, **fabric_flags.options, "gpus": fabric_flags.gpus}
    with progress() as report:
        result = simflow.plan(fabric, settings, top=top, on_progress=report, **options)
    show(result, result.warnings, None if as_json else plan_text(result))

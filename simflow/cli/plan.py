"""`simflow plan`."""

from typing import Annotated

from typer import Option

import simflow
from simflow.cli.options.common import HtmlFile, Json, LibraryFlags, SimulationFlags, option
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.options.whole_run import RunFlags
from simflow.cli.output import html_of, progress, show, write_files
from simflow.files import check_outputs

EXAMPLE = "simflow plan --model llama3-70b --gpus 1024 --global-batch 1024 --seq 8192"


def main(
    job_flags: JobFlags,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    run_flags: RunFlags,
    days: Annotated[
        float | None, option("X", "Find the fewest GPUs that finish --tokens in this time.")
    ] = None,
    top: Annotated[int, option("K", "How many layouts to list (5).")] = 5,
    why: Annotated[
        list[str] | None,
        option("TEXT", 'Say why the best layout with these choices lost: "tp=8 pp=4". May repeat.'),
    ] = None,
    forks: Annotated[
        bool, Option("--forks", help="Also search zero-bubble, Seq1F1B and DualPipeV.")
    ] = False,
    any_layout: Annotated[
        bool, Option("--any-layout", help="Also search what --from says of the layout.")
    ] = False,
    html_file: HtmlFile = None,
    as_json: Json = False,
) -> None:
    """Find the fastest parallel layouts that fit in memory.

    It searches TP, PP, chunks, CP, EP, micro-batch, recompute, sharding, the dispatcher and EP
    overlap, among the layouts that today's Megatron runs. Any option that you give stays fixed.
    """
    from simflow.report.study_text import plan_text

    check_outputs([html_file], [*fabric_flags.inputs, *simulation_flags.inputs, run_flags.prices])
    fabric, settings = fabric_flags.from_file(), simulation_flags.settings(library_flags)
    options = job_flags.with_fabric(fabric_flags) | {"forks": forks, "any_layout": any_layout}
    options |= run_flags.options | {"days": days}
    with progress() as report:
        result = simflow.plan(
            fabric, settings, top=top, why=why or (), on_progress=report, **options
        )
    check_outputs([html_file], result.inputs)
    write_files({html_file: html_of(result)})
    show(result, result.warnings, None if as_json else plan_text(result))

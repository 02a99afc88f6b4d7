"""`simflow design`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options.common import (
    HtmlFile,
    Json,
    LibraryFlags,
    PricesFile,
    SimulationFlags,
    Texts,
    option,
)
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.output import html_of, progress, show, write_files
from simflow.errors import InputError
from simflow.files import check_outputs
from simflow.names import flag

EXAMPLE = (
    "simflow design --model deepseek-v3 --gpus 2048 --ep 64 --pp 16 --zero 1 --recompute full "
    "--seq 4096 --global-batch 4096"
)


def main(
    job_flags: JobFlags,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    workload_file: Annotated[
        Path | None, Argument(metavar="[WORKLOAD]", help="A SimAI workload, in place of a job.")
    ] = None,
    collective: Annotated[str | None, option("NAME", "Or one collective on all GPUs.")] = None,
    size: Annotated[str | None, option("SIZE", "Its buffer: 64M, 1G.", "--size")] = None,
    budget: Annotated[
        str | None, option("USD", "Choose the fastest network for at most this: 50M.")
    ] = None,
    slowdown: Annotated[
        str | None, option("F", "Or the cheapest within this of the fastest: 2%.")
    ] = None,
    prices: PricesFile = None,
    gpu_usd: Annotated[
        str | None, option("USD", "The price of a GPU, with its share of a server.")
    ] = None,
    search: Annotated[
        Texts, option("NAME=A,B", "The values to try, like planes=1,2. May repeat.")
    ] = None,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Simulate every fabric.")] = False,
    html_file: HtmlFile = None,
    as_json: Json = False,
) -> None:
    """Find the best fabrics for the money, for a job, a collective or a workload.

    It searches the family, planes, switch size, tiers, pod size, oversubscription and routing. Any
    option that you give stays fixed. By default it chooses the least cost for a token.
    """
    from simflow.report.design_text import design_text

    for name in sorted(fabric_flags.given.keys() & {"topo", "hosts", "server_topo"}):
        raise InputError(
            f"design builds its own fabrics, so {flag(name)} cannot apply", "Give --gpus"
        )
    inputs = [workload_file, prices, *fabric_flags.inputs, *simulation_flags.inputs]
    check_outputs([html_file], inputs)
    with progress() as report:
        result = simflow.design(
            simflow.read_workload(workload_file) if workload_file else None,
            simulation_flags.settings(library_flags),
            collective=collective,
            size=size,
            budget=budget,
            slowdown=slowdown,
            prices=prices,
            gpu_usd=gpu_usd,
            search=search or (),
            exhaustive=exhaustive,
            on_progress=report,
            **job_flags.with_fabric(fabric_flags),
        )
    check_outputs([html_file], result.inputs)
    write_files({html_file: html_of(result)})
    show(result, result.warnings, None if as_json else design_text(result))

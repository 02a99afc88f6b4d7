"""`simflow calibrate`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import simflow
from simflow.cli.fabric_flags import FabricFlags
from simflow.cli.options import (
    CollectiveName,
    Json,
    LibraryFlags,
    Logs,
    SimulationFlags,
)
from simflow.cli.output import progress, say, show
from simflow.files import check_outputs

EXAMPLE = "simflow calibrate one_server.log two_servers.log -o site.toml"


def main(
    logs: Logs,
    output: Annotated[Path, Option("-o", "--output", metavar="TOML", help="The profile to write.")],
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    collective: CollectiveName = None,
    as_json: Json = False,
) -> None:
    """Fit a profile to a site's nccl-tests logs, for use with --profile."""
    from simflow.report.calibration_text import calibration_text

    check_outputs([output], [*logs, *fabric_flags.inputs, simulation_flags.profile])
    fabric, settings = fabric_flags.from_file(), simulation_flags.settings(library_flags)
    with progress() as report:
        result = simflow.calibrate(
            logs,
            output,
            fabric,
            settings,
            collective=collective,
            gpus=fabric_flags.gpus,
            on_progress=report,
            **fabric_flags.options,
        )
    show(result, result.warnings, None if as_json else calibration_text(result))
    say(f"Next: add --profile {shlex.quote(str(output))} to bench, run or compare")

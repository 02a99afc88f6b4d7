"""`simflow scan`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import simflow
from simflow.cli.options.common import Json, option
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import say, show
from simflow.errors import InputError
from simflow.files import check_outputs

EXAMPLE = "simflow scan --hosts 'node[01-16]' -o scan"


def main(
    fabric_flags: FabricFlags,
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The folder for the tests and logs.")
    ],
    rounds: Annotated[
        int | None,
        option("N", "Without --topo: rounds of pairs (8; all pairs of up to 16 servers)."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the nccl-tests runs that accept a cluster, as a table and a Slurm script.

    It runs nothing. With --topo it tests each NIC and each leaf; with --hosts, pairs of servers.
    """
    from simflow.report.scan_files import scan_text
    from simflow.results.scan_plan import SCAN_SCRIPT, SCAN_TABLE

    if output.is_dir():
        check_outputs([output / SCAN_TABLE, output / SCAN_SCRIPT], fabric_flags.inputs)
    if fabric_flags.topo:
        result = simflow.scan(output, fabric_flags.fabric(), rounds=rounds)
    elif fabric_flags.hosts:
        fabric = fabric_flags.fabric()
        result = simflow.scan(
            output,
            hosts=fabric_flags.hosts,
            rounds=rounds,
            gpu_type=fabric_flags.gpu_type,
            gpus_per_server=fabric.gpus_per_server if len(fabric_flags.given) > 1 else None,
        )
    else:
        raise InputError("no servers were given", "Give --topo FILE, or --hosts LIST")
    show(result, result.warnings, None if as_json else scan_text(result))
    folder, same = shlex.quote(str(output)), shlex.join(fabric_flags.arguments)
    say(f"Next: (cd {folder} && NCCL_TESTS=/path/to/nccl-tests/build sbatch {SCAN_SCRIPT})")
    say(f"Then: simflow compare {folder} {same} --html sign-off.html")

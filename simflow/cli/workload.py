"""`simflow workload`."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options.common import Json, SizeFlags
from simflow.cli.output import say
from simflow.files import check_outputs
from simflow.workload.simai.layers import ROW_GROUPS

EXAMPLE = "simflow workload --dp 2048 allreduce"
_FIRST_SIZE, _LAST_SIZE = 1 << 20, 1 << 30

OutputFile = Annotated[
    Path | None, Option("-o", "--output", metavar="FILE", help="Where to write.")
]


def main(
    collective: Annotated[
        str,
        Argument(help="allreduce, allgather, reducescatter, alltoall, broadcast, reduce, sendrecv"),
    ],
    size_flags: SizeFlags,
    dp: Annotated[int | None, Option(metavar="N", help="Data-parallel ranks (1).")] = None,
    tp: Annotated[int, Option(metavar="N", help="Tensor-parallel ranks.")] = 1,
    ep: Annotated[int, Option(metavar="N", help="Expert-parallel ranks, out of the DP ones.")] = 1,
    group: Annotated[
        str | None,
        Option(metavar="KIND", help=f"Who runs it: {', '.join(ROW_GROUPS)}. With --dp, it is dp."),
    ] = None,
    output: OutputFile = None,
    as_json: Json = False,
) -> None:
    """Write a SimAI workload of one collective, a training step or a trace.

    A collective is for TP x DP GPUs, with a row for each size. With no size given, the sizes are
    1 MiB to 1 GiB. For the others, see `simflow workload train --help` and `workload trace`.
    """
    from simflow.workload.simai.generate import default_workload_name

    sizes = size_flags.sizes(_FIRST_SIZE, _LAST_SIZE)
    workload = simflow.collective_workload(
        collective, dp=dp, tp=tp, ep=ep, group=group, sizes=sizes
    )
    path = str(output or default_workload_name(workload))
    check_outputs([path])
    save(workload, path, as_json)


def save(
    workload: "simflow.Workload", path: str, as_json: bool, fabric_arguments: Sequence[str] = ()
) -> None:
    """Write it, and say what it holds and how to run it."""
    from simflow.report.table import printable
    from simflow.units import counted

    warnings = [*workload.warnings, *simflow.write_workload(workload, path)]
    phases = (phase for layer in workload.layers for phase in layer.phases.values())
    gpus, ops = workload.gpus, sum(phase.communication is not None for phase in phases)
    if as_json:
        print(json.dumps({"path": path, "gpus": gpus, "ops": ops, "warnings": warnings}, indent=2))
    else:
        print(f"{printable(path)}\n  {counted(ops, 'collective')} for {counted(gpus or 0, 'GPU')}")
    for warning in warnings:
        say(f"note: {warning}")
    hint = "" if fabric_arguments else "    # add --topo FILE to choose the fabric"
    say(f"Next: simflow run {shlex.join([path, *fabric_arguments])}{hint}")

"""`simflow replay`."""

from typing import Annotated

import simflow
from simflow.cli.options.common import (
    GroupsFile,
    HtmlFile,
    Json,
    LibraryFlags,
    SimulationFlags,
    Texts,
    TraceFile,
    TraceFiles,
    option,
)
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import html_of, progress, show, trace_of, write_files
from simflow.files import check_outputs

EXAMPLE = "simflow replay traces/ --dp 64 --nic 200Gbps --html replay.html"


def main(
    traces: TraceFiles,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: LibraryFlags,
    groups: GroupsFile = None,
    dp: Annotated[int | None, option("N", "What if it had N data-parallel ranks?", "--dp")] = None,
    dp_group: Annotated[
        Texts, option("NAME", "A group that is data-parallel, if the trace does not say.")
    ] = None,
    no_straggler: Annotated[
        Texts, option("RANK", "What if this rank, or all, were no slower than its peers?")
    ] = None,
    compute_speed: Annotated[str, option("X", "What if kernels were X times as fast?")] = "1",
    html_file: HtmlFile = None,
    trace_file: TraceFile = None,
    as_json: Json = False,
) -> None:
    """Replay a job's profiler trace: who is late, and what the network costs.

    Compute keeps its measured time, and collectives are simulated on the fabric. By default that
    has the trace's GPUs in their usual servers, and any fabric option or fault is a what-if.
    """
    from simflow.report.replay_text import replay_text

    outputs = [html_file, trace_file]
    check_outputs(outputs, [*traces, groups, *fabric_flags.inputs, *simulation_flags.inputs])
    fabric = fabric_flags.from_file()
    with progress() as report:
        result = simflow.replay(
            traces,
            fabric,
            simulation_flags.settings(library_flags),
            groups=groups,
            dp=dp,
            dp_group=dp_group or (),
            no_straggler=no_straggler or (),
            compute_speed=compute_speed,
            on_progress=report,
            **({} if fabric else {**fabric_flags.options, "gpus": fabric_flags.gpus}),
        )
    check_outputs(outputs, result.inputs)
    write_files({html_file: html_of(result), trace_file: trace_of(result)})
    show(result, result.warnings, None if as_json else replay_text(result))

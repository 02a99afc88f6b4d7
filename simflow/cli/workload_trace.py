"""`simflow workload trace`."""

from typing import Annotated

import simflow
from simflow.cli.options.common import GroupsFile, Json, TraceFiles, option
from simflow.cli.workload import OutputFile, save
from simflow.files import check_outputs

EXAMPLE = "simflow workload trace traces/ -o step.txt"


def main(
    traces: TraceFiles,
    groups: GroupsFile = None,
    gpus: Annotated[int | None, option("N", "The job's, if the trace does not tell.")] = None,
    output: OutputFile = None,
    as_json: Json = False,
) -> None:
    """Write a profiler trace as a SimAI workload.

    A note says what of the trace the format cannot hold; `simflow replay` simulates all of it.
    """
    workload = simflow.trace_workload(traces, groups=groups, gpus=gpus)
    path = str(output or workload.file_name)
    check_outputs([path], workload.inputs)
    save(workload, path, as_json)

"""`simflow workload train`."""

import simflow
from simflow.cli.options.common import Json, SimulationFlags
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.workload import OutputFile, save
from simflow.files import check_outputs

EXAMPLE = (
    "simflow workload train --model llama3-8b --gpus 64 --tp 2 --pp 2 --seq 8192 "
    "--global-batch 128 -o step.txt"
)


def main(
    job_flags: JobFlags,
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    output: OutputFile = None,
    as_json: Json = False,
) -> None:
    """Write one training step as a SimAI workload.

    Its compute times are for --gpu-type and --profile. A note says what of the step the format
    cannot hold; `simflow train` simulates all of it. Defaults are in brackets.
    """
    fabric, options = fabric_flags.from_file(), job_flags.with_fabric(fabric_flags)
    workload = simflow.training_workload(fabric, simulation_flags.settings(), **options)
    path = str(output or workload.file_name)
    check_outputs([path], [*workload.inputs, *fabric_flags.inputs, *simulation_flags.inputs])
    save(workload, path, as_json, fabric_flags.arguments)

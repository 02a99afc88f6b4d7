"""`simflow workload train`."""

from pathlib import Path

from simflow.cli.options.common import Json, SimulationFlags
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.output import progress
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
    from simflow.api.train import workload_for

    check_outputs([output], simulation_flags.inputs)
    with progress() as report:
        setting = job_flags.setting(fabric_flags, simulation_flags.settings(), [output], report)
    workload = workload_for(setting)
    if output is None:
        layout = setting.job.layout
        ranks = {"tp": layout.tp, "cp": layout.cp, "ep": layout.ep, "pp": layout.pp}
        split = "".join(f"_{name}{count}" for name, count in ranks.items() if count > 1)
        output = Path(f"train{split}_dp{layout.dp}.txt")
        check_outputs([output], [*setting.request.inputs, *fabric_flags.inputs])
    save(workload, str(output), as_json, fabric_flags.arguments)

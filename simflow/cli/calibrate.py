"""`simflow calibrate`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import simflow
from simflow.cli.options.common import BenchmarkFlags, CollectiveName, Json, SimulationFlags, option
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.options.job import JobFlags
from simflow.cli.output import progress, say, show
from simflow.errors import InputError, quoted
from simflow.files import STDIN, check_outputs
from simflow.units import parse_time_us

EXAMPLE = (
    "simflow calibrate one_server.log two_servers.log -o site.toml\n"
    "  simflow calibrate megatron.log --gpu-type H100 --profile site.toml -o training.toml"
)


def main(
    output: Annotated[Path, Option("-o", "--output", metavar="TOML", help="The profile to write.")],
    fabric_flags: FabricFlags,
    simulation_flags: SimulationFlags,
    library_flags: BenchmarkFlags,
    job_flags: JobFlags,
    logs: Annotated[
        list[Path] | None,
        Argument(
            metavar="LOG",
            help="nccl-tests text or JSON, a CSV, a folder, or - for stdin; or one training log.",
            show_default=False,
        ),
    ] = None,
    step_time: Annotated[
        str | None, option("SECONDS", "A training step's measured time, instead of a log.")
    ] = None,
    collective: CollectiveName = None,
    as_json: Json = False,
) -> None:
    """Fit a profile to a site's measurements, for use with --profile.

    nccl-tests logs fit the constants of collectives. A log of Megatron, NeMo or torchtitan, or
    --step-time with job options, fits the compute efficiency. A log supplies the options not given.
    """
    from simflow.report.comparison_text import calibration_text, step_calibration_text
    from simflow.training.launch.logs.reading import is_training_log

    logs, job = logs or [], job_flags.options
    if not logs and step_time is None:  # The log may be given as it is to `train`.
        named = [name for name in ("log", "script") if name in job and is_training_log(job[name])]
        logs = [job.pop(name) for name in named[:1]]
    check_outputs([output], [*logs, *fabric_flags.inputs, *simulation_flags.inputs])
    step = _measured_step(logs, step_time, has_job=bool(job))
    if step is not None and collective is not None:
        raise InputError("--collective is for nccl-tests logs, not a training step", "Drop it")
    fabric, settings = fabric_flags.from_file(), simulation_flags.settings(library_flags)
    result: simflow.Calibration | simflow.StepCalibration
    with progress() as report:
        if step is None:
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
            lines, users = calibration_text(result), "bench, run or compare"
        else:
            options = {**job, **fabric_flags.options, "gpus": fabric_flags.gpus}
            result = simflow.calibrate_step(
                step, output, fabric, settings, on_progress=report, **options
            )
            lines, users = step_calibration_text(result), "train"
    show(result, result.warnings, None if as_json else lines)
    say(f"Next: add --profile {shlex.quote(str(output))} to {users}")


def _measured_step(logs: list[Path], step_time: str | None, has_job: bool) -> float | Path | None:
    """Its time in seconds or its log, or None where the logs are of nccl-tests."""
    from simflow.training.launch.logs.reading import is_training_log

    if step_time is not None:
        if logs:
            raise InputError("both a log and --step-time were given", "Give only one")
        return _seconds(step_time)
    if not logs:
        fix = "Give nccl-tests logs, a training log, or --step-time with job options"
        raise InputError("no measurement was given", fix)
    steps = [log for log in logs if is_training_log(log)]
    if not steps and not has_job:
        return None
    if len(steps) > 1 and steps == logs:
        fix = "Give one. If they are of the ranks of one run, join them into one file"
        raise InputError(f"{len(steps)} training logs were given", fix)
    if steps and steps != logs:
        fix = "Calibrate on the nccl-tests logs first, then on this one with that --profile"
        raise InputError("this training log cannot go with logs of other kinds", fix, steps[0])
    # What a pipe holds shows only once it is read.
    is_stored = os.path.isfile(logs[0]) or os.path.isdir(logs[0])  # noqa: PTH112, PTH113
    if not steps and (logs[1:] or (is_stored and str(logs[0]) != STDIN)):
        cause = "job options are for a training step, and this is not a training log"
        raise InputError(cause, "Drop them for nccl-tests logs, or give --step-time", logs[0])
    return logs[0]


def _seconds(step_time: str) -> float:
    try:
        if time_us := parse_time_us(step_time, bare_unit="s"):
            return time_us / 1e6
    except InputError:
        pass
    raise InputError(f"--step-time is {quoted(step_time)}", "Give a time like 2.4 or 2400ms")

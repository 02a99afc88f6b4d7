"""`simflow.calibrate_step`."""

import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from simflow.analysis.training import train_result
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError, quoted
from simflow.files import StrPath, atomic_write, check_outputs
from simflow.hardware.profiles import changes_from_built_in, check_can_calibrate, profile_text
from simflow.measure.calibration.training import efficiency_key, fitted_efficiency, with_efficiency
from simflow.results.measured import SiteConstant, StepCalibration
from simflow.results.training import TrainResult
from simflow.topology.fabric import Fabric
from simflow.training.launch.logs.reading import read_log
from simflow.training.model.roofline import peak_tflops
from simflow.training.setup import TrainingSetup, training_setup
from simflow.units import counted, format_seconds

_USUAL_EFFICIENCY = (0.7, 1.3)
_LEAST_COMPUTE_SHARE = 0.4


def calibrate_step(
    measured: float | StrPath,
    output: StrPath,
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> StepCalibration:
    """Fit the GPUs' compute efficiency to one measured training step, and write it as a profile.

    Parameters
    ----------
    measured : The step's time in seconds, or a log of Megatron, NeMo or torchtitan, which supplies
        the options that are left out.
    output : The TOML file to write. It keeps the other constants of the profile in `settings`.
    fabric, settings, on_progress, **options : As for `train`.

    Returns
    -------
    The fitted constant, and the error before and after.

    Raises
    ------
    InputError
        If the log or an option is bad, or no plausible efficiency explains the time.

    Examples
    --------
    >>> import simflow
    >>> job = {"model": "llama3-8b", "gpus": 16, "tp": 4, "seq": 8192, "global_batch": 64}
    >>> simflow.calibrate_step(6.5, "site.toml", **job).error_after < 0.01
    True
    """
    settings = settings or Settings()
    check_can_calibrate(settings.profile, output)
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(measured, str | PathLike):
        check_outputs([output], [measured])
        setup, measured_s, origin = _logged(measured, fabric, settings, options, on_progress)
    elif 0 < measured < math.inf:
        setup, measured_s = training_setup(fabric, settings, options, on_progress), float(measured)
        origin = ""
    else:
        raise InputError(f"the step time is {quoted(measured)}", "Give a time above 0")
    named = [settings.profile, options.get("gpu_type"), setup.cluster.fabric.path]
    check_outputs([output], [*setup.request.inputs, *named])

    key, before = efficiency_key(setup), train_result(setup, setup.simulate())
    efficiency = float(f"{fitted_efficiency(setup, measured_s):.4g}")
    fitted = with_efficiency(setup, efficiency)
    after = train_result(fitted, fitted.simulate())
    _check_under_peak(setup, after)
    was = setup.cluster.profile.value(key)
    result = StepCalibration(
        path=str(output),
        measured_s=measured_s,
        predicted_s=before.step_time_s,
        error_before=abs(before.step_time_s / measured_s - 1),
        error_after=abs(after.step_time_s / measured_s - 1),
        constants=[SiteConstant(key=key, before=was, after=efficiency, determined=True)],
        job=after.job,
        warnings=[*before.warnings, *_fit_warnings(after, efficiency)],
    )
    heading = (
        f"A simflow profile, calibrated on a training step of {format_seconds(measured_s)} on "
        f"{after.gpus:,} x {after.gpu_type}{origin}. Use it with --profile. A constant that is not "
        "named here has its built-in value."
    )
    values = changes_from_built_in(setup.cluster.profile) | {key: efficiency}
    with atomic_write(output) as file:
        file.write(profile_text(heading, values, {key: f"Was {was:g}."}, setup.cluster.profile))
    return result


def _logged(
    path: StrPath,
    fabric: Fabric | None,
    settings: Settings,
    options: dict[str, Any],
    on_progress: OnProgress,
) -> tuple[TrainingSetup, float, str]:
    """The job of a log, its step time, and where that is from."""
    log = read_log(path)
    if not log.steps:
        fix = "Give the log that has them, or give --step-time"
        raise InputError(f"it has no whole {log.no_steps}", fix, path)
    if "log" in options:
        raise InputError("two logs were given", "Give one")
    setup = training_setup(fabric, settings, options | {"log": log}, on_progress)
    batch = setup.job.batch
    notes = [
        f"{each[0].upper()}{each[1:]}, so the fit is probably to another job."
        for each in log.differences
    ]
    time_s = log.step_time_s(batch.global_batch * batch.seq / setup.job.layout.gpus)
    origin = f", the median of {counted(len(log.steps), 'iteration')} in {Path(path).name}"
    return setup._replace(notes=[*notes, *setup.notes]), time_s, origin


def _check_under_peak(setup: TrainingSetup, step: TrainResult) -> None:
    gpu = setup.cluster.fabric.gpu_type
    if step.tflops_per_gpu > (peak := peak_tflops(gpu, setup.job.kernels.precision)):
        raise InputError(
            f"a step of {format_seconds(step.step_time_s)} needs {step.tflops_per_gpu:,.0f} "
            f"TFLOP/s on each GPU, over the {gpu.name}'s peak of {peak:,.0f}",
            "Check that the time is of a whole step, and that the job and the GPUs are the run's",
        )


def _fit_warnings(step: TrainResult, efficiency: float) -> Iterator[str]:
    if not _USUAL_EFFICIENCY[0] <= efficiency <= _USUAL_EFFICIENCY[1]:
        other = "a slow network, data loading or a slow GPU" if efficiency < 1 else "more overlap"
        yield (
            f"A compute efficiency of {efficiency:g} is unusual. Check the job's options, above "
            f"all --gpu-type, --stack and --recompute. If the cause is {other}, the profile will "
            "mislead for other layouts."
        )
    computing_s = step.breakdown_s["compute"] + step.breakdown_s["bubble"]
    if (share := computing_s / step.step_time_s) < _LEAST_COMPUTE_SHARE:
        yield (
            f"Communication is {1 - share:.0%} of this step, so any error in it has gone into the "
            "efficiency. Calibrate on nccl-tests logs first, or on a job that computes more."
        )
    if step.oom:
        yield (
            f"This job ran, but is predicted to need {step.needed_memory_gb:,.1f} of "
            f"{step.gpu_memory_gb:,.1f} GiB. Its options may be incomplete: check --recompute and "
            "--zero."
        )

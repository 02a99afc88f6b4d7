"""Fits a site's compute efficiency to one measured training step."""

from simflow.errors import InputError
from simflow.training.setup import TrainingSetup
from simflow.units import format_seconds

LEAST_EFFICIENCY, MOST_EFFICIENCY = 0.1, 3.0
"""Outside these, the job or the time is wrong, and not the kernels."""
_TOLERANCE = 1e-4
_MOST_SIMULATIONS = 12


def efficiency_key(setup: TrainingSetup) -> str:
    return f"gpu.{setup.cluster.fabric.gpu_type.architecture}.compute_efficiency"


def with_efficiency(setup: TrainingSetup, efficiency: float) -> TrainingSetup:
    profile = setup.cluster.profile.with_values({efficiency_key(setup): efficiency})
    return setup._replace(cluster=setup.cluster.with_profile(profile))


def fitted_efficiency(setup: TrainingSetup, step_time_s: float) -> float:
    """The efficiency at which the step takes this long. InputError if no plausible one does."""

    def time_s(slowdown: float) -> float:
        return with_efficiency(setup, 1 / slowdown).simulate().time_us / 1e6

    # The step is nearly linear in 1 / efficiency, so secants find it in a few simulations.
    least, most = 1 / MOST_EFFICIENCY, 1 / LEAST_EFFICIENCY
    tried = [(1.0, time_s(1.0))]
    guess = step_time_s / tried[0][1]
    while abs(tried[-1][1] / step_time_s - 1) > _TOLERANCE and len(tried) < _MOST_SIMULATIONS:
        slowdown = min(max(guess, least), most)
        (last, last_s), found_s = tried[-1], time_s(slowdown)
        if (slowdown, found_s > step_time_s) in ((least, True), (most, False)):
            raise _unexplained(step_time_s, tried[0][1], found_s)
        tried.append((slowdown, found_s))
        faster = max((each for each, s in tried if s <= step_time_s), default=0.0)
        slower = min((each for each, s in tried if s > step_time_s), default=2 * most)
        rate = (found_s - last_s) / (slowdown - last) if slowdown != last else 0
        guess = slowdown + (step_time_s - found_s) / rate if rate > 0 else -1.0
        if not faster < guess < slower:
            guess = (faster + slower) / 2
    return 1 / min(tried, key=lambda each: abs(each[1] - step_time_s))[0]


def _unexplained(measured_s: float, usual_s: float, nearest_s: float) -> InputError:
    efficiency = MOST_EFFICIENCY if measured_s < usual_s else LEAST_EFFICIENCY
    cause = (
        f"no plausible compute efficiency explains a step of {format_seconds(measured_s)}: it is "
        f"predicted at {format_seconds(usual_s)}, and at {format_seconds(nearest_s)} with kernels "
        f"{efficiency:g} times as fast"
    )
    if measured_s > 100 * usual_s:
        return InputError(cause, "If the time is in milliseconds, as Megatron's is, add ms to it")
    if measured_s > usual_s:
        return InputError(cause, "Check the model, the global batch, the GPUs and their type")
    return InputError(
        cause, "Check that the time is of a whole step, and that the job and fabric are the run's"
    )

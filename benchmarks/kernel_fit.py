"""Fits the constants of training kernels to measured step times.

The fit is of log times to log constants. Each source counts equally, and may be faster or slower as
a whole, so that its own runs shape the constants more than its level does.
"""

import textwrap
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from training_runs import Run

from simflow.hardware.profiles import flattened
from simflow.training.job import Job, job_of
from simflow.training.model.roofline import Constants, generation_of
from simflow.training.setup import training_setup
from simflow.training.step import simulate_step

Values = dict[str, float]

START: Values = dict(
    flattened(tomllib.loads(Path(__file__).with_name("starting_kernels.toml").read_text()))
)
# The fused stack's attention is the yardstick of eager's, and cuDNN has a constant of its own.
_HELD = ("memory.", "fused.attention", "tuned.attention")
KEYS = [key for key in START if not key.removeprefix("stack.").startswith(_HELD)]
_STEP = 0.05
_ROUNDS, _LEAST_BATCHES = 4, 16
_OF_EXPERTS = ("dispatch_sync_us", "expert_us")
_RUN_NOISE, _RUNS_PER_SOURCE, _SOURCE_SPREAD = 0.03, 12, 0.04


def constants_of(values: Mapping[str, float]) -> Constants:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        *path, name = key.split(".")
        table = tables
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
    return Constants(**tables)


class Slope(NamedTuple):
    """A run's log error at some constants, and how it changes with the log of each."""

    error: float
    gradient: np.ndarray


def slope_of(values: Values, run: Run) -> Slope:
    """To save time, the gradient is that of a step with fewer micro-batches."""
    job, cluster, *_ = training_setup(None, None, run.options)
    own = ("common", generation_of(cluster.fabric.gpu_type), job.kernels.stack)
    unused = _OF_EXPERTS * (not job.model.experts) + ("pass_us",) * (job.parallel.pp == 1)
    unused += tuple(
        f"{each}_efficiency" for each in ("fp8", "fp4") if each not in job.kernels.precision
    )
    batches = min(
        job.batch.micro_batches, max(_ROUNDS, _LEAST_BATCHES // job.parallel.pp) * job.parallel.pp
    )
    short = job_of(job.options | {"global_batch": None, "micro_batches": batches}, job.layout.gpus)[
        0
    ]

    def log_time(job: Job, changes: Values) -> float:
        return np.log(simulate_step(job, cluster, constants_of(values | changes)).time_us / 1e6)

    here = log_time(short, {})
    gradient = [
        (log_time(short, {key: values[key] * np.exp(_STEP)}) - here) / _STEP
        if key.split(".")[-2] in own and not key.endswith(unused)
        else 0.0
        for key in KEYS
    ]
    return Slope(log_time(job, {}) - np.log(run.step_time_s), np.array(gradient))


def error_of(values: Values, run: Run) -> float:
    job, cluster, *_ = training_setup(None, None, run.options)
    return np.log(simulate_step(job, cluster, constants_of(values)).time_us / 1e6 / run.step_time_s)


def improved(values: Values, runs: Sequence[Run], slopes: Sequence[Slope]) -> Values:
    """The best constants, if the slopes at `values` held throughout."""
    error, gradient = (np.array(column) for column in zip(*slopes, strict=True))
    groups = [(run.source, run.is_plain) for run in runs]
    count = Counter(groups)
    weight = np.array([min(_RUNS_PER_SOURCE / count[each], 1.0) for each in groups])
    sites = np.unique([f"{run.source} {run.row['gpu']}" for run in runs], return_inverse=True)[1]
    from_start = np.log([values[key] / START[key] for key in KEYS])
    spread = np.array([_spread(key) for key in KEYS])

    def residuals(unknowns: np.ndarray) -> np.ndarray:
        change, level = np.split(unknowns, [len(KEYS)])
        missed = (error + gradient @ change + level[sites]) / _RUN_NOISE
        # Some runs are slow for reasons of their own, so large misses count less than squares.
        softened = np.sign(missed) * np.sqrt(2 * weight * np.log1p(missed**2 / 2))
        return np.r_[softened, (from_start + change) / spread, level / _SOURCE_SPREAD]

    change = least_squares(residuals, np.r_[-from_start, np.zeros(sites.max() + 1)]).x
    return values | {
        key: values[key] * np.exp(each) for key, each in zip(KEYS, change, strict=False)
    }


def kernels_text(values: Values, heading: str) -> str:
    lines, table = [f"# {line}" for line in textwrap.wrap(heading, 98, break_on_hyphens=False)], ""
    for key, value in values.items():
        own, _, name = key.rpartition(".")
        lines += ["", f"[{own}]"] * (own != table) + [f"{name} = {float(f'{value:.3g}'):g}"]
        table = own
    return "\n".join(lines) + "\n"


def _spread(key: str) -> float:
    """How far, in logs, a constant may be expected from its start."""
    return 0.2 if key.endswith(("efficiency", "factor")) else 0.5

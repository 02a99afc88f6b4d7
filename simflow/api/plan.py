"""`simflow.plan`."""

from collections.abc import Iterable, Mapping
from typing import Any

from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.results.study import PlanResult
from simflow.study.plan.choices import asked_options
from simflow.study.plan.planner import Planner
from simflow.topology.fabric import Fabric
from simflow.training.setup import read_job_inputs

MAX_TOP = 1000
MAX_WHY = 20


def plan(
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    top: int = 5,
    why: str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]] = (),
    forks: bool = False,
    any_layout: bool = False,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> PlanResult:
    """Find the fastest parallel layouts that fit in memory.

    Parameters
    ----------
    fabric, settings, on_progress : As for `train`.
    top : How many layouts to return.
    why : Choices to set beside the first plan, like `"tp=8 pp=4"` or `{"tp": 8}`, or a list.
    forks : Also search the schedules that today's Megatron lacks.
    any_layout : Also search what `script` or `megatron_args` say of the layout, and set theirs
        beside the first plan.
    **options : Those of `train`, with at least a model, `global_batch` and the GPUs. Each stays
        as given, and the rest of the layout is searched.

    Returns
    -------
    The layouts in `plans`, fastest first. If none fits, `gpus_needed` says how many GPUs would.
    `why` has an answer for each set of choices.

    Raises
    ------
    InputError
        If an option is bad, or the options allow no layout.

    Examples
    --------
    >>> import simflow
    >>> (best,) = simflow.plan(model="llama3-8b", gpus=8, seq=4096, global_batch=16, top=1).plans
    >>> best.tp * best.cp * best.pp * best.dp
    8
    """
    if not 1 <= top <= MAX_TOP:
        raise InputError(f"--top is {top}", f"Give 1 to {MAX_TOP:,}")
    questions = [*map(asked_options, [why] if isinstance(why, str | Mapping) else why)]
    if len(questions) > MAX_WHY:
        raise InputError(f"--why is given {len(questions):,} times", f"Give {MAX_WHY} at most")
    planner = Planner(
        lambda more: read_job_inputs(fabric, settings, options | more),
        forks,
        any_layout,
        on_progress,
    )
    return planner.result(top, questions)

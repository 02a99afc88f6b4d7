"""`simflow.plan`."""

from collections.abc import Iterable, Mapping
from typing import Any

from simflow.analysis.whole_run import take_outlook
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.results.study import PlanResult
from simflow.study.plan.choices import asked_options
from simflow.study.plan.deadline import fewest_gpus
from simflow.study.plan.layouts import Values
from simflow.study.plan.planner import Planner
from simflow.topology.fabric import Fabric
from simflow.training.setup import JobInputs, read_job_inputs

MAX_TOP = 1000
MAX_WHY = 20
MAX_DAYS = 100_000


def plan(
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    top: int = 5,
    why: str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]] = (),
    forks: bool = False,
    any_layout: bool = False,
    days: float | None = None,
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
    days : Find the fewest GPUs that train on `tokens` in this time, and plan for those. `gpus` or
        the fabric is then the most that there may be.
    **options : Those of `train`, with at least a model, `global_batch` and the GPUs. Each stays
        as given, and the rest of the layout is searched.

    Returns
    -------
    The layouts in `plans`, fastest first. If none fits, `gpus_needed` says how many GPUs would.
    `why` has an answer for each set of choices. With `tokens` each plan has its `run`, and with
    `days` the result has a `deadline`.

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
    outlook = take_outlook(options)

    def ranked(own: Values, count: int, asked: Iterable[Values], report: OnProgress) -> PlanResult:
        def read(more: Values) -> JobInputs:
            return read_job_inputs(fabric, settings, options | own | more)

        return Planner(read, forks, any_layout, report, outlook).result(count, asked)

    if days is None:
        return ranked({}, top, questions, on_progress)
    if outlook is None:
        raise InputError("--days needs the size of the run", "Give --tokens N")
    if not 0 < days <= MAX_DAYS:
        raise InputError(f"--days is {days:g}", f"Give above 0, and at most {MAX_DAYS:,}")
    if settings and not fabric and settings.replace(fail_fraction=0).has_faults:
        cause = "--days builds a fabric for each count of GPUs, so a fault cannot name a part"
        raise InputError(cause, "Drop the fault, or give the fabric with --topo")
    if settings and settings.job_gpus:
        raise InputError("--days chooses the job's GPUs", "Drop --job-gpus")

    def on(gpus: int, count: int = 1, asked: Iterable[Values] = ()) -> PlanResult:
        return ranked(
            {"gpus": gpus},
            count,
            asked,
            lambda _, done: on_progress(f"Planning for {gpus:,} GPUs", done),
        )

    found = fewest_gpus(on, read_job_inputs(fabric, settings, options), outlook.given.tokens, days)
    if top == 1 and not questions:
        return found
    return on(found.gpus, top, questions).model_copy(update={"deadline": found.deadline})

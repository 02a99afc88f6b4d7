"""`simflow.plan`."""

from typing import Any

from simflow.analysis.training import train_result
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.results.study import PlanResult
from simflow.study.plan.description import arguments_of, plan_notes, plan_of
from simflow.study.plan.layouts import Space, Values
from simflow.study.plan.search import LayoutSearch, gpus_needed
from simflow.topology.fabric import Fabric
from simflow.training.job import checked_options, job_of
from simflow.training.model.roofline import built_in_constants
from simflow.training.setup import TrainingSetup, read_job_inputs, unused_notes
from simflow.workload.placement import place

MAX_TOP = 1000


def plan(
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    top: int = 5,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> PlanResult:
    """Find the fastest parallel layouts that fit in memory.

    Parameters
    ----------
    fabric, settings, on_progress : As for `train`.
    top : How many layouts to return.
    **options : Those of `train`, with at least a model, `global_batch` and the GPUs. Each stays
        as given, and the rest of the layout is searched.

    Returns
    -------
    The layouts in `plans`, fastest first. If none fits, `gpus_needed` says how many GPUs would.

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
    inputs, constants = read_job_inputs(fabric, settings, options), built_in_constants()
    fixed = checked_options(inputs.request.options)
    gpus = inputs.request.gpus or (fabric.gpus if fabric else None)
    if gpus is None or "global_batch" not in fixed:
        raise InputError("a plan needs the GPUs and the batch", "Give --gpus and --global-batch")
    if "expert_tp" in inputs.request.assumed and "tp" not in fixed:
        del fixed["expert_tp"]  # Megatron's default follows TP, which is still open.
    # One simulation is too small a part of the search to report its progress.
    cluster, notes = inputs.cluster(gpus, ignore_progress)
    search = LayoutSearch(
        cluster, Space(fixed, gpus, cluster.fabric), constants, place(cluster, gpus)
    )
    steps = search.best(top, on_progress)
    if not steps and not search.ran_out_of_memory:
        raise _no_layout(search, fixed, gpus)
    plans, notes = [], [*notes, *cluster.fabric.warnings]
    chosen = fixed.keys() - (inputs.request.assumed - inputs.request.given.keys())
    for step in steps:
        result = train_result(TrainingSetup(step.job, cluster, inputs.request, [], constants), step)
        arguments, lost = arguments_of(step.job, result.gpu_type, chosen)
        plans.append(plan_of(result, arguments, fixed))
        notes += [*result.warnings, *plan_notes(result, lost, fixed)]
    unused = [unused_notes(step.job, inputs.request.given) for step in steps]
    in_all = [note for own in unused for note in own if all(note in each for each in unused)]
    notes += [f"In these layouts, {note}" for note in in_all]
    return PlanResult(
        gpus=gpus,
        gpu_type=cluster.fabric.gpu_type.name,
        considered=search.considered,
        simulated=search.simulated,
        plans=plans,
        gpus_needed=None if plans else gpus_needed(cluster, fixed, gpus, constants),
        warnings=[*dict.fromkeys(notes)],
    )


def _no_layout(search: LayoutSearch, fixed: Values, gpus: int) -> InputError:
    if search.refusal:
        return search.refusal
    if {"tp", "pp"} <= fixed.keys():  # Then `train` can say more.
        job_of(fixed, gpus)
    return InputError(
        f"these options allow no layout of {gpus:,} GPUs for a batch of {fixed['global_batch']:,}",
        "Fix fewer options, or change the batch or the GPUs",
    )

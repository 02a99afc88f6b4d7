"""A plan as Megatron's arguments, checked by reading them back.

Ranks the parallel layouts of a training job.
"""

from collections.abc import Collection, Iterator
from typing import Any

from simflow.analysis.training import result_of
from simflow.engine.kept import cluster_of
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.names import flag
from simflow.results.study import Plan, PlanResult
from simflow.results.training import TrainResult
from simflow.study.plan.candidates import gpus_needed
from simflow.study.plan.layouts import Space, Values
from simflow.study.plan.search import LayoutSearch
from simflow.topology.fabric import Fabric
from simflow.training.job import Job, checked_options, job_of
from simflow.training.launch.sources import request_of
from simflow.training.launch.spelling import megatron_arguments, needs_transformer_engine
from simflow.training.model.roofline import built_in_constants
from simflow.training.names import PipelineSchedule, Recompute, Stack
from simflow.training.setup import brief_of
from simflow.training.unused import unused_notes

# MindSpeed has these off unless asked.
_MINDSPEED_SWITCHES = {
    "fused_norm": "--use-fused-rmsnorm",
    "fused_activation": "--use-fused-swiglu",
    "fused_rope": "--use-fused-rotary-pos-emb",
    "fused_ring_update": "--use-fused-ring-attention-update",
    "cp_duplex": "--use-cp-send-recv-overlap",
}
# Spelt in another way, or a property of the data.
_NOT_ARGUMENTS = ("layers_per_chunk", "sequence_parallel", "imbalance")


def arguments_of(job: Job, gpu_type: str, fixed: Collection[str]) -> tuple[str, list[str]]:
    """With the `fixed` options that they cannot express."""
    options = job.options
    words = [megatron_arguments(options)]

    def lost() -> list[str]:
        request = request_of({}, job.layout.gpus, None, None, " ".join(words), None, gpu_type)
        read = job_of(request.options, job.layout.gpus)[0].options
        return [name for name, value in options.items() if read[name] != value]

    words += [_MINDSPEED_SWITCHES[n] for n in lost() if n in _MINDSPEED_SWITCHES and options[n]]
    return " ".join(words), [n for n in lost() if n in fixed and n not in _NOT_ARGUMENTS]


MAX_TOP = 1000
_FORKS = {
    PipelineSchedule.SEQ1F1B: "github.com/thunlp/Seq1F1B",
    PipelineSchedule.ZB_1P: "github.com/sail-sg/zero-bubble-pipeline-parallelism",
    PipelineSchedule.ZB_2P: "github.com/sail-sg/zero-bubble-pipeline-parallelism",
}
_RECOMPUTED_SHARE = 1 / 4  # A second forward pass, beside a backward one that takes two.
_LEAST_LIMITING_SHARE = 0.01


def plan(
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    top: int = 5,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> PlanResult:
    """The `top` fastest layouts that fit in memory. Any option of `train` stays as given."""
    if not 1 <= top <= MAX_TOP:
        raise InputError(f"--top is {top}", f"Give 1 to {MAX_TOP:,}")
    brief, constants = brief_of(fabric, settings, options), built_in_constants()
    fixed = checked_options(brief.request.options)
    gpus = brief.request.gpus or (fabric.gpus if fabric else None)
    if gpus is None or "global_batch" not in fixed:
        raise InputError("a plan needs the GPUs and the batch", "Give --gpus and --global-batch")
    if "expert_tp" in brief.request.assumed and "tp" not in fixed:
        del fixed["expert_tp"]  # Megatron's default follows TP, which is still open.
    hardware, notes = brief.hardware(gpus)
    cluster = cluster_of(hardware, brief.settings)
    cluster.on_progress = ignore_progress  # One simulation is too small a part to report.
    search = LayoutSearch(cluster, Space(fixed, gpus, cluster.fabric), constants)
    steps = search.best(top, on_progress)
    if not steps and not search.ran_out_of_memory:
        raise _no_layout(search, fixed, gpus)
    plans, notes = [], [*notes, *cluster.fabric.warnings]
    chosen = fixed.keys() - (brief.request.assumed - brief.request.given.keys())
    for step in steps:
        result = result_of(step, constants, brief.request, [])
        arguments, lost = arguments_of(step.job, result.gpu_type, chosen)
        plans.append(_plan_of(result, arguments, fixed))
        notes += [*result.warnings, *_notes(result, lost, fixed)]
    unused = [unused_notes(step.job, brief.request.given) for step in steps]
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


def _plan_of(step: TrainResult, arguments: str, fixed: Values) -> Plan:
    values = step.job | dict(step)
    # With a TP of 1 it changes nothing, and the job has it off.
    values["sequence_parallel"] = fixed.get("sequence_parallel", values["sequence_parallel"])
    own = {name: values[name] for name in Plan.model_fields.keys() & values.keys()}
    return Plan(**own, limit=_limit(step), megatron_args=arguments)


def _limit(step: TrainResult) -> str:
    shares = {name: time_s / step.step_time_s for name, time_s in step.breakdown_s.items()}
    compute = shares.pop("compute")
    name = max(shares, key=shares.__getitem__)
    if step.job["recompute"] is Recompute.FULL and compute * _RECOMPUTED_SHARE > shares[name]:
        return "recompute"
    what = "the bubble" if name == "bubble" else f"exposed {name.upper()}"
    return f"{what} ({shares[name]:.0%})" if shares[name] >= _LEAST_LIMITING_SHARE else "compute"


def _notes(step: TrainResult, lost: list[str], fixed: Values) -> Iterator[str]:
    if (schedule := step.job["schedule"]) in _FORKS and "schedule" not in fixed:
        yield (
            f"{schedule} needs a fork of Megatron ({_FORKS[schedule]}). --schedule 1f1b or "
            "--schedule interleaved keeps to Megatron's own."
        )
    if step.job["stack"] is Stack.FUSED and needs_transformer_engine(step.job):
        yield (
            "The times are for --stack fused. Megatron-Core runs CP, or RMSNorm with sequence "
            "parallelism, only on Transformer Engine: --stack tuned plans for that."
        )
    if flags := ", ".join(map(flag, lost)):
        yield f"Megatron's arguments cannot express {flags}, which the times include."

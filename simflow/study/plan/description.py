"""Describes a layout that the search found: its fields, its Megatron arguments and its notes."""

from collections.abc import Collection, Iterator

from simflow.errors import InputError
from simflow.names import flag
from simflow.results.study import Plan
from simflow.results.training import TrainResult
from simflow.study.plan.candidates import refusal_beside_schedule
from simflow.study.plan.choices import options_text
from simflow.study.plan.layouts import Values, is_ascend
from simflow.study.plan.reasons import limit_of
from simflow.topology.fabric import Fabric
from simflow.training.job import Job, job_of
from simflow.training.launch.reading import request_of
from simflow.training.launch.request import Request
from simflow.training.launch.spelling import (
    megatron_arguments,
    megatron_environment,
    megatron_refusal,
)
from simflow.training.options import PipelineSchedule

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
_ZERO_BUBBLE = "a fork of Megatron (github.com/sail-sg/zero-bubble-pipeline-parallelism)"
_NEEDS = {
    PipelineSchedule.SEQ1F1B: "a fork of Megatron (github.com/thunlp/Seq1F1B)",
    PipelineSchedule.ZB_1P: _ZERO_BUBBLE,
    PipelineSchedule.ZB_2P: _ZERO_BUBBLE,
    PipelineSchedule.DUALPIPE_V: "another framework, such as torchtitan",
    PipelineSchedule.GPIPE: "another framework, such as torchtitan",
}


def described(
    job: Job, step: TrainResult, fabric: Fabric, request: Request, fixed: Values, options: Values
) -> tuple[Plan, list[str]]:
    """With notes on where its arguments fall short. `options` are those for `train`."""
    chosen = fixed.keys() - (request.assumed - request.given.keys())
    arguments, lost = _arguments(job, fabric, chosen)
    fullest = step.memory_parts[step.memory_per_stage_gb.index(step.peak_memory_gb)]
    values = step.job | dict(step)
    values |= {
        # With a TP of 1 it changes nothing, and the job has it off.
        "sequence_parallel": fixed.get("sequence_parallel", values["sequence_parallel"]),
        "memory_gb": {name.removesuffix("_gb"): size_gb for name, size_gb in fullest},
        "limit": limit_of(step.breakdown_s, step.compute_s),
        "options": options_text(options),
        "env": megatron_environment(step.job, fabric.gpu_type.architecture),
        "megatron_args": arguments,
        "megatron_refusal": megatron_refusal(step.job),
    }
    plan = Plan(**{name: values[name] for name in Plan.model_fields.keys() & values.keys()})
    return plan, [*_notes(job, lost, fabric)]


def _arguments(job: Job, fabric: Fabric, fixed: Collection[str]) -> tuple[str, list[str]]:
    """With the `fixed` options that they cannot express."""
    options, gpus, gpu_type = job.options, job.layout.gpus, fabric.gpu_type.name
    words = [megatron_arguments(options)]

    def lost() -> list[str]:
        try:
            request = request_of({}, gpus, megatron_args=" ".join(words), gpu_type=gpu_type)
            read = job_of(request.options, gpus)[0].options
        except InputError:  # Megatron has no flags for such a model, which a note says.
            return []
        return [name for name, value in options.items() if read[name] != value]

    if is_ascend(fabric.gpu_type):
        words += [_MINDSPEED_SWITCHES[n] for n in lost() if n in _MINDSPEED_SWITCHES and options[n]]
    return " ".join(words), [n for n in lost() if n in fixed and n not in _NOT_ARGUMENTS]


def _notes(job: Job, lost: list[str], fabric: Fabric) -> Iterator[str]:
    if (schedule := job.pipeline.schedule) in _NEEDS:
        yield f"Today's Megatron has no {schedule}, which needs {_NEEDS[schedule]}."
    if is_ascend(fabric.gpu_type):
        yield "The arguments are for MindSpeed, and were not checked against it."
    elif cause := refusal_beside_schedule(job.options):
        yield f"{cause}. So the arguments will not start the job that was timed."
    if flags := ", ".join(map(flag, lost)):
        yield f"Megatron's arguments cannot express {flags}, which the times include."

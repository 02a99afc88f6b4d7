"""Describes a layout that the search found: its Megatron arguments, its limit and its notes."""

from collections.abc import Collection, Iterator

from simflow.names import flag
from simflow.results.study import Plan
from simflow.results.training import TrainResult
from simflow.study.plan.layouts import Values
from simflow.training.job import Job, job_of
from simflow.training.launch.reading import request_of
from simflow.training.launch.spelling import megatron_arguments, needs_transformer_engine
from simflow.training.options import PipelineSchedule, Recompute, Stack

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
_FORKS = {
    PipelineSchedule.SEQ1F1B: "github.com/thunlp/Seq1F1B",
    PipelineSchedule.ZB_1P: "github.com/sail-sg/zero-bubble-pipeline-parallelism",
    PipelineSchedule.ZB_2P: "github.com/sail-sg/zero-bubble-pipeline-parallelism",
}
_RECOMPUTED_SHARE = 1 / 4  # A second forward pass, beside a backward one that takes two.
_LEAST_LIMITING_SHARE = 0.01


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


def plan_of(step: TrainResult, arguments: str, fixed: Values) -> Plan:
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


def plan_notes(step: TrainResult, lost: list[str], fixed: Values) -> Iterator[str]:
    if (schedule := step.job["schedule"]) in _FORKS and "schedule" not in fixed:
        yield (
            f"{schedule} needs a fork of Megatron ({_FORKS[schedule]}). --schedule 1f1b or "
            "--schedule interleaved keeps to Megatron's own."
        )
    if step.job["stack"] is Stack.FUSED and needs_transformer_engine(step.job):
        yield (
            "The times are for --stack fused. Megatron runs flash attention, CP and more "
            "only on Transformer Engine: --stack tuned plans for that."
        )
    if flags := ", ".join(map(flag, lost)):
        yield f"Megatron's arguments cannot express {flags}, which the times include."

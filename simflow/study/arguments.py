"""A plan as Megatron's arguments, checked by reading them back."""

from collections.abc import Collection

from simflow.training.job import Job, job_of
from simflow.training.launch.spelling import megatron_arguments
from simflow.training.sources import request_of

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

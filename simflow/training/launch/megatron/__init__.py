"""A job's options from the flags of Megatron, MindSpeed and their forks.

`read_megatron` states what the flags say, topic by topic. `assume_megatron` then adds the defaults
of the program that the flags are for.
"""

import re

from simflow.errors import InputError
from simflow.training.launch.flags import REFUSED, USUAL, Draft
from simflow.training.launch.megatron.data_parallel import read_data_parallel
from simflow.training.launch.megatron.defaults import assume_megatron, is_fragment
from simflow.training.launch.megatron.kernels import read_kernels
from simflow.training.launch.megatron.model import read_model
from simflow.training.launch.megatron.parallel import read_parallel
from simflow.training.launch.megatron.pipeline import read_pipeline

__all__ = ["assume_megatron", "read_megatron"]


def read_megatron(draft: Draft, shape_has_defaults: bool) -> None:
    """State what the flags themselves say."""
    flags = draft.flags
    for name, flag in list(flags.by_name.items()):
        if name in USUAL and flag.values in ([each] for each in USUAL[name].split()):
            del flags.by_name[name]
        elif name in REFUSED and flags.on(name):
            cause = f"{flag.shown} is for {REFUSED[name]}, which simflow cannot simulate"
            fix = "Give a decoder-only language model, by its flags or with --model"
            raise InputError(cause, fix, flag.path, flag.line)
    _read_batch(draft)
    read_model(draft, shape_has_defaults and not is_fragment(draft))
    read_parallel(draft)
    read_data_parallel(draft)
    read_pipeline(draft)
    read_kernels(draft)


def _read_batch(draft: Draft) -> None:
    flags = draft.flags
    # Until 2021 this was the micro-batch. Other programs mean other things by it.
    if "batch-size" in flags and flags.find("num-layers", "model-parallel-size"):
        flags.by_name.setdefault("micro-batch-size", flags.by_name.pop("batch-size"))
    draft.count("seq", "seq-length", "encoder-seq-length")
    draft.count("micro_batch", "micro-batch-size")
    draft.count("global_batch", "global-batch-size")
    growing = flags.find("step-batch-size-schedule", "rampup-batch-size")
    if growing is None or {"global_batch", "micro_batches"} & draft.given.keys():
        return
    if steps := flags.words("step-batch-size-schedule"):
        if not (last := re.fullmatch(r"[^:]+:([1-9][0-9]{0,8})", steps[-1])):
            raise growing.error("Write it like '0:384 200B:768'")
        draft.state(global_batch=int(last[1]))
    if batch := draft.value("global_batch"):
        draft.request.warnings.append(
            f"The batch grows during the run ({growing.shown}); this is its final size, {batch}."
        )

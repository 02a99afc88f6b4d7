"""Lays a user's options over what a model and a launch script say."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from simflow.files import StrPath
from simflow.training.job import checked_options
from simflow.training.launch.catalogue import model_request
from simflow.training.launch.request import Request

# Each pair says one thing in two ways, so giving the first drops an imported second.
_REPLACES = (
    ("micro_batches", "global_batch"),
    ("layers_per_chunk", "vpp"),
    *((name, "chunk_layers") for name in ("pp", "vpp", "layers", "layers_per_chunk")),
)


def request_of(
    options: Mapping[str, Any],
    gpus: int | None = None,
    model: StrPath | None = None,
    script: StrPath | None = None,
    megatron_args: str | None = None,
    deepspeed: StrPath | None = None,
    gpu_type: StrPath | None = None,
) -> Request:
    given, launch = checked_options(options), Request()
    if script is not None or megatron_args is not None or deepspeed is not None:
        from simflow.training.launch.reading import launch_request

        named = {"model": model, "gpus": gpus, "gpu_type": gpu_type}
        named = {name: value for name, value in named.items() if value}
        launch = launch_request(script, megatron_args, deepspeed, given | named)
    name = launch.model if model is None else str(model)
    shape = Request() if name is None else model_request(name)
    dropped = {old for new, old in _REPLACES if new in given}
    imported = {key: value for key, value in launch.options.items() if key not in dropped}
    return replace(
        launch,
        options=shape.options | imported | given,
        given=given,
        model=name,
        gpus=launch.gpus if gpus is None else gpus,
        not_modelled=[*launch.not_modelled, *shape.not_modelled],
        warnings=[*launch.warnings, *shape.warnings],
        inputs=[*launch.inputs, *shape.inputs],
    )

"""Lays a user's options over what a model and a launch script say."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from simflow.files import StrPath
from simflow.training.job import checked_options
from simflow.training.models import model_request
from simflow.training.options import Model
from simflow.training.request import Request

_NOT_SHAPE = ("dropout", "causal", "vocab_multiple")
_SHAPE = frozenset(each.name for each in fields(Model) if each.name not in _NOT_SHAPE)
# Each pair says one thing in two ways, so giving the first drops an imported second.
_REPLACES = (
    ("micro_batches", "global_batch"),
    ("layers_per_chunk", "vpp"),
    *((name, "chunk_layers") for name in ("pp", "vpp", "layers", "layers_per_chunk")),
    ("tp", "expert_tp"),
)


def request_of(
    options: Mapping[str, Any],
    gpus: int | None = None,
    model: StrPath | None = None,
    script: StrPath | None = None,
    megatron_args: str | None = None,
    deepspeed: StrPath | None = None,
) -> Request:
    given, launch = checked_options(options), Request()
    if script is not None or megatron_args is not None or deepspeed is not None:
        from simflow.training.launch.reading import launch_request

        named = {name: value for name, value in (("model", model), ("gpus", gpus)) if value}
        launch = launch_request(script, megatron_args, deepspeed, given | named)
    name = launch.model if model is None else str(model)
    shape = Request() if name is None else model_request(name)
    dropped = {old for new, old in _REPLACES if new in given} | (_SHAPE if model else set())
    imported = {key: value for key, value in launch.options.items() if key not in dropped}
    return replace(
        launch,
        options=shape.options | imported | given,
        gpus=launch.gpus if gpus is None else gpus,
        not_modelled=[*launch.not_modelled, *shape.not_modelled],
        warnings=[*launch.warnings, *shape.warnings],
        inputs=[*launch.inputs, *shape.inputs],
    )

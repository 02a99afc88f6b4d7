"""What a source of options says about a job."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simflow.training.launch.logs.log import TrainingLog

Words = str | Iterable[object]
"""A list, or one text that is split as a shell would."""
Env = Mapping[str, object] | Words
"""Variables by name, or as words like `TP=4`."""


@dataclass
class Request:
    options: dict[str, Any] = field(default_factory=dict)
    """By the names in `JOB_OPTIONS`. Only those that the source sets, itself or by its defaults."""
    given: dict[str, Any] = field(default_factory=dict)
    """Those of them that the user gave as options, and not through a file or Megatron's flags."""
    assumed: set[str] = field(default_factory=set)
    """Those of them that are only the defaults of the program that is launched."""
    model: str | None = None
    """A catalogue name or a config.json, for the dimensions that `options` leave out."""
    gpus: int | None = None
    gpus_per_server: int | None = None
    nccl: dict[str, str] = field(default_factory=dict)
    """`NCCL_*` variables."""
    not_modelled: list[str] = field(default_factory=list)
    """Flags or keys, as written, that change timing or memory in a way that is not simulated."""
    warnings: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """The files that were read."""
    log: "TrainingLog | None" = None
    """Of a run of the job."""

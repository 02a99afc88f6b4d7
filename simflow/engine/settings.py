"""How to simulate."""

from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from simflow.hardware.profiles import DEFAULT_PROFILE
from simflow.hardware.validation import Record
from simflow.names import Engine, Routing

OnProgress = Callable[[str, float], None]
"""Called during long work with what is being done, and the fraction of it that is done."""


class Settings(Record):
    """Options that are neither the fabric's nor the workload's. Names may be given as text."""

    routing: Routing = Routing.ECMP
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    """Of the ECMP hash."""
    profile: str | Path = DEFAULT_PROFILE
    engine: Engine = Engine.STREAMS


def ignore_progress(activity: str, fraction: float) -> None:
    pass

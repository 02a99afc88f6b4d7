"""The options that turn a step into a whole run."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from simflow.cli.options.common import option


@dataclass(frozen=True)
class RunFlags:
    SECTION = "Whole run"

    tokens: Annotated[
        str | None, option("N", "Also give the days and the cost of this many: 15T, 300B.")
    ] = None
    failure_rate: Annotated[
        float | None, option("X", "Failures in 1,000 days of 8 GPUs (3.8).")
    ] = None
    mtbf_h: Annotated[float | None, option("X", "Or the job's hours between failures.")] = None
    restart_s: Annotated[float | None, option("X", "From a failure to the next step (600).")] = None
    storage_speed: Annotated[
        str | None, option("SPEED", "Of writing a checkpoint (0.15GB/s a GPU, up to 2TB/s).")
    ] = None
    checkpoint_s: Annotated[float | None, option("X", "Or how long one blocks the job.")] = None
    checkpoint_interval_s: Annotated[
        float | None, option("X", "The work between checkpoints (the best).")
    ] = None
    gpu_hour_usd: Annotated[float | None, option("X", "The price of a GPU-hour.")] = None
    prices: Annotated[Path | None, option("FILE", "Or a TOML file of quotes that has it.")] = None

    @property
    def options(self) -> dict[str, Any]:
        return asdict(self)

"""What a training log says, and the choice of its steady steps."""

import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from simflow.errors import InputError
from simflow.files import StrPath

if TYPE_CHECKING:
    from simflow.training.launch.frameworks.sources import Source

MAX_LOG_MIB = 256
MAX_STEP_LINES = 1_000_000
MOST_STEP_S = 1e6
UNSTEADY_SPREAD = 0.1
NUMBER = r"([0-9]{1,15}+(?:\.[0-9]{1,30}+)?+(?:e[-+]?[0-9]{1,2})?+)"
COUNT = r"([0-9]{1,12}+)"
_WARM_UP_LINES = 2  # Kernels are compiled and buffers allocated in the first steps.


class Step(NamedTuple):
    """One line of a log, which may stand for several iterations."""

    number: float | None
    time_s: float
    global_batch: int | None = None
    skipped: int = 0


class PeakMemory(NamedTuple):
    """One rank's peaks, in GiB."""

    rank: int | None = None
    allocated_gb: float | None = None
    reserved_gb: float | None = None
    other_gb: float | None = None
    """A peak of which the log does not say whether it is allocated or reserved."""


@dataclass
class TrainingLog:
    path: StrPath
    source: Callable[[], "Source"]
    """Makes what describes the job. Reading one uses it up."""
    no_job: str = ""
    """Why the log does not describe its job, if it does not."""
    no_steps: str = ""
    """What it would lack, if it had no steps."""
    steps: list[Step] = field(default_factory=list)
    """The steady ones, once `keep_steady` has run."""
    is_per_token: bool = False
    """Whether the times are those of one token on one GPU, for want of the batch."""
    gpu_tokens: float | None = None
    """The tokens of a step for each GPU, where the log's rates and times show them."""
    parameters: int | None = None
    skipped: int = 0
    memory: list[PeakMemory] = field(default_factory=list)
    allocator_retries: int = 0
    timers_ms: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the most over the ranks."""
    device: str | None = None
    has_gpu_type: bool = False
    """Whether the log or the user named it."""
    warnings: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    """The ways in which the job that is simulated is not the one that ran."""

    @property
    def global_batch(self) -> int | None:
        return self.steps[-1].global_batch if self.steps else None

    @property
    def spread(self) -> float:
        """How far a step typically is from the median, as a share of it."""
        median_s = statistics.median(step.time_s for step in self.steps)
        return statistics.median(abs(step.time_s / median_s - 1) for step in self.steps)

    def step_time_s(self, gpu_tokens: float) -> float:
        """The median. `gpu_tokens` are those of the job's step, for each GPU."""
        scale = gpu_tokens if self.is_per_token else 1
        return scale * statistics.median(step.time_s for step in self.steps)

    def keep_steady(self) -> None:
        whole = [step for step in self.steps if 0 < step.time_s < MOST_STEP_S]
        if whole and (damaged := len(self.steps) - len(whole)):
            self.warnings.append(f"Damaged iteration lines are left out: {damaged}.")
        run = _last_run(whole, self.warnings)
        self.skipped = sum(step.skipped for step in run)
        self.steps = _steady(run, self.warnings)
        if self.steps and self.spread > UNSTEADY_SPREAD:
            self.warnings.append(
                f"The step time is not steady: it is typically {self.spread:.0%} off its median."
            )


def all_lines(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """The matches of a pattern that a log has once a step."""
    found = pattern.finditer(text)
    yield from islice(found, MAX_STEP_LINES)
    if next(found, None):
        cause = f"it holds over {MAX_STEP_LINES:,} iteration lines, which is the limit"
        raise InputError(cause, "Split it, or keep only the run you need")


def around(found: re.Match[str]) -> tuple[str, str]:
    """The rest of its line, before and after it."""
    text, (start, end) = found.string, found.span()
    before = text[max(start - 300, 0) : start].rpartition("\n")[2]
    return before, text[end : end + 1000].partition("\n")[0]


def last(pattern: str, text: str) -> re.Match[str] | None:
    """A log that was appended to has its last run's start-up last."""
    found = None
    for found in re.finditer(pattern, text):  # noqa: B007
        pass
    return found


def _last_run(steps: list[Step], warnings: list[str]) -> list[Step]:
    """A log that was appended to starts counting again. Several ranks may print one iteration."""
    run: list[Step] = []
    restarts = 0
    for step in steps:
        previous = run[-1].number if run else None
        if previous is None or step.number is None or step.number > previous:
            run.append(step)
        elif step.number < previous:
            run, restarts = [step], restarts + 1
    if restarts:
        warnings.append(f"The log holds {restarts + 1} runs; the last is used.")
    return run


def _steady(steps: list[Step], warnings: list[str]) -> list[Step]:
    if len(steps) == 1:
        warnings.append("The log has one iteration line, so its time may include start-up.")
    steps = steps[min(_WARM_UP_LINES, len(steps) // 2) :]
    batch = next((step.global_batch for step in reversed(steps) if step.global_batch), None)
    same = [step for step in steps if step.global_batch == batch]
    if any(step.global_batch not in (None, batch) for step in steps):
        warnings.append(f"The global batch changes; only the iterations at {batch} are used.")
    # A step that overflowed in fp16 leaves out the optimizer.
    return [step for step in same if not step.skipped] or same or steps

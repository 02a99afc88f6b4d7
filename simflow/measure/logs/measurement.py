"""The Measurement that every reader of logs returns."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from simflow.errors import InputError
from simflow.names import Algorithm, Average, Collective, Protocol
from simflow.results.scan_plan import PlannedTest

# All limits are far above real use.
MAX_FILE_MIB = 256
MAX_FILES_IN_FOLDER = 100_000
MAX_LINES = 5_000_000
MAX_ROWS = 100_000
MAX_RUNS = 10_000
MAX_JSON_VALUES = 10_000_000
MAX_GPUS = 1 << 20
MIN_TIME_US, MAX_TIME_US = 1e-3, 1e12
_TUNING = re.compile(
    r"(?:(\w{1,20}): )?(\d{1,18}) Bytes -> Algo (\w{1,20}) proto (\w{1,20})( channel)?", re.ASCII
)


def check_count(count: int, limit: int, plural_noun: str, line: int | None = None) -> None:
    if count > limit:
        cause = f"it holds over {limit:,} {plural_noun}, which is the limit"
        raise InputError(cause, "Split it, or keep only the runs you need", line=line)


def is_valid_time(time_us: float) -> bool:
    """False for NaN, infinite, zero and negative times too."""
    return MIN_TIME_US <= time_us <= MAX_TIME_US


@dataclass(frozen=True)
class MeasuredSize:
    size_bytes: int
    out_of_place_us: float | None
    in_place_us: float | None = None

    @property
    def time_us(self) -> float:
        """The smaller of the two times: single out-of-place rows often spike."""
        return min(time for time in (self.out_of_place_us, self.in_place_us) if time is not None)


@dataclass(frozen=True)
class InfoLine:
    """One `NCCL INFO` or `NCCL WARN` line."""

    host: str
    """Empty where the line does not start with one."""
    message: str
    """What follows `NCCL INFO` or `NCCL WARN`."""
    is_warning: bool = False


class Hop(NamedTuple):
    """One step of a route, to a switch or to the last adapter."""

    out_port: str
    is_switch: bool
    guid: str
    in_port: str
    description: str


@dataclass(frozen=True)
class Measurement:
    """The times of one ladder of sizes. A field is None or empty where the file does not tell."""

    path: str
    line: int | None
    """Where the run starts in its file."""
    sizes: tuple[MeasuredSize, ...]
    """In increasing order, each size once, none of size 0."""
    collective: Collective | None = None
    gpus: int | None = None
    """All ranks of the run, over all groups."""
    groups: int = 1
    """Communicators that ran at once, under a split mask."""
    group_of_rank: tuple[int, ...] = ()
    """Each rank's group, counted from 0, where `groups` is above 1."""
    host_of_rank: tuple[str, ...] = ()
    """Each rank's host, where the log lists all ranks."""
    device_of_rank: tuple[tuple[int, str], ...] = ()
    """Each rank's GPU, by its index and its PCI address."""
    routes: tuple[Hop, ...] = ()
    planned: PlannedTest | None = None
    """Its row in the table of a scan."""
    sharers: int = 1
    """How many tests of its round were traced over the busiest link of its routes."""
    servers: int | None = None
    """Where the file gives their number, and not their names."""
    device_name: str | None = None
    """As the driver names the GPU: `NVIDIA H100 80GB HBM3`."""
    is_rccl: bool = False
    title: str = ""
    """The text around a table, which may name the GPU."""
    nic_under_test: str | None = None
    """Set where perftest, and not NCCL, sent the data."""
    from_busbw: bool = False
    """Whether the times are size / busbw, and so still lack the collective's factor."""
    other_collective: Collective | None = None
    """One that could have printed the same table."""
    shows_settings: bool = False
    """Whether a forced algorithm would be visible: in INFO lines, a command or JSON."""
    gpus_per_thread: int | None = None
    threads_per_process: int | None = None
    cuda_graph: bool = False
    iterations: int | None = None
    average: Average | None = None
    nccl_version: str | None = None
    nccl_settings: dict[str, str] = field(default_factory=dict)
    """The `NCCL_*` variables that the file shows as set."""
    info_lines: tuple[InfoLine, ...] = ()
    fabric_options: dict[str, str] = field(default_factory=dict)
    """Fabric options that a CSV states in its comments, by their Python names."""
    wrong_results: bool = False
    """Whether nccl-tests' own check of the data failed."""
    failure: str | None = None
    """Why the run does not show what it was meant to: it was cut short, for one."""
    assumptions: tuple[str, ...] = ()
    """What was inferred rather than read, each with its evidence."""
    warnings: tuple[str, ...] = ()
    data_type: str | None = None
    reduction: str | None = None
    root: int | None = None
    """With the two fields above, what tells the ladders of `-d all`, `-o all` or `-r all` apart."""


def logged_choices(measurement: Measurement, ranks: int) -> dict[int, tuple[Algorithm, Protocol]]:
    """By size, from the lines that `NCCL_DEBUG_SUBSYS=TUNING` adds."""
    choices = {}
    for found in filter(None, (_TUNING.match(line.message) for line in measurement.info_lines)):
        name, size, algorithm, protocol, channels = found.groups()
        with suppress(ValueError, IndexError):  # Another rank's output may cut a line.
            collective = Collective(name) if name else measurement.collective
            if collective and collective is measurement.collective:
                # The form that lists channels counts one rank's share.
                shares = ranks if channels and collective.splits_buffer else 1
                choices[int(size) * shares] = (
                    list(Algorithm)[int(algorithm)]
                    if algorithm.isdigit()
                    else Algorithm(algorithm),
                    list(Protocol)[int(protocol)] if protocol.isdigit() else Protocol(protocol),
                )
    return choices

"""The Measurement that every reader of logs returns, and the hardware that it shows."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from simflow.errors import InputError
from simflow.names import Algorithm, Average, Collective, NicKind, Protocol

# All limits are far above real use.
MAX_FILE_MIB = 256
MAX_FILES_IN_FOLDER = 10_000
MAX_LINES = 5_000_000
MAX_ROWS = 100_000
MAX_RUNS = 10_000
MAX_JSON_VALUES = 10_000_000
MAX_GPUS = 1 << 20
MIN_TIME_US, MAX_TIME_US = 1e-3, 1e12
_PORT = re.compile(r"\[\d{1,3}\][^\s/]{1,200}/(IB|RoCE)\b")
_PLUGINS = {
    NicKind.EFA: re.compile(r"NET/OFI .{0,40}(?:provider is|provider_filter to) efa", re.I),
    NicKind.SLINGSHOT: re.compile(r"NET/OFI .{0,40}provider is cxi", re.I),
    NicKind.TCPX: re.compile(r"(?:NET/|Using network )(?:GPUDirectTCPX|FasTrak)", re.I),
}
# The EFA plugin names the instance type, which fixes the NICs' count and Gbps.
_PLATFORM = re.compile(r"NET/OFI Running on (\w+)")
_PLATFORM_NICS = {"p4d": (4, 100), "p4de": (4, 100), "p5": (32, 100), "p5e": (32, 100)}
_PLATFORM_NICS["p5en"] = (16, 200)
_TUNING = re.compile(
    r"(?:(\w{1,20}): )?(\d{1,18}) Bytes -> Algo (\w{1,20}) proto (\w{1,20})( channel)?", re.ASCII
)
_PCIE_CARD = re.compile(r"\b(?:PCIE|RTX|GTX|T4|L4|L20|L40S?|A10G?|A30|A40)\b", re.I)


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
    device_name: str | None = None
    """As the driver names the GPU: `NVIDIA H100 80GB HBM3`."""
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
    crashes: tuple[str, ...] = ()
    """On the first measurement of a file or folder: where a log says that nccl-tests failed."""
    assumptions: tuple[str, ...] = ()
    """What was inferred rather than read, each with its evidence."""
    warnings: tuple[str, ...] = ()
    data_type: str | None = None
    reduction: str | None = None
    root: int | None = None
    """With the two fields above, what tells the ladders of `-d all`, `-o all` or `-r all` apart."""


def is_pcie_card(device_name: str | None) -> bool:
    return bool(_PCIE_CARD.search(device_name or ""))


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


def nics_by_host(measurement: Measurement) -> dict[str, int]:
    """How many InfiniBand or RoCE NICs NCCL found on each host that says."""
    return {host: len(ports) for host, ports in _ports_by_host(measurement).items()}


def nic_kind_in(measurement: Measurement) -> NicKind | None:
    for kind, pattern in _PLUGINS.items():
        if any(pattern.search(line.message) for line in measurement.info_lines):
            return kind
    kinds = Counter(kind for ports in _ports_by_host(measurement).values() for kind in ports)
    return NicKind.parse(kinds.most_common(1)[0][0]) if kinds else None


def platform_nics(measurement: Measurement) -> tuple[int, int] | None:
    """The count and Gbps of a whole server's NICs, where the log names its instance type."""
    names = (_PLATFORM.match(line.message) for line in measurement.info_lines)
    return next((_PLATFORM_NICS.get(name[1].lower()) for name in names if name), None)


def _ports_by_host(measurement: Measurement) -> dict[str, list[str]]:
    ports: dict[str, list[str]] = {}
    for line in measurement.info_lines:
        if line.message.startswith("NET/IB : Using") and (found := _PORT.findall(line.message)):
            # Each rank prints the list, and another rank's output may cut it short.
            ports[line.host] = max(ports.get(line.host, []), found, key=len)
    return ports

"""What nccl-tests printed, before anything is inferred: its rows, ranks and options."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

from simflow.measure.logs.measurement import InfoLine

ELEMENT_BYTES = {
    name: size_bytes
    for size_bytes, names in {
        1: "char int8 uint8 f8e4m3 f8e5m2 fp8_e4m3 fp8_e5m2",
        2: "half float16 fp16 bfloat16 bf16",
        4: "int int32 uint32 float float32",
        8: "int64 uint64 double float64",
    }.items()
    for name in names.split()
}
_RELATIVE_SLACK = 1e-7
_LONGEST_COMMAND = 10_000
_OPTION_BY_FLAG = {
    flag: option
    for option, flags in {
        "threads": "-t --nthreads",
        "gpus_per_thread": "-g --ngpus",
        "warmup_iterations": "-w --warmup_iters",
        "iterations": "-n --iters",
        "aggregated": "-m --agg_iters",
        "graph": "-G --cudagraph",
        "blocking": "-z --blocking",
        "registration": "-R --local_register",
        "cpu_time": "-C --report_cputime",
        "average": "-a --average",
        "unaligned": "-u --unalign",
        "device_api": "-D --device_implementation",
        "cta_policy": "-x --cta_policy",
    }.items()
    for flag in flags.split()
}
_HEADER_FIELDS = {
    option: re.compile(rf"\b(?:{label}):?\s++(\d{{1,9}})\b")
    for option, label in {
        "threads": "nThreads?",
        "gpus_per_thread": "nGpus",
        "warmup_iterations": "warmup iters",
        "iterations": "(?<!warmup )(?<!agg )iters",
        "aggregated": "agg iters",
        "graph": "graph",
        "unaligned": "unalign",
        "blocking": "blocking",
        "registration": "local_register|register",
    }.items()
}
_WARNING_IF_ON = {
    "blocking": "The run is blocking (-z), so each time includes a wait for the GPU.",
    "registration": "Buffer registration is on (-R), which lets NCCL use faster paths.",
    "unaligned": "The buffers are unaligned on purpose, which slows copies.",
    "device_api": "The run uses nccl-tests' own kernels (-D), which are not modelled.",
    "cta_policy": "The run sets a CTA policy (-x), which changes the channels and is not modelled.",
    "cpu_time": "The times are CPU time (-C 1), not how long the collective took; run it again "
    "without -C.",
}
_WHOSE_TIME = {0: "rank 0's", 2: "the fastest rank's", 3: "the slowest rank's"}
_FLAG_WITH_VALUE = re.compile(r"(--\w++(?==)|-[A-Za-z])=?(\d++)")
_PROGRAM = re.compile(r"(?<!\w)[a-z_]{1,30}_perf\w{0,20}(?![\w.])")
_ASSIGNMENT = re.compile(
    r"""(?<![\w$])(NCCL_\w++)=("[^"]*+"|'[^']*+'|(?>(?:(?!,\w++=)[^\s;"'\\])*))"""
)
_LAUNCH = re.compile(r"(?:^|\s)(?:-x|-e|--env|--export|-genv)\b|\b(?:mpirun|mpiexec|srun|env)\s")
_LAUNCHER = re.compile(r"\b(mpirun|mpiexec|srun)\b")
_PROCESSES = re.compile(r"(?<!\S)(?:--?np?|--ntasks)[ =]?([1-9]\d{0,6})(?!\S)")
_PER_HOST = re.compile(
    r"(?:-ntasks-per-node|-npernode|-ppn|ppr)[ =:]([1-9]\d{0,3})(?::node|(?!\S))"
)
# To srun this is the number of hosts, and to mpirun the processes on each.
_CAPITAL_N = re.compile(r"(?<!\S)(?:-N|--nodes)[ =]?([1-9]\d{0,6})(?!\S)")
_HOST_LIST = re.compile(r"(?<!\S)(?:-H|--?hosts?)[ =]([\w.:,-]++)(?!\S)")
_LADDER = re.compile(r"maxBytes\s++(\d{1,19})\s++step:\s++(\d{1,19})\((factor|bytes)", re.I)
_EXPORT = re.compile(r"\b(?:export|declare -x)\s")
_ONLY_A_PREFIX = re.compile(r"(?:^|[:\]>)+$|])\s*+$")
_COMMENTED_OUT = re.compile(r"\s*+#\s*+(?:export\b|-x\b)")


class Interval(NamedTuple):
    low: float
    high: float

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high

    def overlaps(self, other: Self) -> bool:
        return self.low <= other.high and other.low <= self.high


class Rounded(NamedTuple):
    """A printed number, and how far the true one may lie from it."""

    value: float
    slack: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """NaN for text that is no finite number."""
        digits, _, exponent = text.lower().partition("e")
        try:
            value = float(text)
            last_place = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
        except (ValueError, OverflowError):
            return cls(math.nan, 0.0)
        if not math.isfinite(value):
            return cls(math.nan, 0.0)
        return cls(value, last_place / 2 + abs(value) * _RELATIVE_SLACK)

    @property
    def interval(self) -> Interval:
        return Interval(max(self.value - self.slack, 0.0), self.value + self.slack)

    def times(self, scale: float) -> "Rounded":
        return Rounded(round(self.value * scale, 9), self.slack * scale)


class MeasuredTime(NamedTuple):
    """The out-of-place or the in-place columns of a row."""

    time_us: Rounded
    algbw_gbs: Rounded
    busbw_gbs: Rounded
    check: float | None
    """The `#wrong` or `error` column; None for `N/A`."""

    def rate_gbs(self, size_bytes: int) -> Interval:
        """Where size / time lies. It has more digits than algbw on small rows."""
        shortest_us, longest_us = self.time_us.interval
        if not shortest_us > 0:
            return Interval(0.0, math.inf)
        return Interval(size_bytes / longest_us / 1e3, size_bytes / shortest_us / 1e3)

    def agrees_with(self, size_bytes: int) -> bool:
        """Whether algbw is size / time, as far as the rounding can tell."""
        return self.rate_gbs(size_bytes).overlaps(self.algbw_gbs.interval)


@dataclass(frozen=True)
class Row:
    line: int | None
    size_bytes: int
    count: int
    data_type: str
    reduction: str | None
    """`sum`, `none` and so on; None where the column is blank or absent."""
    root: int | None
    out_of_place: MeasuredTime | None
    in_place: MeasuredTime | None

    @property
    def timings(self) -> list[MeasuredTime]:
        return [timing for timing in (self.out_of_place, self.in_place) if timing is not None]

    @property
    def shares(self) -> int | None:
        """How many times `count` elements go into the size, if that is a whole number."""
        share_bytes = self.count * ELEMENT_BYTES.get(self.data_type, 0)
        if share_bytes <= 0 or self.size_bytes % share_bytes:
            return None
        return self.size_bytes // share_bytes


class Rank(NamedTuple):
    host: str
    group: int | None
    pid: int | None
    device_name: str
    device: tuple[int, str] | None = None
    """Its index, and its PCI address if that is given."""


class SizeRange(NamedTuple):
    """The sizes that a run was asked for."""

    most_bytes: int
    factor: int = 1
    step_bytes: int = 0

    def ends_at(self, size_bytes: int) -> bool:
        # Sizes are rounded down, so the next may seem to fit when it does not.
        return size_bytes * self.factor + self.step_bytes > self.most_bytes * (1 + 1e-9) or (
            size_bytes > 0.999 * self.most_bytes
        )


class Launcher(NamedTuple):
    """What an echoed mpirun or srun command says."""

    processes: int | None = None
    hosts: int | None = None


@dataclass
class Invocation:
    """One start of an nccl-tests program."""

    line: int | None = None
    program: str | None = None
    """As the program itself states it: `all_reduce_perf`."""
    echoed_program: str | None = None
    """From a command line above the run, which may belong to something else."""
    options: dict[str, int] = field(default_factory=dict)
    """By the names that `header_options` gives."""
    size_range: SizeRange | None = None
    has_ended: bool = False
    """Whether it got as far as its footer."""
    launch: Launcher = field(default_factory=Launcher)
    shows_settings: bool = False
    ranks: dict[int, Rank] = field(default_factory=dict)
    ranks_repeat: bool = False
    """Whether several processes each took themselves for rank 0."""
    ranks_elided: bool = False
    columns: tuple[str, ...] = ()
    rows: list[Row] = field(default_factory=list)
    nccl_version: str | None = None
    nccl_settings: dict[str, str] = field(default_factory=dict)
    info_lines: list[InfoLine] = field(default_factory=list)
    wrong_results: bool = False
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ranks_per_process(self) -> int:
        return max(self.options.get("threads", 1) * self.options.get("gpus_per_thread", 1), 1)

    def add_rank(self, number: int, rank: Rank) -> None:
        self.ranks_repeat |= self.ranks.setdefault(number, rank) != rank


def version_name(code: int) -> str:
    """22902 is 2.29.2. Up to 2.8 the code had four digits."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def header_options(line: str) -> dict[str, int]:
    """The options in the line that starts with `nThread`."""
    matches = {option: pattern.search(line) for option, pattern in _HEADER_FIELDS.items()}
    return {option: int(match[1]) for option, match in matches.items() if match}


def size_range_in(line: str) -> SizeRange | None:
    """From that same line."""
    if not (found := _LADDER.search(line)):
        return None
    most_bytes, step = int(found[1]), int(found[2])
    return SizeRange(most_bytes, step) if found[3] == "factor" else SizeRange(most_bytes, 1, step)


def launch_in(command: str) -> Launcher:
    """`command` runs from the launcher's name up to the program's."""
    processes, per_host, capital_n = (
        int(found[1]) if (found := pattern.search(command)) else None
        for pattern in (_PROCESSES, _PER_HOST, _CAPITAL_N)
    )
    hosts = capital_n if command.startswith("srun") else None
    per_host = per_host or (None if hosts else capital_n)
    if listed := _HOST_LIST.search(command):
        hosts = len({host.partition(":")[0] for host in listed[1].split(",")})
    if processes and per_host:
        hosts = -(-processes // per_host)
    return Launcher(processes or (hosts and per_host and hosts * per_host), hosts)


def flag_options(arguments: Sequence[str]) -> dict[str, int]:
    """The options among the arguments of an nccl-tests program."""
    words: list[str] = []
    for argument in arguments:
        joined = _FLAG_WITH_VALUE.fullmatch(argument)
        words += joined.groups() if joined else [argument]
    return {
        _OPTION_BY_FLAG[flag]: int(value)
        for flag, value in pairwise(words)
        if flag in _OPTION_BY_FLAG and value.isdecimal() and len(value) < 10
    }


def option_warnings(options: Mapping[str, int]) -> list[str]:
    """The options that change the times and have no field in a Measurement."""
    warnings = [warning for option, warning in _WARNING_IF_ON.items() if options.get(option)]
    if options.get("aggregated", 1) > 1:
        warnings.append(
            f"Each iteration aggregates {options['aggregated']} operations (agg iters, -m), "
            "which hides part of the latency of each."
        )
    if whose := _WHOSE_TIME.get(options.get("average", 1)):
        warnings.append(
            f"Each time is {whose} (-a), not the mean over ranks. So is the simulated one."
        )
    if options.get("warmup_iterations") == 0:
        warnings.append("The run has no warm-up (-w 0), so its times may include set-up.")
    return warnings


@dataclass
class ShellEcho:
    """What the shell lines of a log say about the runs below them."""

    exported: dict[str, str] = field(default_factory=dict)
    for_next_run: dict[str, str] = field(default_factory=dict)
    program: str | None = None
    options: dict[str, int] = field(default_factory=dict)
    launch: Launcher = field(default_factory=Launcher)
    command: str = ""
    """A launcher's lines so far, while they end in a backslash."""

    def read(self, line: str) -> None:
        if _COMMENTED_OUT.match(line):
            return
        program = _PROGRAM.search(line) if "_perf" in line else None
        if (launcher := _LAUNCHER.search(line)) or self.command:
            own = line[launcher.start() if launcher else 0 : program.start() if program else None]
            command = ("" if launcher else self.command) + own.replace("\\", " ")
            goes_on = not program and line.rstrip().endswith("\\")
            self.command = command[:_LONGEST_COMMAND] if goes_on else ""
            self.launch = launch_in(command) if program else self.launch
        if program:
            self.program = program[0]
            self.options = flag_options(line[program.end() :].split())
        if "NCCL_" in line:
            self._read_variables(line, is_command=bool(program or _LAUNCH.search(line)))

    def _read_variables(self, line: str, is_command: bool) -> None:
        for name in line.partition("unset ")[2].partition(";")[0].split():
            self.exported.pop(name, None)
        matches = list(_ASSIGNMENT.finditer(line))
        if not matches:
            return
        values = {match[1]: match[2].strip("\"'") for match in matches if "$" not in match[2]}
        # Prose such as "run with NCCL_DEBUG=INFO for details" sets nothing.
        stands_alone = _ONLY_A_PREFIX.search(line, 0, matches[0].start()) and (
            line[matches[-1].end() :].strip() in ("", "\\", ";")
        )
        if _EXPORT.search(line) and not _LAUNCH.search(line):
            self.exported |= values
        elif is_command or (stands_alone and line.rstrip().endswith("\\")):
            self.for_next_run |= values
        elif stands_alone:
            self.exported |= values

    def hand_to(self, run: Invocation) -> None:
        """Give the run what was echoed for it. What the run itself prints counts for more."""
        run.nccl_settings = self.exported | self.for_next_run | run.nccl_settings
        run.options = self.options | run.options
        run.echoed_program = self.program or run.echoed_program
        run.launch = self.launch if any(self.launch) else run.launch
        run.shows_settings |= any(self.launch)
        self.for_next_run, self.program, self.options, self.launch = {}, None, {}, Launcher()

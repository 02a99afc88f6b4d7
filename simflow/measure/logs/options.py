"""The options of nccl-tests and the NCCL_* variables, from headers and echoed commands."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from simflow.measure.logs.invocation import Invocation

_OPTION_BY_FLAG = {
    flag: option
    for option, flags in {
        "threads": "-t --nthreads",
        "gpus_per_thread": "-g --ngpus",
        "warmup_iterations": "-w --warmup_iters",
        "aggregated": "-m --agg_iters",
        "graph": "-G --cudagraph",
        "blocking": "-z --blocking",
        "registration": "-R --local_register",
        "cpu_time": "-C --report_cputime",
        "average": "-a --average",
    }.items()
    for flag in flags.split()
}
_HEADER_FIELDS = {
    option: re.compile(rf"\b(?:{label}):?\s++(\d{{1,9}})\b")
    for option, label in {
        "threads": "nThreads?",
        "gpus_per_thread": "nGpus",
        "warmup_iterations": "warmup iters",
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
    "cpu_time": "The times are CPU time (-C 1), not how long the collective took; run it again "
    "without -C.",
}
_WHOSE_TIME = {0: "rank 0's", 2: "the fastest rank's", 3: "the slowest rank's"}
_FLAG_WITH_VALUE = re.compile(r"(--\w++(?==)|-[A-Za-z])=?(\d++)")
_PROGRAM = re.compile(r"(?<!\w)[a-z_]{1,30}_perf\w{0,20}(?![\w.])")
_ASSIGNMENT = re.compile(
    r"""(?<![\w$])(NCCL_\w++)=("[^"]*+"|'[^']*+'|(?:(?!,\w++=)[^\s;"'\\])*+)"""
)
_LAUNCH = re.compile(r"(?:^|\s)(?:-x|-e|--env|--export|-genv)\b|\b(?:mpirun|mpiexec|srun|env)\s")
_EXPORT = re.compile(r"\b(?:export|declare -x)\s")
_ONLY_A_PREFIX = re.compile(r"(?:^|[:\]>)+$|])\s*+$")
_COMMENTED_OUT = re.compile(r"\s*+#\s*+(?:export\b|-x\b)")


def header_options(line: str) -> dict[str, int]:
    """The options in the line that starts with `nThread`."""
    matches = {option: pattern.search(line) for option, pattern in _HEADER_FIELDS.items()}
    return {option: int(match[1]) for option, match in matches.items() if match}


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
        warnings.append(f"Each time is {whose} (-a), not the mean over ranks.")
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

    def read(self, line: str) -> None:
        if _COMMENTED_OUT.match(line):
            return
        program = _PROGRAM.search(line) if "_perf" in line else None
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
        self.for_next_run, self.program, self.options = {}, None, {}

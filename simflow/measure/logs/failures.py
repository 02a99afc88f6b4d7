"""Signs that a run did not test what it was meant to: it died, hung, or each process ran alone."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from simflow.errors import quoted
from simflow.measure.logs.invocation import Invocation, Row
from simflow.units import format_size

_ABRUPT_END = re.compile(
    r"Test (?:(?:NCCL |CUDA )?failure|timeout)|Segmentation fault"
    r"|CANCELLED AT \S{1,40}(?: DUE TO [A-Z ]{1,40}[A-Z])?|job killed: \w{1,20}"
    r"|exited on signal \d{1,3}|exited with non-zero status|Exited with exit code \d{1,3}"
)
_WITHOUT_MPI = (
    "Each process ran alone, so no network was tested: nccl-tests was built without MPI "
    "(make MPI=1)."
)


def abrupt_end(text: str) -> list[str]:
    """A sentence if nccl-tests, its launcher or the scheduler says that the run died."""
    if not (found := _ABRUPT_END.search(text)):
        return []
    line = text.count("\n", 0, found.start()) + 1
    cause = re.sub(r" AT \S+", "", found[0])
    return [f"At line {line} the run ended with {quoted(cause)}."]


def started_nccl(text: str) -> bool:
    return "NCCL INFO" in text or "NCCL WARN" in text


def failure_of(run: Invocation, ranks: int | None) -> str | None:
    """For a run that has rows. One with all its sizes is whole, even without its footer."""
    is_one_process = len(run.ranks) == run.ranks_per_process and not run.ranks_elided
    if run.ranks_repeat or (
        is_one_process and ranks == len(run.ranks) and (run.launch.processes or 1) > 1
    ):
        return _WITHOUT_MPI
    if ranks == 1:
        return (
            "The run has one rank, so nothing crossed a link; if it was launched on more, "
            "nccl-tests was built without MPI (make MPI=1)."
        )
    last_bytes = max(row.size_bytes for row in run.rows)
    if not run.has_ended and run.size_range and not run.size_range.ends_at(last_bytes):
        return (
            f"The table stops at {format_size(last_bytes)} of the "
            f"{format_size(run.size_range.most_bytes)} asked for, so the run hung or was cut short."
        )
    return None


def untangled(runs: Sequence[Invocation]) -> list[Invocation]:
    """Without MPI, every process prints its own heading and then its own copy of each row."""
    result: list[Invocation] = []
    for run in runs:
        if result and result[-1].ranks_repeat and not (run.options or run.ranks or run.columns):
            result[-1].rows += run.rows  # One process's footer came before another's last rows.
            continue
        copies = [run]
        while run.rows and result and _only_heads(result[-1], run):
            copies.insert(0, result.pop())
        hosts = list(dict.fromkeys(rank.host for each in copies for rank in each.ranks.values()))
        if len(copies) > 1 and _repeats_rows(run.rows):
            # The rows do not say whose they are.
            ranks = {n: rank._replace(host=" or ".join(hosts)) for n, rank in run.ranks.items()}
            note = (
                f"The log mixes the output of {len(copies)} separate runs; the best times are used."
            )
            first = copies[0]
            copies = [
                replace(run, line=first.line, ranks=ranks, ranks_repeat=True, launch=first.launch)
            ]
            copies[0].warnings.append(note)
        result += copies
    return result


def _only_heads(earlier: Invocation, run: Invocation) -> bool:
    return not (earlier.rows or earlier.has_ended) and earlier.size_range == run.size_range


def _repeats_rows(rows: Sequence[Row]) -> bool:
    """A run that hung and was started again prints each row once."""
    kinds = Counter((row.size_bytes, row.data_type, row.reduction, row.root) for row in rows)
    return len(kinds) < len(rows)

"""Tells the collective of a table from its columns and the ratios between them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from simflow.measure.logs.invocation import Interval, Invocation, Row
from simflow.names import Collective

_ANY_FACTOR = Interval(0.0, math.inf)
_NOT_SIMULATED = ("scatter", "gather", "hypercube", "alltoallv", "scatter or gather")
# Longer names come first, because `reduce` and `gather` are parts of others.
_NAME = re.compile(
    r"all[-_ ]?reduce|all[-_ ]?gather|reduce[-_ ]?scatter|all[-_ ]?to[-_ ]?all(?:v(?![a-z]))?"
    r"|send[-_ ]?recv|broadcast|hypercube|reduce|scatter|gather"
    r"|(?<![a-z])(?:ar|ag|rs|a2a|all2all|sr|bcast)(?![a-z])"
)
_ABBREVIATIONS = {
    "ar": "allreduce",
    "ag": "allgather",
    "rs": "reducescatter",
    "a2a": "alltoall",
    "all2all": "alltoall",
    "sr": "sendrecv",
    "bcast": "broadcast",
}


@dataclass(frozen=True)
class Evidence:
    """What the rows of one ladder of sizes show of the program that printed them."""

    reduction: str | None
    root: int | None
    shares: int | None
    """size / (count x element size)."""
    factor: Interval
    """Where busbw / algbw lies."""
    checks_in_place: bool | None
    """None where the run checks nothing or has no in-place columns."""

    @property
    def reduces(self) -> bool:
        return self.reduction not in (None, "none")

    @property
    def splits_buffer(self) -> bool:
        return (self.shares or 1) > 1 or 0 < self.factor.low <= self.factor.high < 1

    @property
    def factor_text(self) -> str:
        low, high = self.factor
        if high - low > 0.02:
            return f"busbw / algbw between {low:.2f} and {min(high, 2):.2f}"
        return f"busbw / algbw = {(low + high) / 2:.4g}"


class Identity(NamedTuple):
    collective: Collective | None
    """What to compare the run with."""
    printed_by: Collective | None
    """Whose conventions the columns follow. It differs where --collective contradicts the file."""
    not_simulated: str | None = None
    assumption: str | None = None
    warning: str | None = None
    other: Collective | None = None
    """One that fits as well, where nothing decides."""


def gather_evidence(rows: Sequence[Row]) -> Evidence:
    shares = Counter(row.shares for row in rows if row.shares).most_common(1)
    last = rows[-1]
    checks_in_place = None
    if last.out_of_place and last.in_place and last.out_of_place.check is not None:
        # Old releases checked an all-to-all in place too, where its result is garbage.
        is_garbage = last.root is None and last.out_of_place.check < 0.5 <= (
            last.in_place.check or 0
        )
        checks_in_place = last.in_place.check is not None and not is_garbage
    factor = _most_agreed([factor for row in rows for factor in _factors(row)])
    return Evidence(
        last.reduction, last.root, shares[0][0] if shares else None, factor, checks_in_place
    )


def _factors(row: Row) -> Iterator[Interval]:
    for timing in row.timings:
        algbw, busbw = timing.algbw_gbs.interval, timing.busbw_gbs.interval
        if (rate := timing.rate_gbs(row.size_bytes)).overlaps(algbw):
            algbw = Interval(max(algbw.low, rate.low), min(algbw.high, rate.high))
        if algbw.low > 0 and busbw.high > 0 and algbw.low <= algbw.high:
            yield Interval(busbw.low / algbw.high, busbw.high / algbw.low)


def _most_agreed(intervals: Sequence[Interval]) -> Interval:
    """The stretch that the most intervals cover, so that one damaged row cannot move it."""
    edges = sorted([(i.low, False) for i in intervals] + [(i.high, True) for i in intervals])
    best, deepest, depth = _ANY_FACTOR, 0, 0
    for index, (position, is_end) in enumerate(edges):
        depth += -1 if is_end else 1
        if depth > deepest:
            best, deepest = Interval(position, edges[index + 1][0]), depth
    return best


def name_in(text: str | None, abbreviated: bool = True) -> str | None:
    """The one collective that a program's or file's name mentions, simulated or not."""
    found = {re.sub("[-_ ]", "", name) for name in _NAME.findall((text or "").lower())}
    names = {_ABBREVIATIONS.get(name, name) for name in found if abbreviated or len(name) > 2}
    return names.pop() if len(names) == 1 else None


def is_simulated(name: str | None) -> bool:
    return name not in _NOT_SIMULATED


def identify(
    run: Invocation, evidence: Evidence, path: str, override: Collective | None
) -> Identity:
    stated = name_in(run.program)
    names, clue = ([stated], "") if stated else _candidates(run, evidence)
    if override is not None:
        if not names or override in names:
            return Identity(override, override)
        printed_by = Collective(names[0]) if is_simulated(names[0]) else None
        source = "the log names" if stated else "the table looks like"
        warning = f"--collective {override} is used, but {source} {' or '.join(names)}."
        return Identity(override, printed_by, warning=warning)
    if not names:
        warning = "Neither the log nor its table tells the collective; give --collective."
        return Identity(None, None, warning=warning)
    name, assumption, other = (stated, None, None) if stated else _choose(names, clue, run, path)
    if not is_simulated(name):
        return Identity(None, None, not_simulated=name)
    return Identity(Collective(name), Collective(name), assumption=assumption, other=other)


def _choose(
    names: list[str], clue: str, run: Invocation, path: str
) -> tuple[str, str, Collective | None]:
    opening = "The log does not name its collective"
    if len(names) == 1:
        return names[0], f"{opening}; {clue} identifies {names[0]}.", None
    opening += f", and {clue} fits both {' and '.join(names)}"
    hints = {"the echoed command": run.echoed_program, "the file name": PurePath(path).name}
    for source, text in hints.items():
        if (name := name_in(text)) and name in names:
            return name, f"{opening}; {source} suggests {name} (--collective overrides).", None
    return (
        names[0],
        f"{opening}; the figures are for {names[0]} (--collective).",
        Collective(names[1]),
    )


def _candidates(run: Invocation, evidence: Evidence) -> tuple[list[str], str]:
    """The collectives that could have printed the table, likeliest first, and the clue."""
    if evidence.root is not None and evidence.root >= 0:
        if evidence.splits_buffer:
            return ["scatter or gather"], "a root with a count of one rank's share"
        if evidence.reduces:
            return ["reduce"], "a root with a reduction"
        return ["broadcast"], "a root with no reduction"
    if evidence.splits_buffer:
        return _splitting_candidates(run, evidence)
    if evidence.reduces:
        return _reducing_candidates(run, evidence)
    if evidence.factor.holds(1) and not evidence.factor.holds(0.5):
        return ["sendrecv"], f"{evidence.factor_text} with no root and no reduction"
    return [], ""


def _splitting_candidates(run: Invocation, evidence: Evidence) -> tuple[list[str], str]:
    share = "a count of one rank's share"
    if evidence.reduces:
        return ["reducescatter"], f"{share} with a reduction"
    shares = evidence.shares or 1
    if evidence.factor.holds(1) and evidence.factor.low > (shares - 1) / shares > 0:
        return ["hypercube"], f"{share} with busbw equal to algbw"
    if evidence.checks_in_place is False:
        return ["alltoall"], f"{share} with no reduction and no in-place check"
    if run.columns and evidence.reduction is None:
        # Before 2022 each program printed its own columns.
        if "redop" in run.columns and evidence.root is None:
            return ["alltoall"], f"{share} under a blank redop column"
        if "redop" not in run.columns:
            return ["allgather"], f"{share} with no redop column"
    if evidence.checks_in_place:
        return ["allgather"], f"{share} with no reduction and an in-place check"
    return ["allgather", "alltoall"], f"{share} with no reduction and no checks"


def _reducing_candidates(run: Invocation, evidence: Evidence) -> tuple[list[str], str]:
    groups = Counter(rank.group for rank in run.ranks.values())
    ranks = next(iter(groups.values()), 0)
    fits_listed = ranks > 0 and evidence.factor.holds(Collective.ALLREDUCE.bus_factor(ranks))
    if not evidence.factor.holds(1):
        on_ranks = f" on {ranks} ranks" if fits_listed and ranks > 1 else " with a reduction"
        return ["allreduce"], evidence.factor_text + on_ranks
    if evidence.checks_in_place is False:
        return ["sendrecv"], "a reduction with no root and no in-place check"
    if evidence.checks_in_place:
        return ["allreduce"], "a reduction with no root and an in-place check"
    if ranks and not fits_listed:
        return ["sendrecv"], f"{evidence.factor_text} on {ranks} ranks"
    return ["allreduce", "sendrecv"], "a reduction with no root and no in-place check to go by"

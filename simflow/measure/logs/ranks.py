"""Tells how many ranks ran, and in which groups, from the rank lines and from the table."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from simflow.measure.logs.identify import Evidence
from simflow.measure.logs.invocation import Invocation
from simflow.measure.logs.measurement import MAX_GPUS
from simflow.names import Collective
from simflow.units import counted

_ANY_COUNT = range(1, MAX_GPUS + 1)
# A range of counts wider than this, top over bottom, gives no estimate worth simulating.
_WIDEST_ESTIMATE = 1.5
_SPLIT = re.compile(r"(and|or|mod|div|[&|%/])\s*+(0x[0-9a-f]{1,8}|0b[01]{1,32}|\d{1,9})")
_HEXADECIMAL = re.compile(r"(?:0x)?([0-9a-f]{1,8})")
_OPERATOR_NAMES = {"&": "and", "|": "or", "%": "mod", "/": "div"}
_COMMUNICATOR_SIZE = re.compile(r"\bn[rR]anks (\d{1,6})\b")


@dataclass
class InferredRanks:
    gpus: int | None = None
    group_of_rank: tuple[int, ...] = ()
    host_of_rank: tuple[str, ...] = ()
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Split:
    """An NCCL_TESTS_SPLIT or NCCL_TESTS_SPLIT_MASK setting."""

    setting: str
    colour: Callable[[int], int]
    groups: int | None
    """None where the number of groups grows with the number of processes."""


def infer_ranks(
    run: Invocation, evidence: Evidence, printed_by: Collective | None
) -> InferredRanks:
    counts, clue = _counts_from_table(evidence, printed_by)
    listed = len(run.ranks)
    if listed and max(run.ranks) + 1 == listed and not run.ranks_elided:
        inferred = _from_rank_lines(run, counts, clue)
    else:
        inferred = _without_rank_lines(run, counts, clue)
    if inferred.gpus == 1:
        inferred.warnings.append(
            "The run has one rank, so nothing crossed a link; if it was launched on more, "
            "nccl-tests was built without MPI (make MPI=1)."
        )
    elif run.ranks_repeat:
        inferred.warnings.append(
            "Several processes list the same rank, so each ran alone: nccl-tests was probably "
            "built without MPI (make MPI=1)."
        )
    return inferred


def _counts_from_table(evidence: Evidence, collective: Collective | None) -> tuple[range, str]:
    """The sizes of communicator that fit the table, and the clue."""
    splits = collective.splits_buffer if collective else evidence.splits_buffer
    if splits and evidence.shares and 1 < evidence.shares <= MAX_GPUS:
        clue = f"size / (count x element size) = {evidence.shares}"
        return range(evidence.shares, evidence.shares + 1), clue
    if not splits and collective is not Collective.ALLREDUCE:
        return _ANY_COUNT, ""
    # The factor is limit x (n - 1) / n.
    limit = 1 if splits else 2
    low, high = (
        min(limit / (limit - factor), MAX_GPUS) if factor < limit else MAX_GPUS
        for factor in evidence.factor
    )
    counts = range(math.ceil(low - 1e-9), math.floor(high + 1e-9) + 1)
    return (counts, evidence.factor_text) if counts and low < MAX_GPUS else (_ANY_COUNT, "")


def _from_rank_lines(run: Invocation, counts: range, clue: str) -> InferredRanks:
    ranks = [run.ranks[number] for number in range(len(run.ranks))]
    inferred = InferredRanks(len(ranks), host_of_rank=tuple(rank.host for rank in ranks))
    colours = [rank.group or 0 for rank in ranks]
    if ranks[0].group is None and (split := _split_setting(run.nccl_settings)):
        by_setting = _colours(split, run, len(ranks))
        if by_setting.count(by_setting[0]) in counts:
            colours = by_setting
            inferred.assumptions.append(f"The groups are worked out from {split.setting}.")
    group_size = colours.count(colours[0])
    if group_size in counts:
        _set_groups(inferred, colours)
        return inferred
    conflict = f"The rank lines show {counted(group_size, 'rank')} in the communicator, but {clue}"
    estimate = _estimate(counts)
    if estimate is None:
        _set_groups(inferred, colours)
        inferred.warnings.append(f"{conflict} does not fit that; the rank lines are trusted.")
        return inferred
    warning = (
        f"{conflict} means {'about ' if len(counts) > 1 else ''}{estimate}; the table is trusted, "
        "because rank lines are often shortened or pasted from another run."
    )
    return InferredRanks(estimate, warnings=[warning])


def _without_rank_lines(run: Invocation, counts: range, clue: str) -> InferredRanks:
    opening = f"The log lists {'only some' if run.ranks else 'none'} of its ranks"
    last_listed = max(run.ranks, default=-1) + 1
    reported = _reported_count(run)
    size: int | None
    if len(counts) == 1:
        size, reason = counts[0], f"{clue} gives {counted(counts[0], 'rank')}"
    elif reported in counts:
        size, reason = reported, f"NCCL INFO lines report {counted(reported, 'rank')}"
    elif last_listed > len(run.ranks) and last_listed in counts:
        size, reason = last_listed, f"the last one listed makes it {last_listed} ranks"
    elif size := _estimate(counts):
        reason = f"{clue} tells the count only roughly, {counts[0]} to {counts[-1]}: {size} is used"
    else:
        at_least = f" (at least {counts[0]})" if counts[0] > 2 else ""
        return InferredRanks(
            warnings=[f"{opening}, and the table does not tell how many{at_least}."]
        )
    inferred = InferredRanks(size, assumptions=[f"{opening}; {reason}."])
    _add_unlisted_groups(inferred, size, run)
    return inferred


def _add_unlisted_groups(inferred: InferredRanks, group_size: int, run: Invocation) -> None:
    """The table tells one group's size; a split setting may tell how many groups ran."""
    split = _split_setting(run.nccl_settings)
    if split and split.groups == 1:
        return
    if split and split.groups and group_size * split.groups <= MAX_GPUS:
        colours = _colours(split, run, group_size * split.groups)
        if set(Counter(colours).values()) == {group_size}:
            inferred.gpus = len(colours)
            _set_groups(inferred, colours)
            inferred.assumptions.append(
                f"{split.setting} makes {split.groups} such groups, {len(colours)} ranks in all."
            )
            return
    if split or len({rank.group for rank in run.ranks.values()}) > 1:
        inferred.warnings.append(
            "The run is split into groups that the log does not list in full; it is read as one "
            f"group of {counted(group_size, 'rank')}."
        )


def _set_groups(inferred: InferredRanks, colours: Sequence[int]) -> None:
    sizes = Counter(colours)
    if len(sizes) > 1:
        number = {colour: index for index, colour in enumerate(sizes)}
        inferred.group_of_rank = tuple(number[colour] for colour in colours)
    if len(set(sizes.values())) > 1:
        inferred.warnings.append("The groups differ in size; the table is for rank 0's group.")


def _estimate(counts: range) -> int | None:
    """The roundest count in a narrow range: clusters are mostly used in powers of two."""
    if counts[-1] > counts[0] * _WIDEST_ESTIMATE or counts[-1] == MAX_GPUS:
        return None
    multiple = 1 << counts[-1].bit_length()
    while counts[-1] // multiple * multiple < counts[0]:
        multiple //= 2
    return counts[-1] // multiple * multiple


def _reported_count(run: Invocation) -> int:
    """The first communicator size in the debug lines; 0 if there is none."""
    matches = (_COMMUNICATOR_SIZE.search(line.message) for line in run.info_lines)
    return next((int(match[1]) for match in matches if match), 0)


def _colours(split: _Split, run: Invocation, ranks: int) -> list[int]:
    per_process = max(run.options.get("threads", 1) * run.options.get("gpus_per_thread", 1), 1)
    return [split.colour(rank // per_process) for rank in range(ranks)]


def _split_setting(settings: Mapping[str, str]) -> _Split | None:
    mask_text, rule_text = (settings.get(f"NCCL_TESTS_SPLIT{end}", "") for end in ("_MASK", ""))
    if mask := _HEXADECIMAL.fullmatch(mask_text.strip().lower()):
        setting, operator, value = f"NCCL_TESTS_SPLIT_MASK={mask_text}", "and", int(mask[1], 16)
    elif rule := _SPLIT.fullmatch(rule_text.strip().lower()):
        setting, operator = f"NCCL_TESTS_SPLIT={rule_text}", _OPERATOR_NAMES.get(rule[1], rule[1])
        value = int(rule[2], 10 if rule[2].isdecimal() else 0)
    else:
        return None
    if operator == "and":
        return _Split(setting, lambda process: process & value, 1 << value.bit_count())
    if operator == "or":
        return _Split(setting, lambda process: process | value, None)
    if value == 0:
        return None
    if operator == "mod":
        return _Split(setting, lambda process: process % value, value)
    return _Split(setting, lambda process: process // value, None)

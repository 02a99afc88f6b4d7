"""Turns what nccl-tests printed into Measurements, with the ranks and groups that ran."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from simflow.errors import InputError
from simflow.measure.logs.failures import failure_of
from simflow.measure.logs.identify import Evidence, gather_evidence, identify
from simflow.measure.logs.invocation import Invocation, MeasuredTime, Row, option_warnings
from simflow.measure.logs.measurement import (
    MAX_GPUS,
    InfoLine,
    MeasuredSize,
    Measurement,
    is_valid_time,
)
from simflow.measure.logs.size_ladders import best_times, find_ladders
from simflow.names import Average, Collective
from simflow.units import counted, format_size

_ANY_COUNT = range(1, MAX_GPUS + 1)
# A range of counts wider than this, top over bottom, gives no estimate worth simulating.
_WIDEST_ESTIMATE = 1.5
_SPLIT = re.compile(r"(and|or|mod|div|[&|%/])\s*+(0x[0-9a-f]{1,8}|0b[01]{1,32}|\d{1,9})")
_HEXADECIMAL = re.compile(r"(?:0x)?([0-9a-f]{1,8})")
_OPERATOR_NAMES = {"&": "and", "|": "or", "%": "mod", "/": "div"}
_COMMUNICATOR_SIZE = re.compile(r"\bn[rR]anks (\d{1,6})\b")
_MOST_NAMED = 20
NOT_SIMULATED = "simflow does not simulate"
_MOST_SIZES_NAMED = 5
# Forks and old releases round in ways of their own, so only a clear gap is worth a warning.
_ALGBW_TOLERANCE = 1.05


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
    launched = (run.launch.processes or 0) * run.ranks_per_process
    size: int | None
    if len(counts) == 1:
        size, reason = counts[0], f"{clue} gives {counted(counts[0], 'rank')}"
    elif reported in counts:
        size, reason = reported, f"NCCL INFO lines report {counted(reported, 'rank')}"
    elif launched in counts:
        size, reason = launched, f"the echoed command starts {counted(launched, 'rank')}"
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
    return [split.colour(rank // run.ranks_per_process) for rank in range(ranks)]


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


def assemble(
    runs: Sequence[Invocation], path: str, override: Collective | None
) -> list[Measurement]:
    """A Measurement for each ladder that simflow can compare; InputError if there is none."""
    skipped = [warning for run in runs if not run.rows for warning in run.warnings]
    measurements = []
    # The ladders of one invocation share its debug lines, which may be millions.
    info_lines = {id(run.info_lines): tuple(run.info_lines) for run in runs}
    for ladder in find_ladders(runs):
        shared = info_lines.get(id(ladder.info_lines)) or tuple(ladder.info_lines)
        outcome = _measurement(ladder, shared, path, override)
        if isinstance(outcome, str):
            skipped.append(outcome)
        else:
            measurements.append(outcome)
    if not measurements:
        raise nothing_to_compare(skipped, runs[0].line)
    return with_warnings(measurements, skipped)


def nothing_to_compare(reasons: Sequence[str], line: int | None) -> InputError:
    reason = reasons[0][0].lower() + reasons[0][1:-1] if reasons else "it has no size above 0"
    fix = f"Give a run with timed rows, of one of {', '.join(Collective)}"
    return InputError(f"there is nothing to compare: {reason}", fix, line=line)


def with_warnings(measurements: list[Measurement], warnings: Iterable[str]) -> list[Measurement]:
    """Put warnings about what was skipped on the first measurement."""
    distinct = list(dict.fromkeys(warnings))
    if len(distinct) > _MOST_NAMED:
        distinct[_MOST_NAMED:] = [f"Skipped besides these: {len(distinct) - _MOST_NAMED:,}."]
    first = replace(measurements[0], warnings=(*measurements[0].warnings, *distinct))
    return [first, *measurements[1:]]


def _measurement(
    run: Invocation, info_lines: tuple[InfoLine, ...], path: str, override: Collective | None
) -> Measurement | str:
    """The ladder's Measurement, or the reason why it has none."""
    name = "The run" if run.line is None else f"The run at line {run.line}"
    evidence = gather_evidence(run.rows)
    identity = identify(run, evidence, path, override)
    if identity.not_simulated:
        return f"{name} is skipped: {NOT_SIMULATED} {identity.not_simulated}."
    timed = [size for size in map(_measured_size, run.rows) if size is not None]
    if not timed:
        return f"{name} is skipped: none of its times is a positive, finite number."
    sizes = best_times(timed)
    ranks = infer_ranks(run, evidence, identity.printed_by)
    devices = Counter(rank.device_name for rank in run.ranks.values() if rank.device_name)
    places = tuple(rank.device for _, rank in sorted(run.ranks.items()) if rank.device)
    assumptions = [*run.assumptions, identity.assumption, *ranks.assumptions]
    if len(sizes) < len(timed):
        assumptions.append("Sizes repeat, as with -N cycles; the best time of each is kept.")
    warnings = [*run.warnings, identity.warning, *ranks.warnings, *_table_warnings(run)]
    if len(devices) > 1:
        warnings.append(f"The ranks have {len(devices)} kinds of GPU; the commonest is used.")
    return Measurement(
        path=path,
        line=run.line,
        sizes=sizes,
        collective=identity.collective,
        gpus=ranks.gpus,
        groups=max(ranks.group_of_rank, default=0) + 1,
        group_of_rank=ranks.group_of_rank,
        host_of_rank=ranks.host_of_rank,
        device_of_rank=places if len(places) == len(ranks.host_of_rank) else (),
        servers=run.launch.hosts,
        other_collective=identity.other,
        shows_settings=run.shows_settings or bool(info_lines or run.nccl_settings),
        failure=failure_of(run, ranks.gpus),
        device_name=devices.most_common(1)[0][0] if devices else None,
        gpus_per_thread=_positive(run.options.get("gpus_per_thread")),
        threads_per_process=_positive(run.options.get("threads")),
        cuda_graph=bool(run.options.get("graph")),
        iterations=_positive(run.options.get("iterations")),
        average=dict(enumerate(Average)).get(run.options.get("average", -1)),
        nccl_version=run.nccl_version,
        nccl_settings=dict(run.nccl_settings),
        info_lines=info_lines,
        wrong_results=run.wrong_results,
        assumptions=tuple(filter(None, assumptions)),
        warnings=tuple(filter(None, warnings)),
        data_type=run.rows[0].data_type or None,
        reduction=evidence.reduction if evidence.reduces else None,
        root=None if evidence.root == -1 else evidence.root,
    )


def _positive(count: int | None) -> int | None:
    return count if count and count > 0 else None


def _time_us(timing: MeasuredTime | None) -> float | None:
    return timing.time_us.value if timing and is_valid_time(timing.time_us.value) else None


def _measured_size(row: Row) -> MeasuredSize | None:
    times_us = _time_us(row.out_of_place), _time_us(row.in_place)
    return MeasuredSize(row.size_bytes, *times_us) if any(times_us) else None


def _table_warnings(run: Invocation) -> list[str]:
    warnings = option_warnings(run.options)
    if run.wrong_results:
        warnings.append("nccl-tests found wrong results, so the times may mean nothing.")
    if untimed := [row for row in run.rows if not all(map(_time_us, row.timings))]:
        warnings.append(
            f"A time at {_sizes_text(untimed)} is not a positive, finite number and is left out."
        )
    odd = [row for row in run.rows if _contradicts_algbw(row)]
    if odd and not run.options.get("cpu_time"):
        warnings.append(f"At {_sizes_text(odd)}, algbw is not size / time; the time is used.")
    return warnings


def _contradicts_algbw(row: Row) -> bool:
    for timing in row.timings:
        rate, algbw = timing.rate_gbs(row.size_bytes), timing.algbw_gbs.interval
        if rate.low > algbw.high * _ALGBW_TOLERANCE or algbw.low > rate.high * _ALGBW_TOLERANCE:
            return True
    return False


def _sizes_text(rows: Sequence[Row]) -> str:
    sizes = sorted({row.size_bytes for row in rows})
    more = f" and {len(sizes) - _MOST_SIZES_NAMED} more" if sizes[_MOST_SIZES_NAMED:] else ""
    return ", ".join(map(format_size, sizes[:_MOST_SIZES_NAMED])) + more

"""Regroups rows into ladders, each of which times one operation at growing sizes.

An invocation may hold several ladders, or be one size of a longer one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from simflow.measure.logs.identify import Evidence, gather_evidence
from simflow.measure.logs.invocation import Interval, Invocation, Row
from simflow.measure.logs.measurement import MAX_RUNS, MeasuredSize, check_count


@dataclass
class _Ladder:
    """Rows that are being collected, with the invocations that printed them."""

    parts: list[Invocation]
    rows: list[Row]
    kind: object
    factor: Interval
    sizes: set[int] = field(default_factory=set)

    def absorb(self, rows: Sequence[Row], factor: Interval) -> None:
        self.rows += rows
        self.sizes.update(row.size_bytes for row in rows)
        if factor.overlaps(self.factor):
            low, high = max(factor.low, self.factor.low), min(factor.high, self.factor.high)
            self.factor = Interval(low, high)


def find_ladders(runs: Iterable[Invocation]) -> list[Invocation]:
    """One Invocation for each ladder of sizes."""
    ladders: list[Invocation] = []
    for run in runs:
        ladders += _split(run)
        check_count(len(ladders), MAX_RUNS, "runs")
    return _join_single_sizes(ladders) if len(ladders) > 1 else ladders


def best_times(sizes: Iterable[MeasuredSize]) -> tuple[MeasuredSize, ...]:
    """Each size once, in increasing order, with its shortest times."""
    best: dict[int, MeasuredSize] = {}
    for size in sizes:
        other = best.get(size.size_bytes, size)
        best[size.size_bytes] = MeasuredSize(
            size.size_bytes,
            _shorter(size.out_of_place_us, other.out_of_place_us),
            _shorter(size.in_place_us, other.in_place_us),
        )
    return tuple(best[size_bytes] for size_bytes in sorted(best))


def _shorter(*times_us: float | None) -> float | None:
    return min((time_us for time_us in times_us if time_us is not None), default=None)


def _label(row: Row) -> tuple[str, str | None, int]:
    return row.data_type, row.reduction, -1 if row.root is None else row.root


def _kind(rows: Sequence[Row], evidence: Evidence) -> object:
    return _label(rows[0]), evidence.shares, evidence.checks_in_place


def _passes(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """The stretches of rows in which the size grows and nothing else changes."""
    current: list[Row] = []
    for row in rows:
        if current and (
            row.size_bytes <= current[-1].size_bytes or _label(row) != _label(current[-1])
        ):
            yield current
            current = []
        current.append(row)
    if current:
        yield current


def _split(run: Invocation) -> list[Invocation]:
    """Part the ladders of `-d all`, `-o all` or `-r all`, and keep the cycles of `-N` together."""
    # Bare tables that were pasted one below the other may come from different runs.
    is_one_run = bool(run.ranks or run.options or run.program)
    if len(passes := list(_passes(run.rows))) == 1:
        return [run]
    ladders: list[_Ladder] = []
    latest: dict[object, _Ladder] = {}
    for rows in passes:
        evidence = gather_evidence(rows)
        kind = _label(rows[0]) if is_one_run else _kind(rows, evidence)
        if kind not in latest or not (is_one_run or evidence.factor.overlaps(latest[kind].factor)):
            latest[kind] = _Ladder([run], [], kind, evidence.factor)
            ladders.append(latest[kind])
            check_count(len(ladders), MAX_RUNS, "runs")
        latest[kind].absorb(rows, evidence.factor)
    if len(ladders) == 1:
        return [replace(run, rows=ladders[0].rows)]
    return [
        replace(
            run,
            line=ladder.rows[0].line if index else run.line,
            rows=ladder.rows,
            assumptions=[*run.assumptions, _ladder_note(ladder.rows[0], len(ladders))],
        )
        for index, ladder in enumerate(ladders)
    ]


def _ladder_note(row: Row, ladders: int) -> str:
    data_type, reduction, root = _label(row)
    parts = [f"type {data_type}"]
    parts += [f"redop {reduction}"] if reduction not in (None, "none") else []
    parts += [f"root {root}"] if root >= 0 else []
    return f"The table holds {ladders} sweeps, read one by one; this one has {', '.join(parts)}."


def _join_single_sizes(runs: Sequence[Invocation]) -> list[Invocation]:
    """Join the invocations of a script that starts nccl-tests once for each size."""
    ladders: list[_Ladder] = []
    for run in runs:
        evidence = gather_evidence(run.rows)
        is_single = len({row.size_bytes for row in run.rows}) == 1
        kind = (_kind(run.rows, evidence), _set_up(run)) if is_single else None
        if ladders and kind and _continues(ladders[-1], run, kind, evidence.factor):
            ladders[-1].parts.append(run)
        else:
            ladders.append(_Ladder([run], [], kind, evidence.factor))
        ladders[-1].absorb(run.rows, evidence.factor)
    return [_joined(ladder) for ladder in ladders]


def _set_up(run: Invocation) -> object:
    devices = {number: rank._replace(pid=None) for number, rank in run.ranks.items()}
    return run.program, run.options, run.columns, devices, run.nccl_version


def _continues(ladder: _Ladder, run: Invocation, kind: object, factor: Interval) -> bool:
    first, size_bytes = ladder.parts[0], run.rows[0].size_bytes
    if kind != ladder.kind or not factor.overlaps(ladder.factor):
        return False
    if run.echoed_program not in (None, first.echoed_program):
        return False
    settings = first.nccl_settings
    if size_bytes in ladder.sizes:
        # A size seen before starts another ladder, unless the same GPUs repeat it at once.
        repeats_at_once = bool(run.ranks) and size_bytes == ladder.rows[-1].size_bytes
        return repeats_at_once and run.nccl_settings == settings
    if run.echoed_program:
        return run.nccl_settings == settings
    # NCCL reports a variable when it first reads it, so sizes differ in which ones they show.
    return all(settings.get(name, value) == value for name, value in run.nccl_settings.items())


def _joined(ladder: _Ladder) -> Invocation:
    first, parts = ladder.parts[0], ladder.parts
    if len(parts) == 1:
        return first
    note = f"{len(parts)} consecutive runs of one size each, set up alike, are read as one sweep."
    return replace(
        first,
        rows=ladder.rows,
        nccl_settings={name: value for part in parts for name, value in part.nccl_settings.items()},
        info_lines=[line for part in parts for line in part.info_lines],
        has_ended=parts[-1].has_ended,
        size_range=parts[-1].size_range,
        wrong_results=any(part.wrong_results for part in parts),
        assumptions=[*first.assumptions, note],
        warnings=[warning for part in parts for warning in part.warnings],
    )

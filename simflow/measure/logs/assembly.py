"""Turns what nccl-tests printed into Measurements."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from simflow.errors import InputError
from simflow.measure.logs.identify import gather_evidence, identify
from simflow.measure.logs.invocation import Invocation, MeasuredTime, Row
from simflow.measure.logs.measurement import InfoLine, MeasuredSize, Measurement, is_valid_time
from simflow.measure.logs.options import option_warnings
from simflow.measure.logs.ranks import infer_ranks
from simflow.measure.logs.size_ladders import best_times, find_ladders
from simflow.names import Collective
from simflow.units import format_size

_MOST_NAMED = 20
_MOST_SIZES_NAMED = 5
# Forks and old releases round in ways of their own, so only a clear gap is worth a warning.
_ALGBW_TOLERANCE = 1.05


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
        return f"{name} is skipped: simflow does not simulate {identity.not_simulated}."
    timed = [size for size in map(_measured_size, run.rows) if size is not None]
    if not timed:
        return f"{name} is skipped: none of its times is a positive, finite number."
    sizes = best_times(timed)
    ranks = infer_ranks(run, evidence, identity.printed_by)
    devices = Counter(rank.device_name for rank in run.ranks.values() if rank.device_name)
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
        device_name=devices.most_common(1)[0][0] if devices else None,
        gpus_per_thread=_positive(run.options.get("gpus_per_thread")),
        threads_per_process=_positive(run.options.get("threads")),
        cuda_graph=bool(run.options.get("graph")),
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

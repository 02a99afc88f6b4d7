"""The results of `compare` and `calibrate` as text: the answer first."""

from collections import Counter
from collections.abc import Iterator

from simflow.report.table import printable, table, wrapped
from simflow.report.text import limits_by_size, validated_errors
from simflow.results.measured import Calibration, ComparedRun, Comparison, StepCalibration
from simflow.units import MAX_SIZE_BYTES, counted, format_seconds, format_size

_MOST_RUNS_IN_FULL = 3
_MOST_RUNS_OF_ONE_LOG = 10
_MOST_OVERVIEW_ROWS = 30
_MOST_CAUSES_IN_FULL = 3


def comparison_text(result: Comparison, every_run: bool = False) -> Iterator[str]:
    """Of many runs, an overview and the slowest one's diagnosis, unless `every_run` is asked."""
    runs = result.runs
    if len(runs) > 1:
        yield from _overview(result)
    in_one_log = len({run.path for run in runs}) == 1
    if every_run or len(runs) <= (_MOST_RUNS_OF_ONE_LOG if in_one_log else _MOST_RUNS_IN_FULL):
        for run in runs:
            yield from [""] * (len(runs) > 1)
            yield from (*_diagnosis(run), "", *_sizes(run))
        return
    if slow := [run for run in runs if run.verdict == "slow"]:
        slowest = min(slow, key=lambda run: run.fraction_of_expected)
        yield from ("", "The slowest run:", *_diagnosis(slowest))
    else:
        yield from _items("Assumed", [text for run in runs for text in run.assumptions])
    noted = counted(sum(bool(run.findings) for run in runs), "run")
    yield from ("", f"--details shows every run in full, with the findings on {noted}.")


def place_of(run: ComparedRun) -> str:
    return printable(run.path) + (f", line {run.line}" if (run.line or 1) > 1 else "")


def _overview(result: Comparison) -> Iterator[str]:
    runs, verdicts = result.runs, Counter(run.verdict for run in result.runs)
    yield f"{len(runs):,} runs: {', '.join(f'{n:,} {v}' for v, n in verdicts.most_common())}."
    for suspect in result.suspect_hosts:
        yield (
            f"Suspect host {printable(suspect.host)}: slow in {suspect.slow_runs} of its "
            f"{counted(suspect.runs, 'run')}."
        )
    if verdicts["slow"] == len(runs):
        yield "All runs are slow, so no host stands out: look at what they all share."
    elif verdicts["slow"] and not result.suspect_hosts:
        yield "No host stands out among the slow runs."
    shown = sorted(runs, key=lambda run: (run.verdict != "slow", run.fraction_of_expected))
    header = ("verdict", ">of expected", "collective", ">GPUs", "likeliest cause", "log")
    rows = (
        (
            run.verdict,
            f"{run.fraction_of_expected:.0%}",
            run.collective,
            f"{run.gpus:,}",
            run.causes[0].cause + " or alike" * bool(run.causes[0].alike) if run.causes else "",
            place_of(run) + (" (small sizes only)" if not run.reaches_plateau else ""),
        )
        for run in shown[:_MOST_OVERVIEW_ROWS]
    )
    yield from ("", *table(header, rows))
    if rest := shown[_MOST_OVERVIEW_ROWS:]:
        least = min(run.fraction_of_expected for run in rest)
        yield f"... and {len(rest):,} more, at {least:.0%} or above."


def _diagnosis(run: ComparedRun) -> Iterator[str]:
    groups = f", in groups of {run.group_size}" if run.group_size < run.gpus else ""
    yield (
        f"{place_of(run)}: {run.collective} on {run.gpus:,} x {run.gpu_type} in "
        f"{counted(run.servers, 'server')}{groups}"
    )
    if run.group_size > 1:
        yield (
            f"{run.verdict.upper()}: {run.fraction_of_expected:.0%} of the expected bandwidth at "
            f"the largest sizes{'' if run.reaches_plateau else ', which are too small to be sure'}."
        )
    if run.causes:
        yield from ("", "Likely causes:")
        yield from _causes(run)
    yield from _items("Findings", run.findings)
    yield from _items("Assumed", run.assumptions)


def _causes(run: ComparedRun) -> Iterator[str]:
    for number, cause in enumerate(run.causes[:_MOST_CAUSES_IN_FULL], 1):
        yield from wrapped(f"{cause.summary} ({cause.cause})", f"  {number}. ")
        yield from wrapped(" ".join(cause.evidence), "     ")
        yield from wrapped(f"Check: {cause.check}", "     ")
    if rest := run.causes[_MOST_CAUSES_IN_FULL:]:
        names = ", ".join(cause.cause for cause in rest)
        yield from wrapped(f"Also possible: {names} (--json has their checks).", "  ")
    if (first := run.causes[0]).alike:
        yield from wrapped(
            f"The curve alone cannot tell {first.cause} from {', '.join(first.alike)}; "
            "the checks can.",
            "  ",
        )


def _items(title: str, texts: list[str]) -> Iterator[str]:
    if texts:
        yield from ("", f"{title}:")
    for text in dict.fromkeys(texts):
        yield from wrapped(text, "  - ")


def _sizes(run: ComparedRun) -> Iterator[str]:
    header = (">size", ">measured us", ">simulated us", ">error", ">measured busbw")
    rows = (
        (
            format_size(row.bytes),
            f"{row.measured_us:.1f}",
            f"{row.simulated_us:.1f}",
            f"{row.error:+.0%}",
            f"{row.measured_busbw_gbs:.2f}",
            f"{row.simulated_busbw_gbs:.2f}",
        )
        for row in run.rows
    )
    yield from (*table((*header, ">simulated busbw"), rows), "", *limits_by_size(run.rows), "")
    yield (
        f"Median error {run.median_abs_error:.1%} over {counted(len(run.rows), 'size')}. "
        "Bandwidths are GB/s."
    )
    yield from validated_errors(run.rows)


def calibration_text(result: Calibration) -> list[str]:
    constants = (
        (
            each.key,
            f"{each.before:g}",
            f"{each.after:g}",
            "" if each.determined else "not determined",
        )
        for each in result.constants
    )
    bands = (
        (band.sizes, str(band.points), f"{band.error_before:.1%}", f"{band.error_after:.1%}")
        for band in result.bands
    )
    choices = [
        (
            f"{each.collective} on {each.ranks}",
            format_size(each.least_bytes)
            + (
                " and more"
                if each.most_bytes == MAX_SIZE_BYTES
                else f" to {format_size(each.most_bytes)}"
            ),
            f"{each.algorithm} {each.protocol}",
            "its tuning lines"
            if each.evidence == "log"
            else "the curve; a best match, not a proof",
        )
        for each in result.choices
    ]
    return [
        f"{printable(result.path)}: fitted to {counted(result.runs, 'run')}",
        "",
        *table(("constant", ">before", ">after", ""), constants),
        *(
            ["", *table(("collective", "sizes", "NCCL chose", "known from"), choices)]
            if choices
            else []
        ),
        "",
        *table(("sizes", ">points", ">error before", ">error after"), bands),
        "",
        f"Median error {result.error_before:.1%} before, and {result.error_after:.1%} after on "
        "sizes left out of the fit.",
    ]


def step_calibration_text(result: StepCalibration) -> list[str]:
    constants = ((each.key, f"{each.before:g}", f"{each.after:g}") for each in result.constants)
    return [
        f"{printable(result.path)}: fitted to a step of {format_seconds(result.measured_s)}",
        "",
        *table(("constant", ">before", ">after"), constants),
        "",
        f"The prediction was {format_seconds(result.predicted_s)}, off by "
        f"{result.error_before:.1%}, and is now off by {result.error_after:.1%}.",
        "That is on the very step that was fitted; expect more on other jobs.",
    ]

"""The results of `compare` and `calibrate` as text: the answer first."""

from collections import Counter
from collections.abc import Hashable, Iterator

from simflow.report.table import printable, table, wrapped
from simflow.report.text import limits_by_size, validated_errors
from simflow.results.measured import Calibration, Check, ComparedRun, Comparison, StepCalibration
from simflow.topology.host_list import compressed, natural_order
from simflow.topology.naming import listed
from simflow.units import MAX_SIZE_BYTES, counted, format_seconds, format_size

_MOST_RUNS_IN_FULL = 3
_MOST_RUNS_OF_ONE_LOG = 10
_MOST_OVERVIEW_ROWS, _MOST_ROWS_OF_A_SCAN = 30, 8
_MOST_ITEMS = 30
_MOST_CAUSES_IN_FULL = 3
_MOST_FAILURES = 10
_ORDER = ("slow", "unknown", "healthy", "faster")


def comparison_text(result: Comparison, every_run: bool = False) -> Iterator[str]:
    """Of many runs, an overview and the slowest one's diagnosis, unless `every_run` is asked."""
    runs = result.runs
    if result.sign_off and is_large_scan(result):
        yield from (*wrapped(result.sign_off.headline), "")
    if len(runs) > 1 or result.failures:
        yield from _counts(result)
    yield from _suspects(result)
    if len(runs) > 1:
        yield from _overview(
            result, _MOST_ROWS_OF_A_SCAN if is_large_scan(result) else _MOST_OVERVIEW_ROWS
        )
    in_one_log = len({run.path for run in runs}) == 1
    if every_run or len(runs) <= (_MOST_RUNS_OF_ONE_LOG if in_one_log else _MOST_RUNS_IN_FULL):
        diagnosed: dict[Hashable, ComparedRun] = {}
        for run in runs:
            system = (*(run.hosts or [run.path]), *(cause.cause for cause in run.causes))
            yield from [""] * (len(runs) > 1 or bool(result.failures))
            yield from (*_diagnosis(run, diagnosed.setdefault(system, run)), "", *_sizes(run))
        return
    doubtful = [run for run in runs if run.verdict in ("slow", "unknown")]
    if doubtful and not (result.suspects and is_large_scan(result)):
        worst = min(doubtful, key=_rank)
        yield from ("", "The slowest run:", *_diagnosis(worst, worst))
    else:
        yield from _items("Assumed", [text for run in runs for text in run.assumptions])
    noted = counted(sum(bool(run.findings) for run in runs), "run")
    yield from ("", f"--details shows every run in full, with the findings on {noted}.")


def is_large_scan(result: Comparison) -> bool:
    return result.sign_off is not None and len(result.runs) > _MOST_RUNS_OF_ONE_LOG


def drain_list(result: Comparison) -> list[str]:
    """One line for `scontrol update NodeName=`, or none."""
    hosts = sorted({suspect.host for suspect in result.suspects if suspect.host}, key=natural_order)
    return [",".join(compressed(hosts))] if hosts else []


def place_of(run: ComparedRun) -> str:
    return printable(run.path) + (f", line {run.line}" if (run.line or 1) > 1 else "")


def what_ran(run: ComparedRun) -> str:
    if run.nic_under_test:
        return f"RDMA from {printable(run.nic_under_test)} to one other NIC"
    gpus = "GPUs" if run.gpu_type == "unknown" else f"x {run.gpu_type}"
    return f"{run.collective} on {run.gpus:,} {gpus}"


def verdict_word(run: ComparedRun) -> str:
    return "borderline" if run.headline.startswith("BORDERLINE") else run.verdict


def worst_first(runs: list[ComparedRun]) -> list[tuple[int, ComparedRun]]:
    """Each with its number in the input."""
    return sorted(enumerate(runs, 1), key=lambda each: _rank(each[1]))


def _rank(run: ComparedRun) -> tuple[int, float]:
    return _ORDER.index(run.verdict), run.fraction_of_expected


def _counts(result: Comparison) -> Iterator[str]:
    verdicts = Counter(map(verdict_word, result.runs))
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    runs = f"{counted(len(result.runs), 'run')}: {counts}." if counts else "No run has a result."
    if not result.failures:
        yield runs
        return
    logs = counted(len(result.failures), "log")
    yield f"FAILED: a broken run or a missing part in {logs}. {runs}"
    for failure in result.failures[:_MOST_FAILURES]:
        yield from wrapped(failure, "  - ")
    if rest := result.failures[_MOST_FAILURES:]:
        yield f"  ... and {len(rest):,} more, which --json lists."


def _suspects(result: Comparison) -> Iterator[str]:
    runs, slow = result.runs, sum(run.verdict == "slow" for run in result.runs)
    for suspect in result.suspects[:_MOST_ITEMS]:
        yield from [
            f"Suspect {suspect.kind} {printable(suspect.name)}:",
            *wrapped(suspect.evidence, "  "),
        ]
    if rest := result.suspects[_MOST_ITEMS:]:
        yield f"... and {len(rest):,} more suspects, which --json and --html list."
    is_explained = result.suspects or result.next_tests or result.host_groups
    if slow and not is_explained and len({tuple(run.hosts) for run in runs}) > 1:
        if slow == len(runs):
            yield "All runs are slow, so no host stands out: look at what they all share."
        else:
            yield "No host stands out among the slow runs."
    if groups := [",".join(compressed(group)) for group in result.host_groups]:
        yield from _items(f"The hosts fall into {len(groups)} groups", groups)
        yield from wrapped(result.host_groups_evidence or "")
    yield from _items("Cannot tell yet", [f"{test.why} {test.test}" for test in result.next_tests])
    coverage = result.sign_off.coverage if result.sign_off else []
    gaps = [
        f"{len(each.untested):,} of {each.total:,} {each.part}: {listed(each.untested)}"
        for index, each in enumerate(coverage)
        if each.untested and not (index and each.untested == coverage[0].untested)
    ]
    yield from _items("Never tested", gaps)
    yield from _items("Cabling", result.sign_off.cabling if result.sign_off else [])
    if result.changes is not None:
        changes = [change.summary for change in result.changes]
        yield from _items("Since the baseline", changes or ["Nothing changed beyond the noise."])


def _overview(result: Comparison, most_rows: int) -> Iterator[str]:
    runs = result.runs
    shown = sorted(runs, key=_rank)
    header = ("verdict", ">of expected", "collective", ">GPUs", "likeliest cause", "log")
    rows = (
        (
            verdict_word(run),
            f"{run.fraction_of_expected:.0%}" if run.gpu_type != "unknown" else "",
            run.collective,
            f"{run.gpus:,}",
            run.causes[0].cause + " or alike" * bool(run.causes[0].alike)
            if run.causes and run.verdict == "slow"
            else "",
            place_of(run) + (" (small sizes only)" if not run.reaches_plateau else ""),
        )
        for run in shown[:most_rows]
    )
    yield from ("", *table(header, rows))
    if rest := shown[most_rows:]:
        least = min(run.fraction_of_expected for run in rest)
        yield f"... and {len(rest):,} more, at {least:.0%} or above."


def _diagnosis(run: ComparedRun, first_alike: ComparedRun) -> Iterator[str]:
    """`first_alike` is the first run of these hosts that has these causes."""
    groups = f", in groups of {run.group_size}" if run.group_size < run.gpus else ""
    servers = (
        f" in {counted(run.servers, 'server')}" if run.hosts or run.verdict != "unknown" else ""
    )
    yield f"{place_of(run)}: {what_ran(run)}{'' if run.nic_under_test else servers}{groups}"
    yield from wrapped(run.headline)
    if run.healthy_if:
        yield from ("", "It is healthy with any of:", *(f"  {flags}" for flags in run.healthy_if))
    yield from _checks("To settle it:", [check for check in run.checks if not check.causes])
    if run.causes and first_alike is not run:
        yield f"The causes and checks are those of {place_of(first_alike)}."
    elif run.causes:
        yield from (
            "",
            "Likely causes:" if run.verdict == "slow" else "If it is a fault, likely causes:",
        )
        yield from _causes(run)
        yield from _checks("Checks, in order:", [c for c in run.checks if c.causes])
    yield from _items("Findings", run.findings)
    yield from _items("Assumed", run.assumptions)


def _causes(run: ComparedRun) -> Iterator[str]:
    for number, cause in enumerate(run.causes, 1):
        yield from wrapped(f"{cause.summary} ({cause.cause})", f"  {number}. ")
        if number <= _MOST_CAUSES_IN_FULL:
            yield from wrapped(" ".join(cause.evidence), "     ")
    if any(cause.alike for cause in run.causes[:2]):
        yield "  The curve cannot tell these apart, so the commoner come first. The checks can."


def _checks(title: str, checks: list[Check]) -> Iterator[str]:
    if checks:
        yield from ("", title)
    for number, check in enumerate(checks, 1):
        causes = f"For {', '.join(check.causes)}: " if check.causes else ""
        yield from (f"  {number}. {check.command}", *wrapped(causes + check.look_for, "     "))


def _items(title: str, texts: list[str]) -> Iterator[str]:
    if texts:
        yield from ("", f"{title}:")
    distinct = list(dict.fromkeys(texts))
    for text in distinct[:_MOST_ITEMS]:
        yield from wrapped(text, "  - ")
    if rest := distinct[_MOST_ITEMS:]:
        yield f"  ... and {len(rest):,} more, which --json lists."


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

"""A calibration as text for people."""

from simflow.report.table import printable, table
from simflow.results.calibration import Calibration, StepCalibration
from simflow.units import counted, format_seconds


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
    return [
        f"{printable(result.path)}: fitted to {counted(result.runs, 'run')}",
        "",
        *table(("constant", ">before", ">after", ""), constants),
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

"""Ranks the causes of a slow run, from the simulated faults and the log's clues."""

from simflow.measure.curve import Curve
from simflow.measure.diagnosis.advice import ADVICE
from simflow.measure.diagnosis.clues import Clues
from simflow.measure.diagnosis.search import FaultFit, FaultSearch
from simflow.results.comparison import Cause

_MOST_MISFIT = 0.3
# Misfits are alike if they differ by less than the model's own error could make them.
_ALIKE_RATIO, _ALIKE_MARGIN = 1.25, 0.02
_LISTED_RATIO, _LISTED_MARGIN = 2, 0.05


def rank_causes(curve: Curve, search: FaultSearch, clues: Clues) -> list[Cause]:
    """Those that the log shows and that can slow a run this much; then the curve's; then the rest
    of the log's."""
    fits = {fit.cause: fit for fit in search.fits(curve.measured_us, clues.ruled_out)}
    reaching = [fit for fit in fits.values() if fit.reaches_plateau]
    confirmed = [fit for fit in reaching if fit.cause in clues.shown]
    least = min((fit.log_error for fit in reaching), default=0)
    most = min(least * _LISTED_RATIO + _LISTED_MARGIN, _MOST_MISFIT)
    if confirmed:
        most = min(most, confirmed[0].log_error)
    listed = confirmed + [fit for fit in reaching if fit not in confirmed and fit.log_error <= most]
    causes = [
        _cause(
            fit.cause,
            [*clues.shown.get(fit.cause, ()), _match(fit)],
            fit.log_error,
            [other.cause for other in listed if _are_alike(fit, other)],
        )
        for fit in listed
    ]
    for name, evidence in clues.shown.items():
        if all(fit.cause != name for fit in listed):
            doubt = ["Simulated alone, it does not give this curve."] * (name in fits)
            causes.append(_cause(name, evidence + doubt))
    if not listed:
        closest = sorted(reaching or fits.values(), key=lambda fit: fit.log_error)[:1]
        evidence = [f"The closest is {fit.cause}. {_match(fit)}" for fit in closest]
        causes.append(_cause("unexplained", evidence))
    return causes


def _are_alike(one: FaultFit, other: FaultFit) -> bool:
    better, worse = sorted((one.log_error, other.log_error))
    return one is not other and worse <= better * _ALIKE_RATIO + _ALIKE_MARGIN


def _match(fit: FaultFit) -> str:
    return f"With {fit.description}, the simulation is {fit.log_error:.0%} off the curve."


def _cause(
    name: str, evidence: list[str], misfit: float | None = None, alike: list[str] | None = None
) -> Cause:
    summary, check = ADVICE[name]
    return Cause(
        cause=name,
        summary=summary,
        evidence=evidence,
        check=check,
        misfit=misfit,
        alike=alike or [],
    )

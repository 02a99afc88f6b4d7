"""`simflow.calibrate`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.files import StrPath, atomic_write, check_outputs
from simflow.hardware.accuracy import BAND_NAMES, band_of
from simflow.hardware.profiles import (
    Profile,
    changes_from_built_in,
    check_can_calibrate,
    profile_text,
)
from simflow.measure.calibration.collectives import SiteFit, fit_site, left_out_errors
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.yardstick import Judgement
from simflow.measure.logs.measurement import Measurement
from simflow.measure.runs import Judge, logs_at
from simflow.results.measured import BandError, Calibration, SiteConstant
from simflow.topology.fabric import Fabric
from simflow.topology.options import FabricOptions
from simflow.units import counted
from simflow_native.jit import Floats

MIN_POINTS, MAX_POINTS = 4, 50_000
_POOR_FIT = 0.1
_MOST_FRACTION = 3  # No constant can make the simulation this much faster.


def calibrate(
    logs: StrPath | Sequence[StrPath],
    output: StrPath,
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    collective: str | None = None,
    gpus: int | None = None,
    on_progress: OnProgress = ignore_progress,
    **options: Unpack[FabricOptions],
) -> Calibration:
    """Fit a few constants and NCCL's choices to a site's nccl-tests logs, and write a profile.

    Parameters
    ----------
    logs, fabric, collective, gpus, on_progress, **options : As for `compare`.
    output : The TOML file to write, for `Settings(profile=output)`.
    settings : As for `compare`. The fit starts from their profile.

    Returns
    -------
    The constants, and the error before and after, on sizes that were left out of the fit.

    Raises
    ------
    InputError
        If a log is bad, the logs hold too few sizes, or they are from different hardware.

    Examples
    --------
    >>> import pathlib, simflow
    >>> rows = "bytes,time_us\\n1K,30\\n1M,45\\n64M,390\\n1G,4400\\n4G,17200"
    >>> _ = pathlib.Path("run.csv").write_text(rows)
    >>> simflow.calibrate("run.csv", "site.toml", collective="allreduce", gpus=8).path
    'site.toml'
    """
    check_can_calibrate((settings or Settings()).profile, output)
    read = logs_at(logs, collective)
    measurements = read.measurements
    runs = Judge(fabric, settings or Settings(), gpus, options).runs(measurements, on_progress)
    check_outputs([output], {each.path for each in measurements})
    warnings = list(read.failures)
    for run in runs:
        measurement, setup, curve, judgement = run.measurement, run.setup, run.curve, run.judgement
        if measurement.nic_under_test:
            cause = "perftest does not run NCCL, whose constants a profile holds"
            raise InputError(cause, "Give logs of nccl-tests", measurement.path)
        if judgement.fraction_of_expected > _MOST_FRACTION and run.yardstick.reaches_plateau:
            raise InputError(
                f"this run is {judgement.fraction_of_expected:.3g} times as fast as expected",
                "Check the fabric options, the rank count, and that times are in microseconds",
                measurement.path,
                measurement.line,
            )
        notes = [*measurement.warnings, *setup.assumptions, *_fault_warning(judgement)]
        warnings += [
            *(f"{measurement.path}: {note}" for note in notes),
            *curve.cluster.notes,
            *curve.notes,
        ]
    curves = [run.curve for run in runs if run.curve.library.communicator.ranks > 1]
    _check_one_site(curves)

    start = curves[0].cluster.profile
    before = np.concatenate([curve.errors() for curve in curves])
    after = left_out_errors(curves, start, on_progress)
    site = fit_site(curves, start)
    sizes = np.concatenate([curve.sizes for curve in curves])
    band = np.array([band_of(size) for size in sizes.tolist()])
    bands = list(_band_errors(band, before, after))
    result = Calibration(
        path=str(output),
        runs=len(curves),
        error_before=float(np.median(before)),
        error_after=float(np.median(after)),
        bands=bands,
        constants=list(_constants(site, start)),
        choices=list(site.profile.seen),
        warnings=[*dict.fromkeys(warnings), *_fit_warnings(site, bands)],
    )
    with atomic_write(output) as file:
        file.write(_profile_file(result, site, measurements))
    return result


def _check_one_site(curves: Sequence[Curve]) -> None:
    points = sum(len(curve.sizes) for curve in curves)
    if not MIN_POINTS <= points <= MAX_POINTS:
        raise InputError(
            f"the logs hold {counted(points, 'size')} measured on two GPUs or more",
            f"Give {MIN_POINTS} to {MAX_POINTS:,}, best from a sweep such as -b 8 -e 8G -f 2",
        )
    fabrics = [curve.cluster.fabric for curve in curves if curve.library.communicator.spans_domains]
    for what, kinds in (
        ("GPU generations", {curve.library.paths.architecture for curve in curves}),
        ("kinds of NIC", {fabric.nic_kind for fabric in fabrics}),
    ):
        if len(kinds) > 1:
            listed = ", ".join(sorted(kinds))
            raise InputError(f"the logs are from several {what} ({listed})", "Calibrate each apart")


def _fault_warning(judgement: Judgement) -> Iterator[str]:
    verdict, fraction = judgement
    if verdict in ("slow", "unknown") and fraction < 1:
        yield (
            f"This run reaches only {fraction:.0%} of the expected bandwidth, and the profile "
            "will treat that as normal. It may be a fault, or the fabric options may be "
            "wrong: `simflow compare` lists likely causes."
        )
    elif verdict == "faster":
        yield (
            f"This run reaches {fraction:.0%} of the expected bandwidth, so the hardware is "
            "probably not as assumed. Correct the fabric options; no efficiency makes up for them."
        )


def _fit_warnings(site: SiteFit, bands: Sequence[BandError]) -> Iterator[str]:
    if site.undetermined:
        yield (
            f"These logs cannot determine {', '.join(site.undetermined)}. Sweeps from 8 B to "
            "8 GiB determine the most: one on one server, and one on several with NCCL_ALGO=Ring."
        )
    for band in bands:
        if band.error_after > _POOR_FIT:
            yield (
                f"At sizes of {band.sizes} the fit still misses by {band.error_after:.0%}. The "
                "runs may be noisy, or the fabric options wrong."
            )


def _band_errors(band: np.ndarray, before: Floats, after: Floats) -> Iterator[BandError]:
    for index, name in enumerate(BAND_NAMES):
        if (chosen := band == index).any():
            yield BandError(
                sizes=name,
                points=int(chosen.sum()),
                error_before=float(np.median(before[chosen])),
                error_after=float(np.median(after[chosen])),
            )


def _constants(site: SiteFit, start: Profile) -> Iterator[SiteConstant]:
    for key in dict.fromkeys([*site.values, *site.undetermined]):
        yield SiteConstant(
            key=key,
            before=start.value(key),
            after=_rounded(site.profile.value(key)),
            determined=key not in site.undetermined,
        )


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _profile_file(result: Calibration, site: SiteFit, measurements: Sequence[Measurement]) -> str:
    names = list(dict.fromkeys(Path(each.path).name for each in measurements))
    heading = (
        f"A simflow profile, calibrated on {counted(result.runs, 'run')} in {', '.join(names[:5])}"
        f"{' and others' if names[5:] else ''}. The median error fell from "
        f"{result.error_before:.1%} to {result.error_after:.1%}, on sizes left out of the fit. Use "
        "it with --profile. A constant that is not named here has its built-in value."
    )
    remarks = {
        each.key: f"Was {each.before:g}."
        + ("" if each.determined else " Not determined by the logs.")
        for each in result.constants
    }
    values = changes_from_built_in(site.profile) | site.values
    return profile_text(
        heading, {key: _rounded(value) for key, value in values.items()}, remarks, site.profile
    )

"""Simulated beside measured."""

from collections.abc import Sequence
from os import PathLike
from statistics import median
from typing import Unpack

from simflow.engine.bench import simulate_sizes
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError, located
from simflow.files import StrPath
from simflow.measure.curve import Curve, curve_of
from simflow.measure.measurement import Measurement
from simflow.measure.reading import read_measurements
from simflow.measure.setup import Setup, setup_of
from simflow.names import Collective
from simflow.results.comparison import ComparedRun, ComparedSize, Comparison
from simflow.topology.fabric import Fabric
from simflow.topology.options import FabricOptions
from simflow.units import bandwidth_gbs


def compare(
    logs: StrPath | Sequence[StrPath],
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    collective: str | None = None,
    gpus: int | None = None,
    on_progress: OnProgress = ignore_progress,
    **options: Unpack[FabricOptions],
) -> Comparison:
    """Simulate each run in some nccl-tests logs, JSON files or `bytes,time_us` tables.

    Without `fabric`, each run gets one built from what its log states. `collective`, `gpus` and
    the options of `build_fabric` fill in or override that.
    """
    if fabric and any(value is not None for value in options.values()):
        raise InputError("both a fabric and options to build one were given", "Give only one")
    kind = None if collective is None else Collective.parse(collective)
    paths = [logs] if isinstance(logs, str | PathLike) else logs
    measurements = [each for path in paths for each in read_measurements(path, kind)]
    runs: list[ComparedRun] = []
    warnings: list[str] = []
    for measurement in measurements:
        with located(measurement.path, measurement.line):
            setup = setup_of(measurement, fabric, gpus, options)
            curve = curve_of(measurement, setup, settings or Settings())
        run, notes = _compare_run(measurement, setup, curve)
        runs.append(run)
        warnings += [*setup.fabric.warnings, *notes]
        warnings += [f"{measurement.path}: {note}" for note in measurement.warnings]
        on_progress("Comparing", len(runs) / len(measurements))
    return Comparison(runs=runs, suspect_hosts=[], warnings=list(dict.fromkeys(warnings)))


def _compare_run(
    measurement: Measurement, setup: Setup, curve: Curve
) -> tuple[ComparedRun, list[str]]:
    communicator = curve.library.communicator
    timeline = simulate_sizes(curve.cluster, curve.library, setup.collective, curve.sizes.tolist())
    factor = setup.collective.bus_factor(communicator.ranks)
    rows = [
        ComparedSize(
            bytes=measured.size_bytes,
            measured_us=measured.time_us,
            simulated_us=simulated.time_us,
            measured_busbw_gbs=factor * bandwidth_gbs(measured.size_bytes, measured.time_us),
            simulated_busbw_gbs=simulated.busbw_gbs,
            error=simulated.time_us / measured.time_us - 1,
            algorithm=simulated.algorithm,
            protocol=simulated.protocol,
            bottleneck=simulated.bottleneck,
            bound_us=simulated.bound_us,
            expected_error=simulated.expected_error,
            tiers=simulated.tiers,
        )
        for measured, simulated in zip(
            measurement.sizes, timeline.collectives.values(), strict=True
        )
    ]
    run = ComparedRun(
        path=measurement.path,
        line=measurement.line,
        collective=setup.collective,
        gpus=setup.members.size,
        group_size=communicator.ranks,
        servers=setup.servers,
        gpu_type=setup.fabric.gpu_type.name,
        hosts=list(dict.fromkeys(measurement.host_of_rank)),
        verdict="healthy",
        fraction_of_expected=1,
        causes=[],
        findings=[],
        median_abs_error=median(abs(row.error) for row in rows),
        assumptions=list(setup.assumptions),
        rows=rows,
    )
    return run, timeline.warnings

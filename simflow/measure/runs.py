"""From logs to runs that are ready to simulate."""

from collections.abc import Hashable, Sequence
from os import PathLike
from typing import NamedTuple

from simflow.engine.settings import OnProgress, Settings
from simflow.errors import InputError, located
from simflow.files import StrPath
from simflow.measure.curve import Curve, curve_of
from simflow.measure.diagnosis.verdict import Judgement, judge
from simflow.measure.logs.measurement import Measurement
from simflow.measure.logs.reading import read_measurements
from simflow.measure.setup import Setup, setup_of
from simflow.names import Collective
from simflow.topology.fabric import Fabric
from simflow.topology.options import FabricOptions


class JudgedRun(NamedTuple):
    measurement: Measurement
    setup: Setup
    curve: Curve
    judgement: Judgement


def judged_runs(
    logs: StrPath | Sequence[StrPath],
    fabric: Fabric | None,
    settings: Settings | None,
    collective: str | None,
    gpus: int | None,
    options: FabricOptions,
    on_progress: OnProgress,
) -> list[JudgedRun]:
    if fabric and any(value is not None for value in options.values()):
        raise InputError("both a fabric and options to build one were given", "Give only one")
    kind = None if collective is None else Collective.parse(collective)
    paths = [logs] if isinstance(logs, str | PathLike) else logs
    measurements = [each for path in paths for each in read_measurements(path, kind)]
    runs: list[JudgedRun] = []
    curves: dict[Hashable, Curve] = {}
    for measurement in measurements:
        with located(measurement.path, measurement.line):
            setup = setup_of(measurement, fabric, gpus, options)
            curve = curve_of(measurement, setup, settings or Settings(), curves)
        runs.append(JudgedRun(measurement, setup, curve, judge(curve)))
        on_progress("Simulating", len(runs) / len(measurements))
    return runs

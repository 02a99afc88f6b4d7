"""From measurements to runs that are simulated and held to their yardsticks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from os import PathLike

from simflow.engine.settings import OnProgress, Settings
from simflow.errors import InputError, located
from simflow.files import StrPath
from simflow.measure.curve import Curve, curve_of
from simflow.measure.diagnosis.yardstick import Judgement, Yardstick, yardstick_of
from simflow.measure.logs.measurement import Measurement
from simflow.measure.logs.reading import Logs, read_logs
from simflow.measure.setup import Setup, setup_of
from simflow.names import Collective
from simflow.topology.fabric import Fabric
from simflow.topology.options import FabricOptions
from simflow.units import parse_size


@dataclass(frozen=True, eq=False)
class JudgedRun:
    measurement: Measurement
    setup: Setup
    curve: Curve
    yardstick: Yardstick
    judgement: Judgement
    """On the hardware that was stated or assumed."""


@dataclass
class Judge:
    """What the user gave, and the simulations that runs of one set-up share."""

    fabric: Fabric | None
    settings: Settings
    gpus: int | None
    options: FabricOptions
    _curves: dict[Hashable, Curve] = field(default_factory=dict)
    _yardsticks: dict[Hashable, Yardstick] = field(default_factory=dict)

    def run(self, measurement: Measurement, more: FabricOptions | None = None) -> JudgedRun:
        with located(measurement.path, measurement.line):
            setup = setup_of(measurement, self.fabric, self.gpus, self.options | (more or {}))
            curve = curve_of(measurement, setup, self.settings, self._curves)
        if curve.key not in self._yardsticks:
            self._yardsticks[curve.key] = yardstick_of(curve)
        yardstick = self._yardsticks[curve.key]
        return JudgedRun(measurement, setup, curve, yardstick, yardstick.judge(curve.measured_us))

    def runs(self, measurements: Sequence[Measurement], on_progress: OnProgress) -> list[JudgedRun]:
        if self.fabric and any(value is not None for value in self.options.values()):
            raise InputError("both a fabric and options to build one were given", "Give only one")
        runs = []
        for measurement in measurements:
            runs.append(self.run(measurement))
            on_progress("Simulating", len(runs) / len(measurements))
        return runs


def logs_at(
    paths: StrPath | Sequence[StrPath], collective: str | None, size: str | int | None = None
) -> Logs:
    return read_logs(
        [paths] if isinstance(paths, str | PathLike) else paths,
        None if collective is None else Collective.parse(collective),
        None if size is None else parse_size(size),
    )

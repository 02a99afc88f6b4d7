"""From measurements to runs that are simulated and held to their yardsticks."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, cast

from simflow.engine.settings import OnProgress, Settings
from simflow.errors import InputError, located
from simflow.files import STDIN, StrPath
from simflow.hardware.gpus import MAX_GPUS_PER_SERVER, gpu_type_of_device
from simflow.measure.acceptance.site import SiteMap
from simflow.measure.curve import Curve, curve_of
from simflow.measure.diagnosis.yardstick import Judgement, Yardstick, yardstick_of
from simflow.measure.logs.measurement import Measurement
from simflow.measure.logs.reading import Logs, read_logs
from simflow.measure.setup import Setup, setup_of
from simflow.names import Collective
from simflow.topology.fabric import Fabric
from simflow.topology.formats.reading import read_topology
from simflow.topology.options import FabricOptions
from simflow.units import parse_size

_MOST_SIMULATED_ON_THEIR_OWN_HOSTS = 200
_OF_ONE_RUN = {"path", "line", "sizes", "host_of_rank", "device_of_rank", "routes", "planned"}


@dataclass(frozen=True, eq=False)
class JudgedRun:
    measurement: Measurement
    setup: Setup
    curve: Curve
    yardstick: Yardstick
    judgement: Judgement
    """On the hardware that was stated or assumed."""
    stand_in: str | None = None
    """The log whose hosts were simulated in place of this run's."""


@dataclass
class Judge:
    """What the user gave, and the simulations that runs of one set-up share."""

    fabric: Fabric | None
    settings: Settings
    gpus: int | None
    options: FabricOptions
    _curves: dict[Hashable, Curve] = field(default_factory=dict)
    _yardsticks: dict[Hashable, Yardstick] = field(default_factory=dict)
    _setups: dict[Hashable, Setup] = field(default_factory=dict)
    _stand_ins: dict[Hashable, tuple[Setup, str]] | None = None
    site: SiteMap | None = None
    """Set by `runs`, for a fabric with names. It may serve as a map and not be simulated."""

    def run(self, measurement: Measurement, more: FabricOptions | None = None) -> JudgedRun:
        namer, options = (
            self.site.namer if self.site and self.fabric else None,
            self.options | (more or {}),
        )
        with located(measurement.path, measurement.line):
            key = None if namer else _likeness(measurement, options)
            if (setup := self._setups.get(key)) is None:
                setup = setup_of(measurement, self.fabric, self.gpus, options, namer)
                self._setups |= {key: setup} if key else {}
            setup, stand_in = self._stood_in_for(setup, measurement)
            curve = curve_of(measurement, setup, self.settings, self._curves)
        if (yardstick := self._yardsticks.get(curve.key)) is None:
            yardstick = self._yardsticks[curve.key] = yardstick_of(curve)
        judgement = yardstick.judge(curve.measured_us)
        if (
            measurement.planned
            and (share := min(measurement.planned.uplink_share, 1 / measurement.sharers)) < 1
        ):
            # Anything from its share up to its speed alone is right: the tests may not overlap.
            scale = min(max(share, judgement.fraction_of_expected), 1)
            judgement = yardstick.judge(curve.measured_us * scale)
            note = f"Its round shares the uplinks, so {share:.0%} of the simulated speed will do."
            setup = replace(setup, assumptions=(*setup.assumptions, note))
        return JudgedRun(measurement, setup, curve, yardstick, judgement, stand_in)

    def runs(self, measurements: Sequence[Measurement], on_progress: OnProgress) -> list[JudgedRun]:
        if self.fabric and any(value is not None for value in self.options.values()):
            raise InputError("both a fabric and options to build one were given", "Give only one")
        if self.fabric and self.fabric.names and self.site is None:
            self._learn_servers(self.fabric, measurements)
        if len(measurements) > _MOST_SIMULATED_ON_THEIR_OWN_HOSTS and not self.settings.has_faults:
            self._stand_ins = {}
        runs = []
        for measurement in measurements:
            runs.append(self.run(measurement))
            on_progress("Simulating", len(runs) / len(measurements))
        return runs

    def _learn_servers(self, fabric: Fabric, measurements: Sequence[Measurement]) -> None:
        """A dump or a topology.conf does not say what is in the servers, but the logs do."""
        assert fabric.names
        given = fabric.names.read_with
        can_read_again = given is not None and fabric.path != STDIN
        if can_read_again and (logged := _logged_servers(fabric, measurements)):
            fabric = read_topology(fabric.path or "", **(logged | dict(given or {})))
        self.fabric, self.site = fabric, SiteMap(fabric)
        if given is None or not (fabric.names and fabric.names.cables_are_assumed):
            return
        if not (given.keys() >= {"nic", "nics_per_server"} or self.settings.has_faults):
            # No run is called slow beside NICs that were only assumed.
            others = ("hosts", "server_topo")
            options = {name: value for name, value in given.items() if name not in others}
            if "nics_per_server" in given:  # Or a test of one GPU would get them all.
                options["gpus_per_server"] = fabric.gpus_per_server
            self.fabric, self.options = None, cast(FabricOptions, options)

    def _stood_in_for(self, setup: Setup, measurement: Measurement) -> tuple[Setup, str | None]:
        """Among very many, runs of one or two servers that are cabled alike share a simulation."""
        if self._stand_ins is None or not (self.site and setup.is_by_name) or setup.servers > 2:
            return setup, None
        key = setup.members.shape, self.site.shape_of(setup.members.ravel().tolist())
        first, path = self._stand_ins.setdefault(key, (setup, measurement.path))
        return replace(setup, members=first.members), None if path == measurement.path else path


def _likeness(measurement: Measurement, options: FabricOptions) -> Hashable:
    """Equal for runs that differ only in their times and their hosts. None with debug lines."""
    if measurement.info_lines:
        return None
    order = {host: index for index, host in enumerate(dict.fromkeys(measurement.host_of_rank))}
    stated = [value for name, value in vars(measurement).items() if name not in _OF_ONE_RUN]
    return repr((stated, options)), *map(order.get, measurement.host_of_rank)


def _logged_servers(fabric: Fabric, measurements: Sequence[Measurement]) -> dict[str, Any]:
    logged: dict[str, Any] = {}
    devices = Counter(each.device_name for each in measurements if each.device_name)
    if gpu := gpu_type_of_device(max(devices, key=devices.__getitem__, default="")):
        logged["gpu_type"] = gpu.name
    size = max(max(Counter(each.host_of_rank).values(), default=0) for each in measurements)
    # A run may take only some of a server's GPUs, but hardly just as many as it has NICs.
    if (
        1 < size == fabric.shared_nics_per_server
        or fabric.gpus_per_server < size <= MAX_GPUS_PER_SERVER
    ):
        logged["gpus_per_server"] = size
    return logged


def logs_at(
    paths: StrPath | Sequence[StrPath], collective: str | None, size: str | int | None = None
) -> Logs:
    return read_logs(
        [paths] if isinstance(paths, str | PathLike) else paths,
        None if collective is None else Collective.parse(collective),
        None if size is None else parse_size(size),
    )

"""A measured run, with what it takes to simulate it again under other constants."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from simflow.collectives.library import Library
from simflow.collectives.pattern import CollectiveSchedule
from simflow.collectives.tuning import Tuning, tuning_from
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings, not_modelled_warning
from simflow.engine.simulate import collective_time_us
from simflow.errors import InputError, quoted
from simflow.graph.tasks import Communication, Members
from simflow.hardware.profiles import Profile
from simflow.measure.logs.measurement import Measurement, logged_choices
from simflow.measure.setup import Setup
from simflow.names import Algorithm, Collective, DataType, Engine, Protocol, Reduction
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow.workload.benchmark import benchmark_members, printed_time_us, split_ranks
from simflow.workload.placement import place


@dataclass(frozen=True, eq=False)
class Curve:
    cluster: Cluster
    members: Members
    collective: Collective
    sizes: NDArray[np.int64]
    measured_us: NDArray[np.float64]
    notes: tuple[str, ...] = ()
    """On the log's settings and the placement."""
    logged_choices: Mapping[int, tuple[Algorithm, Protocol]] = field(default_factory=dict)
    """By size, where the log says what NCCL chose."""

    @property
    def library(self) -> Library:
        return self.cluster.library(self.members)

    @property
    def key(self) -> tuple[Library, tuple[type, Collective], bytes]:
        """Equal for runs that have the same simulation: its set-up, its test and its sizes."""
        return self.library, (type(self), self.collective), self.sizes.tobytes()

    def at(self, chosen: NDArray[np.bool_] | slice) -> "Curve":
        return replace(self, sizes=self.sizes[chosen], measured_us=self.measured_us[chosen])

    def on_streams(self) -> "Curve":
        """With the backend that is quick at any size."""
        cluster = self.cluster.with_profile(self.cluster.profile)
        cluster.settings = cluster.settings.replace(engine=Engine.STREAMS)
        return replace(self, cluster=cluster)

    def simulated_us(self, profile: Profile | None = None) -> NDArray[np.float64]:
        cluster = self.cluster.with_profile(profile) if profile else self.cluster
        sent = (Communication(self.collective, self.members, size) for size in self.sizes.tolist())
        return np.array(
            [printed_time_us(collective_time_us(each, cluster)[0], each, cluster) for each in sent]
        )

    def share_of_bandwidth(self, size_bytes: int, of_bytes: int) -> float:
        """The simulated bandwidth at one size over that at another, which may be huge."""
        both = replace(self.on_streams(), sizes=np.array([size_bytes, of_bytes]))
        rates = both.sizes / both.simulated_us()
        return float(rates[0] / rates[1])

    def errors(self, profile: Profile | None = None) -> NDArray[np.float64]:
        """|simulated - measured| / measured, at each size."""
        return np.abs(self.simulated_us(profile) / self.measured_us - 1)

    def algorithms(self) -> set[str]:
        return {schedule.algorithm for schedule in self.schedules(self.cluster.profile)}

    def schedules(self, profile: Profile) -> list[CollectiveSchedule]:
        """Of a run on two ranks or more."""
        found = (
            self.library.schedule(self.collective, size, profile) for size in self.sizes.tolist()
        )
        return [schedule for schedule in found if schedule]


class NicCurve(Curve):
    """Of perftest, whose writes follow each other with no gap and no library."""

    def simulated_us(self, profile: Profile | None = None) -> NDArray[np.float64]:
        network = (profile or self.cluster.profile).network[self.cluster.fabric.nic_kind]
        gbps = 8 * self.library.paths.nic_gbs * network.efficiency
        return np.asarray(self.sizes / (gbps * BYTES_PER_US_PER_GBPS))


def curve_of(
    measurement: Measurement,
    setup: Setup,
    settings: Settings,
    earlier: dict[Hashable, Curve] | None = None,
) -> Curve:
    """With the launch mode, release and `NCCL_*` settings that the log shows, under `settings`.

    Curves made with one `earlier` and the same `settings` share what is solved for a set-up.
    """
    tuning, warnings = _shown_tuning(measurement, setup)
    fabric = setup.fabric if setup.options is None else (setup.fabric.gpus, repr(setup.options))
    key = (fabric, setup.members.shape, setup.members.tobytes(), repr(tuning), *warnings)
    earlier = {} if earlier is None else earlier
    if key in earlier:
        cluster, members, notes = earlier[key].cluster, earlier[key].members, earlier[key].notes
    else:
        # Other hosts of the same fabric share its routes.
        sibling = earlier.get((fabric, repr(tuning))) if setup.is_by_name else None
        cluster = sibling.cluster if sibling else Cluster(setup.fabric, settings, tuning=tuning)
        ranks = setup.members
        if len(ranks) == 1:
            ranks = ranks[0][split_ranks(ranks.size, settings.nccl, cluster.tuning.gpus_per_thread)]
        if not setup.is_by_name:
            placed = place(cluster, int(ranks.max()) + 1)
            ranks, warnings = placed.gpus[ranks], [*warnings, *placed.notes]
        members, notes = benchmark_members(ranks), tuple(warnings)
    factor = setup.collective.bus_factor(members.gpus.shape[1]) if measurement.from_busbw else 1
    earlier[key] = (NicCurve if measurement.nic_under_test else Curve)(
        cluster,
        members,
        setup.collective,
        np.array([row.size_bytes for row in measurement.sizes]),
        np.array([row.time_us for row in measurement.sizes]) * (factor or 1),
        notes,
        logged_choices(measurement, members.gpus.shape[1]),
    )
    if setup.is_by_name:
        earlier.setdefault((fabric, repr(tuning)), earlier[key])
    return earlier[key]


def _shown_tuning(measurement: Measurement, setup: Setup) -> tuple[Tuning, list[str]]:
    tuning = Tuning(
        gpus_per_thread=measurement.gpus_per_thread or 1,
        cuda_graph=measurement.cuda_graph,
        iterations=measurement.iterations or Tuning.iterations,
        average=measurement.average or Tuning.average,
    )
    not_modelled, warnings = [], []
    for name, kind in (("data_type", DataType), ("reduction", Reduction)):
        text = getattr(measurement, name)
        try:
            tuning = replace(tuning, **{name: kind(text)}) if text else tuning  # type: ignore[arg-type]
        except ValueError:
            not_modelled.append(f"the {name.replace('_', ' ')} {quoted(text)}")
    for name, value in measurement.nccl_settings.items():
        if (name, value) == ("NCCL_MNNVL_ENABLE", "0") and not setup.fabric.nvlink_domain:
            continue
        try:
            tuning, unknown = tuning_from({name: value}, tuning)
            not_modelled += unknown
        except InputError as error:
            warnings.append(f"{measurement.path}: ignored the log's {name} ({error.cause}).")
    warnings += not_modelled_warning(not_modelled)
    return tuning.for_version(measurement.nccl_version), warnings

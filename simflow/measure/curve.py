"""A measured run, with what it takes to simulate it again under other constants."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from simflow.collectives.library import Library
from simflow.collectives.pattern import CollectiveSchedule
from simflow.collectives.tuning import Tuning, tuning_from
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings, not_modelled_warning
from simflow.engine.simulate import collective_time_us
from simflow.errors import InputError
from simflow.graph.tasks import Communication, Members
from simflow.hardware.profiles import Profile
from simflow.measure.logs.measurement import Measurement
from simflow.measure.setup import Setup
from simflow.names import Collective
from simflow.workload.benchmark import benchmark_members, split_ranks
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

    @property
    def library(self) -> Library:
        return self.cluster.library(self.members)

    def at(self, chosen: NDArray[np.bool_] | slice) -> "Curve":
        return replace(self, sizes=self.sizes[chosen], measured_us=self.measured_us[chosen])

    def simulated_us(self, profile: Profile | None = None) -> NDArray[np.float64]:
        cluster = self.cluster.with_profile(profile) if profile else self.cluster
        sent = (Communication(self.collective, self.members, size) for size in self.sizes.tolist())
        return np.array([collective_time_us(each, cluster)[0] for each in sent])

    def errors(self, profile: Profile | None = None) -> NDArray[np.float64]:
        """|simulated - measured| / measured, at each size."""
        return np.abs(self.simulated_us(profile) / self.measured_us - 1)

    def reads(self, key: str) -> NDArray[np.bool_]:
        """At which sizes a profile's constant can matter."""
        table, name, *_ = key.split(".")
        fabric, tuning = self.cluster.fabric, self.cluster.tuning
        if table == "kernel":
            return np.array([bool(s and s.costs.kernel == name) for s in self._schedules], np.bool_)
        matters = {
            "gpu": name == fabric.gpu_type.architecture,
            "network": name == fabric.nic_kind and self.library.communicator.spans_domains,
            "host": tuning.gpus_per_thread > 1,
        }
        return np.full(len(self.sizes), matters[table])

    def algorithms(self) -> set[str]:
        return {schedule.algorithm for schedule in self._schedules if schedule}

    @cached_property
    def _schedules(self) -> list[CollectiveSchedule | None]:
        profile = self.cluster.profile
        return [
            self.library.schedule(self.collective, size, profile) for size in self.sizes.tolist()
        ]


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
        cluster, ranks = Cluster(setup.fabric, settings, tuning=tuning), setup.members
        if len(ranks) == 1:
            ranks = ranks[0][split_ranks(ranks.size, settings.nccl, cluster.tuning.gpus_per_thread)]
        placed = place(cluster, int(ranks.max()) + 1)
        members, notes = benchmark_members(placed.gpus[ranks]), (*warnings, *placed.notes)
    earlier[key] = Curve(
        cluster,
        members,
        setup.collective,
        np.array([row.size_bytes for row in measurement.sizes]),
        np.array([row.time_us for row in measurement.sizes]),
        notes,
    )
    return earlier[key]


def _shown_tuning(measurement: Measurement, setup: Setup) -> tuple[Tuning, list[str]]:
    tuning = Tuning(
        gpus_per_thread=measurement.gpus_per_thread or 1, cuda_graph=measurement.cuda_graph
    )
    not_modelled, warnings = [], []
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

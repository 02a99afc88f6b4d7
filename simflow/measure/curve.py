"""A measured run, with what it takes to simulate it again under other constants."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from simflow.collectives.layout import Schedule
from simflow.collectives.library import Library
from simflow.collectives.tuning import Tuning, tuning_from
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings, not_modelled_warning
from simflow.hardware.profiles import Profile
from simflow.measure.measurement import Measurement
from simflow.measure.setup import Setup
from simflow.names import Collective


@dataclass(frozen=True, eq=False)
class Curve:
    cluster: Cluster
    library: Library
    collective: Collective
    sizes: NDArray[np.int64]
    measured_us: NDArray[np.float64]

    def at(self, chosen: NDArray[np.bool_] | slice) -> "Curve":
        return replace(self, sizes=self.sizes[chosen], measured_us=self.measured_us[chosen])

    def simulated_us(self, profile: Profile | None = None) -> NDArray[np.float64]:
        sizes = self.sizes.tolist()
        return np.array(self.cluster.times_us(self.library, self.collective, sizes, profile))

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
    def _schedules(self) -> list[Schedule | None]:
        profile = self.cluster.profile
        return [
            self.library.schedule(self.collective, size, profile) for size in self.sizes.tolist()
        ]


def curve_of(measurement: Measurement, setup: Setup, settings: Settings) -> Curve:
    """With the launch mode, release and `NCCL_*` settings that the log shows, under `settings`."""
    shown = Tuning(
        gpus_per_thread=measurement.gpus_per_thread or 1, cuda_graph=measurement.cuda_graph
    )
    shown, not_modelled = tuning_from(measurement.nccl_settings, shown)
    cluster = Cluster(setup.fabric, settings, tuning=shown.for_version(measurement.nccl_version))
    cluster.warnings += not_modelled_warning(not_modelled)
    return Curve(
        cluster,
        cluster.library(setup.members),
        setup.collective,
        np.array([row.size_bytes for row in measurement.sizes]),
        np.array([row.time_us for row in measurement.sizes]),
    )

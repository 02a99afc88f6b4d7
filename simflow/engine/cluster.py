"""A fabric ready to run collectives: its router, its profile and what has been solved on it."""

from collections.abc import Hashable

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.layout import Schedule
from simflow.collectives.library import schedule_of
from simflow.engine.settings import OnProgress, Settings
from simflow.engine.transfer import LoadedLayout, Transfer
from simflow.hardware.profiles import load_profile
from simflow.names import Collective
from simflow.routing.router import Router
from simflow.topology.fabric import Fabric
from simflow.topology.links import Tier
from simflow.units import BYTES_PER_US_PER_GBPS


class Cluster:
    def __init__(self, fabric: Fabric, settings: Settings, on_progress: OnProgress) -> None:
        self.fabric, self.settings, self.on_progress = fabric, settings, on_progress
        self.profile = load_profile(settings.profile)
        self.router = Router(
            fabric, settings.routing, settings.seed, True, lambda done: on_progress("Routing", done)
        )
        links = self.router.links
        efficiency = np.where(links.tier == Tier.INTRA, 1.0, self.profile.network_efficiency)
        self.capacity = links.gbps * BYTES_PER_US_PER_GBPS * efficiency
        self._nics = np.unique(self.router.nics.nic)
        self._layouts: dict[Hashable, LoadedLayout] = {}

    def schedule(
        self, communicator: Communicator, collective: Collective, size_bytes: int
    ) -> Schedule | None:
        """None if nothing is to be sent."""
        if communicator.ranks == 1 or size_bytes == 0:
            return None
        return schedule_of(communicator, collective, size_bytes, self.profile)

    def transfer(
        self, communicator: Communicator, schedule: Schedule, list_connections: bool = False
    ) -> Transfer:
        key = (communicator, schedule.layout_key)
        known = self._layouts.get(key)
        if known is None or (list_connections and known.layout.connections is None):
            known = LoadedLayout(schedule.lay_out(list_connections), self.capacity, self._nics)
            self._layouts[key] = known
        return Transfer(known, schedule)

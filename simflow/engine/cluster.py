"""A fabric as a job finds it: with its faults, its routing and its collective library."""

from collections.abc import Hashable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from cachetools import LRUCache

from simflow.collectives.communicator import Communicator
from simflow.collectives.library import Library
from simflow.collectives.simai import SimaiLibrary
from simflow.collectives.tuning import Tuning
from simflow.engine.patterns import Patterns
from simflow.engine.settings import (
    OnProgress,
    Settings,
    congestion_of,
    ignore_progress,
    simai_profile_of,
    tuning_of,
    with_usual_routing,
)
from simflow.engine.transfer import FlowTransfer, PipelinedTransfer, Transfer
from simflow.errors import InputError
from simflow.graph.tasks import Communication, Members
from simflow.hardware.congestion import Congestion
from simflow.hardware.profiles import (
    DEFAULT_PROFILE,
    Profile,
    SimaiProfile,
    changes_from_built_in,
    load_profile,
)
from simflow.names import Engine, NicKind, Routing
from simflow.routing.router import Router
from simflow.topology.blame import Blame
from simflow.topology.connectivity import Zones, zones_of
from simflow.topology.fabric import Fabric
from simflow.topology.faults import DamagedFabric, healthy, with_faults
from simflow.topology.links import Links, links_of, with_pcie_links
from simflow_native.jit import Floats

_MOST_COMMUNICATORS = 32  # Of the whole fabric's size; more of smaller ones are kept.
_MOST_TRANSFERS = 256  # For each communicator.
_MOST_SLOWDOWNS = 1 << 14
_OF_DRAGONFLIES = (Routing.ADAPTIVE, Routing.MINIMAL)
_RAILED = (NicKind.IB, NicKind.ROCE)


class _Solved(NamedTuple):
    """What has been worked out for one communicator."""

    library: Library
    patterns: Patterns
    transfers: LRUCache[Hashable, Transfer]


class Cluster:
    """Each part is made when it is first needed, and serves every later graph on this cluster.

    `tuning` holds what a log shows of NCCL's settings; `settings` override it. `profile` is the
    file that they name, if it has been read.
    """

    def __init__(
        self,
        fabric: Fabric,
        settings: Settings,
        on_progress: OnProgress = ignore_progress,
        tuning: Tuning | None = None,
        profile: Profile | None = None,
    ) -> None:
        self.settings = with_usual_routing(settings, fabric.switches_per_group is not None)
        self.on_progress = on_progress
        self._given_fabric, self._given_tuning, self._given_profile = fabric, tuning, profile
        self._tenants: Mapping[Members, Cluster] = {}
        self._solved: LRUCache[Members, _Solved] = LRUCache(
            _MOST_COMMUNICATORS * fabric.gpus,
            lambda solved: min(solved.library.communicator.by_rank.size, fabric.gpus),
        )
        self.slowdowns: LRUCache[Hashable, float] = LRUCache(_MOST_SLOWDOWNS)
        """How much each transfer has been found to be slowed by each set of others."""

    @cached_property
    def fabric(self) -> Fabric:
        return with_faults(self._given_fabric, self.settings, self.settings.seed)

    @cached_property
    def gpu_speed(self) -> Floats | None:
        """Per GPU. None if no GPU is slow."""
        if isinstance(self.fabric, DamagedFabric) and self.fabric.gpu_speed.min() < 1:
            return self.fabric.gpu_speed
        return None

    @cached_property
    def links(self) -> Links:
        return with_pcie_links(self.fabric, links_of(self.fabric))

    @cached_property
    def blame(self) -> Blame:
        return Blame(self.fabric, self.links)

    @cached_property
    def simai(self) -> SimaiProfile | None:
        """Set under the `simai` profile, which leaves to `profile` only what SimAI cannot run."""
        return simai_profile_of(self.settings)[0]

    @cached_property
    def profile(self) -> Profile:
        name = DEFAULT_PROFILE if self.simai else self.settings.profile
        return self._given_profile or load_profile(name)

    @cached_property
    def congestion(self) -> Congestion | None:
        """Set under the packet engine."""
        congestion, is_adaptive = (
            congestion_of(self.settings)[0],
            self.settings.routing is Routing.ADAPTIVE,
        )
        if congestion and is_adaptive and self._given_fabric.switches_per_group:
            raise InputError(
                "a dragonfly's detours need virtual channels, which the packet engine lacks",
                "Add --routing minimal, or use --engine streams",
            )
        return congestion

    @cached_property
    def zones(self) -> Zones:
        fabric = healthy(self._given_fabric)
        return zones_of(fabric, links_of(fabric))

    @cached_property
    def tuning(self) -> Tuning:
        asked, nic_kind = self._asked_tuning[0], self.fabric.nic_kind
        if self.profile.version == 1:  # Its constants were fitted under these rules.
            asked = replace(asked, plugin=False, release=max(asked.release or (0, 0), (2, 29)))
        return replace(
            asked,
            sharp=asked.sharp and nic_kind is NicKind.IB,
            pat=asked.pat and nic_kind is not NicKind.TCPX,  # Its plugin runs on the GPU.
            # Only these two have rails to cross. Elsewhere a ring keeps to the fabric's stand-ins.
            cross_nic=2 if asked.cross_nic and nic_kind not in _RAILED else asked.cross_nic,
        )

    @cached_property
    def _asked_tuning(self) -> tuple[Tuning, list[str]]:
        return (Tuning(), []) if self.simai else tuning_of(self.settings, self._given_tuning)

    @cached_property
    def router(self) -> Router:
        """For the library, which may relay through GPUs."""
        return replace(self.wire_router, gpus_relay=True, queue_pairs=self.tuning.queue_pairs)

    @cached_property
    def wire_router(self) -> Router:
        """For bare flows."""
        settings, on_progress = self.settings, partial(self.on_progress, "Routing")
        return Router(
            self.fabric, self.links, settings.routing, settings.seed, on_progress=on_progress
        )

    @cached_property
    def notes(self) -> list[str]:
        """On settings that have no effect here."""
        fabric, notes = self.fabric, [*self._asked_tuning[1], *simai_profile_of(self.settings)[1]]
        notes += congestion_of(self.settings)[1]
        if not self.simai and str(self.settings.profile) != DEFAULT_PROFILE:
            notes += _other_hardware_notes(self.profile, fabric)
            if self.profile.version == 1:
                notes.append(
                    "The profile has format 1, so it is simulated as it was fitted, with that "
                    "format's constants. Calibrate without it to get the current model."
                )
        if self._asked_tuning[0].sharp and not self.tuning.sharp:
            notes.append(f"SHARP needs InfiniBand, so it is off on {fabric.nic_kind}.")
        if self.congestion and fabric.nic_kind is not NicKind.ROCE and not self.simai:
            notes.append(
                f"Packets follow RoCE's PFC and rate control. The fabric's NICs are of the kind "
                f"{fabric.nic_kind}, whose own flow control is not modelled."
            )
        if fabric.switches_per_group and self.settings.routing not in _OF_DRAGONFLIES:
            notes.append(
                f"--routing {self.settings.routing} takes only the paths of fewest links, which "
                "serve a dragonfly badly. Slingshot routes as --routing adaptive."
            )
        if self.simai and self.gpu_speed is not None:
            notes.append("The simai profile has no kernels, so slow GPUs slow only compute.")
        return notes

    def with_seed(self, seed: int) -> "Cluster":
        """Unless the seed chooses faults, the two share their links and distances."""
        settings, fabric = self.settings.replace(seed=seed), healthy(self._given_fabric)
        own = Cluster(fabric, settings, profile=self.profile)
        if fabric is self._given_fabric and not settings.fail_fraction:
            own.fabric, own.links, own.blame = self.fabric, self.links, self.blame
            own.router = self.router.with_seed(seed).with_queue_pairs(own.tuning.queue_pairs)
        return own

    def with_routing(self, routing: Routing) -> "Cluster":
        settings = self.settings.replace(routing=routing)
        return Cluster(self._given_fabric, settings, profile=self.profile)

    def with_engine(self, engine: Engine) -> "Cluster":
        """It shares all that this one has worked out."""
        own = copy(self)
        own.settings = self.settings.replace(engine=engine)
        own.congestion = congestion_of(own.settings)[0]
        return own

    def with_profile(self, profile: Profile) -> "Cluster":
        """Under other constants. Routes do not depend on them, so the two share those."""
        own = copy(self)
        own.profile, own.router = profile, self.router
        return own

    def for_tenant(self, settings: Settings, profile: Profile | None) -> "Cluster":
        """The same links and routes, for a job with library settings of its own."""
        own = Cluster(self._given_fabric, settings, self.on_progress, profile=profile)
        own.fabric, own.links, own.blame = self.fabric, self.links, self.blame
        own.router = self.router.with_queue_pairs(own.tuning.queue_pairs)
        return own

    def shared_by(self, tenants: Mapping[Members, "Cluster"]) -> "Cluster":
        """With each of these communicators run as its tenant runs it."""
        own = copy(self)
        own._tenants = tenants
        return own

    def library(self, members: Members) -> Library:
        return self._tenants.get(members, self)._solved_for(members).library

    def transfer(self, communication: Communication) -> Transfer | None:
        """What the library makes of a communication. None if it sends nothing."""
        tenant = self._tenants.get(communication.members, self)
        library, patterns, transfers = tenant._solved_for(communication.members)
        schedule = library.schedule(
            communication.collective,
            communication.size_bytes,
            tenant.profile,
            communication.pair_bytes,
        )
        if schedule is None:
            return None
        if (transfer := transfers.get(key := schedule.key)) is None:
            kind = FlowTransfer if schedule.packets else PipelinedTransfer
            transfer = transfers[key] = kind(schedule, patterns)
        return transfer

    def _solved_for(self, members: Members) -> _Solved:
        if (solved := self._solved.get(members)) is None:
            communicator = Communicator(self.router, members)
            if self.simai:
                library: Library = SimaiLibrary(communicator, self.simai)
            else:
                library = Library(communicator, self.tuning)
            solved = _Solved(
                library, Patterns(communicator, self.gpu_speed), LRUCache(_MOST_TRANSFERS)
            )
            self._solved[members] = solved
        return solved


def _other_hardware_notes(profile: Profile, fabric: Fabric) -> list[str]:
    changed = {tuple(key.split(".")[:2]) for key in changes_from_built_in(profile)}
    notes = []
    for table, own in (("gpu", fabric.gpu_type.architecture), ("network", fabric.nic_kind)):
        named = sorted(name for kind, name in changed if kind == table)
        if named and own not in named:
            notes.append(
                f"The profile has [{table}.{named[0]}] but no [{table}.{own}], which this fabric "
                "needs, so built-in values were used for that."
            )
    return notes

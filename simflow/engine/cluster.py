"""A fabric ready to run collectives: its router, its library and what has been solved on it."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from simflow.collectives.communicator import Communicator
from simflow.collectives.library import Library
from simflow.collectives.pattern import CollectiveSchedule
from simflow.collectives.simai import SimaiLibrary
from simflow.collectives.tuning import Tuning
from simflow.engine.backends.streams import Sharing
from simflow.engine.flow_transfer import FlowTransfer
from simflow.engine.loads import LoadedPattern
from simflow.engine.settings import (
    OnProgress,
    Settings,
    ignore_progress,
    simai_profile_of,
    tuning_of,
)
from simflow.engine.transfer import PipelinedTransfer, Transfer
from simflow.hardware.profiles import DEFAULT_PROFILE, Profile, changes_from_built_in, load_profile
from simflow.names import Collective, Group, NicKind
from simflow.routing.router import Router
from simflow.topology.blame import Blame
from simflow.topology.fabric import Fabric
from simflow.topology.faults import healthy, with_faults
from simflow.workload.graph import OpGraph, parts_of
from simflow.workload.groups import ParallelLayout
from simflow.workload.placement import Allocator, Placed
from simflow.workload.stragglers import gpu_speeds, with_slow_copies
from simflow_native.jit import Ints

_MOST_LIBRARIES = 32
_MOST_TRANSFERS = 256


class _Solved(NamedTuple):
    layouts: dict[Hashable, LoadedPattern]
    transfers: dict[Hashable, Transfer]


class Cluster:
    """`tuning` holds what a log shows of NCCL's settings; `settings` override it. `profile` is the
    file that they name, if it has been read."""

    def __init__(
        self,
        fabric: Fabric,
        settings: Settings,
        on_progress: OnProgress = ignore_progress,
        tuning: Tuning | None = None,
        profile: Profile | None = None,
    ) -> None:
        fabric = with_faults(fabric, settings, settings.seed)
        self.fabric, self.settings, self.on_progress = fabric, settings, on_progress
        self.simai, simai_warnings = simai_profile_of(settings)
        """Set under the `simai` profile, which leaves to `profile` only what SimAI cannot run."""
        self.profile = profile or load_profile(DEFAULT_PROFILE if self.simai else settings.profile)
        self.tuning, self.warnings = (Tuning(), []) if self.simai else tuning_of(settings, tuning)
        self.warnings += simai_warnings
        if not self.simai and str(settings.profile) != DEFAULT_PROFILE:
            self.warnings += _other_hardware_warning(self.profile, fabric)
        if self.tuning.sharp and fabric.nic_kind is not NicKind.IB:
            self.tuning = replace(self.tuning, sharp=False)
            self.warnings.append(f"SHARP needs InfiniBand, so it is off on {fabric.nic_kind}.")
        if self.simai and gpu_speeds(fabric) is not None:
            self.warnings.append(
                "The simai profile has no kernels, so slow GPUs slow only compute."
            )
        self.router = Router(
            fabric,
            settings.routing,
            settings.seed,
            gpus_relay=True,
            queue_pairs=self.tuning.queue_pairs,
            on_progress=lambda done: self.on_progress("Routing", done),
        )
        self.sharing = Sharing(self.router.links.bytes_per_us)
        self._libraries: dict[Hashable, Library] = {}
        self._solved: WeakKeyDictionary[Library, _Solved] = WeakKeyDictionary()
        self._placed: dict[int, Placed] = {}

    def with_seed(self, seed: int) -> "Cluster":
        settings = self.settings.replace(seed=seed)
        return Cluster(healthy(self.fabric), settings, profile=self.profile)

    @property
    def job_gpus(self) -> int:
        """For a job with no size of its own: all of the fabric or of the host file."""
        settings = self.settings
        return settings.job_gpus or Allocator(self.fabric, 0).offered_gpus(settings.placement)

    def placed(self, gpus: int) -> Placed:
        """Where a job of that many GPUs runs."""
        if gpus not in self._placed:
            allocator = Allocator(self.fabric, self.settings.seed)
            self._placed[gpus] = allocator.take(self.settings.placement, gpus)
        return self._placed[gpus]

    def for_job(self, placed: Placed) -> "Cluster":
        """The same fabric and router, for a job that has been given its place."""
        own = copy(self)
        own._placed, own._libraries = {len(placed.gpus): placed}, {}
        own.settings = self.settings.replace(job_gpus=len(placed.gpus))
        return own

    @cached_property
    def blame(self) -> Blame:
        return Blame(self.fabric, self.router.links)

    def library(self, members: Ints, kind: Group | None = None, parts: int = 1) -> Library:
        """For groups of the GPUs in each row of `members`."""
        communicator = Communicator(self.router, members, kind, parts)
        if self.simai:
            return SimaiLibrary(communicator, self.simai)
        return Library(communicator, self.tuning)

    def library_for(self, layout: ParallelLayout, group: Group, parts: int) -> Library:
        key = (layout.identity(group), parts)
        gpus = self.placed(layout.gpus).gpus
        return self.kept_library(
            key, lambda: self.library(gpus[layout.members(group)], group, parts)
        )

    def kept_library(self, key: Hashable, make: Callable[[], Library]) -> Library:
        """Kept, with all that has been solved for it, for later work on the same groups."""
        self._libraries[key] = library = self._libraries.pop(key, None) or make()
        if len(self._libraries) > _MOST_LIBRARIES:
            del self._libraries[next(iter(self._libraries))]
            self.sharing.forget()
        return library

    def libraries(self, layout: ParallelLayout, graph: OpGraph) -> dict[Group, Library]:
        groups = dict.fromkeys(each.group for each in graph.communications)
        return {
            group: self.library_for(layout, group, parts_of(group, graph.stages, graph.copies))
            for group in groups
        }

    def loaded(self, library: Library, schedule: CollectiveSchedule) -> LoadedPattern:
        layouts, parts = self._solved_for(library).layouts, library.communicator.parts
        if schedule.pattern_key not in layouts:
            layouts[schedule.pattern_key] = LoadedPattern(
                with_slow_copies(schedule.lay_out(), library.communicator), self.router.links, parts
            )
        return layouts[schedule.pattern_key]

    def transfer(self, library: Library, schedule: CollectiveSchedule) -> Transfer:
        kind = FlowTransfer if schedule.packets else PipelinedTransfer
        return kind(self.loaded(library, schedule), schedule)

    def kept_transfer(self, library: Library, schedule: CollectiveSchedule) -> Transfer:
        transfers, key = self._solved_for(library).transfers, schedule.key
        if key not in transfers:
            if len(transfers) >= _MOST_TRANSFERS:
                transfers.clear()
            transfers[key] = self.transfer(library, schedule)
        return transfers[key]

    def _solved_for(self, library: Library) -> _Solved:
        return self._solved.setdefault(library, _Solved({}, {}))

    def times_us(
        self,
        library: Library,
        collective: Collective,
        sizes: Sequence[int],
        profile: Profile | None = None,
    ) -> list[float]:
        """What a benchmark would measure, as streams and with no explanation: for fitting."""
        times = [0.0] * len(sizes)
        for index, size in enumerate(sizes):
            if schedule := library.schedule(collective, size, profile or self.profile):
                transfer = self.transfer(library, schedule)
                times[index] = float(transfer.lead_us[0] + transfer.alone_us[0])
        return times


def _other_hardware_warning(profile: Profile, fabric: Fabric) -> list[str]:
    changed = {tuple(key.split(".")[:2]) for key in changes_from_built_in(profile)}
    warnings = []
    for table, own in (("gpu", fabric.gpu_type.architecture), ("network", fabric.nic_kind)):
        named = sorted(name for kind, name in changed if kind == table)
        if named and own not in named:
            warnings.append(
                f"The profile has [{table}.{named[0]}] but no [{table}.{own}], which this fabric "
                "needs, so built-in values were used for that."
            )
    return warnings

"""Does what NCCL does with a collective: chooses an algorithm and protocol, and schedules it."""

from functools import cached_property, partial

from cachetools import LRUCache

from simflow.collectives import pipelined
from simflow.collectives.communicator import Communicator
from simflow.collectives.context import Context
from simflow.collectives.direct import direct_schedule
from simflow.collectives.paths import Paths, search_paths
from simflow.collectives.pattern import CollectiveSchedule
from simflow.collectives.plugins import Choice
from simflow.collectives.tuner import estimate_us, possible_choices
from simflow.collectives.tuning import Tuning
from simflow.errors import InputError
from simflow.hardware.profiles import Profile
from simflow.names import Algorithm, Collective, Protocol
from simflow_native.jit import Floats

DIRECT_COLLECTIVES = (Collective.ALLTOALL, Collective.SENDRECV)
_MOST_SCHEDULES = 64


class Library:
    """NCCL on one communicator."""

    def __init__(self, communicator: Communicator, tuning: Tuning) -> None:
        self.communicator, self.tuning = communicator, tuning
        self.notes: dict[Collective, str] = {}
        """For each collective that did not run as was asked: what was done, and why."""
        self._choices: dict[tuple[Collective, int], Choice] = {}
        self._candidates: dict[Collective, list[Choice]] = {}
        self._schedules: LRUCache[tuple[Collective, int], tuple[Profile, CollectiveSchedule]]
        self._schedules = LRUCache(_MOST_SCHEDULES)

    @cached_property
    def paths(self) -> Paths:
        return search_paths(self.communicator, self.tuning)

    def as_usual(self) -> "Library | None":
        """As it would plan on the usual hardware, if that differs. See `search_paths`."""
        usual = Library(self.communicator, self.tuning)
        usual.paths = search_paths(self.communicator, self.tuning, as_usual=True)
        return None if usual.paths == self.paths else usual

    def schedule(
        self,
        collective: Collective,
        size_bytes: int,
        profile: Profile,
        pair_bytes: Floats | None = None,
    ) -> CollectiveSchedule | None:
        """None if nothing is to be sent. See `Communication` for `pair_bytes`."""
        if self.communicator.ranks == 1 or size_bytes == 0:
            return None
        if pair_bytes is not None:
            if collective not in DIRECT_COLLECTIVES:
                raise InputError(f"{collective} has one size, not one for each pair")
            return self._scheduled(collective, size_bytes, profile, pair_bytes)
        known = self._schedules.get(key := (collective, size_bytes))
        if known is None or known[0] is not profile:
            known = self._schedules[key] = profile, self._scheduled(*key, profile, None)
        return known[1]

    def _scheduled(
        self, collective: Collective, size_bytes: int, profile: Profile, pair_bytes: Floats | None
    ) -> CollectiveSchedule:
        context = Context(
            self.communicator, self.paths, self.tuning, profile, collective, size_bytes
        )
        if collective in DIRECT_COLLECTIVES:
            if collective in self.tuning.algorithms or collective in self.tuning.protocols:
                self._note_unmet(collective, "it has no choice of algorithm or protocol")
            return direct_schedule(context, pair_bytes)
        algorithm, protocol = self.choose(collective, size_bytes, profile)
        if collective.is_rooted:
            return pipelined.chain_schedule(context, protocol)
        if algorithm is Algorithm.RING:
            return pipelined.ring_schedule(context, protocol)
        if algorithm is Algorithm.PAT:
            return pipelined.pat_schedule(context)
        if algorithm in (Algorithm.NVLS, Algorithm.NVLS_TREE):
            return pipelined.nvls_schedule(context, algorithm)
        return pipelined.tree_schedule(context, algorithm, protocol)

    def choose(
        self, collective: Collective, size_bytes: int, profile: Profile | None = None
    ) -> Choice:
        """What the profile's site was seen to choose, or else what the tuner would."""
        shape = (self.paths.ranks, self.paths.servers)
        seen = profile.choice_at(collective, *shape, size_bytes) if profile else None
        if seen in (candidates := self.candidates(collective)):
            return Choice(*seen)
        if (collective, size_bytes) not in self._choices:
            tuned = self.paths.plugin.choice(collective, *shape, size_bytes)
            self._choices[collective, size_bytes] = min(
                [tuned] if tuned and tuned in candidates else candidates,
                key=partial(estimate_us, self.paths, self.tuning, collective, size_bytes),
            )
        return self._choices[collective, size_bytes]

    def cannot_run(self, collective: Collective) -> str | None:
        """Why none of the allowed algorithms and protocols can run this collective, if so."""
        if collective in DIRECT_COLLECTIVES or self._allowed(collective):
            return None
        possible = possible_choices(self.paths, collective, self.tuning)
        names = ", ".join(dict.fromkeys(choice.algorithm for choice in possible))
        protocols = ", and only tree and ring have LL and LL128"
        return f"here it can use {names}{protocols if collective in self.tuning.protocols else ''}"

    def _note_unmet(self, collective: Collective, reason: str) -> None:
        self.notes[collective] = (
            f"The forced algorithm or protocol does not apply to {collective}: {reason}."
        )

    def _allowed(self, collective: Collective) -> list[Choice]:
        algorithms = self.tuning.algorithms.get(collective, Algorithm)
        protocols = self.tuning.protocols.get(collective, Protocol)
        possible = possible_choices(self.paths, collective, self.tuning)
        return [c for c in possible if c.algorithm in algorithms and c.protocol in protocols]

    def candidates(self, collective: Collective) -> list[Choice]:
        if collective not in self._candidates:
            self._candidates[collective] = self._allowed(collective) or self._rings(collective)
        return self._candidates[collective]

    def _rings(self, collective: Collective) -> list[Choice]:
        self._note_unmet(collective, f"{self.cannot_run(collective)}; ring was used")
        possible = possible_choices(self.paths, collective, self.tuning)
        rings = [choice for choice in possible if choice.algorithm is Algorithm.RING]
        protocols = self.tuning.protocols.get(collective, Protocol)
        return [choice for choice in rings if choice.protocol in protocols] or rings

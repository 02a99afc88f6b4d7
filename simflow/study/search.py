"""Finds the fastest layouts that fit in memory, by branch and bound.

A family is opened into its layouts. A layout is checked for memory, bounded more and more closely,
and then simulated. Whatever has the lowest bound takes its next step, until no bound is below the
plans in hand.
"""

import heapq
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import count
from math import inf

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, ignore_progress
from simflow.engine.training_step import TrainingStep
from simflow.errors import InputError
from simflow.study.bounds import LayerTimes, PipelineBound, Staging, step_bound_us
from simflow.study.candidates import Candidates
from simflow.study.layouts import Space, Values
from simflow.study.message_times import MessageTimes
from simflow.training.chunks import Chunks, Slot
from simflow.training.constants import Constants

_ROUNDING = 1 - 1e-9
# Layouts that differ only in recompute and ZeRO stage are kin, and only the fastest is listed.
_KIN = ("tp", "cp", "ep", "pp", "vpp", "schedule", "micro_batch")
_STAGED_BY = ("pp", "vpp", "schedule", "sp_splits", "recompute")


class Search:
    def __init__(self, cluster: Cluster, space: Space, constants: Constants) -> None:
        self._cluster, self._space, self._constants = cluster, space, constants
        self._candidates, self._times = Candidates(cluster, space, constants), MessageTimes(cluster)
        self._stagings: dict[Hashable, Staging] = {}
        self._waiting: list[tuple[float, int, Callable[[], None]]] = []
        self._turn = count()
        self._found: dict[Hashable, TrainingStep] = {}
        self._refusal: InputError | None = None
        self.considered = self.simulated = self.too_large = 0

    @property
    def refusal(self) -> InputError | None:
        """Why one layout cannot run."""
        return self._refusal or self._candidates.first_refusal

    def best(self, top: int, on_progress: OnProgress = ignore_progress) -> list[TrainingStep]:
        for family in self._space.families():
            if members := sum(1 for _ in self._space.members(family)):
                self.considered += members
                if plain := self._candidates.unpipelined(family):
                    bound_us, layers = self.family_bound(plain)
                    self._wait(bound_us, self._open, family, layers)
        limit_us, least_us = inf, self._waiting[0][0] if self._waiting else 0.0
        while self._waiting and self._waiting[0][0] * _ROUNDING < limit_us:
            bound_us, _, next_step = heapq.heappop(self._waiting)
            on_progress("Planning", max(bound_us - least_us, 0) / (limit_us - least_us + 1))
            next_step()
            if len(self._found) >= top:
                ranked = sorted(self._found.items(), key=lambda pair: pair[1].time_us)[:top]
                self._found, limit_us = dict(ranked), ranked[-1][1].time_us
        return sorted(self._found.values(), key=lambda step: step.time_us)

    def family_bound(self, plain: list[Chunks]) -> tuple[float, list[LayerTimes]]:
        """If the work were spread evenly, with no bubble and no DP traffic."""
        job, slots = plain[0].job, plain[0].contents[0]
        if self._space.fixed.get("recompute_early"):  # A pipeline then keeps its last layer.
            slots = tuple(Slot(slot.kind) for slot in slots)
        layers = [LayerTimes(each, self._times.rough_us) for each in plain]
        batches = self._space.global_batch / job.batch.micro_batch / job.parallel.dp
        return batches * min(each.work_us(slots) for each in layers), layers

    def pipeline_bound(self, member: Values, layers: list[LayerTimes]) -> PipelineBound | None:
        """Most layouts get no further, so a job is made only for a staging that is new."""
        key = tuple(member[name] for name in _STAGED_BY)
        if key not in self._stagings:
            if (chunks := self._candidates.chunks_of(member)) is None:
                return None
            self._stagings[key] = Staging.of(chunks)
        bounds = [
            each.pipeline_bound(self._stagings[key], member["micro_batches"]) for each in layers
        ]
        return PipelineBound(*map(min, zip(*bounds, strict=True)))

    def closer_bounds_us(self, chunks: Chunks, passes: PipelineBound) -> Iterator[float]:
        """Each costs more to find than the one before."""
        times, batches = self._times, chunks.job.batch.micro_batches
        yield step_bound_us(chunks, passes, times.rough_us)
        passes = LayerTimes(chunks, times.exact_us).pipeline_bound(Staging.of(chunks), batches)
        yield step_bound_us(chunks, passes, times.rough_us)
        yield step_bound_us(chunks, passes, times.exact_us)

    def _wait(self, bound_us: float, step: Callable[..., None], *arguments: object) -> None:
        next_step: Callable[[], None] = partial(step, *arguments)
        heapq.heappush(self._waiting, (bound_us, next(self._turn), next_step))

    def _open(self, family: Values, layers: list[LayerTimes]) -> None:
        for member in self._space.members(family):
            if passes := self.pipeline_bound(member, layers):
                self._wait(max(passes), self._check, member, passes)

    def _check(self, member: Values, passes: PipelineBound) -> None:
        if (chunks := self._candidates.chunks_of(member)) is None:
            return
        if self._candidates.may_fit(chunks):
            kin = tuple(member[name] for name in _KIN)
            self._narrow(kin, chunks, max(passes), self.closer_bounds_us(chunks, passes))
        else:
            self.too_large += 1

    def _narrow(
        self, kin: Hashable, chunks: Chunks, bound_us: float, closer_us: Iterator[float]
    ) -> None:
        rival_us = self._found[kin].time_us if kin in self._found else inf
        if bound_us * _ROUNDING >= rival_us:
            return
        try:
            if (next_us := next(closer_us, None)) is not None:
                bound_us = max(bound_us, next_us)
                self._wait(bound_us, self._narrow, kin, chunks, bound_us, closer_us)
                return
            step = TrainingStep(self._cluster, chunks.job, self._constants)
        except InputError as error:  # It is over one of the engine's limits, or a fault cuts it.
            self._refusal = self._refusal or error
            return
        self.simulated += 1
        if not self._candidates.fits(step.chunks, step.order):
            self.too_large += 1
        elif step.time_us < rival_us:
            self._found[kin] = step

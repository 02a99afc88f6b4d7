"""Finds the fastest layouts that fit in memory, by branch and bound.

A family is opened into its pipelines, and a pipeline into its shardings. A layout is checked for
memory, bounded more and more closely, and then simulated. Whatever has the lowest bound goes on to
its next check, until no bound is below the plans in hand. More recompute is never below a layout's
bound, so it is tried only once the layout has failed to fit or has been simulated.
"""

import heapq
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import count
from math import inf
from operator import itemgetter
from typing import Any

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, ignore_progress
from simflow.errors import InputError
from simflow.study.plan.bounds import (
    Gathering,
    LayerTimes,
    LayoutFamily,
    MessageTimes,
    PipelineBound,
    SlowRank,
    Staging,
    TimeOf,
    step_bound_us,
    uncontended_us,
)
from simflow.study.plan.candidates import Candidates
from simflow.study.plan.layouts import Space, Values
from simflow.training.model.roofline import Constants
from simflow.training.options import PipelineSchedule
from simflow.training.pipeline.chunks import Chunks
from simflow.training.step import TrainingStep, simulate_step
from simflow.workload.placement import Placed

KIN = ("tp", "cp", "ep", "pp", "vpp", "schedule", "micro_batch")
"""Of the layouts that agree in these, only the fastest is listed."""
SLACK = 0.999
"""A shorter message moves the host's gaps about, which can put a bound a hair above the time."""

_USUAL_RISE = 0.2  # From the lowest bound to the plans. It only paces the progress bar.
_kin_of = itemgetter(*KIN)
_staged_by = itemgetter("pp", "vpp", "schedule", "sp_splits", "recompute")
_gathered_by = itemgetter("tp", "ep", "expert_tp", "zero", "dp_replicate")


class LayoutSearch:
    def __init__(
        self, cluster: Cluster, space: Space, constants: Constants, placed: Placed
    ) -> None:
        self._cluster, self.space, self._constants = cluster, space, constants
        self._placed, self._times = placed, MessageTimes(cluster, placed)
        self._slow, self._candidates = (
            SlowRank.of(cluster, placed),
            Candidates(cluster, space, constants),
        )
        self._families: dict[Hashable, LayoutFamily | None] = {}
        self._stagings: dict[Hashable, Staging] = {}
        self._gatherings: dict[Hashable, Gathering] = {}
        self._known: dict[Hashable, Any] = {}
        self._waiting: list[tuple[float, int, Callable[[], None]]] = []
        self._turn = count()
        self._found: dict[Hashable, TrainingStep] = {}
        self._refusal: InputError | None = None
        self.considered = self.simulated = self.unsimulated = 0
        self.ran_out_of_memory = False

    @property
    def refusal(self) -> InputError | None:
        """Why one layout cannot run."""
        return self._refusal or self._candidates.first_refusal

    def best(self, top: int, on_progress: OnProgress = ignore_progress) -> list[TrainingStep]:
        space = self.space
        for choices in space.families():
            by_pairing: dict[bool, list[tuple[Values, list[Values]]]] = {}
            for pipeline, shardings in space.pipelines(choices):
                self.considered += len(shardings) * len(space.rungs(pipeline))
                by_pairing.setdefault(runs_pairs(pipeline), []).append((pipeline, shardings))
            if by_pairing and (family := self.family_of(choices | space.rungs({})[0])):
                for pairs, pipelines in by_pairing.items():
                    self._wait(family.computing_us(), self._time, family, pairs, choices, pipelines)
            on_progress("Planning", 0.0)
        limit_us, least_us = inf, self._waiting[0][0] if self._waiting else 0.0
        risen_us = 0.0
        while self._waiting and self._waiting[0][0] * SLACK < limit_us:
            bound_us, _, work = heapq.heappop(self._waiting)
            risen_us = max(risen_us, bound_us - least_us)
            left_us = min(limit_us - least_us - risen_us, _USUAL_RISE * least_us)
            on_progress("Planning", risen_us / (risen_us + max(left_us, 1)))
            work()
            if len(self._found) >= top:
                ranked = sorted(self._found.items(), key=lambda pair: pair[1].time_us)[:top]
                self._found, limit_us = dict(ranked), ranked[-1][1].time_us
        return sorted(self._found.values(), key=lambda step: step.time_us)

    def family_of(self, choices: Values) -> LayoutFamily | None:
        """`choices` include a rung. None if `train` would refuse the layers."""
        if (key := tuple(choices.values())) not in self._families:
            plain = self._candidates.unpipelined(choices)
            self._families[key] = (
                LayoutFamily(self.space, plain, self._times.rough, self._slow, self._known)
                if plain
                else None
            )
        return self._families[key]

    def staging_of(self, member: Values) -> Staging | None:
        """Most layouts get no further than this, so a job is made only if it is new."""
        key = _staged_by(member), member.get("chunk_layers"), member.get("mtp_before_head")
        if key not in self._stagings and (chunks := self._candidates.chunks_of(member)):
            self._stagings[key] = Staging.of(chunks)
        return self._stagings.get(key)

    def closer_bounds_us(self, chunks: Chunks, passes: PipelineBound) -> Iterator[float]:
        """Each costs more to find than the one before."""
        job, times = chunks.job, self._times
        yield step_bound_us(chunks, passes, times.rough)
        yield self._on_first_stage(chunks, times.rough).sharded_us()
        exact = LayerTimes(chunks, times.exact, self._slow)
        passes = exact.pipeline_bound(Staging.of(chunks), job.batch.micro_batches, job.runs_pairs)
        yield step_bound_us(chunks, passes, times.rough)
        if job.pipeline.schedule.is_zero_bubble:  # Its order follows from a simulation.
            yield max(
                step_bound_us(chunks, passes, times.exact),
                self._on_first_stage(chunks, times.exact).sharded_us(),
            )
        else:
            yield uncontended_us(chunks, self._placed, times.exact, self._slow)

    def sharded_bound_us(self, member: Values, passes: PipelineBound) -> float:
        """With FSDP's traffic, which many layouts have in common."""
        if member["pp"] > 1 or not self.space.data_parallel(member["zero"]).gathers_layers:
            return max(passes)
        if (key := _gathered_by(member)) not in self._gatherings:
            if (chunks := self._candidates.chunks_of(member)) is None:
                return max(passes)
            self._gatherings[key] = self._on_first_stage(chunks, self._times.exact).gathering()
        return self._gatherings[key].bound_us(passes, member["micro_batches"])

    def _on_first_stage(self, chunks: Chunks, time_of: TimeOf) -> LayerTimes:
        return LayerTimes(chunks, time_of, self._slow).on_stage(0, chunks.job.parallel.pp)

    def _wait(self, bound_us: float, method: Callable[..., None], *arguments: object) -> None:
        work: Callable[[], None] = partial(method, *arguments)
        heapq.heappush(self._waiting, (bound_us, next(self._turn), work))

    def _time(self, family: LayoutFamily, pairs: bool, *arguments: object) -> None:
        self._wait(family.spread_evenly_us(pairs), self._open, *arguments)

    def _open(self, choices: Values, pipelines: list[tuple[Values, list[Values]]]) -> None:
        for pipeline, shardings in pipelines:
            self._climb(choices, pipeline, self.space.rungs(pipeline), shardings)

    def _climb(
        self, choices: Values, pipeline: Values, rungs: Sequence[Values], shardings: list[Values]
    ) -> None:
        """Bounds the pipeline on the first of the rungs."""
        if not (rungs and shardings and (family := self.family_of(choices | rungs[0]))):
            return
        member = choices | rungs[0] | pipeline
        if (staging := self.staging_of(member | shardings[0])) is None:
            return
        room_bytes = self._candidates.room_bytes
        left = [s for s in shardings if max(family.state_bytes(staging, s).values()) <= room_bytes]
        self.ran_out_of_memory |= len(left) < len(shardings)
        if left:
            passes = family.pipeline_bound(staging, member["micro_batches"], runs_pairs(pipeline))
            climb = partial(self._climb, choices, pipeline, rungs[1:])
            self._wait(max(passes), self._screen, family, staging, passes, member, left, climb)

    def _screen(
        self,
        family: LayoutFamily,
        staging: Staging,
        passes: PipelineBound,
        unsharded: Values,
        shardings: list[Values],
        climb: Callable[[list[Values]], None],
    ) -> None:
        failed = []
        for sharding in shardings:
            member = unsharded | sharding
            if family.least_bytes(staging, member) > self._candidates.room_bytes:
                self.ran_out_of_memory = True
                failed.append(sharding)
            else:
                bound_us, after = self.sharded_bound_us(member, passes), partial(climb, [sharding])
                self._wait(bound_us, self._check, member, passes, bound_us, after)
        climb(failed)

    def _check(
        self, member: Values, passes: PipelineBound, bound_us: float, after: Callable[[], None]
    ) -> None:
        if self._is_beaten(kin := _kin_of(member), bound_us):
            return
        if (chunks := self._candidates.chunks_of(member)) is None:
            return
        fits = self._candidates.may_fit(chunks)
        self.ran_out_of_memory |= not fits
        runs = fits and self._candidates.starts(chunks.job)
        # More recompute leaves less to offload, so it may be below the closer bounds.
        if is_due := not runs or self.space.offloads:
            after()
        if runs:
            closer_us = self.closer_bounds_us(chunks, passes)
            self._narrow(kin, chunks, bound_us, closer_us, None if is_due else after)

    def _is_beaten(self, kin: Hashable, bound_us: float) -> bool:
        return kin in self._found and bound_us * SLACK >= self._found[kin].time_us

    def _narrow(
        self,
        kin: Hashable,
        chunks: Chunks,
        bound_us: float,
        closer_us: Iterator[float],
        after: Callable[[], None] | None,
    ) -> None:
        if self._is_beaten(kin, bound_us):
            return
        try:
            if (next_us := next(closer_us, None)) is not None:
                bound_us = max(bound_us, next_us)
                self._wait(bound_us, self._narrow, kin, chunks, bound_us, closer_us, after)
                return
            step = simulate_step(chunks.job, self._cluster, self._constants, self._placed)
        except InputError as error:  # It is over one of the engine's limits, or a fault cuts it.
            self._refusal = self._refusal or error
            self.unsimulated += 1
            return
        self.simulated += 1
        if not self._candidates.fits(step.chunks, step.order):
            self.ran_out_of_memory = True
        elif kin not in self._found or step.time_us < self._found[kin].time_us:
            self._found[kin] = step
        if after:  # A GPU that is nearly full runs slowly, so more recompute may still win.
            after()


def runs_pairs(member: Values) -> bool:
    return member["ep_overlap"] or member["schedule"] is PipelineSchedule.DUALPIPE_V

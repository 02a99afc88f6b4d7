"""Finds the fastest layouts that fit in memory, by branch and bound.

A family is opened into its layouts. A layout is checked for memory, bounded more and more closely,
and then simulated. Whatever has the lowest bound goes on to its next check, until no bound is
below the plans in hand.
"""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from math import inf
from operator import itemgetter
from typing import Any

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, ignore_progress
from simflow.errors import InputError
from simflow.study.plan.bounds import (
    LayerTimes,
    LayoutFamily,
    MessageTimes,
    PipelineBound,
    Staging,
    step_bound_us,
)
from simflow.study.plan.layouts import OF_MEMBERS, Space, Values
from simflow.training.job import Job, job_of
from simflow.training.model.roofline import Constants
from simflow.training.options import PipelineSchedule, Recompute
from simflow.training.pipeline.chunks import Chunks
from simflow.training.pipeline.memory import GIB, held_bytes
from simflow.training.pipeline.schedules import Order, fixed_order, split_passes
from simflow.training.step import TrainingStep, chunks_on, simulate_step
from simflow.workload.placement import Placed

MOST_GPUS_TRIED = 1 << 17
_FRUGAL = {"micro_batch": 1, "recompute": Recompute.FULL}
_PEAK_WITHIN_ROUNDS = 4  # Of a micro-batch for each stage.
_ROUNDING = 1 - 1e-9
_USUAL_RISE = 0.2  # From the lowest bound to the plans. It only paces the progress bar.
# Layouts that differ only in recompute and ZeRO stage are kin, and only the fastest is listed.
_kin_of = itemgetter("tp", "cp", "ep", "pp", "vpp", "schedule", "micro_batch")
_staged_by = itemgetter("pp", "vpp", "schedule", "sp_splits", "recompute")


class Candidates:
    def __init__(self, cluster: Cluster, space: Space, constants: Constants) -> None:
        self._cluster, self._space, self._constants = cluster, space, constants
        self._memory_gib = cluster.fabric.gpu_type.memory_gib or 0
        self.room_bytes = (self._memory_gib - constants.memory.context_gib) * GIB
        self._with_layers: dict[Hashable, Chunks] = {}
        self.first_refusal: InputError | None = None

    def chunks_of(self, member: Values) -> Chunks | None:
        """None if `train` would refuse it."""
        job = self._job({**self._space.fixed, **member})
        return self._chunks(job) if job else None

    def unpipelined(self, family: Values) -> list[Chunks]:
        """One micro-batch of the family on one stage, for each way in which it may split experts.

        No member's layers are faster: eager kernels add up gradients only below ZeRO-2.
        """
        fixed = self._space.fixed
        plain = {name: fixed[name] for name in fixed if name not in OF_MEMBERS} | family
        plain |= {"micro_batches": 1, "zero": 2, "ep_overlap": False, "dp_replicate": 1}
        plain.pop("dp_shard", None)
        if (job := self._job(plain)) is None:
            return []
        # A stage with too few GPUs to split its experts leaves them whole.
        is_open = "expert_tp" not in fixed and min(job.parallel.ep, job.parallel.expert_tp) > 1
        whole = self._job(plain | {"expert_tp": 1}) if is_open else None
        return [self._chunks(each) for each in (job, whole) if each]

    def may_fit(self, chunks: Chunks) -> bool:
        """Exact but for zero-bubble schedules, which store at least what 1F1B does."""
        job = chunks.job
        batches = job.batch.micro_batches
        if job.pipeline.schedule is not PipelineSchedule.GPIPE and not job.pipeline.nanopipe:
            batches = min(batches, _PEAK_WITHIN_ROUNDS * job.pipeline.micro_batch_group)
        return self.fits(chunks, fixed_order(job, batches))

    def surely_fits(self, chunks: Chunks) -> bool:
        """A zero-bubble schedule is taken to store all that it may, on every stage."""
        job = chunks.job
        if not job.pipeline.schedule.is_zero_bubble:
            return self.may_fit(chunks)
        most = job.pipeline.schedule.most_stored(job.parallel.pp)
        return self.fits(chunks, split_passes(job.parallel.pp, min(most, job.batch.micro_batches)))

    def fits(self, chunks: Chunks, order: Order) -> bool:
        needed_gib = held_bytes(chunks, order).needed(self._constants.memory).max() / GIB
        return bool(needed_gib <= self._memory_gib)

    def _job(self, options: Values) -> Job | None:
        try:
            return job_of(options, self._space.gpus)[0]
        except InputError as error:
            self.first_refusal = self.first_refusal or error
            return None

    def _chunks(self, job: Job) -> Chunks:
        """Layers are slow to make, and depend only on these."""
        parallel = job.parallel
        ranks = (
            parallel.tp,
            parallel.cp,
            parallel.ep,
            parallel.expert_tp,
            parallel.pp > 1,
            job.copies_embedding,
        )
        sizes = job.batch.micro_batch, job.pipeline.sp_splits
        inside = job.kernels.recompute is Recompute.OPERATOR, job.kernels.recompute_modules
        key = ranks, sizes, inside, job.data.zero > 1, job.data.accumulation_bytes
        chunks = chunks_on(self._cluster, job, self._constants, self._with_layers.get(key))
        self._with_layers.setdefault(key, chunks)
        return chunks


def gpus_needed(
    cluster: Cluster, fixed: Mapping[str, Any], gpus: int, constants: Constants
) -> int | None:
    """The least that fits among 1, 2, 3, 4, 5, 6, 8, 10, 12... servers and doublings of `gpus`.
    Links do not matter to memory, so no fabric is built."""
    server = cluster.fabric.gpus_per_server
    starts = (gpus, server, 3 * server, 5 * server)
    counts = {start << power for start in starts for power in range(MOST_GPUS_TRIED.bit_length())}
    frugal = {} if "micro_batches" in fixed else _FRUGAL
    for more in sorted(each for each in counts if gpus < each <= MOST_GPUS_TRIED):
        space = Space({**frugal, **fixed}, more, cluster.fabric)
        candidates = Candidates(cluster, space, constants)
        for member in _frugal_members(space):
            if (chunks := candidates.chunks_of(member)) and candidates.surely_fits(chunks):
                return more
    return None


def _frugal_members(space: Space) -> Iterator[Values]:
    """For each depth of a pipeline: its plainest schedule, with the highest ZeRO stage."""
    for family in reversed([*space.families()]):
        by_depth: dict[int, Values] = {}
        for member in space.members(family):
            if member["zero"] > by_depth.setdefault(member["pp"], member)["zero"]:
                by_depth[member["pp"]] = member
        yield from by_depth.values()


class LayoutSearch:
    def __init__(
        self, cluster: Cluster, space: Space, constants: Constants, placed: Placed
    ) -> None:
        self._cluster, self._space, self._constants, self._placed = (
            cluster,
            space,
            constants,
            placed,
        )
        self._candidates, self._times = (
            Candidates(cluster, space, constants),
            MessageTimes(cluster, self._placed),
        )
        self._stagings: dict[Hashable, Staging] = {}
        self._known: dict[Hashable, Any] = {}
        self._waiting: list[tuple[float, int, Callable[[], None]]] = []
        self._turn = count()
        self._found: dict[Hashable, TrainingStep] = {}
        self._refusal: InputError | None = None
        self.considered = self.simulated = 0
        self.ran_out_of_memory = False

    @property
    def refusal(self) -> InputError | None:
        """Why one layout cannot run."""
        return self._refusal or self._candidates.first_refusal

    def best(self, top: int, on_progress: OnProgress = ignore_progress) -> list[TrainingStep]:
        for choices in self._space.families():
            members = list(self._space.members(choices))
            self.considered += len(members)
            family = self.family_of(choices) if members else None
            if family and any(self._having_room(family, members)):
                self._wait(family.spread_evenly_us(), self._open, family, choices)
            on_progress("Planning", 0.0)
        limit_us, least_us = inf, self._waiting[0][0] if self._waiting else 0.0
        risen_us = 0.0
        while self._waiting and self._waiting[0][0] * _ROUNDING < limit_us:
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
        """None if `train` would refuse its layers."""
        plain = self._candidates.unpipelined(choices)
        return LayoutFamily(self._space, plain, self._times.rough, self._known) if plain else None

    def staging_of(self, member: Values) -> Staging | None:
        """Most layouts get no further than this, so a job is made only if it is new."""
        key = _staged_by(member)
        if key not in self._stagings and (chunks := self._candidates.chunks_of(member)):
            self._stagings[key] = Staging.of(chunks)
        return self._stagings.get(key)

    def closer_bounds_us(self, chunks: Chunks, passes: PipelineBound) -> Iterator[float]:
        """Each costs more to find than the one before."""
        times, batches = self._times, chunks.job.batch.micro_batches
        yield step_bound_us(chunks, passes, times.rough)
        passes = LayerTimes(chunks, times.exact).pipeline_bound(Staging.of(chunks), batches)
        yield step_bound_us(chunks, passes, times.rough)
        yield step_bound_us(chunks, passes, times.exact)

    def _wait(self, bound_us: float, method: Callable[..., None], *arguments: object) -> None:
        work: Callable[[], None] = partial(method, *arguments)
        heapq.heappush(self._waiting, (bound_us, next(self._turn), work))

    def _having_room(
        self, family: LayoutFamily, members: Iterable[Values]
    ) -> Iterator[tuple[Values, Staging]]:
        for member in members:
            if staging := self.staging_of(member):
                if family.least_bytes(staging, member) <= self._candidates.room_bytes:
                    yield member, staging
                else:
                    self.ran_out_of_memory = True

    def _open(self, family: LayoutFamily, choices: Values) -> None:
        bounds: dict[Hashable, PipelineBound] = {}  # The ZeRO stage makes no difference yet.
        for member, staging in self._having_room(family, self._space.members(choices)):
            if (key := _staged_by(member)) not in bounds:
                bounds[key] = family.pipeline_bound(staging, member["micro_batches"])
            self._wait(max(bounds[key]), self._check, member, bounds[key])

    def _check(self, member: Values, passes: PipelineBound) -> None:
        if (chunks := self._candidates.chunks_of(member)) is None:
            return
        if self._candidates.may_fit(chunks):
            closer_us = self.closer_bounds_us(chunks, passes)
            self._narrow(_kin_of(member), chunks, max(passes), closer_us)
        else:
            self.ran_out_of_memory = True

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
            step = simulate_step(chunks.job, self._cluster, self._constants, self._placed)
        except InputError as error:  # It is over one of the engine's limits, or a fault cuts it.
            self._refusal = self._refusal or error
            return
        self.simulated += 1
        if not self._candidates.fits(step.chunks, step.order):
            self.ran_out_of_memory = True
        elif step.time_us < rival_us:
            self._found[kin] = step

"""Turns a choice into a job, and says whether it starts and whether it fits in memory."""

from collections.abc import Hashable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

from simflow.engine.cluster import Cluster
from simflow.errors import InputError
from simflow.study.plan.layouts import OF_FAMILIES, OF_MEMBERS, Space, Values
from simflow.training.job import Job, job_of
from simflow.training.launch.spelling import megatron_refusal
from simflow.training.model.roofline import Constants
from simflow.training.options import PipelineSchedule
from simflow.training.pipeline.chunks import Chunks
from simflow.training.pipeline.memory import GIB, held_bytes
from simflow.training.pipeline.schedules import Order, fixed_order, split_passes
from simflow.training.step import chunks_on

MOST_GPUS_TRIED = 1 << 17
OWN_SCHEDULES = (PipelineSchedule.ONE_F_ONE_B, PipelineSchedule.INTERLEAVED)
"""Megatron's."""

_PEAK_WITHIN_ROUNDS = 4  # Of a micro-batch for each stage.
_SAMPLED_FAMILIES, _SAMPLED_MEMBERS = 16, 16
# What Megatron thinks of the rest of a job whose schedule it lacks.
_PLAINLY_SCHEDULED = {"schedule": "1f1b", "vpp": 1, "p2p_overlap": False, "delay_wgrad": False}
_of_family = itemgetter(*OF_FAMILIES)


class _Objection(IntEnum):
    NONE = 0
    NO_ARGUMENTS = 1
    REFUSED = 2


def refusal_beside_schedule(options: Mapping[str, Any]) -> str | None:
    is_own = options["schedule"] in OWN_SCHEDULES
    return megatron_refusal(options if is_own else {**options, **_PLAINLY_SCHEDULED})


def _objection(job: Job) -> _Objection:
    if (cause := refusal_beside_schedule(job.options)) is None:
        return _Objection.NONE
    return _Objection.REFUSED if cause.startswith("Megatron refuses") else _Objection.NO_ARGUMENTS


class Candidates:
    def __init__(self, cluster: Cluster, space: Space, constants: Constants) -> None:
        self._cluster, self._space, self._constants = cluster, space, constants
        self._memory_gib = cluster.fabric.gpu_type.memory_gib or 0
        self.room_bytes = (self._memory_gib - constants.memory.context_gib) * GIB
        self._with_layers: dict[Hashable, Chunks] = {}
        self.first_refusal: InputError | None = None

    def chunks_of(self, member: Values) -> Chunks | None:
        """None if `train` would refuse it."""
        job = self._job(self._space.fixed | member)
        return self._chunks(job) if job else None

    def starts(self, job: Job) -> bool:
        """Whether Megatron runs it, or would run no other layout with the user's options."""
        return (objection := _objection(job)) is _Objection.NONE or objection <= self._least

    @cached_property
    def _least(self) -> _Objection:
        """By a sample. If that misses a rare layout that starts, the others still get a note."""
        space, least = self._space, _Objection.REFUSED
        families = [each for each in space.families() if any(space.pipelines(each))]
        for family in _sample(families, _SAMPLED_FAMILIES):
            for member in _sample([*space.members(family)], _SAMPLED_MEMBERS):
                if job := self._job(space.fixed | member):
                    least = min(least, _objection(job))
                if least is _Objection.NONE:
                    return least
        return least

    def unpipelined(self, family: Values) -> Chunks | None:
        """One micro-batch of the family on one stage.

        No member's layers are faster: eager kernels add up gradients only below ZeRO-2.
        """
        fixed = self._space.fixed
        plain = {name: fixed[name] for name in fixed if name not in (*OF_MEMBERS, "global_batch")}
        plain |= family | {"micro_batches": 1, "zero": 2, "delay_wgrad": self._space.delays_wgrad}
        job = self._job(plain)
        return self._chunks(job) if job else None

    def may_fit(self, chunks: Chunks) -> bool:
        """Exact but for zero-bubble schedules, which store at least what 1F1B does."""
        return self.fits(chunks, _fullest_part(chunks.job))

    def most_needed_gib(self, chunks: Chunks) -> float:
        """A zero-bubble schedule is taken to store all that it may, on every stage."""
        job = chunks.job
        if not job.pipeline.schedule.is_zero_bubble:
            return self._needed_gib(chunks, _fullest_part(job))
        most = min(job.pipeline.schedule.most_stored(job.parallel.pp), job.batch.micro_batches)
        return self._needed_gib(chunks, split_passes(job.parallel.pp, most))

    def fits(self, chunks: Chunks, order: Order) -> bool:
        return self._needed_gib(chunks, order) <= self._memory_gib

    def frugal(self) -> Iterator[Chunks]:
        """For each family and depth: its plainest pipeline, with the most sharding."""
        space = self._space
        for family in reversed([*space.families()]):
            by_depth: dict[int, Chunks] = {}
            for pipeline, shardings in space.pipelines(family):
                if pipeline["pp"] in by_depth:
                    continue
                most = sorted(shardings, key=lambda each: (each["dp_replicate"], -each["zero"]))
                rungs = reversed(space.rungs(pipeline))
                members = (family | pipeline | each | rung for rung in rungs for each in most)
                valid = (c for c in map(self.chunks_of, members) if c and self.starts(c.job))
                if chunks := next(valid, None):
                    by_depth[pipeline["pp"]] = chunks
            yield from by_depth.values()

    def _needed_gib(self, chunks: Chunks, order: Order) -> float:
        return float(
            held_bytes(chunks, order).needed(self._constants.memory, chunks.job.layout).max() / GIB
        )

    def _job(self, options: Values) -> Job | None:
        try:
            return job_of(options, self._space.gpus)[0]
        except InputError as error:
            self.first_refusal = self.first_refusal or error
            return None

    def _chunks(self, job: Job) -> Chunks:
        """Layers are slow to make, and depend only on these."""
        ends = job.parallel.pp > 1, job.copies_embedding
        key = _of_family(job.options), ends, job.data.zero > 1, job.data.accumulation_bytes
        chunks = chunks_on(self._cluster, job, self._constants, self._with_layers.get(key))
        self._with_layers.setdefault(key, chunks)
        return chunks


def _sample(choices: list[Values], count: int) -> Iterator[Values]:
    """The first few, which are the plainest, and then some from all over."""
    return chain(choices[: count // 4], choices[:: len(choices) // count | 1])


def _fullest_part(job: Job) -> Order:
    """Enough of the step to reach its peak of memory."""
    batches = job.batch.micro_batches
    if job.pipeline.schedule is not PipelineSchedule.GPIPE and not job.pipeline.nanopipe:
        batches = min(batches, _PEAK_WITHIN_ROUNDS * job.pipeline.micro_batch_group)
    return fixed_order(job, batches)


def _frugal_candidates(
    cluster: Cluster, fixed: Mapping[str, Any], gpus: int, constants: Constants
) -> Candidates:
    least = {} if "micro_batches" in fixed else {"micro_batch": 1}
    least |= {} if fixed.get("ep_overlap") else {"ep_overlap": False}
    return Candidates(cluster, Space({**least, **fixed}, gpus, cluster.fabric), constants)


def least_full(
    cluster: Cluster, fixed: Mapping[str, Any], gpus: int, constants: Constants
) -> Job | None:
    """Of the frugal layouts, the one that needs the least memory."""
    candidates = _frugal_candidates(cluster, fixed, gpus, constants)
    least = min(candidates.frugal(), key=candidates.most_needed_gib, default=None)
    return least.job if least else None


def gpus_needed(
    cluster: Cluster, fixed: Mapping[str, Any], gpus: int, constants: Constants
) -> int | None:
    """The least that fits among 1, 2, 3, 4, 5, 6, 8, 10, 12... servers and doublings of `gpus`.
    Links do not matter to memory, so no fabric is built."""
    server, memory_gib = cluster.fabric.gpus_per_server, cluster.fabric.gpu_type.memory_gib or 0
    starts = (gpus, server, 3 * server, 5 * server)
    counts = {start << power for start in starts for power in range(MOST_GPUS_TRIED.bit_length())}
    for more in sorted(each for each in counts if gpus < each <= MOST_GPUS_TRIED):
        candidates = _frugal_candidates(cluster, fixed, more, constants)
        if any(candidates.most_needed_gib(each) <= memory_gib for each in candidates.frugal()):
            return more
    return None

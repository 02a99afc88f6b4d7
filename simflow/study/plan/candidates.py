"""Makes the jobs of a plan's layouts, checks them for memory, and finds how many GPUs would do."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.errors import InputError
from simflow.study.plan.layouts import OF_MEMBERS, Space, Values
from simflow.training.job import Job, job_of
from simflow.training.model.roofline import Constants
from simflow.training.names import PipelineSchedule, Recompute
from simflow.training.pipeline.chunks import Chunks
from simflow.training.pipeline.memory import GIB, held_bytes
from simflow.training.pipeline.schedules import Order, PassKind, fixed_order
from simflow.training.step import chunks_on

MOST_GPUS_TRIED = 1 << 17
_FRUGAL = {"micro_batch": 1, "recompute": Recompute.FULL}
_PEAK_WITHIN_ROUNDS = 4  # Of a micro-batch for each stage.
_SPLIT_KINDS = np.array([PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT])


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
        plain |= {"micro_batches": 1, "zero": 2}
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
            batches = min(batches, _PEAK_WITHIN_ROUNDS * job.parallel.pp)
        return self.fits(chunks, fixed_order(job.pipeline, job.parallel.pp, batches))

    def surely_fits(self, chunks: Chunks) -> bool:
        """A zero-bubble schedule is taken to store all that it may, on every stage."""
        job = chunks.job
        if not job.pipeline.schedule.is_zero_bubble:
            return self.may_fit(chunks)
        most = job.pipeline.schedule.most_stored(job.parallel.pp)
        shape = job.parallel.pp, len(_SPLIT_KINDS), min(most, job.batch.micro_batches)
        stage, kind, micro_batch = np.indices(shape).reshape(3, -1)
        return self.fits(chunks, Order(stage, _SPLIT_KINDS[kind], stage, micro_batch, 0 * stage))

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
        ranks = parallel.tp, parallel.cp, parallel.ep, parallel.expert_tp, parallel.pp > 1
        sizes = job.batch.micro_batch, job.pipeline.sp_splits
        key = ranks, sizes, job.kernels.recompute is Recompute.SELECTIVE, job.data.zero > 1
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
    for count in sorted(each for each in counts if gpus < each <= MOST_GPUS_TRIED):
        space = Space({**frugal, **fixed}, count, cluster.fabric)
        candidates = Candidates(cluster, space, constants)
        for member in _frugal_members(space):
            if (chunks := candidates.chunks_of(member)) and candidates.surely_fits(chunks):
                return count
    return None


def _frugal_members(space: Space) -> Iterator[Values]:
    """For each depth of a pipeline: its plainest schedule, with the highest ZeRO stage."""
    for family in reversed([*space.families()]):
        by_depth: dict[int, Values] = {}
        for member in space.members(family):
            if member["zero"] > by_depth.setdefault(member["pp"], member)["zero"]:
                by_depth[member["pp"]] = member
        yield from by_depth.values()

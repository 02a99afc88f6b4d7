"""Finds the fastest layouts that fit in memory, by branch and bound.

Whatever has the lowest bound is looked at next: a family is opened into its layouts, and a layout
is checked for memory and then simulated. The search ends when no bound is below the plans in hand.
"""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from math import inf

from simflow.engine.cluster import Cluster
from simflow.engine.training_step import TrainingStep, chunks_on
from simflow.errors import InputError
from simflow.study.bounds import Bounds, LayerBounds
from simflow.study.layouts import SEARCHED, Space, Values
from simflow.training.chunks import Chunks
from simflow.training.constants import Constants
from simflow.training.job import Job, job_of
from simflow.training.memory import GIB, held_bytes
from simflow.training.schedules import Order, fixed_order

_ROUNDING = 1 - 1e-9
_EXPERT_SLACK = 0.7


class Search:
    def __init__(self, cluster: Cluster, options: Values, gpus: int, constants: Constants) -> None:
        self._cluster, self._options, self._gpus, self._constants = (
            cluster,
            options,
            gpus,
            constants,
        )
        self._plain = {name: value for name, value in options.items() if name not in SEARCHED}
        self._base, _ = job_of(self._plain | {"cp_algo": "ring"}, 1)
        self._space = Space(self._base, options, gpus)
        self._bounds = Bounds(cluster)
        self._layers: dict[Hashable, LayerBounds] = {}
        self.considered, self.simulated = 0, 0
        self.errors: list[InputError] = []
        """Why some layouts are impossible."""
        self.any_possible = False

    def best(self, top: int, prunes: bool = True) -> list[TrainingStep]:
        """Of layouts that differ only in recompute and ZeRO stage, only the fastest is listed."""
        turn = count()
        families = list(self._space.families())
        self.considered = sum(len([*self._space.members(family)]) for family in families)
        waiting: list[tuple[float, int, Values | Chunks]] = [
            (self._family_bound_us(family), next(turn), family) for family in families
        ]
        heapq.heapify(waiting)
        found: dict[Hashable, TrainingStep] = {}
        limit_us, least_us = inf, waiting[0][0] if waiting else 0.0
        while waiting and (waiting[0][0] * _ROUNDING < limit_us or not prunes):
            bound_us, _, item = heapq.heappop(waiting)
            self._cluster.on_progress("Planning", (bound_us - least_us) / (limit_us - least_us + 1))
            if isinstance(item, dict):
                for chunks in self._possible(item):
                    heapq.heappush(
                        waiting, (self._layers_of(chunks.job).step_us(chunks), next(turn), chunks)
                    )
                continue
            kin = _kin(item.job)
            rival_us = found[kin].time_us if kin in found else inf
            if (bound_us * _ROUNDING < rival_us or not prunes) and self._may_fit(item):
                step = TrainingStep(self._cluster, item.job, self._constants)
                self.simulated += 1
                if step.time_us < rival_us and self._fits(step.chunks, step.order):
                    found[kin] = step
                    found = dict(sorted(found.items(), key=lambda pair: pair[1].time_us)[:top])
                    limit_us = (
                        max(each.time_us for each in found.values()) if len(found) == top else inf
                    )
        return list(found.values())

    def anything_fits(self) -> bool:
        """Judged on the families that store the least."""
        families = list(self._space.families())
        least = min((each["micro_batch"] for each in families), default=1)
        frugal = [
            f
            for f in families
            if (f["micro_batch"], f["recompute"]) == (least, families[-1]["recompute"])
        ]
        return any(
            self._may_fit(chunks)
            for family in reversed(frugal)
            for chunks in self._possible(family)
        )

    def _family_bound_us(self, family: Values) -> float:
        """The family on one stage has the same layers, and the same work in all."""
        one_stage = self._plain | {
            name: self._options[name] for name in ("expert_tp", "ulysses") if name in self._options
        }
        one_stage |= family | {
            "global_batch": None,
            "micro_batches": 1,
            "zero": 2,
            "mask_broadcast": False,
        }
        try:
            job, _ = job_of(one_stage, self._gpus)
        except InputError:
            return 0.0
        layers = LayerBounds(chunks_on(self._cluster, job, self._constants), self._bounds)
        # Stages with fewer GPUs may split their experts otherwise.
        is_same = not job.model.experts or job.parallel.tp == 1 or "expert_tp" in self._options
        return layers.spread_evenly_us(self._base.batch.global_batch) * (
            1 if is_same else _EXPERT_SLACK
        )

    def _possible(self, family: Values) -> Iterator[Chunks]:
        for member in self._space.members(family):
            try:
                job, _ = job_of(self._options | member, self._gpus)
            except InputError as error:
                self.errors[1:] = [error]
                continue
            self.any_possible = True
            yield chunks_on(self._cluster, job, self._constants, self._layers_of(job).chunks)

    def _layers_of(self, job: Job) -> LayerBounds:
        parallel = job.parallel
        key = (parallel.tp, parallel.cp, parallel.ep, parallel.expert_tp, job.batch.micro_batch)
        shape = (
            key,
            job.kernels.recompute,
            job.pipeline.sp_splits,
            parallel.pp > 1,
            job.data.zero > 1,
        )
        if shape not in self._layers:
            self._layers[shape] = LayerBounds(
                chunks_on(self._cluster, job, self._constants), self._bounds
            )
        return self._layers[shape]

    def _may_fit(self, chunks: Chunks) -> bool:
        """Exact but for zero-bubble schedules, which store at least what 1F1B does."""
        job = chunks.job
        batches = min(job.batch.micro_batches, 4 * job.parallel.pp)  # By then the peak has come.
        if job.pipeline.schedule == "gpipe" or job.pipeline.nanopipe:
            batches = job.batch.micro_batches
        return self._fits(chunks, fixed_order(job.pipeline, job.parallel.pp, batches))

    def _fits(self, chunks: Chunks, order: Order) -> bool:
        needed_gib = held_bytes(chunks, order).needed(self._constants.memory).max() / GIB
        return bool(needed_gib <= (self._cluster.fabric.gpu_type.memory_gib or 0))


def _kin(job: Job) -> Hashable:
    return job.layout, job.pipeline.vpp, job.pipeline.schedule, job.batch.micro_batch

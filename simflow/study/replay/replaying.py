"""Runs a matched job under some changes."""

from collections.abc import Mapping, Sequence

import numpy as np

from simflow.engine.backends.base import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import Simulation, retimed, simulate
from simflow.errors import CycleError, InputError
from simflow.graph.tasks import Communication
from simflow.study.replay.stragglers import Changed
from simflow.traces.graph import RankTimes, layout_of, times_of
from simflow.traces.matching import MatchedJob
from simflow.traces.rank import OpKind
from simflow_native.jit import Floats, Ints


class Replayer:
    def __init__(self, job: MatchedJob) -> None:
        self.job, self.layout = job, layout_of(job)
        self.unchanged = [
            Changed(e.program, float(at)) for e, at in zip(job.ranks, job.origin_us, strict=True)
        ]
        self._times = [
            times_of(e.program, runs, e.origin_us)
            for e, runs in zip(self.unchanged, self.layout.runs, strict=True)
        ]
        self.first_us, self.measured_us = 0.0, None
        timed = [
            (e.start_us + at, e.program)
            for e, at in zip(job.ranks, job.origin_us, strict=True)
            if e.start_us is not None
        ]
        if timed:
            self.first_us = float(min(start_us.min() for start_us, _ in timed))
        if job.ranks[0].origin_ns is not None:
            self.measured_us = (
                float(max((at + own.time_us).max() for at, own in timed)) - self.first_us
            )

    def times(self, changed: Mapping[int, Changed]) -> list[RankTimes]:
        runs = self.layout.runs
        return [
            times_of(changed[rank].program, runs[rank], changed[rank].origin_us)
            if rank in changed
            else own
            for rank, own in enumerate(self._times)
        ]

    def with_transfers(self, changed: Mapping[int, Changed], transfer_us: Floats) -> Timeline:
        """If each meeting took this long."""
        graph = self.layout.graph(self.times(changed), transfer_us)
        try:
            return retimed(graph, graph.tasks.duration_us)
        except CycleError:
            cause = "its ranks' calls wait for each other in a cycle, so the job could never end"
            fix = "Check that the ranks make their calls in the same order"
            raise InputError(cause, fix, self.job.ranks[0].path) from None

    def on(
        self,
        cluster: Cluster,
        changed: Mapping[int, Changed],
        communications: Sequence[Communication],
        of_kind: Ints,
    ) -> Simulation:
        job = self.job
        graph = self.layout.graph(
            self.times(changed), job.transfer_us, communications, of_kind[job.kind]
        )
        return simulate(graph, cluster)

    def span_us(self, timeline: Timeline) -> float:
        return max(timeline.total_us - self.first_us, 0.0)

    def at_speed(self, changed: Mapping[int, Changed], speed: Floats) -> dict[int, Changed]:
        """With each rank's kernels at its speed. Copies and the host keep their time."""
        own = dict(changed)
        for rank in np.flatnonzero(speed != 1).tolist():
            program, origin_us = own.get(rank, self.unchanged[rank])
            time_us = program.time_us / np.where(program.kind == OpKind.COMPUTE, speed[rank], 1)
            own[rank] = Changed(program._replace(time_us=time_us), origin_us)
        return own

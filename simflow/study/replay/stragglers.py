"""Who keeps the others waiting, and why: found by simulating the job with that rank made typical.

*Peers* are the ranks that make the same calls. Between two calls, a typical rank's GPU and host
each take the median of its peers' times. Only what is slower than that is changed.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from enum import Flag, auto
from typing import NamedTuple

import numpy as np

from simflow.engine.backends.base import Timeline
from simflow.names import Collective
from simflow.results.replay import Straggler
from simflow.traces.graph import TraceLayout
from simflow.traces.matching import CallKind, MatchedJob
from simflow.traces.rank import Program, indices_by
from simflow_native.jit import Floats, Longs

_MOST_TRIED, _MOST_LISTED = 12, 8
_LEAST_COST = 0.01
_SLOW_COMPUTE = 1.1
_LEAST_OWN, _MOSTLY = 0.1, 0.5  # Of its lateness.


class Delay(Flag):
    GPU = auto()
    HOST = auto()
    START = auto()
    IDLE = auto()
    """The GPU has work that could run, and does not begin it."""


ANY_DELAY = Delay.GPU | Delay.HOST | Delay.START | Delay.IDLE


class Changed(NamedTuple):
    program: Program
    origin_us: float


class _Pace(NamedTuple):
    gpu_us: Floats
    idle_us: Floats
    host_us: Floats
    """All for each stretch between two calls."""
    start_us: float


class PeerRanks:
    def __init__(self, job: MatchedJob) -> None:
        self._job, alike = job, defaultdict[bytes, list[int]](list)
        shapes: dict[object, int] = {}
        shape = np.array(
            [shapes.setdefault(_shape(each), len(shapes)) for each in job.kinds], np.int64
        )
        senders = np.array([_sender(each) for each in job.kinds], np.int64)
        shared = np.flatnonzero(job.parts[job.meeting] > 1)
        shared = shared[np.argsort(job.op[shared], kind="stable")]
        self._calls: list[Longs] = []
        for rank, among_shared in enumerate(indices_by(job.rank[shared], len(job.ranks))):
            own = shared[among_shared]
            self._calls.append(job.op[own])
            if len(own):
                kind = job.kind[job.meeting[own]]
                alike[(2 * shape[kind] + (senders[kind] == job.ranks[rank].rank)).tobytes()].append(
                    rank
                )
        self._paces: dict[int, tuple[_Pace, _Pace]] = {}
        for ranks in (each for each in alike.values() if len(each) > 1):
            paces = [*map(self._pace, ranks)]
            # The lower median, so that of two ranks the faster is the typical one.
            typical = _Pace._make(
                np.sort(column, axis=0)[(len(ranks) - 1) // 2]
                for column in zip(*paces, strict=True)
            )
            self._paces |= {rank: (own, typical) for rank, own in zip(ranks, paces, strict=True)}

    @property
    def ranks(self) -> list[int]:
        """Those that have a peer."""
        return sorted(self._paces)

    def compute_ratio(self, rank: int) -> float:
        own_us, typical_us = (each.gpu_us.sum() for each in self._paces[rank])
        return float(own_us / typical_us) if typical_us else 1.0

    def typical(self, rank: int, causes: Delay = ANY_DELAY) -> Changed:
        program, origin_us = self._job.ranks[rank].program, float(self._job.origin_us[rank])
        own, typical = self._paces[rank]

        def share(own_us: Floats, typical_us: Floats) -> Floats:
            kept = np.minimum(own_us, typical_us) / own_us.clip(1e-9)
            return np.where(program.is_gpu_work, kept[self._stretch(rank)], 1)

        if Delay.GPU in causes:
            program = program._replace(time_us=program.time_us * share(own.gpu_us, typical.gpu_us))
        if Delay.IDLE in causes:
            program = program._replace(lag_us=program.lag_us * share(own.idle_us, typical.idle_us))
        if Delay.HOST in causes:
            marks_us = [
                np.r_[0, np.cumsum(each)]
                for each in (own.host_us, np.minimum(own.host_us, typical.host_us))
            ]
            launch_us, sync_us = (
                np.interp(each, *marks_us) for each in (program.launch_us, program.sync_us)
            )
            program = program._replace(launch_us=launch_us, sync_us=sync_us)
        if Delay.START in causes:
            origin_us -= max(own.start_us - typical.start_us, 0)
        return Changed(program, origin_us)

    def _stretch(self, rank: int) -> Longs:
        """Per op."""
        return np.searchsorted(
            self._calls[rank], np.arange(len(self._job.ranks[rank].program.kind))
        )

    def _pace(self, rank: int) -> _Pace:
        trace, calls = self._job.ranks[rank], self._calls[rank]
        program, first_us = trace.program, 0 if trace.start_us is None else trace.start_us.min()
        gpu_us, idle_us = (
            np.bincount(self._stretch(rank), each * program.is_gpu_work, len(calls) + 1)
            for each in (program.time_us, program.lag_us)
        )
        marks_us = np.maximum.accumulate(program.launch_us)[np.r_[calls, -1]]
        return _Pace(
            gpu_us.astype(np.float64),
            idle_us.astype(np.float64),
            np.diff(marks_us, prepend=0),
            float(self._job.origin_us[rank] + first_us),
        )


def _shape(kind: CallKind) -> object:
    size = None if kind.collective is Collective.ALLTOALL else kind.size_bytes
    is_forward = kind.members is not None and kind.members[0] < kind.members[-1]
    return kind.collective, len(kind.members or ()), size, is_forward


def _sender(kind: CallKind) -> int:
    return kind.members[0] if kind.members and kind.is_pair else -1


def stragglers_of(
    layout: TraceLayout,
    peers: PeerRanks,
    timeline: Timeline,
    span_us: float,
    changed: Callable[[Mapping[int, Changed]], Timeline],
) -> list[Straggler]:
    """`changed` gives the timeline with some ranks changed, and `timeline` is that with none. The
    cause is the one whose fix takes most of the rank's lateness away."""
    costs_us, numbers, found = _leads_us(layout, timeline), layout.job.rank_numbers(), []
    ratios = {rank: peers.compute_ratio(rank) for rank in peers.ranks}
    late = [
        rank
        for rank in np.argsort(-costs_us, kind="stable").tolist()
        if costs_us[rank] > _LEAST_COST * span_us or ratios.get(rank, 1) > _SLOW_COMPUTE
    ]
    for rank in late[:_MOST_TRIED]:

        def cures(causes: Delay, rank: int = rank) -> float:
            """The share of its lateness."""
            left_us = _leads_us(layout, changed({rank: peers.typical(rank, causes)}))[rank]
            return float(1 - left_us / costs_us[rank]) if costs_us[rank] else 0.0

        values = {"rank": numbers[rank], "cost_us": costs_us[rank], "gain_us": None}
        values |= {"cause": "unknown", "compute_ratio": ratios.get(rank)}
        if rank in ratios:
            if not (cause := _cause(cures, ratios[rank] > _SLOW_COMPUTE)):
                continue
            gain_us = timeline.total_us - changed({rank: peers.typical(rank)}).total_us
            values |= {"cause": cause, "gain_us": max(0.0, gain_us)}
        found.append(Straggler.model_validate(values))
    return found[:_MOST_LISTED]


def _cause(cures: Callable[[Delay], float], has_slow_compute: bool) -> str | None:
    """None if the rank only passes on what it has waited for itself."""
    if cures(ANY_DELAY) < _LEAST_OWN:
        return "gpu" if has_slow_compute else None
    shares = {"gpu": cures(Delay.GPU), "host": cures(Delay.HOST), "idle": cures(Delay.IDLE)}
    if shares[cause := max(shares, key=shares.__getitem__)] >= _MOSTLY:
        return cause
    if cures(Delay.START) >= _MOSTLY:
        return "start"
    return "host" if cures(Delay.HOST | Delay.START) >= _MOSTLY else "several"


def _leads_us(layout: TraceLayout, timeline: Timeline) -> Floats:
    """Per rank: by how much it reached its collectives after the last of the others. A receiver
    that waits for its sender is how a pipeline works, so sends do not count."""
    job, arrival_us = layout.job, timeline.end_us[layout.arrival]
    is_send = np.array([each.is_pair for each in job.kinds], np.bool_)
    order = np.lexsort((-arrival_us, job.meeting))
    first = job.first_part[(job.parts > 1) & ~is_send[job.kind]]
    lead_us = arrival_us[order[first]] - arrival_us[order[first + 1]]
    return np.bincount(job.rank[order[first]], lead_us, len(job.ranks)).astype(np.float64)

"""A trace as a SimAI workload, which holds one rank's collectives on a TP and a DP group."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from simflow.errors import InputError
from simflow.names import Group
from simflow.traces.matching import CallKind, MatchedJob
from simflow.traces.setup import MOST_BLOCKING, blocking_share, trace_notes
from simflow.units import counted
from simflow.workload.simai.file import MAX_ROWS
from simflow.workload.simai.layers import (
    HELD_COLLECTIVES,
    GroupCollective,
    RowPhase,
    Workload,
    WorkloadRow,
)
from simflow_native.jit import Floats


def workload_of_trace(
    job: MatchedJob, start_us: Floats, total_us: float, inputs: Sequence[str]
) -> Workload:
    """`start_us` are the meetings' starts if transfers took no time, and `total_us` the span then.

    All goes in the backward pass, which alone has both blocking and background collectives.
    """
    meetings = job.meeting[job.rank == 0]
    meetings = meetings[np.argsort(start_us[meetings], kind="stable")]
    kinds = [job.kinds[each] for each in job.kind[meetings]]
    tp, rows, written_ns = _tensor_ranks(job, kinds), list[WorkloadRow](), 0
    left_out = Counter[str]()
    for kind, at_us in zip(kinds, start_us[meetings].clip(0).tolist(), strict=True):
        group = _group_of(kind, tp, job.world_size)
        if group is None or kind.collective not in HELD_COLLECTIVES or not kind.size_bytes:
            left_out[kind.collective or kind.name] += 1
            continue
        assert kind.collective is not None
        sent = GroupCollective(kind.collective, group, kind.size_bytes)
        compute_ns, written_ns = round(at_us * 1e3) - written_ns, round(at_us * 1e3)
        phases = (
            (RowPhase(compute_ns, sent), RowPhase())
            if group is Group.TP
            else (RowPhase(compute_ns), RowPhase(0, sent))
        )
        rows.append(WorkloadRow(f"call_{len(rows) + 1}", RowPhase(), *phases))
    if not 0 < len(rows) < MAX_ROWS:
        cause = (
            f"it has over {MAX_ROWS:,} calls"
            if rows
            else "none of its calls has a size and a group that SimAI's format holds"
        )
        raise InputError(cause, "Use simflow replay", job.ranks[0].path)
    rows.append(
        WorkloadRow("end", RowPhase(), RowPhase(max(0, round(total_us * 1e3) - written_ns)))
    )
    lost = [
        f"every rank runs the calls of rank {job.ranks[0].rank}, with the job's compute, host time "
        "and stragglers as fixed times between them",
        *["TP collectives all block, even those that the host's time hid"] * (tp > 1),
        *["nothing waits for a DP collective until the end"] * (tp < job.world_size),
        *(f"{counted(count, f'{name} call')} left out" for name, count in left_out.items()),
    ]
    note = f"SimAI's format cannot hold all of this trace: {'; '.join(lost)}."
    return Workload(
        tuple(rows[::-1]),
        job.world_size,
        tp=tp,
        warnings=(*trace_notes(job), note),
        inputs=tuple(inputs),
        file_name=f"trace_tp{tp}_dp{job.world_size // tp}.txt",
    )


def _tensor_ranks(job: MatchedJob, kinds: Sequence[CallKind]) -> int:
    """The size of the busiest group of neighbours whose calls mostly block, or 1."""
    held = [each for each in kinds if each.collective in HELD_COLLECTIVES and each.members]
    for members, _ in Counter(each.members or () for each in held).most_common():
        own = [each for each in held if each.members == members]
        fits = (
            job.world_size % len(members) == 0
            and _group_of(own[0], len(members), job.world_size) is Group.TP
        )
        if fits and (len(members) < job.world_size or blocking_share(job, own) > MOST_BLOCKING):
            return len(members)
    return 1


def _group_of(kind: CallKind, tp: int, world: int) -> Group | None:
    first = min(kind.members or (0,))
    shapes = {
        tuple(range(first % tp, world, tp)): Group.DP,
        tuple(range(first - first % tp, first - first % tp + tp)): Group.TP,
    }
    return shapes.get(tuple(sorted(kind.members or ())))

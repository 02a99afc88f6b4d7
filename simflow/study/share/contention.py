"""Runs several jobs on one fabric at once. Each repeats until all have ended a round."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simflow.engine.backends.steps import check_message_count, run_as_steps
from simflow.engine.backends.streams import Sends, Timeline, run_as_streams
from simflow.engine.settings import OnProgress
from simflow.engine.simulate import Simulation
from simflow.engine.transfer import Transfer
from simflow.errors import InputError, quoted
from simflow.names import Engine
from simflow.units import format_time
from simflow.workload.graph import MAX_OPS, NONE, OpGraph, joined_ops, ops_table
from simflow_native.jit import Floats, Longs

_MARGIN = 1.25  # Rounds to spare, since the window grows when jobs slow each other.
_ROUNDING = 1 + 1e-9


class Tenant(NamedTuple):
    name: str
    alone: Simulation
    """One round of it. Its fabric and faults must be those of the others."""
    length_us: Callable[[Timeline], float] = lambda timeline: float(timeline.end_us.max())


class Together(NamedTuple):
    window_us: float
    round_us: list[list[float]]
    """Per job: the length of each round that ended within the window."""
    uses: list[Floats]
    """Per job and op of a round: how often it ran within the window."""


def run_together(tenants: Sequence[Tenant], on_progress: OnProgress) -> Together:
    period_us = np.array([tenant.alone.total_us for tenant in tenants])
    first_us = period_us
    rounds = np.ones(len(tenants))
    while True:
        is_last = first_us * _ROUNDING >= first_us.max()
        wanted = np.where(is_last, 1, np.ceil(_MARGIN * first_us.max() / period_us))
        rounds = np.maximum(rounds, wanted)
        _check_size(tenants, rounds)
        timelines = _simulated(tenants, rounds.astype(np.int64).tolist(), on_progress)
        ends_us = [timeline.end_us.max(axis=1) for timeline in timelines]
        first_us = np.array([each[0] for each in ends_us])
        if all(each[-1] * _ROUNDING >= first_us.max() for each in ends_us):
            break
    window_us = float(first_us.max())
    round_us, uses = [], []
    for tenant, timeline, end_us in zip(tenants, timelines, ends_us, strict=True):
        begin_us = np.r_[0, end_us][: np.count_nonzero(end_us <= window_us * _ROUNDING)]
        own = zip(begin_us, *timeline, strict=False)
        round_us.append(
            [tenant.length_us(Timeline(start - at, time, end - at)) for at, start, time, end in own]
        )
        done = (window_us - timeline.start_us) / timeline.time_us.clip(window_us * 1e-15)
        uses.append(done.clip(0, 1).sum(axis=0))
    return Together(window_us, round_us, uses)


def _check_size(tenants: Sequence[Tenant], rounds: Floats) -> None:
    ops = rounds * [len(tenant.alone.graph.stage) + 1 for tenant in tenants]
    if ops.sum() > MAX_OPS:
        most, longest = int(ops.argmax()), max(tenant.alone.total_us for tenant in tenants)
        raise InputError(
            f"to last for {format_time(longest)}, job {quoted(tenants[most].name)} runs "
            f"{rounds[most]:,.0f} times, which makes over {MAX_OPS:,} ops, the limit",
            "Make that job longer, or the longest one shorter",
        )


def _simulated(
    tenants: Sequence[Tenant], rounds: list[int], on_progress: OnProgress
) -> list[Timeline]:
    """For each job, with a row for each round."""
    cluster, run = tenants[0].alone.cluster, run_as_streams
    if cluster.settings.engine is Engine.STEPS:
        counts = (each.alone.message_count() * n for each, n in zip(tenants, rounds, strict=True))
        check_message_count(sum(counts))
        run = run_as_steps
    graph, sends, first_op = _side_by_side([tenant.alone for tenant in tenants], rounds)
    whole = run(graph, sends, cluster.sharing, on_progress)
    return [
        Timeline._make(column[first:last].reshape(count, -1)[:, :-1] for column in whole)
        for first, last, count in zip(first_op[:-1], first_op[1:], rounds, strict=True)
    ]


def _side_by_side(jobs: Sequence[Simulation], rounds: list[int]) -> tuple[OpGraph, Sends, Longs]:
    """Each round has stages of its own, and ends with an op that the next round waits for."""
    tables, stages, waits, of_ops = [], [], [], []
    parts: list[tuple[Transfer, int]] = []
    first_op, first_stage = [0], 0
    for job, count in zip(jobs, rounds, strict=True):
        graph, sends, size = job.graph, job.sends(), len(job.graph.stage)
        turn = np.arange(count)[:, None]
        shift = first_op[-1] + turn * (size + 1)
        first, last = (np.setdiff1d(np.arange(size), ends) for ends in graph.edges()[::-1])
        for before, after in (
            (graph.waits[0] + shift, graph.waits[1] + shift),
            (last + shift, size + shift),
            (size + shift[:-1], first + shift[1:]),
        ):
            waits.append(np.reshape(np.broadcast_arrays(before, after), (2, -1)))
        tables.append(joined_ops([graph.ops, ops_table()]).at(np.tile(np.arange(size + 1), count)))
        stages.append(np.r_[graph.stage, graph.stages] + first_stage + turn * (graph.stages + 1))
        of_op = np.where(sends.of_op == NONE, NONE, sends.of_op + len(parts))
        of_ops.append(np.tile(np.r_[of_op, NONE], count))
        parts += sends.parts
        first_op.append(first_op[-1] + count * (size + 1))
        first_stage += count * (graph.stages + 1)
    before, after = np.concatenate(waits, axis=1)
    stage = np.concatenate(stages, axis=None).astype(np.int32)
    # The engines take what an op sends from `Sends`, so the graph needs no communications.
    whole = OpGraph(joined_ops(tables), (), stage, (before, after), jobs[0].graph.newest_first)
    return whole, Sends(parts, np.concatenate(of_ops).astype(np.int32)), np.array(first_op)

"""Places the jobs that share a fabric, and runs them: each alone, and then all at once."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from simflow.analysis.benchmark import bench_result
from simflow.analysis.training import train_result
from simflow.analysis.workload import run_result
from simflow.engine.backends.base import Timeline
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.engine.simulate import Simulation, simulate
from simflow.errors import InputError, quoted
from simflow.graph.joining import repeated, stretched, union
from simflow.graph.tasks import MAX_TASKS
from simflow.names import Engine
from simflow.study.share.jobs import ListedJob, in_job
from simflow.study.sweep.runner import Benchmark, Training
from simflow.topology.formats.host_file import Hosts
from simflow.training.launch.request import Request
from simflow.training.model.roofline import built_in_constants
from simflow.training.setup import TrainingSetup
from simflow.training.step import Folding
from simflow.units import format_time
from simflow.workload.benchmark import compile_benchmark
from simflow.workload.placement import Allocator, Placed
from simflow.workload.simai.graph import compile_workload
from simflow_native.jit import Floats

_MARGIN = 1.25  # Rounds to spare, since the window grows when jobs slow each other.
_ROUNDING = 1 + 1e-9
# Jobs that repeat often share this many tasks, but each keeps that many rounds.
_TASKS_OF_SHORT_JOBS, _LEAST_FOLDED_ROUNDS = 400_000, 2000


class Tenant(NamedTuple):
    name: str
    alone: Simulation
    """One round of it. Its fabric and faults must be those of the others."""
    length_us: Callable[[Timeline], float] | None = None
    """Of a round, where that is not the time until its last task ends."""

    @property
    def alone_us(self) -> float:
        timeline = self.alone.timeline
        return self.length_us(timeline) if self.length_us else timeline.total_us


class Rounds(NamedTuple):
    """Those of one job that ended within the window."""

    ended: int
    mean_us: float
    uses: Floats
    """Per task of a round: how often it ran within the window."""
    fold: int
    """How many were simulated as one."""


class Contention(NamedTuple):
    window_us: float
    rounds: list[Rounds]
    simulation: Simulation


def contention_among(tenants: Sequence[Tenant], cluster: Cluster) -> Contention:
    owners = {members: each.alone.cluster for each in tenants for members in each.alone.libraries}
    cluster = cluster.shared_by(owners)
    period_us = np.array([tenant.alone.timeline.total_us for tenant in tenants])
    first_us = period_us
    rounds = np.ones(len(tenants))
    while True:
        is_last = first_us * _ROUNDING >= first_us.max()
        wanted = np.where(is_last, 1, np.ceil(_MARGIN * first_us.max() / period_us))
        rounds = np.maximum(rounds, wanted)
        folds = _folds(tenants, rounds, cluster.settings.engine)
        _check_size(tenants, rounds, folds)
        simulation, timelines = _simulated(tenants, np.ceil(rounds / folds), folds, cluster)
        ends_us = [timeline.end_us.max(axis=1) for timeline in timelines]
        first_us = np.array([each[0] for each in ends_us]) / folds
        if all(each[-1] * _ROUNDING >= first_us.max() for each in ends_us):
            break
    window_us = float(first_us.max())
    own = zip(tenants, timelines, map(int, folds), strict=True)
    return Contention(window_us, [_rounds_within(window_us, *each) for each in own], simulation)


def _folds(tenants: Sequence[Tenant], rounds: Floats, engine: Engine) -> Floats:
    """Per job: how many of its rounds to simulate as one. A probe of microseconds beside a step of
    a minute has millions, and a fraction of them meets that step's traffic in the same shares."""
    if engine is not Engine.STREAMS:
        return np.ones(len(tenants))
    tasks = np.array([len(tenant.alone.graph) + 1 for tenant in tenants])
    repeating = max(int(np.count_nonzero(rounds > _LEAST_FOLDED_ROUNDS)), 1)
    folds: Floats = np.ceil(
        rounds / np.maximum(_TASKS_OF_SHORT_JOBS // repeating // tasks, _LEAST_FOLDED_ROUNDS)
    )
    return folds


def _rounds_within(window_us: float, tenant: Tenant, timeline: Timeline, fold: int) -> Rounds:
    bounds_us = np.r_[0, timeline.end_us.max(axis=1)]
    count = max(int(np.count_nonzero(bounds_us[1:] <= window_us * _ROUNDING)), 1)
    mean_us = float(bounds_us[count]) / count / fold
    # Of a folded round that the window cuts short, some have ended.
    ended = count * fold + int(np.clip((window_us - bounds_us[count]) / mean_us, 0, fold - 1))
    if tenant.length_us:
        mean_us = fmean(
            tenant.length_us(Timeline((start - at) / fold, time / fold, (end - at) / fold))
            for at, start, time, end in zip(bounds_us[:count], *timeline, strict=False)
        )
    done = (window_us - timeline.start_us) / timeline.time_us.clip(window_us * 1e-15)
    return Rounds(ended, mean_us, done.clip(0, 1).sum(axis=0) * fold, fold)


def _check_size(tenants: Sequence[Tenant], rounds: Floats, folds: Floats) -> None:
    tasks = np.ceil(rounds / folds) * [len(tenant.alone.graph) + 1 for tenant in tenants]
    if tasks.sum() > MAX_TASKS:
        most, longest = (
            int(tasks.argmax()),
            max(tenant.alone.timeline.total_us for tenant in tenants),
        )
        raise InputError(
            f"to last for {format_time(longest)}, job {quoted(tenants[most].name)} runs "
            f"{rounds[most]:,.0f} times, which makes over {MAX_TASKS:,} tasks, the limit",
            "Make that job longer, or the longest one shorter",
        )


def _simulated(
    tenants: Sequence[Tenant], rounds: Floats, folds: Floats, cluster: Cluster
) -> tuple[Simulation, list[Timeline]]:
    """A timeline for each job, with a row for each round."""
    graphs = [
        repeated(stretched(each.alone.graph, int(fold)), int(count))
        for each, count, fold in zip(tenants, rounds, folds, strict=True)
    ]
    simulation = simulate(union(graphs), cluster)
    whole, ends = simulation.timeline, np.cumsum([*map(len, graphs)])
    return simulation, [
        Timeline._make(
            column[end - len(graph) : end].reshape(int(count), -1)[:, :-1] for column in whole
        )
        for graph, end, count in zip(graphs, ends, rounds, strict=True)
    ]


class PlacedJob(NamedTuple):
    tenant: Tenant
    command: str
    placed: Placed
    notes: list[str]


def placed_jobs(listed: list[ListedJob], cluster: Cluster) -> list[PlacedJob]:
    allocator, places, jobs = Allocator(cluster.fabric, cluster.settings.seed), {}, []
    # Jobs that name their hosts go first, so that no other takes those.
    for job in sorted(listed, key=lambda job: not _names_hosts(job, cluster.settings)):
        with in_job(job.name):
            places[job.name] = allocator.take(job.settings.placement, _gpus_of(job, allocator))
    for job in listed:
        with in_job(job.name):
            jobs.append(
                _alone(job, cluster.for_tenant(job.settings, job.profile), places[job.name])
            )
    return jobs


def _names_hosts(job: ListedJob, common: Settings) -> bool:
    placement = job.settings.placement
    return isinstance(placement, Hosts) and placement != common.placement


def _gpus_of(job: ListedJob, allocator: Allocator) -> int:
    work, asked, placement = job.work, job.settings.job_gpus, job.settings.placement
    if isinstance(work, Training):
        return work.job.layout.gpus
    if not (gpus := asked if isinstance(work, Benchmark) else work.gpus or asked):
        if not isinstance(placement, Hosts):
            raise InputError("it has no size", "Add the key gpus")
        return allocator.offered_gpus(placement)
    if asked not in (None, gpus):
        raise InputError(
            f"gpus is {asked}, but its workload's all_gpus is {gpus}", "Remove the key"
        )
    return gpus


def _alone(listed: ListedJob, cluster: Cluster, placed: Placed) -> PlacedJob:
    name, work = listed.name, listed.work
    if isinstance(work, Training):
        setup = TrainingSetup(work.job, cluster, Request(), listed.notes, built_in_constants())
        step = setup.simulate(placed, Folding.INSIDE_DOMAINS)
        result = train_result(setup, step)
        tenant, command = Tenant(name, step.simulation, step.length_us), "train"
        notes = [*result.notes, *["It does not fit in the GPUs' memory."] * result.oom]
    elif isinstance(work, Benchmark):
        benchmark = compile_benchmark(work.collective, [work.size_bytes], cluster, placed)
        tenant, command = Tenant(name, simulate(benchmark.graph, cluster)), "bench"
        notes = [*bench_result(benchmark, tenant.alone).notes]
    else:
        compiled = compile_workload(work, cluster, placed)
        tenant, command = Tenant(name, simulate(compiled.graph, cluster)), "run"
        notes = [*run_result(compiled, tenant.alone).notes]
    if not tenant.alone.timeline.total_us:
        raise InputError("it takes no time", "Give it something to send, or more GPUs")
    return PlacedJob(tenant, command, placed, notes)

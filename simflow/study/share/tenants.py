"""Places the jobs that share a fabric, and runs them: each alone, and then all at once."""

from collections.abc import Callable, Sequence
from operator import attrgetter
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
from simflow.graph.joining import repeated, union
from simflow.graph.tasks import MAX_TASKS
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


class Tenant(NamedTuple):
    name: str
    alone: Simulation
    """One round of it. Its fabric and faults must be those of the others."""
    length_us: Callable[[Timeline], float] = attrgetter("total_us")


class Contention(NamedTuple):
    window_us: float
    round_us: list[list[float]]
    """Per job: the length of each round that ended within the window."""
    uses: list[Floats]
    """Per job and task of a round: how often it ran within the window."""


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
        _check_size(tenants, rounds)
        timelines = _simulated(tenants, rounds.astype(np.int64).tolist(), cluster)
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
    return Contention(window_us, round_us, uses)


def _check_size(tenants: Sequence[Tenant], rounds: Floats) -> None:
    tasks = rounds * [len(tenant.alone.graph) + 1 for tenant in tenants]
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


def _simulated(tenants: Sequence[Tenant], rounds: list[int], cluster: Cluster) -> list[Timeline]:
    """For each job, with a row for each round."""
    graphs = [repeated(each.alone.graph, n) for each, n in zip(tenants, rounds, strict=True)]
    whole, ends = simulate(union(graphs), cluster).timeline, np.cumsum([*map(len, graphs)])
    return [
        Timeline._make(
            column[end - len(graph) : end].reshape(count, -1)[:, :-1] for column in whole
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

"""Places each job that shares a fabric, and runs it alone there."""

from typing import NamedTuple

from simflow.analysis.benchmark import bench_result
from simflow.analysis.training import train_result
from simflow.analysis.workload import run_result
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.study.share.contention import Tenant
from simflow.study.share.jobs import ListedJob, in_job
from simflow.study.sweep.runner import Benchmark, Training
from simflow.topology.formats.host_file import Hosts
from simflow.training.launch.request import Request
from simflow.training.model.roofline import built_in_constants
from simflow.training.setup import TrainingSetup
from simflow.training.step import Folding
from simflow.workload.benchmark import compile_benchmark
from simflow.workload.placement import Allocator, Placed
from simflow.workload.simai.graph import compile_workload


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

"""Several jobs on one fabric: how much each slows the others."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from simflow.analysis.hot_links import Load, hot_links, loads_of
from simflow.analysis.training import result_of
from simflow.api.bench import bench_run
from simflow.api.run import WorkloadRun
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError, located
from simflow.files import StrPath
from simflow.results.network import SharedJob, ShareResult
from simflow.study.share.contention import Tenant, run_together
from simflow.study.share.jobs import ListedJob, in_job, jobs_of
from simflow.study.sweep.matrix import read_matrix
from simflow.study.sweep.runner import Benchmark, Training
from simflow.topology.fabric import Fabric
from simflow.topology.faults import healthy
from simflow.topology.formats.host_file import Hosts
from simflow.training.launch.request import Request
from simflow.training.model.roofline import built_in_constants
from simflow.training.step import TrainingStep
from simflow.workload.placement import Allocator, Placed


class _Job(NamedTuple):
    tenant: Tenant
    command: str
    placed: Placed
    warnings: list[str]


def share(
    jobs: StrPath,
    fabric: Fabric,
    settings: Settings | None = None,
    *,
    on_progress: OnProgress = ignore_progress,
) -> ShareResult:
    """Simulate the cases of a YAML matrix at once, each on servers of its own.

    A job's `gpus` is its size. All start together, and each repeats until all have ended a step.
    `settings` hold for all jobs, which may set their own placement and library options.
    """
    settings, matrix = settings or Settings(), read_matrix(jobs)
    cluster = Cluster(fabric, settings, on_progress)
    with located(jobs):
        ready = _prepared([*jobs_of(matrix, fabric, settings)], cluster)
        together = run_together([job.tenant for job in ready], on_progress)
    loads = [
        [*loads_of(job.tenant.alone, uses / together.window_us, job.tenant.name)]
        for job, uses in zip(ready, together.uses, strict=True)
    ]
    rows = []
    for job, round_us, met in zip(ready, together.round_us, _meetings(loads), strict=True):
        alone_us = job.tenant.length_us(job.tenant.alone.timeline)
        rows.append(
            SharedJob(
                name=job.tenant.name,
                command=job.command,
                gpus=len(job.placed.gpus),
                servers=job.placed.servers,
                alone_us=alone_us,
                shared_us=fmean(round_us),
                slowdown=round(fmean(round_us) / alone_us, 9),
                rounds=len(round_us),
                shares_links_with=[ready[other].tenant.name for other in met],
            )
        )
    return ShareResult(
        gpus=fabric.gpus,
        window_us=together.window_us,
        jobs=rows,
        hot_links=hot_links(cluster, (load for own in loads for load in own)),
        warnings=[*matrix.warnings, *_notes(ready, rows)],
    )


def _prepared(listed: list[ListedJob], cluster: Cluster) -> list[_Job]:
    """Each placed, and run alone there."""
    settings, places = cluster.settings, {}
    allocator = Allocator(cluster.fabric, settings.seed)
    # Jobs that name their hosts go first, so that no other takes those.
    for job in sorted(listed, key=lambda job: not _names_hosts(job, settings)):
        with in_job(job.name):
            places[job.name] = allocator.take(job.settings.placement, _gpus_of(job, allocator))
    clusters, jobs = {_library_key(settings): cluster}, []
    for job in listed:
        with in_job(job.name):
            if (key := _library_key(job.settings)) not in clusters:
                fabric = healthy(cluster.fabric)
                clusters[key] = Cluster(
                    fabric, job.settings, cluster.on_progress, profile=job.profile
                )
            jobs.append(_alone(job, clusters[key].for_job(places[job.name]), places[job.name]))
    if len({job.tenant.alone.graph.newest_first for job in jobs}) > 1:
        raise InputError(
            "a workload under the simai profile can share a fabric only with others like it",
            "Use the nccl profile",
        )
    return jobs


def _names_hosts(job: ListedJob, common: Settings) -> bool:
    placement = job.settings.placement
    return isinstance(placement, Hosts) and placement != common.placement


def _library_key(settings: Settings) -> str:
    return settings.model_dump_json(exclude={"placement", "job_gpus"})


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


def _alone(listed: ListedJob, cluster: Cluster, placed: Placed) -> _Job:
    name, work = listed.name, listed.work
    if isinstance(work, Training):
        constants = built_in_constants()
        step = TrainingStep(cluster, work.job, constants, hides_network=False)
        result = result_of(step, constants, Request(), [*listed.notes, *cluster.fabric.warnings])
        notes = result.warnings + ["It does not fit in the GPUs' memory."] * result.oom
        job = _Job(Tenant(name, step.simulation, step.length_us), "train", placed, notes)
    elif isinstance(work, Benchmark):
        bench, simulation = bench_run(cluster, work.collective, [work.size_bytes])
        job = _Job(Tenant(name, simulation), "bench", placed, bench.warnings)
    else:
        run = WorkloadRun(work, cluster)
        job = _Job(Tenant(name, run.simulation), "run", placed, run.result().warnings)
    if not job.tenant.alone.total_us:
        raise InputError("it takes no time", "Give it something to send, or more GPUs")
    return job


def _meetings(loads: list[list[Load]]) -> list[list[int]]:
    """Per job: the others that load one of its links."""
    none = np.empty(0, np.int32)
    links = [np.concatenate([none, *(each.link for each in own)]) for own in loads]
    met, size = [], max(int(each.max(initial=0)) for each in links) + 1
    for index, own in enumerate(links):
        is_own = np.zeros(size, np.bool_)
        is_own[own] = True
        met.append([i for i, other in enumerate(links) if i != index and is_own[other].any()])
    return met


def _notes(jobs: list[_Job], rows: list[SharedJob]) -> Iterator[str]:
    """One that holds for all jobs is given once. Their sizes and places are in the rows."""
    names: dict[str, list[str]] = {}
    for job in jobs:
        for note in dict.fromkeys(job.warnings):
            if not note.startswith(("The job ran on", "The job is placed", "The workload has")):
                names.setdefault(note, []).append(job.tenant.name)
    for note, own in names.items():
        yield note if len(own) == len(jobs) else f"{', '.join(own)}: {note}"
    if rows[1:] and not any(row.shares_links_with for row in rows):
        yield "No link carries two jobs, so none can slow another."

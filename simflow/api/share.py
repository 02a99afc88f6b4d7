"""`simflow.share`."""

from collections.abc import Iterator

import numpy as np

from simflow.analysis.congestion import packet_fields
from simflow.analysis.traffic import Load, hot_links, loads_of
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import located
from simflow.files import StrPath
from simflow.notes import NoteKind, kind_of_note
from simflow.results.network import SharedJob, ShareResult
from simflow.study.share.jobs import jobs_of
from simflow.study.share.tenants import PlacedJob, Rounds, contention_among, placed_jobs
from simflow.study.sweep.matrix import read_matrix
from simflow.topology.fabric import Fabric


def share(
    jobs: StrPath,
    fabric: Fabric,
    settings: Settings | None = None,
    *,
    on_progress: OnProgress = ignore_progress,
) -> ShareResult:
    """Simulate several jobs on one fabric at once, each on servers of its own.

    All start together, and each repeats until all have ended a step.

    Parameters
    ----------
    jobs : A YAML matrix as for `sweep`. Each case is a job, and its `gpus` is the job's size.
    fabric, on_progress : As for `bench`.
    settings : They hold for all jobs, which may set their own placement and library options.

    Returns
    -------
    Each job's time alone and beside the others, and the hottest links.

    Raises
    ------
    InputError
        If the file or a job is bad, or the jobs do not fit on the fabric.

    Examples
    --------
    >>> import pathlib, simflow
    >>> job = "{name: [a, b], collective: allreduce, size: 1G, gpus: 16}"
    >>> _ = pathlib.Path("jobs.yaml").write_text(f"products: [{job}]")
    >>> [job.slowdown for job in simflow.share("jobs.yaml", simflow.build_fabric(32)).jobs]
    [1.0, 1.0]
    """
    settings, matrix = settings or Settings(), read_matrix(jobs)
    cluster = Cluster(fabric, settings, on_progress)
    with located(jobs):
        ready = placed_jobs([*jobs_of(matrix, fabric, settings)], cluster)
        contention = contention_among([job.tenant for job in ready], cluster)
    loads = [
        [*loads_of(job.tenant.alone, rounds.uses / contention.window_us, job.tenant.name)]
        for job, rounds in zip(ready, contention.rounds, strict=True)
    ]
    rows = []
    for job, rounds, met in zip(ready, contention.rounds, _meetings(loads), strict=True):
        alone_us = job.tenant.alone_us
        rows.append(
            SharedJob(
                name=job.tenant.name,
                command=job.command,
                gpus=len(job.placed.gpus),
                servers=job.placed.servers,
                alone_us=alone_us,
                shared_us=rounds.mean_us,
                slowdown=round(rounds.mean_us / alone_us, 9),
                rounds=rounds.ended,
                shares_links_with=[ready[other].tenant.name for other in met],
            )
        )
    return ShareResult(
        gpus=fabric.gpus,
        window_us=contention.window_us,
        jobs=rows,
        hot_links=hot_links(cluster, (load for own in loads for load in own)),
        warnings=[*matrix.warnings, *_notes(ready, rows), *_fold_notes(rows, contention.rounds)],
        **packet_fields([contention.simulation]),
    )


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


def _notes(jobs: list[PlacedJob], rows: list[SharedJob]) -> Iterator[str]:
    """One that holds for all jobs is given once. Their sizes and places are in the rows."""
    names: dict[str, list[str]] = {}
    for job in jobs:
        for note in dict.fromkeys(job.notes):
            if kind_of_note(note) is not NoteKind.PLACEMENT:
                names.setdefault(note, []).append(job.tenant.name)
    for note, own in names.items():
        yield note if len(own) == len(jobs) else f"{', '.join(own)}: {note}"
    if rows[1:] and not any(row.shares_links_with for row in rows):
        yield "No link carries two jobs, so none can slow another."


def _fold_notes(rows: list[SharedJob], rounds: list[Rounds]) -> Iterator[str]:
    names: dict[int, list[str]] = {}
    for row, own in zip(rows, rounds, strict=True):
        if own.fold > 1:
            names.setdefault(own.fold, []).append(row.name)
    for fold, own_names in names.items():
        yield (
            f"{', '.join(own_names)}: Its rounds are so many that they were folded: every {fold:,} "
            "ran as one, which lasts as long and loads the links as much. So the shared times of "
            "jobs that meet it, and its own, are estimates."
        )

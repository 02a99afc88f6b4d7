"""`simflow.replay` and `simflow.trace_workload`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from simflow.analysis.notes import simulation_notes
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import Simulation
from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.hardware.validation import Ratio, Record
from simflow.names import folded
from simflow.results.replay import ReplayedRank, ReplayResult
from simflow.study.replay.replaying import Replayer
from simflow.study.replay.stragglers import PeerRanks, stragglers_of
from simflow.study.replay.timelines import activity_of, critical_path, lanes_of
from simflow.study.replay.transfers import call_rows
from simflow.topology.fabric import MAX_GPUS, Fabric
from simflow.traces.matching import MatchedJob, matched
from simflow.traces.rank import OpKind
from simflow.traces.reading import read_traces
from simflow.traces.setup import Growth, communications_of, growth_of, hardware_of, trace_notes
from simflow.traces.simai_workload import workload_of_trace
from simflow.units import first_few
from simflow.workload.placement import place
from simflow.workload.simai.layers import Workload

_MOST_RANKS_DRAWN = 16


class _WhatIfs(Record):
    dp: int | None = Field(ge=1, le=MAX_GPUS)
    compute_speed: Ratio = Field(ge=1e-3, le=1e3)


def replay(
    traces: StrPath | Sequence[StrPath],
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    groups: StrPath | None = None,
    dp: int | None = None,
    dp_group: str | Sequence[str] = (),
    no_straggler: int | str | Iterable[int | str] = (),
    compute_speed: float | str = 1,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> ReplayResult:
    """Find a traced job's late ranks, judge its transfers, and simulate it on a fabric.

    Parameters
    ----------
    traces : PyTorch's JSON traces or Chakra's `.et` files, or a folder of them.
    fabric, **options : The fabric, or `gpus` and the options of `build_fabric`. By default it has
        the trace's GPUs, in their usual servers.
    settings, on_progress : As for `bench`.
    groups : A Chakra trace's JSON file of groups, if it is not beside them.
    dp, dp_group : What if there were this many data-parallel ranks; and the groups that are those.
    no_straggler : What if these ranks, or "all", were no slower than their peers.
    compute_speed : What if kernels ran this many times as fast.

    Returns
    -------
    The measured and the simulated span, `stragglers`, a row for each call, and the critical path.

    Raises
    ------
    InputError
        If a file is damaged, the files are of different jobs, or an option is bad.

    Examples
    --------
    >>> import simflow
    >>> job = {"model": "llama3-8b", "gpus": 4, "tp": 2, "pp": 2, "seq": 2048, "global_batch": 4}
    >>> step = simflow.train(**job, chakra="step")
    >>> round(simflow.replay("step").simulated_us / 1e6 / step.step_time_s, 2)
    1.0
    """
    values: dict[str, Any] = {"dp": dp, "compute_speed": compute_speed}
    asked, settings = _WhatIfs(**values), settings or Settings()
    options = {name: value for name, value in options.items() if value is not None}
    stated = settings.job_gpus or options.get("gpus") or (fabric and fabric.gpus)
    job, inputs = _read(traces, groups, stated or None, on_progress)
    _check_size("--job-gpus", settings.job_gpus, job, "Drop it; --dp makes the job larger")
    growth, growth_notes = growth_of(
        job, asked.dp, [dp_group] if isinstance(dp_group, str) else dp_group
    )
    gpus = job.world_size * growth.copies
    hardware = hardware_of(job, gpus, fabric, options, settings, on_progress)
    cluster, replayer, peers = hardware.cluster, Replayer(job), PeerRanks(job)
    placed, layout = place(cluster, gpus), replayer.layout
    typical = {rank: peers.typical(rank) for rank in _chosen(no_straggler, job, peers)}

    rebuilt = replayer.with_transfers({}, job.transfer_us)  # It finds a cycle before any routing.
    by_copy = np.ones(gpus) if cluster.gpu_speed is None else cluster.gpu_speed[placed.gpus]
    by_copy = by_copy.reshape(growth.copies, -1)
    speed = by_copy[:, job.rank_numbers()]
    as_traced = communications_of(job, placed.gpus, Growth())
    simulation = unchanged = replayer.on(cluster, replayer.at_speed({}, speed[0]), *as_traced)
    changed = replayer.at_speed(typical, speed.min(axis=0) * asked.compute_speed)
    if what_ifs := [*_what_ifs(asked, [job.ranks[rank].rank for rank in typical], job)]:
        simulation = replayer.on(cluster, changed, *communications_of(job, placed.gpus, growth))
    timeline, simulated_us = simulation.timeline, replayer.span_us(simulation.timeline)

    # Late ranks are judged with the measured transfers, so that a wrong fabric cannot hide them.
    is_timed = bool(job.time_us.any())
    transfer_us = job.transfer_us if is_timed else unchanged.timeline.time_us[layout.transfers]
    rebuilt = rebuilt if is_timed else replayer.with_transfers({}, transfer_us)
    stragglers = stragglers_of(
        layout,
        peers,
        rebuilt,
        replayer.span_us(rebuilt),
        lambda some: replayer.with_transfers(some, transfer_us),
    )
    even = replayer.with_transfers({rank: peers.typical(rank) for rank in peers.ranks}, transfer_us)
    calls, alike = call_rows(
        job,
        hardware,
        *as_traced,
        rebuilt.start_us[layout.transfers],
        timeline.time_us[layout.transfers],
    )
    wait_us = np.bincount(job.rank, job.time_us - job.transfer_us[job.meeting], len(job.ranks))
    programs = [changed.get(rank, own).program for rank, own in enumerate(replayer.unchanged)]
    late = [job.rank_numbers().index(each.rank) for each in stragglers]
    drawn = sorted([*dict.fromkeys([*late, *range(len(job.ranks))])][:_MOST_RANKS_DRAWN])
    notes = [*trace_notes(job), *hardware.notes, *growth_notes, *cluster.fabric.warnings]
    notes += [*placed.notes, *simulation_notes(simulation), *_notes(simulation, job, peers)]
    if (by_copy != 1).sum() > (speed != 1).sum():
        notes.append(
            "A slow GPU's rank is not traced, so its compute is not simulated, and the others do "
            "not wait for it. Slow a traced rank's GPU to see that."
        )
    steps = max(each.steps for each in job.ranks)
    return ReplayResult(
        gpus=gpus,
        gpu_type=cluster.fabric.gpu_type.name,
        steps=steps,
        measured_us=replayer.measured_us,
        rebuilt_us=replayer.span_us(rebuilt) if is_timed else None,
        simulated_us=simulated_us,
        step_time_s=simulated_us / steps / 1e6 if steps else None,
        what_ifs=what_ifs,
        unchanged_us=replayer.span_us(unchanged.timeline),
        free_network_us=replayer.span_us(replayer.with_transfers(changed, 0 * transfer_us)),
        without_stragglers_us=replayer.span_us(even) if peers.ranks and is_timed else None,
        wait_share=wait_us.sum() / job.time_us.sum() if is_timed else None,
        ranks=[
            ReplayedRank(
                rank=each.rank or 0,
                path=each.path,
                exposed_comm_us=each.exposed_us,
                nccl_us=each.nccl_us,
                wait_us=own_us,
                compute_us=each.program.time_us[each.program.kind == OpKind.COMPUTE].sum(),
            )
            for each, own_us in zip(job.ranks, wait_us.tolist(), strict=True)
        ],
        stragglers=stragglers,
        collectives=calls,
        alike_calls=alike,
        critical_path=critical_path(layout, replayer.times(changed), timeline, replayer.first_us),
        warnings=[*dict.fromkeys(map(str, notes))],
        activity=activity_of(layout, programs, timeline, replayer.first_us),
        lanes=lambda: lanes_of(layout, programs, timeline, replayer.first_us, drawn),
        inputs=inputs,
    )


def trace_workload(
    traces: StrPath | Sequence[StrPath], *, groups: StrPath | None = None, gpus: int | None = None
) -> Workload:
    """Turn a trace into a SimAI workload.

    Parameters
    ----------
    traces, groups : As for `replay`.
    gpus : The job's, if the trace does not tell them.

    Returns
    -------
    A workload for `run` or `write_workload`. Its `warnings` say what the format cannot hold.

    Raises
    ------
    InputError
        As `replay` does, or if no call of the trace can be written.

    Examples
    --------
    >>> import simflow
    >>> _ = simflow.train(model="llama3-8b", gpus=8, tp=4, seq=2048, global_batch=2, chakra="step")
    >>> simflow.trace_workload("step").tp
    4
    """
    job, inputs = _read(traces, groups, gpus, ignore_progress)
    _check_size("--gpus", gpus, job, "Drop it")
    replayer = Replayer(job)
    free = replayer.with_transfers({}, np.zeros(len(job.kind)))
    start_us = free.start_us[replayer.layout.transfers] - replayer.first_us
    return workload_of_trace(job, start_us, replayer.span_us(free), inputs)


def _read(
    traces: StrPath | Sequence[StrPath],
    groups: StrPath | None,
    gpus: int | None,
    on_progress: OnProgress,
) -> tuple[MatchedJob, list[str]]:
    read = read_traces(
        [traces] if isinstance(traces, str | os.PathLike) else traces, groups, on_progress
    )
    if gpus is not None and not (isinstance(gpus, int) and 1 <= gpus <= MAX_GPUS):
        raise InputError(f"--gpus is {quoted(gpus)}", f"Give 1 to {MAX_GPUS:,}")
    job = matched(read, read.world_size or gpus)
    if not job.time_us.any() and not all(each.is_simulated for each in job.kinds):
        cause = "some of its calls have no time, and their sizes, groups or peers are not known"
        raise InputError(cause, "Give all the ranks or --gpus, and --groups", job.ranks[0].path)
    return job, read.inputs


def _check_size(flag: str, gpus: int | None, job: MatchedJob, fix: str) -> None:
    if gpus and gpus != job.world_size:
        raise InputError(f"{flag} is {gpus:,}, but the traced job has {job.world_size:,}", fix)


def _chosen(given: int | str | Iterable[int | str], job: MatchedJob, peers: PeerRanks) -> list[int]:
    listed = [given] if isinstance(given, int | str) else given
    words = [word.strip() for each in listed for word in str(each).split(",")]
    index = {str(job.ranks[rank].rank): [rank] for rank in peers.ranks}
    index |= {"all": peers.ranks} if index else {}
    for word in (word for word in words if folded(word) not in index):
        cause = f"--no-straggler is {quoted(word)}, which is no traced rank that has a peer"
        fix = (
            f"Give all, or some of {first_few([*index][:-1], 8)}"
            if index
            else "Give more ranks' traces"
        )
        raise InputError(cause, fix)
    return sorted({rank for word in words for rank in index[folded(word)]})


def _what_ifs(asked: _WhatIfs, typical: list[int | None], job: MatchedJob) -> Iterator[str]:
    if asked.dp:
        yield f"{asked.dp:,} data-parallel ranks"
    if typical:
        some = f"rank{'s' * bool(typical[1:])} {first_few(typical, 4)} no slower than its peers"
        yield "no straggler" if len(typical) == len(job.ranks) else some
    if asked.compute_speed != 1:
        yield f"kernels {asked.compute_speed:g} times as fast"


def _notes(simulation: Simulation, job: MatchedJob, peers: PeerRanks) -> Iterator[str]:
    if not len(job.kind):
        yield "The trace has no NCCL call, so the fabric has no effect."
    elif job.ranks[1:] and len(peers.ranks) < len(job.ranks):
        lone = [each.rank for rank, each in enumerate(job.ranks) if rank not in peers.ranks]
        yield (
            f"No other traced rank makes the same calls as rank {first_few(lone, 8)}, so why they "
            "are late cannot be told. The critical path still shows them."
        )
    if any(each.communicator.spans_domains for each in simulation.libraries.values()):
        yield "No measurement checks a replay across servers yet, so neither are its what-ifs."
    elif simulation.libraries:
        yield "No call leaves an NVLink domain, so NICs, switches and their faults have no effect."

"""The cluster that a trace is replayed on, and its calls as communications there."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings
from simflow.errors import InputError, quoted
from simflow.graph.tasks import NONE, Communication, Members
from simflow.hardware.gpus import gpu_type_of_device
from simflow.names import Collective, Intra
from simflow.topology.fabric import MAX_GPUS, Fabric
from simflow.topology.generate import describe_design, fabric_of
from simflow.topology.options import FabricOptions, design_of
from simflow.traces.matching import CallKind, MatchedJob
from simflow.traces.rank import LONG_LAG_US, OpKind
from simflow.units import counted, first_few, format_time
from simflow_native.jit import Ints

_DATA_PARALLEL = re.compile(
    r"data_parallel|(?<![a-z])[fh]?s?dp(?![a-z])|replicate|shard", re.IGNORECASE
)
_OF_GRADIENTS = (Collective.ALLREDUCE, Collective.REDUCESCATTER)
MOST_BLOCKING = 0.5
"""Of a data-parallel group's calls. Compute waits for more of a tensor-parallel group's."""
_NOTED_IDLE = 0.02


class Growth(NamedTuple):
    """More data-parallel ranks: the traced job side by side with copies of itself."""

    copies: int = 1
    groups: frozenset[tuple[str, tuple[int, ...] | None]] = frozenset()
    """Those that span the copies, by name and members."""


class TracedHardware(NamedTuple):
    cluster: Cluster
    gpu_doubt: str
    """Why the fabric's GPU cannot judge the measured transfers, if it cannot."""
    knows_network: bool
    notes: list[str]


def hardware_of(
    job: MatchedJob,
    gpus: int,
    fabric: Fabric | None,
    options: dict[str, Any],
    settings: Settings,
    on_progress: OnProgress,
) -> TracedHardware:
    """What the options leave out comes from the trace, and then from the GPU's usual server."""
    first, notes = job.ranks[0], list[str]()
    traced = gpu_type_of_device(first.device or "")
    if fabric and options:
        raise InputError("both a fabric and options to build one were given", "Give only one")
    knows_gpu = bool(fabric or traced or "gpu_type" in options)
    knows_network = bool(fabric or options.keys() & {"nic", "nics_per_server"})
    if fabric is None:
        own: dict[str, Any] = {"gpu_type": traced.name} if traced else {}
        if traced and "gpu_type" not in options:
            is_card = "pcie" in (first.device or "").lower() and traced.intra is not Intra.PCIE
            own |= {"intra": Intra.PCIE} if is_card else {}
            is_small = 1 < first.devices < min(traced.gpus_per_server, job.world_size)
            own |= {"gpus_per_server": first.devices} if is_small else {}
        size = options.get("gpus", gpus)
        given = cast(FabricOptions, {k: v for k, v in (own | options).items() if k != "gpus"})
        fabric = fabric_of(design := design_of(size, given, fill_servers=True))
        if not knows_gpu:
            cause = (
                f"{quoted(first.device)} is not known" if first.device else "The trace names no GPU"
            )
            notes.append(f"{cause}, so the fabric has {design.gpu_type.name}s (--gpu-type).")
        if design.servers > 1 and not knows_network:
            notes.append(
                f"A trace does not name its network, so this is {describe_design(design)}."
            )
    doubt = "" if knows_gpu else "the GPU is not known"
    if traced and traced.name not in fabric.gpu_type.name:
        doubt = "the fabric's GPU is not the trace's"
        notes.append(
            f"The trace is from {traced.name}s, but the fabric has {fabric.gpu_type.name}s "
            "(--gpu-type). That changes only the collectives; compute keeps its time unless you "
            "give --compute-speed."
        )
    if settings.across:
        notes.append("A trace's ranks keep their order, so --across has no effect.")
    version = re.match(r"2\.\d{1,3}\b", first.nccl_version or "")
    if version and not settings.nccl_version:
        settings = settings.replace(nccl_version=version[0])
    return TracedHardware(Cluster(fabric, settings, on_progress), doubt, knows_network, notes)


def communications_of(
    job: MatchedJob, gpus: Ints, growth: Growth
) -> tuple[list[Communication], Ints]:
    """And for each kind of call its communication, or NONE. Rank r of copy c is on the GPU
    gpus[c * world size + r]."""
    found, of_kind = list[Communication](), np.full(len(job.kinds), NONE, np.int32)
    shift = job.world_size * np.arange(growth.copies)[:, None]
    for index, kind in enumerate(job.kinds):
        if kind.collective is None or kind.members is None or kind.size_bytes is None:
            continue
        rows, pair_bytes = gpus[np.array(kind.members) + shift], None
        if (kind.group, kind.members) in growth.groups:
            rows = rows.reshape(1, -1)
        elif kind.pair_bytes:
            pair_bytes = np.array([kind.pair_bytes] * len(rows), np.float64)
        members = Members(rows, kind.group, one_way=kind.is_pair)
        # A size of 0 would send nothing, but a call that has a kernel greets its peers.
        size = kind.size_bytes or len(kind.members) * (kind.collective is Collective.ALLTOALL)
        of_kind[index] = len(found)
        found.append(Communication(kind.collective, members, size, pair_bytes))
    return found, of_kind


def growth_of(job: MatchedJob, dp: int | None, named: Sequence[str]) -> tuple[Growth, list[str]]:
    if dp is None:
        if named:
            raise InputError("--dp-group says what --dp makes larger", "Add --dp N, or drop it")
        return Growth(), []
    shared = [each for each in job.kinds if each.collective is not Collective.SENDRECV]
    kinds = _data_parallel(job, shared, named)
    if not all(each.is_simulated for each in kinds):
        cause = "the trace lacks the sizes or members of its data-parallel collectives"
        raise InputError(f"{cause}, so --dp cannot time them", "Profile with record_shapes=True")
    # Smaller groups, such as those of experts, grow by the same factor.
    size = max(len(each.members or ()) for each in kinds)
    if dp < size or dp % size or dp // size * job.world_size > MAX_GPUS:
        fix = f"Give a multiple of {size:,}, for at most {MAX_GPUS:,} GPUs"
        raise InputError(f"--dp is {dp:,}, but the trace has {size:,} data-parallel ranks", fix)
    names = first_few([*dict.fromkeys(quoted(each.group) for each in kinds)], 4)
    note = (
        f"--dp takes {names} as data-parallel (--dp-group). Each rank keeps its batch, its compute "
        "and its buffers' sizes, and each new one is as late as the rank that it copies."
    )
    return Growth(dp // size, frozenset((each.group, each.members) for each in kinds)), [note]


def _data_parallel(job: MatchedJob, kinds: list[CallKind], named: Sequence[str]) -> list[CallKind]:
    groups = {each.group: len(each.members or ()) for each in kinds}
    listed = first_few([f"{quoted(name)} of {size}" for name, size in groups.items()], 12)
    fix = f"Name them with --dp-group. The groups are {listed}" if groups else "Drop --dp"
    if named:
        for name in set(named) - groups.keys():
            raise InputError(f"the trace has no group {quoted(name)}", fix)
        return [each for each in kinds if each.group in named]
    if described := [each for each in kinds if _DATA_PARALLEL.search(each.description)]:
        return described
    if len({each.members for each in kinds}) != 1:
        raise InputError("the trace does not say which of its groups are data-parallel", fix)
    if (
        blocking_share(job, [each for each in kinds if each.collective in _OF_GRADIENTS])
        > MOST_BLOCKING
    ):
        cause = "the trace's only group may be tensor-parallel, since compute waits for each call"
        raise InputError(cause, fix)
    return kinds


def blocking_share(job: MatchedJob, kinds: Sequence[CallKind]) -> float:
    """Of the first rank's calls of these kinds: those that the very next op waits for."""
    program, chosen = job.ranks[0].program, {*kinds}
    is_chosen = np.array([each in chosen for each in job.kinds], np.bool_)
    ops = job.op[(job.rank == 0) & is_chosen[job.kind[job.meeting]]]
    ops = ops[ops + 1 < len(program.kind)]
    blocks = np.isin(ops, program.edges[0, program.edges[1] == program.edges[0] + 1])
    blocks |= (program.stream[ops] == program.stream[ops + 1]) & (
        program.kind[ops + 1] != OpKind.NCCL
    )
    return float(blocks.mean()) if len(ops) else 0.0


def trace_notes(job: MatchedJob) -> Iterator[str]:
    """On what the trace does not tell."""
    yield from job.notes
    if (traced := len(job.ranks)) < job.world_size:
        yield (
            f"Only {traced:,} of {job.world_size:,} ranks are traced. So who else is late cannot "
            "be known, transfers and gains are upper bounds, and the simulation has neither the "
            "waits for missing ranks nor the traffic of groups that have no traced rank."
        )
    calls = np.bincount(job.kind, minlength=len(job.kinds))
    causes: dict[str, Callable[[CallKind], bool]] = {
        "no size (profile with record_shapes=True)": lambda kind: kind.size_bytes is None,
        "no known members or peer": lambda kind: kind.members is None,
        "an unknown operation, or one that is not modelled": lambda kind: kind.collective is None,
    }
    for cause, applies in causes.items():
        if count := sum(
            n for n, kind in zip(calls.tolist(), job.kinds, strict=True) if applies(kind)
        ):
            yield (
                f"{counted(count, 'call')} of {len(job.kind):,} {'has' if count == 1 else 'have'} "
                f"{cause}. There the measured transfer stands in, whatever the fabric."
            )
    idle_us = max(
        each.program.lag_us[each.program.lag_us > LONG_LAG_US].sum() for each in job.ranks
    )
    if idle_us > _NOTED_IDLE * max(each.program.time_us.sum() for each in job.ranks):
        yield (
            f"A rank's launched work stood idle for up to {format_time(idle_us)} in all, for no "
            "cause that the trace shows. Those gaps are kept as they are."
        )
    if any(each.is_assumed for each in job.kinds):
        yield "The trace does not record its groups, so each is taken to have all the ranks."

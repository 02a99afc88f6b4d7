"""Notes on a simulation: what it approximates, and what the library does with an unusual fabric."""

from collections.abc import Iterator, Sequence
from operator import attrgetter, itemgetter

import numpy as np

from simflow.analysis.confidence import beyond_measured
from simflow.collectives.library import Library
from simflow.collectives.tuning import MAX_CHANNELS
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import Simulation
from simflow.engine.transfer import FlowTransfer, Transfer
from simflow.hardware.gpus import Architecture
from simflow.hardware.profiles import KernelKind, Profile
from simflow.names import Algorithm, Collective, Intra
from simflow.notes import Note, NoteKind
from simflow.results.collectives import OpResult
from simflow.topology.links import describe_link
from simflow.topology.naming import Namer
from simflow.units import counted, format_size


def simulation_notes(simulation: Simulation, ops: Sequence[OpResult] = ()) -> list[str]:
    """`ops` are those that the result lists."""
    cluster, communications = simulation.cluster, simulation.graph.communications
    notes = list(cluster.notes)
    for members, library in simulation.libraries.items():
        used = {each.collective for each in communications if each.members == members}
        notes += (note for kind, note in sorted(library.notes.items()) if kind in used)
        notes += _library_notes(library, used)
        if not cluster.simai:
            own = [op for op in ops if op.group == members.name and op.channels]
            notes += (*_changed_plans(library, own, cluster.profile), *_stand_ins(library))
            notes += beyond_measured(cluster, library, own)
    notes += _estimate_notes(simulation.transfers)
    notes += simulation.packets.notes if simulation.packets else ()
    by_flows = [each for each in simulation.transfers if isinstance(each, FlowTransfer)]
    return [*dict.fromkeys([*notes, *_simai_notes(by_flows, cluster)])]


def _estimate_notes(transfers: Sequence[Transfer | None]) -> Iterator[str]:
    summed = [each for each in transfers if each and each.schedule.listed]
    if any(each.loaded.pattern.is_estimated for each in summed):
        yield Note(
            "An all-to-all has too many pairs to hash each one, so ECMP's loads between switches "
            "are estimated, from --seed. Expect its time within 1% of the exact sum's. Among links "
            "that are about as busy, the one that is named may differ.",
            NoteKind.APPROXIMATION,
        )
    if any(each.schedule.algorithm is Algorithm.PAT for each in summed):
        yield Note(
            "PAT has too many hops to keep each one, so a group is timed on the sum of their "
            "loads. Those of its lightest phases, and the time to fill its pipeline, are "
            "estimated.",
            NoteKind.APPROXIMATION,
        )


def _changed_plans(library: Library, ops: Sequence[OpResult], profile: Profile) -> Iterator[str]:
    """NCCL plans by its own estimates, so less hardware can get a better plan."""
    if not ops or (usual := library.as_usual()) is None:
        return
    changed: dict[tuple[int, Collective], list[str]] = {}
    for op in filter(attrgetter("bytes"), ops):
        plans = [_plan(each, op, profile) for each in (library, usual)]
        if plans[0] != plans[1]:
            changed[op.bytes, op.collective] = plans
    if changed:
        (size, collective), (own, other) = max(changed.items())
        cause, channels = "this NVLink speed", max(library.paths.channels, usual.paths.channels)
        if library.paths.nics != usual.paths.nics:
            is_rack = library.communicator.router.fabric.nvlink_domain
            where = "an NVLink domain" if is_rack else "a server"
            cause = f"{counted(library.paths.nics, 'NIC')} in {where}"
        yield (
            f"With {cause}, NCCL chooses otherwise at {counted(len(changed), 'size')}: for "
            f"{collective} at {format_size(size)}, {own} in place of {other}. NCCL's choice can "
            "make less hardware faster, or more slower. To compare like with like, force --algo, "
            f"--proto and --nccl NCCL_MIN_NCHANNELS={channels}."
        )


def _plan(library: Library, op: OpResult, profile: Profile) -> str:
    schedule = library.schedule(op.collective, op.bytes, profile)
    assert schedule is not None
    channels = f"{schedule.channels} of {library.paths.channels} channels"
    if schedule.costs.kernel is KernelKind.NVLS:
        channels = counted(library.paths.heads, "head")
    return f"{schedule.algorithm} {schedule.protocol} on {channels}"


def _stand_ins(library: Library) -> Iterator[str]:
    fabric = library.communicator.router.fabric
    if library.paths.ranks == 1:
        return
    if library.paths.architecture is Architecture.CDNA:
        yield (
            "RCCL is simulated with NCCL's algorithms and tuner. Its own tuner and its kernels for "
            "small sizes are not modelled."
        )
    if fabric.gpu_type.sparse_mesh and fabric.intra is Intra.MESH:
        yield (
            f"The {fabric.gpu_type.name}'s mesh is simulated as if a GPU could use all its links "
            "for any peer. That suits rings, but overstates sends and all-to-alls in a server."
        )
    if fabric.intra is Intra.PCIE and not library.paths.has_nvlink:
        yield (
            "A server's PCIe is simulated as one switch. Where traffic crosses a CPU or two, it "
            "can be much slower: give --pcie what a pair of GPUs reaches."
        )
    if library.paths.plugin.platform:
        yield (
            f"EFA with these GPUs is taken to be AWS's {library.paths.plugin.platform}, whose "
            "plugin changes NCCL's buffers and choices."
        )


def _simai_notes(transfers: Sequence[FlowTransfer], cluster: Cluster) -> Iterator[str]:
    if worst := max(
        filter(None, (each.overdriven_link() for each in transfers)),
        key=itemgetter(0),
        default=None,
    ):
        speedup, link = worst
        yield (
            "As in SimAI, each packet's time is cut to whole nanoseconds. That lets "
            f"{describe_link(cluster.fabric, cluster.links, link)} carry {speedup - 1:.1%} more "
            "than its rate, so times may be below what the links allow. The nccl profile does not "
            "cut."
        )
    for each in (transfer.schedule for transfer in transfers if transfer.schedule.listed):
        what, how = "an all-to-all", "on its links' summed loads"
        if each.repeats > 1:
            what, how = "a ring", "on its first steps, which overstates hash collisions"
        text = f"With this many flows, {what} is timed {how}. --engine steps simulates each flow."
        yield Note(text, NoteKind.APPROXIMATION)


def _library_notes(library: Library, used: set[Collective]) -> Iterator[str]:
    communicator = library.communicator
    router, members = communicator.router, np.flatnonzero(np.bincount(communicator.members))
    without_nic, relaying = members[router.nics.borrows[members]], router.nvlink.forwards[members]
    if communicator.spans_domains and len(without_nic):
        yield (
            f"There is no NIC on {Namer(router.fabric).gpus(without_nic)}, so traffic takes a "
            "detour over "
            "NVLink to a neighbour's."
        )
    if not library.tuning.pxn and Collective.ALLTOALL in used and _crosses_networks(library):
        yield (
            "PXN is off, but no switch joins some of these GPUs' rails. The all-to-all is relayed "
            "over NVLink all the same; NCCL would fail to connect."
        )
    domain_size = np.bincount(router.domain)[router.domain]
    cut_off = members[
        domain_size[members] < min(router.fabric.gpus_per_server, domain_size.max()) / 2
    ]
    if communicator.spans_domains and len(cut_off):
        yield (
            f"There is no NVLink from {Namer(router.fabric).gpus(cut_off)} to most of the server, "
            "so that traffic "
            "crosses the network. A group has only as many rings as its smallest part has NICs."
        )
    nics = communicator.nics if communicator.spans_domains else None
    if nics and ((nics.count > 2 * nics.owners) & (nics.count > MAX_CHANNELS)).any():
        yield (
            f"An NVLink domain has {nics.count.max()} ports on its planes, and rings and trees use "
            f"at most {MAX_CHANNELS}. Real NICs stripe over their planes, so they would be faster."
        )
    if communicator.ranks > 1 and relaying.any():
        yield (
            f"{counted(int(relaying.sum()), 'GPU')} are not all wired to each other, so they relay "
            "for their neighbours, and rings follow rank order in both directions."
        )


def _crosses_networks(library: Library) -> bool:
    communicator, nics = library.communicator, library.communicator.router.nics
    members = communicator.by_rank
    if not communicator.spans_domains or np.ptp(np.diff(nics.first_nic)[members]):
        return False
    return bool(np.ptp(communicator.router.network_of(nics.nic[nics.first_nic[members]]), 1).any())

"""How far to trust a simulation: its validated error, and notes on where it goes beyond the
measurements, on what it approximates, and on what the library does with an unusual fabric."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from simflow.collectives.library import Library
from simflow.collectives.tuning import MAX_CHANNELS
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import Simulation
from simflow.engine.transfer import FlowTransfer
from simflow.hardware.accuracy import BAND_NAMES, Validation, band_of, cluster_kind, validation_of
from simflow.names import Collective
from simflow.notes import Note, NoteKind
from simflow.results.collectives import OpResult
from simflow.topology.connectivity import name_gpus
from simflow.topology.links import describe_link
from simflow.units import counted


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
            notes += _beyond_measured(library, own)
    by_flows = [each for each in simulation.transfers if isinstance(each, FlowTransfer)]
    return [*dict.fromkeys([*notes, *_simai_notes(by_flows, cluster)])]


def kind_of(library: Library) -> str:
    communicator = library.communicator
    fabric = communicator.router.fabric
    servers = communicator.servers_spanned
    return cluster_kind(fabric.intra, fabric.nic_kind, servers, library.paths.servers)


def expected_error(library: Library, collective: Collective, size_bytes: int) -> float | None:
    known = validation_of(kind_of(library), collective)
    is_alike = library.paths.architecture in known.architectures
    return known.errors[band_of(size_bytes)] if is_alike else None


def _beyond_measured(library: Library, ops: Sequence[OpResult]) -> Iterator[str]:
    """For ops of one library that send anything."""
    kind = kind_of(library)
    for collective in dict.fromkeys(op.collective for op in ops):
        known = validation_of(kind, collective)
        if not known.sites:
            yield f"There is no measurement of {collective} on this kind of cluster ({kind})."
        elif gaps := list(_gaps(library, known, [op for op in ops if op.collective is collective])):
            yield (
                f"This goes beyond the measurements of {collective} on this kind of cluster "
                f"({kind}; {counted(known.sites, 'site')}), which have {'; '.join(gaps)}."
            )


def _gaps(library: Library, known: Validation, ops: Sequence[OpResult]) -> Iterator[str]:
    if library.paths.ranks > known.most_gpus:
        yield f"at most {known.most_gpus:,} GPUs"
    if library.paths.architecture not in known.architectures:
        yield f"no GPU like the {library.communicator.router.fabric.gpu_type.name}"
    if bands := sorted(
        {band_of(op.bytes) for op in ops if known.errors[band_of(op.bytes)] is None}
    ):
        yield f"no size of {' or '.join(BAND_NAMES[band] for band in bands)}"
    if algorithms := sorted({op.algorithm for op in ops} - set(known.algorithms)):
        yield f"no run of {' or '.join(algorithms)}"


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
    router, members = communicator.router, np.unique(communicator.members)
    without_nic, relaying = members[router.nics.borrows[members]], router.nvlink.forwards[members]
    if communicator.spans_domains and len(without_nic):
        yield (
            f"There is no NIC on {name_gpus(without_nic)}, so traffic takes a detour over "
            "NVLink to a neighbour's."
        )
        if library.paths.doubles_channels:
            yield (
                f"With {counted(library.paths.nics, 'NIC')} in a server, NCCL doubles its "
                f"channels, which can outweigh the loss. To compare like with like, give a whole "
                f"fabric --nccl NCCL_MIN_NCHANNELS={library.paths.channels}."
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
            f"There is no NVLink from {name_gpus(cut_off)} to most of the server, so that traffic "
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

"""Notes on what a collective library does where a fabric is not as it expects."""

from collections.abc import Iterator

import numpy as np

from simflow.collectives.library import Library
from simflow.collectives.tuning import MAX_CHANNELS
from simflow.names import Collective
from simflow.topology.connectivity import name_gpus
from simflow.units import counted


def library_notes(library: Library, used: set[Collective]) -> Iterator[str]:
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

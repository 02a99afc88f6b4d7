"""The least time that any algorithm needs, from what must cross a GPU's and a server's links."""

import numpy as np

from simflow.collectives.library import Library
from simflow.names import Collective
from simflow.units import BYTES_PER_US_PER_GBPS


def bound_us_per_byte(library: Library, collective: Collective) -> float:
    communicator, paths, tuning = library.communicator, library.paths, library.tuning
    ranks, sharp = communicator.ranks, tuning.sharp and communicator.spans_domains
    if ranks == 1:
        return 0.0
    # Without switches that add, an allreduce must send nearly twice its buffer over every cut.
    in_switches = sharp or (tuning.nvls and paths.heads > 0)
    gpu_share = collective.bus_factor(ranks)
    if collective is Collective.ALLREDUCE and in_switches:
        gpu_share = 1.0
    gpu_gbs = paths.inner_gbs * (paths.ranks_per_server > 1) + paths.gpu_nic_gbs * (
        paths.servers > 1
    )
    bound = gpu_share / (8 * gpu_gbs * BYTES_PER_US_PER_GBPS)
    if not communicator.spans_domains:
        return bound
    local = communicator.segment_size
    servers = communicator.segments_in_group[communicator.group_of_segment]
    share = np.ones(len(local))
    if collective is Collective.ALLREDUCE and not sharp:
        share = 2 * (servers - 1) / servers
    elif collective.splits_buffer:
        share = (ranks - local) / ranks * (local if collective is Collective.ALLTOALL else 1)
    nics = communicator.nics
    segment = np.repeat(np.arange(len(local)), nics.count)
    gbps = np.bincount(segment, communicator.router.links.gbps[nics.nic[:-1]], len(local))
    cut = (servers > 1) & (gbps > 0)
    if collective is Collective.ALLREDUCE and cut.any():
        # That share is an average, so it holds only against the best-connected server.
        gbps = np.full(len(local), gbps[cut].max())
    return float((share[cut] / (gbps[cut] * BYTES_PER_US_PER_GBPS)).max(initial=bound))

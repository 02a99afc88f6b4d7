"""The least time that any algorithm needs, from what must cross a GPU's and a server's links."""

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.library import Library
from simflow.names import Collective
from simflow.topology.links import Tier
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow_native.jit import Floats


def send_bounds_us_per_byte(communicator: Communicator) -> Floats:
    """For each part of a pipeline's pairs: one stage may send over NVLink and the next not."""
    router, pairs = communicator.router, communicator.by_rank
    links, gpus = router.links, router.fabric.gpus
    nvlink_gbps = np.bincount(links.tail, links.gbps * (links.tier == Tier.INTRA), gpus)
    user = np.arange(gpus).repeat(np.diff(router.nics.first_nic))
    nic_gbps = np.bincount(user, links.gbps[router.nics.nic], gpus)
    # A GPU that has no NIC could borrow several.
    nic_gbps = np.where(router.nics.borrows, nvlink_gbps[:gpus], nic_gbps)
    inside = router.domain[pairs[:, :1]] == router.domain[pairs[:, 1:]]
    gbps = np.where(inside, nvlink_gbps[pairs], nic_gbps[pairs]).reshape(communicator.parts, -1)
    with np.errstate(divide="ignore"):
        bounds: Floats = 1 / (gbps.min(axis=1) * BYTES_PER_US_PER_GBPS)
    return bounds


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
    nics = communicator.all_nics
    segment = np.repeat(np.arange(len(local)), nics.count)
    gbps = np.bincount(segment, communicator.router.links.gbps[nics.nic[:-1]], len(local))
    cut = (servers > 1) & (gbps > 0)
    if collective is Collective.ALLREDUCE and cut.any():
        # That share is an average, so it holds only against the best-connected server.
        gbps = np.full(len(local), gbps[cut].max())
    return float((share[cut] / (gbps[cut] * BYTES_PER_US_PER_GBPS)).max(initial=bound))

"""Chooses how a collective runs: its algorithm, channels and chunks."""

import math

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.direct import lay_out_all_pairs, lay_out_neighbours
from simflow.collectives.layout import HopCost, Layout, Schedule
from simflow.collectives.ring import lay_out_chains, lay_out_rings, ring_counts
from simflow.hardware.profiles import Profile
from simflow.names import Collective

_CHANNELS_PER_RING = 2
_RING_CHUNK_BYTES = 2 << 20
_CHAIN_CHUNK_BYTES = 512 << 10
_LEAST_SLICE_BYTES = 32 << 10


def schedule_of(
    communicator: Communicator, collective: Collective, size_bytes: int, profile: Profile
) -> Schedule:
    ranks, steps, slices = communicator.ranks, 1, 1
    direct = collective in (Collective.ALLTOALL, Collective.SENDRECV)
    rings = ring_counts(communicator)
    channels = np.minimum(rings * _CHANNELS_PER_RING, max(1, size_bytes // _LEAST_SLICE_BYTES))
    fewest = 1 if direct else int(channels.min())
    share = size_bytes / fewest
    chain = collective in (Collective.BROADCAST, Collective.REDUCE)
    if collective is Collective.ALLTOALL:
        share /= ranks
    elif chain:
        steps = math.ceil(share / _CHAIN_CHUNK_BYTES)
        share /= steps
    elif not direct:
        rounds = math.ceil(share / ranks / _RING_CHUNK_BYTES)
        steps = rounds * (ranks - 1) * (2 if collective is Collective.ALLREDUCE else 1)
        share /= ranks * rounds
        slices = 2 if share > _LEAST_SLICE_BYTES else 1

    def lay_out(list_connections: bool) -> Layout:
        if collective is Collective.ALLTOALL:
            return lay_out_all_pairs(communicator, list_connections)
        if collective is Collective.SENDRECV:
            return lay_out_neighbours(communicator)
        if chain:
            return lay_out_chains(communicator, channels, collective is Collective.REDUCE)
        return lay_out_rings(communicator, channels)

    peers = ranks - 1 if collective is Collective.ALLTOALL else 1 if direct else channels.max()
    return Schedule(
        algorithm="direct" if direct else "ring",
        protocol="simple",
        channels=fewest,
        layout_key=collective if direct else (collective if chain else "ring", channels.max()),
        lay_out=lay_out,
        hops=int(communicator.members.size * peers),
        steps=steps,
        slices=slices,
        payload_bytes=share / slices,
        launch_us=profile.launch_us,
        nvlink=HopCost(profile.nvlink_hop_us),
        network=HopCost(profile.network_hop_us),
    )

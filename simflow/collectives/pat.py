"""PAT: allgather and reducescatter over binomial trees, for groups with one GPU in each server."""

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.pattern import HopGraph, Pattern, Place
from simflow.routing.router import connect
from simflow_native.connections import ANY_NIC


def lay_out_pat(communicator: Communicator, channels: int, gathers: bool) -> Pattern:
    """An allgather starts with its farthest peer and ends with its nearest, which gets half of all
    the shards. A reducescatter does the reverse."""
    graph = HopGraph(communicator.router, channels)
    ranks, nics = communicator.ranks, communicator.nics
    distances = [1 << power for power in range((ranks - 1).bit_length())]
    member = np.arange(communicator.members.size)
    rank, gpu = member % ranks, communicator.members
    for channel in range(channels):
        nic = nics.nic[np.where(nics.count, nics.first[:-1] + channel % nics.count.clip(1), -1)]
        for phase, distance in enumerate(distances[::-1] if gathers else distances):
            peer = member - rank + (rank + distance) % ranks
            shards = len(range(distance, ranks, 2 * distance))
            ends = np.where((nic == ANY_NIC) | (nic[peer] == ANY_NIC), ANY_NIC, [nic, nic[peer]])
            place = Place(
                member // ranks * channels + channel,
                phase * len(member) + member,
                (phase + 1) * len(member) + peer,
                shards,
            )
            graph.connect(place, connect(gpu, gpu[peer], ends[0], ends[1], channel, shards))
        graph.end_lane()
    return graph.pattern()

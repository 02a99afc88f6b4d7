"""All-to-all and sendrecv: each rank sends straight to its peers."""

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.layout import Layout, no_upstream
from simflow.routing.router import connect
from simflow_native.connections import ANY_NIC
from simflow_native.jit import Ints


def lay_out_all_pairs(communicator: Communicator, list_connections: bool) -> Layout:
    """One stream a group, whose loads are summed over its pairs; or else one a connection."""
    members = communicator.by_rank
    if list_connections:
        # Rank r sends to r + 1 first, then r + 2, so that no receiver is everyone's first.
        ranks = np.arange(communicator.ranks)
        peers = (ranks[:, None] + ranks[1:]) % len(ranks)
        return _lay_out_pairs(
            communicator, members.repeat(len(ranks) - 1), members[:, peers].ravel()
        )
    return Layout(
        None,
        communicator.router.route_all_pairs(members, communicator.sender_table(pxn=True)),
        communicator.segments_in_group > 1,
        np.arange(communicator.groups + 1),
        *no_upstream(communicator.groups),
    )


def lay_out_neighbours(communicator: Communicator) -> Layout:
    """Each rank sends to the next, and the last to the first."""
    members = communicator.by_rank
    return _lay_out_pairs(communicator, members.ravel(), np.roll(members, -1, axis=1).ravel())


def _lay_out_pairs(communicator: Communicator, source: Ints, destination: Ints) -> Layout:
    """A transfer between servers is split evenly over the NICs of its destination."""
    router = communicator.router
    nic_count, first_nic = np.diff(router.nics.first_nic), router.nics.first_nic
    remote = router.domain[source] != router.domain[destination]
    lanes = np.where(remote, np.maximum(nic_count[destination], 1), 1)
    pair = np.repeat(np.arange(len(lanes)), lanes)
    lane = np.arange(len(pair)) - np.repeat(np.cumsum(lanes) - lanes, lanes)
    source, destination, remote = source[pair], destination[pair], remote[pair]
    index = destination % router.fabric.gpus_per_server
    sender = communicator.sender_table(pxn=True)[source, index]
    by_nic = remote & (nic_count[sender] > 0) & (nic_count[destination] > 0)
    nic = np.append(router.nics.nic, ANY_NIC)
    source_nic = nic[np.where(by_nic, first_nic[sender] + lane % nic_count[sender].clip(1), -1)]
    destination_nic = nic[np.where(by_nic, first_nic[destination] + lane, -1)]
    connections = connect(source, destination, source_nic, destination_nic, lane, 1 / lanes[pair])
    hops = len(pair)
    return Layout(
        connections, router.route(connections), remote, np.arange(hops + 1), *no_upstream(hops)
    )

"""All-to-all and sendrecv: each rank sends straight to its peers, with no tuner.

An all-to-all works through the other servers in a fixed order of offsets. Each channel serves one
offset at a time, so a GPU talks to a sliding window of servers: one *round*.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.context import BYTES_PER_US_PER_GBS, Context
from simflow.collectives.pattern import (
    CollectiveSchedule,
    HopCost,
    LibraryCosts,
    Pairs,
    Pattern,
    rings_upstream,
)
from simflow.hardware.profiles import KernelKind
from simflow.names import Collective, NicKind, Protocol
from simflow.routing.router import connect
from simflow.routing.routes import ranges
from simflow_native.connections import ANY_NIC
from simflow_native.jit import Floats, Ints, Longs

DIRECT = "direct"
_NIC_GBS_PER_CHANNEL = 14
_MOST_RANKS_PER_OFFSET = 8
_MOST_LL_BYTES = 16 << 10
_NVLINK_CHUNK_BYTES = 512 << 10


def direct_schedule(context: Context, sizes: Floats | None = None) -> CollectiveSchedule:
    """With `sizes` for each pair, channels and protocol are those of the largest."""
    communicator, paths, pxn = context.communicator, context.paths, context.tuning.pxn
    all_to_all = context.collective is Collective.ALLTOALL
    peers = paths.ranks - 1 if all_to_all else 1
    pair_bytes = context.size_bytes / (paths.ranks if all_to_all else 1)
    shares = None
    if sizes is not None:
        pair_bytes = max(float(sizes.max()), 1.0)
        shares = sizes / pair_bytes
    parts = _channels_per_peer(context, pair_bytes, paths.ranks if all_to_all else 2)
    window = max(1, _power_of_two(paths.channels) // parts)
    rounds = (
        max(1, math.ceil((paths.ranks // _ranks_per_offset(communicator) - 1) / window))
        if all_to_all
        else 1
    )
    uses_ll = paths.servers == 1 and pair_bytes / parts <= _MOST_LL_BYTES
    remote_peers = min(peers, paths.ranks - paths.ranks_per_server)
    listed = CollectiveSchedule(
        DIRECT,
        Protocol.LL if uses_ll else Protocol.SIMPLE,
        parts,
        (context.collective, parts, rounds, "listed" if shares is None else shares.tobytes()),
        partial(_list_pairs, communicator, pxn, parts, rounds, all_to_all, shares),
        communicator.senders.size * peers,
        1,
        1,
        pair_bytes,
        _costs(context, uses_ll, pair_bytes, parts, peers, remote_peers / rounds),
        connections_per_hop=parts,
    )
    if not all_to_all or shares is not None:
        return listed
    return listed._replace(
        pattern_key=(context.collective, parts, rounds),
        lay_out=partial(_sum_pairs, communicator, pxn, parts, rounds),
        hops=communicator.groups,
        algorithm_steps=rounds,
        listed=listed,
    )


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _ranks_per_offset(communicator: Communicator) -> int:
    """A server's, or at most eight where a group spans larger NVLink domains."""
    if not communicator.spans_domains:
        return communicator.ranks
    return int(np.gcd.reduce(communicator.segment_size, initial=_MOST_RANKS_PER_OFFSET))


def _channels_per_peer(context: Context, pair_bytes: float, peers: int) -> int:
    """`peers` is how many the program says that a rank has."""
    paths = context.paths
    channels = _power_of_two(paths.channels)
    wanted = 2 * paths.nvlinks
    if paths.servers > 1:
        given = context.tuning.channels_per_network_peer
        wanted = given or _channels_per_network_peer(context, channels, peers)
    most = min(_power_of_two(wanted), channels)
    count = most
    while count > 1 and count * paths.ranks > channels:
        count //= 2
    least_part_bytes, most_part_bytes = _NVLINK_CHUNK_BYTES // 8, _NVLINK_CHUNK_BYTES * 32
    if paths.servers > 1:
        most_part_bytes = context.network_chunk_bytes
        least_part_bytes = most_part_bytes // 2
    count = min(count, math.ceil(pair_bytes / least_part_bytes))
    while count < most and pair_bytes / count > most_part_bytes:
        count = min(2 * count, most)
    return count


def _channels_per_network_peer(context: Context, channels: int, peers: int) -> int:
    paths, tuning = context.paths, context.tuning
    is_striped = context.communicator.router.fabric.nic_kind is NicKind.EFA
    nics = 1 if is_striped else round(paths.gpu_nic_gbs / paths.nic_gbs)
    if tuning.before(2, 20):
        return 2
    if tuning.before(2, 29):
        return max(1 if paths.ranks > 2 * channels else 2, nics)
    count = _power_of_two(max(2, nics, math.ceil(paths.gpu_nic_gbs / _NIC_GBS_PER_CHANNEL)))
    count, peers = min(count, channels), paths.ranks if tuning.before(2, 30) else peers
    while count > 1 and count * math.ceil(peers / 8) > channels:
        count //= 2
    return count


def _costs(
    context: Context, uses_ll: bool, pair_bytes: float, parts: int, peers: int, posted: float
) -> LibraryCosts:
    """`posted` is how many peers a GPU's proxy thread sends to over the network in one round."""
    profile, across, part_bytes = context.profile, context.paths.servers > 1, pair_bytes / parts
    chunk_bytes = context.network_chunk_bytes if across else _NVLINK_CHUNK_BYTES
    end_bytes = min(part_bytes, chunk_bytes) * (2 if across else 1)
    kind = KernelKind.LL if uses_ll else KernelKind.P2P
    costs = context.costs(
        kind, _power_of_two(context.paths.channels), part_bytes, end_bytes, peers=peers
    )
    # A channel may have only eight chunks on the network, so its round trip sets its rate. That
    # trip includes a wait at the NIC, behind half of what the peer's channels have in flight.
    window_gbs = profile.kernel[KernelKind.P2P].network_channel_gbs * chunk_bytes / (128 << 10)
    window_us = (
        part_bytes / window_gbs + pair_bytes / 2 / context.paths.gpu_nic_gbs
    ) / BYTES_PER_US_PER_GBS
    network = profile.network[context.communicator.router.fabric.nic_kind]
    send_us = np.maximum(
        np.maximum(costs.network.least_send_us, window_us), posted * parts * network.message_us
    )
    latency_us = costs.network.latency_us + posted * profile.host.transfer_setup_us
    return costs._replace(network=HopCost(latency_us, send_us, costs.network.efficiency))


def _sum_pairs(communicator: Communicator, pxn: bool, parts: int, rounds: int) -> Pattern:
    """One stream a group. Its one hop is an average round, which follows the round before."""
    sender, groups = communicator.sender_table(pxn), communicator.groups
    routes = communicator.router.route_all_pairs(communicator.by_rank, sender, parts)
    return Pattern(
        None,
        routes._replace(load=routes.load / rounds),
        communicator.segments_in_group > 1,
        np.arange(groups + 1),
        *rings_upstream(groups, 1),
        cyclic=True,
        is_estimated=communicator.router.estimates_all_pairs(communicator.by_rank, parts),
    )


def _list_pairs(
    communicator: Communicator,
    pxn: bool,
    parts: int,
    rounds: int,
    all_to_all: bool,
    shares: Floats | None = None,
) -> Pattern:
    """One hop a connection. A transfer between servers is split over its destination's NICs."""
    router, members = communicator.router, communicator.by_rank
    offsets = _peer_offsets(communicator) if all_to_all else np.ones((1, 1), np.int64)
    peers = offsets.shape[1]
    source, sending = communicator.senders.repeat(peers), np.arange(communicator.senders.shape[1])
    receiving = (sending[:, None] + offsets) % communicator.ranks
    destination = members[:, receiving].ravel()
    nic_count, first_nic = np.diff(router.nics.first_nic), router.nics.first_nic
    remote = router.domain[source] != router.domain[destination]
    lanes = np.where(remote, np.maximum(nic_count[destination], 1), 1)
    pair, lane = np.repeat(np.arange(len(lanes)), lanes), ranges(np.zeros_like(lanes), lanes)
    source, destination, remote = source[pair], destination[pair], remote[pair]
    sender = communicator.sender_table(pxn)[source, destination % router.fabric.gpus_per_server]
    by_nic = remote & (nic_count[sender] > 0) & (nic_count[destination] > 0)
    nic = np.append(router.nics.nic, ANY_NIC)
    source_nic = nic[np.where(by_nic, first_nic[sender] + lane % nic_count[sender].clip(1), -1)]
    destination_nic = nic[np.where(by_nic, first_nic[destination] + lane, -1)]
    connections = connect(source, destination, source_nic, destination_nic, lane, 1 / lanes[pair])
    # A transfer waits for the one that had its channel in the round before.
    local = _ranks_per_offset(communicator) - 1
    window = math.ceil((peers - local) / rounds) if rounds > 1 else peers
    waits = pair % peers - local >= window
    upstream: Ints = (np.cumsum(lanes) - 1)[pair[waits] - window].astype(np.int32)
    pattern = Pattern(
        Pairs(source, destination, connections.load),
        router.route(connections, parts),
        remote,
        np.r_[np.flatnonzero((pair % peers == 0) & (lane == 0)), len(pair)],
        np.r_[0, np.cumsum(waits)],
        upstream,
    )
    if shares is None:
        return pattern
    listed = shares[:, sending[:, None], receiving] if all_to_all else shares
    return _scaled(pattern, connections.load, listed.ravel()[pair])


def _scaled(pattern: Pattern, load: Floats, share: Floats) -> Pattern:
    """With each hop's size scaled. One that sends nothing keeps a trace, since the solver divides
    by loads."""
    assert pattern.pairs is not None
    routes, sends, kept = pattern.routes, share > 0, share.clip(1e-12)
    return replace(
        pattern,
        pairs=pattern.pairs._replace(load=load * share),
        routes=routes._replace(
            load=routes.load * kept.repeat(np.diff(routes.first_entry)),
            latency=routes.latency * sends,
        ),
        over_network=pattern.over_network & sends,
        work=kept,
        share=kept,
    )


def _peer_offsets(communicator: Communicator) -> Longs:
    """From each rank to its peers, in the order of sending: servers by triangular numbers."""
    ranks, local = communicator.ranks, _ranks_per_offset(communicator)
    servers = ranks // local
    turn = np.arange(_power_of_two(servers))
    server_offsets = turn * (turn + 1) // 2 % len(turn)
    index = np.arange(ranks)[:, None, None] % local
    within = (index + np.arange(local)) % local - index
    offsets: Longs = server_offsets[server_offsets < servers, None] * local + within
    return offsets.reshape(ranks, -1)[:, 1:]

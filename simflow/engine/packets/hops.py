"""Picks the hops that go as packets, and leaves the rest of the streams to the fluid."""

from typing import NamedTuple

import numpy as np

from simflow.engine.backends.spelling import Spelled
from simflow.engine.cluster import Cluster
from simflow.engine.transfer import FlowTransfer
from simflow.graph.tasks import NONE
from simflow.routing.routes import starts
from simflow.topology.links import Links, Tier
from simflow_native.connections import Routes
from simflow_native.jit import Flags, Floats, Ints, Longs
from simflow_native.maxmin import Streams

_LEAST_BYTES = 1e-3  # A pair that sends nothing in an uneven all-to-all keeps a smaller trace.


class PacketHops(NamedTuple):
    routes: Routes
    """Over the network only. Loads are the bytes of one message, without headers."""
    stream: Longs
    """Of the graph that was spelled out."""
    queue_pairs: Longs
    size_bytes: Floats
    """Of a message of that stream."""
    least_send_us: Floats
    by_library: Flags
    """Whether it keeps its connection, and its receiver acts on a message as soon as it has it."""
    communication: Longs
    """The first that uses it."""

    def ends(self, links: Links) -> tuple[Ints, Ints]:
        """The GPUs at the sending and the receiving NIC."""
        first, link = self.routes.first_entry[:-1], self.routes.link
        return np.minimum.reduceat(links.tail[link], first), np.minimum.reduceat(
            links.head[link], first
        )


def is_network_link(cluster: Cluster) -> Flags:
    is_network: Flags = np.isin(cluster.links.tier, (Tier.NIC, Tier.UPLINK))
    return is_network


def network_hops(
    spelled: Spelled, cluster: Cluster, payload_share: float
) -> tuple[PacketHops, Streams]:
    """Also returns the streams with only what is left to the fluid.

    `payload_share` is what headers and answers leave of a link. The library's efficiency on the
    network includes them, so its messages are padded by only the rest.
    """
    streams, graph, count = spelled.streams, spelled.graph, len(spelled.streams.weight)
    size_bytes, queue_pairs = np.zeros(count), np.ones(count, np.int64)
    by_library, communication = np.zeros(count, np.bool_), np.zeros(count, np.int64)
    load, flows = streams.load.copy(), np.flatnonzero(spelled.flow_stream != NONE)
    size_bytes[spelled.flow_stream[flows]] = spelled.messages.size[flows]
    communication[spelled.flow_stream[flows]] = graph.tasks.communication[flows]
    first_use = {each: index for index, each in reversed([*enumerate(spelled.transfers)])}
    for transfer, first in spelled.first_stream.items():
        schedule, pattern = transfer.schedule, transfer.loaded.pattern
        own = slice(first, first + len(pattern.over_network))
        padding = max(payload_share / schedule.costs.network.efficiency, 1.0)
        size_bytes[own], communication[own] = schedule.payload_bytes, first_use[transfer]
        load[slice(*streams.first_entry[[own.start, own.stop]])] = pattern.routes.load * padding
        router = cluster.library(
            graph.communications[first_use[transfer]].members
        ).communicator.router
        queue_pairs[own] = router.queue_pairs * schedule.connections_per_hop
        by_library[own] = not isinstance(transfer, FlowTransfer)

    owner, links = np.arange(count).repeat(np.diff(streams.first_entry)), cluster.links
    load *= size_bytes[owner]
    in_packets = is_network_link(cluster)[streams.link] & (load > 0)
    is_hop = np.bincount(owner, load * in_packets, count) > _LEAST_BYTES
    is_port = np.zeros(len(links.head) // 2, np.bool_)
    is_port[cluster.router.nics.nic // 2] = True  # A server's own switch may be its gateway.
    in_packets = is_hop[owner] & (in_packets | is_port[streams.link // 2])
    if cluster.simai:  # SimAI sends packets over NVLink too, and its rings' times show it.
        ends = (end[streams.link] < cluster.fabric.gpus for end in (links.tail, links.head))
        is_inside = ~is_hop & np.logical_and(*(np.bincount(owner, at, count) == 1 for at in ends))
        in_packets, is_hop = in_packets | is_inside[owner], is_hop | (is_inside & (size_bytes > 0))
        in_packets &= is_hop[owner]
    chosen, entries = np.flatnonzero(is_hop), np.bincount(owner[in_packets], minlength=count)
    routes = Routes(
        starts(entries[chosen]), streams.link[in_packets], load[in_packets], np.zeros(len(chosen))
    )
    least_send_us = (size_bytes / streams.cap)[chosen]
    hops = PacketHops(
        routes,
        chosen,
        queue_pairs[chosen],
        size_bytes[chosen],
        least_send_us,
        by_library[chosen],
        communication[chosen],
    )
    first_entry = streams.first_entry - starts(entries)
    link, load = streams.link[~in_packets], streams.load[~in_packets]
    return hops, streams._replace(first_entry=first_entry, link=link, load=load)

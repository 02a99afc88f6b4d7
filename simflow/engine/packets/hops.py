"""Picks the hops that cross the network, and hands their messages to the packet engine.

What such a hop crosses inside a server, a relay over NVLink or a PCIe link, is sent as a fluid
beside the packets. The message has arrived when both have.
"""

from typing import NamedTuple

import numpy as np

from simflow.engine.backends.spelling import Spelled
from simflow.engine.cluster import Cluster
from simflow.engine.messages import MessageGraph
from simflow.engine.transfer import FlowTransfer
from simflow.graph.tasks import NONE
from simflow.routing.routes import starts
from simflow.topology.links import Tier
from simflow_native.connections import Routes
from simflow_native.events import Messages
from simflow_native.jit import Flags, Floats, Ints, Longs
from simflow_native.maxmin import Streams

_LEAST_BYTES = 1e-3  # A pair that sends nothing in an uneven all-to-all keeps a smaller trace.


class Hops(NamedTuple):
    routes: Routes
    """Over the network only. Loads are the bytes of one message, without headers."""
    stream: Longs
    """Of the graph that was spelled out."""
    queue_pairs: Longs
    least_send_us: Floats
    by_library: Flags
    """Whether it keeps its connection, and its receiver acts on a message as soon as it has it."""
    communication: Longs
    """The first that uses it."""


def is_network_link(cluster: Cluster) -> Flags:
    is_network: Flags = np.isin(cluster.links.tier, (Tier.NIC, Tier.UPLINK))
    return is_network


def network_hops(spelled: Spelled, cluster: Cluster, payload_share: float) -> tuple[Hops, Streams]:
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

    owner = np.arange(count).repeat(np.diff(streams.first_entry))
    load *= size_bytes[owner]
    in_packets = is_network_link(cluster)[streams.link] & (load > 0)
    is_hop = np.bincount(owner, load * in_packets, count) > _LEAST_BYTES
    is_port = np.zeros(len(cluster.links.head) // 2, np.bool_)
    is_port[cluster.router.nics.nic // 2] = True  # A server's own switch may be its gateway.
    in_packets = is_hop[owner] & (in_packets | is_port[streams.link // 2])
    chosen, entries = np.flatnonzero(is_hop), np.bincount(owner[in_packets], minlength=count)
    routes = Routes(
        starts(entries[chosen]), streams.link[in_packets], load[in_packets], np.zeros(len(chosen))
    )
    least_send_us = (size_bytes / streams.cap)[chosen]
    hops = Hops(
        routes,
        chosen,
        queue_pairs[chosen],
        least_send_us,
        by_library[chosen],
        communication[chosen],
    )
    first_entry = streams.first_entry - starts(entries)
    link, load = streams.link[~in_packets], streams.load[~in_packets]
    return hops, streams._replace(first_entry=first_entry, link=link, load=load)


class HandedOver(NamedTuple):
    messages: Messages
    """Hop h has the stream ~h."""
    release_us: Floats
    twinned: Ints
    """The messages that have a fluid part. Those parts are the last messages, in this order."""

    def arrival_us(self, of_all: Floats) -> Floats:
        """Of the messages that were spelled out."""
        arrival_us, of_twins = np.split(of_all, [len(of_all) - len(self.twinned)])
        arrival_us[self.twinned] = np.maximum(arrival_us[self.twinned], of_twins)
        return arrival_us


def handed_over(spelled: Spelled, hops: Hops, fluid: Streams, crossing_us: Floats) -> HandedOver:
    """A message's latency loses what its packets now spend in `crossing_us` on an idle path."""
    table, release_us = spelled.messages, spelled.release_us
    hop_of_stream, wire_us = np.full(len(fluid.weight) + 1, NONE, np.int32), crossing_us.copy()
    hop_of_stream[hops.stream] = np.arange(len(hops.stream))
    for transfer, first in spelled.first_stream.items():
        if isinstance(transfer, FlowTransfer):
            hop = hop_of_stream[first : first + len(transfer.round_trip_us)]
            wire_us[hop[hop != NONE]] = transfer.round_trip_us[hop != NONE]
    sent = np.flatnonzero((hop_of_stream[table.stream] != NONE) & (table.size > 0))
    hop, stream, latency_us = (
        hop_of_stream[table.stream[sent]],
        table.stream.copy(),
        table.latency.copy(),
    )
    stream[sent], latency_us[sent] = ~hop, (latency_us[sent] - wire_us[hop]).clip(0)
    twinned = sent[np.diff(fluid.first_entry)[table.stream[sent]] > 0].astype(np.int32)
    if not len(twinned):
        return HandedOver(table._replace(stream=stream, latency=latency_us), release_us, twinned)
    graph, twin = MessageGraph(), np.full(len(stream), NONE, np.int32)
    graph.add(stream, table.size, latency_us)
    twin[twinned] = graph.add(table.stream[twinned], table.size[twinned], table.latency[twinned])
    before = np.arange(len(stream), dtype=np.int32).repeat(np.diff(table.first_successor))
    for first in (before, twin[before]):
        for second in (table.successors, twin[table.successors]):
            exists = (first != NONE) & (second != NONE)
            graph.order(first[exists], second[exists])
    return HandedOver(graph.messages(), np.r_[release_us, release_us[twinned]], twinned)

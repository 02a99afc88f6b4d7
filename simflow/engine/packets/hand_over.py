"""Marks the messages that the packet engine takes over from the fluid.

What a hop of packets crosses inside a server, a relay over NVLink or a PCIe link, is sent as a
fluid beside them. The message has arrived when both have.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from simflow.engine.backends.spelling import Spelled
from simflow.engine.messages import MessageGraph
from simflow.engine.packets.hops import PacketHops
from simflow.engine.transfer import FlowTransfer
from simflow.graph.tasks import NONE
from simflow.routing.routes import ranges
from simflow_native.events import Messages
from simflow_native.jit import Flags, Floats, Ints
from simflow_native.maxmin import Streams


class HandedOver(NamedTuple):
    messages: Messages
    """Hop h has the stream ~h, and the free streams follow the hops."""
    release_us: Floats
    free_rates: Floats
    twinned: Ints
    """The messages that have a fluid part. Those parts are the last messages, in this order."""

    def arrival_us(self, of_all: Floats) -> Floats:
        """Of the messages that were spelled out."""
        arrival_us, of_twins = np.split(of_all, [len(of_all) - len(self.twinned)])
        arrival_us[self.twinned] = np.maximum(arrival_us[self.twinned], of_twins)
        return arrival_us


def handed_over(
    spelled: Spelled, hops: PacketHops, fluid: Streams, crossing_us: Floats, capacity: Floats
) -> HandedOver:
    """A message's latency loses what its packets now spend in `crossing_us` on an idle path. The
    messages that were spelled out are changed in place."""
    table, release_us, count = spelled.messages, spelled.release_us, len(fluid.weight)
    wire_us, is_hop = np.zeros(count + 1), np.zeros(count + 1, np.bool_)
    wire_us[hops.stream], is_hop[hops.stream] = crossing_us, True
    for transfer, first in spelled.first_stream.items():
        if isinstance(transfer, FlowTransfer):
            wire_us[first : first + len(transfer.round_trip_us)] = transfer.round_trip_us
    table.stream[table.size == 0] = count
    is_fluid = np.r_[np.diff(fluid.first_entry) > 0, False]
    free = np.flatnonzero(_is_free(spelled, fluid, capacity) & is_fluid[:-1])
    as_fluid = np.r_[np.arange(count), 0].astype(np.int32)
    as_fluid[free] = ~(len(hops.stream) + np.arange(len(free)))
    as_packets = as_fluid.copy()
    as_packets[hops.stream] = ~np.arange(len(hops.stream))

    sent = np.flatnonzero(is_hop[table.stream]).astype(np.int32)
    twinned = sent[is_fluid[table.stream[sent]]]
    twins = as_fluid[table.stream[twinned]], table.size[twinned], table.latency[twinned]
    table.latency[sent] = (table.latency[sent] - wire_us[table.stream[sent]]).clip(0)
    table.stream[:] = as_packets[table.stream]
    if len(twinned):
        graph, twin = MessageGraph(), np.full(len(table.size), NONE, np.int32)
        own = graph.add(table.stream, table.size, table.latency)
        twin[twinned], before = graph.add(*twins), own.repeat(np.diff(table.first_successor))
        for earlier in (before, twin[before]):
            for later in (table.successors, twin[table.successors]):
                exists = (earlier != NONE) & (later != NONE)
                graph.order(earlier[exists], later[exists])
        table, release_us = graph.messages(), np.r_[release_us, release_us[twinned]]
    return HandedOver(table, release_us, fluid.cap[free], twinned)


def _is_free(spelled: Spelled, fluid: Streams, capacity: Floats) -> Flags:
    """Per stream: whether its links have room for all that could ever run at once, each at its
    cap, and its messages come from one task at a time. A queue runs one task at a time."""
    graph, count = spelled.graph, len(fluid.weight)
    queue = np.where(graph.queue_number == NONE, -2 - np.arange(len(graph)), graph.queue_number)
    of_queue: dict[int, set[tuple[int, int]]] = defaultdict(set)
    for task in spelled.last_of_hops:
        transfer = spelled.transfers[graph.tasks.communication[task]]
        assert transfer is not None
        own, first = transfer.loaded.hops_of(graph.tasks.part[task]), spelled.first_stream[transfer]
        of_queue[queue[task]].add((first + own.start, first + own.stop))
    entries = np.diff(fluid.first_entry)
    wanted, queues = fluid.load * fluid.cap.repeat(entries), np.zeros(count, np.int64)
    demand, most = np.zeros((2, len(capacity)))
    bare = spelled.flow_stream[spelled.flow_stream != NONE]
    demand[fluid.link[ranges(fluid.first_entry[bare], entries[bare])]] = np.inf
    for runs in of_queue.values():
        used = []
        for first, end in runs:
            queues[first:end] += 1
            own = slice(fluid.first_entry[first], fluid.first_entry[end])
            link, index = np.unique(fluid.link[own], return_inverse=True)
            most[link] = np.maximum(most[link], np.bincount(index, wanted[own]))
            used.append(link)
        link = np.concatenate(used)
        demand[link] += most[link]
        most[link] = 0
    tight = np.bincount(np.arange(count).repeat(entries), (demand > capacity)[fluid.link], count)
    is_free: Flags = (tight == 0) & (queues == 1)
    return is_free

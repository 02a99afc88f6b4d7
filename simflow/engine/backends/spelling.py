"""Spells out a task graph as messages, one for each hop of each algorithm step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simflow.engine.backends.base import Sends, Timeline, sends_of
from simflow.engine.backends.streams import as_streams
from simflow.engine.cluster import Cluster
from simflow.engine.messages import MessageGraph
from simflow.engine.transfer import Transfer
from simflow.errors import InputError
from simflow.graph.tasks import NONE, TaskGraph
from simflow.routing.router import connect
from simflow.routing.routes import joined
from simflow_native.connections import Connections, Routes
from simflow_native.events import Messages
from simflow_native.jit import Floats, Ints, Longs, lengthened
from simflow_native.maxmin import Streams

MAX_MESSAGES = 40_000_000


class Spelled(NamedTuple):
    graph: TaskGraph
    transfers: Sequence[Transfer | None]
    messages: Messages
    """Message t is the first of task t."""
    streams: Streams
    """One for each bare flow, and then one for each hop of each transfer."""
    first_stream: dict[Transfer, int]
    flow_stream: Ints
    """Per task: the stream of its bare flow, or NONE."""
    last_message: Ints
    """Per task."""
    edges: Longs
    last_of_hops: dict[int, Ints]
    """By task that runs a collective: the last message of each of its hops."""

    @property
    def release_us(self) -> Floats:
        """Per message."""
        return lengthened(self.graph.tasks.release_us, len(self.messages.size) - len(self.graph))

    def timeline(self, arrival_us: Floats) -> Timeline:
        tasks, (before, after) = self.graph.tasks, self.edges
        start_us, end_us = tasks.release_us.copy(), arrival_us[self.last_message]
        np.maximum.at(start_us, after, end_us[before])
        with np.errstate(invalid="ignore"):  # A task that never starts has infinite times.
            return Timeline(start_us, (end_us - tasks.tail_us - start_us).clip(0), end_us)


def listed_transfers(graph: TaskGraph, cluster: Cluster) -> list[Transfer | None]:
    """By communication, with every hop listed. Too many messages are refused before any routing."""
    found = (None if each.is_bare else cluster.transfer(each) for each in graph.communications)
    transfers = [each and each.listed for each in found]
    _check_message_count(graph, transfers)
    return transfers


def spelled_out(
    graph: TaskGraph,
    transfers: Sequence[Transfer | None],
    cluster: Cluster,
    route: Callable[[Connections], Routes],
) -> Spelled:
    """`route` is for bare flows."""
    tasks, sends = graph.tasks, sends_of(graph, transfers, cluster)
    messages, streams = MessageGraph(), list[Streams]()

    # A task is one message, and a second one if anything comes between its start and its end.
    firsts, flow_stream = _first_messages(graph, sends, route, messages, streams)
    longer, lasts = np.flatnonzero((sends.of_task != NONE) | (tasks.tail_us > 0)), firsts.copy()
    lasts[longer] = messages.add(0, 0.0, tasks.tail_us[longer])
    messages.order(firsts[longer], lasts[longer])
    before, after = edges = _edges(graph, sends, cluster)
    messages.order(lasts[before], firsts[after])
    held = np.unique(after[tasks.release_us[after] > 0])
    messages.order(messages.add(0, 0.0, tasks.release_us[held]), firsts[held])

    first_stream: dict[Transfer, int] = {}
    last_of_hops: dict[int, Ints] = {}
    for task in np.flatnonzero(sends.of_task != NONE):
        transfer = transfers[tasks.communication[task]]
        assert transfer is not None
        if transfer not in first_stream:
            first_stream[transfer] = _added(streams, transfer.stream_per_hop())
        hops = transfer.loaded.hops_of(tasks.part[task])
        last = transfer.spell_out(messages, hops, first_stream[transfer], firsts[task])
        messages.order(last, lasts[task])
        last_of_hops[int(task)] = last.copy()

    whole = streams[0] if len(streams) == 1 else joined([_NO_STREAMS, *streams])
    table = messages.messages()
    return Spelled(
        graph, transfers, table, whole, first_stream, flow_stream, lasts, edges, last_of_hops
    )


_NO_STREAMS = Streams(np.zeros(1, np.int64), np.empty(0, np.int32), *np.empty((3, 0)))


def _check_message_count(graph: TaskGraph, transfers: Sequence[Transfer | None]) -> None:
    uses = np.bincount(graph.tasks.communication + 1, minlength=len(transfers) + 1)[1:].tolist()
    count = sum(
        transfer.schedule.hops * transfer.schedule.messages * times // each.members.parts
        for each, transfer, times in zip(graph.communications, transfers, uses, strict=True)
        if transfer
    )
    if count > MAX_MESSAGES:
        raise InputError(
            f"step by step this is {count:,} messages, over the limit of {MAX_MESSAGES:,}",
            "Use --engine streams, or fewer GPUs or bytes",
        )


def _first_messages(
    graph: TaskGraph,
    sends: Sends,
    route: Callable[[Connections], Routes],
    messages: MessageGraph,
    streams: list[Streams],
) -> tuple[Ints, Ints]:
    """Each task's first message, which is a bare flow or takes the task's time off the links; and
    the stream of that flow, or NONE."""
    stream = np.full(len(graph), NONE, np.int32)
    size_bytes, latency_us = np.zeros(len(graph)), sends.lead_us.copy()
    for index, each in enumerate(graph.communications):
        if each.is_bare and each.pair_bytes is not None:
            (source, destination), own = each.members.gpus.T, graph.tasks.communication == index
            routes, flow = route(connect(source, destination)), graph.tasks.part[own]
            ones = np.ones(len(source))
            stream[own] = flow + _added(streams, Streams(*routes[:3], ones, ones * np.inf))
            size_bytes[own] = (each.pair_bytes[:, 0] * (source != destination))[flow]
            latency_us[own] = routes.latency[flow]
    return messages.add(stream, size_bytes, latency_us), stream


def _added(streams: list[Streams], more: Streams) -> int:
    """Returns the number of the first of them."""
    streams.append(more)
    return sum(len(each.weight) for each in streams[:-1])


def _edges(graph: TaskGraph, sends: Sends, cluster: Cluster) -> Longs:
    """Messages have a fixed order, so a queue that takes its newest task first keeps the order
    that it has under the streams backend."""
    stacked = np.flatnonzero(graph.tasks.newest_first)
    if not len(stacked):
        return graph.edges
    start_us = as_streams(graph, sends, cluster).start_us[stacked]
    return np.hstack([graph.edges, graph.chained(stacked[np.argsort(start_us, kind="stable")])])

"""Runs an op graph with every message spelled out: the reference for streams."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.engine.settings import OnProgress
from simflow.engine.streams import Sends, Timeline, run_as_streams
from simflow.engine.transfer import Transfer
from simflow.errors import InputError
from simflow.routing.routes import joined
from simflow.workload.graph import NONE, OpGraph
from simflow_native import events
from simflow_native.distances import offsets
from simflow_native.jit import Floats, Ints
from simflow_native.maxmin import Streams

MAX_MESSAGES = 40_000_000


def check_message_count(count: int) -> None:
    if count > MAX_MESSAGES:
        raise InputError(
            f"step by step this is {count:,} messages, over the limit of {MAX_MESSAGES:,}",
            "Use --engine streams, or fewer GPUs or bytes",
        )


def run_as_steps(
    graph: OpGraph, sends: Sends, capacity: Floats, on_progress: OnProgress
) -> Timeline:
    messages, tail_us = _MessageGraph(), graph.ops.tail_us
    launches, ends = messages.add(0, 0.0, sends.lead_us(graph)), messages.add(0, 0.0, tail_us)
    messages.order(launches, ends)
    # Messages have a fixed order, so queues that take the newest first keep that of streams.
    queued = run_as_streams(graph, sends, capacity, on_progress) if graph.newest_first else None
    before, after = graph.edges(queued.start_us if queued else None)
    messages.order(ends[before], launches[after])
    streams = [Streams(np.zeros(1, np.int64), np.empty(0, np.int32), *np.empty((3, 0)))]
    first_stream: dict[Transfer, int] = {}
    latency_us: dict[Transfer, Floats] = {}
    for transfer in dict.fromkeys(transfer for transfer, _ in sends.parts):
        first_stream[transfer] = sum(map(len, latency_us.values()))
        latency_us[transfer] = transfer.hop_latency_us()
        streams.append(transfer.stream_per_hop())
    for op in np.flatnonzero(sends.of_op != NONE):
        transfer, part = sends.parts[sends.of_op[op]]
        hops = transfer.loaded.hops_of(part)
        stream = first_stream[transfer] + np.arange(hops.start, hops.stop)
        shape = (transfer.schedule.messages, len(stream))
        each_us = np.broadcast_to(latency_us[transfer][hops], shape)
        sent = messages.add(stream, transfer.schedule.payload_bytes, each_us).reshape(shape)
        _order_hops(messages, transfer, hops, sent, launches[op])
        messages.order(sent[-1], ends[op])
    outcome = events.simulate(
        capacity,
        joined(streams),
        messages.messages(),
        on_progress=lambda done: on_progress("Simulating", done),
    )
    start_us, end_us = np.zeros(len(ends)), outcome.arrival[ends]
    np.maximum.at(start_us, after, end_us[before])
    return Timeline(start_us, (end_us - tail_us - start_us).clip(0), end_us)


def _order_hops(
    messages: "_MessageGraph", transfer: Transfer, hops: slice, sent: Ints, launch: int
) -> None:
    """sent[m, h] is message m of the part's hop h."""
    layout, schedule = transfer.loaded.layout, transfer.schedule
    first_upstream = layout.first_upstream[hops.start : hops.stop + 1]
    upstream = layout.upstream[first_upstream[0] : first_upstream[-1]] - hops.start
    upstream_count = np.diff(first_upstream)
    lag = schedule.slices if layout.cyclic else 0
    messages.order(launch, sent[:lag])
    messages.order(launch, sent[lag:, upstream_count == 0])
    downstream = np.arange(sent.shape[1]).repeat(upstream_count)
    messages.order(sent[: schedule.messages - lag, upstream], sent[lag:, downstream])


class _MessageGraph:
    """Collects messages, and the order among them."""

    def __init__(self) -> None:
        self._count = 0
        self._columns: list[list[NDArray[Any]]] = [[], [], []]
        self._before: list[Ints] = []
        self._after: list[Ints] = []

    def add(self, stream: ArrayLike, size_bytes: float, latency_us: ArrayLike) -> Ints:
        """Returns the new messages' ids."""
        arrays = np.broadcast_arrays(np.asarray(stream, np.int32), size_bytes, latency_us)
        for column, array in zip(self._columns, arrays, strict=True):
            column.append(array.ravel())
        self._count += arrays[0].size
        return np.arange(self._count - arrays[0].size, self._count, dtype=np.int32)

    def order(self, before: ArrayLike, after: ArrayLike) -> None:
        before, after = np.broadcast_arrays(before, after)
        self._before.append(before.ravel())
        self._after.append(after.ravel())

    def messages(self) -> events.Messages:
        before, after = np.concatenate(self._before), np.concatenate(self._after)
        stream, size_bytes, latency_us = self._columns
        return events.Messages(
            np.concatenate(stream),
            np.concatenate(size_bytes),
            np.concatenate(latency_us),
            offsets(before, self._count),
            after[np.argsort(before, kind="stable")],
        )

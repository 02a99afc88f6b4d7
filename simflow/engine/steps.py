"""Runs an op graph with every message spelled out: the reference for streams."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.collectives.layout import Schedule
from simflow.engine.settings import OnProgress
from simflow.engine.streams import Span
from simflow.engine.transfer import Transfer
from simflow.errors import InputError
from simflow.routing.routes import joined
from simflow.workload.graph import Op
from simflow_native import events
from simflow_native.distances import offsets
from simflow_native.jit import Ints
from simflow_native.maxmin import Streams

MAX_MESSAGES = 40_000_000


def check_message_count(schedules: Iterable[Schedule]) -> None:
    count = sum(schedule.hops * schedule.messages for schedule in schedules)
    if count > MAX_MESSAGES:
        raise InputError(
            f"step by step this is {count:,} messages, over the limit of {MAX_MESSAGES:,}",
            "Use --engine streams, or fewer GPUs or bytes",
        )


def run_as_steps(
    ops: Sequence[Op], transfers: Mapping[int, Transfer], on_progress: OnProgress
) -> list[Span]:
    """When each op runs. `transfers` has the ops that send anything."""
    graph = _MessageGraph()
    lead_us = [
        transfers[index].lead_us if index in transfers else op.compute_us
        for index, op in enumerate(ops)
    ]
    launches, ends = graph.add(0, 0.0, lead_us), graph.add(0, 0.0, np.zeros(len(ops)))
    graph.order(launches, ends)
    for index, op in enumerate(ops):
        graph.order(ends[list(op.after)], launches[index])
    first_stream: dict[Transfer, int] = {}
    streams = [Streams(np.zeros(1, np.int64), np.empty(0, np.int32), *np.empty((3, 0)))]
    stream_count = 0
    for index, transfer in transfers.items():
        if transfer not in first_stream:
            first_stream[transfer] = stream_count
            streams.append(_stream_per_hop(transfer))
            stream_count += len(streams[-1].weight)
        _spell_out(graph, transfer, first_stream[transfer], launches[index], ends[index])
    outcome = events.simulate(
        next((transfer.loaded.capacity for transfer in transfers.values()), np.empty(0)),
        joined(streams),
        graph.messages(),
        on_progress=lambda done: on_progress("Simulating", done),
    )
    end_us = outcome.arrival[ends].tolist()
    start_us = [max((end_us[before] for before in op.after), default=0.0) for op in ops]
    return [Span(start, end - start) for start, end in zip(start_us, end_us, strict=True)]


def _stream_per_hop(transfer: Transfer) -> Streams:
    cap = transfer.schedule.payload_bytes / transfer.least_send_us()
    return transfer.streams(np.arange(len(cap) + 1), cap)


def _spell_out(
    graph: "_MessageGraph", transfer: Transfer, first_stream: int, launch: int, end: int
) -> None:
    layout, schedule = transfer.loaded.layout, transfer.schedule
    latency_us = transfer.hop_latency_us()
    hops = np.arange(len(latency_us), dtype=np.int32)
    shape = (schedule.messages, len(hops))
    message = graph.add(
        first_stream + hops, schedule.payload_bytes, np.broadcast_to(latency_us, shape)
    ).reshape(shape)
    upstream_count = np.diff(layout.first_upstream)
    lag = schedule.slices if layout.cyclic else 0
    graph.order(launch, message[:lag])
    graph.order(launch, message[lag:, upstream_count == 0])
    downstream = np.repeat(hops, upstream_count)
    graph.order(message[: schedule.messages - lag, layout.upstream], message[lag:, downstream])
    graph.order(message[-1], end)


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

"""Builds tables of messages for the event loop."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow_native import events
from simflow_native.distances import offsets
from simflow_native.jit import Floats, Ints
from simflow_native.maxmin import Streams
from simflow_native.renumbering import without_redundant_links


class MessageGraph:
    """Collects messages, and the order among them."""

    def __init__(self) -> None:
        self._count = 0
        self._columns: list[list[NDArray[Any]]] = [[], [], []]
        self._before: list[Ints] = []
        self._after: list[Ints] = []

    def add(self, stream: ArrayLike, size_bytes: ArrayLike, latency_us: ArrayLike) -> Ints:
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


def independent_messages(sizes: Floats, latency_us: Floats) -> events.Messages:
    """One message a stream."""
    count = len(sizes)
    return events.Messages(
        np.arange(count, dtype=np.int32),
        sizes,
        latency_us,
        np.zeros(count + 1, np.int64),
        np.empty(0, np.int32),
    )


def finish_times(capacity: Floats, streams: Streams, sizes: Floats) -> Floats:
    messages = independent_messages(sizes, np.zeros(len(sizes)))
    return events.simulate(*without_redundant_links(capacity, streams), messages).arrival

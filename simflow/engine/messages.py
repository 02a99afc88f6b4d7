"""Builds tables of messages for the event loop."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow_native import events
from simflow_native.distances import grouped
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
            column.append(array)  # What was broadcast takes no memory until the table is made.
        self._count += arrays[0].size
        return np.arange(self._count - arrays[0].size, self._count, dtype=np.int32)

    def order(self, before: ArrayLike, after: ArrayLike) -> None:
        before, after = np.broadcast_arrays(before, after)
        self._before.append(before)
        self._after.append(after)

    def messages(self) -> events.Messages:
        first_successor, order = grouped(_flat(self._before, np.int32), self._count)
        successors = _flat(self._after, np.int32).take(order)
        stream, size_bytes, latency_us = map(_flat, self._columns, (np.int32, float, float))
        return events.Messages(stream, size_bytes, latency_us, first_successor, successors)


def _flat(arrays: list[NDArray[Any]], kind: type) -> NDArray[Any]:
    flat: NDArray[Any] = np.empty(sum(each.size for each in arrays), kind)
    end = 0
    for each in arrays:
        flat[end : (end := end + each.size)].reshape(each.shape)[...] = each
    return flat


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

"""Builds the event loop's table of messages."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow_native import events
from simflow_native.distances import offsets
from simflow_native.jit import Ints


class MessageGraph:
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

"""How much collectives that run at the same time slow each other."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from simflow.engine.solving import finish_times
from simflow.engine.transfer import Transfer
from simflow.routing.routes import joined
from simflow_native.distances import offsets
from simflow_native.jit import Floats
from simflow_native.maxmin import Streams
from simflow_native.renumbering import renumbered

Part = tuple[Transfer, int]

_FULL = 1 + 1e-12
_MOST_REMEMBERED = 1 << 14


class Sharing:
    def __init__(self, capacity: Floats) -> None:
        self.capacity = capacity
        self._known: dict[tuple[Part, ...], float] = {}

    def forget(self) -> None:
        self._known.clear()

    def among(self, parts: Sequence[Part]) -> Callable[[int, tuple[int, ...]], float]:
        """By their indices: how much longer one takes while some others keep running."""

        @cache
        def streams_of(index: int) -> Streams:
            return parts[index][0].paced_streams(parts[index][1])

        def slowdown(own: int, others: tuple[int, ...]) -> float:
            key = tuple(parts[index] for index in (own, *others))
            if key not in self._known:
                if len(self._known) >= _MOST_REMEMBERED:
                    self.forget()
                self._known[key] = self._solve(key[0], [*map(streams_of, (own, *others))])
            return self._known[key]

        return slowdown

    def _solve(self, own: Part, all_streams: Sequence[Streams]) -> float:
        """Only links that cannot carry all of them at their own paces slow any."""
        streams, count = joined(all_streams), len(all_streams[0].weight)
        used = renumbered(streams.link, streams.first_entry[[0, -1]], len(self.capacity))
        capacity = self.capacity[used.original]
        stream = np.arange(len(streams.weight)).repeat(np.diff(streams.first_entry))
        wanted = np.bincount(used.link, streams.load * streams.cap[stream])
        tight = np.flatnonzero((wanted > _FULL * capacity)[used.link])
        meeting, index = np.unique(stream[tight], return_inverse=True)
        if not (is_own := meeting < count).any():
            return 1.0
        first_entry, weight, cap = offsets(index, len(meeting)), streams.weight, streams.cap
        few = Streams(
            first_entry, used.link[tight], streams.load[tight], weight[meeting], cap[meeting]
        )
        transfer, part = own
        beside_us = finish_times(capacity, few, np.where(is_own, transfer.hop_bytes, np.inf))
        return max(float(beside_us[is_own].max() / transfer.alone_us[part]), 1.0)

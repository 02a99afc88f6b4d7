"""Runs an op graph with each collective as streams."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from simflow.engine.settings import OnProgress
from simflow.engine.transfer import Transfer
from simflow.workload.graph import Op


class Span(NamedTuple):
    start_us: float
    time_us: float

    @property
    def end_us(self) -> float:
        return self.start_us + self.time_us


def run_as_streams(
    ops: Sequence[Op], transfers: Mapping[int, Transfer], on_progress: OnProgress
) -> list[Span]:
    """When each op runs. `transfers` has the ops that send anything.

    Between two events the set of running collectives is fixed, and each advances at the pace that
    it would keep beside the others. That pace is simulated once for each set.
    """
    waiting_for = [len(op.after) for op in ops]
    successors: list[list[int]] = [[] for _ in ops]
    for index, op in enumerate(ops):
        for before in op.after:
            successors[before].append(index)
    spans = [Span(0.0, 0.0)] * len(ops)
    timers: list[tuple[float, int]] = []
    running = _Running(transfers)

    def start(index: int, now: float) -> None:
        launch_us = transfers[index].lead_us if index in transfers else 0.0
        spans[index] = Span(now, ops[index].compute_us + launch_us)
        heapq.heappush(timers, (spans[index].end_us, index))

    for index, op in enumerate(ops):
        if not op.after:
            start(index, 0.0)
    done = 0
    while timers or running:
        if running and (not timers or running.next_end()[0] <= timers[0][0]):
            now, index = running.next_end()
            start_us, launch_us = spans[index]
            spans[index] = Span(start_us, launch_us + running.remove(index, now))
        else:
            now, index = heapq.heappop(timers)
            if index in transfers:
                running.add(index, now)
                continue
        done += 1
        on_progress("Simulating", done / len(ops))
        for successor in successors[index]:
            waiting_for[successor] -= 1
            if not waiting_for[successor]:
                start(successor, now)
    return spans


class _Pace(NamedTuple):
    """Kept as durations, so that an undisturbed op's time does not depend on when it starts."""

    since_us: float
    spent_us: float
    fraction_left: float
    whole_us: float
    """What all of it would take at this pace."""

    @property
    def left_us(self) -> float:
        return self.fraction_left * self.whole_us


class _Running:
    """The collectives that are on the links."""

    def __init__(self, transfers: Mapping[int, Transfer]) -> None:
        self._transfers = transfers
        self._paces: dict[int, _Pace] = {}
        self._solved: dict[tuple[Transfer, ...], float] = {}

    def __bool__(self) -> bool:
        return bool(self._paces)

    def next_end(self) -> tuple[float, int]:
        return min((pace.since_us + pace.left_us, index) for index, pace in self._paces.items())

    def add(self, index: int, now: float) -> None:
        self._paces[index] = _Pace(now, 0.0, 1.0, self._transfers[index].alone_us)
        self._share(now)

    def remove(self, index: int, now: float) -> float:
        """Returns how long it ran."""
        pace = self._paces.pop(index)
        self._share(now)
        return pace.spent_us + pace.left_us

    def _share(self, now: float) -> None:
        for index, pace in self._paces.items():
            others = [self._transfers[other] for other in self._paces if other != index]
            key = (self._transfers[index], *others)
            if key not in self._solved:
                self._solved[key] = self._transfers[index].beside_us(others)
            if self._solved[key] != pace.whole_us:
                elapsed_us = now - pace.since_us
                left = max(pace.fraction_left - elapsed_us / pace.whole_us, 0.0)
                self._paces[index] = _Pace(now, pace.spent_us + elapsed_us, left, self._solved[key])

"""Turns actions into rows of tasks, with what the host and overlapped messages cost the GPU."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from simflow.graph.tasks import NONE
from simflow.training.model.actions import (
    Action,
    Compute,
    ComputePart,
    HostCopy,
    Join,
    Message,
    Start,
)
from simflow.training.model.roofline import Roofline
from simflow.workload.groups import ParallelLayout
from simflow.workload.pipeline import Lane, TaskBlock, block_from
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Floats

Rows = Floats
"""A row for each task, with the columns of `TaskBlock`."""

_COLUMNS = len(TaskBlock._fields)
_DURATION, _LABEL = (TaskBlock._fields.index(name) for name in ("duration_us", "label"))
_LAUNCHES_PER_MESSAGE = 2


class WorkLabel(NamedTuple):
    """What computing tasks stand for."""

    name: str
    shares: tuple[float, ...]
    """Of their time together, by `ComputePart`."""

    @classmethod
    def of(cls, name: str, part: ComputePart) -> "WorkLabel":
        return cls(name, tuple(float(each is part) for each in ComputePart))


SLOWED_BY_DP = WorkLabel.of("lost to DP traffic", ComputePart.OVERLAP)
_HOST_COPY = WorkLabel.of("activations to or from the host", ComputePart.HOST)


class RowWriter:
    def __init__(
        self,
        layout: ParallelLayout,
        roofline: Roofline,
        alone_us: Callable[[GroupCollective], float],
    ) -> None:
        self._layout, self._roofline, self.alone_us = layout, roofline, alone_us
        self.communications: dict[GroupCollective, int] = {}
        self.labels: dict[WorkLabel | Message, int] = {}
        """What tasks stand for."""

    def rows(self, title: str, actions: Iterable[Action], lane: Lane = Lane.OVERLAPPED) -> Rows:
        """Started messages go on `lane` unless they name their own. If the host launches a layer's
        actions more slowly than the GPU runs them, its kernels are spaced out."""
        in_layer = lane is Lane.OVERLAPPED
        rows: list[tuple[float, ...]] = []
        computing: list[int] = []
        spent_us, started = [0.0] * len(ComputePart), {Lane.GRADIENTS, Lane.HOST_COPIES}
        unwritten_us = blocked_us = launches = 0.0

        def write_compute() -> None:
            nonlocal unwritten_us
            if unwritten_us > 0:
                computing.append(len(rows))
                rows.append((Lane.FOREGROUND, unwritten_us, NONE, 0, NONE, 0, 0))
                unwritten_us = 0.0

        for action in actions:
            if isinstance(action, Compute):
                unwritten_us, launches = unwritten_us + action.time_us, launches + action.launches
                spent_us[action.part] += action.time_us
            elif isinstance(action, Join):
                if (joined := action.lane or lane) in started:
                    write_compute()
                    rows.append((Lane.FOREGROUND, 0, NONE, 0, NONE, joined, action.pending))
            elif isinstance(action, HostCopy):
                rows.append(
                    (Lane.HOST_COPIES, action.time_us, NONE, 0, self.label(_HOST_COPY), 0, 0)
                )
            elif self._sends(sent := action.message if isinstance(action, Start) else action):
                tail_us = self._late_us(sent) + in_layer * self._skew_us(sent, unwritten_us)
                write_compute()
                launches += _LAUNCHES_PER_MESSAGE
                if not isinstance(action, Start):
                    rows.append(self._row(sent, Lane.FOREGROUND, tail_us))
                    blocked_us += in_layer and tail_us + self.alone_us(sent.communication)
                    continue
                rows.append(self._row(sent, action.lane or lane, tail_us))
                started.add(action.lane or lane)
                if in_layer:
                    unwritten_us = self._lost_us(sent)
                    spent_us[ComputePart.OVERLAP] += unwritten_us
                elif action.slows_next:
                    rows.append(self._slowed_row([sent]))
        write_compute()
        table = np.array(rows, np.float64).reshape(-1, _COLUMNS)
        if computed_us := sum(spent_us):
            # Kernels differ in length, so gaps open before the host is slower on average.
            host_us, gpu_us = launches * self._roofline.host_us * in_layer, computed_us + blocked_us
            gaps_us = (host_us**3 + gpu_us**3) ** (1 / 3) - gpu_us if host_us else 0.0
            spent_us[ComputePart.HOST] += gaps_us
            work = WorkLabel(title, tuple(each / (computed_us + gaps_us) for each in spent_us))
            table[computing, _DURATION] *= 1 + gaps_us / computed_us
            table[computing, _LABEL] = self.label(work)
        return table

    def send(self, sent: Message, lane: Lane) -> Rows:
        return np.array([self._row(sent, lane, 0.0)], np.float64)

    def slowed(self, beside: Iterable[Message]) -> Rows:
        """The compute that is lost to these DP collectives."""
        return np.array([self._slowed_row(beside)], np.float64)

    def label(self, meaning: WorkLabel | Message) -> int:
        return self.labels.setdefault(meaning, len(self.labels))

    def _sends(self, sent: Message) -> bool:
        each = sent.communication
        return each.size_bytes > 0 and self._layout.size(each.group) > 1

    def _skew_us(self, sent: Message, computed_us: float) -> float:
        """Until the last of its ranks arrives: about the greatest of that many normal deviates."""
        common, ranks = self._roofline.common, self._layout.size(sent.communication.group)
        return common.skew_us + common.jitter * computed_us * sqrt(2 * log(ranks))

    def _late_us(self, sent: Message) -> float:
        """By how much its kernel is slower than the links."""
        return sent.least_us and max(sent.least_us - self.alone_us(sent.communication), 0.0)

    def _lost_us(self, sent: Message) -> float:
        share = self._roofline.overlap_cost if sent.sm_share is None else sent.sm_share
        return share * max(self.alone_us(sent.communication), sent.least_us)

    def _slowed_row(self, beside: Iterable[Message]) -> tuple[float, ...]:
        lost_us = sum(map(self._lost_us, beside))
        return Lane.FOREGROUND, lost_us, NONE, 0, self.label(SLOWED_BY_DP), 0, 0

    def _row(self, sent: Message, lane: Lane, tail_us: float) -> tuple[float, ...]:
        index = self.communications.setdefault(sent.communication, len(self.communications))
        return lane, 0, index, tail_us, self.label(sent), 0, 0


def joined_rows(parts: Iterable[Rows]) -> Rows:
    return np.concatenate([np.empty((0, _COLUMNS)), *parts])


def blocks_of(tables: Sequence[Rows]) -> list[TaskBlock]:
    """One for each table. Their columns change type together, which is much quicker."""
    whole, ends = block_from(joined_rows(tables).T), [*accumulate(map(len, tables))]
    return [TaskBlock._make([each[a:b] for each in whole]) for a, b in pairwise([0, *ends])]

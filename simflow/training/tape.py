"""Turns steps into the ops that the engine runs."""

from collections.abc import Callable, Iterable

import numpy as np

from simflow.training.roofline import Roofline
from simflow.training.steps import Compute, Join, Message, Start, Step
from simflow.workload.graph import NONE, Lane, Ops, ops_from
from simflow.workload.groups import ParallelLayout
from simflow.workload.trace import Communication
from simflow_native.jit import Floats

Rows = Floats
"""A row for each op, with the columns of `Ops`."""

_COLUMNS = len(Ops._fields)
_LAUNCHES_PER_MESSAGE = 2

SLOWED_BY_DP = "lost to DP traffic"


class Tape:
    def __init__(
        self, layout: ParallelLayout, roofline: Roofline, alone_us: Callable[[Communication], float]
    ) -> None:
        self._layout, self._roofline, self._alone_us = layout, roofline, alone_us
        self.communications: dict[Communication, int] = {}
        self.labels: dict[str | Message, int] = {}
        """What ops stand for: a computation's title, or a message."""

    def rows(self, title: str, steps: Iterable[Step], lane: Lane = Lane.OVERLAPPED) -> Rows:
        """Started messages go on `lane`. If the host launches the steps more slowly than the GPU
        runs them, the difference is added."""
        label, common = self.label(title), self._roofline.common
        skew_us = common.skew_us if lane is Lane.OVERLAPPED else 0.0
        rows: list[tuple[float, ...]] = []
        unwritten_us, busy_us, launches, has_started = 0.0, 0.0, 0.0, lane is Lane.GRADIENTS
        for step in steps:
            if isinstance(step, Compute):
                unwritten_us, launches = unwritten_us + step.time_us, launches + step.launches
                continue
            sent = step.message if isinstance(step, Start) else step
            if not (has_started if isinstance(sent, Join) else self._sends(sent)):
                continue
            rows += [(Lane.FOREGROUND, unwritten_us, NONE, 0, label, 0, 0)] * (unwritten_us > 0)
            busy_us, unwritten_us = busy_us + unwritten_us, 0.0
            if isinstance(sent, Join):
                rows.append((Lane.FOREGROUND, 0, NONE, 0, NONE, lane, sent.pending))
                continue
            launches += _LAUNCHES_PER_MESSAGE
            if isinstance(step, Start):
                rows.append(self._row(sent, lane, skew_us))
                has_started = True
                if lane is Lane.OVERLAPPED:
                    unwritten_us = self._lost_us(sent)
                elif step.slows_next:
                    rows.append(self._slowed_row([sent]))
            else:
                rows.append(self._row(sent, Lane.FOREGROUND, skew_us))
                busy_us += skew_us and skew_us + self._alone_us(sent.communication)
        if lane is Lane.OVERLAPPED:
            # Kernels differ in length, so gaps open before the host is slower on average.
            host_us, gpu_us = launches * self._roofline.host_us, busy_us + unwritten_us
            unwritten_us += (host_us**3 + gpu_us**3) ** (1 / 3) - gpu_us if host_us else 0.0
        rows += [(Lane.FOREGROUND, unwritten_us, NONE, 0, label, 0, 0)] * (unwritten_us > 0)
        return np.array(rows, np.float64).reshape(-1, _COLUMNS)

    def send(self, sent: Message, lane: Lane) -> Rows:
        return np.array([self._row(sent, lane, 0.0)], np.float64)

    def slowed(self, beside: Iterable[Message]) -> Rows:
        """The compute that is lost to these DP collectives."""
        return np.array([self._slowed_row(beside)], np.float64)

    def label(self, meaning: str | Message) -> int:
        return self.labels.setdefault(meaning, len(self.labels))

    def _sends(self, sent: Message) -> bool:
        each = sent.communication
        return each.size_bytes > 0 and self._layout.size(each.group) > 1

    def _lost_us(self, sent: Message) -> float:
        return self._roofline.overlap_cost * self._alone_us(sent.communication)

    def _slowed_row(self, beside: Iterable[Message]) -> tuple[float, ...]:
        lost_us = sum(map(self._lost_us, beside))
        return Lane.FOREGROUND, lost_us, NONE, 0, self.label(SLOWED_BY_DP), 0, 0

    def _row(self, sent: Message, lane: Lane, tail_us: float) -> tuple[float, ...]:
        index = self.communications.setdefault(sent.communication, len(self.communications))
        return lane, 0, index, tail_us, self.label(sent), 0, 0


def ops_of(parts: Iterable[Rows]) -> Ops:
    return ops_from(np.concatenate([np.empty((0, _COLUMNS)), *parts]).T)

"""SimAI's EndToEnd.csv, in its two layouts. Times are microseconds, and bandwidths GiB/s."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simflow.analysis.breakdown import Breakdown, breakdown_of, exposed_per_task
from simflow.engine.backends.base import Timeline
from simflow.graph.tasks import NONE
from simflow.names import Group, Phase
from simflow.workload.pipeline import Lane
from simflow.workload.simai.graph import CompiledWorkload
from simflow.workload.simai.layers import ROW_GROUPS
from simflow_native.jit import Floats

_PHASES = (Phase.FORWARD, Phase.WEIGHT_GRADIENT, Phase.INPUT_GRADIENT)
_SUMMARY_GROUPS = (Group.DP, Group.DP_EP, Group.TP, Group.EP, Group.PP)
_SUMMARY_HEADER = (
    "File name, Expose DP comm, Expose DP_EP comm, Expose TP comm, Expose_EP_comm, "
    "Expose_PP_comm, bubble time, total comp, total exposed comm, Total time"
)
_LAYER_HEADER = (
    "fwd compute,wg compute,ig compute,fwd exposed comm,wg exposed comm,ig exposed comm,"
    "fwd total comm,algbw,busbw,wg total comm,algbw,busbw,ig total comm,algbw,busbw"
)
_SIMULATOR_RUN, _ANALYTICAL_RUN = "test1", "Analytical_test"
_FORMULA_STARTS = ("=", "+", "-", "@")


class _Digits(NamedTuple):
    time: int
    bandwidth: int


@dataclass(frozen=True, eq=False)
class EndToEnd:
    """The first stage's times. Tables have a row for each layer and a column for each phase."""

    names: list[str]
    compute_us: Floats
    exposed_us: Floats
    communication_us: Floats
    size_bytes: Floats
    bus_factor: Floats
    spent: Breakdown
    total_us: float

    def simulator_lines(self) -> Iterator[str]:
        run, digits, total_us = _SIMULATOR_RUN, _Digits(6, 6), self.total_us
        exposed_us = max(total_us - self.spent.compute_us, 0.0)
        yield from self._summary(run, exposed_us)
        yield f"layer_name,{run},{_LAYER_HEADER},workload finished at"
        yield from (f"{row},{total_us:.6f}" for row in self._layer_rows(run, digits))
        times = [f"{us:.6f}" for us in (*self.compute_us.sum(0), *self.exposed_us.sum(0))]
        totals = [f"{us:.6f},NONE,NONE" for us in self.communication_us.sum(0)]
        yield ",".join(["SUM", run, *times, *totals])
        yield (
            f"total exposed comm,{exposed_us:.6f},total comp,{self.spent.compute_us:.6f},"
            f"total time,{total_us:.6f}"
        )

    def analytical_lines(self, label: str) -> Iterator[str]:
        exposed_us = sum(self.spent.exposed_us.get(group, 0.0) for group in ROW_GROUPS)
        yield from self._summary(_cell(label), exposed_us)
        yield f"layer_name,{_ANALYTICAL_RUN},{_LAYER_HEADER}"
        yield from self._layer_rows(_ANALYTICAL_RUN, _Digits(0, 2))

    def _summary(self, label: str, exposed_us: float) -> tuple[str, str]:
        spent = self.spent
        by_group = (spent.exposed_us.get(group, 0.0) for group in _SUMMARY_GROUPS)
        shares = (
            f"{us:.0f} ({us / (self.total_us or 1):.2%})"
            for us in (*by_group, spent.bubble_us, spent.compute_us, exposed_us)
        )
        return _SUMMARY_HEADER, ", ".join([label, *shares, f"{self.total_us:.0f}"])

    def _layer_rows(self, run: str, digits: _Digits) -> Iterator[str]:
        times = np.hstack([self.compute_us, self.exposed_us]).tolist()
        sent = np.dstack([self.communication_us, self.size_bytes, self.bus_factor]).tolist()
        for name, own_times, phases in zip(self.names, times, sent, strict=True):
            cells = [f"{us:.{digits.time}f}" for us in own_times]
            yield ",".join([_cell(name), run, *cells, *(_sent(digits, *each) for each in phases)])


def _sent(digits: _Digits, time_us: float, size_bytes: float, bus_factor: float) -> str:
    """Time, algbw and busbw. A `bus_factor` of NaN stands for no collective, as in SimAI."""
    gibs = size_bytes / time_us * 1e6 / 2**30 if time_us and bus_factor > 0 else 0.0
    algbw = "-nan" if np.isnan(bus_factor) else f"{gibs:.{digits.bandwidth}f}"
    return f"{time_us:.{digits.time}f},{algbw},{gibs and gibs * bus_factor:.{digits.bandwidth}f}"


def _cell(text: str) -> str:
    """Scripts split these lines at commas, so no cell may hold one, nor start a formula."""
    plain = "".join(c if c.isprintable() and c not in ',;"' else "_" for c in text)
    return f"'{plain}" if plain.startswith(_FORMULA_STARTS) else plain


def end_to_end(
    compiled: CompiledWorkload, timeline: Timeline, communication_us: Floats
) -> EndToEnd:
    """`communication_us` is what to show as each task's total."""
    graph, layers = compiled.graph, compiled.workload.layers
    table = graph.tasks
    tasks = np.flatnonzero(
        (graph.stage == 0) & (table.label != NONE) & (graph.lane < Lane.SEND_FORWARD)
    )
    columns = [compiled.columns[label] for label in table.label[tasks].tolist()]
    cell = np.array([3 * each.row + _PHASES.index(each.phase) for each in columns], np.int64)

    def summed(per_task: Floats) -> Floats:
        return np.bincount(cell, per_task[tasks], 3 * len(layers)).reshape(-1, 3).astype(np.float64)

    ranks = {group: compiled.layout.size(group) for group in ROW_GROUPS}
    rows = ([layer.phases[phase].communication for phase in _PHASES] for layer in layers)
    sizes = np.array([*(each.size_bytes for each in graph.communications), 0.0])
    sends = table.communication != NONE
    total_us, spent = (
        float(timeline.end_us[graph.stage == 0].max()),
        breakdown_of(graph, timeline, 0),
    )
    after_us = float(timeline.end_us.max()) - total_us
    return EndToEnd(
        [layer.name for layer in layers],
        summed(table.duration_us),
        summed(exposed_per_task(graph, timeline, 0) * sends),
        summed(communication_us * sends),
        summed(sizes[table.communication]),
        np.array(
            [
                [c.collective.bus_factor(ranks[c.group]) if c else np.nan for c in row]
                for row in rows
            ]
        ),
        spent._replace(bubble_us=max(spent.bubble_us - after_us, 0.0)),
        total_us,
    )

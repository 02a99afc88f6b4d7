"""Turns the packet engine's samples into a few curves against time."""

import math
from collections.abc import Callable

import numpy as np

from simflow.engine.packets.outcome import PacketRun
from simflow.engine.simulate import Simulation
from simflow.graph.tasks import NONE
from simflow.results.congestion import CongestionHistory, Coverage, FlowHistory, Rates, TimeCurve
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow_native.jit import Floats, Longs

_MOST_CURVES = 4
_MOST_INTERVALS, _FEW_INTERVALS, _LEAST_FLOW_ROWS = 160, 8, 4
# Packets arrive whole, so a rate over n of them jumps by 1/n though nothing has changed. A short
# flow makes do with the second number, to keep some of its shape.
_PACKETS_AN_INTERVAL, _LEAST_PACKETS_AN_INTERVAL = 40, 16


def history_of(
    simulation: Simulation,
    covers: Coverage,
    victims: Longs,
    slowdown: Floats,
    name_of: Callable[[int], str],
) -> CongestionHistory:
    """`victims` are hops, the worst first. `slowdown` and `name_of` are by hop."""
    run, blame = simulation.packets, simulation.cluster.blame
    assert run is not None
    samples, ports = run.samples, run.ports
    rows, edges_us = _intervals(simulation, run, 0, len(samples.end_us), 1)
    peak_bytes = np.maximum.reduceat(samples.peak_queue_bytes, rows)
    paused_share = np.add.reduceat(samples.paused_us, rows) / np.diff(edges_us)[:, None]
    queued, paused = _queued_ports(run), _descending(ports.paused_us)

    def by_link(table: Floats | Longs, chosen: Longs) -> dict[str, TimeCurve]:
        return {
            blame.link(ports.link[port]): TimeCurve(edges_us.tolist(), table[:, port].tolist())
            for port in chosen[:_MOST_CURVES]
        }

    def flow(column: int) -> FlowHistory:
        hop, received = int(samples.watched[column]), samples.received_bytes[:, column]
        return FlowHistory(
            name_of(hop),
            int(received.sum()),
            None if np.isnan(slowdown[hop]) else float(slowdown[hop]),
            hop in victims,
            _rates(simulation, run, received, _tasks_of(simulation, run, hop)),
        )

    return CongestionHistory(
        covers=covers,
        has_nvlink=bool(simulation.cluster.simai),
        start_us=samples.start_us,
        end_us=simulation.timeline.total_us,
        fair_share_end_us=run.fair_share.total_us,
        delivered=_rates(
            simulation, run, samples.received_bytes[:, -1], np.arange(len(run.task_bytes))
        ),
        flows=[*map(flow, _shown_flows(run, victims, slowdown))],
        flow_count=len(run.hops.task),
        queue_bytes=by_link(peak_bytes, queued),
        queue_count=len(queued),
        idle_bytes=run.idle_bytes,
        paused_share=by_link(paused_share.clip(0, 1), paused),
        paused_count=len(paused),
    )


def _intervals(
    simulation: Simulation, run: PacketRun, first: int, end: int, least_rows: int
) -> tuple[Longs, Floats]:
    """Joins those rows of the samples: the first row of each interval, and the intervals' edges.
    The last takes the rows that are left over, since a sliver would have a wild rate."""
    starts_us = np.r_[run.samples.start_us, run.samples.end_us]
    end_us = min(starts_us[end], simulation.timeline.total_us)
    first = min(first, int(np.searchsorted(starts_us, end_us)) - 1)  # A row may start at the end.
    count = int(np.searchsorted(starts_us, end_us, "right")) - 1 - first
    step = max(least_rows, -(-count // _MOST_INTERVALS))
    rows = first + np.arange(max(count // step, 1)) * step
    return rows, np.r_[starts_us[rows], end_us]


def _rates(simulation: Simulation, run: PacketRun, received: Longs, tasks: Longs) -> Rates:
    """Of the bytes received in each sample, which those tasks sent."""
    congestion, all_bytes = simulation.cluster.congestion, float(received.sum())
    assert congestion is not None
    busy = np.flatnonzero(received) if all_bytes else np.arange(len(received))
    # The median gap is the pace within a burst, so the idle time between bursts blurs nothing.
    busy_rows = len(busy) * np.median(np.diff(busy, prepend=busy[0] - 1))
    packets = max(all_bytes / congestion.packet_payload_size, _LEAST_PACKETS_AN_INTERVAL)
    few = min(packets / _LEAST_PACKETS_AN_INTERVAL, _FEW_INTERVALS)
    least_rows = math.ceil(busy_rows / max(packets / _PACKETS_AN_INTERVAL, few))
    rows, edges_us = _intervals(simulation, run, busy[0], busy[-1] + 1, least_rows)
    gbps = _gbps(edges_us, np.add.reduceat(received, rows))
    return Rates(gbps, _fair_gbps(run, tasks, all_bytes, edges_us[1] - edges_us[0]))


def _gbps(edges_us: Floats, size_bytes: Floats | Longs) -> TimeCurve:
    gbps = size_bytes / np.diff(edges_us) / BYTES_PER_US_PER_GBPS
    return TimeCurve(edges_us.tolist(), gbps.tolist())


def _fair_gbps(run: PacketRun, tasks: Longs, all_bytes: float, width_us: float) -> TimeCurve | None:
    """The tasks share `all_bytes` as they do their own, and each sends at a steady rate."""
    fair = run.fair_share
    tasks = tasks[(run.task_bytes[tasks] > 0) & (fair.time_us[tasks] > 0)]
    if not len(tasks):
        return None
    start_us, time_us = fair.start_us[tasks], fair.time_us[tasks]
    rate = run.task_bytes[tasks] / time_us * all_bytes / run.task_bytes[tasks].sum()
    changes_us = np.r_[start_us, start_us + time_us]
    order = np.argsort(changes_us)
    changes_us, rates = changes_us[order], np.cumsum(np.r_[rate, -rate][order]).clip(0)
    sent_bytes = np.r_[0, np.cumsum(rates[:-1] * np.diff(changes_us))]
    count = np.clip((changes_us[-1] - changes_us[0]) // width_us, 1, _MOST_INTERVALS)
    edges_us = np.linspace(changes_us[0], changes_us[-1], int(count) + 1)
    in_each = np.diff(np.interp(edges_us, changes_us, sent_bytes))
    edges_us = edges_us[np.r_[True, ~np.isclose(in_each[1:], in_each[:-1]), True]]
    return _gbps(edges_us, np.diff(np.interp(edges_us, changes_us, sent_bytes)))


def _tasks_of(simulation: Simulation, run: PacketRun, hop: int) -> Longs:
    """Those that send on a hop; none if its collective has several parts, of which it is in one."""
    if run.hops.task[hop] != NONE:
        return run.hops.task[hop : hop + 1]
    tasks, transfer = simulation.graph.tasks, simulation.transfers[run.hops.communication[hop]]
    alike = [number for number, each in enumerate(simulation.transfers) if each is transfer]
    own = np.flatnonzero(np.isin(tasks.communication, alike))
    return own if len(np.unique(tasks.part[own])) == 1 else own[:0]


def _descending(values: Floats | Longs) -> Longs:
    """Of those above 0."""
    return np.argsort(-values, kind="stable")[: np.count_nonzero(values)]


def _queued_ports(run: PacketRun) -> Longs:
    """The longest queue first, but after the one that caused most pauses, which may be short."""
    ports, peak_bytes = run.ports, run.samples.peak_queue_bytes
    score = peak_bytes.sum(axis=0) * (peak_bytes.max(axis=0) > run.idle_bytes)
    if (is_paused := ports.pauses > 0).any():
        root = np.bincount(ports.root[is_paused], ports.paused_us[is_paused]).argmax()
        score[ports.link == root] = score.max() + 1
    return _descending(score)


def _shown_flows(run: PacketRun, victims: Longs, slowdown: Floats) -> list[int]:
    """Columns of the samples: the worst victim, and then from the most slowed to the least, or
    from the last to end to the first. Short flows and small connections are passed over."""
    watched, received = run.samples.watched, run.samples.received_bytes[:, :-1]
    arrives, is_bare = received > 0, ~np.isnan(slowdown[watched])
    end_row = len(arrives) - arrives[::-1].argmax(axis=0)
    size_bytes = received.sum(axis=0)
    shows = end_row - arrives.argmax(axis=0) >= _LEAST_FLOW_ROWS
    shows &= is_bare | (size_bytes > size_bytes.max() / 2)
    held = np.searchsorted(watched, victims[np.isin(victims, watched)][:1])
    shows[held] = False
    order = np.argsort(-np.where(is_bare, slowdown[watched], end_row), kind="stable")
    order = order[shows[order]]
    count = min(_MOST_CURVES - len(held), len(order))
    spread = order[np.linspace(0, len(order) - 1, count).round().astype(int)]
    return [*held.tolist(), *spread.tolist()]

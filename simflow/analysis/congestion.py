"""Says where packets queued, who paid for it, and what fair sharing would have given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.packets.outcome import PacketRun
from simflow.engine.simulate import Simulation
from simflow.graph.tasks import NONE
from simflow.results.congestion import (
    CongestedLink,
    CongestionHistory,
    CongestionReport,
    Curve,
    Victim,
)
from simflow.units import BYTES_PER_US_PER_GBPS
from simflow_native.jit import Floats, Longs

_LINKS_OF_A_KIND, _MOST_VICTIMS = 8, 20
_MOST_LINK_CURVES, _MOST_FLOW_CURVES = 6, 8
_LEAST_HELD_SHARE, _LEAST_SLOWDOWN = 0.02, 1.1


def packet_fields(
    simulations: Sequence[Simulation], times_us: tuple[float, float] | None = None
) -> dict[str, Any]:
    """The fields of `ResultWithPackets`. The counts are of all the simulations, and the report is
    of the one that sent most. `times_us`, with packets and with fair shares, default to its own."""
    if (congestion := simulations[0].cluster.congestion) is None:
        return {}
    runs = {each.packets.sent_bytes: each for each in simulations if each.packets}
    all_runs = [each.packets for each in simulations if each.packets]
    fields: dict[str, Any] = {
        name: sum(int(getattr(run.ports, name).sum()) for run in all_runs)
        for name in ("pauses", "marks", "drops")
    }
    fields["engine_cpu_s"] = sum(run.cpu_s for run in all_runs)
    if not runs:
        return fields
    simulation = runs[max(runs)]
    run, cluster = simulation.packets, simulation.cluster
    assert run is not None
    packets_us, fair_share_us = times_us or (simulation.timeline.total_us, run.fair_share.total_us)
    slowdown = _slowdowns(simulation, run)
    victims = _victims(simulation, run, slowdown)
    report = CongestionReport(
        cc=congestion.cc_mode,
        packets_us=packets_us,
        fair_share_us=fair_share_us,
        timeouts=run.timeouts,
        resent_bytes=run.sent_bytes - run.delivered_bytes,
        links=_links(cluster, run),
        victims=[_victim(simulation, run, hop, slowdown[hop]) for hop in victims[:_MOST_VICTIMS]],
        victim_count=len(victims),
        history=_history(simulation, run, victims, slowdown),
    )
    return fields | {"congestion": report}


def _largest(values: Floats | Longs, count: int) -> Longs:
    """Of those above 0."""
    order = np.argsort(-values, kind="stable")[:count]
    return order[values[order] > 0]


def _links(cluster: Cluster, run: PacketRun) -> list[CongestedLink]:
    ports, peak_bytes = run.ports, run.samples.peak_queue_bytes.max(axis=0)
    kinds = (ports.drops, ports.marks, ports.paused_us, peak_bytes * (peak_bytes > run.idle_bytes))
    chosen = np.concatenate([_largest(each, _LINKS_OF_A_KIND) for each in kinds])
    return [
        CongestedLink(
            link=cluster.blame.link(ports.link[port]),
            peak_queue_bytes=peak_bytes[port],
            marks=ports.marks[port],
            pauses=ports.pauses[port],
            paused_us=ports.paused_us[port],
            paused_by=cluster.blame.link(ports.root[port]) if ports.pauses[port] else None,
            drops=ports.drops[port],
        )
        for port in dict.fromkeys(chosen.tolist())
    ]


def _slowdowns(simulation: Simulation, run: PacketRun) -> Floats:
    """Per hop: that of a bare flow, or NaN."""
    task = run.hops.task
    with np.errstate(divide="ignore", invalid="ignore"):
        slowdown = simulation.timeline.time_us[task] / run.fair_share.time_us[task]
    return np.where(task == NONE, np.nan, slowdown)


def _victims(simulation: Simulation, run: PacketRun, slowdown: Floats) -> Longs:
    """Hops, the longest held first."""
    hops, graph, time_us = run.hops, simulation.graph, simulation.timeline.time_us
    longest_us = np.zeros(len(graph.communications) + 1)
    np.maximum.at(longest_us, graph.tasks.communication, time_us)
    own_us = np.where(hops.task == NONE, longest_us[hops.communication], time_us[hops.task])
    is_victim = (hops.held_us > _LEAST_HELD_SHARE * own_us) & ~(slowdown < _LEAST_SLOWDOWN)
    return _largest(hops.held_us * is_victim, len(is_victim))


def _name(simulation: Simulation, run: PacketRun, hop: int) -> str:
    hops, sent = run.hops, simulation.graph.communications[run.hops.communication[hop]]
    what = (
        f"flow {hops.task[hop] + 1}" if sent.is_bare else f"{sent.members.name} {sent.collective}"
    )
    return f"{what}, GPU {hops.source[hop]} to {hops.destination[hop]}"


def _victim(simulation: Simulation, run: PacketRun, hop: int, slowdown: float) -> Victim:
    hops, blame = run.hops, simulation.cluster.blame
    return Victim(
        name=_name(simulation, run, hop),
        src=hops.source[hop],
        dst=hops.destination[hop],
        held_us=hops.held_us[hop],
        held_at=blame.link(hops.held_at[hop]),
        congestion_at=blame.link(hops.held_by[hop]),
        slowdown=None if np.isnan(slowdown) else slowdown,
    )


def _history(
    simulation: Simulation, run: PacketRun, victims: Longs, slowdown: Floats
) -> CongestionHistory:
    samples, fair, blame = run.samples, run.fair_share, simulation.cluster.blame
    edges_us = np.r_[samples.start_us, samples.end_us]
    width_us = edges_us[-1] - edges_us[-2]
    if (later := int(np.ceil((fair.total_us - edges_us[-1]) / width_us))) > 0:
        edges_us = np.r_[edges_us, np.linspace(edges_us[-1], fair.total_us, min(later, 64) + 1)[1:]]
    to_gbps = 1 / (np.diff(edges_us) * BYTES_PER_US_PER_GBPS)

    def padded(column: Floats | Longs, factor: Floats | float = 1.0) -> list[float]:
        return list((np.pad(column, (0, len(to_gbps) - len(column))) * factor).tolist())

    def link_curves(table: Floats | Longs, score: Floats, factor: Floats | float) -> list[Curve]:
        return [
            Curve(blame.link(run.ports.link[port]), padded(table[:, port], factor))
            for port in _largest(score, _MOST_LINK_CURVES)
        ]

    def flow_curve(column: int) -> Curve:
        hop, share = int(samples.watched[column]), None
        if (task := run.hops.task[hop]) != NONE:
            gbps = run.task_bytes[task] / fair.time_us[task] / BYTES_PER_US_PER_GBPS
            share = float(fair.start_us[task]), float(fair.end_us[task]), float(gbps)
        gbps_now = padded(samples.received_bytes[:, column], to_gbps)
        return Curve(_name(simulation, run, hop), gbps_now, share)

    return CongestionHistory(
        edges_us.tolist(),
        simulation.timeline.total_us,
        fair.total_us,
        padded(samples.received_bytes[:, -1], to_gbps),
        padded(np.diff(_fairly_sent_bytes(run, edges_us)), to_gbps),
        [*map(flow_curve, _shown_flows(run, victims, slowdown))],
        link_curves(samples.peak_queue_bytes, samples.peak_queue_bytes.sum(axis=0), 1.0),
        link_curves(samples.paused_us, run.ports.paused_us, 1 / np.diff(edges_us)),
    )


def _shown_flows(run: PacketRun, victims: Longs, slowdown: Floats) -> list[int]:
    """Columns of the samples: a few victims, then from the most slowed to the least, or from the
    last to end to the first."""
    watched, received = run.samples.watched, run.samples.received_bytes[:, :-1]
    last_row = len(received) - (received[::-1] > 0).argmax(axis=0)
    order = np.argsort(-np.where(np.isnan(slowdown[watched]), last_row, slowdown[watched]))
    held = np.searchsorted(watched, victims[np.isin(victims, watched)][: _MOST_FLOW_CURVES // 4])
    spread = order[
        np.linspace(0, len(order) - 1, _MOST_FLOW_CURVES - len(held)).round().astype(int)
    ]
    return [*dict.fromkeys(np.r_[held, spread].tolist())]


def _fairly_sent_bytes(run: PacketRun, times_us: Floats) -> Floats:
    """By each of those times."""
    fair, sends = run.fair_share, (run.task_bytes > 0) & (run.fair_share.time_us > 0)
    start_us, time_us = fair.start_us[sends], fair.time_us[sends]
    changes_us, rate = np.r_[start_us, start_us + time_us], run.task_bytes[sends] / time_us
    order = np.argsort(changes_us)
    changes_us, rates = changes_us[order], np.cumsum(np.r_[rate, -rate][order]).clip(0)
    sent: Floats = np.interp(
        times_us, changes_us, np.r_[0, np.cumsum(rates[:-1] * np.diff(changes_us))]
    )
    return sent

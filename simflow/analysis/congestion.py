"""Says where packets queued, who paid for it, and what fair sharing would have given."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from simflow.analysis.congestion_history import history_of
from simflow.engine.cluster import Cluster
from simflow.engine.packets.outcome import PacketRun
from simflow.engine.simulate import Simulation
from simflow.graph.tasks import NONE
from simflow.results.congestion import CongestedLink, CongestionReport, Coverage, Victim
from simflow_native.jit import Floats, Longs

_LINKS_OF_A_KIND, _MOST_VICTIMS = 8, 20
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
    covers: Coverage = "all" if len(all_runs) == 1 else "unfolded"
    if simulation is not simulations[0]:  # A training step's probe follows the step.
        covers = "passes"
    report = CongestionReport(
        cc=congestion.cc_mode,
        packets_us=packets_us,
        fair_share_us=fair_share_us,
        timeouts=run.timeouts,
        resent_bytes=run.sent_bytes - run.delivered_bytes,
        links=_links(cluster, run),
        victims=[_victim(simulation, run, hop, slowdown[hop]) for hop in victims[:_MOST_VICTIMS]],
        victim_count=len(victims),
        history=history_of(simulation, covers, victims, slowdown, partial(_name, simulation, run)),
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

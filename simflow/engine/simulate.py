"""Runs an op graph on a cluster, with either engine, and explains each collective."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.layout import Schedule
from simflow.engine.cluster import Cluster
from simflow.engine.steps import check_message_count, run_as_steps
from simflow.engine.streams import Span, run_as_streams
from simflow.engine.transfer import Transfer
from simflow.names import Engine, Group
from simflow.results.collectives import OpResult
from simflow.results.traffic import OpTraffic, check_flow_count
from simflow.topology.connectivity import name_gpus
from simflow.topology.links import describe_link
from simflow.units import bandwidth_gbs, counted
from simflow.workload.graph import Op
from simflow.workload.trace import Communication


@dataclass(frozen=True)
class Timeline:
    total_us: float
    collectives: dict[int, OpResult]
    """By index in the graph."""
    traffic: list[OpTraffic] | None
    warnings: list[str]


def simulate_ops(
    cluster: Cluster,
    ops: Sequence[Op],
    communicators: Mapping[Group, Communicator],
    record_traffic: bool = False,
) -> Timeline:
    communications = {i: op.communication for i, op in enumerate(ops) if op.communication}
    schedules: dict[Communication, Schedule] = {}
    for each in dict.fromkeys(communications.values()):
        if schedule := cluster.schedule(
            communicators[each.group], each.collective, each.size_bytes
        ):
            schedules[each] = schedule
    sending = {index: each for index, each in communications.items() if each in schedules}

    in_steps = cluster.settings.engine is Engine.STEPS
    if in_steps:
        check_message_count(schedules[each] for each in sending.values())
    if record_traffic:
        check_flow_count(max((schedule.hops for schedule in schedules.values()), default=0))
    distinct = {
        each: cluster.transfer(communicators[each.group], schedule, in_steps or record_traffic)
        for each, schedule in schedules.items()
    }
    transfers = {index: distinct[each] for index, each in sending.items()}
    if in_steps:
        spans = run_as_steps(ops, transfers, cluster.capacity, cluster.on_progress)
    else:
        spans = run_as_streams(ops, transfers, cluster.on_progress)

    results = {
        index: _explain(
            cluster, ops, spans, index, communicators[each.group], each, transfers.get(index)
        )
        for index, each in communications.items()
    }
    traffic = None
    if record_traffic:
        traffic = [_traffic(ops[index], spans[index], each) for index, each in transfers.items()]
    total_us = max(span.end_us for span in spans)
    return Timeline(total_us, results, traffic, _detour_warnings(cluster, communicators))


def _explain(
    cluster: Cluster,
    ops: Sequence[Op],
    spans: Sequence[Span],
    index: int,
    communicator: Communicator,
    communication: Communication,
    transfer: Transfer | None,
) -> OpResult:
    op, span = ops[index], spans[index]
    algbw_gbs = bandwidth_gbs(communication.size_bytes, span.time_us)
    idle = "none: the group has one rank" if communicator.ranks == 1 else "none: nothing to send"
    return OpResult(
        name=op.name,
        phase=op.phase,
        collective=communication.collective,
        group=communication.group,
        group_size=communicator.ranks,
        groups=communicator.groups,
        servers_spanned=communicator.servers_spanned,
        bytes=communication.size_bytes,
        start_us=span.start_us,
        wait_us=max(span.start_us - spans[op.after[0]].end_us, 0.0) if len(op.after) > 1 else 0.0,
        time_us=span.time_us,
        algbw_gbs=algbw_gbs,
        busbw_gbs=algbw_gbs * communication.collective.bus_factor(communicator.ranks),
        algorithm=transfer.schedule.algorithm if transfer else "none",
        protocol=transfer.schedule.protocol if transfer else "none",
        channels=transfer.schedule.channels if transfer else 0,
        bottleneck=_bottleneck(cluster, transfer, span.time_us) if transfer else idle,
        network_bytes=transfer.hop_bytes * transfer.loaded.network_load if transfer else 0.0,
    )


def _bottleneck(cluster: Cluster, transfer: Transfer, time_us: float) -> str:
    link = describe_link(cluster.fabric, cluster.router.links, transfer.loaded.busiest_link)
    alone_us = transfer.schedule.launch_us + transfer.alone_us
    if time_us > 1.1 * alone_us and cluster.settings.engine is Engine.STREAMS:
        return f"links shared with an overlapping collective; alone, {link}"
    if transfer.link_bound_us < alone_us / 2:
        return f"latency; the busiest link is {link}"
    return link


def _traffic(op: Op, span: Span, transfer: Transfer) -> OpTraffic:
    connections = transfer.loaded.layout.connections
    assert connections is not None
    return OpTraffic(
        op.name,
        op.phase,
        span.start_us,
        span.end_us,
        connections.source,
        connections.destination,
        connections.load,
        transfer.hop_bytes,
    )


def _detour_warnings(cluster: Cluster, communicators: Mapping[Group, Communicator]) -> list[str]:
    router, warnings = cluster.router, []
    without_nic, relaying = np.zeros((2, cluster.fabric.gpus), np.bool_)
    for communicator in communicators.values():
        members = communicator.members
        without_nic[members] |= router.nics.borrows[members] & communicator.spans_domains
        relaying[members] |= router.nvlink.forwards[members] & (communicator.ranks > 1)
    if without_nic.any():
        warnings.append(
            f"There is no NIC on {name_gpus(np.flatnonzero(without_nic))}, so traffic takes a "
            "detour over NVLink to a neighbour's."
        )
    if relaying.any():
        warnings.append(
            f"{counted(int(relaying.sum()), 'GPU')} are not all wired to each other, so they relay "
            "for their neighbours, and rings follow rank order in both directions."
        )
    return warnings

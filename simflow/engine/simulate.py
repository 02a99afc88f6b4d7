"""Runs an op graph on a cluster, with either engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from simflow.collectives.layout import Schedule
from simflow.collectives.library import Library
from simflow.engine.cluster import Cluster
from simflow.engine.confidence import beyond_measured
from simflow.engine.explain import Explainer
from simflow.engine.steps import check_message_count, run_as_steps
from simflow.engine.streams import Span, run_as_streams
from simflow.engine.transfer import Transfer
from simflow.names import Engine, Group
from simflow.results.collectives import OpResult
from simflow.results.traffic import OpTraffic, check_flow_count
from simflow.topology.connectivity import name_gpus
from simflow.units import counted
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
    libraries: Mapping[Group, Library],
    record_traffic: bool = False,
) -> Timeline:
    communications = {i: op.communication for i, op in enumerate(ops) if op.communication}
    in_steps = cluster.settings.engine is Engine.STEPS
    schedules: dict[Communication, Schedule] = {}
    for each in dict.fromkeys(communications.values()):
        schedule = libraries[each.group].schedule(each.collective, each.size_bytes, cluster.profile)
        if schedule:
            schedules[each] = _listed(schedule) if in_steps else schedule
    sending = {index: each for index, each in communications.items() if each in schedules}
    if in_steps:
        check_message_count(schedules[each] for each in sending.values())
    if record_traffic:
        check_flow_count(max((_listed(each).hops for each in schedules.values()), default=0))

    distinct = {
        each: Transfer(cluster.loaded(libraries[each.group], schedule), schedule)
        for each, schedule in schedules.items()
    }
    transfers = {index: distinct[each] for index, each in sending.items()}
    if in_steps:
        spans = run_as_steps(ops, transfers, cluster.on_progress)
    else:
        spans = run_as_streams(ops, transfers, cluster.on_progress)

    explainer, results = Explainer(cluster), {}
    for index, each in communications.items():
        op, span = ops[index], spans[index]
        wait_us = max(span.start_us - spans[op.after[0]].end_us, 0.0) if op.after[1:] else 0.0
        results[index] = explainer.result(
            op, libraries[each.group], transfers.get(index), span, wait_us
        )
    traffic = None
    if record_traffic:
        traffic = [
            _traffic(
                cluster, libraries[each.group], _listed(schedules[each]), ops[index], spans[index]
            )
            for index, each in sending.items()
        ]
    warnings = list(cluster.warnings)
    for group, library in libraries.items():
        sent = [results[index] for index, each in sending.items() if each.group is group]
        warnings += [*_library_warnings(library), *beyond_measured(library, sent)]
    return Timeline(
        max(span.end_us for span in spans), results, traffic, [*dict.fromkeys(warnings)]
    )


def _listed(schedule: Schedule) -> Schedule:
    return schedule.listed or schedule


def _traffic(
    cluster: Cluster, library: Library, schedule: Schedule, op: Op, span: Span
) -> OpTraffic:
    pairs = cluster.loaded(library, schedule).layout.pairs
    assert pairs is not None
    hop_bytes = schedule.messages * schedule.payload_bytes
    return OpTraffic(op.name, op.phase, span.start_us, span.end_us, *pairs, hop_bytes)


def _library_warnings(library: Library) -> Iterator[str]:
    for collective, reason in library.unmet.items():
        yield f"The forced algorithm or protocol does not apply to {collective}: {reason}."
    communicator = library.communicator
    router, members = communicator.router, np.sort(communicator.members)
    without_nic, relaying = members[router.nics.borrows[members]], router.nvlink.forwards[members]
    if communicator.spans_domains and len(without_nic):
        yield (
            f"There is no NIC on {name_gpus(without_nic)}, so traffic takes a detour over "
            "NVLink to a neighbour's."
        )
    domain_size = np.bincount(router.domain)[router.domain]
    cut_off = members[
        domain_size[members] < min(router.fabric.gpus_per_server, domain_size.max()) / 2
    ]
    if communicator.spans_domains and len(cut_off):
        yield (
            f"There is no NVLink from {name_gpus(cut_off)} to most of the server, so that traffic "
            "crosses the network. A group has only as many rings as its smallest part has NICs."
        )
    if communicator.ranks > 1 and relaying.any():
        yield (
            f"{counted(int(relaying.sum()), 'GPU')} are not all wired to each other, so they relay "
            "for their neighbours, and rings follow rank order in both directions."
        )

"""Runs an op graph on a cluster, with either engine."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from simflow.analysis.bottlenecks import Explainer, Occasion
from simflow.analysis.confidence import beyond_measured, library_notes
from simflow.collectives.library import Library
from simflow.collectives.pattern import CollectiveSchedule, Pairs
from simflow.engine.backends.steps import check_message_count, run_as_steps
from simflow.engine.backends.streams import Sends, run_as_streams
from simflow.engine.cluster import Cluster
from simflow.engine.flow_transfer import whole_ns_warning
from simflow.engine.loads import LoadedPattern
from simflow.engine.transfer import Transfer
from simflow.names import Engine, Group, Phase
from simflow.results.collectives import OpResult
from simflow.results.traffic import OpTraffic, check_flow_count
from simflow.workload.graph import NONE, OpGraph
from simflow_native.jit import Floats


class Simulation:
    """Making one runs it. Its methods say what happened to an op, given by its index."""

    def __init__(
        self,
        cluster: Cluster,
        graph: OpGraph,
        libraries: Mapping[Group, Library],
        record_traffic: bool = False,
    ) -> None:
        self.cluster, self.graph, self._libraries = cluster, graph, libraries
        in_steps = cluster.settings.engine is Engine.STEPS
        self._schedules = [
            libraries[each.group].schedule(each.collective, each.size_bytes, cluster.profile)
            for each in graph.communications
        ]
        if in_steps:
            self._schedules = [each and _listed(each) for each in self._schedules]
            check_message_count(self.message_count())
        if record_traffic:
            check_flow_count(max((_listed(s).hops for s in self._schedules if s), default=0))
        self.transfers: list[Transfer | None] = []
        """By communication. None where nothing is sent."""
        for each, schedule in zip(graph.communications, self._schedules, strict=True):
            self.transfers.append(
                schedule and cluster.kept_transfer(libraries[each.group], schedule)
            )
            cluster.on_progress("Timing collectives", len(self.transfers) / len(self._schedules))
        run = run_as_steps if in_steps else run_as_streams
        self.timeline = run(graph, self.sends(), cluster.sharing, cluster.on_progress)
        self.total_us = float(self.timeline.end_us.max())
        self._pairs = cache(_pairs_of_part)

    def message_count(self) -> int:
        uses = np.bincount(self.graph.ops.communication + 1, minlength=len(self._schedules) + 1)
        return sum(
            schedule.hops
            * schedule.messages
            * count
            // self._libraries[each.group].communicator.parts
            for each, schedule, count in zip(
                self.graph.communications, self._schedules, uses[1:].tolist(), strict=True
            )
            if schedule
        )

    def sends(self) -> Sends:
        communication, most_parts = self.graph.ops.communication, 2 * self.graph.stages
        sending = np.array([*(each is not None for each in self.transfers), False])[communication]
        key = communication[sending].astype(np.int64) * most_parts + self.graph.part[sending]
        distinct, index = np.unique(key, return_inverse=True)
        of_op = np.full(len(communication), NONE, np.int32)
        of_op[sending] = index
        places = (divmod(each, most_parts) for each in distinct.tolist())
        return Sends([(t, part) for each, part in places if (t := self.transfers[each])], of_op)

    @cached_property
    def wait_us(self) -> Floats:
        return self.timeline.wait_us(self.graph)

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.cluster)

    def result(self, op: int, name: str, phase: Phase) -> OpResult:
        graph, timeline = self.graph, self.timeline
        index = graph.ops.communication[op]
        communication = graph.communications[index]
        occasion = Occasion(
            name,
            phase,
            int(graph.stage[op]),
            int(graph.part[op]),
            float(timeline.start_us[op]),
            float(self.wait_us[op]),
            float(timeline.time_us[op]),
        )
        library = self._libraries[communication.group]
        return self._explainer.result(communication, library, self.transfers[index], occasion)

    def traffic(self, op: int, name: str, phase: Phase) -> Iterator[OpTraffic]:
        index = self.graph.ops.communication[op]
        if schedule := self._schedules[index]:
            library, listed = (
                self._libraries[self.graph.communications[index].group],
                _listed(schedule),
            )
            pairs = self._pairs(library, self.cluster.loaded(library, listed), self.graph.part[op])
            start_us, hop_bytes = self.timeline.start_us[op], listed.messages * listed.payload_bytes
            finish_us = start_us + self.timeline.time_us[op]
            yield OpTraffic(name, phase, float(start_us), float(finish_us), *pairs, hop_bytes)

    def warnings(self, results: Sequence[OpResult]) -> list[str]:
        warnings = list(self.cluster.warnings)
        for group, library in self._libraries.items():
            used = {each.collective for each in self.graph.communications if each.group is group}
            warnings += (note for kind, note in sorted(library.notes.items()) if kind in used)
            warnings += library_notes(library, used)
            if not self.cluster.simai:
                sent = [op for op in results if op.group is group and op.channels]
                warnings += beyond_measured(library, sent)
        warnings += whole_ns_warning(self.cluster.router, self.transfers)
        return [*dict.fromkeys(warnings)]


def _listed(schedule: CollectiveSchedule) -> CollectiveSchedule:
    return schedule.listed or schedule


def _pairs_of_part(library: Library, loaded: LoadedPattern, part: int) -> Pairs:
    communicator, pairs = library.communicator, loaded.pattern.pairs
    assert pairs is not None
    if communicator.parts == 1:
        return pairs
    if communicator.kind is Group.PP:  # A GPU is in several of its parts, and a pair is a hop.
        return Pairs._make(column[loaded.hops_of(part)] for column in pairs)
    own = np.isin(pairs.source, communicator.by_rank.reshape(communicator.parts, -1)[part])
    return Pairs._make(column[own] for column in pairs)

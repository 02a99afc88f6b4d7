"""The default backend: each collective is a few streams, each of which moves at one rate.

Between two events the set of running collectives is fixed, and each advances at the pace that it
would keep beside the others. That pace is solved once for each set.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial

import numpy as np
from cachetools import LRUCache

from simflow.engine.backends.base import Backend, BackendRun, Sends, Timeline, sends_of
from simflow.engine.cluster import Cluster
from simflow.engine.lumping import Lumped, lumped
from simflow.engine.messages import finish_times
from simflow.engine.patterns import LoadedPattern
from simflow.engine.transfer import PipelinedTransfer, Transfer
from simflow.errors import InputError
from simflow.graph.tasks import NONE, Communication, TaskGraph
from simflow.routing.routes import joined
from simflow_native import task_loop
from simflow_native.contention import FULL, Senders
from simflow_native.distances import offsets
from simflow_native.jit import Floats, Ints
from simflow_native.maxmin import Streams
from simflow_native.renumbering import renumber

MAX_CONTENTION_VISITS = 30_000_000_000
"""Of a stream on a link, in solving the collectives that meet. They take a few minutes."""

_LEAST_JUDGED = 0.1  # The share of that limit which is spent before the rest is foretold.
_MOST_LISTED_ENTRIES = 1 << 24
_MEETINGS_SOLVED_IN_FULL, _MOST_LUMPS_KEPT = 40, 256
_MOST_STREAMS_KEPT = 512  # Of parts. A workload may have a million sizes.

Slowdown = Callable[[int, tuple[int, ...]], float]
"""How much longer one part takes while some others keep running."""


class StreamsBackend(Backend):
    sends_bare_flows = False

    def run(self, graph: TaskGraph, cluster: Cluster) -> BackendRun:
        transfers = [*map(cluster.transfer, graph.communications)]
        return BackendRun(
            as_streams(graph, sends_of(graph, transfers, cluster), cluster), transfers
        )

    def alone_us(self, communication: Communication, cluster: Cluster) -> Floats:
        if transfer := cluster.transfer(communication):
            return transfer.lead_us + transfer.alone_us
        return np.zeros(communication.members.parts)


def as_streams(graph: TaskGraph, sends: Sends, cluster: Cluster) -> Timeline:
    return _run(
        graph,
        sends.lead_us,
        sends.of_task,
        _footprints(graph, sends),
        _slowdown_among(graph, sends, cluster),
        partial(cluster.on_progress, "Simulating"),
        partial(_senders, graph, sends, cluster),
    )


def without_links(graph: TaskGraph, duration_us: Floats) -> Timeline:
    """If each task took this long, whatever it sends."""
    none = np.empty(0, np.int64)
    no_transfers = task_loop.Transfers(np.empty(0), none, np.r_[0], none.astype(np.int32))
    of_task = np.full(len(graph), NONE, np.int32)
    return _run(graph, duration_us, of_task, no_transfers, lambda *_: 1.0, lambda _: None)


def _run(
    graph: TaskGraph,
    lead_us: Floats,
    of_task: Ints,
    transfers: task_loop.Transfers,
    slowdown: Slowdown,
    on_progress: Callable[[float], None],
    senders: Callable[[], Senders | None] = lambda: None,
) -> Timeline:
    tasks, (before, after) = graph.tasks, graph.edges
    stack = np.full(len(graph), NONE, np.int32)
    if tasks.newest_first.any():
        stack[tasks.newest_first] = graph.queue_number[tasks.newest_first]
    successors = offsets(before, len(graph)), after[np.argsort(before, kind="stable")].astype("i4")
    work = task_loop.Work(lead_us, of_task, tasks.tail_us, tasks.release_us, stack, *successors)
    start_us, time_us = task_loop.run_tasks(
        work, transfers, slowdown, on_progress, senders, _check_visits
    )
    return Timeline(start_us, time_us, start_us + time_us + tasks.tail_us)


def _check_visits(visits: int, done: float) -> None:
    """Which collectives meet shows only as they run, so the work is foretold from that so far."""
    if visits > MAX_CONTENTION_VISITS * max(done, _LEAST_JUDGED):
        raise InputError(
            "too many collectives slow each other at once: the work of solving them would be "
            f"over the limit, judging by the first {done:.1%} of the tasks",
            "Run fewer jobs together, or keep each on neighbouring servers, not placed at random",
        )


def _footprints(graph: TaskGraph, sends: Sends) -> task_loop.Transfers:
    """Each part of a pattern is one footprint, whatever the sizes that are sent on it."""
    first: dict[LoadedPattern, int] = {}
    footprint, count = np.zeros(len(sends.alone_us), np.int64), 0
    for transfer, first_part in zip(sends.transfers, graph.first_part.tolist(), strict=False):
        if transfer:
            parts = len(transfer.alone_us)
            if transfer.loaded not in first:
                first[transfer.loaded], count = count, count + parts
            footprint[first_part : first_part + parts] = first[transfer.loaded] + np.arange(parts)
    return task_loop.Transfers(
        sends.alone_us,
        footprint,
        np.cumsum(np.concatenate([[0], *(np.diff(each.first_link) for each in first)])),
        np.concatenate([np.empty(0, np.int32), *(each.fabric_link for each in first)]),
    )


def _senders(graph: TaskGraph, sends: Sends, cluster: Cluster) -> Senders | None:
    entries = sum(len(each.loaded.pattern.routes.link) for each in sends.transfers if each)
    if entries > _MOST_LISTED_ENTRIES:
        return None
    streams, (size, counts) = list[Streams](), np.zeros((2, len(sends.alone_us)))
    for transfer, first in zip(sends.transfers, graph.first_part.tolist(), strict=False):
        if transfer:
            own = slice(first, first + len(transfer.alone_us))
            streams += map(transfer.paced_streams, range(len(transfer.alone_us)))
            size[own] = transfer.hop_bytes / transfer.alone_us
            counts[own] = np.diff(transfer.loaded.first_stream)
    first_stream = np.r_[0, np.cumsum(counts, dtype=np.int64)]
    return Senders(cluster.links.bytes_per_us, joined(streams), first_stream, size)


def _slowdown_among(graph: TaskGraph, sends: Sends, cluster: Cluster) -> Slowdown:
    first_part = graph.first_part.tolist()

    @cache
    def place_of(number: int) -> tuple[Transfer, int]:
        index = bisect_right(first_part, number) - 1
        transfer = sends.transfers[index]
        assert transfer is not None
        return transfer, number - first_part[index]

    @lru_cache(_MOST_STREAMS_KEPT)
    def streams_of(number: int) -> Streams:
        transfer, part = place_of(number)
        return transfer.paced_streams(part)

    capacity, meetings = cluster.links.bytes_per_us, Counter[Hashable]()
    lumps: LRUCache[Hashable, Lumped | None] = LRUCache(_MOST_LUMPS_KEPT)

    def meeting_of(numbers: tuple[int, ...]) -> tuple[list[Streams], Floats]:
        """Sizes change only the streams' paces, so patterns that often meet are lumped once."""
        places = [*map(place_of, numbers)]
        meetings[shape := tuple((each.shape, part) for each, part in places)] += 1
        is_pipelined = all(isinstance(each, PipelinedTransfer) for each, _ in places)
        if meetings[shape] > _MEETINGS_SOLVED_IN_FULL and is_pipelined and shape not in lumps:
            kinds = [each.loaded.distinct[1][each.loaded.streams_of(part)] for each, part in places]
            lumps[shape] = lumped(capacity, [*map(streams_of, numbers)], kinds)
        if (few := lumps.get(shape)) is None:
            return [*map(streams_of, numbers)], capacity
        own = zip(few.streams, few.originals, places, strict=True)
        paced = [streams._replace(cap=each.paces(part)[at]) for streams, at, (each, part) in own]
        return paced, few.capacity

    def slowdown(own: int, others: tuple[int, ...]) -> float:
        places = [*map(place_of, (own, *others))]
        key = tuple((transfer.identity, part) for transfer, part in places)
        if (factor := cluster.slowdowns.get(key)) is None:
            transfer, part = places[0]
            beside_us = _time_beside_us(transfer.hop_bytes, *meeting_of((own, *others)))
            factor = cluster.slowdowns[key] = max(beside_us / float(transfer.alone_us[part]), 1.0)
        return factor

    return slowdown


def _time_beside_us(hop_bytes: float, all_streams: Sequence[Streams], capacity: Floats) -> float:
    """For the first streams to send that much while the others never end. Only the links that
    cannot carry all of them at their own paces are solved; with none, this is 0."""
    streams, count = joined(all_streams), len(all_streams[0].weight)
    stream = np.arange(len(streams.weight)).repeat(np.diff(streams.first_entry))
    wanted = streams.load * streams.cap[stream]
    used = renumber(streams.link, wanted, streams.first_entry[[0, -1]], len(capacity))
    capacity = capacity[used.original]
    tight = np.flatnonzero((used.load > FULL * capacity)[streams.link])
    meeting, index = np.unique(stream[tight], return_inverse=True)
    if not (is_own := meeting < count).any():
        return 0.0
    first_entry, weight, cap = offsets(index, len(meeting)), streams.weight, streams.cap
    link, load = streams.link[tight], streams.load[tight]
    few = Streams(first_entry, link, load, weight[meeting], cap[meeting])
    return float(finish_times(capacity, few, np.where(is_own, hop_bytes, np.inf))[is_own].max())

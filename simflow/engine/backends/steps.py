"""Runs an op graph with every message spelled out: the reference for streams."""

import numpy as np

from simflow.engine.backends.streams import Sends, Sharing, Timeline, run_as_streams
from simflow.engine.messages import MessageGraph
from simflow.engine.settings import OnProgress
from simflow.engine.transfer import Transfer
from simflow.errors import InputError
from simflow.routing.routes import joined
from simflow.workload.graph import NONE, OpGraph
from simflow_native import events
from simflow_native.maxmin import Streams

MAX_MESSAGES = 40_000_000


def check_message_count(count: int) -> None:
    if count > MAX_MESSAGES:
        raise InputError(
            f"step by step this is {count:,} messages, over the limit of {MAX_MESSAGES:,}",
            "Use --engine streams, or fewer GPUs or bytes",
        )


def run_as_steps(
    graph: OpGraph, sends: Sends, sharing: Sharing, on_progress: OnProgress
) -> Timeline:
    messages, tail_us = MessageGraph(), graph.ops.tail_us
    launches, ends = messages.add(0, 0.0, sends.lead_us(graph)), messages.add(0, 0.0, tail_us)
    messages.order(launches, ends)
    # Messages have a fixed order, so queues that take the newest first keep that of streams.
    queued = run_as_streams(graph, sends, sharing, on_progress) if graph.newest_first else None
    before, after = graph.edges(queued.start_us if queued else None)
    messages.order(ends[before], launches[after])
    streams = [Streams(np.zeros(1, np.int64), np.empty(0, np.int32), *np.empty((3, 0)))]
    first_stream: dict[Transfer, int] = {}
    for transfer in dict.fromkeys(transfer for transfer, _ in sends.parts):
        first_stream[transfer] = sum(len(each.weight) for each in streams)
        streams.append(transfer.stream_per_hop())
    for op in np.flatnonzero(sends.of_op != NONE):
        transfer, part = sends.parts[sends.of_op[op]]
        hops = transfer.loaded.hops_of(part)
        last = transfer.spell_out(messages, hops, first_stream[transfer], launches[op])
        messages.order(last, ends[op])
    outcome = events.simulate(
        sharing.capacity,
        joined(streams),
        messages.messages(),
        on_progress=lambda done: on_progress("Simulating", done),
    )
    start_us, end_us = np.zeros(len(ends)), outcome.arrival[ends]
    np.maximum.at(start_us, after, end_us[before])
    return Timeline(start_us, (end_us - tail_us - start_us).clip(0), end_us)

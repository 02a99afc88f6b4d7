"""Where one stage's time went."""

from typing import NamedTuple

import numpy as np

from simflow.engine.backends.streams import Timeline, replayed
from simflow.names import Group
from simflow.workload.graph import Lane, OpGraph
from simflow_native.jit import Floats

_ROUNDING = 1e-9


class Breakdown(NamedTuple):
    """These add up to the time of the whole graph."""

    compute_us: float
    exposed_us: dict[Group, float]
    bubble_us: float


def breakdown_of(graph: OpGraph, timeline: Timeline, stage: int | None = None) -> Breakdown:
    """By default on the stage that ends last. Sends are charged what the whole would gain if they
    took no time, and the rest of the waiting for other stages is the bubble."""
    if stage is None:
        stage = int(graph.stage[np.argmax(timeline.end_us)])
    total_us, table = float(timeline.end_us.max()), graph.ops
    held_us = exposed_per_op(graph, timeline, stage)
    by_communication = np.bincount(table.communication + 1, held_us, len(graph.communications) + 1)
    exposed_us = dict.fromkeys((each.group for each in graph.communications), 0.0)
    for each, time_us in zip(graph.communications, by_communication[1:].tolist(), strict=True):
        exposed_us[each.group] += time_us
    idle_us = total_us - float(by_communication.sum())
    idle_us *= idle_us > _ROUNDING * total_us
    if (is_send := table.lane >= Lane.SEND_FORWARD).any():
        unsent = replayed(graph, np.where(is_send, 0.0, timeline.time_us))
        exposed_us[Group.PP] = min(max(total_us - float(unsent.end_us.max()), 0.0), idle_us)
    in_order = {group: exposed_us[group] for group in Group if group in exposed_us}
    return Breakdown(float(by_communication[0]), in_order, abs(idle_us - in_order.get(Group.PP, 0)))


def exposed_per_op(graph: OpGraph, timeline: Timeline, stage: int) -> Floats:
    """How long each op held up a stage: all of a foreground op, and of a background one the wait
    of an op that joined it, or what ran after the stage's last foreground op."""
    own, lane = graph.stage == stage, graph.ops.lane
    foreground, spent_us = own & (lane == Lane.FOREGROUND), timeline.time_us + graph.ops.tail_us
    late_us = (timeline.end_us - timeline.end_us[foreground].max()).clip(0, spent_us)
    held_us = np.where(foreground, spent_us, late_us * (own & (lane == Lane.GRADIENTS)))
    awaited, joining = (ops[own[ops]] for ops in graph.joined)
    gap_us = timeline.start_us[joining] - timeline.end_us[graph.issued_by[joining]]
    np.add.at(held_us, awaited, gap_us.clip(0))
    return held_us

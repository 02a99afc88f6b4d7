"""Where a training step's time goes, on the stage that is busiest."""

import numpy as np

from simflow.engine.breakdown import exposed_per_op
from simflow.engine.streams import replayed
from simflow.engine.training_step import TrainingStep
from simflow.names import Group
from simflow.training.tape import SLOWED_BY_DP
from simflow.workload.graph import Lane, OpGraph
from simflow_native.jit import Flags, Floats

_PARTS = ("compute", "bubble", "tp", "cp", "ep", "pp", "dp")
_CHARGED_TO = {
    Group.TP: "tp",
    Group.EXPERT_TP: "tp",
    Group.CP: "cp",
    Group.CP_HEADS: "cp",
    Group.EP: "ep",
    Group.TP_EP: "ep",
    Group.PP: "pp",
    Group.DP: "dp",
    Group.DP_EP: "dp",
    Group.EMBEDDING: "dp",
}
_ROUNDING = 1e-9


def busiest_stage(step: TrainingStep) -> int:
    in_front_us = step.simulation.timeline.time_us * (step.graph.ops.lane == Lane.FOREGROUND)
    return int(np.bincount(step.graph.stage, in_front_us).argmax())


def breakdown_us(step: TrainingStep, stage: int) -> dict[str, float]:
    """Of the stage's waiting for others, DP is charged what the step would gain if DP cost nothing,
    and PP what it would then gain if sends took no time. The rest is the bubble."""
    graph, timeline, probe = step.graph, step.simulation.timeline, step.probe.graph
    spelled = _by_part(step, graph, exposed_per_op(graph, timeline, stage))
    once_us = exposed_per_op(probe, step.probed.timeline, stage // graph.copies)
    folded = _by_part(step, probe, once_us * step.uses_of_probe)
    parts = {name: spelled[name] + folded[name] for name in _PARTS}
    parts["compute"] -= sum(folded.values())  # In the step, a folded pass is one computation.
    idle_us = step.time_us - sum(parts.values())
    if idle_us <= _ROUNDING * step.time_us:
        return parts

    def without_us(is_free: Flags) -> float:
        return step.length_us(replayed(graph, np.where(is_free, 0.0, timeline.time_us)))

    is_dp = graph.spans_copies | _is_slowed_by_dp(step, graph)
    without_dp_us = without_us(is_dp) if is_dp.any() else step.time_us
    without_both_us = without_us(is_dp | (graph.ops.lane >= Lane.SEND_FORWARD))
    for name, gain_us in (
        ("dp", step.time_us - without_dp_us - spelled["dp"]),
        ("pp", without_dp_us - without_both_us),
    ):
        charged_us = min(max(gain_us, 0.0), idle_us)
        parts[name] += charged_us
        idle_us -= charged_us
    return parts | {"bubble": idle_us}


def _by_part(step: TrainingStep, graph: OpGraph, op_us: Floats) -> dict[str, float]:
    names = [*(_CHARGED_TO[each.group] for each in graph.communications), "compute"]
    part = np.array([*map(_PARTS.index, names)])[graph.ops.communication]
    part[_is_slowed_by_dp(step, graph)] = _PARTS.index("dp")
    return dict(zip(_PARTS, np.bincount(part, op_us, len(_PARTS)).tolist(), strict=True))


def _is_slowed_by_dp(step: TrainingStep, graph: OpGraph) -> Flags:
    is_slowed: Flags = graph.ops.label == step.programs.tape.label(SLOWED_BY_DP)
    return is_slowed

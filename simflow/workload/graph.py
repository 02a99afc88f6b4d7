"""The op graph that the engine runs, and how a SimAI workload becomes one."""

from dataclasses import dataclass

from simflow.names import Phase
from simflow.workload.trace import Communication, Workload


@dataclass(frozen=True, slots=True)
class Op:
    """A computation of known length, or a collective. Every rank runs every op."""

    after: tuple[int, ...] = ()
    """Earlier ops that must end first. The op is issued when the first of them ends, and waiting
    for the others is queueing."""
    compute_us: float = 0.0
    communication: Communication | None = None
    name: str = ""
    phase: Phase = Phase.FORWARD
    row: int = 0


def ops_of(workload: Workload) -> list[Op]:
    """One pass: forward over the layers, then backward.

    Forward and input-gradient collectives block. Weight-gradient ones run in the background, one
    at a time and in the order of issue, as on one CUDA stream.
    """
    ops = [Op()]

    def add(op: Op) -> int:
        ops.append(op)
        return len(ops) - 1

    def compute(after: int, time_ns: int) -> int:
        return add(Op((after,), time_ns / 1e3)) if time_ns else after

    rows = range(len(workload.layers))
    order = [(row, Phase.FORWARD) for row in rows]
    for row in reversed(rows):
        order += [(row, Phase.INPUT_GRADIENT), (row, Phase.WEIGHT_GRADIENT)]
    foreground = background = 0
    for row, phase in order:
        layer = workload.layers[row]
        work = layer.phases[phase]
        foreground = compute(foreground, work.compute_ns)
        if work.communication is None:
            continue
        blocks = phase is not Phase.WEIGHT_GRADIENT
        after = (foreground,) if blocks or background == foreground else (foreground, background)
        collective = add(Op(after, 0.0, work.communication, layer.name, phase, row))
        updated = compute(collective, layer.update_ns)
        foreground, background = (updated, background) if blocks else (foreground, updated)
    return ops

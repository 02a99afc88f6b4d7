"""Which replica of a job its slow GPUs hold back the most."""

from collections.abc import Callable
from math import lcm
from typing import NamedTuple

import numpy as np

from simflow.names import Group
from simflow.notes import Note, NoteKind
from simflow.units import first_few
from simflow.workload.groups import ParallelLayout
from simflow.workload.placement import PlacedLayout
from simflow_native.jit import Floats, Ints

_MOST_TRIED = 16
_MOST_NAMED = 3


def slow_gpus_text(speed: Floats | None, among: Ints) -> str:
    """`slow GPU 3 (--slow-gpu 3=0.5)`, slowest first. Empty if there is none."""
    if speed is None or not len(slow := np.unique(among[speed[among] < 1])):
        return ""
    named = slow[np.argsort(speed[slow], kind="stable")].tolist()
    flags = ", ".join(f"--slow-gpu {gpu}={speed[gpu]:g}" for gpu in named[:_MOST_NAMED])
    return f"slow GPU{'s' * (len(slow) > 1)} {first_few(named, _MOST_NAMED)} ({flags})"


def replica_sets(layout: ParallelLayout) -> int:
    """How many sets of a stage's ranks meet only for DP's collectives."""
    return layout.gpus // layout.pp // lcm(layout.tp * layout.cp, layout.size(Group.TP_EP))


def gpus_by_replica(layout: ParallelLayout, placed: Ints) -> Ints:
    """Shaped (stages, replica sets, GPUs that work together)."""
    by_stage = layout.members(Group.PP)[: layout.gpus, 0]
    return placed[by_stage].reshape(layout.pp, replica_sets(layout), -1)


class Pace(NamedTuple):
    speed: Floats | None
    """Per stage. None if no GPU of the job is slow."""
    notes: list[str]


def slowest_pace(
    speed: Floats | None, ranks: PlacedLayout, in_lockstep: bool, time_us: Callable[[Floats], float]
) -> Pace:
    """The speeds of the pipeline that ends last, which the others then wait for.

    Slow GPUs of different replicas do not add up, so each replica's are timed on their own.
    Replicas `in_lockstep` wait for each other in every pass, and so act as one pipeline.
    """
    layout, placed = ranks.layout, ranks.gpus
    if speed is None or speed[placed].min() == 1:
        return Pace(None, [] if speed is None else ["No slow GPU is part of the job."])
    gpus = gpus_by_replica(layout, placed)
    gpus = gpus.reshape(layout.pp, 1, -1) if in_lockstep else gpus
    paces, replica = np.unique(speed[gpus].min(axis=2).T, axis=0, return_index=True)
    left = np.lexsort((-(1 / paces).sum(axis=1), paces.min(axis=1)))
    tried: list[int] = []
    while len(left) and len(tried) < _MOST_TRIED:
        tried.append(left[0])
        left = left[(paces[left] < paces[left[0]]).any(axis=1)]  # The others cannot end later.
    worst = max(tried, key=lambda each: time_us(paces[each])) if tried[1:] else tried[0]
    notes = [f"Compute is held back by {slow_gpus_text(speed, gpus[:, replica[worst]].ravel())}."]
    if len(left):
        text = (
            f"Of the replicas with slow GPUs, only the {_MOST_TRIED} with the slowest were timed, "
            "so the step may take a little longer."
        )
        notes.append(Note(text, NoteKind.APPROXIMATION))
    return Pace(paces[worst], notes)

"""The task graph: what runs, on which queues, and what waits for what.

A *program* is the tasks of a set of ranks that behave alike. It may be one rank, or all the ranks
of a pipeline stage, so a graph's size follows the different things that ranks do and not their
count. The graph does not say what its programs, queues and labels stand for.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simflow.errors import InputError
from simflow.names import Collective
from simflow_native.jit import Flags, Floats, Ints, Longs

MAX_TASKS = 10_000_000
NONE = -1
"""In place of a task, a queue, a communication or a label."""


@dataclass(frozen=True, eq=False)
class Members:
    """Groups of GPUs, all of one size, that run a collective side by side.

    Equal members are one communicator of the library, so they share their connections.
    """

    gpus: Ints
    """A row for each group, in the order of its ranks."""
    name: str = ""
    """A label. It tells apart communicators that have the same GPUs."""
    parts: int = 1
    """The rows are this many equal runs. A task runs the groups of one, which start together."""
    one_way: bool = False
    """Each group is a sender and its receiver. Otherwise all ranks send in a sendrecv."""
    allows_nvls: bool = True
    """Only the `simai` profile, which keeps NVLS for some communicators, reads this."""

    @cached_property
    def _key(self) -> Hashable:
        options = self.name, self.parts, self.one_way, self.allows_nvls
        return *options, self.gpus.shape, self.gpus.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Members) and self._key == other._key


@dataclass(frozen=True, eq=False)
class Communication:
    collective: Collective
    members: Members
    size_bytes: int
    """The whole buffer of one rank, as nccl-tests counts it. With `pair_bytes`, the largest."""
    pair_bytes: Floats | None = None
    """Where pairs differ in size. For an all-to-all, [g, i, j] is what rank i of group g sends to
    its rank j. For a sendrecv, [g, i] is what that rank sends to the next."""
    is_bare: bool = False
    """Each part is one flow of its `pair_bytes`, at wire speed, with no library."""
    calls: int = 1
    """A task stands for this many calls: all their launches, and then all their sends. Only the
    streams backend reads this."""


class Tasks(NamedTuple):
    """A table of tasks. Each has a duration or a communication."""

    program: Ints
    queue: Ints
    """One of its program's, or NONE. A queue runs one task at a time, as a CUDA stream does."""
    duration_us: Floats
    communication: Ints
    """An index into the graph's `communications`, or NONE."""
    part: Ints
    """Which part of that communication's members it runs."""
    tail_us: Floats
    """Spent on its queue after that, as for an update of the weights."""
    release_us: Floats
    """It does not start before this time."""
    newest_first: Flags
    """Whether its queue takes the task that became ready last, and not the next in the table."""
    label: Ints
    """What it stands for, to whoever made the graph."""

    def at(self, chosen: ArrayLike) -> "Tasks":
        return Tasks._make(column[np.asarray(chosen)] for column in self)


_DEFAULTS: dict[str, Any] = {
    "program": np.int32(0),
    "queue": np.int32(0),
    "duration_us": np.float64(0),
    "communication": np.int32(NONE),
    "part": np.int32(0),
    "tail_us": np.float64(0),
    "release_us": np.float64(0),
    "newest_first": np.False_,
    "label": np.int32(NONE),
}


def task_table(count: int, **columns: ArrayLike) -> Tasks:
    """A column that is left out, or given as one value, takes no memory."""
    given = _DEFAULTS | columns
    typed = {name: np.asarray(given[name], _DEFAULTS[name].dtype) for name in given}
    return Tasks(**{name: np.broadcast_to(column, count) for name, column in typed.items()})


def check_task_count(count: int) -> None:
    if count > MAX_TASKS:
        raise InputError(
            f"over all stages this is at least {count:,} tasks, over the limit of {MAX_TASKS:,}",
            "Use fewer micro-batches, layers or stages",
        )


@dataclass(frozen=True, eq=False)
class TaskGraph:
    """A task starts once it is released, its dependencies have ended and its queue is free.

    Programs that name the same communication and part run it together: the first such task of each
    is one collective, the second another, and so on. It starts when the last of them reaches it.
    """

    tasks: Tasks
    communications: Sequence[Communication] = ()
    dependencies: Longs = field(default_factory=lambda: np.empty((2, 0), np.int64))
    """Task dependencies[1, i] waits for the end of task dependencies[0, i]."""

    def __len__(self) -> int:
        return len(self.tasks.program)

    def per_task(self, per_communication: Sequence[Any], otherwise: Any) -> np.ndarray:
        """Each task's value, which is `otherwise` if it has no communication."""
        values: np.ndarray = np.array([*per_communication, otherwise])[self.tasks.communication]
        return values

    @cached_property
    def first_part(self) -> Longs:
        """Numbers the parts of all communications: those of c start at first_part[c]."""
        return np.cumsum([0, *(each.members.parts for each in self.communications)])

    @property
    def queue_number(self) -> Longs:
        """Per task: its queue among those of all programs, or NONE."""
        queue = self.tasks.queue
        first = self.tasks.program.astype(np.int64) * (queue.max() + 1)
        return np.where(queue == NONE, NONE, first + queue)

    @cached_property
    def edges(self) -> Longs:
        """The dependencies, and the order of the queues that take their tasks in turn."""
        in_turn = np.flatnonzero((self.tasks.queue != NONE) & ~self.tasks.newest_first)
        return np.hstack([self.dependencies, self.chained(in_turn)])

    def chained(self, tasks: Longs) -> Longs:
        """The edges that make each queue run these tasks in this order."""
        queue = self.queue_number[tasks]
        # Narrow keys make this a radix sort.
        order = np.argsort(queue.astype(np.min_scalar_type(queue.max(initial=0))), kind="stable")
        tasks, follows = tasks[order], np.diff(queue[order]) == 0
        return np.stack([tasks[:-1][follows], tasks[1:][follows]])

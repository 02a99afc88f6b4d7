"""Joins graphs side by side or end to end, and joins the tasks of one collective into one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from simflow.errors import InputError
from simflow.graph.tasks import NONE, Communication, TaskGraph, Tasks, task_table
from simflow_native.jit import Longs


def union(graphs: Sequence[TaskGraph]) -> TaskGraph:
    """The tasks of each graph in turn, with programs of their own. Only the links join them."""
    tables, dependencies, first_task, first_program = [], [], 0, 0
    communications: list[Communication] = []
    for graph in graphs:
        tasks, sent = graph.tasks, graph.tasks.communication
        shifted = np.where(sent == NONE, NONE, sent + len(communications))
        tables.append(tasks._replace(program=tasks.program + first_program, communication=shifted))
        dependencies.append(graph.dependencies + first_task)
        communications += graph.communications
        first_task += len(graph)
        first_program += int(tasks.program.max()) + 1
    return TaskGraph(_concatenated(tables), communications, np.hstack(dependencies))


def repeated(graph: TaskGraph, count: int) -> TaskGraph:
    """The graph `count` times. After each comes one more task, which waits for all of its tasks
    and for which the next waits."""
    size, shift = len(graph), np.arange(count)[:, None] * (len(graph) + 1)
    last, first = (np.flatnonzero(np.bincount(ends, minlength=size) == 0) for ends in graph.edges)
    pairs = (
        (graph.dependencies[0] + shift, graph.dependencies[1] + shift),
        (last + shift, size + shift),
        (size + shift[:-1], first + shift[1:]),
    )
    once = _concatenated([graph.tasks, task_table(1, queue=NONE)])
    return TaskGraph(
        once.at(np.tile(np.arange(size + 1), count)),
        graph.communications,
        np.hstack([np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in pairs]),
    )


def stretched(graph: TaskGraph, calls: int) -> TaskGraph:
    """Each task does the work of `calls` of its kind, and loads the links at the same rates."""
    tasks = graph.tasks
    return TaskGraph(
        tasks._replace(
            duration_us=tasks.duration_us * calls,
            tail_us=tasks.tail_us * calls,
            release_us=tasks.release_us * calls,
        ),
        [replace(each, calls=each.calls * calls) for each in graph.communications],
        graph.dependencies,
    )


def with_collectives_joined(graph: TaskGraph) -> tuple[TaskGraph, Longs]:
    """The graph as a backend takes it, and for each task the one that does its work there.

    A collective that several programs run gets a task of its own, after all the others. That waits
    for all that the programs' tasks wait for, and they for it.
    """
    tasks, worker = graph.tasks, np.arange(len(graph))
    joining, collective = _shared_collectives(graph)
    if not len(joining):
        return graph, worker
    if tasks.newest_first[joining].any():
        cause = "a collective of several programs is on a queue that takes its newest task first"
        raise InputError(cause, "Keep the queue in order, or the programs may wait for ever")
    count = int(collective.max()) + 1
    worker[joining] = len(graph) + collective
    one, release_us = np.empty(count, np.int64), np.zeros(count)
    one[collective] = joining
    np.maximum.at(release_us, collective, tasks.release_us[joining])
    added = task_table(
        count,
        queue=NONE,
        communication=tasks.communication[one],
        part=tasks.part[one],
        release_us=release_us,
    )
    table = _concatenated([tasks, added])
    table.communication[joining] = NONE
    before, after = graph.edges[:, worker[graph.edges[1]] >= len(graph)]
    dependencies = np.hstack(
        [graph.dependencies, [before, worker[after]], [worker[joining], joining]]
    )
    return TaskGraph(table, graph.communications, dependencies), worker


def _shared_collectives(graph: TaskGraph) -> tuple[Longs, Longs]:
    """The tasks whose collective another program runs too, and a number for each's collective."""
    tasks = graph.tasks
    sending = np.flatnonzero(tasks.communication != NONE)
    part = graph.first_part[tasks.communication[sending]] + tasks.part[sending]
    program, owner = tasks.program[sending], np.zeros(graph.first_part[-1], np.int32)
    owner[part] = program
    if (is_other := owner[part] != program).any():
        chosen = np.flatnonzero(np.isin(part, part[is_other]))
        chosen = chosen[np.lexsort((program[chosen], part[chosen]))]
        sending, part, program = sending[chosen], part[chosen], program[chosen]
        first = np.flatnonzero(np.diff(part, prepend=NONE) | np.diff(program, prepend=NONE))
        calls = np.diff(first, append=len(part))
        for index in np.flatnonzero((np.diff(part[first]) == 0) & (np.diff(calls) != 0))[:1]:
            name = graph.communications[tasks.communication[sending[first[index]]]].collective
            raise InputError(
                f"programs {program[first[index]]} and {program[first[index + 1]]} run the same "
                f"{name} {calls[index]} and {calls[index + 1]} times, so one would wait for ever"
            )
        turn = np.arange(len(part)) - first.repeat(calls)
        return sending, np.unique(part * calls.max() + turn, return_inverse=True)[1]
    return sending[:0], sending[:0]


def _concatenated(tables: Iterable[Tasks]) -> Tasks:
    return Tasks._make(map(np.concatenate, zip(*tables, strict=True)))

import math
import random

import numpy as np
import pytest

from simflow_native.renumbering import link_classes
from simflow_native.task_loop import NONE, Transfers, Work, run_tasks


def slowdown(own, others):
    return 1 + sum(0.1 + (own + 2 * other) % 5 / 4 for other in others)


def plain_run(lead, transfer, tail, release, stack, before, alone, links):
    """Goes from event to event, working out every task's pace afresh."""
    count, now = len(lead), 0.0
    start, time, left, ready, ended = {}, {}, {}, [], set()
    while len(ended) < count:
        for task in reversed(ready.copy()):
            if stack[task] == NONE or all(stack[other] != stack[task] for other in left):
                ready.remove(task)
                start[task] = now
                left[task] = [
                    lead[task],
                    alone[transfer[task]] * (transfer[task] != NONE),
                    tail[task],
                ]
        waiting = [task for task in range(count) if task not in start and task not in ready]
        if issued := [task for task in waiting if before[task] <= ended and release[task] <= now]:
            ready += issued
            continue
        sending = [task for task in left if len(left[task]) == 2 and transfer[task] != NONE]
        pace = dict.fromkeys(left, 1.0)
        for task in sending:
            others = (transfer[other] for other in sending if other != task)
            pace[task] = slowdown(
                transfer[task], [t for t in others if links[t] & links[transfer[task]]]
            )
        first = min(left, key=lambda task: left[task][0] * pace[task], default=None)
        due = math.inf if first is None else now + left[first][0] * pace[first]
        released = min([math.inf, *(each for each in release if each > now)])
        elapsed, now = min(due, released) - now, min(due, released)
        for task in left:
            left[task][0] -= elapsed / pace[task]
        if released < due:
            continue
        left[first].pop(0)
        if len(left[first]) == 1:
            time[first] = now - start[first]
        elif not left[first]:
            del left[first]
            ended.add(first)
    return [start[task] for task in range(count)], [time[task] for task in range(count)]


@pytest.mark.parametrize("seed", range(60))
def test_it_agrees_with_a_plain_loop(seed):
    rng, count = random.Random(seed), 30
    footprints = [set(rng.sample(range(6), rng.randint(1, 3))) for _ in range(4)]
    footprint, alone = rng.choices(range(4), k=6), [rng.uniform(1, 9) for _ in range(6)]
    lead = [rng.uniform(0.1, 3) for _ in range(count)]
    tail = [rng.choice([0.0, rng.random()]) for _ in range(count)]
    release = [rng.choice([0.0, 0.0, rng.uniform(0, 60)]) for _ in range(count)]
    transfer = rng.choices(range(NONE, 6), k=count)
    before = [set(rng.sample(range(task), min(task, rng.randint(0, 2)))) for task in range(count)]
    after = [[task for task in range(count) if each in before[task]] for each in range(count)]
    # Which of two tasks that become ready together is the newer is not defined.
    stack = [NONE] * count
    for later in filter(None, after):
        if len(before[later[0]]) == 1:
            stack[later[0]] = rng.choice([0, 0, 1])
    found = run_tasks(
        Work(
            np.array(lead),
            np.array(transfer, np.int32),
            np.array(tail),
            np.array(release),
            np.array(stack, np.int32),
            np.cumsum([0, *map(len, after)]),
            np.array([task for later in after for task in later], np.int32),
        ),
        Transfers(
            np.array(alone),
            np.array(footprint),
            np.cumsum([0, *map(len, footprints)]),
            np.array([link for links in footprints for link in links], np.int32),
        ),
        slowdown,
        lambda done: None,
    )
    links = [footprints[each] for each in footprint]
    expected = plain_run(lead, transfer, tail, release, stack, before, alone, links)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_sets_share_a_class_exactly_if_they_share_a_link(seed):
    rng = random.Random(seed)
    sets = [rng.sample(range(40), rng.randint(0, 12)) for _ in range(7)]
    links = np.array([link for each in sets for link in each], np.int32)
    first, classes = link_classes(np.cumsum([0, *map(len, sets)]), links)
    found = [each.tolist() for each in np.split(classes, first[1:-1])]
    owners = {frozenset(i for i, each in enumerate(sets) if link in each) for link in links}
    assert len(set(classes)) == len(owners)
    for index, own in enumerate(found):
        assert len(own) == len(set(own)) == sum(index in each for each in owners)
        for other, theirs in enumerate(found):
            assert bool({*own} & {*theirs}) == bool({*sets[index]} & {*sets[other]})

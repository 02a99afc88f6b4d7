import random

import numpy as np
import pytest

from simflow_native.op_loop import NONE, Ops, Transfers, run_ops


def slowdown(own, others):
    return 1 + sum(0.1 + (own + 2 * other) % 5 / 4 for other in others)


def plain_run(lead, transfer, tail, stack, before, alone, links):
    """Steps from event to event, working out every op's pace afresh."""
    count, now = len(lead), 0.0
    start, time, left, ready, ended = {}, {}, {}, [], set()
    while len(ended) < count:
        for op in reversed(ready.copy()):
            if stack[op] == NONE or all(stack[other] != stack[op] for other in left):
                ready.remove(op)
                start[op] = now
                left[op] = [lead[op], alone[transfer[op]] * (transfer[op] != NONE), tail[op]]
        waiting = [op for op in range(count) if op not in start and op not in ready]
        if issued := [op for op in waiting if before[op] <= ended]:
            ready += issued
            continue
        sending = [op for op in left if len(left[op]) == 2 and transfer[op] != NONE]
        pace = dict.fromkeys(left, 1.0)
        for op in sending:
            others = (transfer[other] for other in sending if other != op)
            pace[op] = slowdown(transfer[op], [t for t in others if links[t] & links[transfer[op]]])
        first = min(left, key=lambda op: left[op][0] * pace[op])
        step = left[first][0] * pace[first]
        now += step
        for op in left:
            left[op][0] -= step / pace[op]
        left[first].pop(0)
        if len(left[first]) == 1:
            time[first] = now - start[first]
        elif not left[first]:
            del left[first]
            ended.add(first)
    return [start[op] for op in range(count)], [time[op] for op in range(count)]


@pytest.mark.parametrize("seed", range(60))
def test_it_agrees_with_a_plain_loop(seed):
    rng, count = random.Random(seed), 30
    footprints = [set(rng.sample(range(6), rng.randint(1, 3))) for _ in range(4)]
    footprint, alone = rng.choices(range(4), k=6), [rng.uniform(1, 9) for _ in range(6)]
    lead = [rng.uniform(0.1, 3) for _ in range(count)]
    tail = [rng.choice([0.0, rng.random()]) for _ in range(count)]
    transfer = rng.choices(range(NONE, 6), k=count)
    before = [set(rng.sample(range(op), min(op, rng.randint(0, 2)))) for op in range(count)]
    after = [[op for op in range(count) if each in before[op]] for each in range(count)]
    # Which of two ops that become ready together is the newer is not defined.
    stack = [NONE] * count
    for later in filter(None, after):
        if len(before[later[0]]) == 1:
            stack[later[0]] = rng.choice([0, 0, 1])
    found = run_ops(
        Ops(
            np.array(lead),
            np.array(transfer, np.int32),
            np.array(tail),
            np.array(stack, np.int32),
            np.cumsum([0, *map(len, after)]),
            np.array([op for later in after for op in later], np.int32),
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
    expected = plain_run(lead, transfer, tail, stack, before, alone, links)
    np.testing.assert_allclose(found, expected, rtol=1e-9)

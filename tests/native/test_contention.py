"""The task loop's own answers, against those of a plain solver that sees every stream."""

import random

import numpy as np
import pytest

from simflow_native import contention, task_loop
from simflow_native.contention import Senders
from simflow_native.maxmin import Streams
from simflow_native.task_loop import NONE, Transfers, Work, run_tasks

LINKS, TRANSFERS, TASKS = 12, 8, 40


def plain_rates(capacity, streams):
    """Each stream is its loads by link, its weight and its cap."""
    rates = {}
    while rising := [index for index in range(len(streams)) if index not in rates]:
        stops = [(streams[index][2] / streams[index][1], [index]) for index in rising]
        for link, room in enumerate(capacity):
            if users := [index for index in rising if link in streams[index][0]]:
                used = sum(streams[index][0].get(link, 0) * rates[index] for index in rates)
                demand = sum(streams[index][0][link] * streams[index][1] for index in users)
                stops.append(((room - used) / demand, users))
        level, stopped = min(stops)
        rates |= {index: level * streams[index][1] for index in stopped}
    return [rates[index] for index in range(len(streams))]


def plain_time(capacity, own, others):
    """For each of `own` to send 1, while the others never end."""
    left, now = [(stream, 1.0) for stream in own], 0.0
    while left:
        rates = plain_rates(capacity, [*(stream for stream, _ in left), *others])
        step = min(rest / rate for (_, rest), rate in zip(left, rates, strict=False))
        left = [(each, rest - rate * step) for (each, rest), rate in zip(left, rates, strict=False)]
        left, now = [each for each in left if each[1] > 1e-12], now + step
    return now


def timelines(seed, monkeypatch):
    """With the caller's answers and with the loop's own, and how often the caller was asked."""
    rng, asked = random.Random(seed), []
    capacity = [rng.uniform(1, 3) for _ in range(LINKS)]

    def stream():
        loads = {link: rng.choice([0.5, 1.0]) for link in rng.sample(range(LINKS), 2)}
        return loads, rng.choice([1.0, 4.0]), rng.uniform(0.5, 1.5)

    sent = [[stream() for _ in range(rng.randint(1, 4))] for _ in range(TRANSFERS)]
    alone = np.array([max(1 / cap for _, _, cap in own) for own in sent])
    footprints = [{link for loads, _, _ in own for link in loads} for own in sent]
    flat = [each for own in sent for each in own]
    streams = Streams(
        np.arange(len(flat) + 1) * 2,
        np.array([link for loads, _, _ in flat for link in loads], np.int32),
        np.array([load for loads, _, _ in flat for load in loads.values()]),
        *np.array([each[1:] for each in flat]).T.copy(),
    )
    senders = Senders(np.array(capacity), streams, np.cumsum([0, *map(len, sent)]), 1 / alone)

    def slowdown(own, others):
        asked.append(own)
        rivals = [each for other in others for each in sent[other]]
        return max(plain_time(capacity, sent[own], rivals) / alone[own], 1)

    work = Work(
        np.array([rng.uniform(0, 40) for _ in range(TASKS)]),
        np.array(rng.choices(range(TRANSFERS), k=TASKS), np.int32),
        *np.zeros((2, TASKS)),
        np.full(TASKS, NONE, np.int32),
        np.zeros(TASKS + 1, np.int64),
        np.empty(0, np.int32),
    )
    transfers = Transfers(
        alone,
        np.arange(TRANSFERS),
        np.cumsum([0, *map(len, footprints)]),
        np.array([link for links in footprints for link in links], np.int32),
    )
    monkeypatch.setattr(task_loop, "_FREE_QUESTIONS", 1)
    monkeypatch.setattr(task_loop, "_QUESTIONS_PER_TRANSFER", 0)
    expected, questions = run_tasks(work, transfers, slowdown, lambda _: None), len(asked)
    found = run_tasks(work, transfers, slowdown, lambda _: None, lambda: senders)
    return expected, found, questions, len(asked) - questions


@pytest.mark.parametrize("seed", range(20))
def test_the_loop_answers_as_the_caller_would(seed, monkeypatch):
    expected, found, questions, left_to_caller = timelines(seed, monkeypatch)
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert left_to_caller < questions


def test_a_large_knot_is_left_to_the_caller():
    """Streams of distinct weights on one link, which end one by one."""
    count = 600
    pace = np.linspace(1, 2, count)
    streams = Streams(np.arange(count + 1), np.zeros(count, np.int32), np.ones(count), pace, pace)
    senders = Senders(np.ones(1), streams, np.array([0, count - 1, count]), np.ones(2))
    work = Work(
        np.zeros(2),
        np.arange(2, dtype=np.int32),
        *np.zeros((2, 2)),
        np.full(2, NONE, np.int32),
        np.zeros(3, np.int64),
        np.empty(0, np.int32),
    )
    transfers = Transfers(np.ones(2), np.zeros(2, np.int64), np.arange(2), np.zeros(1, np.int32))
    loop = task_loop._new_loop(work, transfers)
    among = contention.new_contention(senders)
    assert task_loop._answer(loop, among, np.zeros(3, np.int32)) == 0
    assert among.tally[0]["visits"] > contention._MOST_VISITS

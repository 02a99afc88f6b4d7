import math
import random

import numpy as np
import pytest

from simflow_native import events, maxmin
from tests.reference import last_byte_times


def streams_of(streams):
    """`streams` are (list of (link, load), weight, cap)."""
    entries = [entry for loads, _, _ in streams for entry in loads]
    return maxmin.Streams(
        np.cumsum([0] + [len(loads) for loads, _, _ in streams]),
        np.array([link for link, _ in entries], np.int32),
        np.array([load for _, load in entries], float),
        np.array([weight for _, weight, _ in streams], float),
        np.array([cap for _, _, cap in streams], float),
    )


def simulate(capacity, streams, sizes, starts=None, stream=None, latency=None, successors=None):
    successors = successors or [[] for _ in sizes]
    messages = events.Messages(
        np.array(stream or range(len(sizes)), np.int32),
        np.array(sizes, float),
        np.array(latency or [0] * len(sizes), float),
        np.cumsum([0, *map(len, successors)]),
        np.array([after for row in successors for after in row], np.int32),
    )
    start = None if starts is None else np.array(starts, float)
    return events.simulate(np.array(capacity, float), streams_of(streams), messages, start)


def flow(*links, weight=1, cap=math.inf):
    return [(link, 1) for link in links], weight, cap


def test_three_flows_on_two_links():
    # Links of 10 and 30. Rates are 5, 5 and 25 until the first ends at 2; then 10 and 30, with 10
    # and 30 left.
    outcome = simulate([10, 30], [flow(0, 1), flow(0), flow(1)], [10, 20, 80])
    assert outcome.arrival == pytest.approx([2, 3, 3])
    assert outcome.tightest_link.tolist() == [0, 0, 1]


def test_weights_divide_a_link():
    # 3:1 of 8 is 6 and 2. The first ends at 2; the second then has 8 left, at 8.
    assert simulate([8], [flow(0, weight=3), flow(0)], [12, 12]).arrival == pytest.approx([2, 3])


def test_a_capped_stream_leaves_the_rest_to_others():
    outcome = simulate([10], [flow(0, cap=2), flow(0)], [10, 16])
    assert outcome.arrival == pytest.approx([5, 2])
    assert outcome.tightest_link.tolist() == [maxmin.OWN_CAP, 0]


def test_a_stream_of_many_connections_competes_like_that_many_flows():
    # Loads 3 and 1 on a link of 8: both move at 2.
    outcome = simulate([8], [([(0, 3)], 1, math.inf), flow(0)], [2, 2])
    assert outcome.arrival == pytest.approx([1, 1])


def test_messages_queue_on_their_stream_and_latency_uses_no_link():
    outcome = simulate([10], [flow(0)], [10, 20], stream=[0, 0], latency=[5, 5])
    assert outcome.arrival == pytest.approx([6, 8])


def test_a_message_waits_for_all_before_it():
    # A computation of 7 and a transfer of 1 + 2 both precede the last transfer.
    outcome = simulate(
        [10], [flow(0)], [0, 10, 10], None, [0, 0, 0], [7, 2, 0], successors=[[2], [2], []]
    )
    assert outcome.arrival == pytest.approx([7, 3, 8])


def test_an_endless_message_competes_and_never_arrives():
    assert simulate([10], [flow(0), flow(0)], [10, math.inf]).arrival.tolist() == [2, math.inf]


def random_case(seed):
    """The arguments of `simulate`, and then the arrivals that the reference gives."""
    rng = random.Random(seed)
    # Round numbers make ties between levels and between instants; others make none.
    ties = seed % 2

    def number(low, high):
        return rng.randint(low, high) if ties else rng.uniform(low, high)

    links, count = rng.randint(1, 12), rng.randint(1, 30)
    capacity = [number(1, 3) for _ in range(links)]
    streams = [
        (
            [(rng.randrange(links), number(1, 2)) for _ in range(rng.randint(1, 4))],
            number(1, 2),
            number(1, 4) / 8 if rng.random() < 0.2 else math.inf,
        )
        for _ in range(count)
    ]
    sizes, starts = ([number(low, 6) for _ in range(count)] for low in (1, 0))
    starts = [start * (seed % 5) for start in starts]
    summed = [
        ({link: sum(v for k, v in loads if k == link) for link, _ in loads}, weight, cap)
        for loads, weight, cap in streams
    ]
    return capacity, streams, sizes, starts, last_byte_times(capacity, summed, sizes, starts)


@pytest.mark.parametrize("seed", range(300))
def test_incremental_solving_equals_solving_afresh(seed):
    *case, expected = random_case(seed)
    assert simulate(*case).arrival == pytest.approx(expected, rel=1e-9)

import numpy as np
import pytest

from simflow.engine.messages import finish_times, independent_messages
from simflow_native import events
from simflow_native.maxmin import Streams
from simflow_native.renumbering import without_redundant_links


def streams_of(paths, loads):
    ones = np.ones(len(paths))
    first = np.cumsum([0, *map(len, paths)])
    return Streams(
        first, np.concatenate(paths).astype(np.int32), np.array(loads, float), ones, ones * np.inf
    )


def test_only_links_with_the_same_users_loads_and_capacity_are_dropped():
    streams = streams_of([[0, 1, 2, 3, 4], [0, 1, 2, 3]], [1, 1, 1, 1, 1, 1, 1, 1, 2])
    capacity, kept = without_redundant_links(np.array([5.0, 5, 4, 5, 5]), streams)
    assert capacity.tolist() == [5, 4, 5, 5]
    assert kept.link.tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert kept.first_entry.tolist() == [0, 4, 7]


@pytest.mark.parametrize("seed", range(20))
def test_finish_times_do_not_change(seed):
    random = np.random.default_rng(seed)
    paths = [random.integers(60, size=random.integers(1, 40)) for _ in range(4)]
    streams = streams_of(paths, random.integers(1, 3, sum(map(len, paths))))
    capacity, sizes = random.choice([1.0, 2.0], 60), random.uniform(1, 9, 4)
    whole = events.simulate(capacity, streams, independent_messages(sizes, np.zeros(4))).arrival
    assert len(without_redundant_links(capacity, streams)[0]) < 60
    assert finish_times(capacity, streams, sizes) == pytest.approx(whole, rel=1e-12)

import math
import random

import numba
import numpy as np
import pytest

from simflow_native import crowding, events, pairing_heap
from tests.native.test_events import flow, random_case, simulate
from tests.reference import last_byte_times


@pytest.fixture
def made(monkeypatch):
    """Crowds form from the second instant on, and at the first chance. Collects their tables."""
    made, with_crowds = [], crowding.with_crowds

    def spy(solver):
        solver, crowds = with_crowds(solver)
        made.append(crowds)
        return solver, crowds

    monkeypatch.setattr(crowding, "with_crowds", spy)
    monkeypatch.setattr(events, "WORK_PER_CALL", 1)
    monkeypatch.setattr(events, "_CROWDED_CHANGES", 0)
    monkeypatch.setattr(events, "_SMALLEST_CROWD", 1)
    monkeypatch.setattr(events, "_CHANGES_BEFORE_JOINING", 0)
    return made


def had_members(crowds):
    return crowds.tally[0]["first_unused"] > len(crowds.entries) // 2


def incasts(rng, count, ties=False):
    """Hosts with a link up and two in a row down, under leaves with a link each way."""
    hosts, leaves, targets = rng.randint(4, 12), rng.randint(2, 4), rng.randint(1, 3)
    capacity = [4 if ties else rng.uniform(1, 5) for _ in range(3 * hosts + 2 * leaves)]
    background, spread = rng.choice([0, 0.1, 0.4]), rng.choice([0, count / 8, count / 2])
    flows = []
    for _ in range(count):
        source = rng.randrange(hosts)
        target = rng.randrange(hosts if rng.random() < background else targets)
        across = [3 * hosts + source % leaves, 3 * hosts + leaves + target % leaves]
        across *= source % leaves != target % leaves
        flows.append(flow(source, *across, hosts + target, 2 * hosts + target))
    sizes = [rng.randint(1, 9) if ties else rng.uniform(0.1, 9) for _ in flows]
    return capacity, flows, sizes, [rng.uniform(0, spread) for _ in flows]


def test_an_incast_by_hand(made):
    # On a link of 6, three flows move at 2, two at 3 and the last at 6, with 6 more each time.
    outcome = simulate([6, 9, 9, 9], [flow(1, 0), flow(2, 0), flow(3, 0)], [6, 12, 18])
    assert outcome.arrival == pytest.approx([3, 5, 6])
    assert outcome.tightest_link.tolist() == [0, 0, 0]
    assert had_members(made[0])


def test_a_member_leaves_when_the_crowd_outgrows_its_own_link(made):
    # All move at 2 until the first ends at 1. Then the second has 2.5, and the third has 3.5.
    outcome = simulate([6, 2.5], [flow(0), flow(1, 0), flow(0)], [2, 12, 9])
    assert outcome.arrival == pytest.approx([1, 5, 3])


@pytest.mark.parametrize("seed", range(200))
def test_crowds_equal_solving_afresh(made, monkeypatch, seed):
    monkeypatch.setattr(events, "_SMALLEST_CROWD", 1 + seed % 3)
    *case, expected = random_case(seed)
    assert simulate(*case).arrival == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("seed", range(60))
def test_staggered_incasts_with_background_flows_equal_solving_afresh(made, monkeypatch, seed):
    monkeypatch.setattr(events, "_CHANGES_BEFORE_JOINING", seed % 3)
    capacity, flows, sizes, starts = incasts(random.Random(seed), 40, ties=seed % 2)
    expected = last_byte_times(capacity, [(dict(f[0]), *f[1:]) for f in flows], sizes, starts)
    assert simulate(capacity, flows, sizes, starts).arrival == pytest.approx(expected, rel=1e-9)
    assert had_members(made[0])


@pytest.mark.parametrize("seed", range(30))
def test_crowds_keep_queued_messages_and_tightest_links(made, monkeypatch, seed):
    rng = random.Random(seed)
    capacity, flows, sizes, starts = incasts(rng, 90)
    sizes[0] = math.inf
    case = capacity, flows[:30], sizes, starts, [0, *(rng.randrange(1, 30) for _ in sizes[1:])]
    crowded = simulate(*case)
    monkeypatch.setattr(events, "_CROWDED_CHANGES", math.inf)
    plain = simulate(*case)
    assert crowded.arrival == pytest.approx(plain.arrival, rel=1e-9)
    assert crowded.tightest_link.tolist() == plain.tightest_link.tolist()


def test_the_work_of_an_incast_grows_with_its_flows_and_not_with_their_square(monkeypatch):
    count, advance, calls = 600, events.advance, []
    monkeypatch.setattr(events, "WORK_PER_CALL", count)
    monkeypatch.setattr(events, "_CROWDED_CHANGES", count)
    monkeypatch.setattr(events, "advance", lambda *given: calls.append(1) or advance(*given))
    sizes = np.arange(1, count + 1)
    outcome = simulate([1] * 52, [flow(2 + i % 50, 1, 0) for i in range(count)], sizes)
    assert outcome.arrival == pytest.approx(np.cumsum(sizes[::-1]), rel=1e-9)
    assert len(calls) < 20  # It is over 200 without crowds.


def test_pairing_heaps_in_one_array_keep_their_least_keys():
    insert = numba.njit(lambda *given: pairing_heap.insert(*given))
    remove = numba.njit(lambda *given: pairing_heap.remove(*given))
    rng, nodes = random.Random(1), pairing_heap.new_nodes(60)
    roots, keys = [pairing_heap.EMPTY] * 2, [{}, {}]
    for _ in range(2000):
        item = rng.randrange(60)
        heap = item % 2
        if item in keys[heap]:
            item = rng.choice([item, roots[heap]])
            roots[heap] = remove(nodes, roots[heap], item)
            del keys[heap][item]
        else:
            keys[heap][item] = rng.random()
            roots[heap] = insert(nodes, roots[heap], item, keys[heap][item])
        assert roots[heap] == min(keys[heap], key=keys[heap].get, default=pairing_heap.EMPTY)

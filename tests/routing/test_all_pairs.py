"""Summed all-to-alls on irregular fabrics, and the estimate of ECMP against the exact sum."""

import os

import numpy as np
import pytest

import simflow
from simflow.collectives.communicator import Communicator
from simflow.collectives.direct import _list_pairs, _sum_pairs
from simflow.graph.tasks import Members
from simflow.names import Routing
from simflow.notes import NoteKind, kind_of_note
from tests.fabrics import random_fabric, router_of, without

compiled_only = pytest.mark.skipif("NUMBA_DISABLE_JIT" in os.environ, reason="millions of paths")


def assert_sum_equals_pairs(fabric, routing, seed):
    random, router = np.random.default_rng(seed), router_of(fabric, routing, seed, True)
    ranks = random.permutation(fabric.gpus)[: fabric.gpus - 2 * (seed % 2)].astype(np.int32)
    communicator = Communicator(router, Members(ranks.reshape(1 + (seed % 3 == 0), -1)))
    pxn, parts = seed % 4 < 2, int(random.integers(1, 3))
    try:
        listed = _list_pairs(communicator, pxn, parts, rounds=1, all_to_all=True).routes
    except simflow.InputError:
        with pytest.raises(simflow.InputError):
            _sum_pairs(communicator, pxn, parts, rounds=1)
        return
    summed = _sum_pairs(communicator, pxn, parts, rounds=1).routes
    loads = [np.bincount(r.link, r.load, len(router.links.head)) for r in (summed, listed)]
    np.testing.assert_allclose(*loads, rtol=1e-9)
    # The sum adds the longest relay by PXN to the longest path, whichever pairs those are.
    slack = 2 * router.links.latency_us[router.links.is_intra].max() * pxn
    assert -1e-9 < summed.latency.max() - listed.latency.max() < slack + 1e-9


@pytest.mark.parametrize("routing", Routing)
@pytest.mark.parametrize("seed", range(12))
def test_the_sum_equals_the_pairs_on_random_graphs(seed, routing):
    assert_sum_equals_pairs(random_fabric(seed, extra_links=10), routing, seed)


@pytest.mark.parametrize("routing", Routing)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "options", [{"tiers": 3}, {"family": "rail-only"}, {"planes": 2}, {"dual_plane": True}], ids=str
)
def test_the_sum_equals_the_pairs_with_random_cables_cut(options, seed, routing):
    fabric = simflow.build_fabric(24, gpus_per_server=4, switch_ports=8, **options)
    random, first_switch = np.random.default_rng(seed), fabric.gpus + fabric.servers
    cut = without(fabric, lambda a, b: max(a, b) >= first_switch and random.random() < 0.2)
    assert_sum_equals_pairs(cut, routing, seed)


@pytest.fixture
def estimate_all(monkeypatch):
    return lambda: monkeypatch.setattr("simflow.routing.leaf_traffic._MOST_HASHED_PATHS", {0: 0})


def is_estimated(result):
    return any(kind_of_note(note) is NoteKind.APPROXIMATION for note in result.notes)


# With 64 queue pairs, these put as many paths on a link as the smallest that are estimated.
QUEUE_PAIRS = {"IB_QPS_PER_CONNECTION": "64"}


@compiled_only
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({"family": "non-rail"}, {}),
        ({"oversubscription": 4}, {}),
        ({"tiers": 3, "spine_oversubscription": 2}, {}),
        ({"planes": 2, "oversubscription": 2}, {}),
        ({"family": "non-rail"}, {"fail_fraction": 0.03}),
        ({"family": "rail-only", "oversubscription": 4}, {"fail_nic": [3]}),
        ({"oversubscription": 2}, {"job_gpus": 320, "placement": "random"}),
    ],
    ids=str,
)
def test_the_estimate_is_within_one_percent_and_says_so(options, settings, estimate_all):
    fabric = simflow.build_fabric(384, switch_ports=32, **options)
    settings = simflow.Settings(nccl=QUEUE_PAIRS, **settings)
    exact = simflow.bench("alltoall", fabric, ["256M"], settings)
    estimate_all()
    estimate = simflow.bench("alltoall", fabric, ["256M"], settings)
    assert is_estimated(estimate)
    assert not is_estimated(exact)
    assert estimate.rows[0].time_us == pytest.approx(exact.rows[0].time_us, rel=0.01)
    for own, other in zip(estimate.rows[0].tiers, exact.rows[0].tiers, strict=True):
        assert own.bytes == pytest.approx(other.bytes, rel=0.01)


@pytest.mark.parametrize("cable", [-1, -70])
def test_a_slow_link_gets_its_exact_load_in_an_estimate(cable, estimate_all):
    fabric = simflow.build_fabric(64, switch_ports=8, tiers=3, family="non-rail")
    settings = simflow.Settings(degrade_link={"{}-{}".format(*fabric.cables.ends[cable]): 0.1})
    (exact,) = simflow.bench("alltoall", fabric, ["1G"], settings).rows
    estimate_all()
    (estimate,) = simflow.bench("alltoall", fabric, ["1G"], settings).rows
    assert "slowed by" in exact.bottleneck
    assert estimate.bottleneck == exact.bottleneck
    assert estimate.time_us == pytest.approx(exact.time_us, rel=1e-9)


def test_an_estimate_follows_its_seed_and_not_the_threads(estimate_all, monkeypatch):
    estimate_all()
    monkeypatch.setattr("simflow.routing.leaf_traffic._LEAST_SPLIT_PAIRS", 0)
    fabric, rows = simflow.build_fabric(64, switch_ports=16, family="non-rail"), []
    for threads, seed in ((1, 0), (3, 0), (1, 12345)):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", threads)
        rows += simflow.bench("alltoall", fabric, ["1G"], simflow.Settings(seed=seed)).rows
    assert rows[0] == rows[1] != rows[2]


def test_adaptive_routing_is_never_estimated(estimate_all):
    estimate_all()
    fabric, adaptive = (
        simflow.build_fabric(64, switch_ports=16),
        simflow.Settings(routing="adaptive"),
    )
    assert not is_estimated(simflow.bench("alltoall", fabric, ["1G"], adaptive))


def test_a_pcie_link_can_be_the_bottleneck_of_a_faulty_fabric():
    fabric, faulty = simflow.build_fabric(16, pcie="20GB/s"), simflow.Settings(fail_nic=[3])
    assert "PCIe link" in simflow.bench("alltoall", fabric, ["1G"], faulty).rows[0].bottleneck

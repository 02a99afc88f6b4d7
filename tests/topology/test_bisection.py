"""The bisection bandwidth against networkx's maximum flow, and the count of cables."""

import random
from itertools import combinations

import networkx as nx
import pytest

import simflow
from tests.fabrics import random_fabric, without
from tests.topology.test_generate import summary


def max_flow_gbps(fabric, servers):
    """From those servers to all the others."""
    graph = nx.Graph()
    for ends, gbps in zip(fabric.cables.ends.tolist(), fabric.cables.gbps.tolist(), strict=True):
        a, b = (
            end if end >= fabric.gpus else str(end // fabric.gpus_per_server in servers)
            for end in ends
        )
        graph.add_edge(a, b, capacity=gbps + graph.get_edge_data(a, b, {}).get("capacity", 0))
    return nx.maximum_flow_value(graph, "True", "False")


def between_halves_gbps(fabric):
    halves = fabric.servers // 2, (fabric.servers + 1) // 2
    return min(max_flow_gbps(fabric, range(half)) for half in halves)


@pytest.mark.parametrize("seed", range(25))
def test_no_other_halves_of_a_generated_fabric_give_less(seed):
    rng = random.Random(seed)
    servers, size = rng.randint(3, 7), rng.choice([1, 2])
    fabric = simflow.build_fabric(
        servers * size,
        gpus_per_server=size,
        switch_ports=6,
        family=rng.choice(["rail", "non-rail", "rail-only"]),
        tiers=rng.choice([None, 3]),
        oversubscription=rng.choice([1, 1.5, 3]),
        spine_oversubscription=rng.choice([1, 2]),
        planes=rng.choice([1, 2]),
        sites=1 if servers % 2 else rng.choice([1, 2]),
    )
    least = min(max_flow_gbps(fabric, half) for half in combinations(range(servers), servers // 2))
    assert simflow.summarize(fabric).bisection_gbps == least


@pytest.mark.parametrize("seed", range(25))
def test_any_graph(seed):
    fabric = random_fabric(seed, extra_links=6)
    assert simflow.summarize(fabric).bisection_gbps == between_halves_gbps(fabric)


def test_a_large_fabric_with_links_missing():
    rng, whole = random.Random(0), simflow.build_fabric(512, switch_ports=16, nic=133.3)
    fabric = without(whole, lambda a, b: a >= 512 and rng.random() < 0.1)
    found = simflow.summarize(fabric)
    assert found.bisection_gbps == pytest.approx(between_halves_gbps(fabric), rel=1e-9)
    assert found.bisection_fraction < 0.95


@pytest.mark.parametrize(
    ("gpus", "options", "gbps"),
    [
        (8, {}, None),
        (2048, {}, 1024 * 400),
        (2048, {"oversubscription": 4}, 256 * 400),
        (144, {"gpu_type": "GB200"}, 72 * 400),
        (32, {"nics_per_server": 3}, 6 * 400),
        # Each of two sites has 3 links to each of the other two.
        (64, {"sites": 4, "site_links": 3, "site_link_speed": 100}, 2 * 2 * 3 * 100),
    ],
)
def test_by_hand(gpus, options, gbps):
    assert summary(gpus, **options).bisection_gbps == gbps


@pytest.mark.parametrize(
    ("gpus", "options", "copper", "optical"),
    [
        (64, {}, 64, 0),
        (128, {}, 0, 128),
        (16, {"nics_per_server": 3}, 6, 0),
        (2048, {}, 0, 2048 + 2048),
        (2048, {"family": "non-rail", "oversubscription": 2}, 2048, 1024),
        (32, {"sites": 2, "planes": 2}, 64, 4),
    ],
)
def test_cables_and_optics(gpus, options, copper, optical):
    found = summary(gpus, **options)
    assert (found.copper_cables, found.optical_cables) == (copper, optical)
    assert (found.cables, found.optics) == (copper + optical, 2 * optical)

"""Routes by destination, against d-mod-k's known properties and a published small model."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest

import simflow
from simflow.names import Routing
from simflow.routing.router import connect
from tests.fabrics import fat_tree, random_fabric, router_of, without


def link_loads(router, source, destination):
    routes = router.route(connect(source, destination))
    return np.bincount(routes.link, routes.load, len(router.links.head))


TREES = {
    "two tiers": fat_tree(pods=1, leaves=6, spines=4, hosts=4),
    "parallel cables": fat_tree(pods=1, leaves=4, spines=2, hosts=6, cables=3),
    "three tiers": fat_tree(pods=3, leaves=3, spines=2, hosts=2, cores=3),
    "parallel on both": fat_tree(3, leaves=2, spines=2, hosts=4, cables=2, cores=2, core_cables=2),
    "spines share cores": fat_tree(pods=3, leaves=2, spines=4, hosts=4, cores=2, sharing=2),
    "generated": simflow.build_fabric(64, gpus_per_server=1, switch_ports=8, tiers=3),
}


@pytest.mark.parametrize("name", TREES)
def test_no_shift_collides_on_a_regular_tree(name):
    router, gpus = router_of(TREES[name], Routing.STATIC), np.arange(TREES[name].gpus)
    for shift in gpus[1:]:
        assert link_loads(router, gpus, np.roll(gpus, shift)).max() == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_numbering_of_switches_does_not_make_pods_collide(seed):
    fabric = fat_tree(pods=3, leaves=2, spines=4, hosts=4, cores=2)
    gpus, node = np.arange(fabric.gpus), np.arange(len(fabric.node_kind), dtype=np.int32)
    np.random.default_rng(seed).shuffle(node[fabric.gpus :])
    fabric = replace(fabric, cables=replace(fabric.cables, ends=node[fabric.cables.ends]))
    router = router_of(fabric, Routing.STATIC)
    for shift in (8, 16):  # Each pod sends to another.
        assert link_loads(router, gpus, np.roll(gpus, shift)).max() == 1


def test_a_leaf_takes_the_uplink_of_the_destination_modulo_their_count():
    router, destination = router_of(TREES["two tiers"], Routing.STATIC), np.arange(4, 24)
    spine = router.links.head[router.route(connect(1, destination)).link[1::4]]
    assert (spine - spine.min()).tolist() == (destination % 4).tolist()


@pytest.mark.parametrize(
    ("routing", "mean", "slowest"), [(Routing.STATIC, 0.65, 0.20), (Routing.ECMP, 0.50, 0.17)]
)
def test_random_permutations_get_the_known_share_of_the_bisection(routing, mean, slowest):
    """Each flow has an equal share of its busiest link."""
    router = router_of(fat_tree(pods=1, leaves=64, spines=32, hosts=32), routing)
    random, rates = np.random.default_rng(0), []
    for _ in range(3):
        ring = random.permutation(2048)
        routes = router.route(connect(ring, np.roll(ring, 1)))
        flows = np.bincount(routes.link)[routes.link]
        rates.append(1 / np.maximum.reduceat(flows, routes.first_entry[:-1]))
    assert np.mean(rates) == pytest.approx(mean, abs=0.02)
    assert np.min(rates, axis=1).mean() == pytest.approx(slowest, abs=0.04)


@pytest.mark.parametrize("seed", range(10))
def test_on_any_graph_a_switch_has_one_port_for_a_destination_on_a_shortest_path(seed):
    fabric = random_fabric(seed, extra_links=10)
    router, graph = router_of(fabric, Routing.STATIC), simflow.to_networkx(fabric)
    switches = graph.subgraph(node for node, kind in graph.nodes(data="kind") if kind == "switch")
    for destination in range(fabric.gpus):
        sources = [gpu for gpu in range(fabric.gpus) if gpu // 2 != destination // 2]
        routes = router.route(connect(sources, destination))
        used = np.unique(routes.link)
        assert len(set(router.links.tail[used])) == len(used)
        for path in np.split(routes.link, routes.first_entry[1:-1]):
            ends = router.links.head[path[[0, -2]]]
            assert len(path) - 2 == nx.shortest_path_length(switches, *ends)


def test_a_leaf_that_lost_an_uplink_deals_destinations_evenly_over_the_rest():
    fabric = without(fat_tree(pods=1, leaves=7, spines=4, hosts=4), lambda a, b: (a, b) == (28, 36))
    router = router_of(fabric, Routing.STATIC)
    loads = link_loads(router, 0, np.arange(4, 28))
    assert loads[(router.links.tail == 28) & (router.links.head > 28)].tolist() == [8, 8, 8]


@pytest.mark.parametrize("options", [{}, {"planes": 2}], ids=str)
def test_seeds_channels_and_queue_pairs_change_no_path(options):
    fabric = simflow.build_fabric(64, switch_ports=16, family="non-rail", **options)
    router, destination = router_of(fabric, Routing.STATIC), np.arange(8, 64)
    other = router.with_seed(5).with_queue_pairs(4)
    routes = other.route(connect(0, destination, channel=3), channels=2)
    for expected in (router.route, router.route_flows):
        np.testing.assert_equal(tuple(routes), tuple(expected(connect(0, destination))))

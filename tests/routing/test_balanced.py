"""Splits by the capacity that is left, against maximum flows and cases solved by hand."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest

import simflow
from simflow.names import Routing
from simflow.routing.router import connect
from simflow.topology.links import Tier
from tests.fabrics import fat_tree, random_fabric, router_of, wired, with_speed, without


def loads_between_switches(fabric, source, destination, routing=Routing.BALANCED):
    """Per link: its load over its speed in Gbps."""
    router = router_of(fabric, routing)
    routes, links = router.route(connect(source, destination)), router.links
    loads = np.bincount(routes.link, routes.load, len(links.head)) / links.gbps
    return loads * (links.tier == Tier.UPLINK)


@pytest.mark.parametrize(
    "options", [{}, {"tiers": 3}, {"planes": 2}, {"tiers": 3, "oversubscription": 3}], ids=str
)
def test_a_healthy_fabric_is_split_as_under_adaptive_routing(options):
    fabric = simflow.build_fabric(56, switch_ports=16, family="non-rail", **options)
    balanced, adaptive = (
        router_of(fabric, routing).route(connect(3, np.arange(8, 56)))
        for routing in (Routing.BALANCED, Routing.ADAPTIVE)
    )
    for own, expected in zip(balanced, adaptive, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_two_leaves_get_their_maximum_flow_over_uneven_bundles(seed):
    random, graph = np.random.default_rng(seed), nx.DiGraph()
    links = [(0, 2, 400, 1), (1, 3, 400, 1)]
    for spine in range(4, 9):
        for ends in ((2, spine), (spine, 3)):
            speeds = random.choice([40, 100, 400], random.integers(1, 4))
            links += [(*ends, gbps, 1) for gbps in speeds]
            graph.add_edge(*ends, capacity=speeds.sum())
    busiest = loads_between_switches(wired(2, 0, 7, links, 1), 0, 1).max()
    assert 1 / busiest == pytest.approx(nx.maximum_flow_value(graph, 2, 3), rel=1e-6)


# Leaves 8-11, and spines 12-15. Cores 16-17 join spines 12 and 14, and 18-19 the other two.
PODS = fat_tree(pods=2, leaves=2, spines=2, hosts=2, cores=2)


@pytest.mark.parametrize(
    ("fabric", "weight"),
    [
        (with_speed(PODS, (8, 12), 40), 0.1),
        (with_speed(PODS, (12, 16), 40), 0.55),
        (with_speed(PODS, (14, 16), 40), 0.55),
        (with_speed(PODS, (11, 14), 40), 0.1),
        (without(PODS, lambda a, b: (a, b) == (12, 16)), 0.5),
        (without(PODS, lambda a, b: (a, b) == (14, 16)), 0.5),
        (with_speed(with_speed(PODS, (8, 12), 200), (11, 14), 200), 0.5),
        (with_speed(with_speed(PODS, (12, 16), 40), (14, 17), 40), 0.1),
        (with_speed(PODS, (10, 14), 40), 1),  # That leads to another leaf.
    ],
)
def test_a_leaf_weighs_a_spine_by_the_narrowest_hop_beyond_it(fabric, weight):
    router = router_of(fabric, Routing.BALANCED)
    routes = router.route(connect(0, [4, 7]))  # The first leaves weights for the other's twin.
    own = slice(routes.first_entry[1], None)
    to_spine = routes.load[own][router.links.head[routes.link[own]] == 12]
    assert to_spine == pytest.approx([weight / (1 + weight)], rel=1e-6)


def test_a_bare_flow_favours_the_faster_of_two_nics():
    links = [(0, 2, 100, 1), (0, 3, 400, 1), (1, 2, 400, 1), (1, 3, 400, 1)]
    routes = router_of(wired(2, 0, 2, links, 1), Routing.BALANCED).route(connect(0, 1))
    assert routes.load == pytest.approx([0.2, 0.2, 0.8, 0.8])


@pytest.mark.parametrize("seed", range(10))
def test_a_route_is_a_conserved_flow_whatever_was_routed_before(seed):
    fabric = random_fabric(seed, extra_links=15)
    doubled = np.r_[np.arange(len(fabric.cables)), len(fabric.cables) - 1 - np.arange(2)]
    fabric = replace(fabric, cables=fabric.cables.take(doubled))
    router, nodes = router_of(fabric, Routing.BALANCED), len(fabric.node_kind)
    for destination in range(2, fabric.gpus):
        _, link, load, _ = router.route(connect(0, destination))
        gained = np.bincount(router.links.head[link], load, nodes)
        gained -= np.bincount(router.links.tail[link], load, nodes)
        assert gained == pytest.approx(np.eye(nodes)[destination] - np.eye(nodes)[0], abs=1e-6)
        afresh = router_of(fabric, Routing.BALANCED).route(connect(0, destination))
        np.testing.assert_array_equal(load, afresh.load)

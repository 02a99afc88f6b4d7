"""The router's shared tables and remembered next hops, against plain searches."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest

import simflow
from simflow.names import Routing
from simflow.routing.router import connect
from simflow.routing.routes import network_graph
from simflow.topology.connectivity import components
from simflow_native.distances import grouped, offsets
from tests.fabrics import router_of


@pytest.mark.parametrize("seed", range(10))
def test_components_are_named_by_their_lowest_nodes(seed):
    random = np.random.default_rng(seed)
    chain = random.permutation(200)[:80]
    ends = np.c_[random.integers(200, size=(2, 10 * seed)), [chain[1:], chain[:-1]]]
    graph = nx.Graph(ends.T.tolist())
    graph.add_nodes_from(range(200))
    expected = [min(nx.node_connected_component(graph, node)) for node in range(200)]
    assert components(200, *ends.astype(np.int32)).tolist() == expected


@pytest.mark.parametrize("count", [0, 1, 300])
def test_grouping_is_a_stable_sort(count):
    owner = np.random.default_rng(count).integers(40, size=count)
    first, order = grouped(owner, 41)
    assert first.tolist() == offsets(owner, 41).tolist()
    assert order.tolist() == np.argsort(owner, kind="stable").tolist()


def test_the_leaves_of_a_pod_share_their_hop_counts():
    router = router_of(simflow.build_fabric(256, switch_ports=16))
    row = network_graph(router.fabric, router.links, router.nics).row
    assert np.unique(row[row >= 0], return_counts=True)[1].tolist() == [8] * 4


def mix(key, value):
    """SplitMix64's finaliser."""
    key = ((key ^ value) + 0x9E3779B97F4A7C15) % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    return key ^ key >> 31


def plain_path(router, graph, source, destination):
    """The links between the two leaves, hashed among all next hops at each switch."""
    links = router.links
    node, target = links.head[links.nic[[source, destination]]].tolist()
    distance, path = nx.shortest_path_length(graph, target), []
    key = mix(router.seed * 0x9E3779B97F4A7C15 % 2**64, (source << 21) + destination)
    while node != target:
        own = np.flatnonzero(links.tail == node).tolist()
        nearer = [link for link in own if distance.get(links.head[link]) == distance[node] - 1]
        path.append(nearer[(mix(key, node) >> 32) * len(nearer) >> 32])
        node = int(links.head[path[-1]])
    return path


@pytest.mark.parametrize("seed", range(12))
def test_hashed_paths_are_those_of_a_search_at_every_switch(seed):
    random = np.random.default_rng(seed)
    family = ("rail", "non-rail")[seed % 2]
    fabric = simflow.build_fabric(128, switch_ports=16, tiers=3, family=family)
    among_switches = np.flatnonzero(fabric.cables.ends.min(axis=1) >= fabric.gpus)
    kept = np.delete(np.arange(len(fabric.cables)), random.choice(among_switches, seed // 4 * 3))
    kept = np.r_[kept, random.choice(among_switches, seed // 4 * 9)]  # Some are doubled.
    kept = random.permutation(kept) if seed % 4 == 3 else np.sort(kept)
    fabric = replace(fabric, cables=fabric.cables.take(kept))
    router, ends = router_of(fabric, Routing.ECMP, seed), fabric.cables.ends
    graph = nx.Graph(ends[ends.min(axis=1) >= fabric.gpus].tolist())
    pairs = [(a, b) for a, b in random.integers(128, size=(400, 2)).tolist() if a // 8 != b // 8]
    routes = router.route(connect(*np.transpose(pairs)))
    for pair, links in zip(pairs, np.split(routes.link, routes.first_entry[1:-1]), strict=True):
        assert links[1:-1].tolist() == plain_path(router, graph, *pair)

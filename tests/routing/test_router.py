import networkx as nx
import numpy as np
import pytest

import simflow
from simflow.collectives.communicator import Communicator
from simflow.collectives.direct import _list_pairs, _sum_pairs
from simflow.graph.tasks import Members
from simflow.names import Routing
from simflow.routing.router import connect
from simflow.routing.routes import merged_routes
from tests.fabrics import random_fabric, router_of, wired, without


@pytest.mark.parametrize("seed", range(20))
def test_ecmp_takes_one_shortest_path_through_switches(seed):
    fabric = random_fabric(seed, extra_links=10)
    router, graph = router_of(fabric, Routing.ECMP, seed, False), simflow.to_networkx(fabric)
    switches = [node for node, kind in graph.nodes(data="kind") if kind == "switch"]
    routes = router.route(connect(0, np.arange(2, fabric.gpus)))
    for index, destination in enumerate(range(2, fabric.gpus)):
        links = routes.link[routes.first_entry[index] : routes.first_entry[index + 1]]
        paths = nx.all_shortest_paths(graph.subgraph([0, destination, *switches]), 0, destination)
        assert [0, *router.links.head[links]] in list(paths)
        assert routes.latency[index] == pytest.approx(router.links.latency_us[links].sum())


def test_more_than_64_leaves_in_a_line_all_get_their_distances():
    count = 150
    links = [(gpu, count + gpu, 400, 0) for gpu in range(count)]
    links += [(count + index, count + index + 1, 400, 1) for index in range(count - 1)]
    router = router_of(wired(count, 0, count, links, 1), Routing.ECMP, 0, False)
    assert router.route(connect(0, np.arange(1, count))).latency.tolist() == list(range(1, count))


def test_ecmp_spreads_connections_evenly_on_average():
    fabric = simflow.build_fabric(64, switch_ports=16, family="non-rail")
    routes = router_of(fabric, Routing.ECMP, 0, False).route(connect(0, 8, channel=np.arange(8000)))
    uplinks = np.unique(routes.link[1::4], return_counts=True)[1]
    assert uplinks == pytest.approx([1000] * 8, rel=0.1)


FABRICS = {
    "rail": simflow.build_fabric(64, switch_ports=8 * 2),
    "non-rail": simflow.build_fabric(48, switch_ports=16, family="non-rail", oversubscription=2),
    "shared NICs": simflow.build_fabric(48, switch_ports=8, nics_per_server=3),
    "many NICs": simflow.build_fabric(24, switch_ports=16, nics_per_server=12),
    "mesh": simflow.build_fabric(24, gpu_type="GH200", switch_ports=8),
    "NVLink domains": simflow.build_fabric(24, gpu_type="GB200", nvlink_domain=8),
    "a NIC down": without(simflow.build_fabric(24), lambda a, b: (a, b) == (11, 27)),
    "rails only": without(simflow.build_fabric(32, switch_ports=8), lambda a, b: a >= 32),
}


@pytest.mark.parametrize("routing", Routing)
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("name", FABRICS)
def test_summed_all_pairs_equal_the_pairs_routed_one_by_one(name, groups, routing):
    router = router_of(FABRICS[name], routing, 7, True)
    ranks = np.random.default_rng(0).permutation(FABRICS[name].gpus).astype(np.int32)
    communicator = Communicator(router, Members(ranks.reshape(groups, -1)))
    pxn, parts = groups != 2, groups
    summed = _sum_pairs(communicator, pxn, parts, rounds=1).routes
    listed = _list_pairs(communicator, pxn, parts, rounds=1, all_to_all=True).routes
    loads = [np.bincount(r.link, r.load, len(router.links.head)) for r in (summed, listed)]
    assert loads[0] == pytest.approx(loads[1])
    assert summed.latency.max() == pytest.approx(listed.latency.max(), abs=0.11)


@pytest.mark.parametrize("collective", ["allreduce", "alltoall", "sendrecv"])
@pytest.mark.parametrize(
    ("is_cut", "message"),
    [
        (lambda a, b: a == 11, "GPU 11 has no links"),
        (lambda a, b: a >= 8 and b == 18, "GPUs 8-15 cannot reach GPUs 0-7"),
    ],
)
def test_a_cut_fabric_names_who_is_cut_off(collective, is_cut, message):
    fabric = without(simflow.build_fabric(16), is_cut)
    with pytest.raises(simflow.InputError, match=message):
        simflow.bench(collective, fabric, ["1M"])
    with pytest.raises(simflow.InputError, match=message):
        simflow.summarize(fabric)


def test_gpus_reach_the_network_through_their_servers_own_switch():
    links = [(gpu, 4 + gpu // 2, 800, 0) for gpu in range(4)] + [(4, 6, 100, 0), (5, 6, 100, 0)]
    (row,) = simflow.bench("allgather", wired(4, 2, 1, links, 2), ["1G"]).rows
    assert row.busbw_gbs == pytest.approx(12.5, rel=0.05)
    assert "switch link 4-6" in row.bottleneck


@pytest.mark.parametrize("routing", Routing)
def test_all_pairs_in_pieces_equal_the_whole_on_any_number_of_threads(routing, monkeypatch):
    router = router_of(simflow.build_fabric(128, switch_ports=8, tiers=3), routing, 5, True)
    members = np.arange(128, dtype=np.int32).reshape(2, -1)
    sender = np.arange(128, dtype=np.int32)[:, None].repeat(8, axis=1)
    whole = merged_routes(router.route_all_pairs(members, sender, 2), np.arange(2), 2)
    monkeypatch.setattr("simflow.routing.leaf_traffic._LEAST_SPLIT_PAIRS", 0)
    in_pieces = []
    for threads in (1, 3):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", threads)
        in_pieces.append(router.route_all_pairs(members, sender, 2))
    for expected, one, three in zip(whole, *in_pieces, strict=True):
        np.testing.assert_array_equal(one, three)
        np.testing.assert_allclose(one, expected, rtol=1e-12)

"""A dragonfly's wiring, its minimal routes and its detours."""

import random

import numpy as np
import pytest

import simflow
from simflow import InputError, Settings
from simflow.engine.cluster import Cluster
from simflow.routing.router import connect
from simflow.topology.connectivity import groups_of_nodes
from simflow.topology.fabric import NodeKind
from simflow.topology.links import Tier

# 16 ports give 4 NICs a switch and 8 switches a group. GPUs are numbered switch by switch.
SMALL = {"family": "dragonfly", "switch_ports": 16, "gpus_per_server": 1, "nics_per_server": 1}


def small(groups=5, **options):
    return simflow.build_fabric(32 * groups, **SMALL | options)


def routed(fabric, pairs, **settings):
    cluster = Cluster(fabric, Settings(**settings))
    return cluster.links, cluster.wire_router.route(connect(*np.transpose(pairs)))


def busiest(fabric, pairs, routing):
    links, routes = routed(fabric, pairs, routing=routing)
    return np.bincount(routes.link, routes.load, len(links.tier))[links.tier == Tier.UPLINK].max()


@pytest.mark.parametrize("gpus", [3, 4, 9, 32, 33, 70, 160, 1000, 1312])
@pytest.mark.parametrize("ratio", [1, 3])
def test_groups_are_meshed_and_joined_evenly_within_the_ports(gpus, ratio):
    fabric = simflow.build_fabric(gpus, oversubscription=ratio, **SMALL)
    ends, group, each = fabric.cables.ends, groups_of_nodes(fabric), fabric.switches_per_group
    assert np.bincount(ends.ravel())[fabric.node_kind == NodeKind.SWITCH].max() <= 16
    among = ends[group[ends].min(axis=1) >= 0]
    is_local, groups = group[among[:, 0]] == group[among[:, 1]], group.max() + 1
    assert len(np.unique(among[is_local], axis=0)) == groups * each * (each - 1) // 2
    pairs, links = np.unique(group[among[~is_local]], axis=0, return_counts=True)
    assert (len(pairs), len({*links})) == (groups * (groups - 1) // 2, min(groups - 1, 1))


def test_slingshots_sizes():
    found = simflow.summarize(simflow.build_fabric(4096, gpu_type="GH200", family="dragonfly"))
    assert (found.switches, found.groups, found.copper_cables) == (256, 8, 4096)
    assert found.oversubscription == pytest.approx(1, abs=0.01)


def test_a_minimal_route_shares_the_links_between_two_groups():
    fabric = small()
    links, routes = routed(fabric, [(0, 40)], routing="minimal")
    group = groups_of_nodes(fabric)
    tail, head = group[links.tail[routes.link]], group[links.head[routes.link]]
    assert {*tail, *head} == {-1, 0, 1}
    assert routes.load[(tail == 0) & (head == 1)].tolist() == [1 / 8] * 8  # 32 over 4 peers.


def test_neighbours_in_a_group_detour_just_enough():
    """Four NICs send over the one link between two switches. With three quarters round the six
    others, it carries what one NIC does."""
    pairs = [(gpu, gpu + 4) for gpu in range(4)]
    assert busiest(small(), pairs, "minimal") == 4
    assert busiest(small(), pairs, "adaptive") == pytest.approx(1, abs=0.01)


def test_detours_rescue_a_shift_between_groups():
    """Each group sends 32 over the 8 links to the next. If a share x goes direct, the rest takes
    two of the other 24: 32x / 8 = 64 (1 - x) / 24 at best, which is 1.6."""
    pairs = [(gpu, (gpu + 32) % 160) for gpu in range(160)]
    assert busiest(small(), pairs, "minimal") == 4
    assert 1.6 <= busiest(small(), pairs, "adaptive") < 1.9


def test_light_traffic_takes_no_detour():
    pairs = [(0, 4), (33, 100)]
    one, other = (routed(small(), pairs, routing=name)[1] for name in ("minimal", "adaptive"))
    assert all(map(np.array_equal, one, other))


@pytest.mark.parametrize("seed", range(24))
def test_routes_conserve_their_load_whatever_fails(seed):
    draw = random.Random(seed)
    fabric = small(draw.choice([1, 2, 3, 9]), oversubscription=draw.choice([1, 4]))
    pairs = [draw.sample(range(fabric.gpus), 2) for _ in range(300)]
    failed = draw.choice([0, 0.05, 0.3])
    routing = draw.choice(["minimal", "adaptive"])
    links, routes = routed(fabric, pairs, routing=routing, fail_fraction=failed, seed=seed)
    for index, (source, destination) in enumerate(pairs):
        own, nodes = slice(*routes.first_entry[index : index + 2]), len(fabric.node_kind)
        net = np.bincount(links.head[routes.link[own]], routes.load[own], nodes)
        net -= np.bincount(links.tail[routes.link[own]], routes.load[own], nodes)
        net[[source, destination]] += [1, -1]
        assert abs(net).max() < 1e-9


@pytest.mark.parametrize("failed", [0, 0.1])
def test_an_all_to_all_is_the_sum_of_its_pairs(failed):
    cluster = Cluster(small(3), Settings(routing="minimal", fail_fraction=failed))
    gpus, size = np.arange(96, dtype=np.int32), len(cluster.links.gbps)
    summed = cluster.router.route_all_pairs(gpus[None], gpus[:, None], 1)
    each = cluster.router.route(connect(*np.nonzero(~np.eye(96, dtype=bool))))
    loads = [np.bincount(own.link, own.load, size) for own in (summed, each)]
    assert loads[0] == pytest.approx(loads[1])


def test_a_small_all_to_all_needs_detours_and_gets_them_unasked():
    def busbw(**settings):
        own = Settings(job_gpus=8, **settings)
        return simflow.bench("alltoall", small(), ["1G"], own).rows[0]

    # 16 pairs share one link, where a NIC has 7.
    assert busbw().busbw_gbs / busbw(routing="minimal").busbw_gbs == pytest.approx(16 / 7, rel=0.1)
    assert [each.tier for each in busbw().tiers] == ["NIC", "local"]


def test_a_file_keeps_its_groups(cli):
    options = "--gpus 256 --gpu-type GH200 --family dragonfly --pod-gpus 64"
    assert cli(f"topo {options} -o fly --json").json["groups"] == 4
    read = cli("topo --topo fly --json").json
    assert (read["groups"], read["warnings"], read["findings"]) == (4, [], [])
    rows = [cli(f"bench alltoall --size 1G {own} --json").json for own in (options, "--topo fly")]
    assert rows[0]["rows"] == rows[1]["rows"]
    assert "Slingshot routes as" in cli("bench alltoall --topo fly --size 1G --routing ecmp").err


def test_packets_take_minimal_routes_and_refuse_detours():
    def time_us(**settings):
        return simflow.bench("allgather", small(2), ["4M"], Settings(**settings)).rows[0].time_us

    fair_us = time_us(routing="minimal", engine="steps")
    assert time_us(routing="minimal", engine="packets") == pytest.approx(fair_us, rel=0.1)
    with pytest.raises(InputError, match="virtual channels"):
        time_us(engine="packets")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tiers": 3}, "--tiers cannot apply"),
        ({"planes": 2}, "--planes cannot apply"),
        ({"sites": 2}, "--sites cannot apply"),
        ({"pod_gpus": 24}, "do not divide"),
        ({"pod_gpus": 80}, "Raise --switch-ports to 32"),
        ({"switch_ports": 2}, "Raise --switch-ports to 16"),
    ],
)
def test_what_a_dragonfly_cannot_be(options, words):
    with pytest.raises(InputError, match=words):
        small(**options)

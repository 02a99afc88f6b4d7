import networkx as nx
import pytest

import simflow
from simflow.hardware.gpus import catalogue

VARIED_OPTIONS = [
    {"nics_per_server": 3, "nic": "25GB/s"},
    {"nics_per_server": 12, "switch_ports": 16},
    {"gpu_type": "GB200", "nvlink_domain": 16},
    {"gpu_type": "910B", "nic_kind": "efa"},
    {"intra": "pcie", "gpus_per_server": 4, "nics_per_server": 1},
    {"family": "non-rail", "switch_ports": 16, "oversubscription": 3, "nvlink": 1000.1},
]


def summary(gpus, **options):
    return simflow.summarize(simflow.build_fabric(gpus, **options))


def test_2048_gpus_get_simais_counts():
    found = summary(2048)
    assert (found.servers, found.switches_per_tier, found.links) == (256, [32, 64], 6144)
    assert (found.tiers, found.oversubscription) == (2, 1)


@pytest.mark.parametrize(("gpus", "tiers"), [(4, 1), (128, 1), (136, 2), (8192, 2)])
def test_tiers_follow_size(gpus, tiers):
    assert summary(gpus).tiers == tiers


@pytest.mark.parametrize("options", [{"gpu_type": name} for name in catalogue()] + VARIED_OPTIONS)
def test_no_switch_has_more_links_than_ports(options):
    graph = simflow.to_networkx(simflow.build_fabric(64, **{"switch_ports": 32} | options))
    assert nx.is_connected(graph)
    for node, kind in graph.nodes(data="kind"):
        ports = {data.get("nic", ~key) for *_, key, data in graph.edges(node, data=True, keys=True)}
        assert kind != "switch" or len(ports) <= options.get("switch_ports", 32)


@pytest.mark.parametrize(("family", "gpus"), [("rail", range(3, 64, 8)), ("non-rail", range(8))])
def test_which_gpus_share_a_leaf(family, gpus):
    graph = simflow.to_networkx(simflow.build_fabric(128, switch_ports=16, family=family))
    (leaf,) = (node for node in graph[3] if graph.nodes[node]["kind"] == "switch")
    assert [node for node in graph[leaf] if node < 128] == list(gpus)


def test_oversubscription_thins_the_uplinks():
    assert summary(2048, oversubscription=4).switches_per_tier == [32, 16]
    assert summary(2048, oversubscription=4).oversubscription == 4
    assert "is 3.05, the nearest to 3" in summary(2048, oversubscription=3).warnings[0]
    assert "no effect" in summary(64, oversubscription=2).warnings[0]


def test_switches_grow_where_two_tiers_are_asked_for():
    assert "these have 256 ports" in summary(9216, tiers=2).warnings[0]


def test_shared_nics_keep_their_count_and_speed():
    found = summary(16, nics_per_server=3)
    assert (found.nics, found.nic_gbps) == (6, [400])


@pytest.mark.parametrize("options", VARIED_OPTIONS)
@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_the_written_file_gives_the_result_of_its_options(options, collective, tmp_path):
    fabric = simflow.build_fabric(48, **options)
    simflow.write_topology(fabric, tmp_path / "fabric")
    read = simflow.read_topology(tmp_path / "fabric")
    sizes = ["64K", "1G"]
    assert (
        simflow.bench(collective, read, sizes).rows == simflow.bench(collective, fabric, sizes).rows
    )


@pytest.mark.parametrize(
    ("gpus", "options", "message"),
    [
        (12, {}, "12 GPUs do not fill servers of 8. Use 8 or 16"),
        (0, {}, "gpus is '0'"),
        (16, {"gpu_type": "H1000"}, "Did you mean H100"),
        (16, {"nic": "fast"}, "not a link speed"),
        (16, {"nvlink_domain": 12}, "not whole servers of 8"),
        (16, {"nvlink_domain": 16, "intra": "mesh"}, "cannot span servers"),
        (16, {"nics": 4}, "unknown key 'nics'"),
        (16384, {"switch_ports": 128, "tiers": 2}, "Raise --switch-ports to 256"),
        (1 << 20, {"intra": "mesh", "gpus_per_server": 1024}, "over the limit"),
    ],
)
def test_bad_options(gpus, options, message):
    with pytest.raises(simflow.InputError, match=message):
        simflow.build_fabric(gpus, **options)

"""Three tiers, planes, rails on their own, and sites."""

import random
import tracemalloc

import numpy as np
import pytest

import simflow
from simflow import Settings
from simflow.topology.links import Tier, links_of
from tests.fabrics import of_wiring
from tests.topology.test_generate import summary

KINDS = {
    "pods": {"switch_ports": 16, "pod_gpus": 16, "spine_oversubscription": 2},
    "non-rail pods": {"switch_ports": 8, "family": "non-rail"},
    "planes": {"planes": 3, "switch_ports": 16, "nics_per_server": 4},
    "rail-only": {"family": "rail-only", "switch_ports": 4},
    "sites": {"sites": 3, "site_km": 12.3, "site_link_speed": "100GB/s", "switch_ports": 16},
    "all": {"sites": 2, "planes": 2, "family": "rail-only", "tiers": 3, "switch_ports": 8},
}
ROUTINGS = pytest.mark.parametrize("routing", ["ecmp", "adaptive"])
GIB = 1 << 30


def switch_cables(fabric):
    return [(a, b) for a, b in fabric.cables.ends.tolist() if a >= fabric.gpus]


def test_the_fat_tree_of_four_port_switches():
    # GPUs 0-15, their NVSwitches 16-31, leaves 32-39, spines 40-47 and cores 48-51.
    cables = switch_cables(simflow.build_fabric(16, gpus_per_server=1, switch_ports=4))
    to_spines = [(32 + leaf, 40 + leaf // 2 * 2 + j) for leaf in range(8) for j in (0, 1)]
    to_cores = [(40 + spine, 48 + spine % 2 * 2 + k) for spine in range(8) for k in (0, 1)]
    assert cables == to_spines + to_cores


@pytest.mark.parametrize(
    ("gpus", "options", "switches", "pods", "networks"),
    [
        (16384, {}, [256, 256, 128], 4, 1),
        (8200, {"family": "non-rail"}, [129, 192, 128], 3, 1),
        (2048, {"tiers": 3}, [32, 128, 64], 2, 1),
        (2048, {"pod_gpus": 512}, [32, 256, 64], 4, 1),
        (2048, {"pod_gpus": 2048}, [32, 64], 0, 1),
        (64, {"tiers": 2}, [8, 8], 0, 1),
        (2048, {"planes": 4}, [128, 256], 0, 4),
        (1024, {"family": "rail-only"}, [8], 0, 8),
        (2048, {"family": "rail-only"}, [32, 16], 0, 8),
        (128, {"sites": 2}, [2], 0, 1),
        # A site's 128 leaves would leave its spines no port for the long links.
        (16384, {"sites": 2}, [256, 256, 256], 4, 1),
    ],
)
def test_switch_counts(gpus, options, switches, pods, networks):
    found = summary(gpus, **options)
    assert (found.switches_per_tier, found.pods, found.networks) == (switches, pods, networks)
    assert of_wiring(found)["warnings"] == []


def test_each_tier_has_its_own_oversubscription():
    found = summary(16384, oversubscription=2, spine_oversubscription=4)
    assert (found.oversubscription_per_tier, found.bisection_fraction) == ([2, 4], 1 / 8)
    assert "spine has 64 leaves and 9 up" in summary(16384, spine_oversubscription=7).warnings[0]
    assert "no third tier" in summary(2048, spine_oversubscription=2).warnings[0]


def test_switches_grow_past_three_tiers_unless_their_size_is_given(monkeypatch):
    monkeypatch.setattr("simflow.topology.options.USUAL_SWITCH_PORTS", 8)
    assert summary(128).warnings == []
    assert "these have 16 ports" in summary(136).warnings[0]
    with pytest.raises(simflow.InputError, match="Raise --switch-ports to 16"):
        simflow.build_fabric(136, switch_ports=8)


def random_options(seed):
    """Of a fabric that three tiers can join."""
    rng = random.Random(seed)
    per_server, sites = rng.choice([1, 2, 4]), rng.choice([1, 1, 2, 3])
    return {
        "gpus": per_server * sites * rng.randint(2, 24),
        "gpus_per_server": per_server,
        "nics_per_server": rng.randint(1, 4),
        "switch_ports": rng.choice([12, 13, 16]),
        "family": rng.choice(["rail", "non-rail", "rail-only"]),
        "tiers": rng.choice([None, 3]),
        "sites": sites,
        **rng.choice([{}, {}, {"planes": 3}, {"dual_plane": True}]),
    }


@pytest.mark.parametrize("seed", range(60))
def test_any_design_keeps_to_its_ports_and_blocks_only_between_sites(seed):
    options = random_options(seed)
    fabric = simflow.build_fabric(**options, pcie="1000GB/s")
    links, found = links_of(fabric), simflow.summarize(fabric)
    ports = np.bincount(links.head[np.isin(links.tier, (Tier.NIC, Tier.UPLINK))])
    assert ports[fabric.gpus :].max() <= options["switch_ports"]
    assert (found.sites, of_wiring(found)["warnings"]) == (options["sites"], [])
    assert found.tiers == options["tiers"] or options["tiers"] is None
    assert found.oversubscription <= 1
    assert found.bisection_fraction == 1 or found.sites > 1


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_the_written_file_reads_back_alike(options, tmp_path):
    fabric = simflow.build_fabric(48, **options)
    simflow.write_topology(fabric, tmp_path / "fabric")
    read = simflow.read_topology(tmp_path / "fabric")
    assert of_wiring(simflow.summarize(read)) == of_wiring(simflow.summarize(fabric))
    for collective in ("allreduce", "alltoall"):
        rows = [simflow.bench(collective, one, ["1G"]).rows for one in (read, fabric)]
        assert rows[0] == rows[1]


def row(collective, gpus, options, **settings):
    fabric = simflow.build_fabric(gpus, **options)
    return simflow.bench(collective, fabric, [8 * GIB], Settings(**settings)).rows[0]


@ROUTINGS
@pytest.mark.parametrize("options", [{"planes": 2}, {"planes": 8}, {"family": "rail-only"}])
def test_planes_and_separate_rails_fill_the_nics(options, routing):
    # A ring has a server's 8 x 50 GB/s. In an all-to-all, 32 of a GPU's 40 shares cross its NIC.
    assert 340 < row("allreduce", 40, options, routing=routing, algo="ring").busbw_gbs < 400
    at_wire_us = 8 * GIB * 32 / 40 / 50e3
    assert 1 < row("alltoall", 40, options, routing=routing).time_us / at_wire_us < 1.15


def test_bare_flows_cannot_change_rails(cli, tmp_path):
    (tmp_path / "flows.csv").write_text("src,dst,bytes,start_us\n0,9,1000,0\n")
    outcome = cli("flows flows.csv --gpus 16 --family rail-only")
    assert outcome.code == 2
    assert "GPU 9 can reach GPU 0 only through another GPU" in outcome.err


def test_cores_limit_an_all_to_all():
    # A pod's 32 GPUs send half of their buffers over 32 / 4 uplinks of 50 GB/s.
    options = {"pod_gpus": 32, "spine_oversubscription": 4}
    at_wire_us = 32 * 4 * GIB / (8 * 50e3)
    assert 1 < row("alltoall", 64, options, routing="adaptive").time_us / at_wire_us < 1.15


@ROUTINGS
def test_a_site_link_limits_collectives(routing):
    options = {"sites": 2, "site_links": 1, "site_link_speed": "25GB/s"}
    assert 22 < row("allreduce", 32, options, routing=routing, algo="ring").busbw_gbs < 25
    at_wire_us = 16 * 4 * GIB / 25e3
    assert 1 < row("alltoall", 32, options, routing=routing).time_us / at_wire_us < 1.15


@ROUTINGS
def test_a_ring_sends_one_buffer_a_round_trip(routing):
    found = row("allreduce", 32, {"sites": 2, "site_km": 1000}, routing=routing, algo="ring")
    round_trip_s = 2 * 1000 * 5e-6
    window_gbs = found.channels * (4 << 20) / round_trip_s / 1e9
    assert found.busbw_gbs == pytest.approx(window_gbs, rel=0.05)


@ROUTINGS
def test_a_step_waits_for_its_gradients_to_cross_a_site_link(routing):
    def step_s(**options):
        fabric, settings = simflow.build_fabric(16, **options), Settings(routing=routing)
        job = {"model": "llama2-7b", "tp": 8, "seq": 1024, "global_batch": 2}
        return simflow.train(fabric, settings=settings, **job).step_time_s

    # 6.7e9 gradients of 2 to 4 bytes, and perhaps as many weights, cross at 1 GB/s.
    assert 13.4 < step_s(sites=2, site_links=1, site_link_speed="1GB/s") < 30
    assert step_s(family="rail-only", planes=2) == pytest.approx(step_s(), rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tiers": 4}, "tiers is '4'"),
        ({"pod_gpus": 12}, "not whole servers of 8"),
        ({"pod_gpus": 16, "tiers": 2}, "pods need three tiers"),
        ({"gpus": 16384, "pod_gpus": 8192}, "in pods of 8,192. Raise .* or drop --pod-gpus"),
        ({"planes": 2, "dual_tor": True}, "both set a NIC's ports"),
        ({"planes": 2, "template": "DCN+"}, "--planes cannot apply"),
        ({"site_km": 5}, "Add --sites"),
        ({"sites": 3}, "cannot share 8 servers"),
        ({"sites": 2, "site_km": 5, "site_latency_us": 9}, "both set the latency"),
        ({"sites": 2, "site_links": 3, "planes": 2}, "multiple of 2"),
        ({"sites": 2, "gpu_type": "GB200"}, "not whole NVLink domains of 72"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(simflow.InputError, match=message):
        simflow.build_fabric(**{"gpus": 64} | options)


@pytest.mark.parametrize("options", [{"planes": 8}, {"sites": 64, "site_links": 1 << 20}])
def test_too_many_links_are_refused_before_they_are_made(options):
    tracemalloc.start()
    try:
        with pytest.raises(simflow.InputError, match="links, over the limit"):
            simflow.build_fabric(524288, **options)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()

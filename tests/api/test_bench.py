import pytest

import simflow
from simflow.names import Collective
from tests.fabrics import wired, with_speed, without

STEPS = simflow.Settings(engine="steps")
RING = simflow.Settings(algo="ring")
FABRICS = {
    "one server": (8, {}),
    "rail": (32, {}),
    "odd servers": (24, {"switch_ports": 8}),
    "a GPU a server": (12, {"gpus_per_server": 1}),
    "shared NICs": (16, {"gpu_type": "A100", "nics_per_server": 2}),
    "mesh": (16, {"gpu_type": "GH200"}),
    "oversubscribed": (32, {"switch_ports": 16, "family": "non-rail", "oversubscription": 4}),
}


def fabric_named(name):
    gpus, options = FABRICS[name]
    return simflow.build_fabric(gpus, **options)


def times(collective, fabric, sizes, settings=None):
    return [row.time_us for row in simflow.bench(collective, fabric, sizes, settings).rows]


@pytest.mark.parametrize("name", FABRICS)
@pytest.mark.parametrize("collective", Collective)
@pytest.mark.parametrize(("size", "tolerance"), [("4K", 0.05), ("4G", 0.02)])
def test_streams_agree_with_steps(name, collective, size, tolerance):
    fabric = fabric_named(name)
    if collective is Collective.ALLTOALL:
        tolerance = 0.07  # Its stream has equal rounds, where the last may really be short.
    expected = times(collective, fabric, [size], STEPS)
    assert times(collective, fabric, [size]) == pytest.approx(expected, rel=tolerance)


def least_bytes_through_a_cut(collective, inside, ranks, size):
    """What must enter or leave a set of `inside` ranks, under any algorithm."""
    if collective is Collective.ALLTOALL:
        return size * inside * (ranks - inside) / ranks
    return size * (ranks - inside) / ranks if collective.splits_buffer else size


@pytest.mark.parametrize("name", FABRICS)
@pytest.mark.parametrize("collective", Collective)
@pytest.mark.parametrize("settings", [None, STEPS])
def test_no_result_beats_its_links(name, collective, settings):
    fabric = fabric_named(name)
    summary = simflow.summarize(fabric)
    nic_gbps = summary.nics * summary.nic_gbps[0] / summary.servers
    cuts = [(1, fabric.gpu_type.nvlink + summary.nic_gbps[0] * (summary.servers > 1))]
    cuts += [(fabric.gpus_per_server, nic_gbps)] * (summary.servers > 1)
    for row in simflow.bench(collective, fabric, ["1K", "1M", "32M", "1G"], settings).rows:
        for inside, gbps in cuts:
            needed = least_bytes_through_a_cut(collective, inside, fabric.gpus, row.bytes)
            assert row.time_us > needed / (gbps * 125)


@pytest.mark.parametrize("name", FABRICS)
@pytest.mark.parametrize("collective", Collective)
def test_bytes_are_conserved(name, collective):
    fabric, size = fabric_named(name), 3 << 24
    result = simflow.bench(collective, fabric, [size], RING, record_traffic=True)
    matrix, ranks = result.traffic_matrix(), fabric.gpus
    senders = ranks - 1 if collective in (Collective.BROADCAST, Collective.REDUCE) else ranks
    for side in ("src", "dst"):
        if senders == ranks or (side == "dst") == (collective is Collective.BROADCAST):
            expected = [size * collective.bus_factor(ranks)] * senders
            assert matrix.groupby(side)["bytes"].sum().tolist() == pytest.approx(expected)
    server = matrix[["src", "dst"]] // fabric.gpus_per_server
    crossing = matrix["bytes"][server["src"] != server["dst"]].sum()
    assert result.rows[0].network_bytes == pytest.approx(crossing)
    assert result.flows()["bytes"].sum() == pytest.approx(matrix["bytes"].sum())


@pytest.mark.parametrize("nics", [1, 2, 4])
def test_a_large_ring_runs_at_the_sum_of_its_nics(nics):
    fabric = simflow.build_fabric(32, nics_per_server=nics)
    (row,) = simflow.bench("allgather", fabric, ["16G"]).rows
    assert 0.95 < row.busbw_gbs / (50 * nics) < 1
    assert row.bottleneck.startswith("NIC link")


def test_one_slow_nic_sets_the_pace_and_is_named():
    (row,) = simflow.bench(
        "allgather", with_speed(fabric_named("rail"), (11, 36), 100), ["16G"]
    ).rows
    assert row.busbw_gbs == pytest.approx(8 * 12.5, rel=0.05)
    assert "NIC link 11-36" in row.bottleneck


def test_rings_avoid_a_missing_nic():
    result = simflow.bench(
        "allgather", without(fabric_named("rail"), lambda *e: e == (11, 36)), ["16G"]
    )
    assert 6 * 50 < result.rows[0].busbw_gbs < 7 * 50
    assert "no NIC on GPU 11" in result.warnings[0]


def test_gpus_wired_in_a_circle_use_it_both_ways_and_relay():
    circle = wired(6, 0, 0, [(gpu, (gpu + 1) % 6, 80, 0) for gpu in range(6)], 6)
    assert simflow.bench("allreduce", circle, ["4G"]).rows[0].busbw_gbs == pytest.approx(
        20, rel=0.03
    )
    # Each link carries 1 + 2 + 3 / 2 shares, and a GPU sends 5.
    result = simflow.bench("alltoall", circle, ["6G"])
    assert result.rows[0].busbw_gbs == pytest.approx(10 * 5 / 4.5, rel=0.07)
    assert "relay" in result.warnings[0]


def test_sizes_are_rounded_as_nccl_tests_rounds_them():
    result = simflow.bench("allgather", simflow.build_fabric(80), [8, "32M"])
    assert [row.bytes for row in result.rows] == [0, 33553920]
    assert "1 row with nothing to send" in result.warnings[-1]


def test_steps_refuse_what_they_cannot_hold():
    with pytest.raises(simflow.InputError, match=r"over the limit.*--engine streams"):
        simflow.bench("allreduce", simflow.build_fabric(2048), ["16G"], STEPS.replace(algo="ring"))


def test_uneven_nvswitches_share_by_speed():
    links = [(gpu, 4 + side, gbps, 0) for gpu in range(4) for side, gbps in enumerate((800, 160))]
    (row,) = simflow.bench("allgather", wired(4, 2, 0, links, 4), ["16G"]).rows
    assert row.busbw_gbs == pytest.approx(120, rel=0.1)


def test_a_gpu_without_nvlink_is_named():
    fabric = without(simflow.build_fabric(16), lambda *ends: ends == (3, 16))
    assert "no NVLink from GPU 3" in simflow.bench("allreduce", fabric, ["1G"]).warnings[0]


@pytest.mark.parametrize("limit", ["MAX_PAIRS", "_MOST_SWEEP_STEPS"])
def test_an_all_to_all_past_the_limit_is_refused_at_once(limit, monkeypatch):
    monkeypatch.setattr("simflow.routing.router._FEW_PAIRS", 100)
    monkeypatch.setattr(f"simflow.routing.router.{limit}", 100)
    with pytest.raises(simflow.InputError, match="pairs, over the limit"):
        simflow.bench("alltoall", simflow.build_fabric(256), ["16G"])


@pytest.mark.parametrize(("gpu_type", "is_noted"), [("GB200", True), ("H100", False)])
def test_ports_that_no_ring_can_use_are_noted(gpu_type, is_noted):
    result = simflow.bench("allreduce", simflow.build_fabric(144, gpu_type=gpu_type, planes=4), [8])
    assert any("288 ports on its planes" in note for note in result.warnings) == is_noted

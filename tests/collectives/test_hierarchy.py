"""Each algorithm's traffic, against loads worked out by hand."""

import numpy as np
import pytest

import simflow
from simflow.collectives.tree import tree_parents
from simflow.names import Algorithm

SIZE = 3 << 28


def bench(collective, gpus, algo, size=SIZE, nccl=None, engine="streams", **options):
    settings = simflow.Settings(algo=algo, nccl=nccl or {}, engine=engine)
    fabric = simflow.build_fabric(gpus, **options)
    return simflow.bench(collective, fabric, [size], settings, record_traffic=True)


def busiest_link_share(row, tier, gbs):
    """Bytes on a tier's busiest link, for each byte of the buffer."""
    (load,) = (each for each in row.tiers if each.tier == tier)
    return load.peak_utilization * row.time_us * gbs * 1e3 / row.bytes


def parents(count, mirrored):
    return tree_parents(np.arange(count), np.full(count, count), mirrored)


def test_the_first_tree_of_eight():
    assert parents(8, False)[0].tolist() == [-1, 2, 4, 2, 0, 6, 4, 6]


@pytest.mark.parametrize("count", range(2, 40))
def test_both_trees_span_the_servers_and_share_at_most_one_interior(count):
    interiors = []
    for mirrored in (False, True):
        parent, height = parents(count, mirrored)
        children = parent >= 0
        assert children.sum() == count - 1
        assert (height[parent[children]] > height[children]).all()
        assert np.bincount(parent[children]).max() <= 2
        interiors.append(set(parent[children]))
    assert len(interiors[0] & interiors[1]) <= count % 2


@pytest.mark.parametrize("algo", ["tree", "nvls-tree"])
@pytest.mark.parametrize(("servers", "per_server"), [(2, 1), (3, 1.5), (4, 2), (7, 2)])
def test_a_trees_busiest_server_sends_up_to_twice_the_buffer(algo, servers, per_server):
    (row,) = bench("allreduce", 8 * servers, algo).rows
    assert busiest_link_share(row, "NIC", 50) == pytest.approx(per_server / 8)
    assert row.network_bytes == pytest.approx(2 * (servers - 1) * SIZE)


@pytest.mark.parametrize(
    ("collective", "algo", "gpus", "share"),
    [
        ("allreduce", "nvls", 8, 1 + 1 / 8),
        ("allreduce", "nvls", 4, 1 + 1 / 4),
        ("allgather", "nvls", 8, 1),
        ("reducescatter", "nvls", 8, 1),
        ("allreduce", "nvls-tree", 16, 1 + 1 / 8),
        ("allreduce", "tree", 8, 2),
        ("allreduce", "tree", 16, 2 * 7 / 8),
        ("allreduce", "collnet-direct", 16, 2 * 7 / 8),
        ("allreduce", "ring", 16, 2 * 15 / 16 * 7 / 8),
    ],
)
def test_nvlink_load(collective, algo, gpus, share):
    (row,) = bench(collective, gpus, algo).rows
    assert row.algorithm == algo
    assert busiest_link_share(row, "NVLink", 360) == pytest.approx(share)


def test_rings_relay_through_the_entry_gpu_when_they_may_not_cross_nics():
    (row,) = bench("allreduce", 24, "ring", nccl={"NCCL_CROSS_NIC": "0"}, switch_ports=8).rows
    assert busiest_link_share(row, "NVLink", 360) == pytest.approx(2 * 23 / 24)
    assert [tier.tier for tier in row.tiers] == ["NVLink", "NIC"]


@pytest.mark.parametrize("algo", ["collnet-chain", "collnet-direct", "nvls"])
@pytest.mark.parametrize("ports", [128, 16])
def test_with_sharp_a_server_sends_the_buffer_once(algo, ports):
    (row,) = bench(
        "allreduce", 128, algo, nccl={"NCCL_COLLNET_ENABLE": "1"}, switch_ports=ports
    ).rows
    assert busiest_link_share(row, "NIC", 50) == pytest.approx(1 / 8)
    assert row.network_bytes == pytest.approx(16 * SIZE)


def test_a_sharp_allgather_sends_only_each_servers_own_shards():
    (row,) = bench("allgather", 32, "nvls", nccl={"NCCL_COLLNET_ENABLE": "1"}).rows
    assert row.network_bytes == pytest.approx(SIZE)
    assert busiest_link_share(row, "NIC", 50) == pytest.approx(1 / 8)


def test_pat_sends_half_its_shards_to_the_nearest_rank():
    matrix = bench("allgather", 12, "pat", gpus_per_server=1).traffic_matrix()
    first = matrix[matrix["src"] == 0]
    assert dict(zip(first["dst"], first["bytes"] * 12 / SIZE, strict=True)) == pytest.approx(
        {1: 6, 2: 3, 4: 1, 8: 1}
    )


@pytest.mark.parametrize("algo", Algorithm)
@pytest.mark.parametrize(("size", "tolerance"), [(4096, 0.05), (4 << 30, 0.02)])
def test_every_algorithm_agrees_with_its_steps_and_respects_the_bound(algo, size, tolerance):
    collective, server = ("allgather", 1) if algo is Algorithm.PAT else ("allreduce", 8)
    streams, steps = (
        bench(
            collective,
            5 * server,
            algo,
            size,
            {"NCCL_COLLNET_ENABLE": "1"},
            engine,
            gpus_per_server=server,
        ).rows[0]
        for engine in ("streams", "steps")
    )
    assert streams.algorithm == algo
    assert streams.time_us == pytest.approx(steps.time_us, rel=tolerance)
    assert 0 < streams.bound_us < min(streams.time_us, steps.time_us)

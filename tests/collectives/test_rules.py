"""What NCCL, its plugins and nccl-tests do for each release, data type and kind of hardware."""

import random
from pathlib import Path

import pytest

import simflow
from simflow.collectives.plugins import Plugin
from simflow.names import Collective


def bench(collective, gpus, size, fabric=None, **settings):
    built = simflow.build_fabric(gpus, **fabric or {})
    return simflow.bench(collective, built, [size], simflow.Settings(**settings))


def row(*arguments, **options):
    return bench(*arguments, **options).rows[0]


@pytest.mark.parametrize(
    ("release", "gpus", "channels"),
    [
        (None, 128, 4),
        ("2.29.7", 32, 4),
        ("2.29.7", 64, 2),
        ("2.29.7", 128, 1),
        ("2.28.9", 32, 2),
        ("2.28.9", 64, 1),
        ("2.19.3", 128, 2),
    ],
)
def test_channels_of_a_sendrecv_follow_the_release(release, gpus, channels):
    assert row("sendrecv", gpus, "1G", nccl_version=release).channels == channels


def test_given_channels_for_a_peer_are_not_halved():
    given = {"NCCL_NCHANNELS_PER_NET_PEER": "8"}
    assert row("alltoall", 128, "8G").channels == 1
    assert row("alltoall", 128, "8G", nccl=given).channels == 8


def test_grace_blackwell_sends_larger_chunks_from_2_29_on():
    one = {"fabric": {"gpu_type": "GB200"}, "nccl": {"NCCL_NCHANNELS_PER_NET_PEER": "1"}}
    new, old = (row("sendrecv", 144, "1G", nccl_version=v, **one) for v in ("2.29", "2.28"))
    assert new.busbw_gbs > 1.4 * old.busbw_gbs


def test_nvls_gathers_for_at_most_32_ranks():
    rack = {"gpu_type": "GB200"}
    assert row("allgather", 32, "1M", rack, algo="nvls").algorithm == "nvls"
    assert row("allgather", 72, "1M", rack).algorithm == "ring"
    assert row("allreduce", 72, "1G", rack).algorithm == "nvls"


@pytest.mark.parametrize(
    ("datatype", "op", "algorithm"),
    [
        ("float", "sum", "nvls"),
        ("bf16", "max", "nvls"),
        ("int64", "min", "nvls"),
        ("float", "max", "ring"),
        ("half", "avg", "ring"),
        ("int32", "prod", "ring"),
        ("int8", "sum", "ring"),
    ],
)
def test_what_an_nvswitch_can_reduce(datatype, op, algorithm):
    assert row("allreduce", 8, "1G", datatype=datatype, op=op).algorithm == algorithm


def test_fp8_sums_avoid_long_rings_and_pat_does_no_average():
    assert row("allreduce", 32, "8G", datatype="int8").algorithm == "ring"
    assert row("allreduce", 32, "8G", datatype="f8e4m3").algorithm == "tree"
    one = {"gpus_per_server": 1}
    assert row("reducescatter", 64, "64K", one).algorithm == "pat"
    assert row("reducescatter", 64, "64K", one, op="avg").algorithm == "ring"


def test_nvls_obeys_ctas_but_not_nchannels_and_a_minimum_wins():
    def channels(algo, **given):
        return row("allreduce", 8, "1G", algo=algo, nccl=given).channels

    assert channels("nvls", MAX_NCHANNELS="8") == 16
    assert (channels("nvls", MAX_CTAS="8"), channels("nvls", MIN_CTAS="24")) == (8, 24)
    assert channels("ring", MAX_NCHANNELS="8", MIN_NCHANNELS="12") == 12


def test_the_tuner_of_2_26_takes_nvls_tree_sooner():
    assert row("allreduce", 32, "2M").algorithm == "tree"
    assert row("allreduce", 32, "2M", nccl_version="2.26.2").algorithm == "nvls-tree"


def test_cross_nic_1_changes_rails_at_every_server():
    def uplink_bytes(value):
        given = {"algo": "ring", "nccl": {"CROSS_NIC": value}}
        tiers = row("allreduce", 32, "1G", {"switch_ports": 16, "tiers": 2}, **given).tiers
        return sum(tier.bytes for tier in tiers if tier.tier == "tier 1-2")

    assert uplink_bytes("0") == uplink_bytes("2") == 0 < uplink_bytes("1")


@pytest.mark.parametrize(
    ("ranks", "size", "choice"),
    [
        (128, 8, "tree ll128"),
        (128, 511 << 20, "tree ll128"),
        (100, 512 << 20, "ring ll128"),
        (128, 4 << 30, "nvls-tree simple"),
        (128, 1 << 40, "ring simple"),
        (16, 1 << 20, ""),
    ],
)
def test_the_tuner_of_aws(ranks, size, choice):
    found = Plugin("p5").choice(Collective.ALLREDUCE, ranks // 8 * 8, ranks // 8, size)
    assert " ".join(found or ()) == choice


def test_efa_gets_the_plugins_choice_and_buffers_unless_settings_say_otherwise():
    p5 = {"nic_kind": "efa", "nics_per_server": 32, "nic": 100}
    result = bench("allreduce", 128, "1K", p5)
    assert result.rows[0].protocol == "ll128"
    assert "AWS's p5," in " ".join(result.warnings)
    assert row("allreduce", 128, "1K", p5, proto="ll").protocol == "ll"
    one = {"NCHANNELS_PER_NET_PEER": "1"}
    small = one | {"P2P_NET_CHUNKSIZE": "131072"}
    assert row("sendrecv", 16, "1G", p5, nccl=one).time_us < (
        row("sendrecv", 16, "1G", p5, nccl=small).time_us
    )


def test_a_split_run_prints_the_mean_over_its_groups():
    split = {"nccl": {"TESTS_SPLIT_MASK": "0x7"}, "slow_nic": ["1=0.25"]}
    first, mean, least, most = (
        row("allreduce", 32, "4G", average=number, **split).time_us for number in "0123"
    )
    assert first == least == pytest.approx(most / 4, rel=0.02)
    assert mean == pytest.approx((7 * least + most) / 8)
    assert row("allreduce", 32, "4G", **split).time_us == mean


@pytest.mark.parametrize("engine", ["streams", "steps"])
def test_broadcasts_in_a_row_wait_once_for_their_chain(engine, tmp_path):
    first, mean, _, last = (
        row("broadcast", 128, "1K", average=number, engine=engine).time_us for number in "0123"
    )
    workload = simflow.collective_workload("broadcast", sizes=["1K"], dp=128)
    once = simflow.run(workload, simflow.build_fabric(128)).ops[0].time_us
    assert last == pytest.approx(first + (once - first) / 20, rel=0.01)
    assert mean == pytest.approx((first + last) / 2)
    assert once > 10 * mean


def test_an_empty_all_to_all_takes_its_latency():
    empty, least = (row("alltoall", 16, size) for size in (8, 256))
    assert (empty.bytes, empty.busbw_gbs) == (0, 0)
    assert empty.time_us == pytest.approx(least.time_us, rel=0.01)


def test_a_ring_on_two_h100_servers_meets_nvidias_figure_and_misses_a_nic():
    whole = row("allreduce", 16, "8G", algo="ring").busbw_gbs
    assert 368 <= whole <= 384
    assert row("allreduce", 16, "8G", algo="ring", fail_nic=[3]).busbw_gbs < 0.92 * whole


def test_a_gpus_pcie_link_limits_its_nics(tmp_path):
    server = {"gpus_per_server": 1, "nics_per_server": 4}
    result = bench("allreduce", 2, "4G", server)
    assert 45 < result.rows[0].busbw_gbs < 50
    assert "the PCIe link of GPU 0" in result.rows[0].bottleneck
    assert "--pcie" in " ".join(result.warnings)
    assert row("allreduce", 2, "4G", server | {"pcie": "192GB/s"}).busbw_gbs > 100
    simflow.write_topology(simflow.build_fabric(2, **server), tmp_path / "fabric")
    again = simflow.bench("allreduce", simflow.read_topology(tmp_path / "fabric"), ["4G"])
    assert again.rows == result.rows


def test_bare_flows_share_the_pcie_link_too(cli):
    Path("flows.csv").write_text("src,dst,bytes,start_us\n" + "0,1,50000000,0\n" * 16)
    flows = cli("flows flows.csv --gpus 2 --gpus-per-server 1 --nics-per-server 4 --json").json
    assert max(flow["finish_us"] for flow in flows["flows"]) == pytest.approx(16_001, abs=0.1)


def test_a_bridge_speeds_up_its_pair_and_lets_rings_run_both_ways():
    def busbw(gpus, **fabric):
        return row("allreduce", gpus, "4G", {"gpu_type": "H100-PCIe"} | fabric).busbw_gbs

    assert busbw(2) == pytest.approx(48, rel=0.03)
    assert busbw(2, bridge=2) == pytest.approx(240, rel=0.1)
    assert busbw(8, bridge=2) == pytest.approx(2 * 48, rel=0.05)
    assert busbw(2, gpu_type="H100-NVL") == pytest.approx(busbw(2, bridge=2))


@pytest.mark.parametrize("gpus", [8, 16])
def test_rccl_fills_the_xgmi_mesh(gpus):
    found = row("allreduce", gpus, "8G", {"gpu_type": "MI300X"})
    assert 300 < found.busbw_gbs < 400
    assert "xGMI link" in found.bottleneck


@pytest.mark.parametrize("seed", range(12))
def test_less_hardware_is_faster_only_by_a_choice_that_a_note_names(seed):
    draw = random.Random(seed)
    options = {"gpu_type": draw.choice(["A100", "H100", "B200"]), "nic": draw.choice([100, 200])}
    options |= {"nic": 400} if seed % 2 and options["gpu_type"] != "A100" else {}
    fabric = simflow.build_fabric(8 * draw.randint(2, 4), **options)
    wider = simflow.build_fabric(fabric.gpus, nvlink=1.5 * fabric.gpu_type.nvlink, **options)
    failed = simflow.Settings(fail_nic=[draw.randrange(fabric.gpus)])
    for collective in Collective:
        size = [1 << draw.randrange(10, 31)]
        more, usual = (simflow.bench(collective, each, size) for each in (wider, fabric))
        less = simflow.bench(collective, fabric, size, failed)
        for better, worse, changed in ((more, usual, more), (usual, less, less)):
            is_faster = worse.rows[0].time_us < 0.995 * better.rows[0].time_us
            assert not is_faster or "NCCL chooses otherwise" in " ".join(changed.warnings)


def test_a_long_ring_names_its_wait_for_late_servers():
    assert "latest server" in row("allgather", 1024, "1G").bottleneck
    assert "latest server" not in row("allgather", 1024, "16G").bottleneck

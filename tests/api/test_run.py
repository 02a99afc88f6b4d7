from dataclasses import replace

import pytest

import simflow
from simflow.names import Collective, Group
from simflow.workload.simai.layers import GroupCollective, RowPhase, Workload, WorkloadRow
from tests.conftest import ROOT
from tests.fabrics import with_speed

ENGINES = [simflow.Settings(engine=name) for name in ("streams", "steps")]


def phase(collective, group, size, compute_ns=0):
    return RowPhase(compute_ns, GroupCollective(Collective(collective), Group(group), size))


def one_op(collective, fabric=None, size="64M", **layout):
    result = simflow.run(simflow.collective_workload(collective, sizes=[size], **layout), fabric)
    return result.ops[0], " ".join(result.warnings)


def test_tp8_takes_as_long_on_64_gpus_as_on_32_and_says_why():
    (small, _), (large, notes) = (one_op("allreduce", tp=8, dp=dp, group="tp") for dp in (4, 8))
    assert small.time_us == large.time_us
    assert (large.group_size, large.servers_spanned, large.network_bytes) == (8, 1, 0)
    assert "8 ranks inside one server" in notes
    assert "the network carried nothing" in notes
    assert "simflow bench allreduce --gpus 64" in notes


def test_an_allreduce_over_all_gpus_depends_on_their_count():
    (small, _), (large, notes) = (one_op("allreduce", dp=dp) for dp in (32, 64))
    assert large.time_us > 1.01 * small.time_us
    assert large.servers_spanned == 8
    assert "carried nothing" not in notes


def test_a_group_of_one_takes_no_time_and_says_why():
    op, notes = one_op("allreduce", dp=16, group="tp")
    assert (op.time_us, op.algbw_gbs, op.busbw_gbs) == (0, 0, 0)
    assert "TP = 1" in notes
    assert "weight-gradient column" in notes


@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_the_case_that_leaves_simai_with_an_empty_file(collective):
    workload = simflow.read_workload(ROOT / "workloads" / f"tp8_dp256_{collective}_1k.txt")
    result = simflow.run(workload, simflow.build_fabric(2048, nvlink="1440Gbps"))
    (op,) = result.ops
    assert (op.group, op.groups, op.group_size, op.servers_spanned) == ("dp", 8, 256, 256)
    assert op.time_us > 2  # Four links of 0.5 us lie between the farthest GPUs.
    assert result.total_us == pytest.approx(556.003 + op.time_us)


def test_groups_contend_for_shared_nics():
    times = [
        one_op("allreduce", simflow.build_fabric(32, nics_per_server=nics), "4G", tp=8, dp=4)[
            0
        ].time_us
        for nics in (4, 1)
    ]
    assert times[1] / times[0] == pytest.approx(4, rel=0.02)


def test_the_slowest_group_sets_the_time():
    op, _ = one_op("allreduce", with_speed(simflow.build_fabric(16), (11, 18), 100), tp=8, dp=2)
    assert 1 < op.time_us / ((64 << 20) / 12_500) < 1.1
    assert "NIC link 11-18" in op.bottleneck


@pytest.mark.parametrize("settings", ENGINES)
def test_weight_gradients_overlap_compute_and_queue_behind_each_other(settings):
    layer = WorkloadRow(
        "layer", RowPhase(5000), weight_gradient=phase("allgather", "dp", 1 << 28, 100_000)
    )
    result = simflow.run(Workload((layer, layer), gpus=16), settings=settings)
    second, first = result.ops
    assert (first.start_us, first.wait_us) == (110, 0)
    assert second.wait_us == pytest.approx(first.time_us - 100)
    assert second.time_us == pytest.approx(first.time_us)
    assert result.total_us == pytest.approx(110 + 2 * first.time_us)
    assert result.compute_us == 210


@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.parametrize("exchanged_mib", [32, 256, 2048])
def test_a_ring_and_an_all_to_all_contend_alike_on_both_engines(tp, exchanged_mib):
    exchange = WorkloadRow("moe", input_gradient=phase("alltoall", "ep", exchanged_mib << 20))
    ring = WorkloadRow("dense", weight_gradient=phase("allgather", "dp", (4 << 30) // tp))
    both = Workload((exchange, ring), gpus=32, tp=tp, ep=32 // tp)
    streams, steps = (simflow.run(both, settings=settings) for settings in ENGINES)
    assert [op.time_us for op in streams.ops] == pytest.approx(
        [op.time_us for op in steps.ops], 0.1
    )
    alone = [simflow.run(replace(both, layers=(layer,))).total_us for layer in both.layers]
    # Both need the same NICs, so running them together saves little.
    assert streams.total_us > max(alone) + 0.5 * min(alone)


def test_collectives_on_separate_links_do_not_slow_each_other():
    inside = WorkloadRow("tp", input_gradient=phase("allreduce", "tp", 1 << 28))
    across = WorkloadRow("dp", weight_gradient=phase("allreduce", "dp", 1 << 28))
    both = Workload((inside, across), gpus=32, tp=8)
    alone = [simflow.run(replace(both, layers=(layer,))).ops[0].time_us for layer in both.layers]
    assert [op.time_us for op in simflow.run(both).ops] == alone


@pytest.mark.parametrize("settings", ENGINES)
def test_a_workload_with_nothing_to_send(settings):
    layer = WorkloadRow("idle", phase("allreduce", "tp", 0, 7000))
    result = simflow.run(Workload((layer,), gpus=8, tp=8), settings=settings, record_traffic=True)
    assert (result.total_us, result.ops[0].time_us) == (7, 0)
    assert result.flows().empty
    assert result.traffic_matrix().empty


def test_a_workload_must_fit_its_fabric():
    with pytest.raises(simflow.InputError, match="all_gpus is 64, but the fabric has 16 GPUs"):
        one_op("allreduce", simflow.build_fabric(16), dp=64)
    assert "GPUs 0-7 were used" in one_op("allreduce", simflow.build_fabric(16), dp=8)[1]
    assert one_op("allreduce", dp=12)[0].servers_spanned == 2


def test_repeated_collectives_keep_their_own_starts_and_waits():
    ops = simflow.run(simflow.collective_workload("allreduce", dp=16, sizes=["64M"] * 3)).ops
    assert [op.start_us for op in ops] == pytest.approx([n * ops[0].time_us for n in (2, 1, 0)])
    assert [op.wait_us for op in ops] == pytest.approx([op.start_us for op in ops])


def test_too_many_distinct_collectives_are_refused(monkeypatch):
    monkeypatch.setattr("simflow.workload.simai.graph.MAX_DISTINCT_COLLECTIVES", 2)
    simflow.run(simflow.collective_workload("allreduce", dp=16, sizes=["1M", "2M", "1M"]))
    with pytest.raises(simflow.InputError, match="over 2 collectives that differ"):
        simflow.run(simflow.collective_workload("allreduce", dp=16, sizes=["1M", "2M", "3M"]))

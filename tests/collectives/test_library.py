import pytest

import simflow
from simflow.collectives.tuning import Tuning, allowed_by_collective
from simflow.names import Algorithm, Collective, Protocol
from simflow.workload.benchmark import split_ranks


def bench(collective, gpus, sizes, options=None, **settings):
    fabric = simflow.build_fabric(gpus, **options or {})
    return simflow.bench(collective, fabric, sizes, simflow.Settings(**settings))


def test_channels_shrink_with_size():
    rows = bench("allreduce", 8, ["1K", "64K", "256K", "1G"], algo="ring", proto="simple").rows
    assert [row.channels for row in rows] == [1, 2, 8, 24]


def test_ll_is_quickest_when_small_and_sends_twice_the_bytes():
    ll, simple = (
        bench("allreduce", 8, ["1K", "1G"], algo="ring", proto=p).rows for p in ("LL", "Simple")
    )
    assert ll[0].time_us < simple[0].time_us / 2
    assert ll[1].busbw_gbs < 180 < 340 < simple[1].busbw_gbs < 360


def test_nvls_beats_a_ring_unless_it_is_turned_off():
    on, off = (bench("allreduce", 8, ["8G"], nccl={"NCCL_NVLS_ENABLE": v}).rows[0] for v in "10")
    assert (on.algorithm, off.algorithm) == ("nvls", "ring")
    assert on.busbw_gbs > 450 > 360 > off.busbw_gbs


def test_one_thread_for_eight_gpus_slows_only_small_sizes():
    apart, together = (bench("allreduce", 8, [8, "1G"], gpus_per_thread=g).rows for g in (1, 8))
    assert together[0].time_us > 1.8 * apart[0].time_us
    assert together[0].bottleneck.startswith("the host's launches")
    assert together[1].time_us == pytest.approx(apart[1].time_us)


def test_pxn_keeps_an_all_to_all_on_its_rails():
    def tiers(**nccl):
        (row,) = bench("alltoall", 64, ["1G"], {"switch_ports": 16}, nccl=nccl).rows
        return {tier.tier: tier.bytes / (64 << 30) for tier in row.tiers}

    assert tiers() == pytest.approx({"NVLink": 7 / 8, "NIC": 7 / 8})
    assert tiers(NCCL_PXN_DISABLE="1") == pytest.approx(
        {"NVLink": 7 / 64, "NIC": 7 / 8, "tier 1-2": 49 / 64}
    )


def test_more_queue_pairs_ease_ecmp_collisions():
    options = {"family": "non-rail", "switch_ports": 16}
    one, many = (
        bench("allgather", 64, ["8G"], options, nccl={"NCCL_IB_QPS_PER_CONNECTION": count}).rows[0]
        for count in ("1", "64")
    )
    assert many.busbw_gbs > 1.5 * one.busbw_gbs


def test_a_split_mask_runs_one_group_on_each_rail():
    result = bench("allreduce", 32, ["8G"], nccl={"NCCL_TESTS_SPLIT_MASK": "0x7"})
    assert result.group_size == 4
    assert 45 < result.rows[0].busbw_gbs < 50


@pytest.mark.parametrize(
    ("variables", "gpus_per_thread", "groups"),
    [
        ({}, 1, [[0, 1, 2, 3]]),
        ({"NCCL_TESTS_SPLIT_MASK": "1", "NCCL_TESTS_SPLIT": "DIV 2"}, 1, [[0, 2], [1, 3]]),
        ({"NCCL_TESTS_SPLIT": "DIV 2"}, 1, [[0, 1], [2, 3]]),
        ({"NCCL_TESTS_SPLIT": "|0b1"}, 1, [[0, 1], [2, 3]]),
        ({"NCCL_TESTS_SPLIT": "mod 2"}, 2, [[0, 1], [2, 3]]),
    ],
)
def test_split_rules(variables, gpus_per_thread, groups):
    assert split_ranks(4, variables, gpus_per_thread).tolist() == groups


def test_nccls_lists():
    assert allowed_by_collective("^LL128", Protocol)[Collective.REDUCE] == {"ll", "simple"}
    allowed = allowed_by_collective("Ring;AllReduce:Tree, NVLSTree", Algorithm)
    assert (allowed["allgather"], allowed["allreduce"]) == ({"ring"}, {"tree", "nvls-tree"})


def test_old_releases_lack_new_algorithms():
    assert not Tuning().for_version("2.14.3").nvls
    assert Tuning().for_version("2.23.4+cuda12") == Tuning(release=(2, 23))
    assert Tuning().for_version(None) == Tuning()


def test_settings_that_are_not_modelled_are_named():
    (warning,) = bench(
        "allreduce", 16, ["1G"], nccl={"NCCL_IB_SL": "1", "NCCL_DEBUG": "INFO"}
    ).warnings
    assert warning.endswith("not modelled: NCCL_IB_SL=1.")


def test_a_prediction_says_how_it_was_validated():
    known = bench("allreduce", 16, ["1G"])
    assert 0 < known.rows[0].expected_error < 0.1
    assert known.warnings == []
    assert "at most" in bench("allreduce", 1024, ["1G"]).warnings[0]
    assert "(SHARP; 1 site)" in bench("allreduce", 16, ["1G"], algo="sharp").warnings[0]
    unknown = bench("broadcast", 16, ["1G"], {"nic_kind": "efa"})
    assert unknown.rows[0].expected_error is None
    assert "no measurement of broadcast" in " ".join(unknown.warnings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "nvls"}, "cannot run allreduce: here it can use tree, ring"),
        ({"algo": "rign"}, "unknown algorithm 'rign'. Did you mean ring"),
        ({"nccl": {"NCCL_MAX_NCHANNELS": "many"}}, "NCCL_MAX_NCHANNELS is 'many'"),
        ({"nccl": {"NCCL_TESTS_SPLIT": "MOD 3"}}, "groups of 2 and 3 ranks"),
        ({"nccl": {"NCCL_TESTS_SPLIT": "MOD 0"}}, "NCCL_TESTS_SPLIT is 'MOD 0'"),
        ({"gpus_per_thread": 3}, "cannot drive 3 GPUs"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(simflow.InputError, match=message):
        bench("allreduce", 8, ["1G"], {"gpu_type": "A100"}, **settings)

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import simflow
from simflow.engine.cluster import Cluster
from simflow.measure.curve import Curve
from simflow.measure.diagnosis import candidates
from simflow.measure.diagnosis.advice import ADVICE, advice_for
from simflow.measure.diagnosis.candidates import candidates_for, nics_per_server
from simflow.measure.diagnosis.causes import FaultSearch, examine, rank_causes
from simflow.measure.diagnosis.clues import Clues
from simflow.names import Collective
from simflow.workload.benchmark import benchmark_members
from tests.measure.simulated_logs import SIZES, compared, log_text, nic_list

CHANNEL = "Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/0"


@cache
def healthy(gpus=32, collective=Collective.ALLGATHER, **options):
    cluster = Cluster(simflow.build_fabric(gpus, **options), simflow.Settings())
    members = benchmark_members(np.arange(gpus, dtype=np.int32)[None])
    return Curve(cluster, members, collective, np.array(SIZES), np.ones(len(SIZES)))


@cache
def search():
    return FaultSearch(healthy())


def causes_of(times_us):
    test = examine(replace(healthy(), measured_us=times_us), Clues(), lambda _: search())
    return rank_causes([test], lambda cause: advice_for(cause, "", on_amd=False))


def names(causes):
    return [cause.cause for cause in causes]


FAULTY = {
    "fewer_nics": lambda: healthy(nics_per_server=2),
    "slow_links": lambda: healthy(nic=130),
    "no_gpudirect": lambda: candidates.throttled(candidates.through_host_memory(healthy()), 0.41),
    "tcp_fallback": lambda: candidates.throttled(candidates.over_sockets(healthy()), 0.07, 45),
    "ecmp_collisions": lambda: healthy(family="non-rail", switch_ports=16),
    "slow_server": lambda: candidates.rebuilt(
        healthy(), candidates.with_slower_server(healthy().cluster.fabric, 2, 0.23)
    ),
}


@pytest.mark.parametrize("cause", FAULTY)
def test_an_injected_cause_is_found_under_noise(cause):
    noise = np.random.default_rng(0).lognormal(0, 0.02, len(SIZES))
    found = names(causes_of(FAULTY[cause]().simulated_us() * noise))
    # The others only take bandwidth from the NICs, as several commoner causes do.
    has_own_shape = cause in ("fewer_nics", "no_gpudirect", "tcp_fallback")
    assert cause in (found[:1] if has_own_shape else found)


def test_the_evidence_states_the_severity():
    first = causes_of(healthy(nics_per_server=2).simulated_us())[0]
    assert "2 of 8 NICs a server" in first.evidence[0]
    assert first.misfit < 0.02


def test_causes_that_the_curve_cannot_separate_name_each_other():
    causes = {c.cause: c for c in causes_of(candidates.throttled(healthy(), 0.6).simulated_us())}
    assert "slow_server" in causes["slow_links"].alike
    assert "slow_links" in causes["slow_server"].alike
    assert "tcp_fallback" not in causes


def test_a_curve_that_no_fault_gives_is_unexplained():
    erratic = np.resize([2, 40], len(SIZES))
    assert names(causes_of(healthy().simulated_us() * erratic)) == ["unexplained"]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ({"gpus": 8, "nccl": {"NCCL_NVLS_ENABLE": "0"}, "slowdown": 1.03}, "nvls_off"),
        ({"gpus": 8, "collective": "allgather", "nvlink": "170GB/s"}, "slow_nvlink"),
        ({"gpus": 8, "intra": "pcie", "nvlink": "15GB/s"}, "pcie_path"),
        (
            {"gpus": 4, "collective": "sendrecv", "intra": "mesh", "gpus_per_server": 4},
            "no_nvswitch",
        ),
    ],
)
def test_faults_inside_one_server(tmp_path, log, cause):
    assert compared(tmp_path, log_text(**log)).causes[0].cause == cause


@pytest.mark.parametrize(
    ("info", "cause", "evidence"),
    [
        (["Using network Socket"], "tcp_fallback", '"Using network Socket" on node0, node1'),
        (["NCCL_IB_DISABLE set by environment to 1."], "tcp_fallback", "NCCL_IB_DISABLE"),
        ([CHANNEL], "no_gpudirect", "No channel via NET has GDRDMA"),
        (["NCCL_NET_GDR_LEVEL set by environment to 0"], "no_gpudirect", "NCCL_NET_GDR_LEVEL"),
        (["Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"], "pcie_path", "via SHM"),
        (["NCCL_P2P_DISABLE set by environment to 1"], "pcie_path", "NCCL_P2P_DISABLE"),
    ],
)
def test_what_the_log_shows_comes_first(tmp_path, info, cause, evidence):
    nic = 11 if cause == "tcp_fallback" else 45
    first = compared(tmp_path, log_text(16, "allgather", info=info, nic=nic)).causes[0]
    assert first.cause == cause
    assert evidence in first.evidence[0]


def test_a_host_that_is_short_of_nics_is_named(tmp_path):
    text = log_text(16, "allgather", info=[nic_list(8)], nics_per_server=4)
    first = compared(tmp_path, text.replace(nic_list(8), nic_list(4), 1)).causes[0]
    assert first.cause == "fewer_nics"
    assert "4 NICs on node0, of 8" in first.evidence[0]


def test_the_log_rules_causes_out(tmp_path):
    info = [nic_list(8), f"{CHANNEL}/GDRDMA", "NCCL_IB_DISABLE set by environment to 1."]
    run = compared(tmp_path, log_text(16, "allgather", info=info, nics_per_server=4))
    assert not {"fewer_nics", "no_gpudirect", "tcp_fallback"} & set(names(run.causes))


def test_a_clue_too_weak_for_the_slowdown_comes_last(tmp_path):
    run = compared(tmp_path, log_text(8, info=["0 nvls channels"], intra="pcie"))
    assert names(run.causes)[:: len(run.causes) - 1] == ["pcie_path", "nvls_off"]
    assert run.causes[-1].misfit is None


def test_a_given_fabric_is_diagnosed_and_not_doubted(tmp_path):
    fabric = simflow.build_fabric(64, switch_ports=16)
    run = compared(tmp_path, log_text(16, "allgather", nics_per_server=2), fabric)
    assert run.causes[0].cause == "fewer_nics"
    assert run.findings == []


@pytest.mark.parametrize("nics", [2, 3, 8, 16])
def test_losing_nics_leaves_the_count_asked_for(nics):
    curve = healthy(16, nics_per_server=nics)
    for count in range(1, nics + 1):
        fabric = candidates.with_nics(curve.cluster.fabric, np.arange(16), count)
        assert nics_per_server(candidates.rebuilt(curve, fabric)) == count


@pytest.mark.parametrize("collective", Collective)
@pytest.mark.parametrize(
    ("gpus", "options"),
    [
        (8, {"gpu_type": "GB200"}),
        (8, {"gpu_type": "GH200"}),
        (3, {"gpus_per_server": 1}),
        (8, {"gpus_per_server": 4, "intra": "pcie", "nics_per_server": 1}),
    ],
)
def test_every_candidate_runs_and_has_advice(collective, gpus, options):
    curve = healthy(gpus, collective, **options).at(slice(-1, None))
    for candidate in candidates_for(curve, network_is_known=False):
        assert candidate.curve_at(candidate.levels[0]).simulated_us() > 0
        assert candidate.cause in ADVICE


@pytest.mark.parametrize(
    ("affinity", "is_bound"),
    [("to 01", True), ("to ffff,ffffffff", False), ("is 4,68", True), ("is 0-47,96-143", False)],
)
def test_an_affinity_mask_of_one_core_is_a_clue(tmp_path, affinity, is_bound):
    text = log_text(32, "allgather", slowdown=1.4, info=[f"Setting affinity for GPU 0 {affinity}"])
    run = compared(tmp_path, text, nic=400, nics_per_server=8)
    assert any("affinity mask" in line for line in run.causes[0].evidence) == is_bound


def test_an_echoed_command_is_evidence(tmp_path):
    command = "$ mpirun -np 32 -x NCCL_IB_HCA=mlx5_0,mlx5_1 ./all_gather_perf -b 8K -e 8G\n"
    text = command + log_text(32, "allgather", nics_per_server=2)
    first = compared(tmp_path, text, nics_per_server=8, nic=400).causes[0]
    assert (first.cause, first.evidence[1]) == ("fewer_nics", "That names 2 of the 8 expected.")


def test_tcp_can_be_faster_than_100_gbps():
    sockets = candidates.throttled(candidates.over_sockets(healthy()), 200 / 400, 60)
    assert causes_of(sockets.simulated_us())[0].cause == "tcp_fallback"

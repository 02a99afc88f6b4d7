"""The right answer to each public report in `reports/`."""

import re
from pathlib import Path

import pytest

REPORTS = "{root}/tests/cases/reports"
ROCE_400 = "--nics-per-server 8 --nic 400Gbps --nic-kind roce"


@pytest.fixture
def runs(cli):
    return lambda line: cli(f"compare {REPORTS}/{line} --json").json["runs"]


def causes(run):
    return [cause["cause"] for cause in run["causes"]]


def test_one_selected_nic_and_acs_are_two_causes(runs):
    [run] = runs("acs_on_one_hca_selected/run.log --nics-per-server 4 --nic 200 --nic-kind roce")
    assert (run["verdict"], causes(run)[:2]) == ("slow", ["fewer_nics", "pcie_acs"])
    assert "NCCL_IB_HCA" in run["causes"][0]["evidence"][0]
    assert "only 41% of that" in run["causes"][0]["evidence"][-1]


def test_a_forced_algorithm_is_blamed_and_not_the_hardware(runs):
    hardware = "--gpu-type B300 --nics-per-server 8 --nic 800Gbps --nic-kind roce"
    [alone] = runs(f"b300_forced_nvlstree/nvlstree.log {hardware}")
    forced, ring = runs(f"b300_forced_nvlstree {hardware}")
    assert (alone["verdict"], ring["verdict"]) == ("slow", "healthy")
    assert causes(alone)[0] == causes(forced)[0] == "algorithm_choice"
    assert "pcie_acs" in causes(alone)
    assert "pcie_acs" not in causes(forced)


def test_a_build_without_mpi_tested_no_network(cli, runs):
    [run] = runs("built_without_mpi/run.log --nics-per-server 1 --nic 200Gbps")
    assert run["verdict"] == "unknown"
    assert re.search("no network was tested.*without MPI", run["headline"])
    assert cli(f"compare {REPORTS}/built_without_mpi/run.log --fail-below 0.01").code == 1


def test_sockets_on_one_server_count_only_if_channels_use_them(runs):
    loopback, nvlink = runs("gb300_loopback_over_sockets")
    assert (loopback["verdict"], causes(loopback)) == ("slow", ["tcp_fallback"])
    assert (nvlink["verdict"], nvlink["findings"]) == ("healthy", [])


def test_the_host_without_gpudirect_is_named(runs):
    [run] = runs("gdr_off_on_one_host/run.log --nics-per-server 4 --nic 200Gbps")
    assert (run["verdict"], causes(run)[0]) == ("slow", "no_gpudirect")
    assert run["causes"][0]["evidence"][0].endswith("on node02.")
    assert run["checks"][0]["causes"] == ["no_gpudirect"]


def test_bridged_cards_are_not_impossibly_fast(runs):
    [run] = runs("h100_pcie_bridge_pair/run.log")
    assert (run["verdict"], run["findings"]) == ("unknown", [])
    assert "NVLink bridges (--bridge 2)" in run["headline"]


def test_four_nics_are_no_fault(runs):
    [alone] = runs("healthy_four_hdr_linear_sizes/run.log")
    assert alone["verdict"] == "unknown"
    assert re.search(
        r"healthy if you have 4 x 200G; slow, at \d+%, if you have 8 x", alone["headline"]
    )
    assert alone["healthy_if"][0] == "--nics-per-server 4 --nic 200Gbps"
    assert alone["checks"][0]["command"] == "ibstat"
    for options in alone["healthy_if"]:
        assert runs(f"healthy_four_hdr_linear_sizes/run.log {options}")[0]["verdict"] == "healthy"


def test_amd_gpus_get_no_advice_for_nvidia(cli):
    real = cli(f"compare {REPORTS}/mi300x_rccl/run.log").out
    slow = cli(
        "compare --busbw 120 --size 8G --collective allreduce --gpus 8 --gpu-type MI300X"
    ).out
    assert "16 x MI300X" in real
    assert "amd-smi xgmi" in slow
    assert not re.search("H100|NVSwitch|NVLink|nvidia-smi|nvls_off", real + slow)


def test_nvls_off_on_purpose_is_healthy_and_has_a_price(runs):
    four, off, on = runs(f"nvls_off_two_nodes {ROCE_400}")
    assert {run["verdict"] for run in (four, off, on)} == {"healthy"}
    cost = re.match(r"NCCL_NVLS_ENABLE=0 costs about (\d+)% to (\d+)%", off["findings"][0])
    assert 15 < int(cost[1]) < 25 < int(cost[2]) < 35


def test_one_gpu_is_not_expected_to_fill_four_nics(runs):
    hardware = "--gpu-type H100 --gpus-per-server 1 --nics-per-server 4 --nic 400Gbps"
    assert runs(f"one_gpu_four_nics/run.log {hardware}")[0]["verdict"] == "healthy"


def test_pairs_name_the_slow_host_with_no_options(cli):
    result = cli(f"compare {REPORTS}/pairs_one_slow_host/pairs --json").json
    assert result["suspect_hosts"][0] == {"host": "node-a", "slow_runs": 2, "runs": 2}
    verdicts = {Path(run["path"]).stem: run["verdict"] for run in result["runs"]}
    assert (verdicts["ab"], verdicts["cd"]) == ("slow", "unknown")


def test_four_tests_of_one_pair_get_one_diagnosis(cli, runs):
    tests = runs(f"roce_h100_half_speed/run.log {ROCE_400}")
    assert [run["verdict"] for run in tests] == ["slow"] * 4
    [shared] = {tuple(causes(run)) for run in tests}
    assert "flow_control" in shared[:3]
    assert not {"ecmp_collisions", "slow_nvlink", "pcie_path"} & set(shared)
    text = cli(f"compare {REPORTS}/roce_h100_half_speed/run.log {ROCE_400}").out
    assert text.count("Likely causes") == 1


def test_a_summary_table_is_enough(runs):
    tests = runs("summary_table_only/summary.md --gpu-type H100 --nic 400Gbps")
    assert [run["verdict"] for run in tests] == ["healthy", "healthy", "slow", "slow"]
    assert "rules out the links inside a server" in tests[2]["findings"][0]
    assert {"pcie_acs", "vm_topology"} <= set(causes(tests[2])[:3])


def test_a_figure_gives_the_same_in_any_form(cli, runs):
    figure = "--busbw 154.925 --size 8G --collective allreduce --gpus 16 --gpu-type H100"
    forms = [
        cli(f"compare {figure} --nic 400Gbps --json").json["runs"][0],
        runs("summary_table_only/busbw.csv --nic 400Gbps")[0],
        runs("summary_table_only/summary.md")[2],
    ]
    for run in forms:
        assert run["verdict"] == "slow"
        assert run["rows"][0]["measured_busbw_gbs"] == pytest.approx(154.925)
        assert run["fraction_of_expected"] == pytest.approx(forms[0]["fraction_of_expected"], 1e-3)


def test_acs_in_a_vm_is_among_the_first_causes(runs):
    hardware = "--gpu-type A100 --nics-per-server 2 --nic 200Gbps"
    [before] = runs(f"vm_acs_two_hdr/before.log {hardware}")
    assert before["verdict"] == "slow"
    assert "pcie_acs" in causes(before)[:3]
    assert "ecmp_collisions" not in causes(before)
    assert runs(f"vm_acs_two_hdr/after.log {hardware} --algo ring")[0]["verdict"] == "healthy"


def test_a_forks_output_flag_names_the_folder(cli):
    case = f"{REPORTS}/simai_fork_output_flag"
    command = f"simai simulator -w {case}/workload.txt -n {case}/topo.txt -t 16 -o"
    outcome = cli(f"{command} out/deep/")
    assert [*map(str, Path().rglob("*.csv"))] == ["out/deep/ncclFlowModel_EndToEnd.csv"]
    assert "3600Gbps a GPU, which is 2.25 times the H800's line rate" in outcome.err
    refused = cli(f"{command} out/deep/ncclFlowModel_EndToEnd.csv")
    assert (refused.code, "not a folder" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("case", "ratio"), [("simai_leaves_joined_directly", 4), ("simai_zcube", 1)]
)
def test_links_between_leaves_count_as_their_uplinks(cli, case, ratio):
    text = cli(f"topo --topo {REPORTS}/{case}/topo.txt").out
    assert f"Oversubscription  {ratio}:1 (a leaf's NICs over its links to other leaves)" in text


def test_costly_collisions_are_named_with_what_adaptive_routing_gives(cli):
    command = f"run {REPORTS}/simai_zcube/workload.txt --topo {REPORTS}/simai_zcube/topo.txt --json"
    hashed, spread = cli(command).json, cli(f"{command} --routing adaptive").json
    busbw_gbs = spread["ops"][0]["busbw_gbs"]
    assert hashed["warnings"][-1] == (
        f"Hash collisions cost {1 - hashed['ops'][0]['busbw_gbs'] / busbw_gbs:.0%} of the "
        f"bandwidth of the reducescatter of 1.945 GiB: with --routing adaptive, its busbw would be "
        f"{busbw_gbs:.1f} GB/s."
    )
    assert not any("collisions" in note for note in spread["warnings"])


def test_a_thin_spine_is_not_blamed_on_collisions(cli):
    line = "bench alltoall --gpus 256 --family non-rail --oversubscription 4 --size 1G --json"
    assert not any("collisions" in note for note in cli(line).json["warnings"])

"""What a log leaves open is never held against it."""

import re

import pytest

from tests.measure.nccl_logs import Log
from tests.measure.simulated_logs import compared, log_text

H100 = "NVIDIA H100 80GB HBM3"


def without_ranks(text):
    return re.sub(r"#  Rank .*\n", "", text)


@pytest.mark.parametrize(("nics", "gbps"), [(4, 200), (1, 400), (8, 200)])
def test_a_common_build_is_unknown_until_it_is_ruled_out(tmp_path, nics, gbps):
    text = log_text(32, "allgather", nics_per_server=nics, nic=gbps)
    run = compared(tmp_path, text)
    assert run.verdict == "unknown"
    assert f"--nics-per-server {nics} --nic {gbps}Gbps" in run.healthy_if
    assert run.headline.endswith(f"at {run.fraction_of_expected:.0%}, if you have 8 x 400G.")
    assert compared(tmp_path, text, nics_per_server=nics, nic=gbps).verdict == "healthy"
    assert compared(tmp_path, text, nics_per_server=8, nic=400).verdict == "slow"


def test_what_no_build_explains_stays_slow(tmp_path):
    run = compared(tmp_path, log_text(32, "allgather", nics_per_server=1, nic=25))
    assert (run.verdict, run.healthy_if) == ("slow", [])


def test_the_gate_holds_an_unknown_run_to_the_assumed_hardware(cli, tmp_path):
    (tmp_path / "run.log").write_text(log_text(32, "allgather", nic=200))
    assert [cli(f"compare run.log --fail-below {share}").code for share in (0.4, 0.8)] == [0, 1]


@pytest.mark.parametrize("slowdown", [1, 30])
def test_an_unknown_gpu_gets_no_verdict(tmp_path, slowdown):
    run = compared(tmp_path, log_text(8, slowdown=slowdown).replace(H100, "NVIDIA Z900"))
    assert (run.verdict, run.gpu_type, run.causes) == ("unknown", "unknown", [])
    assert "'NVIDIA Z900' is not in the catalogue" in run.headline


def test_a_log_that_names_no_gpu_is_not_an_h100(tmp_path):
    run = compared(tmp_path, without_ranks(log_text(8, gpu_type="A100")))
    assert (run.verdict, run.healthy_if[0]) == ("unknown", "--gpu-type A100")


def test_eight_ranks_with_no_hosts_may_be_several_servers(tmp_path):
    text = without_ranks(log_text(8, "allgather", gpus_per_server=1))
    run = compared(tmp_path, text, gpu_type="H100")
    assert run.verdict == "unknown"
    assert "--gpus-per-server 1" in run.healthy_if


def test_a_table_that_fits_two_collectives_is_not_judged_as_one(tmp_path):
    text = Log("alltoall", 32, requested=(1 << 30, 1 << 32), rate_gbs=62, checks=False).text()
    run = compared(tmp_path, text, nics_per_server=8, nic=400)
    assert (run.verdict, run.healthy_if) == ("unknown", ["--collective alltoall"])
    assert compared(tmp_path, text, collective="alltoall").verdict == "healthy"


def test_another_test_of_the_same_hosts_rules_a_build_out(cli, tmp_path):
    (tmp_path / "half.log").write_text(log_text(16, "allgather", nic=200))
    (tmp_path / "full.log").write_text(log_text(16, "reducescatter"))
    for logs, verdict in (("half.log", "unknown"), ("half.log full.log", "slow")):
        assert cli(f"compare {logs} --json").json["runs"][0]["verdict"] == verdict


def test_an_old_release_may_explain_a_large_sendrecv(tmp_path):
    text = log_text(128, "sendrecv", slowdown=2.7).partition("\n")[2]
    run = compared(tmp_path, text, nics_per_server=8, nic=400)
    assert (run.verdict, run.healthy_if) == ("unknown", ["--nccl-version 2.28"])


@pytest.mark.parametrize(("fraction", "word"), [(0.95, "HEALTHY"), (0.82, "BORDERLINE")])
def test_the_word_matches_the_figure(tmp_path, fraction, word):
    run = compared(tmp_path, log_text(8, slowdown=1 / fraction))
    assert run.verdict == "healthy"
    assert run.headline.startswith(f"{word}: {fraction:.0%}")

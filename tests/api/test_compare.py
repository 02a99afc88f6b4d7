from itertools import combinations
from pathlib import Path

import pytest

from tests.measure.simulated_logs import SIZES, log_text


def write_pairs(bad):
    Path("pairs").mkdir()
    for pair in combinations(["ash", "elm", "fir", "oak"], 2):
        nic = 100 if set(pair) & set(bad) else 400
        Path(f"pairs/{'-'.join(pair)}.log").write_text(
            log_text(16, "allgather", hosts=pair, nic=nic)
        )


def test_the_text_leads_with_the_answer(cli):
    Path("run.log").write_text(log_text(16, "allgather", nic=240))
    outcome = cli("compare run.log --nic 400Gbps --nics-per-server 8")
    assert outcome.code == 0
    assert outcome.out.splitlines()[1].startswith("SLOW: 6")
    for part in ("(pcie_acs)", "Checks, in order:", "cannot tell", "were off by"):
        assert part in outcome.out


def test_a_pairwise_test_names_the_host(cli):
    write_pairs(["fir"])
    # Neither one server nor small sizes load the NICs, so these do not clear it.
    Path("pairs/alone.log").write_text(log_text(8, "allgather", hosts=["fir"]))
    Path("pairs/small.log").write_text(log_text(16, "allgather", SIZES[:2], hosts=["fir", "oak"]))
    result = cli("compare pairs --json").json
    assert result["suspect_hosts"] == [{"host": "fir", "slow_runs": 3, "runs": 4}]
    assert [run["causes"][0]["cause"] for run in result["runs"] if run["causes"]] == [
        "slow_server"
    ] * 3


def test_many_runs_get_an_overview(cli):
    write_pairs(["fir"])
    lines = cli("compare pairs").out.splitlines()
    assert lines[:2] == ["6 runs: 3 healthy, 3 slow.", "Suspect host fir:"]
    assert lines[2].startswith("  Of its 3 runs, 3 ran at about")
    assert "measured us" not in "".join(lines)
    assert cli("compare pairs --details").out.count("measured us") == 6


def test_no_host_stands_out_if_all_runs_are_slow(cli):
    write_pairs(["ash", "elm", "fir"])
    assert (
        "All runs are slow, so no host stands out"
        in cli("compare pairs --nic 400 --nics-per-server 8").out
    )


@pytest.mark.parametrize(("fraction", "code"), [(0.85, 0), (0.95, 1)])
def test_the_gate_fails_after_writing_everything(cli, fraction, code):
    Path("run.log").write_text(log_text(8, slowdown=1 / 0.9))
    outcome = cli(f"compare run.log --fail-below {fraction} --html page.html")
    assert (outcome.code, "lowest is 0.900 (run.log)" in outcome.err) == (code, bool(code))
    assert "HEALTHY: 90%" in outcome.out
    assert Path("page.html").exists()


@pytest.mark.parametrize("rows", ["", log_text(8, sizes=SIZES[:2])])
def test_a_crashed_run_fails_the_gate(cli, rows):
    Path("logs").mkdir()
    Path("logs/fine.log").write_text(log_text(8))
    Path("logs/lost.log").write_text(rows + "node0: Test NCCL failure common.cu:1 'remote error'\n")
    assert cli("compare logs").code == 0
    outcome = cli("compare logs --fail-below 0.5")
    assert outcome.code == 1
    assert "1 log; the first is logs/lost.log" in outcome.err


@pytest.mark.parametrize(
    ("slowdown", "finding"),
    [
        (lambda size: 10 if size == SIZES[-1] else 1, "to 8 GiB the run falls"),
        (0.1, "faster than any algorithm"),
    ],
)
def test_odd_curves_get_a_finding(cli, slowdown, finding):
    Path("run.log").write_text(log_text(slowdown=slowdown))
    assert finding in " ".join(cli("compare run.log --json").json["runs"][0]["findings"])


@pytest.mark.parametrize("options", ["--algo tree", "--algo sharp", "--nccl nvls_enable=0"])
def test_a_bench_table_carries_its_settings(cli, options):
    Path("run.log").write_text(cli(f"bench allreduce --gpus 32 --size 1G 8G {options}").out)
    result = cli("compare run.log --json").json
    assert result["runs"][0]["fraction_of_expected"] == pytest.approx(1, abs=1e-3)
    assert not any("warm-up" in warning for warning in result["warnings"])


def test_a_topology_of_other_gpus_is_pointed_out(cli):
    cli("topo --gpus 16 --gpu-type A100 -o fabric")
    Path("run.log").write_text(log_text())
    assert "The log names H100 GPUs" in cli("compare run.log --topo fabric").out


@pytest.mark.parametrize("value", ["80", "0", "-1", "nan"])
def test_the_gate_takes_a_fraction(cli, value):
    outcome = cli(f"compare run.log --fail-below {value}")
    assert outcome.code == 2
    assert "0.8 for 80%" in outcome.err


def test_html_does_not_overwrite_a_log_in_a_folder(cli):
    Path("logs").mkdir()
    Path("logs/run.log").write_text(log_text(8))
    assert cli("compare logs --html logs/run.log").code == 2
    assert Path("logs/run.log").read_text() == log_text(8)
    Path("logs/crashed.log").write_text("Segmentation fault")
    assert cli("compare logs --html logs/crashed.log").code == 2
    assert [cli("compare logs --html logs/page.html").code for _ in range(2)] == [0, 0]


def test_a_host_name_cannot_drive_the_terminal(cli):
    write_pairs(["fir"])
    for path in Path("pairs").iterdir():
        path.write_text(path.read_text().replace("fir", "f\x07r"))
    assert "\x07" not in cli("compare pairs").out

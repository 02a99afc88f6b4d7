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
    outcome = cli("compare run.log")
    assert outcome.code == 0
    assert outcome.out.splitlines()[1].startswith("SLOW: 6")
    for part in ("(slow_links)", "Check:", "cannot tell", "assumed hardware", "was off by"):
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
    assert lines[:2] == ["6 runs: 3 healthy, 3 slow.", "Suspect host fir: slow in 3 of its 3 runs."]
    assert "measured us" not in "".join(lines)
    assert cli("compare pairs --details").out.count("measured us") == 6


def test_no_host_stands_out_if_all_runs_are_slow(cli):
    write_pairs(["ash", "elm", "fir"])
    assert "All runs are slow, so no host stands out" in cli("compare pairs").out


@pytest.mark.parametrize(("fraction", "code"), [(0.85, 0), (0.95, 1)])
def test_the_gate_fails_after_writing_everything(cli, fraction, code):
    Path("run.log").write_text(log_text(8, slowdown=1 / 0.9))
    outcome = cli(f"compare run.log --fail-below {fraction} --html page.html")
    assert (outcome.code, "lowest is 0.900 (run.log)" in outcome.err) == (code, bool(code))
    assert "HEALTHY: 90%" in outcome.out
    assert Path("page.html").exists()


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

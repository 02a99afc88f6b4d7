"""Logs in `logs/`, laid out as nccl-tests and NCCL write them. Their times are made up."""

import pytest

from simflow import summarize
from simflow.measure.logs.reading import read_logs
from simflow.measure.setup import setup_of
from tests.conftest import ROOT

LOGS = ROOT / "tests/cases/logs"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("json_g8_broadcast.json", {"gpus": 8, "servers": 1}),
        ("json_2x_g8_broadcast.json", {"gpus": 16, "servers": 2}),
        ("json_2x_g8_sendrecv.json", {"gpus": 16, "servers": 2}),
        ("json_4x_g4_allreduce.json", {"gpus": 16, "servers": 4}),
        ("text_b300.log", {"gpu_type": "B300", "nic_gbps": [800]}),
        ("text_gb200_two_cliques.log", {"gpus": 32, "nvlink_domain": 16}),
        ("text_h100_200g_nics.log", {"nics": 32, "nic_gbps": [200]}),
        ("text_h100_nvl.log", {"gpu_type": "H100-NVL", "intra": "pcie"}),
        ("text_p5_efa.log", {"nics": 128, "nic_gbps": [100], "nic_kind": "efa"}),
        ("text_roce_merged_2.21.log", {"nics": 16, "nic_kind": "roce"}),
    ],
)
def test_the_hardware_is_read_and_nothing_is_called_slow(cli, name, expected):
    [measurement] = read_logs([LOGS / name]).measurements
    summary = summarize(setup_of(measurement, None, None, {}).fabric).model_dump()
    assert {key: summary[key] for key in expected} == expected
    assert cli(f"compare {LOGS / name} --json").json["runs"][0]["verdict"] != "slow"


def test_flags_that_are_not_modelled_are_named(cli):
    notes = cli(f"compare {LOGS}/json_unalign_devimpl.json").err
    assert all(word in notes for word in ("unaligned", "(-D)", "(-x)"))


def test_one_slow_nic_is_found_in_the_mean_of_groups(cli):
    [run] = cli(f"compare {LOGS}/json_split_one_nic_at_quarter_speed.json --json").json["runs"]
    assert "one of the NICs at 100 of 400 Gbps" in run["causes"][0]["evidence"][0]


def test_decimal_commas_read_as_points(cli, tmp_path):
    (tmp_path / "points.log").write_text((LOGS / "decimal_comma.log").read_text().replace(",", "."))
    commas, points = read_logs([LOGS / "decimal_comma.log", "points.log"]).measurements
    assert commas.sizes == points.sizes
    assert commas.sizes[-1].time_us == 67689


def test_the_gate_names_every_broken_log_in_its_headline(cli):
    outcome = cli(f"compare {LOGS}/hung_jobs --fail-below 0.1")
    headline = outcome.out.partition("verdict")[0]
    assert outcome.code == 1
    assert headline.startswith("FAILED: a broken run or a missing part in 4 logs.")
    assert all(f"{name}.log" in headline for name in ("empty", "hung", "hung_mid", "timeout"))


@pytest.mark.parametrize(
    ("name", "code"), [("a", 0), ("empty", 1), ("hung", 1), ("hung_mid", 1), ("timeout", 1)]
)
def test_the_gate_fails_closed_on_one_log(cli, name, code):
    assert cli(f"compare {LOGS}/hung_jobs/{name}.log --fail-below 0.1").code == code


@pytest.mark.parametrize(("rows_lost", "code"), [(0, 0), (1, 1)])
def test_a_table_with_all_its_sizes_needs_no_footer(cli, tmp_path, rows_lost, code):
    lines = (LOGS / "hung_jobs/a.log").read_text().partition("# Out of bounds")[0].splitlines()
    (tmp_path / "cut.log").write_text("\n".join(lines[: len(lines) - rows_lost]))
    assert cli("compare cut.log --fail-below 0.8").code == code


def test_a_missing_nic_fails_the_gate_above_its_fraction(cli):
    outcome = cli(f"compare {LOGS}/seven_of_eight_nics.log --fail-below 0.5")
    assert outcome.code == 1
    assert 'missing on r2-gpu-c: NCCL found 7 of 8 ("mlx5_4:1")' in " ".join(outcome.out.split())

import pytest

from tests.measure.simulated_logs import SIZES, compared, log_text

SHARP = {"NCCL_COLLNET_ENABLE": "1"}


def findings(tmp_path, text):
    return " ".join(compared(tmp_path, text).findings)


@pytest.mark.parametrize(
    ("log", "line_rate", "reason"),
    [
        ({"gpus": 8, "slowdown": 0.95}, 450, "(NVLS)"),
        ({"gpus": 16}, 400, "a tree sends less"),
        ({"gpus": 16, "collective": "alltoall"}, 50, "1/2 of an all-to-all"),
        (
            {"gpus": 32, "nccl": SHARP, "info": ["NCCL_COLLNET_ENABLE set by environment to 1."]}
            | {"slowdown": 0.9},
            400,
            "(SHARP)",
        ),
    ],
)
def test_busbw_above_the_line_rate_is_explained(tmp_path, log, line_rate, reason):
    text = findings(tmp_path, log_text(**log))
    assert f"above the {line_rate} GB/s line rate" in text
    assert reason in text


def test_a_plain_healthy_run_has_no_findings(tmp_path):
    assert findings(tmp_path, log_text(32, "allgather")) == ""


def test_a_faster_run_names_its_hardware(tmp_path):
    run = compared(tmp_path, log_text(16, "allgather"), nic="100Gbps")
    assert run.verdict == "faster"
    assert "--nic 400Gbps" in run.findings[0]


def test_a_run_that_beats_ecmp_suggests_adaptive_routing(tmp_path):
    run = compared(tmp_path, log_text(32, "allgather"), family="non-rail", switch_ports=16)
    assert "--routing adaptive" in run.findings[0]


def test_a_collapse_at_middle_sizes_is_reported(tmp_path):
    text = log_text(8, slowdown=lambda size: 5 if SIZES[4] <= size <= SIZES[6] else 1)
    assert "From 2 MiB to 32 MiB the run falls to as little as 20%" in findings(tmp_path, text)


def test_busbw_that_still_rises_is_reported(tmp_path):
    text = log_text(8, slowdown=lambda size: 1 if size == SIZES[-1] else 1.15)
    assert "still rising at 8 GiB" in findings(tmp_path, text)


def test_warnings_and_faults_in_the_log_of_a_healthy_run_are_reported(tmp_path):
    text = log_text(8, info=["16 coll channels, 0 nvls channels", "Got async event"])
    text = findings(tmp_path, text.replace("INFO Got", "WARN Got"))
    assert "NVLS is off" in text
    assert '1 NCCL WARN line from node0, first "Got async event"' in text

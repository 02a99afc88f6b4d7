"""The errors that predictions quote, and the published runs that they can be checked against."""

import csv
import subprocess
import sys

import pytest

import simflow
from tests.conftest import ROOT


def bench(collective, gpus, sizes, fabric=None, **settings):
    built = simflow.build_fabric(gpus, **fabric or {})
    return simflow.bench(collective, built, sizes, simflow.Settings(**settings))


def test_the_shipped_runs_keep_their_error_when_their_sites_are_left_out():
    script = [sys.executable, ROOT / "benchmarks/accuracy.py"]
    lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines()
    cells = next(line for line in lines if "every healthy run" in line).split("|")[3:6]
    errors = [float(cell.partition("%")[0]) for cell in cells]
    assert all(0 < error < most for error, most in zip(errors, (30, 20, 6), strict=True)), errors


def test_every_shipped_run_names_its_source():
    with (ROOT / "measurements/published/runs.csv").open() as file:
        runs = list(csv.DictReader(file))
    assert len(runs) > 80
    assert all(run["source"] for run in runs)


def test_the_band_holds_a_measured_run():
    rows = simflow.compare(ROOT / "measurements/h100_4x8_allreduce.csv").runs[0].rows
    assert all(row.expected_error < row.expected_error_p90 for row in rows)
    assert sum(abs(row.error) <= row.expected_error_p90 for row in rows) >= 0.9 * len(rows)
    assert rows[-1].expected_error_p90 <= 0.15


def test_the_band_widens_with_scale():
    def p90(gpus, size):
        return bench("allreduce", gpus, [size]).rows[0].expected_error_p90

    assert p90(32, "256M") == p90(512, "16G") < p90(512, "256M")
    assert p90(512, "16G") < p90(2048, "16G") < p90(4096, "16G")


@pytest.mark.parametrize(
    ("collective", "size", "fabric", "settings", "note"),
    [
        ("allreduce", "1M", {"gpu_type": "B200"}, {"algo": "sharp"}, "no size of 1-64 MiB"),
        ("allreduce", "8G", {}, {"algo": "sharp"}, "no GPU like the H100"),
        ("allgather", "1M", {"gpus_per_server": 1}, {"algo": "pat"}, "no run of pat"),
        ("reduce", "1G", {}, {}, "no measurement of reduce"),
        ("allreduce", "1G", {}, {"slow_nic": ["0=0.5"]}, "No measured cluster has faults"),
        ("allreduce", "1G", {"sites": 2}, {}, "links this long"),
        ("allreduce", "1G", {"gpu_type": "910B"}, {}, "No published run determines gpu.other"),
    ],
)
def test_no_error_is_quoted_for_what_was_not_measured(collective, size, fabric, settings, note):
    result = bench(collective, 32, [size], fabric, **settings)
    assert (result.rows[0].expected_error, result.rows[0].expected_error_p90) == (None, None)
    assert note in " ".join(result.warnings)

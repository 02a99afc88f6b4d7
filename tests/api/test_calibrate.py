import tomllib
from pathlib import Path

import numpy as np
import pytest

import simflow
from simflow.hardware.profiles import flattened, load_profile
from simflow.units import size_ladder
from tests.measure.simulated_logs import log_text

TRUE_SITE = """
[gpu.hopper]
launch_us = 12
flag_hop_us = 1.1
nvlink_efficiency = 0.9
[network.ib]
latency_us = 9
efficiency = 0.85
"""


def site_log(name, gpus, noise=0.01, **options):
    Path("true.toml").write_text(TRUE_SITE)
    fabric, settings = simflow.build_fabric(gpus, **options), simflow.Settings(profile="true.toml")
    rows = simflow.bench("allgather", fabric, size_ladder("1K", "8G"), settings).rows
    scatter = np.random.default_rng(gpus).normal(1, noise, len(rows))
    lines = [f"{row.bytes},{row.time_us * each}" for row, each in zip(rows, scatter, strict=True)]
    Path(name).write_text(
        "\n".join([f"# collective: allgather\n# gpus: {gpus}\nbytes,time_us", *lines])
    )


def test_it_recovers_a_sites_constants_and_predicts_a_larger_run(cli):
    for gpus in (2, 8, 16, 64):  # Two sizes of ring in a server tell its launch from its hops.
        site_log(f"{gpus}.csv", gpus)
    result = cli("calibrate 2.csv 8.csv 16.csv -o site.toml --json").json
    assert result["error_after"] < 0.02 < 0.1 < result["error_before"]
    written = tomllib.loads(Path("site.toml").read_text())
    assert written.pop("format_version") == 2
    assert len([*flattened(written)]) <= 16
    fitted, true = load_profile("site.toml"), load_profile("true.toml")
    for key in ("gpu.hopper.nvlink_efficiency", "gpu.hopper.launch_us", "network.ib.latency_us"):
        assert fitted.value(key) == pytest.approx(true.value(key), rel=0.15)
    (run,) = cli("compare 64.csv --profile site.toml --json").json["runs"]
    assert run["median_abs_error"] < 0.03


def test_one_server_cannot_determine_the_network(cli):
    site_log("8.csv", 8)
    outcome = cli("calibrate 8.csv -o site.toml")
    assert "cannot determine" in outcome.err
    assert "network.ib.efficiency" in outcome.err
    assert "network" not in tomllib.loads(Path("site.toml").read_text())


def test_nics_that_limit_nothing_keep_their_efficiency(cli):
    Path("run.log").write_text(log_text(16, "allreduce", slowdown=1.2))
    Path("one.log").write_text(log_text(8, "allreduce", slowdown=1.2))
    constants = {
        each["key"]: each
        for each in cli("calibrate run.log one.log -o s.toml --json").json["constants"]
    }
    nics = constants["network.ib.efficiency"]
    assert (nics["after"], nics["determined"]) == (nics["before"], False)


def test_times_in_the_wrong_unit_are_refused(cli):
    Path("run.log").write_text(log_text(16, slowdown=0.1))
    outcome = cli("calibrate run.log -o site.toml")
    assert (outcome.code, "times are in microseconds" in outcome.err) == (2, True)


def test_it_warns_before_it_fits_a_fault(cli):
    site_log("16.csv", 16, nics_per_server=2)
    warnings = " ".join(cli("calibrate 16.csv -o site.toml --json").json["warnings"])
    assert "may be a fault" in warnings


def test_the_reported_error_is_of_sizes_left_out(cli):
    site_log("8.csv", 8, noise=0.1)
    after = cli("calibrate 8.csv -o site.toml --json").json["error_after"]
    (run,) = cli("compare 8.csv --profile site.toml --json").json["runs"]
    assert after > run["median_abs_error"]


def test_a_profile_for_other_hardware_is_not_used_in_silence(cli):
    Path("site.toml").write_text(TRUE_SITE)
    outcome = cli("bench allreduce --gpus 8 --gpu-type A100 --size 1G --profile site.toml")
    assert "no [gpu.ampere]" in outcome.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets no constant"),
        ("format_version = 3", "line 1: format_version is '3'"),
        ("[network.ib]\nefficiency = 1.5", "line 2: network.ib.efficiency is '1.5'"),
        ("[gpu.hopper]\nlaunch = 3", "line 2: unknown key 'gpu.hopper.launch'"),
        ("[gpu.pascal]\nlaunch_us = 3", "pascal"),
    ],
)
def test_bad_profiles(cli, text, message):
    Path("site.toml").write_text(text)
    outcome = cli("bench allreduce --gpus 8 --profile site.toml")
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("calibrate few.csv -o site.toml", "the logs hold 2 sizes"),
        ("calibrate few.csv other.csv -o site.toml", "several GPU generations (ampere, hopper)"),
        ("calibrate few.csv -o site.txt", "must end in .toml"),
    ],
)
def test_bad_calibrations_write_nothing(cli, line, message):
    table = "# collective: allreduce\n# gpus: 8\nbytes,time_us\n8,20\n1M,40\n"
    Path("few.csv").write_text(table)
    Path("other.csv").write_text("# gpu_type: A100\n" + table)
    outcome = cli(line)
    assert outcome.code == 2
    assert message in outcome.err
    assert not list(Path().glob("site*"))


def test_compare_and_calibrate_simulate_on_the_engine_that_is_asked_for(cli):
    sizes = "-b 16M -e 1G -f 2"
    Path("run.log").write_text(cli(f"bench allreduce --gpus 40 {sizes} --engine steps").out)
    errors = {}
    for engine in ("steps", "streams"):
        (run,) = cli(f"compare run.log --engine {engine} --json").json["runs"]
        fit = cli(f"calibrate run.log --engine {engine} -o {engine}.toml --json").json
        errors[engine] = run["median_abs_error"], fit["error_before"]
    assert max(errors["steps"]) < 1e-4 < 1e-3 < min(errors["streams"])

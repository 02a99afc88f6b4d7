import io
import sys
from pathlib import Path

import pytest

import simflow
from simflow.hardware.profiles import changes_from_built_in, load_profile
from simflow.measure.calibration.training import fitted_efficiency, with_efficiency
from simflow.training.setup import training_setup
from tests.jobs import predicted
from tests.measure.simulated_logs import log_text

KEY = "gpu.hopper.compute_efficiency"
OPTIONS = {"layers": 4, "hidden": 4096, "heads": 32, "seq": 2048, "gpus": 8, "global_batch": 64}
JOB = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in OPTIONS.items())
TABLE = """------------ arguments ------------
  bf16 ............................ True
  global_batch_size ............... 128
  hidden_size ..................... 4096
  micro_batch_size ................ 1
  num_attention_heads ............. 32
  num_layers ...................... 4
  seq_length ...................... 2048
  tensor_model_parallel_size ...... 2
  world_size ...................... 8
--------- end of arguments ---------
"""


def iterations(time_s):
    return "".join(
        f" iteration {number}/ 100 | elapsed time per iteration (ms): {time_s * 1e3:.1f} |"
        " global batch size: 64 |\n"
        for number in range(1, 6)
    )


@pytest.fixture(scope="module")
def usual_s():
    return simflow.train(**OPTIONS).step_time_s


@pytest.mark.parametrize("efficiency", [0.15, 0.8, 1.0, 2.5])
@pytest.mark.parametrize("layout", [{"zero": 3}, {"tp": 2, "pp": 2, "schedule": "zb-1p"}])
def test_the_fit_recovers_an_efficiency_and_leaves_the_cluster_alone(layout, efficiency):
    setup = training_setup(None, None, OPTIONS | layout)
    before_s = predicted(setup).step_time_s
    measured_s = predicted(with_efficiency(setup, efficiency)).step_time_s
    assert fitted_efficiency(setup, measured_s) == pytest.approx(efficiency, rel=2e-3)
    assert simflow.train(**OPTIONS | layout).step_time_s == before_s


def test_the_profile_meets_the_step_and_keeps_other_constants(cli, usual_s):
    Path("old.toml").write_text("[network.ib]\nlatency_us = 7.12345\n")
    line = f"calibrate {JOB} --step-time {1.2 * usual_s} --profile old.toml -o site.toml"
    result = cli(f"{line} --json").json
    assert result["error_before"] == pytest.approx(1 - 1 / 1.2)
    assert result["error_after"] < 1e-3
    fitted = changes_from_built_in(load_profile(result["path"]))
    assert fitted == {"network.ib.latency_us": 7.12345, KEY: result["constants"][0]["after"]}
    again = cli(f"train {JOB} --profile site.toml --json").json
    assert again["step_time_s"] == pytest.approx(1.2 * usual_s, rel=1e-3)
    assert "the very step that was fitted" in cli(line).out


def test_calibrating_collectives_keeps_the_efficiency(cli):
    Path("old.toml").write_text("[gpu.hopper]\ncompute_efficiency = 0.8123\n")
    Path("run.log").write_text(log_text(8, "allreduce", slowdown=1.1))
    assert cli("calibrate run.log --profile old.toml -o site.toml").code == 0
    assert load_profile("site.toml").value(KEY) == 0.8123


def test_a_logs_arguments_supply_the_options_not_given(cli, usual_s):
    Path("run.log").write_text(TABLE + iterations(1.5 * usual_s))
    result = cli("calibrate run.log --pp 2 -o site.toml --json").json
    assert result["measured_s"] == pytest.approx(1.5 * usual_s, abs=1e-4)
    assert [result["job"][name] for name in ("tp", "pp", "dp", "global_batch")] == [2, 2, 2, 64]
    other = cli("calibrate run.log --tp 1 --global-batch 32 -o site.toml --json").json
    assert other["job"]["dp"] == 8
    assert "The log's global batch is 64, but the job's is 32" in " ".join(other["warnings"])


def test_a_log_with_no_arguments_may_come_from_stdin(cli, usual_s, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(iterations(usual_s).encode())))
    result = cli(f"calibrate - {JOB.removesuffix(' --global-batch 64')} -o site.toml --json").json
    assert result["constants"][0]["after"] == pytest.approx(1, abs=0.01)


def test_an_unusual_efficiency_and_a_step_of_communication_get_warnings(tmp_path):
    slow = OPTIONS | {"gpus_per_server": 1, "nic": "10Gbps"}
    setup = training_setup(None, None, slow)
    measured_s = predicted(with_efficiency(setup, 0.5)).step_time_s
    warnings = " ".join(simflow.calibrate_step(measured_s, tmp_path / "a.toml", **slow).warnings)
    assert "is unusual" in warnings
    assert "Communication is" in warnings


@pytest.mark.parametrize("precision", ["fp8", "mxfp8", "nvfp4"])
def test_a_low_precision_step_may_pass_the_bf16_peak(tmp_path, precision):
    job = {"layers": 2, "hidden": 16384, "heads": 128, "seq": 2048, "micro_batch": 8, "gpus": 1}
    job |= {"global_batch": 256, "gpu_type": "B200", "precision": precision, "stack": "tuned"}
    step = simflow.train(**job)
    measured_s = step.mfu * step.step_time_s / 1.05
    fit = simflow.calibrate_step(measured_s, tmp_path / "a.toml", **job)
    assert fit.error_after < 0.01


def test_a_step_beyond_the_gpus_peak_is_refused(tmp_path):
    alone = OPTIONS | {"gpus": 1, "gpu_type": "A100"}
    step = simflow.train(**alone)
    with pytest.raises(simflow.InputError, match="over the A100's peak"):
        simflow.calibrate_step(0.98 * step.mfu * step.step_time_s, tmp_path / "a.toml", **alone)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "no measurement was given"),
        (f"{JOB} --step-time 900", "milliseconds"),
        (f"{JOB} --step-time 1ms", "no plausible compute efficiency"),
        (f"{JOB} --step-time 1 --gpus-per-server 1 --nic 1Gbps", "no plausible compute efficiency"),
        (f"{JOB} --step-time 0", "--step-time is '0'"),
        (f"{JOB} --step-time nan", "--step-time is 'nan'"),
        (f"{JOB} --step-time 1 --profile simai", "no constant to fit"),
        (f"{JOB} --step-time 1 --profile site.toml", "also an input"),
        (f"{JOB} --step-time 1 --collective allreduce", "--collective is for nccl-tests"),
        ("--step-time 1", "no model was given"),
        ("train.log --step-time 1", "both a log and --step-time"),
        ("train.log nccl.log", "cannot go with logs of other kinds"),
        ("train.log last_rank.log", "2 training logs"),
        ("last_rank.log", "no table of arguments"),
        (f"nccl.log {JOB}", "this is not a training log"),
        (f"missing.log {JOB}", "missing.log: cannot read it"),
    ],
)
def test_bad_input_gets_one_error_and_keeps_the_old_profile(cli, flags, message):
    Path("train.log").write_text(TABLE + iterations(1))
    Path("last_rank.log").write_text(iterations(1))
    Path("nccl.log").write_text("bytes,time_us\n8,10\n")
    Path("site.toml").write_text("kept\n")
    outcome = cli(f"calibrate {flags} -o site.toml")
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert Path("site.toml").read_text() == "kept\n"

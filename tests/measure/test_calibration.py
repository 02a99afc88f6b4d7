"""The slopes of a fit, and the choices of NCCL that it learns."""

from pathlib import Path

import numpy as np
import pytest

import simflow
from simflow.engine.cluster import Cluster
from simflow.measure.calibration.slopes import slopes_of
from simflow.measure.curve import Curve
from simflow.names import Collective
from simflow.workload.benchmark import benchmark_members

SIZES = [1 << power for power in range(10, 33)]


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "alltoall", "broadcast"])
def test_slopes_match_a_step_in_each_constant(collective):
    cluster = Cluster(simflow.build_fabric(32), simflow.Settings())
    members, sizes = benchmark_members(np.arange(32, dtype=np.int32)[None]), np.array(SIZES[::3])
    curve, profile = Curve(cluster, members, Collective(collective), sizes, sizes), cluster.profile
    values = {key: value for key, value in profile.values().items() if value}
    stepped = [profile.with_values({key: value * np.exp(-0.01)}) for key, value in values.items()]
    plain = np.log([curve.simulated_us() / curve.simulated_us(each) for each in stepped]).T / 0.01
    assert np.abs(plain).max() > 0.5
    assert slopes_of([curve], profile, list(values)) == pytest.approx(plain, abs=0.03)


def write_log(cli, name, options, tuning_lines=""):
    table = cli(f"bench allreduce --gpus 16 -b 1K -e 4G {options}").out.splitlines(keepends=True)
    kept = [line for line in table if "set by environment" not in line]
    first_row = next(index for index, line in enumerate(kept) if not line.startswith("#"))
    Path(name).write_text("".join([*kept[:first_row], tuning_lines, *kept[first_row:]]))


def chosen(cli, options):
    rows = cli(f"bench allreduce {options} --profile site.toml --json").json["rows"]
    return [(row["algorithm"], row["protocol"]) for row in rows]


@pytest.mark.parametrize(
    "line",
    [
        "{} Bytes -> Algo 1 proto 2 time 12.5",
        "AllReduce: {} Bytes -> Algo RING proto SIMPLE channel{{Lo..Hi}}={{0..15}}",
    ],
)
def test_tuning_lines_state_the_choices(cli, line):
    lines = "".join(f"server0:1:1 [0] NCCL INFO {line.format(size)}\n" for size in SIZES)
    write_log(cli, "run.log", "--algo ring --proto simple", lines)
    result = cli("calibrate run.log -o site.toml --json").json
    assert [each["evidence"] for each in result["choices"]] == ["log"]
    assert result["error_after"] < 0.005
    assert set(chosen(cli, "--gpus 16 -b 1K -e 16G")) == {("ring", "simple")}
    assert chosen(cli, "--gpus 24 --size 1K") == [("tree", "ll")]
    assert chosen(cli, "--gpus 16 --size 1K --proto ll") == [("tree", "ll")]


def test_the_curve_shows_a_choice_that_no_constant_explains(cli):
    write_log(cli, "run.log", "--algo ring,tree")
    truth = cli("bench allreduce --gpus 16 --size 64M --size 4G --algo ring,tree --json").json
    assert "best match" in cli("calibrate run.log -o site.toml").out
    expected = [(row["algorithm"], row["protocol"]) for row in truth["rows"]]
    assert chosen(cli, "--gpus 16 --size 64M --size 4G") == expected


def test_a_run_that_follows_the_tuner_or_is_forced_teaches_no_choice(cli):
    write_log(cli, "usual.log", "")
    Path("forced.log").write_text(cli("bench allreduce --gpus 8 -b 1K -e 4G --algo ring").out)
    assert cli("calibrate usual.log forced.log -o site.toml --json").json["choices"] == []


def test_one_profile_fits_several_collectives_and_scales(cli):
    Path("true.toml").write_text(
        "format_version = 2\n[gpu.hopper]\nlaunch_us = 9\n[network.ib]\nlatency_us = 7\n"
        "efficiency = 0.85\n[host]\ntransfer_setup_us = 2\nlate_us = 14"
    )
    runs = {"a": "allreduce --gpus 16", "b": "allgather --gpus 64", "c": "alltoall --gpus 32"}
    for name, run in runs.items():
        Path(f"{name}.log").write_text(cli(f"bench {run} -b 1K -e 4G --profile true.toml").out)
    result = cli("calibrate a.log b.log c.log -o site.toml --json").json
    assert result["error_after"] < 0.01 < 0.1 < result["error_before"]
    true, fitted = (
        [
            row["time_us"]
            for row in cli(
                f"bench allreduce --gpus 256 -b 1K -e 4G -f 8 --json --profile {name}"
            ).json["rows"]
        ]
        for name in ("true.toml", "site.toml")
    )
    # These runs cannot tell a tree's network latency from its other delays, and 256 GPUs can.
    assert fitted[:4] == pytest.approx(true[:4], rel=0.15)
    assert fitted[4:] == pytest.approx(true[4:], rel=0.05)

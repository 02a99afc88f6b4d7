"""Files that release 3c8f4c3 wrote, or read. They are never regenerated: users hold such files."""

import json
import shutil
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import simflow
from simflow.hardware.gpus import load_gpu_type
from simflow.hardware.profiles import flattened, load_profile


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("3c8f4c3"), tmp_path / "stored"))


def test_every_constant_of_a_profile_is_read():
    for name in ("site.toml", "training.toml"):
        stored = dict(flattened(tomllib.loads(Path(name).read_text())))
        assert stored.pop("format_version") == 1
        assert stored
        assert {key: load_profile(name).value(key) for key in stored} == stored


def test_profiles_of_both_kinds_change_their_predictions():
    def bench_us(profile):
        settings = simflow.Settings(profile=profile)
        return (
            simflow.bench("allreduce", simflow.build_fabric(32), ["1M"], settings).rows[0].time_us
        )

    def step_s(profile):
        job = {"model": "llama3-8b", "gpus": 8, "seq": 4096, "global_batch": 32, "zero": 1}
        return simflow.train(None, simflow.Settings(profile=profile), **job).step_time_s

    assert bench_us("site.toml") != bench_us("nccl")
    assert step_s("training.toml") == pytest.approx(2.2, rel=0.1)
    assert step_s("training.toml") != step_s("nccl")


def test_a_topology_opens_with_all_of_its_sidecar():
    fabric = simflow.read_topology("topology")
    summary = simflow.summarize(fabric)
    assert (summary.gpus, summary.gpus_per_server, summary.gpu_type) == (16, 4, "GH200")
    assert (summary.links, summary.nics, summary.nic_kind, summary.intra) == (41, 8, "roce", "mesh")
    simflow.write_topology(fabric, "again")
    assert Path("again").read_text() == Path("topology").read_text()


def test_a_gpu_file_and_the_sidecar_that_holds_it_agree():
    for gpu in (load_gpu_type("gpu.toml"), simflow.read_topology("own_gpu_topology").gpu_type):
        assert (gpu.name, gpu.architecture, gpu.nvlink, gpu.memory_gib) == (
            "Mine",
            "ampere",
            1600,
            64,
        )


def test_a_workload_runs_on_the_stored_topology():
    result = simflow.run(simflow.read_workload("workload.txt"), simflow.read_topology("topology"))
    found = [(op.collective, op.group_size, op.bytes) for op in result.ops]
    assert found == [("allgather", 4, 1 << 20), ("allgather", 4, 64 << 20)]


def _stored_cases():
    with closing(sqlite3.connect("sweep/cases.sqlite")) as database:
        return set(database.execute("SELECT * FROM cases"))


def test_a_sweep_goes_on_in_its_folder_and_loses_nothing():
    before, old = _stored_cases(), pd.read_parquet("sweep/results.parquet")
    assert len(before) == 6
    result = simflow.sweep("matrix.yaml", "sweep")
    assert result.resumed == 0
    assert "6 results from another release" in " ".join(result.warnings)
    assert before < _stored_cases()
    new = result.to_frame()
    assert new.dtypes[old.columns].equals(old.dtypes)
    # Llama 3 8B nearly fills its GPUs, and that release's headroom was too large.
    assert list(new["status"]) == [*old["status"][:2], "ok", *old["status"][3:]]
    assert np.array_equal(new["time_us"].isna(), old["time_us"].isna())
    assert simflow.sweep("matrix.yaml", "sweep").resumed == 6


def test_a_profile_keeps_its_fit():
    """`site_times.json` has what the release predicted under that profile."""
    settings = simflow.Settings(profile="site.toml")
    for collective, gpus, options, times_us in json.loads(Path("site_times.json").read_text()):
        fabric = simflow.build_fabric(gpus, **options)
        rows = simflow.bench(collective, fabric, ["8K", "1M", "64M", "4G"], settings).rows
        assert [row.time_us for row in rows] == pytest.approx(times_us, rel=1e-6)

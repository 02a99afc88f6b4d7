"""Merged streams slow each other as all of them would."""

import random

import pytest

import simflow
from simflow import Settings
from simflow.engine.backends import streams

HEADER = (
    "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 4 ep: 4 pp: 1 vpp: 1 ga: 1 "
    "all_gpus: 64 checkpoints: 0 checkpoint_initiates: 0 pp_comm: 0"
)
SETTINGS = [
    {},
    {"algo": "tree"},
    {"routing": "adaptive"},
    {"placement": "random"},
    {"fail_fraction": 0.05, "slow_nic": "9=0.3"},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("family", ["rail", "non-rail"])
def test_the_times_are_those_of_all_streams(tmp_path, monkeypatch, settings, family):
    rng = random.Random(0)

    def column(collective):
        return f"{rng.randint(1000, 90_000)} {collective} {rng.randint(1 << 24, 1 << 26)}"

    collectives = "ALLGATHER", "ALLTOALL_EP", "ALLREDUCE"
    rows = [f"l{row} -1 {' '.join(map(column, collectives))} 0" for row in range(8)]
    rows += [row.replace("ALLTOALL_EP", "REDUCESCATTER") for row in rows]
    (path := tmp_path / "w.txt").write_text("\n".join([HEADER, str(len(rows)), *rows]))
    fabric = simflow.build_fabric(64, switch_ports=16, oversubscription=2, family=family)
    times_us = []
    for in_full in (0, 1000):
        monkeypatch.setattr(streams, "_MEETINGS_SOLVED_IN_FULL", in_full)
        ops = simflow.run(simflow.read_workload(path), fabric, Settings(**settings)).ops
        times_us.append([op.time_us for op in ops])
    assert any("overlapping" in op.bottleneck for op in ops)
    assert times_us[0] == pytest.approx(times_us[1], rel=1e-9)

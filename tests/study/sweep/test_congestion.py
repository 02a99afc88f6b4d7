"""The packet engine's keys in a matrix, and in the commands that run many simulations."""

from pathlib import Path

import pytest

import simflow
from simflow.engine.backends import packets
from tests.study.sweeps import rows_of, swept

SERVERS = {"gpus_per_server": 4, "family": "non-rail", "switch_ports": 8, "nic_kind": "roce"}
SPEC = f"spec: { {'collective': 'alltoall', 'size': '8M', 'gpus': 16} | SERVERS }\n"
EARLY_MARKS = {"KMIN_MAP": "1 400Gbps 20", "KMAX_MAP": "80"}


def test_keys_give_what_bench_gives(tmp_path):
    _, (fair, *rows) = swept(
        tmp_path,
        f"""{SPEC}products:
        - {{}}
        - {{engine: packets, KMIN_MAP: 1 400Gbps 20, kmax-map: 80, RP_TIMER: [5, 900]}}
        - {{engine: packets, congestion: {EARLY_MARKS}, RP_TIMER: 5}}""",
    )
    assert (fair["status"], fair["marks"]) == ("ok", "")
    assert rows[0]["time_us"] != rows[1]["time_us"]
    for row in rows:
        keys = EARLY_MARKS | {"RP_TIMER": row["RP_TIMER"]}
        settings = simflow.Settings(engine="packets", congestion=keys)
        alone = simflow.bench("alltoall", simflow.build_fabric(16, **SERVERS), ["8M"], settings)
        assert float(row["time_us"]) == alone.rows[0].time_us
        counts = [int(row[name]) for name in ("pauses", "marks", "drops")]
        assert counts == [alone.pauses, alone.marks, alone.drops]


def test_options_fill_in_and_never_override(cli):
    Path("my.conf").write_text("CC_MODE 1\nKMIN_MAP 20\n")
    Path("m.yaml").write_text(f"{SPEC}products: [{{conf: my.conf}}, {{KMIN_MAP: 20, CC_MODE: 1}}]")
    flags = "--engine packets --congestion KMAX_MAP=80"
    plain = rows_of(cli(f"sweep m.yaml {flags} -o a --json").json["path"])
    report = cli(f"sweep m.yaml {flags} --congestion KMIN_MAP=70 --cc hpcc -o b --json").json
    assert rows_of(report["path"]) == plain
    assert all(int(row["marks"]) for row in plain)
    assert "No case took --cc" in report["warnings"][0]


def test_bad_keys_make_a_case_invalid(tmp_path):
    (tmp_path / "my.conf").write_text("CC_MODE 1\nRP_TIMER soon\n")
    text = (
        f"{SPEC}products: [{{conf: [my.conf, no.conf]}}, {{RP_TIMER: 0}}, {{cc: hpcc, CC_MODE: 1}}]"
    )
    result, rows = swept(tmp_path, text, engine="packets")
    causes = ("my.conf, line 2: RP_TIMER", "no.conf: cannot read", "RP_TIMER is '0'", "both cc")
    assert result.invalid == 4
    assert all(cause in row["reason"] for cause, row in zip(causes, rows, strict=True))


def test_no_result_replaces_a_conf(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/timings.csv").write_text("CC_MODE 1\n")
    with pytest.raises(simflow.InputError, match="also an input"):
        swept(tmp_path, f"{SPEC}products: [{{conf: out/timings.csv}}]")


@pytest.mark.parametrize(
    ("own", "option"),
    [("cc: hpcc", "--cc"), ("conf: a", "--conf"), ("rp_timer: 5", "--congestion RP_TIMER=")],
)
def test_a_job_of_share_cannot_set_them(cli, own, option):
    Path("j.yaml").write_text(f"products: [{{collective: allreduce, size: 1M, gpus: 16, {own}}}]")
    outcome = cli("share j.yaml --gpus 32 --engine packets")
    assert outcome.code == 2
    assert f"is the same for all jobs. Give it as an option: {option}" in outcome.err


JOB = "--layers 2 --hidden 512 --heads 8 --seq 512 --vocab 1024 --global-batch 4"


@pytest.mark.parametrize(
    ("command", "time_of"),
    [
        ("share j.yaml", lambda result: result["jobs"][0]["alone_us"]),
        (f"plan {JOB} --top 1 --tp 2", lambda result: result["plans"][0]["step_time_s"]),
        (
            "compare m.csv --collective allreduce",
            lambda result: result["runs"][0]["rows"][-1]["simulated_us"],
        ),
    ],
    ids=["share", "plan", "compare"],
)
def test_a_lossy_conf_slows_other_commands(cli, command, time_of):
    Path("j.yaml").write_text("products: [{collective: allreduce, size: 1M, gpus: 2}]")
    Path("m.csv").write_text("bytes,time_us\n1K,20\n1M,70\n")
    Path("lossy.conf").write_text("ERROR_RATE_PER_LINK 0.02\n")
    command += " --gpus 2 --gpus-per-server 1 --gpu-type H100 --engine packets --json"
    assert time_of(cli(f"{command} --conf lossy.conf").json) > 1.2 * time_of(cli(command).json)


def test_plan_says_when_packets_refuse_a_layout(cli, monkeypatch):
    monkeypatch.setattr(packets, "MAX_CROSSINGS", 5000)
    command = f"plan {JOB} --gpus 2 --gpus-per-server 1 --engine packets --json"
    assert "that may be faster" in " ".join(cli(command).json["warnings"])

import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest

import simflow
from simflow import InputError
from simflow.api import calibrate
from simflow.study.sweep import backlog, identity
from simflow.study.sweep import inputs as shared
from simflow.study.sweep import runner as tasks
from simflow.study.sweep.store import opened_store
from tests.study.sweeps import FILE_IDS, TINY, matrix_with_files, rows_of, swept, write_input

JOB = {"layers": 4, "hidden": 512, "heads": 8, "seq": 512}
BENCH = "spec: {collective: allreduce, gpus: 8, size: [1K, 2K]}"


def test_each_command_gives_what_it_gives_alone(tmp_path):
    write_input(tmp_path, "workload")
    result, (train, bench, run) = swept(
        tmp_path,
        f"""products:
        - {{{TINY}, gpus: 16, pp: 2, imbalance: 2}}
        - {{collective: all_gather, size: 1M, gpus: 16, algo: ring}}
        - {{workload: step.txt}}""",
    )
    step = simflow.train(**JOB, gpus=16, pp=2, imbalance=2)
    assert float(train["step_time_s"]) == step.step_time_s
    assert train["warnings"] == " ".join(step.warnings)
    ring = simflow.Settings(algo="ring")
    (row,) = simflow.bench("allgather", simflow.build_fabric(16), ["1M"], ring).rows
    assert float(bench["busbw_gbs"]) == row.busbw_gbs
    alone = simflow.run(simflow.read_workload(tmp_path / "step.txt"))
    assert float(run["total_us"]) == alone.total_us
    frame = result.to_frame()
    assert (list(frame), frame["step_time_s"][0]) == (list(train), step.step_time_s)


def test_faults_and_placement_come_as_text(tmp_path):
    write_input(tmp_path, "placement")
    given = {"slow_nic": "0=0.5 1=0.25", "fail_nic": "2", "placement": tmp_path / "hosts"}
    _, (healthy, hurt, cut) = swept(
        tmp_path,
        """spec: {collective: alltoall, size: 1G, gpus: 32, placement: hosts}\nproducts:
        - {}
        - {slow-nic: [[0=0.5, 1=0.25]], fail_nic: 2}
        - {fail_link: 0-1}""",
    )
    (row,) = simflow.bench(
        "alltoall", simflow.build_fabric(32), ["1G"], simflow.Settings(**given)
    ).rows
    assert float(hurt["time_us"]) == row.time_us > float(healthy["time_us"])
    assert (hurt["slow_nic"], cut["status"]) == ("0=0.5 1=0.25", "invalid")
    assert "no link between nodes 0 and 1" in cut["reason"]


def test_one_bad_case_stops_no_other_and_a_failed_one_is_tried_again(tmp_path, monkeypatch):
    text = f"""products:
    - {{{TINY}, gpus: 8, tp: [3, x, 2]}}
    - {{model: llama3-70b, gpus: 8}}
    - {{collective: allreduce, size: 1M, gpus: 8}}
    - {{collective: allreduce, size: 1M, tp: 2}}
    - {{workload: missing.txt}}"""
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "bench_result", lambda *_: 1 / 0)
        result, rows = swept(tmp_path, text)
    assert [row["status"] for row in rows] == [
        *("invalid", "invalid", "ok", "oom", "failed", "invalid", "invalid")
    ]
    said = ("TP x PP = 3", "tp is 'x'", "", "GiB", "ZeroDivision", "no option tp", "missing.txt")
    assert all(words in row["reason"] for words, row in zip(said, rows, strict=True))
    assert (result.cases, result.ok, result.oom, result.invalid, result.failed) == (7, 1, 1, 4, 1)
    result, rows = swept(tmp_path, text)
    assert (result.resumed, rows[4]["status"]) == (6, "ok")


def test_a_rerun_does_only_what_is_missing_or_changed(tmp_path):
    matrix, out = matrix_with_files(tmp_path), tmp_path / "out"

    def redone():
        ids = [row["id"] for row in rows_of(simflow.sweep(matrix, out).path)]
        timings = zip(ids, rows_of(out / "timings.csv"), strict=True)
        return [name for name, row in timings if row["resumed"] == "False"]

    assert len(redone()) == 14
    assert [row["id"] for row in rows_of(out / "results.csv") if row["reason"]] == ["invalid"]
    first = (out / "results.csv").read_bytes()
    assert (redone(), (out / "results.csv").read_bytes()) == ([], first)
    for key in FILE_IDS:
        write_input(tmp_path, key, is_changed=True)
        assert set(redone()) == {key}
    matrix.write_text(matrix.read_text().replace("pp: [1, 2]", "pp: [3, 2, 1]"))
    assert redone() == ["script"]


def test_results_of_other_code_are_kept_but_not_reused(tmp_path, monkeypatch):
    first, _ = swept(tmp_path, BENCH)
    with monkeypatch.context() as patch:
        patch.setattr("simflow.study.sweep.store.own_identity", lambda: "simflow 99")
        other, _ = swept(tmp_path, BENCH)
    assert other.resumed == 0
    assert f"has {first.ok} results from another release" in other.warnings[-1]
    again, _ = swept(tmp_path, BENCH)
    assert (again.resumed, again.warnings) == (first.ok, first.warnings)


@pytest.mark.parametrize(
    "file", ["simflow/engine/simulate.py", "kernels/maxmin.py", "simflow/data/a.toml"]
)
def test_any_change_of_code_or_constants_changes_the_key(tmp_path, monkeypatch, file):
    monkeypatch.setattr(identity, "_PACKAGES", (tmp_path / "simflow", tmp_path / "kernels"))
    path = tmp_path / file
    path.parent.mkdir(parents=True)
    found = []
    for content in (b"rate = 1\n", b"rate = 1\r\n", b"rate = 2\n"):
        path.write_bytes(content)
        found.append(identity.own_identity.__wrapped__())
    assert found[0] == found[1] != found[2]


def test_what_cases_share_is_made_once_even_if_it_is_refused(tmp_path, monkeypatch):
    makers = {"fabric_of": shared, "read_topology": shared, "calibrate": calibrate}
    for name, module in makers.items():
        monkeypatch.setattr(module, name, Mock(wraps=getattr(module, name)))
    write_input(tmp_path, "calibration")
    result, _ = swept(
        tmp_path,
        """spec: {collective: allreduce, size: [1K, 2K, 4K]}\nproducts:
        - {gpus: 16, nic: 123, calibration: run.log, seed: [1, 2]}
        - {topo: run.log}""",
    )
    assert (result.ok, result.invalid) == (6, 3)
    assert [getattr(module, name).call_count for name, module in makers.items()] == [1, 1, 1]


def test_no_text_becomes_a_formula_in_any_csv(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(1)", "\\t=1", "a\\r=1", "a\\n=1", "\\u3000=1", "\\0=1"]
    values = ", ".join(f'"{text}"' for text in texts)
    rows = "".join(f"- {{{key}: [{values}]}}\n" for key in ("id", "model_size", "tp", "topo"))
    text = f"layout: seq1f1b\nspec: {{{TINY}}}\nproducts:\n{rows}- {{note: {{'=A1': 1}}}}"
    result, rows = swept(tmp_path, text, name=" \n=1")
    assert (rows[0]["id"], result.to_frame()["id"][0]) == ("'=1+1", "=1+1")
    for name in ("results.csv", "timings.csv", "seq1f1b.csv"):
        lines = rows_of(tmp_path / "out" / name)
        cells = [cell for line in lines for pair in line.items() for cell in pair]
        assert len(lines) == len((tmp_path / "out" / name).read_text().splitlines()) - 1 == 37
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    with pytest.raises(InputError, match="unknown key"):
        swept(tmp_path, "spec: {'=A1': 1}")


def test_inputs_read_back_as_they_were_written(tmp_path):
    text = f"spec: {{{TINY}, id: [007], note: [1.10], gpus: 8, pp: 2, vpp: 2, schedule: 1f1b}}"
    result, (row,) = swept(tmp_path, text)
    assert [row[key] for key in ("id", "note", "schedule", "dp")] == ["007", "1.10", "1f1b", "4"]
    schema = pq.read_schema(tmp_path / "out/results.parquet")
    assert (str(schema.field("pp").type), result.ok) == ("int64", 1)
    assert schema.metadata[b"simflow_format_version"] == b"1"


def test_the_shipped_sweep_has_the_columns_of_the_script(cli):
    report = cli("sweep {root}/workloads/seq1f1b_sweep.yaml --html --json").json
    assert (report["path"], report["cases"]) == ("seq1f1b_sweep-results/results.csv", 12)
    assert report["ok"] + report["oom"] == 12
    assert Path(report["html"]).name == "results.html"
    header, *lines = Path("seq1f1b_sweep-results/seq1f1b.csv").read_text().splitlines()
    assert header.startswith("micro_bsz, num_of_batch, seq_length, vpp_size, tp_size, pp_size, ")
    assert lines[0].startswith("1,16,32768,1,8,8,4,30b,uniform_comp,1,")
    assert lines[7] == "1,16,65536,1,8,8,1,30b,none,1,OOM,OOM,OOM,64,OOM"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--html m.yaml", "also an input"),
        ("--html fabric", "also an input"),
        ("--html results.csv -o .", "also another output"),
        ("--html nowhere/page.html", "folder does not exist"),
        ("-o fabric", "this is a file"),
        ("--workers -1", "Give 0 to 512"),
        ("--workers 2 --scheduler tcp://127.0.0.1:1", "only one"),
        ("--dashboard", "Add --workers"),
        ("--layout tidy", "unknown layout"),
    ],
)
def test_bad_options_are_refused_before_any_work(cli, tmp_path, options, said):
    write_input(tmp_path, "topo")
    Path("m.yaml").write_text("spec: {collective: allreduce, size: 1M, topo: fabric}")
    code, out, err = cli(f"sweep m.yaml {options}")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert said in err
    assert not list(tmp_path.rglob("cases.sqlite"))


def test_a_long_sweep_moves_to_workers_and_a_short_one_does_not(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(backlog.Backlog, "run_on_dask", lambda *given: started.append(given[2]))
    monkeypatch.setattr(backlog, "_cores", lambda: 3)
    assert (swept(tmp_path, BENCH, workers=None)[0].ok, started) == (2, [])
    monkeypatch.setattr(backlog, "_TRIAL_S", 0)
    monkeypatch.setattr(backlog, "_WORTH_WORKERS_S", 0)
    swept(tmp_path, BENCH.replace("1K, 2K", "4, 8, 12, 16, 20, 24"), workers=None)
    assert started == [3]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("PRAGMA user_version = 2", "format is 2; this simflow reads up to 1"),
        ("UPDATE cases SET results = '{'", "a case in it is damaged"),
        (None, "not a database"),
    ],
)
def test_a_newer_or_damaged_store_is_refused(tmp_path, change, said):
    store = Path(swept(tmp_path, BENCH)[0].path).with_name("cases.sqlite")
    if change is None:
        store.write_text("Someone else's notes. " * 20)
    else:
        with closing(sqlite3.connect(store)) as database:
            database.executescript(change)
    with pytest.raises(InputError, match=said):
        swept(tmp_path, BENCH)


def test_two_sweeps_cannot_share_a_folder(tmp_path):
    with opened_store(tmp_path), pytest.raises(InputError, match="another sweep is using it"):
        opened_store(tmp_path).__enter__()


def test_a_small_sweep_prints_what_tells_its_cases_apart(cli):
    Path("m.yaml").write_text(f"spec: {{{TINY}, gpus: 8, tp: [1, 3]}}")
    header, first, second, *_ = map(str.split, cli("sweep m.yaml").out.splitlines())
    assert header[:4] == ["case", "tp", "status", "step_time_s"]
    assert first[3] == f"{float(rows_of('m-results/results.csv')[0]['step_time_s']):.3f}"
    assert second == ["2", "3", "invalid"]

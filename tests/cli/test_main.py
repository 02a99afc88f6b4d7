import re
import shlex
import subprocess
import sys
from pathlib import Path

import networkx as nx
import pandas as pd
import pytest

from simflow.names import Collective
from tests.conftest import ROOT
from tests.fabrics import of_wiring

COMMANDS = ["topo", "workload", "run", "bench", "compare", "calibrate", "flows", "train"]
MEASURED = "{root}/measurements/h100_4x8_allreduce.csv"


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_ends_with_an_example(cli, command):
    assert cli(f"{command} --help").out.splitlines()[-1].strip().startswith(f"simflow {command}")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "simflow", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"numba", "numpy", "pandas", "networkx", "pydantic", "scipy"}


def test_each_generating_command_prints_one_that_works(cli):
    for line in ("topo --gpus 16 --nics-per-server 4", "workload --dp 16 allreduce --size 1M"):
        (following,) = (row for row in cli(line).err.splitlines() if row.startswith("Next: "))
        outcome = cli(" ".join(shlex.split(following, comments=True)[2:]))
        assert outcome.code == 0
        assert "allreduce" in outcome.out.replace("_", "")


def test_the_story(cli):
    topology = cli("topo --gpus 2048 --gpu-type H100 --json").json
    assert topology["path"] == "Rail_Opti_SingleToR_2048g_8gps_400Gbps_H100"
    read = cli(f"topo --topo {topology['path']} --json").json
    assert of_wiring(read) == of_wiring(topology)
    assert read["bill"]["items"] == topology["bill"]["items"]
    workload = cli("workload --dp 2048 all_reduce --json").json
    result = cli(f"run {workload['path']} --topo {topology['path']} -o ops.csv --json").json
    assert result["ops"] == cli(f"run {workload['path']} --json").json["ops"]
    assert len(result["ops"]) == workload["ops"] == 6
    assert {op["servers_spanned"] for op in result["ops"]} == {256}
    saved = pd.read_csv("ops.csv")["time_us"].tolist()
    assert saved == pytest.approx([op["time_us"] for op in result["ops"]])
    (run,) = cli(f"compare {MEASURED} --json").json["runs"]
    assert (run["collective"], run["gpus"], run["servers"]) == ("allreduce", 32, 4)
    last = run["rows"][-1]
    assert (last["bytes"], last["measured_us"]) == (16 << 30, 90986)
    assert last["measured_busbw_gbs"] == pytest.approx(365.84, abs=0.01)
    assert last["simulated_us"] == pytest.approx(90986, rel=0.1)


@pytest.mark.parametrize("collective", Collective)
def test_the_bench_table_reads_back_as_a_log(cli, collective):
    table = cli(f"bench {collective} --gpus 16 --gpu-type A100 -b 1M -e 1G -f 32").out
    rows = [line.split() for line in table.splitlines() if not line.startswith("#")]
    assert [len(row) for row in rows] == [13] * 3
    Path("run.log").write_text(table)
    (run,) = cli("compare run.log --json").json["runs"]
    assert (run["collective"], run["servers"], run["gpu_type"]) == (collective, 2, "A100")
    assert run["median_abs_error"] < 1e-3


@pytest.mark.parametrize("topology", sorted(ROOT.glob("topologies/*00")), ids=lambda p: p.name)
@pytest.mark.parametrize("workload", sorted(ROOT.glob("workloads/*32g.txt")), ids=lambda p: p.name)
def test_shipped_examples_run(cli, workload, topology):
    outcome = cli(
        f"run {{root}}/workloads/{workload.name} --topo {{root}}/topologies/{topology.name}"
    )
    assert outcome.code == 0
    assert "link" in outcome.out.lower()


def test_shipped_flows_run(cli):
    flows = cli("flows {root}/workloads/incast_flows.csv --gpus 32 --json").json["flows"]
    assert [flow["src"] for flow in flows] == [8, 16, 24, 9, 2]
    # Three flows of 64 MiB keep one 50 GB/s NIC busy from the start.
    assert flows[2]["finish_us"] == pytest.approx(3 * (64 << 20) / 50_000 + 1)


def test_exported_flows_can_be_replayed(cli):
    cli("bench alltoall --gpus 16 --size 16M --flows flows.csv --traffic-matrix matrix.csv")
    assert (
        len(cli("flows flows.csv --gpus 16 --traffic-matrix again.csv --json").json["flows"]) == 240
    )
    assert Path("again.csv").read_text() == Path("matrix.csv").read_text()
    assert set(pd.read_csv("matrix.csv")["bytes"]) == {1 << 20}


def test_several_sizes_may_follow_one_flag(cli):
    rows = cli("bench --size 1M 2M 3072 allreduce --gpus 8 --json").json["rows"]
    assert [row["bytes"] for row in rows] == [1 << 20, 2 << 20, 3072]


def test_stdout_as_an_output_is_added_to_and_a_closed_pipe_is_no_error(tmp_path):
    command = f"{shlex.quote(sys.executable)} -m simflow workload --dp 8 allreduce"
    script = f"echo kept > log; {command} -o /dev/stdout >> log; {command} --json | true"
    errors = subprocess.run(script, shell=True, cwd=tmp_path, capture_output=True, text=True).stderr
    assert (tmp_path / "log").read_text().startswith("kept\nHYBRID")
    assert "rror" not in errors


def test_graphml_opens_in_networkx(cli):
    cli("topo --gpus 16 --graphml fabric.graphml")
    assert nx.read_graphml("fabric.graphml").number_of_edges() == 32


def test_a_row_name_stays_text(cli):
    cli("workload --dp 16 allreduce --size 1M -o w.txt")
    Path("w.txt").write_text(Path("w.txt").read_text().replace("allreduce_1MiB", "=1+1"))
    assert cli("run w.txt -o ops.csv --flows flows.csv").code == 0
    assert {*pd.read_csv("ops.csv")["name"], *pd.read_csv("flows.csv")["name"]} == {"'=1+1"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("topo", "no fabric was given"),
        ("topo --gpus -8", "--gpus is '-8'"),
        ("topo --gpus 16 --nic 400Gpbs", "--nic: '400Gpbs' is not a link speed"),
        ("topo --gpus 16 --oversubscription nan", "--oversubscription is 'nan'"),
        ("topo --gpus 16 -o missing/fabric", "folder does not exist"),
        ("topo --topo fabric -o fabric", "also an input"),
        ("topo --topo w.txt", "w.txt"),
        ("workload allreduse", "Did you mean allreduce"),
        ("workload allreduce --size 1M -b 8", "--size and -b"),
        ("workload allreduce -o -", "is not an output file"),
        ("bench allreduce --gpus 8 --flows new.csv -o /dev/full", "/dev/full"),
        ("topo --gpus 8 --graphml new.xml -o /dev/full", "/dev/full"),
        ("run w.txt -o w.txt", "also an input"),
        ("run w.txt -o old.csv --flows old.csv", "also another output"),
        ("run w.txt -o old.csv --gpus 8", "all_gpus is 16"),
        ("run w.txt -o old.csv --topo fabric --nic 200", "--nic cannot apply"),
        ("run w.txt -o old.csv --routing fast", "--routing is 'fast'"),
        ("run w.txt -o old.csv --profile site", "unknown profile 'site'"),
        ("run missing.txt -o new.csv", "missing.txt: cannot read it"),
        ("bench allreduce --topo fabric --gpus 8", "has 16 GPUs, but --gpus is 8"),
        ("bench allreduce --gpus 8 -b 1G -e 1M", "cannot step from 1 GiB up to 1 MiB"),
        ("bench allreduce --gpus 8 -f 1", "Give -f a number above 1"),
        ("bench alltoall --gpus 8192 --size 1G --flows new.csv", "flows to export, over the limit"),
        ("compare old.csv", "old.csv"),
        (f"compare {MEASURED} --topo fabric", "the run has 32 ranks, but fabric has 16"),
        ("flows {root}/workloads/incast_flows.csv --gpus 16 -o old.csv", "line 3: src is '16'"),
    ],
)
def test_bad_input_gets_one_error_and_changes_no_file(cli, line, message):
    cli("topo --gpus 16 -o fabric")
    cli("workload --dp 16 allreduce -o w.txt")
    Path("old.csv").write_text("kept\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = cli(line)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "command",
    [
        "bench allreduce --gpus 16 --size 1M",
        "train --model llama3-8b --gpus 16",
        "flows {0}/flows.csv --gpus 16 -o {0}/out.csv",
    ],
)
def test_a_simulation_imports_only_the_libraries_that_it_uses(command, tmp_path):
    (tmp_path / "flows.csv").write_text("src,dst,bytes\n0,8,1024\n")
    command = command.format(tmp_path)
    arguments = [sys.executable, "-X", "importtime", "-m", "simflow", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert " numba\n" in done.stderr
    assert not re.search(r"\| +(pandas|networkx|plotly|distributed|jinja2)\n", done.stderr)

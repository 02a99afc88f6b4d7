from pathlib import Path

import networkx as nx
import pytest

from benchmarks.planted_faults import dump_text
from tests.sites import small_site

DUMP = "--topo dump.txt --gpus-per-server 2"


@pytest.fixture(autouse=True)
def dump(tmp_path):
    (tmp_path / "dump.txt").write_text(dump_text(small_site().cables()))


def row(cli, options):
    return cli(f"bench allgather --size 4G --json {options}").json["rows"][0]


@pytest.mark.parametrize(
    ("by_name", "by_id"),
    [
        ("--slow-nic node0002:mlx5_1=0.25", "--slow-nic 3=0.25"),
        ("--slow-gpu NODE0002:1=0.1", "--slow-gpu 3=0.1"),
        ("--slow-switch spine02=0.25", "--slow-switch 57=0.25"),
        ("--degrade-link leaf01-0-spine01=0.1", "--degrade-link 48-56=0.1"),
    ],
)
def test_a_fault_by_name_is_the_fault_by_id(cli, by_name, by_id):
    named, numbered, healthy = (row(cli, f"{DUMP} {each}") for each in (by_name, by_id, ""))
    assert named["time_us"] == numbered["time_us"] > healthy["time_us"]


def test_messages_name_the_parts(cli):
    assert "node0002:mlx5_1" in row(cli, f"{DUMP} --slow-nic 3=0.25")["bottleneck"]
    outcome = cli(f"bench allreduce {DUMP} --fail-switch spine2")
    assert outcome.code == 2
    assert "One is 'spine02'" in outcome.err


def test_names_survive_the_conversion_to_simai_and_reach_graphml(cli):
    before = cli(f"topo {DUMP} -o converted --graphml graph.graphml --json").json
    after = cli("topo --topo converted --json").json
    assert (after["links"], after["findings"]) == (before["links"], [])
    fault = "--slow-nic node0002:mlx5_1=0.25"
    assert row(cli, f"--topo converted {fault}") == row(cli, f"{DUMP} {fault}")
    names = {data.get("name") for _, data in nx.read_graphml("graph.graphml").nodes(data=True)}
    assert {"spine01", "leaf04-1"} <= names


def test_hosts_of_two_racks_are_different_servers(cli):
    Path("hosts").write_text("rack2-node01\nrack1-node01\n")
    line = "bench allreduce --size 1M --gpus 32 --placement hosts"
    assert "its first servers in order" in cli(line).err
    text = cli(f"{line} --hosts rack[1-2]-node[01-02]").out
    assert text.index("on rack2-node01") < text.index("on rack1-node01")
    assert "node02" not in text


@pytest.mark.parametrize(
    "line",
    [
        "run workload.txt",
        "train --layers 2 --hidden 1024 --heads 16 --seq 1024 --global-batch 32",
        "plan --layers 2 --hidden 1024 --heads 16 --seq 1024 --global-batch 32",
        "flows flows.csv",
    ],
)
def test_other_commands_take_a_dump(cli, line):
    cli("workload allreduce --dp 32 --size 1M -o workload.txt")
    Path("flows.csv").write_text("src,dst,bytes\n0,31,1000\n")
    assert "this assumes: H100 GPUs" in " ".join(cli(f"{line} {DUMP} --json").json["warnings"])

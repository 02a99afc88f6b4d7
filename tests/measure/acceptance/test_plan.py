import csv
import os
import subprocess
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

import pytest

import simflow
from benchmarks.planted_faults import dump_text
from tests.sites import read_dump, small_site

HOSTILE = ["=cmd|x", "a$(touch${IFS}pwned)", "b';touch${IFS}pwned;'", "`id`"]


@pytest.mark.parametrize("count", [2, 5, 16])
def test_a_small_scan_meets_every_pair_once_in_disjoint_rounds(tmp_path, count):
    hosts = [f"n{number:02}" for number in range(count)]
    pairs = [t for t in simflow.scan(tmp_path, hosts=hosts).planned if t.stage == "pairs"]
    assert sorted(test.hosts for test in pairs) == list(combinations(hosts, 2))
    assert len({test.round for test in pairs}) == count - 1 + count % 2
    assert max(Counter((test.round, host) for test in pairs for host in test.hosts).values()) == 1


@pytest.mark.parametrize("servers", [8, 13, 16])
def test_with_a_topology_each_nic_has_two_partners_and_each_leaf_sends_up(tmp_path, servers):
    site = small_site(servers=servers)
    scan = simflow.scan(tmp_path / "scan", read_dump(tmp_path, site.cables()))
    assert scan.rounds == 6
    partners, rounds, crossed = defaultdict(set), Counter(), set()
    for test in (test for test in scan.planned if test.gpus):
        ends = [(int(host[4:]) - 1, gpu) for host, gpu in zip(test.hosts, test.gpus, strict=True)]
        leaves = {site.leaf(*end) for end in ends}
        assert len(leaves) == (2 if test.stage == "across_leaves" else 1)
        crossed |= leaves if len(leaves) == 2 else set()
        for end, other in (ends, ends[::-1]):
            partners[end].add(other[0])
            rounds[test.round, end] += 1
    assert max(rounds.values()) == 1
    assert len(partners) == 2 * servers
    assert all(len(own) >= 2 for (server, _), own in partners.items() if server != 12)
    assert len(crossed) == 2 * -(-servers // 4)


def run_script(folder):
    """With stand-ins for srun and nccl-tests that print what they are given."""
    tools = folder / "tools"
    tools.mkdir()
    scripts = {
        "srun": "while [[ $1 = -* ]]; do [[ $1 = --nodelist=* ]] && list=${1#*=}; shift; done\n"
        'IFS=, read -ra hosts <<<"$list"\n'
        'for host in "${hosts[@]}"; do SLURMD_NODENAME=$host "$@"; done',
        "all_reduce_perf": 'echo "$SLURMD_NODENAME ${NCCL_TESTS_DEVICE:-all}"',
        "alltoall_perf": 'echo "$SLURMD_NODENAME all"',
        "ibtracert": 'echo "from $1 to $2"',
    }
    for name, text in scripts.items():
        (tools / name).write_text(f"#!/bin/bash\n{text}\n")
        (tools / name).chmod(0o755)
    variables = {"PATH": f"{tools}:{os.environ['PATH']}", "NCCL_TESTS": str(tools)}
    subprocess.run(["bash", "scan.sbatch"], cwd=folder, env=variables, check=True, timeout=100)


def test_the_script_runs_each_test_on_its_hosts_and_gpus(tmp_path):
    fabric = read_dump(tmp_path, small_site(servers=8).cables())
    scan = simflow.scan(tmp_path, fabric)
    run_script(tmp_path)
    for test in scan.planned:
        lines, gpus = (tmp_path / test.log).read_text().split("\n"), test.gpus or ["all"] * 8
        ran = [f"{host} {gpu}" for host, gpu in zip(test.hosts, gpus, strict=False)]
        assert [line for line in lines if line.startswith("node")] == ran
        assert sum(line.startswith("from") for line in lines) == 2 * (test.stage == "across_leaves")


def test_names_stay_text_in_the_table_and_the_script(tmp_path):
    simflow.scan(tmp_path, hosts=HOSTILE)
    run_script(tmp_path)
    assert (tmp_path / "logs/r5-00001.log").read_text().split()[::2] == HOSTILE
    assert not list(tmp_path.rglob("pwned"))
    rows = list(csv.DictReader((tmp_path / "tests.csv").read_text().splitlines()))
    assert rows[0]["hosts"] == "'=cmd|x"


def test_the_command_writes_two_files_and_keeps_another_scans_logs(cli):
    Path("dump.txt").write_text(dump_text(small_site().cables()))
    result = cli("scan --topo dump.txt -o scan --json").json
    assert (result["path"], result["rounds"], result["tests"]) == ("scan", 6, 16 + 3 * 16 + 4 + 1)
    assert sorted(path.name for path in Path("scan").iterdir()) == ["scan.sbatch", "tests.csv"]
    Path("scan/logs").mkdir()
    Path("scan/logs/r1-00001.log").touch()
    assert cli("scan --topo dump.txt -o scan").code == 0
    assert "the logs of another scan" in cli("scan --hosts n[1-4] -o scan").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpus 16", "no servers were given"),
        ("--topo plain", "its servers have no names"),
        ("--hosts n[1-5000]", "over the limit of 4,096"),
        ("--hosts n[1-999] --rounds 900", "over the limit of 90,000 tests"),
    ],
)
def test_bad_requests_write_nothing(cli, options, message):
    cli("topo --gpus 16 -o plain")
    outcome = cli(f"scan {options} -o scan")
    assert (outcome.code, Path("scan").exists()) == (2, False)
    assert message in outcome.err

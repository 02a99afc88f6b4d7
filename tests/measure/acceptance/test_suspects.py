import random
from itertools import combinations
from pathlib import Path

import pytest

import simflow
from benchmarks.planted_faults import FAULT_KINDS, dump_text, log_text
from tests.sites import read_dump, small_site

SIZES = [2 << 30, 4 << 30, 8 << 30]
A100 = "NVIDIA A100-SXM4-80GB"


def compared(folder, rates_gbs, fabric=None, gpus=8, device="NVIDIA H100 80GB HBM3", **options):
    """`rates_gbs` are by each run's hosts."""
    (folder / "logs").mkdir(parents=True)
    for number, (hosts, gbs) in enumerate(rates_gbs.items()):
        ranks = [(host, gpu) for host in hosts for gpu in range(gpus)]
        (folder / f"logs/{number}.log").write_text(log_text(ranks, gbs, SIZES, "alltoall", device))
    return simflow.compare(folder / "logs", fabric, **options)


def of(folder, slow, fast):
    return compared(folder, dict.fromkeys(slow, 30) | dict.fromkeys(fast, 80))


def names(result):
    return sorted(suspect.name for suspect in result.suspects)


@pytest.mark.parametrize("bad", ["c", "be", "adf", "abcd"])
def test_all_pairs_find_the_bad_hosts(tmp_path, bad):
    pairs = list(combinations("abcdef", 2))
    slow = [pair for pair in pairs if set(pair) & set(bad)]
    result = of(tmp_path, slow, [pair for pair in pairs if pair not in slow])
    assert (names(result), result.host_groups, result.next_tests) == (list(bad), [], [])
    assert [(each.host, each.slow_runs) for each in result.suspect_hosts] == [(h, 5) for h in bad]


def test_one_round_cannot_separate_a_pair_and_says_what_would(tmp_path):
    result = of(tmp_path, ["ab"], ["cd", "ef"])
    assert (result.suspects, [each.host for each in result.suspect_hosts]) == ([], ["a", "b"])
    (test,) = result.next_tests
    assert test.between == ["a", "b"]
    assert "simflow scan --hosts a,b,c,d" in test.test


@pytest.mark.parametrize(
    ("slow", "fast", "suspects"),
    [
        (["ab", "ac"], ["de"], ["a"]),
        (["ab", "ac", "ad", "ae"], ["af", "bc", "de"], ["a"]),
        (["ab", "ac", "bc"], [], []),
        (["ac"], ["ab", "cd"], []),
        (["abcdef"], ["gh"], []),
        (["abcd", "aefg"], ["bc", "de", "fg"], ["a"]),
    ],
)
def test_few_runs(tmp_path, slow, fast, suspects):
    assert names(of(tmp_path, slow, fast)) == suspects


def test_peers_need_no_hardware(tmp_path):
    rates = {pair: 12 if "c" in pair else 24 for pair in combinations("abcde", 2)}
    assert names(compared(tmp_path, rates, device="Acme 9000")) == ["c"]


@pytest.mark.parametrize(("bad_gbs", "suspects"), [(80, []), (40, ["e"]), (10, ["e"])])
def test_groups_accuse_no_host_and_hide_none(tmp_path, bad_gbs, suspects):
    # The small group's hosts are slow in most of their runs.
    rates = {
        pair: min(
            80 if len({host in "ab" for host in pair}) == 1 else 25, bad_gbs if "e" in pair else 80
        )
        for pair in combinations("abcdefghijkl", 2)
    }
    result = compared(tmp_path, rates)
    assert [[host for host in group if host != "e"] for group in result.host_groups] == [
        list("ab"),
        list("cdfghijkl"),
    ]
    assert names(result) == suspects


def test_collisions_all_over_accuse_nothing(tmp_path):
    chance = random.Random(0)
    pairs = chance.sample(list(combinations([f"n{n}" for n in range(40)], 2)), 120)
    result = compared(tmp_path, {pair: chance.choice([80, 40, 40]) for pair in pairs})
    assert (result.suspects, result.host_groups) == ([], [])
    assert "routes that collide" in result.next_tests[0].why


def test_hosts_that_never_ran_or_only_crashed_are_untested(tmp_path):
    result = compared(tmp_path, {"ab": 80, "bc": 80, "ac": 80, "ad": 0}, hosts="a,b,c,z")
    assert (result.untested_hosts, names(result)) == (["d", "z"], ["d"])
    assert result.sign_off.verdict == "failed"


def test_a_slurm_tree_names_the_leaf_and_assumes_no_hardware(tmp_path):
    lines = [f"SwitchName=leaf{rack} Nodes=r{rack}n[1-3]" for rack in range(4)]
    (tmp_path / "conf").write_text("\n".join([*lines, "SwitchName=top Switches=leaf[0-3]"]))
    hosts = [f"r{rack}n{number}" for rack in range(4) for number in (1, 2, 3)]
    rates = {(a, b): 8 if (a[1] == "2") != (b[1] == "2") else 21 for a, b in combinations(hosts, 2)}
    result = compared(tmp_path, rates, simflow.read_topology(tmp_path / "conf"), device=A100)
    assert [(each.kind, each.name) for each in result.suspects] == [("switch", "leaf2")]
    assert (result.runs[0].gpu_type, result.runs[0].verdict) == ("A100", "unknown")


def test_a_run_is_simulated_on_its_own_hosts_and_on_the_gpus_that_it_names(tmp_path):
    fabric = read_dump(tmp_path, small_site().cables(), {("node0007:mlx5_0", 1): "1xNDR"})
    rates = {("node0001", "node0002"): 30, ("NODE0007.example", "node0008"): 30}
    whole, slow = compared(tmp_path, rates, fabric, gpus=2, device=A100).runs
    assert whole.gpu_type == "A100"
    assert slow.rows[-1].simulated_us > 1.5 * whole.rows[-1].simulated_us
    assert "node0007:mlx5_0" in slow.rows[-1].bottleneck


def scanned(folder, site, name="scan", **options):
    fabric = read_dump(folder, site.cables())
    simflow.scan(folder / name, fabric)
    site.write_logs(folder / name, **options)
    return fabric


def larger_site(**changes):
    return small_site(**{"servers": 48, "per_leaf": 12, "uplinks": 12, "spines": 6} | changes)


@pytest.mark.parametrize(
    "kinds", [(), *combinations(FAULT_KINDS, 1), *combinations(FAULT_KINDS, 3)], ids=str
)
def test_a_scan_names_exactly_the_planted_faults(tmp_path, kinds):
    site, chance = larger_site(), random.Random(len(kinds))
    planted = {site.plant(kind, chance) for kind in kinds}
    result = simflow.compare(tmp_path / "scan", scanned(tmp_path, site))
    assert {(each.kind, each.name) for each in result.suspects} == planted
    assert result.untested_hosts == []
    assert all(each.tested == each.total for each in result.sign_off.coverage)


def test_a_healthy_scan_passes_unless_the_dump_lacks_a_cable(tmp_path):
    fabric = scanned(tmp_path, site := small_site(), noise=0.01)
    assert simflow.compare(tmp_path / "scan", fabric).sign_off.verdict == "passed"
    fabric = read_dump(tmp_path, [each for each in site.cables() if each[0] != ("leaf02-1", 5)])
    headline = simflow.compare(tmp_path / "scan", fabric).sign_off.headline
    assert headline.startswith("NOT ACCEPTED: 1 cabling finding")


def test_without_routes_a_slow_spine_is_a_question_and_no_suspect(tmp_path):
    fabric = scanned(tmp_path, larger_site(speed={"spine03": 0.4}), traces=False)
    result = simflow.compare(tmp_path / "scan", fabric)
    assert result.suspects == []
    assert "spine03" in result.next_tests[0].between


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_oversubscription_by_design_is_no_fault_and_hides_no_nic(tmp_path, is_adaptive):
    site = larger_site(uplinks=3, spines=3, is_adaptive=is_adaptive, speed={"node0020:mlx5_1": 0.5})
    result = simflow.compare(tmp_path / "scan", scanned(tmp_path, site, noise=0.02))
    assert (names(result), result.next_tests) == (["node0020:mlx5_1"], [])
    assert {
        run.verdict
        for run in result.runs
        if run.gpus == run.servers and "node0020" not in run.hosts
    } == {"healthy"}


def test_hung_and_missing_tests_fail_and_a_dead_nic_is_named(tmp_path):
    fabric = scanned(tmp_path, small_site(speed={"node0003:mlx5_0": 0}))
    (tmp_path / "scan/logs/r1-00009.log").unlink()
    result = simflow.compare(tmp_path / "scan/logs", fabric)
    assert names(result) == ["node0003:mlx5_0"]
    assert "3 crashed or hung" in result.suspects[0].evidence
    assert "No log exists for 1 of its 69 tests" in result.failures[-1]


def test_a_baseline_shows_what_changed_and_drain_lists_the_hosts(cli, tmp_path):
    scanned(tmp_path, small_site(speed={"node0002": 0.5}), "before", noise=0.01)
    speed = {"node0011": 0.5, "node0012:mlx5_1": 0.5}
    scanned(tmp_path, small_site(speed=speed), "now", noise=0.01, seed=1)
    line = "compare now --topo dump.txt --baseline before --drain drain.txt --json"
    assert sorted((each["kind"], each["name"]) for each in cli(line).json["changes"]) == [
        ("cleared", "node0002"),
        ("faster", "node0002"),
        ("new_suspect", "node0011"),
        ("new_suspect", "node0012:mlx5_1"),
        ("slower", "node0011"),
        ("slower", "node0012:mlx5_1"),
    ]
    assert Path("drain.txt").read_text() == "node[0011-0012]\n"
    assert "Nothing changed" in cli("compare now --topo dump.txt --baseline now").out
    assert cli("compare now --baseline before --drain before/tests.csv").code == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("1.0,1\n", "1.0,2\n"), "line 2: format_version is '2'"),
        ((",all,", ",x,"), "line 2: this test"),
    ],
)
def test_a_damaged_table_names_its_line(cli, tmp_path, change, message):
    Path("dump.txt").write_text(dump_text(small_site().cables()))
    scanned(tmp_path, small_site())
    (table := Path("scan/tests.csv")).write_text(table.read_text().replace(*change))
    assert message in cli("compare scan").err

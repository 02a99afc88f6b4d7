from statistics import median

import pytest

import simflow
from simflow import InputError, Settings

FABRIC = simflow.build_fabric(32, switch_ports=16, family="non-rail", oversubscription=4)
FLAGS = "--gpus 32 --switch-ports 16 --family non-rail --oversubscription 4"


def test_the_spread_is_that_of_separate_runs_and_cuts_are_counted():
    settings, times_us, cut = Settings(fail_fraction=0.25, seed=3), {}, []
    for seed in range(3, 27):
        try:
            once = simflow.bench("allreduce", FABRIC, ["1G"], settings.replace(seed=seed))
            times_us[seed] = once.rows[0].time_us
        except InputError:
            cut.append(seed)
    result = simflow.bench("allreduce", FABRIC, ["1G"], settings, seeds=24)
    (row,), ordered = result.seeds.rows, sorted(times_us.values())
    assert 0 < len(cut) < 20
    assert (result.seeds.cut, result.seeds.cut_seeds) == (len(cut), cut)
    assert row.times_us == [*times_us.values()]
    assert (row.best_us, row.median_us, row.p99_us) == (ordered[0], median(ordered), ordered[-1])
    assert times_us[row.worst_seed] == row.worst_us > row.best_us
    assert result.rows[0].time_us == times_us[min(times_us)]


@pytest.mark.parametrize("options", [{}, {"placement": "random"}, {"slow_nic": "3=0.9"}])
def test_seeds_that_share_a_fabric_equal_separate_runs(options):
    def run(seed, **more):
        return simflow.bench("allgather", FABRIC, ["1G"], Settings(seed=seed, **options), **more)

    times_us = [run(seed).rows[0].time_us for seed in range(8)]
    assert run(0, seeds=8).seeds.rows[0].times_us == times_us
    assert len(set(times_us)) > 1


@pytest.mark.parametrize(
    "command",
    [
        "bench allreduce --size 1G",
        "run {root}/workloads/moe_overlap_32g.txt",
        "train --layers 2 --hidden 1024 --heads 16 --seq 1024 --global-batch 32",
    ],
)
def test_seeds_add_to_the_output_and_change_nothing_else(cli, tmp_path, command):
    once, many = (cli(f"{command} {FLAGS} --json {more}").json for more in ("", "--seeds 3"))
    assert many["seeds"]["count"] == 3
    assert many | {"seeds": None, "warnings": once["warnings"]} == once
    assert "Over 3 seeds from 0" in cli(f"{command} {FLAGS} --seeds 3 --html p.html").out
    assert "Over 3 seeds from 0" in (tmp_path / "p.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--seeds 0", "--seeds is '0'"), ("--seeds 2 --fail-fraction 1", "with all 2 seeds the fab")],
)
def test_bad_seeds(cli, flags, message):
    outcome = cli(f"bench allreduce --size 1M {FLAGS} {flags}")
    assert outcome.code == 2
    assert message in outcome.err


def test_neighbouring_seeds_hash_an_all_to_all_independently():
    fabric = simflow.build_fabric(256, family="non-rail", switch_ports=32, oversubscription=2)
    (row,) = simflow.bench("alltoall", fabric, ["1G"], seeds=8).seeds.rows
    assert len(set(row.times_us)) > 4
    alone = simflow.bench("alltoall", fabric, ["1G"], simflow.Settings(seed=5))
    assert alone.rows[0].time_us == row.times_us[5]

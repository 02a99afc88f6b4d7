"""A whole run's length, against a worked example and a simulation of failures."""

import math
import random
from pathlib import Path

import pytest

import simflow
from simflow.analysis.whole_run import best_interval_s, goodput

JOB = {"model": "llama3-8b", "seq": 4096, "global_batch": 64}
STEP = {"gpus": 16, "tp": 4, "zero": 1, **JOB}
FLAGS = "--model llama3-8b --seq 4096 --global-batch 64"


def test_the_worked_example():
    """A failure every 3.093 h, 20 s to write and 300 s to restart give 91.6% at Young's 667 s."""
    given = {"mtbf_h": 3.093, "checkpoint_s": 20, "restart_s": 300, "tokens": "1T"}
    at_young = simflow.train(**STEP, **given, checkpoint_interval_s=667).run
    best = simflow.train(**STEP, **given).run
    assert round(at_young.goodput, 3) == round(best.goodput, 3) == 0.916
    assert best.goodput > at_young.goodput
    assert best.checkpoint_interval_s == pytest.approx(667 - 2 / 3 * 20, abs=1)  # As Daly has it.


def simulated_goodput(mtbf_s, restart_s, write_s, interval_s, checkpoints=100_000):
    draw, now_s, done, owed_s = random.Random(0), 0.0, 0, 0.0
    while done < checkpoints:
        until_failure_s, needed_s = draw.expovariate(1 / mtbf_s), owed_s + interval_s + write_s
        now_s += min(until_failure_s, needed_s)
        done, owed_s = (done + 1, 0.0) if needed_s < until_failure_s else (done, restart_s)
    return done * interval_s / now_s


@pytest.mark.parametrize(
    ("mtbf_s", "restart_s", "write_s"), [(11135, 300, 20), (1400, 600, 3), (830, 600, 200)]
)
def test_goodput_is_that_of_simulated_failures_and_the_interval_is_the_best(
    mtbf_s, restart_s, write_s
):
    best_s = best_interval_s(mtbf_s, write_s)
    best = goodput(mtbf_s, restart_s, write_s, best_s)
    assert best == pytest.approx(simulated_goodput(mtbf_s, restart_s, write_s, best_s), rel=0.01)
    assert all(goodput(mtbf_s, restart_s, write_s, best_s * off) < best for off in (0.99, 1.01))


def test_llama_3s_figures():
    """It had 419 failures in 54 days on 16,384 GPUs, and a goodput of over 90%."""
    job = {"model": "llama3-405b", "gpus": 16384, "tp": 8, "pp": 16, "zero": 1, "seq": 8192}
    run = simflow.train(**job, global_batch=2048, tokens="15.6T").run
    assert run.failures / run.days * 54 == pytest.approx(419, rel=0.01)
    assert 0.9 < run.goodput < 0.95
    assert run.checkpoint_bytes == pytest.approx(14 * 405.85e9, rel=1e-3)


def test_days_hours_and_cost_add_up(cli):
    step = cli(f"train {FLAGS} --gpus 16 --tp 4 --tokens 1.5e10 --gpu-hour-usd 2 --json").json
    run = step["run"]
    assert run["steps"] == math.ceil(1.5e10 / 64 / 4096)
    assert run["days"] * 86400 * run["goodput"] == pytest.approx(run["steps"] * step["step_time_s"])
    assert run["cost_usd"] == pytest.approx(2 * run["gpu_hours"]) == 2 * 16 * 24 * run["days"]
    assert {each["source"] for each in run["assumptions"] if "usd" in each["option"]} == {"given"}


def test_with_no_failures_there_is_one_checkpoint():
    run = simflow.train(**STEP, tokens="1B", failure_rate=0, storage_speed="1GB/s").run
    assert run.checkpoint_s == run.checkpoint_bytes / 1e9
    assert (run.days - run.days_without_stops) * 86400 == pytest.approx(run.checkpoint_s)
    assert (run.failures, run.mtbf_h) == (0, None)


def test_a_gpu_with_no_price_has_no_cost_until_it_is_quoted(tmp_path):
    assert simflow.train(**STEP, gpu_type="H20", tokens="1B").run.cost_usd is None
    (tmp_path / "quotes.toml").write_text("[gpu.h20]\nhour_usd = 1")
    run = simflow.train(**STEP, gpu_type="H20", tokens="1B", prices=tmp_path / "quotes.toml").run
    assert run.cost_usd == run.gpu_hours


def test_a_plan_finds_the_fewest_gpus_for_a_deadline(cli):
    found = cli(f"plan {FLAGS} --tokens 100B --days 5 --top 2 --html plan.html --json").json
    *slower, last = found["deadline"]["tried"]
    assert found["deadline"]["gpus"] == found["gpus"] == last["gpus"]
    assert found["plans"][0]["run"]["days"] == last["days"] <= 5
    assert len(slower) >= 2
    for each in slower:
        plans = (
            simflow.plan(**JOB, gpus=each["gpus"], tokens="100B", top=1).plans
            if each["days"]
            else []
        )
        assert all(plan.run.days > 5 for plan in plans)
    assert (
        "are the fewest found, in whole servers, that finish in 5 days"
        in Path("plan.html").read_text()
    )


def test_a_deadline_that_cannot_be_met_says_so(cli):
    outcome = cli(f"plan {FLAGS} --tokens 100B --days 5 --gpus 16 --top 1")
    assert "No count that was tried finishes in 5 days; 16 GPUs come nearest" in outcome.out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train --tokens lots", "not a count"),
        ("train --tokens 0", "--tokens is"),
        ("train --restart-s 5", "Add --tokens"),
        ("train --tokens 1T --restart-s -1", "--restart-s is"),
        ("train --tokens 1T --mtbf-h 1 --failure-rate 2", "Drop one"),
        ("train --tokens 1T --mtbf-h 0.001", "would hardly ever end"),
        ("plan --days 5", "Give --tokens"),
        ("plan --tokens 1T --days 5 --fail-gpu 100", "cannot name a part"),
        ("plan --tokens 1T --days nan", "--days is nan"),
    ],
)
def test_bad_requests(cli, line, words):
    outcome = cli(f"{line} {FLAGS} --gpus 16 --tp 4")
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err


def test_a_deadline_out_of_reach_gives_the_fastest_count_even_if_it_is_smaller():
    """The batch of 64 divides badly on 56 GPUs, which is the only count that might have done."""
    found = simflow.plan(**JOB, tokens="100B", days=0.01, gpus=56, top=1)
    days = {
        gpus: simflow.plan(**JOB, tokens="100B", gpus=gpus, top=1).plans[0].run.days
        for gpus in (32, 48, 56)
    }
    assert (found.deadline.gpus, found.gpus) == (None, min(days, key=days.get)) != (None, 56)


def test_a_changed_interval_and_an_unused_quote_are_named(cli):
    Path("quotes.toml").write_text("format_version = 1\n[gpu.H1000]\nhour_usd = 1\n")
    step = simflow.train(**STEP, tokens="1T", checkpoint_interval_s=0.1, prices="quotes.toml")
    assert any(each.value.endswith("(one step)") for each in step.run.assumptions)
    assert "no hour_usd under [gpu.H100]" in step.warnings[-1]

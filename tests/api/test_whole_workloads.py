"""Schedules solved by hand, through the command line."""

import csv
import itertools
import json
import random
from pathlib import Path

import pytest

from tests.simai_files import MIB, notes, refusal, row, write_star, write_workload

PROFILES = ["nccl", "simai"]


@pytest.fixture
def run(cli):
    def result(*rows, flags="", **header):
        write_workload(*rows, **header)
        return cli(f"run w.txt --json {flags}").json

    return result


def computing(name, forward_us, backward_us=0):
    return row(name, ns=(1000 * forward_us, 1000 * backward_us, 0))


@pytest.mark.parametrize(("stages", "batches"), [(2, 1), (2, 4), (4, 2), (4, 4), (3, 7), (16, 3)])
def test_1f1b_has_a_bubble_of_one_micro_batch_for_each_further_stage(run, stages, batches):
    rows = [computing("a", 4, 5), computing("b", 6, 15)] * batches
    result = run(*rows, gpus=stages, pp=stages, ga=batches, vpp=2)
    assert result["compute_us"] == pytest.approx(30 * batches)
    assert result["bubble_us"] == pytest.approx(30 * (stages - 1))
    assert result["total_us"] == pytest.approx(30 * (batches + stages - 1))
    assert "pp_comm is 0 or missing" in notes(result)


def test_rows_around_the_micro_batches_run_once(run):
    rows = [computing("embed", 1, 2), *[computing("block", 10, 20)] * 3, computing("loss", 4, 8)]
    assert run(*rows, gpus=2, pp=2, ga=3)["total_us"] == pytest.approx(1 + 4 * 30 + 12 + 2)


def test_micro_batches_may_differ_in_time(run):
    rows = [computing("block", 1, 2), computing("block", 10, 20)]
    # The second reaches stage 1 at 11, takes 30 there, and 20 more back on stage 0.
    assert run(*rows, gpus=2, pp=2, ga=2)["total_us"] == pytest.approx(11 + 30 + 20)


@pytest.mark.parametrize("stages", [1, 2])
def test_with_no_repeated_block_the_rows_run_once(run, stages):
    result = run(computing("a", 1, 2), computing("b", 4, 8), gpus=2, pp=stages, ga=2, pp_comm=MIB)
    assert (result["total_us"], result["bubble_us"], result["ops"]) == (15, 0, [])
    assert "no block of rows repeats" in notes(result)


@pytest.mark.parametrize("profile", PROFILES)
def test_one_micro_batch_waits_for_every_send(run, profile):
    header = {"gpus": 32, "tp": 4, "pp": 8, "pp_comm": 16 * MIB}
    result = run(computing("a", 10, 20), flags=f"--profile {profile}", **header)
    sends_us = [op["time_us"] for op in result["ops"]]
    assert len(sends_us) == 14
    assert result["total_us"] == pytest.approx(8 * 30 + sum(sends_us))
    assert result["exposed_us"] == pytest.approx({"pp": sum(sends_us)})
    # Every other stage sends inside its server.
    bounds_us = [op["bound_us"] for op in result["ops"][:2]]
    assert bounds_us == pytest.approx([16 * MIB / 360e3, 16 * MIB / 50e3])


def test_recomputation_goes_from_the_checkpoint_to_the_row_that_needs_it(run):
    rows = [computing(f"r{index}", 2**index) for index in range(6)]
    result = run(*rows, gpus=1, checkpoints="2 0 3", checkpoint_initiates="2 2 5")
    assert result["total_us"] == pytest.approx(63 + (1 + 2) + (8 + 16))


def test_a_recomputed_row_repeats_its_collective(run):
    rows = [row("a", f"ALLREDUCE {MIB}"), row("b")]
    result = run(*rows, gpus=8, tp=8, checkpoints="1 0", checkpoint_initiates="1 1")
    first, again = result["ops"]
    assert (again["name"], again["group_size"]) == ("a (recomputed)", 8)
    assert result["total_us"] == pytest.approx(2 * first["time_us"])


def test_an_update_follows_each_collective_of_its_row(run):
    sent = f"ALLREDUCE {MIB}"
    rows = [row("a", sent, sent, sent, update_ns=7000), row("silent", update_ns=10**6)]
    result = run(*rows, gpus=16, tp=8)
    assert result["total_us"] == pytest.approx(sum(op["time_us"] + 7 for op in result["ops"]))


@pytest.mark.parametrize(("profile", "order"), [("nccl", "dcba"), ("simai", "dabc")])
@pytest.mark.parametrize("engine", ["streams", "steps"])
def test_only_simai_starts_queued_gradients_newest_first(run, profile, order, engine):
    rows = [row(name, wg=f"ALLREDUCE {MIB}", ns=(0, 0, 1000)) for name in "abcd"]
    result = run(*rows, gpus=16, tp=8, flags=f"--profile {profile} --engine {engine}")
    ops = sorted(result["ops"], key=lambda op: op["start_us"])
    assert "".join(op["name"] for op in ops) == order
    issued_us = {op["name"]: op["start_us"] - op["wait_us"] for op in ops}
    assert issued_us == pytest.approx({"d": 1, "c": 2, "b": 3, "a": 4})
    assert result["total_us"] == pytest.approx(1 + sum(op["time_us"] for op in ops))


def random_pipeline(seed):
    rng = random.Random(seed)

    def sent(*tokens):
        return f"{rng.choice(tokens)} {rng.choice([1, 4, 16]) * MIB}"

    def layer(name):
        blocking = (sent("ALLREDUCE", "ALLGATHER", "ALLTOALL_EP") for _ in range(2))
        gradient = sent("ALLREDUCE", "REDUCESCATTER_DP_EP")
        return row(name, *blocking, gradient, rng.choices(range(10**6), k=3), 500)

    batches = rng.randint(2, 3)
    rows = [layer("first"), *[layer("a"), layer("b")] * batches]
    layout = {"tp": rng.choice([2, 4]), "ep": 2, "pp": rng.choice([2, 4]), "ga": batches}
    return rows, {"gpus": 32, "pp_comm": 8 * MIB, **layout}


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("seed", range(4))
def test_both_engines_agree_on_pipelines_and_account_for_all_time(run, profile, seed):
    rows, header = random_pipeline(seed)
    streams, steps = (
        run(*rows, flags=f"--profile {profile} --engine {engine}", **header)
        for engine in ("streams", "steps")
    )
    assert streams["total_us"] == pytest.approx(steps["total_us"], rel=0.03)
    for result in (streams, steps):
        parts_us = [result["compute_us"], result["bubble_us"], *result["exposed_us"].values()]
        assert min(parts_us) >= 0
        assert sum(parts_us) == pytest.approx(result["total_us"])


@pytest.mark.parametrize("flags", ["--algo ring", "--profile simai"])
def test_flows_hold_every_byte_of_every_stage(run, flags):
    rows = [row("a", f"ALLGATHER {MIB}", f"ALLTOALL_EP {MIB}", f"ALLREDUCE {MIB}")] * 3
    header = {"gpus": 32, "tp": 2, "ep": 2, "pp": 4, "ga": 3, "pp_comm": MIB}
    run(*rows, flags=f"{flags} --flows f.csv", **header)
    sent, received = [0.0] * 32, [0.0] * 32
    with Path("f.csv").open() as file:
        for flow in csv.DictReader(file):
            sent[int(flow["src"])] += float(flow["bytes"]) / MIB
            received[int(flow["dst"])] += float(flow["bytes"]) / MIB
    neighbours = [1] * 8 + [2] * 16 + [1] * 8
    expected = [3 * (1 / 2 + 1 / 2 + 2 * 3 / 4 + count) for count in neighbours]
    assert (sent, received) == (pytest.approx(expected), pytest.approx(expected))


def test_the_trace_shows_1f1b_and_no_lane_overlaps_itself(run):
    rows, header = random_pipeline(0)
    header |= {"pp": 2, "ga": 2}
    result = run(*rows[:5], flags="--trace t.json", **header)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    lanes = {}
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"]):
        lane = names[event["pid"], None], names[event["pid"], event["tid"]]
        lanes.setdefault(lane, []).append(event)
    passes = [[e["name"] for e in lanes[f"stage {stage}", "passes"]] for stage in (0, 1)]
    assert passes == [
        ["forward 0", "forward 1", "backward 0", "backward 1"],
        ["forward 0", "backward 0", "forward 1", "backward 1"],
    ]
    for lane in lanes.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(lane))
    computed_us = sum(e["dur"] for e in lanes["stage 0", "foreground"] if e["cat"] == "compute")
    assert computed_us == pytest.approx(result["compute_us"], abs=0.02)
    end_us = max(lane[-1]["ts"] + lane[-1]["dur"] for lane in lanes.values())
    assert end_us + 0.5 == pytest.approx(result["total_us"], abs=0.001)  # The last update follows.


def test_too_many_stages_are_refused(cli):
    write_workload(row(), gpus=2048, pp=2048)
    assert "w.txt: PP = 2,048 is over the limit of 1,024 stages" in refusal(cli("run w.txt"))


def test_too_much_recomputation_is_refused_before_it_is_built(cli):
    every_row = " ".join(map(str, [5000, *range(5000)]))
    write_workload(*[row()] * 5000, gpus=8, checkpoints="1 0", checkpoint_initiates=every_row)
    write_star(8)
    assert "12,502,500 tasks, over the limit" in refusal(cli("run w.txt --topo t.txt"))

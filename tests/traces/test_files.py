"""Trace files as people save them, and those that are damaged or of different jobs."""

import gzip
import json
import pickle
import random
from pathlib import Path

import pytest

import simflow
from tests.traces.cuda import MAIN, run, write

CALL = ("call", "allreduce", 1 << 20, (0, 1))
PROGRAM = [step for n in range(4) for step in (("kernel", 200, MAIN), CALL, ("wait", n), ("sync",))]
EVENTS = run([PROGRAM] * 2, lambda *_: 50)
ONE = Path("run/worker1.json.gz")


@pytest.fixture
def text(cli):
    write(Path("run"), EVENTS)
    return gzip.decompress(ONE.read_bytes()).decode()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"$ cat trace.json\n{text}\n$ ".encode(),
        lambda text: f"[INFO] saving {{rank}}\n{text}\ndone".encode(),
        lambda text: text.encode().replace(b"gemm", b"ge\xffmm"),
    ],
)
def test_any_way_of_saving_gives_the_same_result(cli, text, saved):
    clean = cli("replay run --json").json
    ONE.write_bytes(saved(text))
    Path("run/notes.json").write_text("{}")
    assert cli("replay run --json").json == clean


def test_a_bare_list_of_events_and_an_earlier_output_in_the_folder(cli):
    clean = simflow.replay(write(Path("whole"), EVENTS)).simulated_us
    Path("run").mkdir()
    for rank, events in enumerate(EVENTS):
        Path(f"run/{rank}.json").write_text(json.dumps(events))
    for _ in range(2):
        assert cli("replay run --json").json["simulated_us"] == pytest.approx(clean)
        cli("replay whole --trace run/simulated.json")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("replay run --groups groups.json", "--groups is for Chakra"),
        ("replay run --gpus 8 --job-gpus 4", "the traced job has 2"),
        ("workload trace run --gpus 64", "the traced job has 2"),
    ],
)
def test_an_option_that_the_trace_contradicts_is_refused(cli, text, line, words):
    outcome = cli(line)
    assert (outcome.code, words in outcome.err) == (2, True)


def changed(text, **header):
    return json.dumps(json.loads(text) | header).encode()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: gzip.compress(text.encode())[:-40], "gzip file is cut short"),
        (lambda text: text[:-300].encode(), "JSON is cut short"),
        (lambda text: b"", "no trace"),
        (lambda text: pickle.dumps({}), "never loaded"),
        (lambda text: b"SQLite format 3\0", "Nsight"),
        (lambda text: b'{"schema": "1.0.1", "nodes": []}', "host execution trace"),
        (lambda text: changed(text, traceEvents=[]), "no GPU work"),
        (lambda text: text.replace('"dur": 50', '"dur": -5, "_": 5').encode(), "cannot be right"),
        (lambda text: text.replace("6000000000005.0", "0").encode(), "cannot be right"),
        (lambda text: changed(text, traceEvents=7), "bad value"),
        (lambda text: text.replace('"dur": 50', '"dur": "x", "_": 5').encode(), "no valid ts"),
        (
            lambda text: changed(text, distributedInfo={"rank": 1, "world_size": 4}),
            "different jobs",
        ),
        (
            lambda text: changed(text, distributedInfo={"rank": 0, "world_size": 2}),
            "this is rank 0",
        ),
        (
            lambda text: changed(text, distributedInfo={"rank": 2, "world_size": 2}),
            "rank is 2 of 2",
        ),
        (lambda text: changed(text, distributedInfo=None), "states no rank"),
        (lambda text: changed(text, deviceProperties=[{"name": "NVIDIA B200"}]), "different jobs"),
        (lambda text: changed(text, baseTimeNanoseconds=10**12), "different runs"),
        (lambda text: text.replace("524288", "1024").encode(), "collectives are not those"),
        (lambda text: text.replace("[0, 1]", "[0, 5]").encode(), "has the ranks 0, 5"),
    ],
)
def test_a_bad_file_is_named(cli, text, damage, words):
    ONE.write_bytes(damage(text))
    outcome = cli(f"replay run/worker2.json.gz {ONE} --html page.html")
    assert (outcome.code, outcome.out, Path("page.html").exists()) == (2, "", False)
    assert words in outcome.err
    assert str(ONE) in outcome.err


def test_runs_whose_kernels_do_not_overlap_are_not_matched(cli):
    late = [step for each in PROGRAM for step in (each, ("host", 900))]
    write(Path("run"), [EVENTS[0], run([late] * 2, lambda *_: 50)[1]])
    found = cli("replay run --json").json
    assert any("json.gz: in" in note for note in found["warnings"])
    assert (found["stragglers"], {row["ranks_traced"] for row in found["collectives"]}) == ([], {1})


@pytest.mark.parametrize("seed", range(40))
def test_any_damage_to_the_events_gives_a_result_or_an_error(tmp_path, seed):
    draw, events = random.Random(seed), json.loads(json.dumps(EVENTS))
    for _ in range(draw.choice([1, 3, 12])):
        event = draw.choice(draw.choice(events))
        own = draw.choice([event, event["args"]])
        key = draw.choice([*own, "Seq", "In split size", "Dst Rank"])
        if key != "ts":
            own[key] = draw.choice([None, -1, 0, 3, 1e9, "", "recv", [], [1, "x"], {}, 1 << 70])
        else:
            own[key] += draw.uniform(-500, 500)
    try:
        found = simflow.replay(write(tmp_path, events))
    except simflow.InputError as error:
        problem = error
    else:
        problem = None
        assert sum(step.time_us for step in found.critical_path) == pytest.approx(
            found.simulated_us
        )
    assert problem is None or problem.path


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("replay nowhere", "cannot read it"),
        ("replay .", "such as run"),
        ("replay run --dp 3", "multiple of 2"),
        ("replay run --dp-group x", "Add --dp"),
        ("replay run --dp 4 --dp-group x", "no group 'x'"),
        ("replay run --no-straggler 7", "Give all, or some of 0, 1"),
        ("replay run --compute-speed 0", "--compute-speed is"),
        ("replay run --gpus 1", "needs 2 GPUs"),
        ("replay run --trace run/worker1.json.gz", "also an input"),
        ("workload trace run -o run/worker1.json.gz", "also an input"),
    ],
)
def test_bad_requests(cli, text, line, words):
    outcome = cli(line + " --dp-group 0-1" * ("--dp 3" in line))
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err

"""`replay`, against a plain simulation of the jobs that made its traces."""

import json
import random
from pathlib import Path

import pytest

import simflow
from simflow import Settings
from tests.report.test_html import tab  # noqa: F401
from tests.traces.cuda import MAIN, engine_times, run, span_us, write

MIB = 1 << 20
FAST, SLOW = simflow.build_fabric(16), simflow.build_fabric(16, nic=25, nvlink=200)


def data_parallel(rank, world=16, gpu=1.0, host=1.0):
    """Gradients are reduced beside the next layer's compute, and each step ends with a sync."""
    steps = []
    for step in range(3):
        steps += [("host", 400 * host), *[("kernel", 300 * gpu, MAIN), ("host", 100 * host)] * 5]
        for _ in range(4):
            steps += [("kernel", 900 * gpu, MAIN), ("host", 200 * host)]
            steps.append(("call", "allreduce", 16 * MIB, tuple(range(world))))
        steps += [("kernel", 900 * gpu, MAIN), *(("wait", 4 * step + n) for n in range(4))]
        steps += [("kernel", 500 * gpu, MAIN), ("sync",)]
    return steps


def tensor_parallel(rank, world=16, gpu=1.0, host=1.0):
    """Each call blocks. The host is slow enough that some never stall the GPU."""
    steps = []
    for call in range(12):
        steps += [("kernel", 400 * gpu, MAIN), ("call", "allgather", 4 * MIB, tuple(range(world)))]
        steps += [("wait", call), ("host", (100, 900)[call % 2] * host)]
    return [*steps, ("kernel", 100 * gpu, MAIN)]


def pipeline(rank, gpu=1.0, host=1.0):
    """Two stages of two replicas of four TP ranks."""
    stage, first = rank // 8, rank - rank % 4
    pair, steps, calls = (rank % 8, rank % 8 + 8), [], 0
    for _ in range(4):
        parts = [
            ("sendrecv", 2 * MIB, pair),
            None,
            ("allreduce", 8 * MIB, tuple(range(first, first + 4))),
            None,
        ]
        for part in parts if stage else parts[::-1]:
            own = [("call", *part), ("wait", calls)] if part else [("kernel", 700 * gpu, MAIN)]
            steps, calls = [*steps, *own, ("host", 20 * host)], calls + bool(part)
    replicas = tuple(sorted((rank, rank ^ 4)))
    return [
        *steps,
        ("call", "allreduce", 32 * MIB, replicas),
        ("wait", calls),
        ("kernel", 300 * gpu, MAIN),
    ]


def events_of(job, fabric=FAST, era="new", world=16, late=None, **paces):
    programs = [job(rank, **paces if late in (None, rank) else {}) for rank in range(world)]
    return run(programs, engine_times(fabric), era)


JOBS = pytest.mark.parametrize("job", [data_parallel, tensor_parallel, pipeline])


@JOBS
@pytest.mark.parametrize(("traced", "asked"), [(FAST, FAST), (FAST, SLOW), (SLOW, FAST)])
def test_another_fabric_gives_what_the_job_would_take_there(job, traced, asked, tmp_path):
    events = events_of(job, traced)
    found = simflow.replay(write(tmp_path, events), asked)
    assert found.measured_us == pytest.approx(span_us(events))
    assert found.rebuilt_us == pytest.approx(found.measured_us, rel=0.005)
    assert found.simulated_us == pytest.approx(span_us(events_of(job, asked)), rel=0.01)
    assert span_us(events_of(job, SLOW)) > 1.15 * span_us(events_of(job, FAST))
    assert sum(step.time_us for step in found.critical_path) == pytest.approx(found.simulated_us)
    assert any("across servers" in note for note in found.warnings)


@JOBS
@pytest.mark.parametrize("speed", [0.5, 3])
def test_faster_compute(job, speed, tmp_path):
    found = simflow.replay(write(tmp_path, events_of(job)), compute_speed=speed)
    assert found.simulated_us == pytest.approx(span_us(events_of(job, gpu=1 / speed)), rel=0.03)
    assert found.unchanged_us == pytest.approx(found.measured_us, rel=0.01)


@pytest.mark.parametrize(
    ("job", "cause", "paces"),
    [
        (data_parallel, "gpu", {"gpu": 1.3}),
        (pipeline, "gpu", {"gpu": 1.3}),
        (data_parallel, "host", {"host": 6}),
        (tensor_parallel, "host", {"host": 1.5}),
    ],
)
@pytest.mark.parametrize("shifted", [False, True])
def test_a_late_rank_is_found_with_its_cause_and_can_be_removed(
    job, cause, paces, shifted, tmp_path
):
    events, usual_us = events_of(job, late=5, **paces), span_us(events_of(job))
    write(tmp_path, events, lambda rank: shifted * random.Random(rank // 8).uniform(-1e6, 1e6))
    found = simflow.replay(tmp_path, no_straggler=5)
    assert [(each.rank, each.cause) for each in found.stragglers] == [(5, cause)]
    assert found.measured_us == pytest.approx(span_us(events), rel=1e-4)
    assert found.measured_us > 1.08 * usual_us
    assert found.simulated_us == pytest.approx(usual_us, rel=0.01)
    assert found.stragglers[0].gain_us == pytest.approx(found.measured_us - usual_us, rel=0.05)
    assert any("clocks differ" in note for note in found.warnings) == shifted


def test_a_slow_gpu_is_a_fault_like_any_other(tmp_path):
    found = simflow.replay(
        write(tmp_path, events_of(data_parallel)), None, Settings(slow_gpu={3: 0.5})
    )
    assert found.simulated_us > span_us(events_of(data_parallel, late=3, gpu=2)) * 0.99
    assert max(found.critical_path, key=lambda step: step.time_us).rank == 3


def test_a_slow_gpu_of_a_new_replica_or_of_a_missing_rank(tmp_path):
    write(tmp_path, events_of(data_parallel), ranks=range(8))
    usual, new, missing = (
        simflow.replay(tmp_path, None, Settings(slow_gpu=slow), dp=32)
        for slow in ({}, {19: 0.5}, {9: 0.5})
    )
    assert new.unchanged_us == pytest.approx(usual.unchanged_us)
    assert new.simulated_us > 1.7 * usual.simulated_us
    noted = [any("rank is not traced" in note for note in e.warnings) for e in (new, missing)]
    assert noted == [False, True]


def test_gaps_with_no_cause_are_not_called_a_slow_gpu(tmp_path):
    """Rank 1's second kernel begins 700 us after it could, as when a GPU is shared."""
    call = ("call", "allreduce", MIB, (0, 1))
    programs = [[("kernel", 10, MAIN), ("kernel", own_us, MAIN), call] for own_us in (100, 800)]
    events = run(programs, lambda *_: 50)
    late = [e for e in events[1] if e["cat"] == "kernel"][1]
    late["ts"], late["dur"] = late["ts"] + 700, 100
    found = simflow.replay(write(tmp_path, events))
    assert [(e.rank, e.cause, e.compute_ratio) for e in found.stragglers] == [(1, "idle", 1)]
    idle_us = sum(step.time_us for step in found.critical_path if step.kind == "idle")
    assert idle_us == pytest.approx(700, abs=2)


def test_waiting_transfer_and_exposed_time_by_hand(tmp_path):
    """Rank 1 arrives 600 us late. Rank 0's call lasts 700, and 250 of that is beside a kernel."""
    call = ("call", "allreduce", MIB, (0, 1))
    programs = [
        [("kernel", 400, MAIN), call, ("kernel", 250, MAIN)],
        [("kernel", 1000, MAIN), call],
    ]
    found = simflow.replay(write(tmp_path, run(programs, lambda *_: 100)))
    (row,) = found.collectives
    assert (row.bytes, row.group_size, row.last_rank) == (MIB, 2, 1)
    assert (row.transfer_us, row.wait_us) == pytest.approx((100, 300))
    assert [each.exposed_comm_us for each in found.ranks] == pytest.approx([450, 100])
    assert found.wait_share == pytest.approx(600 / 800)
    assert (found.stragglers[0].rank, found.stragglers[0].cost_us) == (1, pytest.approx(600))


@pytest.mark.parametrize(
    ("factor", "options", "ranks", "verdict"),
    [
        (1, {}, None, "healthy"),
        (5, {"nic": 400}, None, "slow"),
        (5, {}, None, "unknown"),
        (5, {"nic": 400}, [0, 1], "unknown"),
        (1, {"nic": 25}, None, "faster"),
        (5, {"nic": 400, "gpu_type": "B200"}, None, "unknown"),
    ],
)
def test_a_transfer_is_called_slow_only_if_nothing_else_explains_it(
    factor, options, ranks, verdict, tmp_path
):
    program, usual = [("call", "allreduce", 1 << 30, tuple(range(16)))], engine_times(FAST)
    write(tmp_path, run([program] * 16, lambda *call: factor * usual(*call)), ranks=ranks)
    found = simflow.replay(tmp_path, **options)
    assert found.collectives[0].verdict == found.alike_calls[0].verdict == verdict
    assert bool(found.alike_calls[0].reason) == (verdict == "unknown")


def test_more_data_parallel_ranks(tmp_path):
    write(tmp_path, events_of(data_parallel))
    found, large = simflow.replay(tmp_path, dp=64, nic=25), simflow.build_fabric(64, nic=25)
    expected = run([data_parallel(rank, 64) for rank in range(64)], engine_times(large))
    assert (found.gpus, found.simulated_us) == (64, pytest.approx(span_us(expected), rel=0.01))
    assert found.simulated_us > 1.1 * found.unchanged_us


def test_dp_asks_which_group_it_cannot_tell(tmp_path):
    write(tmp_path, events_of(pipeline))
    with pytest.raises(simflow.InputError, match="which of its groups"):
        simflow.replay(tmp_path, dp=4)
    groups = [f"{rank}-{rank + 4}" for rank in (*range(4), *range(8, 12))]
    found = simflow.replay(tmp_path, dp=4, dp_group=groups, nic=25)
    assert (found.gpus, found.simulated_us > 1.2 * found.unchanged_us) == (32, True)
    blocking = [("call", "allreduce", MIB, (0, 1)), ("wait", 0), ("kernel", 9, MAIN)]
    with pytest.raises(simflow.InputError, match="may be tensor-parallel"):
        simflow.replay(write(tmp_path / "tp", run([blocking] * 2, lambda *_: 99)), dp=4)


@pytest.mark.parametrize("job", [data_parallel, tensor_parallel])
def test_old_traces_take_sizes_from_shapes_or_keep_their_transfers(job, tmp_path):
    new, shapes, bare = (
        simflow.replay(write(tmp_path / era, events_of(job, era=era)), SLOW)
        for era in ("new", "shapes", "bare")
    )
    assert shapes.simulated_us == pytest.approx(new.simulated_us)
    assert [row.bytes for row in shapes.collectives] == [row.bytes for row in new.collectives]
    assert bare.simulated_us == pytest.approx(bare.measured_us, rel=0.005)
    assert {(row.bytes, row.expected_us) for row in bare.collectives} == {(None, None)}
    assert any("measured transfer stands in" in note for note in bare.warnings)


def test_a_missing_straggler_is_not_guessed_at_and_its_wait_is_not_kept(tmp_path):
    write(tmp_path, events_of(data_parallel, late=5, gpu=1.5), ranks=[0, 9])
    found = simflow.replay(tmp_path)
    assert found.stragglers == []
    assert found.simulated_us == pytest.approx(span_us(events_of(data_parallel)), rel=0.01)
    assert any("Only 2 of 16 ranks" in note for note in found.warnings)


def test_work_from_before_the_trace_is_set_aside(tmp_path):
    events = events_of(data_parallel)
    for rank, own in enumerate(events):  # Each starts to record in the second step.
        began_us = min(e["ts"] for e in own if e["name"] == "cudaStreamSynchronize")
        own[:] = [e for e in own if e["ts"] > began_us + (rank % 3) * 900 * (e["cat"] == "kernel")]
    found = simflow.replay(write(tmp_path, events))
    assert (len(found.collectives), {row.ranks_traced for row in found.collectives}) == (8, {16})
    assert found.simulated_us == pytest.approx(found.measured_us, rel=0.01)


def test_ranks_that_traced_different_spans_are_lined_up_by_time(tmp_path):
    events = events_of(tensor_parallel, late=2, gpu=2)
    second_us = sorted(e["ts"] for e in events[3] if e["name"].startswith("nccl:"))[2]
    events[3] = [e for e in events[3] if e["cat"] == "kernel" or e["ts"] >= second_us]
    found = simflow.replay(write(tmp_path, events))
    assert [row.ranks_traced for row in found.collectives] == [15] * 2 + [16] * 10


def test_a_batch_of_sends_and_receives_shares_one_kernel(tmp_path):
    def rank(own):
        def record(name, key, at):
            args = {"Collective name": name, key: 1 - own, "In msg nelems": MIB, "dtype": "Float"}
            args |= {"Group size": 2, "Process Group Ranks": "[0, 1]"}
            return {"cat": "cpu_op", "name": "record_param_comms", "ts": at, "dur": 5, "args": args}

        events = [
            record("send", "Dst Rank", 0),
            record("recv", "Src Rank", 10),
            {"cat": "user_annotation", "name": "nccl:coalesced", "ts": 20, "dur": 9},
            {"cat": "cuda_driver", "name": "cuLaunchKernelEx", "ts": 22, "dur": 3},
            {"cat": "kernel", "name": "ncclDevKernel_SendRecv", "ts": 30, "dur": 70},
        ]
        return [{"ph": "X", "tid": 1, "args": {"correlation": 4}} | each for each in events]

    found = simflow.replay(write(tmp_path, [rank(0), rank(1)]))
    rows = [(row.collective, row.bytes, row.ranks_traced) for row in found.collectives]
    assert rows == [("sendrecv", 4 * MIB, 2)] * 2
    assert found.simulated_us == pytest.approx(found.collectives[0].expected_us, rel=0.01)


def test_stated_waits_between_streams_are_followed(tmp_path):
    """The second kernel never stalls, so only the `cuda_sync` event shows what it waits for."""
    (events,) = run([[("kernel", 100, 9), ("host", 300), ("kernel", 100, MAIN)]], None)
    plain = simflow.replay(write(tmp_path, [events]), compute_speed=0.1)
    args = {
        "stream": MAIN,
        "wait_on_stream": 9,
        "wait_on_cuda_event_record_corr_id": 1,
        "correlation": 2,
    }
    events.append({"ph": "X", "cat": "cuda_sync", "ts": 200, "dur": 1, "args": args})
    stated = simflow.replay(write(tmp_path, [events]), compute_speed=0.1)
    assert (plain.simulated_us, stated.simulated_us) == pytest.approx((1306, 2001), abs=2)


def test_the_page_the_perfetto_trace_and_the_text(cli, tab):  # noqa: F811
    events = events_of(data_parallel, late=5, gpu=1.3)
    write(Path("<b>run"), events)
    outcome = cli("replay <b>run --html page.html --trace out.json --nic 100")
    assert "its GPU is slow; it takes 1.30 times as long" in outcome.out
    found = cli("replay <b>run --nic 100 --json").json
    spans = [e for e in json.loads(Path("out.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(spans) == sum(e["cat"] == "kernel" for own in events for e in own)
    assert max(e["ts"] + e["dur"] for e in spans) == pytest.approx(found["simulated_us"], abs=0.01)
    expected = events_of(data_parallel, simflow.build_fabric(16, nic=100), late=5, gpu=1.3)[5]
    ends = sorted(e["ts"] + e["dur"] - 405 for e in expected if e["cat"] == "kernel")
    assert sorted(e["ts"] + e["dur"] for e in spans if e["pid"] == 6) == pytest.approx(ends, abs=20)
    tab.goto(Path("page.html").resolve().as_uri())
    assert "<b>run" in tab.locator("body").inner_text()
    tab.locator(".plot").nth(1).scroll_into_view_if_needed()
    tab.wait_for_selector("text=critical path >> visible=true")
    assert "compute on rank 5" in tab.locator("#path").inner_text()


@pytest.mark.parametrize(("job", "tp"), [(data_parallel, 1), (tensor_parallel, 16), (pipeline, 4)])
def test_as_a_simai_workload(cli, job, tp):
    write(Path("run"), events_of(job))
    written = cli("workload trace run -o step.txt --json").json
    assert (written["gpus"], simflow.read_workload("step.txt").tp) == (16, tp)
    assert "cannot hold all of this trace" in written["warnings"][-1]
    total_us = cli("run step.txt --json").json["total_us"]
    assert total_us == pytest.approx(span_us(events_of(job)), rel=0.15)

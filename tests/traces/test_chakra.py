"""Chakra files: those that `train` writes, and others encoded here by hand."""

import gzip
import json
from pathlib import Path

import pytest

import simflow
from simflow import Settings

SMALL = {"layers": 8, "hidden": 2048, "heads": 16, "seq": 2048, "global_batch": 16, "gpus": 16}
JOBS = {
    "pipeline": {"tp": 2, "pp": 4, "zero": 1},
    "interleaved": {"tp": 4, "pp": 2, "vpp": 2, "sequence_parallel": True},
    "ring attention": {"cp": 4, "pp": 2},
    "experts": {"experts": 8, "topk": 2, "ep": 4, "pp": 2},
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_step_replays_in_the_same_time_on_two_fabrics(job, tmp_path):
    step = simflow.train(**SMALL, **job, gpu_type="A100", chakra=tmp_path / "step")
    same, slower = (simflow.replay(tmp_path / "step", **own) for own in ({}, {"nic": 10}))
    assert (same.gpu_type, same.measured_us, same.stragglers) == ("A100", None, [])
    assert same.step_time_s == pytest.approx(step.step_time_s, rel=0.01)
    expected_s = simflow.train(**SMALL, **job, gpu_type="A100", nic=10).step_time_s
    assert slower.step_time_s == pytest.approx(expected_s, rel=0.01)
    assert expected_s > 1.2 * step.step_time_s


def test_the_files_keep_a_layout_across_sites_and_name_their_dp_groups(tmp_path):
    far, settings = {"sites": 2, "site_links": 1}, Settings(across="dp")
    step = simflow.train(
        None, settings, **SMALL, **JOBS["pipeline"], **far, chakra=tmp_path / "step"
    )
    assert simflow.replay(tmp_path / "step", **far).step_time_s == pytest.approx(
        step.step_time_s, rel=0.01
    )
    assert simflow.replay(tmp_path / "step", dp=8).gpus == 64


def test_overlap_is_noted_and_only_an_earlier_step_is_replaced(cli):
    line = "train --model llama3-8b --seq 2048 --global-batch 16 --zero 3 --dp-overlap --chakra out"
    assert "A replay keeps that" in cli(f"{line} --gpus 16").err
    assert "as slow as its slow GPU" in cli(f"{line} --gpus 2 --slow-gpu 1=0.5").err
    assert sorted(each.name for each in Path("out").iterdir()) == [
        "groups.json",
        "step.0.et",
        "step.1.et",
    ]
    Path("out/mine.txt").touch()
    assert cli(f"{line} --gpus 4").err.endswith("other files. Name a new or empty folder.\n")
    assert (len([*Path("out").iterdir()]), len([*Path().iterdir()])) == (4, 1)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Of (number, an int or bytes)."""
    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for number, value in fields
    )


def node(number, name, kind, time_us=0, deps=(), inputs="", **attributes):
    values = [
        (10, message((1, key.encode()), (29, own.encode()) if isinstance(own, str) else (9, own)))
        for key, own in attributes.items()
    ]
    head = [(1, number), (2, name.encode()), (3, kind), (4, varint(999)), (7, time_us)]
    return message(
        *head, (5, b"".join(map(varint, deps))), (8, message((1, inputs.encode()))), *values
    )


def write(rank, *nodes):
    data = b"".join(varint(len(each)) + each for each in [message((1, b"0.0.4")), *nodes])
    Path(f"job.{rank}.et.gz").write_bytes(gzip.compress(data))


def alone_us(collective, gpus, size):
    return simflow.bench(collective, simflow.build_fabric(gpus), [size]).rows[0].time_us


def test_a_generated_graph_with_a_file_of_groups(cli):
    for rank in range(4):
        gather = node(
            1, "gather", 7, deps=[5], comm_type=2, comm_size=1 << 27, pg_name=str(1 + rank // 2)
        )
        write(
            rank,
            gather,
            node(5, "first", 4, 100 + 900 * (rank == 3)),
            node(2, "last", 4, 50, [1, 77]),
        )
    Path("comm_groups.json").write_text(json.dumps({"1": [0, 1], "2": [2, 3]}))
    found = cli("replay . --json").json
    assert [(row["bytes"], row["group_size"]) for row in found["collectives"]] == [(1 << 28, 2)] * 2
    assert found["simulated_us"] == pytest.approx(
        1050 + alone_us("allgather", 2, 1 << 28), rel=0.01
    )
    assert [(each["rank"], each["cost_us"]) for each in found["stragglers"]] == [
        (3, pytest.approx(900))
    ]


def test_a_converted_trace_has_its_waits_inferred_and_taken_out(cli):
    """Rank 0's host works 5 ms longer, so rank 1's collective and its copy to the host wait."""
    groups = '[\'[{"pg_name": "0", "ranks": [], "group_size": 2}]\']'
    for rank, (host_us, call_us, copy_us) in enumerate([(5100, 20, 30), (100, 5020, 5030)]):
        write(
            rank,
            node(1, "## process_group:init ##", 4, inputs=groups, is_cpu_op=1),
            node(2, "loader", 4, host_us, [1], is_cpu_op=1),
            node(3, "nccl:all_reduce", 7, 10, [2], is_cpu_op=1),
            node(4, "ncclKernel", 7, call_us, [3], comm_type=0, comm_size=1 << 30, pg_id=0),
            node(5, "record_param_comms", 4, 5, [3], is_cpu_op=1),
            node(6, "aten::item", 4, copy_us, [5], is_cpu_op=1),
            node(7, "Memcpy DtoH", 4, 2, [6]),
            node(8, "aten::add", 4, 400, [6], is_cpu_op=1),
            node(9, "add", 4, 10, [8]),
        )
    found = cli("replay . --json").json
    assert (found["measured_us"], found["ranks"][0]["exposed_comm_us"]) == (None, None)
    assert found["simulated_us"] == pytest.approx(
        5000 + alone_us("allreduce", 2, 1 << 30) + 420, rel=0.01
    )
    assert (found["stragglers"][0]["rank"], found["stragglers"][0]["cause"]) == (0, "host")
    assert cli("replay job.1.et.gz --json").json["simulated_us"] < found["simulated_us"] - 4900


def test_cycles_and_damage_are_errors(cli):
    write(0, node(1, "a", 4, 1, [2]), node(2, "b", 4, 1, [1]))
    assert "job.0.et.gz: its nodes depend on each other" in cli("replay .").err
    for rank in (0, 1):  # Each receives before it sends.
        pair = {"comm_size": 8, "comm_src": 1 - rank, "comm_dst": 1 - rank}
        write(rank, node(1, "recv", 6, **pair), node(2, "send", 5, deps=[1], **pair))
    assert "wait for each other in a cycle" in cli("replay .").err
    Path("job.1.et.gz").write_bytes(gzip.decompress(Path("job.1.et.gz").read_bytes())[:-3])
    assert "job.1.et.gz: this is cut short" in cli("replay .").err
    write(0, node(1, "sum", 7, comm_type=0, comm_size=8))
    assert "Give all the ranks or --gpus" in cli("replay job.0.et.gz").err
    assert cli("replay job.0.et.gz --gpus 16 --json").json["collectives"][0]["group_size"] == 16

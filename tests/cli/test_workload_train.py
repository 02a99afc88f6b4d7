import re
import shlex
from collections import Counter
from pathlib import Path

import pytest

JOB = "--layers 4 --hidden 4096 --heads 32 --vocab 1024 --seq 4096 --gpus 16 --micro-batches 4"
SIMAI_TOKEN = re.compile(r"NONE|(ALLREDUCE|ALLGATHER|REDUCESCATTER|ALLTOALL)(_EP|_DP_EP)?")


def test_the_printed_command_runs_it_on_the_same_fabric(cli):
    outcome = cli(f"workload --json train {JOB} --tp 2 --gpu-type A100")
    written = outcome.json
    assert (written["path"], written["gpus"]) == ("train_tp2_dp8.txt", 16)
    following = shlex.split(outcome.err.splitlines()[-1], comments=True)[2:]
    assert following[-2:] == ["--gpu-type", "A100"]
    assert len(cli(" ".join([*following, "--json"])).json["ops"]) == written["ops"]


def test_a_file_may_still_be_named_train(cli):
    assert cli("workload -o train --dp 8 allreduce --json").json["path"] == "train"


@pytest.mark.parametrize(
    "flags", ["", "--zero 1 --recompute full", "--pp 2 --untied-embeddings", "--experts 8 --ep 8"]
)
def test_a_plain_job_runs_in_the_time_that_train_predicts(cli, flags):
    cli(f"workload train {JOB} {flags} -o w.txt")
    step_s = cli(f"train {JOB} {flags} --json").json["step_time_s"]
    assert cli("run w.txt --json").json["total_us"] / 1e6 == pytest.approx(step_s, rel=0.03)


@pytest.mark.parametrize(
    "flags", ["--tp 4 --sequence-parallel --zero 1", "--zero 3", "--experts 8 --ep 4 --dp-overlap"]
)
def test_the_file_has_the_bytes_of_train_in_simais_own_tokens(cli, flags):
    cli(f"workload train {JOB} {flags} -o w.txt")
    rows = [line.split("\t") for line in Path("w.txt").read_text().splitlines()[2:]]
    assert all(SIMAI_TOKEN.fullmatch(row[column]) for row in rows for column in (3, 6, 9))
    written, true = Counter(), Counter()
    for op in cli("run w.txt --json").json["ops"]:
        written[op["collective"], op["group_size"]] += op["bytes"]
    for each in cli(f"train {JOB} {flags} --json").json["messages"]:
        true[each["collective"], each["group_size"]] += each["bytes"] * each["count"]
    assert written == true


@pytest.mark.parametrize(
    ("flags", "lost"),
    [
        ("--cp 2", "each sendrecv over CP is left out"),
        ("--pp 2 --vpp 2", "it has no interleaved schedule"),
        ("--pp 2", "the tied embedding's allreduce"),
        ("--dp-overlap", "not in buckets"),
        ("--tp 2 --sequence-parallel --tp-overlap", "TP collectives block"),
    ],
)
def test_it_says_what_the_format_cannot_hold(cli, flags, lost):
    assert lost in " ".join(cli(f"workload train {JOB} {flags} --json").json["warnings"])

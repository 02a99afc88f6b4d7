import json
import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

import simflow
from simflow.names import flag
from simflow.training.options import JOB_OPTIONS

SMALL = "--layers 8 --hidden 1024 --heads 8 --seq 1024"
JOB = f"{SMALL} --gpus 8 --tp 2 --pp 2 --global-batch 8"
SCRIPT = (
    "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --hidden-size 1024 --bf16 "
    "--num-attention-heads 8 --seq-length 1024 --micro-batch-size 1 --global-batch-size 8 "
    "--tensor-model-parallel-size 2 --sequence-parallel\n"
)


@pytest.mark.parametrize("command", ["train", "workload train", "calibrate"])
def test_help_has_every_job_option_with_the_usual_ones_first(cli, command):
    text = cli(f"{command} --help").out
    listed = re.findall(r"^  (--\S+)", text.replace("[no-]", ""), re.MULTILINE)
    assert {*map(flag, JOB_OPTIONS), "--model", "--from", "--deepspeed"} <= set(listed)
    assert listed.index("--recompute") < listed.index("--kv-rank") > listed.index("--gpus")
    assert "bf16, fp16, fp8, mxfp8 or nvfp4 (bf16)." in text
    assert text.splitlines()[-1].strip().startswith(f"simflow {command}")


def test_flags_reach_the_library(cli):
    flags = "--no-causal --chunk-layers 5,3 --recompute Full --gpu-type A100 --algo tree"
    expected = simflow.train(
        settings=simflow.Settings(algo="tree"),
        **{"layers": 8, "hidden": 1024, "heads": 8, "seq": 1024, "global_batch": 8},
        **{"gpus": 8, "tp": 2, "pp": 2, "gpu_type": "A100"},
        **{"causal": False, "chunk_layers": (5, 3), "recompute": "full"},
    )
    assert cli(f"train {JOB} {flags} --json").json == expected.model_dump(mode="json")


def test_only_a_flag_that_is_given_overrides_a_script(cli):
    Path("run.sh").write_text(SCRIPT)
    job = cli("train --from run.sh --json").json["job"]
    assert (job["tp"], job["dp"], job["sequence_parallel"]) == (2, 4, True)
    job = cli("train --from run.sh --no-sequence-parallel --pp 2 --json").json["job"]
    assert (job["tp"], job["dp"], job["sequence_parallel"]) == (2, 2, False)


def test_a_topology_file_gives_the_gpus(cli):
    cli("topo --gpus 8 --gpu-type A100 -o fabric")
    from_file = cli(f"train {SMALL} --topo fabric --json").json
    built = cli(f"train {SMALL} --gpus 8 --gpu-type A100 --json").json
    assert from_file["step_time_s"] == pytest.approx(built["step_time_s"])


def test_running_out_of_memory_is_an_answer(cli):
    outcome = cli("train --model llama3-70b --gpus 8 --seq 4096")
    assert outcome.code == 0
    assert "Out of memory by" in outcome.out


@pytest.mark.parametrize(
    "flags",
    [
        "--sequence-parallel --tp-overlap --zero 1 --dp-overlap --vpp 2",
        "--schedule zb-1p --zero 3",
        "--schedule seq1f1b --experts 4 --ep 2 --sequence-parallel --gpus-per-server 2",
    ],
)
def test_no_two_slices_of_a_traces_thread_overlap(cli, flags):
    result = cli(f"train {JOB} {flags} --trace step.json --json").json
    threads = defaultdict(list)
    for event in json.loads(Path("step.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            start_ns = round(event["ts"] * 1e3)
            threads[event["pid"], event["tid"]].append(
                (start_ns, start_ns + round(event["dur"] * 1e3))
            )
    assert {stage for stage, _ in threads} == {1, 2}
    for slices in threads.values():
        assert all(one[1] <= other[0] for one, other in pairwise(sorted(slices)))
    last_s = max(end_ns for slices in threads.values() for _, end_ns in slices) / 1e9
    assert last_s >= 0.999 * result["step_time_s"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --seq 8", "no model was given"),
        ("train --model lama3-8b --seq 8", "Did you mean llama3-8b"),
        (f"train {SMALL} --micro-batch 0", "--micro-batch is '0'"),
        (f"train {SMALL} --imbalance nan", "--imbalance is 'nan'"),
        (f"train {SMALL} --split-strategy even", "--split-strategy: unknown"),
        (f"train {SMALL} --chunk-layers 4,x", "an item of --chunk-layers is 'x'"),
        (f"train {SMALL} --tp 3", "--tp = 3 does not divide --heads = 8"),
        ("train --from run.sh --html run.sh", "also an input"),
        ("train --model . --seq 8 --trace config.json", "also an input"),
        (f"train {SMALL} --trace new.json --html /dev/full", "/dev/full"),
        ("workload train --from run.sh -o run.sh", "also an input"),
        ("workload train --from missing.sh", "missing.sh: cannot read it"),
    ],
)
def test_bad_input_gets_one_error_and_changes_no_file(cli, line, message):
    Path("run.sh").write_text(SCRIPT)
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
    Path("config.json").write_text(json.dumps({"model_type": "llama", **shape}))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = cli(line)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before

"""A command's options fill in what a case leaves out, and never override it."""

from pathlib import Path

import pytest

import simflow
from tests.study.sweeps import SCRIPT, TINY, rows_of, swept, write_input

MINDSPEED = """\
Issues
Pull Requests
spec:
  data_path: /data/text
  nnodes: 1
  max_steps: 20
  mbs: 2 # micro-batch-size
  gbs: 16
products:
  - { id: [ 'a' ], use_mcore: [ True, False ], tp_size: [ 2 ], pp_size: [ 2 ], vp_size: [ 1 ], \
training_dtype: [ fp16 ], extra_args: [ '"--sequence-parallel --global-batch-size 32"' ] }
  - { id: [ 'b' ], tp_size: [ 1 ], pp_size: [ 2 ], vp_size: [ 0 ], seq_len: [ 2048 ] }
  # - { id: [ 'c' ] }exp.sh"""


@pytest.mark.parametrize("gpu_type", ["H100", "910B"])
def test_mindspeeds_keys_are_megatrons_arguments(cli, gpu_type):
    Path("m.yaml").write_text(MINDSPEED)
    model = f"--gpus 8 --layers 8 --hidden 512 --heads 8 --seq 1024 --gpu-type {gpu_type}"
    report = cli(f"sweep m.yaml {model} --slow-gpu 0=0.5 --json").json
    assert (report["ok"], report["warnings"]) == (3, [])
    first, _, last = rows_of(report["path"])
    assert [last[key] for key in ("seq", "vpp", "dp", "slow_gpu")] == ["2048", "1", "4", "0=0.5"]
    step = simflow.train(
        settings=simflow.Settings(slow_gpu="0=0.5"),
        **{"gpus": 8, "layers": 8, "hidden": 512, "heads": 8, "seq": 1024, "gpu_type": gpu_type},
        megatron_args="--micro-batch-size 2 --global-batch-size 32 --fp16 --sequence-parallel "
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
        "--num-layers-per-virtual-pipeline-stage 1 --use-legacy-models",
    )
    assert float(first["step_time_s"]) == step.step_time_s


_BENCH = "collective: allreduce, size: 1M"


@pytest.mark.parametrize(
    ("own", "options"),
    [
        (f"{TINY}, gpus: 8, tp: 2", {"tp": 4}),
        (f"{TINY}, gpus: 8, tp_size: 1", {"tp": 4}),
        (f"{TINY}, nnodes: 1", {"gpus": 16}),
        (f"{TINY}, gpus: 8, gbs: 16", {"micro_batches": 8}),
        (f"{TINY}, gpus: 8, micro_batches: 2", {"global_batch": 64}),
        (f"{TINY}, gpus: 8, pp: 2, gbs: 8, vp_size: 1", {"vpp": 1}),
        (f"{TINY}, extra_args: --recompute-activations", {"recompute": "full"}),
        ("model: llama2-7b, gpus: 8, tp: 8", {"layers": 2, "hidden": 1024}),
        ("from: run.sh", {"tp": 4, "gpus": 16, "model": "llama2-7b", "precision": "fp16"}),
        (f"{_BENCH}, topo: fabric", {"gpus": 8, "gpu_type": "A100"}),
        (f"{_BENCH}, gpus: 8", {"topo": "fabric", "tp": 2}),
        (f"{_BENCH}, gpus: 16, nccl: NCCL_ALGO=ring", {"algo": "tree"}),
    ],
)
def test_an_option_never_overrides_the_file(tmp_path, monkeypatch, own, options):
    monkeypatch.chdir(tmp_path)
    write_input(tmp_path, "topo")
    write_input(tmp_path, "script")
    _, alone = swept(tmp_path, f"spec: {{{own}}}")
    result, rows = swept(tmp_path, f"spec: {{{own}}}", **options)
    assert (rows, rows[0]["status"]) == (alone, "ok")
    assert result.warnings[0].count("--") == len(options)


def test_options_replace_defaults_and_are_listed_as_inputs(tmp_path):
    (tmp_path / "run.sh").write_text(SCRIPT)
    more = "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 2"
    options = {"attention": "flash", "megatron_args": more, "nccl": {"NCCL_PROTO": "LL"}}
    _, (row,) = swept(tmp_path, "spec: {from: run.sh, nccl: NCCL_ALGO=Ring}", **options)
    settings = simflow.Settings(algo="ring", proto="ll")
    step = simflow.train(None, settings, script=tmp_path / "run.sh", attention="flash", pp=2)
    assert float(row["step_time_s"]) == step.step_time_s
    assert (row["attention"], row["nccl"]) == ("flash", "NCCL_PROTO=LL NCCL_ALGO=Ring")


def test_a_models_usual_sequence_is_only_a_default(tmp_path):
    _, (row,) = swept(tmp_path, "spec: {model: llama2-7b, gpus: 8, tp: 8}", seq=512)
    assert row["seq"] == "512"

import pytest
from hypothesis import given

import simflow
from simflow.errors import InputError
from simflow.report.training_text import training_text
from simflow.training.launch.logs.reading import is_training_log, read_log
from simflow.training.setup import read_job_inputs
from tests.damage import QUICK, damaged, result_or_clear_error

ARGUMENTS = {
    "attention_backend": "AttnBackend.auto",
    "bf16": True,
    "cp_comm_type": ["p2p"],
    "create_attention_mask_in_dataloader": False,
    "fp8": None,
    "group_query_attention": False,
    "hidden_size": 512,
    "kv_lora_rank": 32,
    "lr": 0.001,
    "moe_layer_freq": 1,
    "num_attention_heads": 8,
    "num_layers": 4,
    "num_query_groups": 1,
    "micro_batch_size": 1,
    "pipeline_model_parallel_size": 2,
    "seq_length": 1024,
    "tensor_parallel_num_weight_shards": 1,
    "world_size": 16,
}


def table(arguments):
    rows = (f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in arguments.items())
    return f"------ arguments ------\n{''.join(rows)}------ end of arguments ------\n"


TABLE = table(ARGUMENTS)


def lines(times_ms, batch=32, first=1, skipped=0):
    return "".join(
        f" [2025-01-02 03:04:05] iteration {number:8}/{100:8} | consumed samples: {64:12} |"
        f" elapsed time per iteration (ms): {time_ms:.1f} | learning rate: 1.000000E-04 |"
        f" global batch size: {batch:5} | number of skipped iterations: {skipped:3} |\n"
        for number, time_ms in enumerate(times_ms, start=first)
    )


STEADY = lines([9000, 2000, 1010, 1000, 990])


@pytest.fixture
def read(tmp_path):
    def log(text, encoding="utf-8"):
        (tmp_path / "train.log").write_text(text, encoding)
        return read_log(tmp_path / "train.log")

    return log


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (STEADY, None),
        ("".join(f"[rank7]: {line}\nNCCL INFO ring\n" * 2 for line in STEADY.split("\n")), None),
        (STEADY.replace("\n", ""), None),
        (STEADY.replace("(ms)", "(s)").replace(".0 |", "e-3 | TFLOPs: 150.1 |"), None),
        (STEADY + lines([400] * 9, first=6, skipped=1), None),
        (STEADY + " iteration 6/100 | elapsed time per iteration (ms): 10", "Damaged"),
        (lines([500] * 9) + STEADY, "2 runs"),
        (lines([300] * 5, batch=8) + lines([1010, 1000, 990], first=6), "batch changes"),
    ],
    ids=range(8),
)
def test_the_median_of_the_steady_iterations(read, text, warning):
    log = read(text)
    assert (log.step_time_s(1), len(log.steps), log.global_batch) == (1.0, 3, 32)
    assert [warning in each for each in log.warnings] == [True] * bool(warning)
    assert "no table" in log.no_job


def test_short_and_unsteady_logs_are_warned_of(read):
    assert "start-up" in read(lines([9000]), "utf-16").warnings[0]
    assert read(lines([9000, 1000])).step_time_s(1) == 1
    assert "not steady" in read(lines([1, 1, 500, 1000, 2000])).warnings[0]


@pytest.fixture
def train(tmp_path):
    def result(text, **options):
        (tmp_path / "train.log").write_text(text)
        return simflow.train(script=tmp_path / "train.log", **options)

    return result


def test_the_table_of_arguments_reads_as_a_job(train):
    step = train(
        TABLE + " > padded vocab (size: 999) with 25 dummy tokens (new size: 1024)" + STEADY
    )
    expected = {"layers": 4, "kv_heads": 8, "kv_rank": 0, "vocab": 1024, "global_batch": 32}
    assert (expected | {"mask_broadcast": False, "stack": "tuned"}).items() <= step.job.items()
    assert (step.gpus, step.not_modelled) == (16, [])


def test_an_old_table_has_that_eras_names_and_kernels(train):
    old = {"batch_size": 2, "model_parallel_size": 4, "world_size": 16, "fp16": True, "gas": 3}
    old |= {"num_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "seq_length": 1024}
    job = train(table(old) + " iteration 1/9 | elapsed time per iteration (ms): 10.0 |").job
    assert (job["tp"], job["micro_batch"], job["global_batch"]) == (4, 2, 2 * 3 * 16 // 4)
    assert (job["attention"], job["stack"], job["mask_broadcast"]) == ("unfused", "fused", False)


@pytest.mark.parametrize(
    ("ratio", "verdict", "words"),
    [
        (1.05, "healthy", "within simflow's usual error of about 9%"),
        (1.15, "healthy", "shows no fault"),
        (1.5, "slow", "50% longer"),
        (0.7, "faster", "30% shorter"),
    ],
)
def test_the_verdict(train, ratio, verdict, words):
    long = table(ARGUMENTS | {"hidden_size": 4096, "seq_length": 8192})
    predicted_s = train(long + STEADY, gpu_type="A100").step_time_s
    run = train(long + lines([1e3 * ratio * predicted_s] * 5), gpu_type="A100").measured
    assert (run.ratio, run.iterations) == (pytest.approx(ratio, rel=1e-3), 3)
    assert (run.verdict, words in run.summary) == (verdict, True)
    assert bool(run.next_checks) == (verdict != "healthy")


def test_an_assumed_gpu_or_another_job_is_not_compared(train):
    named = "| 0  NVIDIA A100-SXM4-40GB   On |\n" + TABLE + STEADY
    assert (train(named).gpu_type, train(named).measured.verdict) == ("A100-40", "slow")
    for step, cause in (
        (train(TABLE + STEADY), "does not name its GPU"),
        (train(named, gpu_type="H100"), "the log's GPU is NVIDIA A100"),
        (train(named, pp=4), "the log's pp is 2, but the job's is 4"),
        (train(named, megatron_args="--seq-length 64"), "the log's seq is 1024"),
    ):
        assert (step.measured.verdict, step.measured.ratio) == ("unknown", None)
        assert cause in step.measured.summary
        assert any(line.split()[:4] == ["step", "1.000", "s", "-"] for line in training_text(step))


@pytest.mark.parametrize(
    "report",
    [
        "[Rank 0] (after 1 iterations) memory (MB) | max allocated: 1024.0 | max reserved: 2048.0"
        "[Rank 9] (after 1 iterations) memory (MB) | max allocated: 3072.0 | max reserved: 40000.0",
        "[Rank 9] (after 1 iterations) memory (GB) | mem-max-allocated-gigabytes: 3.2212 |"
        " mem-max-reserved-gigabytes: 41.943",
    ],
)
def test_memory_is_set_beside_its_stages(train, report):
    step = train(f"{TABLE}{report}\n{STEADY}", gpu_type="A100-40")
    run = step.measured
    assert (run.peak_memory_gb, run.memory_kind) == (pytest.approx(3, rel=1e-4), "allocated")
    assert (run.memory_rank, run.memory_stage) == (9, 1)
    assert run.predicted_memory_gb == step.memory_per_stage_gb[1]
    assert run.observations == ["Memory is near the limit: 39.1 of 40.0 GiB are held."]


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        (lines([1000, 1000, 1000, 1000, 1200]), "Steps are unsteady"),
        (lines([1000] * 20 + [9000]), "put the mean 42% above"),
        (STEADY + lines([900], first=6, skipped=3), "3 iterations skipped"),
        (
            STEADY + "time (ms) | forward: 300.00 | batch-generator: 450.00\n",
            ": batch-generator 450",
        ),
        (
            STEADY + "(min, max) time across ranks (ms):\n  all-grads-sync ....: (10.00, 400.00)\n",
            "all-grads-sync 10.00 ms to 400.00 ms",
        ),
    ],
    ids=range(5),
)
def test_what_the_log_shows(train, text, seen):
    assert seen in " ".join(train(TABLE + text).measured.observations)


def test_a_log_with_only_the_job_or_only_the_steps(train, tmp_path):
    step = train(TABLE)
    assert step.measured is None
    assert "nothing is measured" in step.warnings[0]
    with pytest.raises(InputError, match="log of the last rank"):
        simflow.calibrate_step(tmp_path / "train.log", tmp_path / "site.toml")
    with pytest.raises(InputError, match=r"takes [0-9.]+ s, but it has no table.*--model, --gpus"):
        train(STEADY, seq=64)
    flags = "--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 64 --bf16"
    assert train(STEADY, megatron_args=flags, gpus=8).job["global_batch"] == 32
    (tmp_path / "run").write_text(
        f"#!/bin/bash\n#{STEADY.splitlines()[0]}\n"
        f"torchrun --nproc_per_node 8 a.py {flags} --global-batch-size 32"
    )
    step = simflow.train(script=tmp_path / "run", log=tmp_path / "train.log", gpu_type="H100")
    assert (step.job["layers"], step.measured.step_time_s, step.measured.verdict) == (2, 1, "slow")
    assert not any(map(is_training_log, [tmp_path / "run", tmp_path, "absent", "-"]))


def test_the_log_of_an_encoder_is_refused(train):
    with pytest.raises(InputError, match="building BERT model"):
        train(f"{TABLE}building BERT model ...\n{STEADY}")


NEMO_CONFIGURATION = """\
[NeMo I 2025-01-01 00:00:00 train:1] Experiment configuration
    trainer:
      devices: 8
      num_nodes: 2
      precision: bf16
    model:
      mcore_gpt: true
      micro_batch_size: 1
      tensor_model_parallel_size: 2
      virtual_pipeline_model_parallel_size: null
      global_batch_size: 32
      encoder_seq_length: 1024
      num_layers: 4
      hidden_size: 512
      num_attention_heads: 8
      optim:
        name: distributed_fused_adam
        betas:
        - 0.9
[NeMo I 2025-01-01 00:00:01 model:1] Padded vocab_size: 1024, original vocab_size: 999, dummy
  world: 3
"""
MLPERF_STEP = ':::MLLOG {{"value": {{"train_step_time": {1}}}, "metadata": {{"step": {0}}}}}\n'
MLPERF_MEAN = ':::MLLOG {"value": {"throughput": 9, "train_step_time": 7, "max_memory_usage": 5}}\n'
NEMO = NEMO_CONFIGURATION + "".join(map(MLPERF_STEP.format, range(5), (9, 3, 1.1, 1, 0.9)))


@pytest.mark.parametrize(
    ("prefix", "step_line", "end"),
    [
        ("   0: ", MLPERF_STEP, MLPERF_MEAN),
        ("", "Epoch 0: 3/9 [00:01, global_step={0}.00, train_step_timing in s={1}]\r" * 2, ""),
        ("[rank0]:", "iteration 1/9 | global_step: {0} | train_step_timing in s: {1} |\n", ""),
    ],
)
def test_nemos_log(train, prefix, step_line, end):
    text = NEMO_CONFIGURATION + "".join(map(step_line.format, range(5), (9, 3, 1.1, 1, 0.9))) + end
    noise = "   7: NCCL INFO ring\n" * bool(prefix)
    step = train("".join(f"{prefix}{line}\n{noise}" for line in text.splitlines()))
    expected = {"layers": 4, "tp": 2, "dp": 8, "global_batch": 32, "zero": 1, "vocab": 999}
    assert expected.items() <= step.job.items()
    assert (step.measured.step_time_s, step.measured.iterations, step.not_modelled) == (1, 3, [])
    assert (step.measured.peak_memory_gb, step.measured.memory_kind) == (5 if end else None, None)


# Two layers of 512 x (512 + 2 x 128 + 512 + 3 x 1536 + 2), two embeddings of 1,024 and a norm.
TITAN_START = """\
[titan] INFO - Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]
[titan] INFO - Building llama3 mine with TransformerModelArgs(dim=512, n_layers=2, n_heads=8, \
n_kv_heads=2, vocab_size=1024, multiple_of=256, ffn_dim_multiplier=None, norm_eps=1e-05)
[titan] INFO - CUDA capacity: NVIDIA H200 with 139.81GiB memory
[titan] INFO - Model llama3 mine size: 7,080,448 total parameters
[titan] INFO - Applied full activation checkpointing to the model
[titan] INFO - Compiling each TransformerBlock with torch.compile
[titan] INFO - Trainer is initialized with local batch size 2, global batch size 16, \
gradient accumulation steps 2, sequence length 1024, total steps 50
"""
TITAN_STEPS = "".join(
    f"[titan] 2026-01-01 00:00:{5 * n + 1:02},000 - INFO - \x1b[31mstep: {10 * n:2}  loss: 9.1"
    f"  memory: 19.45GiB(30.39%)  \x1b[34mtps: 4,096  tflops: 56.37  mfu: 18.91%\n"
    for n in range(1, 6)
)


def test_torchtitans_log(train):
    step = train(TITAN_START + TITAN_STEPS)
    expected = {"tp": 2, "dp": 4, "micro_batch": 2, "zero": 3, "recompute": "full", "ffn": 1536}
    assert (expected | {"stack": "fused", "kv_heads": 2}).items() <= step.job.items()
    run = step.measured
    assert run.step_time_s == 16 * 1024 / 8 / 4096
    assert (run.peak_memory_gb, run.memory_kind) == (19.45, "reserved")
    assert (step.gpu_type, step.parameters, run.verdict) == ("H200", 7_080_448, "slow")
    flavour = train(TITAN_START.replace("mine", "8B") + TITAN_STEPS)
    assert flavour.model == "llama3-8b"
    assert "the log shows 7,080,448 parameters" in flavour.measured.summary


def test_torchtitans_steps_alone(train):
    with pytest.raises(InputError, match="Give --model, --seq, --gpus, --global-batch"):
        train(TITAN_STEPS)
    job = {"model": "gpt3-125m", "seq": 1024, "gpus": 8, "gpu_type": "H100"}
    run = train(TITAN_STEPS, global_batch=32, **job).measured
    assert (run.step_time_s, run.verdict) == (pytest.approx(0.5), "unknown")  # By the clock.
    assert "2,048 tokens a step for each GPU, but the job has 4,096" in run.summary
    unclocked = TITAN_STEPS.replace(",000 ", " ")
    assert train(unclocked, global_batch=32, **job).measured.step_time_s == 1


def test_plans_sweeps_and_calibration_take_a_log(tmp_path):
    log = tmp_path / "train.log"
    log.write_text(TABLE + STEADY)
    assert simflow.plan(script=log, top=1).plans[0].pp == 2
    (tmp_path / "m.yaml").write_text("spec: {from: train.log, micro_batch: [1, 2]}")
    cases = simflow.sweep(tmp_path / "m.yaml", tmp_path / "out", gpu_type="A100").to_frame()
    assert list(cases["status"]) == ["ok", "ok"]
    log.write_text(NEMO.replace("512", "4096"))
    time_s = 1.2 * simflow.train(script=log).step_time_s
    log.write_text(NEMO_CONFIGURATION.replace("512", "4096") + MLPERF_STEP.format(1, time_s))
    assert simflow.calibrate_step(log, tmp_path / "site.toml").measured_s == pytest.approx(time_s)


@pytest.mark.parametrize("text", [TABLE + STEADY, NEMO, TITAN_START + TITAN_STEPS], ids=range(3))
def test_a_damaged_log_is_read_or_refused(tmp_path, text):
    @QUICK
    @given(damaged(text))
    def check(data):
        asked = result_or_clear_error(
            lambda path: read_job_inputs(None, None, {"log": path}), tmp_path / "log", data
        )
        assert asked is None or all(0 < step.time_s < 1e6 for step in asked.request.log.steps)

    check()

"""Each framework's configuration, as a small file whose job is worked out by hand."""

# ruff: noqa: E501 - a case is a line.

import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

import simflow
from simflow.errors import InputError
from simflow.training.job import checked_options, job_of
from simflow.training.launch.frameworks import tables
from simflow.training.launch.frameworks.sources import nemo_source
from simflow.training.launch.reading import launch_request, request_of, source_request
from simflow.training.options import JOB_OPTIONS
from tests.damage import QUICK, damaged, result_or_clear_error

MEGATRON = """\
ENV_VARS:
  NCCL_NVLS_ENABLE: 0
  WIDTH: 512
TEST_TYPE: regular
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: ${WIDTH}
  --num-attention-heads: 8
  --tensor-model-parallel-size: ${TP}
  --pipeline-model-parallel-size: 2
  --pipeline-model-parallel-layout: Et|t*3L
  --micro-batch-size: ${MBS:-2}
  --global-batch-size: 32
  --seq-length: $SEQ
  --swiglu: true
  --sequence-parallel: false
  --bf16: true
  --save: ${NOWHERE}/checkpoints
  --made-up: 3
"""
TITAN = """\
[job]
description = "x"
[model]
name = "llama3"
flavor = "8B"
[training]
local_batch_size = 4
seq_len = 4096
[parallelism]
tensor_parallel_degree = 2
pipeline_parallel_schedule = "Interleaved1F1B"
[quantize.linear.float8]
enable_fsdp_float8_all_gather = true
"""
OLD_TITAN = """\
[model]
name = "llama2"
flavor = "7B"
norm_type = "fused_rmsnorm"
[training]
batch_size = 8
data_parallel_degree = 4
tensor_parallel_degree = 2
compile = true
[experimental]
pipeline_parallel_degree = 2
enable_async_tensor_parallel = true
[float8]
enable_float8_linear = true
[activation_checkpoint]
mode = "selective"
selective_ac_option = "op"
"""
NEMO = """\
defaults:
  - _self_
  - optional tp_overlap@model.ub_tp_comm_overlap_cfg:
trainer: {devices: 8, num_nodes: 2, precision: bf16-mixed}
exp_manager: {exp_dir: "${base_results_dir}/x"}
model:
  mcore_gpt: true
  micro_batch_size: 1
  global_batch_size: ${multiply:${trainer.devices}, 4}
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: 3
  encoder_seq_length: ${.data.seq_length}
  num_layers: 12
  hidden_size: 1024
  ffn_hidden_size: ${multiply:3, ${.hidden_size}}
  num_attention_heads: 16
  activation: fast-swiglu
  share_embeddings_and_output_weights: false
  fp8: false
  fp8_hybrid: true
  fp8_params: true
  activations_checkpoint_granularity: full
  activations_checkpoint_method: block
  activations_checkpoint_num_layers: 1
  tokenizer: {library: huggingface, type: meta-llama/Meta-Llama-3-8B, model: null}
  data: {seq_length: 2048}
  optim: {name: distributed_fused_adam, grad_sync_dtype: bf16, lr: 1e-4}
"""
AUTOMODEL = """\
step_scheduler: {global_batch_size: 64, local_batch_size: 8}
model:
  pretrained_model_name_or_path: meta-llama/Llama-3.1-8B
distributed:
  _target_: nemo_automodel.components.distributed.fsdp2.FSDP2Manager
  dp_size: none
  pp_size: 4
autopipeline:
  pp_schedule: interleaved1f1b
  pp_microbatch_size: 2
  layers_per_stage: 3
  round_virtual_stages_to_pp_multiple: down
packed_sequence: {packed_sequence_size: 1024}
peft: {dim: 16, target_modules: ["*.q_proj", "*.v_proj"]}
optimizer: {_target_: torch.optim.AdamW}
"""
NEOX = """\
# A comment
{
  "pipe-parallel-size": 0, "model-parallel-size": 2,
  "num-layers": 4, "hidden-size": 768, "num-attention-heads": 12, "seq-length": 1024,
  "activation": "swiglu", "intermediate_size": 6000, "mlp_multiple_of": 256,
  "pos-emb": "rotary", "gpt_j_residual": true, "attention_config": [[["flash"], 4]],
  "zero_optimization": {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 5e8,},
  "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3,
  "fp16": {"enabled": true},
}
"""
NANOTRON = """\
model:
  model_config: {hidden_size: 512, num_attention_heads: 8, num_hidden_layers: 4, intermediate_size: 1024}
parallelism: {dp: 3, pp: 2, tp: 2, tp_mode: REDUCE_SCATTER, pp_engine: 1f1b}
tokens: {micro_batch_size: 2, batch_accumulation_per_replica: 5, sequence_length: 256}
optimizer: {zero_stage: 1, accumulate_grad_in_fp32: true}
lighteval:
  parallelism: {dp: 8, pp: 1, tp: 1}
"""
FOUNDRY = """\
variables: {max_seq_len: 1024}
max_seq_len: ${variables.max_seq_len}
model: {name: mpt_causal_lm, d_model: 768, n_heads: 12, n_layers: 2, attn_config: {alibi: true}}
global_train_batch_size: 64
device_train_microbatch_size: 16
fsdp_config: {sharding_strategy: SHARD_GRAD_OP, mixed_precision: PURE, activation_cpu_offload: true}
"""
FACTORY = """\
model_name_or_path: meta-llama/Meta-Llama-3-8B-Instruct
stage: sft
finetuning_type: lora
lora_rank: 4
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
bf16: true
resume_from_checkpoint: null
"""
ACCELERATE = """\
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD, fsdp_offload_params: true}
mixed_precision: bf16
num_machines: 4
num_processes: 16
"""
SAMPLES = [MEGATRON, TITAN, NEMO, AUTOMODEL, NEOX, NANOTRON, FOUNDRY, FACTORY, ACCELERATE]


@pytest.fixture
def save(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def write(text, name=None):
        path = tmp_path / (name or ("job.toml" if text.startswith("[") else "job.yaml"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


def read(path, gpus=None, model=None, script_args=None, env=None, **options):
    return request_of(options, gpus, model, path, script_args=script_args, env=env)


def check(request, expected):
    """`expected` is like `tp=2 zero=3`, of the whole job."""
    job, _ = job_of(request.options, request.gpus)
    wanted = dict(word.split("=") for word in expected.split())
    assert job.layout.gpus == int(wanted.pop("gpus", job.layout.gpus))
    assert {name: job.options[name] for name in wanted} == checked_options(wanted)


@pytest.mark.parametrize(
    ("text", "given", "expected", "not_modelled"),
    [
        (
            MEGATRON,
            {"gpus": 8, "env": ["TP=2", "SEQ=256"]},
            "hidden=512 tp=2 dp=2 seq=256 micro_batch=2 chunk_layers=1,3 gated_mlp=1 "
            "sequence_parallel=0",
            ["--made-up"],
        ),
        (MEGATRON, {"gpus": 8, "tp": 4, "seq": 128}, "tp=4 seq=128", ["--made-up"]),
        (
            TITAN,  # A float8 table alone does nothing, and nor does a schedule.
            {"gpus": 16},
            "layers=32 seq=4096 micro_batch=4 global_batch=32 sequence_parallel=1 zero=3 "
            "sharding=fsdp gradient_bytes=4 stack=eager precision=bf16 quantized_weights=0 "
            "recompute=full recompute_interval=2 vpp=1",
            [],
        ),
        (
            TITAN,  # 32 layers, the embedding and the head are 34 places: 9, 9, 8 and 8.
            {"gpus": 16, "pp": 2},
            "vpp=2 chunk_layers=8,9,8,7 micro_batch=1 micro_batches=4",
            [],
        ),
        (
            OLD_TITAN,
            {},
            "gpus=16 hidden=4096 seq=2048 micro_batch=4 global_batch=32 tp_overlap=1 "
            "stack=fused precision=fp8 recompute=op chunk_layers=16,16",
            [],
        ),
        (
            NEMO,
            {},
            "gpus=16 global_batch=32 vpp=3 seq=2048 ffn=3072 gated_mlp=1 norm=layer vocab=128256 "
            "untied_embeddings=1 precision=bf16 quantized_weights=0 stack=tuned zero=1 "
            "gradient_bytes=2 recompute=full recompute_layers=1",
            [],
        ),
        (NEMO, {"model": "llama2-7b", "vpp": 2}, "layers=32 ffn=11008 norm=rms vocab=32000", []),
        (
            AUTOMODEL,  # 32 layers by 3 are 11 chunks, rounded down to 8.
            {"gpus": 32},
            "seq=1024 vpp=2 chunk_layers=4*8 micro_batch=2 micro_batches=4 lora_rank=16 "
            "lora_targets=q,v master_bytes=0 moment_bytes=4",
            [],
        ),
        (
            AUTOMODEL,
            {"gpus": 8},
            "micro_batches=16",
            ["gradient accumulation that drains the pipeline"],
        ),
        (
            NEOX,  # A third of 6000, rounded up to 256.
            {"gpus": 8},
            "pp=1 tp=2 ffn=2048 gated_mlp=1 norm=layer global_batch=48 attention=flash zero=1 "
            "sharding=deepspeed dp_overlap=1 precision=fp16 vocab=50257",
            ["gpt_j_residual true"],
        ),
        (
            NANOTRON,
            {},
            "gpus=12 global_batch=30 sequence_parallel=1 gated_mlp=1 untied_embeddings=1 "
            "vocab=32000 zero=1 gradient_bytes=4 schedule=1f1b",
            [],
        ),
        (NANOTRON, {"gpus": 4}, "dp=1 global_batch=10", []),
        (
            FOUNDRY,  # A rank has only 8 of the 64 sequences.
            {"gpus": 8},
            "seq=1024 ffn=3072 vocab=50368 positions=alibi micro_batch=8 zero=2 gradient_bytes=2",
            [],
        ),
        (FACTORY, {"gpus": 4}, "vocab=128256 seq=2048 global_batch=8 lora_rank=4 stack=eager", []),
        (
            ACCELERATE,
            {"model": "llama2-7b"},
            "gpus=16 zero=3 dp_shard=4 dp_replicate=4 offload_optimizer=1 offload_weights=1",
            [],
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_a_file_gives_its_job(save, text, given, expected, not_modelled):
    request = read(save(text), **given)
    check(request, expected)
    assert request.not_modelled == not_modelled


@pytest.mark.parametrize(
    ("text", "arguments", "given", "expected"),
    [
        (NEMO, "model.cpu_offloading=false model.cpu_offloading_num_layers=3", {}, "offload_layers=0"),
        (NEMO, "model.cpu_offloading=true model.cpu_offloading_num_layers=${sum:6,-1}", {}, "offload_layers=5"),
        (NEMO, "", {}, "dropout=1"),
        (NEMO, "model.hidden_dropout=0.0", {}, "dropout=0"),
        (NEOX, "num_layers=4 checkpoint_activations=true checkpoint_in_cpu=true", {"gpus": 8}, "offload_layers=4"),
        (NEOX, "checkpoint_activations=false checkpoint_in_cpu=true", {"gpus": 8}, "offload_layers=0"),
        (FOUNDRY, "model.n_layers=3 fsdp_config.activation_checkpointing=true", {"gpus": 8}, "offload_layers=3"),
        (FOUNDRY, "device_train_microbatch_size=auto", {"gpus": 8, "micro_batch": 2}, "micro_batch=2"),
        (AUTOMODEL, "benchmark.num_nodes=4 benchmark.peak_tflops=989", {}, "gpus=32"),
        (AUTOMODEL, "slurm.nodes=8 slurm.ntasks_per_node=4", {}, "gpus=32"),
    ],
    ids=range(10),
)  # fmt: skip
def test_keys_that_depend_on_others(save, text, arguments, given, expected):
    check(read(save(text), script_args=arguments, **given), expected)


def test_what_a_file_leaves_open_is_not_guessed(save):
    blackwell = "benchmark.num_nodes=4 benchmark.peak_tflops=2250"  # A node has 4 GPUs, or 8.
    assert read(save(AUTOMODEL), script_args=blackwell).gpus is None
    tuning = save("step_scheduler: {a: 1}\nmodel: {pretrained_model_name_or_path: x/Llama-3.1-8B}")
    with pytest.raises(InputError, match=r"no sequence length.*Give --seq"):
        read(tuning, gpus=8)
    check(read(tuning, gpus=8, seq=256), "seq=256")
    with pytest.raises(InputError, match=r"depends on \$\{int_div:4,0\}"):
        read(save(NEMO), script_args="model.num_layers=${int_div:4,0}")


@pytest.mark.parametrize(
    ("arguments", "expected", "not_modelled"),
    [
        ("--model.converters float8", "precision=fp8 quantized_weights=1", []),
        ("--model.converters=mx --compile.enable", "precision=mxfp8 stack=fused fused_loss=1", []),
        ("--compile.enable --compile.components loss", "stack=eager fused_loss=1", []),
        ("--activation-checkpoint.mode none", "recompute=none", []),
        ("--activation_checkpoint.selective_ac_option 3", "recompute_interval=3", []),
        ("--training.global_batch_size 64", "micro_batch=4 micro_batches=2", []),
        ("--training.batch_size 2 --training.enable_cpu_offload", "micro_batch=2 offload_weights=1", []),
        ("--parallelism.fsdp_reshard_after_forward never", "zero=2", []),
        ("--parallelism.context_parallel_degree 2", "dp=4 cp_algo=allgather", []),
        ("--parallelism.data_parallel_shard_degree 1 --parallelism.data_parallel_replicate_degree 8", "zero=0 dp_replicate=1", []),
        ("--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule DualPipeV", "schedule=dualpipe-v vpp=2", []),
        (
            "--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule LoopedBFS",
            "vpp=2",
            ["--parallelism.pipeline_parallel_schedule LoopedBFS"],
        ),
        (
            "--model.name deepseek_v3 --model.flavor 16B --parallelism.expert_parallel_degree 8 --model.converters quantize.linear.float8",
            "experts=64 ep=8 expert_tp=1 dispatcher=alltoall grouped_gemm=1",
            ["--model.converters quantize.linear.float8"],
        ),
        ("--model.name qwen3 --model.flavor 30B-A3B", "experts=128", []),
        ("--model.name llama4 --model.flavor 17bx16e", "experts=16 mixers=full", []),
        ("--training.made_up 1 --metrics.made_up 1", "tp=2", ["--training.made_up"]),
    ],
)  # fmt: skip
def test_torchtitans_options_override_its_file(save, arguments, expected, not_modelled):
    request = read(save(TITAN), gpus=16, script_args=arguments)
    check(request, expected)
    assert request.not_modelled == not_modelled


def test_defaults_are_marked_and_variables_reach_nccl(save):
    request = read(save(TITAN), gpus=16, env=["NCCL_ALGO=Ring"])
    assert {"zero", "recompute", "gradient_bytes"} <= request.assumed
    assert not {"tp", "seq", "micro_batch"} & request.assumed
    assert request.nccl == {"NCCL_ALGO": "Ring"}
    assert read(save(MEGATRON), tp=1, seq=8).nccl == {"NCCL_NVLS_ENABLE": "0"}


TITAN_LINE = (
    "torchrun --nnodes 4 --nproc_per_node 8 -m torchtitan.train --model.name llama3 "
    "--model.flavor 8B --training.seq_len 8192 --training.local_batch_size 1 "
    "--parallelism.data_parallel_replicate_degree 4 --parallelism.data_parallel_shard_degree 8"
)
TRAINER_FLAGS = "--model_name_or_path Llama-2-7b-hf --per_device_train_batch_size 2"


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        (TITAN_LINE, {}, "gpus=32 layers=32 seq=8192 global_batch=32 dp_shard=8 dp_replicate=4"),
        (
            "torchrun --nproc_per_node=8 train.py --job.config_file ./c/a.toml --training.seq_len 64",
            {"c/a.toml": TITAN},
            "gpus=8 tp=2 seq=64",
        ),
        (
            "CONFIG_FILE=a.toml torchrun --nproc_per_node=8 -m torchtitan.train",
            {"a.toml": TITAN},
            "gpus=8 seq=4096",
        ),
        (
            "python /opt/megatron_gpt_pretraining.py --config-path=conf --config-name=gpt "
            "trainer.num_nodes=4 +model.context_parallel_size=2 ~model.virtual_pipeline_model_parallel_size",
            {"conf/gpt.yaml": NEMO},
            "gpus=32 cp=2 vpp=1",
        ),
        (
            "python deepy.py train.py -d configs model.yml cluster.yml",
            {"configs/model.yml": NEOX, "configs/cluster.yml": "global_num_gpus: 4"},
            "gpus=4 global_batch=24",
        ),
        (
            f"cat > made.yaml <<EOF\n{NANOTRON}EOF\n"
            "torchrun --nproc_per_node 12 run_train.py --config-file made.yaml",
            {},
            "gpus=12 global_batch=30",
        ),
        (
            "NPROC_PER_NODE=4 llamafactory-cli train a.yaml lora_rank=32",
            {"a.yaml": FACTORY},
            "gpus=4 lora_rank=32",
        ),
        (
            f"accelerate launch --config_file a.yaml train.py {TRAINER_FLAGS}",
            {"a.yaml": ACCELERATE},
            "gpus=16 global_batch=32 zero=3 precision=bf16",
        ),
        (
            f"accelerate launch --num_processes 8 --use_deepspeed --zero_stage 1 train.py {TRAINER_FLAGS}",
            {},
            "gpus=8 zero=1 sharding=deepspeed",
        ),
    ],
    ids=lambda value: "",
)  # fmt: skip
def test_a_script_names_its_files(save, line, files, expected):
    paths = [save(text, name) for name, text in files.items()]
    request = read(save(f"#!/bin/bash\n{line}\n", "run.sh"))
    check(request, expected)
    assert set(map(str, paths)) <= set(request.inputs)


@pytest.mark.parametrize("place", ["repo/examples/deepspeed/z.json", "repo/examples/sft/z.json"])
def test_deepspeeds_file_is_found_from_the_root_or_beside(save, place):
    save('{"zero_optimization": {"stage": 2}}', place)
    path = save(FACTORY + "deepspeed: examples/deepspeed/z.json", "repo/examples/sft/a.yaml")
    check(read(path, gpus=2), "zero=2 sharding=deepspeed")


def test_hydras_defaults_and_yamls_merges_yield_to_the_file(save):
    save("num_layers: 2\nnum_query_groups: 4\n", "model/small.yaml")
    text = NEMO.replace("  - _self_", "  - model: small\n  - _self_")
    text = text.replace("exp_manager: {", "exp_manager: &x {qk_layernorm: true, num_layers: 3, ")
    check(read(save(text + "  <<: *x\n")), "layers=12 kv_heads=4 qk_norm=1")


def test_automodel_builds_a_model_from_its_arguments(save):
    config = "{_target_: transformers.LlamaConfig, hidden_size: 64, num_hidden_layers: 2, "
    config += "num_attention_heads: 4, intermediate_size: 96, vocab_size: 100}"
    text = f"step_scheduler: {{global_batch_size: 2}}\nmodel:\n  config: {config}\n"
    check(read(save(text), gpus=2, seq=8), "hidden=64 ffn=96 gated_mlp=1 vocab=100")


def test_nemos_dump_is_read_without_its_sections():
    dump = {"base_config": "405b", "devices": 8, "num_nodes": 8, "precision": "bf16", "fp8": True}
    dump |= {"pipeline_model_parallel_size": 8, "virtual_pipeline_model_parallel_size": 8}
    dump |= {f"account_for_{x}_in_pipeline_split": True for x in ("embedding", "loss")}
    request = source_request(nemo_source(dump, "a.log"), None, None, {})
    assert (request.model, request.gpus, request.not_modelled) == ("llama3-405b", 64, [])
    assert request.options["chunk_layers"] == (1, *[2] * 62, 1)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (
            MEGATRON,
            None,
            "line 9: these depend on values that are not in the file: --tensor-model-parallel-size"
            " (line 9), --seq-length (line 14). Give --env TP=... --env SEQ=..., or give --tp, --seq",
        ),
        (NEMO.replace("${.data.seq_length}", "${a.b}"), None, "line 13: model.encoder_seq_length depends on a.b"),
        (NEMO.replace("size: 1\n", "size: ???\n"), None, "or give --micro-batch"),
        (NEMO.replace("size: 1\n", "size: ${.micro_batch_size}\n"), None, "line 8"),
        (NEMO.replace("_self_", "model: absent"), None, "line 1: `defaults` takes in 'model: absent'"),
        (NEMO + "  encoder: {num_layers: 2}\n", None, "line 29: model.encoder.num_layers is '2', which cannot"),
        (TITAN.replace("8B", "9B"), None, "line 5: the model 'llama3 9B' is not here or in the catalogue. Give --model"),
        (TITAN.replace("= 2\n", "= 0\n"), None, "line 10: parallelism.tensor_parallel_degree is '0'"),
        (TITAN + '[activation_checkpoint]\nmode = "ful"', None, "line 15: activation_checkpoint.mode is 'ful'. Write one of none, full"),
        (FOUNDRY.replace("size: 16", "size: auto"), None, "or give --micro-batch"),
        (AUTOMODEL.replace("meta-llama/Llama-3.1-8B", "a/b"), None, "line 3: the model 'a/b'"),
        ("ici_fsdp_parallelism: 8\n", None, "this is a MaxText configuration, which is not read"),
        ("base_model: x\nsequence_len: 8\n", "axolotl.txt", "this is an Axolotl configuration"),
        ("a: (1\nb: 2\n", None, "no known framework. --from reads launch scripts"),
        ("x = 1\n", "recipe.py", "this is a Python program"),
        ("a: [1\n", None, "this is not YAML"),
        ("MODEL_ARGS: {--num-layers: 2, --vocab-file: $D/bert/vocab.txt}", None, "cannot be represented"),
        ("", None, "it holds no keys"),
        (BOMB, None, "its aliases expand"),
        ("torchrun -m torchtitan.train --job.config_file a.toml", "a.sh", "line 1: the configuration 'a.toml' was not found"),
        ("torchrun -m torchtitan.train --module llama3 --config x", "a.sh", "configuration is in Python"),
        (TITAN_LINE.replace("nnodes 4", "nnodes 2"), "a.sh", "makes 32 GPUs, but 16 are launched"),
    ],
    ids=lambda value: "",
)  # fmt: skip
def test_what_cannot_be_told_is_refused(save, text, name, message):
    path = save(text, name)
    with pytest.raises(InputError, match=re.escape(message)) as error:
        read(path)
    assert str(error.value.path) == str(path)


def test_what_is_assumed_gets_a_note(save):
    assert "the model's usual 4,096" in read(save(ACCELERATE), model="llama2-7b").warnings[0]
    notes = " ".join(read(save(NEOX.replace("{\n", '{"vocab_file": "x",\n')), gpus=2).warnings)
    assert "GPT-2's is assumed" in notes
    assert "its width is taken to be 2048" in notes


def test_the_gpus_are_never_guessed(save):
    path = save(FOUNDRY)
    with pytest.raises(InputError, match=r"does not say how many GPUs.*--gpus"):
        simflow.train(script=path)
    assert simflow.train(script=path, dp=2).gpus == 2
    assert simflow.train(simflow.build_fabric(4), script=path, micro_batch=8).gpus == 4


def test_a_file_can_be_planned(save):
    (best,) = simflow.plan(script=save(NANOTRON), top=1).plans
    assert (best.tp, best.pp, best.dp) == (2, 2, 3)


@pytest.mark.parametrize("text", SAMPLES[1:], ids=lambda value: "")
def test_a_file_is_known_by_its_content(save, text):
    path = save(text)
    copy = shutil.copy(path, path.with_suffix(".txt"))
    assert read(copy, gpus=8).options == read(path, gpus=8).options


@pytest.mark.parametrize("name", tables._TABLES)
def test_every_name_in_a_table_is_an_option_or_is_used(name):
    framework = tables.framework_named(name)
    rules = [item for group in (framework.keys, *framework.when.values()) for item in group.items()]
    effects = [x for _, rule in rules for x in ([rule] if isinstance(rule, str) else rule.values())]
    names = {x for each in effects for x in (each.split() if isinstance(each, str) else each)}
    code = "".join(path.read_text() for path in Path(tables.__file__).parent.glob("*.py"))
    used = {*re.findall(r'"(\w+)"', code), *re.findall(r"\w+", " ".join(framework.when))}
    assert names <= used | JOB_OPTIONS.keys()
    for effect in (each for each in effects if not isinstance(each, str)):
        checked_options({key: effect[key] for key in effect.keys() & JOB_OPTIONS.keys()})
    assert framework.defaults.keys() <= {spellings.split()[0] for spellings, _ in rules}


@QUICK
@for_all(data=st.sampled_from(SAMPLES).flatmap(damaged))
def test_damage_gives_a_result_or_a_clear_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / ("a.toml" if data.startswith(b"[") else "a.yaml")
    result_or_clear_error(lambda file: launch_request(file, None, None, {"gpus": 8}), path, data)

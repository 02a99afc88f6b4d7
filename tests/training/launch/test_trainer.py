import json

import pytest
from hypothesis import given

from simflow.errors import InputError
from simflow.training.launch.reading import launch_request
from tests.damage import QUICK, damaged, result_or_clear_error

TRAINER = """torchrun --nproc_per_node 8 train.py --model_name_or_path ./weights --bf16 True \\
    --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --output_dir out \\
    --learning_rate 1e-5 --fp16 False"""
FACTORY = f"{TRAINER} --stage pt --finetuning_type full --cutoff 8192 \\\n --deepspeed ./zero.json"
AUTO = """{
  // as Hugging Face suggests
  "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
  "bf16": {"enabled": "auto"},
  "zero_optimization": {
    "stage": 3, "reduce_bucket_size": "auto", "stage3_max_live_parameters": 1e9,
    "offload_param": {"device": "none"}, "offload_optimizer": {"device": "cpu"},
  },
}"""


def test_a_missing_deepspeed_file_is_named_unless_the_stage_is_given(read):
    with pytest.raises(InputError, match=r"line 4: the DeepSpeed file './zero.json' was not found"):
        read(FACTORY, model="qwen-7b")
    request = read(FACTORY, model="qwen-7b", zero=1)
    expected = {"seq": 8192, "micro_batch": 2, "micro_batches": 4, "precision": "bf16"}
    expected |= {"stack": "eager", "sharding": "deepspeed", "recompute": "full"}
    assert expected.items() <= request.options.items()
    assert "zero.json" in request.warnings[0]
    assert (request.gpus, request.not_modelled) == (8, [])


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_auto_is_filled_in(read, tmp_path, folder):
    (tmp_path / folder / "zero.json").write_text(AUTO)
    request = read(FACTORY, model="qwen-7b")
    assert (request.options["zero"], request.options["bucket"]) == (3, 4096**2)
    assert (request.options["offload_optimizer"], request.not_modelled) == (1, [])
    assert "offload_weights" not in request.options


@pytest.mark.parametrize(
    ("zero", "rest", "expected"),
    [
        ({}, {}, {"persistent_size": 100_000, "accumulation_bytes": None}),
        ({"stage3_param_persistence_threshold": 1e10}, {}, {"persistent_size": 10**10}),
        ({"stage3_param_persistence_threshold": 0}, {}, {"persistent_size": 0}),
        ({"stage3_param_persistence_threshold": "auto"}, {}, {"persistent_size": 40960}),
        ({"stage": 2, "stage3_param_persistence_threshold": 9}, {}, {"persistent_size": None}),
        ({}, {"data_types": {"grad_accum_dtype": "fp32"}}, {"accumulation_bytes": 4}),
        ({}, {"communication_data_type": "fp32"}, {"gradient_bytes": 4, "accumulation_bytes": 2}),
        ({"offload_optimizer": {"device": "cpu", "ratio": 0.3}}, {}, {"offload_optimizer": 0.3}),
        ({"offload_param": {"device": "cpu"}}, {}, {"offload_weights": True}),
        ({"stage": 2, "offload_param": {"device": "cpu"}}, {}, {"offload_weights": None}),
        ({"stage": 2, "cpu_offload": True}, {}, {"offload_optimizer": 1}),
        ({"mics_shard_size": 4}, {}, {"dp_shard": 4}),
        ({"mics_shard_size": -1}, {}, {"dp_shard": None}),
    ],
    ids=str,
)
def test_deepspeeds_keys(tmp_path, zero, rest, expected):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3} | zero} | rest))
    request = launch_request(None, None, tmp_path / "ds.json", {"model": "qwen-7b"})
    assert {name: request.options.get(name) for name in expected} == expected
    assert request.not_modelled == []


def test_nvme_is_not_modelled_and_other_devices_are_refused(tmp_path):
    text = '{"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}'
    (tmp_path / "ds.json").write_text(text)
    (entry,) = launch_request(None, None, tmp_path / "ds.json", {}).not_modelled
    assert "offload_param to nvme" in entry
    (tmp_path / "ds.json").write_text(text.replace("nvme", "tape"))
    with pytest.raises(InputError, match="cpu, nvme or none"):
        launch_request(None, None, tmp_path / "ds.json", {})


@pytest.mark.parametrize("stage", [2, 3])
def test_another_file_replaces_the_scripts(read, tmp_path, stage):
    (tmp_path / "other.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    request = read(FACTORY, deepspeed=tmp_path / "other.json", model="qwen-7b")
    assert request.options["zero"] == stage
    assert "replaces" in request.warnings[0]


def test_the_model_comes_from_its_folder_or_the_catalogue(read, tmp_path):
    with pytest.raises(InputError, match=r"no config.json for the model './weights'"):
        read(TRAINER)
    assert read(TRAINER, layers=2, hidden=64, heads=2).model is None
    assert read(TRAINER.replace("./weights", "$HUB/Llama-2-7b-hf")).model == "llama2-7b"
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/config.json").write_text(
        '{"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2}'
    )
    assert read(TRAINER).model == str(tmp_path / "weights")


@pytest.mark.parametrize(
    ("flags", "expected", "not_modelled"),
    [
        ("", {"recompute": None, "dp_overlap": True, "attention": None}, []),
        ("--fsdp 'full_shard auto_wrap'", {"zero": 3, "sharding": "fsdp"}, []),
        ("--fsdp shard_grad_op offload", {"zero": 2, "offload_optimizer": 1}, []),
        ("--fsdp hybrid_shard", {"zero": 3, "dp_shard": 8}, []),
        ("--stage sft", {"lora_rank": 8, "lora_targets": None}, []),
        ("--finetuning_type full --lora_rank 4", {"lora_rank": None}, []),
        ("--finetuning_type freeze", {"lora_rank": None}, ["--finetuning_type freeze"]),
        (
            "--stage sft --lora_rank 64 --lora_target v_proj,q_proj,lm_head",
            {"lora_rank": 64, "lora_targets": ("q", "v")},
            ["--lora_target v_proj q_proj lm_head"],
        ),
        ("--use_peft", {"lora_rank": 16, "lora_targets": ("q", "v")}, []),
        ("--use_lora False --lora_target_modules c_attn", {"lora_rank": None}, []),
        (
            """--fsdp full_shard --fsdp_config '{"activation_checkpointing": true}'""",
            {"recompute": "full"},
            [],
        ),
        ("--gradient_checkpointing --torch_compile", {"recompute": "full", "stack": "fused"}, []),
        (
            "--finetuning_type lora --disable_gradient_checkpointing --flash_attn disabled",
            {"recompute": "none", "attention": "unfused"},
            [],
        ),
    ],
)
def test_trainer_flags(read, flags, expected, not_modelled):
    request = read(f"{TRAINER} {flags}", model="llama2-7b")
    assert {name: request.options.get(name) for name in expected} == expected
    assert request.not_modelled == not_modelled


def test_typed_arguments_override_the_script(read):
    options = read(TRAINER, "--micro-batch-size 1", model="llama2-7b").options
    assert (options["micro_batch"], options["stack"]) == (1, "eager")


@pytest.mark.parametrize(
    ("sizes", "given", "expected", "gpus"),
    [
        ((64, None, 2), {"gpus": 8}, {"micro_batch": 4, "global_batch": 64}, None),
        ((None, 4, 2), {}, {"micro_batch": 4, "micro_batches": 2}, None),
        ((64, 4, 2), {}, {"micro_batch": 4, "global_batch": 64}, 8),
    ],
)
def test_two_batch_sizes_give_the_third(tmp_path, sizes, given, expected, gpus):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    (tmp_path / "ds.json").write_text(json.dumps(dict(zip(keys, sizes, strict=True))))
    request = launch_request(None, None, tmp_path / "ds.json", given)
    assert expected.items() <= request.options.items()
    assert request.gpus == gpus


def test_a_written_file_may_depend_on_what_is_not_known(read):
    script = 'Z=$(cat stage)\ncat <<E >zero.json\n{"zero_optimization": {"stage": $Z}}\nE\n'
    with pytest.raises(InputError, match="line 1: `stage` depends on the output of a command"):
        read(script + FACTORY, model="qwen-7b")


COMMENTED = """```json
{ # "stage": 1
  /* 第二阶段, or
     "stage": 2 */ "note": "http://a/#b /*", "limits": [0.0, Infinity,],
  "zero_optimization": {"stage": STAGE, // last
  },
}
```"""


def test_comments_and_trailing_commas(tmp_path):
    (tmp_path / "ds.json").write_text(COMMENTED.replace("STAGE", "3"), encoding="utf-8")
    assert launch_request(None, None, tmp_path / "ds.json", {}).options["zero"] == 3


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("7", "`stage` is '7'"),
        ("three", "invalid value"),
        ("6/2", "not valid"),
        ('"3', "not valid"),
    ],
)
def test_an_error_below_comments_has_its_line(tmp_path, stage, message):
    (tmp_path / "ds.json").write_text(COMMENTED.replace("STAGE", stage), encoding="utf-8")
    with pytest.raises(InputError, match=f"line 5: .*{message}"):
        launch_request(None, None, tmp_path / "ds.json", {})


@QUICK
@given(damaged(AUTO))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "zero.json"
    request = result_or_clear_error(lambda file: launch_request(None, None, file, {}), path, data)
    assert request is None or request.options["sharding"] == "deepspeed"


def test_deepspeeds_checkpoints_move_only_if_the_program_uses_them(read, tmp_path):
    keys = '"activation_checkpointing": {"cpu_checkpointing": true, "partition_activations": true}'
    (tmp_path / "ds.json").write_text(f'{{"zero_optimization": {{"stage": 1}}, {keys}}}')
    script = (
        "python a.py --num-layers 4 --hidden-size 64 --num-attention-heads 2 --fp16 "
        "--checkpoint-activations --deepspeed_config ds.json"
    )
    used = read(f"{script} --deepspeed-activation-checkpointing")
    assert {"offload_layers": 4, "distribute_checkpoints": True}.items() <= used.options.items()
    assert used.not_modelled == []
    assert "offload_layers" not in read(script).options

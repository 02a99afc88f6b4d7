import pytest

from benchmarks.megatron_check import random_jobs
from simflow.training.job import job_of
from simflow.training.launch.catalogue import catalogue, model_request
from simflow.training.launch.megatron.limits import used_options
from simflow.training.launch.reading import launch_request
from simflow.training.launch.spelling import (
    megatron_arguments,
    megatron_environment,
    megatron_refusal,
)

# Other ways to give `vpp`, and what `Job.shapes` holds.
SPELT_OTHERWISE = "layers_per_chunk mixers mlps dense_layers"
OF_EXPERTS = "dispatcher dispatch_sms capacity_factor pad_to_capacity grouped_gemm fused_permute"
TUNED = {"stack": "tuned"}
LOCAL = {"attention": "unfused", "grouped_gemm": False}
MOE = {"ep": 8, "stack": "tuned"}


def options_of(model, gpus=64, **options):
    return job_of(model_request(model).options | {"global_batch": 2048} | options, gpus)[0].options


def meaning(job):
    """Without the options that do nothing in this job."""
    options, unused = used_options(job.options), SPELT_OTHERWISE
    for names, is_used in (
        (f"{OF_EXPERTS} fused_router", options["experts"]),
        ("dispatch_sms", options["dispatcher"].is_fused),
        ("fp8_scaling", options["precision"] == "fp8"),
        ("dp_replicate dp_shard param_overlap", options["zero"]),
        ("mtp_before_head", options["mtp_layers"] and options["pp"] > 1),
        ("p2p_overlap micro_batch_group", options["vpp"] > 1),
        ("recompute_layers", options["recompute"] == "full"),
        ("fused_rope", options["positions"] == "rope" and not options["index_topk"]),
    ):
        unused += "" if is_used else f" {names}"
    return {name: options[name] for name in options.keys() - unused.split()} | {"": job.shapes}


def assert_reads_back(job):
    request = launch_request(None, megatron_arguments(job.options), None, {})
    assert meaning(job_of(request.options, job.layout.gpus)[0]) == meaning(job)
    assert (request.not_modelled, request.warnings) == ([], [])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt3-175b", {"tp": 8, "pp": 8, "vpp": 3, "attention": "unfused", "precision": "fp16"}),
        ("llama3-405b", TUNED | {"tp": 8, "pp": 16, "vpp": 8, "sequence_parallel": True}),
        ("llama3-405b", TUNED | {"pp": 16, "precision": "fp8", "recompute": "full"}),
        ("llama3-70b", TUNED | {"cp": 4, "cp_algo": "hybrid", "ulysses": 2}),
        ("llama2-7b", TUNED | {"zero": 3, "recompute": "full", "recompute_layers": 3}),
        ("llama2-7b", {"zero": 1, "dp_overlap": True, "pp": 4, "schedule": "zb-2p"}),
        ("gpt3-13b", {"pp": 4, "schedule": "seq1f1b", "split_strategy": "uniform_comp"}),
        ("deepseek-v3", TUNED | {"pp": 16, "ep": 64}),
        ("qwen3-235b-a22b", MOE | {"tp": 2, "sequence_parallel": True, "capacity_factor": 1.5}),
    ],
)
def test_arguments_read_back_to_the_same_job(model, options):
    assert_reads_back(job_of(options_of(model, 1024, **options), 1024)[0])


def test_every_model_reads_back_or_is_refused():
    refused = set()
    for model in catalogue():
        is_moe = model_request(model).options.get("experts")
        job, _ = job_of(model_request(model).options | (MOE if is_moe else TUNED), 8)
        if megatron_refusal(job.options):
            refused.add(model)
        else:
            assert_reads_back(job)
    assert "gemma2-9b" in refused
    assert not refused & {"qwen3-next-80b-a3b", "nemotron3-super", "gpt-oss-20b", "deepseek-v3.2"}


def test_random_jobs_read_back_or_are_refused():
    jobs = [job for job in random_jobs(600) if megatron_refusal(job.options) is None]
    assert len(jobs) > 200
    for job in jobs:
        assert_reads_back(job)


@pytest.mark.parametrize(
    ("model", "options", "is_local", "has_biases"),
    [
        ("gpt3-13b", LOCAL | {"tp": 2, "sequence_parallel": True}, True, True),
        ("gpt3-13b", {"attention": "flash"}, False, True),
        ("gpt3-13b", LOCAL | {"cp": 2}, False, True),
        ("gpt3-13b", LOCAL | {"experts": 8}, True, False),
        ("llama3-8b", LOCAL, True, False),
        ("llama3-8b", LOCAL | {"tp": 2, "sequence_parallel": True}, False, False),
    ],
)
def test_arguments_avoid_what_megatron_core_refuses(model, options, is_local, has_biases):
    arguments = megatron_arguments(job_of(model_request(model).options | options, 8)[0].options)
    assert ("--transformer-impl local" in arguments) == is_local
    assert ("--disable-bias-linear" not in arguments) == has_biases
    assert ("--no-persist-layer-norm" in arguments) == (is_local and model == "llama3-8b")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp": 2, "tp_overlap": True, "ep": 1}, "TP overlap needs sequence parallelism"),
        ({"tp_overlap": True, "ep_overlap": True, "delay_wgrad": True}, None),
        ({"zero": 3, "pp": 2}, "FSDP goes with neither"),
        ({"zero": 3, "precision": "fp16"}, "FSDP goes with neither"),
        ({"ep_overlap": True, "recompute_modules": "moe"}, "excludes recomputing moe"),
        ({"ep_overlap": True, "pp": 2, "vpp": 2}, None),
        ({"ep": 1}, "DeepEP and HybridEP need EP"),
        ({"ep": 1, "dispatcher": "alltoall"}, None),
        ({"pp": 2, "schedule": "zb-1p"}, "no arguments for this schedule"),
        ({"stack": "fused"}, "--stack tuned"),
        ({"lora_rank": 8}, "no arguments for --lora-rank"),
    ],
    ids=str,
)
def test_refusals(options, cause):
    refusal = megatron_refusal(options_of("mixtral-8x7b", **MOE | options))
    assert refusal is None if cause is None else cause in refusal


@pytest.mark.parametrize(
    ("options", "architecture", "connections"),
    [
        ({}, "hopper", None),
        ({"tp": 2}, "hopper", "1"),
        ({"cp": 2}, "ampere", "1"),
        ({"tp": 2}, "blackwell", None),
        ({"tp": 2, "zero": 3}, "hopper", "32"),
    ],
)
def test_the_connections_that_megatron_asks_for(options, architecture, connections):
    variables = megatron_environment(options_of("llama3-8b", **options), architecture)
    assert variables == ({"CUDA_DEVICE_MAX_CONNECTIONS": connections} if connections else {})


def test_what_megatron_cannot_do_is_left_out():
    options = model_request("llama2-7b").options | {"pp": 2}
    plain, other = options, options | {"schedule": "gpipe", "nanopipe": True}
    assert len({megatron_arguments(job_of(each, 8)[0].options) for each in (plain, other)}) == 1

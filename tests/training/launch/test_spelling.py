import pytest

from simflow.training.job import job_of
from simflow.training.launch.catalogue import model_request
from simflow.training.launch.reading import launch_request
from simflow.training.launch.spelling import megatron_arguments


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt3-175b", {"tp": 8, "pp": 8, "vpp": 3, "attention": "unfused", "precision": "fp16"}),
        ("llama3-405b", {"tp": 8, "pp": 16, "vpp": 8, "sequence_parallel": True, "zero": 1}),
        ("llama3-405b", {"pp": 16, "stack": "tuned", "precision": "fp8", "recompute": "full"}),
        ("llama3-70b", {"cp": 4, "cp_algo": "hybrid", "ulysses": 2, "recompute": "selective"}),
        ("llama2-7b", {"zero": 3, "recompute": "full", "recompute_layers": 3}),
        ("llama2-7b", {"zero": 1, "dp_overlap": True, "pp": 4, "schedule": "zb-2p"}),
        ("gpt3-13b", {"pp": 4, "schedule": "seq1f1b", "split_strategy": "uniform_comp"}),
        ("deepseek-v3", {"pp": 16, "ep": 64, "stack": "tuned"}),
        ("qwen3-235b-a22b", {"tp": 2, "ep": 8, "sequence_parallel": True, "capacity_factor": 1.5}),
    ],
)
def test_arguments_read_back_to_the_same_job(model, options):
    job, _ = job_of(model_request(model).options | options | {"global_batch": 2048}, 1024)
    request = launch_request(None, megatron_arguments(job.options), None, {})
    # That option is only a way to give `vpp`.
    assert job_of(request.options, 1024)[0].options | {"layers_per_chunk": 0} == job.options
    assert request.not_modelled == []
    assert ["attention is unfused" in each for each in request.warnings] == [True] * (
        options.get("attention") == "unfused"
    )


@pytest.mark.parametrize(
    ("model", "options", "is_local", "has_biases"),
    [
        ("gpt3-13b", {"tp": 2, "sequence_parallel": True}, True, True),
        ("gpt3-13b", {"cp": 2}, False, True),
        ("gpt3-13b", {"experts": 8, "grouped_gemm": True}, True, False),
        ("llama3-8b", {}, True, False),
        ("llama3-8b", {"tp": 2, "sequence_parallel": True}, False, False),
    ],
)
def test_arguments_avoid_what_megatron_core_refuses(model, options, is_local, has_biases):
    arguments = megatron_arguments(job_of(model_request(model).options | options, 8)[0].options)
    assert ("--transformer-impl local" in arguments) == is_local
    assert ("--disable-bias-linear" not in arguments) == has_biases


def test_what_megatron_cannot_do_is_left_out():
    options = model_request("llama2-7b").options | {"pp": 2}
    plain, other = options, options | {"schedule": "gpipe", "nanopipe": True}
    assert len({megatron_arguments(job_of(each, 8)[0].options) for each in (plain, other)}) == 1

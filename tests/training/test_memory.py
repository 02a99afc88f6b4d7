"""Parameters, FLOPs and memory, against published figures."""

import pytest

import simflow
from simflow.names import Group
from simflow.training.model.counts import model_flops, parameters
from simflow.training.pipeline.memory import GIB
from tests.jobs import HIDDEN, LAYERS, SEQ, VOCAB, chunks_of, trained


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("gpt3-175b", 174.6),
        ("llama2-7b", 6.738),
        ("llama3-8b", 8.030),
        ("llama3-70b", 70.55),
        ("llama3-405b", 405.85),
        ("mixtral-8x7b", 46.70),
        ("qwen3-235b-a22b", 235.1),
        ("deepseek-v3", 671.0),
    ],
)
def test_parameters_by_formula_and_by_operator(model, billions):
    chunks = chunks_of(model=model, seq=2048)
    held = sum(chunks.tally(0, group).weights for group in (Group.DP, Group.DP_EP))
    assert parameters(chunks.job) / 1e9 == pytest.approx(billions, rel=3e-4)
    assert held / 1e9 == pytest.approx(billions, rel=3e-4)


def test_flops_of_gpt3_are_megatrons():
    job = chunks_of(model="gpt3-175b", seq=2048, causal=False, micro_batches=5).job
    s, h, layers = 2048, 12288, 96
    expected = 72 * 5 * s * layers * h**2 * (1 + s / 6 / h + 50257 / 12 / layers / h)
    assert model_flops(job) == pytest.approx(expected)


@pytest.mark.parametrize(("capacity_factor", "experts"), [(0, 2), (1.5, 2), (0.25, 0.5)])
def test_flops_of_mixtral_count_the_experts_that_a_token_meets(capacity_factor, experts):
    job = chunks_of(model="mixtral-8x7b", seq=4096, capacity_factor=capacity_factor).job
    s = h = 4096
    layer = 4 * h * (h + 1024) + 2 * s * h + 6 * h * 14336 * experts + 2 * h * 8
    assert model_flops(job) == pytest.approx(3 * s * (32 * layer + 2 * h * 32000))


@pytest.mark.parametrize(
    ("options", "expected_gib"),
    [({}, 66.84), ({"sequence_parallel": True, "recompute": "selective"}, 12.35)],
)
def test_activations_of_gpt3(options, expected_gib):
    """Figure 1 of arXiv 2205.05198: the first stage stores 31 chunks of 4 layers."""
    job = {"model": "gpt3-175b", "seq": 2048, "attention": "unfused", "micro_batches": 64}
    job |= {"tp": 8, "pp": 8, "vpp": 3, **options}
    chunks = chunks_of(**job)
    in_layers_gib = 31 * 4 * chunks.layer(chunks.job.shapes[0]).stored_bytes / GIB
    assert in_layers_gib == pytest.approx(expected_gib, abs=0.01)
    assert simflow.train(**job).memory_parts[0].activations_gb == pytest.approx(in_layers_gib)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (2, 4, 12)),
        ({"zero": 1}, (2, 4, 12 / 4)),
        ({"zero": 1, "dp": 2, "cp": 2}, (2, 4, 12 / 4)),
        ({"precision": "fp16"}, (2, 2, 16)),
        ({"precision": "fp16", "zero": 1}, (2, 2, 16 / 4)),
        ({"reuse_fp32_param": True}, (2, 4, 10)),
        ({"sharding": "deepspeed", "zero": 1}, (2, 2, 12 / 4)),
        ({"sharding": "deepspeed", "zero": 2}, (2, 2 / 4, 12 / 4)),
        ({"sharding": "deepspeed", "zero": 3}, (2 / 4, 2 / 4, 12 / 4)),
        ({"zero": 3}, (4 / 4, 4 / 4, 8 / 4)),
    ],
)
def test_bytes_per_parameter(options, expected):
    (parts,) = trained(**{"dp": 4} | options).memory_parts
    weights = LAYERS * (12 * HIDDEN**2 + 4 * HIDDEN) + (VOCAB + SEQ + 2) * HIDDEN
    state_gib = (parts.weights_gb, parts.gradients_gb, parts.optimizer_gb)
    assert [size * GIB / weights for size in state_gib] == pytest.approx(expected)


def test_seq1f1b_fits_a_length_that_1f1b_does_not():
    job = {"model": "gpt3-2.7b", "gpus": 8, "gpu_type": "A100", "pp": 8, "seq": 32768}
    whole, sliced = (simflow.train(**job, schedule=name) for name in ("1f1b", "seq1f1b"))
    assert (whole.oom, sliced.oom) == (True, False)
    assert sliced.peak_memory_gb < 0.5 * whole.peak_memory_gb

import re

import pytest

import simflow
from simflow.report.training_text import alike_messages, job_lines, memory_advice, training_text

JOB = {"model": "llama3-8b", "seq": 4096, "gpus": 8, "global_batch": 8}


def test_the_parts_add_up_to_the_step_and_to_the_peak():
    result = simflow.train(**JOB, tp=2, pp=2, zero=1)
    _, time, memory, _ = "\n".join(training_text(result)).split("\n\n")
    shares = dict(re.findall(r"^  (\w\D+?) +\d.* ([\d.]+)%$", time, re.MULTILINE))
    assert list(shares) == ["compute", "bubble", "exposed TP", "exposed PP", "exposed DP"]
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.3)
    parts = dict(re.findall(r"^    (\D+?) +\d.* ([\d.]+)%$", time, re.MULTILINE))
    assert {"attention", "GEMMs", "optimizer"} <= parts.keys()
    assert sum(map(float, parts.values())) == pytest.approx(float(shares["compute"]), abs=0.4)
    assert f"MFU {result.mfu:.1%} of the bf16 peak, 989 TFLOP/s" in time
    sizes_gb = re.findall(r"^  \w+ +([\d.]+) GiB$", memory, re.MULTILINE)
    assert sum(map(float, sizes_gb)) == pytest.approx(result.peak_memory_gb, abs=0.3)
    assert f"Fits with {result.gpu_memory_gb - result.needed_memory_gb:.1f} GiB" in memory
    assert memory_advice(result) == []


def test_a_folded_row_counts_what_one_gpu_sends():
    result = simflow.train(**JOB, tp=2, pp=2, zero=1)
    rows = {row.names[0]: row for row in alike_messages(result)}
    # The two stages reduce different sizes, once each.
    assert sum(each.name == "gradients" for each in result.messages) == 2
    assert rows["gradients"].most_on_a_stage == 1
    # Four micro-batches, each with four allreduces in 16 layers, and one in the embedding or head.
    (layers,) = (row for row in rows.values() if "qkv" in row.names)
    assert layers.most_on_a_stage == 4 * (4 * 16 + 1)
    assert layers.sizes == "32 MiB"


@pytest.mark.parametrize(
    ("options", "remedy", "change"),
    [
        ({}, "--zero 1", {"zero": 1}),
        ({"zero": 3, "seq": 65536}, "--recompute full", {"recompute": "full"}),
        ({"tp": 8, "seq": 131072}, "--sequence-parallel", {"sequence_parallel": True}),
    ],
)
def test_the_first_advice_saves_memory(options, remedy, change):
    result = simflow.train(**JOB | options)
    assert memory_advice(result)[0].partition(": ")[2].startswith(remedy)
    assert simflow.train(**JOB | options | change).peak_memory_gb < 0.9 * result.peak_memory_gb


@pytest.mark.parametrize(
    ("options", "remedy", "change"),
    [
        ({}, "--quantized-weights", {"quantized_weights": True}),
        ({}, "--precision-aware --moment-bytes 4", {"precision_aware": True, "moment_bytes": 4}),
        ({}, "--offload-optimizer 1", {"offload_optimizer": 1}),
        ({"dp_replicate": 2}, "a smaller --dp-replicate", {"dp_replicate": 1}),
        ({}, "-modules mlp", {"recompute": "selective", "recompute_modules": "mlp"}),
        ({}, "--offload-modules core_attn,attn_proj", {"offload_modules": "core_attn,attn_proj"}),
    ],
)
def test_the_advice_of_current_recipes_saves_memory(options, remedy, change):
    job = JOB | {"zero": 1, "stack": "tuned", "precision": "fp8", "fp8_scaling": "tensorwise"}
    job |= {"seq": 8192} | options
    result = simflow.train(**job)
    assert remedy in " ".join(memory_advice(result))
    assert simflow.train(**job | change).peak_memory_gb < result.peak_memory_gb


def test_the_job_names_the_features_in_use():
    job = {"layers": 4, "hidden": 512, "heads": 8, "seq": 512, "gpus": 8, "experts": 8, "ep": 2}
    job |= {"mixers": "window*3,full", "window": 64, "mtp_layers": 1, "ep_overlap": True}
    job |= {"zero": 1, "dp_replicate": 2, "optimizer": "muon", "offload_optimizer": 1}
    job |= {"recompute": "selective", "recompute_modules": "moe_act,mlp", "cuda_graphs": "attn"}
    shape, choices, _ = job_lines(simflow.train(**job, precision="fp8"))
    assert "(4 layers, 3 windowed + 1 full attention, top 2 of 8 experts, 1 MTP layer)" in shape
    assert choices == (
        "DP 8, EP 2; alltoall dispatcher, EP overlap, ZeRO-1, HSDP in 2 copies, Muon, optimizer "
        "offloaded, selective recompute of moe_act + mlp, CUDA graphs, fp8 (tensorwise), "
        "fused stack"
    )

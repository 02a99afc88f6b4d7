import re

import pytest

import simflow
from simflow.report.training_text import alike_messages, memory_advice, training_text

JOB = {"model": "llama3-8b", "seq": 4096, "gpus": 8, "global_batch": 8}


def test_the_parts_add_up_to_the_step_and_to_the_peak():
    result = simflow.train(**JOB, tp=2, pp=2, zero=1)
    _, time, memory, _ = "\n".join(training_text(result)).split("\n\n")
    shares = dict(re.findall(r"^  (\D+?) +\d.* ([\d.]+)%$", time, re.MULTILINE))
    assert list(shares) == ["compute", "bubble", "exposed TP", "exposed PP", "exposed DP"]
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.3)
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

"""Impossible layouts, limits, and options that a job cannot use."""

import pickle
import re

import pytest

from simflow.errors import InputError
from simflow.training.job import job_of
from simflow.training.launch.catalogue import model_request
from tests.jobs import trained

DENSE = model_request("llama3-70b").options | {"seq": 8192}
MOE = model_request("mixtral-8x7b").options | {"seq": 4096}


@pytest.mark.parametrize(
    ("options", "gpus", "numbers", "fix"),
    [
        (DENSE | {"tp": 12}, 96, (12, 64), "--tp 8 or 16"),
        (DENSE | {"tp": 8, "pp": 3}, 64, (24, 64), "--gpus 48 or 72, or --pp 2 or 4"),
        (DENSE | {"tp": 8, "dp": 3}, 32, (24, 32), "--gpus 24, or --dp 4"),
        (DENSE | {"global_batch": 100}, 8, (100, 8), "--global-batch 96 or 104"),
        # 16 and 24 suit DP, but not the interleaving.
        (DENSE | {"global_batch": 20, "pp": 4, "vpp": 2}, 32, (20, 8), "--global-batch 32"),
        (DENSE | {"micro_batches": 3, "pp": 4, "vpp": 2}, 8, (4, 3), "--global-batch 8"),
        (DENSE | {"pp": 4, "schedule": "dualpipe-v"}, 8, (8, 4), "--global-batch 16"),
        (DENSE | {"zero": 3, "dp_shard": 3}, 8, (3, 8), "--dp-shard 2 or 4"),
        (DENSE | {"pp": 8, "vpp": 2, "sp_splits": 3}, 8, (3, 8), "--sp-splits 2 or 4"),
        (DENSE | {"pp": 16, "vpp": 8}, 16, (128, 80), "--pp 8, or --vpp 5"),
        (DENSE | {"pp": 8, "layers_per_chunk": 3}, 8, (3, 80), "--layers-per-chunk 2 or 5, or"),
        (DENSE | {"cp": 3}, 24, (6, 8192), "--seq 8190 or 8196, or --cp 2 or 4"),
        (DENSE | {"cp": 4, "cp_algo": "hybrid", "ulysses": 3}, 8, (3, 4), "--ulysses 2 or 4"),
        (DENSE | {"cp": 4, "cp_algo": "hybrid", "ulysses": 2, "seq": 12}, 8, (8, 12), "--seq 8"),
        (DENSE | {"tp": 8, "cp": 16, "cp_algo": "ulysses"}, 128, (16, 64), "--tp 4, or --cp 8"),
        (DENSE | {"seq": 3, "sp_splits": 4}, 1, (4, 3), "--sp-splits 2"),
        (MOE | {"ep": 3}, 12, (3, 8), "--ep 2 or 4"),
        (MOE | {"ep": 8}, 12, (8, 12), "--ep 4, or --gpus 8 or 16"),
    ],
)
def test_an_error_has_both_numbers_and_values_that_work(options, gpus, numbers, fix):
    with pytest.raises(InputError) as raised:
        job_of(options, gpus)
    assert set(numbers) <= set(map(int, re.findall(r"\d+", raised.value.cause)))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert raised.value.fix.startswith(f"Use {fix}")
    for flag, values in re.findall(r"--([a-z-]+) (\d+(?: or \d+)?)", raised.value.fix):
        for value in map(int, values.split(" or ")):
            changed = options | {"gpus": gpus, flag.replace("-", "_"): value}
            changed_gpus = changed.pop("gpus")
            assert job_of(changed, changed_gpus)[0].layout.gpus == changed_gpus


def test_an_error_says_when_one_change_is_not_enough():
    with pytest.raises(InputError, match="No single change is enough; start with --tp 2 or 4"):
        job_of(DENSE | {"tp": 3, "cp": 3}, 72)


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batches": 1 << 20, "pp": 8},
        {"micro_batches": 1 << 16, "pp": 8, "schedule": "zb-1p"},
        {"layers": 4096, "sp_splits": 1024},
        {"cp": 1024, "sp_splits": 1024, "seq": 1 << 24},
        {"dp": 2, "sharding": "deepspeed", "bucket": 1},
        {"layers": 4096, "cp": 1024, "gpus_per_server": 1024, "nics_per_server": 1},
    ],
)
def test_limits(options):
    with pytest.raises(InputError, match=r"over (the limit of )?[\d,]+"):
        trained(**options)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"sequence_parallel": True}, "--sequence-parallel has no effect without --tp."),
        ({"topk": 4, "shared_ffn": 8}, "--topk, --shared-ffn have no effect without --experts."),
        ({"cp_duplex": False}, "--no-cp-duplex has no effect without a CP ring."),
        ({"dp": 2, "param_overlap": True}, "--param-overlap has no effect without --zero."),
        ({"pp": 2, "recompute_early": True}, "--recompute-early has no effect without --recompute"),
        (
            {"pp": 2, "micro_batches": 8, "schedule": "gpipe", "recompute_in_bubble": True},
            "--recompute-in-bubble has no effect without --schedule interleaved.",
        ),
        ({"global_batch": 2, "micro_batches": 4}, "--micro-batches is 2, not 4, because of"),
    ],
)
def test_an_option_that_does_nothing_gets_a_note(options, note):
    base = {"global_batch": 8} | options
    result = trained(**base)
    assert [each[: len(note)] for each in result.warnings] == [note]
    without = trained(**base | {[*options][-1]: None})
    assert without.step_time_s == result.step_time_s
    assert without.memory_per_stage_gb == result.memory_per_stage_gb


def test_defaults_and_a_scripts_own_flags_get_no_note():
    options = {"global_batch": 1, "sequence_parallel": False, "zero": 0, "cp_algo": "ring"}
    options |= {"stack": "tuned"}
    assert (
        trained(**options, megatron_args="--use-distributed-optimizer --use-flash-attn").warnings
        == []
    )

from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

import simflow
from simflow import InputError
from simflow.study.plan import search as more_gpus

# On a GPU of 14 GiB, some layouts of these fit and some do not.
DENSE = {"layers": 4, "hidden": 4096, "heads": 32, "kv_heads": 2, "vocab": 32768, "seq": 1024}
DENSE |= {"gpus": 4, "global_batch": 4}
MOE = DENSE | {"hidden": 2048, "experts": 2, "ffn": 32768, "micro_batch": 1}
FIELDS = (
    *("tp", "pp", "vpp", "cp", "ep", "dp", "micro_batch", "recompute", "zero"),
    *("sequence_parallel", "schedule", "sp_splits"),
)


@pytest.fixture(scope="module")
def small_gpu(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "small.toml"
    path.write_text('like = "H100"\nname = "Small"\nmemory_gib = 14\ngpus_per_server = 2\n')
    return {"gpu_type": path}


def every_step(job):
    """By the documented space, and nothing of the planner's."""
    pipelines = [(1, "1f1b"), (1, "zb-1p"), (1, "zb-2p"), (2, "interleaved"), (3, "interleaved")]
    axes = {"tp": (1, 2), "pp": (1, 2, 4), "ep": (1, 2), "micro_batch": (1, 2, 4)}
    axes |= {"recompute": ("none", "selective", "full"), "zero": range(4)}
    for *values, (vpp, schedule) in product(*axes.values(), pipelines):
        layout = dict(zip(axes, values, strict=True)) | {"vpp": vpp, "schedule": schedule}
        is_fixed_otherwise = any(job.get(name, value) != value for name, value in layout.items())
        if not is_fixed_otherwise and (
            layout["zero"] < 2 if layout["pp"] > 1 else schedule == "1f1b"
        ):
            with suppress(InputError):
                yield simflow.train(**job | layout, sequence_parallel=True)


@pytest.mark.parametrize("job", [DENSE | {"recompute": "none"}, MOE | {"zero": 1}])
def test_it_finds_what_an_exhaustive_search_finds(job, small_gpu):
    steps = sorted(every_step(job | small_gpu), key=lambda step: step.step_time_s)
    fastest = {}
    for step in (each for each in steps if not each.oom):
        kin = tuple(step.job[name] for name in FIELDS if name not in ("recompute", "zero"))
        fastest.setdefault(kin, step.step_time_s)
    result = simflow.plan(**job | small_gpu, top=3)
    assert [plan.step_time_s for plan in result.plans] == [*fastest.values()][:3]
    assert any(step.oom for step in steps)
    assert result.simulated < result.considered / 2


@pytest.mark.parametrize(
    "job",
    [
        DENSE | {"seq": 4096, "layers": 7, "pp": 2},
        MOE | {"gpu_type": "A100", "ep": 2, "gated_mlp": True},
        DENSE | {"gpu_type": "910B", "gated_mlp": True, "seq": 2048, "cp": 2},
        DENSE | {"stack": "tuned", "precision": "fp8", "pp": 1, "zero": 3},
    ],
)
def test_a_plans_fields_and_its_arguments_each_give_its_time(job):
    hardware = {"gpus": job["gpus"], "gpu_type": job.get("gpu_type")}
    result = simflow.plan(**job, top=6)
    assert result.plans
    for plan in result.plans:
        by_fields = simflow.train(**job | plan.model_dump(include=set(FIELDS)))
        by_arguments = simflow.train(**hardware, megatron_args=plan.megatron_args)
        assert by_fields.step_time_s == by_arguments.step_time_s == plan.step_time_s
        assert by_fields.peak_memory_gb == by_arguments.peak_memory_gb == plan.peak_memory_gb


def test_what_the_arguments_cannot_say_is_noted():
    result = simflow.plan(**DENSE, pp=2, schedule="gpipe", top=1)
    assert "Megatron's arguments cannot express --schedule" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("given", "held"),
    [
        ({"tp": 2, "cp": 2, "recompute": "full", "sequence_parallel": False}, None),
        ({"dp": 2, "micro_batch": 2, "zero": 2, "sequence_parallel": True}, None),
        ({"vpp": 2}, None),
        ({"schedule": "zb-1p"}, None),
        ({"schedule": "interleaved"}, None),
        ({"sp_splits": 2}, None),
        ({"micro_batches": 2, "dp": 1}, {"micro_batch": 2}),
        ({"layers_per_chunk": 1, "pp": 2}, {"vpp": 2}),
        ({"chunk_layers": "3,1", "vpp": 1}, {"pp": 2}),
        ({"megatron_args": "--pipeline-model-parallel-size 1 --micro-batch-size 2"}, {"pp": 1}),
        ({"megatron_args": "--recompute-activations"}, {"recompute": "selective"}),
        ({"megatron_args": "--use-distributed-optimizer"}, {"zero": 1}),
    ],
    ids=str,
)
def test_a_fixed_option_stays_fixed(given, held):
    held, plans = held or given, simflow.plan(**DENSE | given, top=3).plans
    assert plans
    assert all(plan.model_dump(include=set(held)) == held for plan in plans)


@pytest.mark.parametrize("fixed", [{}, {"schedule": "zb-2p", "pp": 2}, {"tp": 1, "pp": 1}], ids=str)
def test_as_many_gpus_as_it_says_are_enough(small_gpu, fixed):
    job = DENSE | small_gpu | fixed | {"layers": 16, "gpus": 2, "global_batch": 16}
    result = simflow.plan(**job)
    assert result.plans == []
    assert simflow.plan(**job | {"gpus": result.gpus_needed}, top=1).plans
    assert simflow.plan(**job | {"gpus": result.gpus_needed // 2}, top=1).plans == []


def test_a_hopeless_job_is_given_up_after_few_checks(monkeypatch):
    checked, check = [], more_gpus.Candidates.chunks_of
    monkeypatch.setattr(
        more_gpus.Candidates, "chunks_of", lambda *given: checked.append(1) or check(*given)
    )
    result = simflow.plan(model="llama3-405b", gpus=8, global_batch=1024, tp=1, pp=1, zero=1)
    assert (result.plans, result.gpus_needed) == ([], None)
    assert len(checked) < 200


def test_progress_is_of_planning():
    reports = []
    simflow.plan(**DENSE, top=1, on_progress=lambda *report: reports.append(report))
    assert {activity for activity, _ in reports} == {"Planning"}
    fractions = [fraction for _, fraction in reports]
    assert fractions == sorted(fractions)
    assert 0 <= fractions[0] < fractions[-1] < 1


JOB = "--layers 4 --hidden 1024 --heads 8 --seq 1024"


def test_the_command_ranks_layouts_with_their_arguments(cli):
    Path("run.sh").write_text("torchrun --nproc_per_node 4 pretrain_gpt.py --global-batch-size 8")
    report = cli(f"plan {JOB} --from run.sh --top 2 --json").json
    text = cli(f"plan {JOB} --from run.sh --top 2").out
    assert (report["gpus"], len(report["plans"])) == (4, 2)
    for rank, plan in enumerate(report["plans"], 1):
        assert f"{rank}: {plan['megatron_args']}\n" in text.replace("\\\n   ", "")
        assert plan["limit"] in text
    said = cli("plan --model llama2-7b --gpus 1 --global-batch 8 --pp 1 --cp 1").out
    assert "fits in memory on 1 x H100. One would on 2 GPUs." in said


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--gpus 8", "Give --gpus and --global-batch"),
        ("--gpus 8 --global-batch 8 --top 0", "--top is 0"),
        ("--gpus 8 --global-batch 8 --tp 3", "allow no layout of 8 GPUs"),
        ("--gpus 8 --global-batch 8 --tp 3 --pp 2", "TP x PP = 6 does not divide 8"),
        ("--gpus 8 --global-batch 8 --ep 2", "the model has no experts"),
        ("--gpus 8 --global-batch 8 --gpu-type A100 --precision fp8", "has no fp8"),
    ],
)
def test_an_impossible_request_is_one_clear_error(cli, options, said):
    code, out, err = cli(f"plan {JOB} {options}")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert said in err


def test_an_option_that_no_plan_uses_is_noted():
    result = simflow.plan(**DENSE, pp=1, topk=3, top=2)
    assert result.warnings.count("In these layouts, --topk has no effect without --experts.") == 1


def test_notes_name_only_what_the_user_chose():
    job = DENSE | {"schedule": "seq1f1b", "tp": 2, "pp": 2, "megatron_args": "--bf16"}
    notes = " ".join(simflow.plan(**job, top=1).warnings)
    assert "attention is unfused" in notes
    assert "--mask-broadcast" not in notes
    assert "--mask-broadcast" in " ".join(simflow.plan(**job, mask_broadcast=True).warnings)


def test_a_layout_that_needs_transformer_engine_says_so():
    for stack, is_noted in ("fused", True), ("tuned", False):
        notes = " ".join(simflow.plan(**DENSE, cp=2, stack=stack, top=1).warnings)
        assert ("only on Transformer Engine" in notes) == is_noted

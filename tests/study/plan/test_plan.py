import shlex
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

import simflow
from simflow import InputError
from simflow.results.study import Plan
from simflow.study.plan.candidates import Candidates, refusal_beside_schedule
from simflow.study.plan.layouts import Space
from simflow.study.plan.search import KIN
from simflow.training.job import checked_options

# On a GPU of 14 GiB, some layouts of these fit and some do not.
DENSE = {"layers": 4, "hidden": 4096, "heads": 32, "kv_heads": 2, "vocab": 32768, "seq": 1024}
DENSE |= {"gpus": 4, "global_batch": 4}
MOE = DENSE | {"hidden": 2048, "experts": 2, "ffn": 32768, "micro_batch": 1}
FIELDS = [*Plan.model_fields][: [*Plan.model_fields].index("step_time_s")]
ALIKE = {"stack": "tuned", "dp_overlap": True, "gradient_bytes": 4}


@pytest.fixture(scope="module")
def small_gpu(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "small.toml"
    path.write_text('like = "H100"\nname = "Small"\nmemory_gib = 14\ngpus_per_server = 2\n')
    return {"gpu_type": path}


def documented_layouts():
    """Of DENSE on two servers, by the manual and nothing of the planner's."""
    ladder = [{}, {"recompute_modules": "mlp"}, {"recompute": "full"}]
    pipelines = [(1, 1), (2, 1), (2, 2), (4, 1)]
    for tp, (pp, vpp), size, zero, copies, recompute in product(
        (1, 2, 4), pipelines, (1, 2, 4), range(4), (1, 2), ladder
    ):
        if (pp == 1 or zero < 2) and (copies == 1 or (zero and tp == pp == 1)):
            layout = {"tp": tp, "pp": pp, "vpp": vpp, "micro_batch": size, "zero": zero}
            layout |= {"dp_replicate": copies, "sequence_parallel": True, "tp_overlap": tp == 2}
            yield ALIKE | layout | recompute


def fastest_times(job, layouts, top):
    steps, fastest = [], {}
    for layout in layouts:
        with suppress(InputError):
            steps.append(simflow.train(**job | layout))
    for step in sorted(steps, key=lambda step: step.step_time_s):
        if not step.oom and not refusal_beside_schedule(step.job):
            fastest.setdefault(tuple(step.job[name] for name in KIN), step.step_time_s)
    assert any(step.oom for step in steps)
    return [*fastest.values()][:top]


def test_it_finds_the_best_of_the_documented_layouts(small_gpu):
    job = DENSE | small_gpu | {"vocab": 1024, "seq": 1536, "ffn": 24576}
    result = simflow.plan(**job, top=4)
    assert [p.step_time_s for p in result.plans] == fastest_times(job, documented_layouts(), 4)
    assert result.simulated < result.considered / 2


@pytest.mark.parametrize(
    "job", [DENSE | {"tp": 1, "micro_batch": 1}, MOE | {"tp": 1, "ep": 2, "global_batch": 8}]
)
def test_it_finds_what_trying_every_layout_finds(job, small_gpu):
    fixed = checked_options({name: job[name] for name in job if name != "gpus"})
    space = Space(fixed, job["gpus"], simflow.build_fabric(job["gpus"], **small_gpu), forks=True)
    layouts = (space.fixed | each for family in space.families() for each in space.members(family))
    plans = simflow.plan(**job | small_gpu, forks=True, top=3).plans
    assert [plan.step_time_s for plan in plans] == fastest_times(job | small_gpu, layouts, 3)


@pytest.mark.parametrize(
    "job",
    [
        DENSE | {"seq": 4096, "layers": 7, "pp": 2},
        MOE | {"gpu_type": "A100", "ep": 2, "gated_mlp": True},
        DENSE | {"gpu_type": "910B", "gated_mlp": True, "seq": 2048, "cp": 2},
        DENSE | {"precision": "fp8", "pp": 1, "zero": 3, "gpus": 16, "global_batch": 16},
        MOE | {"layers": 7, "mtp_layers": 1, "gated_mlp": True, "ffn": 4096, "pp": 2, "ep": 2},
        DENSE
        | {"gated_mlp": True, "kv_heads": 32, "kv_rank": 128, "q_rank": 128, "index_topk": 256},
    ],
)
def test_a_plans_fields_its_options_and_its_arguments_each_give_its_time(job, cli):
    hardware = {"gpus": job["gpus"], "gpu_type": job.get("gpu_type")}
    result = simflow.plan(**job, top=6)
    assert result.plans
    flags = " ".join(f"--{n.replace('_', '-')} {'' if v is True else v}" for n, v in job.items())
    for plan in result.plans:
        by_fields = simflow.train(**job | plan.model_dump(include=set(FIELDS)))
        by_arguments = simflow.train(**hardware, megatron_args=plan.megatron_args)
        assert by_fields.step_time_s == by_arguments.step_time_s == plan.step_time_s
        assert cli(f"train {flags} {plan.options} --json").json["step_time_s"] == plan.step_time_s
        assert plan.tokens_per_s == job["global_batch"] * job["seq"] / plan.step_time_s
        assert plan.megatron_refusal is None or hardware["gpu_type"] == "910B"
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
        ({"schedule": "dualpipe-v"}, None),
        ({"tp": 4, "tp_overlap": False, "dp_overlap": False, "gradient_bytes": 2}, None),
        ({"zero": 3, "dp_shard": 2, "tp": 1}, {"dp_replicate": 2}),
        ({"experts": 4, "ep_overlap": True}, {"ep_overlap": True, "delay_wgrad": True}),
        ({"experts": 4, "dispatcher": "hybridep"}, {"dispatcher": "hybridep"}),
        ({"recompute_modules": "mlp"}, {"recompute": "selective", "recompute_modules": ["mlp"]}),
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
    checked, check = [], Candidates.chunks_of
    monkeypatch.setattr(Candidates, "chunks_of", lambda *given: checked.append(1) or check(*given))
    result = simflow.plan(model="llama3-405b", gpus=8, global_batch=1024, tp=1, pp=1, zero=1)
    assert (result.plans, result.gpus_needed) == ([], None)
    assert len(checked) < 400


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
        variables = "".join(f"export {name}={value}\n   " for name, value in plan["env"].items())
        assert f"{rank}: {variables}{plan['megatron_args']}\n" in text.replace("\\\n   ", "")
        assert f"{plan['tokens_per_s']:,.0f}" in text
        assert f"{plan['limit']}. {plan['reason']}".strip() in " ".join(text.split())
    assert "MFU is over the GPU's dense bf16 peak, 989 TFLOP/s" in text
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
        ("--gpus 8 --global-batch 8 --why tq=2", "'tq' is no option"),
        ("--gpus 8 --global-batch 8 --why tp", "--tp has no value"),
        ("--gpus 8 --global-batch 8 --why tp=x", "in --why 'tp=x', tp"),
        ("--gpus 8 --global-batch 8 --why=", "names no option"),
        ("--gpus 8 --global-batch 8 --why seq=2048", "--why changes --seq"),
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
    job = DENSE | {"schedule": "seq1f1b", "tp": 2, "pp": 2, "megatron_args": "--micro-batch-size 1"}
    assert "--mask-broadcast" not in " ".join(simflow.plan(**job, top=1).warnings)
    assert "--mask-broadcast" in " ".join(simflow.plan(**job, mask_broadcast=True).warnings)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"stack": "fused"}, "without Transformer Engine"),
        ({"zero": 3, "pp": 2}, "FSDP goes with neither a pipeline nor fp16"),
        ({"lora_rank": 8}, "no arguments for --lora-rank"),
        ({"schedule": "zb-1p"}, "needs a fork of Megatron"),
    ],
    ids=str,
)
def test_what_megatron_cannot_run_is_planned_when_asked_for_with_a_note(given, said):
    result = simflow.plan(**DENSE | given, top=1)
    assert result.plans[0].megatron_refusal
    assert said in " ".join(result.warnings)


def test_by_default_every_layout_starts_and_gets_the_same_treatment():
    job = DENSE | {"layers": 2, "hidden": 1024, "micro_batch": 1}
    result = simflow.plan(**job, top=100)
    assert "plans are for Transformer Engine" in " ".join(result.warnings)
    assert {plan.tp for plan in result.plans} == {1, 2, 4}  # There are two KV heads.
    for plan in result.plans:
        assert plan.model_dump(include={*ALIKE, "megatron_refusal"}) == ALIKE | {
            "megatron_refusal": None
        }
        assert plan.tp_overlap == (plan.tp > 1)
        words = shlex.split(plan.megatron_args)
        assert ("--overlap-param-gather" in words) == (plan.zero > 0)
        connections = "32" if plan.zero > 1 else "1" if plan.tp > 1 else None
        assert plan.env.get("CUDA_DEVICE_MAX_CONNECTIONS") == connections
    assert "zb-1p" in {plan.schedule for plan in simflow.plan(**job, top=100, forks=True).plans}
    assert {plan.zero for plan in simflow.plan(**job, precision="fp16", top=100).plans} <= {0, 1}


@pytest.mark.parametrize(
    ("gpu_type", "fused"), [("A100", []), ("H100", ["deepep"]), ("GB200", ["hybridep"])]
)
def test_the_dispatchers_suit_the_hardware(gpu_type, fused):
    fixed = checked_options({name: MOE[name] for name in MOE if name != "gpus"})
    space = Space(fixed, 16, simflow.build_fabric(16, gpu_type=gpu_type))
    assert {each["dispatcher"] for each in space.families()} == {"alltoall", *fused}


def test_ep_overlap_is_searched_but_not_for_a_hybrid_model():
    job = {name: MOE[name] for name in MOE if name != "gpus"}
    for mlps, overlaps in (("moe", {False, True}), ("moe,none", {False})):
        space = Space(checked_options(job | {"mlps": mlps}), 4, simflow.build_fabric(4))
        members = (each for family in space.families() for each in space.members(family))
        assert {each["ep_overlap"] for each in members} == overlaps


def test_interleaving_takes_any_count_of_layers_and_of_micro_batches():
    job = DENSE | {"layers": 13, "hidden": 1024, "global_batch": 9, "micro_batch": 1}
    plans = simflow.plan(**job, pp=4, schedule="interleaved").plans
    assert plans
    for plan in plans:
        assert "--microbatch-group-size-per-virtual-pipeline-stage 5" in plan.megatron_args
        assert plan.megatron_refusal is None
    assert any("--pipeline-model-parallel-layout" in plan.megatron_args for plan in plans)


def test_a_large_head_gets_a_stage_with_fewer_layers():
    # The head's 49,152 x 1,024 weights are those of four layers, so 12 units go to two stages.
    job = {"layers": 8, "hidden": 1024, "heads": 8, "vocab": 49152, "seq": 256, "micro_batch": 32}
    (best,) = simflow.plan(**job, gpus=2, pp=2, vpp=1, global_batch=512, top=1).plans
    assert best.chunk_layers == [6, 2]


def test_deepseek_v3_interleaves_with_chunks_for_mtp_and_the_head():
    job = {"model": "deepseek-v3", "gpus": 256, "seq": 4096, "global_batch": 256, "mtp_layers": 1}
    fixed = {"tp": 1, "cp": 1, "ep": 16, "pp": 16, "micro_batch": 1, "recompute": "full"}
    plans = simflow.plan(**job, **fixed, gpu_type="H200", schedule="interleaved").plans
    by_count = {plan.vpp: plan for plan in plans}
    assert by_count[4].chunk_layers == [0, *[1] * 61, 0, 0]
    assert by_count[4].mtp_before_head
    assert all(plan.megatron_refusal is None for plan in plans)
    assert sum(by_count[2].chunk_layers) == 61

import io
import json
import re
import shlex
from html import unescape
from pathlib import Path

import pytest

import simflow
from simflow.report.html.page import write_html
from simflow.study.plan.choices import asked_options

JOB = {"layers": 4, "hidden": 4096, "heads": 32, "vocab": 32768, "seq": 1024}
JOB |= {"gpus": 4, "global_batch": 16}
SCRIPT = """torchrun --nproc_per_node 4 pretrain_gpt.py --num-layers 4 --hidden-size 1024 \\
  --num-attention-heads 8 --seq-length 1024 --bf16 --global-batch-size 16 --micro-batch-size 1 \\
  --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 \\
  --num-layers-per-virtual-pipeline-stage 1 --recompute-granularity full \\
  --recompute-method block --recompute-num-layers 1
"""


@pytest.fixture(scope="module")
def result():
    asked = ["pp=4 micro_batch=4", "recompute=full", "tp=3", "sequence_parallel", {"tp": 4}]
    return simflow.plan(**JOB, top=3, why=asked)


@pytest.mark.parametrize(
    "asked",
    [
        "tp=8 pp=4 no_ep_overlap chunk_layers=3,1 tp_overlap=true",
        "--tp 8 --pp=4 --no-ep-overlap --chunk-layers 3,1 --tp-overlap",
        "TP = 8, PP=4; ep-overlap=false, chunk-layers=3,1 tp-overlap",
        {"tp": 8, "pp": 4, "ep_overlap": False, "chunk_layers": [3, 1], "tp_overlap": True},
    ],
    ids=str,
)
def test_choices_may_be_spelt_in_several_ways(asked):
    same = {"tp": 8, "pp": 4, "ep_overlap": False, "chunk_layers": (3, 1), "tp_overlap": True}
    assert asked_options(asked) == same


def test_a_rival_is_the_best_with_its_choices_and_its_losses_add_up(result):
    rival, best = result.why[4], result.plans[0]
    assert rival.plan.step_time_s == simflow.plan(**JOB, tp=4, top=1).plans[0].step_time_s
    for plan in (rival.plan, result.why[0].plan, *result.plans[1:]):
        assert sum(plan.extra_s.values()) == pytest.approx(plan.step_time_s - best.step_time_s)
        assert plan.reason
    assert best.reason == ""


def test_the_reason_names_what_was_asked_for(result):
    bubble, recompute, invalid, winner, _ = result.why
    assert (bubble.verdict, recompute.verdict) == ("slower", "slower")
    assert re.search(r"slower than plan 1\. It loses [\d.]+ m?s in the bubble", bubble.reason)
    assert re.search(r"It loses [\d.]+ m?s in recompute", recompute.reason)
    assert (invalid.verdict, invalid.plan) == ("cannot_run", None)
    assert "3 does not divide 4 GPUs" in invalid.reason
    assert (winner.verdict, winner.reason) == ("best", "It did not lose: it is plan 1.")


def test_a_rival_may_overrule_a_fixed_option():
    (rival,) = simflow.plan(**JOB, recompute="full", top=1, why="recompute=none").why
    assert rival.verdict == "faster"
    assert "gains" in rival.reason


def test_a_rival_that_does_not_fit_says_by_how_much():
    job = {"model": "llama2-7b", "gpus": 2, "global_batch": 2, "seq": 1024, "cp": 1}
    (rival,) = simflow.plan(**job, top=1, why="tp=1 pp=1 zero=0").why
    step = simflow.train(**job, stack="tuned", recompute="full")
    assert rival.verdict == "out_of_memory"
    assert f"Out of memory by {step.needed_memory_gb - 80:.1f} GiB" in rival.reason
    assert f"(optimizer {step.memory_parts[0].optimizer_gb:.1f}, " in rival.reason


def test_an_imported_layout_stays_unless_any_is_allowed(cli):
    Path("run.sh").write_text(SCRIPT)
    kept = cli("plan --from run.sh --json").json
    assert {(plan["tp"], plan["pp"], plan["vpp"]) for plan in kept["plans"]} == {(2, 2, 2)}
    assert "--any-layout" in " ".join(kept["warnings"])
    assert "Megatron-LM's command line" not in " ".join(kept["warnings"])
    opened = cli("plan --from run.sh --any-layout --json").json
    (own,) = opened["why"]
    assert own["verdict"] == "slower"
    assert own["plan"]["step_time_s"] == cli("train --from run.sh --json").json["step_time_s"]
    for plan in opened["plans"]:
        step = cli(f"train --from run.sh {plan['options']} --json").json
        assert step["step_time_s"] == plan["step_time_s"]


def test_the_options_hold_where_a_programs_defaults_follow_from_them():
    old = "--num-layers 2 --hidden-size 1024 --num-attention-heads 8 --seq-length 1024 --fp16 "
    old += "--micro-batch-size 1 --global-batch-size 4 --checkpoint-activations --num-experts 2"
    job = {"megatron_args": old, "gpus": 4}
    result = simflow.plan(**job, top=10, why="fused_loss tp=2 ep=2")
    for plan in (*result.plans, result.why[0].plan):
        options = asked_options(" ".join(shlex.split(plan.options)))
        assert simflow.train(**job, **options).step_time_s == plan.step_time_s
        assert (plan.stack, plan.megatron_refusal) == ("tuned", None)


def test_another_frameworks_file_gets_a_note_on_the_arguments(cli):
    Path("job.toml").write_text(
        '[model]\nname = "llama3"\nflavor = "8B"\n[training]\nseq_len = 1024\n'
        "local_batch_size = 1\nglobal_batch_size = 8\n"
        "[parallelism]\ntensor_parallel_degree = 1\ndata_parallel_shard_degree = -1\n"
    )
    assert "Megatron-LM's command line" in cli("plan --from job.toml --gpus 8 --top 1").err


def test_the_page_plots_each_layout_and_has_its_commands(result):
    write_html(result, file := io.StringIO())
    page = file.getvalue()
    time, memory = map(json.loads, re.findall(r'application/json">(.*?)</script>', page))
    drawn = [*result.plans, *(each.plan for each in result.why if each.plan)]
    for figure, totals in (
        (time, [plan.step_time_s / drawn[0].step_time_s for plan in drawn]),
        (memory, [plan.needed_memory_gb / drawn[0].needed_memory_gb for plan in drawn]),
    ):
        lengths = [*map(sum, zip(*(bars["x"] for bars in figure["data"]), strict=True))]
        assert [each / lengths[0] for each in lengths] == pytest.approx(totals, rel=1e-4)
    boxes = [unescape(each) for each in re.findall(r"<pre[^>]*><code>(.*?)</code>", page)]
    assert {plan.megatron_args for plan in result.plans} <= {*boxes}
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in boxes
    assert all(each.reason in unescape(page) for each in result.why)


def test_a_page_is_written_when_nothing_fits_but_never_over_an_input(cli):
    cli("plan --model llama2-7b --gpus 1 --global-batch 8 --pp 1 --cp 1 --html plan.html")
    assert "One would on 2 GPUs" in Path("plan.html").read_text()
    Path("run.sh").write_text(SCRIPT)
    assert cli("plan --from run.sh --html run.sh").code == 2
    assert Path("run.sh").read_text() == SCRIPT

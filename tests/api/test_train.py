"""Whole steps: the fast paths against the slow ones, the breakdown, and each option's effect."""

import json
import math
import random
from pathlib import Path

import pytest

import simflow
from simflow.engine.cluster import Cluster
from simflow.names import Name
from simflow.notes import NoteKind, kind_of_note
from simflow.report.training_text import training_text
from simflow.training.options import JOB_OPTIONS
from simflow.training.setup import training_setup
from tests.jobs import SMALL, predicted, step_of, trained, unfolded_time_us

SP = {"tp": 2, "sequence_parallel": True}
MOE = {"experts": 8, "ep": 4}
OVERLAP = {"zero": 1, "dp_overlap": True}
# Its kernels are long, so that the fitted costs of launching them decide nothing.
WIDE = {"hidden": 8192, "heads": 64, "seq": 8192, "gated_mlp": True, "gpus": 8, "global_batch": 16}
KINDS = [
    SP | {"pp": 2, "vpp": 2, "tp_overlap": True} | OVERLAP,
    SP | MOE | {"pp": 2, "zero": 1},
    {"cp": 4, "cp_algo": "hybrid", "ulysses": 2, "pp": 2},
    {"zero": 3, "micro_batches": 2},
    {"zero": 3, "pp": 4},
    {"pp": 4, "schedule": "zb-1p"} | OVERLAP,
    {"pp": 2, "schedule": "zb-2p", "recompute": "full", "recompute_early": True},
    SP | {"pp": 4, "schedule": "seq1f1b", "split_strategy": "uniform_comp"},
]


@pytest.mark.parametrize("options", KINDS)
def test_folded_and_unfolded_agree(options):
    unfolded_us = unfolded_time_us(gpus=16, **options)
    assert step_of(gpus=16, **options).time_us == pytest.approx(unfolded_us, rel=0.01)


@pytest.mark.parametrize("options", [SP | {"pp": 2} | OVERLAP, MOE | {"cp": 2}, {"zero": 3}])
def test_streams_and_steps_agree(options):
    job = {"gpus": 4, "gpus_per_server": 2, "layers": 2, "vocab": 1024, **options}
    streams, steps = (
        step_of(settings=simflow.Settings(engine=name), **job) for name in ("streams", "steps")
    )
    assert streams.time_us == pytest.approx(steps.time_us, rel=0.03)


def test_a_result_does_not_depend_on_what_ran_before_on_its_cluster():
    used = Cluster(simflow.build_fabric(16), simflow.Settings())
    for options in KINDS:
        setup = training_setup(None, None, SMALL | options | {"gpus": 16})
        assert predicted(setup._replace(cluster=used)).model_dump() == predicted(setup).model_dump()


def test_folding_a_step_that_is_too_long_to_spell_out_gets_a_note(monkeypatch):
    def approximations(**options):
        notes = trained(gpus=32, pp=2, global_batch=8, **options).notes
        return [note for note in notes if kind_of_note(note) is NoteKind.APPROXIMATION]

    assert not approximations(tp=16)
    monkeypatch.setattr("simflow.training.step._MOST_SPELLED_TASKS", 100)
    (note,) = approximations(tp=16)
    assert "over the limit of 100" in note
    assert not approximations(tp=8)  # Its passes stay inside servers, so folding loses nothing.


def test_public_warnings_are_plain_text():
    result = trained(gpus=16, global_batch=8, settings=simflow.Settings(job_gpus=8))
    assert NoteKind.PLACEMENT in map(kind_of_note, result.notes)
    assert {type(warning) for warning in result.warnings} == {str}


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({}, set()),
        ({"tp": 2}, {"tp"}),
        ({"cp": 2, "cp_algo": "ulysses"}, {"cp", "dp"}),
        (MOE, {"ep", "dp"}),
        ({"dp": 2, "zero": 3}, {"dp"}),
        ({"pp": 2, "untied_embeddings": True}, {"pp", "bubble"}),
    ],
)
def test_only_what_a_job_has_is_blamed(options, parts):
    assert {name for name, s in trained(**options).breakdown_s.items() if s} == {"compute", *parts}


@pytest.mark.parametrize("options", [{}, {"vpp": 2}, {"schedule": "zb-1p"}])
@pytest.mark.parametrize("dp_overlap", [False, True])
def test_a_slow_network_under_dp_alone_is_charged_to_dp(options, dp_overlap):
    """Each pipeline is in one server."""
    job = WIDE | {"gpus": 16, "pp": 4, "pp_before_dp": True, "zero": 1, "dp_overlap": dp_overlap}
    fast, slow = (trained(**job, **options, nic=nic) for nic in (400, 25))
    added_s = slow.step_time_s - fast.step_time_s
    assert added_s > 0
    assert slow.breakdown_s["dp"] - fast.breakdown_s["dp"] == pytest.approx(added_s, rel=0.05)


@pytest.mark.parametrize("vpp", [1, 2])
def test_reductions_do_not_hold_up_the_drain_of_a_deep_pipeline(vpp):
    job = WIDE | {"layers": 32, "gpus": 128, "pp": 16, "vpp": vpp, "global_batch": 128, "zero": 1}
    job |= {"gpus_per_server": 4}
    after, beside = trained(**job), trained(**job, dp_overlap=True)
    longest_us = [
        max(each.time_us for each in result.activity.passes() if each[:2] == (8, "backward"))
        for result in (after, beside)
    ]
    assert longest_us[1] == pytest.approx(longest_us[0])
    assert beside.step_time_s < 1.02 * after.step_time_s  # Sends share NICs with the reductions.


def test_zero_bubble_pays_for_the_gather_that_opens_a_step():
    result = trained(gpus=4, gpus_per_server=1, nic=1, pp=2, schedule="zb-1p", **OVERLAP)
    on_first = [each for each in result.messages if each.group == "dp" and each.count_per_stage[0]]
    assert result.step_time_s * 1e6 > 0.95 * sum(m.time_us * m.count_per_stage[0] for m in on_first)


FULL = {"recompute": "full"}
INTERLEAVED = {"pp": 4, "vpp": 2}


@pytest.mark.parametrize(
    ("base", "change", "time", "memory"),
    [
        ({}, FULL, "+", "-"),
        ({"attention": "unfused"}, {"recompute": "selective"}, "+", "-"),
        ({}, {"attention": "unfused"}, "+", "+"),
        (FULL, {"recompute_layers": 2}, "-", "+"),
        (FULL, {"recompute_every": 4}, "=", "+"),
        ({}, {"recompute_activation": 4}, "+", "-"),
        (FULL | {"tp": 2}, {"distribute_checkpoints": True}, "+", "-"),
        (FULL | INTERLEAVED, {"recompute_early": True}, "-", ""),
        (INTERLEAVED, {"recompute_in_bubble": True}, "=", "-"),
        (INTERLEAVED, {"nanopipe": True}, "-", ""),
        (INTERLEAVED, {"p2p_overlap": False}, "+", "="),
        ({"pp": 4}, {"vpp": 2}, "-", "+"),
        ({"pp": 4}, {"schedule": "gpipe"}, "", "+"),
        ({"pp": 4}, {"schedule": "zb-1p"}, "-", ""),
        ({"pp": 4, "schedule": "zb-1p"}, {"schedule": "zb-2p"}, "-", "+"),
        ({"pp": 4, "sp_splits": 4, "seq": 1 << 17}, {"split_strategy": "uniform_comp"}, "-", ""),
        ({"pp": 2}, {"noop_layers": (0, 7)}, "-", "-"),
        ({"tp": 8}, {"sequence_parallel": True}, "", "-"),
        (SP | {"tp": 8}, {"tp_overlap": True}, "-", "="),
        (SP | {"tp": 8}, {"tp_overlap": True, "tp_pieces": 4}, "-", "="),
        ({"tp": 2}, {"mask_broadcast": True}, "+", "="),
        ({"tp": 2}, {"parallel_loss": False}, "+", "+"),
        ({"cp": 8}, {"cp_duplex": False}, "+", "="),
        ({"cp": 8}, {"fused_ring_update": False}, "+", "="),
        ({}, {"zero": 1}, "-", "-"),
        ({"zero": 1}, {"zero": 2}, "", "-"),
        ({"zero": 2}, {"zero": 3}, "+", "-"),
        ({}, {"dp_overlap": True}, "-", "="),
        ({"zero": 1}, {"param_overlap": True}, "-", "="),
        ({"zero": 3}, {"dp_overlap": False}, "+", "="),
        ({}, {"precision": "fp8"}, "-", ""),
        ({}, {"causal": False}, "+", "="),
        ({}, {"dropout": True}, "+", "+"),
        ({}, {"qk_norm": True}, "+", "+"),
        ({}, {"stored_bias": True}, "+", "+"),
        ({}, {"fused_norm": False}, "+", "+"),
        ({}, {"fused_activation": False}, "+", "+"),
        ({}, {"fused_rope": False}, "+", "="),
        ({}, {"fused_loss": True}, "-", "="),
        (MOE, {"imbalance": 1.5}, "+", "+"),
        (MOE | {"imbalance": 2}, {"capacity_factor": 1.25}, "-", "-"),
        (MOE | {"capacity_factor": 1.5}, {"pad_to_capacity": True}, "+", "+"),
        (MOE | {"gpus_per_server": 2}, {"ep_pieces": 4}, "-", "="),
        (MOE, {"overlap_permute": True}, "-", "="),
        (MOE, {"dispatcher": "allgather"}, "+", ""),
        (MOE, {"fused_permute": True}, "-", "-"),
        (MOE, {"grouped_gemm": False}, "+", ""),
        (MOE, {"one_hot_dispatch": True}, "+", ""),
    ],
)
def test_an_option_moves_time_and_memory_the_right_way(base, change, time, memory):
    def sign(before, after):
        return "=" if math.isclose(before, after) else "+-"[after < before]

    one, other = trained(**WIDE | base), trained(**WIDE | base | change)
    assert time in sign(one.step_time_s, other.step_time_s)
    assert memory in sign(one.peak_memory_gb, other.peak_memory_gb)
    assert not [each for each in other.warnings if "no effect" in each]


def test_on_the_910bs_mesh_two_ranks_get_one_link_of_seven():
    def bytes_per_us(tp):
        result = trained(**WIDE, gpu_type="910B", tp=tp)
        each = next(each for each in result.messages if each.name == "MLP down")
        return 2 * (tp - 1) / tp * each.bytes / each.time_us

    assert bytes_per_us(2) <= 28e3
    assert bytes_per_us(8) / bytes_per_us(2) == pytest.approx(7, rel=0.15)


@pytest.mark.parametrize(("precision", "peak_tflops"), [("bf16", 148), ("fp8", 296)])
def test_no_constants_take_a_gemm_beyond_the_peak(precision, peak_tflops):
    job = {"hidden": 1 << 16, "heads": 64, "seq": 256, "micro_batch": 1024, "gpu_type": "H20"}
    setup = training_setup(None, None, SMALL | job | {"precision": precision})
    hopper = setup.constants.generation["hopper"].replace(gemm_efficiency=3.0, fp8_efficiency=3.0)
    generation = setup.constants.generation | {"hopper": hopper}
    result = predicted(setup._replace(constants=setup.constants.replace(generation=generation)))
    assert 0.8 * peak_tflops < result.tflops_per_gpu < peak_tflops


@pytest.mark.parametrize("options", [{}, OVERLAP, {"zero": 3}, {"schedule": "zb-1p", "zero": 2}])
def test_a_stage_may_hold_only_placeholders(options):
    result = trained(layers=4, pp=4, dp=2, noop_layers=(1,), **options)
    assert result.memory_per_stage_gb[1] == 0 < result.step_time_s


def random_job(chance):
    pick = chance.choice
    job = {"layers": pick([2, 8, 9]), "hidden": pick([64, 4096]), "seq": pick([16, 32768])}
    job |= {name: pick([1, 1, 2, 4]) for name in ("tp", "pp", "cp")}
    job |= {"gpus": math.prod(job[name] for name in ("tp", "pp", "cp")) * pick([1, 2, 3])}
    job |= pick([{}, {"experts": 8, "ep": pick([1, 2]), "sequence_parallel": True}])
    job |= {"zero": chance.randrange(4), "gpu_type": pick(["H100", "H20", "GB200", "910B"])}
    for name, option in JOB_OPTIONS.items():
        kind, most = option.type, option.metadata["most"]
        values, share = {
            bool: ([True, True, False], 0.15),
            int: ([1, 2, 2, 3, 4, min(most, 64)], 0.04),
            float: ([0.01, 1, 1.3, most], 0.15),
        }.get(kind, ([[1], [1, 1]], 0.03))
        if isinstance(kind, type) and issubclass(kind, Name):
            values, share = list(kind), 0.3
        if name not in job and chance.random() < share:
            job[name] = pick(values)
    return job


def test_any_job_gets_a_sound_result_or_a_clear_error():
    ran = 0
    for seed in range(140):
        try:
            result, error = trained(**random_job(random.Random(seed))), None
        except simflow.InputError as refusal:
            error = refusal
        if error:
            assert error.fix, seed
            continue
        ran += 1
        parts_s = result.breakdown_s.values()
        assert min(parts_s) >= 0, seed
        assert sum(parts_s) == pytest.approx(result.step_time_s), seed
        assert 0 < result.mfu < (2 if result.job["precision"] == "fp8" else 1), seed
        assert all(0 <= size < math.inf for each in result.memory_parts for _, size in each), seed
    assert ran > 45


def test_the_result_names_its_model():
    result = simflow.train(model="llama3-8b", seq=1024)
    assert training_text(result)[0].startswith("llama3-8b, 8.03B parameters")
    assert trained().model is None


def test_timelines_name_the_chunk_and_slice_of_a_pass(cli):
    job = "--model gpt3-125m --seq 1024 --pp 2 --vpp 2 --sp-splits 2"
    assert cli(f"train {job} --trace step.json --html step.html").code == 0
    events = json.loads(Path("step.json").read_text())["traceEvents"]
    assert "backward 1, chunk 3, slice 1" in {event["name"] for event in events}
    assert "backward, micro-batch 1, chunk 3, slice 1" in Path("step.html").read_text()


@pytest.mark.parametrize(
    ("options", "gap"),
    [({"gpu_type": "H800"}, "(none on the H800)"), ({"gpus": 8192, "tp": 8}, "(at most 3,072")],
)
def test_a_note_says_when_nothing_like_the_job_was_measured(options, gap):
    assert any(gap in each for each in trained(**options).warnings)

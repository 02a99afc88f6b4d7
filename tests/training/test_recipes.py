"""Each part of a recipe changes the bytes, FLOPs or waits that it should, and no others."""

import pytest

import simflow
from simflow.errors import InputError
from simflow.names import Group
from simflow.training.model.actions import Compute, Join, Start, message
from simflow.training.pipeline.memory import GIB
from simflow.training.pipeline.pairs import paired
from simflow.training.step import Folding
from tests.jobs import (
    HIDDEN,
    LAYERS,
    SEQ,
    SMALL,
    VOCAB,
    chunks_of,
    sent,
    step_of,
    total_bytes,
    trained,
)

H, F, K, SHARED = HIDDEN, 512, 4, 2048
LLAMA = {"gated_mlp": True, "ffn": 4096, "kv_heads": 4, "untied_embeddings": True}
MOE = {"gated_mlp": True, "experts": 32, "topk": K, "ffn": F, "stack": "tuned"}
MLA = {"kv_rank": 256, "q_rank": 384, "head_dim": 64, "rope_dim": 32}
ACROSS = MOE | {"ep": 16, "micro_batch": 8, "micro_batches": 8, "dispatcher": "alltoall"}
LINEAR_WEIGHTS = LAYERS * 12 * H**2
WEIGHTS = LINEAR_WEIGHTS + LAYERS * 4 * H + (VOCAB + SEQ + 2) * H


def stored_per_token(**options):
    chunks = chunks_of(**SMALL | options)
    return chunks.layer(chunks.job.shapes[0]).stored_bytes / SEQ


def state_bytes(**options):
    (parts,) = trained(**options).memory_parts
    return [each * GIB for each in (parts.weights_gb, parts.gradients_gb, parts.optimizer_gb)]


@pytest.mark.parametrize(
    ("module", "job", "freed"),
    [
        ("layernorm", MOE, 2 * H),
        ("layernorm", MOE | MLA, 4 * H),
        ("layernorm", LLAMA, 0),
        ("moe_act", MOE, 2 * K * F),
        ("mla_up_proj", MOE | MLA, 2 * 16 * (2 * 64 + 2 * 32 + 64)),
        ("mlp", LLAMA, 6 * 4096),
        ("mlp", MOE, 0),
        ("shared_experts", MOE | {"shared_ffn": SHARED}, 6 * SHARED + 2 * H),
        ("moe", MOE, 2 * K * H + 6 * K * F + 8 * 32),
    ],
)
def test_what_recomputing_a_module_frees(module, job, freed):
    assert stored_per_token(**job) - stored_per_token(**job, recompute_modules=module) == freed
    assert (trained(**job, recompute_modules=module).compute_s["recompute"] > 0) == (freed > 0)


def test_recomputing_the_moe_repeats_its_all_to_alls():
    kept, redone = (trained(**MOE, ep=4, recompute_modules=each) for each in ("moe_act", "moe"))
    assert [sum(sent(each, Group.EP).values()) for each in (kept, redone)] == [
        4 * LAYERS,
        6 * LAYERS,
    ]


def test_torchtitans_recompute_keeps_every_second_product():
    """It stores 4h + 4q + 2kv + 2f, and repeats K, attention's output and one MLP matrix."""
    kv, f = H // 4, 4096
    assert stored_per_token(**LLAMA, recompute="op") == 4 * H + 4 * H + 2 * kv + 2 * f
    job = LLAMA | {"hidden": 8192, "ffn": 8192, "vocab": 128, "micro_batch": 8}
    by_operator, full = (trained(**job, recompute=each).compute_s for each in ("op", "full"))
    share = (1 / 4 + 1 + 1) / (2 + 2 / 4 + 3)
    assert share * 0.9 < by_operator["recompute"] / full["recompute"] < share * 1.3


def test_recomputing_every_second_layer_costs_half():
    all_layers, half = (trained(recompute="full", recompute_interval=each) for each in (1, 2))
    assert half.compute_s["recompute"] == pytest.approx(all_layers.compute_s["recompute"] / 2)


def test_a_pair_takes_megatrons_order():
    def layer(names):
        kinds = ("combine", "dispatch")
        return [
            message(name[:-2], "alltoall", Group.EP, (1, "B"))._replace(why=name)
            if name.startswith(kinds)
            else Compute(len(name), is_weight_gradient=name.endswith("Bw"), launches=name)
            for name in names.split(",")
        ]

    forward = layer("attention F,dispatch F,experts F,combine F")
    backward = layer("combine B,experts Bw,experts Bi,dispatch B,attention Bi,attention Bw")
    steps = [
        f"wait but for {each.pending}"
        if isinstance(each, Join)
        else each.message.why
        if isinstance(each, Start)
        else each.launches
        for each in paired(forward, backward, delays=True)
    ]
    assert steps == [
        *("combine B", "attention F", "dispatch F"),
        *("wait but for 1", "experts Bi", "dispatch B", "experts Bw"),
        *("wait but for 1", "experts F", "combine F"),
        *("wait but for 1", "attention Bi", "attention Bw", "wait but for 0"),
    ]


@pytest.mark.parametrize(
    ("plain", "pairing"),
    [
        ({}, {"ep_overlap": True}),
        ({}, {"ep_overlap": True, "delay_wgrad": True}),
        ({"zero": 3, "dp": 32}, {"ep_overlap": True}),
        ({"pp": 2, "vpp": 2}, {"ep_overlap": True, "delay_wgrad": True}),
        ({"pp": 2, "vpp": 2}, {"schedule": "dualpipe-v"}),
    ],
)
def test_pairs_hide_all_to_alls_and_do_the_same_work(plain, pairing):
    before, after = trained(**ACROSS, **plain), trained(**ACROSS, **plain, **pairing)
    assert sent(after, Group.EP) == sent(before, Group.EP)
    assert total_bytes(after, Group.DP).keys() == total_bytes(before, Group.DP).keys()
    assert after.breakdown_s["ep"] < 0.8 * before.breakdown_s["ep"]
    assert after.step_time_s < before.step_time_s
    if "schedule" not in pairing:  # That one puts the head beside the embedding.
        assert after.compute_s["gemms"] == pytest.approx(before.compute_s["gemms"])
    # The network cannot do more than one all-to-all at a time.
    exchanges = (each for each in after.messages if each.group is Group.EP)
    assert after.step_time_s > sum(each.count * each.time_us for each in exchanges) / 1e6 * 0.99


@pytest.mark.parametrize(
    "options",
    [
        MOE | {"ep": 4, "ep_overlap": True, "delay_wgrad": True, "pp": 2, "vpp": 2},
        MOE | {"ep": 4, "schedule": "dualpipe-v", "pp": 2, "zero": 1, "dp_overlap": True},
        {"offload_layers": 4, "dp": 2},
    ],
)
def test_folding_changes_nothing(options):
    job = options | {"micro_batches": 6}
    spelled = step_of(folding=Folding.NO_PASS, **job).time_us
    assert step_of(**job).time_us == pytest.approx(spelled, rel=0.005)


def test_a_fused_dispatcher_sends_a_token_once_to_a_rank_and_is_held_to_its_sms():
    few, many = (trained(**MOE, ep=2, micro_batch=8, dispatch_sms=sms) for sms in (2, 32))
    ranks = 2 * (1 - (16 * 15 * 14 * 13) / (32 * 31 * 30 * 29))
    size = round(8 * SEQ * ranks * H * 2)
    assert sent(few, Group.EP) == {("alltoall", "ep", size): 4 * LAYERS}
    assert few.breakdown_s["ep"] > 4 * LAYERS * size / (2 * 20e9) > 3 * many.breakdown_s["ep"]


def test_fp8_dispatch_halves_only_the_way_there():
    size = SEQ * K * H
    result = trained(**MOE, ep=4, dispatcher="alltoall", fp8_dispatch=True)
    assert sent(result, Group.EP) == {("alltoall", "ep", n * size): 2 * LAYERS for n in (1, 2)}


def test_shared_experts_can_hide_the_dispatch():
    before, after = (trained(**ACROSS, shared_ffn=8192, shared_overlap=on) for on in (False, True))
    assert after.breakdown_s["ep"] < 0.7 * before.breakdown_s["ep"]
    assert after.compute_s["gemms"] == pytest.approx(before.compute_s["gemms"])


def test_cuda_graphs_remove_only_the_hosts_gaps():
    job = MOE | {"ep": 2, "seq": 256}
    none, some, most = (trained(**job, cuda_graphs=s) for s in ("", "attn", "full_iteration"))
    whole = trained(**job, cuda_graphs="full_iteration", paged_stash=True)
    host_s = [each.compute_s["host"] for each in (none, some, most, whole)]
    assert host_s[0] > host_s[1] > host_s[2] > host_s[3] == 0
    assert whole.compute_s["gemms"] == pytest.approx(none.compute_s["gemms"])


def test_each_precision_is_faster_than_the_last_but_not_by_its_peak():
    job = {"gpu_type": "GB300", "hidden": 8192, "heads": 64, "seq": 8192, "stack": "tuned"}
    job |= {"vocab": 128, "gradient_bytes": 2}
    bf16, mxfp8, nvfp4 = (trained(**job, precision=p).compute_s for p in ("bf16", "mxfp8", "nvfp4"))
    assert 1.4 < bf16["gemms"] / mxfp8["gemms"] < bf16["gemms"] / nvfp4["gemms"] < 6
    assert bf16["other"] < mxfp8["other"] < nvfp4["other"]
    assert bf16["attention"] == pytest.approx(nvfp4["attention"])
    ends = trained(**job, precision="nvfp4", bf16_first_layers=3, bf16_last_layers=1).compute_s
    assert ends["gemms"] == pytest.approx((bf16["gemms"] + nvfp4["gemms"]) / 2)


@pytest.mark.parametrize(
    ("gpu", "precision"), [("H100", "mxfp8"), ("H200", "nvfp4"), ("A100", "fp8")]
)
def test_a_type_that_the_gpu_lacks_is_refused(gpu, precision):
    with pytest.raises(InputError, match=f"the {gpu} has no {precision}"):
        trained(gpu_type=gpu, precision=precision)


def test_attention_keeps_the_ratio_of_cudnns_published_rates():
    job = {"hidden": 8192, "heads": 64, "seq": 8192, "stack": "tuned"}
    plain, ultra = (trained(**job, gpu_type=g).compute_s["attention"] for g in ("GB200", "GB300"))
    assert plain / ultra == pytest.approx(
        (1 / 1574 + 2.5 / 1332) / (1 / 1856 + 2.5 / 1435), rel=0.01
    )
    assert any("cuDNN's published rate" in each for each in trained(gpu_type="B200").warnings)


@pytest.mark.parametrize(
    ("gpu", "precision", "held", "gathered"),
    [
        ("H100", "fp8", 2, 1),
        ("B200", "fp8", 1, 1),
        ("B200", "mxfp8", 33 / 16, 2),
        ("B200", "nvfp4", 9 / 8, 9 / 16),
    ],
)
def test_quantized_weights(gpu, precision, held, gathered):
    job = {"gpu_type": gpu, "precision": precision, "stack": "tuned", "zero": 1, "dp": 4}
    others = 2 * (WEIGHTS - LINEAR_WEIGHTS)
    assert state_bytes(**job)[0] == pytest.approx(others + (2 + held) * LINEAR_WEIGHTS)
    job["quantized_weights"] = True
    assert state_bytes(**job)[0] == pytest.approx(others + held * LINEAR_WEIGHTS)
    assert total_bytes(trained(**job), Group.DP)["allgather"] == others + gathered * LINEAR_WEIGHTS


def test_sequence_parallel_gathers_carry_fp8():
    job = {"tp": 2, "sequence_parallel": True, "stack": "tuned", "precision": "fp8"}
    messages = sent(trained(**job, fp8_scaling="tensorwise"), Group.TP)
    assert messages["allgather", "tp", SEQ * H] == 6 * LAYERS
    assert messages["reducescatter", "tp", 2 * SEQ * H] == 4 * LAYERS + 2
    assert messages["allreduce", "tp", 4] == 4 * LAYERS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gradient_bytes": 2}, (2, 2, 16 / 4)),
        ({"gradient_bytes": 2, "precision_aware": True}, (2, 2, 10 / 4)),
        ({"gradient_bytes": 2, "precision_aware": True, "moment_bytes": 4}, (2, 2, 6 / 4)),
        ({"dp_shard": 2}, (2, 4, 12 / 2)),
        ({"dp_shard": 2, "spread_optimizer": True}, (2, 4, 12 / 4)),
        ({"zero": 3, "dp_replicate": 2}, (4 / 2, 4 / 2, 8 / 2)),
        ({"zero": 3, "defer_sync": True}, (2 + 4 / 4, 2 + 4 / 4, 8 / 4)),
        ({"offload_optimizer": 0.75}, (2, 4, 3 / 4)),
        ({"zero": 3, "offload_optimizer": 1, "offload_weights": True}, (0, 0, 0)),
        ({"zero": 3, "sharding": "deepspeed", "accumulation_bytes": 4}, (2 / 4, 4 / 4, 12 / 4)),
        ({"zero": 3, "sharding": "deepspeed", "persistent_size": 10**10}, (2, 2 / 4, 12 / 4)),
    ],
)
def test_bytes_of_state_for_each_weight(options, expected):
    held = state_bytes(**{"dp": 4, "zero": 1} | options)
    assert [each / WEIGHTS for each in held] == pytest.approx(expected)


def test_hsdp_scatters_inside_a_shard_and_reduces_each_piece_across():
    result = trained(dp=16, zero=3, dp_shard=8, micro_batches=3)
    assert total_bytes(result, Group.DP_SHARD) == {
        "allgather": 12 * WEIGHTS,
        "reducescatter": 6 * WEIGHTS,
    }
    assert total_bytes(result, Group.DP_REPLICA) == {"allreduce": 6 * WEIGHTS / 8}
    spans = {each.group: (each.group_size, each.servers_spanned) for each in result.messages}
    assert spans == {Group.DP_SHARD: (8, 1), Group.DP_REPLICA: (2, 2)}


def test_weights_that_stay_gathered_are_sent_once_a_step():
    job = {"dp": 4, "zero": 3, "micro_batches": 3}
    kept = trained(**job, sharding="deepspeed", persistent_size=10**10)
    assert total_bytes(kept, Group.DP) == {"allgather": 2 * WEIGHTS, "reducescatter": 6 * WEIGHTS}
    deferred = trained(**job, defer_sync=True)
    assert total_bytes(deferred, Group.DP) == {
        "allgather": 2 * WEIGHTS,
        "reducescatter": 2 * WEIGHTS,
    }


def test_lora_trains_and_reduces_only_its_adapters():
    job = {"dp": 4, "hidden": 8192, "micro_batch": 4, "gpu_type": "B300"}
    adapters = LAYERS * 2 * 16 * (8192 + 8192)
    lora = {"lora_rank": 16, "lora_targets": "q,v"}
    whole, tuned = trained(**job), trained(**job, **lora)
    assert total_bytes(tuned, Group.DP) == {"allreduce": 4 * adapters}
    assert state_bytes(**job, **lora)[1:] == pytest.approx([4 * adapters, 12 * adapters])
    assert tuned.compute_s["gemms"] / whole.compute_s["gemms"] == pytest.approx(4 / 6, abs=0.06)
    assert tuned.compute_s["attention"] == pytest.approx(whole.compute_s["attention"])
    # Of the linear layers' inputs, only that of Q, K and V is still kept.
    assert stored_per_token() - stored_per_token(**lora) == 2 * (H + H + 4 * H)


def test_muon_keeps_one_moment_of_a_matrix_and_reduces_it_whole():
    job = {"dp": 4, "zero": 1, "optimizer": "muon"}
    assert state_bytes(**job)[2] == pytest.approx((12 * WEIGHTS - 4 * LINEAR_WEIGHTS) / 4)
    assert total_bytes(trained(**job), Group.DP) == {
        "allreduce": 4 * WEIGHTS,
        "allgather": 2 * WEIGHTS,
    }
    flops = LAYERS * H**3 * (4 * (4 + 2) + 2 * (4 * 4 + 2))
    assert chunks_of(**SMALL, **job).tally(0, Group.DP).muon_flops == flops
    short, long = (trained(**job, muon_steps=n).compute_s["optimizer"] for n in (5, 10))
    assert 0.4 < 5 * flops / 4 / (long - short) / 989e12 < 1


def test_offloaded_activations_cost_their_copies_only_where_compute_cannot_hide_them():
    job = {"micro_batch": 8}
    kept, moved = trained(**job), trained(**job, offload_layers=LAYERS)
    size = LAYERS * 8 * SEQ * stored_per_token()
    assert (
        kept.memory_parts[0].activations_gb - moved.memory_parts[0].activations_gb
    ) * GIB == size
    assert 2 * size / 48e9 < moved.step_time_s < 2 * size / 48e9 + kept.step_time_s
    wide = {"hidden": 16384, "heads": 128, "gpu_type": "GH200", "zero": 3, "dp": 4, "layers": 4}
    assert trained(**wide, offload_layers=2).step_time_s == pytest.approx(
        trained(**wide).step_time_s, rel=0.01
    )


def test_offloading_a_module_moves_its_input():
    assert (
        stored_per_token(**MOE) - stored_per_token(**MOE, offload_modules="expert_fc1") == 2 * K * H
    )


def test_an_offloaded_optimizer_takes_its_copies_and_the_hosts_update():
    in_turn, together = (trained(offload_optimizer=1, offload_overlap=on) for on in (False, True))
    saved_s = in_turn.compute_s["optimizer"] - together.compute_s["optimizer"]
    assert saved_s == pytest.approx((4 + 2) * WEIGHTS / 48e9)


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "tp_overlap": True, "sequence_parallel": True, "recompute": "full"},
        {"dp": 16, "zero": 3, "offload_layers": 2},
        ACROSS | {"pp": 2, "vpp": 2, "ep_overlap": True, "delay_wgrad": True, "dp_overlap": True},
    ],
)
@pytest.mark.parametrize("slow_gpu", [{}, {"slow_gpu": "1=0.5"}])
def test_the_parts_of_compute_add_up(options, slow_gpu):
    result = simflow.train(None, simflow.Settings(**slow_gpu), **SMALL | options)
    assert sum(result.compute_s.values()) == pytest.approx(result.breakdown_s["compute"])
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)
    assert min(result.compute_s["attention"], result.compute_s["gemms"]) > 0


def test_compute_slows_when_memory_is_nearly_full():
    job = {"model": "llama2-7b", "layers": 32, "hidden": 4096, "heads": 32, "seq": 4096, "dp": 8}
    job |= {"zero": 1, "stack": "eager", "micro_batch": 1, "seq": 5632}
    roomy, tight = (trained(**job, gpu_type=each) for each in ("H200", "H100"))
    assert 0.9 * 80 < tight.needed_memory_gb < 80
    assert 1.005 < tight.compute_s["attention"] / roomy.compute_s["attention"] < 1.2

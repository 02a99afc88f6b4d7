"""Each message's collective, group, size and count, against Megatron's and DeepSpeed's."""

from math import ceil, comb

import pytest

import simflow
from simflow.names import Group
from simflow.workload.groups import ParallelLayout
from tests.jobs import HIDDEN, LAYERS, SEQ, VOCAB, sent, total_bytes, trained

X = 2 * SEQ * HIDDEN
LAYER_WEIGHTS = 12 * HIDDEN**2 + 4 * HIDDEN
WEIGHTS = LAYERS * LAYER_WEIGHTS + (VOCAB + SEQ + 2) * HIDDEN
AR, AG, RS, A2A, P2P = "allreduce", "allgather", "reducescatter", "alltoall", "sendrecv"
MOE = {"experts": 8, "topk": 2, "tp": 2, "ep": 4, "expert_tp": 2, "sequence_parallel": True}
MOE_GROUPS = (Group.EP, Group.EXPERT_TP, Group.TP_EP)
COUNTS = {(AG, "tp-ep", 8 * 8 * 8): LAYERS}


@pytest.mark.parametrize(("recompute", "each"), [("none", 4), ("selective", 4), ("full", 6)])
def test_tensor_parallel(recompute, each):
    """The embedding and the head add one allreduce each."""
    counts = sent(trained(tp=4, micro_batches=3, recompute=recompute), Group.TP)
    assert counts == {(AR, "tp", X): 3 * (each * LAYERS + 2), (AR, "tp", 4 * SEQ): 3 * 3}


@pytest.mark.parametrize("tp_overlap", [False, True])
def test_sequence_parallel(tp_overlap):
    result = trained(tp=4, sequence_parallel=True, tp_overlap=tp_overlap, fused_loss=True)
    assert sent(result, Group.TP) == {
        (AG, "tp", X): 6 * LAYERS + 1 + 2,
        (RS, "tp", X): 4 * LAYERS + 1 + 1,
        (AR, "tp", 4 * SEQ): 2,
        (AR, "tp", 4 * (2 * LAYERS + 1) * 2 * HIDDEN): 1,
    }


def test_pieces_send_the_same_bytes():
    whole = {"tp": 4, "sequence_parallel": True}
    cut = trained(**whole, tp_overlap=True, tp_pieces=4)
    assert total_bytes(cut, Group.TP) == total_bytes(trained(**whole), Group.TP)
    whole, cut = trained(**MOE), trained(**MOE, ep_pieces=4)
    assert total_bytes(cut, Group.EP) == total_bytes(whole, Group.EP)


# With TP 2 and CP 4, and half as many KV heads as heads.
Q = X // 4 // 2
KV = Q // 2


@pytest.mark.parametrize(
    ("options", "per_layer"),
    [
        ({"cp_algo": "ring"}, {(P2P, "cp", 2 * KV): 3 + 3 + 4}),
        ({"cp_algo": "ulysses"}, {(A2A, "cp-heads", Q): 4, (A2A, "cp-heads", KV): 4}),
        (
            {"cp_algo": "ulysses", "kv_heads": 2},  # A rank's one KV head is copied four times.
            {(A2A, "cp-heads", Q): 4, (A2A, "cp-heads", Q // 2): 4},
        ),
        (
            {"cp_algo": "hybrid", "ulysses": 2},
            {(A2A, "cp-heads", Q): 4, (A2A, "cp-heads", KV): 4, (P2P, "cp", 2 * KV): 1 + 1 + 2},
        ),
        ({"cp_algo": "allgather"}, {(AG, "cp", 4 * 2 * KV): 2, (RS, "cp", 4 * 2 * KV): 1}),
    ],
)
def test_context_parallel(options, per_layer):
    result = trained(**{"tp": 2, "cp": 4, "kv_heads": 8} | options)
    expected = {key: LAYERS * count for key, count in per_layer.items()}
    assert sent(result, Group.CP, Group.CP_HEADS) == expected
    assert {each.group_size for each in result.messages if each.group is Group.DP} == {4}


def test_a_ring_that_takes_turns_sends_no_more():
    counts = {each.name: each.count for each in trained(cp=4, cp_duplex=False).messages}
    assert counts["keys and values"] == counts["keys and values, received in turn"] == 6 * LAYERS


def through_alltoall(size):
    names = ((A2A, "ep", size), (AG, "expert-tp", 2 * size), (RS, "expert-tp", 2 * size))
    return dict(zip(names, (4 * LAYERS, 2 * LAYERS, 2 * LAYERS), strict=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, through_alltoall(X) | COUNTS),  # Half of the tokens, to two experts each.
        ({"dispatcher": "alltoall-seq"}, through_alltoall(X) | COUNTS),
        ({"imbalance": 1.5}, through_alltoall(X * 3 // 2) | COUNTS),
        ({"imbalance": 2, "capacity_factor": 1.25}, through_alltoall(X * 5 // 4) | COUNTS),
        ({"capacity_factor": 1.25}, through_alltoall(X) | COUNTS),
        ({"imbalance": 9, "capacity_factor": 6}, through_alltoall(4 * X) | COUNTS),
        (
            {"capacity_factor": 1.1, "pad_to_capacity": True},
            through_alltoall(2 * 8 * ceil(SEQ / 2 * 2 * 1.1 / 8) * HIDDEN),
        ),
        (
            {"dispatcher": "allgather"},
            {(AG, "tp-ep", 4 * X): 2 * LAYERS, (RS, "tp-ep", 4 * X): 2 * LAYERS} | COUNTS,
        ),
    ],
)
def test_dispatchers(options, expected):
    result = trained(**MOE, **options)
    assert sent(result, *MOE_GROUPS) == expected
    over_tp = sent(result, Group.TP)
    assert over_tp[AG, "tp", X] == 3 * LAYERS + 3  # The MLP has none of its own.
    assert over_tp[A2A, "tp", X // 2] == 4 * LAYERS * (options == {"dispatcher": "alltoall-seq"})


def test_deepep_sends_a_token_once_to_each_server():
    result = trained(experts=64, topk=8, ep=16, dispatcher="deepep")
    servers = 2 * (1 - comb(32, 8) / comb(64, 8))
    assert sent(result, Group.EP) == {(A2A, "ep", round(X * servers)): 4 * LAYERS}


def test_experts_gradients_are_summed_over_their_own_copies():
    result = trained(**MOE, gpus=16)
    assert sent(result, Group.DP_EP) == {(AR, "dp-ep", 4 * LAYERS * 2 * 8 * HIDDEN**2 // 2): 1}
    sizes = {each.group: each.group_size for each in result.messages}
    assert (sizes[Group.DP], sizes[Group.DP_EP]) == (8, 2)


@pytest.mark.parametrize(
    ("options", "size", "per_stage"),
    [
        ({}, X, [4, 8, 8, 4]),
        ({"sequence_parallel": True}, X // 2, [4, 8, 8, 4]),
        ({"vpp": 2}, X, [12, 16, 16, 12]),
        ({"sp_splits": 4}, X // 4, [16, 32, 32, 16]),
        ({"schedule": "zb-1p"}, X, [4, 8, 8, 4]),
    ],
)
def test_pipeline_sends(options, size, per_stage):
    result = trained(tp=2, pp=4, **options)
    assert [sent(result, Group.PP, stage=stage) for stage in range(4)] == [
        {(P2P, "pp", size): count} for count in per_stage
    ]
    assert sent(result, Group.EMBEDDING) == {(AR, "embedding", 4 * VOCAB * HIDDEN // 2): 1}


@pytest.mark.parametrize(
    ("options", "per_weight"),
    [
        ({}, {AR: 4}),
        ({"precision": "fp16"}, {AR: 2}),
        ({"dp_overlap": True}, {AR: 4}),
        ({"zero": 1}, {RS: 4, AG: 2}),
        ({"zero": 1, "dp_overlap": True}, {RS: 4, AG: 2}),
        ({"zero": 1, "sharding": "deepspeed", "bucket": 10**7}, {AR: 2, AG: 2}),
        ({"zero": 2, "sharding": "deepspeed"}, {AR: 3 * 2, AG: 2}),
        ({"zero": 3, "sharding": "deepspeed"}, {RS: 3 * 2, AG: 3 * 4}),
        ({"zero": 2}, {RS: 3 * 2, AG: 3 * 2}),
        ({"zero": 3}, {RS: 3 * 2, AG: 3 * 4}),
        ({"zero": 3, "dp_overlap": False}, {RS: 3 * 2, AG: 3 * 4}),
        ({"megatron_args": "--bf16 --fp8-format hybrid --micro-batch-size 1"}, {AR: 4}),
    ],
)
def test_data_parallel_bytes_in_three_micro_batches(options, per_weight):
    totals = total_bytes(trained(dp=4, micro_batches=3, **options), Group.DP)
    assert totals == {collective: size * WEIGHTS for collective, size in per_weight.items()}


def test_only_the_first_chunk_has_buckets():
    result = trained(dp=2, pp=2, vpp=2, dp_overlap=True, bucket=LAYER_WEIGHTS)
    # Two layers and the embedding, and then the stage's other chunk.
    assert sent(result, Group.DP, stage=0).total() == 3 + 1
    assert sent(result, Group.DP, stage=1).total() == 2


@pytest.mark.parametrize("pp_before_dp", [False, True])
def test_groups_follow_megatrons_rank_order(pp_before_dp):
    tp, ulysses, ring, dp, pp, expert_tp, ep = 2, 2, 3, 2, 3, 4, 3
    layout = ParallelLayout(72, tp, ep, pp, ulysses * ring, ulysses, expert_tp, pp_before_dp)
    places = []
    for rank in range(72):
        outer, inner = divmod(rank, 12)
        replica, stage = divmod(outer, pp) if pp_before_dp else divmod(outer, dp)[::-1]
        index = inner + 12 * replica
        dense = {"t": inner % 2, "u": inner // 2 % 2, "w": inner // 4, "d": replica, "p": stage}
        places.append((dense, {"t": index % 4, "e": index // 4 % 3, "d": index // 12, "p": stage}))
    varying = {Group.TP: "t", Group.CP_HEADS: "u", Group.CP: "w", Group.DP: "uwd"}
    of_experts = {Group.EXPERT_TP: "t", Group.EP: "e", Group.TP_EP: "te", Group.DP_EP: "d"}

    def groups(axes, is_expert=False):
        found = {}
        for rank, place in enumerate(places):
            fixed = tuple(value for axis, value in place[is_expert].items() if axis not in axes)
            found.setdefault(fixed, []).append(rank)
        return sorted(found.values())

    for group, axes in (varying | of_experts).items():
        assert sorted(layout.members(group).tolist()) == groups(axes, group in of_experts)
    lines = groups("p")
    assert sorted(layout.members(Group.EMBEDDING).tolist()) == [line[::2] for line in lines]
    forward = sorted([line[stage], line[(stage + 1) % pp]] for line in lines for stage in range(pp))
    assert sorted(layout.members(Group.PP)[:72].tolist()) == forward
    assert sorted(layout.members(Group.PP)[72:, ::-1].tolist()) == forward


def test_sends_inside_a_server_and_between_servers_are_each_timed_as_if_alone():
    """Stages of four GPUs: the second one's sends leave the server, and the first one's do not."""
    job = {"layers": 4, "hidden": 2048, "heads": 16, "seq": 2048, "tp": 4, "global_batch": 1}

    def send_us(gpus, gpus_per_server):
        fabric = simflow.build_fabric(gpus, gpus_per_server=gpus_per_server, nics_per_server=4)
        spans = simflow.train(fabric, **job, pp=gpus // 4).activity.spans()
        return [each.time_us for each in spans if each.lane == "send forward"]

    (near_us,), mixed_us = send_us(8, 8), send_us(16, 8)
    assert (mixed_us[0], mixed_us[2]) == pytest.approx((near_us, near_us))
    assert mixed_us[1] > 3 * near_us

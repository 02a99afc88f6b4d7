"""Layers that differ: their weights, FLOPs and stored bytes, against sums by hand."""

import numpy as np
import pytest

from simflow.errors import InputError
from simflow.names import Group
from simflow.training.launch.catalogue import catalogue
from simflow.training.model.counts import keys_seen, model_flops, parameters
from simflow.training.model.experts import places_reached
from simflow.training.model.layers import COPY_GROUPS
from tests.jobs import HIDDEN, LAYERS, SEQ, SMALL, VOCAB, chunks_of, sent, trained

STATE = ("state_heads", "state_head_dim", "state_groups", "state_size")


def small(**options):
    return chunks_of(**SMALL | options)


@pytest.mark.parametrize("name", catalogue())
def test_a_models_operators_hold_the_weights_that_its_formula_counts(name):
    chunks = chunks_of(model=name, seq=2048, vocab_multiple=1, mtp_layers=1)
    held = sum(chunks.tally(0, group).weights for group in COPY_GROUPS)
    assert held == pytest.approx(parameters(chunks.job), rel=3e-4)


@pytest.mark.parametrize(
    ("mixer", "hidden", "state", "expected"),
    [
        ("linear", 2048, (32, 128, 16, 128), 33_718_464),
        ("mamba", 8192, (256, 64, 8, 256), 438_424_320),
    ],
)
def test_a_recurrent_mixer_has_the_weights_that_transformers_builds(mixer, hidden, state, expected):
    """Of Qwen3-Next and Nemotron-H-56B."""
    sizes = dict(zip(STATE, state, strict=True))
    chunks = small(hidden=hidden, mixers=mixer, mlps="none", norm="rms", **sizes)
    weights = chunks.layer(chunks.job.shapes[0]).tally[Group.DP].weights
    assert weights - hidden == pytest.approx(expected, rel=1e-4)


def test_lists_repeat_over_the_layers_after_the_dense_ones():
    job = small(experts=4, dense_layers=2, mlps="moe,dense", mixers="window*3,full", window=64).job
    assert [each.mlp[0] for each in job.shapes] == list("ddmdmdmd")
    assert [each.mixer[0] for each in job.shapes] == list("wwwfwwwf")


@pytest.mark.parametrize(("start", "end"), [(0, 2048), (512, 1024), (1024, 2048)])
@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, lambda place: place),
        ({"window": 768}, lambda place: np.minimum(place, 768)),
        ({"window": 4096}, lambda place: place),
        ({"window": 256, "mixers": "chunked"}, lambda place: place % 256),
        ({"index_topk": 600}, lambda place: np.minimum(place, 600)),
        (
            {"window": 64, "index_topk": 200, "layer_compression": 4},
            lambda place: np.minimum(place, 64) + np.minimum(place / 4, 200),
        ),
    ],
)
def test_the_keys_that_a_query_sees_are_the_mean_of_its_mask(options, seen, start, end):
    job = small(**options).job
    expected = seen(np.arange(start, end) + 0.5).mean()
    assert keys_seen(job.model, job.shapes[0], start, end) == pytest.approx(expected)


def test_a_window_saves_attention_alone():
    full, windowed = (trained(seq=32768, window=window) for window in (0, 1024))
    assert windowed.compute_s["attention"] < 0.15 * full.compute_s["attention"]
    assert windowed.compute_s["gemms"] == pytest.approx(full.compute_s["gemms"])
    assert windowed.peak_memory_gb == full.peak_memory_gb


def test_a_recurrent_models_time_grows_only_with_its_tokens():
    job = {"mixers": "mamba", **dict(zip(STATE, (32, 64, 8, 128), strict=True))}
    short, long = (trained(seq=seq, **job) for seq in (1 << 15, 1 << 17))
    assert long.compute_s["attention"] / short.compute_s["attention"] == pytest.approx(4, rel=0.05)
    assert any("No published run checks the time of Mamba" in each for each in long.warnings)


def test_mtp_adds_a_layer_a_projection_and_a_pass_through_the_head():
    plain, deeper = (small(mtp_layers=depth).job for depth in (0, 1))
    weights = 12 * HIDDEN**2 + 2 * HIDDEN**2
    added = 3 * SEQ * (2 * weights + 2 * SEQ * HIDDEN + 2 * HIDDEN * VOCAB)
    assert model_flops(deeper) - model_flops(plain) == pytest.approx(added)
    assert parameters(deeper) - parameters(plain) == weights + (2 + 3) * 2 * HIDDEN


def test_mtp_on_a_later_stage_needs_a_copy_of_the_embedding():
    job = {"pp": 2, "untied_embeddings": True}
    assert not sent(trained(**job), Group.EMBEDDING)
    copied = sent(trained(**job, mtp_layers=1), Group.EMBEDDING)
    assert copied == {("allreduce", "embedding", 4 * VOCAB * HIDDEN): 1}


def test_mtp_and_the_loss_may_each_have_a_chunk():
    chunks = small(pp=2, chunk_layers="4,4,0,0", mtp_layers=1, mtp_before_head=True)
    assert [[str(slot.kind) for slot in each] for each in chunks.contents[2:]] == [
        ["MTP input", "dense layer"],
        ["MTP head", "head"],
    ]


@pytest.mark.parametrize(("groups", "expected"), [((1, 1), 5.29), ((8, 4), 3.63)])
def test_the_servers_that_a_token_of_deepseek_v3_reaches(groups, expected):
    assert places_reached(256, 8, *groups, 8) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("places", [2, 4, 8, 32])
def test_places_reached_is_that_of_random_tokens(places):
    draw = np.random.default_rng(places)

    def reached():
        groups = draw.choice(8, 3, replace=False)
        experts = draw.choice((groups[:, None] * 8 + np.arange(8)).ravel(), 6, replace=False)
        return len({*experts * places // 64})

    mean = np.mean([reached() for _ in range(2000)])
    assert places_reached(64, 6, 8, 3, places) == pytest.approx(mean, rel=0.02)


def test_ranks_that_share_a_kv_head_gather_it():
    width = HIDDEN + 2 * 2 * 64
    messages = sent(trained(tp=4, kv_heads=2), Group.TP)
    assert messages["allgather", "tp", 2 * SEQ * width] == LAYERS
    assert messages["reducescatter", "tp", 2 * SEQ * width] == LAYERS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixers": "mamba"}, "--state-heads --state-head-dim --state-groups --state-size"),
        ({"mixers": "window"}, "Give --window"),
        ({"mlps": "dense,moe"}, "Give --experts"),
        ({"mixers": "none", "mlps": "none"}, "no mixer and no MLP"),
        ({"mixers": "windw"}, "Did you mean window"),
        ({"mixers": "full*9999"}, "over 4,096"),
        ({"experts": 8, "topk": 4, "expert_groups": 4, "group_topk": 1}, "Use 2 to 4"),
        ({"layer_heads": "16,6", "tp": 4}, "does not divide"),
    ],
)
def test_a_layer_that_cannot_be_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        trained(**options)

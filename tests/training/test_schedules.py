"""Schedules through the real orders, programs and engine, with passes of chosen lengths."""

from itertools import product

import numpy as np
import pytest

from simflow.engine.simulate import retimed
from simflow.errors import InputError
from simflow.graph.tasks import NONE
from simflow.training.job import job_of
from simflow.training.pipeline.schedules import (
    BACKWARD_KINDS,
    FORWARD_KINDS,
    PassCosts,
    PassKind,
    fixed_order,
    zero_bubble_order,
)
from simflow.training.step import Programs
from simflow.workload.pipeline import Lane
from simflow.workload.placement import PlacedLayout
from tests.jobs import chunks_of

MODEL = {"layers": 48, "hidden": 64, "heads": 1, "seq": 48}
UNIT_TIMES = {PassKind.FORWARD: 1, PassKind.BACKWARD: 2}
SPLIT_KINDS = (PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT)


def pipeline(p, m, v=1, k=1, **options):
    chunks = chunks_of(**MODEL, pp=p, micro_batches=m, vpp=v, sp_splits=k, **options)
    return chunks, fixed_order(chunks.job, m)


def starts_and_ends(chunks, order, time_of, send_time=0.0):
    """Of each pass. `time_of` a kind is that of a whole stage and micro-batch."""
    layout, parts = chunks.job.layout, chunks.job.pipeline
    ranks = PlacedLayout(layout, np.arange(layout.gpus))
    programs = Programs(chunks, ranks, lambda sent: 0.0, order)
    folded = {key: time_of[key.kind] / parts.vpp / parts.sp_splits for key in programs.probed}
    graph, pass_of, _ = programs.step(order, folded)
    times = graph.tasks.duration_us * (graph.tasks.label == NONE)
    times += send_time * (graph.lane >= Lane.SEND_FORWARD)
    start, time = graph.pass_times_us(retimed(graph, times))
    return start[pass_of], (start + time)[pass_of]


def peak_units(order):
    change = np.select([order.kind == PassKind.FORWARD, order.kind != SPLIT_KINDS[1]], [1, -1])
    return [np.cumsum(change[order.stage == stage]).max() for stage in np.unique(order.stage)]


@pytest.mark.parametrize(
    ("shape", "schedule", "expected"),
    [
        ((4, 8, 1, 1), "gpipe", 33),
        ((4, 8, 1, 1), "1f1b", 33),
        ((4, 2, 1, 1), "1f1b", 15),
        ((4, 8, 2, 1), "interleaved", 28.5),
        ((4, 8, 1, 4), "seq1f1b", 26.25),
        ((4, 8, 2, 4), "seq1f1b", 25.125),
        ((8, 16, 4, 4), "seq1f1b", 49.3125),
    ],
)
def test_a_step_takes_its_ideal_time(shape, schedule, expected):
    """(m + (p - 1) / (K v)) (F + B), for (p, m, v, K)."""
    assert starts_and_ends(*pipeline(*shape, schedule=schedule), UNIT_TIMES)[1].max() == expected


@pytest.mark.parametrize(
    ("shape", "schedule", "expected"),
    [
        ((4, 8, 1, 1), "gpipe", [8, 8, 8, 8]),
        ((4, 8, 1, 1), "1f1b", [4, 3, 2, 1]),
        ((4, 2, 1, 1), "1f1b", [2, 2, 2, 1]),
        ((4, 8, 2, 1), "interleaved", [11, 9, 7, 5]),
        ((4, 8, 1, 4), "seq1f1b", [7, 6, 5, 4]),
        ((4, 8, 2, 4), "seq1f1b", [14, 12, 10, 8]),
    ],
)
def test_a_stage_stores_one_unit_more_than_its_warm_up(shape, schedule, expected):
    assert peak_units(pipeline(*shape, schedule=schedule)[1]) == expected


@pytest.mark.parametrize(
    ("stored", "times", "bubble"),
    [(1, (1, 1, 1), 1), (1, (2, 3, 1), 4), (1, (2, 2, 1), 3), (2, (1, 1, 1), 0)],
)
@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 12), (8, 24)])
def test_zero_bubble(p, m, stored, times, bubble):
    """zb-1p idles for (p - 1) (F + Bi - Bw), and zb-2p not at all when the three are equal."""
    chunks, _ = pipeline(p, m, schedule=f"zb-{stored}p")
    order = zero_bubble_order(PassCosts([times] * p, 0.0, 1.0), m, stored * p)
    start, end = starts_and_ends(chunks, order, dict(zip(SPLIT_KINDS, times, strict=True)))
    spans = end.reshape(p, -1).max(axis=1) - start.reshape(p, -1).min(axis=1)
    assert spans.max() == m * sum(times) + (p - 1) * bubble
    assert max(peak_units(order)) <= stored * p


@pytest.mark.parametrize("v", [1, 2])
def test_nanopipe_takes_the_weight_gradients_out_of_the_bubble(v):
    times = UNIT_TIMES | dict.fromkeys(SPLIT_KINDS, 1)
    assert starts_and_ends(*pipeline(4, 8, v, nanopipe=True), times)[1].max() == 24 + 3 * 2 / v


PAIR_TIMES = UNIT_TIMES | dict.fromkeys(SPLIT_KINDS, 1)
PAIR_TIMES |= {PassKind.PAIR: 3, PassKind.PAIRED_BACKWARD: 0, PassKind.PAIR_TAIL: 0}


@pytest.mark.parametrize(("p", "m", "expected"), [(2, 4, 26), (4, 8, 54), (8, 20, 134)])
def test_dualpipe_v_idles_for_what_its_authors_say(p, m, expected):
    """A chunk's F, I and W take 1: 6m of work, and a bubble of (p - 1) (F&B + B - 3W)."""
    chunks, order = pipeline(p, m, 2, schedule="dualpipe-v")
    times = {kind: 2 * time for kind, time in PAIR_TIMES.items()}
    assert starts_and_ends(chunks, order, times)[1].max() == expected == 6 * m + (p - 1) * 2
    assert [sorted({*order.chunk[order.stage == 0]})] == [[0, 2 * p - 1]]


def test_ep_overlap_without_a_pipeline_pairs_all_but_the_first_and_last_pass():
    order = pipeline(1, 4, experts=8, ep=2, ep_overlap=True)[1]
    pair = [PassKind.PAIR, PassKind.PAIRED_BACKWARD]
    assert order.kind.tolist() == [PassKind.FORWARD, *pair * 3, PassKind.BACKWARD]
    assert order.micro_batch.tolist() == [0, 1, 0, 2, 1, 3, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "dualpipe-v"},
        {"experts": 8, "ep": 2, "ep_overlap": True},
        {"experts": 8, "ep": 2, "ep_overlap": True, "delay_wgrad": True},
    ],
)
@pytest.mark.parametrize(("p", "m"), [(2, 4), (2, 5), (3, 7), (4, 10), (4, 16)])
def test_a_pair_waits_for_both_its_inputs_and_sends_when_it_ends(p, m, options):
    chunks, order = pipeline(p, m, 2, **options)
    starts, ends = starts_and_ends(chunks, order, PAIR_TIMES, send_time=0.25)
    paired = np.flatnonzero(order.kind == PassKind.PAIRED_BACKWARD)
    starts[paired] = starts[paired - 1]
    start, end = np.full((2, 2, 2 * p, m), np.nan)
    for side, kinds in enumerate((FORWARD_KINDS, BACKWARD_KINDS)):
        own = np.isin(order.kind, kinds)
        place = side, order.chunk[own], order.micro_batch[own]
        start[place], end[place] = starts[own] + 1e-9, ends[own]
        assert own.sum() == 2 * p * m
    crosses = np.diff([chunks.job.stage_of(chunk) for chunk in range(2 * p)])[:, None] != 0
    assert (start[0, 1:] >= end[0, :-1] + 0.25 * crosses).all()
    assert (start[1, :-1] >= end[1, 1:] + 0.25 * crosses).all()
    assert (start[1] >= end[0]).all()


@pytest.mark.parametrize("p2p_overlap", [False, True])
def test_every_accepted_pipeline_runs_each_pass_after_those_that_it_needs(p2p_overlap):
    accepted = 0
    for p, m, v, k in product((1, 2, 3, 4, 6), (1, 2, 3, 7, 12), (1, 2, 3), (1, 2, 3, 4)):
        try:
            chunks, order = pipeline(p, m, v, k, p2p_overlap=p2p_overlap)
        except InputError:
            continue
        accepted += 1
        start, end = np.full((2, 2, p * v, m, k), np.nan)
        place = order.kind, order.chunk, order.micro_batch, order.slice
        start[place], end[place] = starts_and_ends(chunks, order, UNIT_TIMES, send_time=0.25)
        start += 1e-9
        assert (start[0, 1:] >= end[0, :-1]).all()
        assert (start[1, :-1] >= end[1, 1:]).all()
        assert (start[1] >= end[0]).all()
        # A slice attends to the earlier ones, and so sends gradients to them.
        assert (start[0, ..., 1:] >= end[0, ..., :-1]).all()
        assert (start[1, ..., :-1] >= end[1, ..., 1:]).all()
    assert accepted > 100


@pytest.mark.parametrize(
    ("model", "seq", "tp", "expected"),
    [
        ((64, 6144, 64), 65536, 8, [23464, 16616, 13624, 11832]),
        ((32, 2560, 32), 32768, 1, [12016, 8253, 6704, 5795]),
    ],
)
def test_uniform_comp_cuts_where_the_fork_does(model, seq, tp, expected):
    options = dict(zip(("layers", "hidden", "heads"), model, strict=True))
    options |= {"vocab": 32768, "seq": seq, "tp": tp, "sequence_parallel": True, "sp_splits": 4}
    assert job_of(options | {"split_strategy": "uniform_comp"}, None)[0].slices == expected
    assert job_of(options, None)[0].slices == [seq // 4] * 4

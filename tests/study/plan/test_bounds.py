"""A bound above a simulated time could hide the best layout from a plan."""

import random

import pytest

import simflow
from simflow.engine.cluster import Cluster
from simflow.study.plan.layouts import Space
from simflow.study.plan.search import Candidates, LayoutSearch
from simflow.training.job import checked_options
from simflow.training.model.roofline import built_in_constants
from simflow.training.pipeline.memory import held_bytes
from simflow.training.step import simulate_step
from simflow.workload.placement import place

_CLUSTERS = [
    (16, {}, {}),
    (24, {}, {}),
    (32, {"gpu_type": "A100", "nics_per_server": 2}, {"placement": "random"}),
    (16, {"gpu_type": "910B"}, {}),
    (16, {}, {"slow_nic": "9=0.05", "slow_gpu": "12=0.5", "degrade_link": "8-17=0.05"}),
    (16, {}, {"profile": "simai"}),
]
_EXTRAS = [
    {"stack": "eager"},
    {"stack": "tuned"},
    {"attention": "unfused"},
    {"tp_overlap": True},
    {"tp_overlap": True, "tp_pieces": 2},
    {"dp_overlap": True},
    {"dp_overlap": False},
    {"sharding": "deepspeed"},
    {"nanopipe": True},
    {"recompute_early": True},
    {"recompute_layers": 1},
    {"recompute_activation": 1},
    {"sequence_parallel": False},
    {"untied_embeddings": True},
    {"mask_broadcast": True},
    {"pp_before_dp": True},
    {"cp_algo": "ulysses"},
    {"cp_algo": "allgather"},
    {"split_strategy": "uniform_comp"},
    {"dispatcher": "allgather"},
    {"ep_pieces": 2},
    {"noop_layers": "0"},
]
_SCHEDULES = ("gpipe", "1f1b", "interleaved", "seq1f1b", "zb-1p", "zb-2p")


def closeness(schedule, zero, experts, seed):
    """Checks the bounds of a random valid layout, and gives the best over its step's time."""
    draw, constants = random.Random(f"{schedule} {zero} {experts} {seed}"), built_in_constants()
    while True:
        gpus, hardware, settings = draw.choice(_CLUSTERS)
        fixed = {"schedule": schedule, "zero": zero, "experts": experts, "heads": 12}
        fixed |= {"layers": draw.choice([6, 8]), "hidden": draw.choice([384, 3072])}
        fixed |= {"seq": draw.choice([768, 6144]), "global_batch": gpus * draw.choice([1, 2])}
        fixed |= {"ffn": draw.choice([768, 12288]), "vocab": draw.choice([1000, 100_000])}
        for extra in draw.sample(_EXTRAS, 3):
            fixed |= extra
        cluster = Cluster(simflow.build_fabric(gpus, **hardware), simflow.Settings(**settings))
        space = Space(checked_options(fixed), gpus, cluster.fabric)
        candidates, family = Candidates(cluster, space, constants), draw.choice([*space.families()])
        members = [*space.members(family)]
        if members and (chunks := candidates.chunks_of(member := draw.choice(members))):
            break
    search = LayoutSearch(cluster, space, constants, place(cluster, gpus))
    quick, staging = search.family_of(family), search.staging_of(member)
    passes = quick.pipeline_bound(staging, member["micro_batches"])
    bounds_us = [quick.spread_evenly_us(), max(passes), *search.closer_bounds_us(chunks, passes)]
    step, drawn = simulate_step(chunks.job, cluster, constants), (fixed, member, settings)
    assert max(bounds_us) <= step.time_us * (1 + 1e-9), drawn
    assert quick.least_bytes(staging, member) <= held_bytes(step.chunks, step.order).total.max(), (
        drawn
    )
    return max(bounds_us) / step.time_us


@pytest.mark.parametrize("schedule", _SCHEDULES)
@pytest.mark.parametrize("experts", [0, 4])
def test_no_bound_exceeds_the_simulated_time_or_memory(schedule, experts):
    draws = [(zero, seed) for zero in range(4) for seed in range(2)]
    assert max(closeness(schedule, zero, experts, seed) for zero, seed in draws) > 0.8

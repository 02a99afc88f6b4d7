"""A bound above a simulated time could hide the best layout from a plan."""

import random
from contextlib import suppress

import pytest

import simflow
from simflow.engine.cluster import Cluster
from simflow.study.plan.candidates import Candidates
from simflow.study.plan.layouts import Space
from simflow.study.plan.search import SLACK, LayoutSearch, runs_pairs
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
    (16, {}, {"slow_gpu": "3=0.5"}),
    (24, {}, {"slow_gpu": ["9=0.2", "20=0.6"], "placement": "random"}),
    (16, {}, {"profile": "simai"}),
    (16, {"gpu_type": "GB200"}, {}),
]
_EXTRAS = [
    {"stack": "eager"},
    {"stack": "fused"},
    {"attention": "unfused"},
    {"tp_overlap": False},
    {"tp_overlap": True, "tp_pieces": 2},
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
    {"recompute": "op"},
    {"recompute_interval": 2},
    {"recompute_in_bubble": True},
    {"recompute_modules": "core_attn,layernorm,shared_experts", "shared_ffn": 768},
    {"shared_overlap": True, "shared_ffn": 768},
    {"delay_wgrad": False},
    {"dispatcher": "hybridep", "paged_stash": True, "cuda_graphs": "full_iteration"},
    {"dispatcher": "deepep", "dispatch_sms": 2},
    {"cuda_graphs": "attn,moe_router"},
    {"defer_sync": True},
    {"defer_sync": False},
    {"dp_replicate": 2},
    {"dp_shard": 2, "spread_optimizer": True},
    {"offload_layers": 3},
    {"offload_modules": "core_attn,expert_fc1"},
    {"offload_optimizer": 1.0, "offload_weights": True},
    {"persistent_size": 1 << 20},
    {"mtp_layers": 1},
    {"mtp_layers": 2, "mtp_before_head": True},
    {"dense_layers": 2, "kv_rank": 128},
    {"mixers": "window,full", "window": 128, "layer_ffn": "768,3072,768"},
    {"mixers": "linear*2,full", "state_heads": 24, "state_groups": 12}
    | {"state_head_dim": 32, "state_size": 32},
    {"kv_heads": 2},
    {"precision": "fp8", "quantized_weights": True, "bf16_last_layers": 1},
    {"lora_rank": 8},
    {"optimizer": "muon"},
]
_SCHEDULES = ("gpipe", "1f1b", "interleaved", "seq1f1b", "zb-1p", "zb-2p", "dualpipe-v")


def random_layout(given, seed):
    """With the chunks of its rung of recompute and of the one before, and its step."""
    draw, constants = random.Random(f"{given} {seed}"), built_in_constants()
    while True:
        gpus, hardware, settings = draw.choice(_CLUSTERS)
        fixed = {"heads": 12, "layers": draw.choice([6, 7, 8]), "hidden": draw.choice([384, 3072])}
        fixed |= {"seq": draw.choice([768, 6144]), "global_batch": gpus * draw.choice([1, 2, 3])}
        fixed |= {"ffn": draw.choice([768, 12288]), "vocab": draw.choice([1000, 100_000])}
        for extra in draw.sample(_EXTRAS, 3):
            fixed |= extra
        cluster = Cluster(simflow.build_fabric(gpus, **hardware), simflow.Settings(**settings))
        with suppress(simflow.InputError, IndexError):
            space = Space(checked_options(fixed | given), gpus, cluster.fabric)
            family = draw.choice([*space.families()])
            pipeline, shardings = draw.choice([*space.pipelines(family)])
            rungs = space.rungs(pipeline)
            rungs = rungs[: draw.randrange(len(rungs)) + 1][-2:]
            member = family | pipeline | draw.choice(shardings)
            candidates = Candidates(cluster, space, constants)
            if all(chunks := [candidates.chunks_of(member | rung) for rung in rungs]):
                search = LayoutSearch(cluster, space, constants, place(cluster, gpus))
                step = simulate_step(chunks[-1].job, cluster, constants)
                return search, family, member, zip(rungs, chunks, strict=True), step, settings


def closeness(given, seed):
    """Checks the bounds of a random valid layout, and gives the best over its step's time."""
    search, family, member, ladder, step, settings = random_layout(given, seed)
    pairs = runs_pairs(member)
    # The search relies on the bounds of a lighter recompute too.
    for rung, chunks in ladder:
        quick, staging = search.family_of(family | rung), search.staging_of(member | rung)
        passes = quick.pipeline_bound(staging, member["micro_batches"], pairs)
        bounds_us = [quick.computing_us(), quick.spread_evenly_us(pairs), max(passes)]
        bounds_us += [search.sharded_bound_us(member | rung, passes)]
        if chunks.job == step.job or not search.space.offloads:
            bounds_us += search.closer_bounds_us(chunks, passes)
        drawn = search.space.fixed, member | rung, search.space.gpus, settings
        assert max(bounds_us) * SLACK <= step.time_us, (bounds_us, step.time_us, drawn)
    held = held_bytes(step.chunks, step.order).total.max()
    assert quick.least_bytes(staging, member) <= held * (1 + 1e-9), drawn
    return max(bounds_us) / step.time_us


@pytest.mark.parametrize(
    "given",
    [
        *({"schedule": each, "experts": experts} for each in _SCHEDULES for experts in (0, 4)),
        *({"schedule": each, "experts": 4, "ep_overlap": True} for each in _SCHEDULES[1:3]),
    ],
    ids=lambda given: "-".join(map(str, given.values())),
)
def test_no_bound_exceeds_the_simulated_time_or_memory(given):
    draws = [(zero, seed) for zero in range(4) for seed in range(2)]
    assert max(closeness(given | {"zero": zero}, seed) for zero, seed in draws) > 0.8

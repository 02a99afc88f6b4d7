"""Seeded random clusters, layouts and settings: every one gets a sound answer."""

import math
import random

import pytest

import simflow
from simflow.hardware.gpus import catalogue
from simflow.names import Algorithm, Collective, Protocol
from tests.fabrics import random_fabric, without


def random_cluster(rng):
    if rng.random() < 0.15:
        return random_fabric(rng.randrange(1000), extra_links=4)
    size = rng.choice([1, 2, 3, 4, 6, 8])
    fabric = simflow.build_fabric(
        size * rng.randint(1, 7),
        gpu_type=rng.choice(list(catalogue())),
        gpus_per_server=size,
        nics_per_server=rng.choice([1, 2, 3, 4, 8, 16]),
        nic=rng.choice([1, 25, 100, 400, 800]),
        intra=rng.choice([None, None, "switch", "mesh", "pcie"]),
        family=rng.choice(["rail", "non-rail"]),
        switch_ports=rng.choice([32, 128]),
    )
    lost = tuple(rng.choice(fabric.cables.ends))
    return without(fabric, lambda *ends: ends == lost) if rng.random() < 0.2 else fabric


@pytest.mark.parametrize("seed", [*range(250), 2977, 4330])
def test_times_are_finite_and_respect_the_bound(seed):
    rng = random.Random(seed)
    fabric = random_cluster(rng)
    tp = rng.randint(1, fabric.gpus)
    workload = simflow.collective_workload(
        rng.choice([*Collective, "allreduce", "allreduce"]),
        tp=tp,
        dp=fabric.gpus // tp,
        group=rng.choice(["tp", "dp"]),
        sizes=[1, rng.randrange(1 << 22), 1 << 28],
    )
    settings = simflow.Settings(
        algo=rng.choice([None, None, *Algorithm]),
        proto=rng.choice([None, None, None, *Protocol]),
        routing=rng.choice(["ecmp", "adaptive"]),
        nccl={"NCCL_COLLNET_ENABLE": rng.choice("001"), "NCCL_MAX_NCHANNELS": rng.choice("0013")},
    )
    try:
        ops = simflow.run(workload, fabric, settings, record_traffic=True).ops
    except simflow.InputError as error:
        if "reach" in str(error) or "no links" in str(error):
            return  # The link that was taken out cut the fabric.
        raise
    for op in ops:
        assert math.isfinite(op.time_us)
        assert op.time_us > op.bound_us > 0 or op.group_size == 1
        assert all(tier.peak_utilization <= 1 for tier in op.tiers)

"""Timing one stream of each kind gives what timing all of them does."""

import random

import numpy as np
import pytest

import simflow
from simflow import Settings
from simflow.engine import transfer
from simflow.engine.cluster import Cluster
from simflow.graph.tasks import Communication, Members
from simflow.names import Collective

SETTINGS = [
    {},
    {"algo": "tree"},
    {"algo": "ring", "routing": "adaptive"},
    {"fail_fraction": 0.05, "slow_gpu": "3=0.5", "slow_nic": "9=0.3"},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("ranks", [4, 16])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_the_times_are_those_of_all_streams(monkeypatch, settings, ranks, is_shuffled):
    rng, gpus = random.Random(ranks), list(range(64))
    if is_shuffled:
        rng.shuffle(gpus)
    fabric = simflow.build_fabric(64, gpu_type="H100", switch_ports=16, family="non-rail")
    members = Members(np.array(gpus, np.int32).reshape(-1, ranks), parts=2)
    sent = [Communication(each, members, 1 << rng.randint(10, 32)) for each in [*Collective] * 2]
    timings = []
    for in_full in (0, 1000):
        monkeypatch.setattr(transfer, "_SIZES_TIMED_IN_FULL", in_full)
        cluster = Cluster(fabric, Settings(**settings))
        timings.append([cluster.transfer(each).timing for each in sent])
    for few, whole in zip(*timings, strict=True):
        for name in ("stream_us", "steady_us", "link_bound_us", "channel_bound_us", "first_gpu_us"):
            np.testing.assert_allclose(getattr(few, name), getattr(whole, name), rtol=1e-12)
    if not is_shuffled:
        assert any(len(few.timed_us) < len(few.stream_us) for few in timings[0])

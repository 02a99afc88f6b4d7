"""A collective that runs alone is timed without the solver, and in blocks of hops."""

import numpy as np
import pytest

import simflow
from simflow import Settings
from simflow.engine.cluster import Cluster
from simflow.engine.messages import finish_times
from simflow.graph.tasks import Communication, Members
from simflow.names import Collective
from simflow_native.maxmin import Streams

FABRIC = simflow.build_fabric(64, switch_ports=8, family="non-rail", oversubscription=2)
CASES = [
    ("allreduce", "ring"),
    ("allreduce", "tree"),
    ("allreduce", "nvls-tree"),
    ("allgather", "pat"),
    ("reduce", None),
    ("sendrecv", None),
    ("alltoall", None),
]


def transfer_of(collective, algo, seed):
    """On four groups in two parts, with a slow NIC and a slow GPU."""
    gpus = np.arange(64, dtype=np.int32).reshape(8, 8)
    gpus = np.random.default_rng(seed).permutation(gpus)
    groups = gpus.T[:4] if algo == "pat" else gpus.reshape(4, 16)
    settings = Settings(algo=algo, seed=seed, slow_nic={seed: 0.6}, slow_gpu={9: 0.5})
    members = Members(np.ascontiguousarray(groups), parts=2)
    transfer = Cluster(FABRIC, settings).transfer(
        Communication(Collective(collective), members, 1 << 28)
    )
    assert algo in (None, transfer.schedule.algorithm)
    return transfer


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("collective", "algo"), CASES)
def test_the_solver_finds_no_stream_slower_than_its_busiest_link(collective, algo, seed):
    transfer = transfer_of(collective, algo, seed)
    loaded, timing = transfer.loaded, transfer.timing
    routes, ones = loaded.pattern.routes, np.ones(len(timing.stream_us))
    first_entry = routes.first_entry[loaded.pattern.first_hop]
    loads = loaded.entry_loads(transfer.schedule.costs)
    streams = Streams(first_entry, routes.link, loads, ones, ones * np.inf)
    solved_us = finish_times(loaded.capacity, streams, ones * transfer.hop_bytes)
    assert (solved_us <= timing.steady_us * (1 + 1e-9)).all()
    assert timing.link_bound_us == pytest.approx(loaded.slowest_per_part(solved_us), rel=1e-9)


@pytest.mark.parametrize("hops", [1, 100])
@pytest.mark.parametrize(("collective", "algo"), CASES)
def test_the_size_of_a_block_changes_nothing(collective, algo, hops, monkeypatch):
    whole = transfer_of(collective, algo, 0).timing
    monkeypatch.setattr("simflow.engine.patterns._HOPS_AT_ONCE", hops)
    monkeypatch.setattr("simflow.collectives.pat._HOPS_IN_A_LANE", hops)
    for found, expected in zip(transfer_of(collective, algo, 0).timing, whole, strict=True):
        assert np.array_equal(found, expected)

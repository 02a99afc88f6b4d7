"""Against NCCL 2.30's own path search and tuner, run on descriptions of these servers."""

import numpy as np
import pytest

import simflow
from simflow.collectives.tuner import estimate_us
from simflow.engine.cluster import Cluster
from simflow.graph.tasks import Members
from simflow.names import Collective

ALLREDUCE = Collective.ALLREDUCE


def library_of(gpu_type, servers, settings=None, **options):
    fabric = simflow.build_fabric(8 * servers, gpu_type=gpu_type, **options)
    cluster = Cluster(fabric, settings or simflow.Settings())
    return cluster.library(Members(np.arange(fabric.gpus, dtype=np.int32)[None]))


@pytest.mark.parametrize(
    ("gpu_type", "servers", "first_powers", "at_8_bytes_us", "at_8_gib_busbw"),
    [
        ("A100", 1, {3: "ring ll", 22: "ring ll128", 25: "ring simple"}, 15.0, 240),
        ("H100", 1, {3: "ring ll", 21: "nvls simple"}, 15.0, 476),
        ("H800", 1, {3: "ring ll", 20: "nvls simple"}, 15.0, 178),
        ("B200", 1, {3: "ring ll", 22: "nvls simple"}, 15.0, 719),
        (
            "A100",
            16,
            {3: "tree ll", 18: "tree ll128", 28: "ring ll128", 30: "ring simple"},
            55.2,
            187,
        ),
        ("H100", 2, {3: "tree ll", 18: "tree ll128", 21: "nvls-tree simple"}, 25.2, 461),
        (
            "H100",
            4,
            {3: "tree ll", 18: "tree ll128", 23: "nvls-tree simple", 30: "ring simple"},
            35.2,
            381,
        ),
        ("B200", 16, {3: "tree ll", 18: "tree ll128", 24: "nvls-tree simple"}, 55.2, 382),
    ],
)
def test_choices_and_estimates(gpu_type, servers, first_powers, at_8_bytes_us, at_8_gib_busbw):
    library = library_of(gpu_type, servers)
    names = {power: " ".join(library.choose(ALLREDUCE, 1 << power)) for power in range(3, 34)}
    assert {p: name for p, name in names.items() if name != names.get(p - 1)} == first_powers

    def estimate(size):
        return estimate_us(
            library.paths, library.tuning, ALLREDUCE, size, library.choose(ALLREDUCE, size)
        )

    assert estimate(8) == pytest.approx(at_8_bytes_us, abs=0.05)
    busbw = (8 << 30) / estimate(8 << 30) / 1e3 * ALLREDUCE.bus_factor(8 * servers)
    assert busbw == pytest.approx(at_8_gib_busbw, abs=1)


@pytest.mark.parametrize(
    ("gpu_type", "servers", "nics", "gbps", "count", "ring_gbs", "channels", "tree_gbs"),
    [
        ("A100", 1, 8, 200, 12, 20, 24, 20),
        ("A800", 1, 8, 200, 8, 20, 16, 20),
        ("H100", 1, 8, 400, 12, 30, 24, 30),
        ("H800", 1, 8, 400, 8, 20, 16, 20),
        ("B200", 1, 8, 400, 16, 45, 32, 45),
        ("A100", 2, 8, 200, 8, 24, 16, 30),
        ("A800", 2, 8, 200, 8, 20, 16, 20),
        ("A100", 2, 2, 200, 2, 24, 4, 48),
        ("H100", 2, 8, 400, 8, 48, 16, 48),
        ("H800", 2, 8, 400, 8, 22, 16, 22),
        ("B200", 2, 8, 400, 8, 48, 16, 96),
        ("B200", 2, 8, 800, 16, 48, 32, 48),
        ("H100", 2, 2, 400, 4, 24, 8, 48),
        ("H100", 2, 4, 200, 4, 24, 8, 48),
        ("H800", 2, 4, 400, 8, 20, 16, 20),
    ],
)
def test_paths(gpu_type, servers, nics, gbps, count, ring_gbs, channels, tree_gbs):
    paths = library_of(gpu_type, servers, nics_per_server=nics, nic=gbps).paths
    found = (paths.count, paths.ring_gbs, paths.channels, paths.tree_inner_gbs)
    assert found == (count, ring_gbs, channels, tree_gbs)

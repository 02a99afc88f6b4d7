import pytest

import simflow
from simflow.collectives import pat


@pytest.mark.parametrize("collective", ["allgather", "reducescatter"])
@pytest.mark.parametrize("given", [{}, {"routing": "adaptive"}, {"slow_nic": "3=0.3"}])
def test_summed_loads_give_the_time_of_the_listed_hops(monkeypatch, collective, given):
    fabric = simflow.build_fabric(1600, switch_ports=32, oversubscription=3)
    settings = simflow.Settings(algo="pat", nccl={"NCCL_TESTS_SPLIT_MASK": "0x7"}, **given)
    listed = simflow.bench(collective, fabric, ["1M", "1G"], settings)
    monkeypatch.setattr(pat, "MOST_LISTED_HOPS", 0)
    summed = simflow.bench(collective, fabric, ["1M", "1G"], settings)
    for exact, row in zip(listed.rows, summed.rows, strict=True):
        assert row.time_us == pytest.approx(exact.time_us, rel=0.01)
        assert row.network_bytes == pytest.approx(exact.network_bytes)
    assert ["PAT has too many" in " ".join(each.warnings) for each in (listed, summed)] == [0, 1]


@pytest.mark.parametrize("ranks", [8, 64, 1024])
def test_a_large_allgather_fills_the_nic_however_many_ranks_there_are(ranks):
    """A channel's overhead is for each chunk of a shard, and not for each piece of a step."""
    fabric = simflow.build_fabric(ranks, gpus_per_server=1)
    settings = simflow.Settings(algo="pat", routing="adaptive")
    assert 45 < simflow.bench("allgather", fabric, ["6G"], settings).rows[0].busbw_gbs < 50

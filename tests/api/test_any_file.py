"""Odd graphs and sizes that SimAI's files can hold get a sound answer under both profiles."""

import itertools
import math
import random

import pytest

import simflow
from simflow.collectives import simai as simai_library
from simflow.routing import router
from simflow.simai.simulator import run_simulator
from tests.simai_files import GIB, MIB, row, write_star, write_topology, write_workload

SIMAI = simflow.Settings(profile="simai")
TOKENS = ["ALLREDUCE", "ALLGATHER", "REDUCESCATTER", "ALLTOALL", "SENDRECV", "BROADCAST"]


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def random_topology(rng):
    size, servers, nvswitches, switches = (
        rng.randint(*r) for r in ((1, 4), (1, 4), (0, 3), (1, 4))
    )
    gpus = size * servers
    first, pairs = gpus + servers * nvswitches, []
    for gpu in range(gpus):
        server = gpu // size
        pairs += [(gpu, gpus + server * nvswitches + each) for each in range(nvswitches)]
        if not nvswitches:
            pairs += [(gpu, peer) for peer in range(gpu + 1, (server + 1) * size)[: 1 + gpu % 2]]
        nics = min(rng.randint(gpu % size == 0, 2), switches)
        pairs += [(gpu, first + each) for each in rng.sample(range(switches), nics)]
    for switch in range(1, switches):
        peers = rng.sample(range(switch), rng.randint(1, switch))
        pairs += [(first + peer, first + switch) for peer in peers]
    rates, delays = [0.001, 25, 400, 400, 2880, 50_000, 10**9], [0, 0.0005, 0.0005, 5]
    links = [f"{a} {b} {rng.choice(rates)}Gbps {rng.choice(delays)}ms 0" for a, b in pairs]
    gpu_type = rng.choice(["H100", "A100", "X1"])
    return write_topology(gpus, size, servers * nvswitches, switches, links, gpu_type)


def random_workload(rng, gpus):
    def divisor(number):
        return rng.choice([each for each in range(1, number + 1) if number % each == 0])

    def size():
        return rng.choice([0, 1, int(2 ** rng.uniform(0, 50)), int(2 ** rng.uniform(10, 34))])

    def sent():
        return f"{rng.choice(TOKENS)}{rng.choice(['', '_EP', '_DP_EP'])} {size()}"

    tp = divisor(gpus)
    pp = divisor(gpus // tp)
    rows = [row("a", sent(), sent(), sent(), (1000, 0, 10**6), 100)] * 2
    layout = {"tp": tp, "pp": pp, "ep": divisor(gpus // tp // pp)}
    return write_workload(*rows, gpus=gpus, ga=2, pp_comm=size(), **layout)


def is_cut_noted(result):
    return any("whole nanoseconds" in warning for warning in result.warnings)


@pytest.mark.parametrize("seed", range(120))
def test_no_time_is_impossible(seed):
    rng = random.Random(seed)
    fabric = simflow.read_topology(random_topology(rng))
    gpus = rng.choice([fabric.gpus, rng.randint(1, fabric.gpus)])
    workload = simflow.read_workload(random_workload(rng, gpus))
    variables = {name: rng.choice("01") for name in ("AS_SEND_LAT", "AS_PXN_ENABLE")}
    as_simai, table, _ = run_simulator(workload, fabric, variables | {"AS_NVLS_ENABLE": "1"})
    assert table.total_us <= as_simai.total_us * (1 + 1e-9)
    assert not any(bad in line for line in table.simulator_lines() for bad in ("inf", ",nan"))
    for result in (as_simai, simflow.run(workload, fabric)):
        parts_us = result.compute_us + result.bubble_us + sum(result.exposed_us.values())
        assert math.isfinite(result.total_us)
        assert parts_us == pytest.approx(result.total_us)
        for op in [] if is_cut_noted(result) else result.ops:
            assert op.time_us >= op.bound_us * (1 - 1e-9)
            assert all(tier.peak_utilization <= 1 + 1e-9 for tier in op.tiers)


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "alltoall"])
@pytest.mark.parametrize(("tp", "variable"), [(8, "NVLS"), (4, "PXN"), (16, "PXN"), (16, "NVLS")])
def test_simais_time_does_not_fall_as_size_grows(collective, tp, variable):
    around_a_packet = [tp * 8 * (9000 + more) for more in (-60, -1, 0, 1, 60)]
    sizes = sorted([*around_a_packet, *(7**power for power in range(15))])
    workload = simflow.collective_workload(collective, tp=tp, sizes=sizes)
    settings = simflow.Settings(profile="simai", simai={f"AS_{variable}_ENABLE": "1"})
    ops = simflow.run(workload, simflow.read_topology(write_star(16)), settings).ops
    assert all(b.time_us >= a.time_us * (1 - 1e-9) for a, b in itertools.pairwise(ops))


@pytest.mark.parametrize(
    ("gbps", "gain"),
    # A packet of 9,052 bytes takes 25.1, 42.6, 1.45 and 0.07 ns, and one under 1 ns is not cut.
    [(2880, None), (1700, "0.8%"), (50_000, "44.0%"), (10**6, None)],
)
def test_a_link_that_whole_nanoseconds_speed_up_is_named(gbps, gain):
    workload = simflow.collective_workload("allreduce", tp=8, sizes=[64 * GIB])
    result = simflow.run(workload, simflow.read_topology(write_star(8, nvlink=gbps)), SIMAI)
    assert (result.total_us < result.ops[0].bound_us) == is_cut_noted(result) == bool(gain)
    assert not gain or f"{gbps}Gbps) carry {gain} more" in " ".join(result.warnings)


def test_a_fast_link_that_is_not_used_gets_no_note():
    fabric = simflow.read_topology(write_star(16, nvlink=50_000))
    workload = simflow.collective_workload("allreduce", tp=8, dp=2, sizes=[GIB])
    assert not is_cut_noted(simflow.run(workload, fabric, SIMAI))


@pytest.mark.parametrize("size", [1024, GIB])
def test_a_ring_timed_on_its_first_steps_meets_a_long_link_once_a_lap(monkeypatch, size):
    fabric = simflow.read_topology(write_star(64, changed={(11, 72): "11 72 400Gbps 5ms 0"}))
    workload = simflow.collective_workload("allreduce", dp=64, sizes=[size])
    whole_us = simflow.run(workload, fabric, SIMAI).total_us
    monkeypatch.setattr(simai_library, "_MOST_FLOWS", 1)
    assert simflow.run(workload, fabric, SIMAI).total_us == pytest.approx(whole_us, rel=0.1)


def test_a_summed_all_to_all_is_near_its_listed_flows(monkeypatch):
    fabric = simflow.read_topology(write_star(32))
    workload = simflow.collective_workload("alltoall", dp=32, sizes=[1024, 64 * MIB, 8 * GIB])
    listed = [op.time_us for op in simflow.run(workload, fabric, SIMAI).ops]
    monkeypatch.setattr(simai_library, "_MOST_FLOWS", 1)
    summed = [op.time_us for op in simflow.run(workload, fabric, SIMAI).ops]
    assert summed == pytest.approx(listed, rel=0.02)


def test_rings_of_too_many_flows_are_refused():
    fabric = simflow.build_fabric(2048, gpus_per_server=1024)
    with pytest.raises(simflow.InputError, match="2,097,152 flows here, over the limit"):
        simflow.run(simflow.collective_workload("allreduce", dp=2048), fabric, SIMAI)


def test_the_limit_on_routes_holds_for_all_phases_of_an_algorithm_together(monkeypatch):
    monkeypatch.setattr(router, "MAX_ROUTE_ENTRIES", 200)
    fabric = simflow.build_fabric(32, gpus_per_server=1)
    with pytest.raises(simflow.InputError, match="cross links more than 200 times"):
        simflow.bench("allgather", fabric, [MIB], simflow.Settings(algo="pat"))

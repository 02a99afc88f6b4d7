import csv
import itertools
from pathlib import Path

import pytest

from tests.simai_files import (
    GIB,
    MIB,
    RESULT,
    fields,
    finite_json,
    notes,
    row,
    write_star,
    write_topology,
    write_workload,
)


def test_dp_allreduce_2048(cli, simulate):
    """Reports 208 and 293."""
    cli("simai topo -topo Spectrum-X -g 2048 -gt H100 -bw 400Gbps -nvbw 2880Gbps")
    Path("Spectrum-X_2048g_8gps_400Gbps_H100").rename("t.txt")
    write_workload(row("dp_sum", wg=f"ALLREDUCE {GIB}"), gpus=2048, tp=8)
    (op,) = simulate().json["ops"]
    floor_us = 2 * 255 / 256 * GIB / 50e3
    assert (op["groups"], op["group_size"]) == (8, 256)
    assert floor_us < op["time_us"] < 1.5 * floor_us
    if RESULT.exists():
        assert op["time_us"] < floor_us + 510 * 10  # 10 us for each step of the ring.
        assert [line[0] for line in fields()[3:]] == ["dp_sum", "SUM", "total exposed comm"]


def test_nccl_log_with_noise(cli):
    """Report 245, and nccl-tests' 42 and 120. The log's times are invented."""
    write_star(8)
    outcome = cli("compare {root}/tests/cases/noisy.log --topo t.txt --profile simai --json")
    (run,) = outcome.json["runs"]
    assert (run["collective"], run["gpus"], run["servers"]) == ("allreduce", 8, 1)
    measured = [(size["bytes"], size["measured_us"]) for size in run["rows"]]
    assert measured == [(16 * MIB, 125), (64 * MIB, 400), (256 * MIB, 1450)]
    assert "The 1 GiB row" in outcome.err
    assert "is cut off" in outcome.err
    write_workload(*(row(fwd=f"ALLREDUCE {size}") for size, _ in measured), gpus=8, tp=8)
    ops = cli("simai simulator -w w.txt -n t.txt --json").json["ops"]
    for op, size in zip(ops, run["rows"], strict=True):
        assert size["simulated_us"] == pytest.approx(op["time_us"])
        assert op["time_us"] > 1.75 * op["bytes"] / 360e3


def test_one_server_direct_links(simulate):
    """Reports 19 and 37."""
    links = [f"{a} {b} 200Gbps 0.000025ms 0" for a, b in itertools.combinations(range(4), 2)]
    write_topology(4, 4, 0, 0, links, "A800")
    write_workload(row(fwd=f"ALLREDUCE {256 * MIB}"), gpus=4, tp=4)
    (op,) = simulate().json["ops"]
    sent_bytes = 2 * 3 / 4 * 256 * MIB
    assert op["tiers"][0]["bytes"] == pytest.approx(4 * sent_bytes)
    assert sent_bytes / 75e3 < op["time_us"] < 1.5 * sent_bytes / 25e3
    assert f"ring x {op['channels']}" in simulate("").out


def test_pipeline_traffic(simulate):
    """Reports 62, 163, 199 and 283."""
    rows = [row("scatter", wg=f"REDUCESCATTER {GIB}"), *[row(ns=(10**7, 2 * 10**7, 0))] * 4]
    write_workload(*rows, gpus=32, tp=8, pp=2, vpp=1, ga=4, pp_comm=32 * MIB)
    write_star(32)
    result = simulate("--json --flows flows.csv").json
    scatter = result["ops"][0]
    assert scatter["group_size"] == 2
    assert 10_737 < scatter["time_us"] < 16_106
    assert (result["compute_us"], result["bubble_us"]) == pytest.approx((120_000, 30_000))
    assert 163_422 < result["total_us"] < 167_000
    with Path("flows.csv").open() as file:
        sends = [flow for flow in csv.DictReader(file) if flow["name"].startswith("send")]
    assert len(sends) == 128
    assert sum(float(flow["bytes"]) for flow in sends) == pytest.approx(4 * GIB)
    assert {abs(int(flow["src"]) - int(flow["dst"])) for flow in sends} == {16}


def test_tiny_and_zero_sizes(simulate):
    """Reports 8, 75, 239 and 248."""
    write_workload(
        row("mixed", "ALLGATHER 65536", "REDUCESCATTER 0", ns=(10**6, 10**6, 0)),
        *(row(f"tp_{size}", f"ALLREDUCE {size}") for size in (0, 1, 4, 1001, 65536)),
        row("dp_4", wg="ALLREDUCE 4"),
        gpus=16,
        tp=8,
    )
    write_star(16)
    result = finite_json(simulate())
    _, zero, also_zero, *growing, dp = result["ops"]
    assert len({op["name"] for op in result["ops"]}) == 7
    assert [(op["time_us"], op["tiers"]) for op in (zero, also_zero)] == [(0, [])] * 2
    times_us = [0.05, *(op["time_us"] for op in growing)]
    assert all(b >= a - 1e-9 for a, b in itertools.pairwise(times_us))
    assert dp["time_us"] > 1
    assert result["compute_us"] == 2000 < result["total_us"] < 3000


def test_tp16_nvls_two_servers(simulate):
    """Reports 139 and 193."""
    write_workload(row(fwd=f"ALLREDUCE {GIB}"), gpus=16, tp=16)
    write_star(16)
    result = simulate(variables="AS_NVLS_ENABLE=1").json
    (op,) = result["ops"]
    assert GIB / 400e3 < op["time_us"] < 1.5 * 5033
    assert op["algorithm"] == "nvls-tree" or "used the ring: NVLS cannot cross" in notes(result)


def test_tp1_size_has_no_effect(simulate):
    """Report 136."""
    write_star(16, per_server=4, nic=200)

    def result(column, size_mib):
        write_workload(row("sum", **{column: f"ALLREDUCE {size_mib * MIB}"}), gpus=16)
        return simulate().json

    for size_mib in (256, 512):
        alone = result("fwd", size_mib)
        assert alone["total_us"] == 0
        assert all(part in notes(alone) for part in ("TP = 1", "'sum'", "weight-gradient column"))
    small_us, large_us = (result("wg", size_mib)["total_us"] for size_mib in (256, 512))
    assert 4027 < small_us < 1.5 * 5033
    assert 1.8 < large_us / small_us < 2.05


def test_tp8_stays_in_server(simulate):
    """Reports 139 and 208."""
    times_us = []
    for gpus in (32, 64):
        write_workload(row(fwd=f"ALLREDUCE {64 * MIB}"), gpus=gpus, tp=8)
        write_star(gpus, nvlink=1440)
        result = simulate().json
        (op,) = result["ops"]
        times_us.append(op["time_us"])
        assert op["network_bytes"] == 0
        assert op["time_us"] > (1 if op["algorithm"] == "nvls" else 1.75) * 64 * MIB / 180e3
        for part in ("8 ranks inside one server", "carried nothing", f"allreduce --gpus {gpus}"):
            assert part in notes(result)
    assert times_us[0] == pytest.approx(times_us[1])

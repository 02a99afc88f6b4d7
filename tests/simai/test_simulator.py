"""Times called SimAI's were measured on its release 1.6 (github.com/aliyun/SimAI, f5efb5a9)."""

from pathlib import Path

import pytest

import simflow
from simflow.simai.simulator import run_simulator
from simflow.simai.topo import fabric_for
from tests.simai_files import MIB, RESULT, fields, notes, refusal, row, write_star, write_workload

SIMULATOR = "simai simulator -w w.txt -n t.txt"
RAIL_16, RAIL_32 = "--ro -g 16 -psn 8", "--ro -g 32 -psn 8"
PXN, NVLS = {"AS_PXN_ENABLE": "1"}, {"AS_NVLS_ENABLE": "1"}


@pytest.fixture
def answer(tmp_path):
    def run(flags, column, sent, tp, ep=1, variables=None):
        fabric = fabric_for(flags.split())
        path = write_workload(
            row(**{column: sent}), gpus=fabric.gpus, tp=tp, ep=ep, path=tmp_path / "w.txt"
        )
        variables = {"AS_SEND_LAT": "2"} | (variables or {})
        return run_simulator(simflow.read_workload(path), fabric, variables)

    return run


@pytest.mark.parametrize(
    ("case", "simai_us"),
    [
        ((RAIL_16, "fwd", f"ALLREDUCE {16 * MIB}", 8), 111.154),
        ((RAIL_16, "fwd", f"ALLREDUCE {16 * MIB}", 8, 1, {"AS_SEND_LAT": "0"}), 83.154),
        ((RAIL_32, "wg", f"ALLREDUCE {16 * MIB}", 8), 534.121),
        ((RAIL_32, "wg", "ALLGATHER 1024", 8), 12.073),
        ((RAIL_32, "wg", f"REDUCESCATTER {MIB}", 8, 1, PXN | NVLS), 28.522),
        (("--ro --dt -g 32 -psn 8 -bw 200Gbps", "wg", f"ALLREDUCE {16 * MIB}", 8), 1043.205),
        ((RAIL_16, "fwd", f"ALLREDUCE {256 * MIB}", 16, 1, PXN), 1423.827),
        ((RAIL_16, "fwd", "ALLREDUCE 4096", 8, 1, NVLS), 10.161),
        ((RAIL_16, "fwd", f"ALLREDUCE {64 * MIB}", 8, 1, NVLS), 243.182),
        ((RAIL_32, "fwd", f"ALLTOALL_EP {16 * MIB}", 8, 4), 259.006),
        ((RAIL_32, "fwd", f"ALLREDUCE_DP_EP {MIB}", 8, 2), 29.607),
        ((RAIL_32, "wg", f"ALLREDUCE_EP {MIB}", 8, 2), 29.607),
        (("-topo Spectrum-X -g 2048", "wg", "ALLREDUCE 4096", 8), 2071.783),
    ],
)
def test_rank_0_takes_simais_time(answer, case, simai_us):
    assert answer(*case).table.communication_us.sum() == pytest.approx(simai_us, rel=0.01)


def test_a_ring_by_hand(answer):
    # Each of 6 steps: release, send latency, two links there and back, the packet of 256 + 52
    # bytes twice, and its acknowledgement twice. Three of them reduce.
    expected_ns = 6 * (10 + 2000 + 4 * 500 + 2 * 6 + 2 * 1) + 3 * 30
    assert answer(RAIL_32, "wg", "ALLREDUCE 1024", 8).result.total_us == pytest.approx(
        expected_ns / 1e3
    )


def test_flow_sizes_that_stall_simai_lie_between_those_that_do_not(answer):
    simai_us = {36: 24.175, 35788: 26.311, 36036: 26.341}
    sizes = [3, 16, 32, 36, 35788, 35792, 36000, 36032, 36036]
    times_us = {n: answer(RAIL_32, "wg", f"ALLREDUCE {n}", 8).table.total_us for n in sizes}
    assert list(times_us.values()) == sorted(times_us.values())
    assert times_us[3] > 24
    assert {size: times_us[size] for size in simai_us} == pytest.approx(simai_us, rel=0.001)


def test_the_2048_gpu_case_that_stalls_simai(answer):
    table = answer("-topo Spectrum-X -g 2048", "wg", "ALLREDUCE 1024", 8).table
    assert 510 * 4 < table.total_us < 2071.783


@pytest.mark.parametrize(
    "case",
    [
        (RAIL_16, "fwd", f"ALLREDUCE {MIB}", 16, 1, NVLS),
        (RAIL_16, "fwd", f"REDUCESCATTER {16 * MIB}", 16, 1, PXN),
        (RAIL_32, "fwd", f"REDUCESCATTER {MIB}", 32, 1, PXN),
        (RAIL_32, "fwd", f"ALLTOALL_EP {MIB}", 1, 8),
        (RAIL_32, "fwd", f"BROADCAST {MIB}", 8),
    ],
)
def test_what_simai_drops_or_skips_takes_time(answer, case):
    result, table, _ = answer(*case)
    assert result.total_us >= table.total_us > result.ops[0].bound_us > 0


@pytest.mark.parametrize(
    "case",
    [
        ("fwd", f"ALLREDUCE {MIB}", 1),
        ("wg", f"ALLREDUCE {MIB}", 32),
        ("fwd", f"ALLTOALL_EP {MIB}", 8),
        ("wg", "ALLREDUCE 0", 8),
    ],
)
def test_one_rank_or_no_bytes_take_no_time(answer, case):
    result, table, _ = answer(RAIL_32, *case)
    assert result.total_us == table.total_us == 0
    assert result.ops[0].bottleneck.startswith("none")
    assert not any("inf" in line for line in table.simulator_lines())


def test_a_small_forward_size_stays(answer):
    result, table, _ = answer(RAIL_32, "fwd", "ALLREDUCE 1024", 32)
    assert result.ops[0].bytes == table.size_bytes.sum() == 1024


class TestCommand:
    @pytest.fixture(autouse=True)
    def files(self, cli):
        write_workload(row(wg=f"ALLREDUCE {MIB}"), gpus=16, tp=8)
        write_star(16)

    def test_send_latency_is_6_us_unless_set(self, cli):
        unset, empty, six, part = (
            cli(f"{variable} {SIMULATOR} --json").json
            for variable in ("", "AS_SEND_LAT=", "AS_SEND_LAT=6", "AS_SEND_LAT=2.9")
        )
        assert unset == empty == six
        assert six["total_us"] - part["total_us"] == pytest.approx(2 * 3.1)
        assert "SimAI would cut it to 2" in notes(part)

    @pytest.mark.parametrize("text", ["-1", "nan", "inf", "1e10", "3us"])
    def test_a_bad_send_latency(self, cli, text):
        assert f"AS_SEND_LAT is '{text}'" in refusal(cli(f"AS_SEND_LAT={text} {SIMULATOR}"))

    def test_variables_that_do_nothing_are_named(self, cli):
        variables = "AS_PXN_ENABLE=true AS_NVLSTREE_ENABLE=1 AS_LOG_LEVEL=DEBUG"
        off, unread = cli(f"{variables} {SIMULATOR} --json").json["warnings"]
        assert "AS_PXN_ENABLE is 'true', which is off" in off
        assert "does not read AS_NVLSTREE_ENABLE," in unread

    def test_only_the_stock_conf_may_be_missing(self, cli):
        assert "mine.conf: cannot read it" in refusal(cli(f"{SIMULATOR} -c mine.conf"))
        assert "stock SimAI.conf" in notes(cli(f"{SIMULATOR} -c inputs/SimAI.conf --json").json)

    def test_smaller_packets_carry_more_headers(self, cli):
        Path("SimAI.conf").write_text("PACKET_PAYLOAD_SIZE 1000\n")
        stock, small = (cli(f"{SIMULATOR} {c} --json").json for c in ("", "-c SimAI.conf"))
        # Two steps, of 525 packets at 21 + 1 ns in place of 58.3 at 181 + 1 ns, less the 160 ns
        # that a smaller packet saves at the switch.
        assert small["total_us"] - stock["total_us"] == pytest.approx(1.55, abs=0.05)

    def test_two_collectives_in_a_column_are_refused(self, cli):
        write_workload(row(fwd="ALLREDUCEALLTOALL 8"), gpus=16, tp=8)
        assert "line 3: 'ALLREDUCEALLTOALL' is two collectives" in refusal(cli(SIMULATOR))

    def test_the_table_has_rank_0_and_the_result_the_slowest_group(self, cli):
        healthy_us = cli(f"{SIMULATOR} --json").json["total_us"]
        write_star(16, changed={(11, 18): "11 18 100Gbps 0.0005ms 0"})
        result = cli(f"{SIMULATOR} --json").json
        assert float(fields()[-1][5]) == pytest.approx(healthy_us)
        assert result["total_us"] > 2 * healthy_us
        assert "has rank 0's times" in notes(result)

    def test_equal_input_gives_equal_output(self, cli):
        cli("simai topo -g 32 -npa 8 -psn 4")
        Path("No_Rail_Opti_32g_8gps_SingleToR_400Gbps_H100").rename("t.txt")
        rows = [row(ig=f"ALLTOALL_EP {MIB}", wg=f"ALLREDUCE {4 * MIB}")] * 2
        write_workload(*rows, gpus=32, tp=2, ep=8, pp=2, ga=2, pp_comm=MIB)
        first, second = (
            (cli(f"{SIMULATOR} -t {threads} --json").json, RESULT.read_bytes())
            for threads in (1, 16)
        )
        assert first == second

    def test_bench_and_run_agree_with_it(self, cli):
        expected_us = cli(f"AS_SEND_LAT=3 {SIMULATOR} --json").json["total_us"]
        flags = "--topo t.txt --profile simai --json"
        assert cli(f"AS_SEND_LAT=3 run w.txt {flags}").json["total_us"] == expected_us
        split = "--nccl NCCL_TESTS_SPLIT_MASK=7 --algo tree"
        bench = cli(f"AS_SEND_LAT=3 bench allreduce --size 1M {split} {flags}").json
        assert bench["rows"][0]["time_us"] == pytest.approx(expected_us)
        assert "does not use NCCL_ALGO." in notes(bench)

    def test_calibrate_refuses_the_profile(self, cli):
        log = "{root}/measurements/h100_4x8_allreduce.csv"
        assert "no constant to fit" in refusal(cli(f"calibrate {log} --profile simai -o p.toml"))

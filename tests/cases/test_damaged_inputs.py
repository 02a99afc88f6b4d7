from pathlib import Path

import pytest

from tests.simai_files import MIB, notes, refusal, row, write_star, write_workload

DP_SUM = row("dp_sum", wg=f"ALLREDUCE {64 * MIB}")
TP_SUM = row("tp_sum", fwd=f"ALLREDUCE {64 * MIB}")
PAIR_FLOOR_US = 64 * MIB / 50e3
SERVER_FLOOR_US = 2 * 7 / 8 * 64 * MIB / 360e3


class TestBrokenLinks:
    """Reports 59, 119 and 184. The DP groups are the pairs (r, r + 8)."""

    @pytest.fixture
    def edited(self, simulate):
        def run(changed):
            write_workload(DP_SUM, gpus=16, tp=8)
            write_star(16, changed=changed)
            return simulate()

        return run

    def test_control(self, edited):
        assert 1 < edited({}).json["total_us"] / PAIR_FLOOR_US < 1.5

    def test_an_isolated_gpu(self, edited):
        assert "GPU 11 has no links" in refusal(edited({(11, 17): None, (11, 18): None}))

    def test_a_server_cut_off(self, edited):
        outcome = edited({(gpu, 18): None for gpu in range(8, 16)})
        assert "GPUs 8-15 cannot reach GPUs 0-7" in refusal(outcome)

    def test_a_nic_down_takes_a_stated_detour_through_one_neighbour(self, edited):
        result = edited({(11, 18): None}).json
        assert 2 < result["total_us"] / PAIR_FLOOR_US < 3
        assert "no NIC on GPU 11, so traffic takes a detour over NVLink" in notes(result)

    def test_a_slow_nic_sets_the_time_and_is_named(self, edited):
        result = edited({(11, 18): "11 18 100Gbps 0.0005ms 0"}).json
        assert 4 < result["total_us"] / PAIR_FLOOR_US < 6
        assert "link 11-18" in result["ops"][0]["bottleneck"]

    def test_a_lossy_link_is_named(self, edited):
        result = edited({(11, 18): "11 18 400Gbps 0.0005ms 0.001"}).json
        assert result["total_us"] >= edited({}).json["total_us"]
        assert "11-18 (0.001)" in notes(result)


@pytest.mark.parametrize(
    ("declared", "last_line", "expected"),
    [
        (28, "15 18 400Gbps", ["28 declared and 32 found"]),
        (33, "15 18 400Gbps", ["33 declared and 32 found"]),
        (32, "15 18 400Gpbs", ["line 34", "400Gpbs", "Mbps, Gbps"]),
        (32, "15 19 400Gbps", ["line 34", "node 19", "0-18"]),
        (32, "15 18 0Gbps", ["line 34", "zero bandwidth"]),
    ],
)
def test_hand_edited_topology(simulate, declared, last_line, expected):
    """Reports 51, 57 and 169."""
    write_workload(DP_SUM, gpus=16, tp=8)
    write_star(16, changed={(15, 18): f"{last_line} 0.0005ms 0"}, declared=declared)
    error = refusal(simulate())
    assert [part for part in ["t.txt", *expected] if part not in error] == []


class TestGpuCountMismatch:
    """Reports 34 and 182."""

    def test_too_many(self, simulate):
        write_workload(DP_SUM, gpus=64, tp=8)
        write_star(16)
        assert "w.txt: all_gpus is 64, but t.txt has 16 GPUs" in refusal(simulate())

    def test_fewer(self, simulate):
        write_workload(TP_SUM, gpus=8, tp=8)
        write_star(16)
        result = simulate().json
        assert "8 GPUs and the fabric 16: GPUs 0-7 were used" in notes(result)
        assert 1 < result["total_us"] / floor_in_server_us(result) < 2


def floor_in_server_us(result):
    """Where the NVSwitch reduces, a GPU sends its buffer only once."""
    return 64 * MIB / 360e3 if result["ops"][0]["algorithm"] == "nvls" else SERVER_FLOOR_US


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"tp": 6}, "TP x PP = 6 does not divide 16 GPUs"),
        ({"tp": 2, "ep": 3}, "EP = 3 does not divide DP = 16 / 2 = 8"),
    ],
)
def test_groups_do_not_divide(simulate, layout, expected):
    """Report 202."""
    write_workload(TP_SUM, gpus=16, **layout)
    write_star(16)
    assert expected in refusal(simulate())


def test_a_global_batch_that_the_replicas_do_not_divide(cli):
    """Report 202. One micro-batch on each of the 23 replicas would drop 9 of the 32 samples."""
    model = "--layers 40 --hidden 5120 --heads 40 --seq 4096"
    error = refusal(cli(f"workload train {model} --gpus 1472 --tp 8 --pp 8 --global-batch 32"))
    assert "32 is not a multiple of DP x micro-batch = 23 x 1" in error
    assert "23 or 46" in error
    assert list(Path().iterdir()) == []


class TestMalformedWorkload:
    """Reports 31, 44 and 91."""

    @pytest.fixture
    def edited(self, simulate):
        def run(old, new):
            path = Path(write_workload(TP_SUM, TP_SUM, gpus=8, tp=8, vpp=1, pp_comm=0))
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new, 1))
            write_star(8)
            return simulate()

        return run

    @pytest.mark.parametrize("count", [1, 6])
    def test_a_wrong_count(self, edited, count):
        error = refusal(edited("\n2\n", f"\n{count}\n"))
        assert f"line 2: the number of rows is wrong: {count} declared and 2 found" in error

    def test_a_short_row_borrows_nothing(self, edited):
        error = refusal(edited(" 0\ntp_sum", "\ntp_sum"))
        assert "line 3: this row has 11 columns where 12 are needed" in error

    @pytest.mark.parametrize("edit", [("ALLREDUCE", "ALL_REDUCE"), (" vpp: 1 pp_comm: 0", "")])
    def test_another_spelling_and_an_old_header_run(self, edited, edit):
        result = edited(*edit).json
        assert [op["collective"] for op in result["ops"]] == ["allreduce"] * 2
        assert 2 < result["total_us"] / floor_in_server_us(result) < 4

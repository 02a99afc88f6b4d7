import pytest

from simflow.errors import InputError
from tests.measure.nccl_logs import read_one


def perftest(rows, unit="Gb/sec", title="RDMA_Write BW Test", link="IB"):
    lines = [title, " Dual-port : OFF\t\tDevice : mlx5_2", f" Link type : {link}", "-" * 20]
    lines.append(f" #bytes #iterations BW peak[{unit}] BW average[{unit}] MsgRate[Mpps]")
    return "\n".join([*lines, *(f" {size} 5000 0.00 {rate:.2f} 0.01" for size, rate in rows)])


@pytest.mark.parametrize(
    "text",
    [
        perftest([(1 << 20, 200)]),
        perftest([(1 << 20, 25e9 / 2**20)], "MB/sec"),
        perftest([(1 << 20, 400)], title="RDMA_Write Bidirectional BW Test"),
        perftest([(2, 0.1), (1 << 20, 200)]),
    ],
)
def test_every_form_gives_one_ports_rate_one_way(tmp_path, text):
    run = read_one(tmp_path, text)
    assert run.nic_under_test == "mlx5_2"
    assert [size.time_us for size in run.sizes] == pytest.approx([2**20 / 25e3], rel=1e-6)


@pytest.mark.parametrize(("rows", "cause"), [([], "no rows"), ([(64, 3)], "no size of 64 KiB")])
def test_a_test_that_shows_no_speed_is_refused(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_one(tmp_path, perftest(rows))


@pytest.mark.parametrize(
    ("gbps", "options", "verdict"),
    [(390, "", "healthy"), (195, "", "unknown"), (195, "--nic 400", "slow"), (290, "", "slow")],
)
def test_a_nic_is_held_to_its_line_rate(cli, tmp_path, gbps, options, verdict):
    (tmp_path / "bw.txt").write_text(perftest([(1 << 20, gbps)]))
    [run] = cli(f"compare bw.txt {options} --json").json["runs"]
    assert run["verdict"] == verdict
    assert run["healthy_if"] == ["--nic 200Gbps"] * (verdict == "unknown")
    assert not any("_perf" in check["command"] for check in run["checks"])

import pytest

from simflow.report.table import table

MOE = "--model mixtral-8x7b --gpus 64 --seq 4096 --global-batch 64"
COMMANDS = [
    "topo --gpus 1024 --switch-ports 16 --sites 2",
    "run {root}/workloads/moe_overlap_32g.txt --slow-nic 3=0.5 --seeds 2",
    "run {root}/workloads/tp8_dp256_alltoall_1k.txt",
    "bench allreduce --gpus 256 -b 8 -e 256G -f 32 --slow-nic 3=0.01 --seeds 2",
    "compare {root}/measurements/h100_4x8_allreduce.csv --nic 800",
    "flows {root}/workloads/incast_flows.csv --gpus 64 --slow-nic 0=0.5",
    f"train {MOE} --ep 8 --pp 4 --tp 2 --sequence-parallel --slow-nic 3=0.5",
    f"plan {MOE} --tp 2 --cp 1 --ep 8 --pp 4 --top 2",
    "share {root}/workloads/shared_fabric.yaml --gpus 256 --family non-rail --placement spread",
    "sweep {root}/workloads/studies/routing.yaml",
    "simai simulator -w {root}/workloads/moe_overlap_32g.txt "
    "-n {root}/topologies/Rail_Opti_SingleToR_32g_8gps_400Gbps_H100",
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda line: line.split()[0])
def test_output_fits_100_columns(cli, command):
    code, out, err = cli(command)
    assert code == 0, err
    assert 40 < max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize("lengths", [(1, 1), (1, 30), (30, 1), (12, 30), (30, 30)])
def test_a_table_that_wraps_keeps_every_word(lengths):
    name, why = (" ".join(f"{c}{i}" for i in range(n)) for c, n in zip("nw", lengths, strict=True))
    lines = table(("name", ">count", "why"), [(name, "7", why)])
    assert max(map(len, lines)) <= 100
    assert set(f"{name} 7 {why}".split()) <= set(" ".join(lines).split())


def test_a_large_bench_is_read_back_without_its_list_of_ranks(cli, tmp_path):
    command = "bench allreduce --gpus 2048 --gpu-type H200 -b 1M -e 16G -f 4"
    runs = []
    for flag, lines in (("", range(40)), ("--list-ranks", range(2048, 2100))):
        (tmp_path / "run.log").write_text(text := cli(f"{command} {flag}").out)
        assert text.count("\n") in lines
        runs += cli("compare run.log --json").json["runs"]
    assert (runs[0]["gpus"], runs[0]["servers"], runs[0]["gpu_type"]) == (2048, 256, "H200")
    assert runs[0]["rows"] == runs[1]["rows"]


def test_ranks_that_are_not_in_order_are_listed(cli):
    text = cli("bench allreduce --gpus 512 --job-gpus 256 --placement random --size 1M").out
    assert text.count("#  Rank") == 256

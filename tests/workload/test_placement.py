import pytest
from hypothesis import given

import simflow
from simflow import InputError, Settings
from simflow.engine.cluster import Cluster
from simflow.topology.formats.host_file import read_hosts
from simflow.workload.placement import place
from tests.damage import QUICK, damaged, result_or_clear_error

# Two servers under each of four leaves.
FABRIC = simflow.build_fabric(64, switch_ports=32, family="non-rail", oversubscription=4)
HOSTS = "# job 7\nnode05 slots=8\nnode02 slots=8  # spare\nnode03 slots=8\n"


def servers(gpus, fabric=FABRIC, **settings):
    placed = place(Cluster(fabric, Settings(**settings)), gpus).gpus
    assert len(set(placed.tolist())) == gpus
    return [*dict.fromkeys((placed // fabric.gpus_per_server).tolist())]


def test_policies():
    assert servers(20) == [0, 1, 2]
    assert servers(24, fail_gpu=9) == [0, 2, 3]
    assert servers(64, placement="spread") == [0, 4, 2, 6, 1, 5, 3, 7]
    first, again, other = (servers(64, placement="random", seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first) == [*range(8)]
    with pytest.raises(
        InputError, match=r"needs 64 GPUs, .* 56 free: --fail-gpu takes out server 1"
    ):
        servers(64, fail_gpu=9)


def test_an_nvlink_domain_stays_together():
    racks = simflow.build_fabric(288, gpu_type="GB200")
    assert len({server // 18 for server in servers(72, racks, placement="random")}) == 1


@pytest.mark.parametrize(
    "text",
    [
        HOSTS,
        "5\n2\n3",
        "\ufeffhostname\r\ngpu-5.example.org:8\r\n\r\ngpu-2.example.org:8\r\ngpu-3.example.org:8\r\n",
        "node[05,02-03]",
        "node5,node2,node3",
        "10.0.0.5 slots = 8 max_slots=8\n10.0.0.2\tSLOTS=8\nme@10.0.0.3 8",
        "n5\n" * 8 + "n2\n" * 8 + "n3\n" * 8,
    ],
)
def test_host_files_as_people_write_them(tmp_path, text):
    (path := tmp_path / "hosts").write_text(text, newline="")
    assert servers(24, placement=path) == [5, 2, 3]


def test_slots_and_counting_from_one(tmp_path):
    (path := tmp_path / "hosts").write_text("node8 slots=2\nnode1 slots=1")
    placed = place(Cluster(FABRIC, Settings(placement=path)), 3)
    assert placed.gpus.tolist() == [56, 57, 0]
    assert "count from 1" in placed.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n1\nn40", "hosts, line 2: there is no server 40"),
        ("n1 slots=9", "line 1: server 1 is given 9 slots"),
        ("n1 slots=0", "slots is '0'"),
        ("n1 gpus=4", "cannot read 'gpus=4'"),
        ("0-3", "may be a name or a range"),
        ("n[3-1]", "cannot read the range"),
        ("n[0-999999999]", "over 1,048,576 hosts"),
        ("# none", "lists no host"),
        ("n1", "needs 16 GPUs, but the file has 8"),
    ],
)
def test_bad_host_files(cli, tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    outcome = cli("bench allreduce --gpus 64 --job-gpus 16 --size 1M --placement hosts")
    assert outcome.code == 2
    assert message in outcome.err


@QUICK
@given(damaged(HOSTS + "node[06-07]:4\n"))
def test_a_damaged_host_file_gives_hosts_or_a_clear_error(tmp_path_factory, data):
    hosts = result_or_clear_error(read_hosts, tmp_path_factory.getbasetemp() / "hosts", data)
    assert hosts is None or len({host.name for host in hosts.hosts}) == len(hosts.hosts)


def test_a_ring_follows_the_order_of_the_hosts(tmp_path):
    (path := tmp_path / "hosts").write_text("5\n2\n7\n0")
    settings = Settings(placement=path, algo="ring")
    pairs = simflow.bench(
        "allreduce", FABRIC, ["1G"], settings, record_traffic=True
    ).traffic_matrix()
    hops = {(a, b) for a, b in zip(pairs.src // 8, pairs.dst // 8, strict=True) if a != b}
    assert hops == {(5, 2), (2, 7), (7, 0), (0, 5)}


def test_spreading_two_servers_puts_them_behind_the_oversubscription():
    packed, spread = (
        simflow.bench(
            "allreduce",
            FABRIC,
            ["4G"],
            Settings(placement=each, job_gpus=16, algo="ring", routing="adaptive"),
        )
        for each in ("packed", "spread")
    )
    # Each ring's hop carries 2 x 15/16 of its data, and all now share four uplinks of 50 GB/s.
    wire_us = 2 * 15 / 16 * (4 << 30) / (4 * 50_000)
    assert packed.rows[0].time_us < 0.6 * wire_us
    assert wire_us < spread.rows[0].time_us < 1.07 * wire_us
    assert (spread.gpus, spread.servers) == (16, 2)
    assert spread.hot_links[0].link.startswith("switch link")


def test_a_changed_host_file_is_read_again_and_is_never_an_output(cli, tmp_path):
    line = "train --layers 2 --hidden 1024 --heads 16 --seq 1024 --global-batch 16 --gpus 64 "
    line += "--job-gpus 16 --placement hosts"
    for text in ("0-1", "3, 6"):
        (tmp_path / "hosts").write_text(f"n[{text}]")
        assert f"placed on servers {text} (by hosts)" in cli(line).err
    assert cli(f"{line} --html hosts").code == 2
    assert (tmp_path / "hosts").read_text() == "n[3, 6]"

"""`simai simulator --engine packets`, its files, and the flow engine's note on queues."""

import os
from collections import Counter
from pathlib import Path

import pytest

from simflow.engine.packets import network
from tests.simai_files import (
    MIB,
    RESULT,
    fields,
    notes,
    refusal,
    row,
    write_star,
    write_topology,
    write_workload,
)

SIMULATOR = "AS_SEND_LAT=2 simai simulator -w w.txt -n t.txt"
PACKETS = f"{SIMULATOR} --engine packets"
# With no window and no rate control, GPU 2's slow link fills a small buffer.
PAUSING = "--cc none --congestion HAS_WIN=0 --congestion BUFFER_SIZE=1"
SLOW_NIC = {(2, 8): "2 8 100Gbps 0.0005ms 0"}


@pytest.fixture(autouse=True)
def files(cli):
    """Four servers of one GPU. Nodes 4 to 7 are NVSwitches, and 8 is the switch."""
    write_workload(row(wg="ALLREDUCE 1024"), gpus=4)
    write_star(4, per_server=1)


def words_of(path):
    return [line.split() for line in Path(path).read_text().splitlines()]


def test_the_flow_file_of_a_ring_by_hand(cli):
    result = cli(f"{PACKETS} --json").json
    flows = words_of("fct.txt")
    # Two links there and back, a packet of 256 + 52 bytes twice, and its answer twice. The ideal
    # has a full packet's 180 ns at each link, and the flow's own bytes once.
    time_ns, ideal_ns = 4 * 500 + 2 * 6 + 2 * 1, 4 * 500 + 2 * 180 + 6
    wait_ns = 10 + 2000 + 3 * 30 // 6
    assert [each for each in flows if each[0] == "0b000301"] == [
        f"0b000301 0b000001 {10000 + step} 100 256 {start_ns} {time_ns} {ideal_ns}".split()
        for step in range(6)
        for start_ns in [wait_ns + step * (wait_ns + time_ns)]
    ]
    ends_ns = [int(each[5]) + int(each[6]) for each in flows]
    assert (len(flows), ends_ns) == (24, sorted(ends_ns))
    assert ends_ns[-1] / 1000 == pytest.approx(result["total_us"]) == float(fields()[-1][5])
    assert (words_of("pfc.txt"), result["pauses"], result["warnings"]) == ([], 0, [])


def test_source_ports_go_on_from_one_collective_to_the_next(cli):
    write_workload(*[row(wg="ALLGATHER 1024")] * 2, gpus=4)
    cli(PACKETS)
    ports = [int(each[2]) for each in words_of("fct.txt") if each[0] == "0b000001"]
    assert ports == [*range(10000, 10006)]


def test_the_pfc_file_has_each_pause_and_its_resume(cli, monkeypatch):
    write_workload(row(wg=f"ALLTOALL {8 * MIB}"), gpus=4)
    write_star(4, per_server=1, changed=SLOW_NIC)
    result = cli(f"{PACKETS} {PAUSING} --json").json
    frames = [[*map(int, each)] for each in words_of("pfc.txt")]
    assert frames == sorted(frames, key=lambda frame: frame[0])
    # Only the fast senders are paused, each on its second link.
    assert {tuple(frame[1:4]) for frame in frames} == {(0, 0, 2), (1, 0, 2), (3, 0, 2)}
    assert Counter(frame[4] for frame in frames) == {0: result["pauses"], 1: result["pauses"]}
    of_first = [frame[4] for frame in frames if frame[1] == 0]
    assert of_first == [1, 0] * (len(of_first) // 2)
    assert "is cut" not in notes(result)

    monkeypatch.setattr(network, "MAX_LOGGED_FRAMES", 3)
    assert f"first 3 of {len(frames):,} frames" in notes(cli(f"{PACKETS} {PAUSING} --json").json)
    assert len(words_of("pfc.txt")) == 3


def test_cc_overrides_the_conf(cli):
    Path("c.conf").write_text("CC_MODE 3\n")
    modes = (cli(f"{PACKETS} -c c.conf {cc} --json").json for cc in ("", "--cc timely"))
    assert [each["congestion"]["cc"] for each in modes] == ["hpcc", "timely"]
    assert "--cc" in cli(f"{PACKETS} --cc fast").err


def test_nvls_is_said_to_be_left_out(cli):
    write_workload(row(fwd=f"ALLREDUCE {MIB}"), gpus=8, tp=8)
    write_star(8)
    assert "leaves out its flows" in notes(cli(f"AS_NVLS_ENABLE=1 {PACKETS} --json").json)
    assert words_of("fct.txt") == []


class TestPaths:
    @pytest.fixture
    def run(self, cli):
        def with_flow_file(path, flags=""):
            Path("c.conf").write_text(f"CC_MODE 1\nFCT_OUTPUT_FILE {path}\n")
            return cli(f"{PACKETS} -c c.conf {flags} --json")

        Path("logs").mkdir()
        return with_flow_file

    def test_the_confs_path_is_used_again_and_again(self, run):
        for _ in range(2):
            assert run("logs/f.txt").json["warnings"] == ["FCT_OUTPUT_FILE went to logs/f.txt."]
        assert len(words_of("logs/f.txt")) == 24

    @pytest.mark.parametrize(
        ("path", "why"),
        [
            ("missing/f.txt", "its folder does not exist"),
            ("logs/mine.txt", "a file of another kind is there"),
            ("logs/link", "is also another file of the command"),
            ("w.txt", "is also another file of the command"),
            ("c.conf", "is also another file of the command"),
            ("logs", "this is a folder"),
        ],
    )
    def test_else_it_goes_beside_the_result(self, run, path, why):
        Path("logs/mine.txt").write_text("my notes\n")
        Path("logs/link").symlink_to("../t.txt")
        before = {name: Path(name).read_text() for name in ("logs/mine.txt", "w.txt", "t.txt")}
        (note,) = run(path, "-o out").json["warnings"]
        moved = Path("out", Path(path).name)
        assert note.startswith(f"FCT_OUTPUT_FILE went to {moved}, and not to")
        assert why in note
        assert len(words_of(moved)) == 24
        assert {name: Path(name).read_text() for name in before} == before

    @pytest.mark.parametrize("name", ["w.txt", "c.conf", RESULT.name])
    def test_with_no_place_for_it_nothing_runs(self, run, name):
        assert f"c.conf, line 2: FCT_OUTPUT_FILE cannot go to {name}" in refusal(run(f"no/{name}"))

    def test_nor_in_a_folder_that_is_yet_to_be_made(self, run):
        assert "also another output" in refusal(run(f"no/{RESULT}", "-o out"))
        assert not Path("out").exists()

    def test_the_null_device_turns_it_off(self, run):
        assert (run(os.devnull).code, Path("fct.txt").exists()) == (0, False)

    def test_other_commands_and_the_flow_engine_write_none(self, cli):
        Path("c.conf").write_text("FCT_OUTPUT_FILE f.txt\n")
        for command in (SIMULATOR, "run w.txt --topo t.txt --engine packets"):
            result = cli(f"{command} --conf c.conf --json").json
            assert "(FCT_OUTPUT_FILE) are not written" in notes(result)
        assert not Path("f.txt").exists()


@pytest.mark.parametrize(
    ("sent", "changed", "is_congested"),
    [
        (f"ALLTOALL {8 * MIB}", SLOW_NIC, True),
        ("ALLTOALL 4096", SLOW_NIC, False),  # Too short to queue.
        (f"ALLTOALL {8 * MIB}", None, False),  # The port is as fast as its three thirds of a NIC.
        (f"ALLREDUCE {8 * MIB}", SLOW_NIC, True),  # One sender.
    ],
)
def test_the_flow_engine_says_when_packets_would_differ(cli, sent, changed, is_congested):
    write_workload(row(wg=sent), gpus=4)
    write_star(4, per_server=1, changed=changed)
    assert ("--engine packets" in notes(cli(f"{SIMULATOR} --json").json)) is is_congested
    assert "--engine packets" not in notes(cli(f"{PACKETS} --json").json)


def test_senders_that_share_an_uplink_get_the_note(cli):
    write_workload(row(wg=f"ALLREDUCE {8 * MIB}"), gpus=4, tp=2)
    for uplink, is_congested in (("400Gbps", True), ("800Gbps", False)):
        write_two_leaves(uplink)
        assert ("Flows reach switch link" in notes(cli(f"{SIMULATOR} --json").json)) is is_congested


def write_two_leaves(uplink):
    links = [f"{gpu} {4 + gpu} 2880Gbps 25ns 0" for gpu in range(4)]
    links += [f"{gpu} {leaf} 400Gbps 500ns 0" for gpu, leaf in enumerate((8, 8, 9, 9))]
    write_topology(4, 1, 4, 3, [*links, *(f"{leaf} 10 {uplink} 500ns 0" for leaf in (8, 9))])

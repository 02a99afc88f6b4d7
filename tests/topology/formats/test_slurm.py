import pytest
from hypothesis import given

import simflow
from tests.damage import QUICK, damaged, result_or_clear_error

TREE = """\
# Two racks
SwitchName=leaf1 Nodes=srv[1101-1102]
switchname=leaf2 nodes=srv[1201-1202]  # the second
SwitchName=top Switches=leaf[1-2]
"""
BLOCKS = "BlockName=a Nodes=n[1-3]\nBlockName=b Nodes=n[4-5]\nBlockSizes=3\n"


def read(folder, text, **options):
    (folder / "topology.conf").write_text(text)
    return simflow.read_topology(folder / "topology.conf", **options)


def test_a_tree_takes_its_speeds_from_options_and_says_what_it_assumed(tmp_path):
    summary = simflow.summarize(read(tmp_path, TREE, nic="200Gbps", oversubscription=4))
    assert (summary.servers, summary.switches_per_tier, summary.findings) == (4, [2, 1], [])
    assert summary.bisection_gbps == 2 * 8 * 200 / 4
    assert "8 NICs a server" in summary.warnings[0]
    assert "a NIC (--nic)" not in summary.warnings[0]


def test_a_block_is_an_nvlink_domain(tmp_path):
    fabric = read(tmp_path, BLOCKS, gpu_type="GB200")

    def busbw_gbs(hosts):
        settings = simflow.Settings(placement=hosts)
        return simflow.bench("allgather", fabric, ["4G"], settings).rows[0].busbw_gbs

    assert busbw_gbs("n[4-5]") == pytest.approx(busbw_gbs("n[2-3]"))
    assert busbw_gbs("n[4-5]") > 2 * busbw_gbs("n[3-4]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TREE.replace("leaf[1-2]", "leaf[1-3]"), "line 4: there is no switch 'leaf3'"),
        (TREE.replace("leaf2 ", "leaf1 "), "line 3: 'leaf1' is on line 2 too"),
        (TREE.replace("leaf[1-2]", "leaf1,top"), "line 4: 'top' is below itself"),
        (TREE.replace("1202]", "1202"), "line 3: the brackets"),
        (
            TREE.replace("=leaf1 Nodes=srv[1101-1102]", '="leaf1 Nodes=a"'),
            "line 2: .* nothing below",
        ),
        (BLOCKS.replace("4-5", "3-5"), "line 2: 'n3' is in a too"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, text, message):
    with pytest.raises(simflow.InputError, match=message):
        read(tmp_path, text)


@QUICK
@given(damaged(TREE) | damaged(BLOCKS))
def test_a_damaged_file_gives_a_fabric_or_a_clear_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "topology.conf"
    fabric = result_or_clear_error(simflow.read_topology, path, data)
    assert fabric is None or simflow.summarize(fabric).servers == len(fabric.names.hosts)

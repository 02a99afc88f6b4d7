import pytest
from hypothesis import given

import simflow
from benchmarks.planted_faults import dump_text
from tests.damage import QUICK, damaged, result_or_clear_error
from tests.sites import read_dump, small_site

RECORDS = dump_text(
    [
        (("gpu01:mlx5_0", 1), ("leaf1", 1)),
        (("gpu02:mlx5_0", 1), ("leaf2", 1)),
        (("leaf1", 2), ("spine1", 1)),
        (("leaf2", 2), ("spine1", 2)),
    ],
    {("leaf2", 2): "2xNDR"},
)
PORTS = """\
CA  1  1 0x00000000000000a1 4x NDR - SW  3  1 0x00000000000000b1 ( 'gpu01 mlx5_0' - 'MF0;leaf1:MQM9700/U1' )
CA  2  1 0x00000000000000a2 4x NDR - SW  4  1 0x00000000000000b2 ( 'gpu02 mlx5_0' - 'MF0;leaf2:MQM9700/U1' )
SW  3  1 0x00000000000000b1 4x NDR - CA  1  1 0x00000000000000a1 ( 'MF0;leaf1:MQM9700/U1' - 'gpu01 mlx5_0' )
SW  3  2 0x00000000000000b1 4x NDR - SW  5  1 0x00000000000000c1 ( 'MF0;leaf1:MQM9700/U1' - 'MF0;spine1:MQM9700/U1' )
SW  3  3 0x00000000000000b1 4x ???                                   'MF0;leaf1:MQM9700/U1'
SW  4  1 0x00000000000000b2 4x NDR - CA  2  1 0x00000000000000a2 ( 'MF0;leaf2:MQM9700/U1' - 'gpu02 mlx5_0' )
SW  4  2 0x00000000000000b2 2x NDR - SW  5  2 0x00000000000000c1 ( 'MF0;leaf2:MQM9700/U1' - 'MF0;spine1:MQM9700/U1' )
SW  5  1 0x00000000000000c1 4x NDR - SW  3  2 0x00000000000000b1 ( 'MF0;spine1:MQM9700/U1' - 'MF0;leaf1:MQM9700/U1' )
SW  5  2 0x00000000000000c1 2x NDR - SW  4  2 0x00000000000000b2 ( 'MF0;spine1:MQM9700/U1' - 'MF0;leaf2:MQM9700/U1' )
"""  # noqa: E501
LINK_INFO = """\
CA: gpu01 mlx5_0:
  0x00000000000000a1  1  1[  ] ==( 4X 106.25 Gbps Active/  LinkUp)==>  3  1[  ] "MF0;leaf1:MQM9700/U1" ( )
Switch: 0x00000000000000b1 MF0;leaf1:MQM9700/U1:
   3  1[  ] ==( 4X 106.25 Gbps Active/  LinkUp)==>  1  1[  ] "gpu01 mlx5_0" ( )
   3  2[  ] ==( 4X 106.25 Gbps Active/  LinkUp)==>  5  1[  ] "MF0;spine1:MQM9700/U1" ( )
   3  3[  ] ==(                Down/ Polling)==>       [  ] "" ( )
Switch: 0x00000000000000b2 MF0;leaf2:MQM9700/U1:
   4  1[  ] ==( 4X 106.25 Gbps Active/  LinkUp)==>  2  1[  ] "gpu02 mlx5_0" ( )
   4  2[  ] ==( 2X 106.25 Gbps Active/  LinkUp)==>  5  2[  ] "MF0;spine1:MQM9700/U1" ( Could be 4X)
Switch: 0x00000000000000c1 MF0;spine1:MQM9700/U1:
   5  1[  ] ==( 4X 106.25 Gbps Active/  LinkUp)==>  3  2[  ] "MF0;leaf1:MQM9700/U1" ( )
   5  2[  ] ==( 2X 106.25 Gbps Active/  LinkUp)==>  4  2[  ] "MF0;leaf2:MQM9700/U1" ( Could be 4X)
"""  # noqa: E501
FORMS = {"records": RECORDS, "ports": PORTS, "iblinkinfo": LINK_INFO}
SAVED = {
    "clean": str,
    "in a terminal log": lambda text: f"Welcome\n$ sudo tool\n{text}$ exit\n".replace("\n", "\r\n"),
    "without tabs": lambda text: text.replace("\t", ""),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_fabric(tmp_path, text, saved):
    (tmp_path / "dump").write_text(saved(text), newline="")
    summary = simflow.summarize(simflow.read_topology(tmp_path / "dump", gpus_per_server=1))
    assert (summary.servers, summary.switches_per_tier, summary.cables) == (2, [2, 1], 4)
    assert (summary.nic_gbps, summary.bisection_gbps) == ([400], 200)
    assert [(each.kind, each.where) for each in summary.findings] == [
        ("slow_link", "leaf2:2-spine1:2")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECORDS[: RECORDS.rindex("Switch")], "line 7: this cable's other end is not listed"),
        (RECORDS[:-12], "line 18: this port's line is cut off"),
        (RECORDS.replace("2xNDR", "4xNDR", 1), "line 14: .* listed otherwise on line 18"),
        (RECORDS.replace("2xNDR", "4xZDR"), "line 14: the speed '4xZDR' is unknown"),
        (PORTS + PORTS.replace("SW  5  1", "SW  5  7"), "line 13: .* listed otherwise on line 4"),
        (LINK_INFO[: LINK_INFO.index("Switch")], "line 2: .* so the dump is cut off"),
    ],
)
def test_a_broken_dump_names_its_line(tmp_path, text, message):
    (tmp_path / "dump").write_text(text)
    with pytest.raises(simflow.InputError, match=message):
        simflow.read_topology(tmp_path / "dump")


def test_what_is_no_gpu_server_is_set_aside_and_counted(tmp_path):
    others = ["store1:mlx5_0", "ufm01:mlx5_0", "MT4129:ConnectX7", "Mellanox:Aggregation Node"]
    cables = [((name, 1), ("leaf01-0", port)) for port, name in enumerate(others, 20)]
    fabric = read_dump(tmp_path, [*small_site().cables(), *cables])
    assert fabric.servers == 16
    assert fabric.warnings[0].startswith(
        "Set aside: 1 adapter with no host name, 1 aggregation node, 1 fabric manager (ufm01), "
        "1 storage or other host (store1)."
    )
    assert "H100 GPUs (--gpu-type)" in fabric.warnings[1]
    assert read_dump(tmp_path, small_site().cables(), hosts="node[0009,0002]").servers == 2


@QUICK
@given(damaged(RECORDS) | damaged(PORTS) | damaged(LINK_INFO))
def test_a_damaged_dump_gives_a_fabric_or_a_clear_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "dump"
    fabric = result_or_clear_error(simflow.read_topology, path, data)
    assert fabric is None or simflow.summarize(fabric).servers in (1, 2)

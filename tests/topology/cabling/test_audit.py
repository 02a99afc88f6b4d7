import pytest

import simflow
from tests.sites import read_dump, small_site

CABLES = dict(small_site().cables())


def findings(folder, changes=None, speeds=None):
    cables = [(end, far) for end, far in (CABLES | (changes or {})).items() if far]
    summary = simflow.summarize(read_dump(folder, cables, speeds))
    return [(each.kind, each.where, each.cost_gbps) for each in summary.findings]


def test_even_cabling_has_no_finding(tmp_path):
    assert findings(tmp_path) == []


def test_findings_are_ranked_by_the_bandwidth_that_they_cost(tmp_path):
    # A leaf's 4 NICs of 400 Gbps fill its 4 uplinks, so each loss is a link's whole speed.
    gone = dict.fromkeys([("leaf02-0", 5), ("leaf02-0", 6), ("node0010:mlx5_1", 1)])
    speeds = {("node0001:mlx5_0", 1): "1xNDR", ("leaf04-1", 8): "2xNDR"}
    assert findings(tmp_path, gone, speeds) == [
        ("missing_uplink", "leaf02-0 to spine[01-02]", pytest.approx(800, rel=0.15)),
        ("missing_nic", "node0010:mlx5_1", pytest.approx(400, rel=0.15)),
        ("slow_link", "node0001:mlx5_0-leaf01-0:1", pytest.approx(300, rel=0.15)),
        ("slow_link", "leaf04-1:8-spine02:16", pytest.approx(200, rel=0.15)),
    ]


def test_an_uplink_that_no_nic_needs_costs_nothing(tmp_path):
    cables = [cable for cable in small_site(uplinks=8).cables() if cable[0] != ("leaf01-0", 5)]
    (finding,) = simflow.summarize(read_dump(tmp_path, cables)).findings
    assert finding.summary == "leaf01-0 has 7 of 8 uplinks: 3 of 4 to spine01."
    assert finding.cost_gbps == 0


def test_swapped_cables_are_on_the_wrong_rail(tmp_path):
    one, other = ("node0006:mlx5_0", 1), ("node0006:mlx5_1", 1)
    found = findings(tmp_path, {one: CABLES[other], other: CABLES[one]})
    assert sorted(each[:2] for each in found) == [
        ("wrong_rail", "node0006:mlx5_0-leaf02-1:2"),
        ("wrong_rail", "node0006:mlx5_1-leaf02-0:2"),
    ]


def test_an_uplink_on_the_wrong_spine_makes_an_uneven_bundle(tmp_path):
    found = findings(tmp_path, {("leaf03-0", 5): ("spine02", 40)})
    assert [each[:2] for each in found] == [("uneven_bundle", "leaf03-0 to spine01")]


def test_a_rail_that_a_whole_group_lacks_is_a_missing_switch(tmp_path):
    gone = {end: None for end, far in CABLES.items() if "leaf02-1" in (end[0], far[0])}
    kinds = [each[:2] for each in findings(tmp_path, gone)]
    assert kinds[0] == ("missing_switch", "node[0005-0008]")
    assert [kind for kind, _ in kinds[1:]] == ["missing_nic"] * 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gpus": 200, "family": "non-rail"},
        {"gpus": 1096, "oversubscription": 3},
        {"family": "rail-only"},
        {"planes": 2},
        {"dual_tor": True},
        {"dual_plane": True},
        {"nics_per_server": 2},
        {"nics_per_server": 16},
        {"sites": 2},
        {"gpus": 720, "gpu_type": "GB200"},
        {"gpus": 1160, "switch_ports": 24},
    ],
    ids=str,
)
def test_no_generated_design_has_a_finding(tmp_path, options):
    fabric = simflow.build_fabric(**{"gpus": 512, "switch_ports": 48} | options)
    simflow.write_topology(fabric, tmp_path / "topology")
    assert simflow.summarize(simflow.read_topology(tmp_path / "topology")).findings == []

"""What `simflow topo --topo` makes of edited files and unusual graphs."""

from pathlib import Path

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simflow
from simflow.topology.connectivity import switch_tiers
from simflow.topology.links import links_of
from tests.damage import QUICK
from tests.fabrics import of_wiring, wired
from tests.topology.test_generate import VARIED_OPTIONS

# Two servers of 8, with NVSwitches 16 and 17, on switch 18.
NVLINKS = [f"{gpu} {16 + gpu // 8} 2880Gbps 25ns 0" for gpu in range(16)]
NICS = [f"{gpu} 18 400Gbps 500ns 0" for gpu in range(16)]


@pytest.fixture
def check(cli):
    def run(links, header="19 8 2 1 {} H100\n16 17 18"):
        Path("topo").write_text("\n".join([header.format(len(links)), *links]))
        return cli("topo --topo topo --json")

    return run


def with_nic_11(*lines):
    return [*NVLINKS, *NICS[:11], *lines, *NICS[12:]]


def plain(*pairs):
    return [f"{a} {b} 200Gbps 1us 0" for a, b in pairs]


def test_an_even_fabric_has_no_notes(check):
    found = check(NVLINKS + NICS).json
    assert (found["gpus"], found["nics"], found["links"], found["warnings"]) == (16, 16, 32, [])


@pytest.mark.parametrize(
    ("links", "words"),
    [
        ([link for link in NVLINKS + NICS if not link.startswith("11 ")], "GPU 11 has no links"),
        (NVLINKS + NICS[:8], "GPUs 8-15 cannot reach GPUs 0-7"),
        (with_nic_11("11 18 400Gpbs 500ns 0"), "line 30: '400Gpbs' is not a link speed"),
        (with_nic_11("11 19 400Gbps 500ns 0"), "line 30: node 19 does not exist"),
        (with_nic_11("11 18 0Gbps 500ns 0"), "line 30: '0Gbps' is zero bandwidth"),
    ],
)
def test_a_broken_file_gets_one_error(check, links, words):
    outcome = check(links)
    (message,) = outcome.err.splitlines()
    assert words in message
    assert (outcome.code, outcome.out) == (2, "")


@pytest.mark.parametrize(
    ("links", "words"),
    [
        (with_nic_11(), "no NIC on GPU 11"),
        (with_nic_11("11 18 100Gbps 500ns 0"), "below the usual 400Gbps: 11-18 (100Gbps)"),
        (with_nic_11("11 18 400Gbps 5ms 0"), "above the usual 0.5us: 11-18 (5000us)"),
        (with_nic_11("11 18 400Gbps 500ns 0.001"), "11-18 (0.001)"),
        (with_nic_11(NICS[11], "18 11 400Gbps 500ns 0"), "parallel to an earlier one"),
        (["0 16 1440Gbps 25ns 0", *NVLINKS[1:], *NICS], "usual 2880Gbps: 0-16 (1440Gbps)"),
        (NVLINKS[:-1] + NICS, "does not join all the GPUs of server 1"),
        ([*NVLINKS, *NICS, "16 17 2880Gbps 25ns 0"], "NVLink joins GPUs 0-15"),
    ],
)
def test_a_fault_that_leaves_routes_gets_one_note(check, links, words):
    (note,) = check(links).json["warnings"]
    assert words in note


def test_a_switch_without_links_is_named(check):
    found = check(NVLINKS + NICS, "20 8 2 2 {} H100\n16 17 18 19").json
    assert found["warnings"] == ["No server reaches switch 19."]


def test_a_network_switch_listed_as_an_nvswitch_shows(check):
    found = check(NVLINKS + NICS, "19 8 2 1 {} H100\n18 17 16").json
    assert found["nvlink_domain"] == 16
    assert any("NVSwitches are listed first" in note for note in found["warnings"])


def test_servers_that_share_no_network_are_named(check):
    links = plain((0, 3), (1, 3), (1, 4), (2, 4))
    (note,) = check(links, "5 1 0 2 {} H100\n3 4").json["warnings"]
    assert "GPU 2 can reach GPU 0 only through" in note
    assert check(links + plain((0, 5), (2, 5)), "6 1 0 3 {} H100\n3 4 5").json["warnings"] == []


@pytest.mark.parametrize(
    ("header", "pairs", "intra", "nics"),
    [
        ("4 4 0 0 {} A800\n", [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)], "mesh", 0),
        ("4 4 0 0 {} A800", [(0, 1), (1, 2), (2, 3), (3, 0)], "mesh", 0),
        ("4 2 2 0 {} H100\n2 3", [(0, 2), (0, 3), (1, 2), (1, 3)], "switch", 0),
        ("3 2 0 1 {} H100\n2", [(0, 2), (1, 2)], "none", 2),
        ("7 2 2 1 {} H100\n4 5 6", [(0, 4), (1, 4), (2, 5), (3, 5), (4, 6), (5, 6)], "switch", 0),
        ("5 2 1 1 {} H100\n3 4", [(0, 3), (1, 3), (0, 4), (1, 4), (2, 4)], "switch", 3),
    ],
)
def test_a_server_may_have_no_switch_or_several(check, header, pairs, intra, nics):
    found = check(plain(*pairs), header).json
    assert (found["intra"], found["nics"], found["warnings"]) == (intra, nics, [])


@pytest.mark.parametrize(
    "options",
    [*VARIED_OPTIONS, {"gpu_type": "GB300"}, {"dual_plane": True}, {"template": "AlibabaHPN"}],
)
def test_a_generated_fabric_has_no_notes_on_its_wiring(options):
    fabric = simflow.build_fabric(48, **options)
    assert of_wiring(simflow.summarize(fabric))["warnings"] == list(fabric.warnings)


def test_a_long_chain_of_switches_takes_linear_time():
    last = 100_001
    links = [(0, 2), (1, last), *((node, node + 1) for node in range(2, last))]
    fabric = wired(2, 0, last - 1, [(a, b, 400, 1) for a, b in links], gpus_per_server=1)
    assert simflow.summarize(fabric).switches_per_tier == [2] * 50_000


@st.composite
def graphs(draw):
    gpus, nvswitches, switches = (draw(st.integers(least, 9)) for least in (2, 0, 0))
    nodes = gpus + nvswitches + switches
    chain = [(node, node + 1) for node in range(gpus - 1, draw(st.integers(0, nodes - 1)))]
    ends = st.lists(st.integers(0, nodes - 1), min_size=2, max_size=2, unique=True)
    links = [(a, b, 400, 1) for a, b in chain + draw(st.lists(ends, max_size=30))]
    return wired(gpus, nvswitches, switches, links, draw(st.integers(1, 4)))


@settings(QUICK, max_examples=150)
@given(graphs())
def test_any_graph_agrees_with_networkx(fabric):
    graph = simflow.to_networkx(fabric)
    in_servers = [node for node, kind in graph.nodes(data="kind") if kind != "switch"]
    hops = {
        node: hop for hop, layer in enumerate(nx.bfs_layers(graph, in_servers)) for node in layer
    }
    assert switch_tiers(fabric, links_of(fabric)).tolist() == [hops.get(n, -1) for n in graph]
    if set(range(fabric.gpus)) <= nx.node_connected_component(graph, 0):
        assert simflow.summarize(fabric).tiers == max(hops.values())
    else:
        with pytest.raises(simflow.InputError, match=r"has no links|cannot reach"):
            simflow.summarize(fabric)

"""Filled ports and the bill, against published builds and counts by hand."""

import random
from pathlib import Path

import numpy as np
import pytest

import simflow
from simflow.topology.fabric import NodeKind

# ISCA 2025, arXiv 2505.09343, Table 3. These two prices fit its costs.
DEEPSEEK_PRICES = """
[link.any]
switch_ports = 64
switch_usd = 83000
switch_fibre_usd = 504
nic_usd = 0
optic_usd = 0
twin_optic_usd = 0
copper_usd = 0
"""


def filled(gpus, prices=None, **options):
    return simflow.summarize(simflow.build_fabric(gpus, fill_ports=True, **options), prices)


@pytest.fixture
def quotes(tmp_path):
    def write(text):
        (tmp_path / "quotes.toml").write_text(text)
        return tmp_path / "quotes.toml"

    return write


@pytest.mark.parametrize(
    ("gpu_type", "ports", "gpus", "switches", "cables"),
    [  # NVIDIA's DGX SuperPOD reference architectures. H100's less the fabric managers' 4 cables.
        ("H100", 64, 248, [8, 4], 504),
        ("H100", 64, 504, [16, 8], 1016),
        ("H100", 64, 760, [24, 16], 1528),
        ("H100", 64, 1016, [32, 16], 2040),
        ("B200", 64, 512, [16, 8], 1024),
        ("B200", 64, 1024, [32, 16], 2048),
        ("B200", 64, 2048, [64, 32], 4096),
        ("B200", 64, 4096, [128, 128, 64], 12288),
        ("B200", 64, 8192, [256, 256, 128], 24576),
        ("B200", 64, 16384, [512, 512, 256], 49152),
        ("B300", 144, 576, [8, 4], 1152),
        ("B300", 144, 1152, [16, 8], 2304),
        ("B300", 144, 2304, [32, 18], 4608),
        ("B300", 144, 4608, [64, 36], 9216),
    ],
)
def test_superpods(gpu_type, ports, gpus, switches, cables):
    found = filled(gpus, gpu_type=gpu_type, switch_ports=ports)
    assert (found.switches_per_tier, found.bill.cables) == (switches, cables)
    assert (found.bill.switches, found.bisection_fraction) == (sum(switches), 1)


@pytest.mark.parametrize(
    ("gpus", "family", "switches", "millions"),
    [
        (2048, "rail", 96, 9),
        (16384, "rail-only", 768, 72),
        (65536, "rail", 5120, 491),
        (261632, "dragonfly", 16352, 1522),
    ],
)
def test_deepseeks_table_at_its_prices(gpus, family, switches, millions, quotes):
    fabric = simflow.build_fabric(gpus, fill_ports=True, family=family, switch_ports=64)
    bill = simflow.summarize(fabric, quotes(DEEPSEEK_PRICES)).bill
    assert bill.switches == switches
    assert bill.cost_usd == pytest.approx(millions * 1e6, rel=0.03)
    assert not any("rough" in note for note in bill.notes)


@pytest.mark.parametrize(
    ("ports", "switches", "optics", "saved"),
    [(64, (2560, 1536), (196608, 131072), 38), (128, (1280, 256), (196608, 65536), 77)],
)
def test_the_rail_only_papers_table(ports, switches, optics, saved):
    prices = Path(__file__).parents[2] / "workloads/studies/rail_only_prices.toml"
    domain = {"gpus_per_server": 256, "nics_per_server": 256, "switch_ports": ports}
    both = [filled(32768, prices, family=name, **domain).bill for name in ("rail", "rail-only")]
    assert tuple(bill.switches for bill in both) == switches
    assert tuple(bill.optics for bill in both) == optics
    assert round(100 * (1 - both[1].cost_usd / both[0].cost_usd)) == saved


def test_the_default_says_when_filling_saves_switches():
    options = {"planes": 4, "switch_ports": 512}
    plain = simflow.summarize(simflow.build_fabric(16384, **options))
    assert "384 switches would do in place of 1,280" in plain.warnings[0]
    assert (filled(16384, **options).switches, filled(16384, **options).warnings) == (384, [])
    assert simflow.summarize(simflow.build_fabric(2048, switch_ports=64)).warnings == []


def test_oversubscribed_leaves_are_full():
    # 48 ports down and 16 up: 32 leaves, whose 512 uplinks fill 8 spines.
    found = filled(1536, switch_ports=64, oversubscription=3)
    assert (found.switches_per_tier, found.oversubscription) == ([32, 8], 3)


def test_cores_with_spare_ports_serve_several_groups():
    # Two pods of 32 spines, with 4 uplinks each: 256 links fill 4 cores, and not 32.
    found = filled(2048, switch_ports=64, pod_gpus=1024, spine_oversubscription=8)
    assert (found.switches_per_tier, found.bisection_fraction) == ([64, 64, 4], 1 / 8)


@pytest.mark.parametrize("seed", range(60))
def test_any_filled_fabric_keeps_to_its_ports_with_even_bundles(seed):
    draw = random.Random(seed).choice
    sites, ports = draw([1, 1, 2]), draw([12, 16, 20, 32])
    options = {
        "family": draw(["rail", "non-rail", "rail-only"]),
        "oversubscription": draw([1, 1, 2, 3]),
        "spine_oversubscription": draw([1, 1, 3]),
        "tiers": draw([None, None, 3]),
        "sites": sites,
        **draw([{}, {"planes": 2}, {"dual_tor": True}]),
    }
    gpus = 4 * sites * draw(range(2, 30))
    fabric = simflow.build_fabric(
        gpus, gpus_per_server=4, switch_ports=ports, fill_ports=True, **options
    )
    ends = fabric.cables.ends
    assert np.bincount(ends.ravel())[fabric.node_kind == NodeKind.SWITCH].max() <= ports
    inner = (ends.min(axis=1) >= gpus) & (fabric.cables.latency_us < 1)
    pairs, cables = np.unique(ends[inner], axis=0, return_counts=True)
    assert all(len({*cables[pairs[:, 0] == low]}) == 1 for low in {*pairs[:, 0]})
    found = simflow.summarize(fabric)
    if sites == options["oversubscription"] == options["spine_oversubscription"] == 1:
        assert found.bisection_fraction == 1


def test_a_bill_by_hand():
    """16 leaves and 8 spines of 64 ports. The leaves' 1,024 ends and the spines' 512 take 768
    twin-port optics, and each NIC one optic of its own."""
    bill = filled(512, switch_ports=64).bill
    assert (bill.nics, bill.optics, bill.twin_port_optics) == (512, 512 + 768, 768)
    assert bill.cost_usd == 24 * 64 * 1090 + 512 * (1499 + 659) + 768 * 1399
    assert bill.power_kw == pytest.approx((24 * 747 + 512 * (24.9 + 8) + 768 * 17) / 1000)
    assert "rough" in bill.notes[0]


def test_copper_takes_no_optics_and_shared_nics_count_once():
    bill = filled(64, nics_per_server=2).bill
    assert (bill.nics, bill.cables, bill.copper_cables, bill.optics) == (16, 16, 16, 0)


def test_planes_are_lanes_of_the_same_parts():
    whole, split = filled(8192).bill, filled(8192, planes=4, switch_ports=512).bill
    assert (split.nics, split.cables) == (whole.nics, 4 * whole.cables)
    assert (split.switches, split.cost_usd) == (whole.switches, whole.cost_usd)


def test_quotes_replace_only_what_they_name(quotes):
    path = quotes("date = 2026-03-01\n[link.400Gbps]\ntwin_port = false\noptic_usd = 100\n")
    bill = filled(512, path, switch_ports=64).bill
    assert (bill.optics, bill.twin_port_optics) == (2048, 0)
    assert bill.cost_usd == 24 * 64 * 1090 + 512 * 1499 + 2048 * 100
    assert "prices of switches, NICs are rough" in bill.notes[0]


def test_a_speed_with_no_price_is_scaled_and_says_so():
    bill = filled(64, nic=1600).bill
    assert bill.items[0].cost_usd == 128 * 2 * 1400
    assert "1600G have no price" in " ".join(bill.notes)


def test_faults_do_not_change_the_bill_and_a_file_has_one(cli):
    built = cli("topo --gpus 1024 --fill-ports -o net --json").json["bill"]
    assert cli("topo --gpus 1024 --fill-ports --fail-fraction 10% --json").json["bill"] == built
    assert cli("topo --topo net --json").json["bill"]["items"] == built["items"]


def test_a_file_without_cables_has_no_bill(cli):
    Path("topology.conf").write_text("SwitchName=s0 Nodes=n[1-4]\n")
    assert cli("topo --topo topology.conf --json").json["bill"] is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "sets no price"),
        ("[link.400]\nswitch_usd = 5", "Add switch_ports"),
        ("[link.400]\noptic_usd = -1", "line 2: link.400.optic_usd is '-1'"),
        ("[link.400]\noptic_usd = nan", "finite"),
        ("[link.400]\noptics = 1", "line 2: unknown key"),
        ("[link.fast]\noptic_usd = 1", "not a link speed"),
        ("[link.400]\n[link.400G]", "second table"),
        ("format_version = 2", "upgrade simflow"),
    ],
)
def test_bad_quotes_get_one_error(cli, quotes, text, words):
    outcome = cli(f"topo --gpus 16 -o net --prices {quotes(text)}")
    assert (outcome.code, Path("net").exists()) == (2, False)
    assert "quotes.toml" in outcome.err
    assert words in outcome.err


def test_a_sweep_has_the_bill_and_plots_it(tmp_path, quotes):
    quotes("[link.any]\nnic_usd = 0")
    (matrix := tmp_path / "m.yaml").write_text(
        "spec: {collective: alltoall, size: 64M, gpus: 256, family: non-rail, fill_ports: true,\n"
        "  oversubscription: [1, 3], prices: quotes.toml}"
    )
    result = simflow.sweep(matrix, tmp_path / "out", html=True)
    for row in result.to_frame().itertuples():
        own = {"family": "non-rail", "oversubscription": row.oversubscription}
        bill = filled(256, tmp_path / "quotes.toml", **own).bill
        assert (row.switches, row.cables, row.optics) == (bill.switches, bill.cables, bill.optics)
        assert (row.cost_usd, row.power_kw) == (bill.cost_usd, bill.power_kw)
    assert "Speed against the network" in Path(result.html).read_text()
    quotes("[link.any]\nnic_usd = 1")
    assert simflow.sweep(matrix, tmp_path / "out").resumed == 0


def test_a_written_fabric_with_planes_keeps_its_bill(tmp_path):
    fabric = simflow.build_fabric(256, fill_ports=True, planes=4)
    simflow.write_topology(fabric, tmp_path / "net")
    read = simflow.read_topology(tmp_path / "net")
    assert simflow.summarize(read).bill == simflow.summarize(fabric).bill


def test_quotes_that_apply_to_nothing_are_named(quotes):
    notes = filled(256, quotes("[link.100]\nnic_usd = 5"), planes=4).bill.notes
    assert "parts are under [link.400]" in notes[0]

"""Where the icons and wires of a fabric's picture go, and its labels."""

from collections import defaultdict
from typing import NamedTuple

from simflow.report.text import total_speed
from simflow.topology.cabling.rails import LeafRow
from simflow.topology.summary import LAST_TIER, Bundle, FabricSummary, OutlineLayer
from simflow.units import counted

_MOST_ICONS = 8
_MOST_PLAIN_LEAVES = 64


class Icon(NamedTuple):
    centre_percent: float
    colour: int | None
    """Its network; None for a server, which is on all of them."""


def icons(count: int, networks: int | None = None) -> list[Icon]:
    """A few, which stand for that many switches or servers."""
    shown = min(count, _MOST_ICONS)
    return [
        Icon(
            round(100 * (index + 0.5) / shown, 2),
            index * min(networks, shown) // shown if networks else None,
        )
        for index in range(shown)
    ]


def wires(upper: list[Icon], lower: list[Icon]) -> list[tuple[Icon, Icon]]:
    return [(top, end) for top in upper for end in lower if end.colour in (None, top.colour)]


def marks(summary: FabricSummary) -> dict[int, list[int]]:
    """The numbers of each switch's findings."""
    numbers = defaultdict(list)
    for number, finding in enumerate(summary.findings, 1):
        for switch in finding.switches:
            numbers[switch].append(number)
    return dict(numbers)


def leaf_rows(rows: list[LeafRow], marked: dict[int, list[int]]) -> list[LeafRow]:
    """The first few, and all that have a finding."""
    shown, leaves = [], 0
    for row in rows:
        leaves += len(row.leaves)
        if leaves <= _MOST_PLAIN_LEAVES or any(leaf.node in marked for leaf in row.leaves):
            shown.append(row)
    return shown


def switches_label(layer: OutlineLayer, tiers: int) -> str:
    if tiers == 1:
        return counted(layer.switches, "switch", "switches")
    if layer.tier == LAST_TIER:
        return counted(layer.switches, "switch", "switches") + " above the third tier"
    nouns = [("leaf", "leaves"), ("spine", "spines"), ("core", "cores")]
    return counted(layer.switches, *nouns[layer.tier - 1])


def cables_label(bundle: Bundle) -> str:
    """`64 x 400Gbps = 25.6Tbps`."""
    total = total_speed(bundle.gbps)
    if bundle.cables == 1 or not bundle.is_uniform:
        return f"{counted(bundle.cables, 'cable')}, {total}"
    return f"{bundle.cables:,} x {total_speed(bundle.gbps / bundle.cables)} = {total}"

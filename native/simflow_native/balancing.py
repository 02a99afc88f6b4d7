"""Splits at each switch that follow the capacity left towards a leaf, all along the paths.

A switch's *outlook* is the capacity that it has at each hop ahead. It compares its next switches
hop by hop, the cables to them first, and weighs each by the hop at which that one falls furthest
short of the best. A maximum flow would miss a spine that has lost half its uplinks, since the rest
still carry all that one leaf can send.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Floats, Ints, Longs, Records, inlined, outlined, widened
from simflow_native.paths import LinkLoads, Walker, hops_between, list_next_hops, spread

HOPS_AHEAD = 8  # From leaf to leaf over five tiers.
SWITCH = np.dtype(
    [
        ("kind", "i8"),  # equal for twin leaves with equal speeds, towards which all splits agree
        ("weighed_in", "i8"),  # the period for which its weights and outlook hold
    ]
)
ARC = np.dtype([("gbps", "f8"), ("bundle_gbps", "f8")])
"""A bundle is all the cables to the same neighbour."""


class Balance(NamedTuple):
    walker: Walker
    switches: Records
    arcs: Records
    link_gbps: Floats
    outlook_gbps: Floats
    """Shaped (nodes, HOPS_AHEAD)."""
    period: Longs
    """Its number, which rises whenever the kind of target changes, and that kind."""
    found: Ints
    """Room to list the switches that have to be weighed."""


@outlined
def spread_by_capacity(balance: Balance, loads: LinkLoads, target: int) -> float:
    """Move all that was poured into the walker to `target`. Returns the longest latency."""
    walker, found, period, count, farthest = balance.walker, balance.found, balance.period, 0, 0
    if period[1] != balance.switches[target]["kind"]:
        period[0], period[1] = period[0] + 1, balance.switches[target]["kind"]
    for index in range(1, walker.wet[0] + 1):
        count = _note(balance, widened(walker.wet[index]), target, count)
    done = 0
    while done < count:
        node = widened(found[done])
        first = walker.nodes[node]["first_arc"]
        farthest = max(farthest, hops_between(walker, node, target))
        for choice in range(list_next_hops(walker, node, target)):
            neighbour = walker.arcs[walker.arcs[first + choice]["next_hop"]]["neighbour"]
            count = _note(balance, widened(neighbour), target, count)
        done += 1
    for distance in range(1, farthest + 1):
        for index in range(count):
            if hops_between(walker, widened(found[index]), target) == distance:
                _weigh(balance, widened(found[index]), target, distance)
    return spread(walker, loads, target)


@inlined
def _note(balance: Balance, node: int, target: int, count: int) -> int:
    """List a switch if its weights are stale. Returns the length of the list."""
    if balance.switches[node]["weighed_in"] == balance.period[0] or node == target:
        return count
    balance.switches[node]["weighed_in"], balance.found[count] = balance.period[0], node
    return count + 1


@inlined
def _weigh(balance: Balance, node: int, target: int, distance: int) -> None:
    """Set a switch's weights and outlook, once its next switches have theirs."""
    state, arcs, outlook = balance.walker.nodes[node], balance.walker.arcs, balance.outlook_gbps
    first, ahead = state["first_arc"], min(distance, HOPS_AHEAD)
    choices = list_next_hops(balance.walker, node, target)
    if distance == 1:
        for arc in range(first, state["end_arc"]):  # Those to the target's twins too.
            arcs[arc]["weight"] = balance.arcs[arc]["gbps"]
        outlook[node, 0] = balance.arcs[arcs[first]["next_hop"]]["bundle_gbps"]
        return
    for hop in range(ahead):
        best = 0.0
        for choice in range(choices):
            best = max(
                best, _capacity_gbps(balance, widened(arcs[first + choice]["next_hop"]), hop)
            )
        outlook[node, hop] = best
    total = 0.0
    for choice in range(choices):
        arc, left = widened(arcs[first + choice]["next_hop"]), 1.0
        for hop in range(ahead):
            left = min(left, _capacity_gbps(balance, arc, hop) / outlook[node, hop])
        cable = balance.arcs[arc]
        of_bundle = cable["gbps"] / cable["bundle_gbps"]
        total += left * of_bundle
        if distance == 2 and state["row"] >= 0:  # From leaf to leaf, this is the maximum flow.
            most_gbps = min(cable["bundle_gbps"], outlook[arcs[arc]["neighbour"], 0])
            arcs[arc]["weight"] = most_gbps * of_bundle
        else:
            arcs[arc]["weight"] = left * of_bundle
    outlook[node, 0] *= total


@inlined
def _capacity_gbps(balance: Balance, arc: int, hop: int) -> float:
    """What lies that many hops beyond an arc's own bundle."""
    if hop == 0:
        return float(balance.arcs[arc]["bundle_gbps"])
    return float(balance.outlook_gbps[balance.walker.arcs[arc]["neighbour"], hop - 1])

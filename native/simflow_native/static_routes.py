"""Routes by destination, as InfiniBand's: a switch has one output port for each NIC.

No table is stored. The port is a digit of the NIC's address, as `simflow.routing.static` explains.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Flags, Ints, Records, inlined, widened
from simflow_native.paths import LinkLoads, Walker, add_load, list_next_hops

SWITCH = np.dtype(
    [
        ("tier", "i4"),  # 0 for a leaf
        ("divider", "u4"),  # what the tiers below have used of an address
        ("down_divider", "u4"),  # the same, for choosing among switches of the tier below
        ("first_address", "i4"),  # of its own NICs, which have consecutive ones
        ("nics", "i4"),
    ]
)


class StaticRoutes(NamedTuple):
    walker: Walker
    """A switch's arcs are its first cable to each neighbour, then its second to each, and so on."""
    switches: Records
    is_first_cable: Flags
    """Per arc."""
    address: Ints
    """Per link, for those that are NICs."""


@inlined
def follow(static: StaticRoutes, loads: LinkLoads, node: int, nic: int, load: float) -> float:
    """Load the one path from a switch to the leaf of a NIC. Returns its latency."""
    target, address, latency = loads.links[nic]["head"], widened(static.address[nic]), 0.0
    while node != target:
        ports = ports_towards(static, node, target)
        arc = static.walker.arcs[arc_for(static, node, ports, address)]
        latency += add_load(loads, widened(arc["link"]), load)
        node = widened(arc["neighbour"])
    return latency


@inlined
def ports_towards(static: StaticRoutes, node: int, target: int) -> tuple[int, int]:
    """How many lie on shortest paths and, if they lead down, to how many switches. Otherwise 0."""
    arcs, first = static.walker.arcs, static.walker.nodes[node]["first_arc"]
    ports, below = list_next_hops(static.walker, node, target), 0
    neighbour = arcs[arcs[first]["next_hop"]]["neighbour"]
    if static.switches[neighbour]["tier"] < static.switches[node]["tier"]:
        while below < ports and static.is_first_cable[arcs[first + below]["next_hop"]]:
            below += 1
    return ports, below


@inlined
def arc_for(static: StaticRoutes, node: int, ports: tuple[int, int], address: int) -> int:
    """`ports` is what `ports_towards` last gave for this switch."""
    switch, (count, below) = static.switches[node], ports
    digits = _quotient(address, widened(switch["divider"]))
    if below > 1:  # Down to the switch that the destination's own leaf would climb to.
        digits = digits * below + _quotient(address, widened(switch["down_divider"])) % below
    port = digits - _quotient(digits, count) * count
    return widened(static.walker.arcs[static.walker.nodes[node]["first_arc"] + port]["next_hop"])


@inlined
def _quotient(number: int, divisor: int) -> int:
    """Unsigned, which spares the correction that Python's rounding needs."""
    return widened(np.uint64(number) // np.uint64(divisor)) if divisor > 1 else number

"""A dragonfly: groups of fully meshed switches, with direct links between every two groups.

As on Slingshot, a switch gives a quarter of its ports to NICs, about half to its group, and the
rest to other groups.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.topology.fabric import MAX_CABLES, Cables, NodeKind
from simflow.topology.options import Design
from simflow.topology.wiring import (
    Servers,
    cables_between,
    check_limit,
    intra_cables,
    mesh_cables,
    nic_cables,
    sorted_cables,
)
from simflow.units import counted

_FEWEST_PORTS = 4
_NOTED_DEVIATION = 0.1


@dataclass(frozen=True)
class Groups:
    count: int
    switches_each: int
    switch_ports: int
    local_links: int
    """Between two switches of a group."""
    global_links: int
    """Between two groups."""
    switch_of_nic: NDArray[np.int64] = field(compare=False)
    """Shaped (servers, their NICs)."""


def plan_groups(design: Design, servers: Servers) -> tuple[Groups, tuple[str, ...]]:
    """With warnings on where they are not what was asked for."""
    if (pod := design.servers_per_pod) and pod < servers.count and servers.count % pod:
        raise InputError(
            f"groups of {pod * servers.gpus_each:,} GPUs do not divide {servers.gpus:,}",
            "Change --pod-gpus or --gpus",
        )
    check_limit(servers.cable_count(leaf_sets=1), MAX_CABLES, "links")
    ports = design.switch_ports
    while not (groups := _groups(replace(design, switch_ports=ports), servers)):
        ports = 1 << ports.bit_length()
    warnings: tuple[str, ...] = ()
    if ports > design.switch_ports:
        cause = f"dragonfly of {design.switch_ports}-port switches cannot join these NICs"
        if not design.ports_may_grow:
            other = ", or change --pod-gpus" * bool(pod)
            raise InputError(f"a {cause}", f"Raise --switch-ports to {ports}{other}")
        warnings += (f"A {cause}, so these have {ports} ports (--switch-ports).",)
    asked, nics = design.oversubscription or 1, groups.switch_of_nic.size / groups.count
    if groups.count == 1:
        return groups, warnings + ("One group has no links to oversubscribe.",) * (asked > 1)
    if (
        abs((ratio := nics / (groups.count - 1) / groups.global_links) / asked - 1)
        > _NOTED_DEVIATION
    ):
        warnings += (
            f"With {counted(groups.global_links, 'link')} between two groups, the oversubscription "
            f"is {ratio:.3g}, the nearest to {asked:g} that whole links give.",
        )
    return groups, warnings


def _groups(design: Design, servers: Servers) -> Groups | None:
    """None if the switches are too small."""
    ports, nics = design.switch_ports, servers.count * servers.nics_each
    if ports < _FEWEST_PORTS:
        return None
    to_nics, most_each = ports // 4, ports // 2
    together = servers.nics_each if to_nics >= servers.nics_each else 1  # A server keeps to one.
    units, units_each = nics // together, to_nics // together
    if design.servers_per_pod:
        count = max(1, servers.count // design.servers_per_pod)
    else:
        count = -(-units // (units_each * most_each))
    each = -(-units // (units_each * count))
    global_ports = each * (ports - to_nics - (most_each - 1))
    if each > most_each or count - 1 > global_ports:
        return None
    wanted = min(global_ports, round(nics / count / (design.oversubscription or 1)))
    switch = np.arange(nics) // together * (count * each) // units
    return Groups(
        count,
        each,
        ports,
        local_links=(most_each - 1) // max(each - 1, 1),
        global_links=max(1, wanted // max(count - 1, 1)),
        switch_of_nic=switch.reshape(servers.count, -1),
    )


def wire_groups(servers: Servers, groups: Groups) -> tuple[NDArray[np.int8], Cables]:
    """As `wire`. The switches are numbered group by group."""
    count, each, cable = groups.count, groups.switches_each, servers.nic_cable
    among = groups.local_links * each * (each - 1) + groups.global_links * (count - 1)
    check_limit(servers.cable_count(leaf_sets=1) + count * among // 2, MAX_CABLES, "links")
    nvswitches = servers.count * servers.nvswitches_each
    switches = np.arange(count * each, dtype=np.int32) + servers.gpus + nvswitches
    by_group = switches.reshape(count, each)
    low, high = (ends.repeat(groups.local_links) for ends in np.triu_indices(each, 1))
    cables = sorted_cables(
        intra_cables(servers),
        nic_cables(servers, groups.switch_of_nic + switches[0]),
        cables_between(by_group[:, low], by_group[:, high], cable),
        mesh_cables(by_group, count, groups.global_links, cable),
    )
    kinds = np.array(list(NodeKind), np.int8)
    return np.repeat(kinds, [servers.gpus, nvswitches, len(switches)]), cables

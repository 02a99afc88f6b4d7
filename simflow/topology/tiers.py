"""How many leaves and spines a design needs, and which NICs share a leaf."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.names import Family
from simflow.topology.options import Design
from simflow.topology.shape import sizing_of, spine_load
from simflow.topology.wiring import CableType, Network, Servers, assign_leaves

Planned = tuple[Network, tuple[str, ...]]
"""A network, and warnings on where it is not what was asked for."""


def plan_network(design: Design, servers: Servers) -> Planned:
    if design.shape.template:
        return _from_template(design, servers)
    if servers.count * servers.nics_each <= design.switch_ports:
        return _one_tier(design, servers)
    return _two_tiers(design, servers)


def _from_template(design: Design, servers: Servers) -> Planned:
    shape, sizing = design.shape, sizing_of(design.shape)
    leaf_of_nic = assign_leaves(servers, shape.family, sizing.nics_per_leaf)
    uplink = servers.nic_cable._replace(gbps=sizing.uplink_gbps)
    if design.oversubscription is None:
        network = Network(shape, leaf_of_nic, sizing.spines // shape.planes, uplink)
        warnings: tuple[str, ...] = ()
    else:
        network, warnings = _with_spines(design, leaf_of_nic, uplink)
    if (load := spine_load(shape, network.leaves_per_set)) > sizing.leaves_per_spine:
        warnings += (
            f"The spines of {shape.template} take {sizing.leaves_per_spine} leaves; these are "
            f"larger, to take {load:,}.",
        )
    return network, warnings


def _one_tier(design: Design, servers: Servers) -> Planned:
    leaf_of_nic = assign_leaves(servers, Family.NON_RAIL, design.switch_ports)
    unused = (
        f"All {leaf_of_nic.size} NICs fit on one {design.switch_ports}-port switch, so "
        "--oversubscription has no effect. Lower --switch-ports to get two tiers."
    )
    warnings = (unused,) if (design.oversubscription or 1) > 1 else ()
    return Network(design.shape, leaf_of_nic, 0, servers.nic_cable), warnings


def _two_tiers(design: Design, servers: Servers) -> Planned:
    shape, ports = design.shape, design.switch_ports
    downlinks = ports // 2
    if shape.family is Family.NON_RAIL and downlinks >= servers.nics_each:
        downlinks -= downlinks % servers.nics_each  # Keep each server under one leaf.
    leaf_of_nic = assign_leaves(servers, shape.family, downlinks)
    sets_per_plane, nics = shape.leaf_sets // shape.planes, leaf_of_nic.size
    leaves = (int(leaf_of_nic.max()) + 1) * sets_per_plane
    if leaves <= ports:
        return _with_spines(design, leaf_of_nic, servers.nic_cable)
    least = max(math.sqrt(2 * nics * sets_per_plane), servers.nics_each * sets_per_plane, ports + 1)
    enough = 2 ** math.ceil(math.log2(least))
    if not design.ports_may_grow:
        raise InputError(
            f"{nics:,} NICs need {leaves:,} leaves, more than two tiers of {ports}-port switches "
            "can join",
            f"Raise --switch-ports to {enough}",
        )
    network, warnings = plan_network(replace(design, switch_ports=enough), servers)
    grown = (
        f"Two tiers of {ports}-port switches cannot join {nics:,} NICs, so these have {enough} "
        "ports (--switch-ports)."
    )
    return network, (grown, *warnings)


def _with_spines(design: Design, leaf_of_nic: NDArray[np.int64], uplink: CableType) -> Planned:
    """As many spines as give the fullest leaf the design's oversubscription."""
    wanted, nics = design.oversubscription or 1, int(np.bincount(leaf_of_nic.ravel()).max())
    non_blocking = nics * (design.nic_gbps / uplink.gbps)
    spines = max(1, round(non_blocking / wanted))
    rounded = (
        f"A leaf has {nics} NICs and {spines} uplinks, so the oversubscription is "
        f"{non_blocking / spines:.3g}, the nearest to {wanted:g} that whole links give."
    )
    warnings = () if math.isclose(non_blocking / spines, wanted) else (rounded,)
    return Network(design.shape, leaf_of_nic, spines, uplink), warnings

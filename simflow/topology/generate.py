"""A fabric from its options: how many switches it needs, and which NICs share a leaf."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.names import Family, Intra
from simflow.topology.dragonfly import plan_groups, wire_groups
from simflow.topology.fabric import Cables, Fabric, NodeKind, PartSizes
from simflow.topology.options import (
    Design,
    FabricOptions,
    design_of,
    simai_file_name,
    sizing_of,
    spine_load,
)
from simflow.topology.wiring import (
    CableType,
    LongLinks,
    Network,
    Pods,
    Servers,
    assign_leaves,
    wire,
)
from simflow.units import counted, divisors, format_speed

_NIC_PORTS_PER_LONG_LINK = 8

Planned = tuple[Network, tuple[str, ...]]
"""A network, and warnings on where it is not what was asked for."""
# SimAI's defaults, per cable.
NVLINK_LATENCY_US = 0.025
NETWORK_LATENCY_US = 0.5


def plan_network(design: Design, servers: Servers) -> Planned:
    rails = servers.nics_each if design.family is Family.RAIL_ONLY else 1
    # From here on, the NICs are those of one site, and of one rail if the rails are apart.
    site = replace(
        servers, count=servers.count // design.sites.count, nics_each=servers.nics_each // rails
    )
    long_links = _long_links(design, site, rails)
    if design.shape.template:
        network, warnings = _from_template(design, site)
    else:
        network, warnings = _from_switches(design, site, long_links.ports)
    if design.spine_oversubscription > 1 and not network.pods:
        warnings += (
            "This fabric has no third tier, so --spine-oversubscription has no effect. Give "
            "--pod-gpus or --tiers 3 to get one.",
        )
    return replace(network, long_links=long_links), warnings


def _long_links(design: Design, site: Servers, rails: int) -> LongLinks:
    sites, leaf_sets = design.sites, design.shape.leaf_sets
    if sites.count == 1:
        return LongLinks()
    if site.gpus % design.nvlink_domain:
        raise InputError(
            f"a site of {site.gpus:,} GPUs is not whole NVLink domains of {design.nvlink_domain}",
            "Change --gpus, --sites or --nvlink-domain",
        )
    apart = rails * leaf_sets
    usual = -(-site.count * site.nics_each // (_NIC_PORTS_PER_LONG_LINK * (sites.count - 1)))
    links = sites.links or usual * apart
    if links % apart:
        raise InputError(
            f"{apart} rails or planes cannot share {counted(links, 'link')} between sites evenly",
            f"Make --site-links a multiple of {apart}",
        )
    per_network = links // (rails * design.shape.planes)
    return LongLinks(sites.count, per_network, CableType(sites.link_gbps, sites.latency_us))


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


def _from_switches(design: Design, servers: Servers, long_ports: int) -> Planned:
    """Of the design's switches; failing that, of the next larger that are enough, if allowed."""
    if planned := _fewest_tiers(design, servers, long_ports):
        return planned
    enough = 1 << design.switch_ports.bit_length()
    while not (planned := _fewest_tiers(replace(design, switch_ports=enough), servers, long_ports)):
        enough *= 2
    load = f"{servers.count * servers.nics_each:,} NICs"
    if design.servers_per_pod:
        load += f" in pods of {design.servers_per_pod * servers.nics_each:,}"
    if long_ports:
        load += f" and {counted(long_ports, 'link')} to other sites"
    tiers = "two" if design.tiers == 2 else "three"
    cause = f"{tiers} tiers of {design.switch_ports}-port switches cannot join {load}"
    if not design.ports_may_grow:
        other = "--tiers" if design.tiers == 2 else "--pod-gpus" if design.servers_per_pod else ""
        raise InputError(cause, f"Raise --switch-ports to {enough}{other and f', or drop {other}'}")
    network, warnings = planned
    grown = f"T{cause[1:]}, so these have {enough} ports (--switch-ports)."
    return network, (grown, *warnings)


def _fewest_tiers(design: Design, servers: Servers, long_ports: int) -> Planned | None:
    """None if the switches are too small. The top tier keeps `long_ports` for other sites."""
    tried = [_one_tier, _two_tiers, _three_tiers]
    if design.tiers == 3 or (design.servers_per_pod or servers.count) < servers.count:
        tried = [_three_tiers]
    elif design.tiers == 2:
        tried = [_two_tiers]
    for network, warnings in filter(None, (each(design, servers, long_ports) for each in tried)):
        return replace(network, switch_ports=design.switch_ports), warnings
    return None


def _one_tier(design: Design, servers: Servers, long_ports: int) -> Planned | None:
    nics, ports = servers.count * servers.nics_each, design.switch_ports
    if nics + long_ports / design.shape.sets_per_plane > ports:
        return None
    which = " of a rail" if design.family is Family.RAIL_ONLY else " of a site" * bool(long_ports)
    unused = (
        f"All {nics} NICs{which} fit on one {ports}-port switch, so --oversubscription has no "
        "effect. Lower --switch-ports to get two tiers."
    )
    warnings = (unused,) if (design.oversubscription or 1) > 1 else ()
    leaf_of_nic = assign_leaves(servers, Family.NON_RAIL, ports)
    return Network(design.shape, leaf_of_nic, 0, servers.nic_cable), warnings


def _two_tiers(design: Design, servers: Servers, long_ports: int) -> Planned | None:
    network, warnings = _with_spines(design, _leaves(design, servers), servers.nic_cable)
    leaves = network.leaves_per_set * design.shape.sets_per_plane
    uplinks = network.spines_per_pod
    if design.fills_ports:
        for filled in _with_filled_spines(design, network):
            ports = leaves * filled.uplinks_per_leaf + long_ports
            if ports <= filled.spines_per_pod * design.switch_ports:
                return filled, warnings if filled.uplinks_per_leaf == uplinks else ()
        return None
    if not (spines := _fewest_tops(design, leaves, uplinks, long_ports)):
        return None
    if design.family is Family.RAIL_ONLY:  # Saving switches is its point.
        network = replace(network, spines_per_pod=spines, extra_uplinks=uplinks - spines)
    return network, warnings


def _three_tiers(design: Design, servers: Servers, long_ports: int) -> Planned | None:
    leaf_of_nic, leaves_per_pod = _leaves_in_pods(design, servers)
    network, warnings = _with_spines(design, leaf_of_nic, servers.nic_cable)
    leaves = leaves_per_pod * design.shape.sets_per_plane
    pods = -(-network.leaves_per_set // leaves_per_pod)
    for tried in _with_filled_spines(design, network) if design.fills_ports else [network]:
        spines = tried.spines_per_pod
        downlinks = leaves * tried.uplinks_per_leaf // spines
        below = "leaves" if downlinks == leaves else "links to leaves"
        uplinks, rounded = _uplinks("spine", downlinks, below, design.spine_oversubscription)
        if downlinks + uplinks > design.switch_ports:
            continue
        # Where a core has ports to spare, it serves the groups of several spines.
        for groups in divisors(spines) if design.fills_ports else [spines]:
            cores = _fewest_tops(design, pods * spines // groups, uplinks, long_ports / groups)
            if cores == 1 or (cores and groups == spines):
                notes = warnings if tried.uplinks_per_leaf == network.uplinks_per_leaf else ()
                third = Pods(leaves_per_pod, uplinks, cores, groups)
                return replace(tried, pods=third), notes + rounded
    return None


def _with_filled_spines(design: Design, network: Network) -> Iterator[Network]:
    """With more and more spines, each of which has as many cables from a leaf as every other.

    To keep them even, a leaf that is not full may get up to a full leaf's uplinks.
    """
    needed = network.spines_per_pod
    most = max(needed, _port_split(design, design.oversubscription or 1)[1])
    for spines in range(1, needed + 1):
        if (uplinks := -(-needed // spines) * spines) <= most:
            yield replace(network, spines_per_pod=spines, extra_uplinks=uplinks - spines)


def _fewest_tops(design: Design, below: int, uplinks: int, long_ports: float) -> int | None:
    """How many switches take `uplinks` from each of those below, and the long links."""
    for tops in divisors(uplinks) if design.fills_ports else range(1, uplinks + 1):
        if below * -(-uplinks // tops) + long_ports / tops <= design.switch_ports:
            return tops
    return None


def _port_split(design: Design, oversubscription: float) -> tuple[int, int]:
    """The most ports of a switch that lead down, and up."""
    ports = design.switch_ports
    if not design.fills_ports:
        return ports // 2, ports // 2
    up = max(1, math.floor(ports / (oversubscription + 1) + 1e-9))
    return min(ports - up, round(up * oversubscription)), up


def _leaves(design: Design, servers: Servers) -> NDArray[np.int64]:
    """`Network.leaf_of_nic`."""
    downlinks = _port_split(design, design.oversubscription or 1)[0]
    if design.family is Family.NON_RAIL and downlinks >= servers.nics_each:
        downlinks -= downlinks % servers.nics_each  # Keep each server under one leaf.
    return assign_leaves(servers, design.family, downlinks)


def _leaves_in_pods(design: Design, servers: Servers) -> tuple[NDArray[np.int64], int]:
    """`Network.leaf_of_nic` and `Pods.leaves_each`."""
    if design.servers_per_pod is None:
        leaves = max(
            1, _port_split(design, design.spine_oversubscription)[0] // design.shape.sets_per_plane
        )
        if design.family is Family.RAIL and leaves >= servers.nics_each:
            leaves -= leaves % servers.nics_each  # Keep all of a server's rails in one pod.
        if (leaf_of_nic := _leaves(design, servers)).max() >= leaves:
            return leaf_of_nic, leaves
    # Two pods where one would hold everything, or no traffic would cross the cores.
    size = min(design.servers_per_pod or -(-servers.count // 2), servers.count)
    in_pod = _leaves(design, replace(servers, count=size))
    leaves = int(in_pod.max()) + 1
    pod, server = np.divmod(np.arange(servers.count), size)
    return pod[:, None] * leaves + in_pod[server], leaves


def _with_spines(design: Design, leaf_of_nic: NDArray[np.int64], uplink: CableType) -> Planned:
    """As many spines as give the fullest leaf the design's oversubscription."""
    nics, speed_ratio = int(np.bincount(leaf_of_nic.ravel()).max()), design.nic_gbps / uplink.gbps
    spines, warnings = _uplinks("leaf", nics, "NICs", design.oversubscription or 1, speed_ratio)
    return Network(design.shape, leaf_of_nic, spines, uplink), warnings


def _uplinks(
    switch: str, downlinks: int, below: str, oversubscription: float, speed_ratio: float = 1
) -> tuple[int, tuple[str, ...]]:
    """A switch's uplinks, and a warning if whole links cannot give that oversubscription."""
    non_blocking = downlinks * speed_ratio
    uplinks = max(1, round(non_blocking / oversubscription))
    rounded = (
        f"A {switch} has {downlinks} {below} and {uplinks} uplinks, so the oversubscription is "
        f"{non_blocking / uplinks:.3g}, the nearest to {oversubscription:g} that whole links give."
    )
    return uplinks, () if math.isclose(non_blocking / uplinks, oversubscription) else (rounded,)


def build_fabric(gpus: int, **options: Unpack[FabricOptions]) -> Fabric:
    """Generate a fabric: by default, the GPU type's usual servers on a non-blocking rail network.

    Parameters
    ----------
    gpus : int
        The number of GPUs.
    **options
        The fabric flags of `simflow topo`, with underscores: `gpu_type`, `gpus_per_server`, `nic`,
        `oversubscription`, `tiers` and so on. A speed is in Gbps, or text such as `"50GB/s"`.

    Returns
    -------
    Fabric
        The GPUs, switches and cables.

    Raises
    ------
    InputError
        If an option is unknown or out of range, or the options contradict each other.

    Examples
    --------
    >>> import simflow
    >>> fabric = simflow.build_fabric(256, gpu_type="A100", nic=200)
    >>> fabric.servers, fabric.gpus_per_server
    (32, 8)
    """
    return fabric_of(design_of(gpus, options))


def default_fabric(gpus: int, options: FabricOptions) -> Fabric:
    """The smallest fabric that has at least `gpus` GPUs, with a warning that says what it is."""
    design = design_of(gpus, options, fill_servers=True)
    fabric = fabric_of(design)
    note = f"No topology was given, so this is a default fabric: {describe_design(design)}."
    return replace(fabric, warnings=(note, *fabric.warnings))


def describe_design(design: Design) -> str:
    servers = f"{counted(design.servers, 'server')} of {design.gpus_per_server} x "
    if design.servers == 1:
        return servers + design.gpu_type.name
    ports = "dual-port " if design.shape.dual_tor else ""
    sites = f", at {design.sites.count} sites" if design.sites.count > 1 else ""
    return (
        f"{servers}{design.gpu_type.name}, each with {design.nics_per_server} x {ports}"
        f"{format_speed(design.nic_gbps * design.shape.split)} {design.nic_kind} NICs on a "
        f"{design.shape} network{sites}"
    )


def fabric_of(design: Design) -> Fabric:
    servers = servers_of(design)
    if design.family is Family.DRAGONFLY:
        groups, warnings = plan_groups(design, servers)
        fabric = fabric_around(design, *wire_groups(servers, groups), warnings)
        parts = PartSizes(groups.switch_ports, ports_per_nic=1)
        return replace(fabric, switches_per_group=groups.switches_each, parts=parts)
    network, warnings = plan_network(design, servers)
    fabric, fewer = fabric_around(design, *wire(servers, network), warnings), None
    if network.switch_ports and network.spines_per_pod and not design.fills_ports:
        copies = np.count_nonzero(fabric.node_kind == NodeKind.SWITCH) // network.switches
        same = replace(design, switch_ports=network.switch_ports, ports_may_grow=False)
        with suppress(InputError):  # Even bundles may need larger switches.
            filled = plan_network(replace(same, fills_ports=True), servers)[0]
            fewer = int(copies * filled.switches) if filled.switches < network.switches else None
    shape = design.shape
    parts = PartSizes(network.switch_ports, shape.leaf_sets, fewer, shape.split > 1)
    return replace(fabric, parts=parts)


def servers_of(design: Design) -> Servers:
    is_mesh = design.intra is Intra.MESH and not design.gpu_type.sparse_mesh
    return Servers(
        count=design.servers,
        gpus_each=design.gpus_per_server,
        nics_each=design.nics_per_server,
        nvswitches_each=0 if is_mesh else 1,
        meshed=design.gpus_per_server if is_mesh else design.bridge,
        mesh_cable=None if is_mesh else CableType(design.bridge_link_gbps, NVLINK_LATENCY_US),
        intra_cable=CableType(design.intra_link_gbps, NVLINK_LATENCY_US),
        nic_cable=CableType(design.nic_gbps, NETWORK_LATENCY_US),
    )


def fabric_around(
    design: Design, node_kind: NDArray[np.int8], cables: Cables, warnings: tuple[str, ...]
) -> Fabric:
    shared = design.nics_per_server < design.gpus_per_server
    spans_servers = design.nvlink_domain > design.gpus_per_server
    pcie_notes = _pcie_note(design)
    return Fabric(
        node_kind=node_kind,
        cables=cables,
        gpus_per_server=design.gpus_per_server,
        gpu_type=design.gpu_type,
        nic_kind=design.nic_kind,
        intra=design.intra,
        shared_nics_per_server=design.nics_per_server if shared else None,
        nvlink_domain=design.nvlink_domain if spans_servers else None,
        pcie_gbps=design.pcie_gbps if pcie_notes else None,
        warnings=warnings + _line_rate_warning(design) + pcie_notes,
    )


def usual_file_name(design: Design) -> str:
    nic, gpu_name = format_speed(design.nic_gbps * design.shape.split), design.gpu_type.name
    name = simai_file_name(design.shape, design.gpus, design.gpus_per_server, nic, gpu_name)
    extras = {"Planes": design.shape.split, "Sites": design.sites.count}
    name += "_Filled" * design.fills_ports
    return name + "".join(f"_{count}{noun}" for noun, count in extras.items() if count > 1)


def _pcie_note(design: Design) -> tuple[str, ...]:
    nics = math.ceil(design.nics_per_server / design.gpus_per_server)
    gbps = nics * design.nic_gbps * design.shape.leaf_sets
    if design.gpus <= design.nvlink_domain or round(gbps, 9) <= design.pcie_gbps:
        return ()
    return (
        f"A GPU has {format_speed(gbps)} of NICs, but its PCIe link carries only "
        f"{format_speed(design.pcie_gbps)} of that. If yours is faster, give --pcie.",
    )


def _line_rate_warning(design: Design) -> tuple[str, ...]:
    gpu = design.gpu_type
    if design.intra_link_gbps != gpu.nvlink_line_rate or gpu.nvlink == gpu.nvlink_line_rate:
        return ()
    return (
        f"{format_speed(design.intra_link_gbps)} is the {gpu.name}'s NVLink line rate, but "
        f"--nvlink is what kernels can use, usually {format_speed(gpu.nvlink)}.",
    )

"""A fabric from its options."""

from dataclasses import replace
from typing import Unpack

from simflow.names import Intra
from simflow.topology.fabric import Fabric
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.topology.shape import simai_file_name
from simflow.topology.tiers import plan_network
from simflow.topology.wiring import CableType, Servers, wire
from simflow.units import counted, format_speed

# SimAI's defaults, per cable.
NVLINK_LATENCY_US = 0.025
NETWORK_LATENCY_US = 0.5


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
    is_mesh = design.intra is Intra.MESH
    servers = Servers(
        count=design.servers,
        gpus_each=design.gpus_per_server,
        nics_each=design.nics_per_server,
        nvswitches_each=0 if is_mesh else 1,
        is_mesh=is_mesh,
        intra_cable=CableType(design.intra_link_gbps, NVLINK_LATENCY_US),
        nic_cable=CableType(design.nic_gbps, NETWORK_LATENCY_US),
    )
    network, warnings = plan_network(design, servers)
    node_kind, cables = wire(servers, network)
    shared = design.nics_per_server < design.gpus_per_server
    spans_servers = design.nvlink_domain > design.gpus_per_server
    return Fabric(
        node_kind=node_kind,
        cables=cables,
        gpus_per_server=design.gpus_per_server,
        gpu_type=design.gpu_type,
        nic_kind=design.nic_kind,
        intra=design.intra,
        shared_nics_per_server=design.nics_per_server if shared else None,
        nvlink_domain=design.nvlink_domain if spans_servers else None,
        warnings=warnings + _line_rate_warning(design),
    )


def usual_file_name(design: Design) -> str:
    nic, gpu_name = format_speed(design.nic_gbps * design.shape.split), design.gpu_type.name
    name = simai_file_name(design.shape, design.gpus, design.gpus_per_server, nic, gpu_name)
    extras = {"Planes": design.shape.split, "Sites": design.sites.count}
    return name + "".join(f"_{count}{noun}" for noun, count in extras.items() if count > 1)


def _line_rate_warning(design: Design) -> tuple[str, ...]:
    gpu = design.gpu_type
    if design.intra_link_gbps != gpu.nvlink_line_rate or gpu.nvlink == gpu.nvlink_line_rate:
        return ()
    return (
        f"{format_speed(design.intra_link_gbps)} is the {gpu.name}'s NVLink line rate, but "
        f"--nvlink is what kernels can use, usually {format_speed(gpu.nvlink)}.",
    )

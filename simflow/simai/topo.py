"""The stand-in for SimAI's gen_Topo_Template.py."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from simflow.hardware.gpus import find_gpu_type
from simflow.simai.topo_flags import parse_flags
from simflow.simai.topo_request import Request, request_of
from simflow.topology.fabric import Fabric
from simflow.topology.links import links_of
from simflow.topology.simai_file import write_spelt_topology
from simflow.topology.simai_hardware import implied_fabric, link_warnings, unknown_type_warning
from simflow.topology.simai_links import write_spelt_links
from simflow.topology.wiring import wire


def fabric_for(arguments: Sequence[str]) -> Fabric:
    """The fabric in the file that gen_Topo_Template.py writes for these arguments."""
    return requested_fabric(request_of(parse_flags(arguments)))


def requested_fabric(request: Request) -> Fabric:
    node_kind, cables = wire(request.servers, request.network)
    fabric = implied_fabric(node_kind, cables, request.servers.gpus_each, request.gpu_name)
    unknown = [] if find_gpu_type(request.gpu_name) else [unknown_type_warning(request.gpu_name)]
    return replace(fabric, warnings=(*request.warnings, *unknown, *link_warnings(fabric)))


def write_requested(request: Request, fabric: Fabric) -> None:
    """Write the request's fabric into the working directory, with its values spelt as typed."""
    tier = links_of(fabric).tier[::2]
    write_link_lines = partial(write_spelt_links, fabric.cables.ends, request.link_properties, tier)
    write_spelt_topology(fabric, request.file_name, request.gpu_name, write_link_lines)

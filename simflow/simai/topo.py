"""The stand-in for SimAI's gen_Topo_Template.py.

It checks that script's flags, fills in its defaults, and builds and writes the same fabric.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from simflow.errors import InputError, quoted
from simflow.hardware.gpus import DEFAULT_GPU_TYPE, MAX_GPUS_PER_SERVER, GpuType, find_gpu_type
from simflow.names import Family, Template
from simflow.simai.topo_flags import FLAGS, FlagValues, parse_flags
from simflow.topology.fabric import MAX_GPUS, MAX_NODES, Fabric
from simflow.topology.formats.simai import (
    parse_delay_us,
    parse_error_rate,
    parse_rate_gbps,
    write_spelt_links,
    write_spelt_topology,
)
from simflow.topology.formats.simai_hardware import (
    implied_fabric,
    link_warnings,
    unknown_type_warning,
)
from simflow.topology.formats.simai_text import parse_whole
from simflow.topology.links import links_of
from simflow.topology.options import Shape, simai_file_name, sizing_of, spine_load, template_shape
from simflow.topology.wiring import CableType, Network, Servers, assign_leaves, wire
from simflow.units import counted, format_speed

T = TypeVar("T")


@dataclass(frozen=True)
class TopoRequest:
    """What the flags ask for, checked, with every default filled in."""

    servers: Servers
    network: Network
    gpu_name: str
    link_properties: tuple[str, str, str]
    """Rate, delay and error rate as typed, for the links of each `Tier`."""
    file_name: str
    warnings: tuple[str, ...]


def fabric_for(arguments: Sequence[str]) -> Fabric:
    """The fabric in the file that gen_Topo_Template.py writes for these arguments."""
    return requested_fabric(request_of(parse_flags(arguments)))


def request_of(values: FlagValues) -> TopoRequest:
    shape, warnings = _shape(values)
    flags = _Flags(values, shape)
    intra, nic = flags.cable("nvlink_bw", "nv_latency"), flags.cable("bandwidth", "latency")
    uplink = flags.cable("ap_bandwidth", "latency")
    servers = _servers(flags, intra.cable, nic.cable)
    network = _network(flags, shape, servers, uplink.cable)
    if "asw_switch_num" in flags.texts and flags.whole("asw_switch_num", 0) != network.leaves:
        leaves = counted(network.leaves, "leaf", "leaves")
        warnings.append(f"-asn has no effect: the other flags give {leaves}.")
    gpu_name = flags.word("gpu_type", lambda name: GpuType(name=name, nvlink=intra.cable.gbps).name)
    if "/" in (nic_speed := flags.texts["bandwidth"]):
        raise InputError(
            f"-bw {nic_speed} goes into the file's name, which cannot hold a /",
            f"Write {format_speed(nic.cable.gbps)}",
        )
    return TopoRequest(
        servers=servers,
        network=network,
        gpu_name=gpu_name,
        link_properties=(intra.text, nic.text, uplink.text),
        file_name=simai_file_name(shape, servers.gpus, servers.gpus_each, nic_speed, gpu_name),
        warnings=tuple(warnings),
    )


def requested_fabric(request: TopoRequest) -> Fabric:
    node_kind, cables = wire(request.servers, request.network)
    fabric = implied_fabric(node_kind, cables, request.servers.gpus_each, request.gpu_name)
    unknown = [] if find_gpu_type(request.gpu_name) else [unknown_type_warning(request.gpu_name)]
    return replace(fabric, warnings=(*request.warnings, *unknown, *link_warnings(fabric)))


def write_requested(request: TopoRequest, fabric: Fabric) -> None:
    """Write the request's fabric into the working directory, with its values spelt as typed."""
    tier = links_of(fabric).tier[::2]
    write_link_lines = partial(write_spelt_links, fabric.cables.ends, request.link_properties, tier)
    write_spelt_topology(fabric, request.file_name, request.gpu_name, write_link_lines)


class _SpeltCable(NamedTuple):
    cable: CableType
    text: str


class _Flags:
    """The flags' values, with errors that name the flag."""

    def __init__(self, values: FlagValues, shape: Shape) -> None:
        sizing = sizing_of(shape)
        defaults = {
            "gpu": sizing.gpus,
            "gpu_per_server": 8,
            "gpu_type": DEFAULT_GPU_TYPE,
            "nv_switch_per_server": 1,
            "nvlink_bw": "2880Gbps",
            "nv_latency": "0.000025ms",
            "latency": "0.0005ms",
            "bandwidth": format_speed(sizing.nic_gbps),
            "nics_per_aswitch": sizing.nics_per_leaf,
            "psw_switch_num": sizing.spines,
            "ap_bandwidth": format_speed(sizing.uplink_gbps),
            "asw_per_psw": sizing.leaves_per_spine,
            "error_rate": 0,
        }
        given = {name: value for name, value in values.items() if value is not None}
        self.texts = {name: str(value).strip() for name, value in (defaults | given).items()}

    def whole(self, name: str, least: int, most: int = MAX_NODES) -> int:
        return parse_whole(self.texts[name], FLAGS[name].short, least, most)

    def word(self, name: str, parse: Callable[[str], T]) -> T:
        """A value that goes into the file as typed, so it must be one that reads back."""
        text = self.texts[name]
        try:
            if len(text.split()) > 1:
                raise InputError(f"{quoted(text)} has a space", "Write it as one word")
            return parse(text)
        except InputError as error:
            cause = error.cause.removeprefix("name: ")
            raise InputError(f"{FLAGS[name].short}: {cause}", error.fix) from None

    def cable(self, rate: str, delay: str) -> _SpeltCable:
        cable = CableType(
            self.word(rate, parse_rate_gbps),
            self.word(delay, parse_delay_us),
            self.word("error_rate", parse_error_rate),
        )
        return _SpeltCable(cable, " ".join(self.texts[key] for key in (rate, delay, "error_rate")))


def _shape(values: FlagValues) -> tuple[Shape, list[str]]:
    rail, dual_tor, dual_plane = (bool(values[name]) for name in ("ro", "dt", "dp"))
    if values["topology"] is None:
        if dual_plane and not (rail and dual_tor):
            raise InputError("--dp needs a dual-ToR rail network", "Add --ro --dt, or drop --dp")
        return Shape(Family.RAIL if rail else Family.NON_RAIL, dual_tor, dual_plane), []
    shape = template_shape(Template.parse(str(values["topology"])), dual_tor, dual_plane)
    honoured = {"ro": shape.family is Family.RAIL, "dt": shape.dual_tor, "dp": shape.dual_plane}
    return shape, [
        f"--{name} has no effect: the template gives a {shape} network."
        for name, is_honoured in honoured.items()
        if values[name] and not is_honoured
    ]


def _servers(flags: _Flags, intra_cable: CableType, nic_cable: CableType) -> Servers:
    gpus, each = (
        flags.whole("gpu", 1, MAX_GPUS),
        flags.whole("gpu_per_server", 1, MAX_GPUS_PER_SERVER),
    )
    if gpus % each:
        raise InputError(
            f"-g {gpus} does not fill servers of {each} GPUs",
            f"Use -g {gpus - gpus % each + each}, or a -gps that divides {gpus}",
        )
    return Servers(
        count=gpus // each,
        gpus_each=each,
        nics_each=each,
        nvswitches_each=flags.whole("nv_switch_per_server", 0),
        intra_cable=intra_cable,
        nic_cable=nic_cable,
    )


def _network(flags: _Flags, shape: Shape, servers: Servers, uplink_cable: CableType) -> Network:
    spines = flags.whole("psw_switch_num", 0)
    if spines % shape.planes:
        raise InputError(f"two planes cannot share -psn {spines} evenly", "Give an even number")
    leaf_of_nic = assign_leaves(servers, shape.family, flags.whole("nics_per_aswitch", 1))
    network = Network(shape, leaf_of_nic, spines // shape.planes, uplink_cable)
    # With no spines, servers meet only under a leaf, and rails only through NVSwitches.
    rails_meet = shape.family is Family.RAIL and servers.nvswitches_each > 0
    if not spines and network.leaves_per_set > (servers.nics_each if rails_meet else 1):
        raise InputError("with no spines, some GPUs have no route to others", "Raise -psn or -npa")
    load, capacity = spine_load(shape, network.leaves_per_set), flags.whole("asw_per_psw", 1)
    if load > capacity:
        raise InputError(
            f"{servers.gpus:,} GPUs need {load:,} leaves under a spine, and -app allows {capacity}",
            f"Raise -app to {load}, raise -npa, or lower -g",
        )
    return network

"""The options that describe a fabric, their defaults, and SimAI's templates."""

import math
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, TypedDict

from pydantic import Field

from simflow.errors import InputError
from simflow.hardware.gpus import (
    DEFAULT_GPU_TYPE,
    MAX_GPUS_PER_SERVER,
    MAX_NICS_PER_SERVER,
    Architecture,
    GpuType,
    load_gpu_type,
)
from simflow.hardware.validation import Ratio, Record, SpeedGbps
from simflow.names import Family, Intra, NicKind, Template, flag
from simflow.topology.fabric import MAX_CABLES, MAX_GPUS
from simflow.units import counted

USUAL_SWITCH_PORTS = 128
USUAL_DRAGONFLY_PORTS = 64  # As Slingshot has.
USUAL_SITE_KM = 10
FIBRE_US_PER_KM = 5
_PAYLOAD_SHARE_OF_NIC = 0.96  # As NCCL budgets it: a PCIe link of 48 GB/s fills a NIC of 400Gbps.
MAX_PLANES = 8
MAX_SITES = 64
MAX_SITE_KM = 40_000


@dataclass(frozen=True)
class Shape:
    family: Family
    dual_tor: bool = False
    """Each NIC has two ports, cabled to the same place in two sets of leaves."""
    dual_plane: bool = False
    """Each of the two sets of leaves has spines of its own."""
    template: Template | None = None
    split: int = 1
    """Each NIC is split into this many ports, each on a network of its own."""

    @property
    def leaf_sets(self) -> int:
        return 2 if self.dual_tor else self.split

    @property
    def planes(self) -> int:
        return 2 if self.dual_plane else self.split

    @property
    def sets_per_plane(self) -> int:
        return self.leaf_sets // self.planes

    def __str__(self) -> str:
        doubled = " dual-plane" if self.dual_plane else " dual-ToR" if self.dual_tor else ""
        planes = f" {self.split}-plane" if self.split > 1 else doubled
        return f"{self.family}{planes} {self.template or ''}".rstrip()


@dataclass(frozen=True)
class Sizing:
    """The figures that a template sets, with the values of SimAI's generator without one."""

    gpus: int = 32
    nic_gbps: float = 400
    uplink_gbps: float = 400
    nics_per_leaf: int = 64
    spines: int = 64
    leaves_per_spine: int = 64


def template_shape(template: Template, dual_tor: bool, dual_plane: bool) -> Shape:
    """A template's shape, which follows `dual_tor` and `dual_plane` only where it has a choice."""
    return {
        Template.SPECTRUM_X: Shape(Family.RAIL, False, False, template),
        Template.ALIBABA_HPN: Shape(Family.RAIL, True, dual_plane, template),
        Template.DCN_PLUS: Shape(Family.NON_RAIL, dual_tor, False, template),
    }[template]


def sizing_of(shape: Shape) -> Sizing:
    sizing = {
        None: Sizing(),
        Template.SPECTRUM_X: Sizing(gpus=4096),
        Template.ALIBABA_HPN: Sizing(gpus=15360, spines=120, leaves_per_spine=240 // shape.planes),
        Template.DCN_PLUS: Sizing(gpus=512, spines=8, leaves_per_spine=8),
    }[shape.template]
    if shape.template and shape.dual_tor:
        return replace(sizing, nic_gbps=200, nics_per_leaf=128)
    return sizing


def spine_load(shape: Shape, leaves_per_set: int) -> int:
    """The leaves that SimAI counts against `leaves_per_spine`: on rails, those of one set only."""
    return leaves_per_set * (1 if shape.family is Family.RAIL else shape.leaf_sets)


def simai_file_name(shape: Shape, gpus: int, gpus_per_server: int, nic: str, gpu_name: str) -> str:
    size, hardware = f"{gpus}g_{gpus_per_server}gps", f"{nic}_{gpu_name}"
    tors = "DualToR" if shape.dual_tor else "SingleToR"
    if shape.template is Template.DCN_PLUS:
        return f"{shape.template}{tors}_{size}_{hardware}"
    if shape.family is Family.DRAGONFLY:
        return f"Dragonfly_{size}_{hardware}"
    if shape.family is Family.RAIL_ONLY:
        return f"Rail_Only_{size}_{tors}{'_DualPlane' * shape.dual_plane}_{hardware}"
    if shape.family is Family.NON_RAIL:
        return f"No_Rail_Opti_{size}_{tors}{'_DualPlane' * shape.dual_plane}_{hardware}"
    if shape.dual_tor:
        planes = "DualPlane" if shape.dual_plane else "SinglePlane"
        return f"{shape.template or 'Rail_Opti'}_{size}_{tors}_{planes}_{hardware}"
    return f"{shape.template or 'Rail_Opti_SingleToR'}_{size}_{hardware}"


class FabricOptions(TypedDict, total=False):
    """What is left out or None comes from the GPU type's usual server.

    Speeds are Gbps, or text such as `50GB/s`.
    """

    gpu_type: str | PathLike[str] | None
    gpus_per_server: int | None
    nics_per_server: int | None
    nic: float | str | None
    nic_kind: str | None
    nvlink: float | str | None
    intra: str | None
    pcie: float | str | None
    bridge: int | None
    nvlink_domain: int | None
    switch_ports: int | None
    fill_ports: bool | None
    oversubscription: float | str | None
    tiers: int | None
    pod_gpus: int | None
    spine_oversubscription: float | str | None
    family: str | None
    planes: int | None
    dual_tor: bool | None
    dual_plane: bool | None
    template: str | None
    sites: int | None
    site_links: int | None
    site_link_speed: float | str | None
    site_km: float | None
    site_latency_us: float | None


class _Given(Record):
    gpus: int = Field(ge=1, le=MAX_GPUS)
    gpus_per_server: int | None = Field(default=None, ge=1, le=MAX_GPUS_PER_SERVER)
    nics_per_server: int | None = Field(default=None, ge=1, le=MAX_NICS_PER_SERVER)
    nic: SpeedGbps | None = None
    nic_kind: NicKind | None = None
    nvlink: SpeedGbps | None = None
    intra: Intra | None = None
    pcie: SpeedGbps | None = None
    bridge: int | None = Field(default=None, ge=1, le=MAX_GPUS_PER_SERVER)
    nvlink_domain: int | None = Field(default=None, ge=1, le=MAX_GPUS)
    switch_ports: int | None = Field(default=None, ge=2, le=MAX_GPUS)
    fill_ports: bool = False
    oversubscription: Ratio | None = Field(default=None, ge=1, le=MAX_GPUS)
    tiers: int | None = Field(default=None, ge=2, le=3)
    pod_gpus: int | None = Field(default=None, ge=1, le=MAX_GPUS)
    spine_oversubscription: Ratio | None = Field(default=None, ge=1, le=MAX_GPUS)
    family: Family | None = None
    planes: int = Field(default=1, ge=1, le=MAX_PLANES)
    dual_tor: bool = False
    dual_plane: bool = False
    template: Template | None = None
    sites: int = Field(default=1, ge=1, le=MAX_SITES)
    site_links: int | None = Field(default=None, ge=1, le=MAX_CABLES)
    site_link_speed: SpeedGbps | None = None
    site_km: float | None = Field(default=None, gt=0, le=MAX_SITE_KM)
    site_latency_us: float | None = Field(default=None, gt=0, le=MAX_SITE_KM * FIBRE_US_PER_KM)


@dataclass(frozen=True)
class Sites:
    """Alike sites, each joined to every other."""

    count: int
    links: int | None
    """Between two sites. None leaves it to their size."""
    link_gbps: float
    latency_us: float


@dataclass(frozen=True)
class Design:
    """Fabric options with every default filled in."""

    gpus: int
    gpu_type: GpuType
    gpus_per_server: int
    nics_per_server: int
    nic_gbps: float
    """Of one port, where a NIC has several."""
    nic_kind: NicKind
    intra: Intra
    intra_link_gbps: float
    """Of one link: to the server's switch, or to one peer in a mesh."""
    bridge: int
    """How many PCIe cards an NVLink bridge joins."""
    bridge_link_gbps: float
    pcie_gbps: float
    """What a GPU's NICs can get of its PCIe link together, as their line rate."""
    nvlink_domain: int
    switch_ports: int
    ports_may_grow: bool
    """Whether larger switches may be used where these are not enough."""
    oversubscription: float | None
    """None leaves it to the template, and is otherwise 1."""
    tiers: int | None
    """None for the fewest that fit."""
    servers_per_pod: int | None
    spine_oversubscription: float
    shape: Shape
    sites: Sites
    fills_ports: bool = False

    @property
    def family(self) -> Family:
        return self.shape.family

    @property
    def servers(self) -> int:
        return self.gpus // self.gpus_per_server


def design_of(gpus: int, options: FabricOptions, fill_servers: bool = False) -> Design:
    """Check the options. `fill_servers` rounds `gpus` up to whole servers instead of refusing."""
    values: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    gpu = load_gpu_type(str(values.pop("gpu_type", DEFAULT_GPU_TYPE)))
    given = _Given(gpus=gpus, **values)
    server_size = given.gpus_per_server or gpu.gpus_per_server
    gpus_per_server = min(server_size, given.gpus)
    whole_servers = -(-given.gpus // gpus_per_server) * gpus_per_server
    if whole_servers != given.gpus and not fill_servers:
        raise InputError(
            f"{given.gpus:,} GPUs do not fill servers of {gpus_per_server}",
            f"Use {whole_servers - gpus_per_server} or {whole_servers}, or set --gpus-per-server",
        )
    intra = given.intra or gpu.intra
    bridge = _bridge(given, gpu, intra, gpus_per_server)
    gbps = nvlink_gbps = given.nvlink or gpu.nvlink
    if intra is Intra.PCIE:
        gbps = given.pcie or (given.nvlink if bridge == 1 else None) or gpu.pcie
    elif intra is Intra.MESH and not gpu.sparse_mesh:
        if gpu.architecture is Architecture.VOLTA and given.gpus <= 4:
            server_size = min(server_size, 4)  # Its server of 8 is two fully wired boards.
        gbps /= max(1, server_size - 1)  # It is wired for the whole server, whoever takes part.
    usual_nics = max(1, gpu.nics_per_server * gpus_per_server // gpu.gpus_per_server)
    shape = _shape(given)
    usual_nic_gbps = sizing_of(shape).nic_gbps if shape.template else gpu.nic / shape.leaf_sets
    port_gbps = given.nic / shape.split if given.nic else usual_nic_gbps
    usual_ports = USUAL_DRAGONFLY_PORTS if shape.family is Family.DRAGONFLY else USUAL_SWITCH_PORTS
    return Design(
        gpus=whole_servers,
        gpu_type=gpu,
        gpus_per_server=gpus_per_server,
        nics_per_server=given.nics_per_server or usual_nics,
        nic_gbps=port_gbps,
        nic_kind=given.nic_kind or gpu.nic_kind,
        intra=intra,
        intra_link_gbps=gbps,
        bridge=bridge,
        bridge_link_gbps=nvlink_gbps / max(1, bridge - 1),
        pcie_gbps=_pcie_gbps(given, gpu, port_gbps * shape.leaf_sets),
        nvlink_domain=_nvlink_domain(given, gpu, intra, gpus_per_server),
        switch_ports=given.switch_ports or usual_ports,
        ports_may_grow=given.switch_ports is None and given.pod_gpus is None,
        oversubscription=given.oversubscription,
        tiers=given.tiers,
        servers_per_pod=_servers_per_pod(given, gpus_per_server),
        spine_oversubscription=given.spine_oversubscription or 1,
        shape=shape,
        sites=_sites(given, whole_servers // gpus_per_server, port_gbps),
        fills_ports=given.fill_ports,
    )


def usual_gpus(template: str) -> int:
    """The size of a template's cluster, where none is given."""
    return sizing_of(template_shape(Template.parse(template), False, False)).gpus


def _bridge(given: _Given, gpu: GpuType, intra: Intra, gpus_per_server: int) -> int:
    if given.bridge is None:
        return math.gcd(gpu.bridge, gpus_per_server) if intra is Intra.PCIE else 1
    if given.bridge > 1 and intra is not Intra.PCIE:
        raise InputError("--bridge joins PCIe cards", "Add --intra pcie, or drop it")
    if gpus_per_server % given.bridge:
        raise InputError(
            f"bridges of {given.bridge} cannot join a server's {counted(gpus_per_server, 'GPU')}",
            f"Make --bridge a divisor of {gpus_per_server}",
        )
    return given.bridge


def _pcie_gbps(given: _Given, gpu: GpuType, nic_gbps: float) -> float:
    """A GPU type's own NICs are never too fast for it, whatever its `pcie` says."""
    if given.pcie:
        return round(given.pcie / _PAYLOAD_SHARE_OF_NIC, 9)
    own_gbps = gpu.nic * math.ceil(gpu.nics_per_server / gpu.gpus_per_server)
    gbps = max(round(gpu.pcie / _PAYLOAD_SHARE_OF_NIC, 9), own_gbps)
    if gpu.fastest_pcie and nic_gbps > gbps:
        return max(gbps, round(gpu.fastest_pcie / _PAYLOAD_SHARE_OF_NIC, 9))
    return gbps


def _shape(given: _Given) -> Shape:
    dual_tor = given.dual_tor or given.dual_plane
    if given.family is Family.DRAGONFLY:
        of_trees = {
            "--tiers": given.tiers,
            "--spine-oversubscription": given.spine_oversubscription,
            "--planes": given.planes > 1,
            "--dual-plane" if given.dual_plane else "--dual-tor": dual_tor,
            "--sites": given.sites > 1,
        }
        for option in (option for option, is_given in of_trees.items() if is_given):
            cause = f"a dragonfly is one network with no spines, so {option} cannot apply"
            raise InputError(cause, "Drop it, or choose another --family")
    if given.template is None:
        if dual_tor and given.planes > 1:
            other = "--dual-plane" if given.dual_plane else "--dual-tor"
            raise InputError(f"--planes and {other} both set a NIC's ports", "Drop one")
        return Shape(given.family or Family.RAIL, dual_tor, given.dual_plane, split=given.planes)
    shape = template_shape(given.template, dual_tor, given.dual_plane)
    conflicts = {
        "--family": given.family not in (None, shape.family),
        "--dual-plane": given.dual_plane and not shape.dual_plane,
        "--dual-tor": given.dual_tor and not shape.dual_tor,
        "--switch-ports": given.switch_ports is not None,
        "--fill-ports": given.fill_ports,
        "--tiers": given.tiers == 3,
        "--pod-gpus": given.pod_gpus is not None,
        "--spine-oversubscription": given.spine_oversubscription is not None,
        "--planes": given.planes > 1,
    }
    for option, is_conflict in conflicts.items():
        if is_conflict:
            raise InputError(
                f"--template sets up a {shape} network and its switches, so {option} cannot apply",
                "Drop one",
            )
    return shape


def _servers_per_pod(given: _Given, gpus_per_server: int) -> int | None:
    if given.pod_gpus is None:
        return None
    if given.tiers == 2:
        raise InputError("pods need three tiers, but --tiers is 2", "Drop --tiers or --pod-gpus")
    if given.pod_gpus % gpus_per_server:
        raise InputError(
            f"a pod of {counted(given.pod_gpus, 'GPU')} is not whole servers of {gpus_per_server}",
            f"Make --pod-gpus a multiple of {gpus_per_server}",
        )
    return given.pod_gpus // gpus_per_server


def _sites(given: _Given, servers: int, port_gbps: float) -> Sites:
    stated = sorted(name for name in given.model_fields_set if name.startswith("site_"))
    if stated and "sites" not in given.model_fields_set:
        raise InputError(f"{flag(stated[0])} is about links between sites", "Add --sites N")
    if given.site_km and given.site_latency_us:
        raise InputError("--site-km and --site-latency-us both set the latency", "Drop one")
    if servers % given.sites:
        raise InputError(
            f"{given.sites} sites cannot share {counted(servers, 'server')} evenly",
            "Change --gpus or --sites",
        )
    latency_us = given.site_latency_us or (given.site_km or USUAL_SITE_KM) * FIBRE_US_PER_KM
    return Sites(given.sites, given.site_links, given.site_link_speed or port_gbps, latency_us)


def _nvlink_domain(given: _Given, gpu: GpuType, intra: Intra, gpus_per_server: int) -> int:
    domain = given.nvlink_domain
    if domain is None:
        usual = (gpu.nvlink_domain or 0) if intra is Intra.SWITCH else 0
        return max(1, usual // max(gpu.gpus_per_server, gpus_per_server)) * gpus_per_server
    if domain >= given.gpus == gpus_per_server:
        return gpus_per_server
    if domain % gpus_per_server:
        raise InputError(
            f"an NVLink domain of {counted(domain, 'GPU')} is not whole servers of "
            f"{gpus_per_server}",
            f"Make --nvlink-domain a multiple of {gpus_per_server}",
        )
    if domain > gpus_per_server and intra is not Intra.SWITCH:
        raise InputError(f"--intra {intra} cannot span servers", "Drop --nvlink-domain")
    return domain

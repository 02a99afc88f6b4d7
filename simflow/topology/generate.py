"""Rail-optimised and non-rail fabrics, of one tier or two.

Nodes and cables are numbered as SimAI's generator numbers them. Each leaf has one cable to each
spine, because SimAI uses only one of several cables between the same two switches.
"""

import math
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simflow.errors import InputError
from simflow.names import Family, Intra
from simflow.topology.fabric import MAX_CABLES, Cables, Fabric, NodeKind
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.units import counted, format_speed

# SimAI's defaults, per cable.
NVLINK_LATENCY_US = 0.025
NETWORK_LATENCY_US = 0.5


@dataclass(frozen=True)
class _Tiers:
    leaf_of_nic: NDArray[np.int64]
    """Shaped (servers, NICs per server)."""
    spines: int
    warnings: tuple[str, ...] = ()

    @property
    def leaves(self) -> int:
        return int(self.leaf_of_nic.max()) + 1


def build_fabric(gpus: int, **options: Unpack[FabricOptions]) -> Fabric:
    """A fabric of `gpus` GPUs, by default in their usual servers on a non-blocking rail network."""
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
    return (
        f"{servers}{design.gpu_type.name}, each with {design.nics_per_server} x "
        f"{format_speed(design.nic_gbps)} {design.nic_kind} NICs on a {design.family} network"
    )


def fabric_of(design: Design) -> Fabric:
    _check_size(design)
    tiers = _arrange_tiers(design)
    nvswitches = 0 if design.intra is Intra.MESH else design.servers
    first_leaf = design.gpus + nvswitches
    leaves = first_leaf + np.arange(tiers.leaves)
    spines = first_leaf + tiers.leaves + np.arange(tiers.spines)
    cables = _joined(
        _intra_cables(design),
        _nic_cables(design, first_leaf + tiers.leaf_of_nic),
        _cables(leaves[:, None], spines, design.nic_gbps, NETWORK_LATENCY_US),
    )
    shared = design.nics_per_server < design.gpus_per_server
    spans_servers = design.nvlink_domain > design.gpus_per_server
    return Fabric(
        node_kind=np.repeat(
            np.array(list(NodeKind), np.int8), [design.gpus, nvswitches, len(leaves) + len(spines)]
        ),
        cables=cables,
        gpus_per_server=design.gpus_per_server,
        gpu_type=design.gpu_type,
        nic_kind=design.nic_kind,
        intra=design.intra,
        shared_nics_per_server=design.nics_per_server if shared else None,
        nvlink_domain=design.nvlink_domain if spans_servers else None,
        warnings=tiers.warnings + _line_rate_warning(design),
    )


def simai_file_name(design: Design) -> str:
    size = f"{design.gpus}g_{design.gpus_per_server}gps"
    hardware = f"{format_speed(design.nic_gbps)}_{design.gpu_type.name}"
    if design.family is Family.RAIL:
        return f"Rail_Opti_SingleToR_{size}_{hardware}"
    return f"No_Rail_Opti_{size}_SingleToR_{hardware}"


def _check_size(design: Design) -> None:
    intra_cables = design.gpus
    if design.intra is Intra.MESH:
        intra_cables = design.gpus * (design.gpus_per_server - 1) // 2
    nics = design.servers * design.nics_per_server
    cables = intra_cables + max(nics, design.gpus) + nics
    if cables > MAX_CABLES:
        raise InputError(
            f"this fabric has about {cables:,} links, over the limit of {MAX_CABLES:,}",
            "Use fewer GPUs or NICs",
        )


def _arrange_tiers(design: Design) -> _Tiers:
    nics_per_server, ports = design.nics_per_server, design.switch_ports
    server, nic = np.indices((design.servers, nics_per_server))
    if server.size <= ports:
        unused = (
            f"All {server.size} NICs fit on one {ports}-port switch, so --oversubscription has no "
            "effect. Lower --switch-ports to get two tiers."
        )
        return _Tiers(np.zeros_like(server), 0, (unused,) if design.oversubscription > 1 else ())
    downlinks = ports // 2
    if design.family is Family.RAIL:
        leaf_of_nic = server // downlinks * nics_per_server + nic
    else:
        if downlinks >= nics_per_server:
            downlinks -= downlinks % nics_per_server  # Keep each server under one leaf.
        leaf_of_nic = (server * nics_per_server + nic) // downlinks
    leaves = int(leaf_of_nic.max()) + 1
    if leaves > ports:
        enough = 2 ** math.ceil(
            math.log2(max(math.sqrt(2 * server.size), nics_per_server, ports + 1))
        )
        if design.ports_may_grow:
            larger = _arrange_tiers(replace(design, switch_ports=enough))
            grown = (
                f"Two tiers of {ports}-port switches cannot join {server.size:,} NICs, so these "
                f"have {enough} ports (--switch-ports)."
            )
            return replace(larger, warnings=(grown, *larger.warnings))
        raise InputError(
            f"{server.size:,} NICs need {leaves:,} leaves, more than two tiers of {ports}-port "
            "switches can join",
            f"Raise --switch-ports to {enough}",
        )
    used = int(np.bincount(leaf_of_nic.ravel()).max())
    spines = max(1, round(used / design.oversubscription))
    if math.isclose(used / spines, design.oversubscription):
        return _Tiers(leaf_of_nic, spines)
    rounded = (
        f"A leaf has {used} NICs and {spines} uplinks, so the oversubscription is "
        f"{used / spines:.3g}, the nearest to {design.oversubscription:g} that whole links give."
    )
    return _Tiers(leaf_of_nic, spines, (rounded,))


def _intra_cables(design: Design) -> Cables:
    gpus, size = np.arange(design.gpus), design.gpus_per_server
    if design.intra is not Intra.MESH:
        return _cables(gpus, design.gpus + gpus // size, design.intra_link_gbps, NVLINK_LATENCY_US)
    low, high = np.triu_indices(size, 1)
    first = gpus[::size, None]
    return _cables(first + low, first + high, design.intra_link_gbps, NVLINK_LATENCY_US)


def _nic_cables(design: Design, leaf_of_nic: NDArray[np.int64]) -> Cables:
    gpus, nics = design.gpus_per_server, design.nics_per_server
    if nics >= gpus:
        nic = np.arange(nics)
        gpu = nic * gpus // nics
    else:
        gpu = np.arange(gpus)
        nic = gpu * nics // gpus
    share_gbps = design.nic_gbps / np.bincount(nic)[nic]
    first_gpu = np.arange(0, design.gpus, gpus)[:, None]
    return _cables(first_gpu + gpu, leaf_of_nic[:, nic], share_gbps, NETWORK_LATENCY_US)


def _cables(low: ArrayLike, high: ArrayLike, gbps: ArrayLike, latency_us: float) -> Cables:
    low, high, gbps = (array.ravel() for array in np.broadcast_arrays(low, high, gbps))
    ends = np.stack([low, high], axis=1).astype(np.int32)
    count = len(ends)
    return Cables(ends, np.array(gbps, np.float64), np.full(count, latency_us), np.zeros(count))


def _joined(*parts: Cables) -> Cables:
    """All the cables, by their lower end."""
    ends = np.concatenate([part.ends for part in parts])
    order = np.argsort(ends[:, 0], kind="stable")
    return Cables(
        ends[order],
        np.concatenate([part.gbps for part in parts])[order],
        np.concatenate([part.latency_us for part in parts])[order],
        np.zeros(len(order)),
    )


def _line_rate_warning(design: Design) -> tuple[str, ...]:
    gpu = design.gpu_type
    if design.intra_link_gbps != gpu.nvlink_line_rate or gpu.nvlink == gpu.nvlink_line_rate:
        return ()
    return (
        f"{format_speed(design.intra_link_gbps)} is the {gpu.name}'s NVLink line rate, but "
        f"--nvlink is what kernels can use, usually {format_speed(gpu.nvlink)}.",
    )

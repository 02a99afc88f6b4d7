"""What a SimAI topology file implies about the hardware, and what in it deserves a warning."""

import re

import numpy as np
from numpy.typing import NDArray

from simflow.errors import quoted
from simflow.hardware.gpus import GpuType, catalogue, find_gpu_type
from simflow.names import Intra
from simflow.topology.checks import name_links
from simflow.topology.fabric import Cables, Fabric, NodeKind
from simflow.units import MAX_SPEED_GBPS, counted, format_speed

_BEYOND_LINE_RATE = 1.1


def implied_fabric(
    node_kind: NDArray[np.int8], cables: Cables, gpus_per_server: int, gpu_name: str
) -> Fabric:
    """The fabric that a file with no sidecar describes."""
    is_mesh = not np.any(node_kind == NodeKind.NVSWITCH) and bool(
        np.any(_both(node_kind[cables.ends] == NodeKind.GPU))
    )
    intra = Intra.MESH if is_mesh else Intra.SWITCH
    gpu_type = find_gpu_type(gpu_name)
    if gpu_type is None:
        _, per_gpu_gbps = _nvlink_gbps(node_kind, cables)
        # A GPU with no NVLink reaches its neighbours at PCIe speed at best.
        nvlink_gbps = float(per_gpu_gbps.max()) or GpuType.model_fields["pcie"].default
        gpu_type = GpuType(
            name=re.sub(r"[^A-Za-z0-9_.+-]+", "-", gpu_name).lstrip("_.+-")[:64] or "unknown",
            nvlink=min(nvlink_gbps, MAX_SPEED_GBPS),
            intra=intra,
            gpus_per_server=gpus_per_server,
        )
    return Fabric(node_kind, cables, gpus_per_server, gpu_type, gpu_type.nic_kind, intra)


def _both(at_ends: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return at_ends[:, 0] & at_ends[:, 1]


def _nvlink_gbps(
    node_kind: NDArray[np.int8], cables: Cables
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The rates of the links inside servers, and their sum at each GPU."""
    inside = _both(node_kind[cables.ends] != NodeKind.SWITCH)
    gbps = cables.gbps[inside]
    at_node = np.bincount(cables.ends[inside].ravel(), np.repeat(gbps, 2), len(node_kind))
    return gbps, at_node[node_kind == NodeKind.GPU].astype(np.float64)


def unknown_type_warning(gpu_name: str) -> str:
    return (
        f"GPU type {quoted(gpu_name)} is unknown, so it has the file's link speeds and no features "
        f"of a particular generation, such as NVLS. The known types are {', '.join(catalogue())}."
    )


def link_warnings(fabric: Fabric) -> list[str]:
    return [warning for warning in (_line_rate_warning(fabric), _loss_warning(fabric)) if warning]


def _line_rate_warning(fabric: Fabric) -> str | None:
    gpu = fabric.gpu_type
    if gpu.nvlink_line_rate is None:
        return None
    rates_gbps = np.concatenate(_nvlink_gbps(fabric.node_kind, fabric.cables))
    if (most_gbps := rates_gbps.max(initial=0)) > _BEYOND_LINE_RATE * gpu.nvlink_line_rate:
        return (
            f"The topology gives NVLink {format_speed(most_gbps)} a GPU, which is "
            f"{most_gbps / gpu.nvlink_line_rate:.3g} times the {gpu.name}'s line rate of "
            f"{format_speed(gpu.nvlink_line_rate)}. Results inside a server will be too fast."
        )
    if gpu.nvlink_line_rate == gpu.nvlink or not np.isclose(rates_gbps, gpu.nvlink_line_rate).any():
        return None
    return (
        f"The topology gives NVLink {format_speed(gpu.nvlink_line_rate)}, the {gpu.name}'s line "
        "rate. NVLink rates are taken as what kernels can use, which is usually "
        f"{format_speed(gpu.nvlink)} a GPU, so results inside a server may be too fast."
    )


def _loss_warning(fabric: Fabric) -> str | None:
    cables = fabric.cables
    lossy = np.flatnonzero(cables.error_rate)
    if not len(lossy):
        return None
    named = name_links(fabric, lossy, cables.error_rate[lossy])
    return (
        f"Only --engine packets loses packets, and other engines ignore the error rate of "
        f"{counted(len(lossy), 'link')}: {named}."
    )

"""The TOML file beside a SimAI topology file, for what that format cannot hold."""

import dataclasses
import os
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from simflow.errors import InputError
from simflow.files import STDIN, StrPath, atomic_write
from simflow.hardware.gpus import GpuType, find_gpu_type
from simflow.hardware.validation import Record, SpeedGbps, TomlFile
from simflow.names import Intra, NicKind, folded
from simflow.topology.fabric import MAX_GPUS, MAX_NODES, Cables, Fabric, Names, NodeKind, PartSizes

SIDECAR_FORMAT_VERSION = 3
MAX_SIDECAR_MIB = 64
SIDECAR_SUFFIX = ".simflow.toml"


_Count = Annotated[int, Field(ge=1, le=MAX_GPUS)]


class SidecarNames(Record):
    hosts: tuple[str, ...]
    switches: tuple[str, ...] = ()
    tiers: tuple[Annotated[int, Field(ge=-1, le=MAX_NODES)], ...] = ()
    cables_are_assumed: bool = False
    ports: tuple[tuple[int, int, str, str], ...] = ()
    """A link's two nodes, and then its ports. Parallel links are in the topology file's order."""


class Sidecar(Record):
    """The file's keys. One that is left out keeps the value that the topology file implies."""

    gpus: _Count | None = None
    gpus_per_server: _Count | None = None
    nic_kind: NicKind | None = None
    intra: Intra | None = None
    shared_nics_per_server: _Count | None = None
    nvlink_domain: _Count | None = None
    pcie_gbps: SpeedGbps | None = None
    switches_per_group: _Count | None = None
    ports_per_nic: _Count | None = None
    switch_ports: _Count | None = None
    gpu_type: GpuType | None = None
    names: SidecarNames | None = None


_COMMENTS = {
    "gpus": "These two must match the topology file. Its links may be edited freely.",
    "nic_kind": f"One of: {', '.join(NicKind)}.",
    "intra": f"How the GPUs of a server are joined. One of: {', '.join(Intra)}.",
    "shared_nics_per_server": "A server's GPUs share this many NICs; each link has its share.",
    "nvlink_domain": "NVLink joins each run of this many GPUs, across servers.",
    "pcie_gbps": "A GPU's PCIe link carries only this much of its NICs' line rate.",
    "switches_per_group": "This is a dragonfly. Each run of this many network switches is a group.",
    "ports_per_nic": "For the bill: a NIC is split into this many links, as is a switch's port.",
}


def sidecar_path(path: StrPath) -> Path:
    """Where the sidecar of a topology file is. That of a symbolic link is its target's."""
    target = os.path.realpath(path) if os.path.islink(path) else Path(path)  # noqa: PTH114
    return Path(f"{target}{SIDECAR_SUFFIX}")


def read_sidecar(path: StrPath, fabric: Fabric) -> Sidecar | None:
    """The sidecar of the topology file `path`, if it has one, checked against that file."""
    if str(path) == STDIN or not os.path.lexists(sidecar_path(path)):
        return None
    file = TomlFile(sidecar_path(path), SIDECAR_FORMAT_VERSION, MAX_SIDECAR_MIB)
    if not file.values:
        # Most likely cut short, and reading on would silently give another fabric.
        raise InputError("this sidecar sets nothing", "Restore it, or delete it", file.path)
    sidecar = file.build(Sidecar)
    misfit = _misfit(sidecar, fabric, Path(path).name)
    if misfit is not None:
        key, cause = misfit
        fix = "Correct it, or delete this file if it was written for another topology"
        raise InputError(f"{key} is {cause}", fix, file.path, file.line_of(key))
    return sidecar


def _misfit(sidecar: Sidecar, fabric: Fabric, name: str) -> tuple[str, str] | None:
    """The first key that contradicts the topology file, and how."""
    per_server = fabric.gpus_per_server
    shared_nics, domain = sidecar.shared_nics_per_server, sidecar.nvlink_domain
    server = f"the {per_server} GPUs per server of {name}"
    if sidecar.gpus not in (None, fabric.gpus):
        return "gpus", f"{sidecar.gpus}, but {name} has {fabric.gpus}"
    if sidecar.gpus_per_server not in (None, per_server):
        return "gpus_per_server", f"{sidecar.gpus_per_server}, but {name} has {per_server}"
    if shared_nics is not None and shared_nics >= per_server:
        return "shared_nics_per_server", f"{shared_nics}, which is not below {server}"
    if domain is not None and domain % per_server:
        return "nvlink_domain", f"{domain}, which is not a multiple of {server}"
    if sidecar.gpu_type and folded(sidecar.gpu_type.name) != folded(fabric.gpu_type.name):
        return "gpu_type.name", f"{sidecar.gpu_type.name}, but {name} has {fabric.gpu_type.name}"
    switches = int(np.count_nonzero(fabric.node_kind == NodeKind.SWITCH))
    if switches % (sidecar.switches_per_group or 1):
        cause = f"{sidecar.switches_per_group}, which does not divide the {switches} of {name}"
        return "switches_per_group", cause
    for key, due in (("hosts", fabric.servers), ("switches", switches), ("tiers", switches)):
        listed = getattr(sidecar.names, key, ())
        if sidecar.names and (listed or key == "hosts") and len(listed) != due:
            return f"names.{key}", f"{len(listed)} long, but {name} has {due}"
        if key != "tiers" and len({each.lower() for each in listed}) < len(listed):
            return f"names.{key}", "not a list of distinct names"
    return None


def apply_sidecar(sidecar: Sidecar, fabric: Fabric) -> Fabric:
    gpu_type = sidecar.gpu_type or fabric.gpu_type
    sizes = sidecar.switch_ports, sidecar.ports_per_nic
    return dataclasses.replace(
        fabric,
        gpu_type=gpu_type,
        nic_kind=sidecar.nic_kind or gpu_type.nic_kind,
        intra=sidecar.intra or fabric.intra,
        shared_nics_per_server=sidecar.shared_nics_per_server,
        nvlink_domain=sidecar.nvlink_domain,
        pcie_gbps=sidecar.pcie_gbps,
        switches_per_group=sidecar.switches_per_group,
        parts=PartSizes(sizes[0], sizes[1] or 1, has_planes=True) if any(sizes) else None,
        names=Names(**sidecar.names.model_dump(exclude={"ports"})) if sidecar.names else None,
        cables=_with_ports(fabric.cables, sidecar.names),
    )


def _with_ports(cables: Cables, names: SidecarNames | None) -> Cables:
    """By their ends, since the topology file's links may have been edited."""
    if not (names and names.ports):
        return cables
    left = defaultdict(list)
    for one, other, *ports in reversed(names.ports):
        left[one, other].append(ports)
    labels = [(left[one, other] or [["", ""]]).pop() for one, other in cables.ends.tolist()]
    return dataclasses.replace(cables, ports=np.array(labels))


def _names_of(fabric: Fabric) -> SidecarNames | None:
    if (names := fabric.names) is None:
        return None
    ends, ports = fabric.cables.ends, fabric.cables.ports
    rows = zip(ends.tolist(), ports.tolist(), strict=True) if ports is not None else ()
    return SidecarNames(
        hosts=names.hosts,
        switches=names.switches,
        tiers=names.tiers,
        cables_are_assumed=names.cables_are_assumed,
        ports=tuple((*nodes, *own) for nodes, own in rows if any(own)),
    )


def sidecar_of(fabric: Fabric) -> Sidecar:
    in_catalogue = find_gpu_type(fabric.gpu_type.name) == fabric.gpu_type
    split = fabric.parts if fabric.parts and fabric.parts.has_planes else None
    return Sidecar(
        gpus=fabric.gpus,
        gpus_per_server=int(fabric.gpus_per_server),
        nic_kind=fabric.nic_kind,
        intra=fabric.intra,
        shared_nics_per_server=fabric.shared_nics_per_server,
        nvlink_domain=fabric.nvlink_domain,
        pcie_gbps=fabric.pcie_gbps,
        switches_per_group=fabric.switches_per_group,
        ports_per_nic=split.ports_per_nic if split else None,
        switch_ports=split.switch_ports if split else None,
        gpu_type=None if in_catalogue else fabric.gpu_type,
        names=_names_of(fabric),
    )


def write_sidecar(sidecar: Sidecar, path: StrPath) -> None:
    """Write the sidecar of the topology file `path`."""
    lines = [
        "# What the SimAI topology file of the same name cannot hold. Keep the two together.",
        f"format_version = {SIDECAR_FORMAT_VERSION}",
    ]
    values = sidecar.model_dump(mode="json", exclude_none=True)
    gpu_type, names = values.pop("gpu_type", None), values.pop("names", None)
    for key, value in values.items():
        if key in _COMMENTS:
            lines += ["", f"# {_COMMENTS[key]}"]
        lines.append(f"{key} = {_toml_value(value)}")
    if gpu_type is not None:
        lines += ["", "# A GPU type that is not the catalogue's. Speeds are in Gbps.", "[gpu_type]"]
        lines += [f"{key} = {_toml_value(value)}" for key, value in gpu_type.items() if value]
    if names is not None:
        lines += [
            "",
            "# Servers and network switches in order. A port is [node, node, port, port].",
        ]
        lines.append("[names]")
        for key, value in names.items():
            if isinstance(value, list) and value:
                lines += [f"{key} = [", *(f"  {_toml_value(each)}," for each in value), "]"]
            elif value:
                lines.append(f"{key} = {_toml_value(value)}")
    with atomic_write(sidecar_path(path)) as file:
        file.write("\n".join(lines) + "\n")


def _toml_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    if isinstance(value, str):
        escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in value)
        return f'"{"".join(escaped)}"'
    return repr(value).lower()


def remove_sidecar(path: StrPath) -> None:
    """Remove the sidecar of the topology file `path`, if it has one."""
    stale = sidecar_path(path)
    try:
        if os.path.lexists(stale):
            stale.unlink()
    except OSError as error:
        cause = f"cannot remove this out-of-date sidecar: {error.strerror or error}"
        raise InputError(cause, "Remove it, or choose another name", stale) from None

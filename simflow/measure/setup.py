"""Works out what a measured run ran on, and records each assumption."""

from collections import Counter
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, quoted
from simflow.hardware.gpus import DEFAULT_GPU_TYPE, gpu_type_of_device, load_gpu_type
from simflow.measure.logs.measurement import (
    Measurement,
    is_pcie_card,
    nic_kind_in,
    nics_by_host,
    platform_nics,
)
from simflow.names import Collective, Intra, flag
from simflow.topology.fabric import Fabric
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.units import counted, format_speed


@dataclass(frozen=True, eq=False)
class Setup:
    collective: Collective
    fabric: Fabric
    members: NDArray[np.int32]
    """The GPU of each rank, one group a row."""
    assumptions: tuple[str, ...]
    options: FabricOptions | None = None
    """What the fabric was built from; None if it was given whole."""

    @property
    def servers(self) -> int:
        return len(np.unique(self.members // self.fabric.gpus_per_server))


def setup_of(
    measurement: Measurement, fabric: Fabric | None, gpus: int | None, options: FabricOptions
) -> Setup:
    """Options override the log, and the log overrides the GPU type's usual server."""
    if measurement.collective is None:
        raise InputError("the file does not tell which collective it is", "Give --collective")
    assumptions = list(measurement.assumptions)
    ranks = gpus or measurement.gpus or (fabric.gpus if fabric else None)
    if ranks is None:
        raise InputError("the file does not tell how many GPUs ran", "Give --gpus")
    if measurement.gpus not in (None, ranks):
        assumptions.append(f"{ranks} GPUs are simulated, as asked; the log has {measurement.gpus}.")
    elif fabric and not (gpus or measurement.gpus):
        assumptions.append(f"The log gives no rank count; assumed all {ranks} GPUs of the fabric.")
    hosts = measurement.host_of_rank if len(measurement.host_of_rank) == ranks else ()
    built_from = None
    if fabric is None:
        given = {name: value for name, value in options.items() if value is not None}
        stated = cast(FabricOptions, measurement.fabric_options | given)
        design, built_from = _design(measurement, ranks, hosts, stated, assumptions)
        fabric = fabric_of(design)
    elif (gpu := gpu_type_of_device(measurement.device_name or "")) not in (None, fabric.gpu_type):
        assumptions.append(
            f"The log names {gpu and gpu.name} GPUs, but the fabric has {fabric.gpu_type.name}."
        )
    gpu_of_rank = _place(ranks, hosts, fabric, assumptions)
    groups = measurement.group_of_rank if len(measurement.group_of_rank) == ranks else (0,) * ranks
    if len(set(Counter(groups).values())) > 1:
        raise InputError("its groups differ in size", "Split the ranks evenly")
    members = gpu_of_rank[np.argsort(groups, kind="stable")].reshape(len(set(groups)), -1)
    return Setup(measurement.collective, fabric, members, tuple(assumptions), built_from)


def _design(
    measurement: Measurement,
    ranks: int,
    hosts: tuple[str, ...],
    stated: FabricOptions,
    assumptions: list[str],
) -> tuple[Design, FabricOptions]:
    options = stated.copy()
    if "gpu_type" not in stated:
        options["gpu_type"] = _gpu_type(measurement.device_name, assumptions)
    gpus = ranks
    if hosts and "gpus_per_server" not in stated:
        per_host = Counter(hosts)
        gpus = max(per_host.values()) * len(per_host)
        usual = load_gpu_type(str(options["gpu_type"])).gpus_per_server
        if len(per_host) > 1 or gpus > usual:
            options["gpus_per_server"] = max(per_host.values())
    logged = _logged(measurement, design_of(gpus, options, fill_servers=True), stated, assumptions)
    options, stated = logged | options, logged | stated
    design = design_of(gpus, options, fill_servers=True)
    if not hosts and "gpus_per_server" not in stated:
        listed = "hosts for another rank count" if measurement.host_of_rank else "no hosts"
        assumptions.append(
            f"The log lists {listed}; assumed {counted(design.servers, 'server')} of "
            f"{counted(design.gpus_per_server, 'GPU')} (--gpus-per-server)."
        )
    if design.gpus_per_server > 1 and "intra" not in stated:
        joint = {Intra.SWITCH: "an NVSwitch", Intra.MESH: "a mesh", Intra.PCIE: "PCIe"}
        assumptions.append(
            f"Assumed that {joint[design.intra]} joins a server's GPUs, as is usual for "
            f"{design.gpu_type.name} (--intra, --nvlink)."
        )
    spans_servers = min(design.gpus, design.nvlink_domain) > design.gpus_per_server
    if spans_servers and "nvlink_domain" not in stated:
        assumptions.append(
            f"Assumed NVLink domains of {design.nvlink_domain} GPUs (--nvlink-domain)."
        )
    if design.gpus > design.nvlink_domain:
        assumptions += _network_assumptions(design, stated)
    return design, options


def _logged(
    measurement: Measurement, usual: Design, stated: FabricOptions, assumptions: list[str]
) -> FabricOptions:
    """What the log shows of the hardware. What may as well be a fault is left to the diagnosis."""
    logged: FabricOptions = {}
    if is_pcie_card(measurement.device_name) and "nvlink_domain" not in stated:
        logged["intra"] = Intra.PCIE
    if measurement.nccl_settings.get("NCCL_MNNVL_ENABLE") == "0":
        logged["nvlink_domain"] = usual.gpus_per_server
    if kind := nic_kind_in(measurement):
        logged["nic_kind"] = kind
    if usual.servers == 1 or "nics_per_server" in stated:
        return logged
    listed = max(nics_by_host(measurement).values(), default=0)
    if platform := platform_nics(measurement):
        share = platform[0] * usual.gpus_per_server // usual.gpu_type.gpus_per_server
        logged |= {"nics_per_server": min(max(1, share), platform[0]), "nic": platform[1]}
    elif listed == usual.nics_per_server:
        logged["nics_per_server"] = listed
    # A longer list includes storage NICs, and one that GPUs cannot share evenly has lost some.
    elif (
        0 < listed < usual.nics_per_server
        and usual.gpus_per_server % listed == 0
        and "NCCL_IB_HCA" not in measurement.nccl_settings
    ):
        logged["nics_per_server"] = listed
        assumptions.append(
            f"NCCL found {counted(listed, 'NIC')} a server where {usual.nics_per_server} are "
            "usual; assumed that none is missing (--nics-per-server)."
        )
    return logged


def _gpu_type(device_name: str | None, assumptions: list[str]) -> str:
    if gpu := gpu_type_of_device(device_name or ""):
        return gpu.name
    cause = (
        f"{quoted(device_name)} is not in the catalogue" if device_name else "The log names no GPU"
    )
    assumptions.append(f"{cause}; assumed {DEFAULT_GPU_TYPE} (--gpu-type).")
    return DEFAULT_GPU_TYPE


def _network_assumptions(design: Design, stated: FabricOptions) -> list[str]:
    values = {
        "nics_per_server": f"{counted(design.nics_per_server, 'NIC')} a server",
        "nic": f"{format_speed(design.nic_gbps)} a NIC",
        "nic_kind": f"{design.nic_kind} NICs",
    }
    if design.servers * design.nics_per_server > design.switch_ports:
        values |= {
            "family": f"a {design.family} network",
            "oversubscription": "no oversubscription",
        }
    unstated = [f"{value} ({flag(name)})" for name, value in values.items() if name not in stated]
    return [f"The log does not describe the network; assumed {', '.join(unstated)}."] * bool(
        unstated
    )


def _place(
    ranks: int, hosts: tuple[str, ...], fabric: Fabric, assumptions: list[str]
) -> NDArray[np.int32]:
    """Each host's ranks on the first GPUs of one server, if they fit; else all ranks in order."""
    if ranks > fabric.gpus:
        raise InputError(
            f"the run has {ranks} ranks, but {fabric.path or 'the fabric'} has {fabric.gpus} GPUs",
            "Use a larger fabric",
        )
    server = {host: index for index, host in enumerate(dict.fromkeys(hosts))}
    placed: Counter[str] = Counter()
    gpus = []
    for host in hosts:
        gpus.append(server[host] * fabric.gpus_per_server + placed[host])
        placed[host] += 1
    if hosts and max(placed.values()) <= fabric.gpus_per_server and max(gpus) < fabric.gpus:
        return np.array(gpus, np.int32)
    if hosts:
        assumptions.append(
            f"The log's {counted(len(server), 'host')} do not match the fabric's servers of "
            f"{fabric.gpus_per_server}; ranks were put on GPUs 0-{ranks - 1} in order."
        )
    return np.arange(ranks, dtype=np.int32)

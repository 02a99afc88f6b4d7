"""Works out what a measured run ran on, and records each assumption."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import cast

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, quoted
from simflow.hardware.builds import networks_for
from simflow.hardware.gpus import (
    DEFAULT_GPU_TYPE,
    MAX_GPUS_PER_SERVER,
    gpu_type_of_device,
    gpu_types_named,
    load_gpu_type,
)
from simflow.measure.logs.hardware import (
    aws_instance,
    is_pcie_card,
    layout_in,
    nic_kind_in,
    nics_by_host,
    plugin_nics,
    port_gbps_by_host,
    usual_port_gbps,
)
from simflow.measure.logs.measurement import Measurement
from simflow.names import Collective, Intra, NicKind, flag
from simflow.topology.fabric import Fabric
from simflow.topology.generate import fabric_of
from simflow.topology.naming import Namer, listed
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.units import counted, format_speed

_INSIDE = {"intra", "nvlink", "pcie", "bridge", "nvlink_domain"}
_NETWORK = {"nics_per_server", "nic", "nic_kind"}


@dataclass(frozen=True, eq=False)
class Setup:
    collective: Collective
    fabric: Fabric
    members: NDArray[np.int32]
    """The GPU of each rank, one group a row."""
    assumptions: tuple[str, ...]
    options: FabricOptions | None = None
    """What the fabric was built from; None if it was given whole."""
    assumed: frozenset[str] = frozenset()
    """The options that neither the log nor the user gave, among those that set the speed."""
    is_by_name: bool = False
    """Whether the log's hosts were found in the fabric, so that no placement applies."""

    @cached_property
    def servers(self) -> int:
        return len(np.unique(self.members // self.fabric.gpus_per_server))


def setup_of(
    measurement: Measurement,
    fabric: Fabric | None,
    gpus: int | None,
    options: FabricOptions,
    namer: Namer | None = None,
) -> Setup:
    """Options override the log, and the log overrides the GPU type's usual server."""
    if measurement.collective is None:
        raise InputError("the file does not tell which collective it is", "Give --collective")
    assumptions = list(measurement.assumptions)
    given = {name: value for name, value in options.items() if value is not None}
    stated = cast(FabricOptions, measurement.fabric_options | given)
    if measurement.nic_under_test:
        stated |= {"gpus_per_server": 1, "nics_per_server": 1}
        stated.setdefault("gpu_type", DEFAULT_GPU_TYPE)
    ranks = _ranks(measurement, fabric, gpus, stated, assumptions)
    hosts = _hosts(measurement, ranks, stated)
    built_from, assumed = None, set[str]()
    if fabric is None:
        design, built_from, assumed = _design(measurement, ranks, hosts, stated, assumptions)
        fabric = fabric_of(design)
    elif (gpu := gpu_type_of_device(measurement.device_name or "")) not in (None, fabric.gpu_type):
        assumptions.append(
            f"The log names {gpu and gpu.name} GPUs, but the fabric has {fabric.gpu_type.name}."
        )
    by_name = _by_name(measurement, hosts, fabric, namer, assumptions) if namer else None
    gpu_of_rank = _place(ranks, hosts, fabric, assumptions) if by_name is None else by_name
    groups = measurement.group_of_rank if len(measurement.group_of_rank) == ranks else (0,) * ranks
    if len(set(Counter(groups).values())) > 1:
        raise InputError("its groups differ in size", "Split the ranks evenly")
    members = gpu_of_rank[np.argsort(groups, kind="stable")].reshape(len(set(groups)), -1)
    return Setup(
        measurement.collective,
        fabric,
        members,
        tuple(assumptions),
        built_from,
        frozenset(assumed),
        by_name is not None,
    )


def _ranks(
    measurement: Measurement,
    fabric: Fabric | None,
    gpus: int | None,
    stated: FabricOptions,
    assumptions: list[str],
) -> int:
    logged = measurement.gpus
    if measurement.nic_under_test:
        return 2
    if gpus and logged not in (None, gpus):
        assumptions.append(f"{gpus} GPUs are simulated, as asked; the log has {logged}.")
    if ranks := gpus or logged:
        return ranks
    if measurement.servers and (fabric or "gpus_per_server" in stated):
        return measurement.servers * (fabric.gpus_per_server if fabric else _server_size(stated))
    if fabric is None:
        fix = "Give --gpus-per-server" if measurement.servers else "Give --gpus"
        raise InputError("the file does not tell how many GPUs ran", fix)
    assumptions.append(
        f"The log gives no rank count; assumed all {fabric.gpus} GPUs of the fabric."
    )
    return fabric.gpus


def _server_size(stated: FabricOptions) -> int:
    """The option, checked: a table gives it as text."""
    options: FabricOptions = {"gpus_per_server": stated["gpus_per_server"]}
    return design_of(MAX_GPUS_PER_SERVER, options, fill_servers=True).gpus_per_server


def _hosts(measurement: Measurement, ranks: int, stated: FabricOptions) -> tuple[str, ...]:
    """Each rank's host. Where only their number is known, they get numbers for names."""
    if len(measurement.host_of_rank) == ranks:
        return measurement.host_of_rank
    servers, layout = measurement.servers, layout_in(measurement)
    if measurement.nic_under_test:
        servers = 2
    elif "gpus_per_server" in stated:
        return ()
    elif layout and not layout.multi_node_nvlink:
        servers = layout.domains
    if not servers or ranks % servers or ranks // servers > MAX_GPUS_PER_SERVER:
        return ()
    return tuple(str(rank * servers // ranks) for rank in range(ranks))


def _design(
    measurement: Measurement,
    ranks: int,
    hosts: tuple[str, ...],
    stated: FabricOptions,
    assumptions: list[str],
) -> tuple[Design, FabricOptions, set[str]]:
    options, assumed = stated.copy(), set() if stated.keys() & _INSIDE else {"intra"}
    if "gpu_type" not in stated:
        options["gpu_type"] = _gpu_type(measurement, assumptions, assumed)
    gpus, per_host = ranks, Counter(hosts)
    if len(per_host) > 1 and "gpus_per_server" in stated:
        # A run may use only some of each server's GPUs.
        size = _server_size(stated)
        gpus = size * len(per_host) if size > max(per_host.values()) else ranks
    elif hosts and "gpus_per_server" not in stated:
        gpus = max(per_host.values()) * len(per_host)
        usual = load_gpu_type(str(options["gpu_type"])).gpus_per_server
        if len(per_host) > 1 or gpus > usual:
            options["gpus_per_server"] = max(per_host.values())
    logged = _logged(measurement, design_of(gpus, options, fill_servers=True), stated, assumptions)
    options, stated = logged | options, logged | stated
    design = design_of(gpus, options, fill_servers=True)
    assumed |= _NETWORK - stated.keys()
    assumed -= {"intra"} if "nvlink_domain" in stated else set()
    if not hosts and "gpus_per_server" not in stated:
        assumed.add("gpus_per_server")
        what = "hosts for another rank count" if measurement.host_of_rank else "no hosts"
        assumptions.append(
            f"The log lists {what}; assumed {counted(design.servers, 'server')} of "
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
    return design, options, assumed


def _logged(
    measurement: Measurement, usual: Design, stated: FabricOptions, assumptions: list[str]
) -> FabricOptions:
    """What the log shows of the hardware. What may as well be a fault is left to the diagnosis."""
    logged: FabricOptions = {}
    layout, in_racks = layout_in(measurement), usual.gpu_type.nvlink_domain is not None
    if is_pcie_card(measurement.device_name) and not in_racks and "nvlink_domain" not in stated:
        logged["intra"] = Intra.PCIE
    if measurement.nccl_settings.get("NCCL_MNNVL_ENABLE") == "0":
        logged["nvlink_domain"] = usual.gpus_per_server
    elif layout and layout.multi_node_nvlink and usual.intra is Intra.SWITCH:
        servers = -(-layout.ranks_per_domain // usual.gpus_per_server)
        logged["nvlink_domain"] = servers * usual.gpus_per_server
    if kind := nic_kind_in(measurement):
        logged["nic_kind"] = kind
    if usual.servers == 1:
        return logged
    if kind is NicKind.EFA and "nics_per_server" not in stated:
        return logged | _instance_nics(measurement, usual)
    return logged | _listed_nics(measurement, usual, stated, assumptions)


def _instance_nics(measurement: Measurement, usual: Design) -> FabricOptions:
    """By the instance type that AWS's plugin names, or else by the GPU and the NICs it found."""
    gpu, instance = usual.gpu_type, aws_instance(measurement)
    found, sizes = plugin_nics(measurement), (gpu.gpus_per_server, usual.gpus_per_server)
    efa = ([n for n in networks_for(gpu, False, size) if n.kind is NicKind.EFA] for size in sizes)
    for whole, used in zip(*efa, strict=True):
        if instance in whole.instances or (instance is None and found == whole.nics):
            return {"nics_per_server": used.nics, "nic": used.gbps}
    return {}


def _listed_nics(
    measurement: Measurement, usual: Design, stated: FabricOptions, assumptions: list[str]
) -> FabricOptions:
    logged: FabricOptions = {}
    lists, gbps = nics_by_host(measurement), usual_port_gbps(measurement)
    host = max(lists, key=lambda host: len(lists[host].nics), default="")
    nics = lists[host].nics if lists else []
    if gbps:
        speeds = port_gbps_by_host(measurement).get(host, {})
        alike = [nic for nic in nics if speeds.get(nic.ports[0].partition(":")[0], gbps) == gbps]
        # Slower ones are for storage, unless the server is short without them.
        nics = alike if len(alike) >= usual.nics_per_server else nics
        logged["nic"] = gbps * max((len(nic.ports) for nic in alike), default=1)
    found, expected = len(nics), usual.nics_per_server
    if "nics_per_server" in stated:
        return logged
    if found == expected or (gbps and found >= expected):
        logged["nics_per_server"] = expected * min(found // expected, 2)
    # A longer list includes storage NICs, and one that GPUs cannot share evenly has lost some.
    elif (
        0 < found < expected
        and usual.gpus_per_server % found == 0
        and "NCCL_IB_HCA" not in measurement.nccl_settings
    ):
        logged["nics_per_server"] = found
        assumptions.append(
            f"NCCL found {counted(found, 'NIC')} a server where {expected} are "
            "usual; assumed that none is missing (--nics-per-server)."
        )
    return logged


def _gpu_type(measurement: Measurement, assumptions: list[str], assumed: set[str]) -> str:
    device, in_title = measurement.device_name, gpu_types_named(measurement.title)
    if gpu := gpu_type_of_device(device or ""):
        return gpu.name
    if len(in_title) == 1:
        assumptions.append(f"The table names the {in_title[0].name} (--gpu-type).")
        return in_title[0].name
    assumed.add("gpu_type")
    stand_in = DEFAULT_GPU_TYPE
    if is_pcie_card(device):
        stand_in = "L40S"
    elif measurement.is_rccl or "AMD" in (device or ""):
        stand_in = "MI300X"
    cause = f"{quoted(device)} is not in the catalogue" if device else "The log names no GPU"
    assumptions.append(f"{cause}; the simulated figures are for {stand_in} servers (--gpu-type).")
    return stand_in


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


def _by_name(
    measurement: Measurement,
    hosts: tuple[str, ...],
    fabric: Fabric,
    namer: Namer,
    assumptions: list[str],
) -> NDArray[np.int32] | None:
    """Each rank on its own host and GPU. None if the fabric does not have them."""
    size, servers = fabric.gpus_per_server, {host: namer.server_named(host) for host in hosts}
    if not hosts or hosts != measurement.host_of_rank or max(Counter(hosts).values()) > size:
        return None
    if absent := [host for host, server in servers.items() if server is None]:
        assumptions.append(f"The fabric has no {listed(absent)}, so its first servers stand in.")
        return None
    indexes = [index for index, _ in measurement.device_of_rank]
    if (
        len({*zip(hosts, indexes, strict=False)}) < len(hosts)
        or not 0 <= min(indexes) <= max(indexes) < size
    ):
        turns = {host: count() for host in servers}
        indexes = [next(turns[host]) for host in hosts]
    return np.array([(servers[host] or 0) * size for host in hosts], np.int32) + np.array(
        indexes, np.int32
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

"""What a log's INFO lines and settings say for and against each cause."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from simflow.engine.settings import variables_of
from simflow.errors import quoted
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.candidates import nics_per_server
from simflow.measure.logs.hardware import (
    cores_by_host,
    layout_in,
    nics_by_host,
    port_gbps_by_host,
    selected_nics,
)
from simflow.measure.logs.measurement import Measurement
from simflow.measure.runs import JudgedRun
from simflow.names import Algorithm, NicKind
from simflow.units import counted

_SOCKET_CHANNEL = r"via NET/Socket"
_SOCKETS = (
    rf"Using network Socket|{_SOCKET_CHANNEL}|NET/Socket : Using|[Pp]rovider is (tcp|sockets)"
)
_RDMA = r"Using network IB|via NET/IB|[Pp]rovider is (efa|cxi|verbs)|GDRDMA"
_MOST_NAMED_HOSTS = 4
_MOST_QUOTED_CHARACTERS = 120
_FEW_CORES = 2  # One core, and maybe its second thread.
# Where the log shows one of these, the run is at fault whatever hardware it has.
_FAULTS = {"tcp_fallback", "no_gpudirect", "pcie_path", "slow_links"}


@dataclass
class Clues:
    shown: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The evidence for each cause that has any."""
    suspected: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """What makes a cause likelier, and is no proof."""
    ruled_out: set[str] = field(default_factory=set)
    nics_used: int | None = None
    """Where that is fewer than expected."""
    missing_nic: str | None = None
    """A sentence, where a host lacks a NIC that it should have."""
    notes: dict[str, str] = field(default_factory=dict)
    """A sentence for each part that another run rules out."""

    @property
    def proves_a_fault(self) -> bool:
        return bool(self.missing_nic or self.shown.keys() & _FAULTS)

    def clear(self, causes: set[str]) -> None:
        """Rule out those that the run's own log does not show."""
        self.ruled_out |= causes - self.shown.keys()


def clues_in(run: JudgedRun) -> Clues:
    curve, paths = run.curve, run.curve.library.paths
    log, clues = _Log(run.measurement, curve), Clues()
    if curve.library.communicator.spans_domains:
        _read_transport(log, clues)
        if "tcp_fallback" not in clues.shown:
            _read_gpudirect(log, clues, is_card=not paths.has_nvlink)
            _read_nics(log, run, clues)
            _read_ports(log, curve, clues)
        _read_hosts(log, clues)
        if "nic_kind" not in run.setup.assumed:
            if curve.cluster.fabric.nic_kind is NicKind.ROCE:
                clues.suspected["flow_control"].append("The network is RoCE.")
            else:
                clues.ruled_out.add("flow_control")
    elif sockets := log.line(_SOCKET_CHANNEL):  # "Using network Socket" alone is harmless here.
        clues.shown["tcp_fallback"] += (
            sockets + log.set("P2P_DISABLE", "1") + log.set("SHM_DISABLE", "1")
        )
        clues.ruled_out.add("pcie_path")
    else:
        clues.ruled_out.add("tcp_fallback")
    if run.measurement.info_lines and curve.algorithms() & {Algorithm.NVLS, Algorithm.NVLS_TREE}:
        if off := log.line(r"\b0 nvls channels|NVLS multicast support is not available"):
            clues.shown["nvls_off"] += off
        elif log.line(r"\b[1-9]\d{0,3} nvls channels"):
            clues.ruled_out.add("nvls_off")
    detour = log.line(r"via SHM|via direct shared memory") + log.set("P2P_DISABLE", "1")
    if (
        detour
        and paths.has_nvlink
        and paths.ranks_per_server > 1
        and "pcie_path" not in clues.ruled_out
    ):
        clues.shown["pcie_path"] += detour
    if forced := log.set("ALGO", "(?!ring$).+"):
        clues.suspected["algorithm_choice"] += forced
    layout = layout_in(run.measurement)
    if layout and curve.library.communicator.servers_spanned > paths.servers:
        if layout.multi_node_nvlink:
            clues.ruled_out.add("no_multi_node_nvlink")
        else:
            clues.shown["no_multi_node_nvlink"] += log.line("MNNVL 0")
    return clues


def most_nics(measurement: Measurement) -> int | None:
    """The most that a host can have used, by NCCL's lists or else by NCCL_IB_HCA."""
    listed = max((len(each.nics) for each in nics_by_host(measurement).values()), default=0)
    return listed or selected_nics(measurement.nccl_settings.get("NCCL_IB_HCA", ""))


def named(hosts: list[str]) -> str:
    more = len(hosts) - _MOST_NAMED_HOSTS
    names = ", ".join(host or "a host" for host in hosts[:_MOST_NAMED_HOSTS])
    return names + f" and {more} more" * (more > 0)


def excerpt(message: str) -> str:
    cut = len(message) > _MOST_QUOTED_CHARACTERS
    return f'"{message[:_MOST_QUOTED_CHARACTERS]}{"..." * cut}"'


class _Log:
    """Each method gives one sentence of evidence in a list, or an empty list."""

    def __init__(self, measurement: Measurement, curve: Curve) -> None:
        self.measurement = measurement
        self.variables = measurement.nccl_settings | variables_of(curve.cluster.settings)

    def line(self, pattern: str) -> list[str]:
        search = re.compile(pattern).search
        lines = [line for line in self.measurement.info_lines if search(line.message)]
        hosts = list(dict.fromkeys(line.host for line in lines))
        return [f"NCCL says {excerpt(lines[0].message)} on {named(hosts)}."] if lines else []

    def set(self, name: str, pattern: str) -> list[str]:
        value = self.variables.get(f"NCCL_{name}", "").strip()
        return [f"NCCL_{name} is {quoted(value)}."] * bool(re.fullmatch(pattern, value, re.I))


def _read_transport(log: _Log, clues: Clues) -> None:
    # Plugins for other networks do not heed NCCL_IB_DISABLE.
    has_other = log.line(rf"{_RDMA}|Using network (?!Socket)")
    settings = [] if has_other else log.set("IB_DISABLE", "1") + log.set("NET", "socket")
    if sockets := log.line(_SOCKETS) + settings:
        clues.shown["tcp_fallback"] += sockets
        clues.ruled_out |= {"no_gpudirect", "fewer_nics", "pcie_acs", "flow_control"}
    elif log.line(_RDMA):
        clues.ruled_out.add("tcp_fallback")


def _read_gpudirect(log: _Log, clues: Clues, is_card: bool) -> None:
    channels = [line for line in log.measurement.info_lines if " via NET/" in line.message]
    # Healthy servers may send without it, so only a host that never uses it counts.
    direct = {line.host for line in channels if "GDRDMA" in line.message}
    staged = [host for host in dict.fromkeys(line.host for line in channels) if host not in direct]
    if direct and not staged:
        clues.ruled_out.add("no_gpudirect")
        return
    evidence = [f"No channel via NET has GDRDMA on {named(staged)}."] * bool(staged)
    if evidence := evidence + log.set("NET_GDR_LEVEL", "0|LOC"):
        # Many servers of PCIe cards are built without it.
        (clues.suspected if is_card and not direct else clues.shown)["no_gpudirect"] += evidence


def _read_nics(log: _Log, run: JudgedRun, clues: Clues) -> None:
    if not (log.measurement.info_lines or "NCCL_IB_HCA" in log.variables):
        return
    lists, expected = nics_by_host(log.measurement), nics_per_server(run.curve)
    found = {host: len(each.nics) for host, each in lists.items()}
    selected, selection = (
        selected_nics(log.variables.get("NCCL_IB_HCA", "")),
        log.set("IB_HCA", ".+"),
    )
    if short := [host for host, count in found.items() if count < expected]:
        clues.nics_used = min(found.values())
        fewest = counted(clues.nics_used, "NIC")
        clues.shown["fewer_nics"] += [
            f"NCCL found as few as {fewest} on {named(short)}, of {expected} expected.",
            *selection,
        ]
        # The same short list on every host may be how they were built, or what was selected.
        is_known = "nics_per_server" not in run.setup.assumed or clues.nics_used == expected - 1
        is_lost = max(found.values()) > clues.nics_used or (
            is_known and selected != clues.nics_used
        )
        if is_lost and (lacking := [host for host in short if lists[host].is_whole]):
            ports = {
                host: {port for nic in lists[host].nics for port in nic.ports} for host in lists
            }
            absent = max(ports.values(), key=len) - ports[lacking[0]]
            which = f" ({excerpt(', '.join(sorted(absent)))})" if absent else ""
            count = f"{found[lacking[0]]} of {expected}{which}"
            clues.missing_nic = f"A NIC is missing on {named(lacking)}: NCCL found {count}."
    elif selected and selected < expected and not found:
        clues.nics_used = selected
        clues.shown["fewer_nics"] += [
            *selection,
            f"That names {selected} of the {expected} expected.",
        ]
    elif len(found) >= run.setup.servers and len({*found.values()}) == 1:
        clues.ruled_out.add("fewer_nics")


def _read_ports(log: _Log, curve: Curve, clues: Clues) -> None:
    """A slow port counts only where the host is short of fast ones; else it is for storage."""
    if not (speeds := port_gbps_by_host(log.measurement)):
        return
    needed_gbps = 8 * curve.library.paths.nic_gbs * nics_per_server(curve)
    fastest = max((gbps for own in speeds.values() for gbps in own.values()), default=0)
    for host, own in speeds.items():
        fast_gbps = sum(gbps for gbps in own.values() if gbps == fastest)
        slowest = min(own, key=own.__getitem__)
        if fast_gbps < needed_gbps and own[slowest] < fastest:
            clues.shown["slow_links"].append(
                f"On {named([host])}, {quoted(slowest)} runs at {own[slowest]:g} Gbps and other "
                f"ports at {fastest:g}."
            )
            return


def _read_hosts(log: _Log, clues: Clues) -> None:
    cores = cores_by_host(log.measurement)
    if bound := [host for host, count in cores.items() if count <= _FEW_CORES]:
        clues.shown["cpu_binding"].append(
            f"NCCL's affinity mask has {counted(min(cores.values()), 'core')} on {named(bound)}."
        )
    if topology_file := log.set("TOPO_FILE", ".+"):
        clues.suspected["vm_topology"] += topology_file

"""What a log's INFO lines and settings say for and against each cause."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from simflow.errors import quoted
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.candidates import nics_per_server
from simflow.measure.logs.measurement import Measurement, nics_by_host
from simflow.names import Algorithm
from simflow.units import counted

_SOCKETS = r"Using network Socket|via NET/Socket|NET/Socket : Using|[Pp]rovider is (tcp|sockets)"
_RDMA = r"Using network IB|via NET/IB|[Pp]rovider is (efa|cxi|verbs)|GDRDMA"
_MOST_NAMED_HOSTS = 4
_MOST_QUOTED_CHARACTERS = 120


@dataclass
class Clues:
    shown: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The evidence for each cause that has any."""
    ruled_out: set[str] = field(default_factory=set)


def clues_in(measurement: Measurement, curve: Curve) -> Clues:
    log, clues = _Log(measurement, curve), Clues()
    if curve.library.communicator.spans_domains:
        _read_transport(log, clues)
        if "tcp_fallback" not in clues.shown:
            _read_gpudirect(log, clues)
            _read_nics(log, curve, clues)
    if curve.algorithms() & {Algorithm.NVLS, Algorithm.NVLS_TREE}:
        if off := log.line(r"\b0 nvls channels|NVLS multicast support is not available"):
            clues.shown["nvls_off"] += off
        elif log.line(r"\b[1-9]\d{0,3} nvls channels"):
            clues.ruled_out.add("nvls_off")
    paths = curve.library.paths
    detour = log.line(r"via SHM|via direct shared memory") + log.set("P2P_DISABLE", "1")
    if detour and paths.has_nvlink and paths.ranks_per_server > 1:
        clues.shown["pcie_path"] += detour
    return clues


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
        given = measurement.nccl_settings | dict(curve.cluster.settings.nccl)
        self._settings = {name.upper().removeprefix("NCCL_"): text for name, text in given.items()}

    def line(self, pattern: str) -> list[str]:
        search = re.compile(pattern).search
        lines = [line for line in self.measurement.info_lines if search(line.message)]
        hosts = list(dict.fromkeys(line.host for line in lines))
        return [f"NCCL says {excerpt(lines[0].message)} on {named(hosts)}."] if lines else []

    def set(self, name: str, pattern: str) -> list[str]:
        value = self._settings.get(name, "").strip()
        return [f"NCCL_{name} is {quoted(value)}."] * bool(re.fullmatch(pattern, value, re.I))


def _read_transport(log: _Log, clues: Clues) -> None:
    # Plugins for other networks do not heed NCCL_IB_DISABLE.
    has_other = log.line(rf"{_RDMA}|Using network (?!Socket)")
    settings = [] if has_other else log.set("IB_DISABLE", "1") + log.set("NET", "socket")
    if sockets := log.line(_SOCKETS) + settings:
        clues.shown["tcp_fallback"] += sockets
        clues.ruled_out |= {"no_gpudirect", "fewer_nics"}
    elif log.line(_RDMA):
        clues.ruled_out.add("tcp_fallback")


def _read_gpudirect(log: _Log, clues: Clues) -> None:
    channels = [line for line in log.measurement.info_lines if " via NET/" in line.message]
    # Healthy servers may send without it, so only a host that never uses it counts.
    direct = {line.host for line in channels if "GDRDMA" in line.message}
    staged = [host for host in dict.fromkeys(line.host for line in channels) if host not in direct]
    if direct and not staged:
        clues.ruled_out.add("no_gpudirect")
        return
    evidence = [f"No channel via NET has GDRDMA on {named(staged)}."] * bool(staged)
    if evidence := evidence + log.set("NET_GDR_LEVEL", "0|LOC"):
        clues.shown["no_gpudirect"] += evidence


def _read_nics(log: _Log, curve: Curve, clues: Clues) -> None:
    found, expected = nics_by_host(log.measurement), nics_per_server(curve)
    if short := [host for host, count in found.items() if count < expected]:
        fewest = counted(min(found.values()), "NIC")
        clues.shown["fewer_nics"] += [
            f"NCCL found as few as {fewest} on {named(short)}, of {expected} expected.",
            *log.set("IB_HCA", ".+"),
        ]
    elif len(found) >= curve.library.communicator.servers_spanned and len({*found.values()}) == 1:
        clues.ruled_out.add("fewer_nics")

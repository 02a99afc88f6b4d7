"""Tells a run's hardware from NCCL's debug lines and from the name of its GPU."""

import re
from collections import Counter

from simflow.measure.logs.measurement import Measurement
from simflow.names import NicKind

_PORT = re.compile(r"\[\d{1,3}\][^\s/]{1,200}/(IB|RoCE)\b")
_PLUGINS = {
    NicKind.EFA: re.compile(r"NET/OFI .{0,40}(?:provider is|provider_filter to) efa", re.I),
    NicKind.SLINGSHOT: re.compile(r"NET/OFI .{0,40}provider is cxi", re.I),
    NicKind.TCPX: re.compile(r"(?:NET/|Using network )(?:GPUDirectTCPX|FasTrak)", re.I),
}
# The EFA plugin names the instance type, which fixes the NICs' count and Gbps.
_PLATFORM = re.compile(r"NET/OFI Running on (\w+)")
_PLATFORM_NICS = {"p4d": (4, 100), "p4de": (4, 100), "p5": (32, 100), "p5e": (32, 100)}
_PLATFORM_NICS["p5en"] = (16, 200)
_PCIE_CARD = re.compile(r"\b(?:PCIE|RTX|GTX|T4|L4|L20|L40S?|A10G?|A30|A40)\b", re.I)


def is_pcie_card(device_name: str | None) -> bool:
    return bool(_PCIE_CARD.search(device_name or ""))


def nics_by_host(measurement: Measurement) -> dict[str, int]:
    """How many InfiniBand or RoCE NICs NCCL found on each host that says."""
    return {host: len(ports) for host, ports in _ports_by_host(measurement).items()}


def nic_kind_in(measurement: Measurement) -> NicKind | None:
    for kind, pattern in _PLUGINS.items():
        if any(pattern.search(line.message) for line in measurement.info_lines):
            return kind
    kinds = Counter(kind for ports in _ports_by_host(measurement).values() for kind in ports)
    return NicKind.parse(kinds.most_common(1)[0][0]) if kinds else None


def platform_nics(measurement: Measurement) -> tuple[int, int] | None:
    """The count and Gbps of a whole server's NICs, where the log names its instance type."""
    names = (_PLATFORM.match(line.message) for line in measurement.info_lines)
    return next((_PLATFORM_NICS.get(name[1].lower()) for name in names if name), None)


def _ports_by_host(measurement: Measurement) -> dict[str, list[str]]:
    ports: dict[str, list[str]] = {}
    for line in measurement.info_lines:
        if line.message.startswith("NET/IB : Using") and (found := _PORT.findall(line.message)):
            # Each rank prints the list, and another rank's output may cut it short.
            ports[line.host] = max(ports.get(line.host, []), found, key=len)
    return ports

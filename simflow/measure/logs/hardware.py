"""What NCCL's INFO lines and settings say of the hardware that a run had."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from simflow.measure.logs.measurement import Measurement
from simflow.names import NicKind

_PCIE_CARD = re.compile(r"\b(?:PCIE|NVL|RTX|GTX|T4|L4|L20|L40S?|A10G?|A30|A40)\b", re.I)
_PLUGINS = {
    NicKind.EFA: re.compile(
        r"NET/OFI .{0,40}(?:(?:provider is|provider_filter to) efa|platform: p\d|Running on p\d)",
        re.I,
    ),
    NicKind.SLINGSHOT: re.compile(r"NET/OFI .{0,40}provider is cxi", re.I),
    NicKind.TCPX: re.compile(r"(?:NET/|Using network )(?:GPUDirectTCPX|FasTrak)", re.I),
}
_INSTANCE = re.compile(r"NET/OFI (?:Running on|.{0,40}is chosen for platform:) ([\w-]{1,20})")
_FOUND_NICS = re.compile(r"NET/OFI .{0,100}\(found (\d{1,3}) nics\)")
# One port, or from 2.20 to 2.23 several merged ones in braces.
_LISTED_NIC = re.compile(r"\[\d{1,3}\](?:=\{([^{}]{1,400})\}|(\S{1,200}))")
_PORT = re.compile(r"([^\s/\]]{1,200})/(IB|RoCE)\b")
_SPEED = re.compile(
    r"NET/IB ?: (?:Made virtual device )?\[\d{1,3}\] (?:name=)?([^\s:]{1,200}).{0,200}?"
    r"\bspeed=([1-9]\d{3,6})\b(?: ndevs=([1-9]))?"
)
_LAYOUT = re.compile(r"\bnRanks (\d{1,7}) nNodes (\d{1,7}) localRanks ([1-9]\d{0,3}) .*?MNNVL (\d)")
_AFFINITY = re.compile(r"[Aa]ffinity for GPU \d{1,3} (?:to|is) ([\da-f][\da-f,-]{0,2000})(?!\w)")
_MASK = re.compile(r"(?![1-9]\d$)(?:[\da-f]{2}){1,4}(?:,[\da-f]{8})*")
# A name that ends in its number. NCCL takes `mlx5` or `ib` as the start of many names.
_ONE_DEVICE = re.compile(r"(?!mlx\d\b)[\w.-]*\d(?::\d+)*")


class Nic(NamedTuple):
    """As NCCL lists it. A merged one has several ports."""

    ports: tuple[str, ...]
    kind: str


class NicList(NamedTuple):
    nics: list[Nic]
    is_whole: bool
    """False if another rank's output cut the line short."""


class Layout(NamedTuple):
    domains: int
    ranks_per_domain: int
    multi_node_nvlink: bool


def is_pcie_card(device_name: str | None) -> bool:
    return bool(_PCIE_CARD.search(device_name or ""))


def _matches(
    measurement: Measurement, pattern: re.Pattern[str]
) -> Iterator[tuple[str, re.Match[str]]]:
    lines = measurement.info_lines
    return ((line.host, found) for line in lines if (found := pattern.search(line.message)))


def nics_by_host(measurement: Measurement) -> dict[str, NicList]:
    """The InfiniBand or RoCE NICs that NCCL found on each host that says."""
    lists: dict[str, NicList] = {}
    for line in measurement.info_lines:
        if line.message.startswith("NET/IB : Using"):
            entries = (_PORT.findall("".join(each)) for each in _LISTED_NIC.findall(line.message))
            nics = [
                Nic(tuple(name for name, _ in ports), ports[0][1]) for ports in entries if ports
            ]
            if len(nics) > len(lists.get(line.host, NicList([], False)).nics):
                lists[line.host] = NicList(nics, "OOB" in line.message)
    return lists


def nic_kind_in(measurement: Measurement) -> NicKind | None:
    for kind, pattern in _PLUGINS.items():
        if any(_matches(measurement, pattern)):
            return kind
    kinds = Counter(nic.kind for each in nics_by_host(measurement).values() for nic in each.nics)
    return NicKind.parse(kinds.most_common(1)[0][0]) if kinds else None


def port_gbps_by_host(measurement: Measurement) -> dict[str, dict[str, float]]:
    """By the device's name, for the hosts that state their ports' speeds."""
    speeds: dict[str, dict[str, float]] = {}
    for host, found in _matches(measurement, _SPEED):
        for name in found[1].split("+"):
            speeds.setdefault(host, {}).setdefault(name, int(found[2]) / 1e3 / int(found[3] or 1))
    return speeds


def usual_port_gbps(measurement: Measurement) -> float | None:
    """The speed that carries most of the bandwidth. Other ports are for storage, or faulty."""
    total: Counter[float] = Counter()
    for speeds in port_gbps_by_host(measurement).values():
        for gbps in speeds.values():
            total[gbps] += round(gbps)
    return max(total, key=lambda gbps: (total[gbps], gbps), default=None)


def aws_instance(measurement: Measurement) -> str | None:
    """Such as `p5en` or `p6-b200`."""
    return next((found[1].lower() for _, found in _matches(measurement, _INSTANCE)), None)


def plugin_nics(measurement: Measurement) -> int | None:
    """How many NICs the libfabric plugin found in a server."""
    return (
        max((int(found[1]) for _, found in _matches(measurement, _FOUND_NICS)), default=0) or None
    )


def layout_in(measurement: Measurement) -> Layout | None:
    """Of the communicator that holds all ranks. NCCL counts an NVLink domain as one node."""
    layouts = (
        Layout(int(found[2]), int(found[3]), found[4] == "1")
        for _, found in _matches(measurement, _LAYOUT)
        if int(found[1]) == measurement.gpus
    )
    return max(layouts, default=None)


def cores_by_host(measurement: Measurement) -> dict[str, int]:
    """The fewest CPU cores that NCCL may use for one of a host's GPUs."""
    cores: dict[str, int] = {}
    for host, found in _matches(measurement, _AFFINITY):
        with suppress(ValueError):  # Another rank's output may cut a line.
            count = _cores_in(found[1])
            cores[host] = min(cores.get(host, count), count)
    return cores


def _cores_in(affinity: str) -> int:
    """Older releases print a mask, as `ff,0000ffff`; newer ones a list, as `0-15,32`."""
    if _MASK.fullmatch(affinity):
        return int(affinity.replace(",", ""), 16).bit_count()
    spans = (part.split("-") for part in affinity.split(","))
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


def selected_nics(hca_setting: str) -> int | None:
    """How many NICs NCCL_IB_HCA names; None if it excludes some, or gives the start of names."""
    names = hca_setting.strip().removeprefix("=").rstrip(",").split(",")
    return len(set(names)) if all(_ONE_DEVICE.fullmatch(name.strip()) for name in names) else None

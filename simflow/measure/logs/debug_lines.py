"""NCCL's own `NCCL INFO` and `NCCL WARN` lines, which may start in the middle of a row.

The hardware that a log's device name and NCCL INFO lines describe.
"""

import re
import string
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from simflow.measure.logs.measurement import InfoLine, Measurement
from simflow.measure.logs.text_rows import (
    NUMBER_PATTERN,
    REDUCTION_PATTERN,
    ROW_START,
    TYPE_PATTERN,
)
from simflow.names import NicKind

_LEVEL = re.compile(r"NCCL (INFO|WARN)\b ?")
_PROCESS = re.compile(r":(\d{1,10}):\d{1,10} \[-?\d{1,4}\] ")
_HOST_CHARACTERS = string.ascii_letters + string.digits + "._-+/"
_LONGEST_HOST = 300
_GLUED_CELL = re.compile(rf"-1|N/A|{NUMBER_PATTERN}|{TYPE_PATTERN}|{REDUCTION_PATTERN}")
_GLUED_COMMENT = re.compile(r"#\s++(?:Rank|nThread|size|Out of bounds|Collective test)\s")
# Three cells in a row, or a heading: more than a launcher's prefix.
_TABLE_TEXT = re.compile(r"\s(?:(?<=\d\s)\s*+[\d.]++\s++\w|device\s|busbw\s|nGpus\s)")
_SETTING = re.compile(r"\b(NCCL_\w++) set by environment to (.*)")


class DebugLine(NamedTuple):
    info: InfoLine
    pid: int | None
    before: str
    """The part of the table that the message interrupts."""
    after: str
    """The part of the table that interrupts the message."""


def split_debug_line(line: str, known_hosts: Container[str]) -> DebugLine | None:
    level = _LEVEL.search(line)
    if level is None:
        return None
    message, after = line[level.end() :], ""
    if "  " in message and (glued := _GLUED_COMMENT.search(message) or ROW_START.search(message)):
        message, after = message[: glued.start()], message[glued.start() :]
    process = _PROCESS.search(line, 0, level.start())
    head = line[: (process or level).start()]
    host = head[len(head.rstrip(_HOST_CHARACTERS)) :][-_LONGEST_HOST:] if process else ""
    before = ""
    if _TABLE_TEXT.search(head):
        host = _without_cell(host, known_hosts)
        before = head.removesuffix(host)
    info = InfoLine(host, message.strip(), level[1] == "WARN")
    return DebugLine(info, int(process[1]) if process else None, before, after)


def _without_cell(word: str, known_hosts: Container[str]) -> str:
    """The host's name in a word that may start with a cell, as `-1node7` does."""
    for cut in range(len(word)):
        if word[cut:] in known_hosts:
            return word[cut:]
    cell = _GLUED_CELL.match(word)
    return word[cell.end() :] if cell else word


def environment_setting(message: str) -> dict[str, str]:
    """The variable that a message reports as set, if it reports one."""
    match = _SETTING.search(message)
    return {match[1]: match[2].removesuffix(".")} if match else {}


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

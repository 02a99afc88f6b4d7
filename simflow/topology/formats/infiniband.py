"""Reads the output of `ibnetdiscover`, in both its forms, and of `iblinkinfo`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from simflow.errors import InputError, quoted
from simflow.topology.cabling.parts import Device, Parts, Port, Wire

MAX_PORTS = 1 << 20
_LONGEST_LINE = 2000
_AGAIN = "Save the tool's whole output again"
# What one lane carries after its encoding, and the rate that iblinkinfo prints for it.
_LANE_GBPS = {"SDR": 2, "DDR": 4, "QDR": 8, "FDR10": 10, "FDR": 13.64}
_LANE_GBPS |= {"EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}
_SIGNALLING = {
    2: "SDR",
    5: "DDR",
    10: "QDR",
    14: "FDR",
    25: "EDR",
    53: "HDR",
    106: "NDR",
    212: "XDR",
}
_UNICAST_LIDS = range(1, 0xC000)

_GUID = r'"[SHR]-([\da-f]{1,16})"'
_RECORD = re.compile(rf'\b(Switch|Ca|Rt)\s*+\d{{1,4}}\s*+{_GUID}\s*+(?:#\s*+"(.*)")?', re.I)
_CHASSIS = re.compile(r"sysimgguid=0x([\da-f]{1,16})", re.I)
_NUMBER = r"\[(\d{1,4})\](?:\[ext \d{1,4}\])?(?:\([\da-f]{1,16}\))?"
_PORT = re.compile(
    rf"{_NUMBER}\s*+{_GUID}{_NUMBER}\s*+#\s*+(?:lid\s++(\d{{1,5}}))?.*\s(\d{{1,2}})x(\w++)", re.I
)
_STARTS_A_PORT = re.compile(r'\s*+\[\d{1,4}\]\s*+(?:["(\[]|$)')

_END = r"(CA|SW|RT)\s++(\d{1,5})\s++(\d{1,4})\s++0x([\da-f]{1,16})"
_ONE_END = re.compile(rf"\b{_END}\s++(\d{{1,2}})x\s++(\S++)", re.I)
_OTHER_END = re.compile(rf"\s++-\s++{_END}\s++\(\s*+'(.*?)'\s++-\s++'(.*)'\s*+\)", re.I)

_SECTION = re.compile(r"\b(?:Switch:?\s++0x([\da-f]{1,16})|CA:)\s(.*):\s*+$", re.I)
_LINK_INFO = re.compile(
    r"(\d{1,5})\s++(\d{1,4})\[[^\]]*+\]\s*+==\(\s*+(\d{1,2})X\s++([\d.]++)\s*+Gbps(.*?)\)==>"
    r'\s*+(\d{1,5})\s++(\d{1,4})\[[^\]]*+\]\s*+"(.*)"',
    re.I,
)


class _Seen(NamedTuple):
    """What one port's line says."""

    peer: Port
    gbps: float
    line: int


class _Listing:
    """Each cable is listed from both its ends, which shows what is cut off or contradicts."""

    def __init__(self) -> None:
        self.parts, self._seen = Parts(), dict[Port, _Seen]()

    def add(self, port: Port, peer: Port, width: str, speed: str, line: int) -> None:
        if speed.upper() not in _LANE_GBPS or not int(width):
            fix = f"If the line is whole, write one of {', '.join(_LANE_GBPS)}"
            raise InputError(f"the speed {quoted(f'{width}x{speed}')} is unknown", fix, line=line)
        seen = _Seen(peer, int(width) * _LANE_GBPS[speed.upper()], line)
        earlier = self._seen.setdefault(port, seen)
        if earlier[:2] != seen[:2] or port.device == peer.device:
            cause = f"this port is listed otherwise on line {earlier.line}"
            cause = "this port is cabled to its own device" if earlier is seen else cause
            raise InputError(cause, "Give one dump, unedited", line=line)
        if len(self._seen) > MAX_PORTS:
            raise InputError(f"it lists over {MAX_PORTS:,} ports, the limit", "Split it", line=line)

    def finished(self, lists_adapters: bool) -> Parts:
        devices, peers = (
            self.parts.devices,
            Counter(seen.peer.device for seen in self._seen.values()),
        )
        listed, claimed = {port.device for port in self._seen}, dict[Port, int]()
        for port, (peer, gbps, line) in self._seen.items():
            back = self._seen.get(peer)
            if (back and back[:2] != (port, gbps)) or claimed.setdefault(peer, line) != line:
                other = back.line if back else claimed[peer]
                cause = f"this cable's other end is listed otherwise on line {other}"
                raise InputError(cause, "Give one dump, taken while no link changed", line=line)
            if back is None and (lists_adapters or devices[peer.device].is_switch):
                is_spur = peer.device not in listed and peers[peer.device] == 1
                if lists_adapters or not (is_spur and devices[port.device].is_switch):
                    cause = "this cable's other end is not listed, so the dump is cut off"
                    raise InputError(cause, _AGAIN, line=line)
                self.parts.warnings.append(
                    f"Line {line} leads to a switch whose ports are not listed, so the dump may "
                    "be cut off."
                )
            if back is None or line < back.line:
                self.parts.wires.append(Wire(port, peer, gbps))
        if not self.parts.wires:
            raise InputError("the dump lists no cable", _AGAIN)
        self.parts.lids = {
            port: lid for port, lid in self.parts.lids.items() if lid in _UNICAST_LIDS
        }
        return self.parts


def reader_of(text: str) -> Callable[[str], Parts] | None:
    """None if the text is no such output."""
    top = text[:200_000]
    for sign, reader in ((_RECORD, _records), (_ONE_END, _port_lines), (_LINK_INFO, _link_info)):
        if any(sign.search(line) for _, line in _lines(top)):
            return reader
    return None


def _lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(text.split("\n"), 1)
    return ((number, line) for number, line in lines if len(line) <= _LONGEST_LINE)


def _guid(digits: str) -> str:
    return f"0x{int(digits, 16):016x}"


def _cut(number: int) -> InputError:
    return InputError("this port's line is cut off or damaged", _AGAIN, line=number)


def _records(text: str) -> Parts:
    listing, device, chassis = _Listing(), None, None
    for number, line in _lines(text):
        if device and (found := _PORT.search(line)):
            port = Port(device, int(found[1]))
            listing.add(port, Port(_guid(found[2]), int(found[3])), found[5], found[6], number)
            listing.parts.lids[port] = int(found[4] or 0)
        elif found := _RECORD.search(line):
            device = _guid(found[2])
            is_switch, description = found[1].lower() == "switch", found[3] or ""
            listing.parts.devices[device] = Device(is_switch, description, chassis or device)
            chassis = None
        elif found := _CHASSIS.search(line):
            chassis = _guid(found[1]) if int(found[1], 16) else None
        elif _STARTS_A_PORT.match(line):
            raise _cut(number)
    return listing.finished(lists_adapters=True)


def _port_lines(text: str) -> Parts:
    listing = _Listing()
    for number, line in _lines(text):
        if not (own := _ONE_END.search(line)):
            if re.match(r"\s*+(?:CA|SW)\s++\d", line):
                raise _cut(number)
        elif other := _OTHER_END.match(line, own.end()):
            ports = [Port(_guid(end[4]), int(end[3])) for end in (own, other)]
            for port, end, description in zip(ports, (own, other), other.group(5, 6), strict=True):
                # This form does not give the chassis, but a chip's description starts with it.
                chassis = (
                    description.partition(":")[0] if description.count("/") > 1 else port.device
                )
                listing.parts.devices[port.device] = Device(
                    end[1].upper() == "SW", description, chassis
                )
                listing.parts.lids[port] = int(end[2])
            listing.add(ports[0], ports[1], own[5], own[6], number)
        elif not re.fullmatch(r"\s++'.*'\s*+", line[own.end() :]):
            raise _cut(number)
    return listing.finished(lists_adapters=False)


def _link_info(text: str) -> Parts:
    """Peers are given by LID, which only a switch is sure to have."""
    listing, rows, switch_at = _Listing(), [], dict[str, str]()
    section: re.Match[str] | None = None
    for number, line in _lines(text):
        if found := _LINK_INFO.search(line):
            rows.append((number, section, found))
            switch_at |= {found[1]: _guid(section[1])} if section and section[1] else {}
        elif header := _SECTION.search(line):
            section = header
        elif "==(" in line and not re.search(r"\b(?:Down|Init\w*+|Armed)\s*+/.*\)==>", line, re.I):
            raise _cut(number)
    switch_ports = {found.group(1, 2) for _, section, found in rows if section and section[1]}
    for number, section, found in rows:
        _, own_number, width, rate, remark, lid, peer_number, description = found.groups()
        if section is None:
            raise InputError(
                "this port is under no switch", "Run iblinkinfo without -l", line=number
            )
        is_switch = lid in switch_at or description.startswith("MF0;") or not section[1]
        peer = Port(
            switch_at.get(lid, f"lid {lid}" if is_switch else f"line {number}"), int(peer_number)
        )
        devices = listing.parts.devices
        devices.setdefault(peer.device, Device(is_switch, description, peer.device))
        if section[1]:
            guid, own = _guid(section[1]), section[2].strip()
            devices[guid] = Device(True, own, own.partition(":")[0] if own.count("/") > 1 else guid)
            speed = _SIGNALLING.get(int(rate.partition(".")[0][:9] or 0), rate)
            speed = "FDR10" if "FDR10" in remark.upper() else speed
            listing.add(Port(guid, int(own_number)), peer, width, speed, number)
            listing.parts.lids[peer] = int(lid)
        elif (lid, peer_number) not in switch_ports:
            cause = "this adapter's switch port is not listed, so the dump is cut off"
            raise InputError(cause, _AGAIN, line=number)
    return listing.finished(lists_adapters=False)

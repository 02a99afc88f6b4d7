"""Which NIC is beside which GPU, from `nvidia-smi topo -m` or from NCCL's topology XML."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.topology.host_list import natural_order

MAX_SERVER_TOPO_MIB = 1
_FIX = "Give the output of nvidia-smi topo -m, or the file that NCCL_TOPO_DUMP_FILE writes"
_DISTANCES = {"PIX": 0, "PXB": 1, "PHB": 2, "NODE": 3, "SYS": 4, "SOC": 4}
_ESCAPE = re.compile(r"\x1b?\[\d{1,2}m")
_GPU = re.compile(r"GPU\d{1,3}")
_LEGEND = re.compile(r"\b(NIC\d{1,3})\s*+:\s*+(\S++)", re.I)
_GPU_CLASSES, _NIC_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200"), ("0x0200", "0x0207")


class ServerTopo(NamedTuple):
    gpus: int
    nics: list[str]
    """The GPUs' NICs, in the order of their GPUs."""
    all_nics: list[str]
    """In the order of their devices."""


def read_server_topo(path: StrPath) -> ServerTopo:
    text = read_text(path, MAX_SERVER_TOPO_MIB)
    with located(path):
        names, distances = _from_xml(text) if "<system" in text else _from_matrix(text)
        if not (names and distances):
            raise InputError("it lists no GPU with a NIC", _FIX)
    # A NIC is a GPU's if no other NIC is nearer to that GPU. GPUs that are equally near share.
    chosen: dict[int, None] = {}
    for row in distances:
        nearest = [nic for nic, distance in enumerate(row) if distance == min(row)]
        sharers = sum(other == row for other in distances)
        free = [nic for nic in nearest if nic not in chosen]
        chosen |= dict.fromkeys(free[: max(len(nearest) // sharers, 1)])
    return ServerTopo(
        len(distances), [names[nic] for nic in chosen], sorted(names, key=natural_order)
    )


def _from_matrix(text: str) -> tuple[list[str], list[list[int]]]:
    text = _ESCAPE.sub("", text)
    columns, rows = list[str](), dict[str, list[int]]()
    for number, line in enumerate(text.split("\n"), 1):
        words = line.replace("|", " ").split()
        upper = [word.upper() for word in words]
        if not columns and upper[:1] == ["GPU0"] and "X" not in upper:
            columns = words[: upper.index("CPU")] if "CPU" in upper else words
        elif columns and upper and _GPU.fullmatch(upper[0]) and "X" in upper:
            cells = dict(zip(columns, upper[1:], strict=False))
            own = [cells.get(name, "") for name in columns if not _GPU.fullmatch(name.upper())]
            if unknown := [cell for cell in own if cell not in _DISTANCES]:
                cause = (
                    f"{quoted(unknown[0])} is no path to a NIC"
                    if unknown[0]
                    else "this row is cut off"
                )
                raise InputError(cause, _FIX, line=number)
            rows[upper[0]] = [_DISTANCES[cell] for cell in own]
    if absent := [
        name for name in columns if _GPU.fullmatch(name.upper()) and name.upper() not in rows
    ]:
        raise InputError(f"the row of {absent[0]} is missing", _FIX)
    legend = {column.upper(): name for column, name in _LEGEND.findall(text)}
    names = [legend.get(name.upper(), name) for name in columns if not _GPU.fullmatch(name.upper())]
    return names, list(rows.values())


def _from_xml(text: str) -> tuple[list[str], list[list[int]]]:
    start, end = text.index("<system"), text.rfind("</system>")
    above = text.count("\n", 0, start)
    try:  # From the root element on, so no entity can be declared.
        root = ElementTree.fromstring(text[start : end + len("</system>") if end > 0 else None])
    except ElementTree.ParseError as error:
        raise InputError(
            "the XML is cut off or damaged", _FIX, line=above + error.position[0]
        ) from None
    devices = sorted(_devices(root), key=lambda each: each[0].get("busid", ""))
    gpus = [path for pci, path in devices if pci.get("class", "").startswith(_GPU_CLASSES)]
    nics = [(pci, path) for pci, path in devices if pci.get("class", "").startswith(_NIC_CLASSES)]
    named = ([net.get("name") for net in pci.iter("net")] for pci, _ in nics)
    # Drivers number their devices in the order of their bus ids.
    names = [(own and own[0]) or f"NIC{index}" for index, own in enumerate(named)]
    return names, [[-len(gpu & path) for _, path in nics] for gpu in gpus]


def _devices(root: ElementTree.Element) -> Iterator[tuple[ElementTree.Element, frozenset[int]]]:
    """Each with the CPU and the bridges above it."""
    parents = {child: parent for parent in root.iter() for child in parent}
    for pci in root.iter("pci"):
        above, element = set[int](), pci
        while element in parents and len(above) < 16:
            above.add(id(element := parents[element]))
        yield pci, frozenset(above)

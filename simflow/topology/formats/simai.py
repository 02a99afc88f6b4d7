"""SimAI's topology file: a header, the switch ids, then a link a line."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, atomic_write, read_text, restored_on_error
from simflow.hardware.gpus import MAX_GPUS_PER_SERVER, find_gpu_type
from simflow.topology.fabric import MAX_CABLES, MAX_GPUS, MAX_NODES, Fabric, NodeKind
from simflow.topology.formats.sidecar import (
    apply_sidecar,
    read_sidecar,
    remove_sidecar,
    sidecar_of,
    sidecar_path,
    write_sidecar,
)
from simflow.topology.formats.simai_hardware import (
    implied_fabric,
    link_warnings,
    unknown_type_warning,
)
from simflow.topology.formats.simai_links import parse_node_id, read_links, write_links
from simflow.topology.formats.simai_text import (
    MAX_NOISE_LINES,
    Line,
    content_lines,
    count_mismatch,
    cut,
    is_number,
    parse_whole,
    resembles_link,
    resembles_topology_header,
    resembles_workload_header,
)
from simflow.units import counted

MAX_TOPOLOGY_MIB = 512
_HEADER_FIELDS = 6
_FIELDS_SAMPLED = 1000  # Enough to tell a line of ids from a line of links.
_HEADER_FORM = (
    "Write the header as: nodes, GPUs per server, NVSwitches, network switches, links and GPU "
    "type, parted by spaces, like 19 8 2 1 32 H100"
)


class _Header(NamedTuple):
    line: int
    nodes: int
    gpus_per_server: int
    nvswitches: int
    switches: int
    links: int
    gpu_name: str

    @property
    def gpus(self) -> int:
        return self.nodes - self.nvswitches - self.switches


def read_topology(path: StrPath) -> Fabric:
    """The fabric in a SimAI topology file and, if it has one, its sidecar.

    Raises InputError for a file that is damaged. Whether GPUs can reach each other is not checked.
    """
    with located(path):
        fabric, gpu_name = _parse(read_text(path, MAX_TOPOLOGY_MIB))
    sidecar = read_sidecar(path, fabric)
    is_described = find_gpu_type(gpu_name) or (sidecar and sidecar.gpu_type)
    warnings = [] if is_described else [unknown_type_warning(gpu_name)]
    if sidecar is not None:
        fabric = apply_sidecar(sidecar, fabric)
    return dataclasses.replace(fabric, path=str(path), warnings=(*warnings, *link_warnings(fabric)))


def _parse(text: str) -> tuple[Fabric, str]:
    lines = content_lines(text)
    header_line, *after_header = _find_header(text, lines)
    header = _parse_header(header_line)
    id_lines, first_link = _take_id_lines(text, chain(after_header, lines), header)
    node_kind = _node_kinds(id_lines, header)
    cables, first_noise = read_links(text, first_link, header.nodes, header.links)
    if len(cables) != header.links:
        raise count_mismatch("links", header.links, len(cables), header.line, first_noise)
    fabric = implied_fabric(node_kind, cables, header.gpus_per_server, header.gpu_name)
    return fabric, header.gpu_name


def _find_header(text: str, lines: Iterator[Line]) -> tuple[Line, ...]:
    """The header, then any data that shares its line, as SimAI ignores line ends."""
    is_workload = False
    for line in islice(lines, MAX_NOISE_LINES + 1):
        if is_workload and len(line.fields) == 1 and is_number(line.text):
            break
        if _is_header_then_data(line.fields):
            return cut(text, line, _HEADER_FIELDS)
        if resembles_topology_header(line):
            return (line,)
        if resembles_link(line) and is_number(line.fields[0]):
            cause = f"there is no header before or in {quoted(line.text)}"
            raise InputError(cause, _HEADER_FORM, line=line.number)
        is_workload = is_workload or resembles_workload_header(line)
    if is_workload:
        raise InputError(
            "this is a SimAI workload, not a topology",
            "Give a topology file here; `simflow topo` writes one",
        )
    raise InputError("this is not a SimAI topology: it has no header", _HEADER_FORM)


def _is_header_then_data(fields: list[str]) -> bool:
    numbers = [is_number(field) for field in fields[: _HEADER_FIELDS + 1]]
    return numbers == [True] * 5 + [False, True]


def _parse_header(line: Line) -> _Header:
    fields = line.fields
    if len(fields) != _HEADER_FIELDS:
        cause = f"the header {quoted(line.text)} has {counted(len(fields), 'field')}, and needs 6"
        raise InputError(cause, _HEADER_FORM, line=line.number)
    with located(None, line.number):
        header = _Header(
            line=line.number,
            nodes=parse_whole(fields[0], "the node count", 1, MAX_NODES),
            gpus_per_server=parse_whole(fields[1], "GPUs per server", 1, MAX_GPUS_PER_SERVER),
            nvswitches=parse_whole(fields[2], "the NVSwitch count", 0, MAX_NODES),
            switches=parse_whole(fields[3], "the network switch count", 0, MAX_NODES),
            links=parse_whole(fields[4], "the link count", 0, MAX_CABLES),
            gpu_name=fields[5].strip("\"'"),
        )
    if not 1 <= header.gpus <= MAX_GPUS:
        raise InputError(
            f"{header.nodes} nodes less {header.nvswitches} NVSwitches and {header.switches} "
            f"network switches leave {header.gpus} GPUs",
            f"The node count includes switches, and must leave from 1 to {MAX_GPUS} GPUs",
            line=line.number,
        )
    return header


def _take_id_lines(
    text: str, lines: Iterator[Line], header: _Header
) -> tuple[list[Line], Line | None]:
    """The lines of switch ids, and the line after them."""
    id_lines: list[Line] = []
    missing = header.nvswitches + header.switches
    for line in lines:
        if missing > 0 and _is_ids_then_link(line.fields, missing):
            ids, links = cut(text, line, missing)
            return [*id_lines, ids], links
        if all(map(is_number, line.fields[:_FIELDS_SAMPLED])):
            # Five bare numbers after a complete list are a link that lacks its units.
            is_ids = missing > 0 or len(line.fields) != 5
        else:
            is_ids = missing >= len(line.fields) and not _has_link_units(line)
        if not is_ids or missing < -MAX_NOISE_LINES:
            return id_lines, line
        id_lines.append(line)
        missing -= len(line.fields)
    return id_lines, None


def _is_ids_then_link(fields: list[str], ids: int) -> bool:
    rate = ids + 2
    return (
        len(fields) >= ids + 5
        and not is_number(fields[rate])
        and all(map(is_number, fields[:rate]))
    )


def _has_link_units(line: Line) -> bool:
    return len(line.fields) <= 7 and sum(not is_number(field) for field in line.fields) >= 2


def _node_kinds(id_lines: list[Line], header: _Header) -> NDArray[np.int8]:
    declared = header.nvswitches + header.switches
    found = sum(len(line.fields) for line in id_lines)
    if found != declared:
        at = id_lines[-1].number if id_lines else header.line
        raise count_mismatch("switch ids", declared, found, at)
    gpus = header.gpus
    listed: dict[int, None] = {}
    for line in id_lines:
        with located(None, line.number):
            for field in line.fields:
                node = parse_node_id(field, header.nodes)
                if node in listed:
                    raise InputError(f"switch id {node} is listed twice", "List each switch once")
                if node < gpus:
                    raise InputError(
                        f"switch id {node} is among the GPUs' ids, which are 0-{gpus - 1}",
                        f"Give switches the ids {gpus}-{header.nodes - 1}",
                    )
                listed[node] = None
    node_kind = np.full(header.nodes, NodeKind.SWITCH, np.int8)
    node_kind[:gpus] = NodeKind.GPU
    node_kind[list(islice(listed, header.nvswitches))] = NodeKind.NVSWITCH
    return node_kind


def write_topology(fabric: Fabric, path: StrPath) -> None:
    """Write a SimAI topology file, and a sidecar if that file alone would read back differently.

    A sidecar left by an earlier topology is removed. On an InputError, neither file has changed.
    """
    write_spelt_topology(fabric, path, fabric.gpu_type.name, partial(write_links, fabric.cables))


def write_spelt_topology(
    fabric: Fabric, path: StrPath, gpu_name: str, write_link_lines: Callable[[TextIO], None]
) -> None:
    """`write_topology`, with the caller's spelling of the GPU type and of the links."""
    nvswitches = np.flatnonzero(fabric.node_kind == NodeKind.NVSWITCH).tolist()
    switches = np.flatnonzero(fabric.node_kind == NodeKind.SWITCH).tolist()
    sidecar = sidecar_of(fabric)
    alone = implied_fabric(
        fabric.node_kind, fabric.cables, fabric.gpus_per_server, fabric.gpu_type.name
    )
    needs_sidecar = sidecar != sidecar_of(alone)
    if needs_sidecar and os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        cause = "this topology needs a sidecar file beside it, and this is not a regular file"
        raise InputError(cause, "Give a file name", path)
    with restored_on_error(sidecar_path(path)), atomic_write(path) as file:
        file.write(
            f"{len(fabric.node_kind)} {fabric.gpus_per_server} {len(nvswitches)} {len(switches)} "
            f"{len(fabric.cables)} {gpu_name}\n"
        )
        file.write("".join(f"{node} " for node in nvswitches + switches) + "\n")
        write_link_lines(file)
        # A full disk must show before the sidecar is touched.
        file.flush()
        if needs_sidecar:
            write_sidecar(sidecar, path)
        else:
            remove_sidecar(path)

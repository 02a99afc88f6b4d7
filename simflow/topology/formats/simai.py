"""Reads and writes SimAI's topology file: a header, the switch ids, then a link a line.

The links go to and from arrays a block at a time, since a file may have millions.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, atomic_write, restored_on_error
from simflow.hardware.gpus import MAX_GPUS_PER_SERVER, find_gpu_type
from simflow.topology.fabric import MAX_CABLES, MAX_GPUS, MAX_NODES, Cables, Fabric, NodeKind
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
from simflow.units import counted, format_decimal, format_speed, parse_speed_gbps, parse_time_us

MAX_TOPOLOGY_MIB = 512
_HEADER_FIELDS = 6
_FIELDS_SAMPLED = 1000  # Enough to tell a line of ids from a line of links.
_HEADER_FORM = (
    "Write the header as: nodes, GPUs per server, NVSwitches, network switches, links and GPU "
    "type, parted by spaces, like 19 8 2 1 32 H100"
)
_OTHER_FORMATS = "Or give the output of ibnetdiscover or iblinkinfo, or Slurm's topology.conf"

# Blocks bound the memory that Python's strings take, whatever the size of the file.
_BLOCK_CHARACTERS = 1 << 18
_BLOCK_LINKS = 1 << 14
_FIELDS = 5
_MOST_EXTRA_LINKS_COUNTED = 100_000
_INT64_DIGITS = 18
_LINK_FORM = "Write a link as: node node rate delay error-rate, like 0 16 400Gbps 0.0005ms 0"
_PLAIN_ENDS = re.compile(r"\n[ \t]*+([0-9]{1,9}+[ \t]++[0-9]{1,9}+)[ \t]")
_COMMENT = re.compile(r"#(?<!\S#).*")
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[a-zµμ/]+ )", re.IGNORECASE)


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


class _LinkTexts(NamedTuple):
    """Link lines cut in two, because thousands of them share the same second part."""

    ends: list[str]
    """Two node ids, in digits."""
    properties: list[str]
    """Rate, delay and error rate."""
    line_numbers: Sequence[int]


def simai_fabric(text: str, path: StrPath) -> Fabric:
    """From the text of the file `path`, and from its sidecar if it has one."""
    with located(path):
        fabric, gpu_name = _parse(text)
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
    cables, first_noise = _read_links(text, first_link, header.nodes, header.links)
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
    raise InputError(
        "this is not a SimAI topology: it has no header", f"{_HEADER_FORM}. {_OTHER_FORMATS}"
    )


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
                node = _parse_node_id(field, header.nodes)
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


def _read_links(
    text: str, first: Line | None, nodes: int, declared: int
) -> tuple[Cables, Line | None]:
    """The links from line `first` on, and the first line of any other text that follows them."""
    # Links whose delays all differ still share their rates, so each field has its own cache.
    parsers = [
        lru_cache(1024)(each) for each in (parse_rate_gbps, parse_delay_us, parse_error_rate)
    ]
    parts = [_cables(_LinkTexts([], [], []), nodes, parsers)]
    noise: list[Line] = []
    found = 0
    for block, first_number in _blocks(text, first):
        links = None if noise else _plain_links(block, first_number)
        links = links or _edited_links(block, first_number, nodes, noise)
        parts.append(_cables(links, nodes, parsers))
        found += len(parts[-1])
        if found > declared + _MOST_EXTRA_LINKS_COUNTED:
            raise InputError(
                f"the number of links is wrong: {declared} declared and at least {found} found",
                "Correct the count, or remove the extra links",
            )
    return Cables.concatenate(parts), noise[0] if noise else None


def _blocks(text: str, first: Line | None) -> Iterator[tuple[str, int]]:
    """Runs of whole lines, each with the number of its first line."""
    if first is None:
        return
    start, number = first.offset, first.number
    while start < len(text):
        end = text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(text)
        yield text[start:end], number
        number += text.count("\n", start, end)
        start = end


def _plain_links(block: str, first_number: int) -> _LinkTexts | None:
    """The fast path, for a block with two ids and three more fields on every line."""
    if len(block) > 2 * _BLOCK_CHARACTERS:
        return None
    block = "\n" + (_COMMENT.sub("", block) if "#" in block else block).rstrip()
    pieces = _PLAIN_ENDS.split(block)
    ends, properties = pieces[1::2], pieces[2::2]
    if len(ends) != block.count("\n") or any(len(text.split()) != 3 for text in set(properties)):
        return None
    return _LinkTexts(ends, properties, range(first_number, first_number + len(ends)))


def _edited_links(block: str, first_number: int, nodes: int, noise: list[Line]) -> _LinkTexts:
    """A block's links, a line at a time. Lines that are no links are added to `noise`."""
    ends, properties, line_numbers = [], [], []
    for line in _one_link_each(content_lines(block, first_number)):
        fields = line.fields
        ids = "".join(fields[:2])
        is_plain = len(fields) == _FIELDS and ids.isascii() and ids.isdigit()
        if not (is_plain or resembles_link(line)) and len(noise) < MAX_NOISE_LINES:
            noise.append(line)
            continue
        if noise:
            raise InputError(
                f"{quoted(noise[0].text)} is not a link",
                f"Start a comment with #. {_LINK_FORM}",
                line=noise[0].number,
            )
        if len(fields) > _FIELDS:
            fields = _SPACE_BEFORE_UNIT.sub("", line.text).split()
        if len(fields) == _FIELDS + 1 and resembles_topology_header(line):
            cause = f"{quoted(line.text)} looks like a second header"
            raise InputError(cause, f"Keep one topology in a file. {_LINK_FORM}", line=line.number)
        if len(fields) != _FIELDS:
            cause = f"{quoted(line.text)} has {counted(len(fields), 'field')} where 5 are needed"
            raise InputError(cause, _LINK_FORM, line=line.number)
        if not is_plain or len(ids) > _INT64_DIGITS:
            with located(None, line.number):
                fields = [str(_parse_node_id(field, nodes)) for field in fields[:2]] + fields[2:]
        ends.append(" ".join(fields[:2]))
        properties.append(" ".join(fields[2:]))
        line_numbers.append(line.number)
    return _LinkTexts(ends, properties, line_numbers)


def _one_link_each(lines: Iterator[Line]) -> Iterator[Line]:
    """SimAI ignores line ends, so a line may hold several whole links."""
    for line in lines:
        fields = line.fields
        is_several = len(fields) > _FIELDS and len(fields) % _FIELDS == 0
        if is_several and resembles_link(line._replace(fields=fields[-_FIELDS:])):
            for start in range(0, len(fields), _FIELDS):
                yield Line(line.number, fields[start : start + _FIELDS], line.offset)
        else:
            yield line


def _cables(links: _LinkTexts, nodes: int, parsers: Sequence[Callable[[str], float]]) -> Cables:
    ends = np.fromstring(" ".join(links.ends), np.int64, sep=" ").reshape(-1, 2)
    is_bad = (ends[:, 0] == ends[:, 1]) | (ends[:, 0] >= nodes) | (ends[:, 1] >= nodes)
    if is_bad.any():
        link = int(is_bad.argmax())
        with located(None, links.line_numbers[link]):
            node, _ = (_parse_node_id(field, nodes) for field in links.ends[link].split())
            raise InputError(f"this link joins node {node} to itself", "Correct one of its ends")
    distinct = {text: index for index, text in enumerate(dict.fromkeys(links.properties))}
    table = np.empty((3, len(distinct)))
    gbps_of, us_of, error_rate_of = parsers
    for text, index in distinct.items():
        rate, delay, error_rate = text.split()
        try:
            values = gbps_of(rate), us_of(delay), error_rate_of(error_rate)
        except InputError as error:
            line = links.line_numbers[links.properties.index(text)]
            raise InputError(error.cause, error.fix, line=line) from None
        table[:, index] = values
    indices = np.fromiter(map(distinct.__getitem__, links.properties), np.intp, len(ends))
    return Cables(ends.astype(np.int32), *table[:, indices])


def _parse_node_id(field: str, nodes: int) -> int:
    if field.isascii() and field.isdigit() and len(field) < 10 and int(field) < nodes:
        return int(field)
    if is_number(field) and not 0 <= float(field) < nodes:
        raise InputError(
            f"node {field} does not exist; valid ids are 0-{nodes - 1}",
            "Correct the id, or raise the header's node count",
        )
    return parse_whole(field, "a node id", 0, nodes - 1)


def parse_rate_gbps(field: str) -> float:
    if is_number(field) and float(field) > 0:
        raise InputError(
            f"the rate {quoted(field)} has no unit, and SimAI would read it as bit/s",
            f"Write {field}Gbps, or {field}bps if that is meant",
        )
    return parse_speed_gbps(field)


def parse_delay_us(field: str) -> float:
    if is_number(field) and float(field) > 0:
        raise InputError(
            f"the delay {quoted(field)} has no unit, and SimAI would read it as seconds",
            f"Write {field}ms, {field}us or {field}ns, or {field}s if that is meant",
        )
    return parse_time_us(field)


def parse_error_rate(field: str) -> float:
    if not is_number(field) or not 0 <= float(field) <= 1:
        raise InputError(f"the error rate is {quoted(field)}", "Give a number from 0 to 1")
    return abs(float(field))


def write_topology(fabric: Fabric, path: StrPath) -> None:
    """Write a SimAI topology file, and a sidecar if that file alone would read back differently.

    Parameters
    ----------
    fabric : Fabric
        From `build_fabric` or `read_topology`.
    path : str or path-like
        The file to write or replace. A sidecar left by an earlier topology is removed.

    Raises
    ------
    InputError
        If a file cannot be written. Neither file has then changed.

    Examples
    --------
    >>> import simflow
    >>> simflow.write_topology(simflow.build_fabric(16, nics_per_server=4), "shared_nics")
    >>> simflow.summarize(simflow.read_topology("shared_nics")).nics
    8
    """
    write_spelt_topology(fabric, path, fabric.gpu_type.name, partial(_write_links, fabric.cables))


def write_spelt_topology(
    fabric: Fabric, path: StrPath, gpu_name: str, write_link_lines: Callable[[TextIO], None]
) -> None:
    """`write_topology`, with the caller's spelling of the GPU type and of the links."""
    nvswitches = np.flatnonzero(fabric.node_kind == NodeKind.NVSWITCH).tolist()
    switches = np.flatnonzero(fabric.node_kind == NodeKind.SWITCH).tolist()
    is_stream = os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113
    sidecar = sidecar_of(replace(fabric, parts=None) if is_stream else fabric)  # Only for the bill.
    alone = implied_fabric(
        fabric.node_kind, fabric.cables, fabric.gpus_per_server, fabric.gpu_type.name
    )
    needs_sidecar = sidecar != sidecar_of(alone)
    if needs_sidecar and is_stream:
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


def _write_links(cables: Cables, file: TextIO) -> None:
    for start in range(0, len(cables), _BLOCK_LINKS):
        block = slice(start, start + _BLOCK_LINKS)
        columns = cables.gbps[block], cables.latency_us[block], cables.error_rate[block]
        # Equal codes mean equal properties, which are then formatted once.
        codes = np.zeros(len(columns[0]), np.int64)
        for column in columns:
            codes = codes * _BLOCK_LINKS + np.searchsorted(np.sort(column), column)
        _, firsts, indices = np.unique(codes, return_index=True, return_inverse=True)
        properties = [_properties_text(*(column[link] for column in columns)) for link in firsts]
        write_spelt_links(cables.ends[block], properties, indices, file)


def write_spelt_links(
    ends: NDArray[np.int32], properties: Sequence[str], choice: NDArray[np.integer], file: TextIO
) -> None:
    """Write link i with the rate, delay and error rate that `properties[choice[i]]` spells."""
    templates = [f"%d %d {text}\n" for text in properties]
    for start in range(0, len(ends), _BLOCK_LINKS):
        block = slice(start, start + _BLOCK_LINKS)
        template = "".join(map(templates.__getitem__, choice[block].tolist()))
        file.write(template % tuple(ends[block].ravel().tolist()))


def _properties_text(gbps: float, latency_us: float, error_rate: float) -> str:
    return f"{format_speed(gbps)} {format_decimal(latency_us, -3)}ms {format_decimal(error_rate)}"

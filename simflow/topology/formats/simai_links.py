"""The link lines of a SimAI topology file, to and from arrays, a block at a time."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, located, quoted
from simflow.topology.fabric import Cables
from simflow.topology.formats.simai_text import (
    MAX_NOISE_LINES,
    Line,
    content_lines,
    is_number,
    parse_whole,
    resembles_link,
    resembles_topology_header,
)
from simflow.units import counted, format_decimal, format_speed, parse_speed_gbps, parse_time_us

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


class _LinkTexts(NamedTuple):
    """Link lines cut in two, because thousands of them share the same second part."""

    ends: list[str]
    """Two node ids, in digits."""
    properties: list[str]
    """Rate, delay and error rate."""
    line_numbers: Sequence[int]


def read_links(
    text: str, first: Line | None, nodes: int, declared: int
) -> tuple[Cables, Line | None]:
    """The links from line `first` on, and the first line of any other text that follows them."""
    parts = [_cables(_LinkTexts([], [], []), nodes)]
    noise: list[Line] = []
    found = 0
    for block, first_number in _blocks(text, first):
        links = None if noise else _plain_links(block, first_number)
        parts.append(_cables(links or _edited_links(block, first_number, nodes, noise), nodes))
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
                fields = [str(parse_node_id(field, nodes)) for field in fields[:2]] + fields[2:]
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


def _cables(links: _LinkTexts, nodes: int) -> Cables:
    ends = np.fromstring(" ".join(links.ends), np.int64, sep=" ").reshape(-1, 2)
    is_bad = (ends[:, 0] == ends[:, 1]) | (ends[:, 0] >= nodes) | (ends[:, 1] >= nodes)
    if is_bad.any():
        link = int(is_bad.argmax())
        with located(None, links.line_numbers[link]):
            node, _ = (parse_node_id(field, nodes) for field in links.ends[link].split())
            raise InputError(f"this link joins node {node} to itself", "Correct one of its ends")
    distinct = {text: index for index, text in enumerate(dict.fromkeys(links.properties))}
    table = np.empty((3, len(distinct)))
    for text, index in distinct.items():
        rate, delay, error_rate = text.split()
        try:
            values = parse_rate_gbps(rate), parse_delay_us(delay), parse_error_rate(error_rate)
        except InputError as error:
            line = links.line_numbers[links.properties.index(text)]
            raise InputError(error.cause, error.fix, line=line) from None
        table[:, index] = values
    indices = np.fromiter(map(distinct.__getitem__, links.properties), np.intp, len(ends))
    return Cables(ends.astype(np.int32), *table[:, indices])


def parse_node_id(field: str, nodes: int) -> int:
    if field.isascii() and field.isdigit() and len(field) < 10 and int(field) < nodes:
        return int(field)
    if is_number(field) and not 0 <= float(field) < nodes:
        raise InputError(
            f"node {field} does not exist; valid ids are 0-{nodes - 1}",
            "Correct the id, or raise the header's node count",
        )
    return parse_whole(field, "a node id", 0, nodes - 1)


@lru_cache(maxsize=1024)
def parse_rate_gbps(field: str) -> float:
    if is_number(field) and float(field) > 0:
        raise InputError(
            f"the rate {quoted(field)} has no unit, and SimAI would read it as bit/s",
            f"Write {field}Gbps, or {field}bps if that is meant",
        )
    return parse_speed_gbps(field)


@lru_cache(maxsize=1024)
def parse_delay_us(field: str) -> float:
    if is_number(field) and float(field) > 0:
        raise InputError(
            f"the delay {quoted(field)} has no unit, and SimAI would read it as seconds",
            f"Write {field}ms, {field}us or {field}ns, or {field}s if that is meant",
        )
    return parse_time_us(field)


@lru_cache(maxsize=1024)
def parse_error_rate(field: str) -> float:
    if not is_number(field) or not 0 <= float(field) <= 1:
        raise InputError(f"the error rate is {quoted(field)}", "Give a number from 0 to 1")
    return abs(float(field))


def write_links(cables: Cables, file: TextIO) -> None:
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

"""The link lines of a SimAI topology file, to and from arrays, a block at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, quoted
from simflow.topology.fabric import MAX_CABLES, Cables
from simflow.topology.simai_text import (
    MAX_NOISE_LINES,
    Line,
    content_lines,
    is_number,
    parse_whole,
    resembles_link,
)
from simflow.units import counted, format_decimal, format_speed, parse_speed_gbps, parse_time_us

# Blocks bound the memory that Python's strings take, whatever the size of the file.
_BLOCK_CHARACTERS = 1 << 18
_BLOCK_LINKS = 1 << 14
_FIELDS = 5
_LINK_FORM = "Write a link as: node node rate delay error-rate, like 0 16 400Gbps 0.0005ms 0"
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[a-zµμ/]+ )", re.IGNORECASE)

_Columns = list[list[str]]


def read_links(text: str, first: Line | None, nodes: int) -> tuple[Cables, Line | None]:
    """The links from line `first` on, and the first line of any other text that follows them."""
    parts = [_cables([[]] * _FIELDS, [], nodes)]
    noise: list[Line] = []
    found = 0
    for block, first_number in _blocks(text, first):
        columns = None if noise else _plain_columns(block)
        numbers: Sequence[int]
        if columns is None:
            columns, numbers = _edited_columns(block, first_number, noise)
        else:
            numbers = range(first_number, first_number + len(columns[0]))
        parts.append(_cables(columns, numbers, nodes))
        found += len(numbers)
        if found > MAX_CABLES:
            raise InputError(f"the file has more links than the limit of {MAX_CABLES:,}")
    cables = Cables(
        ends=np.concatenate([part.ends for part in parts]),
        gbps=np.concatenate([part.gbps for part in parts]),
        latency_us=np.concatenate([part.latency_us for part in parts]),
        error_rate=np.concatenate([part.error_rate for part in parts]),
    )
    return cables, noise[0] if noise else None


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


def _plain_columns(block: str) -> _Columns | None:
    """The fast path, for a block with five fields on every line and nothing else."""
    if "#" in block or len(block) > 2 * _BLOCK_CHARACTERS:
        return None
    # NUL, which text cannot hold, marks the line ends, so that one split serves the whole block.
    block = block.rstrip() + "\n"
    fields = block.replace("\n", " \0 ").split()
    if fields[_FIELDS :: _FIELDS + 1] != ["\0"] * block.count("\n"):
        return None
    columns = [fields[column :: _FIELDS + 1] for column in range(_FIELDS)]
    # Log output after the links can have five words too.
    return columns if "".join(columns[0] + columns[1]).isdigit() else None


def _edited_columns(block: str, first_number: int, noise: list[Line]) -> tuple[_Columns, list[int]]:
    """A block's links and their line numbers. Lines that are no links are added to `noise`."""
    rows, numbers = [], []
    for line in content_lines(block, first_number):
        fields = line.fields
        is_link = (len(fields) == _FIELDS and (fields[0] + fields[1]).isdigit()) or resembles_link(
            line
        )
        if not is_link and len(noise) < MAX_NOISE_LINES:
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
        if len(fields) != _FIELDS:
            cause = f"{quoted(line.text)} has {counted(len(fields), 'field')} where 5 are needed"
            raise InputError(cause, _LINK_FORM, line=line.number)
        rows.append(fields)
        numbers.append(line.number)
    return [[row[column] for row in rows] for column in range(_FIELDS)], numbers


def _cables(columns: _Columns, numbers: Sequence[int], nodes: int) -> Cables:
    ends = np.column_stack([_node_ids(column, numbers, nodes) for column in columns[:2]])
    loops = np.flatnonzero(ends[:, 0] == ends[:, 1])
    if len(loops):
        raise InputError(
            f"this link joins node {ends[loops[0], 0]} to itself",
            "Correct one of its ends",
            line=numbers[loops[0]],
        )
    return Cables(
        ends=ends,
        gbps=_values(columns[2], numbers, _parse_rate_gbps),
        latency_us=_values(columns[3], numbers, _parse_delay_us),
        error_rate=_values(columns[4], numbers, _parse_error_rate),
    )


def _node_ids(column: list[str], numbers: Sequence[int], nodes: int) -> NDArray[np.int32]:
    digits = "".join(column)
    if digits.isascii() and digits.isdigit() and max(map(len, column)) < 10:
        ids = np.fromiter(map(int, column), np.int32, len(column))
        if ids.max() < nodes:
            return ids
    return _values(column, numbers, partial(parse_node_id, nodes=nodes)).astype(np.int32)


def _values(
    column: list[str], numbers: Sequence[int], parse: Callable[[str], float]
) -> NDArray[np.float64]:
    """Parse each distinct field once: a column of thousands usually has two or three."""
    parsed = dict.fromkeys(column, 0.0)
    for field in parsed:
        try:
            parsed[field] = parse(field)
        except InputError as error:
            raise InputError(error.cause, error.fix, line=numbers[column.index(field)]) from None
    return np.fromiter(map(parsed.__getitem__, column), np.float64, len(column))


def parse_node_id(field: str, nodes: int) -> int:
    if is_number(field) and not 0 <= float(field) < nodes:
        raise InputError(
            f"node {field} does not exist; valid ids are 0-{nodes - 1}",
            "Correct the id, or raise the header's node count",
        )
    return parse_whole(field, "a node id", 0, nodes - 1)


def _parse_rate_gbps(field: str) -> float:
    if is_number(field) and float(field) > 0:
        raise InputError(
            f"the rate {quoted(field)} has no unit, and SimAI would read it as bit/s",
            f"Write {field}Gbps, or {field}bps if that is meant",
        )
    return parse_speed_gbps(field)


def _parse_delay_us(field: str) -> float:
    if is_number(field) and float(field) > 0:
        raise InputError(
            f"the delay {quoted(field)} has no unit, and SimAI would read it as seconds",
            f"Write {field}ms, {field}us or {field}ns, or {field}s if that is meant",
        )
    return parse_time_us(field)


def _parse_error_rate(field: str) -> float:
    if not is_number(field) or not 0 <= float(field) <= 1:
        raise InputError(f"the error rate is {quoted(field)}", "Give a number from 0 to 1")
    return abs(float(field))


def write_links(cables: Cables, file: TextIO) -> None:
    for start in range(0, len(cables), _BLOCK_LINKS):
        block = slice(start, start + _BLOCK_LINKS)
        rows = zip(
            cables.ends[block, 0].tolist(),
            cables.ends[block, 1].tolist(),
            _texts(cables.gbps[block], format_speed),
            _texts(cables.latency_us[block], lambda us: f"{format_decimal(us, -3)}ms"),
            _texts(cables.error_rate[block], format_decimal),
            strict=True,
        )
        file.write(
            "".join([f"{a} {b} {rate} {delay} {loss}\n" for a, b, rate, delay, loss in rows])
        )


def _texts(column: NDArray[np.float64], format_value: Callable[[float], str]) -> Iterator[str]:
    values = column.tolist()
    return map({value: format_value(value) for value in set(values)}.__getitem__, values)

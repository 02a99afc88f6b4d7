"""Finds the header of a table below any titles."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from simflow.tables.rows import DELIMITERS, MAX_LINE_CHARACTERS, Header, split_line

MAX_LINES_ABOVE_HEADER = 1000
# Every cell above the header is tried as a name, which would take minutes in a wide table.
MAX_CHARACTERS_ABOVE_HEADER = 200_000

_LINE = re.compile(r"(.*)\n?")
_UNITS = {"", "b", "byte", "bytes", "us", "usec", "microseconds"}


def top_lines(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines among which a header may be."""
    characters = 0
    for number, match in enumerate(islice(_LINE.finditer(text), MAX_LINES_ABOVE_HEADER), start=1):
        if characters > MAX_CHARACTERS_ABOVE_HEADER:
            return
        if match.end(1) - match.start() <= MAX_LINE_CHARACTERS:
            characters += len(match[1])
            yield number, match[1]


def first_header(
    lines: Iterable[tuple[int, str]],
    is_header: Callable[[Sequence[str]], bool],
    delimiters: str = DELIMITERS,
) -> Header | None:
    for number, line in lines:
        for delimiter in delimiters:
            if delimiter in line and is_header(split_line(line, delimiter)):
                return Header(number, delimiter)
    return None


def letters(cell: str) -> str:
    """The form in which column names are compared, where `Time (µs)` equals `time_us`."""
    return re.sub(r"[\W_]", "", cell.lower().replace("\u00b5", "u").replace("\u03bc", "u"))


def are_units(cells: Iterable[str]) -> bool:
    """Whether a row says only bytes and us. Other units contradict the names and stay an error."""
    return all(letters(cell) in _UNITS for cell in cells)

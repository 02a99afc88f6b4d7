"""Works out where the table in a flows file starts, and which column is which."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from simflow.errors import InputError, quoted
from simflow.tables.header import first_header, letters, top_lines
from simflow.tables.numbers import split_number
from simflow.tables.rows import COMMENT, DELIMITERS, SPACES, Header, split_line
from simflow.workload.flow_list import COLUMNS

_REQUIRED = COLUMNS[:3]
_SPELLINGS = {
    "src": re.compile(r"(src|source|from|sender)(gpu|rank)?(id)?"),
    "dst": re.compile(r"(dst|dest|destination|to|target|receiver)(gpu|rank)?(id)?"),
    "bytes": re.compile(r"(flow|message|msg)?(bytes|size(b|(in)?bytes)?)"),
    "start_us": re.compile(r"start(time)?((in)?(us|usec|microseconds))?"),
}
_LIKE_A_START = re.compile(r"start|begin|^(t|time|timestamp|arrival)([mnu]?s|sec)?$")
_COMMENT_OPENING = re.compile(r'^[\s"]*+#++\s*+(?:\w+:)?')
_WORD = re.compile(r'[^\s,;|"]+')
_NUMBER_WORD = re.compile(r"[-+]?\.?\d[\d.]*+(?:e[-+]?\d+|[a-z]{0,3})", re.IGNORECASE)
_HEADER_FIX = f"Start the table with the header {','.join(COLUMNS)}"


class Layout(NamedTuple):
    first_row: Header
    """The header, or the first flow if no header is among the rows."""
    has_header: bool
    names: list[str | None]
    """One of COLUMNS for each cell, or None for an extra column."""


def find_layout(text: str) -> Layout:
    lines = [(number, line) for number, line in top_lines(text) if _WORD.search(line)]
    rows = [(number, line.partition(" # ")[0]) for number, line in lines if not COMMENT.match(line)]
    # Spaces come last, as a title that mentions the columns would pass for a header.
    header = first_header(rows, is_header) or first_header(rows, is_header, SPACES)
    if header is None:
        return _layout_without_header(rows, [line for line in lines if COMMENT.match(line[1])])
    for number, line in rows:
        if number < header.line and resembles_a_flow(line):
            cause = f"{quoted(line)} looks like a flow, but is above the header"
            raise InputError(cause, "Move it down, or start it with #", line=number)
    cells = split_line(dict(rows)[header.line], header.delimiter)
    return Layout(header, True, _checked_names(cells, header.line))


def column_names(cells: Sequence[str]) -> list[str | None]:
    """A synonym counts only where the column's own name is absent."""
    words = [letters(cell) for cell in cells]
    names: list[str | None] = [None] * len(words)
    for name, spelling in _SPELLINGS.items():
        own = [index for index, word in enumerate(words) if word == letters(name)]
        for index in own or (i for i, word in enumerate(words) if spelling.fullmatch(word)):
            names[index] = name
    return names


def is_header(cells: Sequence[str]) -> bool:
    return set(_REQUIRED) <= set(column_names(cells))


def resembles_a_flow(line: str, least_numbers: int = len(_REQUIRED)) -> bool:
    words = _WORD.findall(line)
    numbers = sum(_NUMBER_WORD.fullmatch(word) is not None for word in words)
    return numbers >= max(least_numbers, len(words) / 2)


def _checked_names(cells: Sequence[str], line: int) -> list[str | None]:
    names = column_names(cells)
    for name in COLUMNS:
        if names.count(name) > 1:
            raise InputError(f"there are two {name} columns", "Remove one", line=line)
        if name in _REQUIRED and name not in names:
            cause = f"there is no {name} column in {quoted(','.join(cells))}"
            raise InputError(cause, _HEADER_FIX, line=line)
    if "start_us" not in names:
        # Taking start_ms for an extra column would start every flow at 0.
        for cell in cells:
            word = letters(cell)
            if _LIKE_A_START.search(word) or get_close_matches(word, ["startus"], cutoff=0.8):
                raise InputError(
                    f"it is unclear whether {quoted(cell)} holds start times in microseconds",
                    "Name the column start_us if it does; otherwise convert or remove it",
                    line=line,
                )
    return names


def _layout_without_header(rows: list[tuple[int, str]], comments: list[tuple[int, str]]) -> Layout:
    first = next((row for row in rows if _may_be_a_damaged_flow(row[1])), None)
    titles = [row for row in rows if first is None or row < first]
    if partial := first_header(titles, _names_two_columns, DELIMITERS + SPACES):
        _checked_names(split_line(dict(rows)[partial.line], partial.delimiter), partial.line)
    if first is None:
        raise InputError("it holds no flows", _HEADER_FIX)
    number, line = first
    start = first_header([first], _has_three_numbers, DELIMITERS + SPACES)
    if start is None:
        cause = f"{quoted(line)} is neither a header nor a flow"
        raise InputError(cause, f"{_HEADER_FIX}, or start this line with #", line=number)
    width = len(split_line(line, start.delimiter))
    # NumPy and gnuplot put the header in a comment, and `#` may also head a column of row numbers.
    for comment_line, comment in reversed([row for row in comments if row < first]):
        for header in (_COMMENT_OPENING.sub("", comment), comment):
            for delimiter in DELIMITERS + SPACES:
                cells = split_line(header, delimiter)
                if len(cells) == width and _names_two_columns(cells):
                    return Layout(start, True, _checked_names(cells, comment_line))
    if titles and len(cells := split_line(titles[-1][1], start.delimiter)) == width:
        # Unknown names may stand for any order of columns.
        _checked_names(cells, titles[-1][0])
    if width > len(COLUMNS):
        raise InputError(f"there are {width} columns and no header", _HEADER_FIX, line=number)
    return Layout(start, False, list(COLUMNS[:width]))


def _may_be_a_damaged_flow(line: str) -> bool:
    """Without a header, only this keeps a damaged first flow from passing for a title."""
    return resembles_a_flow(line, least_numbers=min(2, len(_WORD.findall(line))))


def _names_two_columns(cells: Sequence[str]) -> bool:
    names = column_names(cells)
    return len(set(names) - {None}) >= 2 and names.count(None) <= len(names) / 2


def _has_three_numbers(cells: Sequence[str]) -> bool:
    return sum(bool(split_number(cell.removeprefix("-"))[0]) for cell in cells) >= len(_REQUIRED)

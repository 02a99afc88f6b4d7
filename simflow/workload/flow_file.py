"""Reads a CSV file of flows: finds which column is which, then checks and converts the rows.

One call of NumPy converts the whole table. It forgives too much, so it gets only plain numbers: a
pattern passes runs of plain rows unsplit, and every other row is checked and written out plainly.
"""

import io
import re
from array import array
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.tables import (
    COMMENT,
    DELIMITERS,
    MAX_LINES_ABOVE_HEADER,
    SPACES,
    HeaderLine,
    RowReader,
    are_units,
    check_width,
    find_decimal_mark,
    first_header,
    letters,
    plain_number,
    split_line,
    split_number,
    top_lines,
)
from simflow.units import parse_size, parse_time_us
from simflow.workload.flows import COLUMNS, MAX_FLOWS, FlowRows

MAX_FLOW_FILE_MIB = 2048
MAX_FLOW_FILE_LINES = MAX_FLOWS + MAX_LINES_ABOVE_HEADER
CELLS_THAT_SETTLE_THE_DECIMAL_MARK = 200

_REQUIRED = COLUMNS[:3]
_SPELLINGS = {
    "src": re.compile(r"(src|source|from|sender)(gpu|rank)?(id)?"),
    "dst": re.compile(r"(dst|dest|destination|to|target|receiver)(gpu|rank)?(id)?"),
    "bytes": re.compile(r"(flow|message|msg)?(bytes|size(b|(in)?bytes)?)"),
    "start_us": re.compile(r"start(time)?((in)?(us|usec|microseconds))?"),
}
_LIKE_A_START = re.compile(r"start|begin|^(t|time|timestamp|arrival)([mnu]?s|sec)?$")
_NAME_WITH_UNIT = re.compile(
    r"(flow|message|msg)?(size)?(in)?([kmgt]i?(b|bytes)|(kilo|mega|giga)bytes)"
    r"|(start|time|starttime)(in)?([mn]?s|sec|seconds)"
)
_COMMENT_OPENING = re.compile(r'^[\s"]*+#++\s*+(?:\w+:)?')
_WORD = re.compile(r'[^\s,;|"]+')
_NUMBER_WORD = re.compile(r"[-+]?\.?\d[\d.]*+(?:e[-+]?\d+|[a-z]{0,3})", re.IGNORECASE)
_HEADER_FIX = f"Start the table with the header {','.join(COLUMNS)}"
_TRAILING_COMMENT = re.compile(r"(?:^|\s)#")
_ROWS_PER_MATCH = 1000  # The pattern's memory grows with each row.
_MOST_DIGITS = 20
_WHOLE_NUMBER = rf"[0-9]{{1,{_MOST_DIGITS}}}+"
_PLAIN_NUMBER = {
    mark: re.compile(rf"{_WHOLE_NUMBER}(?:[{mark}][0-9]{{1,30}}+|)(?:[eE][-+]?[0-9]{{1,2}}+|)")
    for mark in ".,"
}
_EXPONENT = re.compile(r"(?:[eE][-+]?[0-9]{1,3})?")
_EXAMPLES = {"src": "0 or 7", "dst": "0 or 7", "bytes": "1024 or 16M", "start_us": "0, 12.5 or 2ms"}


class _Measure(NamedTuple):
    """How a row of units may describe a column."""

    unit: re.Pattern[str]
    examples: str
    default: str
    neutral_name: str
    neutral_heading: re.Pattern[str]
    """The headings that do not name a unit themselves."""


_MEASURES = {
    "bytes": _Measure(
        re.compile(r"(?![KMGT]i?b)(?i:[kmgt](i?b)?)"),  # Mb may be megabits.
        "B, MiB or GB",
        "bytes",
        "size",
        re.compile(r"(flow|message|msg)?size"),
    ),
    "start_us": _Measure(
        re.compile(r"[mnp]?s"), "us, ms or s", "microseconds", "start", re.compile(r"start(time)?")
    ),
}


class _FlowColumns(NamedTuple):
    first_row: HeaderLine
    """The header, or the first flow if no header is among the rows."""
    header: list[str] | None
    names: list[str | None]
    """One of COLUMNS for each cell, or None for an extra column."""


def read_flows(path: StrPath) -> FlowRows:
    """The file's `src`, `dst`, `bytes` and any `start_us` in bytes and microseconds."""
    with located(path):
        text = read_text(path, MAX_FLOW_FILE_MIB)
        if text.count("\n") > MAX_FLOW_FILE_LINES:
            cause = f"the file is over the limit of {MAX_FLOW_FILE_LINES:,} lines"
            raise InputError(cause, f"Give at most {MAX_FLOWS:,} flows")
        return _FlowReader(text, _find_columns(text)).table()


def _find_columns(text: str) -> _FlowColumns:
    lines = [(number, line) for number, line in top_lines(text) if _WORD.search(line)]
    rows = [(number, line.partition(" # ")[0]) for number, line in lines if not COMMENT.match(line)]
    # Spaces come last, as a title that mentions the columns would pass for a header.
    header = first_header(rows, _is_header) or first_header(rows, _is_header, SPACES)
    if header is None:
        return _columns_without_header(rows, [line for line in lines if COMMENT.match(line[1])])
    for number, line in rows:
        if number < header.line and _resembles_a_flow(line):
            cause = f"{quoted(line)} looks like a flow, but is above the header"
            raise InputError(cause, "Move it down, or start it with #", line=number)
    cells = split_line(dict(rows)[header.line], header.delimiter)
    return _FlowColumns(header, cells, _checked_names(cells, header.line))


def _column_names(cells: Sequence[str]) -> list[str | None]:
    """A synonym counts only where the column's own name is absent."""
    words = [letters(cell) for cell in cells]
    names: list[str | None] = [None] * len(words)
    for name, spelling in _SPELLINGS.items():
        own = [index for index, word in enumerate(words) if word == letters(name)]
        for index in own or (i for i, word in enumerate(words) if spelling.fullmatch(word)):
            names[index] = name
    return names


def _is_header(cells: Sequence[str]) -> bool:
    return set(_REQUIRED) <= set(_column_names(cells))


def _resembles_a_flow(line: str, least_numbers: int = len(_REQUIRED)) -> bool:
    words = _WORD.findall(line)
    numbers = sum(_NUMBER_WORD.fullmatch(word) is not None for word in words)
    return numbers >= max(least_numbers, len(words) / 2)


def _checked_names(cells: Sequence[str], line: int) -> list[str | None]:
    names = _column_names(cells)
    for name in COLUMNS:
        if names.count(name) > 1:
            raise InputError(f"there are two {name} columns", "Remove one", line=line)
        if name in _REQUIRED and name not in names:
            cause = f"there is no {name} column in {quoted(','.join(cells))}"
            raise InputError(cause, _fix_of_header(cells), line=line)
    if "start_us" not in names:
        # Taking start_ms for an extra column would start every flow at 0.
        for cell in cells:
            word = letters(cell)
            if _LIKE_A_START.search(word) or get_close_matches(word, ["startus"], cutoff=0.8):
                raise InputError(
                    f"it is unclear whether {quoted(cell)} holds start times in microseconds",
                    "Name the column start_us if it does. If they are in another unit, convert "
                    "them; if it holds something else, remove it",
                    line=line,
                )
    return names


def _fix_of_header(cells: Sequence[str]) -> str:
    """Renaming `size_mb` to `bytes` would change what its numbers mean."""
    if any(_NAME_WITH_UNIT.fullmatch(letters(cell)) for cell in cells):
        return (
            "Name the columns src,dst,size,start, "
            "and give their units in a row below, such as ,,MiB,ms"
        )
    return _HEADER_FIX


def _columns_without_header(
    rows: list[tuple[int, str]], comments: list[tuple[int, str]]
) -> _FlowColumns:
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
                    return _FlowColumns(start, cells, _checked_names(cells, comment_line))
    if titles and len(cells := split_line(titles[-1][1], start.delimiter)) == width:
        # Unknown names may stand for any order of columns.
        _checked_names(cells, titles[-1][0])
    if width > len(COLUMNS):
        raise InputError(f"there are {width} columns and no header", _HEADER_FIX, line=number)
    return _FlowColumns(start, None, list(COLUMNS[:width]))


def _may_be_a_damaged_flow(line: str) -> bool:
    """Without a header, only this keeps a damaged first flow from passing for a title."""
    return _resembles_a_flow(line, least_numbers=min(2, len(_WORD.findall(line))))


def _names_two_columns(cells: Sequence[str]) -> bool:
    names = _column_names(cells)
    return len(set(names) - {None}) >= 2 and names.count(None) <= len(names) / 2


def _has_three_numbers(cells: Sequence[str]) -> bool:
    return sum(bool(split_number(cell.removeprefix("-"))[0]) for cell in cells) >= len(_REQUIRED)


class _FlowReader:
    """Picks the flows out of a table's rows, among repeated headers, units and comments."""

    def __init__(self, text: str, columns: _FlowColumns) -> None:
        self.text = text
        self.first_row, header, self.names = columns
        self.has_header = header is not None
        self.delimiter = self.first_row.delimiter
        self.indices = {name: self.names.index(name) for name in COLUMNS if name in self.names}
        self.headings = {name: header[i] if header else name for name, i in self.indices.items()}

    def table(self) -> FlowRows:
        plain_text, lines = io.BytesIO(), array("q")
        for line, rows in self._as_plain_text():
            plain_text.write(self._for_numpy(rows))
            lines.extend(range(line, line + rows.count("\n")))
        if not lines:
            raise InputError("it holds no flows", "Add a row for each", line=self.first_row.line)
        plain_text.seek(0)
        with plain_text:
            numbers = np.loadtxt(
                plain_text,
                delimiter=None if self.delimiter == SPACES else self.delimiter,
                comments=None,
                quotechar='"',
                usecols=list(self.indices.values()),
                ndmin=2,
                encoding="ascii",
            )
        columns = {name: numbers[:, index].copy() for index, name in enumerate(self.indices)}
        return FlowRows(columns, np.asarray(lines))

    def _for_numpy(self, rows: str) -> bytes:
        """NumPy knows only decimal points, and sees a quote only right after a delimiter."""
        rows = rows if self.delimiter == "," else rows.replace(",", ".")
        rows = rows if self.delimiter == SPACES else rows.replace(" ", "")
        return rows.encode("ascii", errors="replace")

    def _as_plain_text(self) -> Iterator[tuple[int, str]]:
        """The flows as runs of plain rows, each with its first line."""
        marked_cells = islice(self._cells_with_marks(), CELLS_THAT_SETTLE_THE_DECIMAL_MARK)
        mark = find_decimal_mark(marked_cells, self.delimiter)
        number = _PLAIN_NUMBER[mark].pattern if mark and mark != self.delimiter else _WHOLE_NUMBER
        plain_cell = lru_cache(maxsize=4096)(_plain_cell)  # Cells such as 16M repeat.
        cells = ["0"] * len(self.names)
        for line, row in self._rows(self._plain_rows(number)):
            if isinstance(row, dict):
                try:
                    for name, cell in row.items():
                        cells[self.indices[name]] = plain_cell(name, cell, mark)
                except InputError as error:
                    raise InputError(error.cause, error.fix, line=line) from None
                row = self.delimiter.join(cells) + "\n"
            yield line, row

    def _cells_with_marks(self) -> Iterator[str]:
        sign_of_a_comma = '"' if self.delimiter == "," else ","
        if "." not in self.text and sign_of_a_comma not in self.text:
            return
        for _, row in self._rows(self._plain_rows(rf'[^\s.,"{self.delimiter}]++')):
            if not isinstance(row, str):
                yield from (cell for cell in row.values() if "." in cell or "," in cell)

    def _plain_rows(self, number: str) -> re.Pattern[str]:
        """Matches a run of whole, uncommented rows with `number` in each column of ours."""
        if self.delimiter == SPACES:
            between, extra = " ++", r'[^\s"#]++'
        else:
            between = f"[{self.delimiter}] *+"
            extra = rf'(?:"[^"\n]*+"|[^"\n{self.delimiter}]*+)'
        if '"' in self.text:
            number = f'(?:{number}|"{number}")'
        row = between.join(number if name else extra for name in self.names)
        start = " *+" if self.names[0] else r'(?![\s"]{0,100}+[#`]) *+'
        return re.compile(rf"(?:{start}{row}[{self.delimiter}]*+\n){{1,{_ROWS_PER_MATCH}}}")

    def _rows(self, plain_rows: re.Pattern[str]) -> Iterator[tuple[int, str | dict[str, str]]]:
        """The line and the text of each run of plain rows, or the named cells of another row."""
        rows = RowReader(self.text, self.first_row, self._check_comment)
        has_flows, units = False, dict[str, str]()
        for line, cells in rows:
            if rows.line > line:
                _check_line_breaks(cells, line)
            cells = self._without_comment(cells)
            named = {name: cells[i] if i < len(cells) else "" for name, i in self.indices.items()}
            if not named["src"].isdigit() and _is_header(cells):
                self._check_header(cells, line)
            elif _is_rule(named) and not has_flows:
                pass
            elif _is_row_of_units(named, has_flows):
                given = self._units(named, line)
                if (has_flows or units) and given != units:
                    cause = "this row gives other units than hold for the rows above"
                    raise InputError(cause, "Convert all rows to the same units", line=line)
                units = given
            else:
                self._check_width(cells, line)
                has_flows = True
                yield line, _with_units(named, units) if units else named
            while not units:
                line = rows.line + 1
                if not (run := rows.take(plain_rows)):
                    break
                has_flows = True
                yield line, run

    def _units(self, named: dict[str, str], line: int) -> dict[str, str]:
        """Those other than bytes and microseconds. Removing the row would change the numbers."""
        units = {}
        for name, measure in _MEASURES.items():
            if are_units([cell := named.get(name, "")]):
                continue
            unit = cell.strip("()[] ")
            if not measure.unit.fullmatch(unit):
                raise InputError(
                    f"{quoted(cell)} is not a clear unit of {measure.neutral_name}",
                    f"Write it like {measure.examples}, or convert the column to {measure.default}",
                    line=line,
                )
            if not measure.neutral_heading.fullmatch(letters(heading := self.headings[name])):
                raise InputError(
                    f"the column {quoted(heading)} is in {measure.default}, "
                    f"but this row says {unit}",
                    f"Name the column {measure.neutral_name} if it is in {unit}",
                    line=line,
                )
            units[name] = unit
        return units

    def _without_comment(self, cells: list[str]) -> list[str]:
        for index in range(len(self.names) - 1, len(cells)):
            comment = _TRAILING_COMMENT.search(cells[index])
            # A last cell that starts with # is a value, such as #REF!.
            if comment and (comment.start() or index >= len(self.names)):
                return [*cells[:index], cells[index][: comment.start()].strip()]
        return cells

    def _check_header(self, cells: list[str], line: int) -> None:
        if {name: i for i, name in enumerate(_column_names(cells)) if name} != self.indices:
            cause = "this header has other columns than the table above"
            raise InputError(cause, "Give all rows the same columns in one order", line=line)

    def _check_width(self, cells: list[str], line: int) -> None:
        if not self.has_header and any(cells[len(self.names) :]):
            cause = f"the row has more cells than the first flow, in line {self.first_row.line}"
            raise InputError(cause, "Give every row the same columns", line=line)
        check_width(cells, len(self.names), self.delimiter, line)
        # Between spaces, a missing cell moves the later ones into the wrong columns.
        if self.delimiter == SPACES and sum(map(bool, cells)) < len(self.names):
            cause = f"the row {quoted(' '.join(cells))} has fewer than {len(self.names)} cells"
            raise InputError(cause, "Fill in every column, or use commas", line=line)

    def _check_comment(self, line: int, comment: str) -> None:
        is_in_a_label_column = self.names[0] is None and line > self.first_row.line
        if is_in_a_label_column and re.match(r'\s*"?#\S', comment) and _resembles_a_flow(comment):
            raise InputError(
                f"{quoted(comment)} could be a flow or a comment",
                "Remove the # from a flow, or put a space after it in a comment",
                line=line,
            )


def _is_rule(named: dict[str, str]) -> bool:
    return "-" in named["bytes"] and not any(map(letters, named.values()))


def _is_row_of_units(named: dict[str, str], has_flows: bool) -> bool:
    """It has no digit, and names a unit. Among the flows it must name one that is known, since a
    row of other words is more likely a footer. A row that repeats one word, as `nan`, has none."""
    if any(map(str.isdigit, "".join(named.values()))):
        return False
    cells = {name: named[name].strip("()[] ") for name in _MEASURES if letters(named.get(name, ""))}
    return any(
        are_units([cell])
        or _MEASURES[name].unit.fullmatch(cell)
        or not (has_flows or named[name] == named["src"])
        for name, cell in cells.items()
    )


def _with_units(named: dict[str, str], units: dict[str, str]) -> dict[str, str]:
    """A cell with a unit of its own keeps it."""
    for name, unit in units.items():
        readings, rest = split_number(named[name].removeprefix("-"))
        if readings and _EXPONENT.fullmatch(rest):
            named[name] += unit
    return named


def _check_line_breaks(cells: list[str], line: int) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    if any(_resembles_a_flow(part) for cell in cells for part in cell.split("\n")[1:]):
        raise InputError("a quote that opens here takes in later flows", "Close it", line=line)


def _plain_cell(name: str, cell: str, decimal_mark: str | None) -> str:
    """The cell's number in bytes or microseconds. `checked_flows` refuses a negative one later."""
    if cell.isascii() and cell.isdigit():
        return cell if len(cell) <= _MOST_DIGITS else repr(float(cell))
    if decimal_mark and _PLAIN_NUMBER[decimal_mark].fullmatch(cell):
        return cell.replace(",", ".")
    sign = -1 if cell.startswith("-") else 1
    readings, unit = split_number(cell.removeprefix("-"))
    if readings and decimal_mark and decimal_mark not in readings:
        raise InputError(
            f"{name} is {quoted(cell)}, but the decimal mark of earlier rows is {decimal_mark!r}",
            "Write all numbers in one way",
        )
    if readings:
        number = plain_number(cell, readings, decimal_mark) + unit
        if _EXPONENT.fullmatch(unit):
            return repr(sign * float(number))
        if name == "bytes":
            return repr(sign * float(parse_size(number)))
        if name == "start_us":
            return repr(sign * parse_time_us(number))
    cause = f"{name} is {quoted(cell)}, which is not a number" if cell else f"{name} is missing"
    raise InputError(cause, f"Write it like {_EXAMPLES[name]}, or remove the row")

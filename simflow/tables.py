"""Tables as people save them: a header below titles, and numbers with either decimal mark."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from simflow.errors import InputError, quoted

MAX_LINE_CHARACTERS = 100_000
MAX_LINES_ABOVE_HEADER = 1000
# Every cell above the header is tried as a name, which would take minutes in a wide table.
MAX_CHARACTERS_ABOVE_HEADER = 200_000
DELIMITERS = ",;\t|"
SPACES = " "
"""As a delimiter, any run of spaces and tabs."""

# A comment or a Markdown fence, but not a spreadsheet's error such as #REF! in the first cell.
COMMENT = re.compile(r'\s*+(?:```|"?#(?!N/A|[A-Z/0]{3,6}[!?]))')

_LINE = re.compile(r"(.*)\n?")
_UNITS = {"", "b", "byte", "bytes", "us", "usec", "microseconds"}
_QUANTITY = re.compile(r"\+?([\d.,' \u2019\u2009]{1,60}+)(.{0,20})", re.ASCII)
_SPACERS = re.compile("[' \u2019\u2009]")
_OTHER_MARK = {".": ",", ",": "."}
_WITH_DECIMAL_MARK = {
    mark: re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[{other}_]\d{{3}})+)(?:[{mark}]\d*)?")
    for mark, other in _OTHER_MARK.items()
}


class HeaderLine(NamedTuple):
    line: int
    delimiter: str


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
) -> HeaderLine | None:
    for number, line in lines:
        for delimiter in delimiters:
            if delimiter in line and is_header(split_line(line, delimiter)):
                return HeaderLine(number, delimiter)
    return None


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without the empty ones that pad its end."""
    cells = [cell.strip() for cell in next(_split([line], delimiter))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class RowReader:
    """The rows from the header on, less blank ones and comments. The text is never copied."""

    def __init__(
        self, text: str, header: HeaderLine, on_comment: Callable[[int, str], None]
    ) -> None:
        self._text, self._header, self._on_comment = text, header, on_comment
        self._position = 0
        self._first_line: int | None = None
        self.line = 0
        """The last line read."""

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its cells."""
        try:
            for cells in _split(self._lines(), self._header.delimiter):
                if self._position > len(self._text) + 1 and cells:
                    raise csv.Error("a quote is never closed")
                line, self._first_line = self._first_line or self.line, None
                cells = [cell.strip() for cell in cells]
                if any(cells):
                    yield line, cells
        except csv.Error as error:
            cause = f"this is not valid CSV ({error})"
            raise InputError(cause, "Check the quotes", line=self._first_line) from None

    def take(self, whole_lines: re.Pattern[str]) -> str:
        """Between two rows, pass over the lines that match and return them unsplit."""
        match = whole_lines.match(self._text, self._position)
        if match is None:
            return ""
        self.line += self._text.count("\n", self._position, match.end())
        self._position = match.end()
        return match[0]

    def _lines(self) -> Iterator[str]:
        text, header_line = self._text, self._header.line
        while self._position <= len(text):
            end = text.find("\n", self._position)
            end = len(text) if end < 0 else end
            self.line += 1
            if end - self._position > MAX_LINE_CHARACTERS and self.line >= header_line:
                cause = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                raise InputError(cause, "Give each row a line of its own", line=self.line)
            line, self._position = text[self._position : end], end + 1
            if self.line != header_line and COMMENT.match(line):
                self._on_comment(self.line, line)
            elif self.line >= header_line:
                self._first_line = self._first_line or self.line
                yield line + "\n"
        # An extra last line ends up inside a cell if a quote is left open.
        self._position += 1
        yield "\n"


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == SPACES:
        lines = (line.replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def check_width(cells: Sequence[str], width: int, delimiter: str, line: int) -> None:
    if any(cells[width:]):
        held = "cells that hold a space" if delimiter == SPACES else "numbers that hold a comma"
        raise InputError(
            f"the row {quoted(delimiter.join(cells))} has more cells than the header",
            f"Put quotes around {held}",
            line=line,
        )


def letters(cell: str) -> str:
    """The form in which column names are compared, where `Time (µs)` equals `time_us`."""
    return re.sub(r"[\W_]", "", cell.lower().replace("\u00b5", "u").replace("\u03bc", "u"))


def are_units(cells: Iterable[str]) -> bool:
    """Whether a row says only bytes and us. Other units contradict the names and stay an error."""
    return all(letters(cell) in _UNITS for cell in cells)


def split_number(cell: str) -> tuple[dict[str, Decimal], str]:
    """The cell's number under each decimal mark that fits it, and the text after the number."""
    match = _QUANTITY.fullmatch(cell)
    if match is None or not any(character.isdigit() for character in match[1]):
        return {}, ""
    digits = _SPACERS.sub("_", match[1].strip())
    return {
        mark: Decimal(digits.replace(_OTHER_MARK[mark], "").replace("_", "").replace(mark, "."))
        for mark, pattern in _WITH_DECIMAL_MARK.items()
        if pattern.fullmatch(digits)
    }, match[2]


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark that the unambiguous cells agree on. `1,234` alone could have either."""
    marks: set[str] = set()
    has_comma = False
    for cell in cells:
        has_comma |= "," in cell
        readings, _ = split_number(cell)
        if len(readings) == 1:
            marks.update(readings)
    if marks:
        return marks.pop() if len(marks) == 1 else None
    # Semicolons are what spreadsheets write where the decimal mark is a comma.
    return None if has_comma or delimiter == ";" else "."


def plain_number(cell: str, readings: dict[str, Decimal], decimal_mark: str | None) -> str:
    """The one reading that holds, with a decimal point and no separators."""
    if len(set(readings.values())) == 1:
        return f"{next(iter(readings.values())):f}"
    if decimal_mark is None:
        low, high = sorted(readings.values())
        raise InputError(
            f"{quoted(cell)} could mean {low} or {high}",
            "Write it with no thousands separator, and with other than three decimals",
        )
    return f"{readings[decimal_mark]:f}"

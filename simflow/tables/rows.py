"""Splits the text of a table into rows of cells."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from simflow.errors import InputError, quoted

MAX_LINE_CHARACTERS = 100_000
DELIMITERS = ",;\t|"
SPACES = " "
"""As a delimiter, any run of spaces and tabs."""

# A comment or a Markdown fence, but not a spreadsheet's error such as #REF! in the first cell.
COMMENT = re.compile(r'\s*+(?:```|"?#(?!N/A|[A-Z/0]{3,6}[!?]))')


class Header(NamedTuple):
    line: int
    delimiter: str


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without the empty ones that pad its end."""
    rows = csv.reader([_spaced(line, delimiter)], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(rows)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _spaced(line: str, delimiter: str) -> str:
    return line.replace("\t", " ") if delimiter == SPACES else line


def check_width(cells: Sequence[str], width: int, delimiter: str, line: int) -> None:
    if any(cells[width:]):
        held = "cells that hold a space" if delimiter == SPACES else "numbers that hold a comma"
        raise InputError(
            f"the row {quoted(delimiter.join(cells))} has more cells than the header",
            f"Put quotes around {held}",
            line=line,
        )


class Rows:
    """The rows from the header on, less blank ones and comments. It never copies the whole text."""

    def __init__(self, text: str, header: Header, on_comment: Callable[[str], None]) -> None:
        self._text, self._header, self._on_comment = text, header, on_comment
        self._position = 0
        self._first_line: int | None = None
        self.line = 0
        """The last line read."""

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its cells."""
        delimiter = self._header.delimiter
        try:
            for cells in csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=True):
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
        text, (header_line, delimiter) = self._text, self._header
        while self._position <= len(text):
            end = text.find("\n", self._position)
            end = len(text) if end < 0 else end
            self.line += 1
            if end - self._position > MAX_LINE_CHARACTERS and self.line >= header_line:
                cause = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                raise InputError(cause, "Give each row a line of its own", line=self.line)
            line, self._position = text[self._position : end], end + 1
            if self.line != header_line and COMMENT.match(line):
                self._on_comment(line)
            elif self.line >= header_line:
                self._first_line = self._first_line or self.line
                yield _spaced(line, delimiter) + "\n"
        # An extra last line ends up inside a cell if a quote is left open.
        self._position += 1
        yield "\n"

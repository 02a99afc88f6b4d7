"""Tables as CSV files, and as plain text that fits 100 columns."""

import csv
import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray

WIDTH = 100

_NARROWEST_PROSE, _NARROWEST_TEXT = 40, 14
_ROWS_PER_WRITE = 10_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def printable(text: str) -> str:
    """Users' text with its control characters made visible, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def wrapped(text: str, lead: str = "", width: int = WIDTH) -> list[str]:
    """Later lines are indented as far as `lead`. A long word, such as a path, stays whole."""
    indent, text = " " * len(lead), printable(text)
    wrapper = textwrap.TextWrapper(width, lead, indent, break_long_words=False)
    wrapper.break_on_hyphens = False
    return wrapper.wrap(text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], width: int = WIDTH) -> list[str]:
    """A heading that starts with `>` aligns its column to the right.

    To fit, a last column of text wraps or moves below its row, and then the widest text wraps.
    """
    cells = [[name.removeprefix(">") for name in header], *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    texts = [column for column, name in enumerate(header) if not name.startswith(">")]
    room = width - sum(widths[:-1]) - 2 * (len(header) - 1)
    if is_below := len(header) - 1 in texts and room < min(widths[-1], _NARROWEST_PROSE):
        del widths[-1], texts[-1]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - width if texts else 0):
        widest = max(texts, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST_TEXT
    template = "  ".join(f"{{:{'<' if i in texts else '>'}{n}}}" for i, n in enumerate(widths))
    lines, wrapped_once = [], cache(wrapped)  # Thousands of rows may give one reason.
    for row in cells:
        pieces = (
            [cell] if len(cell) <= size else textwrap.wrap(cell, size, break_on_hyphens=False)
            for cell, size in zip(row, widths, strict=False)
        )
        lines += [template.format(*each).rstrip() for each in zip_longest(*pieces, fillvalue="")]
        if is_below and row is not cells[0]:
            lines += wrapped_once(row[-1], f"    {header[-1]}: ", width)
    return lines


def spreadsheet_text(text: str) -> str:
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def write_csv(table: "pd.DataFrame", file: TextIO) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.copy(deep=False)
    if "bytes" in table and not (table["bytes"] % 1).any():
        table["bytes"] = table["bytes"].astype("int64")
    texts = table.select_dtypes(exclude="number")
    if len(table) > _ROWS_PER_WRITE and not table.isna().any(axis=None):
        table[texts.columns] = texts.astype(str)
        write_columns({str(name): column.to_numpy() for name, column in table.items()}, file)
        return
    for name in texts:
        text = table[name].astype(str)
        table[name] = text.map({each: spreadsheet_text(each) for each in text.dropna().unique()})
    table.to_csv(file, index=False, lineterminator="\n")


def write_columns(columns: "Mapping[str, NDArray[Any]]", file: TextIO) -> None:
    """`write_csv` for long arrays with no gaps. Text repeats, so each is made a cell only once."""
    file.write(",".join(columns) + "\n")
    text_cell = cache(_text_cell)
    for first in range(0, max(map(len, columns.values())), _ROWS_PER_WRITE):
        parts = (column[first : first + _ROWS_PER_WRITE] for column in columns.values())
        cells = (map(text_cell, part) if part.dtype == object else _numbers(part) for part in parts)
        file.write("\n".join(map(",".join, zip(*cells, strict=True))) + "\n")


def _numbers(values: "NDArray[Any]") -> Iterable[str]:
    """As `repr` writes them. JSON's writer is much faster, and the same but for exponents."""
    from pydantic_core import to_json

    size = abs(values)
    if ((size == 0) | (size >= 1e-4) & (size < 1e16)).all():
        return to_json(values.tolist()).decode()[1:-1].split(",")
    return map(repr, values.tolist())


def _text_cell(text: str) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow([spreadsheet_text(text)])
    return line.getvalue()[:-1]

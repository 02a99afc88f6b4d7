"""The table of an nccl-tests text log, whose rows other output may split or cut off."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from simflow.measure.logs.invocation import ELEMENT_BYTES, Invocation, Rounded, Row, Timing
from simflow.units import MAX_SIZE_BYTES, format_size

TYPE_PATTERN = "|".join(sorted(ELEMENT_BYTES, key=len, reverse=True))
REDUCTION_PATTERN = "sum|prod|min|max|avg|mulsum|none"
NUMBER_PATTERN = r"[-+]?(?:\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,3})?|nan|inf)"
ROW_START = re.compile(
    rf"(?<![\d.])(\d{{1,20}}+)\s++(\d{{1,20}}+)\s++({TYPE_PATTERN})(?![a-z_])", re.ASCII
)

_CELL = re.compile(rf"{NUMBER_PATTERN}%?|N/A|{REDUCTION_PATTERN}", re.ASCII)
_REDUCTION = re.compile(REDUCTION_PATTERN)
_TIMESTAMP = re.compile(r"(?:\d{4}-\d\d-\d\d[ T])?(?<!\d)\d\d:\d\d:\d\d(?:[.,]\d{1,9})?Z?")
_LAUNCHER_TAG = re.compile(r"(?:\[[^\[\]]{0,200}+\]|<std(?:out|err)>|\([^()]{0,200}+\)):?")
_DIGITS_AS_ZERO = str.maketrans("123456789", "0" * 9)
_ROW_STUB = re.compile(r"\s*+(\d{1,20}+)(\s++(?:\d++\s*+(?:[a-z]\w*+)?)?)?", re.ASCII)
_TIME_COLUMNS = ("time", "cputime")
_CHECK_COLUMNS = ("#wrong", "wrong", "error", "res")
_PLAIN_GROUP = ("time", "algbw", "busbw", "#wrong")
_GROUP_WITH_SPREAD = (*_PLAIN_GROUP, "min", "max", "p99", "variation")
# Times print with decimals below this, so a smaller whole number is a root.
_SMALLEST_WHOLE_TIME_US = 10_000
_MOST_PIECES = 8
_MOST_ROWS_NAMED = 5


@dataclass
class RowText:
    """A row as it was found: its first three cells, and the pieces of text after them."""

    line: int
    size_bytes: int
    count: int
    data_type: str
    prefix: str
    pieces: list[str]
    next_row_stub: re.Match[str] | None = None
    """A later line that looks like a row cut off within its first three cells."""

    @classmethod
    def begin(cls, line: int, start: re.Match[str]) -> Self:
        prefix = start.string[: start.start()].rstrip()
        row = cls(line, int(start[1]), int(start[2]), start[3], prefix, [])
        row.pieces.append(row._cleaned(start.string[start.end() :])[0])
        return row

    def extend(self, text: str) -> bool:
        """Take `text` as the row's next piece if it holds cells and nothing else."""
        head = text[: len(self.prefix)]
        if head.translate(_DIGITS_AS_ZERO) == self.prefix.translate(_DIGITS_AS_ZERO):
            text = text[len(self.prefix) :]
        self.next_row_stub = _ROW_STUB.fullmatch(text) or self.next_row_stub
        piece, is_all_cells = self._cleaned(text)
        if not piece or not is_all_cells or len(self.pieces) == _MOST_PIECES:
            return False
        self.pieces.append(piece)
        return True

    def _cleaned(self, text: str) -> tuple[str, bool]:
        """The cells that `text` starts with, and whether there is nothing after them."""
        text = _TIMESTAMP.sub(" ", text)
        label = _TIMESTAMP.sub(" ", self.prefix).strip()
        if label.endswith((":", "]", "|", ">", ")")):
            text = text.replace(label, " ")
        words = [word for word in _LAUNCHER_TAG.sub(" ", text).split() if word[-1] not in ":|"]
        cells = next((n for n, word in enumerate(words) if not _CELL.fullmatch(word)), len(words))
        indent = " " if cells and text[0].isspace() else ""
        return indent + " ".join(words[:cells]), cells == len(words)


class _Layout(NamedTuple):
    """What the column header says about the rows."""

    has_root: bool | None
    group: tuple[str, ...]
    groups: int | None


def column_names(line: str) -> tuple[str, ...]:
    """The names in a line of column headings; none for any other line."""
    words = line.lower().split()
    if not {"type", "algbw", "busbw"} <= set(words) or not set(_TIME_COLUMNS) & set(words):
        return ()
    return tuple(word for word in words[words.index("type") :] if word != "timestamp")


def read_rows(texts: Sequence[RowText], run: Invocation, has_footer: bool) -> None:
    """Put the whole rows in `run.rows`, and name the others in its warnings."""
    layout = _layout(run.columns, texts)
    texts = [text for text in texts if text.size_bytes]
    parsed = [_parse(text, layout) for text in texts]
    whole = [row for row in parsed if row is not None]
    # Some forks print no in-place columns, even under a heading that has them.
    is_one_group_fork = not any(row.in_place for row in whole) and (
        layout.groups == 1 or has_footer or len(whole) > 1
    )
    rows = [row if row and (row.in_place or is_one_group_fork) else None for row in parsed]
    if _times_are_ms(whole, run.columns):
        rows = [row and _from_ms(row) for row in rows]
        run.assumptions.append("The table has the layout of 2017, so its times are milliseconds.")
    rows = [row if row and _is_plausible(row) else None for row in rows]
    run.rows = [row for row in rows if row is not None]
    lost = [text for text, row in zip(texts, rows, strict=True) if row is None]
    run.warnings += _lost_row_warnings(lost, texts[-1] if texts and not has_footer else None)
    if rows and rows[-1] and not has_footer and (stub := texts[-1].next_row_stub):
        run.warnings.append(_stub_warning(stub, texts[-1]))
    if "cputime" in run.columns:
        run.options["cpu_time"] = 1
    if not {"error", "res"} & set(run.columns):
        checks = (timing.check for row in run.rows for timing in row.timings)
        run.wrong_results |= any(check is not None and check >= 1 for check in checks)


def _layout(columns: tuple[str, ...], texts: Sequence[RowText]) -> _Layout:
    most_cells = max((len(" ".join(text.pieces).split()) for text in texts), default=0)
    usual = _GROUP_WITH_SPREAD if most_cells >= 2 * len(_GROUP_WITH_SPREAD) else _PLAIN_GROUP
    starts = [index for index, name in enumerate(columns) if name in _TIME_COLUMNS]
    if not starts:
        return _Layout(None, usual, None)
    group = columns[starts[0] : starts[1] if len(starts) > 1 else None]
    is_usable = {"algbw", "busbw"} <= set(group)
    return _Layout("root" in columns, group if is_usable else usual, len(starts))


def _parse(text: RowText, layout: _Layout) -> Row | None:
    """The row that the fewest pieces complete: stray numbers may follow a row that is whole."""
    without_in_place = None
    for end in range(1, len(text.pieces) + 1):
        row = _parse_pieces(text, text.pieces[:end], layout)
        if row and row.in_place:
            return row
        without_in_place = without_in_place or row
    return without_in_place


def _parse_pieces(text: RowText, pieces: list[str], layout: _Layout) -> Row | None:
    if row := _parse_cells(text, " ".join(pieces).split(), layout):
        return row
    # A full output buffer can split a row in the middle of a number.
    row = _parse_cells(text, "".join(pieces).split(), layout)
    return row if row and all(t.agrees_with(row.size_bytes) for t in row.timings) else None


def _parse_cells(text: RowText, cells: list[str], layout: _Layout) -> Row | None:
    reduction = cells.pop(0) if cells and _REDUCTION.fullmatch(cells[0]) else None
    root = int(cells.pop(0)) if cells and _is_root(cells[0], layout) else None
    group, width = layout.group, len(layout.group)
    if len(cells) not in (width, 2 * width):
        return None
    out_of_place = _timing(group, cells[:width])
    in_place = _timing(group, cells[width:]) if cells[width:] else None
    return Row(
        text.line,
        text.size_bytes,
        text.count,
        text.data_type,
        reduction,
        root,
        out_of_place,
        in_place,
    )


def _is_root(cell: str, layout: _Layout) -> bool:
    if cell == "-1" or not cell.isdigit():
        return cell == "-1"
    return int(cell) < _SMALLEST_WHOLE_TIME_US if layout.has_root is None else layout.has_root


def _timing(names: tuple[str, ...], cells: list[str]) -> Timing:
    cell = dict(zip(names, cells, strict=True))
    check = next((cell[name] for name in _CHECK_COLUMNS if name in cell), "N/A")
    return Timing(
        Rounded.parse(cells[0]),
        Rounded.parse(cell["algbw"]),
        Rounded.parse(cell["busbw"]),
        None if check == "N/A" else Rounded.parse(check).value,
    )


def _times_are_ms(rows: Sequence[Row], columns: tuple[str, ...]) -> bool:
    if columns:
        return "res" in columns
    timings = [(row.size_bytes, timing) for row in rows for timing in row.timings]
    agree_as_us = sum(timing.agrees_with(size) for size, timing in timings)
    agree_as_ms = sum(_scaled(timing).agrees_with(size) for size, timing in timings)
    if agree_as_ms != agree_as_us or not timings:
        return agree_as_ms > agree_as_us
    # Rows too small to show a bandwidth: only the 2017 layout has three decimals.
    return all(timing.time_us.slack < 0.001 for _, timing in timings)


def _scaled(timing: Timing) -> Timing:
    return timing._replace(time_us=timing.time_us.times(1e3))


def _from_ms(row: Row) -> Row:
    return replace(
        row,
        out_of_place=row.out_of_place and _scaled(row.out_of_place),
        in_place=row.in_place and _scaled(row.in_place),
    )


def _is_plausible(row: Row) -> bool:
    """False where the size fits neither the count nor the bandwidth: it has lost digits."""
    return row.size_bytes <= MAX_SIZE_BYTES and (
        row.shares is not None
        or (
            row.count <= row.size_bytes
            and all(timing.agrees_with(row.size_bytes) for timing in row.timings)
        )
    )


def _stub_warning(stub: re.Match[str], last_whole: RowText) -> str:
    # With nothing after it, the size itself may have lost digits.
    row = f"row after {format_size(last_whole.size_bytes)}"
    if stub[2]:
        row = f"{format_size(int(stub[1]))} row ({stub[1]} bytes)"
    return f"The {row} is cut off and is left out."


def _lost_row_warnings(lost: Sequence[RowText], last: RowText | None) -> list[str]:
    named = lost if len(lost) <= _MOST_ROWS_NAMED else [*lost[: _MOST_ROWS_NAMED - 1], lost[-1]]
    warnings = [
        f"The {format_size(text.size_bytes)} row ({text.size_bytes} bytes, line {text.line}) is "
        f"{'cut off' if text is last else 'incomplete or damaged'} and is left out."
        for text in named
    ]
    if len(lost) > len(named):
        warnings.append(f"Damaged rows left out besides these: {len(lost) - len(named):,}.")
    return warnings

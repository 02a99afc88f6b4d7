"""Reads measurements from a table with the columns `bytes` and `time_us`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from simflow.errors import InputError, located, quoted
from simflow.measure.logs.assembly import nothing_to_compare, with_warnings
from simflow.measure.logs.identify import is_simulated
from simflow.measure.logs.measurement import (
    MAX_GPUS,
    MAX_ROWS,
    MAX_RUNS,
    MAX_TIME_US,
    MIN_TIME_US,
    MeasuredSize,
    Measurement,
    check_count,
    is_valid_time,
)
from simflow.measure.logs.size_ladders import best_times
from simflow.names import Collective, folded
from simflow.tables import (
    DELIMITERS,
    HeaderLine,
    RowReader,
    are_units,
    check_width,
    find_decimal_mark,
    first_header,
    letters,
    plain_number,
    split_number,
    top_lines,
)
from simflow.units import parse_size, parse_time_us

_FABRIC_KEYS = (
    "gpu_type",
    "gpus_per_server",
    "nics_per_server",
    "nic",
    "nic_kind",
    "nvlink",
    "intra",
    "nvlink_domain",
)

_RUN_KEYS = ("collective", "gpus")
_NUMBER_COLUMNS = ("bytes", "time_us", "time_inplace_us")
_COMMENT_KEYS = {folded(key): key for key in (*_RUN_KEYS, *_FABRIC_KEYS)}
_COLUMNS = {folded(name): name for name in (*_NUMBER_COLUMNS, *_RUN_KEYS)}
_STATEMENT = re.compile(r'\s*+"?#++([\w\s-]{1,40}+)[:=](.*)')
_CATALOGUE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9 _-]{0,63}")
_GPU_COUNT = re.compile(r"(\d{1,7}|\d{1,3}[, ]\d{3})(?:[.,]00?)?", re.ASCII)
_EXPONENT = re.compile(r"[eE][-+]?\d{1,3}", re.ASCII)
_NO_VALUE = ("", "-", "n/a", "na", "#n/a", "null", "none")


class _Stated(NamedTuple):
    value: str
    line: int


class _MeasuredRow(NamedTuple):
    line: int
    cells: dict[str, str]
    comments: dict[str, _Stated]


@dataclass
class _RunSizes:
    line: int
    sizes: list[MeasuredSize] = field(default_factory=list)
    has_rounded_sizes: bool = False


class _RunKey(NamedTuple):
    collective: str | None
    gpus: int | None
    fabric_options: tuple[tuple[str, str], ...]


def find_header(text: str) -> HeaderLine | None:
    """The line that names both `bytes` and `time_us`, if the text starts like such a table."""
    lines = ((number, line) for number, line in top_lines(text) if "bytes" in line.lower())
    return first_header(lines, _is_header)


def read_csv_table(
    text: str, header: HeaderLine, path: str, override: Collective | None
) -> list[Measurement]:
    records = _MeasuredRowReader(text, header).records()
    numbers = (record.cells.get(name, "") for record in records for name in _NUMBER_COLUMNS)
    decimal_mark = find_decimal_mark(numbers, header.delimiter)
    runs: dict[_RunKey, _RunSizes] = {}
    for record in records:
        with located(path, record.line):
            size = _measured_size(record.cells, decimal_mark)
            if size is not None:
                run = runs.setdefault(_run_key(record), _RunSizes(record.line))
                run.sizes.append(size)
                run.has_rounded_sizes |= _is_rounded_size(record.cells["bytes"])
                check_count(len(runs), MAX_RUNS, "runs")
    measurements, skipped = [], []
    for key, run in runs.items():
        if override or is_simulated(key.collective):
            measurements.append(_measurement(key, run, path, override))
        else:
            reason = f"simflow does not simulate {key.collective}"
            skipped.append(f"The run at line {run.line} is skipped: {reason}.")
    if not measurements:
        raise nothing_to_compare(skipped, header.line)
    return with_warnings(measurements, skipped)


def _column_name(cell: str) -> str | None:
    return _COLUMNS.get(letters(cell))


def _holds_only_units(cells: dict[str, str]) -> bool:
    return are_units(cells.get(name, "") for name in _NUMBER_COLUMNS)


def _is_header(cells: Sequence[str]) -> bool:
    return {"bytes", "time_us"} <= set(map(_column_name, cells))


class _MeasuredRowReader:
    """Parts the comments from the rows, and gives each row the comments that apply to it."""

    def __init__(self, text: str, header: HeaderLine) -> None:
        self.rows = RowReader(text, header, self._read_comment)
        self.delimiter = header.delimiter
        self.comments: dict[str, _Stated] = {}
        self.restated: set[str] = set()
        self.names: list[str | None] = []

    def records(self) -> list[_MeasuredRow]:
        records: list[_MeasuredRow] = []
        for _, cells in self.rows:
            if not self.names or (not cells[0].isdigit() and _is_header(cells)):
                self._set_names(cells)
            elif records or not _holds_only_units(self._by_name(cells)):
                records.append(_MeasuredRow(self.rows.line, self._by_name(cells), self.comments))
                check_count(len(records), MAX_ROWS, "rows", self.rows.line)
        # What is stated only once holds for the whole file, wherever it stands.
        everywhere = {key: self.comments[key] for key in self.comments.keys() - self.restated}
        return [record._replace(comments=everywhere | record.comments) for record in records]

    def _read_comment(self, line: int, comment: str) -> None:
        match = _STATEMENT.match(comment)
        key = _COMMENT_KEYS.get(folded(match[1]).replace(" ", "")) if match else None
        # A spreadsheet pads a comment with delimiters, and may quote it.
        value = match[2].partition(" #")[0].strip(f"{DELIMITERS} \"'") if match else ""
        if key and value:
            if key in self.comments and self.comments[key].value != value:
                self.restated.add(key)
            self.comments = self.comments | {key: _Stated(value, line)}

    def _set_names(self, cells: list[str]) -> None:
        self.names = [_column_name(cell) for cell in cells]
        for name in _COLUMNS.values():
            if self.names.count(name) > 1:
                raise InputError(f"there are two {name} columns", "Remove one", line=self.rows.line)

    def _by_name(self, cells: list[str]) -> dict[str, str]:
        check_width(cells, len(self.names), self.delimiter, self.rows.line)
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}


def _measured_size(cells: dict[str, str], decimal_mark: str | None) -> MeasuredSize | None:
    """None for a row of size 0, which measures nothing."""
    size_bytes = _size_bytes(cells.get("bytes", ""), decimal_mark)
    if size_bytes == 0:
        return None
    out_of_place_us, in_place_us = (
        None if cell.lower() in _NO_VALUE else _time_us(cell, decimal_mark)
        for cell in (cells.get("time_us", ""), cells.get("time_inplace_us", ""))
    )
    if out_of_place_us is None and in_place_us is None:
        cause = f"the row for {quoted(cells['bytes'])} has no time"
        raise InputError(cause, "Fill in time_us, or remove the row")
    return MeasuredSize(size_bytes, out_of_place_us, in_place_us)


def _size_bytes(cell: str, decimal_mark: str | None) -> int:
    readings, unit = split_number(cell)
    if not unit and readings:
        # Bytes are whole, which settles `1,024`.
        readings = {mark: size for mark, size in readings.items() if size == int(size)}
        if not readings:
            raise InputError(f"{quoted(cell)} is not a whole number of bytes", "Correct the size")
    return parse_size(plain_number(cell, readings, decimal_mark) + unit if readings else cell)


def _is_rounded_size(cell: str) -> bool:
    """Whether a spreadsheet has shortened the size to a form like `1.07E+09`."""
    return _EXPONENT.fullmatch(split_number(cell)[1]) is not None


def _time_us(cell: str, decimal_mark: str | None) -> float:
    readings, unit = split_number(cell)
    plain = plain_number(cell, readings, decimal_mark) + unit if readings else ""
    try:
        time_us = parse_time_us(plain)
    except InputError:
        time_us = 0.0
    if not is_valid_time(time_us):
        raise InputError(
            f"{quoted(cell)} is not a valid time",
            f"Give microseconds from {MIN_TIME_US:g} to {MAX_TIME_US:g}, or remove the row",
        )
    return time_us


def _run_key(record: _MeasuredRow) -> _RunKey:
    stated = record.comments | {
        key: _Stated(record.cells[key], record.line) for key in _RUN_KEYS if record.cells.get(key)
    }
    if "gpu_type" in stated and not _CATALOGUE_NAME.fullmatch(stated["gpu_type"].value):
        raise InputError(
            f"gpu_type {quoted(stated['gpu_type'].value)} is not a name from the catalogue",
            "Write a name such as H100; give a GPU file with --gpu-type",
            line=stated["gpu_type"].line,
        )
    return _RunKey(
        _collective_name(stated["collective"]) if "collective" in stated else None,
        _gpu_count(stated["gpus"]) if "gpus" in stated else None,
        tuple((key, stated[key].value) for key in _FABRIC_KEYS if key in stated),
    )


def _collective_name(stated: _Stated) -> str:
    name = folded(stated.value).replace(" ", "").removesuffix("perf")
    if not is_simulated(name):
        return name
    try:
        return Collective.parse(stated.value.replace(" ", "_")).value
    except InputError as error:
        raise InputError(error.cause, error.fix, line=stated.line) from None


def _gpu_count(stated: _Stated) -> int:
    match = _GPU_COUNT.fullmatch(stated.value)
    gpus = int(re.sub("[, ]", "", match[1])) if match else 0
    if not 1 <= gpus <= MAX_GPUS:
        raise InputError(
            f"{quoted(stated.value)} is not a number of GPUs",
            f"Give a whole number from 1 to {MAX_GPUS}",
            line=stated.line,
        )
    return gpus


def _measurement(
    key: _RunKey, run: _RunSizes, path: str, override: Collective | None
) -> Measurement:
    sizes = best_times(run.sizes)
    warnings = []
    if override and key.collective not in (None, override):
        warnings.append(f"--collective {override} is used, but the file names {key.collective}.")
    if len(sizes) < len(run.sizes):
        warnings.append(
            "Sizes repeat and the best time of each is kept; if the rows are different runs, "
            "part them with collective and gpus columns or into files."
        )
    if run.has_rounded_sizes:
        warnings.append("Some sizes are in exponent form, so they may have lost digits.")
    return Measurement(
        path=path,
        line=run.line,
        sizes=sizes,
        collective=override or (Collective(key.collective) if key.collective else None),
        gpus=key.gpus,
        fabric_options=dict(key.fabric_options),
        warnings=tuple(warnings),
    )

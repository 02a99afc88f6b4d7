"""Reads measurements from a table of size against time or bandwidth: CSV, Markdown or aligned."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from simflow.errors import InputError, located, quoted
from simflow.measure.logs.assembly import NOT_SIMULATED, nothing_to_compare, with_warnings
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
from simflow.measure.logs.table_columns import (
    FIGURES,
    SPACE_BEFORE_UNIT,
    Column,
    column_of,
    facts_in,
    is_header,
    unit_in,
)
from simflow.names import Collective, NicKind, folded
from simflow.tables import (
    COMMENT,
    DELIMITERS,
    MAX_LINE_CHARACTERS,
    HeaderLine,
    RowReader,
    check_width,
    find_decimal_mark,
    first_header,
    plain_number,
    split_number,
    top_lines,
)
from simflow.units import BYTES_PER_US_PER_GBPS, parse_size, parse_speed_gbps, parse_time_us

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

_NIC_KEYS = ("nics_per_server", "nic", "nic_kind")
_RUN_KEYS = ("collective", "gpus", "servers", "gpus_per_server")
_LABELS = ("gpu", "label", "settings", "nccl_version")
_NUMBER_COLUMNS = ("size", *FIGURES)
_COMMENT_KEYS = {folded(key): key for key in (*_RUN_KEYS, *_FABRIC_KEYS, "size")}
_FIGURE_WORD = re.compile("time|bw|bandwidth|latency|duration|elapsed|throughput|tput")
_NCCL_TESTS_HEADER = re.compile(r"\btype\s[^|]*?\balgbw\s++busbw\b", re.I)
_RULE = re.compile(r"[\s|:+=-]*+")
_GAP = re.compile(r"\s{2,}+|\t")
_STARTS_A_ROW = re.compile(r"\s*+[\d(\[]")
_LONGEST_TITLE = 500
_STATEMENT = re.compile(r'\s*+"?#++([\w\s-]{1,40}+)[:=](.*)')
_CATALOGUE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9 _-]{0,63}")
_GPU_COUNT = re.compile(r"(\d{1,7}|\d{1,3}[, ]\d{3})(?:[.,]00?)?", re.ASCII)
_EXPONENT = re.compile(r"[eE][-+]?\d{1,3}", re.ASCII)
_NIC_CELL = re.compile(rf"[1-9]\d{{0,3}}(?: ?G(?:bps)?)?|{'|'.join(NicKind)}", re.I)
_NO_VALUE = ("", "-", "n/a", "na", "#n/a", "null", "none")


class Table(NamedTuple):
    text: str
    header: HeaderLine


class _Stated(NamedTuple):
    value: str
    line: int
    in_title: bool = False


class _MeasuredRow(NamedTuple):
    line: int
    cells: dict[str, str]
    units: dict[str, str]
    comments: dict[str, _Stated]


@dataclass
class _RunSizes:
    first: _MeasuredRow
    sizes: list[MeasuredSize] = field(default_factory=list)
    has_rounded_sizes: bool = False


class _RunKey(NamedTuple):
    collective: str | None
    gpus: int | None
    servers: int | None
    fabric_options: tuple[tuple[str, str], ...]
    labels: tuple[str, ...]
    figure: str
    """The column that gives the times."""
    line: int | None
    """Of a row with no size of its own, which is a run by itself."""


def find_table(text: str) -> Table | None:
    """None unless a line near the top names a size, and a time or a bandwidth."""
    for number, line in top_lines(text):
        if _FIGURE_WORD.search(line.lower()) and not _NCCL_TESTS_HEADER.search(line):
            header = first_header([(number, line)], is_header)
            if header and header.delimiter != "|" and not _is_aligned(line, header):
                return Table(text, header)
            if header or (not COMMENT.match(line) and is_header(_aligned_cells(line))):
                is_piped = header is not None and header.delimiter == "|"
                return Table(_with_tabs(text, is_piped), HeaderLine(number, "\t"))
    return None


def _is_aligned(line: str, header: HeaderLine) -> bool:
    """Tabs may only pad the columns of a printed table."""
    return header.delimiter == "\t" and line.strip().count("\t\t") > 0


def _aligned_cells(line: str) -> list[str]:
    words = SPACE_BEFORE_UNIT.sub("", line).split()
    cells = _GAP.split(line.strip())
    return cells if is_header(cells) else words


def _with_tabs(text: str, is_piped: bool) -> str:
    """A printed table as tab-separated cells, with the text around it as comments."""
    lines, width = [], 0
    for line in text.split("\n"):
        if len(line) > MAX_LINE_CHARACTERS or _RULE.fullmatch(line):
            lines.append("")
            continue
        if is_piped:
            cells = [cell.strip("*` \t") for cell in line.strip().strip("|").split("|")]
        elif _FIGURE_WORD.search(line.lower()):
            cells = _aligned_cells(line)
        else:
            cells = SPACE_BEFORE_UNIT.sub("", line).split()
            cells = cells if len(cells) == width else _GAP.split(line.strip())
        if _FIGURE_WORD.search(line.lower()) and is_header(cells):
            width, is_row = len(cells), True
        elif is_piped:
            is_row = "|" in line
        else:
            is_row = len(cells) == width and any(map(_STARTS_A_ROW.match, cells))
        is_row = is_row and bool(width) and not COMMENT.match(line)
        lines.append("\t".join(cells).replace('"', "") if is_row else f"#{line}")
        check_count(len(lines), 2 * MAX_ROWS, "lines")
    return "\n".join(lines)


def read_table(
    table: Table, path: str, override: Collective | None, size_bytes: int | None
) -> list[Measurement]:
    reader = _MeasuredRowReader(*table)
    records = reader.records()
    numbers = (record.cells.get(name, "") for record in records for name in _NUMBER_COLUMNS)
    decimal_mark = find_decimal_mark(numbers, table.header.delimiter)
    rows = []
    for record in records:
        with located(path, record.line):
            if own_bytes := _size_of(record, decimal_mark, size_bytes):  # Size 0 measures nothing.
                key = _run_key(record)
                size = _measured_size(record, own_bytes, key.figure, decimal_mark)
                rows.append((key, size, record))
    # Only where sizes repeat can a label be what parts one run from another.
    repeats = len({(key._replace(labels=()), size.size_bytes) for key, size, _ in rows}) < len(rows)
    runs: dict[_RunKey, _RunSizes] = {}
    for key, size, record in rows:
        run = runs.setdefault(key if repeats else key._replace(labels=()), _RunSizes(record))
        run.sizes.append(size)
        run.has_rounded_sizes |= _is_rounded_size(record.cells.get("size", ""))
        check_count(len(runs), MAX_RUNS, "runs", record.line)
    measurements, skipped = [], reader.warnings
    for key, run in runs.items():
        if override or is_simulated(key.collective):
            measurements.append(_measurement(key, run, path, override))
        else:
            reason = f"{NOT_SIMULATED} {key.collective}"
            skipped.insert(0, f"The run at line {run.first.line} is skipped: {reason}.")
    if not measurements:
        raise nothing_to_compare(skipped if runs else [], table.header.line)
    return with_warnings(measurements, skipped)


class _MeasuredRowReader:
    """Parts the comments from the rows, and gives each row the comments that apply to it."""

    def __init__(self, text: str, header: HeaderLine) -> None:
        self.rows = RowReader(text, header, self._read_comment)
        self.delimiter = header.delimiter
        self.titles = islice(top_lines(text), header.line - 1)
        self.comments: dict[str, _Stated] = {}
        self.restated: set[str] = set()
        self.columns: list[Column] = []
        self.units: dict[str, str] = {}
        self.warnings: list[str] = []

    def records(self) -> list[_MeasuredRow]:
        for line, title in self.titles:
            if not COMMENT.match(title):
                self._read_title(line, title)
        records: list[_MeasuredRow] = []
        is_below_header = False
        for _, cells in self.rows:
            if not self.columns or (not cells[0].isdigit() and is_header(cells)):
                self._set_columns(cells)
                is_below_header = True
            elif not (is_below_header and self._read_units(self._by_name(cells))):
                named, is_below_header = self._by_name(cells), False
                records.append(_MeasuredRow(self.rows.line, named, self.units, self.comments))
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
            self._state(key, _Stated(value, line))
        else:
            self._read_title(line, comment)

    def _read_title(self, line: int, title: str) -> None:
        if len(title) <= _LONGEST_TITLE and any(map(str.isalpha, title)):
            above = self.comments.get("title", _Stated("", line)).value
            text = {"title": f"{above} {title}"[:_LONGEST_TITLE]} if not self.columns else {}
            for key, value in (facts_in(title) | text).items():
                if key not in self.comments or self.comments[key].in_title:
                    self._state(key, _Stated(value, line, in_title=True))

    def _state(self, key: str, stated: _Stated) -> None:
        before = self.comments.get(key, stated)
        if before.value != stated.value and before.in_title == stated.in_title:
            self.restated.add(key)
        self.comments = self.comments | {key: stated}

    def _set_columns(self, cells: list[str]) -> None:
        self.columns = list(map(column_of, cells))
        names = [column.name for column in self.columns]
        for name in filter(None, names):
            if names.count(name) > 1 and name in ("size", "time", "busbw", *_RUN_KEYS):
                raise InputError(f"there are two {name} columns", "Remove one", line=self.rows.line)
        self.units = {column.name: column.unit for column in self.columns if column.name}

    def _read_units(self, cells: dict[str, str]) -> bool:
        """Whether the row holds units and no numbers. They count for more than the names'."""
        units = {name: unit_in(cells[name]) for name in _NUMBER_COLUMNS if name in cells}
        if None in units.values():
            return False
        stated = {name: unit for name, unit in units.items() if unit}
        before, after = (_time_unit(each.get("time", "")) for each in (self.units, stated))
        if before and after and before != after:
            self.warnings.append(
                f"The time column is named for {before}, but its row of units says {after}, "
                "which is used."
            )
        self.units = self.units | stated
        return True

    def _by_name(self, cells: list[str]) -> dict[str, str]:
        check_width(cells, len(self.columns), self.delimiter, self.rows.line)
        return {column.name: cell for column, cell in zip(self.columns, cells) if column.name}  # noqa: B905


def _size_of(record: _MeasuredRow, decimal_mark: str | None, given_bytes: int | None) -> int:
    if "size" in record.units:
        return _size_bytes(record.cells.get("size", ""), record.units["size"], decimal_mark)
    if not given_bytes and "size" not in record.comments:
        raise InputError("the table gives no size", "Add a size column, or give --size")
    return given_bytes or parse_size(record.comments["size"].value)


def _figure_of(record: _MeasuredRow) -> str:
    """A time has the most digits. But a script's MB may be 2^20 bytes, which spoils only a time."""
    cells, units = record.cells, record.units
    size_unit = split_number(cells.get("size", ""))[1].strip() or units.get("size", "MB")
    has_time = "time" in units and (units["time"] or split_number(cells.get("time", ""))[1])
    bandwidth = next((name for name in ("busbw", "algbw") if name in units), None)
    if has_time and not (bandwidth and size_unit.upper() in ("KB", "MB", "GB")):
        return "time"
    if bandwidth:
        return bandwidth
    if "time" in units:
        raise InputError("the time column has no unit", "Name it time_us or time_ms")
    raise InputError("the bandwidth column could be algbw or busbw", "Give it one of those names")


def _measured_size(
    record: _MeasuredRow, size_bytes: int, figure: str, decimal_mark: str | None
) -> MeasuredSize:
    times_us: list[float | None] = []
    for name in ("time", "time_inplace") if figure == "time" else (figure,):
        cell, unit = record.cells.get(name, ""), record.units.get(name) or record.units[figure]
        if cell.lower() in _NO_VALUE:
            times_us.append(None)
        elif figure == "time":
            times_us.append(_time_us(cell, unit, decimal_mark))
        else:
            times_us.append(time_at(size_bytes, _with_unit(cell, unit, decimal_mark)))
    if not any(times_us):
        cause = f"the row for {quoted(record.cells.get('size', size_bytes))} has no {figure}"
        raise InputError(cause, "Fill it in, or remove the row")
    return MeasuredSize(size_bytes, *times_us)


def time_at(size_bytes: int, bandwidth: str) -> float:
    """Microseconds for a size at a bandwidth, which is in GB/s unless it says otherwise."""
    if found := re.search(r"(?<![A-Za-z])(gbps|GBPS)$", bandwidth):
        raise InputError(f"{quoted(found[1])} could be bits or bytes", "Write GB/s or Gbps")
    plain = re.sub(r"gb/s$|(?i:gbs)$|GB/S$", "GB/s", bandwidth)
    time_us = size_bytes / (parse_speed_gbps(plain, "GB/s") * BYTES_PER_US_PER_GBPS)
    if not is_valid_time(time_us):
        raise InputError(f"{quoted(bandwidth)} is not a valid bandwidth", "Give it in GB/s")
    return time_us


def _with_unit(cell: str, column_unit: str, decimal_mark: str | None) -> str:
    readings, unit = split_number(cell)
    if not readings:
        return cell
    has_own = unit.strip() and not _EXPONENT.fullmatch(unit)
    return plain_number(cell, readings, decimal_mark) + unit + ("" if has_own else column_unit)


def _time_unit(text: str) -> str:
    unit = text.lower().replace("\u00b5", "u").replace("\u03bc", "u")
    return re.sub("sec(ond)?s?$", "s", unit.replace("micro", "u").replace("milli", "m"))


def _size_bytes(cell: str, column_unit: str, decimal_mark: str | None) -> int:
    readings, unit = split_number(cell)
    in_bytes = column_unit.lower() in ("", "b", "byte", "bytes")
    if not unit and readings and in_bytes:
        # Bytes are whole, which settles `1,024`.
        readings = {mark: size for mark, size in readings.items() if size == int(size)}
        if not readings:
            raise InputError(f"{quoted(cell)} is not a whole number of bytes", "Correct the size")
        return parse_size(plain_number(cell, readings, decimal_mark))
    return parse_size(_with_unit(cell, "" if in_bytes else column_unit, decimal_mark))


def _is_rounded_size(cell: str) -> bool:
    """Whether a spreadsheet has shortened the size to a form like `1.07E+09`."""
    return _EXPONENT.fullmatch(split_number(cell)[1]) is not None


def _time_us(cell: str, column_unit: str, decimal_mark: str | None) -> float:
    plain = _time_unit(_with_unit(cell, column_unit, decimal_mark))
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
        key: _Stated(record.cells[key], record.line)
        for key in (*_RUN_KEYS, *_NIC_KEYS)
        if (cell := record.cells.get(key)) and (key in _RUN_KEYS or _NIC_CELL.fullmatch(cell))
    }
    if "gpu_type" in stated and not _CATALOGUE_NAME.fullmatch(stated["gpu_type"].value):
        raise InputError(
            f"gpu_type {quoted(stated['gpu_type'].value)} is not a name from the catalogue",
            "Write a name such as H100; give a GPU file with --gpu-type",
            line=stated["gpu_type"].line,
        )
    return _RunKey(
        _collective_name(stated["collective"]) if "collective" in stated else None,
        _count(stated["gpus"], "GPUs") if "gpus" in stated else None,
        _count(stated["servers"], "servers") if "servers" in stated else None,
        tuple((key, stated[key].value) for key in _FABRIC_KEYS if key in stated),
        tuple(record.cells.get(name, "") for name in _LABELS),
        _figure_of(record),
        None if "size" in record.units else record.line,
    )


def _collective_name(stated: _Stated) -> str:
    name = folded(stated.value).replace(" ", "").removesuffix("perf")
    if not is_simulated(name):
        return name
    try:
        return Collective.parse(stated.value.replace(" ", "_")).value
    except InputError as error:
        raise InputError(error.cause, error.fix, line=stated.line) from None


def _count(stated: _Stated, things: str) -> int:
    match = _GPU_COUNT.fullmatch(stated.value)
    gpus = int(re.sub("[, ]", "", match[1])) if match else 0
    if not 1 <= gpus <= MAX_GPUS:
        raise InputError(
            f"{quoted(stated.value)} is not a number of {things}",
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
    settings = _settings_in(stated := run.first.cells.get("settings", ""))
    if stated and not settings:
        warnings.append(f"The setting {quoted(stated)} is not simulated; give --algo or --nccl.")
    if run.has_rounded_sizes:
        warnings.append("Some sizes are in exponent form, so they may have lost digits.")
    return Measurement(
        path=path,
        line=run.first.line,
        sizes=sizes,
        collective=override or (Collective(key.collective) if key.collective else None),
        gpus=key.gpus,
        servers=key.servers,
        nccl_version=run.first.cells.get("nccl_version") or None,
        nccl_settings=settings,
        title=run.first.cells.get("gpu") or run.first.comments.get("title", _Stated("", 0)).value,
        from_busbw=key.figure == "busbw",
        assumptions=tuple(_title_assumption(run.first)),
        fabric_options=dict(key.fabric_options),
        warnings=tuple(warnings),
    )


def _settings_in(cell: str) -> dict[str, str]:
    """NCCL's variables, or just the name of an algorithm."""
    variables = dict(re.findall(r"(NCCL_\w{1,40})=([^\s;]{1,200})", cell))
    named = re.fullmatch(r"(?:\w{1,20} )?(ring|tree|nvls|nvlstree)", cell, re.I)
    return {"NCCL_ALGO": named[1]} if named else variables


def _title_assumption(record: _MeasuredRow) -> Iterator[str]:
    facts = [
        f"{key} {stated.value}"
        for key, stated in record.comments.items()
        if stated.in_title and key != "title" and key not in record.cells
    ]
    if facts:
        yield f"Read from the table's title: {', '.join(sorted(facts))}."

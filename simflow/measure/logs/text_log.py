"""Reads the text that nccl-tests prints, with whatever is mixed into it, as invocations.

Other output may interrupt a row or cut it off. So the reader first takes NCCL's debug lines out,
collects the pieces of each row, and parses the rows when their invocation ends.
"""

import re
import string
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from simflow.measure.logs.invocation import (
    ELEMENT_BYTES,
    Invocation,
    MeasuredTime,
    Rank,
    Rounded,
    Row,
    ShellEcho,
    header_options,
    size_range_in,
    version_name,
)
from simflow.measure.logs.measurement import MAX_GPUS, MAX_ROWS, MAX_RUNS, InfoLine, check_count
from simflow.tables import MAX_LINE_CHARACTERS
from simflow.units import MAX_SIZE_BYTES, format_size

_ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]{0,40}+[A-Za-z]|\(B)")
_RANK = re.compile(
    r"\bRank\s++(\d{1,7})\s++(?:Group\s++(-?\d{1,10})\s++)?(?:Pid\s++(\d{1,10})\s++)?"
    r".{0,80}?\bon\s++(\S{1,300}+)\s++device\s++(\d{1,9})\d*+\s*+(?:\[([^\]]{0,40}+)\])?(.*)"
)
# What `simflow bench` prints in place of many rank lines.
_RANKS_IN_ORDER = re.compile(
    r"Devices in rank order: (\d{1,7}) x (.{1,100}?) on each of server0 to server(\d{1,7})"
)
_PROGRAM = re.compile(r"Collective test (starting|concluded):\s*+(\S++)")
_LIBRARY_CODE = re.compile(r"nccl-library=(\d{4,6})\b")
_LIBRARY_VERSION = re.compile(r"NCCL version (\d{1,3}\.\d{1,3}\.\d{1,3})")
_HEADER = re.compile(r"\bnThreads?\s++\d++\s++nGpus\b")
_SHELL_WORD = re.compile("NCCL_|_perf|mpirun|mpiexec|srun")
_ELISION = re.compile(r"\.\.\.|\u2026")

_TYPE_PATTERN = "|".join(sorted(ELEMENT_BYTES, key=len, reverse=True))
_REDUCTION_PATTERN = "sum|prod|min|max|avg|mulsum|none"
_NUMBER_PATTERN = r"[-+]?(?:\d{1,20}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,3})?|nan|inf)"
_ROW_START = re.compile(
    rf"(?<![\d.])(\d{{1,20}}+)\s++(\d{{1,20}}+)\s++({_TYPE_PATTERN})"
    r"(?:(?![a-z_])|(?=[\w.-]{1,100}+ ++\|))",  # A container's `name | ` may break in here.
    re.ASCII,
)
_CELL = re.compile(rf"{_NUMBER_PATTERN}%?|N/A|{_REDUCTION_PATTERN}", re.ASCII)
_PLAIN_CELLS = re.compile(rf"(?>(?: ++(?:{_CELL.pattern})(?!\S))+) *+", re.ASCII)
_REDUCTION = re.compile(_REDUCTION_PATTERN)
_TIMESTAMP = re.compile(r"(?:\d{4}-\d\d-\d\d[ T])?(?<!\d)\d\d:\d\d:\d\d(?:[.,]\d{1,9})?Z?")
_LAUNCHER_TAG = re.compile(r"(?:\[[^\[\]]{0,200}+\]|<std(?:out|err)>|\([^()]{0,200}+\)):?")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_DIGITS_AS_ZERO = str.maketrans("123456789", "0" * 9)
_ROW_STUB = re.compile(r"\s*+(\d{1,20}+)(\s++(?:\d++\s*+(?:[a-z]\w*+)?)?)?", re.ASCII)
_TIME_COLUMNS = ("time", "cputime")
_CHECK_COLUMNS = ("#wrong", "wrong", "error", "res")
_PLAIN_GROUP = ("time", "algbw", "busbw", "#wrong")
_GROUP_WITH_SPREAD = (*_PLAIN_GROUP, "min", "max", "p99", "variation")
# Times print with decimals below this, so a smaller whole number is a root.
_SMALLEST_WHOLE_TIME_US = 10_000
_MOST_PIECES = 8
_MOST_RANKS_IN_ORDER = 8 * MAX_GPUS
_MOST_ROWS_NAMED = 5

_LEVEL = re.compile(r"NCCL (INFO|WARN)\b ?")
_PROCESS = re.compile(r":(\d{1,10}):\d{1,10} \[-?\d{1,4}\] ")
_HOST_CHARACTERS = string.ascii_letters + string.digits + "._-+/"
_LONGEST_HOST = 300
_GLUED_CELL = re.compile(rf"-1|N/A|{_NUMBER_PATTERN}|{_TYPE_PATTERN}|{_REDUCTION_PATTERN}")
_GLUED_COMMENT = re.compile(r"#\s++(?:Rank|nThread|size|Out of bounds|Collective test)\s")
# Three cells in a row, or a heading: more than a launcher's prefix.
_TABLE_TEXT = re.compile(r"\s(?:(?<=\d\s)\s*+[\d.]++\s++\w|device\s|busbw\s|nGpus\s)")
_SETTING = re.compile(r"\b(NCCL_\w++) set by environment to (.*)")


class _DebugLine(NamedTuple):
    info: InfoLine
    pid: int | None
    before: str
    """The part of the table that the message interrupts."""
    after: str
    """The part of the table that interrupts the message."""


@dataclass
class _RowText:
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
        if not self.prefix and _PLAIN_CELLS.fullmatch(text):
            return " " + " ".join(text.split()), True
        text = _TIMESTAMP.sub(" ", text)
        label = _TIMESTAMP.sub(" ", self.prefix).strip()
        if label.endswith((":", "]", "|", ">", ")")):
            text = text.replace(label, " ")
        text_of_cells = _LAUNCHER_TAG.sub(" ", text)
        if "," in text and "." not in text_of_cells:
            text_of_cells = _DECIMAL_COMMA.sub(".", text_of_cells)
        words = [word for word in text_of_cells.split() if word[-1] not in ":|"]
        cells = next((n for n, word in enumerate(words) if not _CELL.fullmatch(word)), len(words))
        indent = " " if cells and text[0].isspace() else ""
        return indent + " ".join(words[:cells]), cells == len(words)


class _TableShape(NamedTuple):
    """What the column header says about the rows."""

    has_root: bool | None
    group: tuple[str, ...]
    groups: int | None


def read_text_log(text: str) -> list[Invocation]:
    """Every invocation in the text, also those that printed no row."""
    reader = _LogReader()
    for number, line in enumerate(_ANSI_ESCAPE.sub("", text).split("\n"), start=1):
        if line and len(line) <= MAX_LINE_CHARACTERS:
            reader.read(number, line)
    return reader.finish()


class _LogReader:
    """Any part of a log may be missing, so a run ends where a part of the next one shows."""

    def __init__(self) -> None:
        self.finished: list[Invocation] = []
        self.shell = ShellEcho()
        self.hosts: set[str] = set()
        self.rows_in_file = self.ranks_in_order = 0
        self.line = 0
        self._reset()

    def _reset(self) -> None:
        self.run = Invocation()
        self.rows: list[_RowText] = []
        self.open_row: _RowText | None = None
        self.parts_seen: set[str] = set()
        self.pids: set[int] = set()
        self.has_footer = False

    def read(self, number: int, line: str) -> None:
        self.line = number
        debug = _split_debug_line(line, self.hosts)
        if debug is None:
            self._read_output(line)
            return
        if debug.before:
            self._read_output(debug.before)
        self._read_debug(debug)
        if debug.after:
            self._read_output(debug.after)

    def finish(self) -> list[Invocation]:
        if self.run.line is None and self.finished:
            self.finished[-1].info_lines += self.run.info_lines
        self._end_run()
        return self.finished

    def _end_run(self) -> None:
        if self.run.line is not None:
            self.run.has_ended = self.has_footer
            _read_rows(self.rows, self.run, self.has_footer)
            if not self.run.rows and not self.run.warnings:
                what = "has only rows of size 0" if self.rows else "printed no rows"
                self.run.warnings.append(f"The run at line {self.run.line} {what}.")
            self.finished.append(self.run)
            check_count(len(self.finished), MAX_RUNS, "runs", self.line)
        self._reset()

    def _start(self) -> None:
        if self.run.line is None:
            self.run.line = self.line
            self.shell.hand_to(self.run)

    def _enter_heading(self, part: str | None = None) -> None:
        """Note a line that belongs above a table. A named `part` comes once in a run."""
        if self.rows or self.has_footer or part in self.parts_seen:
            self._end_run()
        self._start()
        if part:
            self.parts_seen.add(part)

    def _read_debug(self, debug: _DebugLine) -> None:
        if self.has_footer and self.pids and debug.pid is not None and debug.pid not in self.pids:
            self._end_run()
        message = debug.info.message
        self.run.info_lines.append(debug.info)
        if not debug.before:
            self.hosts.add(debug.info.host)
        if "NCCL" in message:
            if setting := _SETTING.search(message):
                self.run.nccl_settings[setting[1]] = setting[2].removesuffix(".")
            if version := _LIBRARY_VERSION.search(message):
                self.run.nccl_version = version[1]

    def _read_output(self, line: str) -> None:
        if start := _ROW_START.search(line):
            self._begin_row(start)
        elif not (
            (self.open_row and self.open_row.extend(line))
            or self._read_heading(line)
            or self._read_footer(line)
        ):
            self._read_remark(line)

    def _begin_row(self, start: re.Match[str]) -> None:
        if self.has_footer:
            self._end_run()
        if not self.rows:
            self._start()
            self.shell.hand_to(self.run)
        self.rows_in_file += 1
        check_count(self.rows_in_file, MAX_ROWS, "rows", self.line)
        self.open_row = _RowText.begin(self.line, start)
        self.rows.append(self.open_row)

    def _read_heading(self, line: str) -> bool:
        if "Rank" in line and (rank := _RANK.search(line)):
            self._enter_heading()
            self._add_rank(rank)
        elif "rank order" in line and (ranks := _RANKS_IN_ORDER.search(line)):
            self._enter_heading()
            self._add_ranks_in_order(int(ranks[3]) + 1, int(ranks[1]), ranks[2])
        elif "nGpus" in line and _HEADER.search(line):
            self._enter_heading("options")
            self.run.options |= header_options(line)
            self.run.size_range = size_range_in(line)
        elif (program := _PROGRAM.search(line)) and program[1] == "starting":
            self._enter_heading("program")
            self.run.program = program[2]
        elif code := _LIBRARY_CODE.search(line):
            self._enter_heading("version")
            self.run.nccl_version = version_name(int(code[1]))
        elif "busbw" in line.lower() and (columns := _column_names(line)):
            self._enter_heading()
            self.run.columns = columns
        else:
            return False
        return True

    def _add_rank(self, match: re.Match[str]) -> None:
        number, host = int(match[1]), match[4]
        check_count(number + 1, MAX_GPUS, "ranks", self.line)
        group, pid = (None if text is None else int(text) for text in (match[2], match[3]))
        self.run.add_rank(
            number, Rank(host, group, pid, match[7].strip(), (int(match[5]), match[6] or ""))
        )
        self.hosts.add(host)
        if pid is not None:
            self.pids.add(pid)

    def _add_ranks_in_order(self, servers: int, per_server: int, device_name: str) -> None:
        # One short line stands for many, so these count towards the limit on the whole file.
        self.ranks_in_order += servers * per_server
        check_count(servers * per_server, MAX_GPUS, "ranks", self.line)
        check_count(self.ranks_in_order, _MOST_RANKS_IN_ORDER, "ranks in all", self.line)
        for server in range(servers if per_server else 0):
            rank = Rank(f"server{server}", 0, None, device_name)
            self.run.ranks |= dict.fromkeys(
                range(server * per_server, (server + 1) * per_server), rank
            )

    def _read_footer(self, line: str) -> bool:
        if program := _PROGRAM.search(line):
            self.run.program = self.run.program or program[2]
        elif "Out of bounds values" in line:
            self.run.wrong_results |= "FAILED" in line
        elif "Avg bus bandwidth" not in line:
            return False
        self.has_footer = self.run.line is not None
        self.open_row = None
        return True

    def _read_remark(self, line: str) -> None:
        if version := _LIBRARY_VERSION.search(line):
            if self.has_footer and self.run.nccl_version:
                self._end_run()
            self.run.nccl_version = version[1]
        elif "Blocking Enabled" in line:
            self.run.options["blocking"] = 1
        elif self.shell.command or _SHELL_WORD.search(line):
            self.shell.read(line)
        elif self.run.ranks and not self.run.columns and _ELISION.fullmatch(line[-40:].strip("# ")):
            self.run.ranks_elided |= not self.rows


def _split_debug_line(line: str, known_hosts: Container[str]) -> _DebugLine | None:
    level = _LEVEL.search(line)
    if level is None:
        return None
    message, after = line[level.end() :], ""
    if "  " in message and (glued := _GLUED_COMMENT.search(message) or _ROW_START.search(message)):
        message, after = message[: glued.start()], message[glued.start() :]
    process = _PROCESS.search(line, 0, level.start())
    head = line[: (process or level).start()]
    host = head[len(head.rstrip(_HOST_CHARACTERS)) :][-_LONGEST_HOST:] if process else ""
    before = ""
    if _TABLE_TEXT.search(head):
        host = _without_cell(host, known_hosts)
        before = head.removesuffix(host)
    info = InfoLine(host, message.strip(), level[1] == "WARN")
    return _DebugLine(info, int(process[1]) if process else None, before, after)


def _without_cell(word: str, known_hosts: Container[str]) -> str:
    """The host's name in a word that may start with a cell, as `-1node7` does."""
    for cut in range(len(word)):
        if word[cut:] in known_hosts:
            return word[cut:]
    cell = _GLUED_CELL.match(word)
    return word[cell.end() :] if cell else word


def _column_names(line: str) -> tuple[str, ...]:
    """The names in a line of column headings; none for any other line."""
    words = line.lower().split()
    if not {"type", "algbw", "busbw"} <= set(words) or not set(_TIME_COLUMNS) & set(words):
        return ()
    return tuple(word for word in words[words.index("type") :] if word != "timestamp")


def _read_rows(texts: Sequence[_RowText], run: Invocation, has_footer: bool) -> None:
    """Put the whole rows in `run.rows`, and name the others in its warnings."""
    shape = _table_shape(run.columns, texts)
    texts = [text for text in texts if text.size_bytes]
    parsed = [_parse_row(text, shape) for text in texts]
    whole = [row for row in parsed if row is not None]
    # Some forks print no in-place columns, even under a heading that has them.
    is_one_group_fork = not any(row.in_place for row in whole) and (
        shape.groups == 1 or has_footer or len(whole) > 1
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
    # Before 2022 a row had no root of -1, and its check was an error and not a count.
    is_old = {"error", "res"} & set(run.columns) or all(row.root is None for row in run.rows)
    if "#wrong" in run.columns or not is_old:
        checks = (timing.check for row in run.rows for timing in row.timings)
        run.wrong_results |= any(check is not None and check >= 1 for check in checks)


def _table_shape(columns: tuple[str, ...], texts: Sequence[_RowText]) -> _TableShape:
    most_cells = max((len(" ".join(text.pieces).split()) for text in texts), default=0)
    usual = _GROUP_WITH_SPREAD if most_cells >= 2 * len(_GROUP_WITH_SPREAD) else _PLAIN_GROUP
    starts = [index for index, name in enumerate(columns) if name in _TIME_COLUMNS]
    if not starts:
        return _TableShape(None, usual, None)
    group = columns[starts[0] : starts[1] if len(starts) > 1 else None]
    is_usable = {"algbw", "busbw"} <= set(group)
    return _TableShape("root" in columns, group if is_usable else usual, len(starts))


def _parse_row(text: _RowText, shape: _TableShape) -> Row | None:
    """The row that the fewest pieces complete: stray numbers may follow a row that is whole."""
    without_in_place = None
    for end in range(1, len(text.pieces) + 1):
        row = _parse_pieces(text, text.pieces[:end], shape)
        if row and row.in_place:
            return row
        without_in_place = without_in_place or row
    return without_in_place


def _parse_pieces(text: _RowText, pieces: list[str], shape: _TableShape) -> Row | None:
    if row := _parse_cells(text, " ".join(pieces).split(), shape):
        return row
    # A full output buffer can split a row in the middle of a number.
    row = _parse_cells(text, "".join(pieces).split(), shape)
    return row if row and all(t.agrees_with(row.size_bytes) for t in row.timings) else None


def _parse_cells(text: _RowText, cells: list[str], shape: _TableShape) -> Row | None:
    reduction = cells.pop(0) if cells and _REDUCTION.fullmatch(cells[0]) else None
    root = int(cells.pop(0)) if cells and _is_root(cells[0], shape) else None
    group, width = shape.group, len(shape.group)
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


def _is_root(cell: str, shape: _TableShape) -> bool:
    if cell == "-1" or not cell.isdigit():
        return cell == "-1"
    return int(cell) < _SMALLEST_WHOLE_TIME_US if shape.has_root is None else shape.has_root


def _timing(names: tuple[str, ...], cells: list[str]) -> MeasuredTime:
    cell = dict(zip(names, cells, strict=True))
    check = cell.get("#wrong") or next(
        (cell[name] for name in _CHECK_COLUMNS if name in cell), "N/A"
    )
    return MeasuredTime(
        Rounded.parse(cells[0]),
        Rounded.parse(cell["algbw"]),
        Rounded.parse(cell["busbw"]),
        None if check == "N/A" else 0.0 if check == "0" else Rounded.parse(check).value,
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


def _scaled(timing: MeasuredTime) -> MeasuredTime:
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


def _stub_warning(stub: re.Match[str], last_whole: _RowText) -> str:
    # With nothing after it, the size itself may have lost digits.
    row = f"row after {format_size(last_whole.size_bytes)}"
    if stub[2]:
        row = f"{format_size(int(stub[1]))} row ({stub[1]} bytes)"
    return f"The {row} is cut off and is left out."


def _lost_row_warnings(lost: Sequence[_RowText], last: _RowText | None) -> list[str]:
    named = lost if len(lost) <= _MOST_ROWS_NAMED else [*lost[: _MOST_ROWS_NAMED - 1], lost[-1]]
    warnings = [
        f"The {format_size(text.size_bytes)} row ({text.size_bytes} bytes, line {text.line}) is "
        f"{'cut off' if text is last else 'incomplete or damaged'} and is left out."
        for text in named
    ]
    if len(lost) > len(named):
        warnings.append(f"Damaged rows left out besides these: {len(lost) - len(named):,}.")
    return warnings

"""Splits the text that nccl-tests prints, with whatever is mixed into it, into invocations."""

import re

from simflow.measure.logs.debug_lines import DebugLine, environment_setting, split_debug_line
from simflow.measure.logs.invocation import Invocation, Rank, version_name
from simflow.measure.logs.measurement import MAX_GPUS, MAX_ROWS, MAX_RUNS, check_count
from simflow.measure.logs.options import ShellEcho, header_options
from simflow.measure.logs.text_rows import ROW_START, RowText, column_names, read_rows
from simflow.tables.rows import MAX_LINE_CHARACTERS

_ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-9;?]{0,40}+[A-Za-z]|\(B)")
_RANK = re.compile(
    r"\bRank\s++(\d{1,7})\s++(?:Group\s++(-?\d{1,10})\s++)?(?:Pid\s++(\d{1,10})\s++)?"
    r".{0,80}?\bon\s++(\S{1,300}+)\s++device\s++\d++\s*+(?:\[[^\]]{0,40}+\])?(.*)"
)
_PROGRAM = re.compile(r"Collective test (starting|concluded):\s*+(\S++)")
_LIBRARY_CODE = re.compile(r"nccl-library=(\d{4,6})\b")
_LIBRARY_VERSION = re.compile(r"NCCL version (\d{1,3}\.\d{1,3}\.\d{1,3})")
_HEADER = re.compile(r"\bnThreads?\s++\d++\s++nGpus\b")
_ELISION = re.compile(r"\.\.\.|\u2026")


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
        self.rows_in_file = 0
        self.line = 0
        self._reset()

    def _reset(self) -> None:
        self.run = Invocation()
        self.rows: list[RowText] = []
        self.open_row: RowText | None = None
        self.parts_seen: set[str] = set()
        self.pids: set[int] = set()
        self.has_footer = False

    def read(self, number: int, line: str) -> None:
        self.line = number
        debug = split_debug_line(line, self.hosts)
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
            read_rows(self.rows, self.run, self.has_footer)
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

    def _read_debug(self, debug: DebugLine) -> None:
        if self.has_footer and self.pids and debug.pid is not None and debug.pid not in self.pids:
            self._end_run()
        message = debug.info.message
        self.run.info_lines.append(debug.info)
        if not debug.before:
            self.hosts.add(debug.info.host)
        if "NCCL" in message:
            self.run.nccl_settings |= environment_setting(message)
            if version := _LIBRARY_VERSION.search(message):
                self.run.nccl_version = version[1]

    def _read_output(self, line: str) -> None:
        if start := ROW_START.search(line):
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
        self.open_row = RowText.begin(self.line, start)
        self.rows.append(self.open_row)

    def _read_heading(self, line: str) -> bool:
        if "Rank" in line and (rank := _RANK.search(line)):
            self._enter_heading()
            self._add_rank(rank)
        elif "nGpus" in line and _HEADER.search(line):
            self._enter_heading("options")
            self.run.options |= header_options(line)
        elif (program := _PROGRAM.search(line)) and program[1] == "starting":
            self._enter_heading("program")
            self.run.program = program[2]
        elif code := _LIBRARY_CODE.search(line):
            self._enter_heading("version")
            self.run.nccl_version = version_name(int(code[1]))
        elif "busbw" in line.lower() and (columns := column_names(line)):
            self._enter_heading()
            self.run.columns = columns
        else:
            return False
        return True

    def _add_rank(self, match: re.Match[str]) -> None:
        number, host = int(match[1]), match[4]
        check_count(number + 1, MAX_GPUS, "ranks", self.line)
        group, pid = (None if text is None else int(text) for text in (match[2], match[3]))
        self.run.add_rank(number, Rank(host, group, pid, match[5].strip()))
        self.hosts.add(host)
        if pid is not None:
            self.pids.add(pid)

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
        elif "NCCL_" in line or "_perf" in line:
            self.shell.read(line)
        elif self.run.ranks and not self.run.columns and _ELISION.fullmatch(line[-40:].strip("# ")):
            self.run.ranks_elided |= not self.rows

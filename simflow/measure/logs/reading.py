"""Reads measurements from a file, a folder or stdin, in whichever format they have."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from simflow.errors import InputError, NoRunError, located
from simflow.files import STDIN, StrPath, read_text
from simflow.measure.logs.assembly import NOT_SIMULATED, assemble, with_warnings
from simflow.measure.logs.failures import abrupt_end, started_nccl, untangled
from simflow.measure.logs.invocation import Invocation
from simflow.measure.logs.json_log import is_json, read_json_log
from simflow.measure.logs.measurement import (
    MAX_FILE_MIB,
    MAX_FILES_IN_FOLDER,
    MAX_LINES,
    Measurement,
    check_count,
)
from simflow.measure.logs.perftest_log import is_perftest_log, read_perftest_log
from simflow.measure.logs.scan_table import plan_beside, routes_in
from simflow.measure.logs.table import find_table, read_table
from simflow.measure.logs.text_log import read_text_log
from simflow.names import Collective
from simflow.results.scan_plan import SCAN_JOB_OUTPUT, SCAN_SCRIPT, PlannedTest
from simflow.topology.host_list import short_name
from simflow.units import counted

_FIX = "Give the output of nccl-tests or ib_write_bw, or a CSV with the columns bytes and time_us"
_LOG_SUFFIXES = (".log", ".out")
_OFTEN_EMPTY = (".err", ".stderr", "")


class Crash(NamedTuple):
    """A run that printed no row."""

    path: str
    hosts: tuple[str, ...]
    gpus: tuple[int, ...]
    """One for each host, if it took no more."""


@dataclass
class Logs:
    collective: Collective | None = None
    """Overrides what the files say."""
    size_bytes: int | None = None
    """For a table that gives no size."""
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """A sentence for each log that is empty, hung, cut short or otherwise no test."""
    crashes: list[Crash] = field(default_factory=list)
    """Those among the failures whose hosts are known."""
    planned: list[PlannedTest] = field(default_factory=list)
    """The tests of the scans whose folders were read."""


def read_logs(
    paths: Sequence[StrPath], collective: Collective | None = None, size_bytes: int | None = None
) -> Logs:
    """Every measurement in the files, in all files under the folders, and on stdin for `-`.

    There is at least one. NoRunError says that there is none because the runs failed.
    """
    logs = Logs(collective, size_bytes)
    errors: list[InputError] = []
    for name in (os.fspath(path) for path in paths):
        failures = len(logs.failures)
        try:
            with located(name):
                is_folder = name != STDIN and os.path.isdir(name)  # noqa: PTH112  (Path's can raise)
                logs.measurements += (_read_folder if is_folder else _read_file)(name, logs)
        except InputError as error:
            if len(logs.failures) == failures:
                raise
            errors.append(error)
    if not logs.measurements:
        raise NoRunError(errors[0], logs.failures)
    return logs


def _read_file(path: str, logs: Logs, in_folder: bool = False) -> list[Measurement]:
    """Adds to the failures even if the file then turns out to hold no measurement."""
    text = read_text(path, MAX_FILE_MIB)
    check_count(text.count("\n"), MAX_LINES, "lines")
    failures = abrupt_end(text)
    try:
        measurements = _measurements_in(text, path, logs, failures)
        if len(measurements) == 1 and (routes := routes_in(text)):
            measurements = [replace(measurements[0], routes=routes)]
        failures += [each.failure for each in measurements if each.failure]
        return measurements
    except InputError:
        is_expected = in_folder and Path(path).suffix.lower() in _OFTEN_EMPTY
        if not (text.strip() or is_expected):
            failures.append("The log is empty.")
        raise
    finally:
        logs.failures += [f"{path}: {' '.join(dict.fromkeys(failures))}"] if failures else []


def _measurements_in(text: str, path: str, logs: Logs, failures: list[str]) -> list[Measurement]:
    if is_json(text):
        return assemble([read_json_log(text)], path, logs.collective)
    if table := find_table(text):
        return read_table(table, path, logs.collective, logs.size_bytes)
    if runs := untangled(read_text_log(text)):
        hung = [run for run in runs if not run.rows and not run.has_ended]
        failures += [
            f"The run at line {run.line} printed no rows, so it hung or died." for run in hung[:1]
        ]
        logs.crashes += [_crash(path, run) for run in hung[:1] if run.ranks]
        is_rccl = "rccl-tests" in text or "RCCL version" in text
        return [replace(each, is_rccl=is_rccl) for each in assemble(runs, path, logs.collective)]
    if is_perftest_log(text):
        return read_perftest_log(text, path)
    if started_nccl(text):
        failures.append("NCCL started, but the run printed no table.")
    raise InputError("it holds no measurement" if text.strip() else "it is empty", _FIX)


def _crash(path: str, run: Invocation) -> Crash:
    hosts = tuple(dict.fromkeys(rank.host for rank in run.ranks.values()))
    gpus = tuple(rank.device[0] for rank in run.ranks.values() if rank.device)
    return Crash(path, hosts, gpus if len(gpus) == len(hosts) > 1 else ())


def _read_folder(folder: str, logs: Logs) -> list[Measurement]:
    measurements: list[Measurement] = []
    files, skipped = _files_under(folder)
    if plan := plan_beside(Path(folder)):
        own = (plan[0].name, SCAN_SCRIPT, SCAN_JOB_OUTPUT)
        files = [file for file in files if not file.name.startswith(own)]
    for file in files:
        failures = len(logs.failures)
        try:
            measurements += _read_file(str(file), logs, in_folder=True)
        except InputError as error:
            cause = f"line {error.line}: {error.cause}" if error.line else error.cause
            if len(logs.failures) == failures or not measurements:
                skipped.append(f"Skipped {file} ({cause}).")
            # Notes and scripts may lie among the logs, but a log must hold a run.
            is_log = file.suffix.lower() in _LOG_SUFFIXES or error.line is not None
            if is_log and len(logs.failures) == failures and NOT_SIMULATED not in error.cause:
                logs.failures.append(f"{file}: The log cannot be read ({cause}).")
    if plan:
        measurements = _with_plan(measurements, files, *plan, logs)
    if not measurements:
        example = f" {skipped[0]}" if skipped else ""
        raise InputError("no file in this folder holds a measurement", f"{example} {_FIX}".strip())
    return with_warnings(measurements, skipped)


def _with_plan(
    measurements: list[Measurement],
    files: list[Path],
    table: Path,
    tests: list[PlannedTest],
    logs: Logs,
) -> list[Measurement]:
    """A log belongs to a test by its name, or else by its hosts and GPUs."""
    logs.planned += tests
    by_name = {Path(test.log).name: test for test in tests}
    by_place = {_places(test.hosts, test.gpus): test for test in tests}
    matched = []
    for each in measurements:
        is_of_nics = len({*each.host_of_rank}) == len(each.device_of_rank) > 1
        gpus = [index for index, _ in each.device_of_rank] if is_of_nics else []
        test = by_name.get(Path(each.path).name) or by_place.get(_places(each.host_of_rank, gpus))
        matched.append(replace(each, planned=test))
    matched = _with_sharers(matched)
    done = {each.planned for each in matched}
    logs.crashes[:] = (crash for crash in logs.crashes if Path(crash.path).name not in by_name)
    for file in files:
        if (test := by_name.get(file.name)) and test not in done:
            logs.crashes.append(Crash(str(file), test.hosts, test.gpus))
            done.add(test)
    if missing := [test.log for test in tests if test not in done]:
        logs.failures.append(
            f"{table}: No log exists for {len(missing):,} of its {counted(len(tests), 'test')}, "
            f"the first being {missing[0]}."
        )
    return matched


def _with_sharers(measurements: list[Measurement]) -> list[Measurement]:
    def links(each: Measurement) -> set[tuple[int, str, str]]:
        return {(each.planned.round, hop.guid, hop.in_port) for hop in each.routes if each.planned}

    load = Counter(link for each in measurements for link in links(each))
    sharers = (max(map(load.__getitem__, links(each)), default=1) for each in measurements)
    return [
        each if count == 1 else replace(each, sharers=count)
        for each, count in zip(measurements, sharers, strict=True)
    ]


def _places(hosts: Sequence[str], gpus: Sequence[int]) -> frozenset[tuple[str, int | None]]:
    return frozenset(zip_longest(map(short_name, hosts), gpus))


def _files_under(folder: str) -> tuple[list[Path], list[str]]:
    """The regular files in sorted order, and a warning for each thing that cannot be read."""
    paths: list[Path] = []
    errors: list[OSError] = []
    for parent, _, names in os.walk(folder, onerror=errors.append):
        paths += (Path(parent, name) for name in names)
        check_count(len(paths), MAX_FILES_IN_FOLDER, "files")
    files, skipped = [], [f"Skipped {error.filename} ({error.strerror})." for error in errors]
    for path in sorted(paths):
        # Opening a pipe would wait for a writer for ever.
        if os.path.isfile(path):  # noqa: PTH113  (Path.is_file can raise)
            files.append(path)
        else:
            skipped.append(f"Skipped {path} (not a regular file).")
    return files, skipped

"""Reads measurements from a file, a folder or stdin, in whichever format they have."""

import os
import re
from dataclasses import replace
from pathlib import Path

from simflow.errors import InputError, located, quoted
from simflow.files import STDIN, StrPath, read_text
from simflow.measure.logs.assembly import assemble, with_warnings
from simflow.measure.logs.csv_table import find_header, read_csv_table
from simflow.measure.logs.json_log import is_json, read_json_log
from simflow.measure.logs.measurement import (
    MAX_FILE_MIB,
    MAX_FILES_IN_FOLDER,
    MAX_LINES,
    Measurement,
    check_count,
)
from simflow.measure.logs.text_log import read_text_log
from simflow.names import Collective

_CRASH = re.compile(r"Test (?:(?:NCCL |CUDA )?failure|timeout)|Segmentation fault")
_FIX = "Give the text or JSON output of nccl-tests, or a CSV with the columns bytes and time_us"


def read_measurements(path: StrPath, collective: Collective | None = None) -> list[Measurement]:
    """Every measurement in a file, in all files under a folder, or on stdin for `-`.

    `collective` overrides what the files say. The list is never empty: input that holds no
    measurement raises InputError.
    """
    name = os.fspath(path)
    crashes: list[str] = []
    with located(name):
        is_folder = name != STDIN and os.path.isdir(name)  # noqa: PTH112  (Path.is_dir can raise)
        first, *rest = (_read_folder if is_folder else _read_file)(name, collective, crashes)
    return [replace(first, crashes=tuple(crashes)), *rest]


def _read_file(path: str, collective: Collective | None, crashes: list[str]) -> list[Measurement]:
    """Adds to `crashes` even if the file then turns out to hold no measurement."""
    text = read_text(path, MAX_FILE_MIB)
    if crash := _CRASH.search(text):
        line = text.count("\n", 0, crash.start()) + 1
        crashes.append(f"{path}, line {line}: the run ended with {quoted(crash[0])}.")
    check_count(text.count("\n"), MAX_LINES, "lines")
    if is_json(text):
        return assemble([read_json_log(text)], path, collective)
    if header := find_header(text):
        return read_csv_table(text, header, path, collective)
    if runs := read_text_log(text):
        return assemble(runs, path, collective)
    raise InputError("it holds no measurement" if text.strip() else "it is empty", _FIX)


def _read_folder(
    folder: str, collective: Collective | None, crashes: list[str]
) -> list[Measurement]:
    measurements: list[Measurement] = []
    files, skipped = _files_under(folder)
    for file in files:
        try:
            measurements += _read_file(str(file), collective, crashes)
        except InputError as error:
            where = f"line {error.line}: " if error.line else ""
            skipped.append(f"Skipped {file} ({where}{error.cause}).")
    if not measurements:
        example = f" {skipped[0]}" if skipped else ""
        raise InputError("no file in this folder holds a measurement", f"{example} {_FIX}".strip())
    return with_warnings(measurements, skipped)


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

"""SimAI's workload file: a header, a row count, then a layer a line."""

import dataclasses
from collections.abc import Iterator
from itertools import islice

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, atomic_write, read_text
from simflow.topology.simai_text import (
    MAX_NOISE_LINES,
    Line,
    content_lines,
    count_mismatch,
    is_number,
    parse_whole,
    resembles_link,
    resembles_topology_header,
    resembles_workload_header,
)
from simflow.units import counted
from simflow.workload.simai_header import (
    HEADER_FORM,
    check_checkpoints,
    format_header,
    is_customized,
    parse_header,
    starts_with_kind,
    without_row_kind,
)
from simflow.workload.simai_rows import (
    format_row,
    has_unused_size,
    parse_row,
    resembles_row,
    writing_warnings,
)
from simflow.workload.trace import Layer, Workload

MAX_WORKLOAD_MIB = 128
MAX_ROWS = 1 << 20
MAX_LINES = 4 * MAX_ROWS

_OTHER_FORMATS = {
    "comm_type,comm_group,": (
        "this is AICB's replay CSV, not a SimAI workload",
        "Give the .txt file that AICB's SimAI_training_workload_generator writes",
    ),
    "file name, expose dp comm,": (
        "this is a table of SimAI's results, not a workload",
        "Give the workload file that it was made from",
    ),
}


def read_workload(path: StrPath) -> Workload:
    """The workload in a SimAI or AICB file.

    Raises InputError for a file that is damaged. Whether its groups fit its GPUs is not checked.
    """
    with located(path):
        text = read_text(path, MAX_WORKLOAD_MIB)
        if text.count("\n") > MAX_LINES:
            cause = f"the file is over the limit of {MAX_LINES:,} lines"
            raise InputError(cause, f"Give at most {MAX_ROWS:,} rows")
        lines = content_lines(text)
        header_line, count_line = _find_header(lines)
        with located(path, header_line.number):
            workload = parse_header(header_line)
        if is_customized(header_line):
            lines = map(without_row_kind, lines)
        layers, row_warnings = _read_rows(lines, count_line)
    workload = dataclasses.replace(
        workload, layers=layers, path=str(path), warnings=workload.warnings + row_warnings
    )
    with located(path, header_line.number):
        check_checkpoints(workload)
    return workload


def _is_count(line: Line) -> bool:
    return len(line.fields) == 1 and is_number(line.text)


def _find_header(lines: Iterator[Line]) -> tuple[Line, Line]:
    """The header and the row count. Only the pair tells a header from a title like `Model A`."""
    before: list[Line] = []
    for line in islice(lines, MAX_NOISE_LINES + 2):
        if before and _is_count(line) and _resembles_header(before[-1]):
            return before[-1], line
        if _is_topology(before, line):
            raise InputError(
                "this is a SimAI topology, not a workload",
                "Give a workload file here; `simflow workload` writes one",
            )
        for start, (cause, fix) in _OTHER_FORMATS.items():
            if line.text.lower().startswith(start):
                raise InputError(cause, fix)
        if resembles_row(line) and not _resembles_header(line):
            raise _missing_header(before, line)
        before.append(line)
    raise _missing_header(before, None)


def _resembles_header(line: Line) -> bool:
    return starts_with_kind(line) or resembles_workload_header(line)


def _is_topology(before: list[Line], line: Line) -> bool:
    """Whether `line` is what follows a topology's header: switch ids or a link."""
    if not before or len(before[-1].fields) > 6 or not resembles_topology_header(before[-1]):
        return False
    return resembles_link(line) or _is_count(line)


def _missing_header(before: list[Line], first_row: Line | None) -> InputError:
    for line, following in reversed(list(zip(before, [*before[1:], first_row], strict=False))):
        if _resembles_header(line):
            found = "the file ends" if following is None else f"found {quoted(following.text)}"
            return InputError(
                f"the row count should follow the header, but {found}",
                "Keep the header on one line, and put the number of rows alone on the next",
                line=(following or line).number,
            )
    if first_row is not None:
        if len(before) >= 2 and _is_count(before[-1]):
            cause = f"{quoted(before[-2].text)} is not a workload header"
            return InputError(cause, HEADER_FORM, line=before[-2].number)
        return InputError("there is no header before this row", HEADER_FORM, line=first_row.number)
    return InputError("this is not a SimAI workload: it has no header", HEADER_FORM)


def _read_rows(
    lines: Iterator[Line], count_line: Line
) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    with located(None, count_line.number):
        declared = parse_whole(count_line.text, "the row count", 0, MAX_ROWS)
    layers: list[Layer] = []
    noise: list[Line] = []
    unused_size_lines: list[int] = []
    for line in lines:
        if not resembles_row(line) and len(noise) < MAX_NOISE_LINES:
            noise.append(line)
            continue
        if noise:
            raise InputError(
                f"{quoted(noise[0].text)} is not a row of 12 columns",
                "Complete it or remove it, or start it with # if it is a comment",
                line=noise[0].number,
            )
        if len(layers) > declared:
            # The count is wrong whatever the rest holds, and counting is quicker than parsing.
            found = len(layers) + 1 + sum(map(resembles_row, islice(lines, MAX_ROWS)))
            if found > MAX_ROWS:
                cause = f"the file has more rows than the limit of {MAX_ROWS:,}"
                raise InputError(cause, "Split the workload")
            raise count_mismatch("rows", declared, found, count_line.number)
        with located(None, line.number):
            layers.append(parse_row(line.fields))
        if has_unused_size(line.fields):
            unused_size_lines.append(line.number)
    if len(layers) != declared:
        first_noise = noise[0] if noise else None
        raise count_mismatch("rows", declared, len(layers), count_line.number, first_noise)
    if not layers:
        raise InputError("the workload has no rows", "Add at least one", line=count_line.number)
    if not unused_size_lines:
        return tuple(layers), ()
    warning = (
        "A size beside NONE sends nothing. The workload has one in "
        f"{counted(len(unused_size_lines), 'row')}, first on line {unused_size_lines[0]}."
    )
    return tuple(layers), (warning,)


def write_workload(workload: Workload, path: StrPath) -> tuple[str, ...]:
    """Write a SimAI workload file, and return warnings about what SimAI would read differently."""
    if not 1 <= len(workload.layers) <= MAX_ROWS:
        cause = f"a workload file holds from 1 to {MAX_ROWS:,} rows, not {len(workload.layers):,}"
        raise InputError(cause, path=path)
    with located(path):
        check_checkpoints(workload)
    with atomic_write(path) as file:
        file.write(f"{format_header(workload)}\n{len(workload.layers)}\n")
        file.writelines(f"{format_row(layer)}\n" for layer in workload.layers)
    return writing_warnings(workload.layers)

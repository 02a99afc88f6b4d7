"""Reads the table that `scan` wrote, and the routes that its script adds to the logs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from simflow.errors import InputError, located, quoted
from simflow.files import read_text
from simflow.measure.logs.measurement import MAX_FILE_MIB, Hop
from simflow.names import Collective
from simflow.results.scan_plan import (
    SCAN_FORMAT_VERSION,
    SCAN_LOGS,
    SCAN_TABLE,
    PlannedTest,
    ScanStage,
)
from simflow.tables import RowReader, first_header, letters, top_lines

_COLUMNS = [letters(name) for name in (*PlannedTest._fields, "format_version")]
_HOP = re.compile(
    r'\[(\d{1,4})\] -> (switch|ca) port \{0x([\da-f]{1,16})\}\[(\d{1,4})\][^"\n]*+"(.*)"', re.I
)


def plan_beside(folder: Path) -> tuple[Path, list[PlannedTest]] | None:
    """The table of a scan's folder, or of the one that holds this folder of logs, and its tests."""
    above = [folder.resolve().parent] if folder.resolve().name == SCAN_LOGS else []
    for path in (each / SCAN_TABLE for each in (folder, *above)):
        if path.is_file():
            with located(path):
                if tests := list(_tests(read_text(path, MAX_FILE_MIB))):
                    return path, tests
    return None


def _tests(text: str) -> Iterator[PlannedTest]:
    """None if the file is some other table."""
    header = first_header(top_lines(text), lambda cells: {*map(letters, cells)} >= {*_COLUMNS[:3]})
    if header is None:
        return
    (_, names), *rows = RowReader(text, header, lambda line, comment: None)
    for line, cells in rows:
        with located(None, line):
            values = dict(zip(map(letters, names), cells, strict=False))
            yield _test([values.get(name, "") for name in _COLUMNS])


def _test(cells: Sequence[str]) -> PlannedTest:
    number, stage, log, collective, hosts, gpus, share, version = cells
    if version.isdecimal() and version != str(SCAN_FORMAT_VERSION):
        cause = f"format_version is {quoted(version)}; this simflow reads {SCAN_FORMAT_VERSION}"
        raise InputError(cause, "Upgrade simflow")
    try:
        test = PlannedTest(
            int(number),
            ScanStage(stage.lower()),
            log,
            Collective.parse(collective),
            tuple(re.sub(r"^'(?=[=+@-])", "", hosts).split()),
            () if gpus.lower() == "all" else tuple(map(int, gpus.split())),
            float(share.replace(",", ".")),
        )
        if test.hosts and len(test.gpus) in (0, len(test.hosts)) and 0 < test.uplink_share <= 1:
            return test
    except ValueError:
        pass
    raise InputError(
        f"this test, {quoted(','.join(cells))}, is not as scan wrote it",
        "Run the same simflow scan again",
    )


def routes_in(text: str) -> tuple[Hop, ...]:
    """Each step that `ibtracert` printed."""
    if " port {" not in text:
        return ()
    return tuple(
        Hop(out_port, kind.lower() == "switch", f"0x{int(guid, 16):016x}", in_port, description)
        for out_port, kind, guid, in_port, description in _HOP.findall(text)
    )

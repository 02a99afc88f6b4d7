"""Runs a matrix of cases into a folder of results."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

from simflow.engine.settings import OnProgress, ignore_progress
from simflow.errors import InputError
from simflow.files import StrPath, atomic_write, check_outputs
from simflow.names import flag
from simflow.results.study import SweepResult
from simflow.study.sweep import result_files as tables
from simflow.study.sweep.backlog import Backlog
from simflow.study.sweep.cases import Cases
from simflow.study.sweep.inputs import Shared
from simflow.study.sweep.keys import key_named
from simflow.study.sweep.matrix import layout_named, read_matrix
from simflow.study.sweep.runner import Status
from simflow.study.sweep.store import STORE_FILE, Store, StoredCase, opened_store
from simflow.units import counted

MAX_WORKERS = 512
_CSV, _PARQUET, _TIMINGS, _PAGE = "results.csv", "results.parquet", "timings.csv", "results.html"


def sweep(
    matrix: StrPath,
    output: StrPath | None = None,
    *,
    workers: int | None = 0,
    scheduler: str | None = None,
    dashboard: bool = False,
    layout: str | None = None,
    html: StrPath | bool = False,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> SweepResult:
    """Run the cases of a YAML matrix that the folder `output` does not hold yet.

    They run in this process, on `workers` new ones, or on a Dask `scheduler`. A `workers` of None
    starts one for each core if the sweep proves long. `options` fill in what the file leaves out.
    """
    _check_execution(workers, scheduler, dashboard)
    read = read_matrix(matrix)
    layout = layout_named(layout) if layout else read.layout
    filling = {key_named(name): value for name, value in options.items() if value is not None}
    folder = Path(output or f"{read.path.stem}-results")
    page = folder / _PAGE if html is True else Path(html) if html else None
    names = [_CSV, _PARQUET, _TIMINGS, STORE_FILE, *[f"{layout}.csv"] * bool(layout)]
    outputs, shared = [*(folder / name for name in names), page], Shared(folder)
    cases = Cases(read, filling, shared)
    _make(folder)
    check_outputs(outputs, cases.files)
    with opened_store(folder) as store:
        backlog = Backlog(read, cases, shared.fetch, store, on_progress)
        if workers is None and scheduler is None:
            workers = backlog.run_while_small()
        if workers or scheduler is not None:
            backlog.run_on_dask(folder, workers or 0, scheduler, dashboard)
        else:
            backlog.run_here()
        check_outputs(outputs, cases.files)
        unused = [key for key in filling if key not in cases.used_options]
        result = _result(store, folder, page, [*read.warnings, *_unused_note(unused)])
        _write_files(store, result, layout, read.path.name)
    return result


def _check_execution(workers: int | None, scheduler: str | None, dashboard: bool) -> None:
    if workers is not None and not 0 <= workers <= MAX_WORKERS:
        raise InputError(f"--workers is {workers}", f"Give 0 to {MAX_WORKERS}")
    if workers and scheduler is not None:
        raise InputError("both --workers and --scheduler were given", "Give only one")
    if dashboard and not workers:
        raise InputError("--dashboard is for workers that simflow starts", "Add --workers N")


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        is_file = os.path.isfile(folder)  # noqa: PTH113  (Path's raises on a long name)
        cause = f"cannot make this folder: {getattr(error, 'strerror', error)}"
        raise InputError("this is a file" if is_file else cause, "Name a folder", folder) from None


def _unused_note(keys: list[str]) -> Iterator[str]:
    if flags := ", ".join(flag("from" if key == "script" else key) for key in keys):
        yield f"No case took {flags}: options only fill in what the matrix leaves out."


def _result(store: Store, folder: Path, page: Path | None, notes: list[str]) -> SweepResult:
    counts, resumed, first = Counter[Status](), 0, dict[Status, StoredCase]()
    for row in store.rows():
        counts[row.outcome.status] += 1
        resumed += row.is_resumed
        first.setdefault(row.outcome.status, row)
    for status in (Status.INVALID, Status.FAILED):
        if status in first:
            notes.append(
                f"{counted(counts[status], 'case')} {status}. The first is case "
                f"{first[status].number}: {first[status].outcome.reason}"
            )
    return SweepResult(
        path=str(folder / _CSV),
        html=str(page) if page else None,
        cases=counts.total(),
        resumed=resumed,
        warnings=notes,
        **{status.value: counts[status] for status in Status},
    )


def _write_files(store: Store, result: SweepResult, layout: str | None, title: str) -> None:
    """All of them, or none."""
    columns, folder = tables.columns_of(store.rows()), Path(result.path).parent
    with ExitStack() as stack:
        files: list[TextIO] = []

        def opened(path: StrPath) -> TextIO:
            files.append(stack.enter_context(atomic_write(path)))
            return files[-1]

        tables.write_results_csv(store.rows(), columns, opened(result.path))
        tables.write_parquet(store.rows(), columns, opened(folder / _PARQUET).buffer)
        tables.write_timings(store.rows(), opened(folder / _TIMINGS))
        if layout:
            tables.write_seq1f1b(store.rows(), opened(folder / f"{layout}.csv"))
        if result.html:
            from simflow.report.html.case_table import CaseTable
            from simflow.report.html.page import write_html

            records = (tables.record_of(row, columns) for row in store.rows())
            write_html(result, opened(result.html), cases=CaseTable(title, columns.inputs, records))
        for file in files:
            file.flush()  # A full disk must show before any file takes its place.

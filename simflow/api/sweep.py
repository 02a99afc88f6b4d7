"""Runs a matrix of cases into a folder of results."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.files import StrPath, atomic_write, check_outputs, read_text
from simflow.hardware.gpus import DEFAULT_GPU_TYPE, load_gpu_type
from simflow.hardware.profiles import load_profile
from simflow.names import flag
from simflow.results.study import SweepResult
from simflow.study.sweep import result_files as tables
from simflow.study.sweep.backlog import Backlog
from simflow.study.sweep.cases import Cases
from simflow.study.sweep.identity import digest, own_identity
from simflow.study.sweep.inputs import Shared
from simflow.study.sweep.keys import key_named
from simflow.study.sweep.matrix import layout_named, read_matrix
from simflow.study.sweep.runner import Status
from simflow.study.sweep.store import STORE_FILE, Store, StoredCase, opened_store
from simflow.units import counted

MAX_WORKERS = 512
_MAX_LOG_MIB = 512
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

    Parameters
    ----------
    matrix, output : The YAML file, and the folder for results; by default `NAME-results`.
    workers : 0 runs the cases in this process. None starts one for each core in a long sweep.
    scheduler, dashboard : A Dask scheduler's address; and whether to serve Dask's dashboard.
    on_progress : As for `bench`.
    layout, html : Also write the columns of another tool (`seq1f1b`), or a page.
    **options : Those of `train`, the fabric and `Settings`. They fill in what the file leaves out.

    Raises
    ------
    InputError
        If the matrix is bad or the folder cannot be used. A bad case only gets a row that says why.

    Examples
    --------
    >>> import pathlib, simflow
    >>> _ = pathlib.Path("m.yaml").write_text("spec: {collective: allreduce, size: [1M, 1G]}")
    >>> list(simflow.sweep("m.yaml", gpus=16).to_frame()["status"])
    ['ok', 'ok']
    """
    _check_execution(workers, scheduler, dashboard)
    read = read_matrix(matrix)
    layout = layout_named(layout) if layout else read.layout
    given = {key_named(name): value for name, value in options.items() if value is not None}
    folder = Path(output or f"{read.path.stem}-results")
    page = folder / _PAGE if html is True else Path(html) if html else None
    names = [_CSV, _PARQUET, _TIMINGS, STORE_FILE, *[f"{layout}.csv"] * bool(layout)]
    outputs, shared = (
        [*(folder / name for name in names), page],
        Shared(partial(_calibrated, folder)),
    )
    cases = Cases(read, given, shared)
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
        unused = [key for key in given if key not in cases.used_options]
        result = _result(store, folder, page, [*read.warnings, *_unused_note(unused)])
        _write_files(store, result, layout, read.path.name)
    return result


def _calibrated(
    folder: Path, logs: tuple[str, ...], start: str | Path, server: tuple[tuple[str, Any], ...]
) -> Path:
    """The profile that fits these logs. It is kept on disk for the next run."""
    from simflow.api.calibrate import calibrate
    from simflow.api.calibrate_step import calibrate_step
    from simflow.training.launch.logs.reading import is_training_log

    hardware = dict(server)
    gpu_type = load_gpu_type(str(hardware.get("gpu_type", DEFAULT_GPU_TYPE)))
    texts = [read_text(log, _MAX_LOG_MIB) for log in logs]
    key = digest(own_identity(), *texts, load_profile(start), server, gpu_type)
    path = folder / f"calibration-{key[:16]}.toml"
    if not path.exists():
        if len(logs) == 1 and is_training_log(logs[0]):
            calibrate_step(logs[0], path, None, Settings(profile=start), **hardware)
        else:
            calibrate(list(logs), path, None, Settings(profile=start), **hardware)
    return path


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
    if resumed + counts[Status.INVALID] < counts.total() and (old := store.count_from_other_code()):
        notes.append(
            f"The folder has {counted(old, 'result')} from another release or edit of simflow, "
            f"whose model may differ. None was reused, and {STORE_FILE} still holds them."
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
            from simflow.report.html.cases import CaseTable
            from simflow.report.html.page import write_html

            records = (tables.record_of(row, columns) for row in store.rows())
            write_html(result, opened(result.html), cases=CaseTable(title, columns.inputs, records))
        for file in files:
            file.flush()  # A full disk must show before any file takes its place.

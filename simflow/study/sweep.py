"""Runs a matrix of cases."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from simflow.engine.settings import OnProgress, ignore_progress
from simflow.errors import InputError
from simflow.files import StrPath, atomic_write, check_outputs
from simflow.results.study import SweepResult
from simflow.study import tables
from simflow.study.cases import Cases
from simflow.study.identity import digest, own_identity
from simflow.study.keys import key_named
from simflow.study.matrix import Matrix, layout_named, read_matrix
from simflow.study.shared import Shared
from simflow.study.store import STORE_FILE, Store, opened_store
from simflow.study.tasks import Outcome, Status, Task, guarded, run_task
from simflow.units import counted

MAX_WORKERS = 512
_LEAST_WORTH_WORKERS = 500
_RESULTS, _PARQUET, _TIMINGS = "results.csv", "results.parquet", "timings.csv"


def sweep(
    matrix: StrPath,
    output: StrPath | None = None,
    *,
    workers: int | None = 0,
    scheduler: str | None = None,
    dashboard: bool = False,
    layout: str | None = None,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> SweepResult:
    """Run the cases of a YAML matrix that the folder `output` does not hold yet.

    They run in this process, on `workers` new ones, or on a Dask `scheduler`. A `workers` of None
    starts one for each core, if there are enough cases. `options` fill in what the file leaves out.
    """
    if workers and scheduler:
        raise InputError("both workers and a scheduler were given", "Give only one")
    if not 0 <= (workers or 0) <= MAX_WORKERS:
        raise InputError(f"workers is {workers}", f"Give 0 to {MAX_WORKERS}")
    read = read_matrix(matrix)
    layout = layout_named(layout) if layout else read.layout
    filling = {key_named(name): value for name, value in options.items() if value is not None}
    folder = _folder(Path(output or f"{read.path.stem}-results"))
    names = [_RESULTS, _PARQUET, _TIMINGS, STORE_FILE, *[f"{layout}.csv"] * bool(layout)]
    check_outputs([folder / name for name in names], [matrix])
    shared, notes = Shared(folder), list(read.warnings)
    with opened_store(folder) as store:
        missing = _Missing(read, Cases(read.path.parent, filling, shared), filling, store)
        report = partial(on_progress, "Sweeping")
        if workers is None and not scheduler:
            workers = _workers_worth_starting(read.count - store.count())
        if workers or scheduler:
            _run_on_dask(missing, shared, store, report, workers, scheduler, dashboard)
        else:
            for key, task in missing:
                store.add(key, run_task(task, shared.fetch))
                report(missing.done)
        _write_files(store, folder, layout)
        counts = Counter((row.outcome.status, row.is_resumed) for row in store.rows())
    by_status = {status.value: counts[status, True] + counts[status, False] for status in Status}
    if failed := by_status[Status.FAILED]:
        notes.append(f"{counted(failed, 'case')} failed. The next run tries such cases again.")
    resumed = sum(counts[status, True] for status in Status)
    return SweepResult(
        path=str(folder / _RESULTS), cases=read.count, resumed=resumed, warnings=notes, **by_status
    )


class _Missing:
    """Lists every case in the store, and yields those that must be simulated."""

    def __init__(
        self, matrix: Matrix, cases: Cases, filling: Mapping[str, Any], store: Store
    ) -> None:
        self._matrix, self._cases, self._store, self.done = matrix, cases, store, 0.0
        self._filling = {key: _shown(value) for key, value in filling.items()}

    def __iter__(self) -> Iterator[tuple[str, Task]]:
        count, store = self._matrix.count, self._store
        for index, inputs in enumerate(self._matrix.cases()):
            made, self.done = guarded(partial(self._cases.task_of, inputs)), index / count
            key = digest(own_identity(), made) if isinstance(made, Outcome) else made[0]
            store.list(key, inputs | {k: v for k, v in self._filling.items() if k not in inputs})
            if isinstance(made, Outcome):
                store.add(key, made)
            elif not store.has(key):
                yield made


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{name}={each}" for name, each in value.items())
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        cause = f"cannot make this folder: {getattr(error, 'strerror', error)}"
        raise InputError(cause, "Choose another", folder) from None
    return folder


def _workers_worth_starting(cases: int) -> int:
    if cases < _LEAST_WORTH_WORKERS:
        return 0
    from dask.system import CPU_COUNT

    return min(CPU_COUNT, 2 * cases // _LEAST_WORTH_WORKERS) if CPU_COUNT > 1 else 0


def _run_on_dask(
    missing: _Missing,
    shared: Shared,
    store: Store,
    report: Callable[[float], None],
    workers: int | None,
    scheduler: str | None,
    dashboard: bool,
) -> None:
    from simflow.study.workers import Workers, connected

    with ExitStack() as stack:
        pool = None
        for key, task in missing:
            if pool is None:  # Not before there is work for it.
                pool = Workers(
                    stack.enter_context(connected(workers, scheduler, dashboard)),
                    shared.fetch,
                    store.add,
                )
                stack.callback(pool.close)
            pool.submit(key, task)
            report(missing.done)
        if pool:
            pool.drain()


def _write_files(store: Store, folder: Path, layout: str | None) -> None:
    columns = tables.columns_of(store.rows())
    with ExitStack() as stack:

        def opened(name: str) -> Any:
            return stack.enter_context(atomic_write(folder / name))

        tables.write_results_csv(store.rows(), columns, opened(_RESULTS))
        tables.write_parquet(store.rows(), columns, opened(_PARQUET).buffer)
        tables.write_timings(store.rows(), opened(_TIMINGS))
        if layout:
            tables.write_seq1f1b(store.rows(), opened(f"{layout}.csv"))

"""Runs the cases that the store does not hold yet: here, or on Dask's workers."""

import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from simflow.engine.settings import OnProgress
from simflow.study.sweep.cases import Cases
from simflow.study.sweep.matrix import Matrix
from simflow.study.sweep.runner import CaseOutcome, Fetch, PreparedCase, Runner
from simflow.study.sweep.store import Store

# Workers take a few seconds to start, so they must have several times that to do.
_TRIAL_S, _WORTH_WORKERS_S = 3.0, 20.0


class Backlog:
    def __init__(
        self, matrix: Matrix, cases: Cases, fetch: Fetch, store: Store, on_progress: OnProgress
    ) -> None:
        self._matrix, self._cases, self._fetch, self._store = matrix, cases, fetch, store
        self._on_progress, self._runner = on_progress, Runner()
        self._listed = 0
        self._waiting = self._missing()

    def run_here(self) -> None:
        for key, case in self._waiting:
            self._store.add(key, self._runner.run(case, self._fetch))

    def run_while_small(self) -> int:
        """Here, until the rest would take long. Returns how many workers that is worth."""
        trial_s, first = 0.0, None
        for key, case in self._waiting:
            began = time.perf_counter()
            self._store.add(key, self._runner.run(case, self._fetch))
            if first is None:  # It also loaded the kernels.
                first = self._listed
                continue
            trial_s += time.perf_counter() - began
            left = self._matrix.count - self._listed
            is_long = trial_s * left / (self._listed - first) > _WORTH_WORKERS_S
            if trial_s > _TRIAL_S and is_long and (workers := min(_cores(), left)) > 1:
                return workers
        return 0

    def run_on_dask(
        self, folder: Path, workers: int, scheduler: str | None, dashboard: bool
    ) -> None:
        if (first := next(self._waiting, None)) is None:
            return
        from simflow.study.sweep.workers import Workers, connected

        with connected(workers, scheduler, dashboard) as client:
            Workers(client, folder, self._fetch, self._store.add).run(chain([first], self._waiting))

    def _missing(self) -> Iterator[tuple[str, PreparedCase]]:
        """Lists every case in the store as it goes."""
        for own in self._matrix.cases():
            self._on_progress("Sweeping", self._listed / self._matrix.count)
            inputs, key, case = self._cases.case_of(own)
            self._store.list(key, inputs)
            self._listed += 1
            if isinstance(case, CaseOutcome):
                self._store.add(key, case)
            elif not self._store.has(key):
                yield key, case


def _cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)

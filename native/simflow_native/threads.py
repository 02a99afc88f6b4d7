"""Runs independent pieces of work at once. Kernels release Python's lock."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import numba

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[float], None]

_REPORT_S = 0.2


def in_threads(
    work: Callable[[T, Progress], R],
    pieces: Sequence[T],
    on_progress: Progress,
    most: int = 1 << 16,
) -> list[R]:
    """On NUMBA_NUM_THREADS threads. The results, or the first error, are in the pieces' order."""
    done, is_stopped = [0.0] * len(pieces), False

    def report(index: int, fraction: float) -> None:
        if is_stopped:
            raise CancelledError
        done[index] = fraction

    with ThreadPoolExecutor(min(numba.config.NUMBA_NUM_THREADS, most)) as pool:
        futures = [pool.submit(work, each, partial(report, i)) for i, each in enumerate(pieces)]
        try:
            for future in futures:
                while wait([future], _REPORT_S).not_done:
                    on_progress(sum(done) / len(done))
                future.result()
        finally:
            is_stopped = True
    return [future.result() for future in futures]

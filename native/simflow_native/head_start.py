"""Compiles the event loop in a second process, while the first compiles the routing kernels.

Every simulation needs both, and numba compiles on one thread. The result comes back through the
cache folder, so if the second process fails, the first one merely compiles the loop itself.
"""

import atexit
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_PROGRAM = "from simflow_native import events; events.compile_loop()"
_LONGEST_WAIT_S = 60


class HeadStart:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def begin(self, cache_folder: Path) -> None:
        """Only the first caller for a folder starts a process, however many workers compile."""
        if _usable_cores() < 2 or not sys.executable or getattr(sys, "frozen", False):
            return
        paths = [str(Path(__file__).parents[1]), *filter(None, sys.path)]
        own = {"NUMBA_CACHE_DIR": str(cache_folder.parent), "PYTHONPATH": os.pathsep.join(paths)}
        with suppress(OSError):
            (cache_folder / "head-start").touch(exist_ok=False)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                env=os.environ | own,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            atexit.register(self._stop)

    def wait(self) -> None:
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_LONGEST_WAIT_S)
            self._stop()

    def _stop(self) -> None:
        """numba renames finished files into place, so this cannot damage the cache."""
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

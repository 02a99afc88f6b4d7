"""Times whole processes, and the start-up floor that they are measured against."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

_FLOOR = """
import numba

@numba.njit(cache=True)
def one():
    return 1

one()
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def floor_command(folder: Path) -> list[str]:
    """A fresh process that calls one trivial cached numba function."""
    (folder / "floor.py").write_text(_FLOOR)
    return [sys.executable, "floor.py"]


def measure(command: list[str], folder: Path) -> Cost:
    # An installed package has its bytecode; a checkout must be allowed to write it.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with (folder / "output.txt").open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{(folder / 'output.txt').read_text()}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)

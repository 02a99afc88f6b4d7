"""Real Dask processes on loopback, whose cases a test can watch and hold up."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil

_PATIENCE_S = 180  # A first run compiles the kernels.
_PRIVATE = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
_ADDRESS = re.compile(r'"address": "(.+?)"')
# Workers load this first. They note each bench case by its size, and wait while it is held.
_PRELOAD = """
import os, pathlib, time

def dask_setup(worker):
    from simflow.study.sweep.runner import Runner

    folder, run = pathlib.Path.cwd(), Runner.run

    def watched(runner, case, fetch):
        size = getattr(case.work, "size_bytes", 0)
        with (folder / "started").open("a") as file:
            file.write(f"{size} {os.getpid()}\\n")
        while (folder / f"hold-{size}").exists():
            time.sleep(0.02)
        return run(runner, case, fetch)

    Runner.run = watched
"""


def eventually(condition):
    deadline = time.monotonic() + _PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stored_cases(folder):
    """From a copy, since a running sweep locks its store."""
    copy = folder.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    with suppress(OSError, sqlite3.Error):
        shutil.copytree(folder, copy)
        with closing(sqlite3.connect(copy / "cases.sqlite")) as database:
            return database.execute("SELECT count(*) FROM cases").fetchone()[0]
    return 0


class Processes:
    """They run in `folder`, which has none of a sweep's files."""

    def __init__(self, folder):
        self.folder, self._started = folder, []
        (folder / "watch.py").write_text(_PRELOAD)
        (folder / "started").touch()

    def start(self, *arguments, **variables):
        preload = {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(self.folder / "watch.py")])}
        with (self.folder / f"{len(self._started)}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=self.folder,
                env=os.environ
                | preload
                | {"DASK_TEMPORARY_DIRECTORY": str(self.folder)}
                | variables,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def stderr_of(self, process):
        """Without what a slow machine adds, and the test's own preload."""
        lines = (self.folder / f"{self._started.index(process)}.log").read_text().splitlines()
        return [each for each in lines if not each.startswith("Sweeping") and "preload" not in each]

    def scheduler(self):
        """With its address."""
        file = self.folder / "scheduler.json"
        process = self.start("dask", "scheduler", "--port=0", "--scheduler-file", file, *_PRIVATE)
        found = eventually(lambda: file.exists() and _ADDRESS.search(file.read_text()))
        return process, found[1]

    def worker(self, address, **variables):
        options = ("--nthreads=1", "--no-nanny", "--preload=watch.py", *_PRIVATE)
        return self.start("dask", "worker", address, *options, **variables)

    def started(self):
        """Each run of a case: its size, and the worker's process id."""
        lines = (self.folder / "started").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    def hold(self, size_bytes):
        (path := self.folder / f"hold-{size_bytes}").touch()
        return path

    def close(self):
        for process in self._started:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()

"""Finished cases on disk, by a hash of the code and their inputs. Each is committed at once."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from simflow.errors import InputError
from simflow.study.sweep.identity import digest, own_identity
from simflow.study.sweep.runner import CaseOutcome, Status

STORE_FORMAT_VERSION = 1
STORE_FILE = "cases.sqlite"

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS cases (
    key TEXT PRIMARY KEY, status TEXT, reason TEXT, results TEXT, worker TEXT, seconds REAL,
    run INTEGER
);
PRAGMA user_version = {STORE_FORMAT_VERSION};
CREATE TEMP TABLE listed (number INTEGER PRIMARY KEY, key TEXT, inputs TEXT);
"""


class StoredCase(NamedTuple):
    number: int
    inputs: dict[str, str]
    outcome: CaseOutcome
    is_resumed: bool


class Store:
    """Texts are kept as JSON, which can hold a file name that is not UTF-8."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._code = database, f"{digest(own_identity())[:16]}-"
        (self._run,) = database.execute("SELECT 1 + coalesce(max(run), 0) FROM cases").fetchone()
        database.execute("DELETE FROM cases WHERE status = ?", [Status.FAILED])

    def has(self, key: str) -> bool:
        query = "SELECT 1 FROM cases WHERE key = ?"
        return bool(self._database.execute(query, [self._code + key]).fetchone())

    def count_from_other_code(self) -> int:
        query = "SELECT count(*) FROM cases WHERE key NOT LIKE ?"
        return int(self._database.execute(query, [f"{self._code}%"]).fetchone()[0])

    def add(self, key: str, outcome: CaseOutcome) -> None:
        status, reason, values, worker, seconds = outcome
        texts = json.dumps(reason), json.dumps(values)
        row = self._code + key, status, *texts, worker, seconds, self._run
        self._database.execute("INSERT OR IGNORE INTO cases VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def list(self, key: str, inputs: Mapping[str, str]) -> None:
        """As the next case of this run's matrix."""
        row = self._code + key, json.dumps(inputs)
        self._database.execute("INSERT INTO listed VALUES (NULL, ?, ?)", row)

    def rows(self) -> Iterator[StoredCase]:
        """Of the listed cases, in their order."""
        columns = "number, inputs, run, status, reason, results, worker, seconds"
        for number, inputs, run, *stored in self._database.execute(
            f"SELECT {columns} FROM listed JOIN cases USING (key) ORDER BY number"
        ):
            yield StoredCase(number, json.loads(inputs), _outcome(*stored), run != self._run)


def _outcome(status: str, reason: str, values: str, worker: str, seconds: float) -> CaseOutcome:
    try:
        texts = str(json.loads(reason)), dict(json.loads(values))
        return CaseOutcome(Status(status), *texts, str(worker), float(seconds))
    except (TypeError, ValueError):
        raise sqlite3.DataError("a case in it is damaged") from None


@contextmanager
def opened_store(folder: Path) -> Iterator[Store]:
    path, database = folder / STORE_FILE, None
    try:
        database = sqlite3.connect(path, timeout=1, isolation_level=None)
        # The lock keeps a second sweep out, and lets the log work on a network file system.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > STORE_FORMAT_VERSION:
            cause = f"its format is {version}; this simflow reads up to {STORE_FORMAT_VERSION}"
            raise InputError(cause, "Upgrade simflow, or choose another folder", path)
        database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
        yield Store(database)
    except sqlite3.Error as error:
        if "locked" in str(error):
            cause, fix = "another sweep is using it", "Wait, or choose another folder"
        else:
            cause, fix = f"cannot use it: {error}", "Choose another folder, or move it away"
        raise InputError(cause, fix, path) from None
    finally:
        if database:
            database.close()

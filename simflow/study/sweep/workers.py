"""Runs cases on a user's Dask scheduler, or on a cluster of its own on loopback."""

import gc
import logging
import os
import pickle
import signal
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from dask.utils import key_split
from distributed import Client, Future, LocalCluster, get_client, get_worker

from simflow.errors import InputError, quoted
from simflow.study.sweep.identity import digest, own_identity
from simflow.study.sweep.inputs import MOST_KEPT
from simflow.study.sweep.runner import CaseOutcome, Fetch, PreparedCase, Runner, Status, guarded

_log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_CONNECT_S = 10.0
_DASK_LOGGERS = ("distributed", "distributed.client")
# With no dashboard, nothing reads what Dask measures and records, at a cost for each case.
_UNWATCHED = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.low-level-log-length": 0,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
_LOCAL = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
_QUEUED_PER_THREAD, _LEAST_QUEUED = 16, 64
_POLL_S, _CENSUS_S = 0.1, 2.0
_CASES_PER_CLEANING = 1000
# A runner is not safe for threads, and Python would not run them at once anyway.
_one_at_a_time = threading.Lock()


@contextmanager
def connected(workers: int, scheduler: str | None, dashboard: bool) -> Iterator[Client]:
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        if scheduler is None:
            stack.enter_context(dask.config.set(_LOCAL | ({} if dashboard else _UNWATCHED)))
            with _interrupts_held():
                cluster = stack.enter_context(_local_cluster(workers, dashboard))
                client = stack.enter_context(Client(cluster, set_as_default=False))
                stack.push(partial(_kill_on_error, cluster))
        else:
            client = stack.enter_context(_client_of(scheduler))
        if dashboard:
            _log.warning("Dask's dashboard is at %s", client.dashboard_link)
        yield client


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """A terminal sends Ctrl-C to the workers too, and one that is starting would print a traceback.

    Threads and processes that start here never get it. This thread gets it afterwards, when there
    is a whole cluster to close.
    """
    if threading.current_thread() is not threading.main_thread() or os.name != "posix":
        yield
        return
    resource_tracker.ensure_running()  # Its start would unblock the signal.
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if caught:  # By a thread that is older than the mask.
            signal.raise_signal(signal.SIGINT)


def _local_cluster(workers: int, dashboard: bool) -> Any:
    if dashboard and find_spec("bokeh") is None:
        raise InputError("Dask's dashboard needs bokeh", "Install it: pip install bokeh")
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host=_LOOPBACK,
        # Even with no dashboard, the scheduler opens this port, by default to any host.
        dashboard_address=f"{_LOOPBACK}:0",
        scheduler_kwargs={"dashboard": dashboard},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


def _kill_on_error(cluster: Any, error_type: object, *_: object) -> None:
    """Nobody waits for the running cases, and one whose worker closes prints a traceback."""
    for nanny in cluster.workers.values() if error_type else ():
        nanny.close_gracefully()  # Or it would start another.
        if nanny.pid:
            with suppress(ProcessLookupError):
                os.kill(nanny.pid, signal.SIGTERM)


def _client_of(address: str) -> Client:
    fix = "Give the address that `dask scheduler` printed, like tcp://HOST:8786"
    # Given no address, Dask would start a cluster of its own.
    if not address.rpartition(":")[2].rstrip("/").isdecimal():
        raise InputError(f"the scheduler's address {quoted(address)} has no port", fix)
    try:
        return Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError):
        raise InputError(f"no Dask scheduler answers at {quoted(address)}", fix) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Dask logs tracebacks for a lost worker or scheduler, which the sweep reports itself."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _DASK_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class Workers:
    """Keeps a few cases for each worker in the scheduler's queue, however many there are in all."""

    def __init__(
        self, client: Client, folder: Path, fetch: Fetch, finish: Callable[[str, CaseOutcome], None]
    ) -> None:
        self._client, self._fetch, self._finish = client, fetch, finish
        # By the folder, so that a sweep clears what a killed one left on the scheduler.
        self._prefix = f"simflow-{digest(socket.gethostname(), folder.resolve())}-"
        self._group = f"simflow-{uuid.uuid4().hex}"
        self._cases: dict[str, PreparedCase] = {}
        """Those that have not finished."""
        self._futures: dict[str, Future] = {}
        """Those of them that the scheduler has."""
        self._uses: Counter[str] = Counter()
        """For each published fabric, profile or workload: the unfinished cases that need it."""
        self._threads: int | None = None
        self._poll_due = self._census_due = 0.0

    def run(self, cases: Iterable[tuple[str, PreparedCase]]) -> None:
        try:
            self._check_identities()
            self._clear()
            for number, (key, case) in enumerate(cases, 1):
                if not number % _CASES_PER_CLEANING:
                    _free_dask_garbage()
                self._add(key, case)
                room = max(_QUEUED_PER_THREAD * (self._threads or 0), _LEAST_QUEUED)
                if len(self._cases) >= room or time.monotonic() > self._poll_due:
                    self._poll()
                if len(self._cases) >= room:
                    self._wait_until(room // 2)
            self._poll()
            self._wait_until(0)
        except InputError:
            raise
        except Exception as error:
            if isinstance(error, OSError | CancelledError) or self._client.status != "running":
                raise _lost() from None
            raise
        finally:
            if self._client.status == "running":
                with suppress(Exception):  # The next sweep in this folder clears them too.
                    self._clear()

    def _check_identities(self) -> None:
        for address, identity in self._client.run(own_identity, on_error="return").items():
            if identity != own_identity() and not isinstance(identity, OSError):
                found = identity if isinstance(identity, str) else "no simflow that can sweep"
                raise _refusal(address, found, own_identity())

    def _add(self, key: str, case: PreparedCase) -> None:
        if key in self._cases:
            return
        made = guarded(lambda: {k: self._fetch(k) for k in case.shared if k not in self._uses})
        if isinstance(made, CaseOutcome):
            self._finish(key, made)
            return
        # The scheduler holds them, since it outlives any worker.
        for name, value in made.items():
            self._client.publish_dataset(pickle.dumps(value), name=self._prefix + name)
        self._cases[key] = case
        self._uses.update(case.shared)
        for name in [name for name, uses in self._uses.items() if not uses][:-MOST_KEPT]:
            self._client.unpublish_dataset(self._prefix + name)
            del self._uses[name]

    def _wait_until(self, unfinished: int) -> None:
        while len(self._cases) > unfinished:
            time.sleep(_POLL_S)
            self._poll()

    def _poll(self) -> None:
        """Cases go and outcomes come several in a message, as Dask's cost is by the message."""
        if self._client.status != "running":
            raise _lost()
        self._submit([key for key in self._cases if key not in self._futures])
        self._collect([key for key, future in self._futures.items() if future.done()])
        if time.monotonic() > self._census_due:
            self._count_threads()
        self._poll_due = time.monotonic() + _POLL_S

    def _submit(self, keys: list[str]) -> None:
        if not keys:
            return
        # A case with no dependency goes to whichever worker is free, not to where its data is.
        parcels = [pickle.dumps(self._cases[key]) for key in keys]
        work = partial(_work, self._prefix, own_identity())
        futures = self._client.map(work, parcels, key=[(self._group, key) for key in keys])
        self._futures.update(zip(keys, futures, strict=True))

    def _collect(self, keys: list[str]) -> None:
        """What finished is stored first, whatever is raised for the rest."""
        finished = [key for key in keys if self._futures[key].status == "finished"]
        outcomes = self._client.gather([self._futures[key] for key in finished]) if finished else []
        for key, outcome in zip(finished, outcomes, strict=True):
            self._settle(key, outcome)
        for key in keys:
            if key in self._futures and self._futures[key].status in ("error", "cancelled"):
                self._settle(key, _failure(self._futures[key]))

    def _settle(self, key: str, outcome: CaseOutcome) -> None:
        self._finish(key, outcome)
        self._uses.subtract(self._cases.pop(key).shared)
        del self._futures[key]

    def _count_threads(self) -> None:
        """Workers come and go."""
        threads = sum(self._client.nthreads().values())
        if not threads and self._threads != 0 and self._client.cluster is None:
            _log.warning(
                "The scheduler has no worker, so the sweep waits. Start one with: dask worker %s",
                self._client.scheduler.address,
            )
        self._threads, self._census_due = threads, time.monotonic() + _CENSUS_S

    def _clear(self) -> None:
        for name in self._client.list_datasets():
            if str(name).startswith(self._prefix):
                self._client.unpublish_dataset(name)


def _free_dask_garbage() -> None:
    """Dask leaves a reference cycle behind each message, and remembers 100,000 tasks' names."""
    key_split.cache_clear()
    gc.collect()


def _failure(future: Future) -> CaseOutcome:
    if future.status == "cancelled":
        raise _lost()
    error = future.exception()
    if isinstance(error, InputError):
        raise error
    if isinstance(error, ImportError | AttributeError):
        raise _refusal("that joined", f"no simflow that can sweep ({error})", own_identity())
    return CaseOutcome(Status.FAILED, f"{type(error).__name__}: {error}", {})


def _lost() -> InputError:
    return InputError("the scheduler was lost", "Run the sweep again, and it will go on from here")


def _refusal(worker: str, found: str, wanted: str) -> InputError:
    cause = f"the worker {worker} has {found}, but the client has {wanted}"
    return InputError(cause, "Install the same on both")


def _work(prefix: str, identity: str, parcel: bytes) -> CaseOutcome:
    """On a worker, which may have joined after the others were checked."""
    if identity != own_identity():
        raise _refusal(get_worker().address, own_identity(), identity)
    with _one_at_a_time:
        runner: Runner = get_worker().extensions.setdefault("simflow", Runner())
        return runner.run(
            pickle.loads(parcel), lambda key: pickle.loads(get_client().get_dataset(prefix + key))
        )

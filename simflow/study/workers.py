"""Runs tasks on Dask distributed."""

import logging
import pickle
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import dask
from distributed import Client, Future, LocalCluster, as_completed, get_client, get_worker

from simflow.errors import InputError, quoted
from simflow.study.identity import own_identity
from simflow.study.tasks import Fetch, Outcome, Status, Task, guarded, run_task

_log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_CONNECT_S = 10
_QUEUED_PER_THREAD, _LEAST_QUEUED = 4, 32
_MOST_IDLE_SHARED = 16
_QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}
# The kept clusters are not safe for threads, and Python would not run them at once anyway.
_one_at_a_time = threading.Lock()


@contextmanager
def connected(workers: int | None, scheduler: str | None, dashboard: bool) -> Iterator[Client]:
    """To `scheduler`, or else to a cluster of `workers` processes that listens on loopback."""
    with ExitStack() as stack:
        address: Any = scheduler
        if scheduler is None:
            if dashboard and find_spec("bokeh") is None:
                raise InputError("Dask's dashboard needs bokeh", "Install it: pip install bokeh")
            stack.enter_context(dask.config.set(_QUIET))
            address = stack.enter_context(
                LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    host=_LOOPBACK,
                    # Even with no dashboard, Dask serves its health here, by default to any host.
                    dashboard_address=f"{_LOOPBACK}:0",
                    worker_dashboard_address=f"{_LOOPBACK}:0",
                    scheduler_kwargs={"dashboard": dashboard},
                    dashboard=False,
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                    local_directory=stack.enter_context(tempfile.TemporaryDirectory()),
                )
            )
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_S, set_as_default=False))
        except (OSError, ValueError, KeyError):
            cause = f"no Dask scheduler answers at {quoted(scheduler)}"
            raise InputError(cause, "Give the address that `dask scheduler` printed") from None
        if dashboard:
            _log.warning("Dask's dashboard is at %s", client.dashboard_link)
        if not client.nthreads():
            _log.warning("The scheduler has no worker yet, so the sweep waits for one.")
        yield client


class Workers:
    """Keeps a few tasks for each worker in the scheduler's queue, however many there are in all."""

    def __init__(
        self, client: Client, fetch: Fetch, finish: Callable[[str, Outcome], None]
    ) -> None:
        self._client, self._fetch, self._finish = client, fetch, finish
        self._sweep = f"simflow-{uuid.uuid4().hex}"
        self._arrivals = as_completed(loop=client.loop)
        self._running: dict[str, tuple[Future, Task]] = {}
        self._uses: Counter[str] = Counter()
        """For each published fabric, profile or workload: the running tasks that need it."""
        self._submitted, self._room = 0, _LEAST_QUEUED
        for address, identity in client.run(own_identity, on_error="return").items():
            if identity != own_identity():
                raise _refusal(
                    address, identity if isinstance(identity, str) else "no such simflow"
                )

    def submit(self, key: str, task: Task) -> None:
        if key in self._running:
            return
        if failure := guarded(partial(self._publish, task)):
            self._finish(key, failure)
            return
        if self._submitted % 256 == 0:  # Workers come and go.
            self._room = max(
                _QUEUED_PER_THREAD * sum(self._client.nthreads().values()), _LEAST_QUEUED
            )
        self._submitted += 1
        # A task with no dependency goes to whichever worker is free, not to where its data is.
        arguments = self._sweep, own_identity(), pickle.dumps(task)
        future = self._client.submit(_work, *arguments, key=(self._sweep, key))
        self._running[key] = future, task
        self._arrivals.add(future)
        while len(self._running) >= self._room or self._arrivals.has_ready():
            self._collect()

    def drain(self) -> None:
        while self._running:
            self._collect()

    def close(self) -> None:
        for key in self._uses:
            with suppress(OSError, KeyError):
                self._client.unpublish_dataset(f"{self._sweep}-{key}")

    def _publish(self, task: Task) -> None:
        """On the scheduler, which outlives any worker."""
        values = {key: self._fetch(key) for key in task.shared if key not in self._uses}
        for key, value in values.items():
            self._client.publish_dataset(_Parcel(value), name=f"{self._sweep}-{key}")
        self._uses.update(task.shared)
        for key in [key for key, uses in self._uses.items() if not uses][:-_MOST_IDLE_SHARED]:
            self._client.unpublish_dataset(f"{self._sweep}-{key}")
            del self._uses[key]

    def _collect(self) -> None:
        futures = self._arrivals.next_batch()
        if any(future.status == "cancelled" for future in futures):
            raise InputError("the scheduler was lost", "Run the sweep again, and it will go on")
        try:
            outcomes = self._client.gather(futures)
        except Exception:
            outcomes = [_outcome_of(future) for future in futures]
        for future, outcome in zip(futures, outcomes, strict=True):
            key = future.key[1]
            self._uses.subtract(self._running.pop(key)[1].shared)
            self._finish(key, outcome)


def _outcome_of(future: Future) -> Outcome:
    try:
        outcome: Outcome = future.result()
    except InputError:
        raise
    except (ImportError, AttributeError) as error:
        raise _refusal("that joined", f"no such simflow ({error})") from None
    except Exception as error:
        return Outcome(Status.FAILED, f"{type(error).__name__}: {error}", {})
    return outcome


def _refusal(worker: str, identity: str) -> InputError:
    return InputError(
        f"the worker {worker} has {identity}, but this is {own_identity()}",
        "Install the same on both",
    )


def _work(sweep: str, identity: str, pickled_task: bytes) -> Outcome:
    """On a worker, which may have joined after the others were checked."""
    if identity != own_identity():
        cause = (
            f"the worker {get_worker().address} has {own_identity()}, but the client has {identity}"
        )
        raise InputError(cause, "Install the same on both")
    with _one_at_a_time:
        return run_task(pickle.loads(pickled_task), partial(_published, sweep))


@lru_cache(_MOST_IDLE_SHARED)
def _published(sweep: str, key: str) -> Any:
    return get_client().get_dataset(f"{sweep}-{key}").value


class _Parcel:
    """Hides a value from Dask, which would look through all of it for futures."""

    def __init__(self, value: object) -> None:
        self.value = value

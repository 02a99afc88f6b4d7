"""Connects to a user's Dask scheduler, or starts a cluster that listens on loopback only."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import dask
from distributed import Client, LocalCluster

from simflow.errors import InputError, quoted

_log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_CONNECT_S = 10.0
_DASK_LOGGERS = ("distributed", "distributed.client")
# With no dashboard, nothing reads what Dask measures and records, at a cost for each task.
_UNWATCHED = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}
_LOCAL = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}


@contextmanager
def connected(workers: int, scheduler: str | None, dashboard: bool) -> Iterator[Client]:
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        if scheduler is None:
            stack.enter_context(dask.config.set(_LOCAL | ({} if dashboard else _UNWATCHED)))
            cluster = stack.enter_context(_local_cluster(workers, dashboard))
            client = stack.enter_context(Client(cluster, set_as_default=False))
        else:
            client = stack.enter_context(_client_of(scheduler))
        if dashboard:
            _log.warning("Dask's dashboard is at %s", client.dashboard_link)
        yield client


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

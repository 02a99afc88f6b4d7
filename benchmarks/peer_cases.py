"""The flows and paths on which simflow and SimGrid race, and simflow's run of them.

A host is a GPU: 8 in a server, 32 under a leaf, and 32 spines, with no latency.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import log

import numpy as np

import simflow
from simflow.engine.cluster import Cluster
from simflow.engine.messages import finish_times, independent_messages
from simflow.routing.router import Router, connect
from simflow_native import events
from simflow_native.connections import Routes
from simflow_native.maxmin import Streams

COLLECTIVE_BYTES = 64 << 20
_LEAST_BYTES, _MOST_BYTES = 64 << 10, 64 << 20
_NIC_BYTES_PER_US = 50e3


@dataclass(frozen=True)
class Flows:
    hosts: int
    source: np.ndarray
    destination: np.ndarray
    size_bytes: np.ndarray
    start_us: np.ndarray
    rounds: int = 1

    @cached_property
    def router(self) -> Router:
        fabric = simflow.build_fabric(self.hosts, family="non-rail", switch_ports=64, nvlink=3600)
        cables = replace(fabric.cables, latency_us=np.zeros_like(fabric.cables.latency_us))
        return Cluster(replace(fabric, cables=cables), simflow.Settings()).wire_router

    @cached_property
    def routes(self) -> Routes:
        return self.router.route(connect(self.source, self.destination))

    @property
    def streams(self) -> Streams:
        ones = np.ones(len(self.source))
        return Streams(*self.routes[:3], ones, ones * np.inf)


def ring(hosts: int) -> Flows:
    rank, size_bytes = np.arange(hosts), np.full(hosts, COLLECTIVE_BYTES / hosts)
    return Flows(hosts, rank, np.roll(rank, -1), size_bytes, np.zeros(hosts), 2 * (hosts - 1))


def all_to_all(hosts: int) -> Flows:
    source, destination = np.nonzero(~np.eye(hosts, dtype=bool))
    size_bytes = np.full(len(source), COLLECTIVE_BYTES / hosts)
    return Flows(hosts, source, destination, size_bytes, np.zeros(len(source)))


def random_flows(hosts: int, count: int, load: float) -> Flows:
    """Poisson starts and log-uniform sizes, which offer `load` of all the NICs' rate."""
    random, span = np.random.default_rng(1), _MOST_BYTES / _LEAST_BYTES
    gap_us = (_MOST_BYTES - _LEAST_BYTES) / log(span) / (load * hosts * _NIC_BYTES_PER_US)
    source = random.integers(hosts, size=count)
    destination = (source + random.integers(1, hosts, size=count)) % hosts
    size_bytes = np.floor(_LEAST_BYTES * span ** random.random(count))
    return Flows(hosts, source, destination, size_bytes, random.exponential(gap_us, count).cumsum())


def as_flows(flows: Flows) -> np.ndarray:
    """Each flow's finish."""
    messages = independent_messages(flows.size_bytes, flows.routes.latency)
    capacity = flows.router.links.bytes_per_us
    return events.simulate(capacity, flows.streams, messages, flows.start_us).arrival


def as_one_stream(flows: Flows) -> np.ndarray:
    """A ring's finish."""
    routes, one = flows.routes, np.ones(1)
    stream = Streams(routes.first_entry[[0, -1]], routes.link, routes.load, one, one * np.inf)
    size_bytes = flows.size_bytes[:1] * flows.rounds
    return finish_times(flows.router.links.bytes_per_us, stream, size_bytes)


def as_steps(flows: Flows) -> np.ndarray:
    """A ring's finish. Each message waits for the one before it, upstream."""
    hosts, count = flows.hosts, flows.hosts * flows.rounds
    rank, later_rounds = np.arange(hosts, dtype=np.int32), np.arange(hosts, count, hosts, np.int32)
    messages = events.Messages(
        np.tile(rank, flows.rounds),
        np.tile(flows.size_bytes, flows.rounds),
        np.zeros(count),
        np.arange(count + 1).clip(max=count - hosts),
        (later_rounds[:, None] + np.roll(rank, -1)).ravel(),
    )
    outcome = events.simulate(flows.router.links.bytes_per_us, flows.streams, messages)
    return outcome.arrival.max(keepdims=True)

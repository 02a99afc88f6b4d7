"""Tells from a run of the flow engine whether packets would queue at a switch's port."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.patterns import LoadedPattern
from simflow.engine.simulate import Simulation
from simflow.topology.links import Links, Tier
from simflow_native import pipelines
from simflow_native.jit import Flags, Floats, Longs

_NOTABLE_PACKETS = 8  # A shorter queue comes of packets that happen to meet.
_SLOWED = 1.02

Backlog = tuple[float, int]
"""What a port is sent beyond what it can carry, in bytes, and its link."""


def queueing_note(simulation: Simulation) -> Iterator[str]:
    cluster = simulation.cluster
    assert cluster.simai
    backlogs = [*_within_collectives(simulation), *_between_collectives(simulation)]
    size_bytes, link = max(backlogs, default=(0.0, 0))
    if size_bytes > _NOTABLE_PACKETS * cluster.simai.payload_bytes:
        yield (
            f"Flows of different senders compete for {cluster.blame.link(link)}. Here they share "
            "it fairly, but packets would queue, and their times would differ. --engine packets "
            "simulates the queues."
        )


def _within_collectives(simulation: Simulation) -> Iterator[Backlog]:
    of_pattern = cache(partial(_backlog_per_byte, simulation.cluster))
    for transfer in filter(None, simulation.transfers):
        if transfer.schedule.packets and transfer.loaded.pattern.over_network.any():
            share, link = of_pattern(transfer.loaded)
            yield share * transfer.schedule.payload_bytes, link


def _backlog_per_byte(cluster: Cluster, loaded: LoadedPattern) -> Backlog:
    """The flows of an algorithm step start together, and take as long as the busiest NIC needs."""
    pattern, links = loaded.pattern, cluster.links
    depth = np.ones(len(pattern.over_network))
    pipelines.longest_paths(pattern.first_upstream, pattern.upstream, 0, depth)
    link = loaded.fabric_link[pattern.routes.link]
    entries = np.flatnonzero(~links.is_intra[link])
    hop = np.searchsorted(pattern.routes.first_entry, entries, "right") - 1
    keys, key = np.unique(depth[hop].astype(np.int64) << 32 | link[entries], return_inverse=True)
    step, link = np.divmod(keys, 1 << 32)
    busy_us = np.bincount(key, pattern.routes.load[entries]) / links.bytes_per_us[link]
    is_port, step_us = _is_switch_port(cluster, link), np.zeros(step.max() + 1)
    np.maximum.at(step_us, step[~is_port], busy_us[~is_port])
    if pattern.pairs:  # Without them, it is an all-to-all of very many senders.
        sender, some_sender = pattern.pairs.source[hop], np.empty(len(keys), np.int64)
        some_sender[key] = sender
        is_port &= np.bincount(key, sender != some_sender[key]) > 0
    return _largest((busy_us - step_us[step]) * is_port, link, links)


def _between_collectives(simulation: Simulation) -> Iterator[Backlog]:
    """For each collective that others slowed: beside the one that overlapped it longest."""
    graph, timeline, cluster = simulation.graph, simulation.timeline, simulation.cluster
    transfers, communication = simulation.transfers, graph.tasks.communication
    alone_us = [(each.lead_us + each.alone_us).max() if each else np.inf for each in transfers]
    alone_us_of_task = graph.per_task(alone_us, np.inf)
    slowed = np.flatnonzero(timeline.time_us > _SLOWED * alone_us_of_task)
    slowed = slowed[np.argsort(-timeline.time_us[slowed], kind="stable")]
    start_us, end_us = timeline.start_us, timeline.start_us + timeline.time_us
    every_link = np.arange(len(cluster.links.head))
    is_port = _is_switch_port(cluster, every_link)
    for task in slowed[np.unique(communication[slowed], return_index=True)[1]]:
        overlap_us = np.minimum(end_us, end_us[task]) - np.maximum(start_us, start_us[task])
        overlap_us *= np.isfinite(alone_us_of_task) & (communication != communication[task])
        pair = (transfers[communication[each]] for each in (task, overlap_us.argmax()))
        use = np.zeros(len(every_link))
        for each in filter(None, pair):
            rates = each.loaded.link_load * each.hop_bytes / each.alone_us.max()
            use += np.bincount(each.loaded.fabric_link, rates / each.loaded.capacity, len(use))
        use /= use[~is_port].max(initial=1)  # The senders' own links hold both back first.
        yield _largest((use - 1) * is_port * max(overlap_us.max(), 0), every_link, cluster.links)


def _is_switch_port(cluster: Cluster, link: Longs) -> Flags:
    links = cluster.links
    is_port: Flags = (links.tail[link] >= cluster.fabric.gpus) & (links.tier[link] != Tier.INTRA)
    return is_port


def _largest(excess_us: Floats, link: Longs, links: Links) -> Backlog:
    size_bytes = excess_us * links.bytes_per_us[link]
    return float(size_bytes.max()), int(link[size_bytes.argmax()])

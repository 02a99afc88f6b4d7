"""Tells from a run of the flow engine whether packets would queue at a switch's port."""

from collections.abc import Iterator

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.patterns import LoadedPattern
from simflow.engine.simulate import Simulation
from simflow_native import pipelines

_NOTABLE_PACKETS = 8  # A shorter queue comes of packets that happen to meet.


def queueing_note(simulation: Simulation) -> Iterator[str]:
    cluster, largest_bytes = simulation.cluster, dict[LoadedPattern, float]()
    assert cluster.simai
    for each in filter(None, simulation.transfers):
        if each.schedule.packets and each.loaded.pattern.over_network.any():
            size_bytes = max(each.schedule.payload_bytes, largest_bytes.get(each.loaded, 0))
            largest_bytes[each.loaded] = size_bytes
    backlogs = (_worst_backlog(cluster, *each) for each in largest_bytes.items())
    backlog_bytes, link = max(backlogs, default=(0.0, 0))
    if backlog_bytes > _NOTABLE_PACKETS * cluster.simai.payload_bytes:
        yield (
            f"Flows reach {cluster.blame.link(link)} faster than it can send. Here they share it "
            "fairly, but packets would queue, and their times would differ. --engine packets "
            "simulates the queues."
        )


def _worst_backlog(cluster: Cluster, loaded: LoadedPattern, size_bytes: float) -> tuple[float, int]:
    """The bytes that a port would be left with, and its link, if the flows of each algorithm step
    started together and only their own NICs held them back."""
    pattern, routes, links = loaded.pattern, loaded.pattern.routes, cluster.links
    step = np.ones(len(pattern.over_network))
    pipelines.longest_paths(pattern.first_upstream, pattern.upstream, 0, step)
    link = loaded.fabric_link[routes.link]
    entries = np.flatnonzero(~links.is_intra[link])
    hop = np.searchsorted(routes.first_entry, entries, "right") - 1
    link, sent_bytes = link[entries], routes.load[entries] * size_bytes
    # A slot is one link in one algorithm step.
    _, first, slot = np.unique(step[hop].astype(np.int64) << 32 | link, True, True)
    slot_bytes, slot_link = np.bincount(slot, sent_bytes), link[first]
    busy_us = slot_bytes / links.bytes_per_us[slot_link]
    is_nic = links.tail[link] < cluster.fabric.gpus
    # A large all-to-all is one hop, with many NICs.
    sending_us = np.bincount(hop, busy_us[slot] * is_nic)[hop] / np.bincount(hop, is_nic)[hop]
    offered = np.bincount(slot, sent_bytes / sending_us) / links.bytes_per_us[slot_link]
    backlog_bytes = slot_bytes * (1 - 1 / offered) * ~is_nic[first]
    return float(backlog_bytes.max()), int(slot_link[backlog_bytes.argmax()])

"""One stream for all those of a pattern that take the same time at any size.

A thousand groups that each lie inside a server run the same few rings. Finding that out costs as
much as timing them a few dozen times, which a workload with thousands of sizes repays.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simflow.collectives.pattern import Pattern
from simflow.routing.routes import ranges
from simflow_native.jit import Floats, Longs


class DistinctStreams(NamedTuple):
    pattern: Pattern
    """Only for timing: of its routes, only the latencies are its own."""
    first_stream: Longs
    """Per part."""
    hops: Longs
    """Per hop: its number in the whole pattern."""
    of_stream: Longs
    """Per stream of the whole pattern: the one here that stands for it."""


def distinct_streams(pattern: Pattern, first_stream: Longs, *link_times: Floats) -> DistinctStreams:
    """Each of `link_times` has a value for each hop. Each part keeps streams of its own."""
    first_hop, latency = pattern.first_hop, pattern.routes.latency
    hop_counts, upstream_counts = np.diff(first_hop), np.diff(pattern.first_upstream)
    work = np.broadcast_to(pattern.work, len(latency))
    traits = np.stack([*link_times, work, pattern.over_network, latency, upstream_counts], axis=1)
    back = np.arange(len(work)).repeat(upstream_counts) - pattern.upstream
    part = np.arange(len(first_stream) - 1).repeat(np.diff(first_stream))
    hop, edge = first_hop.tolist(), pattern.first_upstream[first_hop].tolist()
    keys = (
        (own, traits[hop[s] : hop[s + 1]].tobytes(), back[edge[s] : edge[s + 1]].tobytes())
        for s, own in enumerate(part.tolist())
    )
    numbers: dict[object, int] = {}
    of_stream = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    kept = np.unique(of_stream, return_index=True)[1]
    hops = ranges(first_hop[kept], hop_counts[kept])
    edges = ranges(pattern.first_upstream[hops], upstream_counts[hops])
    few = replace(
        pattern,
        routes=pattern.routes._replace(latency=latency[hops]),
        over_network=pattern.over_network[hops],
        first_hop=np.r_[0, np.cumsum(hop_counts[kept])],
        first_upstream=np.r_[0, np.cumsum(upstream_counts[hops])],
        upstream=(np.arange(len(hops)).repeat(upstream_counts[hops]) - back[edges]).astype("i4"),
        work=work[hops],
    )
    return DistinctStreams(few, np.searchsorted(kept, first_stream), hops, of_stream)

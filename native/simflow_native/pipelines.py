"""Critical paths of pipelined streams.

Each connection of a stream sends the same number of messages, one after another. A message takes
`send` to leave and `latency` more to arrive.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.connections import Routes
from simflow_native.jit import Floats, Ints, Longs, inlined, kernel


class Hops(NamedTuple):
    """Stream s has connections first_hop[s] to first_hop[s + 1] - 1."""

    first_hop: Longs
    send: Floats
    latency: Floats


class Places(NamedTuple):
    """Per hop. It waits for all hops of its stream that end at the point where it starts."""

    stream: Ints
    starts_at: Ints
    ends_at: Ints


def upstream_hops(places: Places) -> tuple[Ints, Ints]:
    """How many each hop waits for, and those, hop by hop."""
    points = max(places.starts_at.max(), places.ends_at.max()) + 1
    counts, earlier = np.zeros((2, len(places.stream)), np.int32)
    _match_points(places, np.full(points, -1, np.int32), earlier, counts, np.empty(0, np.int32))
    upstream = np.empty(counts.sum(), np.int32)
    _match_points(places, np.full(points, -1, np.int32), earlier, counts, upstream)
    return counts, upstream


@kernel
def _match_points(
    places: Places, latest: Ints, earlier: Ints, counts: Ints, upstream: Ints
) -> None:
    """Fills as much of `upstream` as there is. `latest` and `earlier` list hops by their end."""
    found = 0
    for hop in range(len(counts)):
        counts[hop], before = 0, latest[places.starts_at[hop]]
        while before >= 0:
            if places.stream[before] == places.stream[hop]:
                if found < len(upstream):
                    upstream[found] = before
                found += 1
                counts[hop] += 1
            before = earlier[before]
        earlier[hop], latest[places.ends_at[hop]] = latest[places.ends_at[hop]], hop


@kernel
def busiest_link_times(routes: Routes, link_time: Floats, result: Floats) -> None:
    """result[0, r] is the greatest time among route r's NVLinks, and result[1, r] among its other
    links. The times of NVLinks are given negated, so that one look-up tells both."""
    for route in range(result.shape[1]):
        least, most = 0.0, 0.0
        for entry in range(routes.first_entry[route], routes.first_entry[route + 1]):
            time = link_time[routes.link[entry]]
            least, most = (time if time < least else least), (time if time > most else most)
        result[0, route], result[1, route] = 0.0 - least, most


@kernel
def busiest_link_times_by_wave(
    routes: Routes, waves: tuple[Longs, Ints], cost: Floats, load: Floats, result: Floats
) -> None:
    """The same when only a route's own wave is sending. A link's time is its `cost` times its
    `load`, which is room for the sums. `waves` are the routes, as `grouped` lists them."""
    first_of_wave, by_wave = waves
    for wave in range(len(first_of_wave) - 1):
        members = by_wave[first_of_wave[wave] : first_of_wave[wave + 1]]
        for route in members:
            for entry in range(routes.first_entry[route], routes.first_entry[route + 1]):
                load[routes.link[entry]] += routes.load[entry]
        for route in members:
            least, most = 0.0, 0.0
            for entry in range(routes.first_entry[route], routes.first_entry[route + 1]):
                time = load[routes.link[entry]] * cost[routes.link[entry]]
                least, most = (time if time < least else least), (time if time > most else most)
            result[0, route], result[1, route] = 0.0 - least, most
        for route in members:
            for entry in range(routes.first_entry[route], routes.first_entry[route + 1]):
                load[routes.link[entry]] = 0.0


@kernel
def exposed_in_cycles(hops: Hops, steps: int, slices: int, exposed: Floats) -> None:
    """What a ring takes beyond the time for which its slowest connection is sending.

    A connection sends steps * slices messages, and needs message m of the connection before it for
    its own message m + slices.

    The longest path follows the data round the ring for some steps, and spends the others waiting
    for its slowest connection. So a step gains send + latency - slices * slowest send, and the
    path is the best run of at most `steps` connections. It passes a slowest one, unless following
    the data all the way is longer.
    """
    for stream in range(len(exposed)):
        first, count = hops.first_hop[stream], hops.first_hop[stream + 1] - hops.first_hop[stream]
        slowest, lap = _slowest_send(hops, stream), 0.0
        for hop in range(first, first + count):
            lap += hops.send[hop] + hops.latency[hop] - slices * slowest
        laps, rest = divmod(steps, count)
        best = laps * lap + _best_window(hops, first, count, rest) - rest * slices * slowest
        for hop in range(first, first + count):
            if hops.send[hop] == slowest:
                best = max(best, hops.latency[hop] - (slices - 1) * slowest)
        exposed[stream] = best + (slices - 1) * slowest


@kernel
def longest_paths(first_upstream: Longs, upstream: Ints, time: Floats) -> None:
    """Add to each connection's `time` the greatest among its `upstream` ones, listed before it."""
    for hop in range(len(time)):
        ready = 0.0
        for before in upstream[first_upstream[hop] : first_upstream[hop + 1]]:
            ready = max(ready, time[before])
        time[hop] += ready


@inlined
def _slowest_send(hops: Hops, stream: int) -> float:
    slowest = 0.0
    for hop in range(hops.first_hop[stream], hops.first_hop[stream + 1]):
        slowest = max(slowest, hops.send[hop])
    return slowest


@inlined
def _best_window(hops: Hops, first: int, count: int, length: int) -> float:
    """The greatest send + latency, summed over `length` connections in a row of a ring."""
    total = 0.0
    for hop in range(first, first + length):
        total += hops.send[hop] + hops.latency[hop]
    best = total
    for leaving in range(first, first + count):
        joining = leaving + length if leaving + length < first + count else leaving + length - count
        total += hops.send[joining] + hops.latency[joining]
        total -= hops.send[leaving] + hops.latency[leaving]
        best = max(best, total)
    return best

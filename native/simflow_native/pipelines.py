"""Critical paths of pipelined streams.

Each connection of a stream sends the same number of messages, one after another. A message takes
`send` to leave and `latency` more to arrive. If the slowest connection never had to wait, the
stream would take messages * its send time. These kernels give what comes on top of that: the
*exposed* time, which is the longest path through the messages' dependencies less that product.
"""

from typing import NamedTuple

from simflow_native.jit import Floats, Ints, Longs, inlined, kernel


class Hops(NamedTuple):
    """Stream s has connections first_hop[s] to first_hop[s + 1] - 1."""

    first_hop: Longs
    send: Floats
    latency: Floats


@kernel
def busiest_link_time(first_entry: Longs, link: Ints, link_time: Floats, result: Floats) -> None:
    """For each route, the greatest `link_time` among its links."""
    for route in range(len(result)):
        longest = 0.0
        for entry in range(first_entry[route], first_entry[route + 1]):
            longest = max(longest, link_time[link[entry]])
        result[route] = longest


@kernel
def exposed_in_cycles(hops: Hops, steps: int, slices: int, exposed: Floats) -> None:
    """For rings, where a connection sends steps * slices messages, and needs message m of the
    connection before it for its own message m + slices.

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
def exposed_in_graphs(
    hops: Hops, first_upstream: Longs, upstream: Ints, arrival: Floats, exposed: Floats
) -> None:
    """For chains and trees, where a connection needs message m of each of its `upstream`
    connections, which are listed before it, for its own message m.

    The first message takes the longest path; the others follow at the slowest connection's pace.
    """
    for stream in range(len(exposed)):
        last_arrival = 0.0
        for hop in range(hops.first_hop[stream], hops.first_hop[stream + 1]):
            ready = 0.0
            for before in upstream[first_upstream[hop] : first_upstream[hop + 1]]:
                ready = max(ready, arrival[before])
            arrival[hop] = ready + hops.send[hop] + hops.latency[hop]
            last_arrival = max(last_arrival, arrival[hop])
        exposed[stream] = last_arrival - _slowest_send(hops, stream)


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

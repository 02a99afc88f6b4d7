"""Slow, plain implementations that define what the kernels must compute."""

import math

import networkx as nx


def max_min_rates(capacity, streams):
    """Water-filling. `streams` maps a key to (loads by link, weight, cap)."""
    spare, rates = list(capacity), {}
    while len(rates) < len(streams):
        rising = {key: stream for key, stream in streams.items() if key not in rates}
        demand = {}
        for loads, weight, _ in rising.values():
            for link, load in loads.items():
                demand[link] = demand.get(link, 0) + weight * load
        stops_at = {
            key: min(cap / weight, *(spare[link] / demand[link] for link in loads))
            for key, (loads, weight, cap) in rising.items()
        }
        key = min(stops_at, key=stops_at.get)
        loads, weight, _ = rising[key]
        rates[key] = weight * stops_at[key]
        for link, load in loads.items():
            spare[link] -= load * rates[key]
    return rates


def last_byte_times(capacity, streams, sizes, starts):
    """One message a stream, with all rates solved afresh at every start and end."""
    waiting = sorted(range(len(streams)), key=lambda index: -starts[index])
    now, left, ends = 0.0, {}, {}
    while waiting or left:
        rates = max_min_rates(capacity, {index: streams[index] for index in left})
        end, first = min(((now + left[i] / rates[i], i) for i in left), default=(math.inf, None))
        start = starts[waiting[-1]] if waiting else math.inf
        for index in left:
            left[index] -= rates[index] * (min(end, start) - now)
        now = min(end, start)
        if end <= start:
            ends[first] = now
            del left[first]
        else:
            index = waiting.pop()
            left[index] = sizes[index]
    return [ends[index] for index in range(len(streams))]


def even_split(graph, source, destination):
    """Each directed edge's share of a flow that divides evenly over next hops at every node."""
    distance = nx.shortest_path_length(graph, target=destination)
    shares, waiting = {}, {source: 1.0}
    while destination not in waiting:
        arrived = {}
        for node, share in waiting.items():
            nearer = [other for other in graph[node] if distance[other] < distance[node]]
            for other in nearer:
                shares[node, other] = share / len(nearer)
                arrived[other] = arrived.get(other, 0) + share / len(nearer)
        waiting = arrived
    return shares

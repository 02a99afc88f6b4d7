"""Selecting, joining and merging sets of routes."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from simflow_native.connections import Routes
from simflow_native.distances import offsets
from simflow_native.jit import Longs

Table = TypeVar("Table", bound=NamedTuple)


def ranges(first: NDArray[np.integer], count: NDArray[np.integer]) -> Longs:
    """first[0], first[0] + 1, ... for count[0] numbers, then the same for each next entry."""
    numbers: Longs = np.arange(count.sum()) + np.repeat(first - (np.cumsum(count) - count), count)
    return numbers


def routes_at(routes: Routes, indices: NDArray[np.integer]) -> Routes:
    count = np.diff(routes.first_entry)[indices]
    entries = ranges(routes.first_entry[indices], count)
    first_entry = np.r_[0, np.cumsum(count)]
    return Routes(first_entry, routes.link[entries], routes.load[entries], routes.latency[indices])


def joined(parts: Sequence[Table]) -> Table:
    """Routes or streams one after another: any named tuple that starts with `first_entry`."""
    first_entries, *columns = zip(*parts, strict=True)
    before = np.cumsum([0, *(each[-1] for each in first_entries)])
    starts = [each[:-1] + shift for each, shift in zip(first_entries, before, strict=False)]
    return parts[0]._make([np.concatenate([*starts, before[-1:]]), *map(np.concatenate, columns)])


def merged_routes(routes: Routes, owner: Longs, owners: int, join: np.ufunc = np.maximum) -> Routes:
    """One route for each owner. By default data crosses a link once however many routes use it,
    which is what switches do when they reduce or multicast."""
    links = int(routes.link.max(initial=0)) + 1
    key = np.repeat(owner, np.diff(routes.first_entry)) * links + routes.link
    distinct, index = np.unique(key, return_inverse=True)
    load, latency = np.zeros(len(distinct)), np.zeros(owners)
    join.at(load, index, routes.load)
    np.maximum.at(latency, owner, routes.latency)
    return Routes(
        offsets(distinct // links, owners), (distinct % links).astype(np.int32), load, latency
    )


def summed_routes(parts: Sequence[Routes]) -> Routes:
    """Route r has the loads of route r of every part."""
    count = len(parts[0].latency)
    return merged_routes(joined(parts), np.tile(np.arange(count), len(parts)), count, np.add)

"""Merges the streams and links that a meeting of collectives cannot tell apart.

Streams are alike if they start alike and put the same loads on alike links; links are alike if they
have one capacity and the same loads from alike streams. Fair rates are unique, so alike streams get
the same, and one stream with the loads of them all can stand for them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.routing.routes import joined
from simflow_native.distances import offsets
from simflow_native.jit import Floats, Longs
from simflow_native.maxmin import Streams

_MOST_ROUNDS = 30  # A difference that spreads for longer leaves little to merge.


class Lumped(NamedTuple):
    capacity: Floats
    streams: list[Streams]
    """Per collective."""
    originals: list[Longs]
    """Per collective: for each of those streams, one that it stands for."""


def lumped(capacity: Floats, parts: Sequence[Streams], kinds: Sequence[Longs]) -> Lumped | None:
    """Streams of one part that have the same number in `kinds` must have one weight and one cap."""
    streams, counts = joined(parts), [len(each.weight) for each in parts]
    used, link = np.unique(streams.link, return_inverse=True)
    stream = np.arange(sum(counts)).repeat(np.diff(streams.first_entry))
    part = np.arange(len(parts)).repeat(counts)
    stream_class = _numbered(np.concatenate(kinds) * len(parts) + part)
    link_class = _numbered(capacity[used])
    for _ in range(_MOST_ROUNDS):
        link_class = _split(link_class, link, stream_class[stream], streams.load)
        before, stream_class = (
            stream_class,
            _split(stream_class, stream, link_class[link], streams.load),
        )
        if stream_class.max() == before.max():
            break
    else:
        return None
    one_link = np.unique(link_class, return_index=True)[1]
    is_kept, merged, originals = one_link[link_class[link]] == link, [], []
    for index, own in enumerate(parts):
        classes, first = np.unique(stream_class[part == index], return_index=True)
        entries = np.flatnonzero(is_kept & (part[stream] == index))
        owner = np.searchsorted(classes, stream_class[stream[entries]])
        pairs, pair = np.unique(
            owner * len(one_link) + link_class[link[entries]], return_inverse=True
        )
        owner, own_link = np.divmod(pairs, len(one_link))
        load = np.bincount(pair, streams.load[entries]).astype(np.float64)
        first_entry = offsets(owner, len(first))
        merged.append(
            Streams(first_entry, own_link.astype(np.int32), load, own.weight[first], own.cap[first])
        )
        originals.append(first)
    return Lumped(capacity[used[one_link]], merged, originals)


def _split(classes: Longs, owner: Longs, other_class: Longs, load: Floats) -> Longs:
    """Those of a class stay together if their entries have the same loads and other classes."""
    signature = _scrambled(classes.astype(np.uint64))
    entries = _scrambled(_scrambled(other_class.astype(np.uint64)) ^ load.view(np.uint64))
    np.add.at(signature, owner, entries)
    return _numbered(signature)


def _scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values


def _numbered(values: np.ndarray) -> Longs:
    return np.unique(values, return_inverse=True)[1]

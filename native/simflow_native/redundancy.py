"""Drops links that constrain their streams exactly as another link does.

A ring over a regular fabric loads a million links in a handful of ways.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow_native.jit import Floats, inlined, kernel, widened
from simflow_native.maxmin import Streams
from simflow_native.paths import mix


class _Room(NamedTuple):
    signature: NDArray[np.uint64]
    """Per link: a hash of its capacity, and of each stream's load on it."""
    seen: NDArray[np.uint64]
    """An open hash table of signatures, whose size is a power of two."""
    number: NDArray[np.int32]
    """Per link: its number among those kept, or -1."""


def without_redundant_links(capacity: Floats, streams: Streams) -> tuple[Floats, Streams]:
    """Links are numbered anew. The streams' fair rates are the same."""
    count = len(capacity)
    room = _Room(
        capacity.view(np.uint64).copy(),
        np.zeros(1 << (2 * count).bit_length(), np.uint64),
        np.empty(count, np.int32),
    )
    # Pages that are never written take no memory.
    kept = streams._replace(
        first_entry=np.zeros_like(streams.first_entry),
        link=np.empty_like(streams.link),
        load=np.empty_like(streams.load),
    )
    _keep_distinct(streams, streams.load.view(np.int64), room, kept)
    entries = kept.first_entry[-1]
    return capacity[room.number >= 0], kept._replace(
        link=kept.link[:entries], load=kept.load[:entries]
    )


@kernel
def _keep_distinct(
    streams: Streams, load_bits: NDArray[np.int64], room: _Room, kept: Streams
) -> None:
    for stream in range(len(streams.weight)):
        own = mix(np.uint64(0), stream)
        for entry in range(streams.first_entry[stream], streams.first_entry[stream + 1]):
            room.signature[streams.link[entry]] += mix(own, load_bits[entry])
    count = 0
    for link in range(len(room.number)):
        is_new = _add(room.seen, mix(room.signature[link], widened(0)) | np.uint64(1))
        room.number[link] = count if is_new else -1
        count += is_new
    count = 0
    for stream in range(len(streams.weight)):
        for entry in range(streams.first_entry[stream], streams.first_entry[stream + 1]):
            if room.number[streams.link[entry]] >= 0:
                kept.link[count] = room.number[streams.link[entry]]
                kept.load[count] = streams.load[entry]
                count += 1
        kept.first_entry[stream + 1] = count


@inlined
def _add(table: NDArray[np.uint64], key: np.uint64) -> bool:
    """Returns whether it is new."""
    slot = widened(key >> np.uint64(1)) & len(table) - 1
    while table[slot] and table[slot] != key:
        slot = slot + 1 & len(table) - 1
    is_new = table[slot] != key
    table[slot] = key
    return bool(is_new)

"""Keeps only the links that matter, so that work follows the traffic and not the fabric.

A ring over a regular fabric loads a million links in a handful of ways.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow_native.jit import Floats, Ints, Longs, inlined, kernel, widened
from simflow_native.maxmin import Streams
from simflow_native.paths import mix


class Renumbered(NamedTuple):
    link: Ints
    """Per entry: its new number."""
    original: Ints
    """Per new number."""
    first_link: Longs
    """Part p has the new numbers first_link[p] to first_link[p + 1] - 1."""
    load: Floats
    """Per new number: the sum over its entries."""


def renumbered(link: Ints, load: Floats, first_entry: Longs, link_count: int) -> Renumbered:
    """Each part, of entries first_entry[p] to first_entry[p + 1] - 1, gets links of its own."""
    most = min(len(link), link_count * (len(first_entry) - 1))
    result = Renumbered(
        np.empty_like(link), np.empty(most, np.int32), np.zeros_like(first_entry), np.empty(most)
    )
    _renumber(link, load, first_entry, np.zeros(link_count, np.int32), result)
    # Pages that are never written take no memory.
    count = result.first_link[-1]
    return result._replace(original=result.original[:count], load=result.load[:count])


@kernel
def _renumber(
    link: Ints, load: Floats, first_entry: Longs, number_after: Ints, result: Renumbered
) -> None:
    count = 0
    for part in range(len(first_entry) - 1):
        for entry in range(first_entry[part], first_entry[part + 1]):
            if number_after[link[entry]] <= result.first_link[part]:
                result.original[count], result.load[count] = link[entry], 0.0
                count += 1
                number_after[link[entry]] = count
            number = number_after[link[entry]] - 1
            result.link[entry] = number
            result.load[number] += load[entry]
        result.first_link[part + 1] = count


def link_classes(first_link: Longs, links: Ints) -> tuple[Longs, Ints]:
    """Sets of links, with one number for all the links that are in just the same sets.

    Set s is links[first_link[s] : first_link[s + 1]], and so it is in the result. Two sets share a
    class exactly if they shared a link, and a collective's million links become a few classes.
    """
    first_class, classes = np.zeros_like(first_link), np.empty_like(links)
    class_of, scratch = np.zeros(links.max(initial=0) + 1, np.int32), np.zeros(len(links) + 1, "i4")
    _classify(first_link, links, class_of, scratch, first_class, classes)
    return first_class, np.unique(classes[: first_class[-1]], return_inverse=True)[1].astype("i4")


@kernel
def _classify(
    first_link: Longs, links: Ints, class_of: Ints, scratch: Ints, first_class: Longs, classes: Ints
) -> None:
    # Each set in turn splits its links off their classes. scratch[c] is where it moves those of c.
    count = 0
    for each in range(len(first_link) - 1):
        count_before = count
        for link in links[first_link[each] : first_link[each + 1]]:
            if scratch[class_of[link]] <= count_before:
                count += 1
                scratch[class_of[link]] = count
            class_of[link] = scratch[class_of[link]]
    # Now scratch[c] is negative, and names the last set that listed c.
    count = 0
    for each in range(len(first_link) - 1):
        for link in links[first_link[each] : first_link[each + 1]]:
            if scratch[class_of[link]] != -1 - each:
                scratch[class_of[link]] = -1 - each
                classes[count] = class_of[link]
                count += 1
        first_class[each + 1] = count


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

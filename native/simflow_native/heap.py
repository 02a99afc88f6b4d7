"""Binary min-heaps in flat arrays."""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Floats, Ints, Longs, inlined


class Heap(NamedTuple):
    keys: Floats
    items: Ints
    size: Longs
    """One element, since a tuple cannot be changed."""


class KeyedHeap(NamedTuple):
    """A heap of distinct items whose keys can change."""

    keys: Floats
    items: Ints
    size: Longs
    place: Ints
    """Each item's index in the heap, or -1."""


def new_heap(capacity: int) -> Heap:
    return Heap(np.empty(capacity + 1), np.empty(capacity + 1, np.int32), np.zeros(1, np.int64))


def new_keyed_heap(items: int) -> KeyedHeap:
    return KeyedHeap(*new_heap(items), np.full(items, -1, np.int32))


@inlined
def least_key(heap: Heap | KeyedHeap) -> float:
    return float(heap.keys[0]) if heap.size[0] else np.inf


@inlined
def push(heap: Heap, key: float, item: int) -> None:
    hole = heap.size[0]
    heap.size[0] += 1
    while hole > 0:
        parent = (hole - 1) >> 1
        if heap.keys[parent] <= key:
            break
        heap.keys[hole], heap.items[hole] = heap.keys[parent], heap.items[parent]
        hole = parent
    heap.keys[hole], heap.items[hole] = key, item


@inlined
def pop(heap: Heap) -> int:
    """Remove and return the item with the least key."""
    top: int = heap.items[0]
    size = heap.size[0] - 1
    heap.size[0] = size
    key, item = heap.keys[size], heap.items[size]
    hole, child = 0, 1
    while child < size:
        child += heap.keys[child + 1] < heap.keys[child]
        if key <= heap.keys[child]:
            break
        heap.keys[hole], heap.items[hole] = heap.keys[child], heap.items[child]
        hole, child = child, 2 * child + 1
    heap.keys[hole], heap.items[hole] = key, item
    return top


@inlined
def set_key(heap: KeyedHeap, item: int, key: float) -> None:
    """Add an item, or move it to its new key."""
    hole = heap.place[item]
    if hole < 0:
        hole = heap.size[0]
        heap.size[0] += 1
    _settle(heap, hole, item, key)


@inlined
def pop_keyed(heap: KeyedHeap) -> int:
    top: int = heap.items[0]
    heap.size[0] -= 1
    last = heap.size[0]
    _settle(heap, 0, heap.items[last], heap.keys[last])
    heap.place[top] = -1
    return top


@inlined
def _settle(heap: KeyedHeap, hole: int, item: int, key: float) -> None:
    while hole > 0 and heap.keys[(hole - 1) >> 1] > key:
        hole = _fill(heap, hole, (hole - 1) >> 1)
    while 2 * hole + 1 < heap.size[0]:
        child = 2 * hole + 1
        if child + 1 < heap.size[0] and heap.keys[child + 1] < heap.keys[child]:
            child += 1
        if key <= heap.keys[child]:
            break
        hole = _fill(heap, hole, child)
    heap.keys[hole], heap.items[hole] = key, item
    heap.place[item] = hole


@inlined
def _fill(heap: KeyedHeap, hole: int, source: int) -> int:
    heap.keys[hole], heap.items[hole] = heap.keys[source], heap.items[source]
    heap.place[heap.items[hole]] = hole
    return source

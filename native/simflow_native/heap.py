"""Binary min-heaps in one array each. Slot 0 holds the size, and slot 1 the least key."""

import numpy as np

from simflow_native.jit import Ints, Records, inlined, widened

_SLOT = np.dtype([("key", "f8"), ("item", "i8")])


def new_heap(capacity: int) -> Records:
    return np.zeros(capacity + 2, _SLOT)


@inlined
def least_key(heap: Records) -> float:
    return float(heap[1]["key"]) if heap[0]["item"] else np.inf


@inlined
def clear(heap: Records) -> None:
    heap[0]["item"] = 0


@inlined
def push(heap: Records, key: float, item: int) -> None:
    heap[0]["item"] += 1
    hole = heap[0]["item"]
    while hole > 1 and heap[hole >> 1]["key"] > key:
        heap[hole] = heap[hole >> 1]
        hole >>= 1
    heap[hole]["key"], heap[hole]["item"] = key, item


@inlined
def pop(heap: Records) -> int:
    """Remove and return the item with the least key."""
    top: int = heap[1]["item"]
    last = heap[0]["item"]
    heap[0]["item"] = last - 1
    hole, child = 1, 2
    while child < last:
        child += heap[child + 1]["key"] < heap[child]["key"]
        if heap[last]["key"] <= heap[child]["key"]:
            break
        heap[hole] = heap[child]
        hole, child = child, 2 * child
    heap[hole] = heap[last]
    return top


@inlined
def set_key(heap: Records, slot_of: Ints, item: int, key: float) -> None:
    """Add an item, or move it to its new key. `slot_of` is 0 for items not in the heap."""
    if not slot_of[item]:
        heap[0]["item"] += 1
        slot_of[item] = heap[0]["item"]
    hole, size = widened(slot_of[item]), heap[0]["item"]
    while True:
        other = hole >> 1
        if hole == 1 or heap[other]["key"] <= key:
            other = 2 * hole
            if other < size and heap[other + 1]["key"] < heap[other]["key"]:
                other += 1
            if other > size or key <= heap[other]["key"]:
                break
        heap[hole] = heap[other]
        slot_of[heap[hole]["item"]] = hole
        hole = other
    heap[hole]["key"], heap[hole]["item"] = key, item
    slot_of[item] = hole


@inlined
def pop_keyed(heap: Records, slot_of: Ints) -> int:
    """`pop`, for a heap that is kept with `set_key`."""
    top: int = heap[1]["item"]
    last = heap[heap[0]["item"]]
    heap[0]["item"] -= 1
    slot_of[last["item"]] = 1
    set_key(heap, slot_of, last["item"], last["key"])
    slot_of[top] = 0
    return top

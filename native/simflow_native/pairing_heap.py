"""Pairing heaps. Any number of them share one array, in which node i stands for item i.

A heap is known by its root, the item with the least key, so each operation returns the new root.
"""

import numpy as np

from simflow_native.jit import Records, outlined

EMPTY = -1

# `before` is the parent of a first child, and the previous sibling of any other.
_NODE = np.dtype([("key", "f8"), ("child", "i8"), ("sibling", "i8"), ("before", "i8")])


def new_nodes(items: int) -> Records:
    return np.zeros(items, _NODE)


@outlined
def insert(nodes: Records, root: int, item: int, key: float) -> int:
    nodes[item]["key"], nodes[item]["child"] = key, EMPTY
    return _meld(nodes, root, item)


@outlined
def remove(nodes: Records, root: int, item: int) -> int:
    node = nodes[item]
    if item == root:
        root = EMPTY
    else:
        before = nodes[node["before"]]
        if before["child"] == item:
            before["child"] = node["sibling"]
        else:
            before["sibling"] = node["sibling"]
        if node["sibling"] != EMPTY:
            nodes[node["sibling"]]["before"] = node["before"]
    # Melding the children in pairs, and then the pairs from the last, keeps the cost logarithmic.
    pairs = orphans = EMPTY
    child = node["child"]
    while child != EMPTY:
        other = nodes[child]["sibling"]
        following = EMPTY if other == EMPTY else nodes[other]["sibling"]
        pair = _meld(nodes, child, other)
        nodes[pair]["sibling"] = pairs
        pairs, child = pair, following
    while pairs != EMPTY:
        following = nodes[pairs]["sibling"]
        orphans, pairs = _meld(nodes, orphans, pairs), following
    return _meld(nodes, root, orphans)


@outlined
def _meld(nodes: Records, root: int, other: int) -> int:
    if root == EMPTY:
        return other
    if other == EMPTY:
        return root
    if nodes[other]["key"] < nodes[root]["key"]:
        root, other = other, root
    sibling = nodes[root]["child"]
    nodes[other]["before"], nodes[other]["sibling"], nodes[root]["child"] = root, sibling, other
    if sibling != EMPTY:
        nodes[sibling]["before"] = other
    return root
